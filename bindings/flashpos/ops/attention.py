"""The ops behind `attention` and `packed_attention`, and their gradients."""

import torch
from torch import Tensor

from flashpos.cpu import attention, rope
from flashpos.ops.base import Op, OpResults, SavedForward
from flashpos.ops.rope import RotaryOp
from flashpos_kernels.attention import backward
from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.launchers import (
    AttentionTensors,
    BackwardSettings,
    plan_attention,
    plan_attention_backward,
    plan_rope_attention,
)
from flashpos_kernels.position.rope import AngleTensors, QkTensors
from flashpos_kernels.runtime.codegen import RunFunction, TensorGroups


def _reduce_slope_gradient(row_gradients: Tensor, slopes: Tensor, cu_seqlens_q: Tensor | None) -> Tensor:
    """Sum `row_gradients`, [batch, heads, queries] or [heads, tokens], to the shape of `slopes`, deterministically."""
    if cu_seqlens_q is None:
        return row_gradients.sum(-1).sum_to_size(slopes.shape)
    if slopes.ndim == 1:
        return row_gradients.sum(-1)
    # A segment sum for each packed sequence, as differences of float64 prefix sums.
    prefix_sums = torch.nn.functional.pad(row_gradients.double().cumsum(-1), (1, 0))
    boundaries = cu_seqlens_q.long().clamp(0, row_gradients.shape[-1])
    return prefix_sums[:, boundaries].diff().T.float().contiguous()


def _select_differentiated_inputs(tensors: AttentionTensors, settings: BackwardSettings) -> tuple[Tensor | None, ...]:
    """Return q, k, v, the slopes and the sinks, with None for slopes or sinks that need no gradient."""
    slopes = tensors.alibi_slopes if settings.slopes_wanted else None
    sinks = tensors.sinks if settings.sinks_wanted else None
    return *tensors[:3], slopes, sinks


class _Attention(Op[AttentionSettings]):
    name = "attention"
    group_types = (AttentionTensors,)
    settings_type = AttentionSettings
    launcher = plan_attention
    num_results, num_differentiable_inputs = 2, 5
    materializes_gradients = caches_last_layout = False

    def run_cpu(
        self, tensor_groups: TensorGroups, settings: AttentionSettings, spec: str | None, offset: int
    ) -> OpResults:
        return attention.compute_attention(tensor_groups[0], settings)

    def create_fake_results(self, tensor_groups: TensorGroups, settings: AttentionSettings) -> OpResults:
        return attention.allocate_outputs(tensor_groups[0].q, tensor_groups[0].v.shape[-1])

    def backward(self, saved: SavedForward[AttentionSettings], *gradients: Tensor | None) -> OpResults:
        (out, lse), (d_out, d_lse) = saved.results, gradients
        backward_inputs = backward.BackwardInputs(out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse)
        settings = BackwardSettings(saved.settings, *saved.needs_gradient[3:])
        return _backward_op((saved.tensor_groups[0], backward_inputs), settings)


class _RopeAttention(RotaryOp[AttentionSettings]):
    """RoPE and attention as one launch plan, for a call that needs no gradients."""

    name = "rope_attention"
    group_types = AttentionTensors, AngleTensors
    settings_type = AttentionSettings
    launcher = plan_rope_attention
    num_results = 2

    def run_cpu(
        self, tensor_groups: TensorGroups, settings: AttentionSettings, spec: str | None, offset: int
    ) -> OpResults:
        assert spec is not None
        tensors, angles = tensor_groups
        q, k = rope.rotate_qk(QkTensors(tensors.q, tensors.k), angles, spec, offset, inverse=False)
        return attention.compute_attention(tensors._replace(q=q, k=k), settings)

    def create_fake_results(self, tensor_groups: TensorGroups, settings: AttentionSettings) -> OpResults:
        return attention_op.create_fake_results(tensor_groups, settings)


class _AttentionBackward(Op[BackwardSettings]):
    name = "attention_backward"
    group_types = AttentionTensors, backward.BackwardInputs
    settings_type = BackwardSettings
    launcher = plan_attention_backward
    num_results = 5
    # All inputs count as differentiable, so that a second derivative raises instead of silently being 0.
    num_differentiable_inputs = len(AttentionTensors._fields) + len(backward.BackwardInputs._fields)
    saves_inputs_and_results = False

    def wrap_launch(self, run: RunFunction, settings: BackwardSettings) -> RunFunction:
        def run_and_reduce(tensor_groups: TensorGroups, offset: int) -> OpResults:
            """Launch the kernels, then reduce their per-row gradients of the slopes and the sinks."""
            tensors = tensor_groups[0]
            *qkv_gradients, d_slopes, d_sinks = run(tensor_groups, offset)
            if d_slopes is not None:
                d_slopes = _reduce_slope_gradient(d_slopes, tensors.alibi_slopes, tensors.cu_seqlens_q)
            if d_sinks is not None:
                d_sinks = d_sinks.sum(-1).sum_to_size(tensors.sinks.shape).to(tensors.sinks.dtype)
            return *qkv_gradients, d_slopes, d_sinks

        return run_and_reduce if settings.slopes_wanted or settings.sinks_wanted else run

    def run_cpu(
        self, tensor_groups: TensorGroups, settings: BackwardSettings, spec: str | None, offset: int
    ) -> OpResults:
        tensors, (_, _, d_out, d_lse) = tensor_groups
        fp32_gradients = attention.compute_attention_backward(tensors, d_out, d_lse, settings.attention)
        pairs = zip(_select_differentiated_inputs(tensors, settings), fp32_gradients, strict=True)
        return tuple(None if x is None or gradient is None else gradient.to(x.dtype) for x, gradient in pairs)

    def create_fake_results(self, tensor_groups: TensorGroups, settings: BackwardSettings) -> OpResults:
        inputs = _select_differentiated_inputs(tensor_groups[0], settings)
        return tuple(None if x is None else x.new_empty(x.shape) for x in inputs)


attention_op, rope_attention_op, _backward_op = _Attention(), _RopeAttention(), _AttentionBackward()
