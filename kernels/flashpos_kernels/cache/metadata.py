"""A KV cache's per-sequence metadata on the device: the range of slots to append to, its validation and its commit.

A slot is a token's index in its sequence. A cache row is a sequence's index in the cache, which differs from its
`seq_index` in the batch when the caller passes `sequences`. Nothing is read back to the host, so an invalid value
marks its sequence as `failed`: the sequence keeps its length, and its output is NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import BatchInfo, SeqlenInfo, store_cache_length
from flashpos_kernels.attention.common.tree_mask import is_tree_malformed
from flashpos_kernels.memory.tile_loader import BlockTable, load_page_indices
from flashpos_kernels.runtime.plan import Buffer
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt

# The number of consecutive slots that share one entry of `key_norms`, the bound that ALiBi tile pruning uses.
KEY_NORM_BLOCK = 16
_ENTRIES_PER_SCAN = tl.constexpr(1024)


class IntVector(NamedTuple):
    """A caller's strided 1-D integer tensor, with an element for each sequence."""

    base: Buffer
    stride: int


class CacheMetadata(NamedTuple):
    """The cache's state for each of its rows, and the rows that this step appends to."""

    block_table: BlockTable | None  # None unless the cache is paged.
    lengths: Buffer
    shared_lengths: Buffer | None  # Slots below these lie in pages that another sequence may read.
    failed: Buffer | None
    tree_ranges: Buffer | None  # [num_rows, 2]: the lengths before and after a speculative tree. None for other steps.
    num_rows: UnspecializedInt
    sequences: IntVector | None  # The cache row of each sequence in the batch. None for all rows, in order.
    new_lengths: IntVector | None  # The tokens that each sequence appends. None for `max_new_tokens` each.
    max_new_tokens: UnspecializedInt


class AppendRange(NamedTuple):
    """The slots [old_length, old_length + num_tokens) that a sequence appends to."""

    cache_row: tl.tensor  # 0 unless `is_row_valid`.
    is_row_valid: tl.tensor
    old_length: tl.tensor
    num_tokens: tl.tensor
    failed: tl.tensor  # If True, `old_length` and `num_tokens` are 0.


def make_int_vector(buffer: Buffer | None) -> IntVector | None:
    """Return a 1-D buffer with its stride, or None for None."""
    return buffer and IntVector(buffer, buffer.strides[0])


@triton.jit
def load_int(vector: IntVector, index: tl.tensor) -> tl.tensor:
    """Return `vector[index]` as int64."""
    return tl.load(vector.base + index.to(tl.int64) * vector.stride).to(tl.int64)


