"""Launchers for a paged KV cache that an inference engine owns: the KV write, paged attention and the key-norm refresh.

The engine supplies the slot mapping, the block table and the lengths, so these ops keep no state. The fields of the
NamedTuples here are their `torch.ops.flashpos` schemas.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.common.key_norms import compute_row_norms
from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import (
    BatchInfo,
    make_batch_info,
    make_varlen_seqlen_info,
    replace_lengths,
)
from flashpos_kernels.cache.attention_arguments import CacheAttentionArguments
from flashpos_kernels.cache.metadata import IntVector, get_window_start, has_invalid_page, load_int, make_int_vector
from flashpos_kernels.cache.mixed_batch import (
    QueryLengths,
    WorkLists,
    add_to_work_lists,
    allocate_work_lists,
    compute_batch_offsets,
    plan_mixed_batch,
)
from flashpos_kernels.cache.qkv_transform import KvStorage, make_kv_layout, make_qk_transform, make_tensor_storage
from flashpos_kernels.cache.scatter import QkvViews, SlotMapping, load_slot, make_slot_mapping, plan_scatter
from flashpos_kernels.memory.head_tiles import load_rows, make_head_shape
from flashpos_kernels.memory.intrinsics import decode_e4m3
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, make_per_slot_view, make_view
from flashpos_kernels.memory.tile_loader import BlockTable, make_block_table
from flashpos_kernels.position.rotation import Rotation
from flashpos_kernels.runtime.plan import Buffer, Plan, Written
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div

_KEYS_PER_PROGRAM = tl.constexpr(32)
# An engine's pool has a key norm for every slot.
_NORM_BLOCK_SIZE = 1


class NewTokenTensors[T](NamedTuple):
    """The inputs of `write_to_pages`. q, k and v are [tokens, heads, dim], and `positions` has an entry for each token.

    Tokens past the end of `slots` are padding.
    """

    k: T
    v: T
    slots: T
    q: T | None = None
    positions: T | None = None
    cos: T | None = None
    sin: T | None = None
    q_norm: T | None = None
    k_norm: T | None = None


class MutablePoolTensors[T](NamedTuple):
    """The page pool, [pages, page_size, heads, dim]. `key_norms` and the per-token scales lack the last axis."""

    keys: Written[T]
    values: Written[T]
    key_norms: Written[T] | None = None
    key_scales: Written[T] | None = None
    value_scales: Written[T] | None = None
    fixed_key_scales: T | None = None  # A static fp8 scale for each head, or one for all.
    fixed_value_scales: T | None = None


class PoolTensors[T](NamedTuple):
    """`MutablePoolTensors` for an op that only reads the pool."""

    keys: T
    values: T
    key_norms: T | None = None
    key_scales: T | None = None
    value_scales: T | None = None
    fixed_key_scales: T | None = None
    fixed_value_scales: T | None = None


class QueryTensors[T](NamedTuple):
    """The inputs of `paged_attention`, apart from the pool. q is [tokens, heads, dim]."""

    q: T
    block_table: T
    cu_seqlens_q: T
    key_lengths: T
    alibi_slopes: T | None = None
    sinks: T | None = None
    key_mask: T | None = None


class KeyNormTensors[T](NamedTuple):
    """The tensors of `refresh_key_norms`."""

    keys: T
    key_norms: Written[T]
    slots: T | None = None  # None for every slot in the pool.


class WriteSettings(NamedTuple):
    """The scalar arguments of `write_to_pages`."""

    norm_eps: float
    key_scale: float | None
    value_scale: float | None


class PagedSettings(NamedTuple):
    """The scalar arguments of `paged_attention`."""

    attention: AttentionSettings
    return_lse: bool
    key_scale: float | None
    value_scale: float | None


def _make_pool_storage(
    pool: MutablePoolTensors[Buffer] | PoolTensors[Buffer], settings: WriteSettings | PagedSettings
) -> KvStorage:
    """Return the pool's keys, values and key norms as kernel arguments."""
    return KvStorage(
        k=make_tensor_storage(pool.keys, pool.key_scales or pool.fixed_key_scales, settings.key_scale),
        v=make_tensor_storage(pool.values, pool.value_scales or pool.fixed_value_scales, settings.value_scale),
        key_norms=pool.key_norms and make_per_slot_view(pool.key_norms),
        norm_floor=None,
    )


def plan_write_to_pages(
    plan: Plan,
    tensors: NewTokenTensors[Buffer],
    pool: MutablePoolTensors[Buffer],
    settings: WriteSettings,
    rotation: Rotation | None,
) -> tuple[Buffer | None]:
    """Add the scatter of k and v to `plan`. Return q after RMS norm and RoPE, or None if there is no q."""
    q = tensors.q
    q_out = q and plan.allocate_output(q.shape, q.dtype)
    cos_sin_tables, norm_weights = (tensors.cos, tensors.sin), (tensors.q_norm, tensors.k_norm)
    transform = make_qk_transform(plan, rotation, cos_sin_tables, tensors.positions, norm_weights, settings.norm_eps)
    new_tokens = QkvViews(q and make_view(q), make_view(tensors.k), make_view(tensors.v))
    layout = make_kv_layout(pool.keys, pool.values, rotation, _NORM_BLOCK_SIZE)
    storage = _make_pool_storage(pool, settings)
    plan_scatter(plan, new_tokens, q_out and make_view(q_out), transform, storage, tensors.slots, layout)
    return (q_out,)


