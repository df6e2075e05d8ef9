"""Attention on a `KVCache`: prefill, chunked prefill, decode and speculative decoding."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor

from flashpos.cache.batch_metadata import FULL_BATCH, build_batch_metadata
from flashpos.cache.kv_cache import KVCache
from flashpos.cache.length_tracker import APPEND_ONLY_WINDOW
from flashpos.core import attention_options, validation
from flashpos.core.attention_options import ScoreOptions, Window
from flashpos.core.dispatch import get_autocast_dtype
from flashpos.core.fp8 import FP8
from flashpos.core.schema import make_named_tuple
from flashpos.core.torch_private import assume_constant_result
from flashpos.ops.base import InputValidator, OpResults
from flashpos.ops.kv_cache import cache_step_op
from flashpos.schemes.frequency_table import resolve_spec_at_length
from flashpos.schemes.positions import (
    build_angle_tensors,
    normalize_token_positions,
    validate_rope_for_input,
    validate_token_positions,
)
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.cache.launchers import StepSettings, StepTensors
from flashpos_kernels.runtime.codegen import TensorGroups

IndexArgument = Sequence[int] | Tensor | None
Parents = Sequence[Sequence[int]] | IndexArgument
# `StepSettings` requires attention settings even for a step that only appends.
_APPEND_ONLY_SETTINGS = attention_options.build_attention_settings(True, None, None, None, False)


class _AppendOptions(TypedDict, total=False):
    rope: Rope | RopeTables | None
    sequences: IndexArgument
    new_lengths: IndexArgument
    positions: Tensor | None
    parents: Parents
    q_norm: Tensor | None
    k_norm: Tensor | None
    norm_eps: float


class _StepOptions(_AppendOptions, ScoreOptions, total=False):
    pass


@assume_constant_result
def _has_constant_frequencies(spec: str, max_length: int) -> bool:
    """Return True if the RoPE of `spec` has the same frequencies at every length up to `max_length`."""
    return resolve_spec_at_length(spec, 1) == resolve_spec_at_length(spec, max_length)


def _validate_step_rope(tensors: StepTensors, rope: Rope | RopeTables, max_length: int) -> None:
    validate_rope_for_input(rope, tensors.cos, tensors.sin, tensors.q)
    if tensors.positions is not None:
        validate_token_positions(rope, tensors.cos, tensors.positions, tensors.q)
    elif tensors.cos is not None:
        if tensors.cos.ndim != 2 or tensors.cos.shape[0] < max_length:
            raise ValueError(
                f"rope's tables must be [rows, width] with at least the cache's {max_length} rows, "
                f"got {list(tensors.cos.shape)}"
            )
    elif isinstance(rope, Rope) and rope.depends_on_length and not _has_constant_frequencies(rope.spec, max_length):
        raise ValueError(
            f"rope's {type(rope.scaling).__name__} frequencies would change within the cache's {max_length} tokens, "
            f"but cached keys are already rotated: pass rope.at_length({max_length})"
        )


def _validate_step_inputs(
    tensor_groups: TensorGroups, settings: Any, rope: Rope | RopeTables | None, offset: int
) -> None:
    tensors, cache = tensor_groups
    q, k, v = tensors[:3]
    packed, batch = isinstance(q, Tensor) and q.ndim == 3, cache.lengths.shape[0]
    (*_, token_count, heads, head_dim), _, _ = attention_options.validate_qkv(q, k, v, packed)
    device, cache_dtype = q.device, cache.keys.dtype
    if device != cache.keys.device:
        raise ValueError(f"q must be on the cache's device, {cache.keys.device}, got {device}")
    if cache_dtype not in (q.dtype, FP8):
        raise TypeError(f"q's dtype must be the cache's, {cache_dtype}, got {q.dtype}")
    batch_axis, token_shape = ("", (token_count,)) if packed else ("the cache's batch, ", (batch, token_count))
    layout = f"[{batch_axis}q's tokens, the cache's kv_heads, the cache's head size]"
    for name, x, buffer in (("k", k, cache.keys), ("v", v, cache.values)):
        validation.validate_shape(name, x, layout, (*token_shape, *buffer.shape[2:]))
    if packed and tensors.sequences is None and tensors.new_lengths is None and token_count != batch:
        raise ValueError(
            f"without new_lengths, packed q must have one token for each of the {batch} sequences, got {token_count}"
        )
    attention_options.validate_slopes_and_sinks(tensors.alibi_slopes, tensors.sinks, batch, heads, device)
    attention_options.validate_norm_weights(tensors.q_norm, tensors.k_norm, head_dim, device)
    attention_options.validate_slot_mask(tensors.key_mask, batch, device)
    validation.validate_no_grad(
        "a step on a KV cache",
        q=q,
        k=k,
        v=v,
        alibi_slopes=tensors.alibi_slopes,
        sinks=tensors.sinks,
        q_norm=tensors.q_norm,
        k_norm=tensors.k_norm,
    )
    if rope is not None:
        _validate_step_rope(tensors, rope, settings.max_length)


def _validate_kv_only_inputs(
    tensor_groups: TensorGroups, settings: StepSettings, rope: Rope | RopeTables | None, offset: int
) -> None:
    """Validate an append with q=None. The op's q then has no heads, so k is validated in its place."""
    tensors, cache = tensor_groups
    _validate_step_inputs((StepTensors(tensors.k, *tensors[1:]), cache), settings, rope, offset)


