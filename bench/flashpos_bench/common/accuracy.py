"""The error tolerance that `flashpos check` and the tests apply to every kernel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# The rounding error that a chain of fp32 operations accumulates on values of order 1, whatever the output dtype.
_FP32_ACCUMULATED_ERROR = 2**-18


class AccuracyResult(NamedTuple):
    """Maximum absolute errors against a float64 reference, and the tolerance for `actual_error`."""

    actual_error: float
    pytorch_error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.actual_error <= self.tolerance


def compute_max_abs_error(actual: Tensor, reference: Tensor) -> float:
    """Return max |actual - reference|, or infinity if only one of the two is NaN or infinite at some index."""
    actual, reference = actual.detach().double(), reference.detach().double()
    is_equal = (actual == reference) | (actual.isnan() & reference.isnan())
    errors = (actual - reference).abs().where(~is_equal, 0).nan_to_num(math.inf, math.inf)
    return errors.max().item() if errors.numel() else 0.0


def measure_accuracy(
    actual: Tensor, pytorch: Tensor, reference: Tensor, rounded_to: torch.dtype | None = None
) -> AccuracyResult:
    """Compare `actual`, and PyTorch's result in the same dtype, with the float64 `reference`.

    The tolerance is twice PyTorch's error, plus one rounding error of the largest finite reference value.
    `rounded_to` is the dtype of that rounding if it is not `actual.dtype`: an fp32 LSE that is computed from rotated
    q and k has the rounding error of their dtype.
    """
    if actual.shape != reference.shape:
        raise ValueError(f"the result must have shape {list(reference.shape)}, got {list(actual.shape)}")
    finite_values = reference.detach()[reference.isfinite()]
    max_magnitude = finite_values.abs().max().item() if finite_values.numel() else 0.0
    rounding_error = torch.finfo(rounded_to or actual.dtype).eps * max_magnitude
    tolerance = rounding_error + _FP32_ACCUMULATED_ERROR * max(max_magnitude, 1)
    pytorch_error = compute_max_abs_error(pytorch, reference)
    # An overflow in PyTorch must not make the tolerance infinite.
    if pytorch_error < math.inf:
        tolerance += 2 * pytorch_error
    return AccuracyResult(compute_max_abs_error(actual, reference), pytorch_error, tolerance)
