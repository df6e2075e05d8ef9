"""The Triton launch that precedes the sm90 kernel: it writes the work tiles, applies RoPE and commits cache lengths.

Key ranges come from the same functions as in the Triton forward kernel.
"""

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.alibi_pruning import compute_alibi_key_range
from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.query_tile import (
    KeyValueSource,
    get_key_tile_range,
    get_visible_key_range,
    make_query_tile,
)
from flashpos_kernels.attention.common.scores import ScoreParams, load_sink
from flashpos_kernels.attention.common.seqlen_info import (
    BatchInfo,
    commit_length,
    count_tiles,
    get_fill_value,
    locate_tile,
)
from flashpos_kernels.attention.common.tile_range import clip_tile_range
from flashpos_kernels.attention.common.tile_scheduler import TileSchedule, make_tile_schedule, map_program_to_tile
from flashpos_kernels.attention.sm90.work_tile import BLOCK_M, WORK_TILE_WORDS, WorkTile
from flashpos_kernels.memory.head_tiles import load_rows
from flashpos_kernels.memory.intrinsics import launch_dependent_grids, wait_for_prior_grid
from flashpos_kernels.memory.tile_loader import TileLoader
from flashpos_kernels.position.rope import NO_ROPE_LAUNCH, RopeLaunch, RopeOperand, run_rope_program
from flashpos_kernels.position.rotation import AngleSource
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt


