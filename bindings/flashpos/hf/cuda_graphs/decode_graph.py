"""The CUDA graph of one decode step, with the static buffers that it uses: inputs, key masks and `KVCache`s."""

import contextlib
import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from flashpos.hf.attention.lazy_mask import MaskArguments
from flashpos.hf.cache import Cache
from flashpos.hf.cuda_graphs import capture
from flashpos.hf.cuda_graphs.capture_checks import CaptureCheckMode, NotCapturableError, OtherThreadActiveError
from flashpos.hf.cuda_graphs.static_inputs import DecodeGraphInputs
from flashpos.hf.cuda_graphs.thread_monitor import ThreadMonitor
from flashpos.hf.host_sync import PrecomputedValues, use_precomputed_values

# One is not enough: a value that the capture wrongly froze is still correct in the first replay.
NUM_VERIFIED_REPLAYS = 2


def compute_storage_key(cache: Cache) -> Hashable:
    """Return a key that is equal for caches whose layers have the same windows, store shapes and dtypes."""
    return tuple((layer.window_left, layer.store.storage.keys.shape, layer.store.dtype) for layer in cache.layers)


@contextlib.contextmanager
def rollback_on_exit(cache: Cache) -> Iterator[None]:
    """Restore every layer's length after the block, even if its step reached only some of the layers."""
    lengths = [layer.num_cached_tokens for layer in cache.layers]
    try:
        yield
    finally:
        for layer, length in zip(cache.layers, lengths, strict=True):
            layer.rollback_to_length(length)


