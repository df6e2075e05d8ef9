"""Reference implementations in naive PyTorch. They share no logic with the kernels, and validate no argument.

They also accept float64. Arithmetic is in fp32, or in float64 for float64 inputs. `arithmetic=` selects another dtype,
to measure the error of plain PyTorch in that dtype.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from flashpos.schemes import alibi
from flashpos.schemes.dropout import compute_dropout_mask, sample_dropout_seed
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.position.rotation import get_layout_tolerance

Positions = Tensor | int | None


class _SequenceOptions(TypedDict, total=False):
    """The options that `packed_attention` passes unchanged to `attention` for each sequence."""

    causal: bool
    scale: float | None
    window: tuple[int | None, int | None] | None
    softcap: float | None
    sinks: Tensor | None
    dropout: float
    skip_tiles: bool
    kept: Tensor | None
    first_query: Tensor | int | None
    arithmetic: torch.dtype | None


class _ReferencePackedOptions(_SequenceOptions, total=False):
    rope: Rope | RopeTables | None
    positions: Positions
    alibi_slopes: Tensor | None
    key_mask: Tensor | None


class _ReferenceBatchOptions(_ReferencePackedOptions, total=False):
    key_lengths: Tensor | None


def _promote_to_fp32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _resolve_rope_and_positions(
    rope: Rope | RopeTables, positions: Positions, x: Tensor
) -> tuple[Rope | RopeTables, Tensor]:
    """Return `rope` resolved at this call's length, and the positions of the tokens of `x` as an int64 tensor."""
    if isinstance(positions, Tensor):
        if isinstance(rope, Rope) and rope.depends_on_length and positions.numel():
            rope = rope.at_length(max(int(positions.max()) + 1, 0))
        return rope, positions.long()
    offset, length = positions or 0, x.shape[-3]
    if isinstance(rope, Rope):
        rope = rope.at_length(max(offset + length, 0))
    return rope, offset + torch.arange(length, device=x.device)


def _gather_table_rows(table: Tensor, positions: Tensor) -> Tensor:
    """Return the rows of `table` at `positions`, with NaN for a position that is out of range."""
    row_count = table.shape[-2]
    table = torch.nn.functional.pad(table, (0, 0, 0, 1), value=math.nan)
    rows = positions.where((positions >= 0) & (positions < row_count), row_count)
    if table.ndim == 2:
        return table[rows]
    return table[torch.arange(len(table), device=rows.device)[:, None], rows]


