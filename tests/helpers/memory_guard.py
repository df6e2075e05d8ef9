"""Detects out-of-bounds accesses and data races between programs in Triton's interpreter.

The interpreter alone misses both: it reads any address, and it runs programs one after another, each as one thread.
"""

import contextlib
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, interpreter_builder

READ, WRITE, ATOMIC = "read", "write", "atomic"


class _Access(NamedTuple):
    addresses: np.ndarray
    kind: str
    program: int
    epoch: int  # The number of barriers that its program had passed.
    clock: dict[int, int]  # A vector clock: for each other program, how many of its epochs happen before this access.


def _merge_clocks(clock, other):
    if not other:
        return clock
    return clock | {program: max(epoch, clock.get(program, 0)) for program, epoch in other.items()}


class _HappensBefore:
    """Records the accesses of one launch with their happens-before order in the GPU's memory model.

    One thread executes an atomic. So a release publishes only what its program did before the last barrier, and an
    acquire takes effect only from the next barrier on. A relaxed atomic preserves what earlier atomics released.
    """

    def __init__(self):
        self.accesses = []
        self._released_clocks = {}  # By the address of the atomic.
        self._program = None

    def _sync_program(self):
        """Reset the state of the program if the interpreter has started the next one."""
        if (program := interpreter_builder.grid_idx[0]) != self._program:
            self._program, self._epoch, self._clock, self._acquired_clock = program, 0, {}, {}

    def record_barrier(self):
        self._sync_program()
        self._epoch += 1
        self._clock = _merge_clocks(self._clock, self._acquired_clock)
        self._acquired_clock = {}

    def record_access(self, addresses, kind, is_acquire=False, is_release=False):
        self._sync_program()
        # A release itself happens before whatever acquires it, so it belongs to the epoch that it publishes.
        epoch = self._epoch - 1 if is_release else self._epoch
        self.accesses.append(_Access(addresses, kind, self._program, epoch, self._clock))
        if not (is_acquire or is_release):
            return
        for address in addresses.tolist():
            released_clock = self._released_clocks.get(address, {})
            if is_acquire:
                self._acquired_clock = _merge_clocks(self._acquired_clock, released_clock)
            if is_release:
                own_clock = self._clock | {self._program: self._epoch}
                self._released_clocks[address] = _merge_clocks(released_clock, own_clock)


def _find_conflicts(accesses):
    """Yield each (earlier, later) pair of accesses by two programs to one address, of which at least one writes it."""
    # One element for each address of each access.
    addresses = np.concatenate([access.addresses for access in accesses])
    access_indices = np.repeat(np.arange(len(accesses)), [len(access.addresses) for access in accesses])
    is_write = np.array([access.kind != READ for access in accesses])[access_indices]
    writes = np.flatnonzero(is_write)
    writes = writes[np.argsort(addresses[writes])]

    # Join each element with the range of `writes` that has its address.
    start, end = (np.searchsorted(addresses[writes], addresses, side) for side in ("left", "right"))
    write_counts = end - start
    write_positions = np.arange(write_counts.sum()) + np.repeat(end - write_counts.cumsum(), write_counts)
    accessors, writers = np.repeat(access_indices, write_counts), access_indices[writes[write_positions]]

    programs = np.array([access.program for access in accesses])
    pair_codes = np.minimum(accessors, writers) * len(accesses) + np.maximum(accessors, writers)
    for pair_code in np.unique(pair_codes[programs[accessors] != programs[writers]]).tolist():
        earlier, later = divmod(pair_code, len(accesses))
        yield accesses[earlier], accesses[later]


def _assert_no_races(kernel_name, accesses):
    for earlier, later in _find_conflicts(accesses):
        is_ordered = earlier.epoch < later.clock.get(earlier.program, -1)
        assert is_ordered or earlier.kind == later.kind == ATOMIC, (
            f"{kernel_name} has a race between the {earlier.kind} in program {earlier.program} "
            f"and the {later.kind} in program {later.program}"
        )


def _get_address_ranges(argument):
    """Return the first and last element address of each tensor in nested tuples."""
    if isinstance(argument, tuple):
        return [address_range for item in argument for address_range in _get_address_ranges(item)]
    if not isinstance(argument, torch.Tensor) or not argument.numel():
        return []
    last_offset = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True))
    return [(argument.data_ptr(), argument.data_ptr() + last_offset * argument.itemsize)]


@contextlib.contextmanager
def guard_memory_accesses(check_races=True):
    """Assert that every access inside the block lies within one of its launch's tensors.

    With `check_races`, also assert that a program accesses what another one writes only if a release and an acquire,
    each with its barrier, order the two accesses.
    """
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    atomic, barrier = InterpreterBuilder.create_atomic_rmw, InterpreterBuilder.create_barrier
    run_grid = GridExecutor.__call__
    address_ranges, order = [], _HappensBefore()

    def check_access(pointers, mask, kind, **semantics):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            lowest, highest = addresses.min(), addresses.max()
            is_in_bounds = any(first <= lowest and highest <= last for first, last in address_ranges)
            assert is_in_bounds, "an access is out of bounds"
            order.record_access(addresses, kind, **semantics)

    def check_load(builder, pointers, mask, *arguments, **options):
        check_access(pointers, mask, READ)
        return load(builder, pointers, mask, *arguments, **options)

    def check_store(builder, pointers, value, mask, *arguments, **options):
        check_access(pointers, mask, WRITE)
        return store(builder, pointers, value, mask, *arguments, **options)

    def check_atomic(builder, operation, pointers, value, mask, semantics, scope):
        # An atomic of CTA scope orders nothing between programs.
        ordering = "" if scope.name == "CTA" else semantics.name
        check_access(pointers, mask, ATOMIC, is_acquire="ACQUIRE" in ordering, is_release="RELEASE" in ordering)
        return atomic(builder, operation, pointers, value, mask, semantics, scope)

    def record_barrier(builder):
        order.record_barrier()
        return barrier(builder)

    def check_launch(executor, *arguments, **options):
        nonlocal address_ranges, order
        address_ranges, order = _get_address_ranges(arguments), _HappensBefore()
        run_grid(executor, *arguments, **options)
        if check_races and order.accesses:
            _assert_no_races(executor.fn.__name__, order.accesses)

    with (
        patch.object(InterpreterBuilder, "create_masked_load", check_load),
        patch.object(InterpreterBuilder, "create_masked_store", check_store),
        patch.object(InterpreterBuilder, "create_atomic_rmw", check_atomic),
        patch.object(InterpreterBuilder, "create_barrier", record_barrier),
        patch.object(GridExecutor, "__call__", check_launch),
    ):
        yield
