"""`LazyMask`, which a model passes to its layers in place of a dense mask, and the functions that build and apply it.

Importing this module registers `build_mask` with transformers.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig
from transformers.masking_utils import AttentionMaskInterface, causal_mask_function, prepare_padding_mask, sdpa_mask

from flashpos.functional.attention import attention, packed_attention
from flashpos.hf.attention import packed_sequences
from flashpos.hf.attention.dense_mask_parsing import classify_mask_entries, parse_dense_mask
from flashpos.hf.attention.mask_parsing import (
    COMPILER_READS_CLOSURES,
    MaskFunction,
    MaskSpec,
    compute_segment_starts,
    parse_mask_function,
    probe_mask_function,
)
from flashpos.hf.attention.packed_call import get_document_starts
from flashpos.hf.attention.packed_sequences import IntegerArray
from flashpos.hf.attention.tensor_proxy import TensorProxy
from flashpos.hf.config.model_types import MODEL_FAMILIES
from flashpos.hf.host_sync import is_host_readable, is_user_capturing, raise_if
from flashpos.hf.patching.alibi_padding import count_interior_padding
from flashpos.hf.patching.architectures import ARCHITECTURES

# transformers treats any name that contains "flash" as a request for the flash-attn package.
ATTN_IMPLEMENTATION = "fused_position"
_UNSUPPORTED_MASK_MESSAGE = (
    "a patched model takes a 2-D attention_mask, or a 4-D one that is only causal, padding and packed documents"
)


class _MaskPlaceholder:
    """Base of the dataclasses that pass through transformers as `attention_mask`."""

    # transformers passes a mask that is not 2-D to `build_mask` unchanged.
    ndim: ClassVar[int] = 4

    def to(self, target: Any = None, *args: object, **kwargs: object) -> Self:
        """Move the fields to a device, as accelerate does between layers. Ignore a dtype cast, such as MPT's."""
        target = kwargs.get("device", target)
        # A compiled graph runs on one device, and torch 2.11 cannot trace the code below.
        if target is None or isinstance(target, torch.dtype) or torch.compiler.is_compiling():
            return self
        movable_types = (Tensor, _MaskPlaceholder)
        moved_fields = {name: x.to(target) for name, x in vars(self).items() if isinstance(x, movable_types)}
        return replace(self, **moved_fields)  # type: ignore[type-var]


@dataclass(frozen=True)
class MaskArguments(_MaskPlaceholder):
    """A call's `attention_mask` with its document markers, which most models do not pass on to `build_mask`."""

    # Without a cache, transformers reads the number of keys from here. `build_mask` replaces 0 with `q_length`.
    shape: ClassVar[tuple[int]] = (0,)

    # As the caller passed it. `build_mask` validates its type.
    attention_mask: Any
    position_ids: Tensor | None
    cu_seqlens: IntegerArray | None
    # True if positions that skip or repeat also start a document, and not only positions that restart.
    split_at_jumps: bool = False
    has_static_cache: bool = False
    seq_idx: IntegerArray | None = None

    def has_markers(self) -> bool:
        return self.position_ids is not None or self.cu_seqlens is not None or self.seq_idx is not None


@dataclass(frozen=True)
class MaskLayout:
    """The sizes of a call, and the offset of its queries among the keys that a layer's cache returns."""

    batch_size: int
    seqlen_q: int
    seqlen_k: int
    # The key index of the first query. A static cache keeps it on the device.
    query_offset: Tensor | int
    # The number of tokens that the cache has evicted before the first key.
    kv_offset: int
    device: torch.device
    dtype: torch.dtype = torch.float32  # The model's.

    def get_query_slots(self) -> Tensor:
        """Return int64 [seqlen_q]: the key index of each query."""
        return torch.arange(self.seqlen_q, device=self.device) + self.query_offset


