"""Validation before a kernel writes to a caller's tensor: memory overlap, and autograd's rules for in-place ops."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from flashpos.core import torch_private
from flashpos_kernels.runtime.codegen import RunFunction, TensorGroups

_Layout = tuple[tuple[int, ...], tuple[int, ...]]  # The shape, and the strides in elements.


class _FakeArray:
    """A strided layout at a dummy address, for NumPy's exact overlap solver. Its memory is never accessed."""

    def __init__(self, layout: _Layout, byte_offset: int, itemsize: int) -> None:
        shape, strides = layout
        self.__array_interface__ = {
            "version": 3,
            "data": (2**56 + byte_offset, True),
            "typestr": f"|V{itemsize}",
            "shape": tuple(shape),
            "strides": tuple(stride * itemsize for stride in strides),
        }


@functools.lru_cache(maxsize=1024)
def _compute_byte_span(name: str, layout: _Layout, itemsize: int) -> int:
    """Return the size of the tensor's address range in bytes. Raise ValueError if two of its elements overlap."""
    shape, strides = layout
    array = np.asarray(_FakeArray(layout, 0, itemsize))
    if not array.size:
        return 0
    for _ in shape:
        if np.shares_memory(array[:1], array[1:]):
            raise ValueError(
                f"{name} overlaps itself (shape {list(shape)}, strides {list(strides)}), so it cannot be written "
                "in place: pass a copy"
            )
        array = array[0] if array.ndim > 1 else array
    last_element_offset = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last_element_offset + 1) * itemsize


@functools.lru_cache(maxsize=1024)
def _has_shared_elements(first: _Layout, second: _Layout, byte_distance: int, itemsize: int) -> bool:
    """Return True if the layouts overlap when `second` starts `byte_distance` bytes after `first`."""
    first_array = np.asarray(_FakeArray(first, 0, itemsize))
    second_array = np.asarray(_FakeArray(second, byte_distance, itemsize))
    return np.shares_memory(first_array, second_array)


def create_overlap_error(name: str, other_name: str) -> ValueError:
    return ValueError(f"{name} and {other_name} overlap in memory, so they cannot both be written in place")


def build_overlap_check(
    name: str, x: Tensor, other_name: str = "", other: Tensor | None = None
) -> Callable[[Tensor, Tensor], None] | None:
    """Raise ValueError if `x` or `other` overlaps itself.

    With `other`, return a function that raises if two tensors with these layouts overlap each other. It is exact, so
    q and k may be interleaved slices of one tensor.
    """
    layout, itemsize = (x.shape, x.stride()), x.itemsize
    span = _compute_byte_span(name, layout, itemsize)
    if other is None:
        return None
    other_layout = other.shape, other.stride()
    other_span = _compute_byte_span(other_name, other_layout, itemsize)

    def validate_disjoint(x: Tensor, other: Tensor) -> None:
        distance = other.data_ptr() - x.data_ptr()
        if -other_span < distance < span and _has_shared_elements(layout, other_layout, distance, itemsize):
            raise create_overlap_error(name, other_name)

    return validate_disjoint


def validate_writable(name: str, x: Tensor, records_gradients: bool) -> None:
    """Raise ValueError if autograd forbids modifying `x` in place. Autograd itself would raise after the write."""
    if torch.compiler.is_compiling():
        return
    reason = None
    if x.is_inference() and not torch.is_inference_mode_enabled():
        reason = "an inference tensor outside torch.inference_mode()"
    elif records_gradients and x.requires_grad:
        base = torch_private.get_view_base(x)
        if torch_private.is_unwritable_view(x):
            reason = "a view from split, chunk, unbind, no_grad or a custom Function that requires gradients"
        elif x.is_leaf or (base is not None and base.is_leaf):
            reason = "a leaf that requires gradients, or a view of one"
    if reason:
        raise ValueError(f"{name} is {reason}, which autograd forbids changing in-place: pass a copy")


def add_pair_write_checks(run: RunFunction, tensor_groups: TensorGroups, name: str, other_name: str) -> RunFunction:
    """Wrap `run`, which mutates the first two tensors of the last group, to reject overlap and bump their versions."""
    validate_disjoint = build_overlap_check(name, tensor_groups[-1][0], other_name, tensor_groups[-1][1])
    assert validate_disjoint is not None

    def run_with_checks(tensor_groups: TensorGroups, offset: int) -> tuple[Tensor | None, ...]:
        mutated = tensor_groups[-1][:2]
        validate_disjoint(*mutated)
        torch.autograd.graph.increment_version(mutated)
        return run(tensor_groups, offset)

    return run_with_checks
