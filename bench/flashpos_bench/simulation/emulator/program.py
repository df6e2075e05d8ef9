"""One emulated program: its shared memory, mbarriers, TMA copies and WGMMAs, and the scheduler of its partitions."""

import random
import threading
import types
from collections.abc import Callable, Sequence
from typing import SupportsIndex

import torch

from flashpos_bench.simulation.emulator.values import EmulatedTensor, to_torch_tensor

# `program` is the running EmulatedProgram. A partition's thread also has its `resume` semaphore and `pending_mmas`.
thread_state = threading.local()
# What uninitialized integers in shared memory hold. Floats hold NaN.
_UNINITIALIZED_INTEGER = -(2**20)


class EmulatedSharedMemory:
    """Emulates Gluon's `shared_memory_descriptor`: a view of shared memory."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data, self.shape, self.dtype = data, data.shape, data.dtype

    def index(self, index: SupportsIndex) -> "EmulatedSharedMemory":
        assert 0 <= int(index) < len(self.data)
        return EmulatedSharedMemory(self.data[int(index)])

    def reshape(self, shape: list[int]) -> "EmulatedSharedMemory":
        return EmulatedSharedMemory(self.data.view(shape))

    def permute(self, order: list[int]) -> "EmulatedSharedMemory":
        return EmulatedSharedMemory(self.data.permute(order))

    def slice(self, start: int, length: int) -> "EmulatedSharedMemory":
        return EmulatedSharedMemory(self.data[start : start + length])

    def reinterpret(self, dtype: torch.dtype, shape: list[int], layout: object) -> object:
        if len(shape) == 2:
            return self.reshape(shape)
        # A tile is stored as column blocks of one swizzle width (64 channels), each with all of the tile's rows.
        num_rows, num_channels = shape[-2:]
        column_blocks = self.data.split(num_channels, -1)
        subtiles = [subtile for column_block in column_blocks for subtile in column_block.split(num_rows, -2)]
        return types.SimpleNamespace(index=lambda index: EmulatedSharedMemory(subtiles[index]))

    def load(self, layout: object) -> EmulatedTensor:
        return EmulatedTensor(self.data.clone())

    def store(self, value: EmulatedTensor) -> None:
        self.data.copy_(value.data)


class EmulatedDescriptor:
    """Emulates a TMA descriptor of `tensor`."""

    layout = None

    def __init__(self, tensor: torch.Tensor, block_shape: list[int]) -> None:
        self.tensor, self.dtype, self.block_shape = tensor, tensor.dtype, block_shape


class EmulatedBarrier:
    """Emulates an mbarrier, whose phase flips when no arrival and no transaction byte is pending."""

    def __init__(self, expected_arrivals: int) -> None:
        self.expected_arrivals = self.pending_arrivals = expected_arrivals
        self.pending_bytes = 0
        self.phase = 0
        self.pending_copies: list[tuple[torch.Tensor, torch.Tensor]] = []  # The destination and the data of each.

    def arrive(self, arrivals: int = 1, expected_bytes: int = 0) -> None:
        self.pending_arrivals -= arrivals
        self.pending_bytes += expected_bytes
        assert self.pending_arrivals >= 0, "too many arrivals on a barrier"
        if self.pending_arrivals == self.pending_bytes == 0:
            self.pending_arrivals = self.expected_arrivals
            self.phase ^= 1

    def try_wait(self, parity: int) -> bool:
        """Return whether the phase `parity` is over. Pending copies complete only here, as late as possible."""
        while self.pending_copies and self.phase == parity:
            destination, data = self.pending_copies.pop()
            destination.copy_(data)
            self.arrive(0, -data.nbytes)
        return self.phase != parity


class EmulatedProgram:
    """A cooperative scheduler: it runs one partition until that yields, then resumes a random ready one."""

    def __init__(self, program_id: int, num_programs: int, random_order: random.Random) -> None:
        self.program_id, self.num_programs = program_id, num_programs
        self.barriers: dict[int | str, EmulatedBarrier] = {}  # An mbarrier by its address, a named barrier by its ID.
        self._random_order = random_order
        self._blocked: dict[threading.Semaphore, Callable[[], bool]] = {}  # Each partition's condition to resume.
        self._yielded = threading.Semaphore(0)
        self._error: Exception | None = None

    def yield_until(self, is_ready: Callable[[], bool] = lambda: True) -> None:
        """Return control to the scheduler, which may resume this partition once `is_ready()` is True."""
        self._blocked[thread_state.resume] = is_ready
        self._yielded.release()
        thread_state.resume.acquire()

    def _run_partition(self, function: Callable[..., None], arguments: Sequence[object]) -> None:
        thread_state.program, thread_state.resume, thread_state.pending_mmas = self, threading.Semaphore(0), []
        try:
            self.yield_until()
            function(*arguments)
        except Exception as error:
            self._error = error
        self._yielded.release()

    def warp_specialize(self, partitions: Sequence[tuple[Callable[..., None], Sequence[object]]], *_: object) -> None:
        for partition in partitions:
            threading.Thread(target=self._run_partition, args=partition, daemon=True).start()
            self._yielded.acquire()
        while self._blocked:
            ready = [resume for resume, is_ready in self._blocked.items() if is_ready()]
            assert ready, "deadlock: every partition waits on a barrier"
            resume = self._random_order.choice(ready)
            del self._blocked[resume]
            resume.release()
            self._yielded.acquire()
            if self._error:
                raise self._error


def allocate_shared_memory(dtype: torch.dtype, shape: list[int], layout: object) -> EmulatedSharedMemory:
    fill_value = torch.nan if dtype.is_floating_point else _UNINITIALIZED_INTEGER
    return EmulatedSharedMemory(torch.full(shape, fill_value, dtype=dtype))


def _get_mbarrier(memory: EmulatedSharedMemory) -> EmulatedBarrier:
    return thread_state.program.barriers[memory.data.data_ptr()]


def init_mbarrier(memory: EmulatedSharedMemory, count: int) -> None:
    thread_state.program.barriers[memory.data.data_ptr()] = EmulatedBarrier(count)


def wait_mbarrier(memory: EmulatedSharedMemory, parity: SupportsIndex) -> None:
    barrier = _get_mbarrier(memory)
    thread_state.program.yield_until(lambda: barrier.try_wait(int(parity)))


def arrive_mbarrier(memory: EmulatedSharedMemory, expected_bytes: int = 0) -> None:
    _get_mbarrier(memory).arrive(1, expected_bytes)
    thread_state.program.yield_until()


def copy_async(
    descriptor: EmulatedDescriptor,
    coordinates: list[SupportsIndex],
    barrier: EmulatedSharedMemory,
    destination: EmulatedSharedMemory,
) -> None:
    """Issue a TMA load. Elements outside the tensor are zeros, and `destination` is NaN until the copy completes."""
    assert list(destination.shape) == list(descriptor.block_shape)
    block = torch.zeros_like(destination.data)
    tensor_slices, block_slices = [], []
    for origin, block_size, size in zip(map(int, coordinates), block.shape, descriptor.tensor.shape, strict=True):
        start, end = max(origin, 0), min(origin + block_size, size)
        tensor_slices.append(slice(start, end))
        block_slices.append(slice(start - origin, end - origin))
    if all(span.start < span.stop for span in tensor_slices):
        block[tuple(block_slices)] = descriptor.tensor[tuple(tensor_slices)]
    destination.data.fill_(torch.nan)
    _get_mbarrier(barrier).pending_copies.append((destination.data, block))


class _PendingMma:
    """An asynchronous WGMMA. It reads its operands only when a wait completes it."""

    result: EmulatedTensor

    def __init__(
        self, left: EmulatedTensor | EmulatedSharedMemory, right: EmulatedSharedMemory, acc: EmulatedTensor | None
    ) -> None:
        self._left, self._right, self._acc = left, right, acc

    def complete(self) -> None:
        product = self._left.data.float() @ self._right.data.float()
        self.result = EmulatedTensor(product + (0 if self._acc is None else self._acc.data))


def issue_mma(
    left: EmulatedTensor | EmulatedSharedMemory,
    right: EmulatedSharedMemory,
    acc: EmulatedTensor,
    use_acc: bool = True,
    is_async: bool = False,
) -> object:
    mma = _PendingMma(left, right, acc if use_acc else None)
    thread_state.pending_mmas.append(mma)
    return mma if is_async else wait_mma(0, [mma])


def wait_mma(
    num_outstanding: int, deps: Sequence[EmulatedTensor | _PendingMma]
) -> EmulatedTensor | tuple[EmulatedTensor, ...]:
    """Complete all but the newest `num_outstanding` MMAs, and return the values of `deps`."""
    thread_state.program.yield_until()
    while len(thread_state.pending_mmas) > num_outstanding:
        thread_state.pending_mmas.pop(0).complete()
    results = tuple(dependency if isinstance(dependency, EmulatedTensor) else dependency.result for dependency in deps)
    return results if len(results) > 1 else results[0]


def _emulate_named_barrier(instruction: str) -> None:
    """Emulate `bar.sync` or `bar.arrive` between two warpgroups."""
    program = thread_state.program
    barrier_id = instruction.split()[1]
    barrier = program.barriers.setdefault(barrier_id, EmulatedBarrier(2))
    parity = barrier.phase
    barrier.arrive()
    program.yield_until(lambda: instruction.startswith("bar.arrive") or barrier.try_wait(parity))


def emulate_inline_asm(
    instruction: str, constraints: str, arguments: list[EmulatedTensor], *_: object
) -> EmulatedTensor | None:
    if instruction.startswith("shfl"):
        return arguments[0]
    if instruction.startswith("tanh"):
        return EmulatedTensor(arguments[0].data.tanh())
    if instruction.startswith("mov.b32 $0, 0"):
        return EmulatedTensor(to_torch_tensor(0))
    if instruction.startswith("bar."):
        _emulate_named_barrier(instruction)
    else:
        assert instruction.startswith("griddepcontrol"), f"the emulator does not implement the PTX {instruction!r}"
    return None
