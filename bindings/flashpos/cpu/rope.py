"""RoPE for CPU tensors, through the reference implementation."""

import math

import torch
from torch import Tensor

from flashpos import reference
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.position.rope import AngleTensors, QkTensors
from flashpos_kernels.position.rotation import INVALID_POSITION


def build_rope(spec: str, cos: Tensor | None, sin: Tensor | None) -> Rope | RopeTables:
    """Reconstruct the caller's `Rope` or `RopeTables` from an op's arguments."""
    rope = Rope.from_spec(spec)
    if cos is None or sin is None:
        return rope
    return RopeTables(cos, sin, head_dim=rope.head_dim, pairing=rope.pairing, rotary_dim=rope.rotary_dim)


def rotate_qk(qk: QkTensors[Tensor], angles: AngleTensors[Tensor], spec: str, offset: int, inverse: bool) -> QkTensors:
    """Return rotated copies of q and k. Without `angles.query_positions`, q takes the last of k's positions."""
    q, k = qk
    rope = build_rope(spec, angles.cos, angles.sin)
    key_positions = offset if angles.positions is None else angles.positions
    if angles.query_positions is None:
        first_query = 0 if k is None else k.shape[-3] - q.shape[-3]
        query_positions = offset + first_query if angles.positions is None else angles.positions[..., first_query:]
        q = reference.rotate(q, rope, query_positions, inverse=inverse)
    else:
        q = reference.rotate(q, rope, angles.query_positions, inverse=inverse)
        is_invalid = torch.atleast_2d(angles.query_positions == INVALID_POSITION.value).flatten(0, -2).any(0)
        q[is_invalid] = math.nan
    if k is not None:
        k = reference.rotate(k, rope, key_positions, inverse=inverse).contiguous()
    return QkTensors(q.contiguous(), k)
