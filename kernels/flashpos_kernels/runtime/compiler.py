"""Compiles a planned launch, and adds the guards on sizes under which the compiled kernel stays valid."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import triton

from flashpos_kernels.runtime import triton_private
from flashpos_kernels.runtime.plan import DescriptorSpec, KernelDisabledError, Launch, PositionOffset
from flashpos_kernels.runtime.symbolic_int import SymbolicInt, UnspecializedInt, get_hint
from flashpos_kernels.runtime.triton_private import (
    INTERPRETED,
    IS_TESTED,
    UNTESTED_REASON,
    ConstexprTuple,
    get_constexpr_flags,
)

if TYPE_CHECKING:
    from flashpos_kernels.runtime.triton_private import CompiledKernel, TensorDescriptor

# A compiler error ends with its cause, after a long listing.
_MAX_ERROR_LENGTH = 300


def map_leaves(function: Callable[[object], object], argument: object) -> Any:
    """Apply `function` to each leaf of nested tuples and NamedTuples, keeping their structure."""
    if not isinstance(argument, tuple):
        return function(argument)
    items = [map_leaves(function, item) for item in argument]
    return type(argument)(*items) if hasattr(argument, "_fields") else tuple(items)


def make_tensor_descriptor(
    spec: DescriptorSpec, base: object, shape: Sequence[int], strides: Sequence[int]
) -> "TensorDescriptor":
    """Build the TMA descriptor of `spec` over `base`. Only the block shape is guarded, since it is compiled in."""
    shape_hints = [get_hint(size) for size in shape]
    stride_hints = [get_hint(stride) for stride in strides]
    block_shape = [int(size) for size in spec.block_shape]
    return triton_private.make_descriptor(
        base, shape_hints, stride_hints, block_shape, spec.buffer.dtype, spec.for_gluon
    )


def _make_concrete(leaf: object) -> object:
    """Replace a symbolic int by its value, which guards the plan on that value."""
    return int(leaf) if isinstance(leaf, SymbolicInt) else leaf


def _get_representative(leaf: Any) -> object:
    """Return a concrete argument that compiles to the same kernel as `leaf`, and guard on what Triton specializes."""
    if isinstance(leaf, DescriptorSpec):
        return make_tensor_descriptor(leaf, leaf.buffer, leaf.shape, leaf.strides)
    if isinstance(leaf, PositionOffset):
        return triton_private.GENERIC_INT64
    if isinstance(leaf, UnspecializedInt):
        return triton_private.get_unspecialized_representative(leaf)
    is_symbolic = isinstance(leaf, SymbolicInt)
    return triton_private.get_specialized_representative(leaf) if is_symbolic else leaf


def _convert_arguments(launch: Launch, convert_other: Callable[[object], object]) -> tuple[object, ...]:
    """Wrap each constexpr NamedTuple in a `ConstexprTuple`, and pass every other argument through `convert_other`."""
    return tuple(
        ConstexprTuple(argument) if is_constexpr and isinstance(argument, tuple) else convert_other(argument)
        for is_constexpr, argument in zip(get_constexpr_flags(launch.kernel), launch.arguments, strict=True)
    )


def _compile_within_shared_memory(launch: Launch) -> "CompiledKernel":
    """Compile, lowering `num_stages` until the kernel fits: the tile table is sized for the common options only."""
    arguments = _convert_arguments(launch, functools.partial(map_leaves, _get_representative))
    max_shared_bytes = triton_private.get_max_shared_bytes()
    while True:
        compiled = triton_private.compile_kernel(launch.kernel, arguments, launch.options)
        if triton_private.get_shared_bytes(compiled) <= max_shared_bytes or launch.options["num_stages"] == 1:
            return compiled
        launch.options["num_stages"] -= 1


def compile_launch(launch: Launch) -> None:
    """Make the constexpr arguments of `launch` concrete and, if `LAUNCHES_DIRECTLY`, set `launch.compiled`.

    Raise KernelDisabledError if the kernel needs a self-test and either Triton is untested or compilation fails.
    """
    launch.arguments = tuple(
        map_leaves(_make_concrete, argument) if is_constexpr else argument
        for is_constexpr, argument in zip(get_constexpr_flags(launch.kernel), launch.arguments, strict=True)
    )
    if INTERPRETED:
        return
    if not IS_TESTED:
        if launch.self_test:
            raise KernelDisabledError(launch.self_test.kernel, UNTESTED_REASON)
        launch.arguments = _convert_arguments(launch, lambda argument: argument)
        return
    try:
        launch.compiled = _compile_within_shared_memory(launch)
        triton_private.load_kernel(launch.compiled)
    except Exception as error:
        if launch.self_test is None:
            raise
        cause = str(error).strip()[-_MAX_ERROR_LENGTH:]
        raise KernelDisabledError(launch.self_test.kernel, f"it did not compile: {cause}") from error


def launch_with_public_api(launch: Launch, num_programs: int, arguments: Sequence[object]) -> "CompiledKernel | None":
    """Call `kernel[grid](...)`, lowering `num_stages` until the kernel fits. Return the compiled kernel, if any."""
    while True:
        try:
            return launch.kernel[(num_programs,)](*arguments, **launch.options)
        except Exception as error:
            if isinstance(error, triton.OutOfResources) and launch.options["num_stages"] > 1:
                launch.options["num_stages"] -= 1
            elif IS_TESTED:
                raise
            else:
                raise RuntimeError(f"flashpos could not launch {launch.name}: {UNTESTED_REASON}") from error
