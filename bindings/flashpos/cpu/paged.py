"""The CPU backend for a paged KV pool. Like the kernels, it returns NaN for out-of-range slots, pages and lengths."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flashpos import reference
from flashpos.core.fp8 import FP8, compute_key_norms, view_fp8_as_uint8
from flashpos.cpu.attention import allocate_outputs, compute_attention
from flashpos.cpu.rope import build_rope
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.launchers import AttentionTensors
from flashpos_kernels.cache.launchers import StepTensors
from flashpos_kernels.cache.paged import (
    KeyNormTensors,
    MutablePoolTensors,
    NewTokenTensors,
    PagedSettings,
    PoolTensors,
    QueryTensors,
    WriteSettings,
)
from flashpos_kernels.cache.qkv_transform import FP8_MAX, MIN_FP8_SCALE
from flashpos_kernels.cache.scatter import PAD_SLOT_ID

# An index into the first two axes of a K or V buffer: (pages, offsets), or (cache row, slots) without a block table.
SlotIndex = tuple[Tensor, Tensor] | tuple[int, slice]
# Bounds the memory of the fp32 copy of the keys in `refresh_key_norms`.
_SLOTS_PER_CHUNK = 16384


class KvBuffer(NamedTuple):
    """A K or V buffer. In fp8 it has `per_token_scales`, or else a fixed `scale` for all heads or for each."""

    data: Tensor
    per_token_scales: Tensor | None
    scale: Tensor | float | None

    def _get_scale(self, index: SlotIndex) -> Tensor | float:
        scale = self.scale if self.per_token_scales is None else self.per_token_scales[index]
        return scale[..., None] if isinstance(scale, Tensor) else scale or 1.0

    def write_slots(self, index: SlotIndex, x: Tensor) -> None:
        """Store `x`, [tokens, kv_heads, dim]. In fp8, finite values saturate and infinities become NaN."""
        if self.data.dtype == FP8:
            x = x.float()
            if self.per_token_scales is not None:
                self.per_token_scales[index] = (x.abs().amax(-1) / FP8_MAX.value).clamp(min=MIN_FP8_SCALE.value)
            saturated = (x / self._get_scale(index)).clamp(-FP8_MAX.value, FP8_MAX.value)
            x = saturated.where(x.isfinite(), math.nan)
        view_fp8_as_uint8(self.data)[index] = view_fp8_as_uint8(x.to(self.data.dtype))

    def read_slots(self, index: SlotIndex) -> Tensor:
        """Return the dequantized contents of the slots, fp32 [tokens, kv_heads, dim]."""
        return _read_unscaled(self.data, index) * self._get_scale(index)


def _read_unscaled(data: Tensor, index: SlotIndex) -> Tensor:
    return view_fp8_as_uint8(data)[index].view(data.dtype).float()


def _get_kv_buffers(
    pool: PoolTensors[Tensor] | MutablePoolTensors[Tensor], settings: WriteSettings | PagedSettings
) -> tuple[KvBuffer, KvBuffer]:
    key_scale = settings.key_scale if pool.fixed_key_scales is None else pool.fixed_key_scales
    value_scale = settings.value_scale if pool.fixed_value_scales is None else pool.fixed_value_scales
    return KvBuffer(pool.keys, pool.key_scales, key_scale), KvBuffer(pool.values, pool.value_scales, value_scale)


def get_slot_index(block_table: Tensor | None, keys: Tensor, seq_index: int, start: int, end: int) -> SlotIndex | None:
    """Return the index of a sequence's slots [start, end), or None if one of their pages is outside the pool."""
    if block_table is None:
        return seq_index, slice(start, end)
    slots, page_size = torch.arange(start, end), keys.shape[1]
    pages = block_table[seq_index, slots // page_size]
    if ((pages < 0) | (pages >= len(keys))).any():
        return None
    return pages, slots % page_size


def apply_norm_and_rope(
    x: Tensor, norm_weight: Tensor | None, eps: float, rope: Rope | RopeTables | None, positions: Tensor | int | None
) -> Tensor:
    """Return `x`, [tokens, heads, dim], in fp32 after the optional RMS norm and RoPE."""
    x = x.float() if norm_weight is None else reference.rms_norm(x, norm_weight, eps)
    return x if rope is None else reference.rotate(x, rope, positions)


def attend_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: QueryTensors[Tensor] | StepTensors[Tensor],
    seq_index: int,
    key_slots: Tensor,
    settings: AttentionSettings,
) -> tuple[Tensor, Tensor]:
    """Return one sequence's output and LSE.

    `tensors` provides the batch's slopes, sinks and key mask. `key_slots` is each key's column in that mask.
    """
    slopes, key_mask = tensors.alibi_slopes, tensors.key_mask
    if slopes is not None and slopes.ndim == 2:
        slopes = slopes[seq_index]
    if key_mask is not None:
        # Slots past the end of the mask read an appended False.
        padded_mask = torch.nn.functional.pad(key_mask[seq_index], (0, 1))
        key_mask = padded_mask[None, key_slots.clamp(max=key_mask.shape[1])]
    out, lse = compute_attention(AttentionTensors(q[None], k[None], v[None], slopes, tensors.sinks, key_mask), settings)
    return out[0], lse[0]