@triton.jit
def paged_seqlen_info_kernel(
    query_lengths: QueryLengths,
    key_lengths: IntVector,
    block_table: BlockTable,
    batch: BatchInfo,
    score_params: ScoreParams,
    work_lists: WorkLists,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Validate one sequence's lengths and pages in each program, and add it to the work lists."""
    query_lengths, work_lists = query_lengths, work_lists  # See "Nested tuples" in tensor_view.py.
    seq_index = tl.program_id(0)
    offsets = compute_batch_offsets(query_lengths, batch, work_lists, seq_index, True)
    zero = seq_index * 0
    table_row, seqlen_q, seqlen_k = zero, zero, zero
    failed = ~offsets.is_valid
    # A sequence with no queries is padding: its key length and its block table entries may hold anything.
    if (seq_index < batch.num_sequences - 1) & (offsets.num_tokens > 0):
        key_length = load_int(key_lengths, seq_index)
        failed = (key_length < 0) | (key_length > batch.seqlen_k)
        table_row, seqlen_q = seq_index, offsets.num_tokens
        seqlen_k = tl.where(failed, 0, key_length).to(tl.int32)
        window_start = get_window_start(score_params, seqlen_k, seqlen_q)
        failed |= has_invalid_page(block_table, table_row, window_start, seqlen_k, PAGE_SIZE)
    seqlen_info = make_varlen_seqlen_info(seq_index, offsets.offset_q, offsets.num_tokens, table_row)
    seqlen_info = replace_lengths(batch, seqlen_info, seqlen_q, seqlen_k, failed)
    add_to_work_lists(work_lists, batch, seqlen_info, offsets)


def plan_paged_attention(
    plan: Plan, tensors: QueryTensors[Buffer], pool: PoolTensors[Buffer], settings: PagedSettings
) -> tuple[Buffer, Buffer | None]:
    """Add the launches of paged attention to `plan`. Return the output, and the LSE if `settings.return_lse`."""
    q = tensors.q
    block_table = make_block_table(tensors.block_table, pool.keys)
    capacity = tensors.block_table.shape[1] * pool.keys.shape[1]
    num_sequences = tensors.cu_seqlens_q.shape[0]  # This includes the padding sequence.
    batch = make_batch_info(num_sequences, q.shape[0], capacity, tensors.key_mask)
    storage = _make_pool_storage(pool, settings)
    attention_args = CacheAttentionArguments(
        q, storage, block_table, _NORM_BLOCK_SIZE, batch, settings.attention, tensors.alibi_slopes, tensors.sinks
    )
    mixed_plan = allocate_work_lists(plan, attention_args)
    plan.launch(
        paged_seqlen_info_kernel,
        batch.num_sequences,
        QueryLengths(cu_seqlens=make_int_vector(tensors.cu_seqlens_q), seqlens=None),
        make_int_vector(tensors.key_lengths),
        block_table,
        batch,
        mixed_plan.decode_problem.score_params,
        mixed_plan.work_lists,
        attention_args.page_size,
    )
    out, lse = plan_mixed_batch(plan, attention_args, mixed_plan, settings.return_lse)
    return out, lse if settings.return_lse else None


@triton.jit
def refresh_key_norms_kernel(
    keys: TensorView,
    key_norms: TensorView,
    slot_mapping: SlotMapping,
    num_slots: tl.tensor,
    num_kv_heads: tl.tensor,
    HEAD_SHAPE: tl.constexpr,
) -> None:
    """Recompute the key norms of `num_slots` entries of `slot_mapping`. A slot outside the pool is skipped."""
    row = tl.program_id(0).to(tl.int64) * _KEYS_PER_PROGRAM + tl.arange(0, _KEYS_PER_PROGRAM)
    entry = row // num_kv_heads
    page, offset, in_bounds, _ = load_slot(slot_mapping, tl.minimum(entry, num_slots - 1))
    mask = in_bounds & (entry < num_slots)
    kv_head = row % num_kv_heads
    k = load_rows(keys, page, offset, kv_head, mask, HEAD_SHAPE)
    if k[0].dtype == tl.uint8:
        norms = compute_row_norms([decode_e4m3(segment, False) for segment in k])
    else:
        norms = compute_row_norms(k)
    tl.store(get_row_pointers(key_norms, page, offset, kv_head), norms, mask)


def plan_refresh_key_norms(plan: Plan, tensors: KeyNormTensors[Buffer]) -> tuple[()]:
    """Add `refresh_key_norms_kernel` to `plan`. The op has no outputs."""
    keys, slots = tensors.keys, tensors.slots
    slot_mapping = make_slot_mapping(slots, keys)
    num_kv_heads = UnspecializedInt(keys.shape[2])
    num_slots = UnspecializedInt(slots.shape[0]) if slots else slot_mapping.num_slots
    plan.launch(
        refresh_key_norms_kernel,
        ceil_div(num_slots * num_kv_heads, _KEYS_PER_PROGRAM.value),
        make_view(keys),
        make_per_slot_view(tensors.key_norms),
        slot_mapping,
        num_slots,
        num_kv_heads,
        make_head_shape(keys.shape[3]),
    )
    return ()
