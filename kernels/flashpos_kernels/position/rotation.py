"""RoPE device functions: load the positions of a tile of tokens, compute or look up cos and sin, and rotate pairs.

A frequency is stored in 64-bit fixed point, as a fraction of a revolution (2π). Its wrapping product with a position is
the exact phase at any position, and the top 32 bits of the phase, read as a signed integer, are an angle in [−π, π).
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.memory.intrinsics import compute_cos_sin
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, load_channels, store_channels
from flashpos_kernels.runtime.plan import Buffer
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, next_power_of_two

# A sentinel position that makes its row NaN, to report errors that only the device can detect.
INVALID_POSITION = tl.constexpr(-(2**63))
_RADIANS_PER_UNIT = tl.constexpr(math.tau / 2**32)
# How much the two copies of a value in a full-width table differ: 0 if equal, by rounding, or by more than that.
_ROUNDING_MISMATCH, _LAYOUT_MISMATCH = tl.constexpr(1), tl.constexpr(2)


class Rotation(NamedTuple):
    """The host-side parameters of a RoPE, besides its frequencies or tables."""

    rotary_dim: int
    interleaved: bool  # True pairs channels (2i, 2i + 1), as in GPT-J. False pairs (i, i + rotary_dim / 2), as in NeoX.
    amplitude: float = 1.0  # Scales cos and sin, as YaRN's attention factor does.


class AngleSource(NamedTuple):
    """Where cos and sin come from: either `frequency_table`, or the tables `cos` and `sin`."""

    frequency_table: Buffer | None  # int64 [2, pairs]: each pair's fixed-point frequency, and its position axis.
    cos: TensorView | None
    sin: TensorView | None
    table_rows: UnspecializedInt | None
    cos_factor: float
    sin_factor: float  # Negated for the inverse rotation.
    layout_tolerance: float | None = None  # None unless the tables are full-width, with two copies of each value.


class ChannelLayout(NamedTuple):
    """A head has `num_pairs` rotated pairs, then `pass_dim` pass-through channels. Tiles pad each to a power of two."""

    num_pairs: int
    padded_pairs: int
    pass_dim: int
    padded_pass_dim: int
    interleaved: bool


class PositionView(NamedTuple):
    """A view of positions, [axes, batch, tokens]."""

    base: Buffer | None  # None if a token's position is its index.
    axis_stride: UnspecializedInt | None  # None unless there are several axes, as in M-RoPE.
    batch_stride: UnspecializedInt | None
    token_stride: UnspecializedInt | None


def get_layout_tolerance(dtype: torch.dtype) -> float:
    """Return the relative difference allowed between the two copies of a value in a full-width table of `dtype`.

    It is not 0, since the vectorized body and the scalar tail of one loop may round a cosine differently.
    """
    return 2 * max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)


def _make_table_view(table: Buffer | None) -> TensorView | None:
    if table is None:
        return None
    batch_stride, row_stride, column_stride = table.broadcast_strides(3)
    return TensorView(table, batch_stride, row_stride, 0, column_stride)


def make_angle_source(
    rotation: Rotation, frequency_table: Buffer | None, cos: Buffer | None, sin: Buffer | None, inverse: bool = False
) -> AngleSource:
    table_rows = UnspecializedInt(cos.shape[-2] if cos else 0)
    sin_factor = -rotation.amplitude if inverse else rotation.amplitude
    tolerance = get_layout_tolerance(cos.dtype) if cos and cos.shape[-1] == rotation.rotary_dim else None
    cos_view, sin_view = _make_table_view(cos), _make_table_view(sin)
    return AngleSource(frequency_table, cos_view, sin_view, table_rows, rotation.amplitude, sin_factor, tolerance)


def make_channel_layout(head_dim: int, rotation: Rotation | None) -> ChannelLayout:
    num_pairs = rotation.rotary_dim // 2 if rotation else 0
    pass_dim = int(head_dim) - 2 * num_pairs
    interleaved = bool(rotation and rotation.interleaved)
    return ChannelLayout(num_pairs, next_power_of_two(num_pairs), pass_dim, next_power_of_two(pass_dim), interleaved)


def make_position_view(positions: Buffer | None) -> PositionView:
    if positions is None:
        return PositionView(None, None, None, None)
    axis_stride, batch_stride, token_stride = map(UnspecializedInt, positions.broadcast_strides(3))
    has_axes = len(positions.shape) == 3
    return PositionView(positions, axis_stride if has_axes else None, batch_stride, token_stride)


@triton.jit
def load_positions(
    positions: PositionView,
    angles: AngleSource,
    batch_index: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Return int64 positions for `token` [..., 1]. The result is [..., 1], or [..., pairs] with several axes."""
    position = token.to(tl.int64)
    if positions.base is not None:
        batch_pointer = positions.base + batch_index.to(tl.int64) * positions.batch_stride
        pointers = batch_pointer + position * positions.token_stride
        if positions.axis_stride is not None:
            pair = tl.arange(0, CHANNELS.padded_pairs)
            axis = tl.load(angles.frequency_table + CHANNELS.num_pairs + pair, pair < CHANNELS.num_pairs, other=0)
            pointers += axis * positions.axis_stride
        position = tl.load(pointers, mask, other=0).to(tl.int64)
    return position


