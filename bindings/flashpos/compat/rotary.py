"""flash-attn's `apply_rotary_emb` functions, and Liger's `liger_rotary_pos_emb`."""

from typing import Any

import torch
from torch import Tensor

from flashpos.compat.conventions import validate_per_sequence_tensor
from flashpos.core import inplace_checks, torch_private, validation
from flashpos.functional.rope import validate_rope_inputs
from flashpos.ops.rope import FORWARD_ROTATION, rope_in_place_op, rope_op, transpose_qk
from flashpos.schemes.positions import locate_packed_tokens, split_positions
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.position.rope import AngleTensors, QkTensors, RopeSettings
from flashpos_kernels.runtime.codegen import TensorGroups

# Q or K inside a stacked QKV or KV tensor: its index on axis 2, and its cos and sin tables.
type _Projection = tuple[int | slice, Tensor, Tensor]

_HEADS_FIRST_SETTINGS = RopeSettings(heads_first=True)
_layout_ropes: dict[tuple[int, int, bool], Rope] = {}


def get_layout_rope(head_dim: int, rotary_dim: int, interleaved: bool) -> Rope:
    """Return a `Rope` that gives only the channel layout for a caller's tables.

    It is cached, since constructing one takes longer than the rest of a call.
    """
    cache_key = None if torch.compiler.is_compiling() else (head_dim, rotary_dim, interleaved)
    rope = None if cache_key is None else _layout_ropes.get(cache_key)
    if rope is None:
        rope = Rope(head_dim, pairing="interleaved" if interleaved else "half", rotary_dim=rotary_dim)
        if cache_key is not None:
            _layout_ropes[cache_key] = rope
    return rope


def parse_rotary_tables(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Rope, Tensor, Tensor]:
    """Return the channel layout that flash-attn's half-width tables imply for `x`, and the tables in one dtype."""
    if not isinstance(cos, Tensor) or cos.ndim != 2:
        actual = list(cos.shape) if isinstance(cos, Tensor) else type(cos).__name__
        raise ValueError(f"the rotary cos must be a tensor [positions, rotary_dim / 2], got {actual}")
    if isinstance(sin, Tensor) and sin.dtype != cos.dtype:
        cos, sin = cos.float(), sin.float()
    return get_layout_rope(x.shape[-1], 2 * cos.shape[1], bool(interleaved)), cos, sin


class _UntrackedRotation(torch.autograd.Function):
    """Rotates `x` in place without marking it dirty, as flash-attn does. Only the result has the RoPE gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: AngleTensors, rope: Rope, offset: int) -> Tensor:
        # `.data` has its own version counter. Incrementing that of a view would invalidate its `unbind` siblings.
        with torch.inference_mode(x.is_inference()):
            rotated = x.data
            rope_in_place_op((QkTensors(rotated, None), angles), FORWARD_ROTATION, validate_rope_inputs, rope, offset)
        if torch_private.get_view_base(x) is None:
            torch.autograd.graph.increment_version(x)
        ctx.saved_arguments = angles, rope, offset
        return rotated

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        angles, rope, offset = ctx.saved_arguments
        tensor_groups = QkTensors(grad_outputs[0], None), angles
        grad_x = rope_op(tensor_groups, RopeSettings(inverse=True), None, rope, offset)[0]
        return grad_x, None, None, None


def _is_compiled_leaf(x: Tensor) -> bool:
    """Return True under torch.compile if `x` is a leaf that records gradients, or a view of one."""
    if not (torch.compiler.is_compiling() and x.requires_grad and torch.is_grad_enabled()):
        return False
    base = torch_private.get_view_base(x)
    return x.is_leaf or (base is not None and base.is_leaf)


def _overwrite_leaf(x: Tensor, rotated: Tensor) -> Tensor:
    """Copy `rotated` to `x` without recording it, and return `rotated`, which alone has the rotation's gradient."""
    with torch.no_grad():
        x.detach().copy_(rotated)
    return rotated


