"""All uses of the private interfaces of transformers and accelerate, so that a new release can break only this file.

Importing this module does not import transformers.
"""

import functools
import gc
import inspect
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedConfig, PreTrainedModel

# The config attribute behind `_attn_implementation`. Unlike that property, setting it leaves sub-configs unchanged.
ATTENTION_IMPLEMENTATION_ATTRIBUTE = "_attn_implementation_internal"
# The private methods of generate() that `patch` replaces.
PREPARE_CACHE_METHOD, CANDIDATE_GENERATOR_METHOD = "_prepare_cache_for_generation", "_get_candidate_generator"
# The methods and module-level functions that the supported attention modules call. Each family has a subset.
ATTENTION_METHOD_NAMES = "forward", "_reshape", "_split_heads", "_merge_heads"
ATTENTION_FUNCTION_NAMES = "dropout_add", "build_alibi_tensor", "build_mpt_alibi_tensor", "_get_alibi_slopes"
ROTATION_FUNCTION_NAMES = "apply_rotary_pos_emb", "rotate_half", "_apply_rotary_emb"

_MASK_PREPROCESSING_PARAMETERS = "config", "inputs_embeds", "attention_mask", "cache", "position_ids"


def is_transformers_class(cls: type) -> bool:
    """Return False for remote code or a subclass, which may share a name with transformers' class."""
    return cls.__module__.startswith("transformers.models.")


def get_config_class_names() -> dict[str, str]:
    """Return the name of transformers' own config class for each `model_type`, without those of remote code."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return CONFIG_MAPPING_NAMES


def get_attention_implementation(config: "PreTrainedConfig | None") -> str | None:
    return getattr(config, "_attn_implementation", None)


def reset_attention_implementation(model: "PreTrainedModel") -> None:
    """Select the implementation that the model gets by default."""
    setattr(model.config, ATTENTION_IMPLEMENTATION_ATTRIBUTE, model.get_correct_attn_implementation(None))


def uses_attention_interface(model: "PreTrainedModel") -> bool:
    """Return True if the model's layers look their attention function up in `AttentionInterface`."""
    # SAM's vision towers select their attention class from a fixed table, although their files use the interface.
    is_sam_vision_tower = model.config.model_type.endswith(("sam_vision_model", "sam_hq_vision_model"))
    return not is_sam_vision_tower and model._can_set_attn_implementation()


def has_run_post_init(model: "PreTrainedModel") -> bool:
    return "all_tied_weights_keys" in vars(model)


def is_output_capturing_hook(hook: object) -> bool:
    """Return True for the hooks that `output_hidden_states` installs. They do nothing in calls without it."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def register_falcon_implementation(name: str) -> None:
    """Add `name` to Falcon's own table of attention classes, which it has in transformers 5.17."""
    from transformers.models.falcon import modeling_falcon

    getattr(modeling_falcon, "FALCON_ATTENTION_CLASSES", {})[name] = modeling_falcon.FalconAttention


def allow_in_continuous_batching(name: str) -> None:
    """Keep `generate_batch` from replacing or rejecting this implementation, which is not on its allowlist."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    switch_implementation = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch_implementation)
    def switch_other_implementation(manager: object, model: "PreTrainedModel", *args: object, **kwargs: object) -> None:
        if get_attention_implementation(model.config.get_text_config()) != name:
            switch_implementation(manager, model, *args, **kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_other_implementation


def get_paged_cache_classes() -> tuple[type, ...]:
    """Return `generate_batch`'s cache class, and the dummy with which later releases profile a model."""
    from transformers.generation.continuous_batching import cache

    return tuple(getattr(cache, name) for name in ("PagedAttentionCache", "HookedDummyCache") if hasattr(cache, name))


def wrap_mask_preprocessing(adjust_result: Callable[[dict[str, Any], tuple[Any, ...]], tuple[Any, ...]]) -> None:
    """Pass the first step of every mask builder through `adjust_result(arguments by name, result)`.

    The result starts with: early exit, attention mask, packed sequence ids, query count, key count.
    """
    from transformers import masking_utils

    preprocess = masking_utils._preprocess_mask_arguments

    @functools.wraps(preprocess)
    def preprocess_and_adjust(*args: object, **kwargs: object) -> tuple[Any, ...]:
        result = preprocess(*args, **kwargs)
        return adjust_result(dict(zip(_MASK_PREPROCESSING_PARAMETERS, args, strict=False), **kwargs), result)

    masking_utils._preprocess_mask_arguments = preprocess_and_adjust


def inspect_mask_closure(function: object) -> tuple[str, dict[str, Any]]:
    """Return the name of the `masking_utils` factory that created this closure, or "", and its captured variables."""
    from transformers import masking_utils

    if not inspect.isfunction(function) or function.__code__.co_filename != masking_utils.__file__:
        return "", {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__code__.co_qualname.partition(".")[0], {name: cell.cell_contents for name, cell in cells}


def wrap_model_classes(wrap_forward: Callable[[type], None]) -> None:
    """Call `wrap_forward` on all subclasses of PreTrainedModel, present and future."""
    from transformers import PreTrainedModel

    init_subclass = vars(PreTrainedModel)["__init_subclass__"].__func__

    def init_and_wrap_subclass(cls: type, **kwargs: object) -> None:
        init_subclass(cls, **kwargs)
        wrap_forward(cls)

    PreTrainedModel.__init_subclass__ = classmethod(init_and_wrap_subclass)
    pending_classes: list[type] = [PreTrainedModel]
    while pending_classes:
        wrap_forward(cls := pending_classes.pop())
        pending_classes += cls.__subclasses__()
    # accelerate's hooks hold the bound `forward` from when the model was loaded, so rebind it to the wrapped one.
    for model in (instance for instance in gc.get_objects() if issubclass(type(instance), PreTrainedModel)):
        forward, bound_forward = type(model).forward, vars(model).get("_old_forward")
        if inspect.ismethod(bound_forward) and bound_forward.__func__ is getattr(forward, "__wrapped__", None):
            vars(model)["_old_forward"] = types.MethodType(forward, model)


def has_accelerate_hook(module: "Module") -> bool:
    return hasattr(module, "_hf_hook")


def get_forward_attribute(module: "Module") -> str:
    """Return the attribute to patch: accelerate's offloading hooks replace `forward`, and call `_old_forward`."""
    return "_old_forward" if has_accelerate_hook(module) else "forward"


def restore_forward(module: "Module") -> None:
    """Make the module run its class's `forward` again, inside any hook of accelerate's."""
    if has_accelerate_hook(module):
        vars(module)["_old_forward"] = types.MethodType(type(module).forward, module)
    else:
        vars(module).pop("forward", None)
