"""The CPU backend for a KV cache, one sequence at a time. Like the kernels, it returns NaN for a failed sequence."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flashpos.core.fp8 import view_fp8_as_uint8
from flashpos.cpu.attention import allocate_outputs
from flashpos.cpu.paged import KvBuffer, apply_norm_and_rope, attend_sequence, get_slot_index
from flashpos.cpu.rope import build_rope
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.cache.compact import CompactTensors
from flashpos_kernels.cache.launchers import CacheTensors, StepSettings, StepTensors, get_capacity

# For each token of a speculative tree, the token indices from its root to itself.
type _TreePaths = list[list[int]]


class _StepSequence(NamedTuple):
    """One sequence's part of a step."""

    cache_row: int
    token_index: int | slice  # Selects its tokens in q, k, v and the output: a batch index, or a packed range.
    lse_index: tuple[int | slice, ...]
    token_count: int  # The number of tokens to append.
    query_count: int
    is_valid: bool


def _list_cache_rows(seq_indices: Tensor | None, cache: CacheTensors) -> list[tuple[int, bool]]:
    """Return (cache row, is_valid) for each sequence. A row is valid if it is in range and occurs once."""
    batch = len(cache.lengths)
    if seq_indices is None:
        return [(row, True) for row in range(batch)]
    rows = seq_indices.tolist()
    return [(row, 0 <= row < batch and rows.count(row) == 1) for row in rows]


def _iterate_sequences(tensors: StepTensors, cache: CacheTensors) -> Iterator[_StepSequence]:
    rows, packed = _list_cache_rows(tensors.sequences, cache), tensors.q.ndim == 3
    max_tokens = 0 if tensors.k is None else tensors.k.shape[-3]
    if tensors.new_lengths is None:
        token_counts = [1 if packed else max_tokens] * len(rows)
    else:
        token_counts = tensors.new_lengths.tolist()

    if not packed:
        for (row, _), token_count in zip(rows, token_counts, strict=True):
            query_count = tensors.q.shape[1] if tensors.new_lengths is None else token_count
            yield _StepSequence(row, row, (row,), token_count, query_count, 0 <= token_count <= max_tokens)
    elif min(token_counts, default=0) < 0 or sum(token_counts) > max_tokens:
        # The packed offsets are malformed, so every sequence fails and the whole output is NaN.
        yield from (_StepSequence(row, slice(None), (), 0, 0, False) for row, _ in rows)
    else:
        ends = itertools.accumulate(token_counts)
        for (row, is_valid), token_count, end in zip(rows, token_counts, ends, strict=True):
            token_range = slice(end - token_count, end)
            yield _StepSequence(row, token_range, (slice(None), token_range), token_count, token_count, is_valid)


def _build_tree_paths(parents: Tensor | None, sequence: _StepSequence) -> _TreePaths | None:
    """Return the path to each token, stopping at the first malformed parent. Return None without `parents`."""
    if parents is None:
        return None
    if isinstance(sequence.token_index, slice) or parents.ndim == 2:
        parents = parents[sequence.token_index]
    paths: _TreePaths = []
    for token, parent in enumerate(parents[: sequence.token_count].tolist()):
        if not -1 <= parent < token:
            break
        ancestors = paths[parent] if parent >= 0 else []
        paths.append([*ancestors, token])
    return paths


def _compute_positions(
    tensors: StepTensors, sequence: _StepSequence, old_length: int, paths: _TreePaths | None, token_count: int
) -> Tensor:
    """Return the RoPE positions of the sequence's first `token_count` tokens. In a tree they follow the depth."""
    if tensors.positions is None:
        depths = [len(path) - 1 for path in paths or []]
        return old_length + torch.tensor([*depths, *range(len(depths), token_count)], dtype=torch.int64)
    if tensors.q.ndim == 3:
        return tensors.positions[..., sequence.token_index]
    positions = tensors.positions[..., :token_count]
    is_broadcast = positions.ndim == 1 or positions.shape[-2] == 1
    return positions if is_broadcast else positions[..., sequence.cache_row, None, :]


def _writes_shared_slots(cache: CacheTensors, row: int, start: int, end: int) -> bool:
    """Return True if one of the slots [start, end) is in a page that other sequences share."""
    return cache.shared_lengths is not None and start < min(int(cache.shared_lengths[row]), end)


