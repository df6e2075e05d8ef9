"""From a tile of Q·Kᵀ to base-2 scores: the softmax scale, the soft cap, the ALiBi bias and the masks."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.attention.common.config import AttentionSettings, get_dropout_threshold
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo
from flashpos_kernels.attention.common.tile_range import MASKED, UNMASKED_LEFT
from flashpos_kernels.memory.intrinsics import LOG2_E, tanh
from flashpos_kernels.runtime.plan import Buffer
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, call_symbolic


class ScoreParams(NamedTuple):
    """The run-time parameters of the scores. An unused one is None, and its code is not compiled."""

    scale: float
    softcap: float | None
    window_left: UnspecializedInt | None
    window_right: UnspecializedInt | None
    alibi_slopes: Buffer | None
    slopes_batch_stride: int | None
    slopes_head_stride: int | None
    last_slopes_row: int | None
    sinks: Buffer | None  # One attention sink logit per head.
    sinks_stride: int | None
    dropout_seed: Buffer | None
    dropout_threshold: UnspecializedInt | None
    dropout_scale: float | None  # 1 / (1 − rate)


class ScoreTile(NamedTuple):
    """Scores in the form `tile * scale_log2 + row_offset`, so that the softmax needs one FMA per element."""

    tile: tl.tensor
    scale_log2: tl.tensor
    row_offset: tl.tensor  # One per query.
    softcap_tanh: tl.tensor  # The soft cap's tanh, for its derivative.


def _clamp_window_side(size: int | None, batch: BatchInfo) -> UnspecializedInt | None:
    """Limit `size` to seqlen_q + seqlen_k: a wider window masks no key, and could overflow int32."""
    if size is None:
        return None
    return UnspecializedInt(size and call_symbolic(min, size, batch.seqlen_q + batch.seqlen_k))


def make_score_params(
    settings: AttentionSettings,
    q: Buffer,
    batch: BatchInfo,
    alibi_slopes: Buffer | None,
    sinks: Buffer | None,
    dropout_seed: Buffer | None = None,
) -> ScoreParams:
    """Return the `ScoreParams` of a call. `alibi_slopes` is [heads] or [batch, heads], and `sinks` is [heads]."""
    window_left = _clamp_window_side(settings.left, batch)
    window_right = _clamp_window_side(settings.right, batch)
    # Slopes for a batch of 0 sequences have no row that `load_alibi_slope` could clamp to.
    if alibi_slopes and not alibi_slopes.shape[0]:
        alibi_slopes = None
    slopes_batch_stride = slopes_head_stride = last_slopes_row = None
    if alibi_slopes:
        slopes_batch_stride, slopes_head_stride = alibi_slopes.broadcast_strides(2)
        num_slopes_rows = alibi_slopes.shape[-2] if len(alibi_slopes.shape) > 1 else 1
        last_slopes_row = UnspecializedInt(num_slopes_rows - 1)
    dropout_rate = settings.dropout
    return ScoreParams(
        scale=settings.get_scale(q.shape[-1]),
        softcap=settings.softcap,
        window_left=window_left,
        window_right=window_right,
        alibi_slopes=alibi_slopes,
        slopes_batch_stride=slopes_batch_stride,
        slopes_head_stride=slopes_head_stride,
        last_slopes_row=last_slopes_row,
        sinks=sinks,
        sinks_stride=sinks.strides[0] if sinks else None,
        dropout_seed=dropout_seed if dropout_rate else None,
        dropout_threshold=UnspecializedInt(get_dropout_threshold(dropout_rate)) if dropout_rate else None,
        dropout_scale=1 / (1 - dropout_rate) if dropout_rate else None,
    )


@triton.jit
def load_alibi_slope(score_params: ScoreParams, sequence: SeqlenInfo, head: tl.tensor) -> tl.tensor:
    """Return the ALiBi slope times log2(e), or 0 without ALiBi. `head` is a scalar, or one per row."""
    if score_params.alibi_slopes is None:
        return tl.full((), 0, tl.float32)
    else:
        # The padding sequence of a packed batch has no row of slopes.
        row = tl.maximum(tl.minimum(sequence.cache_row, score_params.last_slopes_row), 0).to(tl.int64)
        row_pointer = score_params.alibi_slopes + row * score_params.slopes_batch_stride
        return tl.load(row_pointer + head * score_params.slopes_head_stride) * LOG2_E


@triton.jit
def load_sink(score_params: ScoreParams, head: tl.tensor) -> tl.tensor:
    """Return the attention sink logit of `head` times log2(e)."""
    return tl.load(score_params.sinks + head * score_params.sinks_stride).to(tl.float32) * LOG2_E


@triton.jit
def _subtract_bias_via_mma(qk: tl.tensor, slope: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """Return qk − slope · distance, computed by a matmul with K = 16, which saves one instruction per element.

    The slope is split into three fp16 terms with weights 256, 1 and 1/256. `distance` is at most 255, so its product
    with each weight is exact in fp16.
    """
    coefficient = tl.clamp(-slope, -1.6e7, 1.6e7, tl.PropagateNan.ALL)
    high = (coefficient / 256).to(tl.float16).to(tl.float32)
    middle = (coefficient - high * 256).to(tl.float16).to(tl.float32)
    low = (coefficient - high * 256 - middle) * 256
    term_index = tl.arange(0, 16)
    terms = tl.where(term_index == 0, high, tl.where(term_index == 1, middle, tl.where(term_index == 2, low, 0.0)))
    term_weights = tl.where(term_index == 0, 256.0, tl.where(term_index == 1, 1.0, 1 / 256))
    slope_operand = tl.broadcast_to(terms[None, :], (qk.shape[0], 16)).to(tl.float16)
    distance_operand = (term_weights[:, None] * distance).to(tl.float16)
    return tl.dot(slope_operand, distance_operand, qk)


@triton.jit
def compute_scores(
    qk: tl.tensor,
    score_params: ScoreParams,
    slope: tl.tensor,
    query_position: tl.tensor,
    kv_start: tl.tensor,
    key_mask: tl.tensor,
    TILE_KIND: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    CONFIG: tl.constexpr,
) -> ScoreTile:
    """Return the scores of `qk`, which is [queries, keys], or [keys, queries] if TRANSPOSED.

    `kv_start` is the index of the tile's first key. `key_mask` is True for unmasked keys, or None if the window mask
    suffices. In an unmasked tile all keys lie on one side of all queries, so the ALiBi bias separates into a term per
    key and a `row_offset` per query. Distances are relative to the tile, because a slope times an absolute index would
    lose fp32 precision in long sequences.
    """
    NUM_KEYS: tl.constexpr = qk.shape[0] if TRANSPOSED else qk.shape[1]
    key_index = tl.arange(0, NUM_KEYS)[:, None] if TRANSPOSED else tl.arange(0, NUM_KEYS)[None, :]
    relative_position = query_position - kv_start
    tile, softcap_tanh = qk, qk
    scale_log2 = score_params.scale * LOG2_E
    row_offset = tl.full((query_position.shape[0],), 0, tl.float32)
    if score_params.softcap is not None:
        softcap_tanh = tanh(qk * (score_params.scale / score_params.softcap), CONFIG.precise_tanh)
        tile = softcap_tanh
        scale_log2 = score_params.softcap * LOG2_E
    BIAS_VIA_MMA: tl.constexpr = CONFIG.alibi_via_mma and not TRANSPOSED
    # Apply the scale now if it cannot be deferred to the softmax's FMA.
    if TILE_KIND == MASKED or (score_params.alibi_slopes is not None and not BIAS_VIA_MMA) or not CONFIG.positive_scale:
        tile *= scale_log2
        scale_log2 = 1.0

    if TILE_KIND == MASKED:
        if len(relative_position.shape) == 1:  # With a tree mask it is already 2-D: one position per query and key.
            relative_position = relative_position[None, :] if TRANSPOSED else relative_position[:, None]
        if score_params.alibi_slopes is not None:
            if len(slope.shape) > 0:
                slope = slope[:, None]
            tile -= slope * tl.abs(relative_position.to(tl.float32) - key_index.to(tl.float32))
        is_visible = tl.full((1, 1), 1, tl.int1)
        if key_mask is not None:
            is_visible = key_mask[None, :]
        if score_params.window_left is not None:
            is_visible &= key_index >= relative_position - score_params.window_left
        if score_params.window_right is not None:
            is_visible &= key_index <= relative_position + score_params.window_right
        tile = tl.where(is_visible, tile, float("-inf"))
    elif score_params.alibi_slopes is not None:
        # TILE_KIND is −1 or +1. Distances are measured from the tile's key that is nearest to the queries.
        NEAREST_KEY: tl.constexpr = NUM_KEYS - 1 if TILE_KIND == UNMASKED_LEFT else 0
        key_distance = ((key_index - NEAREST_KEY) * TILE_KIND).to(tl.float32)
        if BIAS_VIA_MMA:
            tile = _subtract_bias_via_mma(tile, slope / scale_log2, key_distance)
        else:
            tile -= slope * key_distance
        row_offset = (slope * TILE_KIND) * (relative_position - NEAREST_KEY).to(tl.float32)
    return ScoreTile(tile, scale_log2, row_offset, softcap_tanh)