def _rotate_in_place(x: Tensor, angles: AngleTensors, rope: Rope, offset: int) -> Tensor:
    """Rotate `x` in place, even if autograd forbids writing to it."""
    if _is_compiled_leaf(x):
        rotated = rope_op((QkTensors(x, None), angles), FORWARD_ROTATION, validate_rope_inputs, rope, offset)[0]
        return _overwrite_leaf(x, rotated)
    try:
        inplace_checks.validate_writable("x", x, records_gradients=True)
    except ValueError:
        return _UntrackedRotation.apply(x, angles, rope, offset)
    rope_in_place_op((QkTensors(x, None), angles), FORWARD_ROTATION, validate_rope_inputs, rope, offset)
    return x


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Apply RoPE to the first rotary_dim channels of each head of `x`, with gradients for `x`.

    Args:
        x: fp16, bf16 or fp32 [batch, seq, heads, head_dim], or [tokens, heads, head_dim] with `cu_seqlens`.
        cos: Floating-point [positions, rotary_dim / 2], on the device of `x`.
        sin: The matching sines.
        interleaved: True pairs channels (2i, 2i + 1), and False pairs (i, i + rotary_dim / 2).
        inplace: Whether to overwrite `x`. If `x` is a leaf or an `unbind` view that requires gradients, only the
            returned tensor has the rotation's gradient.
        seqlen_offsets: The position of each sequence's first token: an int, or int32 or int64 [batch].
        cu_seqlens: int32 or int64 [batch + 1]: the cumulative lengths of packed sequences, from 0.
        max_seqlen: Ignored.

    Returns:
        The rotated tensor, with the shape and dtype of `x`.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or a device is invalid, a table requires gradients, or a position is outside the tables.
            With `cu_seqlens` or a tensor of offsets, such a position can give NaN instead.
    """
    validation.validate_tensor("x", x, validation.FLOAT_DTYPES)
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x must be [batch, seq, heads, dim], or [tokens, heads, dim] with cu_seqlens, got {list(x.shape)}"
        )
    positions = seqlen_offsets
    if cu_seqlens is not None:
        validation.validate_cu_seqlens("cu_seqlens", cu_seqlens, x.device)
        seq_indices, local_positions = locate_packed_tokens(cu_seqlens, x.shape[0], cu_seqlens)
        if isinstance(seqlen_offsets, Tensor):
            validate_per_sequence_tensor("seqlen_offsets", seqlen_offsets, cu_seqlens.shape[0] - 1, x.device)
            # The extra entry is for padding tokens after the last sequence.
            positions = local_positions + torch.nn.functional.pad(seqlen_offsets, (0, 1))[seq_indices]
        else:
            positions = local_positions + validation.validate_integer("seqlen_offsets", seqlen_offsets, minimum=0)
    elif isinstance(seqlen_offsets, Tensor):
        validate_per_sequence_tensor("seqlen_offsets", seqlen_offsets, x.shape[0], x.device)
        positions = seqlen_offsets[:, None] + torch.arange(x.shape[1], device=x.device)
    rope, cos, sin = parse_rotary_tables(x, cos, sin, interleaved)
    position_ids, offset = split_positions(positions)
    angles = AngleTensors(cos, sin, position_ids)
    if inplace:
        return _rotate_in_place(x, angles, rope, offset)
    return rope_op((QkTensors(x, None), angles), FORWARD_ROTATION, validate_rope_inputs, rope, offset)[0]


class _UntrackedProjectionRotation(torch.autograd.Function):
    """Rotates the projections in a stacked QKV or KV tensor in place, without marking it dirty."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, projections: list[_Projection], interleaved: bool, seqlen_offsets: int | Tensor
    ) -> Tensor:
        with torch.inference_mode(x.is_inference()):
            rotated = x.data
            for index, cos, sin in projections:
                apply_rotary_emb(rotated[:, :, index], cos, sin, interleaved, True, seqlen_offsets)
        # The caller may advance its offsets in place before backward.
        saved_offsets = seqlen_offsets.clone() if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
        ctx.saved_arguments = projections, interleaved, saved_offsets
        return rotated

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        projections, interleaved, seqlen_offsets = ctx.saved_arguments
        grad_x = grad_outputs[0].clone(memory_format=torch.contiguous_format)
        for index, cos, sin in projections:
            apply_rotary_emb(grad_x[:, :, index], cos, -sin, interleaved, True, seqlen_offsets)
        return grad_x, None, None, None


