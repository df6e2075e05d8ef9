"""RoPE on Q in shared memory, which saves writing the rotated Q to global memory and reading it back."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from flashpos_kernels.attention.sm90.config import QueryRopeParams, StridedTable
from flashpos_kernels.attention.sm90.pipeline import (
    WARPGROUP_ROWS,
    SharedMemory,
    load_field,
    sync_threads,
)
from flashpos_kernels.position.rotation import compute_phase_cos_sin, rotate_pairs


@gluon.jit
def rotate_queries(
    q: SharedMemory,
    work_tile: gl.tuple,
    rope_params: QueryRopeParams,
    positions: StridedTable,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Rotate all channels of this warpgroup's Q tile in place. The layouts keep each pair in one thread."""
    NUM_PAIRS: gl.constexpr = CONFIG.padded_head_dim // 2
    LANES_PER_ROW: gl.constexpr = NUM_PAIRS // 8
    ROWS_PER_WARP: gl.constexpr = 32 // LANES_PER_ROW
    VECTOR_SIZE: gl.constexpr = 16 if CONFIG.interleaved else 8
    PAIR_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [ROWS_PER_WARP, LANES_PER_ROW], [4, 1], [1, 0])
    CHANNEL_LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR_SIZE], [ROWS_PER_WARP, LANES_PER_ROW], [4, 1], [1, 0])

    # Without this, the compiler hoists `row` and `frequency` out of the work tile loop and keeps them in registers.
    opaque_zero = gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
    row = opaque_zero + WARPGROUP * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, PAIR_LAYOUT))
    position = (rope_params.first_index + load_field(work_tile, "offset_q") + row).to(gl.int64)
    if positions.base is not None:
        positions_row = positions.base + load_field(work_tile, "batch_index").to(gl.int64) * positions.batch_stride
        position_pointers = positions_row + position * positions.stride
        position = gl.load(position_pointers, row < load_field(work_tile, "num_valid_rows"), other=0)
    pair_index = opaque_zero * 16 + gl.arange(0, NUM_PAIRS, gl.SliceLayout(0, PAIR_LAYOUT))
    frequency = gl.load(rope_params.frequency_table + pair_index)
    cos, sin = compute_phase_cos_sin(
        (rope_params.offset + position)[:, None], frequency[None, :], rope_params.amplitude, rope_params.amplitude
    )

    tile = q.load(CHANNEL_LAYOUT)
    if CONFIG.interleaved:
        x1, x2 = gl.split(gl.reshape(tile, [WARPGROUP_ROWS, NUM_PAIRS, 2]))
    else:
        x1, x2 = gl.split(gl.permute(gl.reshape(tile, [WARPGROUP_ROWS, 2, NUM_PAIRS]), [0, 2, 1]))
    x1 = gl.convert_layout(x1, PAIR_LAYOUT).to(gl.float32)
    x2 = gl.convert_layout(x2, PAIR_LAYOUT).to(gl.float32)
    x1, x2 = rotate_pairs(x1, x2, cos, sin)
    rotated = gl.join(x1.to(q.dtype), x2.to(q.dtype))
    if not CONFIG.interleaved:
        rotated = gl.permute(rotated, [0, 2, 1])
    q.store(gl.reshape(rotated, [WARPGROUP_ROWS, CONFIG.padded_head_dim]))
    fence_async_shared()
    sync_threads()
