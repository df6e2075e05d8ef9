"""The names that pickles refer to, and the one migration of pickles without a format version.

Those come from flashpos 0.1 and from the layout of commit 12a5e0a. They hold private module paths, class names and
attribute names. Every such string in this file describes stored data, and must not follow a rename.
"""

import functools
import gc
import importlib.abc
import importlib.machinery
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Self

import numpy as np
import torch

from flashpos import compat, hf
from flashpos.core import pickling
from flashpos.core.pickling import State, create_object
from flashpos.hf.patching.apply import patch_after_init
from flashpos.hf.patching.attribute_edits import AttributeEditLog

__all__ = ["create_object"]


def __getattr__(name: str) -> Callable[..., object]:
    """Resolve the functions that a pickle of a patched model refers to."""
    if not name.startswith("hf_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pickling.find_stored(pickling.stored_functions, name)


class _PlaceholderTuple(tuple[object, ...]):
    """Collects the arguments of a named tuple or of a constructor."""

    def __new__(cls, *arguments: object) -> Self:
        return super().__new__(cls, arguments)


_SCALINGS = "Linear NTKAware DynamicNTK YaRN LongRoPE Llama3 Proportional Frequencies"
# By old module: the prefix of the public objects that it defined, and their names.
_LEGACY_PUBLIC_NAMES = {
    "alibi": ("", "alibi_slopes"),
    "cache": ("", "KVCache"),
    "cached": ("", "append_to_cache cached_attention"),
    "full_attention": ("", "attention packed_attention"),
    "merge": ("", "merge_attention"),
    "rope": ("", "Rope RopeTables"),
    "rotary": ("", "apply_rope apply_rope_"),
    "scalings": ("", _SCALINGS),
    "sinusoid": ("", "sinusoidal add_sinusoidal add_sinusoidal_"),
    "cache.kv_cache": ("", "KVCache"),
    "compat.attention": (
        "compat.",
        "flash_attn_func flash_attn_kvpacked_func flash_attn_qkvpacked_func flash_attn_varlen_func "
        "flash_attn_varlen_kvpacked_func flash_attn_varlen_qkvpacked_func",
    ),
    "compat.kvcache": ("compat.", "flash_attn_with_kvcache"),
    "compat.padding": (
        "compat.",
        "index_first_axis index_put_first_axis pad_input unpad_input unpad_input_for_concatenated_sequences",
    ),
    "compat.rotary": ("compat.", "apply_rotary_emb apply_rotary_emb_kv_ apply_rotary_emb_qkv_ liger_rotary_pos_emb"),
    "compat.rotary_embedding": ("compat.", "RotaryEmbedding"),
    "functional.attention": ("", "attention packed_attention"),
    "functional.cached": ("", "append_to_cache cached_attention"),
    "functional.merge": ("", "merge_attention"),
    "functional.paged": ("", "paged_attention refresh_key_norms write_to_pages"),
    "functional.rope": ("", "apply_rope apply_rope_"),
    "functional.sinusoidal": ("", "sinusoidal add_sinusoidal add_sinusoidal_"),
    "hf.cache": ("hf.", "Cache"),
    "hf.patching": ("hf.", "patch register unpatch why_uncaptured"),
    "hf.schemes": ("hf.", "rope_from_config scale_from_config slopes_from_config"),
    "schemes.alibi": ("", "alibi_slopes"),
    "schemes.rope": ("", "Rope RopeTables"),
    "schemes.scalings": ("", _SCALINGS),
}
# By old module and private name: the current class's stored name, or the base of a placeholder that collects state.
_LEGACY_PRIVATE_NAMES: dict[str, dict[str, str | type]] = {
    "ledger": {"Ledger": object},
    "page_pool": {"PagePool": object},
    "cache.drafts": {"Drafts": dict, "Tree": _PlaceholderTuple},
    "cache.ledger": {"Ledger": object},
    "cache.page_pool": {"PagePool": object, "Holdings": _PlaceholderTuple},
    "cache.storage": {"Storage": object},
    "hf.architectures": dict.fromkeys(
        "Architecture _add_residual _grouped _mpt _no_bias _phi3 _separate _separate_and_normed _unchanged".split(),
        object,
    ),
    "hf.cache": {"CacheLayer": "hf.cache_layer", "prepare_cache": object},
    "hf.calls": {"DecoderForward": object, "HeadForward": "hf.head_forward"},
    "hf.device_values": {"Constant": object},
    "hf.frequencies": {"OwnRotaryForward": object},
    "hf.generation": dict.fromkeys(
        "Generate _drafter _prepare_inputs _refuse_continuous_batching _start".split(), object
    ),
    "hf.graphs": {},
    "hf.graphs.shelf": {"Shelf": _PlaceholderTuple},
    "hf.layers": dict.fromkeys(("AttentionForward", "RotaryForward", "Slopes"), object),
    "hf.patching": {
        "Record": "hf.patch_record",
        "_Record": "hf.patch_record",
        "_refuse_options": object,
        "_switch": object,
    },
}
_LEGACY_MODULES = {
    f"flashpos.{path}" for path in (*_LEGACY_PUBLIC_NAMES, *_LEGACY_PRIVATE_NAMES, "functional", "schemes")
}


def _add_legacy_names(module: ModuleType) -> None:
    """Add the names that `module` no longer defines. They resolve on first use, since some import transformers."""
    path = module.__name__.removeprefix("flashpos.")
    prefix, public_names = _LEGACY_PUBLIC_NAMES.get(path, ("", ""))
    private_names = _LEGACY_PRIVATE_NAMES.get(path, {})
    original_getattr = vars(module).get("__getattr__")

    @functools.cache
    def get_attribute(name: str) -> object:
        if name in public_names.split():
            return operator.attrgetter(prefix + name)(sys.modules["flashpos"])
        if isinstance(target := private_names.get(name), str):
            return pickling.find_stored(pickling.stored_classes, target)
        if target is not None:
            return type(name, (target,), {"__module__": module.__name__})
        if original_getattr is not None:
            return original_getattr(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = get_attribute


class _LegacyLoader(importlib.abc.Loader):
    """Executes the real module, if one exists at the old path, and then adds the old names."""

    def __init__(self, real_loader: importlib.abc.Loader | None) -> None:
        self.real_loader = real_loader

    def __getattr__(self, name: str) -> object:
        return getattr(self.real_loader, name)

    def exec_module(self, module: ModuleType) -> None:
        if self.real_loader is not None:
            self.real_loader.exec_module(module)
        _add_legacy_names(module)


class _LegacyFinder(importlib.abc.MetaPathFinder):
    """Makes the old module paths importable.

    Entries in `sys.modules` would instead hide the real modules that are imported only with transformers.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in _LEGACY_MODULES:
            return None
        for finder in sys.meta_path:
            if not isinstance(finder, _LegacyFinder) and (spec := finder.find_spec(fullname, path, target)):
                if spec.loader is not None:  # A directory that holds only stale bytecode has none.
                    spec.loader = _LegacyLoader(spec.loader)
                    return spec
        return importlib.machinery.ModuleSpec(fullname, _LegacyLoader(None), is_package=True)


def _set_state(instance: pickling.Serializable, state: State) -> None:
    instance.__setstate__(state | {pickling.VERSION_KEY: 1})


def _select_keys(legacy_state: Mapping[str, object], names: str) -> State:
    return {name: legacy_state[name] for name in names.split()}


def _omit_keys(legacy_state: State, names: str) -> State:
    return {name: value for name, value in legacy_state.items() if name not in names.split()}


def _load_value(value: pickling.Serializable, legacy_state: State) -> None:
    _set_state(value, _omit_keys(legacy_state, "spec"))


def _load_attention(module: pickling.Serializable, legacy_state: State) -> None:
    legacy_hook = operator.attrgetter("_follow_weights")(pickling.stored_classes["nn.Attention"])
    hooks = legacy_state["_load_state_dict_post_hooks"]
    hooks.update({key: None for key, hook in hooks.items() if hook is legacy_hook})
    slopes = {"alibi_slope_values": legacy_state["_slope_values"], "alibi_slope_tensor": legacy_state["_slopes"]}
    _set_state(module, {"dropout": 0.0} | _omit_keys(legacy_state, "_slope_values _slopes") | slopes)


_CACHE_ARGUMENTS = "batch max_length kv_heads head_dim value_dim dtype page_size key_scale value_scale"


def _load_kv_cache(cache: pickling.Serializable, legacy_state: State) -> None:
    translate_state = _translate_12a5e0a_cache if "storage" in legacy_state else _translate_0_1_cache
    arguments, block_table = _select_keys(legacy_state, _CACHE_ARGUMENTS), legacy_state["block_table"]
    _set_state(cache, {"arguments": arguments, "block_table": block_table, **translate_state(legacy_state)})


def _translate_12a5e0a_cache(legacy_state: State) -> State:
    storage, tracker, allocation = vars(legacy_state["storage"]), vars(legacy_state["ledger"]), None
    if tracker["pool"] is not None:
        allocator = vars(tracker["pool"])
        pages, _, first_entries, end_entries, _ = allocator["held"]
        allocation = _build_page_allocation(pages, first_entries, end_entries, allocator["reserved"])
    are_lengths_known = tracker["_recorded"] is not None and not tracker["compiled"]
    internal_names = "device storage block_table ledger drafts _lengths_lent _lengths_shared _stepped _lengths_version"
    return {
        **_select_keys(storage, "keys values key_scales value_scales key_norms lengths failed"),
        "speculative_ranges": storage["trees"],
        "keys_exposed": storage["ever_lent"],
        "tile_pruning_disabled": storage["_distrusted"],
        "page_allocation": allocation,
        "host_lengths": (tracker["_recorded"] + tracker["_grown"]).tolist() if are_lengths_known else None,
        "tracks_lengths": tracker["_counts"],
        "window_starts": tracker["_behind"].tolist(),
        "speculative_trees": {
            seq_index: {"start": start, "num_tokens": num_tokens, "parents": parents}
            for seq_index, (start, num_tokens, parents) in legacy_state["drafts"].items()
        },
        "lengths_exposed": legacy_state["_lengths_lent"],
        "lengths_shared": legacy_state["_lengths_shared"],
        "has_stepped": legacy_state["_stepped"],
        "attributes": _omit_keys(legacy_state, f"{_CACHE_ARGUMENTS} {internal_names}"),
    }


def _translate_0_1_cache(legacy_state: State) -> State:
    """Translate the state of a 0.1 cache.

    Its key norms could be stale, so they are dropped. Its lengths are read from the device: no CUDA graph that could
    change them is stored with the cache.
    """
    capacities, allocation = legacy_state["max_length"], None
    if legacy_state["_pool"] is not None:
        allocator = vars(legacy_state["_pool"])
        allocation = _build_page_allocation(
            allocator["_pages"], 0 * allocator["held"], allocator["held"], allocator["reserved"]
        )
        capacities = np.minimum(allocator["held"] * legacy_state["page_size"], capacities)
    return {
        **_select_keys(legacy_state, "keys values lengths"),
        **dict.fromkeys(("key_scales", "value_scales", "key_norms", "failed", "speculative_ranges")),
        **dict.fromkeys(("keys_exposed", "tile_pruning_disabled", "lengths_exposed", "lengths_shared"), False),
        "page_allocation": allocation,
        "host_lengths": np.clip(legacy_state["lengths"].tolist(), 0, capacities).tolist(),
        "tracks_lengths": allocation is not None or legacy_state["block_table"] is None,
        "window_starts": [0] * legacy_state["batch"],
        "speculative_trees": {},
        "has_stepped": False,
        "attributes": {},
    }


def _build_page_allocation(
    pages: np.ndarray, first_entries: np.ndarray, end_entries: np.ndarray, reserved_lengths: np.ndarray
) -> State:
    return {
        "pages": pages.tolist(),
        "first_entries": first_entries.tolist(),
        "end_entries": end_entries.tolist(),
        "reserved_lengths": reserved_lengths.tolist(),
    }


def _load_hf_cache(cache: pickling.Serializable, legacy_state: State) -> None:
    arguments = legacy_state["layer_class_to_replicate"].args
    expected_length, reserve = arguments if len(arguments) == 2 else (arguments[0], 0)  # 0.1 had no `reserve`.
    state = {
        "expected_length": expected_length,
        "reserve": reserve,
        "record_past": False,
        "layers": legacy_state["layers"],
    }
    _set_state(cache, state | {"attributes": _omit_keys(legacy_state, "layers layer_class_to_replicate")})


def _load_hf_cache_layer(layer: pickling.Serializable, legacy_state: State) -> None:
    state = {
        "expected_length": legacy_state["expected_length"],
        "reserve": legacy_state.get("reserve", 0),
        "record_past": False,
        "committed_length": 0,
        "kv_cache": legacy_state["store"],
        "num_cached_tokens": legacy_state["held"],
        "num_dropped_tokens": legacy_state["dropped"],
        # 0.1 had 0 for a layer without a window.
        "window_left": legacy_state["reach"] if legacy_state["dropped"] else legacy_state["reach"] or None,
        "assigned_tensors": legacy_state.get("assigned"),
        "views_exposed": legacy_state.get("lent", False),
        "captured": legacy_state.get("captured", False),
        "inherited_failed": None,
    }
    _set_state(layer, state)


def _load_head_forward(forward: pickling.Serializable, legacy_state: State) -> None:
    _set_state(forward, {"model": legacy_state["model"], "wrapped_forward": legacy_state["inner"]})


_PEFT_METHOD = "base_model_prepare_inputs_for_generation"


def _call_after_setstate(module: torch.nn.Module, callback: Callable[[], None]) -> None:
    """Call `callback` once `module` has its state. pickle finds `__setstate__` on the instance, not only the class."""
    set_state = module.__setstate__

    def set_state_and_call(state: State) -> None:
        vars(module).pop("__setstate__", None)
        set_state(state)
        callback()

    vars(module)["__setstate__"] = set_state_and_call


def _is_uninitialized(module: torch.nn.Module) -> bool:
    return "_modules" not in vars(module)


def _load_patch_record(record: object, legacy_state: State) -> None:
    """Replace the old patch once all modules have their state. The record is part of it, so it is loaded earlier."""
    model = legacy_state["configs"][0][0]
    # A PEFT model that `patch` was given.
    wrappers = [owner for owner, name, _ in legacy_state["replaced"] if name == _PEFT_METHOD]
    root = wrappers[0] if wrappers else model
    # The generator yields each module before it reads that module's children.
    if (pending := next(filter(_is_uninitialized, root.modules()), None)) is not None:
        _call_after_setstate(pending, functools.partial(_load_patch_record, record, legacy_state))
        return
    overrides, capture = {}, True
    if "hook" in legacy_state:  # 0.1, which had no overrides.
        legacy_state["hook"].remove()
    else:
        overrides, graph_cache = _find_overrides(model), legacy_state["shelf"]
        capture = graph_cache[0] if isinstance(graph_cache, tuple) else graph_cache.__getstate__()["capture"]
    del vars(model)["_flashpos_patch"]
    AttributeEditLog(legacy_state["replaced"], legacy_state["added"]).undo_edits()
    if any(name == "set_attn_implementation" for _, name in legacy_state["added"]):
        hf.register()
        patch_after_init(model)
    hf.patch(root, **overrides, capture=capture)
    for module in root.children():
        _replace_stale_methods(module, model)
    # Modules do not know their parents, and those around the model get their state after it.
    for candidate in gc.get_objects():
        if issubclass(type(candidate), torch.nn.Module) and _is_uninitialized(candidate):
            _call_after_setstate(candidate, functools.partial(_update_enclosing_module, candidate, model, overrides))


def _find_overrides(model: torch.nn.Module) -> State:
    """Return the `rope` or `alibi_slopes` that `patch` was given, which only the old `forward`s hold."""
    values = [value for module in model.modules() for value in vars(module).values()]
    forwards = {type(value).__name__: value for value in values}
    if "RotaryForward" in forwards:
        ropes_by_layer_type = vars(forwards["RotaryForward"])["by_layer_type"]
        if any(ropes_by_layer_type.values()):
            return {"rope": ropes_by_layer_type.get(None, ropes_by_layer_type)}
    if "AttentionForward" in forwards and (slopes := vars(forwards["AttentionForward"])["slopes"]) is not None:
        stored_slopes = torch.tensor(vars(slopes)["_values"], dtype=torch.float32, device="cpu")
        if not stored_slopes.equal(hf.slopes_from_config(model.config, device="cpu")):
            return {"alibi_slopes": stored_slopes}
    return {}


def _update_enclosing_module(candidate: torch.nn.Module, model: torch.nn.Module, overrides: State) -> None:
    """Update a module that contains `model`: the config of a head must hold its decoder's overrides too."""
    if overrides and "config" in vars(candidate) and model in candidate.children():
        hf.patch(model, **overrides)
    _replace_stale_methods(candidate, model)


def _replace_stale_methods(wrapper: torch.nn.Module, model: torch.nn.Module) -> None:
    """Replace the old patch's `prepare_inputs_for_generation`, to which PEFT's modules keep a reference."""
    for name in (_PEFT_METHOD, "prepare_inputs_for_generation"):
        method = vars(wrapper).get(name)
        if isinstance(method, functools.partial) and method.args and method.args[0] is model:
            vars(wrapper)[name] = model.prepare_inputs_for_generation


def _import_hf_modules() -> None:
    """Import every module that defines a stored class or function and needs transformers."""
    from flashpos.hf import generation  # noqa: F401
    from flashpos.hf.patching import model_forward  # noqa: F401


def install(package: ModuleType) -> None:
    """Give the public functions of `package` their public paths, and register the migration."""
    for module in (package, compat, hf):
        for name in module.__all__:
            if inspect.isfunction(function := vars(module).get(name)):
                function.__module__ = module.__name__
    # It only allocates: with `weights_only`, torch sets the state of no class that the caller has not allowed.
    torch.serialization.add_safe_globals([create_object])
    pickling.lazy_importers.append(_import_hf_modules)
    pickling.legacy_loaders.update(
        dict.fromkeys(("Rope", "RopeTables", *_SCALINGS.split()), _load_value),
        **dict.fromkeys(("nn.LearnedEmbedding", "nn.SinusoidalEmbedding", "compat.RotaryEmbedding"), _set_state),
        **{
            "KVCache": _load_kv_cache,
            "nn.Attention": _load_attention,
            "hf.Cache": _load_hf_cache,
            "hf.cache_layer": _load_hf_cache_layer,
            "hf.head_forward": _load_head_forward,
            "hf.patch_record": _load_patch_record,
        },
    )
    # Old pickles name this method as a hook, which `_load_attention` replaces.
    if not hasattr(attention_class := pickling.stored_classes["nn.Attention"], "_follow_weights"):
        attention_class._follow_weights = object()  # type: ignore[attr-defined]
    for name in _LEGACY_MODULES & sys.modules.keys():
        _add_legacy_names(sys.modules[name])
    sys.meta_path.insert(0, _LegacyFinder())
