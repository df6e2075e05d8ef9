"""flash-attn's `flash_attn_with_kvcache`: append and attention on KV cache tensors that the caller owns."""

import threading
from typing import Literal, overload

import torch
from torch import Tensor

from flashpos.compat.conventions import (
    convert_lse,
    convert_softcap,
    convert_softmax_scale,
    convert_window_size,
    validate_per_sequence_tensor,
)
from flashpos.compat.rotary import apply_rotary_emb, parse_rotary_tables
from flashpos.core import attention_options, validation
from flashpos.core.attention_options import Window
from flashpos.core.dispatch import is_capturing
from flashpos.core.schema import make_named_tuple
from flashpos.core.torch_private import get_current_stream_id, is_plain_eager
from flashpos.functional.rope import apply_rope
from flashpos.ops.kv_cache import cache_step_op
from flashpos.schemes.positions import validate_rope_for_input, validate_table_range
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.cache.fused_decode import count_arrival_counters
from flashpos_kernels.cache.launchers import CacheTensors, StepSettings, StepTensors
from flashpos_kernels.runtime.codegen import TensorGroups

# By device index and CUDA stream, or by thread on the CPU.
_shared_arrival_counters: dict[tuple[int, int], Tensor] = {}


def _get_arrival_counters(q: Tensor) -> Tensor:
    """Return the fused decode kernel's arrival counters, which a caller's cache tensors do not include.

    Calls on one stream never overlap, so they share a buffer. Calls in a graph may overlap, so each gets its own.
    """
    if torch.compiler.is_compiling() or not is_plain_eager() or (q.is_cuda and is_capturing(q.device)) or q.is_meta:
        return torch.zeros(count_arrival_counters(0), dtype=torch.int32, device=q.device)
    device_index = q.get_device()
    stream_id = get_current_stream_id(device_index) if q.is_cuda else threading.get_ident()
    arrival_counters = _shared_arrival_counters.get((device_index, stream_id))
    if arrival_counters is None:
        with torch.inference_mode(False):
            arrival_counters = torch.zeros(count_arrival_counters(0), dtype=torch.int32, device=q.device)
        _shared_arrival_counters[device_index, stream_id] = arrival_counters
    return arrival_counters


def _validate_inputs(
    tensor_groups: TensorGroups, settings: StepSettings, rope: Rope | RopeTables | None, offset: int
) -> None:
    tensors, cache = tensor_groups
    q, k, v, block_table = tensors.q, tensors.k, tensors.v, tensors.block_table
    (batch, _, heads, _), cache_shape, _ = attention_options.validate_qkv(q, cache.keys, cache.values, same_batch=False)
    if block_table is None:
        if cache_shape[0] < batch:
            raise ValueError(f"k_cache must have a row for each of q's {batch} sequences, got {cache_shape[0]}")
    else:
        validation.validate_tensor("block_table", block_table, (torch.int32,), q.device)
        if block_table.ndim != 2 or block_table.shape[0] != batch:
            raise ValueError(f"block_table must be [{batch}, pages_per_sequence], got {list(block_table.shape)}")
        if not cache_shape[1]:
            raise ValueError(f"k_cache must have page_size >= 1 with a block_table, got shape {list(cache_shape)}")
    validate_per_sequence_tensor("cache_seqlens", cache.lengths, batch, q.device)
    attention_options.validate_slopes_and_sinks(tensors.alibi_slopes, None, batch, heads, q.device)
    validation.validate_no_grad(
        "flash_attn_with_kvcache",
        q=q,
        k_cache=cache.keys,
        v_cache=cache.values,
        k=k,
        v=v,
        alibi_slopes=tensors.alibi_slopes,
    )
    if k is not None or v is not None:
        _, k_shape, _ = attention_options.validate_qkv(q, k, v)
        layout = "[batch, new tokens, the cache's heads and head size]"
        validation.validate_shape("k", k, layout, (batch, k_shape[1], *cache.keys.shape[2:]))
        validation.validate_shape("v", v, layout, (batch, k_shape[1], *cache.values.shape[2:]))
    if rope is not None:
        validate_rope_for_input(rope, tensors.cos, tensors.sin, q)


