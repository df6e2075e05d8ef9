"""A guard on `forward` that accepts a call with packed documents only if the model is known to isolate them.

Only a model's `forward` receives every document marker: task heads and layers drop the arguments that they do not use.
The guard wraps it on the class, since PEFT bypasses hooks, DataParallel would share an instance's wrapper between
replicas, and setting the attention implementation on a config or unpickling a model runs no flashpos code.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers import PreTrainedConfig, PreTrainedModel

from flashpos.hf.attention import continuous_batching, packed_sequences
from flashpos.hf.attention.interface import build_mask_from_dense_cached
from flashpos.hf.attention.isolation import CallSignature, find_document_leak
from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION, LazyMask, MaskArguments
from flashpos.hf.attention.packed_call import PackedCall, get_packed_call, run_packed_call
from flashpos.hf.attention.packed_sequences import MARKER_NAMES
from flashpos.hf.cache import get_cache_argument
from flashpos.hf.host_sync import is_host_readable, raise_if
from flashpos.hf.patching.model_forward import DecoderForward
from flashpos.hf.transformers_private import get_attention_implementation, get_forward_attribute

# Python modules whose layers process each token independently. A patched model with any other layer is probed.
_TOKENWISE_MODULE_PREFIXES = (
    *(f"torch.nn.modules.{name}" for name in "activation container dropout linear normalization sparse".split()),
    *"transformers.activations transformers.integrations. torch.distributed. peft.tuners.lora.".split(),
    *"bitsandbytes. liger_kernel. torchao.".split(),
)


def guard_class(cls: type) -> None:
    """Wrap the `forward` that `cls` defines or inherits, unless it is torch's or is already wrapped."""
    owner: Any = next(base for base in cls.__mro__ if "forward" in vars(base))
    forward = vars(owner)["forward"]
    if owner.__module__.startswith("torch.") or not inspect.isfunction(forward) or forward.__globals__ is globals():
        return
    code = getattr(inspect.unwrap(forward), "__code__", forward.__code__)
    parameter_names = code.co_varnames[1 : code.co_argcount]

    @functools.wraps(forward)
    def guarded_forward(self: PreTrainedModel, *args: object, **kwargs: object) -> object:
        if not _uses_flashpos(self):
            return forward(self, *args, **kwargs)
        outer_call = get_packed_call()
        arguments = {**dict(zip(parameter_names, args, strict=False)), **kwargs}
        call = _validate_call(self, arguments, parameter_names, outer_call)
        if call is outer_call:
            return forward(self, *args, **kwargs)
        return run_packed_call(call, forward, self, *args, **kwargs)

    owner.forward = guarded_forward


