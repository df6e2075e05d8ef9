"""The CUDA graph runner of one generate() call: it replays each decode step if that is safe, or runs it eagerly."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from flashpos.hf.cache import Cache, get_cache_argument
from flashpos.hf.cuda_graphs import capture
from flashpos.hf.cuda_graphs.capture_checks import NotCapturableError, OtherThreadActiveError, check_modules_capturable
from flashpos.hf.cuda_graphs.decode_graph import DecodeGraph, are_outputs_close, compute_storage_key, rollback_on_exit
from flashpos.hf.cuda_graphs.graph_cache import GraphCache, ModelState
from flashpos.hf.cuda_graphs.model_guard import ModelGuard
from flashpos.hf.cuda_graphs.static_inputs import DecodeGraphInputs, build_decode_graph_inputs

# Runs the step without a graph, and returns the decoder's `ModelOutput`.
type EagerStep = Callable[[], Any]

# A stack for each thread that is in generate(). A capture holds the lock, so that no generate() starts during it.
_runners_by_thread: dict[int, list["GraphRunner"]] = {}
_runners_lock = threading.RLock()


@contextlib.contextmanager
def activate_runner(decoder: PreTrainedModel, graph_cache: GraphCache) -> Iterator[None]:
    """Route this thread's decode steps of `decoder` through a new `GraphRunner` inside the block."""
    runner, thread_id = GraphRunner(decoder, graph_cache), threading.get_ident()
    with _runners_lock:
        _runners_by_thread.setdefault(thread_id, []).append(runner)
    try:
        yield
    finally:
        with _runners_lock:
            _runners_by_thread[thread_id].pop()
            if not _runners_by_thread[thread_id]:
                del _runners_by_thread[thread_id]
        runner.release_graph()
        graph_cache.why_uncaptured = runner.why_uncaptured


def get_active_runner(decoder: PreTrainedModel) -> "GraphRunner | None":
    runners = _runners_by_thread.get(threading.get_ident())
    return runners[-1] if runners and runners[-1].decoder is decoder else None