def _parse_cache_seqlens(
    cache_seqlens: int | Tensor | None, q: Tensor, k: Tensor | None, cos: Tensor | None, capacity: int
) -> Tensor:
    """Return `cache_seqlens` as a contiguous int32 tensor. An int is validated here, and a tensor by the kernel."""
    if isinstance(cache_seqlens, Tensor):
        if cache_seqlens.dtype == torch.int64:
            # The clamp keeps an invalid length invalid after the conversion to int32.
            cache_seqlens = cache_seqlens.clamp(-1, capacity + 1).int()
        return cache_seqlens.contiguous()
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("cache_seqlens is required to append k and v, got None")
        length = capacity
    else:
        length = validation.validate_integer("cache_seqlens", cache_seqlens, minimum=0)
    num_new_tokens = k.shape[1] if isinstance(k, Tensor) and k.ndim == 4 else 0
    new_length = length + num_new_tokens
    if new_length > capacity:
        raise ValueError(f"the cache is full: cache_seqlens + new tokens is {new_length}, over its capacity {capacity}")
    if cos is not None:
        validate_table_range(cos, length, new_length)
    return torch.full((q.shape[0],), length, dtype=torch.int32, device=q.device)


def _rotate_for_unmasked_attention(tensors: StepTensors[Tensor], lengths: Tensor, rope: Rope) -> StepTensors:
    """Return `tensors` with q and k rotated, and without the tables.

    With neither a causal mask nor a window, flash-attn rotates every query at the first appended position.
    """
    q, k, v, block_table, cos, sin, *other_tensors = tensors
    assert k is not None and cos is not None and sin is not None
    tables = RopeTables(cos, sin, head_dim=rope.head_dim, pairing=rope.pairing, rotary_dim=rope.rotary_dim)
    query_positions = lengths[:, None].expand(q.shape[:2])
    q, _ = apply_rope(q, None, tables, query_positions)
    k = apply_rotary_emb(k, cos, sin, rope.pairing == "interleaved", seqlen_offsets=lengths)
    return StepTensors(q, k, v, block_table, None, None, *other_tensors)


