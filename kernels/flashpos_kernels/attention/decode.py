"""Decode attention in two launches: a split-KV kernel with stream-K partitioning, then a merge of the splits."""

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.alibi_pruning import allocate_key_ranges
from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.pack_gqa import (
    PackGqaLayout,
    locate_query_tile,
    make_gqa_layout,
    make_gqa_query_tile,
    unpack_gqa_rows,
    write_alibi_key_range,
)
from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo, commit_length, load_seqlen_info
from flashpos_kernels.attention.split_kv import (
    SplitKvArguments,
    SplitKvOutputs,
    attend_split,
    count_key_chunks,
    get_first_work_tile,
    make_merge_config,
    make_split_kv_arguments,
    make_stream_k_partition,
    merge_splits,
    store_split,
)
from flashpos_kernels.attention.stream_k import KvSplit, StreamKPartition, iterate_splits
from flashpos_kernels.memory.head_tiles import load_rows
from flashpos_kernels.memory.tensor_view import make_lse_view, make_view
from flashpos_kernels.memory.tile_loader import get_num_stages
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, call_symbolic, ceil_div
from flashpos_kernels.runtime.tile_table import TileConfig

_ROWS_PER_MERGE_PROGRAM = 4
_COMMITS_PER_PASS = tl.constexpr(128)


