"""The fused decode step: QK RMS norm, RoPE, KV append, split-KV attention, merge and length commit in one launch.

Every sequence appends at most one token. A work tile is one (sequence, KV head) pair, with the query heads of its GQA
group packed as rows. A stream-K partition gives every program an equal number of the batch's keys, so a work tile may
be split across programs, and a program may process splits of several work tiles. See `_decode_split` for one split.

No program waits for another. Arrival counters identify the program that finishes last:

- The last to finish a work tile merges its partial results in split order, so results are deterministic.
- The last of the grid advances the cache lengths, which every other program has read by then.

ALiBi tile pruning determines the size of each work tile, and the partition depends on those sizes. So with pruning,
`fused_decode_key_range_kernel` runs first, as a separate launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.alibi_pruning import allocate_key_ranges
from flashpos_kernels.attention.common.arguments import AttentionProblem
from flashpos_kernels.attention.common.pack_gqa import (
    make_gqa_layout,
    make_gqa_query_tile,
    unpack_gqa_rows,
    write_alibi_key_range,
)
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo, make_varlen_seqlen_info
from flashpos_kernels.attention.merge import MergeConfig
from flashpos_kernels.attention.split_kv import (
    MAX_PROGRAMS,
    SplitKvArguments,
    attend_split,
    count_key_chunks,
    get_first_work_tile,
    make_merge_config,
    make_split_kv_arguments,
    make_stream_k_partition,
    merge_splits,
    store_split,
)
from flashpos_kernels.attention.stream_k import IDLE, KvSplit, StreamKPartition, iterate_splits
from flashpos_kernels.cache.append import AppendArguments
from flashpos_kernels.cache.metadata import (
    AppendRange,
    CacheMetadata,
    commit_append,
    has_invalid_accessed_page,
    is_row_duplicated,
    load_append_range,
    locate_slot,
)
from flashpos_kernels.cache.qkv_transform import (
    KvLayout,
    load_normalized_rows,
    rotate_rows,
    store_rows,
    update_key_norms,
    write_kv_rows,
)
from flashpos_kernels.memory.arrival_counter import arrive_on_counters
from flashpos_kernels.memory.head_tiles import load_rows
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, make_view
from flashpos_kernels.memory.tile_loader import get_num_stages
from flashpos_kernels.runtime.plan import Buffer, Plan, SelfTestSpec, Target
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, next_power_of_two
from flashpos_kernels.runtime.tile_table import TileConfig

FUSED_DECODE_KERNEL_NAME = "decode_step"

# The layout of `arrival_counters`, an int32 vector that is all zeros between launches:
#   [0, MAX_PROGRAMS)       a counter for each work tile with several splits, at the index of its first program
#   _GRID_COUNTER_INDEX     the counter of the whole grid
#   _ERROR_FLAGS_OFFSET...  a flag for each sequence, set by any program that finds it invalid
_GRID_COUNTER_INDEX = tl.constexpr(MAX_PROGRAMS)
_ERROR_FLAGS_OFFSET = tl.constexpr(MAX_PROGRAMS + 1)
_COMMIT_BLOCK_SIZE = tl.constexpr(256)
# The new key and value are loaded as this many identical rows: a single row, distributed over all threads, would
# compile to 2-byte loads.
_NUM_KV_REPLICAS = tl.constexpr(16)
# One program merges a work tile while the rest of the GPU is idle. Above this many partial rows (splits × GQA group
# size), a separate merge launch is faster. The value is an estimate.
_MAX_MERGED_ROWS = 1024
_MAX_MERGE_BLOCK_M = 4


class FusedDecodeSpecialization(NamedTuple):
    """The kernel's compile-time parameters, in addition to its `AttentionConfig`."""

    layout: KvLayout
    merge_config: MergeConfig
    num_threads: int
    commits_lengths: bool


class FusedDecodeSelfTestKey(NamedTuple):
    """The kernel variants that one self-test covers.

    Strides and attention options are left out, since they do not affect the arrival counters.
    """

    dtype: str
    fp8: bool
    group_size: int
    head_dim: int
    value_dim: int
    rotary_dim: int
    interleaved: bool
    paged: bool
    single_sequence: bool  # A batch of one sequence takes its own path through `iterate_splits`.


class FusedDecodeArguments(NamedTuple):
    """The run-time arguments of both kernels."""

    split_kv: SplitKvArguments
    append: AppendArguments
    arrival_counters: Buffer
    q_scratch: TensorView | None  # A Q tile for each program. None if the tile can be assembled in registers.


