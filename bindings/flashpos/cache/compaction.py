"""`KVCache.keep`: validate the accepted paths of speculative trees, compact the cache and update the host lengths."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flashpos.cache.index_arguments import (
    IndexArray,
    IndexArrayLike,
    is_host_readable,
    move_to_device,
    parse_seq_indices,
    validate_integer_list,
)
from flashpos.cache.length_tracker import LengthTracker
from flashpos.cache.speculative import SpeculativeTrees, validate_accepted_path
from flashpos.cache.storage import CacheStorage
from flashpos.core import validation
from flashpos.ops.base import NoSettings
from flashpos.ops.kv_cache import cache_keep_op
from flashpos_kernels.cache.compact import CompactTensors


def _parse_accepted_paths(
    tokens: Sequence[Sequence[int]] | IndexArray, sequence_count: int, device: torch.device
) -> list[list[int]] | Tensor:
    """Return the paths as lists without their -1 padding if the host can read them, and otherwise as given."""
    if isinstance(tokens, np.ndarray):
        tokens = torch.as_tensor(tokens, device=device if torch.compiler.is_compiling() else "cpu")
    if isinstance(tokens, Tensor):
        validation.validate_tensor("tokens", tokens, validation.LENGTH_DTYPES)
        if tokens.ndim != 2 or tokens.shape[0] != sequence_count:
            raise ValueError(f"tokens must have shape [{sequence_count}, longest path], got {list(tokens.shape)}")
        if not is_host_readable(tokens):
            validation.validate_tensor("tokens", tokens, (tokens.dtype,), device)
            return tokens
        tokens = tokens.tolist()
    if not isinstance(tokens, Sequence) or not all(isinstance(path, Sequence) for path in tokens):
        raise TypeError(f"tokens must be a list with a list for each sequence, or a tensor, got {tokens!r}")
    if len(tokens) != sequence_count:
        raise ValueError(f"tokens must have a path for each of the {sequence_count} sequences, got {len(tokens)}")
    paths = [validate_integer_list("tokens", path, -1) for path in tokens]
    if torch.compiler.is_compiling():
        return paths
    return [path[: len(path) - path.count(-1)] for path in paths]


def _pad_paths(paths: list[list[int]], device: torch.device) -> Tensor:
    """Return int64 [sequences, longest path] on `device`, padded with -1 to at least one column."""
    width = max([1, *(len(path) for path in paths)])
    rows = [path + [-1] * (width - len(path)) for path in paths]
    if torch.compiler.is_compiling():
        return torch.tensor(rows, dtype=torch.int64, device=device).view(-1, width)
    return move_to_device(np.array(rows, np.int64).reshape(-1, width), device)


def compact_accepted_paths(
    storage: CacheStorage,
    tracker: LengthTracker,
    trees: SpeculativeTrees,
    block_table: Tensor | None,
    sequences: IndexArrayLike | None,
    tokens: Sequence[Sequence[int]] | IndexArray,
) -> None:
    """Move each accepted path to the first slots of its tree. `sequences` and `tokens` are those of `KVCache.keep`."""
    device = storage.lengths.device
    seq_indices = None if sequences is None else parse_seq_indices(sequences, device, tracker.batch_size)
    sequence_count = tracker.batch_size if seq_indices is None else seq_indices.shape[0]
    accepted_paths = _parse_accepted_paths(tokens, sequence_count, device)

    # Validate what the host can read, and compute the new lengths, before anything is modified.
    host_lengths = None
    host_seq_indices: list[int] = []
    if not isinstance(accepted_paths, Tensor) and not torch.compiler.is_compiling():
        if not isinstance(seq_indices, Tensor):
            host_lengths = tracker.get_lengths()
            host_seq_indices = [*range(sequence_count)] if seq_indices is None else seq_indices.tolist()
        if host_lengths is None:
            for path in accepted_paths:
                validate_accepted_path(path, None)
        else:
            for seq_index, path in zip(host_seq_indices, accepted_paths, strict=True):
                tree = trees.get_pending_tree(seq_index, int(host_lengths[seq_index]))
                validate_accepted_path(path, tree)
                host_lengths[seq_index] = tree.start + len(path)

    padded_paths = accepted_paths if isinstance(accepted_paths, Tensor) else _pad_paths(accepted_paths, device)
    device_seq_indices = None if seq_indices is None else move_to_device(seq_indices, device)
    cache_keep_op((CompactTensors(padded_paths, device_seq_indices, block_table), storage.tensors), NoSettings())

    if host_lengths is None:
        tracker.invalidate_lengths()
    else:
        tracker.resize_sequences(host_lengths, exact=True)
        trees.discard_trees(host_seq_indices)
