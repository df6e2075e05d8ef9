"""A step of packed, variable-length tokens on a subset of a KV cache's sequences.

The first launch does on the device what an inference engine's scheduler does on the host: it builds the slot mapping
and the positions, and advances the lengths. The launches after it are those of `paged`: a scatter, and attention for a
mixed batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import (
    BatchInfo,
    SeqlenInfo,
    make_varlen_seqlen_info,
    replace_lengths,
)
from flashpos_kernels.attention.common.tree_mask import compute_tree_depths
from flashpos_kernels.cache.append import AppendArguments
from flashpos_kernels.cache.attention_arguments import CacheAttentionArguments
from flashpos_kernels.cache.metadata import (
    AppendRange,
    CacheMetadata,
    commit_append,
    is_append_invalid,
    is_row_duplicated,
    locate_slot,
    make_append_range,
)
from flashpos_kernels.cache.mixed_batch import (
    QueryLengths,
    WorkLists,
    add_to_work_lists,
    allocate_work_lists,
    compute_batch_offsets,
    plan_mixed_batch,
)
from flashpos_kernels.cache.qkv_transform import KvLayout, KvStorage
from flashpos_kernels.cache.scatter import PAD_SLOT_ID, plan_scatter
from flashpos_kernels.memory.tensor_view import get_row_pointers, make_view
from flashpos_kernels.position.rotation import make_position_view
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt

_TOKENS_PER_PASS = tl.constexpr(512)
# Neither padding nor a slot in the pool, so `scatter_kernel` writes no k or v for the token, and makes its q NaN.
_INVALID_SLOT_ID = tl.constexpr(PAD_SLOT_ID.value - 1)


class SlotAssignment(NamedTuple):
    """The per-token outputs of `assign_slots_kernel`, and the cache dimensions that it needs."""

    slots: Buffer
    positions: Buffer | None  # None without RoPE, or if the caller passed positions.
    slots_per_page: UnspecializedInt  # Without a block table, a whole cache row counts as one page.
    num_kv_heads: UnspecializedInt


@triton.jit
def _assign_slots(
    metadata: CacheMetadata,
    storage: KvStorage,
    batch: BatchInfo,
    seqlen_info: SeqlenInfo,
    append_range: AppendRange,
    failed: tl.tensor,
    assignment: SlotAssignment,
    NORM_BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Write the slots and positions of one sequence's tokens, and zero the key norm of each block that they start."""
    slots, positions = assignment.slots, assignment.positions
    for block_start in range(0, seqlen_info.padded_seqlen_q, _TOKENS_PER_PASS):
        token = block_start + tl.arange(0, _TOKENS_PER_PASS)
        in_bounds = token < seqlen_info.padded_seqlen_q
        sequence_slot = append_range.old_length + token
        is_appended = (token < append_range.num_tokens) & ~failed
        page_or_row, slot, is_appended = locate_slot(
            metadata.block_table, append_range.cache_row, sequence_slot, is_appended, PAGE_SIZE
        )
        fallback_slot_id = tl.where(failed, _INVALID_SLOT_ID, PAD_SLOT_ID)
        slot_pointers = slots + seqlen_info.offset_q + token
        slot_id = page_or_row.to(tl.int64) * assignment.slots_per_page + slot
        tl.store(slot_pointers, tl.where(is_appended, slot_id, fallback_slot_id), in_bounds)
        if positions is not None:
            position_pointers = positions + seqlen_info.offset_q + token
            position = append_range.old_length + compute_tree_depths(batch, seqlen_info, token, is_appended)
            tl.store(position_pointers, position, in_bounds)
        for kv_head in range(0, assignment.num_kv_heads):
            norm_pointers = get_row_pointers(storage.key_norms, page_or_row, slot // NORM_BLOCK_SIZE, kv_head)
            tl.store(norm_pointers, 0.0, is_appended & (slot % NORM_BLOCK_SIZE == 0))


@triton.jit
def assign_slots_kernel(
    metadata: CacheMetadata,
    storage: KvStorage,
    batch: BatchInfo,
    score_params: ScoreParams,
    work_lists: WorkLists,
    assignment: SlotAssignment,
    HAS_ATTENTION: tl.constexpr,
    NORM_BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Validate one sequence in each program, assign its slots, add it to the work lists and commit its length.

    The last program handles the padding sequence. `score_params` and `work_lists` are None unless HAS_ATTENTION.
    """
    metadata, storage = metadata, storage  # See "Nested tuples" in tensor_view.py.
    seq_index = tl.program_id(0)
    if HAS_ATTENTION:
        work_lists = work_lists
    offsets = compute_batch_offsets(
        QueryLengths(None, metadata.new_lengths), batch, work_lists, seq_index, HAS_ATTENTION
    )
    padding_index = batch.num_sequences - 1

    zero = seq_index * 0
    append_range = AppendRange(zero, zero != 0, zero, zero, zero != 0)  # Empty, for the padding sequence.
    failed = ~offsets.is_valid
    if seq_index < padding_index:
        append_range = make_append_range(metadata, batch.seqlen_k, seq_index, offsets.num_tokens)
        failed |= is_row_duplicated(metadata.sequences, padding_index, append_range.cache_row)
    seqlen_info = make_varlen_seqlen_info(seq_index, offsets.offset_q, offsets.num_tokens, append_range.cache_row)
    if seq_index < padding_index:
        failed |= is_append_invalid(
            metadata,
            batch,
            score_params,
            seqlen_info,
            append_range,
            append_range.num_tokens if HAS_ATTENTION else None,
            PAGE_SIZE,
        )

    _assign_slots(metadata, storage, batch, seqlen_info, append_range, failed, assignment, NORM_BLOCK_SIZE, PAGE_SIZE)
    if HAS_ATTENTION:
        seqlen_k = append_range.old_length + append_range.num_tokens
        extended_info = replace_lengths(batch, seqlen_info, append_range.num_tokens, seqlen_k, failed)
        add_to_work_lists(work_lists, batch, extended_info, offsets)
    tl.debug_barrier()  # Every thread must load the old length before it is overwritten.
    commit_append(metadata, append_range, failed, seq_index < padding_index)


def plan_varlen_step(
    plan: Plan,
    append_args: AppendArguments,
    attention_args: CacheAttentionArguments,
    q_out: Buffer | None,
    layout: KvLayout,
    has_attention: bool,
    return_lse: bool,
) -> tuple[Buffer | None, Buffer | None]:
    """Add a packed step's launches to `plan`. Return the output and the LSE, or (q_out, None) without attention."""
    new_tokens, transform, storage, metadata = append_args
    batch, keys = attention_args.batch, storage.k.view.base
    mixed_plan = allocate_work_lists(plan, attention_args) if has_attention else None
    slots = plan.allocate_scratch((batch.seqlen_q,), torch.int64)
    positions = None
    if transform.angles and not transform.positions.base:
        positions = plan.allocate_scratch((batch.seqlen_q,), torch.int32)
        transform = transform._replace(positions=make_position_view(positions))
    plan.launch(
        assign_slots_kernel,
        batch.num_sequences,
        metadata,
        storage,
        batch,
        mixed_plan and mixed_plan.decode_problem.score_params,
        mixed_plan and mixed_plan.work_lists,
        SlotAssignment(slots, positions, UnspecializedInt(keys.shape[1]), UnspecializedInt(keys.shape[2])),
        has_attention,
        layout.norm_block_size,
        attention_args.page_size,
    )
    q_out_view = make_view(q_out) if q_out and q_out.shape[1] else None  # It has no heads if the caller passed no q.
    plan_scatter(plan, new_tokens, q_out_view, transform, storage, slots, layout)
    if mixed_plan is None:
        return q_out, None
    return plan_mixed_batch(plan, attention_args, mixed_plan, return_lse)