def _rotate_projections(
    x: Tensor, projections: list[_Projection], interleaved: bool, seqlen_offsets: int | Tensor
) -> Tensor:
    if _is_compiled_leaf(x):
        return _overwrite_leaf(x, _rotate_projections(x.clone(), projections, interleaved, seqlen_offsets))
    if x.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return _UntrackedProjectionRotation.apply(x, projections, interleaved, seqlen_offsets)
    for index, cos, sin in projections:
        apply_rotary_emb(x[:, :, index], cos, sin, interleaved, True, seqlen_offsets)
    return x


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Apply RoPE in place to Q and K in a stacked QKV tensor.

    Args:
        qkv: fp16, bf16 or fp32 [batch, seq, 3, heads, head_dim], or for GQA
            [batch, seq, num_heads_q + 2 * kv_heads, head_dim].
        cos: Floating-point [positions, rotary_dim / 2], on the device of `qkv`.
        sin: The matching sines.
        cos_k: Separate cosines for K, as XPos needs. None uses `cos`.
        sin_k: Separate sines for K. None uses `sin`.
        interleaved: True pairs channels (2i, 2i + 1), and False pairs (i, i + rotary_dim / 2).
        seqlen_offsets: The position of each sequence's first token: an int, or int32 or int64 [batch].
        num_heads_q: The number of query heads. It is required if `qkv` has four dimensions.

    Returns:
        A tensor that shares the memory of `qkv`. Use it in place of `qkv`: only it has the rotation's gradient.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or a device is invalid, or an int offset puts a position outside the tables.
    """
    validation.validate_tensor("qkv", qkv, validation.FLOAT_DTYPES)
    q_index: int | slice = 0
    k_index: int | slice = 1
    num_k_and_v_heads = qkv.shape[2] - num_heads_q if qkv.ndim == 4 and num_heads_q is not None else 0
    if num_heads_q is not None and num_k_and_v_heads > 0 and num_k_and_v_heads % 2 == 0:
        q_index = slice(num_heads_q)
        k_index = slice(num_heads_q, num_heads_q + num_k_and_v_heads // 2)
    elif qkv.ndim != 5 or qkv.shape[2] != 3:
        raise ValueError(
            "qkv must be [batch, seq, 3, heads, dim], or [batch, seq, num_heads_q + 2 * kv_heads, dim] with "
            f"num_heads_q, got {list(qkv.shape)} and num_heads_q={num_heads_q}"
        )
    cos_k = cos if cos_k is None else cos_k
    sin_k = sin if sin_k is None else sin_k
    return _rotate_projections(qkv, [(q_index, cos, sin), (k_index, cos_k, sin_k)], interleaved, seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Apply RoPE in place to K in a stacked KV tensor.

    Args:
        kv: fp16, bf16 or fp32 [batch, seq, 2, kv_heads, head_dim].
        cos: Floating-point [positions, rotary_dim / 2], on the device of `kv`.
        sin: The matching sines.
        interleaved: True pairs channels (2i, 2i + 1), and False pairs (i, i + rotary_dim / 2).
        seqlen_offsets: The position of each sequence's first token: an int, or int32 or int64 [batch].

    Returns:
        A tensor that shares the memory of `kv`. Use it in place of `kv`: only it has the rotation's gradient.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or a device is invalid, or an int offset puts a position outside the tables.
    """
    validation.validate_tensor("kv", kv, validation.FLOAT_DTYPES)
    if kv.ndim != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv must be [batch, seq, 2, heads, dim], got {list(kv.shape)}")
    return _rotate_projections(kv, [(0, cos, sin)], interleaved, seqlen_offsets)


def _validate_heads_first_inputs(
    tensor_groups: TensorGroups, settings: RopeSettings, rope: Rope | RopeTables, offset: int
) -> None:
    qk, angles = tensor_groups
    validate_rope_inputs((transpose_qk(qk), angles), settings, rope, offset)


def liger_rotary_pos_emb(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply RoPE with the "half" pairing to q and k in transformers' layout, with gradients for both.

    Unlike Liger, it never overwrites its inputs.

    Args:
        q: fp16, bf16 or fp32 [batch, heads, seq, head_dim].
        k: fp16, bf16 or fp32 [batch, kv_heads, seq, head_dim].
        cos: Each token's cosines, [batch or 1, seq, width] or [seq, width]. A heads axis of size 1 is also accepted.
            As in Liger, only the first rotary_dim / 2 columns are read.
        sin: The matching sines.
        position_ids: Ignored, as in Liger: the tables already have one row for each token.
        unsqueeze_dim: The heads axis of q and k, which must be 1.
        rotary_dim: The number of leading channels to rotate. None is min(width, head_dim), rounded down to an even
            number, so half-width tables require it.

    Returns:
        The rotated q and k, as new tensors with the same shapes and dtypes.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or a device is invalid, `unsqueeze_dim` is not 1, or a table requires gradients.
    """
    if unsqueeze_dim != 1:
        raise ValueError(f"unsqueeze_dim must be 1, for [batch, heads, seq, head_dim] tensors, got {unsqueeze_dim}")
    for name, x in (("q", q), ("k", k)):
        validation.validate_tensor(name, x, validation.FLOAT_DTYPES)
        if x.ndim != 4:
            raise ValueError(f"{name} must be [batch, heads, seq, head_dim], got {list(x.shape)}")
    if cos.ndim == 4:
        heads_axis = 1 if cos.shape[1] == 1 else 2
        cos, sin = cos.squeeze(heads_axis), sin.squeeze(heads_axis)
    head_dim, table_width = q.shape[-1], cos.shape[-1]
    if rotary_dim is None:
        rotary_dim = min(table_width, head_dim) // 2 * 2  # An unpaired last channel is copied unchanged.
    if table_width > rotary_dim // 2 and table_width != rotary_dim:
        cos, sin = cos[..., : rotary_dim // 2], sin[..., : rotary_dim // 2]
    rope = get_layout_rope(head_dim, rotary_dim, False)
    angles = AngleTensors(cos, sin)
    if q.dtype == k.dtype:
        return rope_op((QkTensors(q, k), angles), _HEADS_FIRST_SETTINGS, _validate_heads_first_inputs, rope)
    # One launch takes one dtype.
    q = rope_op((QkTensors(q, None), angles), _HEADS_FIRST_SETTINGS, _validate_heads_first_inputs, rope)[0]
    k = rope_op((QkTensors(k, None), angles), _HEADS_FIRST_SETTINGS, _validate_heads_first_inputs, rope)[0]
    return q, k
