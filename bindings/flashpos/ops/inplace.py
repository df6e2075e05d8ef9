"""The base class of in-place ops, which mutate the caller's tensors and record the mutation for autograd."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from flashpos.core import inplace_checks
from flashpos.core.schema import flatten_tuple
from flashpos.ops.base import Op, OpResults, SavedForward
from flashpos.schemes.rope import Rope
from flashpos_kernels.runtime.codegen import RunFunction, TensorGroups


class _RecordWrite(torch.autograd.Function):
    """Records in the autograd graph that the caller has mutated x. The backward is `compute_gradient(d_x, *saved)`.

    It takes one tensor, since a Function that marks a view dirty may return only one.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, compute_gradient: Callable[..., Tensor], *saved: Tensor | None) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(*saved)
        ctx.compute_gradient = compute_gradient
        return x

    @staticmethod
    def backward(ctx: Any, *d_x: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return ctx.compute_gradient(*d_x, *saved), None, *[None] * len(saved)


class InPlaceOp[Settings: tuple[object, ...]](Op[Settings]):
    """Overwrites the differentiable inputs of `out_of_place_op` with its results.

    The backward pass of `out_of_place_op` must not need the values of those inputs.
    """

    out_of_place_op: ClassVar[Op]
    num_results = 0

    def get_mutated_fields(self) -> tuple[str, ...]:
        return self.group_types[0]._fields[: self.out_of_place_op.num_differentiable_inputs]

    def _get_targets(self, tensor_groups: TensorGroups) -> list[tuple[str, Tensor]]:
        """Return (name, tensor) for each mutated tensor that is not None."""
        named_tensors = zip(self.get_mutated_fields(), tensor_groups[0], strict=False)
        return [(name, x) for name, x in named_tensors if x is not None]

    def _copy_to_targets(self, tensor_groups: TensorGroups, results: OpResults) -> OpResults:
        for (_, x), result in zip(self._get_targets(tensor_groups), results, strict=False):
            x.copy_(result)
        return ()

    def _validate_targets(self, tensor_groups: TensorGroups, records_gradients: bool) -> None:
        for name, x in self._get_targets(tensor_groups):
            inplace_checks.validate_writable(name, x, records_gradients)

    def run_cpu(self, tensor_groups: TensorGroups, settings: Settings, spec: str | None, offset: int) -> OpResults:
        return self._copy_to_targets(tensor_groups, self.out_of_place_op.run_cpu(tensor_groups, settings, spec, offset))

    def records_gradients(self, tensor_groups: TensorGroups) -> bool:
        return self.out_of_place_op.records_gradients(tensor_groups)

    def add_write_checks(self, run: RunFunction, tensor_groups: TensorGroups) -> RunFunction:
        targets = self._get_targets(tensor_groups)
        target_count = len(targets)
        validate_disjoint = inplace_checks.build_overlap_check(*flatten_tuple(tuple(targets)))

        def run_with_checks(tensor_groups: TensorGroups, offset: int) -> OpResults:
            mutated = tensor_groups[0][:target_count]
            if not torch.is_inference_mode_enabled() and (mutated[0].is_inference() or mutated[-1].is_inference()):
                self._validate_targets(tensor_groups, records_gradients=False)
            if validate_disjoint:
                validate_disjoint(*mutated)
            run(tensor_groups, offset)
            torch.autograd.graph.increment_version(mutated)
            return ()

        return run_with_checks

    def add_autograd(
        self, run: RunFunction, records_gradients: bool, settings: Settings, spec: str | None
    ) -> RunFunction:
        return functools.partial(self._run_with_autograd, run, settings, spec) if records_gradients else run

    def _run_with_autograd(
        self, run: RunFunction, settings: Settings, spec: str | None, tensor_groups: TensorGroups, offset: int
    ) -> OpResults:
        self._validate_targets(tensor_groups, records_gradients=True)
        input_count = self.out_of_place_op.num_differentiable_inputs
        # Autograd cannot save inference tensors, and would raise only after the write.
        saved_tensors = [
            x.clone() if x is not None and x.is_inference() else x for x in flatten_tuple(tensor_groups)[input_count:]
        ]
        with torch.no_grad():
            run(tensor_groups, offset)

        def compute_gradient(d_x: Tensor, *saved_tensors: Tensor | None) -> Tensor:
            """Differentiate one target, as the first input of `out_of_place_op` with the other targets omitted."""
            rope, omitted = Rope.from_spec(spec) if spec else None, [None] * (input_count - 1)
            saved_groups = self.group_tensors(iter([None, *omitted, *saved_tensors]))
            saved = SavedForward(saved_groups, (), settings, rope, offset, (True,))
            return self.out_of_place_op.backward(saved, d_x, *omitted)[0]

        for _, x in self._get_targets(tensor_groups):
            if x.requires_grad:
                _RecordWrite.apply(x, compute_gradient, *saved_tensors)
        return ()

    def call_dispatcher(
        self, settings: Settings, spec: str | None, tensor_groups: TensorGroups, offset: int
    ) -> OpResults:
        targets, records_gradients = self._get_targets(tensor_groups), self.records_gradients(tensor_groups)
        self._validate_targets(tensor_groups, records_gradients)
        if len(targets) == 2 and targets[0][1] is targets[1][1]:
            raise inplace_checks.create_overlap_error(targets[0][0], targets[1][0])
        if records_gradients:
            # Compiled code that ignores the result of a mark_dirty Function can skip its backward, so copy instead.
            results = self.out_of_place_op.call_dispatcher(settings, spec, tensor_groups, offset)
            return self._copy_to_targets(tensor_groups, results)
        return super().call_dispatcher(settings, spec, tensor_groups, offset)