@triton.jit
def compute_phase_cos_sin(
    position: tl.tensor, frequency: tl.tensor, cos_factor: tl.tensor, sin_factor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the scaled cos and sin of `position` × the fixed-point `frequency`. cos is NaN at INVALID_POSITION."""
    phase = ((position * frequency) >> 32).to(tl.int32)
    cos, sin = compute_cos_sin(phase.to(tl.float32) * _RADIANS_PER_UNIT)
    return cos * tl.where(position != INVALID_POSITION, cos_factor, float("nan")), sin * sin_factor


@triton.jit
def _load_half_width_rows(
    table: TensorView, batch_index: tl.tensor, position: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Load rows of a table with one column for each pair, as fp32."""
    row_pointers = get_row_pointers(table, batch_index, position, 0)
    rows = load_channels(row_pointers, table.channel_stride, mask, 0, CHANNELS.num_pairs, CHANNELS.padded_pairs)
    return rows.to(tl.float32)


@triton.jit
def _load_column_copies(
    table: TensorView,
    batch_index: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return both copies of each value in rows of a full-width table, each fp32 [tokens, heads, pairs].

    Each row is one load: Triton 3.6 repeats a smaller load, and all arithmetic on it, in every thread that uses it.
    """
    WIDTH: tl.constexpr = CHANNELS.padded_pairs
    row_pointers = get_row_pointers(table, batch_index, position, 0)
    if INTERLEAVED:
        rows = load_channels(row_pointers, table.channel_stride, mask, 0, 2 * CHANNELS.num_pairs, 2 * WIDTH)
        copies = tl.reshape(rows, (rows.shape[0], rows.shape[1], WIDTH, 2))
    else:
        index = tl.arange(0, 2 * WIDTH)
        column = (index // WIDTH * CHANNELS.num_pairs + index % WIDTH).to(tl.int64)
        pointers = row_pointers + column * table.channel_stride
        rows = tl.load(pointers, mask & (index % WIDTH < CHANNELS.num_pairs), other=0)
        copies = tl.permute(tl.reshape(rows, (rows.shape[0], rows.shape[1], 2, WIDTH)), (0, 1, 3, 2))
    return tl.split(copies.to(tl.float32))


@triton.jit
def _load_rows_in_layout(
    angles: AngleSource,
    batch_index: tl.tensor,
    position: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """Read rows of full-width tables in one layout. Return cos, sin, and each row's worst mismatch between copies."""
    cos, cos_copy = _load_column_copies(angles.cos, batch_index, position, mask, CHANNELS, INTERLEAVED)
    sin, sin_copy = _load_column_copies(angles.sin, batch_index, position, mask, CHANNELS, INTERLEAVED)
    difference = tl.abs(cos - cos_copy) + tl.abs(sin - sin_copy)
    is_close = difference <= (tl.abs(cos) + tl.abs(sin)) * angles.layout_tolerance
    mismatch = tl.where(difference == 0, 0, tl.where(is_close, _ROUNDING_MISMATCH, _LAYOUT_MISMATCH))
    return cos, sin, tl.max(mismatch, 2, keep_dims=True)


@triton.jit
def _load_full_width_rows(
    angles: AngleSource, batch_index: tl.tensor, position: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    """Return cos and sin in the layout that each row matches best, and `mask` without the rows that match neither.

    A row that matches both layouts equally is read in the layout of the pairing.
    """
    cos, sin, mismatch = _load_rows_in_layout(angles, batch_index, position, mask, CHANNELS, CHANNELS.interleaved)
    other_cos, other_sin, other_mismatch = _load_rows_in_layout(
        angles, batch_index, position, mask, CHANNELS, not CHANNELS.interleaved
    )
    use_other = other_mismatch < mismatch
    matches_a_layout = tl.minimum(mismatch, other_mismatch) < _LAYOUT_MISMATCH
    return tl.where(use_other, other_cos, cos), tl.where(use_other, other_sin, sin), mask & matches_a_layout


@triton.jit
def load_cos_sin(
    angles: AngleSource, batch_index: tl.tensor, position: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return cos and sin, fp32 [..., pairs], for int64 `position`. cos is NaN for an invalid position or table row."""
    if angles.frequency_table is not None:
        pair = tl.arange(0, CHANNELS.padded_pairs)
        frequency = tl.load(angles.frequency_table + pair, pair < CHANNELS.num_pairs, other=0)
        cos, sin = compute_phase_cos_sin(position, frequency, angles.cos_factor, angles.sin_factor)
    elif angles.cos is not None and angles.sin is not None:
        is_valid = (position >= 0) & (position < angles.table_rows)
        if angles.layout_tolerance is None:
            cos = _load_half_width_rows(angles.cos, batch_index, position, is_valid, CHANNELS)
            sin = _load_half_width_rows(angles.sin, batch_index, position, is_valid, CHANNELS)
        else:
            cos, sin, is_valid = _load_full_width_rows(angles, batch_index, position, is_valid, CHANNELS)
        cos, sin = cos * tl.where(is_valid, angles.cos_factor, float("nan")), sin * angles.sin_factor
    return cos, sin


@triton.jit
def load_pairs(
    row_pointers: tl.tensor, channel_stride: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load the two channels of each pair, each fp32 [tokens, heads, pairs], from `row_pointers` [tokens, heads, 1]."""
    NUM_PAIRS: tl.constexpr = CHANNELS.num_pairs
    PADDED_PAIRS: tl.constexpr = CHANNELS.padded_pairs
    if CHANNELS.interleaved:
        # One contiguous load, since two loads with a stride of 2 would each be only 2 bytes wide.
        x = load_channels(row_pointers, channel_stride, mask, 0, 2 * NUM_PAIRS, 2 * PADDED_PAIRS)
        x0, x1 = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], PADDED_PAIRS, 2)))
    else:
        x0 = load_channels(row_pointers, channel_stride, mask, 0, NUM_PAIRS, PADDED_PAIRS)
        x1 = load_channels(row_pointers, channel_stride, mask, NUM_PAIRS, NUM_PAIRS, PADDED_PAIRS)
    return x0.to(tl.float32), x1.to(tl.float32)


@triton.jit
def store_pairs(
    row_pointers: tl.tensor,
    channel_stride: tl.tensor,
    mask: tl.tensor,
    x0: tl.tensor,
    x1: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Store pairs in the layout that `load_pairs` reads."""
    if CHANNELS.interleaved:
        x = tl.reshape(tl.join(x0, x1), (x0.shape[0], x0.shape[1], 2 * CHANNELS.padded_pairs))
        store_channels(row_pointers, channel_stride, mask, x, 0, 2 * CHANNELS.num_pairs)
    else:
        store_channels(row_pointers, channel_stride, mask, x0, 0, CHANNELS.num_pairs)
        store_channels(row_pointers, channel_stride, mask, x1, CHANNELS.num_pairs, CHANNELS.num_pairs)


@triton.jit
def rotate_pairs(x0: tl.tensor, x1: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return x0 * cos - x1 * sin, x0 * sin + x1 * cos
