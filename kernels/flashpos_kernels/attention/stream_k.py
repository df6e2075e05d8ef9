"""Stream-K partitioning: an equal amount of work for each of a fixed number of programs, whatever the sequence lengths.

The work is a list of items, each with `tiles_per_item` work tiles of equal size: for example, a sequence and its KV
heads. Sizes are in chunks of keys. All work tiles are concatenated and cut into equal partitions, so a program may
process splits of several work tiles, and a work tile may be split among consecutive programs. Each program computes its
own partition from the lengths on the device.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.memory.intrinsics import make_warp_uniform
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt

_ITEMS_PER_SCAN = tl.constexpr(512)
IDLE = tl.constexpr(-1)  # The result of `iterate_splits` in a program whose partition is empty.


class StreamKPartition(NamedTuple):
    """The shape of the work list."""

    num_items: UnspecializedInt | None  # None for a single item. The grid is then a multiple of `tiles_per_item`.
    tiles_per_item: UnspecializedInt


class KvSplit(NamedTuple):
    """The part of one work tile that one program processes."""

    work_tile: tl.tensor  # item * tiles_per_item + index within the item
    start: tl.tensor  # The chunks [start, end), relative to the work tile.
    end: tl.tensor
    split_index: tl.tensor  # A split with split_index >= num_splits is empty and must write nothing.
    num_splits: tl.tensor
    first_program: tl.tensor  # The program of split 0. It is unique among the work tiles with num_splits > 1.
    is_last: tl.tensor  # Whether this is the program's last split.


@triton.jit
def _compute_item_sizes(
    COUNT_CHUNKS: tl.constexpr,
    context: tl.tuple,
    partition: StreamKPartition,
    first_item: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Return the number of chunks in each of _ITEMS_PER_SCAN items from `first_item`, and 0 past the last item."""
    item = first_item + tl.arange(0, _ITEMS_PER_SCAN)
    num_items: tl.tensor = partition.num_items
    in_bounds = item < num_items
    chunks_per_tile = COUNT_CHUNKS(context, tl.minimum(item, num_items - 1), CONFIG)
    return tl.where(in_bounds, chunks_per_tile * partition.tiles_per_item, 0)


@triton.jit
def _locate_partition(
    COUNT_CHUNKS: tl.constexpr, context: tl.tuple, partition: StreamKPartition, CONFIG: tl.constexpr
) -> tl.tuple:
    """Return (chunks per program, this program's end chunk, its first item, that item's first chunk)."""
    item_sizes = tl.zeros((_ITEMS_PER_SCAN,), tl.int32)
    total_chunks = tl.program_id(0) * 0
    # Scan backward, so that `item_sizes` ends up holding the first items. Usually there are no others.
    num_scans = (partition.num_items + _ITEMS_PER_SCAN - 1) // _ITEMS_PER_SCAN
    for remaining_scans in tl.range(num_scans, 0, -1, num_stages=1):
        first_item = (remaining_scans - 1) * _ITEMS_PER_SCAN
        item_sizes = _compute_item_sizes(COUNT_CHUNKS, context, partition, first_item, CONFIG)
        total_chunks += tl.sum(item_sizes)
    chunks_per_program = tl.maximum((total_chunks + tl.num_programs(0) - 1) // tl.num_programs(0), 1)
    start_chunk = tl.program_id(0) * chunks_per_program

    # Skip the items that end at or before `start_chunk`.
    item, item_start, num_scanned = total_chunks * 0, total_chunks * 0, total_chunks * 0
    while (item == num_scanned) & (start_chunk < total_chunks):
        if num_scanned > 0:
            item_sizes = _compute_item_sizes(COUNT_CHUNKS, context, partition, num_scanned, CONFIG)
        is_skipped = item_start + tl.cumsum(item_sizes, 0) <= start_chunk
        item += tl.sum(is_skipped.to(tl.int32))
        item_start += tl.sum(tl.where(is_skipped, item_sizes, 0))
        num_scanned += _ITEMS_PER_SCAN
    return (
        make_warp_uniform(chunks_per_program),
        make_warp_uniform(tl.minimum(start_chunk + chunks_per_program, total_chunks)),
        make_warp_uniform(item),
        make_warp_uniform(item_start),
    )


@triton.jit
def iterate_splits(
    COUNT_CHUNKS: tl.constexpr,
    PROCESS_SPLIT: tl.constexpr,
    context: tl.tuple,
    partition: StreamKPartition,
    SPECIALIZATION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Call `PROCESS_SPLIT(context, split, SPECIALIZATION, CONFIG)` for each split in this program's partition.

    Return the int32 result of the last call, or IDLE if there was none. `COUNT_CHUNKS(context, item, CONFIG)` returns
    the size of one work tile of `item`, a scalar or a vector. It is at least 1, except for unused items at the end.
    """
    program = tl.program_id(0)
    if partition.num_items is None:
        # This path has no search and no branch, so the program's first loads do not depend on the sequence length.
        programs_per_tile = tl.num_programs(0) // partition.tiles_per_item
        num_chunks = COUNT_CHUNKS(context, program * 0, CONFIG)
        chunks_per_program = (num_chunks + programs_per_tile - 1) // programs_per_tile
        split_index = program % programs_per_tile
        num_splits = (num_chunks + chunks_per_program - 1) // chunks_per_program
        split = KvSplit(
            program // programs_per_tile,  # work_tile
            split_index * chunks_per_program,
            (split_index + 1) * chunks_per_program,
            split_index,
            num_splits,
            program - split_index,  # first_program
            program >= 0,  # is_last, always True
        )
        return PROCESS_SPLIT(context, split, SPECIALIZATION, CONFIG)
    else:
        chunks_per_program, end_chunk, item, item_start = _locate_partition(COUNT_CHUNKS, context, partition, CONFIG)
        split_start = program * chunks_per_program
        result = program * 0 + IDLE
        while split_start < end_chunk:
            num_chunks = COUNT_CHUNKS(context, item, CONFIG)
            tile_in_item = (split_start - item_start) // num_chunks
            tile_start = item_start + tile_in_item * num_chunks
            split_end = tl.minimum(end_chunk, tile_start + num_chunks)
            first_program = tile_start // chunks_per_program
            last_program = (tile_start + num_chunks - 1) // chunks_per_program
            num_splits = last_program - first_program + 1
            split = KvSplit(
                item * partition.tiles_per_item + tile_in_item,  # work_tile
                split_start - tile_start,
                split_end - tile_start,
                program - first_program,  # split_index
                num_splits,
                first_program,
                split_end == end_chunk,  # is_last
            )
            result = PROCESS_SPLIT(context, split, SPECIALIZATION, CONFIG)
            is_item_done = split_end == item_start + num_chunks * partition.tiles_per_item
            split_start = split_end
            item += is_item_done.to(tl.int32)
            item_start = tl.where(is_item_done, split_end, item_start)
        return result