@contextlib.contextmanager
def _disable_autocast_cache() -> Iterator[None]:
    """Make the graph cast the weights itself. autocast frees its cached casts on exit, and replays would read them."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


class DecodeGraph:
    """A captured decode step. It owns the stores of the cache that it was captured on, and later caches reuse them."""

    def __init__(self, decoder: PreTrainedModel, inputs: DecodeGraphInputs, cache: Cache, device: torch.device) -> None:
        self.input_key = inputs.compute_input_key(device)
        self.storage_key = compute_storage_key(cache)
        self.device = device
        self.stores = [layer.store for layer in cache.layers]
        self.num_unverified_replays = NUM_VERIFIED_REPLAYS
        self._allocate_static_buffers(inputs, cache)
        for store in self.stores:
            store.length_tracker.disable_tracking()
        self._copy_inputs(inputs, cache)

        kwargs: dict[str, object] = {**inputs.constants, **self._static_inputs, inputs.cache_name: cache}
        # The layers take their key masks from `PrecomputedValues`.
        kwargs["attention_mask"] = MaskArguments(None, None, None)
        with (
            use_precomputed_values(PrecomputedValues(inputs.ropes, self._static_key_masks)),
            _disable_autocast_cache(),
            ThreadMonitor() as monitor,
        ):
            run_step = functools.partial(type(decoder).forward, decoder, **kwargs)
            self._check_capturable(run_step, cache)
            with monitor.pause_other_threads():
                if monitor.has_seen_torch_call:
                    raise OtherThreadActiveError(
                        "no cached graph matches this step, and another thread may be using CUDA"
                    )
                self._graph = self._capture_step(run_step, cache)
        store_bytes = sum(x.nbytes for store in self.stores for x in store.storage.tensors if x is not None)
        self.num_bytes = self._graph.num_bytes + store_bytes

    def replay(self, inputs: DecodeGraphInputs, cache: Cache) -> Any:
        """Run one step on `cache`, which must be bound to this graph, and return the decoder's `ModelOutput`."""
        self._copy_inputs(inputs, cache)
        self._graph.replay()
        for layer in cache.layers:
            layer.num_cached_tokens += 1
        hidden_states_field, cache_field = self._output_fields
        return self._output_type(**{hidden_states_field: self._graph.result.clone(), cache_field: cache})

    def is_bound_to(self, cache: Cache) -> bool:
        """Return True if `cache` will append its next token to this graph's stores."""
        return len(cache.layers) == len(self.stores) and all(
            layer.store is store and layer.can_append_in_place(1)
            for layer, store in zip(cache.layers, self.stores, strict=True)
        )

    def attach_cache(self, cache: Cache) -> None:
        """Copy the contents of `cache` into this graph's stores, and make its layers use them."""
        for layer, store in zip(cache.layers, self.stores, strict=True):
            for destination, source in zip(store.storage.tensors, layer.store.storage.tensors, strict=True):
                if destination is not None and source is not None:
                    destination.copy_(source)
            layer.store, layer.views_exposed = store, False

    def detach_cache(self, cache: Cache) -> None:
        """Give `cache` copies of this graph's stores, which later generate() calls overwrite."""
        for layer, store in zip(cache.layers, self.stores, strict=False):
            if layer.store is store:
                layer.store = copy.deepcopy(store)

    def has_exposed_views(self) -> bool:
        """Return True if the user may hold views of the stores, in which case they must not be reused."""
        return any(store.storage.keys_exposed for store in self.stores)

    def _allocate_static_buffers(self, inputs: DecodeGraphInputs, cache: Cache) -> None:
        # Layers with the same window evict the same tokens, so they share one key mask.
        self._first_layer_by_window: dict[int | None, int] = {}
        for layer_index, layer in enumerate(cache.layers):
            self._first_layer_by_window.setdefault(layer.window_left, layer_index)
        layouts = {(layer.window_left, layer.num_dropped_tokens, layer.store.max_length) for layer in cache.layers}
        if len(layouts) > len(self._first_layer_by_window):
            raise NotCapturableError("cache layers with the same window differ in their capacity or evicted tokens")
        with torch.inference_mode(False):
            self._static_inputs = {
                name: torch.empty(x.shape, dtype=x.dtype, device=self.device) for name, x in inputs.tensors.items()
            }
            self._static_key_masks = {
                window_left: torch.ones(self.stores[index].storage.keys.shape[:2], dtype=torch.bool, device=self.device)
                for window_left, index in self._first_layer_by_window.items()
                if inputs.key_mask is not None
            }

    def _copy_inputs(self, inputs: DecodeGraphInputs, cache: Cache) -> None:
        for name, buffer in self._static_inputs.items():
            buffer.copy_(inputs.tensors[name])
        if inputs.key_mask is not None:
            for window_left, buffer in self._static_key_masks.items():
                layer = cache.layers[self._first_layer_by_window[window_left]]
                buffer[:, : layer.num_cached_tokens + 1].copy_(inputs.key_mask[:, layer.num_dropped_tokens :])

    def _check_capturable(self, run_step: Callable[[], object], cache: Cache) -> None:
        """Run the step eagerly twice: to check its operators and its output, and to detect synchronization."""
        with rollback_on_exit(cache), CaptureCheckMode(self.device):
            output = run_step()
        fields = dict(output) if isinstance(output, dict) else {}
        if len(fields) != 2 or next(reversed(fields.values())) is not cache:
            raise NotCapturableError("the step returns more than its last hidden state and the cache")
        self._output_type, self._output_fields = type(output), list(fields)
        with rollback_on_exit(cache):
            if capture.CapturedGraph.detect_synchronization(run_step):
                raise NotCapturableError("the step reads a value back from the device, inside an operator")

    def _capture_step(self, run_step: Callable[[], Any], cache: Cache) -> capture.CapturedGraph:
        with contextlib.suppress(torch.OutOfMemoryError), rollback_on_exit(cache):
            return capture.CapturedGraph(lambda: run_step()[0], self.device)
        # During a capture the allocator releases no cached block, and a large prefill leaves many.
        torch.cuda.empty_cache()
        with rollback_on_exit(cache):
            return capture.CapturedGraph(lambda: run_step()[0], self.device)


def are_outputs_close(replay_output: Tensor, eager_output: Tensor) -> bool:
    """Compare two runs of the same kernels. The tolerance allows only for the summation order of atomics."""
    eps = max(torch.finfo(eager_output.dtype).eps, 2**-18)
    tolerance = 2 * eps * (eager_output.abs() + eager_output.abs().mean())
    return bool(((replay_output - eager_output).abs() <= tolerance).all())