def _uses_flashpos(model: PreTrainedModel) -> bool:
    config = getattr(model, "config", None)
    configs = config, *(getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return any(get_attention_implementation(candidate) == ATTN_IMPLEMENTATION for candidate in configs)


def _find_input_name(
    kwargs: Mapping[str, object], parameter_names: tuple[str, ...], outer_call: PackedCall | None
) -> str | None:
    """Return the name of the argument with token ids or embeddings. A user-defined model may give it any name."""
    for name in ("inputs_embeds", "input_ids", *parameter_names[:1]):
        if isinstance(x := kwargs.get(name), Tensor) and x.ndim == (3 if x.is_floating_point() else 2):
            # Inside another model, an input with another name and length holds image or audio features.
            if name in ("inputs_embeds", "input_ids") or outer_call is None or outer_call.shape == tuple(x.shape[:2]):
                return name
    return None


def _validate_call(
    model: PreTrainedModel, kwargs: dict[str, Any], parameter_names: tuple[str, ...], outer_call: PackedCall | None
) -> PackedCall | None:
    """Return the call's documents, or raise ValueError. `outer_call` holds those of the enclosing model."""
    input_name = _find_input_name(kwargs, parameter_names, outer_call)
    if input_name is None:
        return None
    shape = tuple(kwargs[input_name].shape[:2])
    if shape[1] < 2:
        return None
    # generate_batch passes its cumulative sequence lengths to each layer.
    if "read_index" in kwargs or continuous_batching.is_paged_cache(get_cache_argument(kwargs)):
        return None
    if isinstance(mask_arguments := kwargs.get("attention_mask"), MaskArguments):
        kwargs = {
            **kwargs,
            "position_ids": mask_arguments.position_ids,
            "cu_seq_lens_q": mask_arguments.cu_seqlens,
            "seq_idx": mask_arguments.seq_idx,
            "attention_mask": mask_arguments.attention_mask,
        }
    mask = kwargs.get("attention_mask")
    is_prebuilt = mask is not None and not (isinstance(mask, Tensor) and mask.ndim == 2)
    markers = tuple(kwargs[name] for name in MARKER_NAMES if kwargs.get(name) is not None)
    markers += (mask,) if is_prebuilt else ()
    if outer_call is not None and outer_call.shape == shape:
        if outer_call.document_starts is not None:
            return outer_call
        if all(any(marker is validated for validated in outer_call.markers) for marker in markers):
            return outer_call
    if not markers or _is_patched_and_tokenwise(model):
        return None
    masks = _parse_prebuilt_masks(mask, shape) if is_prebuilt else []
    if masks is None:  # Attention will reject it.
        return None
    return PackedCall(shape, _validate_documents(model, kwargs, input_name, masks, is_prebuilt), markers)


def _is_patched_and_tokenwise(model: PreTrainedModel) -> bool:
    """Return True if no probe is needed: `patch` has validated the attention, and no other layer mixes tokens."""
    decoder = model.base_model
    if not isinstance(decoder.__dict__.get(get_forward_attribute(decoder)), DecoderForward):
        return False
    tokenwise_prefixes = (type(decoder).__module__, *_TOKENWISE_MODULE_PREFIXES)
    return all(type(module).__module__.startswith(tokenwise_prefixes) for module in model.modules())


def _parse_prebuilt_masks(attention_mask: object, shape: tuple[int, ...]) -> list[LazyMask] | None:
    """Return the masks that have this call's shape, or None if the kernels do not support a 4-D mask."""
    masks = []
    for mask in attention_mask.values() if isinstance(attention_mask, dict) else (attention_mask,):
        if isinstance(mask, Tensor) and mask.ndim == 4:
            mask = _try_parse_dense_mask(mask, shape)
            if mask is None:
                return None
        if isinstance(mask, LazyMask) and (mask.layout.batch_size, mask.layout.seqlen_q) == shape:
            masks.append(mask)
    return masks


@torch.compiler.disable
def _try_parse_dense_mask(mask: Tensor, shape: tuple[int, ...]) -> LazyMask | None:
    try:
        return build_mask_from_dense_cached(mask, (shape[0], shape[1], mask.shape[-1]))
    except ValueError:
        return None


def _validate_documents(
    model: PreTrainedModel, kwargs: dict[str, Any], input_name: str, masks: list[LazyMask], is_prebuilt: bool
) -> Tensor | None:
    """Return where documents start, or None if there are none. Values that the host cannot read are asserted."""
    token_mask = _compute_token_mask(kwargs, kwargs[input_name], masks)
    is_capturing = not is_host_readable(token_mask) and not torch.compiler.is_compiling()
    if _is_distributed() and not is_capturing:
        # The layers of a sharded model communicate, so all ranks must probe, whichever of them has packed documents.
        signature = _build_call_signature(model, kwargs, input_name, masks)
        find_document_leak(model, signature)
        find_document_leak(model, signature._replace(marker_names=()))
    mask_starts = [_get_mask_starts(mask, token_mask) for mask in masks if not mask.is_chunked]
    starts_by_marker = _find_marked_starts(kwargs, token_mask, encoder_config=None) + mask_starts
    jump_starts = _find_jump_starts(model, kwargs, token_mask)
    if not starts_by_marker or _is_known_false(_merge_starts(starts_by_marker + jump_starts, token_mask)):
        return None
    if _is_bidirectional(model):
        starts_by_marker = _find_marked_starts(kwargs, token_mask, encoder_config=model.config) + mask_starts
        jump_starts = []
    starts, all_starts = (
        _merge_starts(starts_by_marker, token_mask),
        _merge_starts(starts_by_marker + jump_starts, token_mask),
    )
    if _is_known_false(all_starts):
        return None
    error_prefix = f"{type(model).__name__} cannot take packed documents under {ATTN_IMPLEMENTATION!r}"
    if _has_cross_attention(model, kwargs):
        raise_if(starts.any(), f"{error_prefix}: all of them would attend to the same encoder states")
        return None
    if is_capturing:
        raise_if(starts.any(), "packed documents are not supported in a CUDA graph")
        return None
    if is_prebuilt:
        for starts_in_mask in mask_starts or [torch.zeros_like(token_mask)]:
            raise_if(
                (starts & ~starts_in_mask).any(),
                f"{error_prefix} with an attention_mask that lets them attend to each other",
            )
    if (cache := get_cache_argument(kwargs)) is not None:
        raise_if(starts.any() & (cache.get_seq_length() > 0), packed_sequences.CACHE_NOT_EMPTY_MESSAGE)
    signature = _build_call_signature(model, kwargs, input_name, masks)
    marker_names = ", ".join(signature.marker_names) or "attention_mask"
    if leak_reason := find_document_leak(model, signature):
        raise_if(
            all_starts.any(),
            f"{error_prefix}, marked by {marker_names}: {leak_reason}. Put each document in its own batch row",
        )
        return None
    differs = _differs_from_probe(kwargs, all_starts, starts_by_marker, token_mask)
    # If it isolates documents without markers too, none of its layers relies on their values.
    if not _is_known_false(differs) and find_document_leak(model, signature._replace(marker_names=())):
        raise_if(
            differs, f"{error_prefix} unless each of {marker_names} marks all of them, with positions that restart at 0"
        )
    return None if _is_known_false(starts) else starts


def _differs_from_probe(
    kwargs: dict[str, Any], starts: Tensor, starts_by_marker: list[Tensor], token_mask: Tensor
) -> Tensor:
    """Return True unless every marker marks all of `starts`, with positions that restart at 0, as in the probe.

    It is unknown which marker the layers read.
    """
    differs = torch.stack([marker_starts != starts for marker_starts in starts_by_marker]).any()
    if (positions := _get_positions(kwargs, token_mask)) is not None:
        differs = differs | ((positions != 0) & starts).any()
    return differs


def _merge_starts(start_masks: list[Tensor], token_mask: Tensor) -> Tensor:
    return functools.reduce(torch.logical_or, start_masks) if start_masks else torch.zeros_like(token_mask)


def _is_known_false(flags: Tensor) -> bool:
    """Return True if `flags` is host-readable and all False."""
    return is_host_readable(flags) and not flags.any()


def _is_distributed() -> bool:
    return (
        torch.distributed.is_available()
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size() > 1
    )


def _is_bidirectional(model: PreTrainedModel) -> bool:
    causal_flags = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    return not getattr(model.config, "is_causal", True) or (bool(causal_flags) and not any(causal_flags))


def _has_cross_attention(model: PreTrainedModel, kwargs: Mapping[str, object]) -> bool:
    has_encoder_states = any(
        kwargs.get(name) is not None for name in ("encoder_hidden_states", "cross_attention_states")
    )
    return has_encoder_states or getattr(model.config, "is_encoder_decoder", False)


def _compute_token_mask(kwargs: dict[str, Any], inputs: Tensor, masks: list[LazyMask]) -> Tensor:
    """Return bool [batch, tokens], False for padding."""
    batch_size, num_tokens = inputs.shape[:2]
    mask, cache = kwargs.get("attention_mask"), get_cache_argument(kwargs)
    if masks and masks[0].key_mask is not None:
        return masks[0].key_mask[:, masks[0].layout.get_query_slots()].to(inputs.device)
    if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != batch_size or mask.shape[1] < num_tokens:
        return torch.ones(batch_size, num_tokens, dtype=torch.bool, device=inputs.device)
    mask = mask.to(inputs.device, torch.bool)
    if getattr(cache, "is_compileable", False):  # A static cache's mask may cover its unwritten slots too.
        slots = torch.arange(num_tokens, device=inputs.device) + cache.get_seq_length()
        return mask[:, slots.clamp(max=mask.shape[1] - 1)]
    return mask[:, -num_tokens:]


def _get_mask_starts(mask: LazyMask, token_mask: Tensor) -> Tensor:
    if mask.segment_starts is None:
        return torch.zeros_like(token_mask)
    return mask.segment_starts[:, mask.layout.get_query_slots()].to(token_mask.device)


def _get_positions(kwargs: Mapping[str, object], token_mask: Tensor) -> Tensor | None:
    """Return position_ids as [batch, tokens] or [axes, batch, tokens]. `batch` may be 1."""
    positions = kwargs.get("position_ids")
    if not isinstance(positions, Tensor):
        return None
    positions = positions[None] if positions.ndim == 1 else positions
    if positions.ndim > 3 or positions.shape[-2:] not in (token_mask.shape, (1, token_mask.shape[1])):
        return None
    # Qwen-VL puts the text positions ahead of M-RoPE's three axes.
    return (positions[0] if positions.ndim == 3 and len(positions) == 4 else positions).to(token_mask.device)


def _find_marked_starts(
    kwargs: dict[str, Any], token_mask: Tensor, encoder_config: PreTrainedConfig | None
) -> list[Tensor]:
    """Return the document starts according to each marker of the call. `encoder_config` is None for a decoder."""
    starts_by_marker = []
    if (positions := _get_positions(kwargs, token_mask)) is not None:
        if positions.ndim == 3:
            starts_by_marker.append(packed_sequences.find_multi_axis_starts(positions, token_mask))
        elif encoder_config is None:
            starts_by_marker.append(packed_sequences.find_position_starts(positions, token_mask, split_at_jumps=False))
        else:
            padding_position = getattr(encoder_config, "pad_token_id", None)
            starts_by_marker.append(packed_sequences.find_encoder_starts(positions, token_mask, padding_position))
    if (cu_seqlens := packed_sequences.get_cu_seqlens(kwargs)) is not None:
        starts_by_marker.append(packed_sequences.find_cu_seqlens_starts(cu_seqlens, token_mask))
    if kwargs.get("seq_idx") is not None:
        starts_by_marker.append(packed_sequences.find_seq_idx_starts(kwargs["seq_idx"], token_mask))
    return starts_by_marker


def _find_jump_starts(model: PreTrainedModel, kwargs: dict[str, Any], token_mask: Tensor) -> list[Tensor]:
    """Return the starts that transformers adds, in a list of at most one.

    With no mask and no cache, it starts a document at every step in position_ids other than +1.
    """
    positions = _get_positions(kwargs, token_mask)
    if positions is None or positions.ndim != 2 or positions.is_floating_point():
        return []
    if kwargs.get("attention_mask") is not None or _uses_cache(model, kwargs):
        return []
    return [packed_sequences.find_position_starts(positions, token_mask, split_at_jumps=True)]


def _uses_cache(model: PreTrainedModel, kwargs: dict[str, Any]) -> bool:
    if get_cache_argument(kwargs) is not None:
        return True
    if model.training and model.is_gradient_checkpointing:
        return False
    use_cache = kwargs.get("use_cache")
    return bool(getattr(model.config.get_text_config(), "use_cache", False) if use_cache is None else use_cache)


def _build_call_signature(
    model: PreTrainedModel, kwargs: dict[str, Any], input_name: str, masks: list[LazyMask]
) -> CallSignature:
    inputs, mask, positions = kwargs[input_name], kwargs.get("attention_mask"), kwargs.get("position_ids")
    reserved_names = (*MARKER_NAMES, input_name, "input_ids", "attention_mask", "labels", "shift_labels")
    shape = inputs.shape[:2]
    per_token_names = tuple(
        name
        for name, x in kwargs.items()
        if name not in reserved_names and isinstance(x, Tensor) and x.shape == shape and not x.is_floating_point()
    )
    marker_names = tuple(
        name for name in (*MARKER_NAMES, "max_length_q", "max_length_k") if kwargs.get(name) is not None
    )
    flags = {name: kwargs[name] for name in ("use_cache", "is_causal") if kwargs.get(name) is not None}
    if get_cache_argument(kwargs) is not None:
        flags["use_cache"] = True
    return CallSignature(
        input_name=input_name,
        input_width=int(guard_scalar(inputs.shape[2])) if inputs.is_floating_point() else 0,
        dtype=inputs.dtype,
        device=inputs.device,
        batch_size=2 if shape[0] > 1 else 1,
        marker_names=marker_names,
        position_axes=int(guard_scalar(len(positions))) if isinstance(positions, Tensor) and positions.ndim == 3 else 0,
        mask_ndim=4 if masks else 2 if isinstance(mask, Tensor) else 0,
        mask_dtype=mask.dtype if isinstance(mask, Tensor) else torch.bool,
        is_causal=not masks or masks[0].causal,
        per_token_names=per_token_names,
        flags=tuple(flags.items()),
    )