@dataclass(frozen=True, eq=False)
class LazyMask(_MaskPlaceholder, TensorProxy):
    """A mask in the form of attention arguments, computed once for all layers.

    If a model's own code uses it as a tensor, it materializes as the additive mask of eager attention.
    """

    layout: MaskLayout
    causal: bool = True
    window_left: int | None = None
    window_right: int | None = None
    # bool [batch, seqlen_k]: False for padding.
    key_mask: Tensor | None = None
    # int32 [batch]: the number of written slots, when a static cache returns its whole buffer.
    key_lengths: Tensor | None = None
    # `count_interior_padding(key_mask)`, for models whose ALiBi distances skip padding.
    interior_padding_counts: Tensor | None = None
    # bool [batch, seqlen_k]: True at the keys that start a segment, which is a document or an attention chunk.
    segment_starts: Tensor | None = None
    # The segments' cumulative query and key counts over the flattened batch. `cu_seqlens_k` is None if they are equal.
    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    is_chunked: bool = False
    # A scalar: True if any row has several documents.
    is_packed: Tensor | None = None
    # The document markers that a layer last received, and this mask with their boundaries (None if it is unchanged).
    marker_cache: list[Any] = field(default_factory=list)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.layout.batch_size, 1, self.layout.seqlen_q, self.layout.seqlen_k))

    def to_boolean_mask(self) -> Tensor:
        """Return bool [batch, seqlen_q, seqlen_k], True where a key is visible."""
        layout = self.layout
        query_slots = layout.get_query_slots()
        relative_positions = torch.arange(layout.seqlen_k, device=layout.device) - query_slots[:, None]
        window_right = layout.seqlen_k if self.window_right is None else self.window_right
        is_visible = relative_positions <= (0 if self.causal else window_right)
        if self.window_left is not None:
            is_visible = is_visible & (relative_positions >= -self.window_left)
        if self.key_mask is not None:
            is_visible = is_visible & self.key_mask.to(layout.device)[:, None]
        if self.segment_starts is not None:
            segment_ids = self.segment_starts.to(layout.device).cumsum(1)
            is_visible = is_visible & (segment_ids[:, query_slots, None] == segment_ids[:, None])
        return is_visible.expand(layout.batch_size, -1, -1)

    def materialize(self) -> Tensor:
        """Return the additive mask, [batch, 1, seqlen_q, seqlen_k] in the model's dtype."""
        zero = torch.zeros((), dtype=self.layout.dtype, device=self.layout.device)
        return zero.where(self.to_boolean_mask()[:, None], torch.finfo(zero.dtype).min)

    def get_window(self) -> tuple[int | None, int | None] | None:
        return None if self.window_left is None and self.window_right is None else (self.window_left, self.window_right)

    def matches_shape(self, batch_size: int, seqlen_q: int, seqlen_k: int) -> bool:
        """Return True if eager attention's mask, which is None if it masks no key, would broadcast to these sizes."""
        if not self.causal and self.get_window() is None and self.segment_starts is None:
            return self.key_mask is None or self.key_mask.shape == (batch_size, seqlen_k)
        layout = self.layout
        return (layout.batch_size, layout.seqlen_q, layout.seqlen_k) == (batch_size, seqlen_q, seqlen_k)


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | LazyMask | MaskArguments | None = None,
    config: PreTrainedConfig,
    device: torch.device,
    local_size: int | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    **unused_kwargs: object,
) -> LazyMask:
    """Return the mask for one layer type. This is the "fused_position" entry of `AttentionMaskInterface`."""
    layout = MaskLayout(batch_size, q_length, kv_length or q_length, q_offset - kv_offset, kv_offset, device, dtype)
    if isinstance(attention_mask, LazyMask):  # With a static cache, generate() builds the mask before the model runs.
        return attention_mask
    if isinstance(attention_mask, MaskArguments):
        return _build_patched_decoder_mask(attention_mask, local_size and local_size - 1, layout, config)
    if torch.compiler.is_compiling() and not COMPILER_READS_CLOSURES and _is_gemma3_prefill(config, layout):
        # With image blocks, Gemma 3 adds the window as an overlay on the causal mask, which sets `use_vmap`.
        sliding_window = config.sliding_window if use_vmap else local_size
        spec = probe_mask_function(mask_function, sliding_window, config, layout.get_query_slots(), batch_size)
        mask = _build_padded_mask(spec, _extract_key_mask(attention_mask, layout), layout, config)
    else:
        mask = _build_mask_from_function(mask_function, attention_mask, layout, config, use_vmap)
    return _add_call_documents(mask)


