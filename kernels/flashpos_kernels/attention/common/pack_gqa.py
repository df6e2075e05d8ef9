"""Packed GQA for decode: the query heads of one KV head share a query tile, and therefore each load of K and V."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.attention.common.alibi_pruning import compute_alibi_key_range, load_key_range, store_key_range
from flashpos_kernels.attention.common.arguments import AttentionInputs
from flashpos_kernels.attention.common.query_tile import (
    KeyValueSource,
    QueryTile,
    get_key_range_for_positions,
    get_query_position_range,
    make_query_tile,
)
from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo
from flashpos_kernels.attention.common.tree_mask import compute_tree_depths
from flashpos_kernels.memory.tile_loader import TileLoader
from flashpos_kernels.runtime.plan import Buffer
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div


class PackGqaLayout(NamedTuple):
    """How the queries of a KV head form rows, row = token * group_size + head in group, and tiles of `block_m` rows.

    A work tile is one query tile of one KV head: work_tile = tile_index * num_kv_heads + kv_head.
    """

    num_kv_heads: UnspecializedInt
    group_size: int  # Query heads per KV head.
    num_tiles: UnspecializedInt  # Query tiles in the whole batch.
    tiles_per_sequence: UnspecializedInt | None  # None if `tile_list` is given.
    tile_list: Buffer | None = None  # int32 [num_tiles, 2]: the sequence index, −1 if unused, and the first row.


class KeyTileSpan(NamedTuple):
    """A work tile's visible keys [kv_start, kv_end), and the key tiles [tile_start, tile_end) that it iterates over.

    The iteration for `tile_start` visits `sink_tile` instead. The two differ only if pruning kept the sink block.
    """

    kv_start: tl.tensor
    kv_end: tl.tensor
    tile_start: tl.tensor
    tile_end: tl.tensor
    sink_tile: tl.tensor


def make_gqa_layout(q: Buffer, num_kv_heads: int, block_m: int) -> PackGqaLayout:
    """Return the layout for `q` of shape [batch, tokens, heads, dim]."""
    group_size = int(q.shape[2] // num_kv_heads)
    tiles_per_sequence = ceil_div(q.shape[1] * group_size, block_m)
    num_tiles = q.shape[0] * tiles_per_sequence
    return PackGqaLayout(
        UnspecializedInt(num_kv_heads), group_size, UnspecializedInt(num_tiles), UnspecializedInt(tiles_per_sequence)
    )


@triton.jit
def locate_query_tile(
    gqa_layout: PackGqaLayout, tile_index: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the sequence index of a query tile, −1 if the tile is unused, and its first packed row."""
    if gqa_layout.tile_list is None:
        seq_index = tile_index // gqa_layout.tiles_per_sequence
        first_row = tile_index % gqa_layout.tiles_per_sequence * CONFIG.block_m
    else:
        seq_index = tl.load(gqa_layout.tile_list + 2 * tile_index)
        first_row = tl.load(gqa_layout.tile_list + 2 * tile_index + 1)
    return seq_index, first_row


