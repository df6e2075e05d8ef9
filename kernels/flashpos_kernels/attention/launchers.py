"""The launchers of attention over plain or packed tensors: each plans all launches of one forward or backward call."""

from typing import NamedTuple

import torch

from flashpos_kernels.attention.backward import AttentionGradients, BackwardInputs, plan_backward
from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.config import AttentionSettings, make_attention_config
from flashpos_kernels.attention.common.key_norms import plan_key_norms
from flashpos_kernels.attention.common.scores import make_score_params
from flashpos_kernels.attention.common.seqlen_info import plan_batch_info
from flashpos_kernels.attention.decode import plan_decode
from flashpos_kernels.attention.dispatch import (
    DispatchInputs,
    KernelKind,
    KernelSelection,
    select_backward_kernels,
    select_kernel,
)
from flashpos_kernels.attention.forward import plan_forward
from flashpos_kernels.attention.sm90.launchers import NO_ROPE, PendingRope, plan_sm90_forward
from flashpos_kernels.memory.tensor_view import make_view
from flashpos_kernels.position.rope import AngleTensors, QkTensors, make_rope_launch, plan_rope_launch
from flashpos_kernels.position.rotation import Rotation
from flashpos_kernels.runtime.plan import Buffer, Plan


class AttentionTensors[T](NamedTuple):
    """The tensor arguments of attention. The first five are differentiable.

    q, k and v are [batch, tokens, heads, dim], or [tokens, heads, dim] with `cu_seqlens_q` and `cu_seqlens_k`.
    """

    q: T
    k: T
    v: T
    alibi_slopes: T | None = None
    sinks: T | None = None
    key_mask: T | None = None
    key_lengths: T | None = None
    cu_seqlens_q: T | None = None
    cu_seqlens_k: T | None = None
    dropout_seed: T | None = None


class BackwardSettings(NamedTuple):
    """The forward settings, and whether the slopes and sinks need gradients. The field names are in the op schema."""

    attention: AttentionSettings
    slopes_wanted: bool
    sinks_wanted: bool


def make_dispatch_inputs(tensors: AttentionTensors[Buffer], settings: AttentionSettings) -> DispatchInputs:
    """Return the `DispatchInputs` of a call without a KV cache."""
    seqlen_k = tensors.k.shape[-3]
    return DispatchInputs(tensors.q, tensors.k, tensors.v, seqlen_k, settings, tensors.alibi_slopes is not None)


def plan_problem(
    plan: Plan, tensors: AttentionTensors[Buffer], settings: AttentionSettings, selection: KernelSelection
) -> AttentionProblem:
    """Add the launches that precede attention (sequence records and key norms) to `plan`, and return its arguments."""
    q, k, v = tensors.q, tensors.k, tensors.v
    batch = plan_batch_info(
        plan, q, k, tensors.key_mask, tensors.key_lengths, tensors.cu_seqlens_q, tensors.cu_seqlens_k
    )
    norm_block = selection.tiles.block_n if selection.prunes_tiles else 0
    config = make_attention_config(plan.target, q, v, settings, selection.tiles, norm_block=norm_block)
    key_norms = plan_key_norms(plan, k, batch, config, use_pdl=selection.kernel is KernelKind.SM90_FORWARD)
    inputs = AttentionInputs(make_view(q), make_view(k), make_view(v), None, key_norms)
    score_params = make_score_params(settings, q, batch, tensors.alibi_slopes, tensors.sinks, tensors.dropout_seed)
    return AttentionProblem(inputs, batch, score_params, config)


def allocate_attention_outputs(plan: Plan, q: Buffer, v: Buffer, return_lse: bool) -> tuple[Buffer, Buffer]:
    """Allocate the output and the fp32 [..., heads, queries] LSE, which is scratch memory unless `return_lse`."""
    *batch_shape, seqlen_q, num_heads, _ = q.shape
    out = plan.allocate_output((*q.shape[:-1], v.shape[-1]), q.dtype)
    allocate_lse = plan.allocate_output if return_lse else plan.allocate_scratch
    return out, allocate_lse((*batch_shape, num_heads, seqlen_q), torch.float32)


