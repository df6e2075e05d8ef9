"""Paged attention on an inference engine's own KV pool. These functions are stateless and never read from the GPU."""

from typing import Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from flashpos.core import attention_options, validation
from flashpos.core.attention_options import MAX_HEAD_DIM, ScoreOptions, Window
from flashpos.core.dispatch import get_autocast_dtype
from flashpos.core.fp8 import FP8
from flashpos.ops.base import NoSettings
from flashpos.ops.paged import paged_attention_op, refresh_key_norms_op, write_to_pages_op
from flashpos.schemes.positions import (
    build_angle_tensors,
    normalize_token_positions,
    validate_rope_for_input,
    validate_token_positions,
)
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.cache.paged import (
    KeyNormTensors,
    MutablePoolTensors,
    NewTokenTensors,
    PagedSettings,
    PoolTensors,
    QueryTensors,
    WriteSettings,
)
from flashpos_kernels.runtime.codegen import TensorGroups

Scale = float | Tensor | None
_NO_SETTINGS = NoSettings()


class _PoolOptions(TypedDict, total=False):
    key_norms: Tensor | None
    key_scale: Scale
    value_scale: Scale
    key_scales: Tensor | None
    value_scales: Tensor | None


class _WriteOptions(_PoolOptions, total=False):
    norm_eps: float


class _PagedAttentionOptions(_PoolOptions, ScoreOptions, total=False):
    pass


def _validate_pages(name: str, x: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None) -> None:
    if isinstance(x, Tensor) and x.dtype == torch.uint8:
        raise TypeError(f"{name} is torch.uint8: if it holds fp8, pass {name}.view({FP8})")
    validation.validate_tensor(name, x, dtypes, device)
    if x.ndim != 4 or min(x.shape) < 1 or x.shape[3] > MAX_HEAD_DIM:
        raise ValueError(
            f"{name} must be [pages, page_size, kv_heads, dim] with no empty axis and dim at most {MAX_HEAD_DIM}, "
            f"got {list(x.shape)}"
        )


def _validate_per_key_tensor(name: str, x: Tensor, keys: Tensor) -> None:
    validation.validate_tensor(name, x, (torch.float32,), keys.device)
    validation.validate_shape(name, x, "[pages, page_size, kv_heads]", tuple(keys.shape[:3]))


def _validate_pool(
    pool: PoolTensors[Tensor] | MutablePoolTensors[Tensor], settings: WriteSettings | PagedSettings, new_tokens: Tensor
) -> None:
    """Validate the pool and its fp8 scales against the dtype and device of `new_tokens`."""
    keys, values = pool[:2]
    _validate_pages("keys", keys, (new_tokens.dtype, FP8), new_tokens.device)
    _validate_pages("values", values, (keys.dtype,), new_tokens.device)
    validation.validate_shape("values", values, "[*keys.shape[:3], value_dim]", (*keys.shape[:3], values.shape[3]))
    if pool.key_norms is not None:
        _validate_per_key_tensor("key_norms", pool.key_norms, keys)
    for name, per_token_scales, scale_tensor, scale_number in (
        ("key_scale", pool.key_scales, pool.fixed_key_scales, settings.key_scale),
        ("value_scale", pool.value_scales, pool.fixed_value_scales, settings.value_scale),
    ):
        has_fixed_scale = scale_tensor is not None or scale_number is not None
        if keys.dtype != FP8:
            if per_token_scales is not None or scale_tensor is not None or scale_number not in (None, 1):
                raise ValueError(f"{name} and {name}s need a pool of {FP8}, got {keys.dtype}")
        elif (per_token_scales is not None) == has_fixed_scale:
            actual = "both" if has_fixed_scale else "neither"
            raise ValueError(f"an fp8 pool needs {name} (fixed) or {name}s (per token and head), got {actual}")
        if per_token_scales is not None:
            _validate_per_key_tensor(f"{name}s", per_token_scales, keys)
        if scale_tensor is not None:
            validation.validate_tensor(name, scale_tensor, (torch.float32,), new_tokens.device)
            validation.validate_shape(name, scale_tensor, "[], [1] or [kv_heads]", (1,), (keys.shape[2],))


