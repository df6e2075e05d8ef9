"""The "fused_position" entry of transformers' `AttentionInterface`, for a model of any family."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig

from flashpos.core.torch_private import get_tensor_version
from flashpos.hf.attention import continuous_batching, lazy_mask, sparse
from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION, LazyMask, MaskArguments, MaskLayout
from flashpos.hf.attention.mask_parsing import MaskSpec
from flashpos.hf.attention.packed_sequences import MARKER_NAMES, IntegerArray
from flashpos.hf.host_sync import raise_if

# (batch_size, seqlen_q, seqlen_k).
AttentionShape = tuple[int, int, int]

# Keyword arguments that models pass to every layer, and that do not affect the result of attention.
_IGNORED_ARGUMENT_NAMES = frozenset(
    """cache_position deterministic labels logits_to_keep max_length_k max_length_q max_seqlen_k max_seqlen_q
    num_items_in_batch output_hidden_states output_router_logits return_dict shift_labels skip_logits token_type_ids
    use_cache""".split()
)
# The recurrent layers of these families do not mask padding, so the outputs of other tokens depend on what eager
# attention returns for a fully masked query: the mean of V.
_MODEL_TYPES_THAT_READ_PADDING = ("recurrent_gemma",)
_thread_state = threading.local()


class _DenseMaskCacheEntry(NamedTuple):
    dense_mask: weakref.ref[Tensor]
    version_and_shape: tuple[object, AttentionShape]
    parsed_mask: LazyMask


def attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Run attention on [batch, heads, tokens, head_dim]. Return [batch, tokens, heads, head_dim] and no weights.

    As in eager attention, `attention_mask` determines the visible keys, and `is_causal` and `sliding_window` apply
    only without it. `s_aux` is another name for `sinks`. `indices` are the top-k keys from a sparse model's indexer.
    """
    is_paged = "read_index" in kwargs
    if is_paged:
        _reject_unsupported_arguments(module, {**kwargs, "indices": indices}, continuous_batching.LAYER_ARGUMENT_NAMES)
    else:
        _reject_unsupported_arguments(module, kwargs, ())
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))  # Under autocast, norms return fp32.
    attention_kwargs = {
        "dropout": dropout,
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": sinks if s_aux is None else s_aux,
    }
    if is_paged:
        if kwargs.get("cache") is not None:  # In later versions of transformers, the layer has already appended.
            k, v = continuous_batching.append_to_paged_cache(kwargs["cache"], module.layer_idx, k, v, kwargs)
        return continuous_batching.run_varlen_attention(module, q, k, v, kwargs, **attention_kwargs), None
    if indices is not None:
        sparse.reject_unmarked_packing(attention_mask, kwargs, *q.shape[:2])
        return sparse.run_sparse_attention(q, k, v, attention_mask, indices, **attention_kwargs), None

    shape = q.shape[0], q.shape[1], k.shape[1]
    is_dense = isinstance(attention_mask, Tensor)
    if is_dense:
        mask = build_mask_from_dense_cached(attention_mask, shape)
    elif isinstance(attention_mask, LazyMask):
        mask = attention_mask
    elif attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _build_default_mask(causal, sliding_window, shape, q.device)
    else:
        raise ValueError(
            f"attention_mask must be a tensor or None under {ATTN_IMPLEMENTATION!r}, "
            f"got {type(attention_mask).__name__}"
        )
    if not mask.matches_shape(*shape):
        raise ValueError(
            f"{type(module).__name__} has (batch, queries, keys) = {shape}, but its attention_mask was built for "
            f"{tuple(mask.shape)}"
        )
    # A dense mask is complete, and position_ids that come with it may be the depths in a speculative tree.
    markers = [None if name == "position_ids" and is_dense else kwargs.get(name) for name in MARKER_NAMES]
    config = getattr(module, "config", None)
    mask = _apply_markers_cached(mask, config, markers, shape)
    out = lazy_mask.run_masked_attention(q, k, v, mask, **attention_kwargs)
    if mask.key_mask is not None and getattr(config, "model_type", None) in _MODEL_TYPES_THAT_READ_PADDING:
        mean_v = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
        has_visible_key = mask.to_boolean_mask().any(2)
        out = out.where(has_visible_key[..., None, None], mean_v)
    return out, None


def _reject_unsupported_arguments(module: Module, kwargs: Mapping[str, object], extra_names: tuple[str, ...]) -> None:
    """Raise ValueError for an argument that could change the result and is neither a marker nor in `extra_names`."""
    if kwargs.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", False):
        raise ValueError(
            f"output_attentions must be False under {ATTN_IMPLEMENTATION!r}, which materializes no attention weights"
        )
    for name, value in kwargs.items():
        if value is None or value is False or name in _IGNORED_ARGUMENT_NAMES:
            continue
        if name not in MARKER_NAMES and name not in extra_names:
            raise ValueError(
                f"{type(module).__name__} passes the argument {name}, which {ATTN_IMPLEMENTATION!r} does not support: "
                "use another attn_implementation for this model"
            )


