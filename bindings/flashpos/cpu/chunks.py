"""Partitions a CPU attention call into chunks of queries and heads, so that its memory stays linear in the length."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.launchers import AttentionTensors

_MAX_SCORES_PER_CHUNK = 1 << 20
# Fewer queries make the products inefficient, and more waste work above the causal diagonal.
_MIN_QUERIES_PER_CHUNK, _MAX_QUERIES_PER_CHUNK = 32, 256
# Together, a row's pruned keys weigh at most this fraction of the key at the query's own position.
_MAX_PRUNED_WEIGHT = 2.0**-26

type ChunkIndex = tuple[slice | None, ...]


class SequenceGroup(NamedTuple):
    """Consecutive sequences with equal lengths. `queries` and `keys` are their rows along the token axis."""

    seq_indices: range
    queries: range
    keys: range
    is_packed: bool

    @property
    def batch_index(self) -> slice | None:
        """The index into the batch axis. For packed tensors it adds one."""
        return None if self.is_packed else to_slice(self.seq_indices)


class AttentionChunk(NamedTuple):
    """A block of heads, queries and keys of one group. `queries` and `keys` count from the start of the sequence."""

    group: SequenceGroup
    heads: range
    kv_heads: range
    queries: range
    keys: range

    @property
    def first_query_position(self) -> int:
        """The key index of the chunk's first query, relative to the chunk's first key."""
        return len(self.group.keys) - len(self.group.queries) + self.queries.start - self.keys.start

    @property
    def query_index(self) -> ChunkIndex:
        return self.group.batch_index, to_slice(self.queries, self.group.queries.start), to_slice(self.heads)

    @property
    def key_index(self) -> ChunkIndex:
        return self.group.batch_index, to_slice(self.keys, self.group.keys.start), to_slice(self.kv_heads)

    @property
    def lse_index(self) -> ChunkIndex:
        batch, queries, heads = self.query_index
        return batch, heads, queries

    def get_head_index(self, per_head: Tensor) -> ChunkIndex:
        """Return the index into slopes or sinks, which are [heads] or [sequences, heads]."""
        return (to_slice(self.group.seq_indices), to_slice(self.heads))[-per_head.ndim :]


def to_slice(indices: range, offset: int = 0) -> slice:
    return slice(offset + indices.start, offset + indices.stop)


def _read_packed_ranges(name: str, cu_seqlens: Tensor, token_count: int) -> list[range]:
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] > token_count or offsets != sorted(offsets):
        displayed = offsets if len(offsets) <= 16 else f"{offsets[:16]}…"
        raise ValueError(f"{name} must be non-decreasing from 0 to at most the {token_count} tokens, got {displayed}")
    return [range(start, end) for start, end in itertools.pairwise(offsets)]


def iterate_sequence_groups(tensors: AttentionTensors) -> Iterator[SequenceGroup]:
    """Yield the call's sequences. Raise ValueError for `cu_seqlens_q`, `cu_seqlens_k` or `key_lengths` out of range."""
    q, k = tensors.q, tensors.k
    if tensors.cu_seqlens_q is not None and tensors.cu_seqlens_k is not None:
        query_ranges = _read_packed_ranges("cu_seqlens_q", tensors.cu_seqlens_q, len(q))
        key_ranges = _read_packed_ranges("cu_seqlens_k", tensors.cu_seqlens_k, len(k))
        for seq_index, (queries, keys) in enumerate(zip(query_ranges, key_ranges, strict=True)):
            yield SequenceGroup(range(seq_index, seq_index + 1), queries, keys, is_packed=True)
    elif tensors.key_lengths is not None:
        for seq_index, length in enumerate(tensors.key_lengths.tolist()):
            if not 0 <= length <= k.shape[1]:
                raise ValueError(f"key_lengths must lie in [0, {k.shape[1]}], the number of keys, got {length}")
            yield SequenceGroup(range(seq_index, seq_index + 1), range(q.shape[1]), range(length), is_packed=False)
    elif len(q):
        yield SequenceGroup(range(len(q)), range(q.shape[1]), range(k.shape[1]), is_packed=False)


def build_full_chunk(tensors: AttentionTensors, group: SequenceGroup) -> AttentionChunk:
    heads, kv_heads = range(tensors.q.shape[-2]), range(tensors.k.shape[-2])
    return AttentionChunk(group, heads, kv_heads, range(len(group.queries)), range(len(group.keys)))


def compute_max_norm(x: Tensor) -> float:
    """Return the largest norm along the last axis, which is NaN or infinite if any element is."""
    return float(torch.linalg.vector_norm(x, dim=-1, dtype=torch.float64).max())


def _compute_alibi_distance(tensors: AttentionTensors, chunk: AttentionChunk, settings: AttentionSettings) -> float:
    """Return the distance past which ALiBi makes all keys negligible relative to the key at a query's position.

    It is infinite if that key may be masked, or if a key or value is not finite and so must reach the output.
    """
    slopes, key_count = tensors.alibi_slopes, len(chunk.keys)
    if slopes is None or not settings.skip_tiles or not _MIN_QUERIES_PER_CHUNK < len(chunk.queries) <= key_count:
        return math.inf
    if tensors.key_mask is not None and not tensors.key_mask[chunk.key_index[:2]].all():
        return math.inf
    min_slope = float(slopes[chunk.get_head_index(slopes)].min())
    scale = abs(settings.get_scale(tensors.q.shape[-1]))
    max_score = scale * compute_max_norm(tensors.q[chunk.query_index]) * compute_max_norm(tensors.k[chunk.key_index])
    if not (min_slope > 0 and math.isfinite(max_score + compute_max_norm(tensors.v[chunk.key_index]))):
        return math.inf
    return (2 * max_score + math.log(key_count / _MAX_PRUNED_WEIGHT)) / min_slope


def iterate_chunks(
    tensors: AttentionTensors, full_chunk: AttentionChunk, settings: AttentionSettings
) -> Iterator[AttentionChunk]:
    """Partition `full_chunk`. A chunk has only the keys that are inside its queries' windows and are not pruned."""
    query_count, key_count = len(full_chunk.queries), len(full_chunk.keys)
    if not query_count or not full_chunk.heads:
        return
    group_size = len(full_chunk.heads) // len(full_chunk.kv_heads)
    left, right = (query_count + key_count if side is None else side for side in (settings.left, settings.right))
    scores_per_query = len(full_chunk.group.seq_indices) * group_size * max(min(key_count, left + right + 1), 1)
    query_step = min(max(_MAX_SCORES_PER_CHUNK // scores_per_query, _MIN_QUERIES_PER_CHUNK), _MAX_QUERIES_PER_CHUNK)
    kv_head_step = max(_MAX_SCORES_PER_CHUNK // (scores_per_query * min(query_step, query_count)), 1)

    for first_kv_head in full_chunk.kv_heads[::kv_head_step]:
        kv_heads = full_chunk.kv_heads[first_kv_head : first_kv_head + kv_head_step]
        heads = range(kv_heads.start * group_size, kv_heads.stop * group_size)
        head_chunk = full_chunk._replace(heads=heads, kv_heads=kv_heads)
        distance = _compute_alibi_distance(tensors, head_chunk, settings)
        keys_before, keys_after = int(min(left, distance)), int(min(right, distance))
        for first_query in full_chunk.queries[::query_step]:
            queries = full_chunk.queries[first_query : first_query + query_step]
            position = key_count - query_count + first_query
            keys = full_chunk.keys[max(position - keys_before, 0) : max(position + len(queries) + keys_after, 0)]
            yield head_chunk._replace(queries=queries, keys=keys)
