"""The same tests run on a GPU and, without one, in Triton's interpreter."""

import inspect
import os
import sys
import tempfile

import pytest
import torch

from flashpos_bench.simulation.interpreter import use_interpreter
from subprocesses import get_dry_run_executor, run_in_subprocesses

if not torch.cuda.is_available():
    use_interpreter()
os.environ.pop("FLASHPOS_BACKEND", None)
os.environ.pop("FLASHPOS_WITHOUT", None)
os.environ.pop("FLASHPOS_TILE_TABLE", None)
os.environ["XDG_CONFIG_HOME"] = (_TEMPORARY_CONFIG_DIRECTORY := tempfile.TemporaryDirectory()).name
torch.set_num_threads(1)

_SCAN_BLOCK_SIZES = {
    "attention.common.alibi_pruning._KEYS_PER_SCAN": 64,
    "attention.backward._KEY_RANGES_PER_SCAN": 2,
    "attention.common.seqlen_info._SCAN_BLOCK_SIZE": 32,
    "attention.stream_k._ITEMS_PER_SCAN": 2,
    "cache.mixed_batch._SEQUENCES_PER_SCAN": 4,
    "cache.varlen._TOKENS_PER_PASS": 32,
    "cache.metadata._ENTRIES_PER_SCAN": 2,
}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if (marker := pyfuncitem.get_closest_marker("dry_run")) is None:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.function).parameters}
    executor = get_dry_run_executor(arguments.get("sm", 90), **marker.kwargs)
    run_in_subprocesses([executor], pyfuncitem.function, **arguments)
    return True


@pytest.fixture(autouse=True)
def seed_torch(request):
    torch.manual_seed(request.getfixturevalue("seed") if "seed" in request.fixturenames else 0)


@pytest.fixture(autouse=True)
def reset_compiler():
    """torch.compile's limit on recompilations is for each function, and tests share transformers' functions."""
    yield
    if (dynamo := sys.modules.get("torch._dynamo.utils")) and dynamo.counters:
        dynamo.counters.clear()
        torch.compiler.reset()


class _KernelNameRecorder(list):
    has_recorded_launch = False

    def append(self, launch):
        super().append(launch.name)
        self.has_recorded_launch = True


@pytest.fixture
def kernels(monkeypatch):
    """Send CPU tensors to the kernels too, and yield the names of those launched.

    A test that launches none fails, since it would have compared the reference with itself. Outputs and scratch start
    as NaN or −1, so that an element that no kernel wrote shows.
    """
    from flashpos_kernels.runtime import codegen

    def allocate_with_nan(*arguments, **options):
        tensor = empty_strided(*arguments, **options)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 255)

    names, empty_strided = _KernelNameRecorder(), torch.empty_strided
    monkeypatch.setenv("FLASHPOS_BACKEND", "triton")
    monkeypatch.setattr(codegen, "_observers", [names])
    monkeypatch.setattr(codegen, "_allocate", allocate_with_nan)
    yield names
    assert names.has_recorded_launch, "no kernel ran"


@pytest.fixture(params=["kernels", "cpu"])
def device(request):
    """Run a test on both backends, and return the device of each."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue("kernels")
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def sm90_kernel(kernels):
    """Without a GPU, dispatch to the emulated sm90 kernel as on an H100. Fail a test that does not launch it."""
    if torch.cuda.is_available():
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs sm_90")
        yield
    else:
        from flashpos_bench.simulation.emulator import emulate_sm90

        with emulate_sm90():
            yield
    assert "sm90_forward_kernel" in kernels


@pytest.fixture
def small_tiles(monkeypatch, request):
    """Use small, unequal tile sizes, so that short inputs have many tiles, and enable tile pruning at any length.

    The sizes apply to the Triton kernels, so the sm90 kernel is disabled unless the test requests its fixture.
    """
    import triton

    from flashpos_kernels.attention import dispatch, split_kv
    from flashpos_kernels.runtime.launch import disable_kernels
    from flashpos_kernels.runtime.tile_table import TileConfig, override_tile_configs

    monkeypatch.setattr(dispatch, "MAX_UNPRUNED_KEYS", 0)
    monkeypatch.setattr(split_kv, "MIN_KEYS_PER_SPLIT", 32)
    if not torch.cuda.is_available():
        # Shrink scans too, so that they take several passes. Compiled kernels reject a change of their constants.
        for name, size in _SCAN_BLOCK_SIZES.items():
            # The sm90 kernel's tiles are 128 keys wide.
            factor = 4 if "KEYS" in name and "sm90_kernel" in request.fixturenames else 1
            monkeypatch.setattr(f"flashpos_kernels.{name}", triton.language.constexpr(size * factor))
    monkeypatch.setattr("flashpos_kernels.attention.split_kv._MERGE_TILE_ELEMENTS", 128)
    tiles = {
        "forward": TileConfig(32, 16, 4, 2),
        "query_gradient": TileConfig(32, 32, 4, 2),
        "key_gradient": TileConfig(32, 16, 4, 2),
        "decode": TileConfig(32, 32, 4, 2),
    }
    with override_tile_configs(**tiles), disable_kernels(*[] if "sm90_kernel" in request.fixturenames else ["engine"]):
        yield


@pytest.fixture
def small_cache_growth(monkeypatch):
    """Make a transformers model's cache grow and evict tokens within a few steps."""
    monkeypatch.setattr("flashpos.hf.cache.MIN_FREE_SLOTS", 2)


@pytest.fixture
def graphs(monkeypatch):
    from stand_in_graph import install_counting_graph

    return install_counting_graph(monkeypatch)


@pytest.fixture
def memory_checks():
    """In the interpreter, fail on an out-of-bounds access or a race. On a GPU, use compute-sanitizer."""
    if torch.cuda.is_available():
        yield
    else:
        from memory_guard import guard_memory_accesses

        with guard_memory_accesses():
            yield


@pytest.fixture
def sm90_inputs(sm90_kernel, monkeypatch, request):
    """Make the property tests of the module draw 16-bit dtypes, and layouts that TMA can read."""
    monkeypatch.setattr(request.module, "DTYPES", request.module.DTYPES[1:])
    monkeypatch.setattr("support.LAYOUTS", ["dense", "transposed"])
