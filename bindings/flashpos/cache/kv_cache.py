"""`KVCache`: one layer's contiguous or paged KV cache, and the operations on its sequences between steps.

`CacheStorage` holds the device tensors. `LengthTracker` mirrors the lengths on the host, so that a step can check the
capacity and allocate pages without synchronizing. The steps themselves are in `flashpos.functional.cached`.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Concatenate, Literal, Self

import numpy as np
import torch
from torch import Tensor

from flashpos.cache.compaction import compact_accepted_paths
from flashpos.cache.index_arguments import (
    IndexArray,
    is_host_readable,
    move_to_device,
    parse_index_array,
    validate_integer_list,
)
from flashpos.cache.length_tracker import LengthTracker
from flashpos.cache.page_allocator import CacheFullError, PageAllocator, enumerate_table_entries
from flashpos.cache.speculative import SpeculativeTree, SpeculativeTrees
from flashpos.cache.storage import CacheStorage
from flashpos.core import validation
from flashpos.core.attention_options import MAX_HEAD_DIM
from flashpos.core.dispatch import is_capturing
from flashpos.core.fp8 import FP8
from flashpos.core.pickling import SerializableObject, State, get_extra_attributes
from flashpos.core.torch_private import disable_dynamo, get_tensor_version
from flashpos_kernels.cache.metadata import KEY_NORM_BLOCK

# The `lengths` setter searches these for other caches that use the assigned tensor.
_all_caches: "weakref.WeakSet[KVCache]" = weakref.WeakSet()


def _hold_lock[**Arguments, Result](
    method: Callable[Concatenate["KVCache", Arguments], Result],
) -> Callable[Concatenate["KVCache", Arguments], Result]:
    """Run `method` under the cache's lock: all sequences share the page allocator and the length tracker."""

    @functools.wraps(method)
    def run_locked(self: "KVCache", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with self.storage.get_lock():
            return method(self, *arguments, **options)

    return run_locked


class KVCache(SerializableObject, stored_name="KVCache"):
    """One attention layer's keys and values, for `cached_attention` and `append_to_cache`.

    The cache is contiguous by default, and paged if `page_size` is given. A slot is a token's index in its sequence.

    The host tracks the lengths without synchronizing. While it knows them, a step that does not fit raises ValueError
    and changes nothing. It does not know them after a step under `torch.compile`, a write to `lengths`, or integers
    given as a GPU tensor, until `reset()` of all sequences. It never does with a caller's `block_table`, after
    `lengths` is assigned, or after a CUDA graph capture. The device then reports such errors in `failed`.

    Threads may use disjoint sequences of one cache. Steps on one cache must not overlap on two CUDA streams.
    `pickle` and `torch.save` store only the tokens within `lengths`; `copy.deepcopy` copies every slot.

    Args:
        batch: The number of sequences. It may be 0.
        max_length: The capacity of each sequence, in tokens.
        kv_heads: The number of KV heads. With GQA, the number of query heads is a multiple of it.
        head_dim: The head size of q and k, at most 256.
        dtype: float16, bfloat16 or float32, which must be q's dtype, or `torch.float8_e4m3fn`, which accepts any of
            them. Defaults to `torch.get_default_dtype()`.
        device: The device of all tensors. Defaults to torch's default device.
        value_dim: The head size of v, at most 256. Defaults to `head_dim`.
        page_size: The number of slots in a page, a multiple of 16. None makes the cache contiguous.
        num_pages: The number of pages in the pool. By default every sequence can reach `max_length`; with fewer,
            pages are allocated on demand. Requires `page_size`.
        block_table: A caller-owned int32 tensor [batch, at least ceil(max_length / page_size)] of page indices on
            `device`, which every step reads. The cache then allocates no pages. Requires `page_size`.
        key_scale: With fp8, a fixed scale for all keys: finite values saturate at ±448 times it. By default each
            token and head has its own scale, in `key_scales`.
        value_scale: The same for the values and `value_scales`.

    Attributes:
        block_table: int32 [batch, max pages], the caller's or the cache's own. None in a contiguous cache.
        batch, max_length, kv_heads, head_dim, value_dim, dtype, device, page_size, key_scale, value_scale: The
            arguments, with their defaults resolved.

    Raises:
        TypeError: A size is not an integer, `dtype` is not supported, or `block_table` is not an int32 tensor.
        ValueError: A size or a scale is out of range, `block_table` has the wrong shape or device, `num_pages` or
            `block_table` is given without `page_size`, or a scale other than 1 is given without fp8.
    """

    @disable_dynamo
    @torch.inference_mode(False)  # Inference tensors lack the version counter that `detect_external_writes` reads.
    def __init__(
        self,
        batch: int,
        max_length: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        value_dim: int | None = None,
        page_size: int | None = None,
        num_pages: int | None = None,
        block_table: Tensor | None = None,
        key_scale: float | None = None,
        value_scale: float | None = None,
    ) -> None:
        """Allocate an empty cache. The class docstring describes the arguments."""
        self.batch = validation.validate_integer("batch", batch, minimum=0)
        self.max_length = validation.validate_integer("max_length", max_length)
        self.kv_heads = validation.validate_integer("kv_heads", kv_heads)
        self.head_dim = validation.validate_integer("head_dim", head_dim)
        self.value_dim = self.head_dim if value_dim is None else validation.validate_integer("value_dim", value_dim)
        if max(self.head_dim, self.value_dim) > MAX_HEAD_DIM:
            raise ValueError(
                f"head_dim and value_dim must be at most {MAX_HEAD_DIM}, got {head_dim} and {self.value_dim}"
            )

        self.dtype = dtype or torch.get_default_dtype()
        validation.validate_dtype("dtype", self.dtype, (*validation.FLOAT_DTYPES, FP8))
        self.key_scale = None if key_scale is None else validation.validate_fp32_scale("key_scale", key_scale)
        self.value_scale = None if value_scale is None else validation.validate_fp32_scale("value_scale", value_scale)
        is_fp8 = self.dtype == FP8
        if not is_fp8 and (key_scale not in (None, 1) or value_scale not in (None, 1)):
            raise ValueError(f"key_scale and value_scale need dtype={FP8}, got {self.dtype}")

        lengths = torch.zeros(self.batch, dtype=torch.int32, device=device)
        self.device = lengths.device
        self.page_size = page_size
        if page_size is not None:
            num_pages = self._validate_paging(page_size, num_pages, block_table)
            key_shape = num_pages, page_size, self.kv_heads, self.head_dim
        elif num_pages is None and block_table is None:
            key_shape = self.batch, self.max_length, self.kv_heads, self.head_dim
        else:
            raise ValueError("num_pages and block_table need a page_size, got None")

        per_token_scales = is_fp8 and key_scale is None, is_fp8 and value_scale is None
        allocates_pages = page_size is not None and block_table is None
        self.storage = CacheStorage(lengths, key_shape, self.value_dim, self.dtype, per_token_scales, allocates_pages)
        allocator = PageAllocator(self.storage, self.max_length) if allocates_pages else None
        self.block_table = block_table if allocator is None else allocator.block_table
        self.length_tracker = LengthTracker(self.batch, self.max_length, allocator, self.device.type == "cuda")
        self.speculative_trees = SpeculativeTrees()
        if block_table is not None:
            self.length_tracker.disable_tracking()

        self._lengths_exposed = False  # A caller has had the `lengths` tensor, and may write to it undetected.
        self._lengths_shared = False  # Another cache uses the same `lengths` tensor.
        self._has_stepped = False
        self._record_lengths_version()
        _all_caches.add(self)

    def _validate_paging(self, page_size: int, num_pages: int | None, block_table: Tensor | None) -> int:
        """Validate the arguments of a paged cache, and return `num_pages` or its default."""
        if validation.validate_integer("page_size", page_size) % KEY_NORM_BLOCK:
            raise ValueError(f"page_size must be a multiple of {KEY_NORM_BLOCK}, got {page_size}")
        pages_per_sequence = -(-self.max_length // page_size)
        if num_pages is None:
            page_count = max(self.batch * pages_per_sequence, 1)
        else:
            page_count = validation.validate_integer("num_pages", num_pages)
        if block_table is not None:
            validation.validate_tensor("block_table", block_table, (torch.int32,), self.device)
            shape = block_table.shape
            if len(shape) != 2 or shape[0] != self.batch or shape[1] < pages_per_sequence:
                raise ValueError(
                    f"block_table must have shape [{self.batch}, at least {pages_per_sequence}], got {list(shape)}"
                )
        return page_count

    @property
    @_hold_lock
    def keys(self) -> Tensor:
        """The stored keys, after RoPE and any norm, in the cache's dtype.

        The shape is [batch, max_length, kv_heads, head_dim], or [num_pages, page_size, kv_heads, head_dim] if the
        cache is paged. The tensor may be modified in place, so reading or assigning this property disables ALiBi's
        tile pruning until `refresh_norms`.

        An assigned tensor is not copied. It must have the same dtype (TypeError), shape and device (ValueError).
        """
        self.storage.mark_keys_exposed()
        return self.storage.keys

    @keys.setter
    @_hold_lock
    def keys(self, keys: Tensor) -> None:
        self._assign_tensor("keys", keys)
        self.storage.mark_keys_exposed()

    @property
    def values(self) -> Tensor:
        """The stored values, in the cache's dtype.

        The shape is [batch, max_length, kv_heads, value_dim], or [num_pages, page_size, kv_heads, value_dim] if the
        cache is paged.

        An assigned tensor is not copied. It must have the same dtype (TypeError), shape and device (ValueError).
        """
        return self.storage.values

    @values.setter
    @_hold_lock
    def values(self, values: Tensor) -> None:
        self._assign_tensor("values", values)

    @property
    @_hold_lock
    def key_scales(self) -> Tensor | None:
        """The per-token fp8 scales of the keys: fp32, with the shape of `keys` without its last axis.

        A key is its stored value times its scale. None if the cache is not fp8, or has a fixed `key_scale`.
        Reading the tensor disables ALiBi's tile pruning until `refresh_norms`.
        """
        if self.storage.key_scales is not None:
            self.storage.mark_keys_exposed()
        return self.storage.key_scales

    @property
    def value_scales(self) -> Tensor | None:
        """The per-token fp8 scales of the values: fp32, with the shape of `values` without its last axis.

        A value is its stored value times its scale. None if the cache is not fp8, or has a fixed `value_scale`.
        """
        return self.storage.value_scales

    @property
    def key_norms(self) -> Tensor:
        """The bounds for ALiBi's tile pruning: fp32 [batch or num_pages, blocks of 16 slots, kv_heads].

        Each entry is the maximum norm of the keys in its block, or +inf if that is unknown.
        """
        return self.storage.key_norms

    @property
    def failed(self) -> Tensor:
        """bool [batch] on the cache's device: True for each sequence for which the device has rejected an operation.

        The causes are an overflow, an invalid page, parent or index, and a write to a shared page, when the host
        could not detect them. An entry stays True until its sequence is reset.
        """
        return self.storage.failed

    @property
    @_hold_lock
    def free_pages(self) -> int | None:
        """The number of pages available to new tokens. None in a contiguous cache, or with a caller's `block_table`.

        A page is available unless it is reserved, or holds a token inside the window of its sequence's last step.
        """
        self.detect_external_writes()
        return self.length_tracker.count_free_pages()

    @property
    def lengths(self) -> Tensor:
        """The number of tokens in each sequence: int32 [batch] on the cache's device. Every step advances it.

        After an in-place write, the host does not know the lengths until `reset()` of all sequences. After an
        assignment, it never does. Layers may share one tensor only if the caller restores it between layers.

        An assigned tensor is not copied. It must be int32 (TypeError), contiguous, [batch] and on the cache's device
        (ValueError).
        """
        self._lengths_exposed = True
        return self.storage.lengths

    @lengths.setter
    @_hold_lock
    def lengths(self, lengths: Tensor) -> None:
        if lengths is self.storage.lengths:  # `cache.lengths += n` assigns the same tensor.
            return
        if isinstance(lengths, Tensor) and not lengths.is_contiguous():
            raise ValueError(f"lengths must be contiguous, got strides {list(lengths.stride())}")
        self._assign_tensor("lengths", lengths)
        sharing_caches = [cache for cache in _all_caches if cache.storage.lengths.data_ptr() == lengths.data_ptr()]
        for cache in sharing_caches:
            cache._lengths_exposed = True
            cache._lengths_shared = len(sharing_caches) > 1
            cache.length_tracker.invalidate_and_unshare()
            cache.length_tracker.disable_tracking()

    def _assign_tensor(self, name: str, tensor: Tensor) -> None:
        current = getattr(self.storage, name)
        validation.validate_tensor(name, tensor, (current.dtype,), self.device)
        validation.validate_shape(name, tensor, "equal to the cache's own", tuple(current.shape))
        self.storage.replace_tensor(name, tensor)

    def _record_lengths_version(self) -> None:
        """Accept the writes to `lengths` so far, so that `detect_external_writes` reacts only to later ones."""
        if not torch.compiler.is_compiling():
            self._lengths_version = get_tensor_version(self.storage.lengths)

    def detect_external_writes(self) -> None:
        """Invalidate the host lengths if the version counter of `lengths` has changed. For internal use."""
        if torch.compiler.is_compiling():
            return
        self.storage.run_pending_fill()
        if get_tensor_version(self.storage.lengths) != self._lengths_version:
            self.length_tracker.invalidate_and_unshare()
            self._record_lengths_version()

    def _update_tracker[*Arguments, Result](
        self, update: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Call `update`, a method of the length tracker that may raise CacheFullError.

        A caller who has had `lengths` may have reduced them undetected, as through `.data`. In that case an error is
        final only after a retry with the lengths read from the device.
        """
        self.detect_external_writes()
        try:
            return update(*arguments)
        except CacheFullError:
            if not self._lengths_exposed or self.length_tracker.get_lengths() is None:
                raise
            device_lengths = self.storage.lengths.clamp(0, self.max_length).long().cpu().numpy()
            self.length_tracker.resize_sequences(device_lengths, exact=True)
            return update(*arguments)

    def begin_step(
        self, num_tokens: int, token_counts: IndexArray | None, seq_indices: IndexArray | None, window_left: int | None
    ) -> None:
        """Advance the host lengths and allocate pages for a step, or raise and change nothing. For internal use.

        The arguments are those of `LengthTracker.advance_lengths`.
        """
        if self._lengths_shared and not self._has_stepped:
            self._validate_shared_lengths_are_zero()
        self.detect_external_writes()
        if (
            token_counts is not None
            or seq_indices is not None
            or not self.length_tracker.try_advance_lengths(num_tokens, window_left)
        ):
            self._update_tracker(
                self.length_tracker.advance_lengths, num_tokens, token_counts, seq_indices, window_left
            )
        self._has_stepped = True

    def _validate_shared_lengths_are_zero(self) -> None:
        """Reject a first step whose shared `lengths` another layer has advanced: it would read unwritten slots."""
        if self.storage.keys_exposed or torch.compiler.is_compiling() or is_capturing(self.device):
            return
        if self.storage.lengths.any():
            raise ValueError(
                "this cache is empty, but the lengths that it shares with another cache are not 0. Every step advances "
                "cache.lengths: give each layer its own tensor, or restore the shared one between layers"
            )

    @_hold_lock
    def reserve(self, lengths: int | Sequence[int]) -> None:
        """Preallocate pages. The reservation lasts until the next `reserve`, through `reset` too.

        Steps whose lengths the host does not know, as in a CUDA graph or under `torch.compile`, can use only pages
        that are already allocated. A contiguous cache, or one with enough pages for every sequence's `max_length`,
        needs no reservation.

        Args:
            lengths: The number of tokens to hold pages for, from 0 to `max_length`: one integer for all sequences,
                or `batch` of them. 0 cancels a reservation.

        Raises:
            TypeError: `lengths` is a GPU tensor, or does not hold integers.
            ValueError: `lengths` is out of range or has the wrong size, or the pool has too few pages. Nothing is
                changed.
        """
        reserved_lengths = parse_index_array("lengths", lengths, self.device, self.batch, 0, self.max_length)
        if isinstance(reserved_lengths, Tensor):
            raise TypeError(
                "lengths must be an int or a list, since the host allocates pages, "
                f"got a {reserved_lengths.device} tensor"
            )
        self._update_tracker(self.length_tracker.reserve_pages, reserved_lengths)

    @_hold_lock
    def truncate(self, lengths: int | Sequence[int] | Tensor) -> None:
        """Shorten the sequences, as after rejected speculative tokens. A shorter sequence is unchanged.

        Args:
            lengths: The maximum number of tokens to keep: one non-negative integer for all sequences, or a list or
                an int32 or int64 tensor [batch]. 0 also clears the sequence's entry of `failed`. After a GPU tensor,
                the host does not know the lengths.

        Raises:
            TypeError: `lengths` does not hold integers.
            ValueError: `lengths` is negative or has the wrong size or device, or the pool has too few pages to
                replace the shared pages of a reserved sequence.
        """
        max_lengths = parse_index_array("lengths", lengths, self.device, self.batch)
        device_max_lengths, storage = move_to_device(max_lengths, self.device), self.storage
        self.detect_external_writes()
        if isinstance(max_lengths, Tensor):
            self.length_tracker.invalidate_and_unshare()
        else:
            truncated_indices = np.flatnonzero(max_lengths < self.length_tracker.get_upper_bounds())
            self.length_tracker.truncate_lengths(max_lengths)
            self.speculative_trees.discard_trees(truncated_indices)
        # A maximum of 0 also recovers a sequence that has failed on the device, whose length may be -1.
        is_retained = device_max_lengths != 0
        truncated_lengths = torch.minimum(storage.lengths, device_max_lengths).clamp(min=-1)
        storage.lengths.copy_(truncated_lengths * is_retained)
        storage.failed.logical_and_(is_retained)
        self._record_lengths_version()

    @_hold_lock
    def keep(self, sequences: Sequence[int] | Tensor | None, tokens: Sequence[Sequence[int]] | Tensor) -> None:
        """Accept one path of each speculative tree, and compact the cache to it.

        Call it after a step with `parents`, before any other operation on those sequences.

        Args:
            sequences: The indices of the sequences, each at most once, as a list or an int32 or int64 tensor. None
                means all sequences, in order.
            tokens: For each of those sequences, the accepted path from a root down, as indices among that sequence's
                new tokens. A path may be empty. As an int32 or int64 tensor it is [sequences, longest path], padded
                with −1.

        Raises:
            TypeError: `sequences` or `tokens` does not hold integers in that form.
            ValueError: An index or a shape is invalid, a path is not one of its tree, or a sequence's last operation
                was not a step with `parents`. An invalid path that only the device can detect instead sets the
                sequence's length to −1 and its entry of `failed`.
        """
        self.detect_external_writes()
        compact_accepted_paths(
            self.storage, self.length_tracker, self.speculative_trees, self.block_table, sequences, tokens
        )

    def reset(self, sequences: int | Sequence[int] | Tensor | None = None) -> None:
        """Empty sequences for new requests, free their unreserved pages and clear their entries of `failed`.

        Args:
            sequences: The indices of the sequences: an integer, a list, or an int32 or int64 tensor. None means all
                sequences, after which the host knows the lengths again, unless tracking is permanently disabled.
                After a GPU tensor, the host does not know them.

        Raises:
            TypeError: `sequences` does not hold integers.
            ValueError: An index that the host can read is outside [0, batch), or the pool has too few pages to
                replace the shared pages of a reserved sequence.
        """
        if isinstance(sequences, Tensor) and not is_host_readable(sequences):
            validation.validate_tensor("sequences", sequences, validation.LENGTH_DTYPES, self.device)
            is_retained = (torch.arange(self.batch, device=self.device)[:, None] != sequences.flatten()).all(1)
            return self.truncate(is_retained * self.max_length)
        seq_indices = sequences.tolist() if isinstance(sequences, (Tensor, np.ndarray)) else sequences
        if seq_indices is None:
            seq_indices = range(self.batch)
        elif not isinstance(seq_indices, Sequence):
            seq_indices = [seq_indices]
        reset_indices = set(validate_integer_list("sequences", seq_indices, 0, self.batch - 1))
        self.truncate([0 if seq_index in reset_indices else self.max_length for seq_index in range(self.batch)])

    @disable_dynamo
    @_hold_lock
    def reorder(self, indices: Sequence[int] | Tensor) -> None:
        """Replace each sequence b with sequence `indices[b]`, for beam search.

        A paged cache shares pages, with copy-on-write, if the host knows the lengths and can read `indices`.
        Otherwise the tokens are copied.

        Args:
            indices: The source of each sequence, as a list or an int32 or int64 tensor [batch]. Sources may repeat.
                An index of a GPU tensor that is out of range sets that sequence's length to −1 and its entry of
                `failed`.

        Raises:
            TypeError: `indices` does not hold integers.
            ValueError: `indices` is out of range or has the wrong size or device, the cache has a caller's
                `block_table`, the pool has too few pages, or a copy is needed after pages outside a window were freed.
        """
        source_indices = parse_index_array("indices", indices, self.device, self.batch, 0, self.batch - 1)
        self._gather_sequences("reorder", source_indices, np.full(self.batch, self.max_length))

    @disable_dynamo
    @_hold_lock
    def fork(self, source: int, targets: int | Sequence[int], length: int | None = None) -> None:
        """Replace each of `targets` with a prefix of sequence `source`, as for prefix caching or parallel sampling.

        A paged cache shares pages, with copy-on-write, if the host knows the lengths. Otherwise the tokens are copied.

        Args:
            source: The index of the sequence that holds the prefix.
            targets: The index or indices of the sequences to replace. They must not include `source`.
            length: The number of tokens in the prefix, at most the length of `source`. None means all of them.

        Raises:
            TypeError: An argument is not an integer, or `targets` a list of them.
            ValueError: An argument is out of range, `targets` includes `source`, the cache has a caller's
                `block_table`, the pool has too few pages, or a copy is needed after pages outside a window were freed.
        """
        (source,) = validate_integer_list("source", [source], 0, self.batch - 1)
        host_targets = targets.tolist() if isinstance(targets, Tensor) else targets
        target_indices = parse_index_array("targets", host_targets, self.device, None, 0, self.batch - 1)
        if source in target_indices:
            raise ValueError(f"targets must not include the source, {source}, got {target_indices.tolist()}")
        source_indices, max_lengths = np.arange(self.batch), np.full(self.batch, self.max_length)
        source_indices[target_indices] = source
        if length is not None:
            self.detect_external_writes()
            prefix_length = validation.validate_integer("length", length, minimum=0)
            source_length = self.length_tracker.get_upper_bounds()[source]
            if prefix_length > source_length:
                raise ValueError(f"length must be at most that of sequence {source}, {source_length}, got {length}")
            max_lengths[target_indices] = length
        self._gather_sequences("fork", source_indices, max_lengths)

    def _gather_sequences(
        self, operation: Literal["fork", "reorder"], source_indices: IndexArray, max_lengths: np.ndarray
    ) -> None:
        """Replace each sequence b with the first `max_lengths[b]` tokens of sequence `source_indices[b]`."""
        storage, tracker = self.storage, self.length_tracker
        if self.block_table is not None and tracker.page_allocator is None:
            raise ValueError(
                f"{operation} would overwrite an inference engine's pages, since the cache was given a block_table: "
                "edit block_table and cache.lengths instead"
            )
        # The host cannot validate indices on the device. They are clamped, and their sequences marked as failed.
        device_indices = move_to_device(source_indices, self.device)
        clamped_indices = device_indices.clamp(0, self.batch - 1).long()
        is_valid = device_indices == clamped_indices

        if not self._update_tracker(tracker.try_share_pages, source_indices, max_lengths):
            upper_bounds, is_moved, old_block_table = self._update_tracker(
                tracker.allocate_for_copies, source_indices, max_lengths
            )
            self._copy_sequences(clamped_indices, upper_bounds, is_moved, old_block_table)

        lengths = storage.lengths[clamped_indices].where(is_valid, -1)
        if operation == "fork":
            lengths = lengths.minimum(move_to_device(max_lengths, self.device))
        storage.lengths.copy_(lengths)
        storage.failed.copy_(storage.failed[clamped_indices] | ~is_valid)
        self._record_lengths_version()

        if isinstance(source_indices, Tensor):
            self.speculative_trees.clear()
        else:
            moved_indices = np.flatnonzero(source_indices != np.arange(self.batch))
            self.speculative_trees.discard_trees([*moved_indices, *source_indices[moved_indices]])

    def _copy_sequences(
        self, source_indices: Tensor, upper_bounds: np.ndarray, is_moved: np.ndarray, old_block_table: Tensor | None
    ) -> None:
        """Copy the tokens of sequence `source_indices[b]` to each sequence b for which `is_moved[b]` is True."""
        allocator = self.length_tracker.page_allocator
        if allocator is None or old_block_table is None:
            target_rows = move_to_device(np.flatnonzero(is_moved), self.device)
            # Exposed lengths may have been increased undetected, beyond `upper_bounds`.
            slot_count = self.max_length if self._lengths_exposed else int(upper_bounds.max(initial=0))
            self.storage.copy_rows(source_indices[target_rows], target_rows, slot_count)
        else:
            page_counts = is_moved * allocator.count_pages(upper_bounds)
            table_entries = enumerate_table_entries(np.zeros_like(page_counts), page_counts)
            seq_indices, entry_indices = move_to_device(table_entries, self.device)
            source_pages = old_block_table[source_indices[seq_indices], entry_indices].clamp(min=0)
            target_pages = allocator.block_table[seq_indices, entry_indices]
            self.storage.copy_rows(source_pages, target_pages, allocator.page_size)

    @disable_dynamo
    @torch.inference_mode(False)
    @_hold_lock
    def grow(self, max_length: int) -> None:
        """Reallocate a contiguous cache with a larger capacity, and copy its contents.

        CUDA graphs that were captured on the cache, and tensors read from `keys` or `values`, refer to the old memory.

        Args:
            max_length: The new capacity of each sequence, at least the current one.

        Raises:
            TypeError: `max_length` is not an integer.
            ValueError: `max_length` is less than the current capacity, or the cache is paged.
        """
        max_length = validation.validate_integer("max_length", max_length, minimum=self.max_length)
        if self.page_size is not None:
            raise ValueError(f"grow requires a contiguous cache, got one with page_size={self.page_size}")
        self.detect_external_writes()
        self.storage.grow_capacity(max_length)
        self.max_length = self.length_tracker.max_length = max_length
        self.length_tracker.set_lengths(self.length_tracker.get_lengths())  # Recomputes the number of free slots.

    @disable_dynamo
    def refresh_norms(self) -> bool:
        """Recompute `key_norms`, and resume ALiBi's tile pruning after an access to `keys` or `key_scales`.

        Returns:
            True if pruning is enabled. False, with a RuntimeWarning, if the keys could still be written undetected:
            an alias of `keys` or `key_scales` exists outside the cache, `keys` was assigned another library's memory,
            or a CUDA graph is being captured. The case of an alias is slow, since it runs the garbage collector first.
        """
        with self.storage.get_lock():
            if (reason := self.storage.find_pruning_blocker()) is None:
                self.storage.refresh_norms()
                return True
            self.storage.mark_keys_exposed()
        warnings.warn(f"refresh_norms() left ALiBi's tile pruning off: {reason}", RuntimeWarning, stacklevel=4)
        return False

    @_hold_lock
    def __copy__(self) -> Self:
        """Return a shallow copy, which shares the tensors and the length tracker."""
        self.detect_external_writes()
        return super().__copy__()._register_copy()

    @_hold_lock
    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copy every slot. Unlike pickling, this needs no read from the device."""
        self.detect_external_writes()
        return super().__deepcopy__(memo)._register_copy()

    def _register_copy(self) -> Self:
        self._record_lengths_version()
        _all_caches.add(self)
        return self

    @_hold_lock
    def _export_state(self) -> State:
        """Return the state to pickle. It omits tokens outside `lengths`, which may belong to a finished request."""
        self.detect_external_writes()
        return {
            "arguments": {
                "batch": self.batch,
                "max_length": self.max_length,
                "kv_heads": self.kv_heads,
                "head_dim": self.head_dim,
                "value_dim": self.value_dim,
                "dtype": self.dtype,
                "page_size": self.page_size,
                "key_scale": self.key_scale,
                "value_scale": self.value_scale,
            },
            "block_table": self.block_table if self.length_tracker.page_allocator is None else None,
            **self.storage.export_state(self.block_table),
            **self.length_tracker.export_state(),
            "speculative_trees": {
                int(seq_index): {"start": int(tree.start), "num_tokens": int(tree.num_tokens), "parents": tree.parents}
                for seq_index, tree in self.speculative_trees.items()
            },
            "lengths_exposed": self._lengths_exposed,
            "lengths_shared": self._lengths_shared,
            "has_stepped": self._has_stepped,
            "attributes": get_extra_attributes(self, KVCache(0, 1, 1, 1, dtype=torch.float32, device="cpu")),
        }

    @torch.inference_mode(False)
    def _import_state(self, state: State) -> None:
        KVCache.__init__(
            self,
            **state["arguments"],
            device=state["keys"].device,  # `map_location` may have changed it.
            num_pages=None if state["arguments"]["page_size"] is None else len(state["keys"]),
            block_table=state["block_table"] if state["page_allocation"] is None else None,
        )
        self.storage.import_state(state)
        self.length_tracker.import_state(state)
        for seq_index, tree in state["speculative_trees"].items():
            self.speculative_trees[seq_index] = SpeculativeTree(tree["start"], tree["num_tokens"], tree["parents"])
        self._lengths_exposed = state["lengths_exposed"]
        self._lengths_shared = state["lengths_shared"]
        self._has_stepped = state["has_stepped"]
        self._record_lengths_version()
        vars(self).update(state["attributes"])