def _compute_cos_sin(rope: Rope | RopeTables, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return cos and sin at `positions`, each [..., seq, rotary_dim / 2]."""
    if isinstance(rope, Rope):
        pair_positions = positions[rope.axes()].movedim(0, -1) if positions.ndim == 3 else positions[..., None]
        angles = pair_positions.double() * rope.frequencies().to(positions.device)
        return rope.amplitude * angles.cos(), rope.amplitude * angles.sin()
    cos, sin = _gather_table_rows(rope.cos, positions), _gather_table_rows(rope.sin, positions)
    if cos.shape[-1] == rope.rotary_dim:
        cos, sin = _deduplicate_columns(torch.stack([cos, sin]), rope.pairing == "interleaved")
    return cos, sin


def _split_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)


def _deduplicate_columns(tables: Tensor, interleaved: bool) -> Tensor:
    """Reduce full-width cos and sin, [2, ..., rotary_dim], to one column per pair. A row that fits no layout is NaN.

    In order of preference, a row fits the pairing's layout exactly, the other exactly, or either within rounding.
    """
    result = torch.full_like(tables[..., ::2], math.nan)
    # A later match overwrites an earlier one, so the preferred candidates come last.
    for tolerance, layout in itertools.product((get_layout_tolerance(tables.dtype), 0), (not interleaved, interleaved)):
        first, second = _split_pairs(tables, layout)
        difference, magnitude = (first.float() - second.float()).abs().sum(0), first.float().abs().sum(0)
        result = first.where((difference <= tolerance * magnitude).all(-1, keepdim=True), result)
    return result


def rotate(
    x: Tensor,
    rope: Rope | RopeTables,
    positions: Positions = None,
    *,
    inverse: bool = False,
    arithmetic: torch.dtype | None = None,
) -> Tensor:
    """Apply RoPE to one tensor: each pair of channels (a, b) becomes (a * cos - b * sin, a * sin + b * cos).

    Args:
        x: Float [batch, seq, heads, head_dim] or [tokens, heads, head_dim].
        rope: A `Rope` or `RopeTables`. A length-dependent scaling is resolved at the largest position plus 1.
        positions: None, an int offset or an integer tensor, as in `flashpos.apply_rope`.
        inverse: If True, negate the angles.
        arithmetic: The dtype of the computation. The default is fp32, or float64 for a float64 `x`.

    Returns:
        A new tensor with the shape and dtype of `x`. Channels past rope.rotary_dim are copied.
    """
    arithmetic = arithmetic or _promote_to_fp32(x.dtype)
    rope, positions = _resolve_rope_and_positions(rope, positions, x)
    cos, sin = (table[..., None, :].to(arithmetic) for table in _compute_cos_sin(rope, positions))
    sin = -sin if inverse else sin
    x_rotary, x_pass = x[..., : rope.rotary_dim].to(arithmetic), x[..., rope.rotary_dim :]
    interleaved = rope.pairing == "interleaved"
    x1, x2 = _split_pairs(x_rotary, interleaved)
    rotated = torch.stack([x1 * cos - x2 * sin, x1 * sin + x2 * cos], dim=-1 if interleaved else -2)
    return torch.cat([rotated.reshape(x_rotary.shape).to(x.dtype), x_pass], dim=-1)


@overload
def apply_rope(
    q: Tensor, k: Tensor, rope: Rope | RopeTables, positions: Positions = None, *, arithmetic: torch.dtype | None = None
) -> tuple[Tensor, Tensor]: ...
@overload
def apply_rope(
    q: Tensor, k: None, rope: Rope | RopeTables, positions: Positions = None, *, arithmetic: torch.dtype | None = None
) -> tuple[Tensor, None]: ...
def apply_rope(
    q: Tensor,
    k: Tensor | None,
    rope: Rope | RopeTables,
    positions: Positions = None,
    *,
    arithmetic: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Apply RoPE to q and k, as the reference for `flashpos.apply_rope`.

    Args:
        q: Float [batch, seq, heads, head_dim] or [tokens, heads, head_dim].
        k: Like q, with any number of heads, or None.
        rope: A `Rope` or `RopeTables`.
        positions: None, an int offset or an integer tensor, as in `flashpos.apply_rope`.
        arithmetic: The dtype of the computation. The default is fp32, or float64 for float64 inputs.

    Returns:
        (rotated q, rotated k or None), with the inputs' shapes and dtypes.
    """
    rotated_k = None if k is None else rotate(k, rope, positions, arithmetic=arithmetic)
    return rotate(q, rope, positions, arithmetic=arithmetic), rotated_k


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply an RMS norm over the last axis, as the `q_norm` and `k_norm` options do.

    Args:
        x: Float [..., head_dim].
        weight: Float [head_dim].
        eps: The constant that is added to the mean square.

    Returns:
        x / sqrt(mean(x ** 2) + eps) * weight, with the shape of `x`, in fp32 or in float64 for float64 inputs.
    """
    x = x.to(_promote_to_fp32(x.dtype))
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[False] = False,
    return_scores: bool = False,
    **options: Unpack[_ReferenceBatchOptions],
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: Literal[True],
    return_scores: Literal[False] = False,
    **options: Unpack[_ReferenceBatchOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool,
    return_scores: bool = False,
    **options: Unpack[_ReferenceBatchOptions],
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
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    dropout: float = 0.0,
    skip_tiles: bool = True,
    return_lse: bool = False,
    kept: Tensor | None = None,
    first_query: Tensor | int | None = None,
    return_scores: bool = False,
    arithmetic: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute softmax attention with the full score matrix, as the reference for `flashpos.attention`.

    Args:
        q: Float [batch, queries, heads, head_dim].
        k: [batch, keys, kv_heads, head_dim]. kv_heads divides heads.
        v: [batch, keys, kv_heads, value_dim].
        causal: If True, apply a causal mask.
        scale: The softmax scale. The default is head_dim ** -0.5.
        rope: A `Rope` or `RopeTables` that rotates q and k first.
        positions: The keys' positions for `rope`. The queries take the last of them.
        alibi_slopes: [heads] or [batch, heads].
        window: A sliding window (left, right), inclusive. None on a side is unbounded.
        softcap: If given, a score becomes softcap * tanh(score / softcap).
        sinks: [heads], the attention sink logits.
        key_mask: bool [batch, keys], True to attend.
        key_lengths: Integer [batch], the number of keys of each sequence.
        dropout: The probability of dropping an attention weight.
        skip_tiles: Ignored, since every score is computed.
        return_lse: If True, also return the log-sum-exp.
        kept: The dropout mask, bool [batch, heads, queries, keys], True to keep. The default is the mask that the
            kernels would draw from torch's current seed.
        first_query: The key index of the first query, an int or a tensor [batch, 1, 1, 1]. The default aligns the last
            query to the last key.
        return_scores: If True, return only the scores, [batch, heads, queries, keys], which are -inf where masked.
        arithmetic: The dtype of the computation. The default is fp32, or float64 for float64 inputs.

    Returns:
        The output, [batch, queries, heads, value_dim] in q's dtype, or with `return_lse` (output, LSE), where the LSE
        is [batch, heads, queries] in fp32, or in float64 for float64 inputs.
    """
    (batch, query_count, heads, head_dim), (_, key_count, kv_heads, _) = q.shape, k.shape
    dtype, device = q.dtype, q.device
    arithmetic = arithmetic or _promote_to_fp32(dtype)
    lengths = key_count if key_lengths is None else key_lengths.view(batch, 1, 1, 1)
    if first_query is None:
        first_query = lengths - query_count
    # i is each query's key index, and j is each key's.
    i = torch.arange(query_count, device=device)[:, None] + first_query
    j = torch.arange(key_count, device=device)

    is_unmasked_key = (j < lengths).expand(batch, 1, 1, key_count)
    if key_mask is not None:
        is_unmasked_key = is_unmasked_key & key_mask[:, None, None, :]
    if key_mask is not None or key_lengths is not None:
        # A masked key or value may hold NaN, and 0 * NaN is NaN.
        k, v = (x.where(is_unmasked_key.view(batch, key_count, 1, 1), 0) for x in (k, v))
    window_left, window_right = window or (None, None)
    mask = is_unmasked_key.expand(batch, 1, query_count, key_count)
    if causal:
        mask = mask & (j <= i)
    if window_left is not None:
        mask = mask & (j >= i - window_left)
    if window_right is not None:
        mask = mask & (j <= i + window_right)

    q, k, v = (x.to(arithmetic) for x in (q, k, v))
    if rope is not None:
        rope, key_positions = _resolve_rope_and_positions(rope, positions, k)
        last_key_indices = torch.arange(key_count - query_count, key_count, device=device)
        query_positions = last_key_indices if positions is None else key_positions[..., last_key_indices]
        q = rotate(q, rope, query_positions, arithmetic=arithmetic)
        k = rotate(k, rope, key_positions, arithmetic=arithmetic)
    if heads != kv_heads:
        k, v = (x.repeat_interleave(heads // kv_heads, dim=2) for x in (k, v))

    # A fully masked row is left unmasked and zeroed afterwards, since the softmax of all -inf has a NaN gradient.
    is_empty_row = ~mask.any(-1, keepdim=True) & (sinks is None)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        scores = torch.einsum("bihd,bjhd->bhij", q * (head_dim**-0.5 if scale is None else scale), k)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        if alibi_slopes is not None:
            slopes = alibi_slopes[..., None, None].to(_promote_to_fp32(arithmetic))
            scores = scores - (slopes * (i - j).abs()).to(arithmetic)
        if return_scores:
            return scores.where(mask, -math.inf)
        scores = scores.where(mask | is_empty_row, -math.inf)
        if sinks is not None:
            sink_scores = sinks.to(arithmetic).view(heads, 1, 1).expand(batch, heads, query_count, 1)
            scores = torch.cat([scores, sink_scores], -1)
        probs = scores.softmax(-1)[..., :key_count]
        if dropout:
            if kept is None:
                indices = range(batch), range(heads), range(query_count), range(key_count)
                kept = compute_dropout_mask(sample_dropout_seed(device), dropout, *indices)
            probs = probs.where(kept, 0) / (1 - dropout)
        out = (probs @ v.transpose(1, 2)).where(~is_empty_row, 0).transpose(1, 2).to(dtype)
    if not return_lse:
        return out
    return out, scores.logsumexp(-1).where(~is_empty_row[..., 0], -math.inf).to(_promote_to_fp32(dtype))


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_ReferencePackedOptions],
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
    **options: Unpack[_ReferencePackedOptions],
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
    **options: Unpack[_ReferencePackedOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    rope: Rope | RopeTables | None = None,
    positions: Positions = None,
    alibi_slopes: Tensor | None = None,
    key_mask: Tensor | None = None,
    return_lse: bool = False,
    **options: Unpack[_SequenceOptions],
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `attention` on each packed sequence separately, as the reference for `flashpos.packed_attention`.

    Args:
        q: Float [query_tokens, heads, head_dim].
        k: [key_tokens, kv_heads, head_dim].
        v: [key_tokens, kv_heads, value_dim].
        cu_seqlens_q: Integer [sequences + 1], the offsets of the sequences in q.
        cu_seqlens_k: The same offsets for k and v.
        rope: A `Rope` or `RopeTables` that rotates q and k first.
        positions: For `rope`, an int offset of every sequence, or integers with one entry for each key token.
        alibi_slopes: [heads] or [sequences, heads].
        key_mask: bool [key_tokens], True to attend.
        return_lse: If True, also return the log-sum-exp.
        **options: Other options of `attention`, such as `causal`, `window`, `dropout` and `arithmetic`.

    Returns:
        The output, [query_tokens, heads, value_dim] in q's dtype, or with `return_lse` (output, LSE), where the LSE is
        [heads, query_tokens]. Queries past the last sequence have output 0 and LSE -inf.
    """
    token_count, heads = q.shape[:2]
    out = q.new_zeros(token_count, heads, v.shape[-1])
    lse = torch.full((heads, token_count), -math.inf, dtype=_promote_to_fp32(q.dtype), device=q.device)
    query_slices = [slice(start, end) for start, end in itertools.pairwise(cu_seqlens_q.tolist())]
    key_slices = [slice(start, end) for start, end in itertools.pairwise(cu_seqlens_k.tolist())]
    dropout_seed = sample_dropout_seed(q.device) if options.get("dropout") else None
    for seq_index, (queries, keys) in enumerate(zip(query_slices, key_slices, strict=True)):
        if dropout_seed is not None:
            indices = range(seq_index, seq_index + 1), range(heads), range(len(q[queries])), range(len(k[keys]))
            options["kept"] = compute_dropout_mask(dropout_seed, options["dropout"], *indices)
        out[None, queries], lse[None, :, queries] = attention(
            q[None, queries],
            k[None, keys],
            v[None, keys],
            rope=rope,
            positions=positions[..., keys] if isinstance(positions, Tensor) else positions,
            alibi_slopes=alibi_slopes if alibi_slopes is None or alibi_slopes.ndim == 1 else alibi_slopes[seq_index],
            key_mask=None if key_mask is None else key_mask[None, keys],
            return_lse=True,
            **options,
        )
    return (out, lse) if return_lse else out


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Average partial outputs with the softmax of their LSEs, as the reference for `flashpos.merge_attention`.

    Args:
        outs: Float outputs, all [batch, queries, heads, dim] or all [tokens, heads, dim].
        lses: The LSE of each, [batch, heads, queries] or [heads, tokens]. Where it is -inf, the output is ignored.

    Returns:
        (output, LSE), with the shapes and dtypes of outs[0] and lses[0].
    """
    stacked_lses = torch.stack(list(lses))
    is_empty_row = (stacked_lses == -math.inf).all(0)
    stacked_lses = stacked_lses.where(~is_empty_row, 0)
    weights = stacked_lses.softmax(0).where(~is_empty_row, 0).transpose(-1, -2)[..., None]
    out = (weights * torch.stack(list(outs)).where(weights != 0, 0)).sum(0)
    return out.to(outs[0].dtype), stacked_lses.logsumexp(0).where(~is_empty_row, -math.inf)


def alibi_bias(num_heads: int, length: int) -> Tensor:
    """Return the dense ALiBi bias with the standard slopes.

    Args:
        num_heads: The number of heads.
        length: The number of queries and of keys.

    Returns:
        fp32 [num_heads, length, length], with -slope * |i - j| for query i and key j.
    """
    indices = torch.arange(length)
    return -alibi.alibi_slopes(num_heads)[:, None, None] * (indices[:, None] - indices).abs()


def sinusoidal(
    length: int,
    dim: int,
    *,
    base: float = 10_000.0,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    positions: Positions = None,
) -> Tensor:
    """Compute the sinusoidal position encoding in float64, as the reference for `flashpos.sinusoidal`.

    Args:
        length: The number of positions.
        dim: The number of channels.
        base: The base of the frequencies.
        dtype: The result's dtype. The default is torch's default dtype.
        device: The result's device.
        positions: None for 0, 1, 2, ...; an int offset; or an integer tensor, which replaces `length` and `device`.

    Returns:
        [length, dim], or [*positions.shape, dim], with sin(position * base ** (-2i / dim)) in channel 2i and its
        cosine in channel 2i + 1.
    """
    if not isinstance(positions, Tensor):
        positions = (positions or 0) + torch.arange(length, device=device)
    channels = torch.arange(dim, dtype=torch.float64, device=positions.device)
    angles = positions[..., None].double() * base ** (-2 * (channels // 2) / dim)
    return torch.where(channels % 2 == 0, angles.sin(), angles.cos()).to(dtype or torch.get_default_dtype())
