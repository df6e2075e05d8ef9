"""Counts the tiles that the attention kernels visit and the bytes that they load, by instrumenting the interpreter.

Import this after `interpreter.use_interpreter()`.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from flashpos_kernels.attention import backward, forward, split_kv
from flashpos_kernels.runtime.triton_private import INTERPRETED

# For each kernel, the module and the name of the function that processes one tile.
_TILE_FUNCTIONS = {
    "forward": (forward, "attend_tile"),
    "decode": (split_kv, "attend_tile"),
    "query_gradient": (backward, "_accumulate_dq"),
    "key_gradient": (backward, "_accumulate_dk_dv"),
}
_INVERSE_GOLDEN_RATIO = 0.618


class TileVisit(NamedTuple):
    """One tile of the score matrix. The ranges of a boundary tile extend past the end of the sequence."""

    kernel: str
    sequence: int
    head: int  # In decode, the KV head.
    queries: range  # Query positions, on the same axis as `keys`.
    keys: range


@dataclass
class WorkCounts:
    visits: list[TileVisit] = field(default_factory=list)
    loads: list[tuple[int, int]] = field(default_factory=list)  # The first address and the byte count of each load.

    def count_tiles(self, kernel: str | None = None) -> int:
        """Count the tiles of `kernel`: "forward", "decode", "query_gradient", "key_gradient", or None for all."""
        return sum(kernel in (None, visit.kernel) for visit in self.visits)

    def count_bytes_read(self, *tensors: Tensor) -> int:
        """Count the bytes loaded from the storage of `tensors`, or from any address if no tensor is given."""
        storages = [x.untyped_storage() for x in tensors]
        spans = [range(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        return sum(size for address, size in self.loads if not spans or any(address in span for span in spans))


def _to_int(x: "tl.tensor | tl.constexpr") -> int:
    """Return the value of an interpreted scalar, a constexpr or a plain int."""
    return int(x.handle.data.item()) if hasattr(x, "handle") else int(getattr(x, "value", x))


def _describe_key_gradient_tile(context: tl.tuple, query_indices: range, block_m: int) -> TileVisit:
    """Describe a tile of the key gradient kernel, whose programs own `block_m` keys and iterate over queries."""
    key_tile, seqlen_info = context[0], context[2]
    position_offset = _to_int(seqlen_info.seqlen_k) - _to_int(seqlen_info.seqlen_q)
    queries = range(query_indices.start + position_offset, query_indices.stop + position_offset)
    kv_start = _to_int(key_tile.kv_start)
    keys = range(kv_start, kv_start + block_m)
    return TileVisit("key_gradient", _to_int(seqlen_info.cache_row), _to_int(key_tile.q.head), queries, keys)


def _describe_tile(kernel: str, context: tl.tuple, keys: range, head: int) -> TileVisit:
    """Describe a tile of a kernel whose programs own queries and iterate over keys."""
    query_tile, seqlen_info = context[0], context[1].sequence
    queries = range(_to_int(query_tile.min_position), _to_int(query_tile.max_position) + 1)
    return TileVisit(kernel, _to_int(seqlen_info.cache_row), head, queries, keys)


def _instrument_tile_functions(stack: contextlib.ExitStack, counts: WorkCounts, compute: bool) -> None:
    current_head = 0
    get_head_and_tile = forward.get_head_and_tile

    def record_head(*arguments: object) -> object:
        nonlocal current_head
        head_and_tile = get_head_and_tile(*arguments)
        current_head = _to_int(head_and_tile[0])
        return head_and_tile

    def wrap_tile_function(kernel: str, process_tile: Callable[..., object]) -> Callable[..., object]:
        def record_tile(
            state: object, context: tl.tuple, tile_start: tl.tensor, TILE_KIND: object, CONFIG: tl.constexpr
        ) -> object:
            indices = range(_to_int(tile_start), _to_int(tile_start) + _to_int(CONFIG.block_n))
            if kernel == "key_gradient":
                visit = _describe_key_gradient_tile(context, indices, _to_int(CONFIG.block_m))
            else:
                head = _to_int(context[1].k.head) if kernel == "decode" else current_head
                visit = _describe_tile(kernel, context, indices, head)
            counts.visits.append(visit)
            return process_tile(state, context, tile_start, TILE_KIND, CONFIG) if compute else state

        return record_tile

    for module in (forward, backward):
        stack.enter_context(patch.object(module, "get_head_and_tile", record_head))
    for kernel, (module, name) in _TILE_FUNCTIONS.items():
        stack.enter_context(patch.object(module, name, wrap_tile_function(kernel, getattr(module, name))))


def _instrument_loads(stack: contextlib.ExitStack, counts: WorkCounts) -> None:
    load = InterpreterBuilder.create_masked_load

    def record_load(
        builder: InterpreterBuilder, pointers: TensorHandle, mask: TensorHandle, *arguments: object, **options: object
    ) -> TensorHandle:
        values = load(builder, pointers, mask, *arguments, **options)
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            counts.loads.append((int(addresses[0]), addresses.size * values.data.itemsize))
        return values

    stack.enter_context(patch.object(InterpreterBuilder, "create_masked_load", record_load))


def _choose_sample(num_programs: int, sample_interval: int) -> list[int]:
    """Return about one program index in every `sample_interval`."""
    # A golden-ratio stride spreads the sample evenly over the grid, and being coprime to its size reaches every head.
    candidates = itertools.count(int(num_programs * _INVERSE_GOLDEN_RATIO))
    stride = next(candidate for candidate in candidates if math.gcd(candidate, num_programs) == 1)
    return [index * stride % num_programs for index in range(math.ceil(num_programs / sample_interval))]


def _sample_forward_programs(stack: contextlib.ExitStack, sample_interval: int) -> None:
    """Run only a sample of the forward kernel's programs. The others run in full, as their output is read."""
    run_grid, builder = GridExecutor.__call__, interpreter.interpreter_builder

    def run_sample(executor: GridExecutor, *arguments: object, **options: object) -> object:
        if executor.fn.__name__ != "forward_kernel":
            return run_grid(executor, *arguments, **options)
        num_programs = executor.grid[0]
        sample = _choose_sample(num_programs, sample_interval)

        def set_program_id(index: int, *_: int) -> None:
            builder.grid_dim, builder.grid_idx = (num_programs, 1, 1), (sample[index], 0, 0)

        executor.grid = (len(sample),)
        with patch.object(builder, "set_grid_idx", set_program_id):
            return run_grid(executor, *arguments, **options)

    stack.enter_context(patch.object(GridExecutor, "__call__", run_sample))


@contextlib.contextmanager
def count_work(*, compute: bool = False, sample_interval: int = 1) -> Iterator[WorkCounts]:
    """Yield the counts of the flashpos calls inside the block, which run the kernels on CPU tensors.

    Args:
        compute: If False, tiles are recorded but neither loaded nor multiplied. That is much faster, but the outputs
            are meaningless, so a backward pass needs the LSE of a forward pass that was computed.
        sample_interval: The forward kernel runs about one program in this many. Its counts are then a sample, which is
            comparable only with another sample of the same shape.

    Raises:
        RuntimeError: Triton is not in interpreter mode.
    """
    if not INTERPRETED:
        raise RuntimeError("count_work needs Triton's interpreter: call use_interpreter() before importing Triton")
    counts = WorkCounts()
    with contextlib.ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, FLASHPOS_BACKEND="triton"))
        _instrument_tile_functions(stack, counts, compute)
        _instrument_loads(stack, counts)
        if sample_interval > 1:
            _sample_forward_programs(stack, sample_interval)
        yield counts
