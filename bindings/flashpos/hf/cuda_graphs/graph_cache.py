"""The LRU cache of decode graphs that one model keeps between generate() calls."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

from flashpos.core.pickling import Serializable, State
from flashpos.hf.cuda_graphs import capture
from flashpos.hf.cuda_graphs.decode_graph import DecodeGraph

MAX_GRAPHS = 8
# The limit on the memory of a model's cached graphs, as a fraction of the GPU's.
MAX_MEMORY_FRACTION = 0.1


class ModelState(NamedTuple):
    """One version of a model, as `ModelGuard` identifies it. Cached graphs are valid for a single version."""

    fingerprint: list[object]
    # By input key, the reason why a step could not be captured, so that later calls do not retry it.
    capture_failures: dict[Hashable, str]


class GraphCache(Serializable, stored_name="hf.graph_cache"):
    """A generate() call removes a graph while it uses it, so two threads never share one."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.why_uncaptured: str | None = "generate() has not been called"
        self._lock = threading.RLock()
        self.clear()

    def _export_state(self) -> State:
        """Omit the graphs, since the tensors of a copied or unpickled model have other addresses."""
        return {"capture": self.enabled}

    def _import_state(self, state: State) -> None:
        GraphCache.__init__(self, state["capture"])

    def clear(self) -> None:
        with self._lock:
            self.graphs: list[DecodeGraph] = []  # The least recently used comes first.
            self._model_state: ModelState | None = None

    def update_model_state(self, fingerprint: list[object]) -> ModelState:
        """Return the state for `fingerprint`. If the model has changed, discard its graphs and recorded failures."""
        with self._lock:
            if self._model_state is None or fingerprint != self._model_state.fingerprint:
                self.clear()
                self._model_state = ModelState(fingerprint, {})
            return self._model_state

    def pop_graph(self, model_state: ModelState, input_key: Hashable, storage_key: Hashable) -> DecodeGraph | None:
        with self._lock:
            if model_state is not self._model_state:
                return None
            for graph in self.graphs:
                if (graph.input_key, graph.storage_key) == (input_key, storage_key):
                    self.graphs.remove(graph)
                    return graph
        return None

    def can_store_graph(self, model_state: ModelState, graph: DecodeGraph) -> bool:
        return model_state is self._model_state and graph.num_bytes <= _get_memory_limit(graph)

    def store_graph(self, model_state: ModelState, graph: DecodeGraph) -> None:
        """Add `graph`, and evict the least recently used graphs until both limits hold."""
        with self._lock:
            if not self.can_store_graph(model_state, graph):
                return
            self.graphs.append(graph)
            max_bytes = _get_memory_limit(graph)
            while len(self.graphs) > MAX_GRAPHS or sum(cached.num_bytes for cached in self.graphs) > max_bytes:
                del self.graphs[0]


def _get_memory_limit(graph: DecodeGraph) -> float:
    return MAX_MEMORY_FRACTION * capture.CapturedGraph.get_total_memory(graph.device)
