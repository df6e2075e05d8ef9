"""Imports run one way with no cycle, and each dependency's private interface is used in one file."""

import ast
import graphlib
import re

import pytest

from support import ROOT

# Each may import from itself and from those before it.
LAYERS = [
    *(
        f"flashpos_kernels.{name}"
        for name in ("runtime", "memory", "position", "attention.common", "attention", "cache")
    ),
    *(f"flashpos.{name}" for name in ("core", "schemes", "reference", "cpu", "ops", "cache", "functional")),
    "flashpos",
    "flashpos_bench",
]
SOURCES = {
    ".".join(path.relative_to(ROOT / root).with_suffix("").parts).removesuffix(".__init__"): path.read_text("utf-8")
    for root, package in (("kernels", "flashpos_kernels"), ("bindings", "flashpos"), ("bench", "flashpos_bench"))
    for path in (ROOT / root / package).rglob("*.py")
}
PRIVATE_PATTERNS = {
    "flashpos.core.torch_private": r"\btorch(\.\w+)*\._[a-zA-Z]|(?<!self)\._(base|version|is_zerotensor|schema)\b",
    "flashpos_kernels.runtime.triton_private": (
        r"\btriton\.(runtime|knobs|compiler|backends|tools|_\w)|from triton import .*\b(runtime|knobs|compiler|tools)\b"
        r"|\bdriver\.active\b|\bwarmup=|\.(packed_metadata|cache_key|asm|fn)\b|\bcompiled\.(run|function|metadata)\b"
    ),
    "flashpos.hf.transformers_private": (
        r"""[."]_(attn_implementation|can_set_attn|prepare_cache_for|get_candidate|preprocess_mask|hf_hook|old_forward)"""
        r"|transformers\.(models|generation|utils)\b"
    ),
}


def get_layer_index(module):
    layers = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS.index(max(layers, key=len))


def find_imported_modules(source):
    """Yield the project's modules that `source` imports, inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            submodules = [f"{node.module}.{alias.name}" for alias in node.names]
            # serialization.py makes old module paths importable, so a stale import would otherwise go unnoticed.
            if node.module.startswith("flashpos"):
                assert node.module in SOURCES, f"{node.module} does not exist"
                yield from (name if name in SOURCES else node.module for name in submodules)


def find_cycle(sources):
    imports = {module: set(find_imported_modules(source)) - {module} for module, source in sources.items()}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_imports_run_one_way():
    assert len(SOURCES) > 100
    upward_imports = [
        (module, imported)
        for module, source in SOURCES.items()
        for imported in find_imported_modules(source)
        if get_layer_index(imported) > get_layer_index(module)
    ]
    assert upward_imports == []
    assert not (ROOT / "kernels/__init__.py").exists()


def test_imports_have_no_cycle():
    assert find_cycle(SOURCES) is None


def test_a_cycle_through_a_deferred_import_is_detected():
    planted = {"flashpos_kernels.runtime.plan": "def load():\n    from flashpos_kernels.runtime import launch"}
    kernel_sources = {module: source for module, source in SOURCES.items() if module.startswith("flashpos_kernels")}
    assert "flashpos_kernels.runtime.launch" in find_cycle(kernel_sources | planted)


@pytest.mark.parametrize(("module", "pattern"), PRIVATE_PATTERNS.items(), ids=list(PRIVATE_PATTERNS))
def test_one_file_of_the_library_uses_a_private_interface(module, pattern):
    users = [name for name, source in SOURCES.items() if re.search(pattern, source) and "_bench" not in name]
    assert users == [module]
