"""The self-test child process: it runs one small call with the kernel under test and one without, and compares them."""

import importlib
import json
import signal
import sys
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from flashpos_kernels.runtime import launch, self_test_cache
from flashpos_kernels.runtime.codegen import TensorGroups
from flashpos_kernels.runtime.plan import Launch, SelfTestSpec

# A self-test takes milliseconds, but its GPU may be shared.
KERNEL_TIMEOUT_SECONDS = 30
# Errors that a busy GPU causes in a correct kernel.
_TRANSIENT_ERRORS = ("out of memory", "timed out")


class SelfTestCase(NamedTuple):
    """A launcher and the arguments of one small call."""

    launcher: launch.Launcher
    groups: TensorGroups
    settings: tuple[Hashable, ...]
    frequency_table: Tensor | None = None
    offset: int = 0
    num_sms: int | None = None  # Fewer than the GPU has, so that each program of a small call gets several work tiles.


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Return whether the tensors agree within a few rounding errors of each row's largest value."""
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    dtype = expected.dtype
    actual, expected = actual.float(), expected.float()
    magnitude = expected.abs().nan_to_num(0, 0, 0)
    if dtype == torch.float32:
        # An fp32 result, such as the LSE, may be computed from 16-bit operands.
        tolerance = 2**-8 * (1 + magnitude)
    else:
        tolerance = 4 * torch.finfo(dtype).eps * magnitude.amax(-1, keepdim=True)
    is_within_tolerance = (actual - expected).abs() <= tolerance
    is_identical = (actual == expected) | (actual.isnan() & expected.isnan())
    return bool((is_within_tolerance | is_identical).all())


def _compile_case(
    case: SelfTestCase, disabled_kernels: set[str], validate_launch: Callable[[Launch, torch.device], None]
) -> Callable[[], list[Tensor]]:
    """Return a function that runs `case` on copies of its tensors, and returns the results and then those copies."""
    tensor_groups = tuple(group._make(None if x is None else x.clone() for x in group) for group in case.groups)
    target = launch.get_current_target()
    target = target._replace(
        disabled_kernels=target.disabled_kernels | disabled_kernels, num_sms=case.num_sms or target.num_sms
    )
    bind = launch.build_plan(target, case.launcher, tensor_groups, case.settings, case.frequency_table, validate_launch)
    run = bind(tensor_groups, case.frequency_table)
    assert run is not None, "a new plan must satisfy its own guards"

    def run_case() -> list[Tensor]:
        results = run(tensor_groups, case.offset)
        return [x.cpu() for group in (results, *tensor_groups) for x in group if x is not None]

    return run_case


def run_self_test(kernel: str, case: SelfTestCase, before_launch: Callable[[Launch], None]) -> str:
    """Run `case` without `kernel` and with it. Return `PASSED`, or the reason for the failure.

    `before_launch` receives the kernel's launch after it is compiled and before it runs.
    """
    run_fallback = _compile_case(case, {kernel}, lambda *_: None)
    expected = run_fallback()

    launches: list[Launch] = []
    run_with_kernel = _compile_case(case, set(), lambda planned, _device: launches.append(planned))
    before_launch(next(planned for planned in launches if planned.self_test and planned.self_test.kernel == kernel))
    actual = run_with_kernel()
    is_correct = all(_is_close(*pair) for pair in zip(actual, expected, strict=True))
    return self_test_cache.PASSED if is_correct else "its self-test result was wrong"


def _print_result(cache_key: str, result: str) -> None:
    print(self_test_cache.RESULT_PREFIX, cache_key, result, flush=True)


def _test_specialization(spec: SelfTestSpec, specialization: tuple[Hashable, ...], device: torch.device) -> None:
    cache_key = ""

    def start_timeout(planned: Launch) -> None:
        nonlocal cache_key
        cache_key = self_test_cache.compute_cache_key(planned, device)
        # If the kernel crashes the process, this is the last result that the parent reads.
        _print_result(cache_key, self_test_cache.UNFINISHED)
        signal.alarm(KERNEL_TIMEOUT_SECONDS)  # The default action of SIGALRM ends the process, even inside the driver.

    try:
        case = importlib.import_module(spec.module).make_self_test_case(*specialization, device)
        result = run_self_test(spec.kernel, case, start_timeout)
    except RuntimeError as error:
        if cache_key and any(cause in str(error) for cause in _TRANSIENT_ERRORS):
            _print_result(cache_key, self_test_cache.INCONCLUSIVE)
        raise
    signal.alarm(0)
    _print_result(cache_key, result)


def main() -> None:
    request = json.loads(sys.argv[1])
    spec, device = SelfTestSpec(*request["spec"]), torch.device(request["device"])
    # A child inherits its parent's ignored and blocked signals.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for specialization in spec.specializations:
        _test_specialization(spec, specialization, device)


if __name__ == "__main__":
    main()