def _build_default_mask(
    causal: bool, sliding_window: int | tuple[int, int] | None, shape: AttentionShape, device: torch.device
) -> LazyMask:
    """Build the mask of a call without `attention_mask`. An int window includes the query, and a tuple does not."""
    batch_size, seqlen_q, seqlen_k = shape
    if causal and seqlen_q not in (1, seqlen_k):
        raise ValueError(
            f"causal attention of {seqlen_q} queries on {seqlen_k} keys needs an attention_mask to align them"
        )
    window_left = window_right = None
    if isinstance(sliding_window, tuple):
        window_left, window_right = sliding_window
    elif sliding_window:
        window_left = window_right = sliding_window - 1
    spec = MaskSpec(bool(causal), window_left, None if causal else window_right)
    layout = MaskLayout(batch_size, seqlen_q, seqlen_k, query_offset=seqlen_k - seqlen_q, kv_offset=0, device=device)
    return lazy_mask.build_mask_from_spec(spec, key_mask=None, segment_starts=None, layout=layout)


@torch.compiler.disable
def build_mask_from_dense_cached(dense_mask: Tensor, shape: AttentionShape) -> LazyMask:
    """Parse `dense_mask` once for all layers. An inference tensor has no version counter, so it is never reused."""
    entry: _DenseMaskCacheEntry | None = getattr(_thread_state, "dense_mask_entry", None)
    version_and_shape = get_tensor_version(dense_mask), shape
    if (
        entry is None
        or entry.dense_mask() is not dense_mask
        or entry.version_and_shape != version_and_shape
        or dense_mask.is_inference()
    ):
        parsed_mask = lazy_mask.build_mask_from_dense(dense_mask, *shape)
        entry = _DenseMaskCacheEntry(weakref.ref(dense_mask), version_and_shape, parsed_mask)
        _thread_state.dense_mask_entry = entry
    return entry.parsed_mask


def _apply_markers_cached(
    mask: LazyMask, config: PreTrainedConfig | None, markers: list[Any], shape: AttentionShape
) -> LazyMask:
    """Run `_apply_markers` in the first layer, and reuse its result in the others. `markers` follow `MARKER_NAMES`."""
    if all(marker is None for marker in markers):
        return mask
    if torch.compiler.is_compiling():
        return _apply_markers(mask, config, shape, *markers)
    cache = mask.marker_cache
    if not cache or any(cached is not marker for cached, marker in zip(cache[0], markers, strict=True)):
        marked_mask = _apply_markers(mask, config, shape, *markers)
        # Storing `mask` in its own field would be a reference cycle.
        cache[:] = markers, None if marked_mask is mask else marked_mask
    return cache[1] or mask


def _apply_markers(
    mask: LazyMask,
    config: PreTrainedConfig | None,
    shape: AttentionShape,
    positions: Tensor | None,
    cu_seqlens_q: IntegerArray | None,
    cu_seqlens_k: IntegerArray | None,
    seq_idx: IntegerArray | None,
) -> LazyMask:
    """Return `mask`, split into the documents that a layer's keyword arguments mark."""
    batch_size, seqlen_q, seqlen_k = shape
    if not isinstance(positions, Tensor) or positions.shape not in ((1, seqlen_q), (batch_size, seqlen_q)):
        positions = None  # Multi-axis positions are not read as markers here.
    if not mask.causal:
        has_cross_attention = any(
            getattr(config, name, False) for name in ("is_encoder_decoder", "add_cross_attention")
        )
        if has_cross_attention or seqlen_q != seqlen_k:
            if cu_seqlens_q is not None:
                raise ValueError("cu_seq_lens_q cannot mark documents in a model with cross-attention")
            return mask
        if positions is not None:
            # The positions of image patches also decrease, so accept only steps of +1 and restarts at 0.
            is_regular = ((positions.diff() == 1) | (positions[:, 1:] == 0)).all()
            positions = positions.where(is_regular, torch.arange(seqlen_q, device=positions.device))
    if cu_seqlens_q is not None and cu_seqlens_k is not None and cu_seqlens_k is not cu_seqlens_q:
        differs = (
            len(cu_seqlens_k) != len(cu_seqlens_q)
            or (torch.as_tensor(cu_seqlens_k) != torch.as_tensor(cu_seqlens_q)).any()
        )
        raise_if(torch.as_tensor(differs), "cu_seq_lens_k must equal cu_seq_lens_q outside generate_batch")
    mask_arguments = MaskArguments(None, positions, cu_seqlens_q, seq_idx=seq_idx)
    if not mask_arguments.has_markers():
        return mask
    return lazy_mask.add_document_boundaries(mask, mask_arguments, mask.layout)