def _build_patched_decoder_mask(
    mask_arguments: MaskArguments, window_left: int | None, layout: MaskLayout, config: PreTrainedConfig
) -> LazyMask:
    """Build a causal mask. A patched decoder has no other kind, so its mask function need not be parsed."""
    mask, mask_starts = mask_arguments.attention_mask, None
    if isinstance(mask, Tensor) and mask.ndim != 2:
        key_mask, window_left, mask_starts = _parse_causal_mask(mask, layout, window_left)
        mask = _build_padded_mask(MaskSpec(True, window_left), key_mask, layout, config)
    elif not isinstance(mask, LazyMask):
        mask = _build_padded_mask(MaskSpec(True, window_left), _extract_key_mask(mask, layout), layout, config)
    if mask_arguments.has_markers() or mask_starts is not None:
        return add_document_boundaries(mask, mask_arguments, layout, mask_starts)
    return mask


def _add_call_documents(mask: LazyMask) -> LazyMask:
    """Add the documents of the running `PackedCall`. Many models pass no marker to the mask builder or to attention.

    A chunked mask is unchanged: chunks must restart in each document, which only transformers' mask function does.
    """
    layout = mask.layout
    document_starts = get_document_starts(layout.batch_size, layout.seqlen_q)
    if document_starts is None or mask.is_chunked or layout.seqlen_k < layout.seqlen_q:
        return mask
    segment_starts = pad(document_starts.to(layout.device), (0, layout.seqlen_k - layout.seqlen_q))
    if mask.segment_starts is not None:
        segment_starts = segment_starts | mask.segment_starts
    spec = MaskSpec(mask.causal, mask.window_left, mask.window_right)
    packed_mask = build_mask_from_spec(spec, mask.key_mask, segment_starts, layout)
    return replace(packed_mask, interior_padding_counts=mask.interior_padding_counts)


def _is_gemma3_prefill(config: PreTrainedConfig, layout: MaskLayout) -> bool:
    """Return True for a causal Gemma 3 call with no cached keys.

    Its multimodal wrapper builds the masks outside the patched decoder, so they have no `MaskArguments`.
    """
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    return config.model_type == "gemma3_text" and is_causal and layout.seqlen_k == layout.seqlen_q


def _build_mask_from_function(
    mask_function: MaskFunction,
    attention_mask: Tensor | None,
    layout: MaskLayout,
    config: PreTrainedConfig,
    use_vmap: bool,
) -> LazyMask:
    """Parse `mask_function` if possible. Otherwise evaluate it into a dense mask, and parse that."""
    spec = parse_mask_function(mask_function)
    num_written_slots = layout.query_offset + layout.seqlen_q
    # The kernels align the last query with the last key, and only a causal mask can exclude unwritten slots.
    if spec is not None and (
        spec.causal
        or spec == MaskSpec()
        or (isinstance(num_written_slots, int) and num_written_slots == layout.seqlen_k)
    ):
        return _build_padded_mask(spec, _extract_key_mask(attention_mask, layout), layout, config)
    dense_mask = sdpa_mask(
        batch_size=layout.batch_size,
        q_length=layout.seqlen_q,
        kv_length=layout.seqlen_k,
        q_offset=layout.query_offset + layout.kv_offset,
        kv_offset=layout.kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        use_vmap=use_vmap,
        device=layout.device,
    )
    mask = build_mask_from_dense(dense_mask, layout.batch_size, layout.seqlen_q, layout.seqlen_k)
    return replace(mask, layout=replace(mask.layout, dtype=layout.dtype))


