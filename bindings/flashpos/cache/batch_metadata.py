"""The batch metadata of a step on a KV cache: its sequence indices, token counts and speculative trees."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashpos.cache.index_arguments import (
    IndexArray,
    IndexArrayLike,
    is_host_readable,
    move_to_device,
    parse_index_array,
    parse_seq_indices,
    validate_integer_list,
)
from flashpos.cache.kv_cache import KVCache
from flashpos.cache.speculative import SpeculativeTree, validate_parents
from flashpos.core import validation


class BatchMetadata(NamedTuple):
    """A step's `sequences`, `new_lengths` and `parents`, each parsed into an index array."""

    seq_indices: IndexArray | None  # None for all sequences, in order.
    token_counts: IndexArray | None  # None for all tokens of a padded batch, or one for each sequence of a packed one.
    parents: IndexArray | None  # [tokens] or [batch, tokens]. None unless the new tokens form trees.
    is_packed: bool

    def to_device(self, device: torch.device) -> list[Tensor | None]:
        """Return `seq_indices`, `token_counts` and `parents` as tensors on `device`."""
        return [
            None if values is None else move_to_device(values, device)
            for values in (self.seq_indices, self.token_counts, self.parents)
        ]

    def iterate_trees(self, sequence_count: int, default_token_count: int) -> Iterator[tuple[int, np.ndarray | None]]:
        """Yield each sequence's token count, and its parents if the host can read them.

        `token_counts` must be on the host, or None, in which case each sequence has `default_token_count` tokens.
        """
        token_counts = (
            [default_token_count] * sequence_count if self.token_counts is None else self.token_counts.tolist()
        )
        token_offset = 0  # It stays 0 in a padded batch, where all sequences share one-dimensional `parents`.
        for batch_index, token_count in enumerate(token_counts):
            if isinstance(self.parents, np.ndarray):
                parents = self.parents[batch_index] if self.parents.ndim == 2 else self.parents[token_offset:]
                yield token_count, parents[:token_count]
            else:
                yield token_count, None
            if self.is_packed:
                token_offset += token_count

    def record_trees(self, cache: KVCache, default_token_count: int) -> None:
        """Record the trees for `KVCache.keep`, if the host knows the lengths. Call it after the step."""
        if torch.compiler.is_compiling() or (host_lengths := cache.length_tracker.get_lengths()) is None:
            return
        seq_indices = range(cache.batch) if self.seq_indices is None else self.seq_indices.tolist()
        trees = self.iterate_trees(len(seq_indices), default_token_count)
        for seq_index, (token_count, parents) in zip(seq_indices, trees, strict=True):
            start = int(host_lengths[seq_index]) - token_count
            parent_list = None if parents is None else parents.tolist()
            cache.speculative_trees[seq_index] = SpeculativeTree(start, token_count, parent_list)


FULL_BATCH = BatchMetadata(seq_indices=None, token_counts=None, parents=None, is_packed=False)


def _parse_parents(parents: Any, k: Tensor) -> IndexArray:
    """Return `parents`, a flat or nested list, an array or a tensor, as an index array with an entry for each token."""
    if isinstance(parents, np.ndarray):
        parents = torch.as_tensor(parents, device=k.device if torch.compiler.is_compiling() else "cpu")
    elif isinstance(parents, Sequence):
        is_nested = len(parents) > 0 and isinstance(parents[0], Sequence)
        rows = [validate_integer_list("parents", row, -1) for row in (parents if is_nested else [parents])]
        if any(len(row) != len(rows[0]) for row in rows):
            raise ValueError(f"parents must have rows of equal length, got lengths {[len(row) for row in rows]}")
        device = k.device if torch.compiler.is_compiling() else "cpu"
        parents = torch.tensor(rows if is_nested else rows[0], dtype=torch.int64, device=device)
    validation.validate_tensor("parents", parents, validation.LENGTH_DTYPES)
    if k.ndim == 4:
        validation.validate_shape("parents", parents, "[tokens] or [batch, tokens]", (k.shape[1],), tuple(k.shape[:2]))
    else:
        validation.validate_shape("parents", parents, "[tokens]", (k.shape[0],))
    if is_host_readable(parents):
        return parents.long().numpy()
    validation.validate_tensor("parents", parents, (parents.dtype,), k.device)
    return parents


def build_batch_metadata(
    cache: KVCache,
    k: Tensor,
    sequences: IndexArrayLike | None,
    new_lengths: IndexArrayLike | None,
    parents: Sequence[Sequence[int]] | IndexArrayLike | None,
) -> BatchMetadata:
    """Parse and validate a step's arguments. k is [batch, tokens, heads, dim], or packed as [tokens, heads, dim]."""
    is_packed, num_tokens = k.ndim == 3, k.shape[-3]
    seq_indices = None if sequences is None else parse_seq_indices(sequences, cache.device, cache.batch)
    sequence_count = cache.batch if seq_indices is None else seq_indices.shape[0]
    token_counts = None
    if new_lengths is not None:
        token_counts = parse_index_array("new_lengths", new_lengths, cache.device, sequence_count, 0, num_tokens)

    if not is_packed and k.shape[0] != cache.batch:
        raise ValueError(f"k must have shape [the cache's batch, {cache.batch}, ...], got {list(k.shape)}")
    if is_packed and not isinstance(token_counts, Tensor):
        total_count = sequence_count if token_counts is None else int(token_counts.sum())
        if total_count != num_tokens:
            raise ValueError(
                f"new_lengths, which default to 1 each, must sum to the {num_tokens} tokens of k, got {total_count}"
            )
        if token_counts is not None and (token_counts == 1).all():
            token_counts = None  # This is the default, with which a step can use the fused decode kernel.

    parsed_parents = None if parents is None else _parse_parents(parents, k)
    metadata = BatchMetadata(seq_indices, token_counts, parsed_parents, is_packed)
    if isinstance(parsed_parents, np.ndarray) and not isinstance(token_counts, Tensor):
        for _, sequence_parents in metadata.iterate_trees(sequence_count, 1 if is_packed else num_tokens):
            assert sequence_parents is not None
            validate_parents(sequence_parents)
    return metadata
