"""Attention for a packed batch that mixes prefill chunks and decode tokens, on a KV cache or a page pool.

The query lengths are on the device, so a first launch (in `varlen` or `paged`) sorts the sequences, with one program
each. It writes the sequence's `SeqlenInfo` record, and adds the sequence to one of two work lists:

- the prefill list, of records, if it has more than MAX_DECODE_QUERIES queries;
- the decode list, of packed-GQA query tiles, otherwise.

The tokens past the last sequence form a padding sequence with no queries, which `batch.num_sequences` includes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.arguments import AttentionProblem
from flashpos_kernels.attention.common.pack_gqa import PackGqaLayout
from flashpos_kernels.attention.common.seqlen_info import (
    BatchInfo,
    SeqlenInfo,
    allocate_seqlen_records,
    make_varlen_seqlen_info,
    store_seqlen_info,
)
from flashpos_kernels.attention.decode import plan_decode, plan_key_ranges
from flashpos_kernels.attention.dispatch import (
    MAX_DECODE_QUERIES,
    MIN_DECODE_BLOCK_M,
    KernelKind,
    KernelSelection,
    select_kernel,
    select_tile_config,
)
from flashpos_kernels.attention.launchers import allocate_attention_outputs, plan_selected_kernel
from flashpos_kernels.cache.attention_arguments import CacheAttentionArguments
from flashpos_kernels.cache.metadata import IntVector, load_int
from flashpos_kernels.runtime.plan import Buffer, Plan, Target
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, call_symbolic
from flashpos_kernels.runtime.tile_table import TileConfig

_SEQUENCES_PER_SCAN = tl.constexpr(256)
_MAX_DECODE_QUERIES = tl.constexpr(MAX_DECODE_QUERIES)


class QueryLengths(NamedTuple):
    """Each sequence's number of tokens, in either form. If both are None, every sequence has one token."""

    cu_seqlens: IntVector | None
    seqlens: IntVector | None


class WorkLists(NamedTuple):
    """The buffers that the first launch fills for the prefill and decode kernels."""

    records: Buffer  # The `SeqlenInfo` of every sequence.
    gqa_layout: PackGqaLayout  # Its `tile_list` is the decode list.
    block_m: int  # Of the decode kernel.
    prefill_records: Buffer | None  # None if the decode kernel takes every sequence.
    num_prefill_records: UnspecializedInt | None  # The capacity of the prefill list.


class MixedBatchPlan(NamedTuple):
    """The work lists, and the kernel configurations that they were sized for."""

    work_lists: WorkLists
    decode_problem: AttentionProblem
    decode_tile_config: TileConfig
    prefill_selection: KernelSelection


class BatchOffsets(NamedTuple):
    """One sequence's offsets in the packed tokens and in the work lists."""

    offset_q: tl.tensor
    num_tokens: tl.tensor
    is_valid: tl.tensor  # False if any length in the batch is malformed. The padding sequence then has every token.
    prefill_index: tl.tensor
    decode_tile_offset: tl.tensor


@triton.jit
def _load_query_lengths(query_lengths: QueryLengths, num_sequences: tl.tensor, seq_index: tl.tensor) -> tl.tensor:
    """Return int64 lengths, which are 0 where seq_index >= num_sequences. `num_sequences` must be positive."""
    clamped_index = tl.minimum(seq_index, num_sequences - 1)
    if query_lengths.cu_seqlens is not None:
        start = load_int(query_lengths.cu_seqlens, clamped_index)
        has_nonzero_origin = (clamped_index == 0) & (start != 0)
        length = tl.where(has_nonzero_origin, -1, load_int(query_lengths.cu_seqlens, clamped_index + 1) - start)
    elif query_lengths.seqlens is not None:
        length = load_int(query_lengths.seqlens, clamped_index)
    else:
        length = tl.full(seq_index.shape, 1, tl.int64)
    return tl.where(seq_index < num_sequences, length, 0)


@triton.jit
def _is_prefill(work_lists: WorkLists, num_tokens: tl.tensor) -> tl.tensor:
    """Return True if the prefill kernel takes a sequence of `num_tokens`. Without a prefill list, it takes none."""
    return num_tokens < 0 if work_lists.prefill_records is None else num_tokens > _MAX_DECODE_QUERIES


