"""Which tiles a program iterates over, and which of them need a mask.

The same functions serve a query tile iterating over keys and, in the dK/dV kernel, a key tile iterating over queries.
"""

from typing import NamedTuple

import triton
import triton.language as tl

# Tile kinds. An unmasked tile lies entirely on one side of the diagonal, and its kind is the sign of that direction.
UNMASKED_LEFT = tl.constexpr(-1)
MASKED = tl.constexpr(0)
UNMASKED_RIGHT = tl.constexpr(1)


class TileRange(NamedTuple):
    """Six tile indices in ascending order, which delimit five runs of tiles.

    [start, left_start)             masked: crossed by the window's left edge, or by padding
    [left_start, diagonal_start)    unmasked, left of the diagonal
    [diagonal_start, right_start)   masked: crossed by the diagonal
    [right_start, right_end)        unmasked, right of the diagonal
    [right_end, end)                masked: crossed by the window's right edge, or by padding
    """

    start: tl.tensor
    left_start: tl.tensor
    diagonal_start: tl.tensor
    right_start: tl.tensor
    right_end: tl.tensor
    end: tl.tensor


@triton.jit
def clip_range_to_window(
    min_position: tl.tensor,
    max_position: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Intersect [start, end) with [min_position − window_left, max_position + window_right]. None is unbounded."""
    if window_left is not None:
        start = tl.maximum(start, min_position - window_left)
    if window_right is not None:
        end = tl.minimum(end, max_position + window_right + 1)
    return start, tl.maximum(end, start)


@triton.jit
def _clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Clamp integers, which `tl.clamp` does not accept."""
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def compute_tile_range(
    min_position: tl.tensor,
    max_position: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    is_dense: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    SPLIT_AT_DIAGONAL: tl.constexpr,
) -> TileRange:
    """Return the tiles that cover [start, end), for a program whose rows have positions [min_position, max_position].

    Only ALiBi needs SPLIT_AT_DIAGONAL; without it, all unmasked tiles count as left. If `is_dense` is 0, the range has
    interior padding and all tiles are masked.
    """
    tile_start = start // BLOCK_SIZE
    tile_end = tl.where(end > start, (end + BLOCK_SIZE - 1) // BLOCK_SIZE, tile_start)
    # Swapping the two positions gives the range that is inside the window of every row.
    unmasked_start, unmasked_end = clip_range_to_window(
        max_position, min_position, start, end, window_left, window_right
    )
    left_start = _clamp((unmasked_start + BLOCK_SIZE - 1) // BLOCK_SIZE, tile_start, tile_end)
    right_end = tl.where(is_dense != 0, _clamp(unmasked_end // BLOCK_SIZE, left_start, tile_end), left_start)
    diagonal_start, right_start = right_end, right_end
    if SPLIT_AT_DIAGONAL:
        diagonal_start = _clamp((min_position + 1) // BLOCK_SIZE, left_start, right_end)
        right_start = _clamp((max_position + BLOCK_SIZE - 1) // BLOCK_SIZE, diagonal_start, right_end)
    return TileRange(tile_start, left_start, diagonal_start, right_start, right_end, tile_end)


@triton.jit
def clip_tile_range(tiles: TileRange, start: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr) -> TileRange:
    """Keep only the tiles that overlap the rows [start, end)."""
    tile_start = _clamp(start // BLOCK_SIZE, tiles.start, tiles.end)
    tile_end = _clamp((end + BLOCK_SIZE - 1) // BLOCK_SIZE, tile_start, tiles.end)
    return TileRange(
        tile_start,
        tl.minimum(tl.maximum(tiles.left_start, tile_start), tile_end),
        tl.minimum(tl.maximum(tiles.diagonal_start, tile_start), tile_end),
        tl.minimum(tl.maximum(tiles.right_start, tile_start), tile_end),
        tl.minimum(tl.maximum(tiles.right_end, tile_start), tile_end),
        tile_end,
    )


@triton.jit
def iterate_tiles(
    STEP: tl.constexpr,
    state: tl.tuple,
    context: tl.tuple,
    tiles: TileRange,
    sink_tile: tl.tensor,
    HAS_LEFT_TILES: tl.constexpr,
    HAS_RIGHT_TILES: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Run `state = STEP(state, context, first row of the tile, tile kind, CONFIG)` for each tile, unmasked ones first.

    `sink_tile` is also visited if it is not None and lies before `tiles.start`. The loops over unmasked tiles are
    compiled only if HAS_LEFT_TILES and HAS_RIGHT_TILES are set.
    """
    if HAS_LEFT_TILES:
        for tile in range(tiles.left_start, tiles.diagonal_start):
            state = STEP(state, context, tile * CONFIG.block_n, UNMASKED_LEFT, CONFIG)
    if HAS_RIGHT_TILES:
        for tile in range(tiles.right_start, tiles.right_end):
            state = STEP(state, context, tile * CONFIG.block_n, UNMASKED_RIGHT, CONFIG)

    # One loop covers the sink tile and all three masked runs, by skipping the unmasked runs between them.
    num_left_tiles = tiles.diagonal_start - tiles.left_start
    num_right_tiles = tiles.right_end - tiles.right_start
    first_step = tiles.start if sink_tile is None else tiles.start - (sink_tile < tiles.start).to(tl.int32)
    for step in range(first_step, tiles.end - num_left_tiles - num_right_tiles):
        masked_tile = step + tl.where(step >= tiles.left_start, num_left_tiles, 0)
        masked_tile += tl.where(masked_tile >= tiles.right_start, num_right_tiles, 0)
        if sink_tile is not None:
            masked_tile = tl.where(step < tiles.start, sink_tile, masked_tile)
        state = STEP(state, context, masked_tile * CONFIG.block_n, MASKED, CONFIG)
    return state
