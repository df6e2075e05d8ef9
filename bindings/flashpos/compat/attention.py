"""flash-attn's `flash_attn_func` and `flash_attn_varlen_func`, and their variants for stacked KV and QKV tensors."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, overload

import torch
from torch import Tensor

from flashpos.compat.conventions import convert_lse, convert_softcap, convert_softmax_scale, convert_window_size
from flashpos.compat.probabilities import ProbabilityOptions, compute_signed_probabilities
from flashpos.core import validation
from flashpos.core.attention_options import Window, validate_dropout, validate_qkv
from flashpos.core.dispatch import get_autocast_dtype
from flashpos.functional.attention import attention, packed_attention
from flashpos.functional.paged import paged_attention
from flashpos.schemes.dropout import SeededDropout, sample_dropout_seed


def _should_disable_autocast(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return True if autocast would convert q, k and v between fp16 and bf16, which flash-attn does not do."""
    autocast_dtype = get_autocast_dtype(q)
    if autocast_dtype is None:
        return False
    return q.dtype not in (autocast_dtype, torch.float32) and q.dtype == k.dtype == v.dtype


def _run_attention(
    attention_function: Callable[..., Any],
    tensors: tuple[Tensor, ...],
    max_seqlens: tuple[int, int] | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Call `attention_function` with flash-attn's options, and return its results in flash-attn's format.

    `tensors` are its positional arguments, which start with q, k and v. `max_seqlens` is None for a padded batch.
    """
    window_left, window_right = convert_window_size(window_size)
    q, k, v = tensors[:3]
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        validate_qkv(q, k, v)  # Raises an error that names the argument.
    if window_right is not None and not causal:
        # flash-attn treats a window side >= seqlen_k as unbounded. That changes the result only on the right side,
        # and only if seqlen_q > seqlen_k.
        seqlen_q, seqlen_k = max_seqlens or (q.size(1), k.size(1))
        if seqlen_q and seqlen_k and seqlen_k <= window_right < seqlen_q:
            window_right = None
    score_options: ProbabilityOptions = {
        "causal": bool(causal),
        "scale": convert_softmax_scale(softmax_scale),
        "window": (window_left, window_right),
        "softcap": convert_softcap(softcap),
        "alibi_slopes": alibi_slopes,
    }
    dropout = None
    call_options: Mapping[str, object] = score_options
    if dropout_p != 0:
        if attention_function not in (attention, packed_attention):
            raise ValueError(f"dropout_p must be 0 with a block_table, got {dropout_p}")
        dropout = SeededDropout(validate_dropout(dropout_p), sample_dropout_seed(q.device))
        call_options = {**score_options, "dropout": dropout}
    if _should_disable_autocast(q, k, v):
        with torch.autocast(q.device.type, enabled=False):
            out, lse = attention_function(*tensors, **call_options, return_lse=True)
    else:
        out, lse = attention_function(*tensors, **call_options, return_lse=True)
    if not return_attn_probs:
        return out
    if dropout is None:
        return out, convert_lse(lse), out.new_empty(0)  # flash-attn returns probabilities only with dropout.
    return out, convert_lse(lse), compute_signed_probabilities(tensors, max_seqlens, dropout, out.dtype, score_options)


def _unbind_projections(name: str, stacked: Tensor, num_projections: int, ndim: int) -> tuple[Tensor, ...]:
    """Split a `kv` or `qkv` argument into views, one for each projection."""
    validation.validate_tensor(name, stacked, validation.FLOAT_DTYPES)
    if stacked.ndim != ndim or stacked.shape[-3] != num_projections:
        leading_axes = "batch, seq" if ndim == 5 else "tokens"
        raise ValueError(
            f"{name} must be [{leading_axes}, {num_projections}, heads, head_dim], got {list(stacked.shape)}"
        )
    return stacked.unbind(-3)


# fmt: off
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
    return_attn_probs: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: bool = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
# fmt: on
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Compute attention over a batch of sequences of equal length, with gradients.

    Args:
        q: fp16, bf16 or fp32 [batch, seqlen_q, heads, head_dim], with head_dim at most 256.
        k: [batch, seqlen_k, kv_heads, head_dim], in q's dtype. For GQA or MQA, kv_heads divides heads.
        v: [batch, seqlen_k, kv_heads, value_dim], in q's dtype.
        dropout_p: The dropout probability, in [0, 1). The mask follows torch's seed, but differs from flash-attn's.
        softmax_scale: The factor on q·k. None is head_dim^−0.5.
        causal: Whether to mask later keys. The last query is aligned to the last key.
        window_size: The sliding window (left, right), inclusive. A side that is negative or None is unbounded.
        softcap: If above 0, scores become softcap·tanh(score / softcap).
        alibi_slopes: fp32 [heads] or [batch, heads]. Each score is reduced by slope·distance.
        deterministic: Ignored: results and gradients are always deterministic.
        return_attn_probs: Whether to also return the LSE and the probabilities.

    Returns:
        The output [batch, seqlen_q, heads, value_dim], in the inputs' dtype. With `return_attn_probs`, (output, lse,
        probabilities). The LSE is fp32 [batch, heads, seqlen_q], and +inf for a fully masked row. The probabilities are
        empty without dropout, and otherwise [batch, heads, seqlen_q, seqlen_k], negative where dropped and 0 where
        masked.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or an option is invalid.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    return _run_attention(attention, (q, k, v), None, *options)


# fmt: off
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
    return_attn_probs: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: bool = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
# fmt: on
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Compute `flash_attn_func` with K and V stacked in one tensor.

    Args:
        q: fp16, bf16 or fp32 [batch, seqlen_q, heads, head_dim], with head_dim at most 256.
        kv: K and V as [batch, seqlen_k, 2, kv_heads, head_dim], in q's dtype. For GQA or MQA, kv_heads divides heads.
        dropout_p: The dropout probability, in [0, 1). The mask follows torch's seed, but differs from flash-attn's.
        softmax_scale: The factor on q·k. None is head_dim^−0.5.
        causal: Whether to mask later keys. The last query is aligned to the last key.
        window_size: The sliding window (left, right), inclusive. A side that is negative or None is unbounded.
        softcap: If above 0, scores become softcap·tanh(score / softcap).
        alibi_slopes: fp32 [heads] or [batch, heads]. Each score is reduced by slope·distance.
        deterministic: Ignored: results and gradients are always deterministic.
        return_attn_probs: Whether to also return the LSE and the probabilities.

    Returns:
        The output [batch, seqlen_q, heads, head_dim], in the inputs' dtype. With `return_attn_probs`, (output, lse,
        probabilities). The LSE is fp32 [batch, heads, seqlen_q], and +inf for a fully masked row. The probabilities are
        empty without dropout, and otherwise [batch, heads, seqlen_q, seqlen_k], negative where dropped and 0 where
        masked.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or an option is invalid.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    k, v = _unbind_projections("kv", kv, num_projections=2, ndim=5)
    return _run_attention(attention, (q, k, v), None, *options)


# fmt: off
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
    return_attn_probs: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ...,
    window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: bool = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
# fmt: on
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Compute `flash_attn_func` with Q, K and V stacked in one tensor.

    Args:
        qkv: Q, K and V as fp16, bf16 or fp32 [batch, seqlen, 3, heads, head_dim], with head_dim at most 256.
        dropout_p: The dropout probability, in [0, 1). The mask follows torch's seed, but differs from flash-attn's.
        softmax_scale: The factor on q·k. None is head_dim^−0.5.
        causal: Whether to mask later keys. The last query is aligned to the last key.
        window_size: The sliding window (left, right), inclusive. A side that is negative or None is unbounded.
        softcap: If above 0, scores become softcap·tanh(score / softcap).
        alibi_slopes: fp32 [heads] or [batch, heads]. Each score is reduced by slope·distance.
        deterministic: Ignored: results and gradients are always deterministic.
        return_attn_probs: Whether to also return the LSE and the probabilities.

    Returns:
        The output [batch, seqlen, heads, head_dim], in the inputs' dtype. With `return_attn_probs`, (output, lse,
        probabilities). The LSE is fp32 [batch, heads, seqlen], and +inf for a fully masked row. The probabilities are
        empty without dropout, and otherwise [batch, heads, seqlen, seqlen], negative where dropped and 0 where masked.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or an option is invalid.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    q, k, v = _unbind_projections("qkv", qkv, num_projections=3, ndim=5)
    return _run_attention(attention, (q, k, v), None, *options)


# fmt: off
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ..., block_table: Tensor | None = ...,
) -> Tensor: ...
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
    return_attn_probs: Literal[True], block_table: Tensor | None = ...,
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
    block_table: Tensor | None = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
# fmt: on
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Compute attention over packed sequences of variable length, with gradients.

    Args:
        q: fp16, bf16 or fp32 [total_q, heads, head_dim], with head_dim at most 256.
        k: [total_k, kv_heads, head_dim], in q's dtype. For GQA or MQA, kv_heads divides heads.
        v: [total_k, kv_heads, value_dim], in q's dtype.
        cu_seqlens_q: int32 or int64 [batch + 1]: the cumulative query counts of the sequences, from 0.
        cu_seqlens_k: int32 or int64 [batch + 1]: their cumulative key counts.
        max_seqlen_q: The largest query count of a sequence. It sizes the probabilities.
        max_seqlen_k: The largest key count. It sizes the probabilities, and a window side of at least this is
            unbounded.
        dropout_p: The dropout probability, in [0, 1). The mask follows torch's seed, but differs from flash-attn's.
        softmax_scale: The factor on q·k. None is head_dim^−0.5.
        causal: Whether to mask later keys. The last query is aligned to the last key.
        window_size: The sliding window (left, right), inclusive. A side that is negative or None is unbounded.
        softcap: If above 0, scores become softcap·tanh(score / softcap).
        alibi_slopes: fp32 [heads] or [batch, heads]. Each score is reduced by slope·distance.
        deterministic: Ignored: results and gradients are always deterministic.
        return_attn_probs: Whether to also return the LSE and the probabilities.
        block_table: int32 [batch, pages_per_sequence], for a paged KV cache. k and v are then [num_pages, page_size,
            kv_heads, dim], and neither dropout nor gradients are supported.

    Returns:
        The output [total_q, heads, value_dim], in the inputs' dtype. With `return_attn_probs`, (output, lse,
        probabilities). The LSE is fp32 [heads, total_q], and +inf for a fully masked row. The probabilities are empty
        without dropout, and otherwise [batch, heads, max_seqlen_q, max_seqlen_k], negative where dropped and 0 where
        masked.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or an option is invalid.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    max_seqlens = max_seqlen_q, max_seqlen_k
    if block_table is None:
        return _run_attention(packed_attention, (q, k, v, cu_seqlens_q, cu_seqlens_k), max_seqlens, *options)
    validation.validate_tensor("q", q, validation.FLOAT_DTYPES)
    validation.validate_cu_seqlens("cu_seqlens_k", cu_seqlens_k, q.device)
    key_lengths = cu_seqlens_k.diff()
    return _run_attention(paged_attention, (q, k, v, block_table, cu_seqlens_q, key_lengths), max_seqlens, *options)


# fmt: off
@overload
def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ...,
    return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ..., *,
    return_attn_probs: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int,
    dropout_p: float = ..., softmax_scale: float | None = ..., causal: bool = ..., window_size: Window = ...,
    softcap: float = ..., alibi_slopes: Tensor | None = ..., deterministic: bool = ..., return_attn_probs: bool = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
# fmt: on
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Compute `flash_attn_varlen_func` with K and V stacked in one tensor.

    Args:
        q: fp16, bf16 or fp32 [total_q, heads, head_dim], with head_dim at most 256.
        kv: K and V as [total_k, 2, kv_heads, head_dim], in q's dtype. For GQA or MQA, kv_heads divides heads.
        cu_seqlens_q: int32 or int64 [batch + 1]: the cumulative query counts of the sequences, from 0.
        cu_seqlens_k: int32 or int64 [batch + 1]: their cumulative key counts.
        max_seqlen_q: The largest query count of a sequence. It sizes the probabilities.
        max_seqlen_k: The largest key count. It sizes the probabilities, and a window side of at least this is
            unbounded.
        dropout_p: The dropout probability, in [0, 1). The mask follows torch's seed, but differs from flash-attn's.
        softmax_scale: The factor on q·k. None is head_dim^−0.5.
        causal: Whether to mask later keys. The last query is aligned to the last key.
        window_size: The sliding window (left, right), inclusive. A side that is negative or None is unbounded.
        softcap: If above 0, scores become softcap·tanh(score / softcap).
        alibi_slopes: fp32 [heads] or [batch, heads]. Each score is reduced by slope·distance.
        deterministic: Ignored: results and gradients are always deterministic.
        return_attn_probs: Whether to also return the LSE and the probabilities.

    Returns:
        The output [total_q, heads, head_dim], in the inputs' dtype. With `return_attn_probs`, (output, lse,
        probabilities). The LSE is fp32 [heads, total_q], and +inf for a fully masked row. The probabilities are empty
        without dropout, and otherwise [batch, heads, max_seqlen_q, max_seqlen_k], negative where dropped and 0 where
        masked.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or an option is invalid.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    k, v = _unbind_projections("kv", kv, num_projections=2, ndim=4)
    max_seqlens = max_seqlen_q, max_seqlen_k
    return _run_attention(packed_attention, (q, k, v, cu_seqlens_q, cu_seqlens_k), max_seqlens, *options)


# fmt: off
@overload
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., return_attn_probs: Literal[False] = ...,
) -> Tensor: ...
@overload
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., *, return_attn_probs: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
@overload
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = ..., softmax_scale: float | None = ...,
    causal: bool = ..., window_size: Window = ..., softcap: float = ..., alibi_slopes: Tensor | None = ...,
    deterministic: bool = ..., return_attn_probs: bool = ...,
) -> Tensor | tuple[Tensor, Tensor, Tensor]: ...
# fmt: on
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Compute `flash_attn_varlen_func` with Q, K and V stacked in one tensor.

    Args:
        qkv: Q, K and V as fp16, bf16 or fp32 [total, 3, heads, head_dim], with head_dim at most 256.
        cu_seqlens: int32 or int64 [batch + 1]: the cumulative sequence lengths, from 0.
        max_seqlen: The largest sequence length. It sizes the probabilities.
        dropout_p: The dropout probability, in [0, 1). The mask follows torch's seed, but differs from flash-attn's.
        softmax_scale: The factor on q·k. None is head_dim^−0.5.
        causal: Whether to mask later keys. The last query is aligned to the last key.
        window_size: The sliding window (left, right), inclusive. A side that is negative or None is unbounded.
        softcap: If above 0, scores become softcap·tanh(score / softcap).
        alibi_slopes: fp32 [heads] or [batch, heads]. Each score is reduced by slope·distance.
        deterministic: Ignored: results and gradients are always deterministic.
        return_attn_probs: Whether to also return the LSE and the probabilities.

    Returns:
        The output [total, heads, head_dim], in the inputs' dtype. With `return_attn_probs`, (output, lse,
        probabilities). The LSE is fp32 [heads, total], and +inf for a fully masked row. The probabilities are empty
        without dropout, and otherwise [batch, heads, max_seqlen, max_seqlen], negative where dropped and 0 where
        masked.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or an option is invalid.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    q, k, v = _unbind_projections("qkv", qkv, num_projections=3, ndim=4)
    return _run_attention(packed_attention, (q, k, v, cu_seqlens, cu_seqlens), (max_seqlen, max_seqlen), *options)
