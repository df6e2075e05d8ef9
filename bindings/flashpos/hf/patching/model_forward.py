"""The `forward` wrappers of a patched decoder and task head, which handle the arguments that never reach the layers.

They are not forward hooks, since PEFT and other libraries call `forward` directly.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING

from flashpos.core.pickling import SerializableObject, State
from flashpos.hf.attention import continuous_batching, packed_sequences
from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION, MaskArguments
from flashpos.hf.cache import Cache, get_cache_argument
from flashpos.hf.cuda_graphs.graph_cache import GraphCache
from flashpos.hf.cuda_graphs.runner import get_active_runner
from flashpos.hf.patching import dynamic_rope
from flashpos.hf.patching.architectures import ARCHITECTURES
from flashpos.hf.patching.attribute_edits import AttributeEditLog
from flashpos.hf.patching.layer_forward import describe_mask
from flashpos.hf.patching.rotary_frequencies import ModuleRotaryForward, build_module_rotary_forward
from flashpos.hf.transformers_private import get_attention_implementation, get_forward_attribute, restore_forward


class ModelForward(SerializableObject):
    """Replaces a model's `forward`, and passes all arguments by name to `call_patched`."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.parameter_names = list(inspect.signature(type(model).forward).parameters)[1:]
        # The instance's previous `forward`, if another library has set one.
        self.wrapped_forward = vars(model).get(get_forward_attribute(model))

    def _export_state(self) -> State:
        return {"model": self.model, "wrapped_forward": self.wrapped_forward}

    def _import_state(self, state: State) -> None:
        ModelForward.__init__(self, state["model"])
        self.wrapped_forward = state["wrapped_forward"]

    @property
    def __signature__(self) -> inspect.Signature:
        """Add `position_ids`, which BLOOM and MPT lack: generate() and Trainer pass only the named parameters."""
        signature = inspect.signature(type(self.model).forward)
        _, *named_parameters, var_keyword = signature.parameters.values()
        if "position_ids" not in signature.parameters:
            named_parameters.append(inspect.Parameter("position_ids", inspect.Parameter.KEYWORD_ONLY, default=None))
        return signature.replace(parameters=[*named_parameters, var_keyword])

    def __call__(self, *args: object, **kwargs: object) -> object:
        if args and args[0] is self.model:  # accelerate rebinds `forward` as a method when it removes its autocast.
            args = args[1:]
        if get_attention_implementation(self.model.base_model.config) != ATTN_IMPLEMENTATION:
            return self.call_original(*args, **kwargs)
        named_args = dict(zip(self.parameter_names, args, strict=False))
        return self.call_patched(dict(**named_args, **kwargs))

    def call_original(self, *args: object, **kwargs: object) -> object:
        if self.wrapped_forward is None:
            return type(self.model).forward(self.model, *args, **kwargs)
        return self.wrapped_forward(*args, **kwargs)

    def call_patched(self, kwargs: dict[str, Any]) -> object:
        raise NotImplementedError


class TaskHeadForward(ModelForward, stored_name="hf.head_forward"):
    """For a task head that drops `**kwargs`: passes the document markers to the decoder inside `attention_mask`."""

    def call_patched(self, kwargs: dict[str, Any]) -> object:
        mask_arguments = _get_mask_arguments(kwargs)
        if mask_arguments.has_markers():
            kwargs = {**kwargs, "attention_mask": mask_arguments}
        return self.call_original(**kwargs)