@triton.jit
def _write_work_tile(
    inputs: AttentionInputs,
    work_tiles: tl.tensor,
    num_work_tiles: tl.tensor,
    batch: BatchInfo,
    score_params: ScoreParams,
    schedule: TileSchedule,
    CONFIG: tl.constexpr,
) -> None:
    """Compute this program's `WorkTile` and store it to `work_tiles[program_id]`."""
    head, tile_index = map_program_to_tile(tl.program_id(0), num_work_tiles, schedule, True)
    sequence, q_start = locate_tile(batch, tile_index, False, CONFIG.block_m, CONFIG.packed)
    token = q_start + tl.arange(0, CONFIG.block_m)
    kv_head = head // schedule.group_size
    if inputs.key_norms is None:
        q = token  # A placeholder. Only tile pruning reads Q, and without it this launch may still be rotating Q.
    else:
        q = load_rows(
            inputs.q, sequence.batch_index, sequence.offset_q + token, head, token < sequence.seqlen_q, CONFIG.qk
        )
    queries = make_query_tile(q, token, head, q_start, q_start + CONFIG.block_m - 1, sequence, score_params)
    kv_start, kv_end = get_visible_key_range(queries, sequence, score_params)
    k_loader = TileLoader(inputs.k, None, inputs.pages, sequence.kv_batch_index, sequence.offset_k, kv_head, None)
    keys = KeyValueSource(k_loader, None, batch, sequence, score_params, kv_start, kv_end)
    tiles = get_key_tile_range(queries, keys, CONFIG)
    sink_tile = tiles.start
    if inputs.key_norms is not None:
        wait_for_prior_grid()
        key_range = compute_alibi_key_range(queries, keys, inputs.key_norms, None, CONFIG)
        tiles = clip_tile_range(tiles, key_range.kv_start, key_range.kv_end, CONFIG.block_n)
        has_keys = kv_end > kv_start
        sink_tile = tl.where(has_keys, tl.minimum(key_range.sink_block_key // CONFIG.block_n, tiles.start), tiles.start)

    # The first key tile visited initializes row_max, so start at the diagonal, where the scores are largest.
    HAS_RIGHT_TILES: tl.constexpr = score_params.alibi_slopes is not None and not CONFIG.causal
    split_tile = tiles.right_start if HAS_RIGHT_TILES else tiles.end
    sink_logit = tl.full((), float("-inf"), tl.float32) if score_params.sinks is None else load_sink(score_params, head)
    num_tiles = tl.maximum(tiles.end - tiles.start + (sink_tile < tiles.start).to(tl.int32), 1)
    work_tile = WorkTile(
        num_tiles,
        tiles.start,
        split_tile,
        tiles.end,
        sink_tile,
        tiles.left_start,
        tiles.diagonal_start,
        tiles.right_start,
        tiles.right_end,
        sequence.batch_index,
        head,
        kv_head,
        sequence.offset_q + q_start,
        sequence.offset_k,
        sequence.seqlen_q - q_start,  # num_valid_rows
        sequence.padded_seqlen_q - q_start,  # num_stored_rows
        queries.min_position,
        kv_start,
        tl.where(kv_end > kv_start, sequence.kv_end, 0),
        sequence.is_dense,
        tl.full((), batch.records is not None, tl.int32),  # needs_v_zeroing
        queries.slope.to(tl.int32, bitcast=True),
        sink_logit.to(tl.int32, bitcast=True),
        get_fill_value(sequence).to(tl.int32, bitcast=True),
        k_loader.batch_index,
    )
    word_index = tl.arange(0, WORK_TILE_WORDS)
    words = tl.zeros((WORK_TILE_WORDS,), tl.int32)
    for field_index in tl.static_range(len(work_tile)):
        words = tl.where(word_index == field_index, work_tile[field_index], words)
    tl.store(work_tiles + tl.program_id(0).to(tl.int64) * WORK_TILE_WORDS + word_index, words)


@triton.jit
def work_tiles_kernel(
    inputs: AttentionInputs,
    work_tiles: tl.tensor,
    num_work_tiles: tl.tensor,
    batch: BatchInfo,
    score_params: ScoreParams,
    schedule: TileSchedule,
    cache_lengths: tl.tensor,
    CONFIG: tl.constexpr,
    q: RopeOperand,
    k: RopeOperand,
    angles: AngleSource,
    offset: tl.tensor,
    num_q_programs: tl.tensor,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write one work tile per program. Further programs run the RoPE kernel, whose arguments follow CONFIG."""
    inputs, q, k, angles = inputs, q, k, angles  # See "Nested tuples" in memory/tensor_view.py.
    launch_dependent_grids()
    program = tl.program_id(0)
    if program < num_work_tiles:
        _write_work_tile(inputs, work_tiles, num_work_tiles, batch, score_params, schedule, CONFIG)
        tile_counter = work_tiles + num_work_tiles.to(tl.int64) * WORK_TILE_WORDS  # The producers increment it.
        tl.store(tile_counter, 0, program == 0)
        if cache_lengths is not None:
            commit_length(batch, cache_lengths, program, program < batch.num_sequences)
    elif CHANNELS is not None:
        run_rope_program(program - num_work_tiles, q, k, angles, offset, num_q_programs, Q_TILE, K_TILE, CHANNELS)


def plan_work_tiles(
    plan: Plan, problem: AttentionProblem, rope_launch: RopeLaunch | None, cache_lengths: Buffer | None
) -> tuple[Buffer, UnspecializedInt]:
    """Add the launch of `work_tiles_kernel` to `plan`, and return the work tile buffer and the number of work tiles.

    The launch also runs `rope_launch` and commits the new sequence lengths to `cache_lengths`, if they are given.
    """
    inputs, batch, score_params, config = problem
    k, v = inputs.k.base, inputs.v.base
    num_heads = inputs.q.base.shape[-2]
    group_size = num_heads // k.shape[-2]
    num_query_tiles = count_tiles(batch, batch.seqlen_q, BLOCK_M.value, config.packed)
    schedule = make_tile_schedule(num_query_tiles, num_heads, group_size, k, v, heads_per_kv=group_size)
    num_work_tiles = UnspecializedInt(num_heads * schedule.num_tiles)
    # The extra row holds the tile counter.
    work_tiles = plan.allocate_scratch((num_work_tiles + 1, WORK_TILE_WORDS.value), torch.int32)
    num_rope_programs, rope_arguments, rope_options = rope_launch or NO_ROPE_LAUNCH
    # Key norms in scratch memory come from the preceding launch, which this one overlaps. A cache stores its own.
    follows_key_norms_kernel = bool(inputs.key_norms and inputs.key_norms.base.scratch_offset is not None)
    options = {"num_warps": 4 if inputs.key_norms else 1, "launch_pdl": follows_key_norms_kernel, **rope_options}
    plan.launch(
        work_tiles_kernel,
        num_work_tiles + num_rope_programs,
        inputs,
        work_tiles,
        num_work_tiles,
        batch,
        score_params,
        schedule,
        cache_lengths,
        config,
        *rope_arguments,
        **options,
    )
    return work_tiles, num_work_tiles