def count_arrival_counters(num_sequences: int) -> int:
    """Return the length of the `arrival_counters` vector, with error flags for `num_sequences` sequences."""
    return _ERROR_FLAGS_OFFSET.value + num_sequences


@triton.jit
def _make_seqlen_info(batch: BatchInfo, append_range: AppendRange, seq_index: tl.tensor) -> SeqlenInfo:
    """Return the sequence's lengths after the append.

    `key_mask` is not scanned for its first and last unmasked key, since decode masks every tile anyway.
    """
    one_row = make_varlen_seqlen_info(seq_index, seq_index * 0, seq_index * 0 + 1, append_range.cache_row)
    seqlen_k = append_range.old_length + append_range.num_tokens
    kv_end = seqlen_k if batch.key_mask is None else tl.minimum(seqlen_k, batch.mask_length)
    zero = one_row.offset_q
    return SeqlenInfo(
        offset_q=zero,
        padded_seqlen_q=one_row.padded_seqlen_q,
        seqlen_q=append_range.num_tokens,
        offset_k=zero,
        padded_seqlen_k=seqlen_k,
        seqlen_k=seqlen_k,
        kv_start=zero,
        kv_end=kv_end,
        is_dense=one_row.is_dense,
        failed=append_range.failed.to(tl.int32),
        cache_row=one_row.cache_row,
        kv_batch_index=one_row.cache_row,
        seq_index=seq_index,
        batch_index=seq_index,
    )


@triton.jit
def _load_transformed_q(
    args: FusedDecodeArguments,
    work_tile: tl.tensor,
    query_position: tl.tensor,
    SPECIALIZATION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Return the work tile's Q tile after RMS norm and RoPE, in the format of `load_rows`."""
    CHANNELS: tl.constexpr = SPECIALIZATION.layout.qk
    q: tl.tuple = args.append.new_tokens.q
    transform = args.append.transform
    seq_index = work_tile // args.split_kv.gqa_layout.num_kv_heads
    token, head = unpack_gqa_rows(args.split_kv.gqa_layout, work_tile, tl.arange(0, CONFIG.block_m))
    # Rows past the GQA group have token > 0, and are padding.
    if CHANNELS.num_pairs == 0 and transform.q_norm is None:
        return load_rows(q, seq_index, 0, head, token == 0, CONFIG.qk)
    else:
        q_pointers = get_row_pointers(q, seq_index, 0, head)
        in_bounds = token == 0
        segments = load_normalized_rows(q, q_pointers, in_bounds, transform.q_norm, transform.norm_eps, CHANNELS)
        segments = rotate_rows(
            segments, transform, seq_index, token * 0, token * 0 + query_position, in_bounds, CHANNELS
        )
        if args.q_scratch is None:
            pairs = tl.join(segments[0], segments[1]).to(q.base.dtype.element_ty)
            if CHANNELS.interleaved:
                return (tl.reshape(pairs, (CONFIG.block_m, CONFIG.qk.width)),)
            else:
                return (tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), (CONFIG.block_m, CONFIG.qk.width)),)
        else:
            # These segments cannot be concatenated in registers, so they make a round trip through global memory.
            row = tl.arange(0, CONFIG.block_m)
            scratch_pointers = get_row_pointers(args.q_scratch, tl.program_id(0), row, 0)
            store_rows(args.q_scratch, scratch_pointers, in_bounds, segments, CHANNELS)
            tl.debug_barrier()
            return load_rows(args.q_scratch, tl.program_id(0), row, 0, in_bounds, CONFIG.qk)


