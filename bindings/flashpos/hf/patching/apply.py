"""`patch` and `unpatch`: run one transformers model on the fused kernels, and restore it.

Besides calling `register`, `patch` only sets instance attributes on the model's modules. A `PatchRecord` logs each:

    rotary_emb.forward    returns a `Rope` and the positions instead of cos and sin     layer_forward.RotaryForward
    attention.forward     projects QKV, and calls the RoPE and attention kernels        layer_forward.AttentionForward
    decoder.forward       validates the call, and finds packed-sequence boundaries      model_forward.DecoderForward
    model.generate        uses `hf.Cache`, and replays decode steps from CUDA graphs    generation.GenerateWrapper

In this package the decoder is the stack of layers (`LlamaModel`), the model is the outermost `PreTrainedModel`
(`LlamaForCausalLM`), and a wrapper is a module around that, from PEFT or `torch.compile`.

`import flashpos` must not import transformers, so functions import the modules that need it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Module

from flashpos.core.pickling import SerializableObject, State, store_function_as
from flashpos.core.validation import validate_bool
from flashpos.hf.config.edits import copy_configs, set_config_fields
from flashpos.hf.config.load import get_config_fields
from flashpos.hf.config.override_fields import build_rope_fields
from flashpos.hf.config.overrides import ROPE_FIELD, SLOPES_FIELD, read_rope_override
from flashpos.hf.extra import import_transformers
from flashpos.hf.patching import validation
from flashpos.hf.patching.architectures import ARCHITECTURES, Architecture
from flashpos.hf.patching.attribute_edits import AttributeEdit, AttributeEditLog
from flashpos.hf.transformers_private import (
    get_attention_implementation,
    reset_attention_implementation,
    restore_forward,
    uses_attention_interface,
)
from flashpos.schemes.rope import Rope

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    from flashpos.hf.cuda_graphs.graph_cache import GraphCache

PATCH_RECORD_ATTRIBUTE = "_flashpos_patch"
# PEFT saves the model's `prepare_inputs_for_generation` under this name, and restores it after each generate().
_PEFT_SAVED_METHOD = "base_model_prepare_inputs_for_generation"
_PATCHED_ELSEWHERE_MESSAGE = (
    "model was patched through an enclosing model or a submodule: pass the one that patch was given"
)


@dataclass
class PatchRecord(AttributeEditLog, SerializableObject, stored_name="hf.patch_record"):
    """The state of a patched model: its CUDA graphs, and everything that `unpatch` restores."""

    original_module_configs: list[AttributeEdit]
    original_config: "PreTrainedConfig"
    graph_cache: "GraphCache"
    # The previous values of the config fields that a `rope` or `alibi_slopes` override has set. None means absent.
    original_fields: dict[str, object] = field(default_factory=dict)

    def _export_state(self) -> State:
        return {
            "replaced_attributes": self.replaced_attributes,
            "added_attributes": self.added_attributes,
            "original_module_configs": self.original_module_configs,
            "original_config": self.original_config,
            "original_config_fields": self.original_fields,
            "graph_cache": self.graph_cache,
        }

    def _import_state(self, state: State) -> None:
        self.replaced_attributes = state["replaced_attributes"]
        self.added_attributes = state["added_attributes"]
        self.original_module_configs = state["original_module_configs"]
        self.original_config = state["original_config"]
        self.original_fields = state["original_config_fields"]
        self.graph_cache = state["graph_cache"]
        register()  # The unpickled config names "fused_position", and this process may never have called `patch`.


def register() -> None:
    """Register attn_implementation="fused_position" with transformers. Repeated calls have no effect.

    Any model that uses transformers' `AttentionInterface` can then be built with that name. If `patch` supports its
    family, it is patched at the end of its constructor. `patch` calls this function itself.

    Raises:
        ImportError: transformers is not installed.
    """
    import_transformers()
    from flashpos.hf.attention.registration import register_attn_implementation

    register_attn_implementation(patch_after_init)


def patch[Model: Module](
    model: Model,
    rope: Rope | Mapping[str, Rope] | None = None,
    *,
    alibi_slopes: Tensor | None = None,
    capture: bool | None = None,
) -> Model:
    """Run the RoPE, ALiBi and attention of `model` on the fused kernels, in place. Other instances are unaffected.

    On a model that is already patched, only the given arguments are applied. `rope` and `alibi_slopes` are stored in
    the model's config until `unpatch`, so `save_pretrained` keeps them. After an error the model is unchanged.

    Args:
        model: A transformers model of the Llama, Qwen 2 or 3, Mistral, Mixtral, Gemma 3, Phi-3, GPT-NeoX, gpt-oss,
            Falcon, BLOOM or MPT family, or a module that wraps exactly one, such as a PEFT model.
        rope: Replaces the RoPE of a RoPE model. It must have the model's `head_dim` and no `sections`. If layer types
            differ in their RoPE, as in Gemma 3, pass a dict from layer type to `Rope`.
        alibi_slopes: Replaces the slopes of an ALiBi model. float32 [num_heads], finite, without `requires_grad`.
        capture: Whether generate() replays its decode step from a CUDA graph. True and False both free the cached
            graphs. None keeps the current setting, which is initially True.

    Returns:
        `model`.

    Raises:
        ImportError: transformers is not installed.
        TypeError: `model` does not hold exactly one transformers model, or another argument has the wrong type.
        ValueError: The family or a config option is unsupported; the attention code is remote or has been replaced;
            `rope` or `alibi_slopes` does not fit the model; or an enclosing model or a submodule was patched instead.
    """
    if capture is not None:
        validate_bool("capture", capture)
    register()
    unwrapped = validation.unwrap_model(model)
    record = _get_patch_record(unwrapped)
    if record is None and _has_patched_attention(unwrapped):
        raise ValueError(_PATCHED_ELSEWHERE_MESSAGE)

    if record is None or rope is not None or alibi_slopes is not None:
        from flashpos.hf.patching.edit_builders import build_alibi_slope_edits, build_rotary_edits

        # All validation precedes the first edit.
        decoder, architecture = validation.find_decoder(unwrapped)
        rope_override = read_rope_override(decoder.config) if rope is None else rope
        edits = build_rotary_edits(decoder, rope_override)
        override_fields = _build_override_fields(record, decoder, rope, alibi_slopes)

        if record is None:
            record = _install_patch(model, unwrapped, decoder, architecture)
        if alibi_slopes is not None:
            edits += build_alibi_slope_edits(decoder, alibi_slopes)
        record.apply_edits(edits)
        if override_fields:
            previous_fields = {name: getattr(decoder.config, name, None) for name in override_fields}
            record.original_fields = previous_fields | record.original_fields
            _update_config(unwrapped, record, override_fields)

    if capture is not None:
        record.graph_cache.enabled = capture
        record.graph_cache.clear()
    return model


def unpatch[Model: Module](model: Model) -> Model:
    """Undo `patch` in place: restore the model's modules and config, and free its CUDA graphs.

    A model that was built with attn_implementation="fused_position" gets transformers' default implementation.

    Args:
        model: The model that `patch` was given. If it is not patched, nothing changes.

    Returns:
        `model`.

    Raises:
        TypeError: `model` does not hold exactly one transformers model.
        ValueError: An enclosing model or a submodule was patched instead.
    """
    unwrapped = validation.unwrap_model(model)
    if _get_patch_record(unwrapped) is None:
        if _has_patched_attention(unwrapped):
            raise ValueError(_PATCHED_ELSEWHERE_MESSAGE)
        return model
    from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION

    _remove_patch(unwrapped)
    # A model that was built with "fused_position" has no previous implementation to restore.
    if get_attention_implementation(unwrapped.config.get_text_config()) == ATTN_IMPLEMENTATION:
        copy_configs(unwrapped)  # It may share its config with a model that stays patched.
        for submodel in validation.list_pretrained_models(unwrapped):
            if get_attention_implementation(submodel.config) == ATTN_IMPLEMENTATION:
                reset_attention_implementation(submodel)
    return model


def why_uncaptured(model: Module) -> str | None:
    """Report why the last decode step of the model's last generate() call was not replayed from a CUDA graph.

    Args:
        model: The model that `patch` was given.

    Returns:
        A message that names the cause, or None if the step was replayed.

    Raises:
        TypeError: `model` does not hold exactly one transformers model.
    """
    unwrapped = validation.unwrap_model(model)
    if (record := _get_patch_record(unwrapped)) is not None:
        return record.graph_cache.why_uncaptured
    if _has_patched_attention(unwrapped):
        return _PATCHED_ELSEWHERE_MESSAGE
    return "model is not patched: call flashpos.hf.patch(model)"


def patch_after_init(model: "PreTrainedModel") -> None:
    """Patch a model that has just been built with "fused_position", if `patch` supports it."""
    if model.config.model_type not in (*ARCHITECTURES, *validation.MULTIMODAL_WRAPPERS):
        return
    # The decoder's constructor finished first, so the decoder has been patched on its own.
    for submodel in validation.list_pretrained_models(model):
        if _get_patch_record(submodel) is not None:
            _remove_patch(submodel)
    try:
        patch(model)
    except ValueError:
        # `AttentionInterface` can still run the unpatched model, but it would ignore a `flashpos_rope` override.
        if not uses_attention_interface(model) or hasattr(model.config.get_text_config(), ROPE_FIELD):
            raise
    else:
        set_implementation = functools.partial(_set_attn_implementation, model)
        vars(model)[PATCH_RECORD_ATTRIBUTE].apply_edits([(model, "set_attn_implementation", set_implementation)])


@store_function_as("hf_set_attn_implementation")
def _set_attn_implementation(model: "PreTrainedModel", name: object, *args: object, **kwargs: object) -> None:
    """Let a model that was built with "fused_position" change its implementation like any other, by unpatching it."""
    from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION

    if name != ATTN_IMPLEMENTATION:
        unpatch(model).set_attn_implementation(name, *args, **kwargs)


def _get_patch_record(model: "PreTrainedModel") -> PatchRecord | None:
    return vars(model).get(PATCH_RECORD_ATTRIBUTE)


def _has_patched_attention(model: "PreTrainedModel") -> bool:
    from flashpos.hf.patching.layer_forward import AttentionForward

    return any(isinstance(value, AttentionForward) for module in model.modules() for value in vars(module).values())


def _install_patch(
    wrapper: Module, model: "PreTrainedModel", decoder: "PreTrainedModel", architecture: Architecture
) -> PatchRecord:
    """Replace the `forward` of the attention modules and the decoder, and the methods of generate()."""
    from flashpos.hf.cuda_graphs.graph_cache import GraphCache
    from flashpos.hf.patching.edit_builders import build_attention_edits, build_model_edits
    from flashpos.hf.patching.task_heads import find_task_heads, patch_task_head

    # These two can raise, so they precede the first edit.
    edits = build_attention_edits(decoder, architecture)
    task_heads = find_task_heads(model)

    # The config selects how masks are built, and other models may share it, so the patched model gets a copy.
    original_config = model.config
    record = PatchRecord(
        replaced_attributes=[],
        added_attributes=[],
        original_module_configs=copy_configs(model),
        original_config=original_config,
        graph_cache=GraphCache(),
    )
    edits += build_model_edits(model, decoder, architecture, record, record.graph_cache)
    record.apply_edits(edits)
    if _PEFT_SAVED_METHOD in vars(wrapper):
        record.apply_edits([(wrapper, _PEFT_SAVED_METHOD, model.prepare_inputs_for_generation)])
    vars(model)[PATCH_RECORD_ATTRIBUTE] = record
    for task_head in task_heads:
        patch_task_head(task_head)
    return record


def _remove_patch(model: "PreTrainedModel") -> None:
    from flashpos.hf.patching.dynamic_rope import get_rotary_forward
    from flashpos.hf.patching.task_heads import find_task_heads, unpatch_task_head

    for task_head in find_task_heads(model):
        unpatch_task_head(task_head)
    record: PatchRecord = vars(model).pop(PATCH_RECORD_ATTRIBUTE)
    record.graph_cache.clear()
    if record.original_fields:
        _update_config(model, record, record.original_fields)
    record.undo_edits()
    # The log does not cover a copy of a patched rotary module that the user has assigned to `rotary_emb`.
    for submodel in validation.list_pretrained_models(model):
        if get_rotary_forward(submodel) is not None:
            restore_forward(submodel.rotary_emb)
    # If the copied config has changed since `patch`, as in `resize_token_embeddings`, only it describes the model.
    if model.config.to_dict() == record.original_config.to_dict():
        for module, _, original_config in record.original_module_configs:
            if module.config.to_dict() == original_config.to_dict():
                module.config = original_config


def _build_override_fields(
    record: PatchRecord | None,
    decoder: "PreTrainedModel",
    rope: Rope | Mapping[str, Rope] | None,
    alibi_slopes: Tensor | None,
) -> dict[str, object]:
    """Validate an override, and return the config fields that store it."""
    if alibi_slopes is not None:
        validation.validate_alibi_slopes(alibi_slopes, decoder)
        return {SLOPES_FIELD: alibi_slopes.tolist()}
    if rope is None:
        return {}
    # A new override starts from the original config, so that no field of an earlier override remains.
    original_fields = {} if record is None else record.original_fields
    config_fields = get_config_fields(decoder.config) | original_fields
    return original_fields | build_rope_fields(validation.normalize_rope_argument(rope, decoder), config_fields)


def _update_config(model: "PreTrainedModel", record: PatchRecord, fields: dict[str, object]) -> None:
    """Set `fields` in a new copy of the model's text config."""
    previous_config = model.config.get_text_config()
    set_config_fields(model, fields)
    new_config = model.config.get_text_config()
    # `unpatch` must restore the attention implementation in `new_config`. Other models may share `previous_config`.
    record.replaced_attributes = [
        (new_config if owner is previous_config else owner, name, value)
        for owner, name, value in record.replaced_attributes
    ]
