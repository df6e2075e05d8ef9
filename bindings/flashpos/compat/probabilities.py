"""flash-attn's `S_dmask`: the attention probabilities, with the dropout mask in their signs."""

import math
from typing import TypedDict

import torch
from torch import Tensor

from flashpos import reference
from flashpos.core import validation
from flashpos.core.attention_options import Window
from flashpos.schemes.dropout import SeededDropout, compute_dropout_mask

# The smallest magnitudes that stay nonzero in each dtype, even where fp32 subnormals are flushed to zero.
_MIN_MAGNITUDES = {torch.float16: 2.0**-24, torch.bfloat16: 2.0**-126, torch.float32: 2.0**-126}


class ProbabilityOptions(TypedDict):
    """The keyword arguments of `attention` that determine the scores."""

    causal: bool
    scale: float | None
    window: Window
    softcap: float | None
    alibi_slopes: Tensor | None


def _pad_sequences(x: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> tuple[Tensor, Tensor]:
    """Return packed `x` as [sequences, max_seqlen, heads, dim], and the lengths. Padding rows hold other tokens."""
    indices = cu_seqlens[:-1, None] + torch.arange(max_seqlen, device=x.device)
    x_with_zero_token = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 1))
    return x_with_zero_token[indices.clamp(0, x.shape[0])], cu_seqlens.diff()


@torch.no_grad()
def compute_signed_probabilities(
    tensors: tuple[Tensor, ...],
    max_seqlens: tuple[int, int] | None,
    dropout: SeededDropout,
    dtype: torch.dtype,
    options: ProbabilityOptions,
) -> Tensor:
    """Return [batch, heads, queries, keys]: negative where dropped, and 0 where masked or past a packed sequence.

    `tensors` are q, k and v, followed by both `cu_seqlens` if `max_seqlens` is given.
    """
    q, k = tensors[0].to(dtype), tensors[1].to(dtype)
    if max_seqlens is None:
        scores = reference.attention(q, k, k, **options, return_scores=True)
    else:
        cu_seqlens_q, cu_seqlens_k = tensors[3:]
        max_seqlen_q = validation.validate_integer("max_seqlen_q", max_seqlens[0], minimum=0)
        max_seqlen_k = validation.validate_integer("max_seqlen_k", max_seqlens[1], minimum=0)
        q, query_lengths = _pad_sequences(q, cu_seqlens_q, max_seqlen_q)
        k, key_lengths = _pad_sequences(k, cu_seqlens_k, max_seqlen_k)
        query_lengths = query_lengths.view(-1, 1, 1, 1)
        first_query_positions = key_lengths.view(-1, 1, 1, 1) - query_lengths
        scores = reference.attention(
            q, k, k, **options, key_lengths=key_lengths, first_query=first_query_positions, return_scores=True
        )
        query_mask = torch.arange(q.shape[1], device=q.device)[:, None] < query_lengths
        scores = scores.where(query_mask, -math.inf)
    batch, heads, seqlen_q, seqlen_k = scores.shape
    keep_mask = compute_dropout_mask(
        dropout.seed, dropout.rate, range(batch), range(heads), range(seqlen_q), range(seqlen_k)
    )
    # Callers test `>= 0`, which is true of a dropped probability that has underflowed to -0.0.
    probabilities = scores.softmax(-1).clamp(min=_MIN_MAGNITUDES[dtype])
    signed_probabilities = probabilities.where(keep_mask, -probabilities)
    return signed_probabilities.where(scores != -math.inf, 0).to(dtype)