class DecoderForward(ModelForward, stored_name="hf.decoder_forward"):
    """Prepares the decoder's arguments, and dispatches the decode steps of generate() to the CUDA graph runner."""

    def __init__(self, model: PreTrainedModel, edit_log: AttributeEditLog, graph_cache: GraphCache) -> None:
        super().__init__(model)
        self.edit_log, self.graph_cache = edit_log, graph_cache

    def _export_state(self) -> State:
        return super()._export_state() | {"patch_record": self.edit_log, "graph_cache": self.graph_cache}

    def _import_state(self, state: State) -> None:
        super()._import_state(state)
        self.edit_log, self.graph_cache = state["patch_record"], state["graph_cache"]

    def call_patched(self, kwargs: dict[str, Any]) -> object:
        if torch.compiler.is_compiling():
            # A new rotary module stays unpatched here. The layers then apply its cos and sin, which is also correct.
            return self.call_original(**prepare_decoder_arguments(self.model, kwargs))
        patch_new_rotary_module(self.model, self.edit_log)
        kwargs = prepare_decoder_arguments(self.model, kwargs)
        if self.model.training and self.graph_cache.graphs:
            self.graph_cache.clear()  # Training needs the memory.

        runner, inputs = get_active_runner(self.model), _get_model_inputs(kwargs)
        if runner is None or inputs is None or inputs.shape[1] != 1 or get_cache_argument(kwargs) is None:
            return self.call_original(**kwargs)  # Not a decode step of generate().
        if self.wrapped_forward is not None:
            runner.why_uncaptured = f"{type(self.model).__name__} has a replaced forward"
            return self.call_original(**kwargs)
        return runner.run_step(kwargs, functools.partial(self.call_original, **kwargs))


def patch_new_rotary_module(decoder: PreTrainedModel, edit_log: AttributeEditLog) -> None:
    """Patch `decoder.rotary_emb` again if it has been replaced, or if its `rope_type` has changed."""
    rotary_module = getattr(decoder, "rotary_emb", None)
    if rotary_module is None:
        return
    current_forward = dynamic_rope.get_rotary_forward(decoder)
    if isinstance(current_forward, ModuleRotaryForward) and not current_forward.is_valid_for(rotary_module):
        restore_forward(rotary_module)
    if new_forward := build_module_rotary_forward(rotary_module):
        edit_log.apply_edits([(rotary_module, get_forward_attribute(rotary_module), new_forward)])


