"""The mapping from program ID to (head, tile): longest processing time first, with heads grouped for L2 reuse."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.runtime.plan import Buffer
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, call_symbolic

# Heads whose K and V together fit in this much of the L2 cache form a section, and run concurrently.
_L2_BUDGET_BYTES = 24 << 20


class TileSchedule(NamedTuple):
    """The arguments of `map_program_to_tile`."""

    num_tiles: UnspecializedInt  # Tiles per head, over the whole batch.
    heads_per_section: UnspecializedInt
    group_size: UnspecializedInt  # Query heads per KV head.


def make_tile_schedule(
    num_tiles: int, num_heads: int, group_size: int, k: Buffer, v: Buffer, heads_per_kv: int
) -> TileSchedule:
    """Return the schedule of a grid of `num_heads` × `num_tiles` programs.

    `k` and `v` are the tensors that the mainloop reads, and `heads_per_kv` heads of the grid share each of their heads.
    """
    bytes_per_kv_head = k.shape[-3] * (k.shape[-1] + v.shape[-1]) * k.dtype.itemsize
    num_kv_heads = num_heads // heads_per_kv
    max_kv_heads_in_l2 = call_symbolic(min, _L2_BUDGET_BYTES // max(bytes_per_kv_head, 1), num_kv_heads)
    heads_per_section = call_symbolic(_find_largest_divisor, num_kv_heads, max_kv_heads_in_l2) * heads_per_kv
    return TileSchedule(UnspecializedInt(num_tiles), UnspecializedInt(heads_per_section), UnspecializedInt(group_size))


@functools.cache
def _find_largest_divisor(dividend: int, max_divisor: int) -> int:
    """Return the largest divisor of `dividend` that is at most `max_divisor`, or 1 if there is none."""
    return max((divisor for divisor in range(1, max_divisor + 1) if dividend % divisor == 0), default=1)


@triton.jit
def map_program_to_tile(
    program: tl.tensor, num_programs: tl.tensor, schedule: TileSchedule, LAST_TILE_FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the head and the tile index of `program`, with the longest work first to shorten the grid's tail.

    The last heads have the smallest ALiBi slopes and prune least. Under a causal mask, the last query tiles and the
    first key tiles have the most iterations.
    """
    reversed_program = num_programs - 1 - program
    section = reversed_program // (schedule.heads_per_section * schedule.num_tiles)
    head = section * schedule.heads_per_section + reversed_program % schedule.heads_per_section
    tile_index = reversed_program // schedule.heads_per_section % schedule.num_tiles
    return head, tile_index if LAST_TILE_FIRST else schedule.num_tiles - 1 - tile_index


@triton.jit
def get_head_and_tile(schedule: TileSchedule, LAST_TILE_FIRST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the head and the tile index of the current program."""
    return map_program_to_tile(tl.program_id(0), tl.num_programs(0), schedule, LAST_TILE_FIRST)
