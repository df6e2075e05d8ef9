"""The page allocator of a paged KV cache, with reference counts and copy-on-write.

The host owns the allocation, and mirrors each change to the device's block table. An entry is a column of that table:
entry i of a sequence maps its slots [i * page_size, (i + 1) * page_size) to a page.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flashpos.cache.storage import CacheStorage
from flashpos.core.pickling import State


class CacheFullError(ValueError):
    """An operation would exceed `max_length` or `num_pages`. It is raised before anything is modified."""


class PageAllocation(NamedTuple):
    """Sequence b has a page for each entry in [first_entries[b], end_entries[b])."""

    pages: np.ndarray  # int32 [batch, max pages]: the host's block table, with -1 for an entry without a page.
    ref_counts: np.ndarray  # int32 [num_pages]
    first_entries: np.ndarray  # [batch]: above 0 after pages outside a window were freed.
    end_entries: np.ndarray  # [batch]
    shared_entry_counts: np.ndarray  # [batch]: the pages from this entry on are private, and may be written to.


def build_page_allocation(
    pages: np.ndarray, first_entries: np.ndarray, end_entries: np.ndarray, num_pages: int
) -> PageAllocation:
    """Return the allocation of the block table `pages`, with its reference counts and shared entries computed."""
    is_allocated = pages >= 0
    ref_counts = np.bincount(pages[is_allocated], minlength=num_pages).astype(np.int32)
    is_shared = is_allocated & (ref_counts[pages] > 1)
    shared_entry_counts = (is_shared * np.arange(1, pages.shape[1] + 1)).max(1)
    return PageAllocation(pages, ref_counts, first_entries, end_entries, shared_entry_counts)


def enumerate_table_entries(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return [2, count]: the sequence index b and the entry index of each entry in [starts[b], ends[b])."""
    entry_counts = np.maximum(ends - starts, 0)
    seq_indices = np.repeat(np.arange(len(entry_counts)), entry_counts)
    output_offsets = entry_counts.cumsum() - entry_counts
    entry_indices = np.arange(entry_counts.sum()) + (starts - output_offsets)[seq_indices]
    return np.stack([seq_indices, entry_indices])


def _subtract_entry_ranges(
    starts: np.ndarray, ends: np.ndarray, excluded_starts: np.ndarray, excluded_ends: np.ndarray
) -> np.ndarray:
    """Enumerate the table entries that are in [starts, ends) and not in [excluded_starts, excluded_ends)."""
    lower_entries = enumerate_table_entries(starts, np.minimum(ends, excluded_starts))
    upper_entries = enumerate_table_entries(np.maximum(starts, excluded_ends), ends)
    return np.concatenate([lower_entries, upper_entries], axis=1)