@triton.jit
def load_cache_row(sequences: IntVector, num_rows: tl.tensor, seq_index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the sequence's cache row, and whether it lies in [0, num_rows). An invalid row is replaced by 0."""
    if sequences is None:
        return seq_index, seq_index >= 0
    else:
        cache_row = load_int(sequences, seq_index)
        is_valid = (cache_row >= 0) & (cache_row < num_rows)
        return tl.where(is_valid, cache_row, 0).to(tl.int32), is_valid


@triton.jit
def make_append_range(
    metadata: CacheMetadata, capacity: tl.tensor, seq_index: tl.tensor, num_tokens: tl.tensor
) -> AppendRange:
    """Return the range for `num_tokens` new tokens. `seq_index` is a scalar or a vector.

    This validates the cache row and the lengths. `is_append_invalid` validates the pages.
    """
    cache_row, is_row_valid = load_cache_row(metadata.sequences, metadata.num_rows, seq_index)
    old_length = tl.load(metadata.lengths + cache_row)
    failed = ~is_row_valid | (old_length < 0) | (num_tokens < 0)
    failed |= num_tokens > metadata.max_new_tokens
    failed |= num_tokens > capacity - old_length
    if metadata.shared_lengths is not None:
        starts_in_shared_page = old_length < tl.load(metadata.shared_lengths + cache_row)
        failed |= starts_in_shared_page & (num_tokens > 0)
    old_length = tl.where(failed, 0, old_length)
    num_tokens = tl.where(failed, 0, num_tokens).to(tl.int32)
    return AppendRange(cache_row, is_row_valid, old_length, num_tokens, failed)


@triton.jit
def load_append_range(metadata: CacheMetadata, capacity: tl.tensor, seq_index: tl.tensor) -> AppendRange:
    """Return `make_append_range` for the number of tokens that `metadata` gives the sequence."""
    if metadata.new_lengths is None:
        num_tokens = seq_index * 0 + metadata.max_new_tokens
    else:
        num_tokens = load_int(metadata.new_lengths, seq_index)
    return make_append_range(metadata, capacity, seq_index, num_tokens)


@triton.jit
def locate_slot(
    block_table: BlockTable, cache_row: tl.tensor, slot: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tuple:
    """Return the slot's first two indices into K and V, and `mask`, cleared where the page is invalid.

    The indices are (page, offset in the page) with a `block_table`, and (cache_row, slot) without.
    """
    if block_table is None:
        return cache_row, slot, mask
    else:
        page = load_page_indices(block_table, cache_row, slot // PAGE_SIZE, mask)
        return page, slot % PAGE_SIZE, mask & (page >= 0) & (page < block_table.num_pages)


@triton.jit
def get_window_start(score_params: ScoreParams, seqlen_k: tl.tensor, seqlen_q: tl.tensor) -> tl.tensor:
    """Return the first slot inside the first query's sliding window, or 0 if there is no window."""
    if score_params.window_left is None:
        return seqlen_k * 0
    else:
        return tl.maximum(seqlen_k - seqlen_q - score_params.window_left, 0)


@triton.jit
def has_invalid_page(
    block_table: BlockTable, cache_row: tl.tensor, start_slot: tl.tensor, end_slot: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Return True if a `block_table` entry for the slots [start_slot, end_slot) is outside [0, num_pages)."""
    if block_table is None:
        return cache_row < 0  # False, as a tensor.
    else:
        end_entry = tl.where(end_slot > start_slot, (end_slot + PAGE_SIZE - 1) // PAGE_SIZE, 0)
        invalid_counts = tl.zeros((_ENTRIES_PER_SCAN,), tl.int32)
        for block_start in tl.range(start_slot // PAGE_SIZE, end_entry, _ENTRIES_PER_SCAN, num_stages=1):
            entry = block_start + tl.arange(0, _ENTRIES_PER_SCAN)
            page = load_page_indices(block_table, cache_row, entry, entry < end_entry)
            invalid_counts += ((page < 0) | (page >= block_table.num_pages)).to(tl.int32)
        return tl.sum(invalid_counts) > 0


@triton.jit
def has_invalid_accessed_page(
    metadata: CacheMetadata,
    score_params: ScoreParams,
    append_range: AppendRange,
    seqlen_q: tl.tensor,
    split_index: tl.tensor,
    num_splits: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return True if a page that the append writes, or that `seqlen_q` queries then read, is invalid.

    `seqlen_q` is None if no attention follows. Unless `num_splits` is None, the accessed slots are divided into that
    many equal ranges, and only range `split_index` is checked. That requires seqlen_q >= append_range.num_tokens.
    """
    end_slot = append_range.old_length + append_range.num_tokens
    start_slot = append_range.old_length if seqlen_q is None else get_window_start(score_params, end_slot, seqlen_q)
    if num_splits is None:
        # With fewer queries than new tokens, the window may start after the first slot that is written.
        start_slot = tl.minimum(start_slot, append_range.old_length)
    else:
        slots_per_split = (end_slot - start_slot + num_splits - 1) // num_splits
        start_slot += split_index * slots_per_split
        end_slot = tl.minimum(start_slot + slots_per_split, end_slot)
    return has_invalid_page(metadata.block_table, append_range.cache_row, start_slot, end_slot, PAGE_SIZE)


@triton.jit
def is_row_duplicated(sequences: IntVector, num_sequences: tl.tensor, cache_row: tl.tensor) -> tl.tensor:
    """Return True if `cache_row` occurs more than once in `sequences[:num_sequences]`."""
    if sequences is None:
        return cache_row < 0  # False, as a tensor.
    else:
        match_counts = tl.zeros((_ENTRIES_PER_SCAN,), tl.int32)
        for block_start in tl.range(0, num_sequences, _ENTRIES_PER_SCAN, num_stages=1):
            seq_index = block_start + tl.arange(0, _ENTRIES_PER_SCAN)
            in_bounds = seq_index < num_sequences
            other_row = load_int(sequences, tl.minimum(seq_index, num_sequences - 1))
            match_counts += (in_bounds & (other_row == cache_row)).to(tl.int32)
        return tl.sum(match_counts) > 1


@triton.jit
def is_append_invalid(
    metadata: CacheMetadata,
    batch: BatchInfo,
    score_params: ScoreParams,
    seqlen_info: SeqlenInfo,
    append_range: AppendRange,
    seqlen_q: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Return True if `append_range` failed, an accessed `block_table` entry is invalid, or `parents` is malformed.

    `seqlen_q` is None if no attention follows.
    """
    failed = append_range.failed
    failed |= has_invalid_accessed_page(metadata, score_params, append_range, seqlen_q, None, None, PAGE_SIZE)
    if batch.parents is not None:
        failed |= is_tree_malformed(batch, seqlen_info, append_range.num_tokens)
    return failed


@triton.jit
def store_append_status(metadata: CacheMetadata, append_range: AppendRange, failed: tl.tensor, mask: tl.tensor) -> None:
    """Set the cache row's `failed` flag, or else record the range of its speculative tree. The length is unchanged."""
    cache_row, old_length = append_range.cache_row, append_range.old_length
    if metadata.failed is not None:
        tl.store(metadata.failed + cache_row, failed, mask & failed & append_range.is_row_valid)
    if metadata.tree_ranges is not None:
        tl.store(metadata.tree_ranges + 2 * cache_row, old_length, mask & ~failed)
        tl.store(metadata.tree_ranges + 2 * cache_row + 1, old_length + append_range.num_tokens, mask & ~failed)


@triton.jit
def commit_append(metadata: CacheMetadata, append_range: AppendRange, failed: tl.tensor, mask: tl.tensor) -> None:
    """Store the append's status and, unless it `failed`, the new length. No program may still read the old length."""
    store_append_status(metadata, append_range, failed, mask)
    new_length = append_range.old_length + append_range.num_tokens
    store_cache_length(metadata.lengths, append_range.cache_row, new_length, failed, mask)
