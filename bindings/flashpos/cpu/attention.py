"""Attention for CPU tensors, forward and backward: fp32 matrix products on one chunk of queries at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flashpos.core.torch_private import enable_autograd_in_op, run_cpu_flash_attention
from flashpos.cpu.chunks import (
    AttentionChunk,
    ChunkIndex,
    build_full_chunk,
    compute_max_norm,
    iterate_chunks,
    iterate_sequence_groups,
)
from flashpos.schemes.dropout import compute_dropout_mask
from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.launchers import AttentionTensors

# Smaller probabilities, relative to the row's largest, become 0: denormals make a CPU's arithmetic many times slower.
_MIN_LOG2_PROBABILITY = -100.0
# Below this, checking that the inputs are finite is estimated to cost what PyTorch's fused kernel saves.
_MIN_QUERIES_FOR_FLASH = 256


class _ChunkInputs(NamedTuple):
    """One chunk's part of each differentiable input, in fp32. q, k and v are [batch, tokens, heads, head_dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    alibi_slopes: Tensor | None
    sinks: Tensor | None


def allocate_outputs(q: Tensor, value_dim: int) -> tuple[Tensor, Tensor]:
    """Return an uninitialized output and fp32 LSE for a batched or packed `q`."""
    *batch_shape, query_count, heads, _ = q.shape
    out = q.new_empty(*batch_shape, query_count, heads, value_dim)
    return out, q.new_empty(*batch_shape, heads, query_count, dtype=torch.float32)


def _get_input_indices(tensors: AttentionTensors, chunk: AttentionChunk) -> list[ChunkIndex]:
    """Return the chunk's index into q, k, v, the slopes and the sinks."""
    per_head = [() if x is None else chunk.get_head_index(x) for x in (tensors.alibi_slopes, tensors.sinks)]
    return [chunk.query_index, chunk.key_index, chunk.key_index, *per_head]


def _load_inputs(tensors: AttentionTensors, chunk: AttentionChunk) -> _ChunkInputs:
    indexed = zip(tensors[:5], _get_input_indices(tensors, chunk), strict=True)
    return _ChunkInputs._make(None if x is None else x[index].detach().float() for x, index in indexed)


def _matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    # Not a decorator: that would share one `autocast` object, with the state that it restores, between threads.
    with torch.autocast("cpu", enabled=False):
        return a @ b


def _apply_window(scores: Tensor, offsets: Tensor, first_position: int, settings: AttentionSettings) -> None:
    """Set scores outside the window to −inf. `offsets` is the key's index minus the query's position, [queries, keys].

    Only the columns at the two edges of a chunk can be outside.
    """
    if settings.left is not None:
        edge = slice(0, max(first_position + len(offsets) - settings.left, 0))
        scores[..., edge].masked_fill_(offsets[:, edge] < -settings.left, -math.inf)
    if settings.right is not None:
        edge = slice(max(first_position + settings.right, 0), None)
        scores[..., edge].masked_fill_(offsets[:, edge] > settings.right, -math.inf)


def _compute_scores(inputs: _ChunkInputs, chunk: AttentionChunk, settings: AttentionSettings) -> Tensor:
    """Return [batch, heads, queries, keys]. The heads of a GQA group share one product."""
    (batch, query_count, heads, head_dim), (_, key_count, kv_heads, _) = inputs.q.shape, inputs.k.shape
    scale = settings.get_scale(head_dim)
    packed_q = (inputs.q * scale).transpose(1, 2).reshape(batch, kv_heads, -1, head_dim)
    scores = _matmul_fp32(packed_q, inputs.k.permute(0, 2, 3, 1)).view(batch, heads, query_count, key_count)
    if settings.softcap is not None:
        scores = scores.div_(settings.softcap).tanh_() * settings.softcap
    first_position = chunk.first_query_position
    key_offsets = torch.arange(-first_position, key_count - first_position, dtype=torch.int32, device=scores.device)
    offsets = key_offsets - torch.arange(query_count, dtype=torch.int32, device=scores.device)[:, None]
    if inputs.alibi_slopes is not None:
        scores.addcmul_(inputs.alibi_slopes[..., None, None], offsets.float().abs_(), value=-1)
    _apply_window(scores, offsets, first_position, settings)
    return scores