class GraphRunner:
    """Takes a graph from the model's `GraphCache` or captures one, verifies it, replays it, and returns it."""

    def __init__(self, decoder: PreTrainedModel, graph_cache: GraphCache) -> None:
        self.decoder, self.graph_cache = decoder, graph_cache
        self.why_uncaptured: str | None = "generate() ran no single-token decode step on a cache"
        self._graph: DecodeGraph | None = None
        self._model_guard: ModelGuard | None = None
        # The next two are valid while `_model_guard` is current. The reason applies only to this generate() call.
        self._model_state = ModelState([], {})
        self._failure_reason: str | None = None
        # A weak reference: a cache that generate() does not return is freed before `release_graph` would copy it.
        self._cache_ref: Callable[[], Cache | None] = lambda: None

    @torch.compiler.disable
    def run_step(self, kwargs: dict[str, Any], run_eager_step: EagerStep) -> object:
        """Run a decoder call with one new token per sequence and a cache."""
        cache = get_cache_argument(kwargs)
        if self._cache_ref() is None and isinstance(cache, Cache):
            self._cache_ref = weakref.ref(cache)
        if self._cache_ref() not in (None, cache) or not cache.get_seq_length():
            # A logits processor's call on another cache, as in classifier-free guidance, or a one-token prefill.
            return run_eager_step()
        try:
            return self._replay_step(kwargs, cache, run_eager_step)
        except NotCapturableError as error:
            self.why_uncaptured = str(error)
        return run_eager_step()

    def release_graph(self) -> None:
        """Return the graph to the graph cache if it can be reused. Otherwise the KV cache keeps the graph's stores."""
        graph, self._graph = self._graph, None
        cache = self._cache_ref()
        if graph is None or graph.has_exposed_views() or not self.graph_cache.can_store_graph(self._model_state, graph):
            return
        with contextlib.suppress(torch.OutOfMemoryError):
            if cache is not None:
                graph.detach_cache(cache)
            self.graph_cache.store_graph(self._model_state, graph)

    def _replay_step(self, kwargs: dict[str, Any], cache: Cache, run_eager_step: EagerStep) -> object:
        device = self._get_capture_device(cache)
        if self._failure_reason and self._model_guard is not None and self._model_guard.is_current():
            raise NotCapturableError(self._failure_reason)
        inputs = build_decode_graph_inputs(self.decoder, kwargs, cache, device)
        graph = self._graph
        if graph is not None and not (graph.is_bound_to(cache) and graph.input_key == inputs.compute_input_key(device)):
            graph = None  # Drop this reference too, so that an uncached graph is freed before the next capture.
            self.release_graph()
        for layer in cache.layers:
            layer.ensure_capacity(1)
        self.why_uncaptured = None

        if graph is not None and self._model_guard is not None and not graph.num_unverified_replays:
            # The fast path. Launch first, so that the guard check on the host overlaps with the replay on the device.
            output = graph.replay(inputs, cache)
            if self._model_guard.is_current():
                return output
            for layer in cache.layers:
                layer.rollback_to_length(layer.num_cached_tokens - 1)

        graph = self._get_or_capture_graph(inputs, cache, device)
        if graph.num_unverified_replays:
            return self._verify_replay(graph, inputs, cache, run_eager_step)
        return graph.replay(inputs, cache)

    def _get_capture_device(self, cache: transformers.Cache) -> torch.device:
        """Return the device of the cache. Raise NotCapturableError if steps on this cache cannot be captured."""
        if not self.graph_cache.enabled:
            raise NotCapturableError("the model was patched with capture=False")
        if not isinstance(cache, Cache):
            raise NotCapturableError(f"CUDA graph capture requires a flashpos.hf.Cache, got {type(cache).__name__}")
        devices = set()
        for layer in cache.layers:
            if layer.store is None:
                raise NotCapturableError(
                    f"cache layer {cache.layers.index(layer)} has no allocated store, as after an assignment to its "
                    "keys or values"
                )
            if layer.is_captured:
                raise NotCapturableError("the cache is in use by a CUDA graph that the caller captured")
            devices.add(layer.store.device)
        if len(devices) > 1:
            raise NotCapturableError(
                f"CUDA graph capture requires all cache layers on one device, got {sorted(map(str, devices))}"
            )
        if not capture.CapturedGraph.supports_device(device := devices.pop()):
            raise NotCapturableError(f"the model runs on {device}, so there is no CUDA device to capture on")
        return device

    def _get_or_capture_graph(self, inputs: DecodeGraphInputs, cache: Cache, device: torch.device) -> DecodeGraph:
        if self._model_guard is None or not self._model_guard.is_current():
            self._rebuild_model_guard(device)
        input_key = inputs.compute_input_key(device)
        if failure_reason := self._failure_reason or self._model_state.capture_failures.get(input_key):
            raise NotCapturableError(failure_reason)
        if self._graph is None:
            if cached_graph := self.graph_cache.pop_graph(self._model_state, input_key, compute_storage_key(cache)):
                cached_graph.attach_cache(cache)
            self._graph = cached_graph or self._capture_graph(inputs, cache, device)
        return self._graph

    def _rebuild_model_guard(self, device: torch.device) -> None:
        self._model_guard = None  # Releases the tensors that the previous guard keeps alive.
        model_guard = ModelGuard(self.decoder)
        model_state = self.graph_cache.update_model_state(model_guard.fingerprint)
        if model_state is not self._model_state:
            self._graph, self._model_state = None, model_state
        self._failure_reason = None
        try:
            check_modules_capturable(self.decoder, device)
        except NotCapturableError as error:
            self._failure_reason = str(error)
        self._model_guard = model_guard

    def _capture_graph(self, inputs: DecodeGraphInputs, cache: Cache, device: torch.device) -> DecodeGraph:
        """Capture the step. A transient failure is recorded for this generate() call, and any other for the model."""
        with _runners_lock:
            if len(_runners_by_thread) > 1:
                raise NotCapturableError("no cached graph matches this step, and another thread is in generate()")
            try:
                return DecodeGraph(self.decoder, inputs, cache, device)
            except torch.OutOfMemoryError as error:
                reason = self._failure_reason = f"there was not enough memory to capture the step: {error}"
            except OtherThreadActiveError as error:
                reason = self._failure_reason = str(error)
            except (NotCapturableError, RuntimeError) as error:
                reason = str(error) if isinstance(error, NotCapturableError) else f"the capture failed: {error}"
                self._model_state.capture_failures[inputs.compute_input_key(device)] = reason
        raise NotCapturableError(reason)

    def _verify_replay(
        self, graph: DecodeGraph, inputs: DecodeGraphInputs, cache: Cache, run_eager_step: EagerStep
    ) -> object:
        """Compare a replay with the eager step. That runs last, so a wrong graph affects neither output nor cache."""
        with rollback_on_exit(cache):
            replay_output = graph.replay(inputs, cache)
        eager_output = run_eager_step()
        if are_outputs_close(replay_output[0], eager_output[0]):
            graph.num_unverified_replays -= 1
        else:
            self._graph = None
            self.why_uncaptured = "a replay's output differed from the eager step's, so the graph was discarded"
            self._model_state.capture_failures[graph.input_key] = self.why_uncaptured
        return eager_output