def _run_step(
    arguments: tuple[Any, ...],
    cache: KVCache,
    rope: Rope | RopeTables | None,
    norm_eps: float,
    attention_settings: AttentionSettings | None,
    return_lse: bool,
) -> OpResults:
    """Append to `cache`, then attend unless `attention_settings` is None. `arguments` are not validated yet."""
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be a flashpos.KVCache, got {type(cache).__name__}")
    q, k, v, alibi_slopes, sinks, key_mask, new_lengths, q_norm, k_norm, sequences, positions, parents = arguments
    if isinstance(k, Tensor) and (dtype := get_autocast_dtype(k)):
        q, k, v = attention_options.cast_float_tensors(dtype if cache.dtype == FP8 else cache.dtype, q, k, v)

    # The common decode step gives the same number of tokens to every sequence, and needs no batch metadata.
    validator: InputValidator = _validate_step_inputs
    metadata, is_kv_only = FULL_BATCH, q is None and attention_settings is None
    if is_kv_only or not (new_lengths is None and sequences is None and positions is None and parents is None):
        packed = sequences is not None or (isinstance(k, Tensor) and k.ndim == 3)
        attention_options.validate_qkv(k if is_kv_only else q, k, v, packed)
        if is_kv_only:
            q, validator = k[..., :0, :], _validate_kv_only_inputs
        metadata = build_batch_metadata(cache, k, sequences, new_lengths, parents)
        positions = normalize_token_positions(rope, positions, packed)
        sequences, new_lengths, parents = metadata.to_device(cache.device)

    cos, sin = (None, None) if rope is None or type(rope) is Rope else build_angle_tensors(rope, None)[0][:2]
    norm_eps = 0.0 if q_norm is None and k_norm is None else validation.validate_fp32_scale("norm_eps", norm_eps)
    leading_fields = q, k, v, cache.block_table, cos, sin, alibi_slopes, sinks, key_mask, new_lengths, q_norm, k_norm
    tensors = make_named_tuple(StepTensors, (*leading_fields, sequences, positions, parents))
    attends, scales = attention_settings is not None, (cache.key_scale, cache.value_scale)
    settings = make_named_tuple(
        StepSettings,
        (attention_settings or _APPEND_ONLY_SETTINGS, cache.max_length, attends, return_lse, norm_eps, *scales, True),
    )

    # The lock also covers the launches: they must be queued before another thread changes the block table.
    with cache.storage.get_lock():
        tensor_groups = tensors, cache.storage.tensors
        run = cache_step_op.prepare_call(tensor_groups, settings, validator, rope, 0, cache.storage.get_layout_key())
        k_shape = k.shape
        if len(k_shape) == 4:
            token_count = k_shape[1]
        else:
            token_count = 1 if new_lengths is None else k_shape[0]
        window_left = APPEND_ONLY_WINDOW if attention_settings is None else attention_settings.left
        cache.begin_step(token_count, metadata.token_counts, metadata.seq_indices, window_left)
        try:
            results = run(tensor_groups, 0)
        except BaseException:
            cache.length_tracker.roll_back_lengths(token_count, metadata.token_counts, metadata.seq_indices)
            raise
        if parents is not None:
            metadata.record_trees(cache, token_count)
    return results


