"""Emulated register tensors and global memory pointers, backed by PyTorch tensors."""

import operator
import types
from collections.abc import Callable
from typing import Any

import torch

type Operand = EmulatedTensor | float


class EmulatedTensor:
    """An immutable tensor or scalar in registers. Its operators are added below."""

    type = types.SimpleNamespace(layout=None)

    def __init__(self, data: torch.Tensor) -> None:
        self.data, self.shape = data, data.shape

    def to(self, dtype: torch.dtype, bitcast: bool = False) -> "EmulatedTensor":
        return EmulatedTensor(self.data.view(dtype) if bitcast else self.data.to(dtype))

    def __getitem__(self, index: tuple[slice | None, ...]) -> "EmulatedTensor":
        return EmulatedTensor(self.data[index])

    def __bool__(self) -> bool:
        return bool(self.data)

    def __index__(self) -> int:
        return int(self.data)


def to_torch_tensor(x: Operand) -> torch.Tensor:
    """Unwrap `x`, or convert a Python scalar. As in Triton, an int is int32 if it fits."""
    if isinstance(x, EmulatedTensor):
        return x.data
    fits_int32 = type(x) is int and -(2**31) <= x < 2**31
    return torch.tensor(x, dtype=torch.int32 if fits_int32 else None)


def wrap_torch_function(function: Callable[..., torch.Tensor]) -> Callable[..., EmulatedTensor]:
    return lambda *arguments: EmulatedTensor(function(*map(to_torch_tensor, arguments)))


def _wrap_binary_operator(function: Callable[..., torch.Tensor]) -> Callable[[Operand, Operand], EmulatedTensor]:
    """Wrap `function` with Triton's integer promotion. PyTorch would keep an int32 vector beside an int64 scalar."""

    def apply(left: Operand, right: Operand) -> EmulatedTensor:
        left_data, right_data = to_torch_tensor(left), to_torch_tensor(right)
        are_integers = not (left_data.is_floating_point() or right_data.is_floating_point())
        if are_integers and torch.int64 in (left_data.dtype, right_data.dtype):
            left_data, right_data = left_data.long(), right_data.long()
        return EmulatedTensor(function(left_data, right_data))

    return apply


def _add_operators() -> None:
    # As on the GPU, integer division truncates toward zero.
    truncating: dict[str, Any] = {
        "floordiv": lambda dividend, divisor: dividend.div(divisor, rounding_mode="trunc"),
        "mod": torch.fmod,
    }
    for name in "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne".split():
        method = _wrap_binary_operator(truncating.get(name) or getattr(operator, f"__{name}__"))
        setattr(EmulatedTensor, f"__{name}__", method)
        setattr(EmulatedTensor, f"__r{name}__", lambda right, left, method=method: method(left, right))
    for name in ("neg", "invert"):
        setattr(EmulatedTensor, f"__{name}__", wrap_torch_function(getattr(operator, name)))


_add_operators()


class EmulatedPointer:
    """A pointer, or a tensor of pointers, as element offsets into the one-dimensional tensor `memory`."""

    def __init__(self, memory: torch.Tensor, offset: Operand = 0) -> None:
        self.memory = memory
        self.offset = to_torch_tensor(offset).long()
        self.dtype = types.SimpleNamespace(element_ty=memory.dtype)

    @staticmethod
    def from_tensor(x: torch.Tensor) -> "EmulatedPointer":
        """Return a pointer to the first element of `x`, which is valid up to its last element."""
        last_offset = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        span = last_offset + 1 if x.numel() else 0
        return EmulatedPointer(x.as_strided((span,), (1,)))

    def __add__(self, offset: Operand) -> "EmulatedPointer":
        return EmulatedPointer(self.memory, EmulatedTensor(self.offset + to_torch_tensor(offset)))

    def __getitem__(self, index: tuple[slice | None, ...]) -> "EmulatedPointer":
        return EmulatedPointer(self.memory, EmulatedTensor(self.offset[index]))

    def select_offsets(self, mask: Operand) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the offsets where `mask` is True, and the broadcast mask. Assert that those offsets are in bounds."""
        offsets, broadcast_mask = torch.broadcast_tensors(self.offset, to_torch_tensor(mask))
        selected = offsets[broadcast_mask]
        assert ((selected >= 0) & (selected < len(self.memory))).all(), "a global memory access is out of bounds"
        return selected, broadcast_mask


def load_global(pointer: EmulatedPointer, mask: Operand = True, other: int = 0) -> EmulatedTensor:
    offsets, broadcast_mask = pointer.select_offsets(mask)
    defaults = torch.full(broadcast_mask.shape, other, dtype=pointer.memory.dtype)
    return EmulatedTensor(defaults.masked_scatter(broadcast_mask, pointer.memory[offsets]))


def store_global(pointer: EmulatedPointer, value: Operand, mask: Operand = True) -> None:
    offsets, broadcast_mask = pointer.select_offsets(mask)
    values = to_torch_tensor(value).expand(broadcast_mask.shape)[broadcast_mask]
    pointer.memory[offsets] = values.to(pointer.memory.dtype)


def atomic_add(pointer: EmulatedPointer, increment: int, sem: str) -> EmulatedTensor:
    previous = load_global(pointer)
    store_global(pointer, EmulatedTensor(previous.data + increment))
    return previous
