"""Runs one accuracy check three times: on the kernels, in PyTorch at the same dtype, and in float64."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

import flashpos as fp
from flashpos_bench.check.cases import Api, Check, ReferenceApi, get_checks
from flashpos_bench.common.accuracy import AccuracyResult, measure_accuracy
from flashpos_kernels.runtime.codegen import format_kernel_names, record_launches
from flashpos_kernels.runtime.triton_private import INTERPRETED, IS_TESTED


class CheckResult(NamedTuple):
    """The accuracy of the output, and of the gradient, whose error is largest relative to its tolerance."""

    output: AccuracyResult
    gradient: AccuracyResult | None
    kernel_names: str

    @property
    def passed(self) -> bool:
        """Whether all errors are within tolerance and a kernel ran. Otherwise only the fallback has been checked."""
        return bool(self.kernel_names) and self.output.passed and (self.gradient is None or self.gradient.passed)


def _compute_outputs_and_gradients(
    check: Check, api: Api, inputs: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    leaves = [x.to(dtype, copy=True).requires_grad_(check.backward) for x in inputs]
    outputs = check.function(api, *leaves)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    if not check.backward:
        return outputs, ()
    generator = torch.Generator().manual_seed(1)
    # Rounded to the dtype of the inputs first, so that all three runs get the same values.
    grad_outputs = [torch.randn(out.shape, generator=generator).to(inputs[0].dtype).to(out) for out in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, grad_outputs)


def _measure_worst_accuracy(
    actual: Sequence[Tensor], pytorch: Sequence[Tensor], expected: Sequence[Tensor]
) -> AccuracyResult:
    accuracies = (measure_accuracy(*tensors) for tensors in zip(actual, pytorch, expected, strict=True))
    return max(accuracies, key=lambda accuracy: accuracy.actual_error / accuracy.tolerance)


def _emulate_sm90_if_interpreted() -> contextlib.AbstractContextManager[None]:
    """Return a context in which the interpreter selects kernels as an H100 does, if this Triton version supports it."""
    if not (INTERPRETED and IS_TESTED):
        return contextlib.nullcontext()
    from flashpos_bench.simulation.emulator import emulate_sm90

    return emulate_sm90()


def run_check(check_name: str, dtype_name: str, device: str) -> CheckResult:
    """Run the named check on random inputs of the named dtype."""
    check, dtype = get_checks(device)[check_name], getattr(torch, dtype_name)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(device, dtype) for shape in check.input_shapes]
    with (
        patch.dict(os.environ, FLASHPOS_BACKEND="triton"),
        _emulate_sm90_if_interpreted(),
        record_launches() as launches,
    ):
        actual = _compute_outputs_and_gradients(check, fp, inputs, dtype)
    pytorch = _compute_outputs_and_gradients(check, ReferenceApi(dtype), inputs, dtype)
    expected = _compute_outputs_and_gradients(check, ReferenceApi(torch.float64), inputs, torch.float64)
    outputs, gradients = zip(actual, pytorch, expected, strict=True)
    return CheckResult(
        output=_measure_worst_accuracy(*outputs),
        gradient=_measure_worst_accuracy(*gradients) if check.backward else None,
        kernel_names=format_kernel_names(launches),
    )
