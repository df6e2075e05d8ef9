"""The launcher's interface: symbolic buffers in place of tensors, and a plan of allocations and kernel launches."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch

from flashpos_kernels.runtime.symbolic_int import ceil_div

if TYPE_CHECKING:
    from triton import JITFunction

_SCRATCH_ALIGNMENT = 128

# Marks a tensor field that an op mutates. An op's NamedTuples are generic in their tensor type: `Tensor` for its
# callers, and `Buffer` for its launcher.
type Written[T] = T


class Target(NamedTuple):
    """The GPU that a plan is built for, and the features that the plan may use."""

    arch: int  # The compute capability, such as 90.
    num_sms: int
    tf32: bool = False
    disabled_kernels: frozenset[str] = frozenset()  # Names of self-tested kernels that the plan must not launch.


class SelfTestSpec(NamedTuple):
    """How to self-test a kernel that the interpreter cannot verify, before its first use. See `self_test_cache`."""

    kernel: str  # Its name in `Target.disabled_kernels`.
    module: str  # Defines `make_self_test_case(*specialization, device)`, which returns a `SelfTestCase`.
    # Tuples of JSON-serializable values: the launch's own specialization, then others to test in the same process.
    specializations: Sequence[tuple[Hashable, ...]]
    # Whether a specialization has exactly one binary. If not, its result covers every binary from the same source.
    is_exact: bool = True


class KernelDisabledError(Exception):
    """Makes the planner build the plan again without `kernel`. Unless `is_permanent`, a later call may still use it."""

    def __init__(self, kernel: str, reason: str, is_permanent: bool = True) -> None:
        super().__init__(reason)
        self.kernel, self.is_permanent = kernel, is_permanent


@dataclass(frozen=True)
class PositionOffset:
    """A placeholder for the int64 position offset of each call. A launcher cannot branch on it."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """A placeholder for a tensor, with its metadata but not its address. Sizes and strides may be symbolic."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # The address modulo 16.
    scratch_offset: int | None = None  # In bytes. None unless the buffer is part of the scratch allocation.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __bool__(self) -> Literal[True]:
        """Return True, so that `x and make_view(x)` has the type of the view or None."""
        return True

    def data_ptr(self) -> int:
        """Return an address with the tensor's alignment, on which Triton specializes."""
        return self.misalignment

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _compute_contiguous_strides(self.shape), strict=True)
        return not self.nbytes or all(size == 1 or stride == expected for size, stride, expected in axes)

    def transpose(self) -> "Buffer":
        """Return a view with axes 1 and 2 swapped."""
        shape, strides = ((sizes[0], sizes[2], sizes[1], *sizes[3:]) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        """Return `rank` strides: 0 for added leading axes and for each axis of size 1, whose stride is arbitrary."""
        leading_strides = [0] * (rank - len(self.shape))
        strides = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (*leading_strides, *strides)


@dataclass(frozen=True, eq=False)
class DescriptorSpec:
    """A placeholder for the TMA descriptor of an input, output or scratch buffer."""

    buffer: Buffer
    shape: list[int]
    strides: list[int]
    block_shape: list[int]
    for_gluon: bool = False


@dataclass
class Launch:
    """One kernel launch on a one-dimensional grid."""

    kernel: "JITFunction"
    num_programs: int
    arguments: tuple[object, ...]
    options: dict[str, int]
    self_test: SelfTestSpec | None = None
    compiled: Any = None  # Triton's compiled kernel, once there is one.

    @property
    def name(self) -> str:
        return self.kernel.__name__


@dataclass
class Plan:
    """The allocations and launches of one call. A call may also pass a `frequency_table` and an `offset`."""

    target: Target
    frequency_table: Buffer | None = (
        None  # The table of RoPE or sinusoidal frequencies: see `position.rotation.AngleSource`.
    )
    offset: PositionOffset = field(default_factory=PositionOffset)
    outputs: list[Buffer] = field(default_factory=list)
    scratch_bytes: int = 0
    launches: list[Launch] = field(default_factory=list)

    def allocate_output(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """Allocate a contiguous tensor, which the launcher must return, either as it is or transposed."""
        buffer = Buffer(f"output_{len(self.outputs)}", tuple(shape), _compute_contiguous_strides(shape), dtype)
        self.outputs.append(buffer)
        return buffer

    def allocate_scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Buffer:
        """Reserve a contiguous workspace for the duration of one call. All scratch buffers share one allocation."""
        strides = _compute_contiguous_strides(shape)
        buffer = Buffer("scratch", tuple(shape), strides, dtype, scratch_offset=self.scratch_bytes)
        self.scratch_bytes += ceil_div(max(buffer.nbytes, 1), _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return buffer

    def launch(
        self,
        kernel: "JITFunction",
        num_programs: int,
        *arguments: object,
        num_warps: int = 4,
        num_stages: int = 1,
        self_test: SelfTestSpec | None = None,
        **options: int,
    ) -> None:
        """Add a launch, unless `num_programs` is 0. `options` go to Triton's compiler.

        The grid is one-dimensional, since CUDA limits the other two dimensions to 65,535.
        """
        if num_programs:
            options |= {"num_warps": num_warps, "num_stages": num_stages, "enable_fp_fusion": True}
            self.launches.append(Launch(kernel, num_programs, arguments, options, self_test))


def _compute_contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides))
