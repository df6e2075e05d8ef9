"""The backward kernels. They use no atomics, so the gradients are deterministic.

The dQ kernel runs first, one program per query tile, and also writes each row's LSE and delta and each tile's pruned
key range to a workspace. The dK/dV kernel then runs one program per key tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.alibi_pruning import compute_alibi_key_range, load_key_range, store_key_range
from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.dropout import compute_dropout_mask
from flashpos_kernels.attention.common.query_tile import (
    KeyValueSource,
    QueryTile,
    compute_tile_dropout_mask,
    get_key_tile_range,
    get_visible_key_range,
    make_query_tile,
    score_key_tile,
)
from flashpos_kernels.attention.common.scores import ScoreParams, ScoreTile, compute_scores, load_alibi_slope, load_sink
from flashpos_kernels.attention.common.seqlen_info import (
    BatchInfo,
    SeqlenInfo,
    compute_key_mask,
    count_tiles,
    get_fill_value,
    get_first_tile_index,
    locate_tile,
)
from flashpos_kernels.attention.common.tile_range import (
    MASKED,
    clip_range_to_window,
    clip_tile_range,
    compute_tile_range,
    iterate_tiles,
)
from flashpos_kernels.attention.common.tile_scheduler import TileSchedule, get_head_and_tile, make_tile_schedule
from flashpos_kernels.memory.head_tiles import (
    accumulate_matmul,
    compute_row_dots,
    load_rows,
    make_zero_accumulator,
    matmul_transposed,
    scale_rows,
    store_head,
)
from flashpos_kernels.memory.intrinsics import LOG2_E, make_warp_uniform
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, make_lse_view, make_view
from flashpos_kernels.memory.tile_loader import TileLoader, load_tile, make_tma_descriptor
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt
from flashpos_kernels.runtime.tile_table import TileConfig

_KEY_RANGES_PER_SCAN = tl.constexpr(256)
_LARGE_LSE = tl.constexpr(2.0**20)
_MIN_DOT_WIDTH = tl.constexpr(16)


class BackwardWorkspace(NamedTuple):
    """What the dQ kernel writes for the dK/dV kernel. Rows are stored in whole query tiles, so loads are aligned."""

    # fp32 [heads, num_query_tiles, block_m, 2]: the base-2 LSE (+inf for a row with no keys), and delta = dO·O − dLSE.
    row_stats: Buffer
    key_ranges: Buffer | None  # One `KeyRange` per head and query tile. None without ALiBi tile pruning.
    num_query_tiles: UnspecializedInt


class BackwardInputs[T](NamedTuple):
    """The outputs of the forward pass, and their gradients."""

    out: T
    lse: T
    d_out: T
    d_lse: T | None


class AttentionGradients(NamedTuple):
    """The gradients. `d_slopes` and `d_sinks` hold one term per row for the caller to sum, or are None."""

    dq: Buffer
    dk: Buffer
    dv: Buffer
    d_slopes: Buffer | None
    d_sinks: Buffer | None


class _RowSums(NamedTuple):
    """Sums over each row's keys, which cancel the rounding error of the stored output and LSE in the gradients."""

    d_scores: tl.tensor  # Σ dS
    softcap_derivative: tl.tensor  # Σ P·(1 − tanh²)
    # The rest are accumulated only for the gradients of the slopes and the sinks.
    d_slope: tl.tensor  # −Σ dS·|distance|
    mean_distance: tl.tensor  # Σ P·|distance|
    probs_dot_d_probs: tl.tensor  # Σ P·dP, which equals dO·O in exact arithmetic.
    probs: tl.tensor  # Σ P including the attention sink, which equals 1 in exact arithmetic.


@triton.jit
def _convert_lse_to_log2(lse: tl.tensor) -> tl.tensor:
    """Return the base-2 LSE, or +inf for a row with no keys, so that its probabilities are 0.

    A large LSE is lowered by its rounding error, so that a key that dominates its row still gets probability 1.
    """
    lse_log2 = lse * LOG2_E
    lse_log2 -= tl.where(tl.abs(lse) > _LARGE_LSE, tl.abs(lse_log2) * 2.0**-22, 0.0)
    return tl.where(lse == float("-inf"), float("inf"), lse_log2)


