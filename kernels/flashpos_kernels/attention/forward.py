"""The Triton forward kernel, in the style of FlashAttention 2: one program per head and query tile."""

import triton
import triton.language as tl

from flashpos_kernels.attention.common.alibi_pruning import compute_alibi_key_range
from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.query_tile import (
    KeyValueSource,
    QueryTile,
    attend_tile,
    get_key_tile_range,
    get_visible_key_range,
    make_query_tile,
    score_key_tile,
)
from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, count_tiles, get_fill_value, locate_tile
from flashpos_kernels.attention.common.softmax import (
    MAX_TILE_ROW_SUM,
    MAX_TILE_ROW_SUM_FP16,
    SoftmaxState,
    finalize_softmax,
    init_softmax,
    update_softmax_fixed_max,
)
from flashpos_kernels.attention.common.tile_range import UNMASKED_LEFT, TileRange, clip_tile_range, iterate_tiles
from flashpos_kernels.attention.common.tile_scheduler import TileSchedule, get_head_and_tile, make_tile_schedule
from flashpos_kernels.memory.head_tiles import load_rows, store_head
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, make_lse_view, make_view
from flashpos_kernels.memory.tile_loader import TileLoader, get_num_stages, make_tma_descriptor
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.tile_table import TileConfig


@triton.jit
def _attend_tiles_fixed_max(
    initial_state: SoftmaxState,
    queries: QueryTile,
    keys: KeyValueSource,
    tiles: TileRange,
    sink_tile: tl.tensor,
    CONFIG: tl.constexpr,
) -> SoftmaxState:
    """Attend to the masked tiles with the online softmax, then to the unmasked tiles without updating `row_max`.

    If a tile's probabilities overflow, repeat all tiles with the online softmax. Only for causal attention.
    """
    state = iterate_tiles(attend_tile, initial_state, (queries, keys), tiles, sink_tile, False, False, CONFIG)
    max_tile_row_sum = tl.zeros((CONFIG.block_m,), tl.float32)
    for tile in range(tiles.left_start, tiles.diagonal_start):
        scores, _, v = score_key_tile(queries, keys, tile * CONFIG.block_n, UNMASKED_LEFT, False, CONFIG)
        state, tile_row_sum = update_softmax_fixed_max(state, scores, v, CONFIG)
        max_tile_row_sum = tl.maximum(max_tile_row_sum, tile_row_sum)
    OVERFLOW_LIMIT: tl.constexpr = MAX_TILE_ROW_SUM_FP16 if queries.tile[0].dtype == tl.float16 else MAX_TILE_ROW_SUM
    if tl.max(tl.where(queries.in_bounds, max_tile_row_sum, 0.0)) > OVERFLOW_LIMIT:
        state = iterate_tiles(attend_tile, initial_state, (queries, keys), tiles, sink_tile, True, False, CONFIG)
    return state


@triton.jit
def forward_kernel(
    inputs: AttentionInputs,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    out: TensorView,
    lse: TensorView,
    batch: BatchInfo,
    score_params: ScoreParams,
    schedule: TileSchedule,
    CONFIG: tl.constexpr,
) -> None:
    """Compute the output and the LSE of one head's query tile. The descriptors are None if TMA is not used."""
    # Load the query tile.
    head, tile_index = get_head_and_tile(schedule, True)
    sequence, q_start = locate_tile(batch, tile_index, False, CONFIG.block_m, CONFIG.packed)
    token = q_start + tl.arange(0, CONFIG.block_m)
    row = sequence.offset_q + token
    q = load_rows(inputs.q, sequence.batch_index, row, head, token < sequence.seqlen_q, CONFIG.qk)
    queries = make_query_tile(q, token, head, q_start, q_start + CONFIG.block_m - 1, sequence, score_params)

    # Find the key tiles that the causal mask, the sliding window and ALiBi tile pruning leave.
    kv_batch_index, offset_k, kv_head = sequence.kv_batch_index, sequence.offset_k, head // schedule.group_size
    k_loader = TileLoader(inputs.k, k_descriptor, inputs.pages, kv_batch_index, offset_k, kv_head, inputs.key_scales)
    v_loader = TileLoader(inputs.v, v_descriptor, inputs.pages, kv_batch_index, offset_k, kv_head, inputs.value_scales)
    kv_start, kv_end = get_visible_key_range(queries, sequence, score_params)
    keys = KeyValueSource(k_loader, v_loader, batch, sequence, score_params, kv_start, kv_end)
    tiles = get_key_tile_range(queries, keys, CONFIG)
    sink_tile = None
    if inputs.key_norms is not None:
        key_range = compute_alibi_key_range(queries, keys, inputs.key_norms, None, CONFIG)
        tiles = clip_tile_range(tiles, key_range.kv_start, key_range.kv_end, CONFIG.block_n)
        sink_tile = key_range.sink_block_key // CONFIG.block_n

    # Mainloop.
    HAS_RIGHT_TILES: tl.constexpr = score_params.alibi_slopes is not None and not CONFIG.causal
    state = init_softmax(score_params, head, True, CONFIG)
    if CONFIG.use_fixed_max:
        state = _attend_tiles_fixed_max(state, queries, keys, tiles, sink_tile, CONFIG)
    else:
        state = iterate_tiles(
            attend_tile, state, (queries, keys, head), tiles, sink_tile, True, HAS_RIGHT_TILES, CONFIG
        )

    # Epilogue.
    output_scale = inputs.value_scale if score_params.dropout_seed is None else score_params.dropout_scale
    result, row_lse = finalize_softmax(state, queries.in_bounds, output_scale, get_fill_value(sequence))
    store_mask = token < sequence.padded_seqlen_q
    tl.store(get_row_pointers(lse, sequence.batch_index, row, head), row_lse, store_mask)
    store_head(get_row_pointers(out, sequence.batch_index, row, head), out.channel_stride, store_mask, result, CONFIG.v)


def plan_forward(plan: Plan, problem: AttentionProblem, tile_config: TileConfig, out: Buffer, lse: Buffer) -> None:
    """Add the launch of `forward_kernel` to `plan`."""
    inputs, batch, score_params, config = problem
    k, v = inputs.k.base, inputs.v.base
    num_heads = out.shape[-2]
    group_size = num_heads // k.shape[-2]
    num_query_tiles = count_tiles(batch, batch.seqlen_q, tile_config.block_m, config.packed)
    schedule = make_tile_schedule(num_query_tiles, num_heads, group_size, k, v, heads_per_kv=group_size)
    k_descriptor = None if inputs.pages else make_tma_descriptor(plan.target, k, tile_config.block_n)
    v_descriptor = None if inputs.pages else make_tma_descriptor(plan.target, v, tile_config.block_n)
    plan.launch(
        forward_kernel,
        num_heads * schedule.num_tiles,
        inputs,
        k_descriptor,
        v_descriptor,
        make_view(out),
        make_lse_view(lse),
        batch,
        score_params,
        schedule,
        config,
        num_warps=tile_config.num_warps,
        num_stages=get_num_stages(tile_config, inputs.pages),
    )
