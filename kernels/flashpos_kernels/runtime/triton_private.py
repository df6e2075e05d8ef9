"""Every use of Triton's internals, and the one check of Triton's version.

On a tested release, a plan compiles its kernels ahead of time and calls each compiled launcher directly. That relies on
Triton's specialization rules and calling convention, which this file encodes. On any other release, a plan calls
`kernel[grid](...)` and uses no kernel that needs a self-test.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import triton
import triton.language as tl
from triton.runtime import driver
from triton.tools.tensor_descriptor import TensorDescriptor

if TYPE_CHECKING:
    import torch
    from triton.compiler import CompiledKernel

# Version and mode

_OLDEST_TESTED, _NEWEST_TESTED = (3, 6), (3, 9)
_VERSION = tuple(int(number) for number in re.findall(r"\d+", triton.__version__)[:2])

IS_TESTED = _OLDEST_TESTED <= _VERSION <= _NEWEST_TESTED
UNTESTED_REASON = "Triton {} is not one of the tested releases, {}.{} to {}.{}".format(
    triton.__version__, *_OLDEST_TESTED, *_NEWEST_TESTED
)
INTERPRETED: bool = triton.knobs.runtime.interpret
# Whether plans compile ahead of time and pass raw addresses to the compiled launcher.
LAUNCHES_DIRECTLY = IS_TESTED and not INTERPRETED
# Some drivers encode the TMA descriptor of a small strided tensor incorrectly on Blackwell.
HAS_BLACKWELL_TMA_WORKAROUND = _VERSION >= (3, 8)


# The active device


@functools.cache
def _get_device_properties(device_index: int) -> dict[str, int]:
    return driver.active.utils.get_device_properties(device_index)


def get_arch() -> int:
    """Return the compute capability of the current device, such as 90."""
    return driver.active.get_current_target().arch


def get_num_sms() -> int:
    return _get_device_properties(driver.active.get_current_device())["multiprocessor_count"]


def get_max_shared_bytes() -> int:
    """Return the shared memory limit of one program on the current device."""
    return _get_device_properties(driver.active.get_current_device())["max_shared_mem"]


# Specialization

# Triton specializes an integer on its width, on being 1, and on being a multiple of 16. These have only a width.
GENERIC_INT32, GENERIC_INT64 = 3, 2**32 + 1


def get_specialized_representative(value: int) -> int:
    """Return one integer that stands for all those that Triton specializes as it does `value`."""
    # For a symbolic `value` each comparison adds a guard, so the common case, an int32 multiple of 16, takes only one.
    if value & ~(2**31 - 16) == 0:
        return 16
    if value == 1:
        return 1
    generic = GENERIC_INT32 if -(2**31) <= value < 2**31 else GENERIC_INT64
    return generic if value & 15 else 16 * generic


def get_unspecialized_representative(value: int) -> int:
    """Return an integer of the same width as `value` that triggers no other specialization."""
    return GENERIC_INT32 if value < 2**31 and value >= -(2**31) else GENERIC_INT64


class ConstexprTuple(str):
    """Wraps a NamedTuple that is passed to a `tl.constexpr` parameter.

    The compiler requires each field to be a constexpr, and its hooks require the whole argument to be serializable as
    JSON. A string with attributes satisfies both.
    """

    def __init__(self, fields: Any) -> None:
        for name, value in fields._asdict().items():
            setattr(self, name, tl.constexpr(ConstexprTuple(value) if isinstance(value, tuple) else value))


def get_constexpr_flags(kernel: triton.JITFunction) -> list[bool]:
    """Return whether each parameter is a `tl.constexpr`, by its annotation: interpreted kernels have no `params`."""
    return [parameter.annotation is tl.constexpr for parameter in inspect.signature(kernel.fn).parameters.values()]


# Compiled kernels


def compile_kernel(
    kernel: triton.JITFunction, arguments: Sequence[object], options: Mapping[str, int]
) -> "CompiledKernel":
    """Compile `kernel` for the specialization of `arguments`, without launching it."""
    return kernel.run(*arguments, grid=(1,), warmup=True, **options)


def load_kernel(compiled: "CompiledKernel") -> None:
    """Load the kernel onto the current device. Raise if it needs more resources than the device has."""
    compiled.run  # noqa: B018  Reading this property loads the kernel.


def get_shared_bytes(compiled: "CompiledKernel") -> int:
    return compiled.metadata.shared


def get_cubin(compiled: "CompiledKernel") -> bytes:
    return compiled.asm["cubin"]


def get_source_key(kernel: triton.JITFunction) -> tuple[str, str]:
    """Return Triton's version, and its hash of the source of `kernel` and of every function that `kernel` calls."""
    return triton.__version__, kernel.cache_key