@triton.jit
def unpack_gqa_rows(gqa_layout: PackGqaLayout, work_tile: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the token and the query head of each packed `row`."""
    token = row // gqa_layout.group_size
    kv_head = work_tile % gqa_layout.num_kv_heads
    return token, kv_head * gqa_layout.group_size + row % gqa_layout.group_size


@triton.jit
def _get_token_range(
    gqa_layout: PackGqaLayout, batch: BatchInfo, first_row: tl.tensor, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the min and max position of the tile's rows, relative to the sequence's first query.

    With a tree mask the min is 0, because any token may be a root.
    """
    first_token = first_row // gqa_layout.group_size if batch.parents is None else first_row * 0
    last_token = (first_row + CONFIG.block_m - 1) // gqa_layout.group_size
    return first_token, last_token


@triton.jit
def make_gqa_query_tile(
    q: tl.tuple,
    gqa_layout: PackGqaLayout,
    batch: BatchInfo,
    score_params: ScoreParams,
    sequence: SeqlenInfo,
    work_tile: tl.tensor,
    first_row: tl.tensor,
    CONFIG: tl.constexpr,
) -> QueryTile:
    """Return the `QueryTile` of a work tile. With a tree mask, a token's position follows from its depth."""
    token, head = unpack_gqa_rows(gqa_layout, work_tile, first_row + tl.arange(0, CONFIG.block_m))
    first_token, last_token = _get_token_range(gqa_layout, batch, first_row, CONFIG)
    queries = make_query_tile(q, token, head, first_token, last_token, sequence, score_params)
    query_position = queries.query_position - token + compute_tree_depths(batch, sequence, token, queries.in_bounds)
    return QueryTile(q, query_position, queries.in_bounds, queries.slope, queries.min_position, queries.max_position)


@triton.jit
def get_key_tile_span(
    gqa_layout: PackGqaLayout,
    batch: BatchInfo,
    score_params: ScoreParams,
    sequence: SeqlenInfo,
    work_tile: tl.tensor,
    first_row: tl.tensor,
    key_ranges: tl.tensor,
    CONFIG: tl.constexpr,
) -> KeyTileSpan:
    """Return the key tiles of one work tile or of a vector of them. With a tree mask, the new keys are excluded."""
    first_token, last_token = _get_token_range(gqa_layout, batch, first_row, CONFIG)
    min_position, max_position = get_query_position_range(first_token, last_token, sequence)
    kv_start, kv_end = get_key_range_for_positions(min_position, max_position, sequence, score_params)
    if batch.parents is not None:
        kv_end = tl.minimum(kv_end, sequence.seqlen_k - sequence.seqlen_q)
    has_keys = kv_end > kv_start
    tile_start = kv_start // CONFIG.block_n
    tile_end = tl.where(has_keys, (kv_end + CONFIG.block_n - 1) // CONFIG.block_n, tile_start)
    sink_tile = tile_start
    if key_ranges is not None:
        key_range = load_key_range(key_ranges, work_tile, has_keys)
        pruned_start = tl.minimum(tl.maximum(key_range.kv_start // CONFIG.block_n, tile_start), tile_end)
        if not CONFIG.causal:
            pruned_end = (key_range.kv_end + CONFIG.block_n - 1) // CONFIG.block_n
            tile_end = tl.minimum(tl.maximum(pruned_end, pruned_start), tile_end)
        has_sink_tile = has_keys & (key_range.sink_block_key // CONFIG.block_n < pruned_start)
        tile_start = pruned_start - has_sink_tile.to(tl.int32)
        sink_tile = tl.where(has_sink_tile, key_range.sink_block_key // CONFIG.block_n, pruned_start)
    return KeyTileSpan(kv_start, kv_end, tile_start, tile_end, sink_tile)


@triton.jit
def write_alibi_key_range(
    queries: QueryTile,
    inputs: AttentionInputs,
    gqa_layout: PackGqaLayout,
    batch: BatchInfo,
    score_params: ScoreParams,
    sequence: SeqlenInfo,
    work_tile: tl.tensor,
    num_stored_keys: tl.tensor,
    key_ranges: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Store the work tile's pruned key range to `key_ranges[work_tile]`.

    Only the first `num_stored_keys` keys are read, because other programs may be writing the later ones.
    """
    kv_start, kv_end = get_key_range_for_positions(queries.min_position, queries.max_position, sequence, score_params)
    kv_head = work_tile % gqa_layout.num_kv_heads
    k_loader = TileLoader(inputs.k, None, inputs.pages, sequence.kv_batch_index, 0, kv_head, inputs.key_scales)
    keys = KeyValueSource(k_loader, None, batch, sequence, score_params, kv_start, tl.minimum(kv_end, num_stored_keys))
    store_key_range(key_ranges, work_tile, compute_alibi_key_range(queries, keys, inputs.key_norms, None, CONFIG))
