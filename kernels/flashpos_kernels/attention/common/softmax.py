"""The online softmax in base 2, and its fixed-max variant."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.attention.common.scores import ScoreParams, ScoreTile, load_sink
from flashpos_kernels.memory.head_tiles import accumulate_matmul, make_zero_accumulator, scale_rows
from flashpos_kernels.memory.intrinsics import LN_2, floor_power_of_two

# The fixed-max softmax counts as overflowed if one tile's probabilities sum to more than this in any row. They are
# converted to the input dtype for P·V, and fp16 ends at 65504, while bf16 has the range of fp32.
MAX_TILE_ROW_SUM_FP16 = tl.constexpr(2.0**15)
MAX_TILE_ROW_SUM = tl.constexpr(2.0**40)

# At this magnitude, the fp32 rounding error of a score reaches 4, which is a factor of 16 in its probability.
_LARGE_SCORE = tl.constexpr(2.0**26)


class SoftmaxState(NamedTuple):
    """For each row: the running maximum score, and the sums of exp2(score − row_max) and of its product with V."""

    row_max: tl.tensor
    row_sum: tl.tensor
    acc: tl.tuple


@triton.jit
def init_softmax(
    score_params: ScoreParams, head: tl.tensor, include_sink: tl.tensor, CONFIG: tl.constexpr
) -> SoftmaxState:
    """Return the state before the first key tile. An attention sink acts as a first key with no value."""
    row_max = tl.full((CONFIG.block_m,), float("-inf"), tl.float32)
    row_sum = tl.full((CONFIG.block_m,), 0, tl.float32)
    if score_params.sinks is not None:
        row_max = tl.where(include_sink, load_sink(score_params, head), row_max)
        row_sum = tl.where(row_max == float("-inf"), row_sum, 1.0)
    return SoftmaxState(row_max, row_sum, make_zero_accumulator(CONFIG.block_m, CONFIG.v))


@triton.jit
def update_softmax_online(
    state: SoftmaxState,
    scores: ScoreTile,
    v: tl.tuple,
    keep_mask: tl.tensor,
    IS_MASKED: tl.constexpr,
    CONFIG: tl.constexpr,
) -> SoftmaxState:
    """Accumulate one key tile: update `row_max`, rescale the previous sums and add P·V.

    `keep_mask` is the dropout mask, or None. A dropped probability still counts in `row_sum`.
    """
    unscaled_max = tl.max(scores.tile, 1)
    tile_max = unscaled_max * scores.scale_log2 + scores.row_offset
    row_max = tl.maximum(state.row_max, tile_max)
    # In a fully masked row, −inf − (−inf) would be NaN.
    safe_row_max = tl.where(row_max == float("-inf"), 0.0, row_max) if IS_MASKED else row_max
    if IS_MASKED:  # `compute_scores` has already applied the scale and the bias.
        probs = tl.exp2(scores.tile - safe_row_max[:, None])
    else:
        # The FMA below rounds differently from `tile_max`, and for large scores the difference overflows exp2.
        # Those rows use a power-of-two scale, whose products are exact.
        is_large = tl.abs(tile_max) >= _LARGE_SCORE
        exact_scale = floor_power_of_two(scores.scale_log2)
        row_scale = tl.where(is_large, exact_scale, scores.scale_log2)
        row_shift = tl.where(is_large, unscaled_max * exact_scale + (row_max - tile_max), row_max - scores.row_offset)
        probs = tl.exp2(scores.tile * row_scale[:, None] - row_shift[:, None])
    rescale_factor = tl.exp2(state.row_max - safe_row_max)
    kept_probs = probs if keep_mask is None else tl.where(keep_mask, probs, 0.0)
    acc = accumulate_matmul([part * rescale_factor[:, None] for part in state.acc], kept_probs, v, CONFIG)
    return SoftmaxState(row_max, state.row_sum * rescale_factor + tl.sum(probs, 1), acc)


@triton.jit
def update_softmax_fixed_max(
    state: SoftmaxState, scores: ScoreTile, v: tl.tuple, CONFIG: tl.constexpr
) -> tuple[SoftmaxState, tl.tensor]:
    """Accumulate one unmasked key tile with no max reduction and no rescale.

    Also return the row sums of the tile's probabilities, which the caller must check for overflow.
    """
    probs = tl.exp2(scores.tile * scores.scale_log2 - (state.row_max - scores.row_offset)[:, None])
    tile_row_sum = tl.sum(probs, 1)
    row_sum = state.row_sum + tile_row_sum
    acc = accumulate_matmul(state.acc, probs, v, CONFIG)
    return SoftmaxState(state.row_max, row_sum, acc), tile_row_sum


@triton.jit
def finalize_softmax(
    state: SoftmaxState, in_bounds: tl.tensor, output_scale: tl.tensor, fill_value: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """Return the normalized output times `output_scale` (None for 1), and the natural-log LSE.

    A row that attended to no key gets 0 and −inf. A row that is not `in_bounds` gets those plus `fill_value`.
    """
    row_sum = tl.where(state.row_sum == 0, 1.0, state.row_sum)
    row_scale = (1.0 if output_scale is None else output_scale) / row_sum
    out = scale_rows(state.acc, row_scale[:, None], in_bounds, fill_value)
    lse = tl.where(in_bounds, (state.row_max + tl.log2(row_sum)) * LN_2, float("-inf") + fill_value)
    return out, lse
