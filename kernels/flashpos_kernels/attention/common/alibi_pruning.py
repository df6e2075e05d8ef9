"""ALiBi tile pruning: skip the distant keys whose probabilities sum to at most 2^-24 in every row, on each side.

By Cauchy-Schwarz, the keys of a block with largest norm K, at distance d or more from query i, have a total
probability of at most

    exp(|scale|·‖q_i‖·K − slope·d − L_i) · min(block size, 1 + 1/slope)

for any lower bound L_i on the row's LSE. Blocks are pruned from the far end while these bounds sum to at most 2^-24.
The first block, the sink block, is tested separately, because trained models have a first key of large norm.

The idea is from Lin et al. 2025, Adaptive Computation Pruning for the Forgetting Transformer (arXiv 2504.06949).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.key_norms import DEQUANTIZATION_MARGIN, compute_row_norms, get_key_norm_offset
from flashpos_kernels.attention.common.query_tile import KeyValueSource, QueryTile
from flashpos_kernels.attention.common.scores import compute_scores
from flashpos_kernels.attention.common.seqlen_info import compute_key_mask
from flashpos_kernels.attention.common.tile_range import MASKED, UNMASKED_LEFT, UNMASKED_RIGHT
from flashpos_kernels.memory.head_tiles import matmul_transposed
from flashpos_kernels.memory.intrinsics import LOG2_E, make_warp_uniform, nan_to_inf
from flashpos_kernels.memory.tensor_view import TensorView
from flashpos_kernels.memory.tile_loader import TileLoader, get_token_pointers, load_tile
from flashpos_kernels.runtime.plan import Buffer, Plan

_LOG2_ERROR_BUDGET = tl.constexpr(-24.0)
# Covers the rounding error of a q·k that attains its Cauchy-Schwarz bound, also in TF32.
_ROUNDING_MARGIN = tl.constexpr(1 + 2**-8)
_NUM_PROBE_KEYS = tl.constexpr(32)
_KEYS_PER_SCAN = tl.constexpr(32768)
_MAX_BLOCKS_PER_SCAN = tl.constexpr(2048)


class KeyRange(NamedTuple):
    """The keys that a query tile must visit: [kv_start, kv_end), and the block of `sink_block_key` if < kv_start."""

    kv_start: tl.tensor
    kv_end: tl.tensor
    sink_block_key: tl.tensor


_KEY_RANGE_WORDS = tl.constexpr(len(KeyRange._fields))


@triton.jit
def _compute_lse_lower_bound(
    queries: QueryTile, keys: KeyValueSource, nearest_key: tl.tensor, SIDE: tl.constexpr, CONFIG: tl.constexpr
) -> tl.tensor:
    """Return each row's base-2 LSE over _NUM_PROBE_KEYS keys from `nearest_key` outward, or −inf if all are masked."""
    probe_start = nearest_key - (_NUM_PROBE_KEYS - 1) if SIDE == UNMASKED_LEFT else nearest_key
    is_unmasked = compute_key_mask(
        keys.batch, keys.sequence, probe_start + tl.arange(0, _NUM_PROBE_KEYS), keys.kv_start, keys.kv_end
    )
    if keys.batch.key_mask is not None:
        # Move outward until the probe contains an unmasked key or leaves the key range.
        while (
            (tl.sum(is_unmasked.to(tl.int32)) == 0)
            & (probe_start > keys.kv_start - _NUM_PROBE_KEYS)
            & (probe_start < keys.kv_end)
        ):
            probe_start += SIDE * _NUM_PROBE_KEYS
            key_index = probe_start + tl.arange(0, _NUM_PROBE_KEYS)
            is_unmasked = compute_key_mask(keys.batch, keys.sequence, key_index, keys.kv_start, keys.kv_end)
    k = load_tile(keys.k, probe_start, is_unmasked, False, _NUM_PROBE_KEYS, CONFIG.qk, queries.tile[0].dtype, CONFIG)
    qk = matmul_transposed(queries.tile, k, CONFIG)
    scores = compute_scores(
        qk, keys.score_params, queries.slope, queries.query_position, probe_start, is_unmasked, MASKED, False, CONFIG
    ).tile
    row_max = tl.max(scores, 1)
    safe_row_max = tl.where(row_max == float("-inf"), 0.0, row_max)
    return row_max + tl.log2(tl.sum(tl.exp2(scores - safe_row_max[:, None]), 1))


