"""The elementwise workloads, which make one pass over their input: RoPE and the sinusoidal encoding."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

import flashpos as fp
from flashpos import compat, reference
from flashpos_bench.benchmark.case import LOWER_BOUND_PREFIX
from flashpos_bench.benchmark.workloads.base import (
    ImplementationSpec,
    Inputs,
    StepFunction,
    Workload,
    apply_eager_rope,
    import_liger_rope,
    run_in_fp32,
)
from flashpos_bench.common import schemes

# Only this many tokens, at the end of each sequence, are validated.
_SAMPLED_TOKEN_COUNT = 256


class _ElementwiseWorkload(Workload):
    """If `case.rope` is None the reference is the identity, which validates the copy that serves as a lower bound."""

    def compute_reference(self, start_position: int, *tensors: Tensor) -> Tensor | Sequence[Tensor | None]:
        """Encode `tensors`, whose first token is at `start_position`."""
        raise NotImplementedError

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        sampled_inputs = Inputs(*(tuple(self.sample_outputs(inputs, tensors)) for tensors in inputs))
        start_position = max(self.case.size - _SAMPLED_TOKEN_COUNT, 0)
        return inputs, run_in_fp32(partial(self.compute_reference, start_position), sampled_inputs, self.case.backward)

    def sample_outputs(self, inputs: Inputs, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [output[:, -_SAMPLED_TOKEN_COUNT:] for output in outputs]

    def reset_inputs(self, inputs: Inputs) -> None:
        """Refill the inputs: repeated in-place RoPE with an attention factor above 1 overflows to infinity."""
        if not self.uninitialized:
            for tensor in inputs.arguments:
                tensor.normal_()

    def build_copy(self) -> StepFunction:
        return lambda *tensors: [x.clone() for x in tensors]


_COPY_SPEC = ImplementationSpec(_ElementwiseWorkload.build_copy, {"rope": None}, needs_compilation=False)


class RopeWorkload(_ElementwiseWorkload):
    """RoPE. The arguments are q and k."""

    def make_inputs(self) -> Inputs:
        q, k, _ = self.make_qkv(self.case.batch_size, self.case.size)
        if not self.case.backward:
            return Inputs((q, k))
        return Inputs((q, k), (self.make_random_tensor(*q.shape), self.make_random_tensor(*k.shape)))

    def compute_reference(self, start_position: int, *tensors: Tensor) -> Sequence[Tensor | None]:
        q, k = tensors
        return tensors if self.rope is None else reference.apply_rope(q, k, self.rope, start_position)

    def count_bytes_moved(self) -> int:
        case = self.case
        qk_bytes = self.count_tokens() * (case.num_heads + case.num_kv_heads) * case.head_dim * self.dtype.itemsize
        return qk_bytes * (4 if case.backward else 2)

    def build_flashpos(self, in_place: bool = True) -> StepFunction:
        # In a backward case q and k are leaves, not projection outputs, and autograd forbids modifying leaves in place.
        apply_rope = fp.apply_rope_ if in_place and not self.case.backward else fp.apply_rope
        rope = self.rope
        return lambda q, k: apply_rope(q, k, rope)

    def build_with_tables(self, apply_rope: StepFunction = apply_eager_rope) -> StepFunction:
        """Build a step that calls `apply_rope(q, k, cos, sin)` with precomputed tables."""
        cos, sin = self.make_rope_tables(0, self.case.size)
        return lambda q, k: apply_rope(q, k, cos, sin)

    def build_flashpos_with_tables(self) -> StepFunction:
        tables = fp.RopeTables(*self.make_rope_tables(0, self.case.size), head_dim=self.case.head_dim, pairing="half")
        return lambda q, k: fp.apply_rope(q, k, tables)

    def build_flashinfer(self) -> StepFunction:
        from flashinfer.rope import apply_rope_pos_ids_inplace

        positions = torch.arange(self.case.size, dtype=torch.int32, device=self.device).repeat(self.case.batch_size)

        def apply_rope(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
            apply_rope_pos_ids_inplace(q.flatten(0, 1), k.flatten(0, 1), positions, rope_theta=self.rope.base)
            return q, k

        return apply_rope

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(build_flashpos),
        "flashpos, copying": ImplementationSpec(partial(build_flashpos, in_place=False)),
        "flashpos, tables": ImplementationSpec(build_flashpos_with_tables),
        "flashpos.compat": ImplementationSpec(
            partial(build_with_tables, apply_rope=compat.liger_rotary_pos_emb), heads_first=True
        ),
        "eager": ImplementationSpec(build_with_tables, heads_first=True, needs_compilation=False),
        "torch.compile": ImplementationSpec(lambda self: self.compile(self.build_with_tables()), heads_first=True),
        "Liger": ImplementationSpec(lambda self: self.build_with_tables(import_liger_rope()), heads_first=True),
        "FlashInfer": ImplementationSpec(build_flashinfer),
        f"{LOWER_BOUND_PREFIX}copy": _COPY_SPEC,
    } | {
        f"flashpos, {name}": ImplementationSpec(lambda self: self.build_flashpos(), {"rope": name})
        for name in schemes.SCALING_NAMES
    }


class SinusoidalWorkload(_ElementwiseWorkload):
    """Adding the sinusoidal encoding. The argument is x, of shape [batch, seq, num_heads * head_dim]."""

    @property
    def hidden_size(self) -> int:
        return self.case.num_heads * self.case.head_dim

    def make_inputs(self) -> Inputs:
        return Inputs((self.make_random_tensor(self.case.batch_size, self.case.size, self.hidden_size),))

    def _make_table(self, seqlen: int, dtype: torch.dtype, start_position: int = 0) -> Tensor:
        return reference.sinusoidal(seqlen, self.hidden_size, dtype=dtype, device=self.device, positions=start_position)

    def compute_reference(self, start_position: int, *tensors: Tensor) -> Tensor:
        (x,) = tensors
        return x if self.rope is None else x + self._make_table(x.shape[1], x.dtype, start_position)

    def count_bytes_moved(self) -> int:
        return 2 * self.count_tokens() * self.hidden_size * self.dtype.itemsize

    def build_with_table(self) -> StepFunction:
        table = self._make_table(self.case.size, self.dtype)
        return lambda x: x.add_(table)

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(lambda self: fp.add_sinusoidal_),
        "eager, with a table": ImplementationSpec(build_with_table, needs_compilation=False),
        f"{LOWER_BOUND_PREFIX}copy": _COPY_SPEC,
    }