@torch.compiler.disable
def build_mask_from_dense(dense_mask: Tensor, batch_size: int, seqlen_q: int, seqlen_k: int) -> LazyMask:
    """Parse a 4-D mask on the host. Raise ValueError if the kernels do not support it."""
    spec, key_mask, query_offset, document_starts = parse_dense_mask(dense_mask, batch_size, seqlen_q, seqlen_k)
    layout = MaskLayout(batch_size, seqlen_q, seqlen_k, query_offset, kv_offset=0, device=dense_mask.device)
    return build_mask_from_spec(spec, key_mask, document_starts, layout)


def _build_padded_mask(
    spec: MaskSpec, key_mask: Tensor | None, layout: MaskLayout, config: PreTrainedConfig
) -> LazyMask:
    """Combine `spec` and `key_mask`, and count interior padding if the model's ALiBi distances skip it."""
    segment_starts = compute_segment_starts(spec, layout.kv_offset, layout.seqlen_k, layout.device)
    mask = build_mask_from_spec(spec, key_mask, segment_starts, layout)
    if mask.key_mask is None or not does_alibi_skip_padding(config):
        return mask
    padding_counts = count_interior_padding(mask.key_mask)
    if is_host_readable(padding_counts) and not padding_counts.any():
        return mask
    return replace(mask, interior_padding_counts=padding_counts)


def build_mask_from_spec(
    spec: MaskSpec, key_mask: Tensor | None, segment_starts: Tensor | None, layout: MaskLayout
) -> LazyMask:
    """Build a mask, omitting a `key_mask` or `segment_starts` that the host can tell has no effect."""
    key_lengths = None
    num_written_slots = layout.query_offset + layout.seqlen_q
    if spec.causal and (isinstance(num_written_slots, Tensor) or num_written_slots != layout.seqlen_k):
        key_lengths = torch.zeros(layout.batch_size, dtype=torch.int32, device=layout.device).add_(num_written_slots)
    if key_mask is not None:
        # One synchronization per call, as in unpatched transformers, lets every layer skip an all-True mask.
        is_redundant = key_lengths is None and is_host_readable(key_mask) and key_mask.all()
        key_mask = None if is_redundant else key_mask.expand(layout.batch_size, -1)
    mask = LazyMask(layout, spec.causal, spec.window_left, spec.window_right, key_mask, key_lengths)
    if segment_starts is None or (is_host_readable(segment_starts) and not segment_starts.any()):
        return mask
    segment_starts = segment_starts.expand(layout.batch_size, -1)
    mask = replace(mask, segment_starts=segment_starts, is_chunked=spec.is_chunked)
    if is_user_capturing(layout.device):  # The size of `cu_seqlens` depends on values on the device.
        return mask
    cu_seqlens_q, cu_seqlens_k = _compute_segment_cu_seqlens(segment_starts, layout)
    return replace(mask, cu_seqlens=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)


def _compute_segment_cu_seqlens(segment_starts: Tensor, layout: MaskLayout) -> tuple[Tensor, Tensor]:
    """Return `cu_seqlens_q` and `cu_seqlens_k`.

    A query belongs to the segment of the key in its slot. Unwritten slots form a segment without queries.
    """
    key_indices = torch.arange(layout.seqlen_k, device=layout.device)
    is_first_unwritten = key_indices == layout.query_offset + layout.seqlen_q
    cu_seqlens_k = packed_sequences.compute_cu_seqlens(segment_starts | is_first_unwritten)
    row_indices = cu_seqlens_k // layout.seqlen_k
    query_indices = (cu_seqlens_k % layout.seqlen_k - layout.query_offset).clamp(0, layout.seqlen_q)
    return (row_indices * layout.seqlen_q + query_indices).int(), cu_seqlens_k


def does_alibi_skip_padding(config: PreTrainedConfig) -> bool:
    """Return True if the model uses ALiBi, and its distances do not count padding tokens."""
    architecture = ARCHITECTURES.get(config.model_type)
    return (
        architecture is not None
        and architecture.alibi_skips_padding
        and MODEL_FAMILIES[config.model_type].get_alibi_parameters(config) is not None
    )


