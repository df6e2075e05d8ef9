"""Split-KV attention (Flash-Decoding): attend to one split of a work tile's keys, store it, and merge the splits.

Shared by the two-launch decode in `decode` and by the fused decode kernel of the KV cache.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.config import get_max_visible_keys
from flashpos_kernels.attention.common.pack_gqa import (
    KeyTileSpan,
    PackGqaLayout,
    get_key_tile_span,
    make_gqa_query_tile,
    unpack_gqa_rows,
)
from flashpos_kernels.attention.common.query_tile import KeyValueSource, QueryTile, attend_tile
from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo
from flashpos_kernels.attention.common.softmax import SoftmaxState, finalize_softmax, init_softmax
from flashpos_kernels.attention.common.tile_range import MASKED
from flashpos_kernels.attention.common.tree_mask import compute_ancestor_distances
from flashpos_kernels.attention.merge import MergeConfig, merge_partial_results
from flashpos_kernels.attention.stream_k import KvSplit, StreamKPartition
from flashpos_kernels.memory.head_tiles import store_head
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, store_channels
from flashpos_kernels.memory.tile_loader import TileLoader
from flashpos_kernels.runtime.plan import Buffer, Plan, Target
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, call_symbolic, ceil_div, next_power_of_two

MIN_KEYS_PER_SPLIT = 128
MAX_PROGRAMS = 1024
# The occupancy with the built-in tile configurations. All programs have equal work, so the grid is a single wave.
_PROGRAMS_PER_SM = 2
_MERGE_TILE_ELEMENTS = 8192


class SplitKvOutputs(NamedTuple):
    """A work tile with one split writes `out` and `lse`. Others write to part 2 * first_program + split_index."""

    out: TensorView
    lse: TensorView
    partial_outs: Buffer  # fp32 [2 * num_programs, block_m, value_dim]
    partial_lses: Buffer  # fp32 [2 * num_programs, block_m]


class SplitKvArguments(NamedTuple):
    """The run-time arguments of a split-KV kernel."""

    inputs: AttentionInputs
    results: SplitKvOutputs
    batch: BatchInfo
    score_params: ScoreParams
    gqa_layout: PackGqaLayout
    key_ranges: Buffer | None  # One `KeyRange` per work tile. None without ALiBi tile pruning.
    tiles_per_chunk: int  # Key tiles per chunk, the granularity at which work tiles are split.


@triton.jit
def count_key_chunks(
    args: SplitKvArguments, sequence: SeqlenInfo, work_tile: tl.tensor, first_row: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the number of key chunks in `work_tile`. It is at least 1, so that some program writes the output."""
    span = get_key_tile_span(
        args.gqa_layout, args.batch, args.score_params, sequence, work_tile, first_row, args.key_ranges, CONFIG
    )
    num_key_tiles = span.tile_end - span.tile_start
    return tl.maximum((num_key_tiles + args.tiles_per_chunk - 1) // args.tiles_per_chunk, 1)


@triton.jit
def get_first_work_tile(args: SplitKvArguments, item: tl.tensor) -> tl.tensor:
    """Return the first work tile of a stream-K item.

    An item is a query tile with all its KV heads. With tile pruning the heads differ in size, so each is its own item.
    """
    return item * args.gqa_layout.num_kv_heads if args.key_ranges is None else item


@triton.jit
def _attend_tree(
    state: SoftmaxState,
    queries: QueryTile,
    keys: KeyValueSource,
    token: tl.tensor,
    num_tokens: tl.tensor,
    CONFIG: tl.constexpr,
) -> SoftmaxState:
    """Attend each row to its ancestors among the first `num_tokens` new tokens.

    The tree mask is expressed as one query position per (row, key): the key's index plus their distance in the tree.
    For a key that is no ancestor the distance is −1, so the causal mask excludes it.
    """
    sequence = keys.sequence
    num_cached_keys = sequence.seqlen_k - sequence.seqlen_q
    all_keys = KeyValueSource(
        keys.k, keys.v, keys.batch, sequence, keys.score_params, sequence.kv_start, sequence.kv_end
    )
    for tile_start in tl.range(0, num_tokens, CONFIG.block_n, num_stages=1):
        distances = compute_ancestor_distances(
            keys.batch, sequence, token, queries.in_bounds, tile_start, CONFIG.block_n
        )
        key_index = num_cached_keys + tile_start + tl.arange(0, CONFIG.block_n)[None, :]
        tree_queries = QueryTile(
            queries.tile,
            distances + key_index,
            queries.in_bounds,
            queries.slope,
            queries.min_position,
            queries.max_position,
        )
        state = attend_tile(state, (tree_queries, all_keys), num_cached_keys + tile_start, MASKED, CONFIG)
    return state


@triton.jit
def attend_split(
    args: SplitKvArguments,
    q: tl.tuple,
    sequence: SeqlenInfo,
    first_row: tl.tensor,
    split: KvSplit,
    CONFIG: tl.constexpr,
) -> SoftmaxState:
    """Attend `q` to the keys of `split`. The first split includes the attention sink, and the last the tree's keys."""
    inputs, batch, score_params, gqa_layout = args.inputs, args.batch, args.score_params, args.gqa_layout
    queries = make_gqa_query_tile(q, gqa_layout, batch, score_params, sequence, split.work_tile, first_row, CONFIG)
    token, head = unpack_gqa_rows(gqa_layout, split.work_tile, first_row + tl.arange(0, CONFIG.block_m))
    span: KeyTileSpan = get_key_tile_span(
        gqa_layout, batch, score_params, sequence, split.work_tile, first_row, args.key_ranges, CONFIG
    )
    kv_head = split.work_tile % gqa_layout.num_kv_heads
    k_loader = TileLoader(inputs.k, None, inputs.pages, sequence.kv_batch_index, 0, kv_head, inputs.key_scales)
    v_loader = TileLoader(inputs.v, None, inputs.pages, sequence.kv_batch_index, 0, kv_head, inputs.value_scales)
    keys = KeyValueSource(k_loader, v_loader, batch, sequence, score_params, span.kv_start, span.kv_end)

    # Decode is memory-bound, so every tile takes the masked path, which keeps them in one pipelined loop.
    state = init_softmax(score_params, head, split.split_index == 0, CONFIG)
    tile_start = span.tile_start + split.start * args.tiles_per_chunk
    tile_end = tl.minimum(span.tile_start + split.end * args.tiles_per_chunk, span.tile_end)
    for step in range(tile_start, tile_end):
        tile = step if args.key_ranges is None else tl.where(step == span.tile_start, span.sink_tile, step)
        state = attend_tile(state, (queries, keys), tile * CONFIG.block_n, MASKED, CONFIG)
    if batch.parents is not None:
        is_last_split = split.split_index == split.num_splits - 1
        num_tree_tokens = tl.where(is_last_split, queries.max_position - queries.min_position + 1, 0)
        state = _attend_tree(state, queries, keys, token, num_tree_tokens, CONFIG)
    return state


@triton.jit
def store_split(
    args: SplitKvArguments,
    state: SoftmaxState,
    sequence: SeqlenInfo,
    first_row: tl.tensor,
    split: KvSplit,
    failed: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Normalize `state` and store it as the final or a partial result: see `SplitKvOutputs`. Store NaN if `failed`."""
    results = args.results
    row = tl.arange(0, CONFIG.block_m)
    token, head = unpack_gqa_rows(args.gqa_layout, split.work_tile, first_row + row)
    is_valid = (token < sequence.seqlen_q) & ~failed
    fill_value = tl.where(failed, float("nan"), 0.0)
    out, lse = finalize_softmax(state, is_valid, args.inputs.value_scale, fill_value)
    store_mask = (token < sequence.padded_seqlen_q) & (split.split_index < split.num_splits)
    if split.num_splits == 1:
        token += sequence.offset_q
        tl.store(get_row_pointers(results.lse, sequence.batch_index, token, head), lse, store_mask)
        store_head(get_row_pointers(results.out, sequence.batch_index, token, head), 1, store_mask, out, CONFIG.v)
    else:
        partial_row = (2 * split.first_program + split.split_index) * CONFIG.block_m + row
        tl.store(results.partial_lses + partial_row, lse, store_mask)
        store_head(results.partial_outs + partial_row * CONFIG.v.dim, 1, store_mask, out, CONFIG.v)


@triton.jit
def merge_splits(
    results: SplitKvOutputs,
    gqa_layout: PackGqaLayout,
    sequence: SeqlenInfo,
    first_row: tl.tensor,
    row_start: tl.tensor,
    work_tile: tl.tensor,
    first_program: tl.tensor,
    num_splits: tl.tensor,
    MERGE_CONFIG: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Merge the partial results of rows [row_start, row_start + MERGE_CONFIG.rows) of `work_tile`, and store them."""
    row = row_start + tl.arange(0, MERGE_CONFIG.rows)
    token, head = unpack_gqa_rows(gqa_layout, work_tile, first_row + row)
    mask = token < sequence.padded_seqlen_q
    partial_row = 2 * first_program * CONFIG.block_m + row
    partial_outs = results.partial_outs + partial_row * MERGE_CONFIG.dim
    partial_lses = results.partial_lses + partial_row
    out, lse = merge_partial_results(partial_outs, partial_lses, mask, num_splits, CONFIG.block_m, MERGE_CONFIG)
    token += sequence.offset_q
    tl.store(get_row_pointers(results.lse, sequence.batch_index, token, head), lse, mask)
    out_pointers = get_row_pointers(results.out, sequence.batch_index, token, head)
    store_channels(out_pointers[:, None], 1, mask[:, None], out, 0, MERGE_CONFIG.dim)


def make_merge_config(num_rows: int, dim: int) -> MergeConfig:
    """Return a merge tile of `num_rows` rows with as many splits, from 2 to 32, as fit in _MERGE_TILE_ELEMENTS."""
    padded_dim = next_power_of_two(dim)
    parts_per_step = max(min(_MERGE_TILE_ELEMENTS // (num_rows * padded_dim), 32), 2)
    return MergeConfig(parts_per_step, num_rows, int(dim), padded_dim)


def _get_tiles_per_chunk(problem: AttentionProblem) -> int:
    return max(MIN_KEYS_PER_SPLIT // problem.config.block_n, 1)


def make_stream_k_partition(
    target: Target, problem: AttentionProblem, gqa_layout: PackGqaLayout, prunes_tiles: bool
) -> tuple[StreamKPartition, int]:
    """Return the shape of the stream-K work list (see `get_first_work_tile`) and the number of programs."""
    _, batch, score_params, config = problem
    num_kv_heads = gqa_layout.num_kv_heads
    num_work_tiles = gqa_layout.num_tiles * num_kv_heads
    max_visible_keys = get_max_visible_keys(batch.seqlen_k, score_params.window_left, score_params.window_right)
    max_chunks_per_tile = ceil_div(max_visible_keys + 1, _get_tiles_per_chunk(problem) * config.block_n)
    programs_per_wave = min(target.num_sms * _PROGRAMS_PER_SM, MAX_PROGRAMS)
    num_programs = call_symbolic(min, num_work_tiles * max_chunks_per_tile, programs_per_wave)
    if prunes_tiles:
        return StreamKPartition(UnspecializedInt(num_work_tiles), UnspecializedInt(1)), num_programs
    if gqa_layout.tile_list is None and gqa_layout.num_tiles == 1:
        programs_per_head = call_symbolic(max, num_programs // num_kv_heads, 1)
        return StreamKPartition(None, num_kv_heads), programs_per_head * num_kv_heads
    return StreamKPartition(gqa_layout.num_tiles, num_kv_heads), num_programs


def make_split_kv_arguments(
    plan: Plan,
    problem: AttentionProblem,
    gqa_layout: PackGqaLayout,
    out: TensorView,
    lse: TensorView,
    key_ranges: Buffer | None,
    num_programs: int,
) -> SplitKvArguments:
    """Allocate scratch memory for the partial results of `num_programs` programs, and return the kernel's arguments."""
    inputs, batch, score_params, config = problem
    lse_shape = 2 * num_programs, config.block_m
    partial_outs = plan.allocate_scratch((*lse_shape, config.v.dim), torch.float32)
    partial_lses = plan.allocate_scratch(lse_shape, torch.float32)
    results = SplitKvOutputs(out, lse, partial_outs, partial_lses)
    return SplitKvArguments(inputs, results, batch, score_params, gqa_layout, key_ranges, _get_tiles_per_chunk(problem))