def _attend_chunk(
    inputs: _ChunkInputs, tensors: AttentionTensors, chunk: AttentionChunk, settings: AttentionSettings
) -> tuple[Tensor, Tensor]:
    """Return the chunk's output and LSE. Autograd can differentiate both."""
    key_mask = None if tensors.key_mask is None else tensors.key_mask[chunk.key_index[:2]]
    if key_mask is None or key_mask.all():
        scores = _compute_scores(inputs, chunk, settings)
    else:
        # A masked key may hold NaN, and 0 × NaN is NaN.
        k, v = (x.where(key_mask[..., None, None], 0) for x in (inputs.k, inputs.v))
        inputs = inputs._replace(k=k, v=v)
        scores = _compute_scores(inputs, chunk, settings).masked_fill_(~key_mask[:, None, None], -math.inf)
    batch, heads, query_count, key_count = scores.shape

    row_max = scores.detach().amax(-1) if key_count else scores.new_full(scores.shape[:3], -math.inf)
    if inputs.sinks is not None:
        row_max = row_max.maximum(inputs.sinks.detach()[:, None])
    row_max = row_max.masked_fill(row_max == -math.inf, 0)
    log2_probs = scores.sub_(row_max[..., None]).mul_(math.log2(math.e))
    probs = torch.threshold_(log2_probs, _MIN_LOG2_PROBABILITY, -math.inf).exp2_()
    row_sum = probs.sum(-1)
    if inputs.sinks is not None:
        row_sum = row_sum + (inputs.sinks[:, None] - row_max).exp()
    if tensors.dropout_seed is not None:
        indices = chunk.group.seq_indices, chunk.heads, chunk.queries, chunk.keys
        keep_mask = compute_dropout_mask(tensors.dropout_seed, settings.dropout, *indices)
        probs = probs.where(keep_mask, 0) / (1 - settings.dropout)

    _, _, kv_heads, value_dim = inputs.v.shape
    packed_probs = probs.view(batch, kv_heads, heads // kv_heads * query_count, key_count)
    acc = _matmul_fp32(packed_probs, inputs.v.transpose(1, 2)).view(batch, heads, query_count, value_dim)
    is_empty = row_sum == 0
    row_sum = row_sum.masked_fill(is_empty, 1)
    out = (acc / row_sum[..., None]).masked_fill(is_empty[..., None], 0)
    return out.transpose(1, 2), (row_max + row_sum.log()).masked_fill(is_empty, -math.inf)


def _can_use_flash(tensors: AttentionTensors, full_chunk: AttentionChunk, settings: AttentionSettings) -> bool:
    """Return True if PyTorch's fused kernel computes this chunk. It has no bias, and may turn a NaN row into zeros."""
    options = tensors.alibi_slopes, tensors.sinks, tensors.key_mask, tensors.dropout_seed, settings.softcap
    if any(option is not None for option in options) or tensors.q.shape[-1] != tensors.v.shape[-1]:
        return False
    if not _MIN_QUERIES_FOR_FLASH <= len(full_chunk.queries) == len(full_chunk.keys) or not full_chunk.heads:
        return False
    if settings.right not in (0, None) or (settings.left is not None and settings.left < len(full_chunk.keys)):
        return False
    # That kernel masks before it scales, so the scale must be positive.
    scale = settings.get_scale(tensors.q.shape[-1])
    q, k, v = tensors.q[full_chunk.query_index], tensors.k[full_chunk.key_index], tensors.v[full_chunk.key_index]
    return 0 < scale <= 1 and compute_max_norm(q) * compute_max_norm(k) + compute_max_norm(v) < 1e30


def compute_attention(tensors: AttentionTensors, settings: AttentionSettings) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of batched or packed attention."""
    out, lse = allocate_outputs(tensors.q, tensors.v.shape[-1])
    # Packed tensors may have rows past the last sequence.
    out.zero_()
    lse.fill_(-math.inf)
    for group in iterate_sequence_groups(tensors):
        full_chunk = build_full_chunk(tensors, group)
        if _can_use_flash(tensors, full_chunk, settings):
            q, k, v = (
                tensors.q[full_chunk.query_index],
                tensors.k[full_chunk.key_index],
                tensors.v[full_chunk.key_index],
            )
            results = run_cpu_flash_attention(q, k, v, is_causal=settings.right == 0, scale=settings.scale)
            out[full_chunk.query_index], lse[full_chunk.lse_index] = results
            continue
        for chunk in iterate_chunks(tensors, full_chunk, settings):
            results = _attend_chunk(_load_inputs(tensors, chunk), tensors, chunk, settings)
            out[chunk.query_index], lse[chunk.lse_index] = results
    return out, lse


def compute_attention_backward(
    tensors: AttentionTensors, d_out: Tensor, d_lse: Tensor | None, settings: AttentionSettings
) -> list[Tensor | None]:
    """Return the fp32 gradients of q, k, v, the slopes and the sinks. Each chunk's forward pass is recomputed."""
    gradients = [None if x is None else x.new_zeros(x.shape, dtype=torch.float32) for x in tensors[:5]]
    for group in iterate_sequence_groups(tensors):
        for chunk in iterate_chunks(tensors, build_full_chunk(tensors, group), settings):
            inputs = _load_inputs(tensors, chunk)
            d_results = [d_out[chunk.query_index].float()]
            if d_lse is not None:
                d_results.append(d_lse[chunk.lse_index])
            with enable_autograd_in_op():
                leaves = [x.requires_grad_() for x in inputs if x is not None]
                results = _attend_chunk(inputs, tensors, chunk, settings)
                chunk_gradients = iter(torch.autograd.grad(results[: len(d_results)], leaves, d_results))
            for gradient, index in zip(gradients, _get_input_indices(tensors, chunk), strict=True):
                if gradient is not None:
                    gradient[index] += next(chunk_gradients)
    return gradients
