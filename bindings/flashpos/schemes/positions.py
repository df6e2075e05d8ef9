"""Validation of the `rope` and `positions` arguments, and their conversion to the tensors and offset that ops take."""

from typing import Any

import torch
from torch import Tensor

from flashpos.core import validation
from flashpos.core.torch_private import assume_constant_result
from flashpos.schemes.frequency_table import get_frequency_table
from flashpos.schemes.rope import Rope, RopeTables, validate_tables
from flashpos_kernels.position.rope import AngleTensors
from flashpos_kernels.position.rotation import INVALID_POSITION

# A tensor of position IDs, the position of the first token, or None for 0, 1, 2, …
Positions = Tensor | int | None

_INVALID_POSITION: int = INVALID_POSITION.value
_EMPTY_ANGLE_TENSORS: AngleTensors[Tensor] = AngleTensors()


def split_positions(positions: Positions) -> tuple[Tensor | None, int]:
    """Return (position_ids, 0) for a tensor, and otherwise (None, offset)."""
    if positions is None:
        return None, 0
    if type(positions) is not int:
        if isinstance(positions, Tensor):
            return positions, 0
        if not validation.is_integer(positions):
            raise TypeError(f"positions must be None, an int offset or a tensor of integers, got {positions!r}")
        positions = positions if isinstance(positions, torch.SymInt) else int(positions)
    if not -(2**62) < positions < 2**62:
        raise ValueError(f"positions must be an offset within ±2^62, got {positions}")
    return None, positions


def validate_positions(
    positions: Tensor, batch: int, num_tokens: int, device: torch.device, allow_mrope: bool = False
) -> None:
    """Raise unless `positions` is an integer tensor on `device` with one entry for each token (and M-RoPE axis)."""
    validation.validate_tensor("positions", positions, validation.INTEGER_DTYPES, device)
    shapes = (num_tokens,), (1, num_tokens), (batch, num_tokens)
    if allow_mrope:
        layout = "[seq], [batch, seq] or [3, batch, seq]"
        validation.validate_shape("positions", positions, layout, *shapes, (3, 1, num_tokens), (3, batch, num_tokens))
    else:
        validation.validate_shape("positions", positions, "[seq] or [batch, seq] (three axes need an M-RoPE)", *shapes)


def parse_positions(
    positions: Positions, batch: int, num_tokens: int, device: torch.device, allow_mrope: bool = False
) -> tuple[Tensor | None, int]:
    """Return the result of `split_positions`, with the position IDs validated."""
    position_ids, offset = split_positions(positions)
    if position_ids is not None:
        validate_positions(position_ids, batch, num_tokens, device, allow_mrope)
    return position_ids, offset


def build_angle_tensors(rope: Rope | RopeTables, positions: Positions) -> tuple[AngleTensors[Tensor], int]:
    """Return the tensor group and the offset that an op takes. `validate_angles` validates them."""
    position_ids, offset = split_positions(positions)
    if isinstance(rope, Rope):
        angles = _EMPTY_ANGLE_TENSORS if position_ids is None else AngleTensors(None, None, position_ids)
        return angles, offset
    if not isinstance(rope, RopeTables):
        raise TypeError(f"rope must be a flashpos.Rope or flashpos.RopeTables, got {type(rope).__name__}")
    return AngleTensors(rope.cos, rope.sin, position_ids), offset


@assume_constant_result
def _upload_table_at_compile_time(spec: str, device: torch.device) -> bool:
    """Upload the frequency table during tracing, which keeps it out of a compiled CUDA graph's memory pool."""
    get_frequency_table(spec, device)
    return True


def validate_rope_for_input(rope: Any, cos: Tensor | None, sin: Any, q: Tensor) -> None:
    """Raise unless `rope` and the caller's tables match q. With tables, `rope` gives only the channel layout."""
    head_dim, device = q.shape[-1], q.device
    batch = q.shape[0] if q.ndim == 4 else 1
    if rope.head_dim != head_dim:
        raise ValueError(f"rope.head_dim must equal q's head size, {head_dim}, got {rope.head_dim}")
    if cos is None:
        if torch.compiler.is_dynamo_compiling() and device.type != "meta":
            _upload_table_at_compile_time(rope.spec, device)
        return
    validate_tables(cos, sin, rope.rotary_dim)
    if cos.device != device:
        raise ValueError(f"rope's tables must be on {device}, with the other tensors, got {cos.device}")
    if cos.ndim == 3 and cos.shape[0] not in (1, batch):
        raise ValueError(f"rope's tables must have a batch of 1 or {batch}, got {cos.shape[0]}")
    validation.validate_no_grad("RoPE", cos=cos, sin=sin)


def validate_table_range(cos: Tensor, start: int, end: int) -> None:
    """Raise ValueError unless every position in [start, end) is a row of `cos`."""
    if end > start and (start < 0 or end > cos.shape[-2]):
        raise ValueError(f"positions {start} to {end - 1} must lie within the {cos.shape[-2]} rows of rope's tables")


