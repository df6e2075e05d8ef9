"""The op that merges partial attention results by their log-sum-exp, and its gradients."""

import math

from torch import Tensor

from flashpos import reference
from flashpos.ops.base import NoSettings, Op, OpResults, SavedForward
from flashpos_kernels.attention.merge import PartialResults, plan_merge_attention
from flashpos_kernels.runtime.codegen import TensorGroups


class _MergeAttention(Op[NoSettings]):
    name = "merge_attention"
    group_types = (PartialResults,)
    launcher = plan_merge_attention
    num_results = num_differentiable_inputs = 2

    def run_cpu(self, tensor_groups: TensorGroups, settings: NoSettings, spec: str | None, offset: int) -> OpResults:
        outs, lses = tensor_groups[0]
        out, lse = reference.merge_attention(outs.unbind(), lses.unbind())
        return out.contiguous(), lse.contiguous()

    def create_fake_results(self, tensor_groups: TensorGroups, settings: NoSettings) -> OpResults:
        return tuple(x.new_empty(x.shape[1:]) for x in tensor_groups[0])

    def backward(self, saved: SavedForward[NoSettings], *gradients: Tensor) -> OpResults:
        """Differentiate out = sum(weights * outs) and lse = logsumexp(lses), where weights = softmax(lses)."""
        outs, lses = saved.tensor_groups[0]
        (out, lse), (d_out, d_lse) = saved.results, gradients
        has_keys = lses != -math.inf
        weights = (lses - lse).exp().where(has_keys, 0)
        centered_d_weights = ((outs.float() - out) * d_out).sum(-1).transpose(-1, -2)
        d_outs = (weights.transpose(-1, -2)[..., None] * d_out).to(outs.dtype)
        d_lses = (weights * (centered_d_weights + d_lse)).where(has_keys, 0)
        return d_outs, d_lses


merge_op = _MergeAttention()