def _try_step_sequence(
    tensors: StepTensors,
    cache: CacheTensors,
    settings: StepSettings,
    rope: Rope | RopeTables | None,
    sequence: _StepSequence,
    out: Tensor,
    lse: Tensor,
) -> bool:
    """Append and attend for one sequence, into its `out` and `lse`. Return False and write nothing if it fails."""
    row, token_index, _, token_count, query_count, _ = sequence
    old_length, paths = int(cache.lengths[row]), _build_tree_paths(tensors.parents, sequence)
    new_length = old_length + token_count
    if old_length < 0 or new_length > get_capacity(tensors, cache, settings):
        return False
    if _writes_shared_slots(cache, row, old_length, new_length):
        return False

    # The step accesses the slots [kv_start, new_length), so only their pages must be valid.
    window_left = settings.attention.left
    if not settings.attends:
        kv_start = old_length
    elif window_left is None:
        kv_start = 0
    else:
        kv_start = max(min(new_length - query_count - window_left, old_length), 0)
    read_index = get_slot_index(tensors.block_table, cache.keys, row, kv_start, new_length)
    if read_index is None or (paths is not None and len(paths) < token_count):
        return False

    key_buffer = KvBuffer(cache.keys, cache.key_scales, settings.key_scale)
    value_buffer = KvBuffer(cache.values, cache.value_scales, settings.value_scale)
    if token_count and tensors.k is not None and tensors.v is not None:
        k, v = tensors.k[token_index][:token_count], tensors.v[token_index][:token_count]
        key_positions = _compute_positions(tensors, sequence, old_length, paths, token_count)
        k = apply_norm_and_rope(k, tensors.k_norm, settings.norm_eps, rope, key_positions)
        write_index = get_slot_index(tensors.block_table, cache.keys, row, old_length, new_length)
        assert write_index is not None  # Its pages are among those of `read_index`.
        key_buffer.write_slots(write_index, k)
        value_buffer.write_slots(write_index, v)
        if settings.commits:
            cache.lengths[row] = new_length
    if paths is not None and cache.trees is not None:
        cache.trees[row] = torch.tensor([old_length, new_length])

    query_positions = _compute_positions(tensors, sequence, old_length, paths, len(out))
    q = apply_norm_and_rope(tensors.q[token_index], tensors.q_norm, settings.norm_eps, rope, query_positions)
    q = q.to(tensors.q.dtype)
    if not settings.attends:
        out[:] = q
        return True

    k, v = key_buffer.read_slots(read_index), value_buffer.read_slots(read_index)
    key_slots = torch.arange(kv_start, new_length)
    if paths is None:
        results = attend_sequence(q[:query_count], k, v, tensors, row, key_slots, settings.attention)
        out[:query_count], lse[:, :query_count] = results
        return True
    # Each token of a tree attends to the cached keys and to its own path, as if that path were a plain chunk.
    cached_count = old_length - kv_start
    for token, path in enumerate(paths):
        visible = torch.cat([torch.arange(cached_count), cached_count + torch.tensor(path)])
        results = attend_sequence(
            q[[token]], k[visible], v[visible], tensors, row, key_slots[visible], settings.attention
        )
        out[[token]], lse[:, [token]] = results
    return True


def _disable_tile_pruning(cache: CacheTensors) -> None:
    """Set the key norms to +inf. This backend does not maintain them, and a kernel must not prune by stale ones."""
    if cache.key_norms is not None:
        cache.key_norms.fill_(math.inf)


def run_cache_step(
    tensors: StepTensors, cache: CacheTensors, settings: StepSettings, spec: str | None
) -> tuple[Tensor, Tensor]:
    """Append the new tokens, and return (output, LSE). Unless `settings.attends`, the output is the rotated q."""
    out, lse = allocate_outputs(tensors.q, cache.values.shape[-1] if settings.attends else tensors.q.shape[-1])
    out.zero_()
    lse.fill_(-math.inf)
    _disable_tile_pruning(cache)
    rope = build_rope(spec, tensors.cos, tensors.sin) if spec else None
    for sequence in _iterate_sequences(tensors, cache):
        seq_out, seq_lse = out[sequence.token_index], lse[sequence.lse_index]
        if sequence.is_valid and _try_step_sequence(tensors, cache, settings, rope, sequence, seq_out, seq_lse):
            continue
        seq_out.fill_(math.nan)
        seq_lse.fill_(math.nan)
        if cache.failed is not None and 0 <= sequence.cache_row < len(cache.failed):
            cache.failed[sequence.cache_row] = True
    return out, lse


def compact_cache(tensors: CompactTensors[Tensor], cache: CacheTensors[Tensor]) -> None:
    """Move each accepted path to the start of its speculative tree. An invalid path sets the length to -1."""
    assert cache.trees is not None and cache.failed is not None
    _disable_tile_pruning(cache)
    rows = _list_cache_rows(tensors.sequences, cache)
    for (row, is_row_valid), padded_path in zip(rows, tensors.tokens.tolist(), strict=True):
        if not 0 <= row < len(cache.lengths):
            continue
        tree_start, tree_end = cache.trees[row].tolist()
        path = padded_path[: len(padded_path) - padded_path.count(-1)]
        is_valid = (
            is_row_valid
            and 0 <= tree_end == cache.lengths[row]
            and not _writes_shared_slots(cache, row, tree_start, tree_end)
            and all(low < high for low, high in itertools.pairwise([-1, *path, tree_end - tree_start]))
        )
        tree_index = get_slot_index(tensors.block_table, cache.keys, row, tree_start, tree_end) if is_valid else None
        cache.trees[row, 1] = -1
        if tree_index is None:
            cache.lengths[row], cache.failed[row] = -1, True
            continue
        cache.lengths[row] = tree_start + len(path)
        target_index = get_slot_index(tensors.block_table, cache.keys, row, tree_start, tree_start + len(path))
        for x in (cache.keys, cache.values, cache.key_scales, cache.value_scales):
            if x is not None:
                view_fp8_as_uint8(x)[target_index] = view_fp8_as_uint8(x)[tree_index][path]