def validate_angles(
    rope: Rope | RopeTables, angles: AngleTensors[Tensor], offset: int, q: Tensor, num_keys: int
) -> None:
    """Validate a result of `build_angle_tensors`. Its positions are the keys', and queries take the last of them."""
    validate_rope_for_input(rope, angles.cos, angles.sin, q)
    if angles.positions is not None:
        batch = q.shape[0] if q.ndim == 4 else 1
        validate_positions(angles.positions, batch, num_keys, q.device, is_mrope(rope))
        validate_length_independent(rope, "a tensor of positions")
    elif angles.cos is not None:
        # With more queries than keys, the first query precedes the first key.
        first_position = offset + min(num_keys - q.shape[-3], 0)
        validate_table_range(angles.cos, first_position, offset + num_keys)
    elif isinstance(rope, Rope) and rope.depends_on_length and offset != 0:
        # Each chunk of a sequence would get different frequencies: those for its own end position.
        validate_length_independent(rope, "an offset of positions")


def normalize_token_positions(rope: Rope | RopeTables | None, positions: Tensor | None, packed: bool) -> Tensor | None:
    """Return the positions of appended tokens as ops take them: packed M-RoPE's [3, tokens] become [3, 1, tokens]."""
    if positions is None:
        return None
    if rope is None:
        raise ValueError("positions needs rope, got rope=None: ALiBi and the masks use key indices, not positions")
    validation.validate_tensor("positions", positions, validation.INTEGER_DTYPES)
    lacks_batch_axis = packed and is_mrope(rope) and positions.ndim == 2 and positions.shape[0] == 3
    return positions[:, None] if lacks_batch_axis else positions


def validate_token_positions(rope: Rope | RopeTables | None, cos: Tensor | None, positions: Tensor, k: Tensor) -> None:
    """Validate the explicit `positions` of the appended tokens in `k`."""
    batch = k.shape[0] if k.ndim == 4 else 1
    validate_positions(positions, batch, k.shape[-3], k.device, is_mrope(rope))
    validate_length_independent(rope, "a tensor of positions")
    if cos is not None and cos.ndim != 2:
        raise ValueError(f"rope's tables must be [rows, width] when positions index them, got {list(cos.shape)}")


def is_mrope(rope: object) -> bool:
    """Return True if `rope` takes positions on three axes."""
    return isinstance(rope, Rope) and rope.sections is not None


def validate_length_independent(rope: Rope | RopeTables | None, argument_description: str) -> None:
    """Raise ValueError if `rope` depends on the sequence length, which the described argument does not determine."""
    if isinstance(rope, Rope) and rope.depends_on_length:
        raise ValueError(
            f"rope's {type(rope.scaling).__name__} scaling depends on the length of the sequence, which the host "
            f"cannot determine from {argument_description}: pin it with rope.at_length(n)"
        )


def locate_packed_tokens(cu_seqlens: Tensor, num_tokens: int, cu_seqlens_k: Tensor) -> tuple[Tensor, Tensor]:
    """Return each packed token's sequence index, and its position in that sequence.

    The last token of a sequence is aligned to its last key. Padding tokens after the last sequence have position 0.
    """
    token_indices = torch.arange(num_tokens, device=cu_seqlens_k.device)
    sequence_ends = cu_seqlens[1:].long().contiguous()
    seq_indices = torch.searchsorted(sequence_ends, token_indices, right=True)
    # The token index that has position 0 in each sequence, and one more entry for the padding tokens.
    sequence_origins = torch.nn.functional.pad(sequence_ends - cu_seqlens_k.diff(), (0, 1))
    is_in_sequence = seq_indices < sequence_ends.shape[0]
    return seq_indices, (token_indices - sequence_origins[seq_indices]) * is_in_sequence


def compute_packed_positions(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, num_queries: int, num_keys: int, positions: Positions
) -> tuple[Tensor, Tensor]:
    """Return the positions of the packed keys and queries. A sequence's queries take its last keys' positions."""
    if isinstance(positions, Tensor):
        key_positions = positions
    else:
        key_positions = locate_packed_tokens(cu_seqlens_k, num_keys, cu_seqlens_k)[1] + (positions or 0)
    if cu_seqlens_q is cu_seqlens_k and num_queries == num_keys:
        return key_positions, key_positions
    seq_indices, aligned_key_indices = locate_packed_tokens(cu_seqlens_q, num_queries, cu_seqlens_k)
    if positions is None:
        return key_positions, aligned_key_indices
    padded_key_positions = torch.nn.functional.pad(key_positions.long(), (0, 1))
    packed_key_indices = (cu_seqlens_k[seq_indices] + aligned_key_indices).clamp(0, num_keys)
    # A query that precedes the first key of its sequence has no position to take.
    query_positions = padded_key_positions[..., packed_key_indices].where(aligned_key_indices >= 0, _INVALID_POSITION)
    return key_positions, query_positions