@triton.jit
def _count_item_chunks(args: FusedDecodeArguments, item: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the number of key chunks in each work tile of `item`, an entry of the stream-K partition."""
    work_tile = get_first_work_tile(args.split_kv, item)
    seq_index = work_tile // args.split_kv.gqa_layout.num_kv_heads
    append_range = load_append_range(args.append.metadata, args.split_kv.batch.seqlen_k, seq_index)
    seqlen_info = _make_seqlen_info(args.split_kv.batch, append_range, seq_index)
    return count_key_chunks(args.split_kv, seqlen_info, work_tile, work_tile * 0, CONFIG)


@triton.jit
def _is_split_invalid(
    args: FusedDecodeArguments, append_range: AppendRange, split: KvSplit, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return True if this split finds an invalid page, or if `sequences` names the cache row twice.

    The splits of every work tile divide all the sequence's pages among them, so an invalid page makes every head NaN.
    """
    metadata = args.append.metadata
    is_invalid = has_invalid_accessed_page(
        metadata,
        args.split_kv.score_params,
        append_range,
        append_range.num_tokens,
        split.split_index,
        split.num_splits,
        CONFIG.page_size,
    )
    return is_invalid | is_row_duplicated(metadata.sequences, args.split_kv.batch.num_sequences, append_range.cache_row)


@triton.jit
def _decode_split(
    args: FusedDecodeArguments, split: KvSplit, SPECIALIZATION: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Process one KV split of one work tile. Return 1 if this program must commit the lengths, else 0."""
    LAYOUT: tl.constexpr = SPECIALIZATION.layout
    split_kv_args = args.split_kv
    new_tokens, transform, metadata = args.append.new_tokens, args.append.transform, args.append.metadata
    seq_index = split.work_tile // split_kv_args.gqa_layout.num_kv_heads
    replica = tl.arange(0, _NUM_KV_REPLICAS)
    kv_head = replica * 0 + split.work_tile % split_kv_args.gqa_layout.num_kv_heads
    append_range = load_append_range(metadata, split_kv_args.batch.seqlen_k, seq_index)
    position = append_range.old_length

    # 1. Load the new token's v, k and q, and apply RMS norm and RoPE. Only the last split needs k and v, but without a
    # branch their loads are issued together with the load of the length.
    v_pointers = get_row_pointers(new_tokens.v, seq_index, 0, kv_head)
    all_replicas = replica >= 0
    v = load_normalized_rows(new_tokens.v, v_pointers, all_replicas, None, None, LAYOUT.v)
    k_pointers = get_row_pointers(new_tokens.k, seq_index, 0, kv_head)
    k = load_normalized_rows(new_tokens.k, k_pointers, all_replicas, transform.k_norm, transform.norm_eps, LAYOUT.qk)
    k = rotate_rows(k, transform, seq_index, replica * 0, replica * 0 + position, all_replicas, LAYOUT.qk)
    q = _load_transformed_q(args, split.work_tile, position, SPECIALIZATION, CONFIG)

    # 2. The last split appends k and v to the cache. After the barrier it reads them back like any other key.
    appends = (split.split_index == split.num_splits - 1) & (append_range.num_tokens > 0)
    page_or_row, slot, appends = locate_slot(
        metadata.block_table, append_range.cache_row, position, appends, CONFIG.page_size
    )
    location = page_or_row, slot, kv_head
    store_mask = appends & (replica == 0)
    key_norms = write_kv_rows(args.append.storage, location, store_mask, k, v, LAYOUT)
    is_new_block = slot % LAYOUT.norm_block_size == 0
    update_key_norms(args.append.storage, location, store_mask, key_norms, is_new_block, LAYOUT)
    tl.debug_barrier()

    # 3. Run the online softmax over this split's keys.
    seqlen_info = _make_seqlen_info(split_kv_args.batch, append_range, seq_index)
    first_row = seq_index * 0  # A GQA group fits in one Q tile.
    softmax_state = attend_split(split_kv_args, q, seqlen_info, first_row, split, CONFIG)

    # 4. Validate the indices that came from the device, and store the result: NaN if they are invalid. A work tile with
    # one split stores its final output, and any other a partial output and LSE.
    failed = append_range.failed
    if metadata.block_table is not None or metadata.sequences is not None:
        is_invalid = _is_split_invalid(args, append_range, split, CONFIG)
        failed |= is_invalid
        if SPECIALIZATION.commits_lengths:
            tl.atomic_or(args.arrival_counters + _ERROR_FLAGS_OFFSET + seq_index, 1, is_invalid, sem="relaxed")
    store_split(split_kv_args, softmax_state, seqlen_info, first_row, split, failed, CONFIG)

    # 5. Arrive on the work tile's counter and, after this program's last split, on the grid's. An expected count of 0
    # skips that counter. The last program to arrive for the work tile merges its partial results.
    needs_merge = (split.num_splits > 1) & (split.split_index < split.num_splits)
    expected_tile_arrivals = tl.where(needs_merge, split.num_splits, 0)
    zero = seq_index * 0
    expected_grid_arrivals = tl.where(split.is_last, tl.num_programs(0), 0) if SPECIALIZATION.commits_lengths else zero
    must_commit = zero
    if (expected_tile_arrivals > 0) | (expected_grid_arrivals > 0):
        is_last_in_tile, is_last_in_grid = arrive_on_counters(
            args.arrival_counters,
            split.first_program,
            expected_tile_arrivals,
            _GRID_COUNTER_INDEX,
            expected_grid_arrivals,
            SPECIALIZATION.num_threads,
        )
        must_commit = is_last_in_grid.to(tl.int32)
        if is_last_in_tile:
            MERGE_CONFIG: tl.constexpr = SPECIALIZATION.merge_config
            for row_start in tl.range(0, split_kv_args.gqa_layout.group_size, MERGE_CONFIG.rows, num_stages=1):
                merge_splits(
                    split_kv_args.results,
                    split_kv_args.gqa_layout,
                    seqlen_info,
                    first_row,
                    row_start,
                    split.work_tile,
                    split.first_program,
                    split.num_splits,
                    MERGE_CONFIG,
                    CONFIG,
                )
    return must_commit


@triton.jit
def _commit_batch(metadata: CacheMetadata, batch: BatchInfo, arrival_counters: tl.tensor) -> None:
    """Advance the length of every valid sequence, and reset the error flags for the next launch."""
    for block_start in tl.range(0, batch.num_sequences, _COMMIT_BLOCK_SIZE, num_stages=1):
        seq_index = block_start + tl.arange(0, _COMMIT_BLOCK_SIZE)
        in_bounds = seq_index < batch.num_sequences
        append_range = load_append_range(metadata, batch.seqlen_k, tl.minimum(seq_index, batch.num_sequences - 1))
        failed = append_range.failed
        if metadata.block_table is not None or metadata.sequences is not None:
            flag_pointers = arrival_counters + _ERROR_FLAGS_OFFSET + seq_index
            error_flags = tl.atomic_xchg(flag_pointers, tl.zeros(seq_index.shape, tl.int32), in_bounds, sem="relaxed")
            failed |= error_flags != 0
        tl.debug_barrier()  # Several threads may load the same length, and all must do so before it is overwritten.
        commit_append(metadata, append_range, failed, in_bounds)


@triton.jit
def fused_decode_kernel(
    args: FusedDecodeArguments, partition: StreamKPartition, SPECIALIZATION: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Run `_decode_split` on each of this program's splits. The last program to finish commits the lengths."""
    args = args  # See "Nested tuples" in tensor_view.py.
    must_commit = iterate_splits(_count_item_chunks, _decode_split, args, partition, SPECIALIZATION, CONFIG)
    if SPECIALIZATION.commits_lengths:
        if partition.num_items is not None:
            # A program with no split has still read the lengths, so it must arrive on the grid's counter too.
            if must_commit == IDLE:
                _, is_last_in_grid = arrive_on_counters(
                    args.arrival_counters, 0, 0, _GRID_COUNTER_INDEX, tl.num_programs(0), SPECIALIZATION.num_threads
                )
                must_commit = is_last_in_grid.to(tl.int32)
        if must_commit == 1:
            _commit_batch(args.append.metadata, args.split_kv.batch, args.arrival_counters)


@triton.jit
def fused_decode_key_range_kernel(
    args: FusedDecodeArguments, SPECIALIZATION: tl.constexpr, CONFIG: tl.constexpr
) -> None:
    """Write the key range that remains after ALiBi tile pruning, with one program for each work tile."""
    args = args  # See "Nested tuples" in tensor_view.py.
    work_tile = tl.program_id(0)
    split_kv_args = args.split_kv
    gqa_layout, batch, score_params = split_kv_args.gqa_layout, split_kv_args.batch, split_kv_args.score_params
    seq_index = work_tile // gqa_layout.num_kv_heads
    append_range = load_append_range(args.append.metadata, batch.seqlen_k, seq_index)
    seqlen_info = _make_seqlen_info(batch, append_range, seq_index)
    q = _load_transformed_q(args, work_tile, append_range.old_length, SPECIALIZATION, CONFIG)
    queries = make_gqa_query_tile(q, gqa_layout, batch, score_params, seqlen_info, work_tile, work_tile * 0, CONFIG)
    write_alibi_key_range(
        queries,
        split_kv_args.inputs,
        gqa_layout,
        batch,
        score_params,
        seqlen_info,
        work_tile,
        append_range.old_length,
        split_kv_args.key_ranges,
        CONFIG,
    )


def can_fuse_decode(target: Target, problem: AttentionProblem) -> bool:
    """Return True if the kernel is enabled, a GQA group fits in one Q tile, and the in-kernel merge is small enough."""
    inputs, _, _, config = problem
    gqa_layout = make_gqa_layout(inputs.q.base, inputs.k.base.shape[2], config.block_m)
    if FUSED_DECODE_KERNEL_NAME in target.disabled_kernels:
        return False
    if gqa_layout.group_size > config.block_m or not gqa_layout.num_tiles:
        return False
    _, num_programs = make_stream_k_partition(target, problem, gqa_layout, False)
    num_partial_rows = num_programs * gqa_layout.group_size
    return num_partial_rows <= _MAX_MERGED_ROWS * gqa_layout.num_tiles * gqa_layout.num_kv_heads


def _make_self_test_spec(
    problem: AttentionProblem, layout: KvLayout, group_size: int, is_single_sequence: bool
) -> SelfTestSpec:
    """Return the self-test that must pass before the kernel's first launch."""
    inputs, _, _, config = problem
    key = FusedDecodeSelfTestKey(
        dtype=str(inputs.q.base.dtype).removeprefix("torch."),
        fp8=inputs.k.base.dtype == torch.uint8,
        group_size=group_size,
        head_dim=config.qk.dim,
        value_dim=config.v.dim,
        rotary_dim=2 * layout.qk.num_pairs,
        interleaved=layout.qk.interleaved,
        paged=inputs.pages is not None,
        single_sequence=is_single_sequence,
    )
    # Test both variants at once, so that a batch that grows from or shrinks to one sequence needs no second self-test.
    keys = key, key._replace(single_sequence=not is_single_sequence)
    return SelfTestSpec(FUSED_DECODE_KERNEL_NAME, f"{__package__}.self_test", keys, is_exact=False)


def plan_fused_decode(
    plan: Plan,
    append_args: AppendArguments,
    problem: AttentionProblem,
    tile_config: TileConfig,
    layout: KvLayout,
    out: TensorView,
    lse: TensorView,
    arrival_counters: Buffer,
    commits_lengths: bool,
) -> None:
    """Add the fused decode launch to `plan`, preceded by the key-range launch if ALiBi prunes tiles."""
    inputs, _, _, config = problem
    gqa_layout = make_gqa_layout(inputs.q.base, inputs.k.base.shape[2], config.block_m)
    num_work_tiles = gqa_layout.num_tiles * gqa_layout.num_kv_heads
    key_ranges = allocate_key_ranges(plan, num_work_tiles) if inputs.key_norms else None
    partition, num_programs = make_stream_k_partition(plan.target, problem, gqa_layout, key_ranges is not None)

    q_scratch = None
    transforms_q = layout.qk.num_pairs or append_args.transform.q_norm
    # `tl.join` can assemble the Q tile only if the rotated pairs fill it exactly.
    if transforms_q and not 2 * layout.qk.num_pairs == config.qk.dim == config.qk.width:
        num_scratch_tiles = UnspecializedInt(num_programs + (num_work_tiles if key_ranges else 0))
        scratch_shape = num_scratch_tiles, config.block_m, 1, config.qk.dim
        q_scratch = make_view(plan.allocate_scratch(scratch_shape, inputs.q.base.dtype))

    split_kv_args = make_split_kv_arguments(plan, problem, gqa_layout, out, lse, key_ranges, num_programs)
    args = FusedDecodeArguments(split_kv_args, append_args, arrival_counters, q_scratch)
    merge_block_m = min(next_power_of_two(gqa_layout.group_size), _MAX_MERGE_BLOCK_M)
    specialization = FusedDecodeSpecialization(
        layout=layout,
        merge_config=make_merge_config(merge_block_m, config.v.dim),
        num_threads=32 * tile_config.num_warps,
        commits_lengths=commits_lengths,
    )
    if key_ranges:
        plan.launch(fused_decode_key_range_kernel, num_work_tiles, args, specialization, config)
    plan.launch(
        fused_decode_kernel,
        num_programs,
        args,
        partition,
        specialization,
        config,
        num_warps=tile_config.num_warps,
        num_stages=get_num_stages(tile_config, inputs.pages),
        self_test=_make_self_test_spec(problem, layout, gqa_layout.group_size, partition.num_items is None),
    )
