"""The dropout mask: a hash of (seed, sequence, head, query, key), so that the backward pass can recompute it."""

import triton
import triton.language as tl

from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import SeqlenInfo


@triton.jit
def _hash_uint32(x: tl.tensor) -> tl.tensor:
    """Apply Wellons's lowbias32 hash, which takes two multiplications."""
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def compute_dropout_mask(
    score_params: ScoreParams, sequence: SeqlenInfo, head: tl.tensor, token: tl.tensor, key_index: tl.tensor
) -> tl.tensor:
    """Return True where a probability is kept. `token` and `key_index` are relative to the sequence, and broadcast."""
    seed = tl.load(score_params.dropout_seed)
    sequence_hash = _hash_uint32(seed.to(tl.uint32) ^ sequence.seq_index.to(tl.uint32))
    head_hash = _hash_uint32(sequence_hash + head.to(tl.uint32))
    query_hash = _hash_uint32(head_hash + token.to(tl.uint32))
    key_hash = _hash_uint32((seed >> 32).to(tl.uint32) + key_index.to(tl.uint32))
    random_bits = (_hash_uint32(query_hash ^ key_hash) >> 8).to(tl.int32)
    return random_bits >= score_params.dropout_threshold