def _validate_write_inputs(
    tensor_groups: TensorGroups, settings: WriteSettings, rope: Rope | RopeTables | None, offset: int
) -> None:
    tensors, pool = tensor_groups
    q, k, v, slots = tensors.q, tensors.k, tensors.v, tensors.slots
    (token_count, _, head_dim), *_ = attention_options.validate_qkv(k if q is None else q, k, v, packed=True)
    _validate_pool(pool, settings, k)
    layout = "[q's tokens, the pool's kv_heads, the pool's head size]"
    for name, x, buffer in (("k", k, pool.keys), ("v", v, pool.values)):
        validation.validate_shape(name, x, layout, (token_count, *buffer.shape[2:]))
    validation.validate_tensor("slots", slots, validation.LENGTH_DTYPES, k.device)
    if slots.ndim != 1 or slots.shape[0] > token_count:
        raise ValueError(f"slots must have shape [n], with n at most k's {token_count} tokens, got {list(slots.shape)}")
    attention_options.validate_norm_weights(tensors.q_norm, tensors.k_norm, head_dim, k.device)
    validation.validate_no_grad(
        "write_to_pages",
        q=q,
        k=k,
        v=v,
        keys=pool.keys,
        values=pool.values,
        q_norm=tensors.q_norm,
        k_norm=tensors.k_norm,
    )
    if rope is not None:
        validate_rope_for_input(rope, tensors.cos, tensors.sin, k)
        validate_token_positions(rope, tensors.cos, tensors.positions, k)


def _validate_paged_attention_inputs(tensor_groups: TensorGroups, settings: PagedSettings, *_unused: object) -> None:
    (q, block_table, cu_seqlens_q, key_lengths, alibi_slopes, sinks, key_mask), pool = tensor_groups
    validation.validate_tensor("q", q, validation.FLOAT_DTYPES)
    _validate_pool(pool, settings, q)
    device, (_, page_size, kv_heads, head_dim) = q.device, pool.keys.shape
    if q.ndim != 3 or q.shape[2] != head_dim or q.shape[1] % kv_heads or not q.shape[1]:
        raise ValueError(
            f"q must be [tokens, heads, {head_dim}], with heads a multiple of the pool's kv_heads={kv_heads}, "
            f"got {list(q.shape)}"
        )
    validation.validate_cu_seqlens("cu_seqlens_q", cu_seqlens_q, device)
    seq_count = cu_seqlens_q.shape[0] - 1
    validation.validate_tensor("key_lengths", key_lengths, validation.LENGTH_DTYPES, device)
    validation.validate_shape("key_lengths", key_lengths, "[sequences]", (seq_count,))
    validation.validate_tensor("block_table", block_table, (torch.int32,), device)
    if block_table.ndim != 2 or block_table.shape[0] != seq_count:
        raise ValueError(
            f"block_table must have shape [{seq_count}, pages per sequence], got {list(block_table.shape)}"
        )
    if block_table.shape[1] * page_size >= 2**30:
        raise ValueError(
            f"block_table must span fewer than 2^30 slots per sequence, got {block_table.shape[1]} pages of {page_size}"
        )
    attention_options.validate_slopes_and_sinks(alibi_slopes, sinks, seq_count, q.shape[1], device)
    attention_options.validate_slot_mask(key_mask, seq_count, device)
    validation.validate_no_grad(
        "paged_attention", q=q, keys=pool.keys, values=pool.values, alibi_slopes=alibi_slopes, sinks=sinks
    )


def _validate_key_norm_inputs(tensor_groups: TensorGroups, *_unused: object) -> None:
    keys, key_norms, slots = tensor_groups[0]
    _validate_pages("keys", keys, (*validation.FLOAT_DTYPES, FP8), None)
    _validate_per_key_tensor("key_norms", key_norms, keys)
    if slots is not None:
        validation.validate_tensor("slots", slots, validation.LENGTH_DTYPES, keys.device)
        validation.validate_shape("slots", slots, "[tokens]", (slots.numel(),))


def _parse_fixed_scale(name: str, scale: Scale) -> tuple[Tensor | None, float | None]:
    """Return a fixed fp8 scale as (tensor, None) or as (None, number)."""
    if isinstance(scale, Tensor):
        return scale if scale.ndim else scale[None], None
    return None, None if scale is None else validation.validate_fp32_scale(name, scale)


def _cast_to_pool_dtype[Input](keys: Tensor, *tensors: Input) -> tuple[Input, ...] | list[Input]:
    """Under autocast, cast `tensors` to the pool's dtype, or to the autocast dtype if the pool is fp8."""
    if isinstance(keys, Tensor) and (autocast_dtype := get_autocast_dtype(keys)):
        dtype = keys.dtype if keys.dtype in validation.FLOAT_DTYPES else autocast_dtype
        return attention_options.cast_float_tensors(dtype, *tensors)
    return tensors


