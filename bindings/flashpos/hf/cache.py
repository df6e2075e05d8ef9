"""`hf.Cache`: a transformers `DynamicCache` whose layers append in place to preallocated `KVCache`s."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from flashpos.cache.kv_cache import KVCache
from flashpos.core import validation
from flashpos.core.pickling import SerializableObject, State, get_extra_attributes
from flashpos.functional.cached import append_to_cache, cached_attention
from flashpos.hf.cuda_graphs import capture
from flashpos.hf.host_sync import get_precomputed_values, is_host_readable, is_user_capturing
from flashpos.hf.transformers_private import PREPARE_CACHE_METHOD

# The minimum number of slots by which a full layer grows. A sliding-window layer also keeps this many tokens outside
# its window, so that `crop` can remove as many.
MIN_FREE_SLOTS = 256


class CacheLayer(SerializableObject, CacheLayerMixin, stored_name="hf.cache_layer"):
    """One layer of `Cache`. It allocates its `KVCache` at the first append, grows, and evicts outside a sliding window.

    A store's addresses never change, since CUDA graphs capture them. To grow, the layer allocates a new store. To
    evict, it moves the remaining tokens to the front of the current one if it can.

    Attributes:
        store: The layer's `flashpos.KVCache`. None before the first append, and from an assignment to `keys` or
            `values` until the next step.
        num_cached_tokens: The host's copy of `store.lengths`. The kernels read the lengths on the device.
        num_dropped_tokens: The number of tokens that were evicted from the start of each sequence.
        window_left: The left size of the layer's sliding window, or None.
    """

    # Masks span evicted tokens too, so that they do not depend on when eviction happens.
    is_sliding = False
    is_croppable = True
    supports_early_init = False

    device: torch.device | None = None
    dtype: torch.dtype | None = None
    num_cached_tokens: int
    num_dropped_tokens: int
    window_left: int | None
    # The user's assignments to `keys` and `values`. They arrive separately, so the next step copies them to a store.
    assigned_tensors: dict[str, Tensor | None] | None = None
    # Whether the user may hold views of the store. transformers' caches never overwrite a tensor that they returned.
    views_exposed = False
    # Whether a user's CUDA graph has captured a step since the last reset, and every store that such a graph uses.
    is_captured = False
    captured_stores: tuple[KVCache, ...] = ()
    # The `failed` tensor of the previous store. The next store shares it, since a graph can still set it.
    inherited_failed: Tensor | None = None
    # transformers' flag: while it is set, `crop` can remove every token after the first `committed_length`.
    record_past = False
    committed_length = 0
    reserve = 0

    def __init__(self, expected_length: int | None = None, reserve: int = 0, *, record_past: bool = False) -> None:
        # The base class's constructor only sets attributes that are properties here, so it is not called.
        self.expected_length, self.reserve, self.record_past = expected_length, reserve, record_past
        self.store: KVCache | Any = None  # Most methods run only once it is allocated.
        self.reset()

    def _export_state(self) -> State:
        self._sync_length_from_device()
        return {
            "expected_length": self.expected_length,
            "reserve": self.reserve,
            "record_past": self.record_past,
            "committed_length": self.committed_length,
            "kv_cache": self.store,
            "num_cached_tokens": self.num_cached_tokens,
            "num_dropped_tokens": self.num_dropped_tokens,
            "window_left": self.window_left,
            "assigned_tensors": self.assigned_tensors,
            "views_exposed": self.views_exposed,
            "captured": self.is_captured,
            "inherited_failed": self.inherited_failed,
        }

    def _import_state(self, state: State) -> None:
        CacheLayer.__init__(self, state["expected_length"], state["reserve"], record_past=state["record_past"])
        self.store = state["kv_cache"]
        self.num_cached_tokens, self.num_dropped_tokens = state["num_cached_tokens"], state["num_dropped_tokens"]
        self.committed_length, self.window_left = state["committed_length"], state["window_left"]
        self.assigned_tensors, self.views_exposed = state["assigned_tensors"], state["views_exposed"]
        self.is_captured, self.inherited_failed = state["captured"], state["inherited_failed"]
        if self.store is not None:
            self.device, self.dtype = self.store.device, self.store.dtype

    # transformers' interface for a cache layer.

    def reset(self) -> None:
        """Remove all tokens and release the store."""
        self._release_store()
        self.num_dropped_tokens, self.committed_length, self.assigned_tensors = 0, 0, None
        self.is_captured, self.inherited_failed = False, None
        self.window_left = None

    def activate_past_recording(self, **kwargs: object) -> None:
        """Keep every token that is appended from now on until the next `crop`, even outside the sliding window."""
        if not self.record_past:
            self.record_past, self.committed_length = True, self.get_seq_length()

    @property
    def is_initialized(self) -> bool:
        """Whether the layer has a store or assigned tokens. Setting it to False resets the layer."""
        return self.store is not None or self.num_cached_tokens > 0

    @is_initialized.setter
    def is_initialized(self, value: bool) -> None:
        if not value:
            self.reset()

    @property
    def keys(self) -> Tensor | None:
        """A writable view of the cached keys, [batch, kv_heads, num_cached_tokens, head_dim], or None if unallocated.

        Reading it disables ALiBi tile pruning in this layer until `store.refresh_norms()`. Assigning to it
        replaces the cached keys, and the next step raises ValueError unless `values` has a matching shape.
        """
        return self._expose_view("keys")

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        self._assign_tensor("keys", keys)

    @property
    def values(self) -> Tensor | None:
        """A writable view of the cached values, [batch, kv_heads, num_cached_tokens, value_dim], or None."""
        return self._expose_view("values")

    @values.setter
    def values(self, values: Tensor | None) -> None:
        self._assign_tensor("values", values)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor | None, Tensor | None]:
        """Append [batch, kv_heads, seq, head_dim] tensors, and return `keys` and `values`. For unpatched models."""
        if self.num_dropped_tokens:
            raise ValueError(
                f"the cache has evicted {self.num_dropped_tokens} tokens outside its sliding window, so only a patched "
                "model can continue from it"
            )
        if is_user_capturing(key_states.device):
            raise ValueError("capturing a step on flashpos.hf.Cache in a CUDA graph requires a patched model")
        self.append_kv(key_states.transpose(1, 2), value_states.transpose(1, 2))
        return self.keys, self.values

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Allocate a store for tensors of this shape, dtype and device, without appending them."""
        self._prepare_append(key_states.transpose(1, 2), value_states.transpose(1, 2), None)

    def get_seq_length(self) -> int:
        """Return the sequence length, including evicted tokens. After a user's graph capture, it reads the device."""
        self._sync_length_from_device()
        return self.num_dropped_tokens + self.num_cached_tokens

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Return the mask's key length and key offset for a step with `query_length` new tokens."""
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        """Return -1, transformers' value for a cache without a length limit."""
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` tokens. A positive value means what it does in `DynamicLayer.crop`.

        Raises:
            ValueError: The sliding window would then include evicted tokens.
        """
        self._apply_external_changes()
        if tokens_to_remove > 0:
            tokens_to_remove = _compute_cropped_length(self.get_seq_length(), tokens_to_remove) - self.get_seq_length()
        num_remaining = max(self.num_cached_tokens + int(tokens_to_remove), 0)
        if self.num_dropped_tokens and self.window_left is not None and num_remaining < self.window_left:
            raise ValueError(
                f"crop can remove at most {self.num_cached_tokens - self.window_left} tokens, since older ones have "
                f"left the sliding window and were evicted, got tokens_to_remove={tokens_to_remove}"
            )
        if num_remaining != self.num_cached_tokens:
            if self.views_exposed:
                self._reallocate_with(lambda x: x[:, :num_remaining])
            else:
                self.store.truncate(num_remaining)
                self.num_cached_tokens = num_remaining
        self.committed_length = self.num_dropped_tokens + num_remaining

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Replace sequence i with sequence `beam_idx[i]`, for beam search."""
        self._apply_external_changes()
        if self.store is None:
            return
        if self.views_exposed or len(beam_idx) != self.store.batch:
            self.batch_select_indices(beam_idx.to(self.store.device))
        else:
            self.store.reorder(beam_idx.to(self.store.device))

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeat each sequence `repeats` times along the batch dimension."""
        self._reallocate_with(lambda x: x.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep only the sequences at `indices`, in that order."""
        self._reallocate_with(lambda x: x[indices])

    # The interface for patched models. Tensors are [batch, seq, heads, head_dim].

    @torch.compiler.disable
    def get_num_kv_heads(self) -> int:
        """Return the number of KV heads in the store, or 0 if there is none."""
        self._apply_external_changes()
        return 0 if self.store is None else self.store.kv_heads

    @torch.compiler.disable  # Each change of the host's token counts would trigger a recompilation.
    def append_and_attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        key_mask: Tensor | None,
        window_left: int | None,
        **score_options: Any,
    ) -> Tensor:
        """Append k and v, and return the causal attention of q over the cache. `key_mask` spans evicted tokens too."""
        self._prepare_append(k, v, window_left)
        if precomputed := get_precomputed_values():
            key_mask = precomputed.key_masks.get(self.window_left)
        elif key_mask is not None and self.num_dropped_tokens:
            key_mask = key_mask[:, self.num_dropped_tokens :]
        v = self._fill_nan_if_failed(v)
        output = cached_attention(q, k, v, self.store, key_mask=key_mask, window=(window_left, None), **score_options)
        self._advance_length(k)
        return output

    @torch.compiler.disable
    def append_kv(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append k and v, and return views of all cached keys and values, which the caller must not modify.

        During a user's graph capture the views span the whole capacity, and the store's lengths give the valid part.
        """
        self._prepare_append(k, v, None)
        self._write_kv(k, self._fill_nan_if_failed(v))
        return self._get_cached_kv()

    def rollback_to_length(self, num_cached_tokens: int) -> None:
        """Undo a step by setting the length on both the host and the device, whichever of them it has advanced."""
        self.num_cached_tokens = num_cached_tokens
        self.store.storage.lengths.fill_(num_cached_tokens)

    def can_append_in_place(self, num_new_tokens: int) -> bool:
        """Return True if `ensure_capacity(num_new_tokens)` keeps the current store."""
        if not (num_evicted := self._count_tokens_to_evict(num_new_tokens)):
            return self.num_cached_tokens + num_new_tokens <= self.store.max_length
        num_remaining = self.num_cached_tokens - num_evicted
        min_capacity = num_remaining + max(num_new_tokens, MIN_FREE_SLOTS)
        max_capacity = 2 * (num_remaining + MIN_FREE_SLOTS)
        return min_capacity <= self.store.max_length <= max_capacity and not self.views_exposed and not self.is_captured

    def ensure_capacity(self, num_new_tokens: int) -> None:
        """Evict tokens outside the window, or allocate a new store, so that `num_new_tokens` more tokens fit."""
        is_in_place, num_evicted = self.can_append_in_place(num_new_tokens), self._count_tokens_to_evict(num_new_tokens)
        if is_in_place and not num_evicted:
            return
        self._reject_resize_during_capture()
        k, v = (x[:, num_evicted:] for x in self._get_cached_kv())
        self.num_dropped_tokens += num_evicted
        if is_in_place:
            k, v = k.clone(), v.clone()  # The source and the destination can overlap.
            self.num_cached_tokens = 0
            self.store.reset()
            self._write_kv(k, v)
        else:
            self._replace_store(k, v, num_new_tokens)

    # Changes from outside: views, assignments and replays of a user's CUDA graph.

    def _expose_view(self, name: str) -> Tensor | None:
        if self.store is None:
            return None if self.assigned_tensors is None else self.assigned_tensors[name]
        self._sync_length_from_device()
        self.views_exposed = True
        self.store.storage.keys_exposed = True
        return getattr(self.store, name)[:, : self.num_cached_tokens].transpose(1, 2)

    def _assign_tensor(self, name: str, tensor: Tensor | None) -> None:
        self.assigned_tensors = {"keys": self.keys, "values": self.values, name: tensor}
        keys = self.assigned_tensors["keys"]
        self._release_store()
        self.num_cached_tokens = 0 if keys is None or not keys.numel() else keys.shape[-2]

    def _sync_length_from_device(self) -> None:
        """Read the length back, since replays of a user's CUDA graph advance it only on the device."""
        if self.is_captured and self.store is not None and is_host_readable(lengths := self.store.storage.lengths):
            self.num_cached_tokens = int(lengths.max())

    def _apply_external_changes(self) -> None:
        """Account for graph replays, and copy assigned keys and values into a new store."""
        self._sync_length_from_device()
        if self.assigned_tensors is None:
            return
        k, v = self.assigned_tensors.values()
        if self.num_cached_tokens:
            if k is None or v is None or k.ndim != 4 or k.shape[:3] != v.shape[:3]:
                shapes = [None if x is None else list(x.shape) for x in (k, v)]
                raise ValueError(f"a layer's keys and values must both be [batch, heads, tokens, dim], got {shapes}")
            self._replace_store(k.transpose(1, 2), v.transpose(1, 2))
        self.assigned_tensors = None

    def _fill_nan_if_failed(self, v: Tensor) -> Tensor:
        """Propagate a failed replay, whose tokens are lost. Each query attends to its own token, so it outputs NaN."""
        return v.masked_fill(self.store.failed[:, None, None, None], torch.nan) if self.is_captured else v

    # Allocation and eviction.

    def _compute_capacity(self, num_tokens: int) -> int:
        # Geometric growth keeps the total copy cost linear. Doubling would waste gigabytes after a long prompt.
        capacity = _round_up_capacity(num_tokens + max(num_tokens // 4, MIN_FREE_SLOTS))
        if self.num_dropped_tokens:
            return capacity
        if num_tokens <= self.reserve:
            return self.reserve
        if self.expected_length is not None and num_tokens <= self.expected_length:
            return min(capacity, self.expected_length)
        return capacity

    def _count_tokens_to_evict(self, num_new_tokens: int) -> int:
        """Evict only if the store is full, or oversized after a long prompt, so that many steps amortize the copy."""
        seq_length = self.num_dropped_tokens + self.num_cached_tokens
        if self.window_left is None or seq_length + num_new_tokens <= self.reserve:
            return 0
        num_uncommitted = max(seq_length - self.committed_length, 0) if self.record_past else 0
        num_retained = self.window_left + MIN_FREE_SLOTS + num_uncommitted
        is_full = self.num_cached_tokens + num_new_tokens > self.store.max_length
        is_oversized = self.num_cached_tokens > 2 * num_retained and not self.is_captured
        return max(self.num_cached_tokens - num_retained, 0) if is_full or is_oversized else 0

    def _reject_resize_during_capture(self) -> None:
        if self.device is not None and is_user_capturing(self.device):
            raise ValueError(
                "the cache cannot allocate or evict during CUDA graph capture: create it with "
                "flashpos.hf.Cache(reserve=length), and run the prefill before the capture"
            )

    def _reallocate_with(self, select: Callable[[Tensor], Tensor]) -> None:
        """Replace the store with one that holds `select(keys)` and `select(values)`."""
        self._apply_external_changes()
        if self.store is not None:
            k, v = map(select, self._get_cached_kv())
            self._replace_store(k, v)

    def _get_cached_kv(self) -> tuple[Tensor, Tensor]:
        """Read through `storage`, since reading `store.keys` disables ALiBi tile pruning."""
        end = None if is_user_capturing(self.store.device) else self.num_cached_tokens
        return self.store.storage.keys[:, :end], self.store.storage.values[:, :end]

    def _release_store(self) -> None:
        if self.store in self.captured_stores:
            # A user's graph can still replay on this store, so it stays allocated. A length of -1 makes the output NaN.
            self.store.storage.lengths.fill_(-1)
        if self.is_captured and self.store is not None:
            self.inherited_failed = self.store.failed
        self.store, self.num_cached_tokens, self.views_exposed = None, 0, False

    def _replace_store(self, k: Tensor, v: Tensor, num_new_tokens: int = 0) -> None:
        """Allocate a store that holds k and v, with capacity for `num_new_tokens` more."""
        self._allocate_store(k, v, k.shape[1] + num_new_tokens)
        self._write_kv(k, v)

    def _allocate_store(self, k: Tensor, v: Tensor, num_tokens: int) -> None:
        batch_size, _, num_kv_heads, head_dim = k.shape
        self.device, self.dtype = k.device, k.dtype
        self._reject_resize_during_capture()
        capacity = self._compute_capacity(num_tokens)
        store = KVCache(
            batch_size, capacity, num_kv_heads, head_dim, dtype=k.dtype, device=k.device, value_dim=v.shape[-1]
        )
        self._release_store()
        self.store = store
        if (failed := self.inherited_failed) is not None:
            if (failed.shape, failed.device) == (store.failed.shape, store.device):
                store.storage.replace_tensor("failed", failed)
            else:  # All sequences have the same length, so they fail together.
                store.failed.copy_(failed.any())

    def _prepare_append(self, k: Tensor, v: Tensor, window_left: int | None) -> None:
        self._apply_external_changes()
        if window_left is not None or not self.num_dropped_tokens:
            self.window_left = window_left
        if self.store is None:
            self._allocate_store(k, v, k.shape[1])
            return
        if is_user_capturing(k.device):
            self.is_captured = True
            if self.store not in self.captured_stores:
                self.captured_stores = (*self.captured_stores, self.store)
            self.store.length_tracker.disable_tracking()
        self.ensure_capacity(k.shape[1])

    def _write_kv(self, k: Tensor, v: Tensor) -> None:
        append_to_cache(None, k, v, self.store)
        self._advance_length(k)

    def _advance_length(self, k: Tensor) -> None:
        if not is_user_capturing(k.device):  # A capture runs no kernel, so it appends nothing.
            self.num_cached_tokens += k.shape[1]


def _round_up_capacity(capacity: int) -> int:
    """Round up to one of 8 sizes per power of two, so that caches of similar length share a CUDA graph."""
    granularity = max(MIN_FREE_SLOTS, 1 << max(capacity.bit_length() - 4, 0))
    return -(-capacity // granularity) * granularity


def _compute_cropped_length(length: int, crop_argument: int) -> int:
    """Delegate to `DynamicLayer`: a positive argument is the new length in transformers 5.17, and an error later."""
    layer = DynamicLayer()
    layer.update(*torch.empty(2, 1, 1, length, 1, device="cpu"))
    layer.crop(crop_argument)
    return layer.get_seq_length()


class Cache(SerializableObject, transformers.DynamicCache, stored_name="hf.Cache"):
    """A `transformers.DynamicCache` whose layers are `flashpos.KVCache`s. It is for inference only.

    A patched model's generate() uses it unless `cache_implementation` or another cache is passed. Steps append in
    place. A full layer grows by about a quarter, and a sliding-window layer evicts old tokens. The first step sets the
    batch size, the head counts, the dtype and the device.

    The methods of `DynamicCache` apply, such as `crop`, `reset`, `reorder_cache` and `get_seq_length`. Each entry of
    `layers` has `keys` and `values` as [batch, kv_heads, tokens, head_dim], and its `KVCache` as `store`.

    Args:
        expected_length: A positive limit on the allocated capacity, in tokens, for as long as the sequences fit in it.
            Longer sequences still grow the cache.
        reserve: The capacity to allocate at the first step, in tokens. Up to that length the cache keeps its addresses
            and evicts nothing, which a CUDA graph of your own requires.

    Raises:
        TypeError: `expected_length` or `reserve` is not an integer.
        ValueError: `expected_length` is below 1, or `reserve` is negative.
    """

    def __init__(self, expected_length: int | None = None, *, reserve: int = 0) -> None:
        if expected_length is not None:
            validation.validate_integer("expected_length", expected_length)
        reserve = validation.validate_integer("reserve", reserve, minimum=0)
        create_layer = functools.partial(CacheLayer, expected_length, reserve)
        transformers.Cache.__init__(self, layer_class_to_replicate=create_layer)

    def _export_state(self) -> State:
        empty_layer = self.layer_class_to_replicate()
        return {
            "expected_length": empty_layer.expected_length,
            "reserve": empty_layer.reserve,
            "record_past": empty_layer.record_past,
            "layers": self.layers,
            "attributes": get_extra_attributes(self, Cache()),
        }

    def _import_state(self, state: State) -> None:
        Cache.__init__(self, state["expected_length"], reserve=state["reserve"])
        if state["record_past"]:
            self.activate_past_recording()
        self.layers: list[CacheLayer] = state["layers"]
        self.__dict__.update(state["attributes"])

    @property
    def is_initialized(self) -> bool:
        """Whether a step has filled every layer. The base class checks only layers with `supports_early_init`."""
        return bool(self.layers) and all(layer.is_initialized for layer in self.layers)

    def activate_past_recording(self, **kwargs: object) -> None:
        """Make sliding-window layers keep every token appended since the last `crop`, so the next can remove them all.

        Speculative decoding needs this. It also applies to layers that the first step has yet to create.

        Args:
            kwargs: Ignored. Accepted for compatibility with transformers.
        """
        self.layer_class_to_replicate: Callable[..., CacheLayer] = functools.partial(
            self.layer_class_to_replicate, record_past=True
        )
        for layer in self.layers:
            layer.activate_past_recording()

    def get_capture_capacity(self) -> int | None:
        """Return the maximum sequence length that replays can reach during a user's graph capture, and else None."""
        first_store = self.layers[0].store if self.layers else None
        if first_store is None or not is_user_capturing(first_store.device):
            return None
        return max(layer.num_dropped_tokens + layer.store.max_length for layer in self.layers)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        """Return the mask's key length and key offset. During a user's graph capture, the mask spans the capacity."""
        capacity = self.get_capture_capacity()
        return super().get_mask_sizes(query_length, layer_idx) if capacity is None else (capacity, 0)

    def compute_next_positions(self, num_tokens: int) -> Tensor:
        """Return the positions of the next tokens, int64 [batch, num_tokens], from the lengths on the device."""
        layer = self.layers[0]
        start = layer.num_dropped_tokens
        offsets = torch.arange(start, start + num_tokens, device=layer.store.device)
        return layer.store.storage.lengths[:, None] + offsets

    def get_layer(self, index: int) -> CacheLayer:
        """Return `layers[index]`, and create it and the layers before it if they do not exist."""
        while len(self.layers) <= index:
            self.layers.append(self.layer_class_to_replicate())
        return self.layers[index]


def get_cache_argument(kwargs: Mapping[str, object]) -> Any:
    """Return the cache of a `forward` call, or None. Its name differs between families and transformers versions."""
    for name in ("cache", "past_key_values", "layer_past"):
        if kwargs.get(name) is not None:
            return kwargs[name]
    return None


def get_cached_num_kv_heads(cache: transformers.Cache, layer_index: int) -> int:
    """Return the number of KV heads that a layer of any cache has allocated, or 0 if it is unallocated."""
    layer = cache.layers[layer_index] if layer_index < len(cache.layers) else None
    if isinstance(layer, CacheLayer):
        return layer.get_num_kv_heads()
    keys = getattr(layer, "keys", None)
    return keys.shape[1] if keys is not None and keys.ndim == 4 else 0


def prepare_cache(
    model: PreTrainedModel, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: object
) -> None:
    """Run generate()'s cache preparation, and replace its default `DynamicCache` in `model_kwargs` with a `Cache`."""
    user_kwargs = dict(model_kwargs)
    getattr(type(model), PREPARE_CACHE_METHOD)(model, generation_config, model_kwargs, *args)
    expected_length = generation_config.max_length
    if capture.CapturedGraph.supports_device(model.device):
        # Also with capture=False: the capacity determines the split-KV partition, and so the rounding of the results.
        expected_length = _round_up_capacity(expected_length)
    for name, value in model_kwargs.items():
        is_default_cache = type(value) is transformers.DynamicCache and value is not user_kwargs.get(name)
        if is_default_cache and generation_config.cache_implementation is None:
            model_kwargs[name] = cache = Cache(expected_length)
            if any(getattr(layer, "record_past", False) for layer in value.layers):  # An assistant model's cache.
                cache.activate_past_recording()
