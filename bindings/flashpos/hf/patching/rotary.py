"""The `position_embeddings` that a patched rotary module passes to attention, and their application to q and k."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flashpos.functional.rope import apply_rope
from flashpos.schemes.rope import Rope, RopeTables


class RotaryInputs(NamedTuple):
    """The arguments of `apply_rope`."""

    rope: Rope | RopeTables
    positions: Tensor | None


# An unpatched rotary module returns (cos, sin).
type PositionEmbeddings = RotaryInputs | tuple[Tensor, Tensor]
# transformers' `apply_rotary_pos_emb(q, k, cos, sin)`, on [batch, heads, seq, head_dim].
type RotaryFunction = Callable[..., tuple[Tensor, Tensor]]


def compute_sequence_length(positions: Tensor) -> int:
    """Return the largest position plus one, which is transformers' definition. Synchronizes with the device."""
    return max(int(positions.max().ceil()) + 1, 0)


def build_rotary_inputs(rope: Rope, positions: Tensor) -> RotaryInputs:
    if not positions.is_floating_point():
        return RotaryInputs(rope, positions)
    # The kernels compute angles only for integer positions.
    frequencies = rope.frequencies().to(positions.device)
    return build_tabulated_rotary_inputs(frequencies, rope.amplitude, positions, rope.head_dim, rope.pairing)


def build_tabulated_rotary_inputs(
    frequencies: Tensor, amplitude: float | Tensor, positions: Tensor, head_dim: int, pairing: str
) -> RotaryInputs:
    """Return fp32 cos and sin tables with one row for each token, from fp64 angles."""
    angles = positions[..., None].double() * frequencies
    cos, sin = (angles.cos() * amplitude).float(), (angles.sin() * amplitude).float()
    tables = RopeTables(cos, sin, head_dim=head_dim, pairing=pairing, rotary_dim=2 * len(frequencies))
    return RotaryInputs(tables, None)


def rotate_qk(
    q: Tensor,
    k: Tensor,
    position_embeddings: PositionEmbeddings,
    has_half_width_tables: bool,
    replaced_function: RotaryFunction | None,
) -> tuple[Tensor, Tensor]:
    """Apply RoPE to q and k. `replaced_function` is a third party's replacement for `apply_rotary_pos_emb`, or None."""
    if isinstance(position_embeddings, RotaryInputs):
        if replaced_function is not None:
            raise ValueError(
                "apply_rotary_pos_emb has been replaced, and cannot apply the rope that patch was given: restore "
                "transformers' function, or patch the model without rope="
            )
        # Out of place. In place would move as many bytes, and overwrite outputs that hooks on the projections hold.
        return apply_rope(q, k, position_embeddings.rope, position_embeddings.positions)
    if replaced_function is not None:
        rotated = replaced_function(q.transpose(1, 2), k.transpose(1, 2), *position_embeddings)
        q, k = (x.transpose(1, 2).to(q.dtype) for x in rotated)
        return q, k
    # The tables of an unpatched rotary module may require gradients, or give the two channels of a pair different
    # angles. The kernels support neither, so this is transformers' formula in PyTorch.
    cos, sin = position_embeddings
    if has_half_width_tables:
        cos, sin = torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)
    return _apply_cos_sin(q, cos, sin), _apply_cos_sin(k, cos, sin)


def _apply_cos_sin(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotary_dim = cos.shape[-1]
    x_rotary, x_pass = x[..., :rotary_dim], x[..., rotary_dim:]
    first_half, second_half = x_rotary.chunk(2, -1)
    rotated = x_rotary * cos[..., None, :] + torch.cat([-second_half, first_half], -1) * sin[..., None, :]
    return torch.cat([rotated.to(x.dtype), x_pass], -1)