def _extract_key_mask(attention_mask: object, layout: MaskLayout) -> Tensor | None:
    """Return bool [batch, seqlen_k]: the columns of a 2-D `attention_mask` that cover the layer's keys."""
    if attention_mask is None:
        return None
    if not isinstance(attention_mask, Tensor):
        raise ValueError(f"{_UNSUPPORTED_MASK_MESSAGE}, got {type(attention_mask).__name__}")
    if attention_mask.ndim != 2:
        raise ValueError(f"{_UNSUPPORTED_MASK_MESSAGE}, got {list(attention_mask.shape)}")
    padding_mask = prepare_padding_mask(attention_mask.to(layout.device).bool(), layout.seqlen_k, layout.kv_offset)
    return padding_mask[:, layout.kv_offset : layout.kv_offset + layout.seqlen_k]


def _parse_causal_mask(
    dense_mask: Tensor, layout: MaskLayout, window_left: int | None
) -> tuple[Tensor, int | None, Tensor | None]:
    """Return a causal 4-D mask's key mask, its left window size, and the queries that start documents.

    Unlike `build_mask_from_dense`, this needs no graph break, since the layer's `window_left` is known.
    """
    shape = dense_mask.shape
    if shape[1:] != (1, layout.seqlen_q, layout.seqlen_k) or shape[0] not in (1, layout.batch_size):
        raise ValueError(f"{_UNSUPPORTED_MASK_MESSAGE}, got {list(shape)}")
    is_visible, is_masked = classify_mask_entries(dense_mask.to(layout.device)[:, 0].expand(layout.batch_size, -1, -1))
    key_mask, query_slots = is_visible.any(1), layout.get_query_slots()
    distances = query_slots[:, None] - torch.arange(layout.seqlen_k, device=layout.device)
    # As in eager attention, a mask with visible keys outside the layer's window overrides that window.
    if window_left is not None and is_host_readable(is_visible) and (is_visible & (distances > window_left)).any():
        window_left = None
    is_in_window = distances >= 0 if window_left is None else (distances >= 0) & (distances <= window_left)
    expected = key_mask[:, None] & is_in_window
    # A query starts a document if it attends only to itself, although its window holds other keys.
    document_starts = key_mask[:, query_slots] & (is_visible.sum(2) == 1) & (expected.sum(2) > 1)
    document_ids = torch.zeros_like(key_mask).index_copy(1, query_slots, document_starts).cumsum(1)
    expected = expected & (document_ids[:, query_slots, None] == document_ids[:, None])
    # A padding query may have no visible key. Its output is unused.
    is_unused = ~key_mask[:, query_slots, None] & is_masked.all(2, keepdim=True)
    matches_expected = is_visible.where(expected, is_masked)
    raise_if(~(matches_expected | is_unused).all(), _UNSUPPORTED_MASK_MESSAGE)
    return key_mask, window_left, document_starts if layout.seqlen_q > 1 else None