def _locate_slots(slots: Tensor, keys: Tensor) -> tuple[Tensor, SlotIndex]:
    """Return a mask of the `slots` that are inside the pool, and the index of those slots."""
    page_count, page_size = keys.shape[:2]
    in_bounds = (slots >= 0) & (slots < page_count * page_size)
    return in_bounds, (slots[in_bounds] // page_size, slots[in_bounds] % page_size)


def refresh_key_norms(tensors: KeyNormTensors[Tensor]) -> None:
    keys, key_norms, slots = tensors
    if slots is None:
        slots = torch.arange(keys.shape[0] * keys.shape[1])
    for slot_chunk in slots.split(_SLOTS_PER_CHUNK):
        _, index = _locate_slots(slot_chunk, keys)
        key_norms[index] = compute_key_norms(_read_unscaled(keys, index))


def write_to_pages(
    tensors: NewTokenTensors[Tensor], pool: MutablePoolTensors[Tensor], settings: WriteSettings, spec: str | None
) -> Tensor | None:
    """Write k and v to the pool, and return the normalized and rotated q, which is NaN at invalid slots."""
    slots = torch.nn.functional.pad(tensors.slots, (0, len(tensors.k) - len(tensors.slots)), value=PAD_SLOT_ID.value)
    rope = build_rope(spec, tensors.cos, tensors.sin) if spec else None
    in_bounds, index = _locate_slots(slots, pool.keys)
    k = apply_norm_and_rope(tensors.k, tensors.k_norm, settings.norm_eps, rope, tensors.positions)
    key_buffer, value_buffer = _get_kv_buffers(pool, settings)
    key_buffer.write_slots(index, k[in_bounds])
    value_buffer.write_slots(index, tensors.v[in_bounds])
    if pool.key_norms is not None:
        refresh_key_norms(KeyNormTensors(pool.keys, pool.key_norms, tensors.slots))
    if tensors.q is None:
        return None
    q = apply_norm_and_rope(tensors.q, tensors.q_norm, settings.norm_eps, rope, tensors.positions)
    is_valid = in_bounds | (slots == PAD_SLOT_ID.value)
    return q.where(is_valid[:, None, None], math.nan).to(tensors.q.dtype).contiguous()


def compute_paged_attention(
    tensors: QueryTensors[Tensor], pool: PoolTensors[Tensor], settings: PagedSettings
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, computing one sequence at a time."""
    q, block_table = tensors.q, tensors.block_table
    out, lse = allocate_outputs(q, pool.values.shape[-1])
    offsets = tensors.cu_seqlens_q.tolist()
    if len(offsets) > 1 and (offsets[0] != 0 or offsets[-1] > len(q) or offsets != sorted(offsets)):
        return out.fill_(math.nan), lse.fill_(math.nan)
    out.zero_()
    lse.fill_(-math.inf)
    window_left, capacity = settings.attention.left, block_table.shape[1] * pool.keys.shape[1]
    for seq_index, kv_end in enumerate(tensors.key_lengths.tolist()):
        q_start, q_end = offsets[seq_index : seq_index + 2]
        kv_start = 0 if window_left is None else max(kv_end - (q_end - q_start) - window_left, 0)
        index = None
        if q_end > q_start and 0 <= kv_end <= capacity:
            index = get_slot_index(block_table, pool.keys, seq_index, kv_start, kv_end)
        if index is None:
            out[q_start:q_end], lse[:, q_start:q_end] = math.nan, math.nan
            continue
        k, v = (buffer.read_slots(index) for buffer in _get_kv_buffers(pool, settings))
        key_slots = torch.arange(kv_start, kv_end)
        results = attend_sequence(q[q_start:q_end], k, v, tensors, seq_index, key_slots, settings.attention)
        out[q_start:q_end], lse[:, q_start:q_end] = results
    return out, lse