@triton.jit
def _locate_work_tile(
    gqa_layout: PackGqaLayout, batch: BatchInfo, work_tile: tl.tensor, CONFIG: tl.constexpr
) -> tuple[SeqlenInfo, tl.tensor, tl.tensor]:
    """Return the work tile's sequence, its first packed row, and whether it is in use."""
    seq_index, first_row = locate_query_tile(gqa_layout, work_tile // gqa_layout.num_kv_heads, CONFIG)
    sequence = load_seqlen_info(batch, tl.maximum(seq_index, 0), CONFIG.packed)
    return sequence, first_row, seq_index >= 0


@triton.jit
def _load_queries(
    inputs: AttentionInputs,
    gqa_layout: PackGqaLayout,
    sequence: SeqlenInfo,
    work_tile: tl.tensor,
    first_row: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Load the work tile's rows of Q in the packed GQA order."""
    token, head = unpack_gqa_rows(gqa_layout, work_tile, first_row + tl.arange(0, CONFIG.block_m))
    return load_rows(
        inputs.q, sequence.batch_index, sequence.offset_q + token, head, token < sequence.seqlen_q, CONFIG.qk
    )


@triton.jit
def key_range_kernel(
    inputs: AttentionInputs,
    batch: BatchInfo,
    score_params: ScoreParams,
    gqa_layout: PackGqaLayout,
    key_ranges: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Store the key range that ALiBi tile pruning leaves for one work tile."""
    inputs = inputs  # See "Nested tuples" in memory/tensor_view.py.
    work_tile = tl.program_id(0)
    sequence, first_row, is_used = _locate_work_tile(gqa_layout, batch, work_tile, CONFIG)
    if is_used:
        q = _load_queries(inputs, gqa_layout, sequence, work_tile, first_row, CONFIG)
        queries = make_gqa_query_tile(q, gqa_layout, batch, score_params, sequence, work_tile, first_row, CONFIG)
        # With a tree mask, a new key's index is not its position, so only the cached keys take part.
        num_keys = sequence.seqlen_k if batch.parents is None else sequence.seqlen_k - sequence.seqlen_q
        write_alibi_key_range(
            queries, inputs, gqa_layout, batch, score_params, sequence, work_tile, num_keys, key_ranges, CONFIG
        )


@triton.jit
def _count_item_chunks(context: tl.tuple, item: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the number of key chunks in each work tile of the stream-K `item`, or 0 if it is unused."""
    args = context[0]
    work_tile = get_first_work_tile(args, item)
    sequence, first_row, is_used = _locate_work_tile(args.gqa_layout, args.batch, work_tile, CONFIG)
    return tl.where(is_used, count_key_chunks(args, sequence, work_tile, first_row, CONFIG), 0)


@triton.jit
def _process_split(context: tl.tuple, split: KvSplit, _: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Compute and store one split. Return the number of splits to merge if it is the first, otherwise 0."""
    args, merge_list = context[0], context[1]
    sequence, first_row, _is_used = _locate_work_tile(args.gqa_layout, args.batch, split.work_tile, CONFIG)
    q = _load_queries(args.inputs, args.gqa_layout, sequence, split.work_tile, first_row, CONFIG)
    state = attend_split(args, q, sequence, first_row, split, CONFIG)
    store_split(args, state, sequence, first_row, split, sequence.failed != 0, CONFIG)
    tl.store(merge_list + 2 * tl.program_id(0) + 1, split.work_tile, split.is_last)
    return tl.where(split.split_index == 0, split.num_splits, 0)


@triton.jit
def decode_kernel(
    args: SplitKvArguments, partition: StreamKPartition, merge_list: tl.tensor, CONFIG: tl.constexpr
) -> None:
    """Process this program's splits, and store (num_splits, work_tile) of its last work tile to `merge_list[program]`.

    `num_splits` is 0 if the work tile started in an earlier program, so each work tile is merged only once.
    """
    args = args  # See "Nested tuples" in memory/tensor_view.py.
    merge_entry = merge_list + 2 * tl.program_id(0)
    num_splits = iterate_splits(_count_item_chunks, _process_split, (args, merge_list), partition, None, CONFIG)
    tl.store(merge_entry, num_splits)


@triton.jit
def merge_kernel(
    results: SplitKvOutputs,
    batch: BatchInfo,
    gqa_layout: PackGqaLayout,
    merge_list: tl.tensor,
    programs_per_entry: tl.tensor,
    cache_lengths: tl.tensor,
    MERGE_CONFIG: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Merge MERGE_CONFIG.rows rows of one entry of `merge_list`, and commit the lengths to `cache_lengths` if given."""
    results = results  # See "Nested tuples" in memory/tensor_view.py.
    first_program = tl.program_id(0) // programs_per_entry
    num_splits = tl.load(merge_list + 2 * first_program)
    if num_splits > 1:
        work_tile = tl.load(merge_list + 2 * first_program + 1)
        sequence, first_row, _ = _locate_work_tile(gqa_layout, batch, work_tile, CONFIG)
        row_start = tl.program_id(0) % programs_per_entry * MERGE_CONFIG.rows
        merge_splits(
            results,
            gqa_layout,
            sequence,
            first_row,
            row_start,
            work_tile,
            first_program,
            num_splits,
            MERGE_CONFIG,
            CONFIG,
        )
    if cache_lengths is not None:
        first_seq_index = tl.program_id(0) * _COMMITS_PER_PASS
        grid_stride = tl.num_programs(0) * _COMMITS_PER_PASS
        for pass_start in range(first_seq_index, batch.num_sequences, grid_stride):
            seq_index = pass_start + tl.arange(0, _COMMITS_PER_PASS)
            commit_length(batch, cache_lengths, seq_index, seq_index < batch.num_sequences)


def plan_key_ranges(plan: Plan, problem: AttentionProblem, gqa_layout: PackGqaLayout) -> Buffer:
    """Add the launch of `key_range_kernel` to `plan`, and return its output."""
    inputs, batch, score_params, config = problem
    num_work_tiles = gqa_layout.num_tiles * gqa_layout.num_kv_heads
    key_ranges = allocate_key_ranges(plan, num_work_tiles)
    plan.launch(key_range_kernel, num_work_tiles, inputs, batch, score_params, gqa_layout, key_ranges, config)
    return key_ranges


def plan_decode(
    plan: Plan,
    problem: AttentionProblem,
    tile_config: TileConfig,
    out: Buffer,
    lse: Buffer,
    key_ranges: Buffer | None,
    cache_lengths: Buffer | None,
    gqa_layout: PackGqaLayout | None = None,
) -> None:
    """Add the launches of `decode_kernel` and `merge_kernel` to `plan`.

    The merge also commits the new lengths to `cache_lengths`, if given. A packed batch must pass its own `gqa_layout`.
    """
    inputs, batch, _, config = problem
    gqa_layout = gqa_layout or make_gqa_layout(out, inputs.k.base.shape[2], tile_config.block_m)
    partition, num_programs = make_stream_k_partition(plan.target, problem, gqa_layout, key_ranges is not None)
    args = make_split_kv_arguments(
        plan, problem, gqa_layout, make_view(out), make_lse_view(lse), key_ranges, num_programs
    )
    merge_list = plan.allocate_scratch((num_programs, 2), torch.int32)
    num_stages = get_num_stages(tile_config, inputs.pages)
    plan.launch(
        decode_kernel,
        num_programs,
        args,
        partition,
        merge_list,
        config,
        num_warps=tile_config.num_warps,
        num_stages=num_stages,
    )

    max_rows_per_tile = call_symbolic(min, batch.seqlen_q * gqa_layout.group_size, tile_config.block_m)
    programs_per_entry = UnspecializedInt(ceil_div(max_rows_per_tile, _ROWS_PER_MERGE_PROGRAM))
    merge_config = make_merge_config(_ROWS_PER_MERGE_PROGRAM, config.v.dim)
    plan.launch(
        merge_kernel,
        num_programs * programs_per_entry,
        args.results,
        batch,
        gqa_layout,
        merge_list,
        programs_per_entry,
        cache_lengths,
        merge_config,
        config,
    )
