"""Conversions between flash-attn's conventions for arguments and results and those of flashpos."""

import math
import operator

import torch
from torch import Tensor

from flashpos.core import validation
from flashpos.core.attention_options import Window


def _convert_window_side(size: int | None) -> int | None:
    if size is None:
        return None
    if not validation.is_integer(size):
        size = operator.index(size)
    return None if size < 0 else size


def convert_window_size(window_size: Window) -> Window:
    """Return (left, right) from any two integers, tensors included. A negative side becomes None: unbounded."""
    try:
        left, right = window_size
        return _convert_window_side(left), _convert_window_side(right)
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size must be two integers (left, right), or -1 or None if unbounded, got {window_size!r}"
        ) from None


def convert_softmax_scale(softmax_scale: float | Tensor | None) -> float | None:
    """Return a scalar tensor as a float, and any other value unchanged."""
    return float(softmax_scale) if isinstance(softmax_scale, Tensor) else softmax_scale


def convert_softcap(softcap: float | Tensor | None) -> float | None:
    """Return None for softcap <= 0, which disables the soft cap in flash-attn."""
    return None if softcap is None or softcap <= 0 else float(softcap)


def convert_lse(lse: Tensor) -> Tensor:
    """Replace the −inf of a fully masked row with flash-attn's +inf."""
    return lse.where(lse != -math.inf, math.inf)


def validate_per_sequence_tensor(name: str, values: Tensor, batch: int, device: torch.device) -> None:
    """Raise unless `values` is int32 or int64 [batch] on `device`."""
    validation.validate_tensor(name, values, validation.LENGTH_DTYPES, device)
    validation.validate_shape(name, values, "[batch]", (batch,))