def _pad_positions(positions: Tensor | None, slots: object, k: object) -> Tensor | None:
    """Pad `positions` with zeros to the token count of `k`, if it has the length of `slots`."""
    if positions is None or not (isinstance(slots, Tensor) and isinstance(k, Tensor) and slots.ndim == 1 and k.ndim):
        return positions
    slot_count, token_count = slots.shape[0], k.shape[0]
    if slot_count < token_count and positions.shape[-1:] == (slot_count,):
        return torch.nn.functional.pad(positions, (0, token_count - slot_count))
    return positions


@overload
def write_to_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    rope: Rope | RopeTables | None = None,
    positions: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    **options: Unpack[_WriteOptions],
) -> Tensor: ...
@overload
def write_to_pages(
    q: None,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    rope: Rope | RopeTables | None = None,
    positions: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    **options: Unpack[_WriteOptions],
) -> None: ...
def write_to_pages(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    rope: Rope | RopeTables | None = None,
    positions: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *,
    norm_eps: float = 1e-6,
    key_norms: Tensor | None = None,
    key_scale: Scale = None,
    value_scale: Scale = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
) -> Tensor | None:
    """Apply QK-norm and RoPE to packed tokens, and write k and v to a paged KV pool, in one launch.

    An fp8 pool needs exactly one of `key_scale` and `key_scales`, and exactly one of `value_scale` and `value_scales`.

    Args:
        q: [tokens, heads, head_dim] in fp16, bf16 or fp32, or None. It is not modified.
        k: The new keys, [tokens, kv_heads, head_dim], with q's dtype and device.
        v: The new values, [tokens, kv_heads, value_dim].
        keys: The pool's keys, [pages, page_size, kv_heads, head_dim] with any strides, in k's dtype or
            torch.float8_e4m3fn. It is modified in place.
        values: The pool's values, [pages, page_size, kv_heads, value_dim], in the dtype of `keys`.
        slots: The slot mapping, int32 or int64 [at most tokens]: page * page_size + offset for each token, or -1 for
            padding. Tokens past its end are also padding.
        rope: A `Rope` or `RopeTables` that rotates q and k.
        positions: Integer [tokens], or [3, tokens] for M-RoPE. `rope` requires it. It may have the length of `slots`.
        q_norm: Float [head_dim], the weight of a per-head RMS norm of q before RoPE.
        k_norm: The same for k.
        norm_eps: The epsilon of both norms.
        key_norms: fp32 [pages, page_size, kv_heads], initially +inf. It receives each key's norm, for ALiBi pruning.
        key_scale: A fixed fp8 scale of the keys: a number, or an fp32 tensor [], [1] or [kv_heads].
        value_scale: The same for the values.
        key_scales: fp32 [pages, page_size, kv_heads]. It receives an fp8 scale for each key.
        value_scales: The same for the values.

    Returns:
        A normalized and rotated copy of q, or None if q is None. A token whose slot is outside the pool and is not -1
        is not written, and its q is NaN.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or scale is invalid, an input requires gradients, or the pool's tensors overlap.
    """
    q, k, v = _cast_to_pool_dtype(keys, q, k, v)  # type: ignore[assignment]
    if rope is not None and positions is None:
        raise ValueError("rope needs positions, got positions=None: slots do not determine a token's position")
    cos, sin = (None, None) if rope is None or type(rope) is Rope else build_angle_tensors(rope, None)[0][:2]
    positions = _pad_positions(normalize_token_positions(rope, positions, True), slots, k)
    tensors = NewTokenTensors(k, v, slots, q, positions, cos, sin, q_norm, k_norm)
    fixed_key_scales, key_scale = _parse_fixed_scale("key_scale", key_scale)
    fixed_value_scales, value_scale = _parse_fixed_scale("value_scale", value_scale)
    pool = MutablePoolTensors(keys, values, key_norms, key_scales, value_scales, fixed_key_scales, fixed_value_scales)
    norm_eps = 0.0 if q_norm is None and k_norm is None else validation.validate_fp32_scale("norm_eps", norm_eps)
    settings = WriteSettings(norm_eps, key_scale, value_scale)
    (rotated_q,) = write_to_pages_op((tensors, pool), settings, _validate_write_inputs, rope)
    return None if q is None else rotated_q


