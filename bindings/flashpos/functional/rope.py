"""Rotary position embedding (RoPE) of q and k, out of place and in place."""

from typing import overload

from torch import Tensor

from flashpos.core import validation
from flashpos.ops.rope import FORWARD_ROTATION, rope_in_place_op, rope_op
from flashpos.schemes.positions import Positions, build_angle_tensors, validate_angles
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.position.rope import QkTensors
from flashpos_kernels.runtime.codegen import TensorGroups


def validate_rope_inputs(tensor_groups: TensorGroups, settings: object, rope: Rope | RopeTables, offset: int) -> None:
    (q, k), angles = tensor_groups
    validation.validate_tensor("q", q, validation.FLOAT_DTYPES)
    q_shape = q.shape
    if len(q_shape) not in (3, 4):
        raise ValueError(f"q must be [batch, seq, heads, head_dim] or [tokens, heads, head_dim], got {list(q_shape)}")
    if k is not None:
        validation.validate_tensor("k", k, (q.dtype,), q.device)
        k_shape = k.shape
        if (
            len(k_shape) != len(q_shape)
            or k_shape[0] != q_shape[0]
            or k_shape[-3] != q_shape[-3]
            or k_shape[-1] != q_shape[-1]
        ):
            raise ValueError(f"k must have q's shape, {list(q_shape)}, except for the head count, got {list(k_shape)}")
    validate_angles(rope, angles, offset, q, q_shape[-3])


@overload
def apply_rope(q: Tensor, k: Tensor, rope: Rope | RopeTables, positions: Positions = None) -> tuple[Tensor, Tensor]: ...
@overload
def apply_rope(q: Tensor, k: None, rope: Rope | RopeTables, positions: Positions = None) -> tuple[Tensor, None]: ...
def apply_rope(
    q: Tensor, k: Tensor | None, rope: Rope | RopeTables, positions: Positions = None
) -> tuple[Tensor, Tensor | None]:
    """Apply rotary position embedding to q and k, and return the results as new tensors. It is differentiable.

    Args:
        q: [batch, seq, heads, head_dim] or [tokens, heads, head_dim] in fp16, bf16 or fp32, with any strides.
        k: Like q, with any number of heads, or None.
        rope: A `Rope`, or `RopeTables` with the caller's cos and sin. Its head_dim is q's.
        positions: None for 0, 1, 2, ...; an int for the first token's position; or an integer tensor [seq], [1, seq]
            or [batch, seq], or [3, batch, seq] for M-RoPE.

    Returns:
        (rotated q, rotated k), with the inputs' shapes and dtype. The second is None if k is None.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or device is invalid, or `rope` has a length-dependent scaling and `positions` is a tensor
            or a nonzero offset: pass `rope.at_length(n)`. A tensor of positions is not read back, so an entry outside
            the rows of `RopeTables` makes that token's rotated channels NaN.
    """
    angles, offset = build_angle_tensors(rope, positions)
    rotated_q, rotated_k = rope_op((QkTensors(q, k), angles), FORWARD_ROTATION, validate_rope_inputs, rope, offset)
    return rotated_q, None if k is None else rotated_k


@overload
def apply_rope_(
    q: Tensor, k: Tensor, rope: Rope | RopeTables, positions: Positions = None
) -> tuple[Tensor, Tensor]: ...
@overload
def apply_rope_(q: Tensor, k: None, rope: Rope | RopeTables, positions: Positions = None) -> tuple[Tensor, None]: ...
def apply_rope_(
    q: Tensor, k: Tensor | None, rope: Rope | RopeTables, positions: Positions = None
) -> tuple[Tensor, Tensor | None]:
    """Apply rotary position embedding to q and k in place, in one launch with no allocation. It is differentiable.

    Args:
        q: [batch, seq, heads, head_dim] or [tokens, heads, head_dim] in fp16, bf16 or fp32, with any strides.
        k: Like q, with any number of heads, or None. q and k may be disjoint slices of one fused QKV tensor.
        rope: A `Rope`, or `RopeTables` with the caller's cos and sin. Its head_dim is q's.
        positions: None for 0, 1, 2, ...; an int for the first token's position; or an integer tensor [seq], [1, seq]
            or [batch, seq], or [3, batch, seq] for M-RoPE.

    Returns:
        (q, k), the same objects.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: As in `apply_rope`, or q or k overlaps itself or the other, or autograd forbids modifying it.
            Nothing is then written.
    """
    angles, offset = build_angle_tensors(rope, positions)
    tensor_groups = QkTensors(q, k), angles
    run = rope_in_place_op.prepare_call(tensor_groups, FORWARD_ROTATION, validate_rope_inputs, rope, offset)
    run(tensor_groups, offset)
    return q, k
