"""The sinusoidal encoding kernel: adds the encoding to embeddings in one pass, from RoPE's exact angles."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers
from flashpos_kernels.position.rotation import (
    AngleSource,
    PositionView,
    Rotation,
    load_cos_sin,
    load_positions,
    make_channel_layout,
    make_position_view,
)
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div, next_power_of_two

_TILE_ELEMENTS = 4096
_MAX_PAIRS_PER_TILE = 128


class SinusoidalTensors[T](NamedTuple):
    x: T  # [batch, tokens, dim]
    positions: T | None


class SinusoidalSettings(NamedTuple):
    base: float
    adds: bool = True  # If False, the encoding overwrites x.


@triton.jit
def sinusoidal_kernel(
    source: TensorView,
    destination: TensorView,
    frequency_table: tl.tensor,
    positions: PositionView,
    offset: tl.tensor,
    num_tokens: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write `source` plus the encoding to `destination`, for BLOCK_M tokens and `CHANNELS.num_pairs` (sin, cos) pairs.

    If `source` is None, write the encoding alone. `frequency_table` is padded to a multiple of the tile's pairs.
    """
    BLOCK_N: tl.constexpr = 2 * CHANNELS.num_pairs
    NUM_CHANNEL_TILES: tl.constexpr = (DIM + BLOCK_N - 1) // BLOCK_N
    num_token_tiles = (num_tokens + BLOCK_M - 1) // BLOCK_M
    program = tl.program_id(0)
    batch_index = program // NUM_CHANNEL_TILES // num_token_tiles
    token_start = program // NUM_CHANNEL_TILES % num_token_tiles * BLOCK_M
    token = (token_start + tl.arange(0, BLOCK_M))[:, None]
    first_pair = program % NUM_CHANNEL_TILES * CHANNELS.num_pairs
    channel = 2 * first_pair + tl.arange(0, BLOCK_N)
    mask = (token < num_tokens) & (channel < DIM)

    angles = AngleSource(frequency_table + first_pair, None, None, None, 1.0, 1.0)
    position = offset + load_positions(positions, angles, batch_index, token, token < num_tokens, CHANNELS)
    cos, sin = load_cos_sin(angles, batch_index, position, CHANNELS)
    encoding = tl.reshape(tl.join(sin, cos), (BLOCK_M, BLOCK_N))
    if source is not None:
        source_rows = get_row_pointers(source, batch_index, token, 0)
        encoding += tl.load(source_rows + channel.to(tl.int64) * source.channel_stride, mask).to(tl.float32)
    destination_rows = get_row_pointers(destination, batch_index, token, 0)
    tl.store(destination_rows + channel.to(tl.int64) * destination.channel_stride, encoding, mask)


def count_padded_pairs(dim: int) -> int:
    """Return the length to which `frequency_table` must be padded for `dim` channels."""
    return ceil_div(dim, 2 * _MAX_PAIRS_PER_TILE) * _MAX_PAIRS_PER_TILE


def _make_embedding_view(x: Buffer) -> TensorView:
    batch_stride, token_stride, channel_stride = x.broadcast_strides(3)
    return TensorView(x, batch_stride, token_stride, 0, channel_stride)


def _plan_encoding(plan: Plan, source: Buffer | None, destination: Buffer, positions: Buffer | None) -> None:
    """Launch the kernel. `source` and `destination` may be the same buffer."""
    batch_size, num_tokens, dim = *destination.shape[:2], int(destination.shape[2])
    block_n = 2 * min(next_power_of_two(ceil_div(dim, 2)), _MAX_PAIRS_PER_TILE)
    block_m = _TILE_ELEMENTS // block_n
    plan.launch(
        sinusoidal_kernel,
        batch_size * ceil_div(num_tokens, block_m) * ceil_div(dim, block_n),
        source and _make_embedding_view(source),
        _make_embedding_view(destination),
        plan.frequency_table,
        make_position_view(positions),
        plan.offset,
        UnspecializedInt(num_tokens),
        dim,
        block_m,
        make_channel_layout(block_n, Rotation(block_n, interleaved=True)),
    )


def plan_sinusoidal(plan: Plan, tensors: SinusoidalTensors[Buffer], settings: SinusoidalSettings) -> tuple[Buffer]:
    out = plan.allocate_output(tensors.x.shape, tensors.x.dtype)
    _plan_encoding(plan, tensors.x, out, tensors.positions)
    return (out,)


def plan_sinusoidal_in_place(plan: Plan, tensors: SinusoidalTensors[Buffer], settings: SinusoidalSettings) -> tuple[()]:
    _plan_encoding(plan, tensors.x if settings.adds else None, tensors.x, tensors.positions)
    return ()
