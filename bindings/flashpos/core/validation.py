"""Argument validation that the entry points share. Each error names the argument, its value and the allowed values."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeGuard

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LENGTH_DTYPES = (torch.int32, torch.int64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
MAX_SCALAR = 1e36


def is_integer(value: object) -> TypeGuard[int]:
    """Return True for a Python, NumPy or symbolic integer, and False for a bool."""
    return type(value) is int or (isinstance(value, (numbers.Integral, torch.SymInt)) and not isinstance(value, bool))


def validate_integer(name: str, value: object, minimum: int = 1) -> int:
    """Return `value` as an int, or as a SymInt while tracing. Raise ValueError if it is less than `minimum`."""
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def validate_finite(name: str, value: object) -> float:
    """Return `value` as a float. Raise TypeError unless it is a real number, and ValueError unless it is finite."""
    if type(value) is not float:
        if not isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)) or isinstance(value, bool):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if isinstance(value, int) and value.bit_length() > 1023:
            raise ValueError(f"{name} must be finite, got an integer of {value.bit_length()} bits")
        value = float(value)
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return value


def validate_positive(name: str, value: object) -> float:
    """Return `value` as a float. Raise ValueError unless it is finite and greater than 0."""
    number = validate_finite(name, value)
    if number <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return number


def validate_fp32_scale(name: str, value: object) -> float:
    """Return `value` as a float. Raise ValueError unless 1e-36 <= value <= 1e36.

    In that range, kernels can invert it and multiply it by small factors in fp32.
    """
    number = validate_positive(name, value)
    if not 1 / MAX_SCALAR <= number <= MAX_SCALAR:
        raise ValueError(f"{name} must lie from {1 / MAX_SCALAR:g} to {MAX_SCALAR:g}, for fp32, got {value}")
    return number


def validate_bool(name: str, value: object) -> bool:
    if value is not True and value is not False:
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def validate_dtype(name: str, value: object, allowed: Sequence[torch.dtype]) -> None:
    if value not in allowed:
        raise TypeError(f"{name} must be {' or '.join(str(choice) for choice in allowed)}, got {value}")


def validate_tensor(
    name: str, value: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        validate_dtype(f"{name}'s dtype", value.dtype, dtypes)
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, like the other tensors, got {value.device}")


def validate_shape(name: str, value: Tensor, layout: str, *allowed_shapes: tuple[int, ...]) -> None:
    """Raise ValueError unless `value` has one of `allowed_shapes`. `layout` names the axes in the message."""
    actual = value.shape
    for shape in allowed_shapes:
        # Compare ranks first: comparing tuples of unequal length would add guards on symbolic sizes.
        if len(actual) == len(shape) and actual == shape:
            return
    expected = " or ".join(str(list(shape)) for shape in allowed_shapes)
    raise ValueError(f"{name} must have shape {layout} (expected {expected}), got {list(actual)}")


def validate_cu_seqlens(name: str, value: Tensor, device: torch.device) -> None:
    validate_tensor(name, value, LENGTH_DTYPES, device)
    if value.ndim != 1 or value.shape[0] < 1:
        raise ValueError(f"{name} must have shape [sequences + 1], got {list(value.shape)}")


def validate_no_grad(operation: str, **tensors: Tensor | None) -> None:
    """Raise ValueError if grad mode is enabled and one of `tensors`, the inputs of `operation`, requires gradients."""
    if torch.is_grad_enabled():
        for name, value in tensors.items():
            if value is not None and value.requires_grad:
                raise ValueError(
                    f"{name} requires gradients, but {operation} is not differentiable with respect to it: "
                    "detach it or use torch.no_grad()"
                )