def add_document_boundaries(
    mask: LazyMask, mask_arguments: MaskArguments, layout: MaskLayout, mask_starts: Tensor | None = None
) -> LazyMask:
    """Return `mask`, split into the documents that `mask_arguments` marks. Raise ValueError if a cache prevents that.

    `mask_starts` is True at the queries that start documents in the call's 4-D `attention_mask`.
    """
    seqlen_q = layout.seqlen_q
    positions = None if mask_arguments.position_ids is None else mask_arguments.position_ids.to(layout.device)
    # Fast path for decode, with one kernel launch: no position is 0, so no document starts.
    if seqlen_q == 1 and positions is not None and is_host_readable(positions) and positions.all():
        return mask

    if mask.key_mask is None:
        token_mask = torch.ones(layout.batch_size, seqlen_q, dtype=torch.bool, device=layout.device)
    else:
        token_mask = mask.key_mask[:, layout.get_query_slots()]
    starts = packed_sequences.find_explicit_starts(mask_arguments.cu_seqlens, mask_arguments.seq_idx, token_mask)
    if positions is not None and seqlen_q > 1:
        split_at_jumps = mask_arguments.split_at_jumps and mask.key_mask is None
        starts = starts | packed_sequences.find_position_starts(positions, token_mask, split_at_jumps)
    if mask_starts is not None:
        starts = starts | mask_starts
    is_packed = starts.any()

    may_have_cached_tokens = isinstance(layout.query_offset, Tensor) or layout.query_offset + layout.kv_offset
    if may_have_cached_tokens:
        is_position_zero = None if positions is None else (positions == 0) & token_mask
        _reject_document_after_cached_tokens(is_packed, is_position_zero, mask, layout)
        if not is_host_readable(is_packed) and not mask_arguments.has_static_cache:
            return mask
    if seqlen_q == 1 or (is_host_readable(is_packed) and not is_packed):
        return mask
    if not is_host_readable(is_packed) and (mask_arguments.has_static_cache or not torch.compiler.is_compiling()):
        raise_if(
            is_packed, "packed documents are not supported in a CUDA graph, or with a static cache under torch.compile"
        )
        return mask

    # The cache is empty here, so only the first `seqlen_q` keys are written.
    if mask.segment_starts is not None:
        existing_starts = mask.segment_starts[:, :seqlen_q]
        if mask.is_chunked:
            raise_if((starts & ~existing_starts).any(), "packed documents under chunked attention need use_cache=False")
        starts = starts | existing_starts
    padding_counts = mask.interior_padding_counts
    return LazyMask(
        replace(layout, seqlen_k=seqlen_q),
        causal=mask.causal,
        window_left=mask.window_left,
        window_right=mask.window_right,
        key_mask=None if mask.key_mask is None else mask.key_mask[:, :seqlen_q],
        interior_padding_counts=None if padding_counts is None else padding_counts[:, :seqlen_q],
        segment_starts=starts,
        cu_seqlens=packed_sequences.compute_cu_seqlens(starts),
        is_packed=is_packed,
    )


def _reject_document_after_cached_tokens(
    is_packed: Tensor, is_position_zero: Tensor | None, mask: LazyMask, layout: MaskLayout
) -> None:
    """Raise ValueError if a document starts after cached tokens. A row that cached only padding may start at 0."""
    is_invalid = is_packed & (layout.query_offset + layout.kv_offset > 0)
    if is_position_zero is not None:
        is_cached = torch.arange(layout.seqlen_k, device=layout.device) < layout.query_offset
        if mask.key_mask is not None:
            is_cached = is_cached & mask.key_mask
        is_invalid = is_invalid | (is_position_zero & is_cached.any(-1, keepdim=True)).any()
    raise_if(is_invalid, packed_sequences.CACHE_NOT_EMPTY_MESSAGE)


def run_masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: LazyMask, **attention_kwargs: Any) -> Tensor:
    """Run attention on [batch, tokens, heads, head_dim] tensors. A mask with segments selects varlen attention."""
    attention_kwargs = {"causal": mask.causal, "window": mask.get_window(), **attention_kwargs}
    if mask.segment_starts is None:
        return attention(q, k, v, key_mask=mask.key_mask, key_lengths=mask.key_lengths, **attention_kwargs)
    if mask.cu_seqlens is None:
        raise ValueError("packed documents and chunked attention are not supported in a CUDA graph")
    batch_size, seqlen_q = q.shape[:2]
    if mask.is_packed is not None:  # The cache was empty, so any further keys are unwritten slots of a static cache.
        k, v = k[:, :seqlen_q], v[:, :seqlen_q]
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    key_mask = None if mask.key_mask is None else mask.key_mask.flatten()
    cu_seqlens_k = mask.cu_seqlens if mask.cu_seqlens_k is None else mask.cu_seqlens_k
    out = packed_attention(q, k, v, mask.cu_seqlens, cu_seqlens_k, key_mask=key_mask, **attention_kwargs)
    return out.unflatten(0, (batch_size, seqlen_q))


AttentionMaskInterface.register(ATTN_IMPLEMENTATION, build_mask)
