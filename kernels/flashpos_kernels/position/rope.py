"""The RoPE kernel: rotates Q and K in one launch, in place or out of place. Backward negates the angles."""

from dataclasses import replace
from typing import Any, NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, load_channels, make_view, store_channels
from flashpos_kernels.position.rotation import (
    AngleSource,
    PositionView,
    Rotation,
    load_cos_sin,
    load_pairs,
    load_positions,
    make_angle_source,
    make_channel_layout,
    make_position_view,
    rotate_pairs,
    store_pairs,
)
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div
from flashpos_kernels.runtime.tile_table import get_tile_config

# The tile table's `block_m` counts rows of this many channels. Other widths keep the number of elements in a tile.
_REFERENCE_HEAD_DIM = 128


class QkTensors[T](NamedTuple):
    q: T
    k: T | None


class AngleTensors[T](NamedTuple):
    """The caller's cos and sin tables and positions. Without `query_positions`, Q takes the last of K's positions."""

    cos: T | None = None
    sin: T | None = None
    positions: T | None = None
    query_positions: T | None = None


class RopeSettings(NamedTuple):
    inverse: bool = False
    # Liger's convention: [batch, heads, tokens, dim], and only the first rotary_dim / 2 columns of the tables are read.
    heads_first: bool = False


class RopeOperand(NamedTuple):
    """The kernel's arguments for one of Q and K."""

    source: TensorView
    destination: TensorView | None  # None for an in-place rotation.
    positions: PositionView
    first_position_index: UnspecializedInt  # The index into `positions` of token 0.
    num_tokens: UnspecializedInt
    num_head_tiles: int


class _TileShape(NamedTuple):
    tokens: int
    heads: int


class RopeLaunch(NamedTuple):
    """A launch of the RoPE kernel. Another kernel may fuse it instead, by calling `run_rope_program`."""

    num_programs: int
    arguments: tuple[object, ...]
    options: dict[str, Any]


NO_ROPE_LAUNCH = RopeLaunch(0, (None,) * 8, {})


