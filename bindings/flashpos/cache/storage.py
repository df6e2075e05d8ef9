"""The device tensors of a KV cache, and the state that keeps its key norms valid for ALiBi's tile pruning."""

import contextlib
import copy
import gc
import itertools
import math
import threading
import weakref
from collections.abc import Hashable
from typing import Self

import torch
from torch import Tensor

from flashpos.core.dispatch import is_capturing
from flashpos.core.fp8 import FP8, compute_key_norms, view_fp8_as_uint8
from flashpos.core.pickling import State
from flashpos.core.torch_private import is_storage_shared
from flashpos_kernels.attention.common.key_norms import DEQUANTIZATION_MARGIN
from flashpos_kernels.cache.fused_decode import count_arrival_counters
from flashpos_kernels.cache.launchers import CacheTensors
from flashpos_kernels.cache.metadata import KEY_NORM_BLOCK

# Limits the temporary fp32 copy of the keys in `_measure_key_norms`.
_SLOTS_PER_CHUNK = 16384
_layout_ids = itertools.count()


def _allocate_head_major(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return zeros [batch or pages, slots, heads, ...] in HND layout: decode reads each head's slots in order."""
    _, slot_count, head_count, *trailing_sizes = shape
    slot_stride = math.prod(trailing_sizes)
    head_stride = slot_count * slot_stride
    strides = head_count * head_stride, slot_stride, head_stride, 1
    return torch.empty_strided(shape, strides[: len(shape)], dtype=dtype, device=device).zero_()


def _measure_key_norms(keys: Tensor, key_scales: Tensor | None, key_norms: Tensor) -> None:
    """Write the maximum key norm of each block of `KEY_NORM_BLOCK` slots to `key_norms`."""
    rows_per_chunk = max(_SLOTS_PER_CHUNK // keys.shape[1], 1)
    for start in range(0, len(keys), rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        chunk = keys[rows].float()
        if key_scales is not None:
            chunk = chunk * (key_scales[rows, :, :, None] * DEQUANTIZATION_MARGIN.value)
        norms = compute_key_norms(chunk)
        padded_norms = torch.nn.functional.pad(norms, (0, 0, 0, -norms.shape[1] % KEY_NORM_BLOCK))
        key_norms[rows] = padded_norms.unflatten(1, (-1, KEY_NORM_BLOCK)).amax(2)


def _clear_unused_slots(x: Tensor, is_unused: Tensor, fill_value: int) -> Tensor:
    """Return `x` with `fill_value` in the slots where `is_unused`. Copy it only if a pickle would hold other data."""
    is_stale = (view_fp8_as_uint8(x) != fill_value).flatten(2).any(2) & is_unused
    if not is_stale.any() and x.untyped_storage().nbytes() == x.nbytes:
        return x
    cleared = x.clone()
    mask = is_unused.view(*is_unused.shape, *[1] * (x.ndim - 2))
    view_fp8_as_uint8(cleared).masked_fill_(mask, fill_value)
    return cleared


def _clone_if_inference(value: object) -> object:
    """Clone an inference tensor, which has no version counter and cannot be written outside inference mode."""
    return value.clone() if isinstance(value, Tensor) and value.is_inference() else value


class CacheStorage:
    """Owns the tensors of `CacheTensors`, as attributes of the same names and together as `tensors`.

    A row is an index of the first axis of `keys`: a sequence of a contiguous cache, or a page of a paged one.

    `key_norms` holds the maximum key norm of each block of slots, or +inf if that is unknown. A step writes no norm
    below `norm_floor`, which is +inf while a caller may write to the keys. Both are on the device, so that they also
    apply to compiled and captured steps. Call `mark_keys_exposed` before giving `keys` or `key_scales` to a caller.
    """

    # Whether `mark_keys_exposed` last ran in a CUDA graph capture, so that its fills have not been executed.
    _is_fill_pending = False
    # Whether the keys are memory of another library, whose references to it cannot be counted.
    _has_external_keys = False

    def __init__(
        self,
        lengths: Tensor,
        key_shape: tuple[int, int, int, int],
        value_dim: int,
        dtype: torch.dtype,
        per_token_scales: tuple[bool, bool],
        allocates_pages: bool,
    ) -> None:
        """Allocate the tensors. `per_token_scales` says whether the keys, and the values, have fp8 scale tensors."""
        batch_size = len(lengths)
        self.lengths = lengths
        self.failed = torch.zeros_like(lengths, dtype=torch.bool)
        self.norm_floor = torch.zeros(1, dtype=torch.float32, device=lengths.device)
        self.arrival_counters = lengths.new_zeros(count_arrival_counters(batch_size))
        self.trees = lengths.new_full((batch_size, 2), -1)
        self.shared_lengths = torch.zeros_like(lengths) if allocates_pages else None
        self._allocate_buffers(key_shape, value_dim, dtype, per_token_scales)
        # `refresh_norms` enables pruning again, but `keys_exposed` stays True.
        self.keys_exposed = self._is_pruning_disabled = False
        self._lock = threading.RLock()

    def get_lock(self) -> contextlib.AbstractContextManager[object]:
        """Return the lock that orders the cache's operations. Traced code needs none: it allocates no pages."""
        return contextlib.nullcontext() if torch.compiler.is_compiling() else self._lock

    def _allocate_buffers(
        self, key_shape: tuple[int, ...], value_dim: int, dtype: torch.dtype, per_token_scales: tuple[bool, bool]
    ) -> None:
        """Allocate the keys, values, scales and norms, whose sizes depend on the capacity."""
        row_count, slot_count, head_count, _ = key_shape
        scale_shape, device = key_shape[:3], self.lengths.device
        keys = _allocate_head_major(key_shape, dtype, device)
        values = _allocate_head_major((*scale_shape, value_dim), dtype, device)
        key_scales, value_scales = (
            _allocate_head_major(scale_shape, torch.float32, device).fill_(1) if has_scales else None
            for has_scales in per_token_scales
        )
        block_count = -(-slot_count // KEY_NORM_BLOCK)
        norm_shape, norm_strides = (row_count, block_count, head_count), (block_count, 1, row_count * block_count)
        key_norms = torch.empty_strided(norm_shape, norm_strides, dtype=torch.float32, device=device).fill_(math.inf)
        # Assigned last, so that an out-of-memory error changes nothing.
        self.keys, self.values, self.key_norms = keys, values, key_norms
        self.key_scales, self.value_scales = key_scales, value_scales
        self._has_external_keys = False
        self._rebuild_tensor_group()

    def _rebuild_tensor_group(self) -> None:
        """Update `tensors` and the layout key after a tensor was replaced."""
        self.tensors: CacheTensors[Tensor] = CacheTensors._make(getattr(self, name) for name in CacheTensors._fields)
        self._layout_id = next(_layout_ids)

    def replace_tensor(self, name: str, tensor: Tensor) -> None:
        """Replace the field `name` of `CacheTensors` with `tensor`, without validation or a copy."""
        if name == "keys" and tensor is not self.keys and not torch.compiler.is_compiling():
            self._has_external_keys = not tensor.untyped_storage().resizable()
        setattr(self, name, tensor)
        self._rebuild_tensor_group()

    def get_layout_key(self) -> Hashable:
        """Return a cache key for the tensors' layouts, which is cheaper to read than their shapes and strides.

        It includes the pointers, since an assignment to `.data` changes a layout without `replace_tensor`.
        """
        if torch.compiler.is_compiling():
            return None
        return self._layout_id, self.keys.data_ptr(), self.values.data_ptr(), self.lengths.data_ptr()

    def _get_per_slot_tensors(self) -> list[Tensor]:
        return [x for x in (self.keys, self.values, self.key_scales, self.value_scales) if x is not None]

    def mark_keys_exposed(self) -> None:
        """Disable tile pruning, as if the keys were written: a write through `.data` or by a kernel is undetectable."""
        self.keys_exposed = True
        is_captured = not torch.compiler.is_compiling() and is_capturing(self.lengths.device)
        if is_captured or not self._is_pruning_disabled:
            self.key_norms.fill_(math.inf)
            self.norm_floor.fill_(math.inf)
            self._is_fill_pending = is_captured
            self._is_pruning_disabled |= not is_captured

    def run_pending_fill(self) -> None:
        """Execute the fills of `mark_keys_exposed` that a CUDA graph capture only recorded."""
        if self._is_fill_pending:
            self.mark_keys_exposed()

    @torch.inference_mode(False)
    def _has_alias(self, name: str) -> bool:
        """Return True if anything but this object refers to the tensor `name` or to its memory."""
        if getattr(self, name) is None:
            return False
        # Callers get the tensor object itself, so its reference here is dropped to see whether another remains.
        weak_reference = weakref.ref(getattr(self, name))
        setattr(self, name, getattr(self, name).detach())
        self.tensors = self.tensors._replace(**{name: getattr(self, name)})
        if (original := weak_reference()) is not None:
            setattr(self, name, original)
            self.tensors = self.tensors._replace(**{name: original})
            return True
        return is_storage_shared(getattr(self, name))

    def find_pruning_blocker(self) -> str | None:
        """Return the reason why the keys could be written without a call of `mark_keys_exposed`, or None."""
        if not self.keys_exposed:
            return None
        if is_capturing(self.lengths.device):
            return "a replay of the CUDA graph that is being captured cannot check for aliases of cache.keys"
        if self._has_external_keys:
            return "cache.keys was assigned memory that another library may own; assign a clone of it"
        for name in ("keys", "key_scales"):
            if self._has_alias(name):
                gc.collect()  # The alias may be in an unreachable cycle, as tracebacks and Triton's interpreter leave.
            if self._has_alias(name):
                return f"cache.{name} or an alias of it is still referenced; delete it and call refresh_norms() again"
        return None

    def refresh_norms(self) -> None:
        """Recompute `key_norms` and enable tile pruning, without checking for aliases."""
        _measure_key_norms(self.keys, self.key_scales, self.key_norms)
        self.norm_floor.zero_()
        self._is_pruning_disabled = self._is_fill_pending = False

    def _get_unused_slots(self, block_table: Tensor | None) -> Tensor:
        """Return bool [rows, slots], True for each slot that is within no sequence's length."""
        (row_count, slot_count), device = self.keys.shape[:2], self.lengths.device
        used_counts = self.lengths.long()
        if block_table is not None:
            # A page uses as many slots as the longest sequence that refers to it.
            entry_starts = slot_count * torch.arange(block_table.shape[1], device=device)
            is_valid_page = (block_table >= 0) & (block_table < row_count)
            used_counts_by_entry = (used_counts[:, None] - entry_starts).where(is_valid_page, 0)
            pages = block_table.long().clamp(0, row_count - 1)
            used_counts = used_counts.new_zeros(row_count).scatter_reduce(
                0, pages.flatten(), used_counts_by_entry.flatten(), "amax"
            )
        return torch.arange(slot_count, device=device) >= used_counts[:, None]

    @torch.inference_mode(False)
    def export_state(self, block_table: Tensor | None) -> State:
        """Return the tensors with their slots outside the lengths as in a new cache. `self` is not modified."""
        state: State = {
            "keys": self.keys,
            "values": self.values,
            "key_scales": self.key_scales,
            "value_scales": self.value_scales,
            "key_norms": self.key_norms,
            "lengths": self.lengths,
            "failed": self.failed,
            "speculative_ranges": self.trees,
            "keys_exposed": self.keys_exposed,
            "tile_pruning_disabled": self._is_pruning_disabled,
        }
        if not self.keys.is_meta:
            self._clear_stale_tokens(state, self._get_unused_slots(block_table))
        # `pickle.loads` cannot read an fp8 tensor.
        return state | {"keys": view_fp8_as_uint8(state["keys"]), "values": view_fp8_as_uint8(state["values"])}

    def _clear_stale_tokens(self, state: State, is_unused: Tensor) -> None:
        for name, fill_value in (("keys", 0), ("values", 0), ("key_scales", 1), ("value_scales", 1)):
            if state[name] is not None:
                state[name] = _clear_unused_slots(state[name], is_unused, fill_value)
        if state["keys"] is not self.keys and not self._is_pruning_disabled:
            state["key_norms"] = torch.empty_like(self.key_norms)
            _measure_key_norms(state["keys"], state["key_scales"], state["key_norms"])

    def import_state(self, state: State) -> None:
        """Adopt the tensors of `state`, so that caches which were pickled with shared `lengths` still share them."""
        state = {name: _clone_if_inference(value) for name, value in state.items()}
        if self.keys.dtype == FP8:
            state |= {name: state[name].view(FP8).detach() for name in ("keys", "values")}
        self.lengths = state["lengths"]
        if state["key_norms"] is None:  # The state has only the tokens, in any memory layout.
            self.keys.copy_(state["keys"])
            self.values.copy_(state["values"])
            self.refresh_norms()
        else:
            self.keys, self.values, self.key_norms = state["keys"], state["values"], state["key_norms"]
            self.key_scales, self.value_scales = state["key_scales"], state["value_scales"]
            self.failed, self.trees = state["failed"], state["speculative_ranges"]
        self._rebuild_tensor_group()
        if state["tile_pruning_disabled"]:
            self.mark_keys_exposed()
        self.keys_exposed = state["keys_exposed"]

    def copy_rows(self, source_rows: Tensor, target_rows: Tensor, slot_count: int) -> None:
        """Copy the first `slot_count` slots of `source_rows` to `target_rows`, with their scales and norms."""
        for x in self._get_per_slot_tensors():
            view_fp8_as_uint8(x)[target_rows, :slot_count] = view_fp8_as_uint8(x)[source_rows, :slot_count]
        block_count = -(-slot_count // KEY_NORM_BLOCK)
        self.key_norms[target_rows, :block_count] = self.key_norms[source_rows, :block_count]

    def grow_capacity(self, slot_count: int) -> None:
        """Reallocate the buffers with `slot_count` slots in each row, and copy their contents."""
        old_buffers = *self._get_per_slot_tensors(), self.key_norms
        row_count, _, head_count, head_dim = self.keys.shape
        key_shape = row_count, slot_count, head_count, head_dim
        per_token_scales = self.key_scales is not None, self.value_scales is not None
        self._allocate_buffers(key_shape, self.values.shape[3], self.keys.dtype, per_token_scales)
        new_buffers = *self._get_per_slot_tensors(), self.key_norms
        for old_buffer, new_buffer in zip(old_buffers, new_buffers, strict=True):
            new_buffer[:, : old_buffer.shape[1]] = old_buffer

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        self.run_pending_fill()
        result = memo[id(self)] = object.__new__(type(self))
        with torch.inference_mode(False):
            for name, value in vars(self).items():
                if value is not self._lock and value is not self.tensors:
                    vars(result)[name] = _clone_if_inference(copy.deepcopy(value, memo))
        result._lock = threading.RLock()
        result._has_external_keys = False
        result._rebuild_tensor_group()
        return result
