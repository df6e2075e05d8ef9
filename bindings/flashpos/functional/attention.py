"""Attention without a KV cache, on a padded batch or on packed variable-length sequences."""

from typing import Literal, Unpack, overload

import torch
from torch import Tensor

from flashpos.core import attention_options, validation
from flashpos.core.attention_options import ScoreOptions, Window
from flashpos.core.dispatch import get_autocast_dtype
from flashpos.ops.attention import attention_op, rope_attention_op
from flashpos.ops.base import InputValidator, OpResults
from flashpos.ops.rope import FORWARD_ROTATION, rope_op
from flashpos.schemes.dropout import SeededDropout, sample_dropout_seed
from flashpos.schemes.positions import (
    Positions,
    build_angle_tensors,
    compute_packed_positions,
    is_mrope,
    validate_angles,
    validate_length_independent,
    validate_positions,
    validate_rope_for_input,
)
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.launchers import AttentionTensors
from flashpos_kernels.position.rope import AngleTensors, QkTensors
from flashpos_kernels.runtime.codegen import TensorGroups


class _PackedOptions(ScoreOptions, total=False):
    causal: bool
    rope: Rope | RopeTables | None
    positions: Positions
    dropout: float


class _BatchOptions(_PackedOptions, total=False):
    key_lengths: Tensor | None


