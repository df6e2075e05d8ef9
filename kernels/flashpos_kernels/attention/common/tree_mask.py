"""The tree mask of speculative decoding. Each new token's parent is an earlier new token, or −1 for a root.

A token's position is the cached length plus its depth, so each root-to-leaf path gives the same result as a plain
sequence of those tokens.
"""

import triton
import triton.language as tl

from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo

_TOKENS_PER_SCAN = tl.constexpr(256)


@triton.jit
def _load_raw_parents(batch: BatchInfo, sequence: SeqlenInfo, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load `parents[token]` without validation, or −1 where `mask` is False."""
    row = batch.parents + sequence.batch_index.to(tl.int64) * batch.parents_batch_stride
    return tl.load(row + (sequence.offset_q + token).to(tl.int64) * batch.parents_token_stride, mask, other=-1)


@triton.jit
def _load_parents(batch: BatchInfo, sequence: SeqlenInfo, token: tl.tensor) -> tl.tensor:
    """Load `parents[token]`, or −1 if it is outside [0, token), so that every traversal terminates."""
    parent = _load_raw_parents(batch, sequence, token, token >= 0)
    return tl.where((parent >= 0) & (parent < token), parent, -1).to(tl.int32)


@triton.jit
def is_tree_malformed(batch: BatchInfo, sequence: SeqlenInfo, num_tokens: tl.tensor) -> tl.tensor:
    """Return True if `parents[token]` is outside [−1, token) for any of the first `num_tokens` tokens."""
    invalid_counts = tl.zeros((_TOKENS_PER_SCAN,), tl.int32)
    for scan_start in range(0, num_tokens, _TOKENS_PER_SCAN):
        token = scan_start + tl.arange(0, _TOKENS_PER_SCAN)
        parent = _load_raw_parents(batch, sequence, token, token < num_tokens)
        invalid_counts += ((parent < -1) | (parent >= token)).to(tl.int32)
    return tl.sum(invalid_counts) > 0


@triton.jit
def compute_tree_depths(batch: BatchInfo, sequence: SeqlenInfo, token: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """Return each new token's depth, which is 0 for a root. Without a tree mask, that is the token's index."""
    if batch.parents is None:
        return token
    else:
        ancestor = _load_parents(batch, sequence, tl.where(in_bounds, token, -1))
        depth = token * 0
        while tl.max(ancestor) >= 0:
            depth += (ancestor >= 0).to(tl.int32)
            ancestor = _load_parents(batch, sequence, ancestor)
        return depth


@triton.jit
def compute_ancestor_distances(
    batch: BatchInfo,
    sequence: SeqlenInfo,
    token: tl.tensor,
    in_bounds: tl.tensor,
    tile_start: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return [tokens, BLOCK_N]: the number of edges from each `token` up to new token `tile_start` + column.

    The distance is 0 for the token itself, and −1 for a token that is not its ancestor.
    """
    column_token = tile_start + tl.arange(0, BLOCK_N)[None, :]
    distances = tl.full((token.shape[0], BLOCK_N), -1, tl.int32)
    ancestor = tl.where(in_bounds, token, -1)
    distance = tile_start * 0
    while tl.max(ancestor) >= tile_start:
        distances = tl.where(ancestor[:, None] == column_token, distance, distances)
        ancestor = _load_parents(batch, sequence, ancestor)
        distance += 1
    return distances