# Launches


def launch_compiled(compiled: "CompiledKernel", num_programs: int, arguments: Sequence[object]) -> None:
    """Launch through the compiled kernel's own wrapper, which calls Triton's launch hooks."""
    compiled[num_programs, 1, 1](*arguments)


def format_direct_launch(
    compiled: "CompiledKernel", num_programs: str, arguments: str, add_constant: Callable[[object], str]
) -> str:
    """Return Python source that calls the compiled launcher on the variable `stream`, bypassing the launch hooks.

    `num_programs` and `arguments` are source too. `add_constant` returns the name by which source refers to an object.
    """
    run, function, metadata = map(add_constant, (compiled.run, compiled.function, compiled.packed_metadata))
    # The three None are the launch metadata, the enter hook and the exit hook.
    return f"{run}({num_programs}, 1, 1, stream, {function}, {metadata}, None, None, None, {arguments})"


def format_current_stream(add_constant: Callable[[object], str]) -> str:
    """Return Python source for the handle of the current stream of the device that is current now."""
    return f"{add_constant(driver.active.get_current_stream)}({driver.active.get_current_device()})"


def make_observer_check(module_globals: Mapping[str, object], observers_name: str) -> Callable[[], object]:
    """Return a predicate that is truthy if Triton has a launch hook or `module_globals[observers_name]` is not empty.

    It runs on every call, so one function tests both. A hook that is not a chain has no `calls`, and counts as set.
    """
    knobs = triton.knobs.runtime

    def is_observed() -> object:
        return (
            module_globals[observers_name]
            or getattr(knobs.launch_enter_hook, "calls", 1)
            or getattr(knobs.launch_exit_hook, "calls", 1)
        )

    return is_observed


# TMA descriptors


class RawPointer(NamedTuple):
    """The base of a descriptor that has an address but no tensor. The launcher reads only `data_ptr()`."""

    address: int

    def data_ptr(self) -> int:
        return self.address


def make_descriptor(
    base: object, shape: list[int], strides: list[int], block_shape: list[int], dtype: "torch.dtype", for_gluon: bool
) -> TensorDescriptor:
    """Return a host-side TMA descriptor. Gluon's also names its shared memory layout, a 128-byte swizzle."""
    if not for_gluon:
        return TensorDescriptor(base, shape, strides, block_shape)
    # Imported on use, since Gluon may differ on an untested release.
    from triton.experimental.gluon import language, nvidia

    layout = language.NVMMASharedLayout(128, 8 * dtype.itemsize, rank=len(shape))
    return nvidia.hopper.TensorDescriptor(base, shape, strides, block_shape, layout)


def clone_descriptor(
    template: TensorDescriptor, base: object, shape: Sequence[int], strides: Sequence[int]
) -> TensorDescriptor:
    """Copy `template` for another tensor. This skips the constructor's checks, which the plan's guards have made."""
    descriptor = object.__new__(type(template))
    descriptor.__dict__ = {**template.__dict__, "base": base, "shape": shape, "strides": strides}
    return descriptor


# Interpreter patches


def patch_interpreter() -> None:
    """Fix two bugs in Triton's interpreter, for the whole process. Calling it again has no effect."""
    # An untested release may lack these internals. If it still has the bugs, the error of a launch names the release.
    with contextlib.nullcontext() if IS_TESTED else contextlib.suppress(ImportError, AttributeError):
        from triton.runtime import interpreter

        _patch_comparisons(interpreter)
        _patch_loop_bounds(interpreter)


def _patch_comparisons(interpreter: ModuleType) -> None:
    """Give the result of a comparison the dtype int1.

    It otherwise keeps the dtype of its operands, so broadcasting `scalar < n` gives an integer tensor, which Triton 3.9
    rejects as a mask.
    """
    binary_op = interpreter.InterpreterBuilder.binary_op

    def apply_binary_op(*arguments: object, **options: object) -> object:
        result = binary_op(*arguments, **options)
        if result.data.dtype == bool:
            result.dtype = tl.int1
        return result

    if binary_op.__module__ != __name__:
        interpreter.InterpreterBuilder.binary_op = apply_binary_op


def _patch_loop_bounds(interpreter: ModuleType) -> None:
    """Read loop bounds with `item()`. Triton 3.6 calls `int()` on a one-element array, which numpy 2.4 rejects."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_with_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    if patch_tensor.__module__ != __name__:
        vars(interpreter)["_patch_lang_tensor"] = patch_tensor_with_index


if INTERPRETED:
    patch_interpreter()