def _prepare_qkv(
    q: Tensor, k: Tensor, v: Tensor, rope: Rope | RopeTables | None, positions: Positions
) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v, cast if autocast is enabled. Raise ValueError for `positions` without `rope`."""
    if rope is None and positions is not None:
        raise ValueError("positions needs rope, got rope=None: ALiBi and the masks use key indices, not positions")
    if isinstance(q, Tensor) and (dtype := get_autocast_dtype(q)):
        q, k, v = attention_options.cast_float_tensors(dtype, q, k, v)
    return q, k, v


def validate_attention_inputs(tensor_groups: TensorGroups, *_unused: object) -> None:
    tensors = tensor_groups[0]
    (batch, _, heads, _), k_shape, _ = attention_options.validate_qkv(tensors.q, tensors.k, tensors.v)
    key_count, device = k_shape[1], tensors.q.device
    attention_options.validate_slopes_and_sinks(tensors.alibi_slopes, tensors.sinks, batch, heads, device)
    if tensors.key_mask is not None:
        validation.validate_tensor("key_mask", tensors.key_mask, (torch.bool,), device)
        validation.validate_shape("key_mask", tensors.key_mask, "[batch, keys]", (batch, key_count))
    if tensors.key_lengths is not None:
        validation.validate_tensor("key_lengths", tensors.key_lengths, validation.LENGTH_DTYPES, device)
        validation.validate_shape("key_lengths", tensors.key_lengths, "[batch]", (batch,))


def _validate_packed_inputs(tensor_groups: TensorGroups, *_unused: object) -> None:
    tensors = tensor_groups[0]
    (_, heads, _), k_shape, _ = attention_options.validate_qkv(tensors.q, tensors.k, tensors.v, packed=True)
    key_count, device = k_shape[0], tensors.q.device
    validation.validate_cu_seqlens("cu_seqlens_q", tensors.cu_seqlens_q, device)
    validation.validate_cu_seqlens("cu_seqlens_k", tensors.cu_seqlens_k, device)
    seq_count = tensors.cu_seqlens_q.shape[0] - 1
    validation.validate_shape("cu_seqlens_k", tensors.cu_seqlens_k, "[sequences + 1]", (seq_count + 1,))
    attention_options.validate_slopes_and_sinks(tensors.alibi_slopes, tensors.sinks, seq_count, heads, device)
    if tensors.key_mask is not None:
        validation.validate_tensor("key_mask", tensors.key_mask, (torch.bool,), device)
        validation.validate_shape("key_mask", tensors.key_mask, "[key tokens]", (key_count,))


def _validate_rope_attention_inputs(
    tensor_groups: TensorGroups, settings: AttentionSettings, rope: Rope | RopeTables, offset: int
) -> None:
    validate_attention_inputs(tensor_groups)
    tensors, angles = tensor_groups
    if tensors.key_lengths is not None:
        raise ValueError("key_lengths cannot be combined with rope: rotate q and k with apply_rope, or use a KVCache")
    validate_angles(rope, angles, offset, tensors.q, tensors.k.shape[1])


def _add_dropout(
    tensors: AttentionTensors, settings: AttentionSettings, dropout: float | SeededDropout
) -> tuple[AttentionTensors, AttentionSettings]:
    """Set the dropout seed and the dropout rate, which are the last fields of `tensors` and `settings`."""
    validation.validate_tensor("q", tensors.q, validation.FLOAT_DTYPES)
    if isinstance(dropout, SeededDropout):
        rate, seed = dropout
    else:
        rate, seed = attention_options.validate_dropout(dropout), sample_dropout_seed(tensors.q.device)
    return AttentionTensors(*tensors[:-1], seed), AttentionSettings(*settings[:-1], rate)


def _run_rope_attention(
    tensor_groups: TensorGroups,
    settings: AttentionSettings,
    validator: InputValidator | None,
    rope: Rope | RopeTables,
    offset: int,
) -> OpResults:
    """Run RoPE and attention as one op, or as two if the backward pass will need the rotated q and k."""
    tensors, angles = tensor_groups
    if not (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors[:5])):
        return rope_attention_op(tensor_groups, settings, validator, rope, offset)
    if validator is not None:
        validator(tensor_groups, settings, rope, offset)
    q, k = rope_op((QkTensors(tensors.q, tensors.k), angles), FORWARD_ROTATION, None, rope, offset)
    return attention_op((AttentionTensors(q, k, *tensors[2:]),), settings)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_BatchOptions]
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_BatchOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_BatchOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    rope: Rope | RopeTables | None = None,
    positions: Positions = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    dropout: float = 0.0,
    skip_tiles: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax attention with ALiBi, RoPE, both or neither, without materializing the scores.

    Masks are aligned bottom-right, as in FlashAttention: query i has the key index i' = i + keys - queries. The score
    of key j is scale * q.k, then the soft cap, then - slope * |i' - j|, then the masks. Gradients flow to q, k, v,
    `alibi_slopes` and `sinks`, from the output and the LSE, and are deterministic.

    Args:
        q: [batch, queries, heads, head_dim] in fp16, bf16 or fp32, with any strides. head_dim is at most 256.
        k: [batch, keys, kv_heads, head_dim], with q's dtype and device. kv_heads divides heads (GQA or MQA), and
            consecutive query heads share a KV head.
        v: [batch, keys, kv_heads, value_dim], with q's dtype and device. value_dim is at most 256.
        causal: If True, query i attends to keys j <= i'.
        scale: The softmax scale. The default is head_dim ** -0.5.
        rope: A `Rope` or `RopeTables` that rotates q and k first. The inputs are not modified.
        positions: The keys' positions for `rope`, as in `apply_rope`. The queries take the last of them.
        alibi_slopes: fp32 [heads] or [batch, heads]. `flashpos.alibi_slopes` returns the standard slopes.
        window: A sliding window (left, right): keys i' - left to i' + right, inclusive. None on a side is unbounded.
        softcap: If given, a score becomes softcap * tanh(score / softcap).
        sinks: Float [heads]. Attention sink logits, which are added to the softmax denominator and have no value.
        key_mask: bool [batch, keys], True to attend. The contents of masked keys and values, even NaN, are ignored.
        key_lengths: int32 or int64 [batch]. Each sequence has only this many keys, and its last query is aligned to
            the last of them. It cannot be combined with `rope`.
        dropout: The probability, in [0, 1), of dropping an attention weight. The mask follows torch's seed.
        skip_tiles: If True, prune the key tiles that ALiBi makes negligible. The result changes only by fp32 rounding.
        return_lse: If True, also return the natural logarithm of each softmax denominator (log-sum-exp).

    Returns:
        The output, [batch, queries, heads, value_dim] in q's dtype, or with `return_lse` (output, LSE), where the LSE
        is fp32 [batch, heads, queries]. A query with no unmasked key has output 0 and, without `sinks`, LSE -inf.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option is invalid. On a GPU, the values of `key_lengths` are not read back:
            an entry outside [0, keys] makes that sequence's output NaN.
    """
    settings = attention_options.build_attention_settings(causal, scale, window, softcap, skip_tiles)
    validation.validate_bool("return_lse", return_lse)
    tensors = AttentionTensors(*_prepare_qkv(q, k, v, rope, positions), alibi_slopes, sinks, key_mask, key_lengths)
    if isinstance(dropout, SeededDropout) or dropout != 0:
        tensors, settings = _add_dropout(tensors, settings, dropout)
    if rope is None:
        out, lse = attention_op((tensors,), settings, validate_attention_inputs)
    else:
        if positions is not None:
            q_shape, k_shape, _ = attention_options.validate_qkv(tensors.q, tensors.k, tensors.v)
            if q_shape[1] > k_shape[1]:
                raise ValueError(
                    "positions gives the keys' positions, so it allows no more queries than keys, "
                    f"got {q_shape[1]} queries and {k_shape[1]} keys"
                )
        angles, offset = build_angle_tensors(rope, positions)
        out, lse = _run_rope_attention((tensors, angles), settings, _validate_rope_attention_inputs, rope, offset)
    return (out, lse) if return_lse else out


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_PackedOptions],
) -> Tensor: ...
@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[True],
    **options: Unpack[_PackedOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: bool,
    **options: Unpack[_PackedOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    rope: Rope | RopeTables | None = None,
    positions: Positions = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    dropout: float = 0.0,
    skip_tiles: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `attention` on variable-length sequences that are packed along one token axis (varlen).

    Positions and ALiBi distances restart in each sequence. Tokens past the last offset are padding, with output 0.

    Args:
        q: [query_tokens, heads, head_dim] in fp16, bf16 or fp32, with any strides.
        k: [key_tokens, kv_heads, head_dim], with q's dtype and device. kv_heads divides heads.
        v: [key_tokens, kv_heads, value_dim], with q's dtype and device.
        cu_seqlens_q: int32 or int64 [sequences + 1]. Sequence b has q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]].
        cu_seqlens_k: The same offsets for k and v.
        causal: If True, apply a causal mask, aligned bottom-right in each sequence.
        scale: The softmax scale. The default is head_dim ** -0.5.
        rope: A `Rope` or `RopeTables` that rotates q and k first. A length-dependent scaling needs `rope.at_length`.
        positions: For `rope`, an int offset of every sequence, or integers with one entry for each key token.
        alibi_slopes: fp32 [heads] or [sequences, heads].
        window: A sliding window (left, right), inclusive. None on a side is unbounded.
        softcap: If given, a score becomes softcap * tanh(score / softcap).
        sinks: Float [heads], the attention sink logits.
        key_mask: bool [key_tokens], True to attend.
        dropout: The probability, in [0, 1), of dropping an attention weight.
        skip_tiles: If True, prune the key tiles that ALiBi makes negligible.
        return_lse: If True, also return the log-sum-exp.

    Returns:
        The output, [query_tokens, heads, value_dim] in q's dtype, or with `return_lse` (output, LSE), where the LSE is
        fp32 [heads, query_tokens].

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option is invalid. On a GPU, the offsets are not read back: unless they are
            non-decreasing from 0 to at most the token count, the whole output is NaN.
    """
    settings = attention_options.build_attention_settings(causal, scale, window, softcap, skip_tiles)
    validation.validate_bool("return_lse", return_lse)
    qkv = _prepare_qkv(q, k, v, rope, positions)
    tensors = AttentionTensors(*qkv, alibi_slopes, sinks, key_mask, None, cu_seqlens_q, cu_seqlens_k)
    if isinstance(dropout, SeededDropout) or dropout != 0:
        tensors, settings = _add_dropout(tensors, settings, dropout)
    if rope is None:
        out, lse = attention_op((tensors,), settings, _validate_packed_inputs)
    else:
        _validate_packed_inputs((tensors,))
        (cos, sin, position_ids, _), offset = build_angle_tensors(rope, positions)
        validate_rope_for_input(rope, cos, sin, q)
        validate_length_independent(rope, "cu_seqlens")
        if position_ids is not None:
            validate_positions(position_ids, 1, k.shape[0], q.device, is_mrope(rope))
            positions = position_ids
        elif positions is not None:
            positions = offset
        token_positions = compute_packed_positions(cu_seqlens_q, cu_seqlens_k, q.shape[0], k.shape[0], positions)
        out, lse = _run_rope_attention((tensors, AngleTensors(cos, sin, *token_positions)), settings, None, rope, 0)
    return (out, lse) if return_lse else out