@triton.jit
def _count_decode_tiles(work_lists: WorkLists, num_tokens: tl.tensor) -> tl.tensor:
    """Return the number of entries in the decode list for a sequence of `num_tokens`."""
    is_prefill = _is_prefill(work_lists, num_tokens)
    num_rows = num_tokens * work_lists.gqa_layout.group_size
    return tl.where(is_prefill, 0, (num_rows + work_lists.block_m - 1) // work_lists.block_m)


@triton.jit
def compute_batch_offsets(
    query_lengths: QueryLengths,
    batch: BatchInfo,
    work_lists: WorkLists,
    seq_index: tl.tensor,
    HAS_ATTENTION: tl.constexpr,
) -> BatchOffsets:
    """Validate all query lengths, and compute the exclusive prefix sums at `seq_index`.

    `work_lists` is None unless HAS_ATTENTION.
    """
    padding_index = batch.num_sequences - 1
    total_tokens = seq_index.to(tl.int64) * 0
    zero = seq_index * 0
    num_invalid, offset_q, num_tokens, prefill_index, decode_tile_offset = zero, zero, zero, zero, zero
    for block_start in range(0, padding_index, _SEQUENCES_PER_SCAN):
        other_index = block_start + tl.arange(0, _SEQUENCES_PER_SCAN)
        lengths = _load_query_lengths(query_lengths, padding_index, other_index)
        num_invalid += tl.sum(((lengths < 0) | (lengths > batch.seqlen_q)).to(tl.int32))
        total_tokens += tl.sum(lengths)
        preceding_lengths = tl.where(other_index < seq_index, lengths, 0).to(tl.int32)
        offset_q += tl.sum(preceding_lengths)
        num_tokens += tl.sum(tl.where(other_index == seq_index, lengths, 0).to(tl.int32))
        if HAS_ATTENTION:
            prefill_index += tl.sum(_is_prefill(work_lists, preceding_lengths).to(tl.int32))
            decode_tile_offset += tl.sum(_count_decode_tiles(work_lists, preceding_lengths))
    is_valid = (num_invalid == 0) & (total_tokens <= batch.seqlen_q)
    valid_factor = is_valid.to(tl.int32)
    is_padding = seq_index == padding_index
    offset_q *= valid_factor
    num_tokens = tl.where(is_padding, batch.seqlen_q - offset_q, num_tokens * valid_factor)
    return BatchOffsets(offset_q, num_tokens, is_valid, prefill_index * valid_factor, decode_tile_offset * valid_factor)


@triton.jit
def _fill_decode_list(
    gqa_layout: PackGqaLayout, start_tile: tl.tensor, end_tile: tl.tensor, seq_index: tl.tensor, block_m: tl.tensor
) -> None:
    """Write (seq_index, first row) to the entries [start_tile, end_tile) of the decode list."""
    for block_start in range(start_tile, end_tile, _SEQUENCES_PER_SCAN):
        tile = block_start + tl.arange(0, _SEQUENCES_PER_SCAN)
        tl.store(gqa_layout.tile_list + 2 * tile, seq_index, tile < end_tile)
        tl.store(gqa_layout.tile_list + 2 * tile + 1, (tile - start_tile) * block_m, tile < end_tile)


@triton.jit
def add_to_work_lists(work_lists: WorkLists, batch: BatchInfo, seqlen_info: SeqlenInfo, offsets: BatchOffsets) -> None:
    """Write a sequence's record and its list entries. The padding sequence also marks all later entries as unused."""
    seq_index = seqlen_info.seq_index
    store_seqlen_info(work_lists.records, seq_index, seqlen_info, None)
    is_prefill = _is_prefill(work_lists, offsets.num_tokens)
    end_tile = offsets.decode_tile_offset + _count_decode_tiles(work_lists, offsets.num_tokens)
    _fill_decode_list(work_lists.gqa_layout, offsets.decode_tile_offset, end_tile, seq_index, work_lists.block_m)
    if work_lists.prefill_records is not None:
        # Entry 0 is an empty record, since the binary search in `locate_tile` needs a first record with offset_q = 0.
        store_seqlen_info(work_lists.prefill_records, offsets.prefill_index + 1, seqlen_info, is_prefill)
    if seq_index == batch.num_sequences - 1:
        _fill_decode_list(work_lists.gqa_layout, end_tile, work_lists.gqa_layout.num_tiles, -1, 0)
        if work_lists.prefill_records is not None:
            first_unused_index = offsets.prefill_index + is_prefill.to(tl.int32) + 1
            for block_start in tl.range(0, work_lists.num_prefill_records, _SEQUENCES_PER_SCAN):
                index = block_start + tl.arange(0, _SEQUENCES_PER_SCAN)
                offset_q = tl.where(index == 0, 0, batch.seqlen_q)
                empty_record = make_varlen_seqlen_info(index, offset_q, index * 0, index * 0)
                is_unused = (index >= first_unused_index) & (index < work_lists.num_prefill_records)
                store_seqlen_info(work_lists.prefill_records, index, empty_record, (index == 0) | is_unused)


def _select_decode_tile_config(attention_args: CacheAttentionArguments, target: Target, group_size: int) -> TileConfig:
    """Return the decode kernel's tile configuration, with the minimum `block_m` unless a typical sequence exceeds it.

    A larger `block_m` is faster only with a large GQA group or with speculative tokens.
    """
    tile_config = select_tile_config(KernelKind.DECODE, attention_args.get_dispatch_inputs(), target)
    num_tokens, num_sequences = attention_args.batch.seqlen_q, attention_args.batch.num_sequences - 1
    is_speculative = (
        num_tokens * group_size > MIN_DECODE_BLOCK_M * num_sequences
        and num_tokens <= MAX_DECODE_QUERIES * num_sequences
    )
    if group_size > MIN_DECODE_BLOCK_M or is_speculative:
        return tile_config
    return tile_config._replace(block_m=MIN_DECODE_BLOCK_M)


def allocate_work_lists(plan: Plan, attention_args: CacheAttentionArguments) -> MixedBatchPlan:
    """Select the kernels, and allocate their work lists for the worst case. The caller's launch fills the lists."""
    batch, num_kv_heads = attention_args.batch, attention_args.storage.k.view.base.shape[2]
    group_size = int(attention_args.q.shape[1] // num_kv_heads)
    selection = select_kernel(attention_args.get_dispatch_inputs(), plan.target)
    tile_config = _select_decode_tile_config(attention_args, plan.target, group_size)

    prefill_records = num_prefill_records = None
    max_decode_tokens = batch.seqlen_q
    # With about one token for each sequence, a prefill chunk is unlikely, and decode is correct for any length.
    if not batch.parents and batch.seqlen_q >= batch.num_sequences + MAX_DECODE_QUERIES:
        max_prefill_sequences = call_symbolic(min, batch.seqlen_q // (MAX_DECODE_QUERIES + 1), batch.num_sequences)
        num_prefill_records = UnspecializedInt(max_prefill_sequences + 1)
        prefill_records = allocate_seqlen_records(plan, batch._replace(num_sequences=num_prefill_records))
        max_decode_tokens = call_symbolic(min, batch.seqlen_q, MAX_DECODE_QUERIES * batch.num_sequences)

    max_decode_tiles = UnspecializedInt(max_decode_tokens * group_size // tile_config.block_m + batch.num_sequences)
    tile_list = plan.allocate_scratch((max_decode_tiles, 2), torch.int32)
    gqa_layout = PackGqaLayout(UnspecializedInt(num_kv_heads), group_size, max_decode_tiles, None, tile_list)
    records = allocate_seqlen_records(plan, batch)
    work_lists = WorkLists(records, gqa_layout, tile_config.block_m, prefill_records, num_prefill_records)
    decode_args = attention_args._replace(batch=batch._replace(records=records))
    decode_problem = decode_args.build_problem(plan.target, tile_config, selection.prunes_tiles)
    return MixedBatchPlan(work_lists, decode_problem, tile_config, selection)


def plan_mixed_batch(
    plan: Plan, attention_args: CacheAttentionArguments, mixed_plan: MixedBatchPlan, return_lse: bool
) -> tuple[Buffer, Buffer]:
    """Add the prefill and decode launches to `plan`. Return the output and the LSE, of which each writes its rows."""
    work_lists, decode_problem, decode_tile_config, selection = mixed_plan
    if work_lists.num_prefill_records is None:
        out, lse = allocate_attention_outputs(plan, attention_args.q, decode_problem.inputs.v.base, return_lse)
    else:
        prefill_batch = attention_args.batch._replace(
            num_sequences=work_lists.num_prefill_records, records=work_lists.prefill_records
        )
        prefill_args = attention_args._replace(batch=prefill_batch)
        prefill_problem = prefill_args.build_problem(plan.target, selection.tiles, selection.prunes_tiles)
        out, lse = plan_selected_kernel(plan, selection, prefill_problem, return_lse)
    key_ranges = plan_key_ranges(plan, decode_problem, work_lists.gqa_layout) if selection.prunes_tiles else None
    plan_decode(plan, decode_problem, decode_tile_config, out, lse, key_ranges, None, work_lists.gqa_layout)
    return out, lse
