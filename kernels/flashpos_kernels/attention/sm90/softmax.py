"""The sm90 kernel's softmax in base 2: from a tile of Q·Kᵀ to unnormalized probabilities, with bias and masks.

Unmasked tiles take the fixed-max path: they reuse the `row_max` of earlier tiles, so they need no max reduction and no
rescale. If a row sum exceeds `CONFIG.max_row_sum`, the consumer repeats the tile on the online-softmax path, which
masked tiles always take.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from flashpos_kernels.attention.sm90.config import Sm90ScoreParams, StridedTable
from flashpos_kernels.attention.sm90.pipeline import load_field

_LOG2_E = gl.constexpr(math.log2(math.e))


@gluon.jit
def _split_column_index(tile: gl.tensor) -> gl.tuple:
    """Return each column index as (register_column, thread_column), which sum to it.

    In the WGMMA accumulator layout a thread holds 2 adjacent columns of every 8, so bits 1 and 2 of the index depend
    only on the thread and the others only on the register. The latter are immediates and occupy no registers.
    """
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))[None, :]
    return column & ~0b110, column & 0b110


@gluon.jit
def _make_column_bitmask(limit: gl.tensor) -> gl.tensor:
    """Return a bitmask over a thread's columns, set where register_column < `limit`.

    Testing one bit per element is cheaper than comparing indices.
    """
    limit = gl.minimum(gl.maximum(limit, 0), 128)
    num_columns = (limit >> 3) * 2 + gl.minimum(limit & 7, 2)
    return ((1 << num_columns.to(gl.int64)) - 1).to(gl.int32)


@gluon.jit
def _apply_softcap(qk: gl.tensor, score_params: Sm90ScoreParams) -> gl.tuple:
    """Return (unscaled_scores, scale_log2), whose product is the base-2 score after the soft cap, if there is one."""
    if score_params.softcap is None:
        return qk, score_params.scale * _LOG2_E
    else:
        ratio = qk * (score_params.scale / score_params.softcap)
        tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [ratio], gl.float32, True, 1)
        return tanh, score_params.softcap * _LOG2_E


@gluon.jit
def compute_key_mask(work_tile: gl.tuple, key_index: gl.tensor, key_mask: StridedTable) -> gl.tensor:
    """Return True where `key_index` is in [kv_start, kv_end) and not masked by `key_mask`."""
    is_unmasked = (key_index >= load_field(work_tile, "kv_start")) & (key_index < load_field(work_tile, "kv_end"))
    if key_mask.base is not None:
        row = key_mask.base + load_field(work_tile, "kv_batch_index").to(gl.int64) * key_mask.batch_stride
        column = (load_field(work_tile, "offset_k") + key_index).to(gl.int64)
        is_unmasked &= gl.load(row + column * key_mask.stride, is_unmasked, other=0) != 0
    return is_unmasked


@gluon.jit
def compute_probs_fixed_max(
    qk: gl.tensor,
    row_max: gl.tensor,
    relative_position: gl.tensor,
    signed_slope: gl.tensor,
    score_params: Sm90ScoreParams,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Return exp2(scores − row_max) for an unmasked tile, without updating `row_max`. The result may overflow.

    `relative_position` is each query's position minus the index of the tile's first key. `signed_slope` is the ALiBi
    slope for a tile left of the diagonal and its negation for one right of it, so the bias needs no absolute value.
    """
    unscaled_scores, scale_log2 = _apply_softcap(qk, score_params)
    if CONFIG.alibi:
        register_column, thread_column = _split_column_index(unscaled_scores)
        thread_distance = (thread_column - relative_position[:, None]).to(gl.float32)
        row_offset = gl.fma(signed_slope, thread_distance, -row_max[:, None])
        bias_minus_max = gl.fma(signed_slope, register_column.to(gl.float32), row_offset)
        return gl.exp2(gl.fma(unscaled_scores, scale_log2, bias_minus_max))
    else:
        return gl.exp2(gl.fma(unscaled_scores, scale_log2, -row_max[:, None]))


@gluon.jit
def compute_probs_online(
    qk: gl.tensor,
    row_max: gl.tensor,
    relative_position: gl.tensor,
    kv_start: gl.tensor,
    slope: gl.tensor,
    work_tile: gl.tuple,
    score_params: Sm90ScoreParams,
    key_mask: StridedTable,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Apply the bias and all masks, and return (probs, new row_max, rescale factor of the previous row_sum and O).

    `kv_start` is the index of the tile's first key, and `relative_position` is each query's position minus `kv_start`.
    """
    unscaled_scores, scale_log2 = _apply_softcap(qk, score_params)
    register_column, thread_column = _split_column_index(unscaled_scores)
    scores = unscaled_scores * scale_log2
    if CONFIG.alibi:
        distance = (relative_position[:, None] - thread_column).to(gl.float32) - register_column.to(gl.float32)
        scores -= slope * gl.abs(distance)

    # The causal mask, the sliding window and the key range leave columns [min_column, max_column] visible in each row.
    min_column = gl.maximum(relative_position - score_params.window_left, load_field(work_tile, "kv_start") - kv_start)
    max_column = gl.minimum(
        relative_position + score_params.window_right, load_field(work_tile, "kv_end") - 1 - kv_start
    )
    up_to_max_bits = _make_column_bitmask(max_column[:, None] + 1 - thread_column)
    below_min_bits = _make_column_bitmask(min_column[:, None] - thread_column)
    visible_bits = up_to_max_bits & ~below_min_bits
    column_bit = 1 << ((register_column >> 2) | (register_column & 1))
    scores = gl.where((visible_bits & column_bit) != 0, scores, float("-inf"))
    if key_mask.base is not None:
        if load_field(work_tile, "is_dense") == 0:
            is_unmasked = compute_key_mask(work_tile, kv_start + register_column + thread_column, key_mask)
            scores = gl.where(is_unmasked, scores, float("-inf"))

    new_row_max = gl.maximum(row_max, gl.max(scores, 1))
    # In a fully masked row, −inf − (−inf) would be NaN.
    safe_row_max = gl.where(new_row_max == float("-inf"), 0.0, new_row_max)
    probs = gl.exp2(scores - safe_row_max[:, None])
    rescale_factor = gl.exp2(row_max - safe_row_max)
    return probs, new_row_max, rescale_factor
