"""An implementation prepared for one case: the call that is timed, and its error against the reference."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from flashpos_bench.benchmark.case import TRITON_KERNEL_NAME
from flashpos_bench.benchmark.workloads import create_workload
from flashpos_bench.benchmark.workloads.base import Inputs, Outputs, Workload, as_tuple, run_forward_backward
from flashpos_bench.results import FLASHPOS_NAME
from flashpos_kernels.attention.sm90.config import SM90_KERNEL_NAME
from flashpos_kernels.runtime.launch import disable_kernels
from flashpos_kernels.runtime.tile_table import TileConfig, override_tile_configs


def _transpose_heads_and_tokens[Value](values: tuple[Value, ...]) -> tuple[Value | Tensor, ...]:
    return tuple(value.transpose(1, 2) if isinstance(value, Tensor) else value for value in values)


def _call_without_sm90_kernel(call: Callable[[], Outputs]) -> Outputs:
    with disable_kernels(SM90_KERNEL_NAME):
        return call()


def _call_with_tile_configs(call: Callable[[], Outputs], tile_configs: dict[str, TileConfig]) -> Outputs:
    # The sm90 kernel has fixed tile sizes and would ignore the overrides.
    with override_tile_configs(**tile_configs):
        return _call_without_sm90_kernel(call)


class PreparedImplementation:
    """The implementation `name` of `workload`, with its untimed setup done."""

    def __init__(self, workload: Workload, name: str) -> None:
        case, tile_variants = workload.case, dict(workload.case.tile_variants)
        spec = workload.implementations[FLASHPOS_NAME if name in tile_variants else name]
        self._disables_sm90_kernel = name == TRITON_KERNEL_NAME
        if spec.case_overrides:
            overridden_case = dataclasses.replace(case, **spec.case_overrides)
            workload = create_workload(overridden_case, workload.device, workload.uninitialized)
        self.workload, self._heads_first = workload, spec.heads_first
        tile_overrides = (*case.tile_overrides, *tile_variants.get(name, ()))
        self._tile_configs = {kernel: TileConfig(*fields) for kernel, fields in tile_overrides}
        self._step = spec.build(workload)
        if case.compiled and name.startswith(FLASHPOS_NAME):
            self._step = workload.compile_flashpos(self._step)
        self.prunes_tiles = name.startswith(FLASHPOS_NAME) and workload.case.alibi and workload.case.skip_tiles

    def bind_inputs(self, inputs: Inputs) -> Callable[[], Outputs]:
        """Return the call that is timed. The inputs are transposed here, so the layout change is not timed."""
        if self._heads_first:
            inputs = Inputs(*map(_transpose_heads_and_tokens, inputs))
        call: Callable[[], Outputs]
        if self.workload.case.backward:
            call = functools.partial(run_forward_backward, self._step, inputs)
        else:
            call = functools.partial(self._step, *inputs.arguments)
        if self._tile_configs:
            return functools.partial(_call_with_tile_configs, call, self._tile_configs)
        return functools.partial(_call_without_sm90_kernel, call) if self._disables_sm90_kernel else call

    def measure_error(self, inputs: Inputs) -> float:
        """Return the largest ‖actual − expected‖ / ‖expected‖ of the outputs and gradients.

        A NaN or a shape mismatch gives infinity.
        """
        self.workload.reset_inputs(inputs)
        inputs, expected_tensors = self.workload.prepare_validation(inputs)
        outputs = as_tuple(self.bind_inputs(inputs)())
        if self._heads_first:
            outputs = _transpose_heads_and_tokens(outputs)
        actual_tensors = self.workload.sample_outputs(inputs, outputs)
        norms = [expected.float().norm() for expected in expected_tensors]
        # The denominator needs a lower limit: with one key, dQ and dK are exactly 0.
        min_norm = torch.stack(norms).max() / 100
        errors = [
            ((actual.float() - expected).norm() / norm.maximum(min_norm)).item()
            if actual.shape == expected.shape
            else math.inf
            for actual, expected, norm in zip(actual_tensors, expected_tensors, norms, strict=True)
        ]
        return max(math.inf if math.isnan(error) else error for error in errors)