@triton.jit
def _compute_clamped_probs(log2_probs: tl.tensor) -> tl.tensor:
    """Return min(exp2(log2_probs), 1). With large scores, the LSE's rounding error could push it far above 1."""
    return tl.exp2(tl.minimum(log2_probs, 0.0, tl.PropagateNan.ALL))


@triton.jit
def _compute_score_gradients(
    scores: ScoreTile,
    score_params: ScoreParams,
    lse_log2: tl.tensor,
    delta: tl.tensor,
    d_probs: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return P, dS = P·(dP − delta), and the gradient of scale·Q·Kᵀ, which differs from dS only with a soft cap."""
    row_shift = lse_log2 - scores.row_offset
    probs = _compute_clamped_probs(
        scores.tile * scores.scale_log2 - (row_shift[None, :] if TRANSPOSED else row_shift[:, None])
    )
    d_scores = probs * (d_probs - (delta[None, :] if TRANSPOSED else delta[:, None]))
    d_qk = d_scores
    if score_params.softcap is not None:
        d_qk *= 1 - scores.softcap_tanh * scores.softcap_tanh
    return probs, d_scores, d_qk


@triton.jit
def _accumulate_dq(
    state: tl.tuple, context: tl.tuple, kv_start: tl.tensor, TILE_KIND: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Add the key tile that starts at `kv_start` to `state`, which is (unscaled dQ, `_RowSums`)."""
    acc_dq, row_sums = state
    queries, keys, head, d_out, lse_log2, delta, d_slopes, d_sinks = context
    scores, k, v = score_key_tile(queries, keys, kv_start, TILE_KIND, True, CONFIG)
    d_probs = matmul_transposed(d_out, v, CONFIG)
    if keys.score_params.dropout_seed is not None:
        keep_mask = compute_tile_dropout_mask(queries, keys, head, kv_start, CONFIG)
        d_probs = tl.where(keep_mask, d_probs * keys.score_params.dropout_scale, 0.0)
    probs, d_scores, d_qk = _compute_score_gradients(scores, keys.score_params, lse_log2, delta, d_probs, False)

    d_scores_sum, softcap_derivative, d_slope, mean_distance, probs_dot_d_probs, probs_sum = row_sums
    if len(d_scores_sum.shape) == 2:
        # Sum on the tensor cores, after the same rounding to 16 bits as in the matmul for dQ.
        ones = tl.full((CONFIG.block_n, d_scores_sum.shape[1]), 1, k[0].dtype)
        d_scores_sum = tl.dot(d_qk.to(k[0].dtype), ones, d_scores_sum)
    else:
        d_scores_sum += tl.sum(d_scores, 1)
    if keys.score_params.softcap is not None:
        softcap_derivative += tl.sum(probs * (1 - scores.softcap_tanh * scores.softcap_tanh), 1)
    if d_slopes is not None or d_sinks is not None:
        relative_position = (queries.query_position - kv_start).to(tl.float32)[:, None]
        distance = tl.abs(relative_position - tl.arange(0, CONFIG.block_n).to(tl.float32)[None, :])
        d_slope -= tl.sum(d_scores * distance, 1)
        mean_distance += tl.sum(probs * distance, 1)
        probs_dot_d_probs += tl.sum(probs * d_probs, 1)
        probs_sum += tl.sum(probs, 1)
    row_sums = _RowSums(d_scores_sum, softcap_derivative, d_slope, mean_distance, probs_dot_d_probs, probs_sum)
    return accumulate_matmul(acc_dq, d_qk, k, CONFIG), row_sums


@triton.jit
def _load_sample_key(
    queries: QueryTile, keys: KeyValueSource, DISTANCE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Load, for each row, the key DISTANCE before its nearest visible key, or zeros if that key is masked."""
    key_index = tl.maximum(tl.minimum(queries.query_position, keys.kv_end - 1), keys.kv_start + DISTANCE) - DISTANCE
    window_start, window_end = clip_range_to_window(
        queries.query_position,
        queries.query_position,
        keys.kv_start,
        keys.kv_end,
        keys.score_params.window_left,
        keys.score_params.window_right,
    )
    key_index = tl.minimum(tl.maximum(key_index, window_start), window_end - 1)
    is_unmasked = compute_key_mask(keys.batch, keys.sequence, key_index, window_start, window_end)
    return load_rows(
        keys.k.view, keys.k.batch_index, keys.k.token_offset + key_index, keys.k.head, is_unmasked, CONFIG.qk
    )


@triton.jit
def _subtract_median_key(dq: tl.tensor, d_scores_error: tl.tensor, k0: tl.tensor, k1: tl.tensor) -> tl.tensor:
    """Return dq − d_scores_error · median(k0, k1, 0), elementwise."""
    k0, k1 = k0.to(tl.float32), k1.to(tl.float32)
    return dq - d_scores_error[:, None] * tl.maximum(tl.minimum(k0, k1), tl.minimum(tl.maximum(k0, k1), 0.0))


@triton.jit
def _remove_key_offset_error(
    dq: tl.tuple, d_scores_error: tl.tensor, queries: QueryTile, keys: KeyValueSource, CONFIG: tl.constexpr
) -> tl.tuple:
    """Remove from dQ the error caused by an offset that all keys share.

    Such an offset changes no probability, but adds offset · `d_scores_error` to dQ, where `d_scores_error` is the
    rounding error of Σ dS. The offset is estimated as the median of two keys and 0, which is robust to one outlier.
    """
    k0 = _load_sample_key(queries, keys, 0, CONFIG)
    k1 = _load_sample_key(queries, keys, 1, CONFIG)
    first_part = _subtract_median_key(dq[0], d_scores_error, k0[0], k1[0])
    if len(dq) > 1:
        return first_part, _subtract_median_key(dq[1], d_scores_error, k0[1], k1[1])
    else:
        return (first_part,)


@triton.jit
def query_gradient_kernel(
    inputs: AttentionInputs,
    k_descriptor: tl.tensor_descriptor,
    v_descriptor: tl.tensor_descriptor,
    outputs: BackwardInputs,
    workspace: BackwardWorkspace,
    dq: TensorView,
    d_slopes: TensorView,
    d_sinks: TensorView,
    batch: BatchInfo,
    score_params: ScoreParams,
    schedule: TileSchedule,
    CONFIG: tl.constexpr,
) -> None:
    """Compute dQ of one head's query tile, and its rows of `workspace` and of `d_slopes` and `d_sinks` if given."""
    head, tile_index = get_head_and_tile(schedule, True)
    sequence, q_start = locate_tile(batch, tile_index, False, CONFIG.block_m, CONFIG.packed)
    token = q_start + tl.arange(0, CONFIG.block_m)
    row = sequence.offset_q + token
    in_bounds = token < sequence.seqlen_q
    store_mask = token < sequence.padded_seqlen_q
    q = load_rows(inputs.q, sequence.batch_index, row, head, in_bounds, CONFIG.qk)
    queries = make_query_tile(q, token, head, q_start, q_start + CONFIG.block_m - 1, sequence, score_params)

    # Preprocess: compute each row's base-2 LSE and delta, and store them for the dK/dV kernel.
    lse = tl.load(get_row_pointers(outputs.lse, sequence.batch_index, row, head), in_bounds, other=float("-inf"))
    lse_log2 = _convert_lse_to_log2(lse)
    d_out = load_rows(outputs.d_out, sequence.batch_index, row, head, in_bounds, CONFIG.v)
    out = load_rows(outputs.out, sequence.batch_index, row, head, in_bounds, CONFIG.v)
    d_out_dot_out = compute_row_dots(d_out, out)
    delta = d_out_dot_out
    if outputs.d_lse is not None:
        delta -= tl.load(get_row_pointers(outputs.d_lse, sequence.batch_index, row, head), in_bounds, other=0)
    # The caller's arithmetic on an LSE of −inf often yields a NaN dLSE, but such a row's gradient must be 0.
    delta = tl.where(lse == float("-inf"), 0.0, delta)
    workspace_index = head.to(tl.int64) * workspace.num_query_tiles + tile_index
    row_stats = workspace.row_stats + 2 * (workspace_index * CONFIG.block_m + tl.arange(0, CONFIG.block_m))
    tl.store(row_stats, lse_log2)
    tl.store(row_stats + 1, delta)
    zeros = tl.zeros((CONFIG.block_m,), tl.float32)
    sink_prob = (
        zeros if score_params.sinks is None else _compute_clamped_probs(load_sink(score_params, head) - lse_log2)
    )

    # Find the key tiles. Tile pruning uses the exact LSE here.
    kv_head = head // schedule.group_size
    k_loader = TileLoader(inputs.k, k_descriptor, None, sequence.batch_index, sequence.offset_k, kv_head, None)
    v_loader = TileLoader(inputs.v, v_descriptor, None, sequence.batch_index, sequence.offset_k, kv_head, None)
    kv_start, kv_end = get_visible_key_range(queries, sequence, score_params)
    keys = KeyValueSource(k_loader, v_loader, batch, sequence, score_params, kv_start, kv_end)
    tiles = get_key_tile_range(queries, keys, CONFIG)
    sink_tile = None
    if inputs.key_norms is not None:
        key_range = compute_alibi_key_range(queries, keys, inputs.key_norms, lse_log2, CONFIG)
        store_key_range(workspace.key_ranges, workspace_index, key_range)
        tiles = clip_tile_range(tiles, key_range.kv_start, key_range.kv_end, CONFIG.block_n)
        sink_tile = key_range.sink_block_key // CONFIG.block_n

    # Mainloop.
    HAS_RIGHT_TILES: tl.constexpr = score_params.alibi_slopes is not None and not CONFIG.causal
    SUM_VIA_MMA: tl.constexpr = score_params.softcap is None and q[0].dtype != tl.float32
    initial_d_scores_sum = tl.zeros((CONFIG.block_m, _MIN_DOT_WIDTH), tl.float32) if SUM_VIA_MMA else zeros
    state = (
        make_zero_accumulator(CONFIG.block_m, CONFIG.qk),
        _RowSums(initial_d_scores_sum, zeros, zeros, zeros, zeros, sink_prob),
    )
    context = queries, keys, head, d_out, lse_log2, delta, d_slopes, d_sinks
    acc_dq, row_sums = iterate_tiles(_accumulate_dq, state, context, tiles, sink_tile, True, HAS_RIGHT_TILES, CONFIG)

    # dS is rounded, and so is the output that delta comes from, so Σ dS deviates from its analytic value.
    d_scores_sum = tl.sum(row_sums.d_scores, 1) / _MIN_DOT_WIDTH if SUM_VIA_MMA else row_sums.d_scores
    expected_d_scores_sum = d_out_dot_out - delta * (1 - sink_prob)
    d_scores_error = d_scores_sum - expected_d_scores_sum
    if score_params.softcap is not None:
        d_scores_error *= row_sums.softcap_derivative
    d_scores_error = tl.where(lse == float("-inf"), 0.0, d_scores_error)
    acc_dq = _remove_key_offset_error(acc_dq, d_scores_error, queries, keys, CONFIG)

    # Epilogue.
    fill_value = get_fill_value(sequence)
    dq_pointers = get_row_pointers(dq, sequence.batch_index, row, head)
    scaled_dq = scale_rows(acc_dq, score_params.scale, in_bounds, fill_value)
    store_head(dq_pointers, dq.channel_stride, store_mask, scaled_dq, CONFIG.qk)
    probs_sum = tl.where(row_sums.probs == 0, 1.0, row_sums.probs)
    delta_error = d_out_dot_out - row_sums.probs_dot_d_probs / probs_sum
    if d_slopes is not None:
        d_slope = (row_sums.d_slope - delta_error * row_sums.mean_distance) / probs_sum
        d_slope_pointers = get_row_pointers(d_slopes, sequence.batch_index, row, head)
        tl.store(d_slope_pointers, tl.where(in_bounds, d_slope, fill_value), store_mask)
    if d_sinks is not None:
        d_sink = tl.where(sink_prob == 0, 0.0, (delta_error - delta) * sink_prob / probs_sum)
        d_sink_pointers = get_row_pointers(d_sinks, sequence.batch_index, row, head)
        tl.store(d_sink_pointers, tl.where(in_bounds, d_sink, fill_value), store_mask)


class _KeyTile(NamedTuple):
    """The key tile that a dK/dV program owns, and the query head that it currently iterates over."""

    k: tl.tuple
    v: tl.tuple
    kv_start: tl.tensor
    q: TileLoader
    d_out: TileLoader
    row_stats: tl.tensor  # A pointer to the sequence's first row in `BackwardWorkspace.row_stats`.
    slope: tl.tensor


@triton.jit
def _accumulate_dk_dv(
    state: tl.tuple, context: tl.tuple, q_start: tl.tensor, TILE_KIND: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tuple:
    """Add the query tile that starts at `q_start` to `state`, which is (unscaled dK, dV). Tiles are [keys, queries]."""
    acc_dk, acc_dv = state
    key_tile, batch, sequence, score_params = context
    token = q_start + tl.arange(0, CONFIG.block_n)
    in_bounds = token < sequence.seqlen_q if TILE_KIND == MASKED else None
    ALLOWS_TMA: tl.constexpr = batch.records is None or TILE_KIND != MASKED
    DTYPE: tl.constexpr = key_tile.k[0].dtype
    q = load_tile(key_tile.q, q_start, in_bounds, ALLOWS_TMA, CONFIG.block_n, CONFIG.qk, DTYPE, CONFIG)
    d_out = load_tile(key_tile.d_out, q_start, in_bounds, ALLOWS_TMA, CONFIG.block_n, CONFIG.v, DTYPE, CONFIG)
    lse_log2, delta = tl.split(tl.load(key_tile.row_stats + 2 * token[:, None] + tl.arange(0, 2)))
    qk = matmul_transposed(key_tile.k, q, CONFIG)
    query_position = token + sequence.seqlen_k - sequence.seqlen_q
    # TILE_KIND is the side of the queries relative to the keys, and `compute_scores` takes the opposite.
    scores = compute_scores(
        qk, score_params, key_tile.slope, query_position, key_tile.kv_start, None, -TILE_KIND, True, CONFIG
    )
    d_probs = matmul_transposed(key_tile.v, d_out, CONFIG)
    if score_params.dropout_seed is not None:
        keep_mask = compute_dropout_mask(
            score_params,
            sequence,
            key_tile.q.head,
            token[None, :],
            key_tile.kv_start + tl.arange(0, CONFIG.block_m)[:, None],
        )
        d_probs = tl.where(keep_mask, d_probs * score_params.dropout_scale, 0.0)
    probs, _, d_qk = _compute_score_gradients(scores, score_params, lse_log2, delta, d_probs, True)
    if score_params.dropout_seed is not None:
        probs = tl.where(keep_mask, probs, 0.0)
    acc_dv = accumulate_matmul(acc_dv, probs, d_out, CONFIG)
    acc_dk = accumulate_matmul(acc_dk, d_qk, q, CONFIG)
    return acc_dk, acc_dv


@triton.jit
def _find_unpruned_query_range(
    workspace: BackwardWorkspace,
    sequence: SeqlenInfo,
    workspace_index: tl.tensor,
    kv_start: tl.tensor,
    DQ_BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the queries from the first to the last query tile whose pruned key range overlaps this key tile.

    The key ranges are not monotonic, so all of the sequence's are scanned, starting at `workspace_index`.
    """
    num_tiles = (sequence.seqlen_q + DQ_BLOCK_M - 1) // DQ_BLOCK_M
    tile_start, tile_end, num_scanned = num_tiles, num_tiles * 0, num_tiles * 0
    # With a `for` loop here, Triton 3.8 loses alignment information in the loops that use the returned bounds.
    while num_scanned < num_tiles:
        tile = num_scanned + tl.arange(0, _KEY_RANGES_PER_SCAN)
        key_range = load_key_range(workspace.key_ranges, workspace_index + tile, tile < num_tiles)
        sink_block_start = key_range.sink_block_key // CONFIG.norm_block * CONFIG.norm_block
        overlaps_sink_block = (
            (key_range.sink_block_key < key_range.kv_start)
            & (sink_block_start < kv_start + CONFIG.block_m)
            & (sink_block_start + CONFIG.norm_block > kv_start)
        )
        overlaps_key_range = (key_range.kv_start < kv_start + CONFIG.block_m) & (key_range.kv_end > kv_start)
        overlaps = overlaps_sink_block | overlaps_key_range
        tile_start = tl.minimum(tile_start, tl.min(tl.where(overlaps, tile, num_tiles)))
        tile_end = tl.maximum(tile_end, tl.max(tl.where(overlaps, tile + 1, 0)))
        num_scanned += _KEY_RANGES_PER_SCAN
    return make_warp_uniform(tile_start) * DQ_BLOCK_M, make_warp_uniform(tile_end) * DQ_BLOCK_M


@triton.jit
def key_gradient_kernel(
    inputs: AttentionInputs,
    q_descriptor: tl.tensor_descriptor,
    d_out_descriptor: tl.tensor_descriptor,
    d_out: TensorView,
    workspace: BackwardWorkspace,
    dk: TensorView,
    dv: TensorView,
    batch: BatchInfo,
    score_params: ScoreParams,
    schedule: TileSchedule,
    GROUP_SIZE: tl.constexpr,
    DQ_BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Compute dK and dV of one KV head's key tile, summed over the GROUP_SIZE query heads that share it.

    A masked key affects only its own row of the accumulators, so the key mask is not applied until the store.
    """
    inputs = inputs  # See "Nested tuples" in memory/tensor_view.py.
    kv_head, tile_index = get_head_and_tile(schedule, False)
    sequence, kv_start = locate_tile(batch, tile_index, True, CONFIG.block_m, CONFIG.packed)
    key_index = kv_start + tl.arange(0, CONFIG.block_m)
    row = sequence.offset_k + key_index
    is_unmasked = compute_key_mask(batch, sequence, key_index, sequence.kv_start, sequence.kv_end)
    k = load_rows(inputs.k, sequence.batch_index, row, kv_head, is_unmasked, CONFIG.qk)
    v = load_rows(inputs.v, sequence.batch_index, row, kv_head, is_unmasked, CONFIG.v)

    # Find the queries that attend to these keys. Seen from a key, the two sides of the window are swapped.
    position_offset = sequence.seqlen_k - sequence.seqlen_q
    first_key = tl.maximum(kv_start, sequence.kv_start)
    last_key = tl.minimum(kv_start + CONFIG.block_m, sequence.kv_end) - 1
    q_start, q_end = clip_range_to_window(
        first_key - position_offset,
        last_key - position_offset,
        position_offset * 0,
        sequence.seqlen_q,
        score_params.window_right,
        score_params.window_left,
    )
    q_end = tl.where(last_key < first_key, q_start, q_end)
    # The query indices that the tile's first and last row are aligned with.
    min_position = kv_start - position_offset
    max_position = kv_start + CONFIG.block_m - 1 - position_offset
    first_query_tile = get_first_tile_index(
        sequence.offset_q, sequence.seq_index, batch.seqlen_q, DQ_BLOCK_M, CONFIG.packed
    )
    HAS_ALIBI: tl.constexpr = score_params.alibi_slopes is not None
    HAS_LEFT_TILES: tl.constexpr = not (HAS_ALIBI and CONFIG.causal)
    visible_tiles = compute_tile_range(
        min_position,
        max_position,
        q_start,
        q_end,
        1,
        score_params.window_right,
        score_params.window_left,
        CONFIG.block_n,
        HAS_ALIBI,
    )

    # Mainloop.
    state = make_zero_accumulator(CONFIG.block_m, CONFIG.qk), make_zero_accumulator(CONFIG.block_m, CONFIG.v)
    for head_in_group in range(GROUP_SIZE):
        head = kv_head * GROUP_SIZE + head_in_group
        workspace_index = head.to(tl.int64) * workspace.num_query_tiles + first_query_tile
        tiles = visible_tiles
        if workspace.key_ranges is not None:
            unpruned_start, unpruned_end = _find_unpruned_query_range(
                workspace, sequence, workspace_index, kv_start, DQ_BLOCK_M, CONFIG
            )
            tiles = clip_tile_range(visible_tiles, unpruned_start, unpruned_end, CONFIG.block_n)
        key_tile = _KeyTile(
            k,
            v,
            kv_start,
            TileLoader(inputs.q, q_descriptor, None, sequence.batch_index, sequence.offset_q, head, None),
            TileLoader(d_out, d_out_descriptor, None, sequence.batch_index, sequence.offset_q, head, None),
            workspace.row_stats + 2 * workspace_index * DQ_BLOCK_M,
            load_alibi_slope(score_params, sequence, head),
        )
        state = iterate_tiles(
            _accumulate_dk_dv,
            state,
            (key_tile, batch, sequence, score_params),
            tiles,
            None,
            HAS_LEFT_TILES,
            HAS_ALIBI,
            CONFIG,
        )

    # Epilogue.
    store_mask = key_index < sequence.padded_seqlen_k
    fill_value = get_fill_value(sequence)
    dk_pointers = get_row_pointers(dk, sequence.batch_index, row, kv_head)
    dv_pointers = get_row_pointers(dv, sequence.batch_index, row, kv_head)
    scaled_dk = scale_rows(state[0], score_params.scale, is_unmasked, fill_value)
    store_head(dk_pointers, dk.channel_stride, store_mask, scaled_dk, CONFIG.qk)
    dv_scale = 1.0 if score_params.dropout_seed is None else score_params.dropout_scale
    scaled_dv = scale_rows(state[1], dv_scale, is_unmasked, fill_value)
    store_head(dv_pointers, dv.channel_stride, store_mask, scaled_dv, CONFIG.v)


def plan_backward(
    plan: Plan,
    problem: AttentionProblem,
    dq_tile_config: TileConfig,
    dkv_tile_config: TileConfig,
    outputs: BackwardInputs[Buffer],
    gradients: AttentionGradients,
) -> None:
    """Add the launches of the dQ and the dK/dV kernel to `plan`. `problem.config` holds the dQ kernel's tile sizes."""
    inputs, batch, score_params, config = problem
    q, k, v = inputs.q.base, inputs.k.base, inputs.v.base
    out, lse, d_out, d_lse = outputs
    num_heads, num_kv_heads = q.shape[-2], k.shape[-2]
    group_size = num_heads // num_kv_heads

    num_query_tiles = count_tiles(batch, batch.seqlen_q, dq_tile_config.block_m, config.packed)
    key_ranges = plan.allocate_scratch((num_heads, num_query_tiles, 3), torch.int32) if inputs.key_norms else None
    row_stats = plan.allocate_scratch((num_heads, num_query_tiles, dq_tile_config.block_m, 2), torch.float32)
    workspace = BackwardWorkspace(row_stats, key_ranges, UnspecializedInt(num_query_tiles))
    plan.launch(
        query_gradient_kernel,
        num_heads * num_query_tiles,
        inputs,
        make_tma_descriptor(plan.target, k, dq_tile_config.block_n),
        make_tma_descriptor(plan.target, v, dq_tile_config.block_n),
        BackwardInputs(make_view(out), make_lse_view(lse), make_view(d_out), d_lse and make_lse_view(d_lse)),
        workspace,
        make_view(gradients.dq),
        gradients.d_slopes and make_lse_view(gradients.d_slopes),
        gradients.d_sinks and make_lse_view(gradients.d_sinks),
        batch,
        score_params,
        make_tile_schedule(num_query_tiles, num_heads, group_size, k, v, heads_per_kv=group_size),
        config,
        num_warps=dq_tile_config.num_warps,
        num_stages=dq_tile_config.num_stages,
    )

    num_key_tiles = count_tiles(batch, batch.seqlen_k, dkv_tile_config.block_m, config.packed)
    plan.launch(
        key_gradient_kernel,
        num_kv_heads * num_key_tiles,
        inputs,
        make_tma_descriptor(plan.target, q, dkv_tile_config.block_n),
        make_tma_descriptor(plan.target, d_out, dkv_tile_config.block_n),
        make_view(d_out),
        workspace,
        make_view(gradients.dk),
        make_view(gradients.dv),
        batch,
        score_params,
        make_tile_schedule(num_key_tiles, num_kv_heads, group_size, q, d_out, heads_per_kv=1),
        group_size,
        dq_tile_config.block_m,
        config._replace(block_m=dkv_tile_config.block_m, block_n=dkv_tile_config.block_n),
        num_warps=dkv_tile_config.num_warps,
        num_stages=dkv_tile_config.num_stages,
    )