@overload
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_StepOptions],
) -> Tensor: ...
@overload
def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KVCache, *, return_lse: Literal[True], **options: Unpack[_StepOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: KVCache, *, return_lse: bool, **options: Unpack[_StepOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    *,
    scale: float | None = None,
    rope: Rope | RopeTables | None = None,
    alibi_slopes: Tensor | None = None,
    sequences: IndexArgument = None,
    new_lengths: IndexArgument = None,
    positions: Tensor | None = None,
    parents: Parents = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
    skip_tiles: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append k and v to a KV cache, then compute causal attention of q over the cache. It is for inference only.

    Each sequence's new tokens take the slots from its current length on, and `cache.lengths` advances.

    Args:
        q: [batch, tokens, heads, head_dim], or packed as [tokens, heads, head_dim]. It has the cache's device and
            dtype. For an fp8 cache it is fp16, bf16 or fp32.
        k: The new keys, like q but with the cache's kv_heads, which divides heads.
        v: The new values, like k but with the cache's value_dim.
        cache: The `KVCache` of this layer. It is modified in place.
        scale: The softmax scale. The default is head_dim ** -0.5.
        rope: A `Rope` or `RopeTables` that rotates q and the new keys. Without `positions`, its frequencies must be
            constant up to `cache.max_length` (see `Rope.at_length`), and tables need that many rows.
        alibi_slopes: fp32 [heads] or [batch, heads], where batch is the cache's.
        sequences: The indices of the sequences in this step, each at most once, as a list or a tensor. The tokens are
            then packed in that order. The default is all sequences.
        new_lengths: The number of new tokens of each sequence in this step, as a list or a tensor. In a padded batch,
            the remaining output rows are 0. For packed tokens the default is 1 each.
        positions: Integer [tokens] or [batch, tokens], with a leading axis of 3 for M-RoPE. The new tokens' positions
            for `rope`. The default is their slots.
        parents: [tokens] or [batch, tokens], as lists or a tensor, for a tree of speculative tokens. Each entry is the
            index of an earlier new token of the same sequence, or -1 for a root. A token attends to the cache and its
            ancestors, and is positioned at its depth. Call `cache.keep` next, with the accepted path.
        window: A sliding window (left, right), inclusive. None on a side is unbounded, and right has no effect.
        softcap: If given, a score becomes softcap * tanh(score / softcap).
        sinks: Float [heads], the attention sink logits.
        key_mask: bool [batch, slots], True to attend, where batch is the cache's. Slots past its end are masked.
        q_norm: Float [head_dim], the weight of a per-head RMS norm of q before RoPE.
        k_norm: The same for k.
        norm_eps: The epsilon of both norms.
        skip_tiles: If True, prune the key tiles that ALiBi makes negligible.
        return_lse: If True, also return the log-sum-exp.

    Returns:
        The output, with q's dtype and shape but value_dim channels, or with `return_lse` (output, LSE). The LSE is fp32
        [batch, heads, tokens], or [heads, tokens] for packed tokens.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option is invalid, an input requires gradients, or the tokens exceed the cache's
            capacity. The cache is then unchanged. If the host does not know the lengths, a sequence that overflows
            gets NaN output and True in `cache.failed` instead.
    """
    settings = attention_options.build_attention_settings(True, scale, window, softcap, skip_tiles)
    validation.validate_bool("return_lse", return_lse)
    arguments = q, k, v, alibi_slopes, sinks, key_mask, new_lengths, q_norm, k_norm, sequences, positions, parents
    results = _run_step(arguments, cache, rope, norm_eps, settings, return_lse)
    return results if return_lse else results[0]


@overload
def append_to_cache(q: Tensor, k: Tensor, v: Tensor, cache: KVCache, **options: Unpack[_AppendOptions]) -> Tensor: ...
@overload
def append_to_cache(q: None, k: Tensor, v: Tensor, cache: KVCache, **options: Unpack[_AppendOptions]) -> None: ...
def append_to_cache(
    q: Tensor | None,
    k: Tensor,
    v: Tensor,
    cache: KVCache,
    *,
    rope: Rope | RopeTables | None = None,
    sequences: IndexArgument = None,
    new_lengths: IndexArgument = None,
    positions: Tensor | None = None,
    parents: Parents = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor | None:
    """Apply QK-norm and RoPE, and append k and v to a KV cache: `cached_attention` without the attention.

    Args:
        q: [batch, tokens, heads, head_dim], packed [tokens, heads, head_dim], or None. It has the cache's device and
            dtype. For an fp8 cache it is fp16, bf16 or fp32.
        k: The new keys, like q but with the cache's kv_heads.
        v: The new values, like k but with the cache's value_dim.
        cache: The `KVCache` of this layer. It is modified in place.
        rope: A `Rope` or `RopeTables` that rotates q and k, with the requirements of `cached_attention`.
        sequences: The indices of the sequences in this step, for packed tokens. The default is all sequences.
        new_lengths: The number of new tokens of each of those sequences. For packed tokens the default is 1 each.
        positions: Integer [tokens] or [batch, tokens], with a leading axis of 3 for M-RoPE. The default is the slots.
        parents: [tokens] or [batch, tokens], each token's parent in a tree of speculative tokens, or -1 for a root.
        q_norm: Float [head_dim], the weight of a per-head RMS norm of q before RoPE.
        k_norm: The same for k.
        norm_eps: The epsilon of both norms.

    Returns:
        A normalized and rotated copy of q, or None if q is None.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, device or option is invalid, an input requires gradients, or the tokens exceed the cache's
            capacity. If the host does not know the lengths, a sequence that overflows gets NaN in the returned q and
            True in `cache.failed` instead.
    """
    arguments = q, k, v, None, None, None, new_lengths, q_norm, k_norm, sequences, positions, parents
    rotated_q, _ = _run_step(arguments, cache, rope, norm_eps, None, False)
    return None if q is None else rotated_q