# fmt: off
@overload
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ..., v: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ..., cache_seqlens: int | Tensor | None = ...,
    cache_batch_idx: Tensor | None = ..., cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ..., softcap: float = ...,
    rotary_interleaved: bool = ..., alibi_slopes: Tensor | None = ..., num_splits: int = ...,
    return_softmax_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ..., v: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ..., cache_seqlens: int | Tensor | None = ...,
    cache_batch_idx: Tensor | None = ..., cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ..., softcap: float = ...,
    rotary_interleaved: bool = ..., alibi_slopes: Tensor | None = ..., num_splits: int = ..., *,
    return_softmax_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@overload
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = ..., v: Tensor | None = ...,
    rotary_cos: Tensor | None = ..., rotary_sin: Tensor | None = ..., cache_seqlens: int | Tensor | None = ...,
    cache_batch_idx: Tensor | None = ..., cache_leftpad: Tensor | None = ..., block_table: Tensor | None = ...,
    softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ..., softcap: float = ...,
    rotary_interleaved: bool = ..., alibi_slopes: Tensor | None = ..., num_splits: int = ...,
    return_softmax_lse: bool = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append k and v to the caller's cache in place, at `cache_seqlens`, and attend over the cache.

    It is for inference, and has no gradients. ALiBi tile pruning does not apply, since plain tensors come with no key
    norms. A `flashpos.KVCache` has them.

    Args:
        q: fp16, bf16 or fp32 [batch, seqlen_q, heads, head_dim], with head_dim at most 256.
        k_cache: [rows, capacity, kv_heads, head_dim] with rows >= batch, in q's dtype. With `block_table`, [num_pages,
            page_size, kv_heads, head_dim]. For GQA or MQA, kv_heads divides heads.
        v_cache: Like `k_cache`, with value_dim as its last axis.
        k: The keys to append, [batch, seqlen_new, kv_heads, head_dim], or None to only attend.
        v: The values to append, [batch, seqlen_new, kv_heads, value_dim]. It is required with `k`.
        rotary_cos: [positions, rotary_dim / 2]. If given, q and k are rotated at the positions from `cache_seqlens` on.
            With neither `causal` nor a window, all queries take the first of them, as in flash-attn. It requires `k`.
        rotary_sin: The matching sines, required with `rotary_cos`.
        cache_seqlens: The number of cached tokens before the append: an int, or int32 or int64 [batch]. It is not
            modified. None means that the cache is full, and is invalid with `k`.
        cache_batch_idx: int32 or int64 [batch]: the cache row of each sequence. It must be None with `block_table`.
        cache_leftpad: int32 or int64 [batch]: the number of padding slots at the start of each sequence's cache.
        block_table: int32 [batch, pages_per_sequence]: the page indices of each sequence in a paged cache.
        softmax_scale: The factor on q·k. None is head_dim^−0.5.
        causal: Whether to mask later keys. The last query is aligned to the last key.
        window_size: The sliding window (left, right), inclusive. A side that is negative, None or at least the cache's
            capacity is unbounded.
        softcap: If above 0, scores become softcap·tanh(score / softcap).
        rotary_interleaved: True pairs channels (2i, 2i + 1), and False pairs (i, i + rotary_dim / 2).
        alibi_slopes: fp32 [heads] or [batch, heads]. Each score is reduced by slope·distance.
        num_splits: Ignored: the kernel chooses its own split-KV partition.
        return_softmax_lse: Whether to also return the LSE.

    Returns:
        The output [batch, seqlen_q, heads, value_dim], in q's dtype. With `return_softmax_lse`, (output, lse). The LSE
        is fp32 [batch, heads, seqlen_q], and +inf for a fully masked row.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or an option is invalid, an input requires gradients, or an int `cache_seqlens`
            overflows the cache or the rotary tables. An overflow that only the device can detect gives NaN instead.
    """
    if not (isinstance(q, Tensor) and isinstance(k_cache, Tensor) and q.ndim == k_cache.ndim == 4):
        attention_options.validate_qkv(q, k_cache, v_cache, same_batch=False)  # Raises an error that names the cause.
    batch, seqlen_q, _, _ = q.shape
    capacity = k_cache.shape[1]
    if cache_batch_idx is not None:
        if block_table is not None:
            raise ValueError("cache_batch_idx must be None with a block_table")
        validate_per_sequence_tensor("cache_batch_idx", cache_batch_idx, batch, q.device)
        block_table = cache_batch_idx[:, None].int()  # Each row of the cache is one page.
    elif isinstance(block_table, Tensor) and block_table.ndim == 2:
        capacity *= block_table.shape[1]

    # flash-attn treats a window side >= capacity as unbounded, which determines the queries' rotary positions below.
    window_left, window_right = convert_window_size(window_size)
    if window_left is not None and window_left >= capacity:
        window_left = None
    if window_right is not None and window_right >= capacity:
        window_right = None
    window = None if window_left is None and window_right is None else (window_left, window_right)
    attention_settings = attention_options.build_attention_settings(
        bool(causal), convert_softmax_scale(softmax_scale), window, convert_softcap(softcap), True
    )
    # The last field is False so that the step does not advance `cache_seqlens`, which belongs to the caller.
    settings = make_named_tuple(
        StepSettings, (attention_settings, None, True, bool(return_softmax_lse), 0.0, None, None, False)
    )

    rope = cos = sin = key_mask = None
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None:
            raise ValueError("rotary_cos and rotary_sin must be given together, got None for one of them")
        if k is None:
            raise ValueError("rotary_cos and rotary_sin require new k and v to rotate, got k=None")
        rope, cos, sin = parse_rotary_tables(q, rotary_cos, rotary_sin, rotary_interleaved)
    arrival_counters = _get_arrival_counters(q) if seqlen_q == 1 and k is not None else None
    lengths = _parse_cache_seqlens(cache_seqlens, q, k, cos, capacity)
    cache = make_named_tuple(
        CacheTensors, (k_cache, v_cache, lengths, None, None, None, None, None, arrival_counters, None, None)
    )
    if cache_leftpad is not None:
        validate_per_sequence_tensor("cache_leftpad", cache_leftpad, batch, q.device)
        key_mask = torch.arange(capacity, device=q.device) >= cache_leftpad[:, None]
    tensors = make_named_tuple(StepTensors, (q, k, v, block_table, cos, sin, alibi_slopes, None, key_mask, *[None] * 6))
    if rope is not None and seqlen_q != 1 and not causal and window is None:
        _validate_inputs((tensors, cache), settings, rope, 0)
        tensors = _rotate_for_unmasked_attention(tensors, lengths, rope)
        rope = None

    tensor_groups = tensors, cache
    run_step = cache_step_op.prepare_call(tensor_groups, settings, _validate_inputs, rope)
    out, lse = run_step(tensor_groups, 0)
    return (out, convert_lse(lse)) if return_softmax_lse else out
