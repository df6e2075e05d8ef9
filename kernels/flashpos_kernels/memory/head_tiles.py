"""Head tiles: tiles that span the head dimension, with their loads, stores and matmuls.

Triton's tiles have power-of-two sizes, and padding a head_dim of 80, 96 or 192 would waste a quarter or more of each
matmul. So a head tile is a tuple of a main part and an optional tail part, each [rows, a power of two].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.memory.intrinsics import decode_e4m3
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, load_channels, store_channels
from flashpos_kernels.runtime.symbolic_int import next_power_of_two

_MIN_PART_WIDTH = 16  # The smallest dimension that tl.dot accepts.


class HeadShape(NamedTuple):
    """How a head dimension `dim` is split into power-of-two parts."""

    dim: int
    width: int  # Of the main part.
    tail_width: int  # Of the tail part, or 0 if there is none.


def make_head_shape(head_dim: int) -> HeadShape:
    """Split `head_dim` in two if that needs less padding than one part does, as in 96 = 64 + 32."""
    head_dim = int(head_dim)
    padded_dim = max(next_power_of_two(head_dim), _MIN_PART_WIDTH)
    main_width = padded_dim // 2
    tail_width = max(next_power_of_two(head_dim - main_width), _MIN_PART_WIDTH)
    if tail_width < main_width:
        return HeadShape(head_dim, main_width, tail_width)
    return HeadShape(head_dim, padded_dim, 0)


def get_main_width(head_dim: int) -> int:
    return make_head_shape(head_dim).width


@triton.jit
def load_head(
    row_pointers: tl.tensor, channel_stride: tl.tensor, mask: tl.tensor, preloaded_main: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Load a head tile from `row_pointers` [rows, 1], with zeros where `mask` is False.

    `preloaded_main` is the main part if TMA has loaded it already, and otherwise None.
    """
    MAIN_CHANNELS: tl.constexpr = HEAD.width if HEAD.tail_width > 0 else HEAD.dim
    if preloaded_main is None:
        main = load_channels(row_pointers, channel_stride, mask, 0, MAIN_CHANNELS, HEAD.width)
    else:
        main = preloaded_main
    if HEAD.tail_width > 0:
        tail = load_channels(row_pointers, channel_stride, mask, HEAD.width, HEAD.dim - HEAD.width, HEAD.tail_width)
        return main, tail
    else:
        return (main,)


@triton.jit
def load_rows(
    view: TensorView, batch_index: tl.tensor, token: tl.tensor, head: tl.tensor, mask: tl.tensor, HEAD: tl.constexpr
) -> tl.tuple:
    """Load a head tile with one row for each element of `token`. `head` is a scalar, or has one index for each row."""
    row_pointers = get_row_pointers(view, batch_index, token, head)[:, None]
    return load_head(row_pointers, view.channel_stride, mask[:, None], None, HEAD)


@triton.jit
def store_head(
    row_pointers: tl.tensor, channel_stride: tl.tensor, mask: tl.tensor, tile: tl.tuple, HEAD: tl.constexpr
) -> None:
    """Store a head tile to `row_pointers` [rows], where `mask` [rows] is True."""
    for i in tl.static_range(len(tile)):
        store_channels(
            row_pointers[:, None], channel_stride, mask[:, None], tile[i], i * HEAD.width, HEAD.dim - i * HEAD.width
        )


@triton.jit
def make_zero_accumulator(BLOCK_M: tl.constexpr, HEAD: tl.constexpr) -> tl.tuple:
    if HEAD.tail_width > 0:
        return tl.full((BLOCK_M, HEAD.width), 0, tl.float32), tl.full((BLOCK_M, HEAD.tail_width), 0, tl.float32)
    else:
        return (tl.full((BLOCK_M, HEAD.width), 0, tl.float32),)


@triton.jit
def dequantize_tile(tile: tl.tuple, scales: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tuple:
    """Convert a tile of fp8 bits to DTYPE, and return any other tile unchanged. `scales` is None or [rows]."""
    if scales is not None:
        return [(decode_e4m3(part, CONFIG.native_fp8).to(tl.float32) * scales[:, None]).to(DTYPE) for part in tile]
    elif tile[0].dtype == tl.uint8:
        return [decode_e4m3(part, CONFIG.native_fp8).to(DTYPE) for part in tile]
    else:
        return tile


@triton.jit
def scale_rows(tile: tl.tuple, factor: tl.tensor, mask: tl.tensor, fill_value: tl.tensor) -> tl.tuple:
    """Return `tile * factor` in the rows where `mask` is True, and `fill_value` in the others."""
    return [tl.where(mask[:, None], part * factor, fill_value) for part in tile]


@triton.jit
def compute_row_dots(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """Return the fp32 dot product of each row of `left` with the same row of `right`."""
    dots = tl.sum(left[0].to(tl.float32) * right[0].to(tl.float32), 1)
    if len(left) > 1:
        dots += tl.sum(left[1].to(tl.float32) * right[1].to(tl.float32), 1)
    return dots


@triton.jit
def matmul_transposed(left: tl.tuple, right: tl.tuple, CONFIG: tl.constexpr) -> tl.tensor:
    """Return `left @ right.T` for two head tiles, as in QK^T."""
    acc = tl.dot(left[0], right[0].T, input_precision=CONFIG.precision)
    if len(left) > 1:
        acc = tl.dot(left[1], right[1].T, acc, input_precision=CONFIG.precision)
    return acc


@triton.jit
def accumulate_matmul(acc: tl.tuple, probs: tl.tensor, tile: tl.tuple, CONFIG: tl.constexpr) -> tl.tuple:
    """Return `acc + probs @ tile` for head tiles `acc` and `tile`, as in PV. `probs` is cast to the tile's dtype."""
    probs = probs.to(tile[0].dtype)
    main = tl.dot(probs, tile[0], acc[0], input_precision=CONFIG.precision)
    if len(tile) > 1:
        tail = tl.dot(probs, tile[1], acc[1], input_precision=CONFIG.precision)
        return main, tail
    else:
        return (main,)