def prepare_decoder_arguments(decoder: PreTrainedModel, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Validate a decoder call, and return its arguments with the document markers bundled into `attention_mask`."""
    _reject_unsupported_arguments(decoder, kwargs)
    cache = get_cache_argument(kwargs)
    if continuous_batching.is_paged_cache(cache):
        _reject_dynamic_rope(decoder, "generate_batch")
        return kwargs
    inputs = _get_model_inputs(kwargs)
    if inputs is None:
        return kwargs
    mask_arguments, kwargs = _get_mask_arguments(kwargs), dict(kwargs)
    mask, positions = mask_arguments.attention_mask, mask_arguments.position_ids
    batch_size, num_tokens = inputs.shape[:2]
    if cache is None and isinstance(mask, Tensor) and mask.shape[-1] != num_tokens:
        # Phi-3's generate() in transformers 5.17 does this: it drops the cache and passes only the last token.
        raise ValueError(f"attention_mask has {mask.shape[-1]} keys, but the call has {num_tokens} tokens and no cache")

    # Restart the positions in each packed document, so that a length-dependent scaling sees the documents' lengths.
    is_2d_mask = isinstance(mask, Tensor) and mask.shape == (batch_size, num_tokens)
    needs_positions = positions is None and mask_arguments.has_markers() and hasattr(decoder, "rotary_emb")
    if needs_positions and (mask is None or is_2d_mask):
        token_mask = inputs.new_ones(batch_size, num_tokens, dtype=torch.bool) if mask is None else mask.bool()
        starts = packed_sequences.find_explicit_starts(mask_arguments.cu_seqlens, mask_arguments.seq_idx, token_mask)
        document_positions = packed_sequences.compute_document_positions(starts)
        kwargs["position_ids"] = document_positions if cache is None else document_positions + cache.get_seq_length()

    if isinstance(cache, Cache) and (capacity := cache.get_capture_capacity()):
        # The user is capturing this call in a CUDA graph, so positions must come from the lengths on the device.
        _reject_dynamic_rope(decoder, "a CUDA graph")
        if hasattr(decoder, "rotary_emb") and kwargs.get("position_ids") is None:
            kwargs["position_ids"] = cache.compute_next_positions(num_tokens)
        mask = _pad_mask_for_replays(mask, capacity)
    if cache is not None:
        packed_sequences.reject_packed_cache(cache)
        if rotary_forward := dynamic_rope.get_dynamic_rotary_forward(decoder):
            dynamic_rope.validate_and_record_ropes(cache, rotary_forward, kwargs.get("position_ids"), num_tokens)

    has_no_mask_or_cache = (mask is None or isinstance(mask, dict)) and cache is None
    split_at_jumps = has_no_mask_or_cache and positions is not None and _splits_at_jumps(decoder, positions, kwargs)
    has_static_cache = getattr(cache, "is_compileable", False)
    markers = positions, mask_arguments.cu_seqlens, split_at_jumps, has_static_cache, mask_arguments.seq_idx
    if isinstance(mask, dict):
        # The decoder passes a dict of masks, one for each layer type, to its layers unchanged, so build them here.
        empty_embeds = torch.empty(batch_size, num_tokens, 0, device=inputs.device)
        kwargs["attention_mask"] = {
            layer_type: LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING[layer_type](
                decoder.config, empty_embeds, MaskArguments(layer_mask, *markers), cache
            )
            for layer_type, layer_mask in mask.items()
        }
    else:
        kwargs["attention_mask"] = MaskArguments(mask, *markers)
    return kwargs


def _get_model_inputs(kwargs: dict[str, Any]) -> Tensor | None:
    return kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]


def _get_mask_arguments(kwargs: dict[str, Any]) -> MaskArguments:
    mask = kwargs.get("attention_mask")
    if isinstance(mask, MaskArguments):  # From `TaskHeadForward`.
        return mask
    cu_seqlens = packed_sequences.get_cu_seqlens(kwargs)
    return MaskArguments(mask, kwargs.get("position_ids"), cu_seqlens, seq_idx=kwargs.get("seq_idx"))


def _pad_mask_for_replays(mask: object, capacity: int) -> Tensor | None:
    """Extend a 2-D mask to `capacity` keys. The added keys are the tokens that replays append, so they are unmasked."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(f"a step in a CUDA graph takes a 2-D attention_mask or None, got {describe_mask(mask)}")
    return torch.nn.functional.pad(mask.bool(), (0, capacity - mask.shape[1]), value=True)


def _splits_at_jumps(decoder: PreTrainedModel, positions: Tensor, kwargs: dict[str, Any]) -> bool:
    """Return True if transformers would start a new document wherever consecutive positions do not differ by 1.

    It does so in calls without a mask or a cache. A patched model never joins documents that transformers separates.
    """
    if positions.is_floating_point() or "position_ids" not in kwargs or not hasattr(decoder, "rotary_emb"):
        return False
    use_cache = decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    return not use_cache or (decoder.gradient_checkpointing and decoder.training)


def _reject_dynamic_rope(decoder: PreTrainedModel, feature: str) -> None:
    if dynamic_rope.get_dynamic_rotary_forward(decoder):
        raise ValueError(
            f"{feature} does not support the model's length-dependent RoPE scaling: "
            f"{dynamic_rope.FIXED_FREQUENCIES_HINT}"
        )


def _reject_unsupported_arguments(decoder: PreTrainedModel, kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions"):
        raise ValueError("output_attentions must be False for a patched model, which materializes no attention weights")
    if kwargs.get("is_causal") is False or not getattr(decoder.config, "is_causal", True):
        raise ValueError("is_causal must be True for a patched model, got False")
    for name, value in ARCHITECTURES[decoder.config.model_type].bias_builder_overrides.items():
        if getattr(decoder, name) is not value:
            raise ValueError(f"{name} cannot be replaced in a patched model, whose kernels compute the ALiBi bias")
