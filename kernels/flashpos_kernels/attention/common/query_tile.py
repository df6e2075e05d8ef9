"""A query tile and its mainloop step over one key tile, shared by the forward, decode and dQ kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.attention.common.dropout import compute_dropout_mask
from flashpos_kernels.attention.common.scores import ScoreParams, ScoreTile, compute_scores, load_alibi_slope
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo, compute_key_mask
from flashpos_kernels.attention.common.softmax import SoftmaxState, update_softmax_online
from flashpos_kernels.attention.common.tile_range import MASKED, TileRange, clip_range_to_window, compute_tile_range
from flashpos_kernels.memory.head_tiles import matmul_transposed
from flashpos_kernels.memory.tile_loader import TileLoader, load_tile


class QueryTile(NamedTuple):
    """The query rows that a program owns."""

    tile: tl.tuple
    query_position: tl.tensor  # The key index that each row is aligned with.
    in_bounds: tl.tensor
    slope: tl.tensor  # The ALiBi slope times log2(e): a scalar, or one per row.
    min_position: tl.tensor  # The range of `query_position` over the rows that are in bounds, inclusive.
    max_position: tl.tensor


class KeyValueSource(NamedTuple):
    """The keys and values that a query tile attends to."""

    k: TileLoader
    v: TileLoader | None
    batch: BatchInfo
    sequence: SeqlenInfo
    score_params: ScoreParams
    kv_start: tl.tensor  # No row attends to a key outside [kv_start, kv_end).
    kv_end: tl.tensor


@triton.jit
def get_query_position_range(
    first_token: tl.tensor, last_token: tl.tensor, sequence: SeqlenInfo
) -> tuple[tl.tensor, tl.tensor]:
    """Return the min and max position of the in-bounds tokens in [first_token, last_token].

    Alignment is bottom-right: the last query has the position of the last key.
    """
    position_offset = sequence.seqlen_k - sequence.seqlen_q
    return first_token + position_offset, tl.minimum(last_token, sequence.seqlen_q - 1) + position_offset


@triton.jit
def make_query_tile(
    q: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    first_token: tl.tensor,
    last_token: tl.tensor,
    sequence: SeqlenInfo,
    score_params: ScoreParams,
) -> QueryTile:
    """Return the `QueryTile` for `q`, whose rows have the indices `token`, all in [first_token, last_token]."""
    min_position, max_position = get_query_position_range(first_token, last_token, sequence)
    query_position = token + (sequence.seqlen_k - sequence.seqlen_q)
    in_bounds = token < sequence.seqlen_q
    slope = load_alibi_slope(score_params, sequence, head)
    return QueryTile(q, query_position, in_bounds, slope, min_position, max_position)


@triton.jit
def get_key_range_for_positions(
    min_position: tl.tensor, max_position: tl.tensor, sequence: SeqlenInfo, score_params: ScoreParams
) -> tuple[tl.tensor, tl.tensor]:
    """Return the range [kv_start, kv_end) of keys inside the window of any position in [min_position, max_position]."""
    kv_start, kv_end = clip_range_to_window(
        min_position,
        max_position,
        sequence.kv_start,
        sequence.kv_end,
        score_params.window_left,
        score_params.window_right,
    )
    return kv_start, tl.where(max_position < min_position, kv_start, kv_end)


@triton.jit
def get_visible_key_range(
    queries: QueryTile, sequence: SeqlenInfo, score_params: ScoreParams
) -> tuple[tl.tensor, tl.tensor]:
    """Return the range [kv_start, kv_end) of keys inside the window of any row of `queries`."""
    return get_key_range_for_positions(queries.min_position, queries.max_position, sequence, score_params)


@triton.jit
def get_key_tile_range(queries: QueryTile, keys: KeyValueSource, CONFIG: tl.constexpr) -> TileRange:
    """Return the key tiles that `queries` must visit, divided into masked and unmasked runs."""
    HAS_ALIBI: tl.constexpr = keys.score_params.alibi_slopes is not None
    return compute_tile_range(
        queries.min_position,
        queries.max_position,
        keys.kv_start,
        keys.kv_end,
        keys.sequence.is_dense,
        keys.score_params.window_left,
        keys.score_params.window_right,
        CONFIG.block_n,
        HAS_ALIBI,
    )


@triton.jit
def score_key_tile(
    queries: QueryTile,
    keys: KeyValueSource,
    kv_start: tl.tensor,
    TILE_KIND: tl.constexpr,
    ZERO_MASKED_K: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[ScoreTile, tl.tuple, tl.tuple]:
    """Load the K and V tiles whose first key is `kv_start`, and return (scores, k, v).

    Masked V rows are always zero. Masked K rows may hold anything, since their scores are masked, unless the caller
    sums over K, as dQ does, and sets ZERO_MASKED_K.
    """
    # Without padding or packing, the only masked rows are those past the tensor's end, which TMA reads as zeros.
    IS_UNPADDED: tl.constexpr = keys.batch.records is None and keys.batch.key_mask is None
    V_ALLOWS_TMA: tl.constexpr = IS_UNPADDED or TILE_KIND != MASKED
    K_ALLOWS_TMA: tl.constexpr = V_ALLOWS_TMA or not ZERO_MASKED_K
    DTYPE: tl.constexpr = queries.tile[0].dtype
    if TILE_KIND == MASKED:
        key_index = kv_start + tl.arange(0, CONFIG.block_n)
        is_unmasked = compute_key_mask(keys.batch, keys.sequence, key_index, keys.kv_start, keys.kv_end)
    else:
        is_unmasked = None
    k = load_tile(keys.k, kv_start, is_unmasked, K_ALLOWS_TMA, CONFIG.block_n, CONFIG.qk, DTYPE, CONFIG)
    v = load_tile(keys.v, kv_start, is_unmasked, V_ALLOWS_TMA, CONFIG.block_n, CONFIG.v, DTYPE, CONFIG)
    qk = matmul_transposed(queries.tile, k, CONFIG)
    # The causal mask already covers the keys past the end of an unpadded sequence.
    key_mask = None if IS_UNPADDED and CONFIG.causal else is_unmasked
    scores = compute_scores(
        qk, keys.score_params, queries.slope, queries.query_position, kv_start, key_mask, TILE_KIND, False, CONFIG
    )
    return scores, k, v


@triton.jit
def compute_tile_dropout_mask(
    queries: QueryTile, keys: KeyValueSource, head: tl.tensor, kv_start: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return the [block_m, block_n] dropout mask of the key tile whose first key is `kv_start`."""
    token = queries.query_position - (keys.sequence.seqlen_k - keys.sequence.seqlen_q)
    key_index = kv_start + tl.arange(0, CONFIG.block_n)
    return compute_dropout_mask(keys.score_params, keys.sequence, head, token[:, None], key_index[None, :])


@triton.jit
def attend_tile(
    state: SoftmaxState, context: tl.tuple, kv_start: tl.tensor, TILE_KIND: tl.constexpr, CONFIG: tl.constexpr
) -> SoftmaxState:
    """Run one online-softmax step. `context` is (queries, keys), or (queries, keys, head) with dropout."""
    queries, keys = context[0], context[1]
    scores, _, v = score_key_tile(queries, keys, kv_start, TILE_KIND, False, CONFIG)
    keep_mask = None
    if keys.score_params.dropout_seed is not None:
        keep_mask = compute_tile_dropout_mask(queries, keys, context[2], kv_start, CONFIG)
    return update_softmax_online(state, scores, v, keep_mask, TILE_KIND == MASKED, CONFIG)