@overload
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    key_lengths: Tensor,
    causal: bool = False,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_PagedAttentionOptions],
) -> Tensor: ...
@overload
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    key_lengths: Tensor,
    causal: bool = False,
    *,
    return_lse: Literal[True],
    **options: Unpack[_PagedAttentionOptions],
) -> tuple[Tensor, Tensor]: ...
@overload
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    key_lengths: Tensor,
    causal: bool = False,
    *,
    return_lse: bool,
    **options: Unpack[_PagedAttentionOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...
def paged_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    key_lengths: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    key_norms: Tensor | None = None,
    key_scale: Scale = None,
    value_scale: Scale = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    skip_tiles: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute attention of packed queries over a paged KV pool. One call may mix prefill and decode sequences.

    Call `write_to_pages` first, and pass the same pool and scales here. It is for inference only.

    Args:
        q: [tokens, heads, head_dim] in fp16, bf16 or fp32. Tokens past the last sequence are padding, with output 0.
        keys: [pages, page_size, kv_heads, head_dim] with any strides, in q's dtype or torch.float8_e4m3fn. kv_heads
            divides heads.
        values: [pages, page_size, kv_heads, value_dim], in the dtype of `keys`.
        block_table: int32 [sequences, pages per sequence]. Entries past a sequence's end or outside its window are
            ignored.
        cu_seqlens_q: int32 or int64 [sequences + 1]. Sequence b has q[cu_seqlens_q[b]:cu_seqlens_q[b + 1]].
        key_lengths: int32 or int64 [sequences], the number of keys of each sequence, including the new tokens.
        causal: If True, apply a causal mask, aligned bottom-right in each sequence.
        scale: The softmax scale. The default is head_dim ** -0.5.
        alibi_slopes: fp32 [heads] or [sequences, heads].
        window: A sliding window (left, right), inclusive. None on a side is unbounded.
        softcap: If given, a score becomes softcap * tanh(score / softcap).
        sinks: Float [heads], the attention sink logits.
        key_mask: bool [sequences, keys], True to attend. Keys past its end are masked.
        key_norms: fp32 [pages, page_size, kv_heads], as filled by `write_to_pages`. ALiBi tile pruning requires it.
        key_scale: For an fp8 pool, a fixed scale of the keys: a number, or an fp32 tensor [], [1] or [kv_heads].
        value_scale: The same for the values.
        key_scales: For an fp8 pool, instead of `key_scale`: fp32 [pages, page_size, kv_heads].
        value_scales: The same for the values.
        skip_tiles: If True, prune the key tiles that ALiBi makes negligible.
        return_lse: If True, also return the log-sum-exp.

    Returns:
        The output, [tokens, heads, value_dim] in q's dtype, or with `return_lse` (output, LSE), where the LSE is fp32
        [heads, tokens]. A page or key length out of range makes that sequence's output NaN, and a malformed
        `cu_seqlens_q` makes the whole output NaN.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device, scale or option is invalid, or an input requires gradients.
    """
    attention_settings = attention_options.build_attention_settings(causal, scale, window, softcap, skip_tiles)
    (q,) = _cast_to_pool_dtype(keys, q)
    tensors = QueryTensors(q, block_table, cu_seqlens_q, key_lengths, alibi_slopes, sinks, key_mask)
    fixed_key_scales, key_scale = _parse_fixed_scale("key_scale", key_scale)
    fixed_value_scales, value_scale = _parse_fixed_scale("value_scale", value_scale)
    pool = PoolTensors(keys, values, key_norms, key_scales, value_scales, fixed_key_scales, fixed_value_scales)
    validation.validate_bool("return_lse", return_lse)
    settings = PagedSettings(attention_settings, return_lse, key_scale, value_scale)
    results = paged_attention_op((tensors, pool), settings, _validate_paged_attention_inputs)
    return results if return_lse else results[0]


def refresh_key_norms(keys: Tensor, key_norms: Tensor, slots: Tensor | None = None) -> None:
    """Recompute the key norms for ALiBi tile pruning, after anything other than `write_to_pages` has written keys.

    Args:
        keys: [pages, page_size, kv_heads, head_dim] in fp16, bf16, fp32 or torch.float8_e4m3fn.
        key_norms: fp32 [pages, page_size, kv_heads] on the same device. It is modified in place.
        slots: int32 or int64 [tokens], the slots to refresh. Slots outside the pool are ignored. The default is all.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or device is invalid, or `key_norms` overlaps itself.
    """
    refresh_key_norms_op((KeyNormTensors(keys, key_norms, slots),), _NO_SETTINGS, _validate_key_norm_inputs)