@triton.jit
def _compute_block_bounds(
    keys: KeyValueSource,
    norm_loader: TileLoader,
    bound_params: tl.tuple,
    block_index: tl.tensor,
    mask: tl.tensor,
    SIDE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return an upper bound on each block's probability in any row, as a fraction of the error budget.

    The result is NaN or +inf where no bound exists, and where `mask` is False.
    """
    score_per_key_norm, log2_offset, slope, nearest_key = bound_params
    norm_pointers = get_token_pointers(
        norm_loader, norm_loader.view, block_index, mask, CONFIG.page_size // CONFIG.norm_block
    )
    key_norm = tl.load(norm_pointers, mask, other=float("inf"))
    # The per-token norms of `paged_attention` are those of the quantized keys.
    if CONFIG.norm_block == 1 and keys.k.scales is not None:
        scale_pointers = get_token_pointers(keys.k, keys.k.scales, block_index, mask, CONFIG.page_size)
        key_norm *= tl.abs(tl.load(scale_pointers, mask, other=1)) * DEQUANTIZATION_MARGIN
    max_score = score_per_key_norm * key_norm
    if keys.score_params.softcap is not None:
        max_score = tl.where(
            max_score < float("inf"), tl.minimum(max_score, keys.score_params.softcap * LOG2_E), max_score
        )
    nearest_in_block = block_index * CONFIG.norm_block + (CONFIG.norm_block - 1 if SIDE == UNMASKED_LEFT else 0)
    log2_bound = max_score + log2_offset
    distance = ((nearest_in_block - nearest_key) * SIDE).to(tl.float32)
    return tl.exp2(log2_bound - slope * distance - _LOG2_ERROR_BUDGET)


@triton.jit
def _count_prunable_blocks(
    queries: QueryTile,
    keys: KeyValueSource,
    norm_loader: TileLoader,
    lse: tl.tensor,
    score_per_key_norm: tl.tensor,
    SIDE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the number of prunable blocks at the far end of SIDE, and 1 if the sink block must be kept anyway."""
    if SIDE == UNMASKED_LEFT:
        nearest_key = tl.minimum(queries.min_position, keys.kv_end - 1)
        farthest_block = keys.kv_start // CONFIG.norm_block
        num_blocks = (nearest_key + 1) // CONFIG.norm_block - farthest_block
    else:
        nearest_key = tl.maximum(queries.max_position, keys.kv_start)
        farthest_block = (keys.kv_end - 1) // CONFIG.norm_block
        num_blocks = farthest_block + 1 - (nearest_key + CONFIG.norm_block - 1) // CONFIG.norm_block
    num_pruned = num_blocks * 0
    keep_sink_block = num_blocks * 0
    if (num_blocks > 0) & (keys.kv_end > keys.kv_start):
        # The terms of the bound that do not depend on the block, in base 2. The tile uses the maximum over its rows.
        row_slopes = tl.full(queries.query_position.shape, 0, tl.float32) + queries.slope
        row_offset = tl.log2(tl.minimum(1 / row_slopes * LOG2_E + 1, CONFIG.norm_block))
        row_offset -= row_slopes * tl.abs(queries.query_position - nearest_key).to(tl.float32)
        row_offset -= _compute_lse_lower_bound(queries, keys, nearest_key, SIDE, CONFIG) if lse is None else lse
        row_offset = tl.where(row_slopes > 0, nan_to_inf(row_offset), float("inf"))
        min_slope = queries.slope if len(queries.slope.shape) == 0 else tl.min(row_slopes)
        log2_offset = tl.max(tl.where(queries.in_bounds, row_offset, float("-inf")))
        bound_params = score_per_key_norm, log2_offset, min_slope, nearest_key

        if SIDE == UNMASKED_LEFT:
            sink_bound = _compute_block_bounds(
                keys, norm_loader, bound_params, farthest_block, num_blocks > 0, SIDE, CONFIG
            )
            keep_sink_block = tl.where(sink_bound <= 0.5, 0, 1)

        # Scan from the far end until the prefix sum of the bounds exceeds the budget.
        BLOCKS_PER_SCAN: tl.constexpr = min(_KEYS_PER_SCAN // CONFIG.norm_block, _MAX_BLOCKS_PER_SCAN)
        bound_sum = tl.full((), 0, tl.float32)
        num_scanned = num_blocks * 0
        while (num_scanned < num_blocks) & (num_pruned == num_scanned):
            scan_index = num_scanned + tl.arange(0, BLOCKS_PER_SCAN)
            block_index = farthest_block - scan_index * SIDE
            bounds = _compute_block_bounds(
                keys, norm_loader, bound_params, block_index, scan_index < num_blocks, SIDE, CONFIG
            )
            bounds = tl.where(scan_index < keep_sink_block, 0.0, bounds)
            num_scanned += BLOCKS_PER_SCAN
            within_budget = bound_sum + tl.cumsum(bounds, 0) <= 1
            num_pruned = tl.min(tl.where(within_budget, num_scanned, scan_index))
            bound_sum += tl.sum(bounds)
    return tl.minimum(num_pruned, tl.maximum(num_blocks, 0)), keep_sink_block


@triton.jit
def compute_alibi_key_range(
    queries: QueryTile, keys: KeyValueSource, key_norms: TensorView, lse: tl.tensor, CONFIG: tl.constexpr
) -> KeyRange:
    """Return the keys that remain after pruning. `lse` is each row's base-2 LSE, or None if it is not yet known."""
    norm_offset = get_key_norm_offset(keys.sequence, CONFIG)
    norm_loader = TileLoader(key_norms, None, keys.k.block_table, keys.k.batch_index, norm_offset, keys.k.head, None)
    max_query_norm = tl.max(tl.where(queries.in_bounds, compute_row_norms(queries.tile), 0.0))
    abs_scale = tl.maximum(keys.score_params.scale, -keys.score_params.scale)
    score_per_key_norm = abs_scale * LOG2_E * _ROUNDING_MARGIN * max_query_norm

    num_pruned, keep_sink_block = _count_prunable_blocks(
        queries, keys, norm_loader, lse, score_per_key_norm, UNMASKED_LEFT, CONFIG
    )
    start_block = keys.kv_start // CONFIG.norm_block + num_pruned
    kv_start = tl.maximum(start_block * CONFIG.norm_block, keys.kv_start)
    kv_end = keys.kv_end
    if not CONFIG.causal:
        num_pruned, _ = _count_prunable_blocks(
            queries, keys, norm_loader, lse, score_per_key_norm, UNMASKED_RIGHT, CONFIG
        )
        end_block = (keys.kv_end - 1) // CONFIG.norm_block + 1 - num_pruned
        kv_end = tl.minimum(end_block * CONFIG.norm_block, keys.kv_end)
    return KeyRange(
        make_warp_uniform(kv_start),
        make_warp_uniform(kv_end),
        make_warp_uniform(tl.where(keep_sink_block != 0, keys.kv_start, kv_start)),
    )


def allocate_key_ranges(plan: Plan, num_ranges: int) -> Buffer:
    """Allocate scratch memory for `num_ranges` `KeyRange` records."""
    return plan.allocate_scratch((num_ranges, _KEY_RANGE_WORDS.value), torch.int32)


@triton.jit
def store_key_range(key_ranges: tl.tensor, index: tl.tensor, key_range: KeyRange) -> None:
    """Store `key_range` to `key_ranges[index]`."""
    for field_index in tl.static_range(_KEY_RANGE_WORDS):
        tl.store(key_ranges + index * _KEY_RANGE_WORDS + field_index, key_range[field_index])


@triton.jit
def load_key_range(key_ranges: tl.tensor, index: tl.tensor, mask: tl.tensor) -> KeyRange:
    """Load `key_ranges[index]`, or an empty range where `mask` is False."""
    record = key_ranges + index * _KEY_RANGE_WORDS
    kv_start = tl.load(record, mask, other=0)
    kv_end = tl.load(record + 1, mask, other=0)
    sink_block_key = tl.load(record + 2, mask, other=0)
    return KeyRange(kv_start, kv_end, sink_block_key)
