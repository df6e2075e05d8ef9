"""The host's copy of a KV cache's lengths, which is updated at each operation and never read from the device."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from flashpos.cache.index_arguments import IndexArray
from flashpos.cache.page_allocator import CacheFullError, PageAllocator
from flashpos.core.pickling import State

# A `window_left` that no step has, so that the next step cannot take the fast path.
_NO_FAST_PATH_WINDOW = -1
# The `window_left` of a step that reads no keys.
APPEND_ONLY_WINDOW = -2
# The `write_starts` entry of a sequence that is not written to.
_NO_WRITE = 2**62


class LengthTracker:
    """Tracks the lengths on the host, so that an overflow raises and pages are allocated before a step needs them.

    The host lengths are in one of three states:

    - known: they equal the device's;
    - invalidated: the device's have changed by an amount that the host cannot read. Each sequence's capacity is then
      the upper bound of its length, until all sequences are reset;
    - disabled: they can change at any time, since the caller owns them or a CUDA graph has captured a step.

    A sequence's window start is the first slot that its last step could read. Pages below it may be freed.
    """

    def __init__(self, batch_size: int, max_length: int, allocator: PageAllocator | None, is_cuda: bool) -> None:
        self.batch_size = batch_size
        self.max_length = max_length
        self.page_allocator = allocator
        self._is_cuda = is_cuda
        self._is_enabled = True
        # Code under torch.compile can set this flag, but cannot update the NumPy arrays.
        self._is_invalidated_by_compiled_code = False
        self._window_starts = np.zeros(batch_size, np.int64)
        self.set_lengths(np.zeros(batch_size, np.int64))

    def export_state(self) -> State:
        lengths = self.get_lengths()
        return {
            "host_lengths": None if lengths is None else lengths.tolist(),
            "tracks_lengths": self._is_enabled,
            "window_starts": self._window_starts.tolist(),
            "page_allocation": None if self.page_allocator is None else self.page_allocator.export_state(),
        }

    def import_state(self, state: State) -> None:
        if self.page_allocator is not None:
            self.page_allocator.import_state(state["page_allocation"])
        self._is_enabled = state["tracks_lengths"]
        self._window_starts = np.array(state["window_starts"], np.int64)
        self.set_lengths(None if state["host_lengths"] is None else np.array(state["host_lengths"], np.int64))

    def set_lengths(self, lengths: np.ndarray | None) -> None:
        """Set the host lengths, or invalidate them with None. No pages are allocated or freed."""
        # The lengths are `_base_lengths + _common_increment`, so that most decode steps are one integer addition.
        # That fast path applies while `_common_increment <= _min_free_slots`, and while steps have the `window_left`
        # that `advance_lengths` last validated for all sequences.
        self._fast_path_window_left: int | None = _NO_FAST_PATH_WINDOW
        self._base_lengths = lengths if self._is_enabled else None
        self._common_increment = self._min_free_slots = 0
        self._is_invalidated_by_compiled_code = False
        if self._base_lengths is not None:
            free_slots = self.get_capacities() - self._base_lengths
            self._min_free_slots = int(free_slots.min(initial=self.max_length))

    def invalidate_lengths(self) -> None:
        """Mark the lengths as unknown until all sequences are reset."""
        if torch.compiler.is_compiling():
            self._is_invalidated_by_compiled_code = True
        else:
            self.set_lengths(None)

    def invalidate_and_unshare(self) -> None:
        """Invalidate lengths that may have decreased into shared pages, and give each sequence private copies.

        If the pool has too few pages for the copies, a step that would write to a shared page fails on the device.
        """
        self.invalidate_lengths()
        if not torch.compiler.is_compiling():
            with contextlib.suppress(CacheFullError):
                self._unshare_pages()

    def _unshare_pages(self) -> None:
        allocator = self.page_allocator
        if allocator is not None and allocator.allocation.shared_entry_counts.any():
            allocator.allocate_pages(self.get_upper_bounds(), write_starts=np.zeros(self.batch_size, np.int64))

    def disable_tracking(self) -> None:
        """Mark the lengths as unknown permanently."""
        self._is_enabled = False
        self.set_lengths(None)

    def _disable_if_capturing(self) -> None:
        if self._is_cuda and self._is_enabled and torch.cuda.is_current_stream_capturing():
            self.disable_tracking()

    def get_lengths(self) -> np.ndarray | None:
        """Return a new int64 array [batch] of the lengths, or None if they are unknown."""
        self._disable_if_capturing()
        if self._base_lengths is None or self._is_invalidated_by_compiled_code:
            return None
        return self._base_lengths + self._common_increment

    def get_capacities(self) -> np.ndarray:
        """Return the length that each sequence can reach without allocating a page."""
        allocator = self.page_allocator
        if allocator is None:
            return np.full(self.batch_size, self.max_length)
        return np.minimum(allocator.allocation.end_entries * allocator.page_size, self.max_length)

    def get_upper_bounds(self) -> np.ndarray:
        """Return the lengths, or the capacities if the lengths are unknown."""
        lengths = self.get_lengths()
        return self.get_capacities() if lengths is None else lengths

    def resize_sequences(
        self,
        upper_bounds: np.ndarray,
        exact: bool,
        reserved_lengths: np.ndarray | None = None,
        write_starts: np.ndarray | None = None,
        window_starts: np.ndarray | None = None,
    ) -> None:
        """Allocate and free pages for lengths up to `upper_bounds`, or raise CacheFullError and change nothing.

        With `exact`, the bounds become the host lengths. Otherwise those are invalidated. The other arguments are
        those of `PageAllocator.allocate_pages`.
        """
        if window_starts is None:
            window_starts = np.minimum(self._window_starts, upper_bounds)
        allocator = self.page_allocator
        if allocator is not None:
            # A reservation is for steps that the host does not track, and so cannot run copy-on-write for.
            if exact and (allocator.has_reservation or (reserved_lengths is not None and reserved_lengths.any())):
                write_starts = upper_bounds if write_starts is None else np.minimum(write_starts, upper_bounds)
            allocator.allocate_pages(upper_bounds, reserved_lengths, write_starts, window_starts if exact else None)
        self._window_starts = window_starts * exact  # 0 if the lengths are unknown.
        self.set_lengths(upper_bounds if exact else None)

    def reserve_pages(self, lengths: np.ndarray) -> None:
        """Replace the reservation with one for `lengths`."""
        self.resize_sequences(self.get_upper_bounds(), exact=self.get_lengths() is not None, reserved_lengths=lengths)

    def truncate_lengths(self, max_lengths: np.ndarray) -> None:
        """Limit the lengths to `max_lengths`. Unknown lengths become known if all are then 0."""
        old_bounds, are_lengths_known = self.get_upper_bounds(), self.get_lengths() is not None
        new_bounds = np.minimum(old_bounds, max_lengths)
        removed_counts = old_bounds - new_bounds
        self.resize_sequences(
            new_bounds,
            exact=are_lengths_known or not new_bounds.any(),
            write_starts=None if are_lengths_known else max_lengths,
            window_starts=np.maximum(self._window_starts - removed_counts, 0),
        )

    def try_share_pages(self, source_indices: IndexArray, max_lengths: np.ndarray) -> bool:
        """Make each sequence b share the pages of the first `max_lengths[b]` tokens of sequence `source_indices[b]`.

        Return False and change nothing unless the cache allocates pages and the host knows the lengths and indices.
        """
        old_lengths = self.get_lengths()
        if self.page_allocator is None or old_lengths is None or isinstance(source_indices, Tensor):
            return False
        source_lengths = old_lengths[source_indices]
        new_lengths = np.minimum(source_lengths, max_lengths)
        removed_counts = source_lengths - new_lengths
        window_starts = np.maximum(self._window_starts[source_indices] - removed_counts, 0)
        self.page_allocator.share_pages(source_indices, new_lengths, window_starts)
        self._window_starts = window_starts
        self.set_lengths(new_lengths)
        return True

    def allocate_for_copies(
        self, source_indices: IndexArray, max_lengths: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Tensor | None]:
        """Allocate private pages into which the caller copies the sequences that `try_share_pages` could not share.

        Return the upper bounds of the new lengths, a mask of the sequences that may move, and the old block table.
        """
        allocator = self.page_allocator
        if allocator is not None and allocator.allocation.first_entries.any():
            raise ValueError(
                "pages outside the window were freed, so fork and reorder cannot copy sequences: they require "
                "lengths that the host knows, and indices on the host"
            )
        old_bounds, exact = self.get_upper_bounds(), self.get_lengths() is not None
        old_block_table = None if allocator is None else allocator.block_table.clone()
        if isinstance(source_indices, Tensor):
            # Any sequence may become the longest. If the lengths are unknown, each keeps only its current capacity.
            new_bounds = np.full(self.batch_size, old_bounds.max(initial=0)) if exact else old_bounds
            is_moved = np.ones(self.batch_size, bool)
            exact = exact and bool((old_bounds == new_bounds).all())
        else:
            new_bounds = np.minimum(old_bounds[source_indices], max_lengths)
            is_moved = source_indices != np.arange(self.batch_size)
        write_starts = np.where(is_moved, 0, _NO_WRITE)
        self.resize_sequences(new_bounds, exact, write_starts=write_starts, window_starts=np.zeros_like(new_bounds))
        return new_bounds, is_moved, old_block_table

    def try_advance_lengths(self, num_tokens: int, window_left: int | None) -> bool:
        """Add `num_tokens` to every length: the fast path of a decode step.

        Return False and change nothing if the step needs `advance_lengths`, as for a new page or another window.
        """
        if (
            torch.compiler.is_compiling()
            or self._common_increment + num_tokens > self._min_free_slots
            or window_left != self._fast_path_window_left
            or self._is_invalidated_by_compiled_code
        ):
            return False
        if self._is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        self._common_increment += num_tokens
        return True

    def advance_lengths(
        self, num_tokens: int, token_counts: IndexArray | None, seq_indices: IndexArray | None, window_left: int | None
    ) -> None:
        """Add a step's tokens to the lengths and allocate their pages, or raise ValueError and change nothing.

        Args:
            num_tokens: The number of new tokens of each sequence, if `token_counts` is None.
            token_counts: The number of new tokens of each sequence in the step.
            seq_indices: The sequences in the step, or None for all.
            window_left: The left size of the step's window, None for no limit, or `APPEND_ONLY_WINDOW`.
        """
        if not torch.compiler.is_compiling():
            if not isinstance(token_counts, Tensor) and not isinstance(seq_indices, Tensor):
                if (lengths := self.get_lengths()) is not None:
                    increments = self._compute_increments(num_tokens, token_counts, seq_indices)
                    return self._advance_known_lengths(lengths, increments, seq_indices, window_left)
                if num_tokens > self.max_length:  # This can overflow even an empty sequence.
                    self._validate_lengths(self._compute_increments(num_tokens, token_counts, seq_indices))
        self._require_reservation()
        self.invalidate_lengths()

    def _compute_increments(
        self, num_tokens: int, token_counts: np.ndarray | None, seq_indices: np.ndarray | None
    ) -> np.ndarray:
        """Return int64 [batch]: the number of tokens that a step adds to each sequence of the cache."""
        increments = np.zeros(self.batch_size, np.int64)
        step_indices = slice(None) if seq_indices is None else seq_indices
        increments[step_indices] = num_tokens if token_counts is None else token_counts
        return increments

    def _advance_known_lengths(
        self, old_lengths: np.ndarray, increments: np.ndarray, seq_indices: np.ndarray | None, window_left: int | None
    ) -> None:
        new_lengths = old_lengths + increments
        self._validate_lengths(new_lengths)
        window_starts, allocator = self._window_starts.copy(), self.page_allocator
        if allocator is not None:
            step_indices = slice(None) if seq_indices is None else seq_indices
            window_size = self.max_length if window_left is None else max(window_left, 0)
            read_starts = np.maximum(old_lengths[step_indices] - window_size, 0)
            first_slots = allocator.allocation.first_entries[step_indices] * allocator.page_size
            reads_freed_page = read_starts < first_slots
            if reads_freed_page.any():
                batch_index = reads_freed_page.argmax()
                seq_index = batch_index if seq_indices is None else seq_indices[batch_index]
                raise ValueError(
                    f"the step accesses sequence {seq_index} from slot {read_starts[batch_index]}, but slots below "
                    f"{first_slots[batch_index]} were outside an earlier step's window and were freed; "
                    f"use a smaller window or call cache.reset({seq_index})"
                )
            if window_left != APPEND_ONLY_WINDOW:
                window_starts[step_indices] = read_starts
        write_starts = np.where(increments > 0, old_lengths, _NO_WRITE)
        self.resize_sequences(new_lengths, exact=True, write_starts=write_starts, window_starts=window_starts)
        if seq_indices is None and increments.all():
            # Every sequence has now passed the window check, and owns the page that it appends to.
            self._fast_path_window_left = window_left

    def _validate_lengths(self, lengths: np.ndarray) -> None:
        if (lengths > self.max_length).any():
            raise CacheFullError(
                f"the cache is full: sequence {lengths.argmax()} would have {lengths.max()} tokens, "
                f"and max_length is {self.max_length}"
            )

    def roll_back_lengths(
        self, num_tokens: int, token_counts: IndexArray | None, seq_indices: IndexArray | None
    ) -> None:
        """Undo `advance_lengths` for a step that raised before the launch that commits its lengths on the device."""
        lengths = self.get_lengths()
        if lengths is not None and not isinstance(token_counts, Tensor) and not isinstance(seq_indices, Tensor):
            increments = self._compute_increments(num_tokens, token_counts, seq_indices)
            self.resize_sequences(lengths - increments, exact=True)

    def count_free_pages(self) -> int | None:
        """Return `KVCache.free_pages`. Pages outside a window count only while the lengths are known."""
        window_starts = self._window_starts * (self.get_lengths() is not None)
        if self.page_allocator is None:
            return None
        return self.page_allocator.count_free_pages(self.get_upper_bounds(), window_starts)

    def _require_reservation(self) -> None:
        if self.page_allocator is not None and not self.page_allocator.has_reservation:
            raise ValueError(
                "the host does not know this cache's lengths (in a CUDA graph, under torch.compile, or with lengths "
                "given on the device), so it cannot allocate pages: call cache.reserve(length) first"
            )
