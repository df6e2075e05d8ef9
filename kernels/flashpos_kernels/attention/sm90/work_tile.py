"""The work tile: BLOCK_M queries of one head, with its key range and all offsets precomputed by the tile scheduler."""

from typing import NamedTuple

import triton.language as tl

BLOCK_M = tl.constexpr(128)
WORK_TILE_WORDS = tl.constexpr(32)  # A work tile's size in memory: one int32 per lane of the producer warp.


class WorkTile(NamedTuple):
    """One int32 word per field. Key and key-tile indices are relative to the start of the sequence."""

    # Key tiles are visited from split_tile − 1 down to tile_start, from split_tile up to tile_end − 1, then sink_tile.
    num_tiles: tl.tensor  # At least 1. The producer signals the end of the work with 0.
    tile_start: tl.tensor
    split_tile: tl.tensor
    tile_end: tl.tensor
    sink_tile: tl.tensor  # The first key tile, which ALiBi tile pruning may keep although it lies before tile_start.
    # Key tiles [left_start, diagonal_start) and [right_start, right_end) need no mask: see `TileRange`.
    left_start: tl.tensor
    diagonal_start: tl.tensor
    right_start: tl.tensor
    right_end: tl.tensor
    batch_index: tl.tensor
    head: tl.tensor
    kv_head: tl.tensor
    offset_q: tl.tensor  # The row of the tile's first query in Q and the output.
    offset_k: tl.tensor  # The row of the sequence's first key in K and V.
    num_valid_rows: tl.tensor
    num_stored_rows: tl.tensor  # Rows [num_valid_rows, num_stored_rows) are padding and receive fill_value.
    query_position: tl.tensor  # The key index that the first query is aligned with.
    kv_start: tl.tensor  # All unmasked keys lie in [kv_start, kv_end).
    kv_end: tl.tensor
    is_dense: tl.tensor  # 1 if that range has no interior padding.
    needs_v_zeroing: tl.tensor  # 1 if masked V rows may hold arbitrary data, 0 if they are TMA's out-of-bounds zeros.
    # The remaining floats are fp32 bit patterns. The ALiBi slope and the attention sink logit are scaled by log2(e).
    slope: tl.tensor
    sink: tl.tensor
    fill_value: tl.tensor
    kv_batch_index: tl.tensor  # The batch index into K and V or the block table, and into the key mask.