class PageAllocator:
    """Allocates the pages of `storage` to its sequences. An operation that raises CacheFullError changes nothing."""

    def __init__(self, storage: CacheStorage, max_length: int) -> None:
        self.storage = storage
        self.num_pages, self.page_size = storage.keys.shape[:2]
        batch_size, pages_per_sequence = len(storage.lengths), -(-max_length // self.page_size)
        table_shape, zeros = (batch_size, pages_per_sequence), np.zeros(batch_size, np.int64)
        self.block_table = torch.full(table_shape, -1, dtype=torch.int32, device=storage.lengths.device)
        self.allocation = build_page_allocation(np.full(table_shape, -1, np.int32), zeros, zeros, self.num_pages)
        # A pool with enough pages for all sequences permanently reserves `max_length` for each.
        self.has_full_capacity = self.num_pages >= batch_size * pages_per_sequence
        self.reserved_lengths = np.full(batch_size, max_length if self.has_full_capacity else 0, np.int64)
        self.allocate_pages(zeros)

    def export_state(self) -> State:
        return {
            "pages": self.allocation.pages.tolist(),
            "first_entries": self.allocation.first_entries.tolist(),
            "end_entries": self.allocation.end_entries.tolist(),
            "reserved_lengths": self.reserved_lengths.tolist(),
        }

    def import_state(self, state: State) -> None:
        pages = np.array(state["pages"], np.int32).reshape(self.allocation.pages.shape)
        first_entries = np.array(state["first_entries"], np.int64)
        end_entries = np.array(state["end_entries"], np.int64)
        self.allocation = build_page_allocation(pages, first_entries, end_entries, self.num_pages)
        self.reserved_lengths = np.array(state["reserved_lengths"], np.int64)
        self.has_reservation = bool(self.reserved_lengths.any() or self.has_full_capacity)
        self.block_table.copy_(torch.from_numpy(pages))
        self._upload_shared_lengths()

    def count_pages(self, lengths: np.ndarray) -> np.ndarray:
        """Return ceil(lengths / page_size)."""
        return -(-lengths // self.page_size)

    def allocate_pages(
        self,
        lengths: np.ndarray,
        reserved_lengths: np.ndarray | None = None,
        write_starts: np.ndarray | None = None,
        window_starts: np.ndarray | None = None,
    ) -> None:
        """Allocate each sequence the pages for its length or its reservation, whichever is larger, and free the rest.

        Args:
            lengths: The length of each sequence, or its upper bound.
            reserved_lengths: The new reservation, or None to keep the current one.
            write_starts: The first slot that each sequence may write to. Shared pages from there on are copied.
            window_starts: The first slot that each sequence may read. Pages below it are freed only if the pool is
                otherwise exhausted.
        """
        if reserved_lengths is None or self.has_full_capacity:
            reserved_lengths = self.reserved_lengths
        first_entries = self.allocation.first_entries * (lengths > 0)  # An empty sequence restarts at entry 0.
        end_entries = self.count_pages(np.maximum(lengths, reserved_lengths))
        private_starts = self.allocation.shared_entry_counts
        if write_starts is not None:
            private_starts = np.minimum(private_starts, write_starts // self.page_size)
        try:
            self._update_allocation(first_entries, np.maximum(first_entries, end_entries), private_starts, lengths)
        except CacheFullError:
            if window_starts is None:
                raise
            first_entries = self._skip_entries_outside_window(first_entries, window_starts, reserved_lengths)
            self._update_allocation(first_entries, np.maximum(first_entries, end_entries), private_starts, lengths)
        self.reserved_lengths = reserved_lengths
        self.has_reservation = bool(reserved_lengths.any() or self.has_full_capacity)

    def _skip_entries_outside_window(
        self, first_entries: np.ndarray, window_starts: np.ndarray, reserved_lengths: np.ndarray
    ) -> np.ndarray:
        """Return `first_entries` advanced to the window. A reservation outlasts a reset, so it keeps all its pages."""
        return np.where(reserved_lengths > 0, first_entries, np.maximum(first_entries, window_starts // self.page_size))

    def _update_allocation(
        self, first_entries: np.ndarray, end_entries: np.ndarray, private_starts: np.ndarray, lengths: np.ndarray
    ) -> None:
        """Give sequence b pages for [first_entries[b], end_entries[b]), private from entry private_starts[b] on."""
        old = self.allocation
        shared_entry_counts = np.minimum(private_starts, end_entries)
        if all(map(np.array_equal, (first_entries, end_entries, shared_entry_counts), old[2:])):
            return
        # These and the other sets of entries below are [2, count], as `enumerate_table_entries` returns them.
        removed_entries = _subtract_entry_ranges(old.first_entries, old.end_entries, first_entries, end_entries)
        added_entries = _subtract_entry_ranges(first_entries, end_entries, old.first_entries, old.end_entries)
        ref_counts = old.ref_counts.copy()
        np.subtract.at(ref_counts, old.pages[tuple(removed_entries)], 1)

        # Copy-on-write. If every reference to a page must become private, the first keeps the page and needs no copy.
        unshared_starts = np.maximum(np.maximum(private_starts, first_entries), old.first_entries)
        unshared_entries = enumerate_table_entries(unshared_starts, np.minimum(old.shared_entry_counts, end_entries))
        unshared_pages, first_references, unshared_counts = np.unique(
            old.pages[tuple(unshared_entries)], return_index=True, return_counts=True
        )
        retained_references = first_references[unshared_counts == ref_counts[unshared_pages]]
        copied_entries = np.delete(unshared_entries, retained_references, axis=1)
        source_pages = old.pages[tuple(copied_entries)]
        np.subtract.at(ref_counts, source_pages, 1)

        allocated_entries = np.concatenate([copied_entries, added_entries], axis=1)
        free_pages = np.flatnonzero(ref_counts == 0)
        if allocated_entries.shape[1] > len(free_pages):
            required_count = self.num_pages - len(free_pages) + allocated_entries.shape[1]
            raise CacheFullError(
                f"the cache is full: the operation requires {required_count} pages, and num_pages is {self.num_pages}"
            )
        allocated_pages = free_pages[: allocated_entries.shape[1]]

        # The operation fits, so apply it. A page that is past its sequence's length has no tokens to copy.
        has_tokens = copied_entries[1] * self.page_size < lengths[copied_entries[0]]
        if has_tokens.any():
            page_pairs = np.stack([source_pages, allocated_pages[: len(source_pages)]])
            sources, targets = self._upload_array(page_pairs[:, has_tokens])
            self.storage.copy_rows(sources, targets, self.page_size)
        pages = old.pages  # Modified in place.
        pages[tuple(removed_entries)] = -1
        pages[tuple(allocated_entries)] = allocated_pages
        ref_counts[allocated_pages] = 1
        self.allocation = PageAllocation(pages, ref_counts, first_entries, end_entries, shared_entry_counts)

        changed_entries = np.concatenate([removed_entries, allocated_entries], axis=1)
        if changed_entries.size:
            updates = np.stack([*changed_entries, pages[tuple(changed_entries)]])
            seq_indices, entry_indices, page_indices = self._upload_array(updates)
            self.block_table[seq_indices, entry_indices] = page_indices.int()
        if not np.array_equal(shared_entry_counts, old.shared_entry_counts):
            self._upload_shared_lengths()

    def _upload_array(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.block_table.device)

    def _upload_shared_lengths(self) -> None:
        """Update the number of leading slots of each sequence in which the kernels reject a write."""
        shared_lengths = self.storage.shared_lengths
        assert shared_lengths is not None
        shared_lengths.copy_(torch.from_numpy(self.allocation.shared_entry_counts * self.page_size))

    def share_pages(self, source_indices: np.ndarray, lengths: np.ndarray, window_starts: np.ndarray) -> None:
        """Make each sequence b refer to the pages of the first `lengths[b]` tokens of sequence `source_indices[b]`."""
        old = self.allocation
        first_entries = old.first_entries[source_indices]
        is_unmoved = source_indices == np.arange(len(source_indices))
        end_entries = np.where(is_unmoved, old.end_entries, np.maximum(self.count_pages(lengths), first_entries))
        is_retained = np.arange(old.pages.shape[1]) < end_entries[:, None]
        pages = np.where(is_retained, old.pages[source_indices], np.int32(-1))
        self.allocation = build_page_allocation(pages, first_entries, end_entries, self.num_pages)
        # With a reservation, the host may not track the next step, so a partly filled shared page is copied now.
        write_starts = lengths if self.has_reservation else None
        try:
            self.allocate_pages(lengths, None, write_starts, window_starts)
        except BaseException:
            self.allocation = old
            raise
        self.block_table.copy_(torch.from_numpy(self.allocation.pages))
        self._upload_shared_lengths()

    def count_free_pages(self, lengths: np.ndarray, window_starts: np.ndarray) -> int:
        """Count the pages that hold no token inside a window and are not reserved.

        The implicit reservation of a pool with full capacity is ignored.
        """
        reserved_lengths = self.reserved_lengths * (not self.has_full_capacity)
        allocation = self.allocation
        first_entries = self._skip_entries_outside_window(allocation.first_entries, window_starts, reserved_lengths)
        end_entries = self.count_pages(np.maximum(lengths, reserved_lengths))
        used_pages = allocation.pages[tuple(enumerate_table_entries(first_entries, end_entries))]
        return self.num_pages - len(np.unique(used_pages))