def plan_selected_kernel(
    plan: Plan,
    selection: KernelSelection,
    problem: AttentionProblem,
    return_lse: bool = True,
    key_ranges: Buffer | None = None,
    cache_lengths: Buffer | None = None,
    pending_rope: PendingRope = NO_ROPE,
) -> tuple[Buffer, Buffer]:
    """Add the launches of the selected kernel to `plan`, and return the output and the LSE.

    `key_ranges`, written by an earlier launch, is for the decode kernel, and `pending_rope` for the sm90 kernel.
    `cache_lengths` is updated only if `selection.commits_lengths`.
    """
    out, lse = allocate_attention_outputs(plan, problem.inputs.q.base, problem.inputs.v.base, return_lse)
    if selection.kernel is KernelKind.DECODE:
        plan_decode(plan, problem, selection.tiles, out, lse, key_ranges, cache_lengths)
    elif selection.kernel is KernelKind.SM90_FORWARD:
        plan_sm90_forward(plan, problem, out, lse, cache_lengths, pending_rope)
    else:
        plan_forward(plan, problem, selection.tiles, out, lse)
    return out, lse


def plan_attention(plan: Plan, tensors: AttentionTensors[Buffer], settings: AttentionSettings) -> tuple[Buffer, Buffer]:
    """Plan a forward pass, and return the output and the LSE."""
    selection = select_kernel(make_dispatch_inputs(tensors, settings), plan.target)
    problem = plan_problem(plan, tensors, settings, selection)
    return plan_selected_kernel(plan, selection, problem)


def plan_rope_attention(
    plan: Plan,
    tensors: AttentionTensors[Buffer],
    angles: AngleTensors[Buffer],
    settings: AttentionSettings,
    rotation: Rotation,
) -> tuple[Buffer, Buffer]:
    """Plan RoPE and a forward pass, fused where the selected kernel allows it, and return the output and the LSE.

    The rotated q and k are not returned, so this is only for calls without gradients.
    """
    q, k = tensors.q, tensors.k
    query_positions = angles.query_positions or angles.positions
    rotated_k = plan.allocate_scratch(k.shape, k.dtype)
    # The sm90 kernel rotates Q only for a `Rope`, at an offset or at int64 positions on one axis.
    has_supported_positions = not query_positions or (
        query_positions.dtype == torch.int64 and len(query_positions.shape) < 3
    )
    rotated_pairs = rotation.rotary_dim // 2 if not angles.cos and has_supported_positions else 0
    dispatch_inputs = make_dispatch_inputs(tensors, settings)._replace(k=rotated_k, rotated_pairs=rotated_pairs)
    selection = select_kernel(dispatch_inputs, plan.target)
    pending_rope = NO_ROPE
    if selection.rotates_q:
        # The tile scheduler's launch rotates K, and the attention kernel rotates Q.
        key_angles = angles._replace(query_positions=None)
        rope_launch = make_rope_launch(plan, QkTensors(k, None), QkTensors(rotated_k, None), key_angles, rotation)
        first_index = 0 if angles.query_positions else k.shape[-3] - q.shape[-3]
        pending_rope = PendingRope(rope_launch, rotation, query_positions, first_index)
        tensors = tensors._replace(k=rotated_k)
    else:
        rotated_q = plan.allocate_scratch(q.shape, q.dtype)
        rope_launch = make_rope_launch(plan, QkTensors(q, k), QkTensors(rotated_q, rotated_k), angles, rotation)
        tensors = tensors._replace(q=rotated_q, k=rotated_k)
        # Select again, because `rotated_q` may be TMA-compatible where `q` is not.
        selection = select_kernel(make_dispatch_inputs(tensors, settings), plan.target)
        # With tile pruning the tile scheduler reads the rotated q and k, so RoPE needs its own launch.
        if selection.kernel is KernelKind.SM90_FORWARD and not selection.prunes_tiles:
            pending_rope = PendingRope(rope_launch)
        else:
            plan_rope_launch(plan, rope_launch)
    problem = plan_problem(plan, tensors, settings, selection)
    return plan_selected_kernel(plan, selection, problem, pending_rope=pending_rope)


def plan_attention_backward(
    plan: Plan, tensors: AttentionTensors[Buffer], outputs: BackwardInputs[Buffer], settings: BackwardSettings
) -> AttentionGradients:
    """Plan a backward pass, and return the gradients."""
    dq, dk, dv = (plan.allocate_output(x.shape, x.dtype) for x in (tensors.q, tensors.k, tensors.v))
    d_slopes = plan.allocate_output(outputs.lse.shape, torch.float32) if settings.slopes_wanted else None
    d_sinks = plan.allocate_output(outputs.lse.shape, torch.float32) if settings.sinks_wanted else None
    gradients = AttentionGradients(dq, dk, dv, d_slopes, d_sinks)
    dq_selection, dkv_selection = select_backward_kernels(
        make_dispatch_inputs(tensors, settings.attention), plan.target
    )
    problem = plan_problem(plan, tensors, settings.attention, dq_selection)
    plan_backward(plan, problem, dq_selection.tiles, dkv_selection.tiles, outputs, gradients)
    return gradients