@triton.jit
def _rotate_tile(
    tile_index: tl.tensor,
    operand: RopeOperand,
    angles: AngleSource,
    offset: tl.tensor,
    TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Rotate one [tokens, heads, channels] tile. `tile_index` enumerates (batch, token tile, head tile)."""
    num_token_tiles = (operand.num_tokens + TILE.tokens - 1) // TILE.tokens
    batch_index = tile_index // operand.num_head_tiles // num_token_tiles
    token_start = tile_index // operand.num_head_tiles % num_token_tiles * TILE.tokens
    token = (token_start + tl.arange(0, TILE.tokens))[:, None, None]
    head_start = tile_index % operand.num_head_tiles * TILE.heads
    head = (head_start + tl.arange(0, TILE.heads))[None, :, None]
    mask = token < operand.num_tokens

    source_rows = get_row_pointers(operand.source, batch_index, token, head)
    x0, x1 = load_pairs(source_rows, operand.source.channel_stride, mask, CHANNELS)
    position_index = operand.first_position_index + token
    position = offset + load_positions(operand.positions, angles, batch_index, position_index, mask, CHANNELS)
    if angles.frequency_table is None and angles.layout_tolerance is None:
        # Half-width rows are loaded for every head: one row shared among the threads would be read 2 bytes at a time.
        # Full-width rows are loaded once for each token, since checking their layout costs more than the narrow loads.
        position = tl.broadcast_to(position, source_rows.shape)
    cos, sin = load_cos_sin(angles, batch_index, position, CHANNELS)
    x0, x1 = rotate_pairs(x0, x1, cos, sin)

    if operand.destination is None:
        store_pairs(source_rows, operand.source.channel_stride, mask, x0, x1, CHANNELS)
    else:
        destination_rows = get_row_pointers(operand.destination, batch_index, token, head)
        store_pairs(destination_rows, operand.destination.channel_stride, mask, x0, x1, CHANNELS)
        if CHANNELS.pass_dim > 0:
            ROTARY_DIM: tl.constexpr = 2 * CHANNELS.num_pairs
            PASS_DIM: tl.constexpr = CHANNELS.pass_dim
            x_pass = load_channels(
                source_rows, operand.source.channel_stride, mask, ROTARY_DIM, PASS_DIM, CHANNELS.padded_pass_dim
            )
            store_channels(destination_rows, operand.destination.channel_stride, mask, x_pass, ROTARY_DIM, PASS_DIM)


@triton.jit
def run_rope_program(
    program: tl.tensor,
    q: RopeOperand,
    k: RopeOperand,
    angles: AngleSource,
    offset: tl.tensor,
    num_q_programs: tl.tensor,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Rotate a tile of Q in the first `num_q_programs` programs, and a tile of K in the others."""
    if program < num_q_programs:
        _rotate_tile(program, q, angles, offset, Q_TILE, CHANNELS)
    elif K_TILE is not None:
        _rotate_tile(program - num_q_programs, k, angles, offset, K_TILE, CHANNELS)


@triton.jit
def rope_kernel(
    q: RopeOperand,
    k: RopeOperand,
    angles: AngleSource,
    offset: tl.tensor,
    num_q_programs: tl.tensor,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    q, k, angles = q, k, angles  # See "Nested tuples" in tensor_view.py.
    run_rope_program(tl.program_id(0), q, k, angles, offset, num_q_programs, Q_TILE, K_TILE, CHANNELS)


def _make_operand(
    source: Buffer, destination: Buffer | None, positions: Buffer | None, first_position_index: int, rows_per_tile: int
) -> tuple[RopeOperand, _TileShape, int]:
    """Return the kernel argument, the tile shape and the number of programs for one of Q and K."""
    batch_size, num_tokens, num_heads = (1, *source.shape)[-4], source.shape[-3], int(source.shape[-2])
    # The largest power of two that divides num_heads, so that no thread is idle with 12 or 28 heads.
    heads_per_tile = min(num_heads & -num_heads or 1, rows_per_tile)
    tile_shape = _TileShape(rows_per_tile // heads_per_tile, heads_per_tile)
    position_view = make_position_view(positions)
    operand = RopeOperand(
        make_view(source),
        destination and make_view(destination),
        position_view,
        UnspecializedInt(first_position_index),
        UnspecializedInt(num_tokens),
        num_heads // heads_per_tile,
    )
    return operand, tile_shape, batch_size * ceil_div(num_tokens, tile_shape.tokens) * operand.num_head_tiles


def make_rope_launch(
    plan: Plan,
    sources: QkTensors,
    destinations: QkTensors,
    angle_tensors: AngleTensors[Buffer],
    rotation: Rotation,
    inverse: bool = False,
) -> RopeLaunch:
    """Build the launch that rotates `sources` into `destinations`, or in place where a destination is None."""
    q, k = sources
    cos, sin, positions, query_positions = angle_tensors
    channels = make_channel_layout(q.shape[-1], rotation)
    tile_width = max(2 * channels.padded_pairs, channels.padded_pass_dim if destinations.q else 0)
    tile_config = get_tile_config(plan.target.arch, "rope", q.dtype, _REFERENCE_HEAD_DIM)
    rows_per_tile = max(tile_config.block_m * _REFERENCE_HEAD_DIM // tile_width, 1)

    first_query_index = k.shape[-3] - q.shape[-3] if k and not query_positions else 0
    q_operand, q_tile, num_q_programs = _make_operand(
        q, destinations.q, query_positions or positions, first_query_index, rows_per_tile
    )
    k_operand, k_tile, num_k_programs = (
        _make_operand(k, destinations.k, positions, 0, rows_per_tile) if k else (None, None, 0)
    )
    angles = make_angle_source(rotation, plan.frequency_table, cos, sin, inverse)
    arguments = q_operand, k_operand, angles, plan.offset, UnspecializedInt(num_q_programs), q_tile, k_tile, channels
    # Without maxnreg, ptxas saves registers by issuing half of the loads after the sines, which doubles the latency.
    options = {"num_warps": tile_config.num_warps, "maxnreg": min(128, 2048 // tile_config.num_warps)}
    return RopeLaunch(num_q_programs + num_k_programs, arguments, options)


def plan_rope_launch(plan: Plan, rope_launch: RopeLaunch) -> None:
    plan.launch(rope_kernel, rope_launch.num_programs, *rope_launch.arguments, **rope_launch.options)


def _transpose_if(condition: bool, tensors: QkTensors) -> QkTensors:
    """Swap the token and head dimensions of Q and K if `condition` is True."""
    return QkTensors._make(x and x.transpose() for x in tensors) if condition else tensors


def plan_rope(
    plan: Plan, qk: QkTensors[Buffer], angle_tensors: AngleTensors[Buffer], settings: RopeSettings, rotation: Rotation
) -> QkTensors:
    """Plan an out-of-place rotation, and return the rotated Q and K."""
    if settings.heads_first:
        num_pairs = rotation.rotary_dim // 2
        cos, sin = (table and replace(table, shape=(*table.shape[:-1], num_pairs)) for table in angle_tensors[:2])
        angle_tensors = angle_tensors._replace(cos=cos, sin=sin)
    sources = _transpose_if(settings.heads_first, qk)
    outputs: QkTensors = QkTensors._make(x and plan.allocate_output(x.shape, x.dtype) for x in sources)
    plan_rope_launch(plan, make_rope_launch(plan, sources, outputs, angle_tensors, rotation, settings.inverse))
    return _transpose_if(settings.heads_first, outputs)


def plan_rope_in_place(
    plan: Plan, qk: QkTensors[Buffer], angle_tensors: AngleTensors[Buffer], settings: RopeSettings, rotation: Rotation
) -> tuple[()]:
    plan_rope_launch(plan, make_rope_launch(plan, qk, QkTensors(None, None), angle_tensors, rotation, settings.inverse))
    return ()
