"""The ops that add the sinusoidal position encoding, out of place and in place."""

import functools

import torch
from torch import Tensor

from flashpos import reference
from flashpos.ops.base import Op, OpResults, SavedForward
from flashpos.ops.inplace import InPlaceOp
from flashpos.schemes.rope import Rope
from flashpos.schemes.scalings import Frequencies
from flashpos_kernels.position.sinusoidal import (
    SinusoidalSettings,
    SinusoidalTensors,
    count_padded_pairs,
    plan_sinusoidal,
    plan_sinusoidal_in_place,
)
from flashpos_kernels.runtime.codegen import TensorGroups


@functools.lru_cache(maxsize=64)
def _build_frequency_spec(dim: int, base: float) -> str:
    """Return the spec of a RoPE with the encoding's frequencies, so that both share the frequency table code."""
    pair_count = count_padded_pairs(dim)
    radians = [base ** (-2 * pair / dim) if 2 * pair < dim else 0.0 for pair in range(pair_count)]
    return Rope(2 * pair_count, pairing="interleaved", scaling=Frequencies(radians)).spec


class _SinusoidalOp(Op[SinusoidalSettings]):
    group_types = (SinusoidalTensors,)
    settings_type = SinusoidalSettings

    def resolve_rope_spec(
        self, tensor_groups: TensorGroups, settings: SinusoidalSettings, spec: str | None, offset: int
    ) -> str:
        return _build_frequency_spec(tensor_groups[0].x.shape[2], settings.base)


class _AddSinusoidal(_SinusoidalOp):
    name = "add_sinusoidal"
    launcher = plan_sinusoidal
    num_results = num_differentiable_inputs = 1
    saves_inputs_and_results = False

    def run_cpu(
        self, tensor_groups: TensorGroups, settings: SinusoidalSettings, spec: str | None, offset: int
    ) -> OpResults:
        ((x, positions),) = tensor_groups
        if positions is None:
            positions = offset
        encoding = reference.sinusoidal(
            *x.shape[1:], base=settings.base, dtype=torch.float32, device=x.device, positions=positions
        )
        return (x.new_empty(x.shape).copy_(x + encoding if settings.adds else encoding),)

    def create_fake_results(self, tensor_groups: TensorGroups, settings: SinusoidalSettings) -> OpResults:
        return (tensor_groups[0].x.new_empty(tensor_groups[0].x.shape),)

    def backward(self, saved: SavedForward[SinusoidalSettings], *gradients: Tensor) -> OpResults:
        return gradients


sinusoidal_op = _AddSinusoidal()


class _SinusoidalInPlace(InPlaceOp[SinusoidalSettings], _SinusoidalOp):
    name = "sinusoidal_"
    launcher = plan_sinusoidal_in_place
    out_of_place_op = sinusoidal_op


sinusoidal_in_place_op = _SinusoidalInPlace()
