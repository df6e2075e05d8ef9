"""CUDA graph capture and replay. Without a GPU, the tests replace `CapturedGraph` with a fake."""

import contextlib
import gc
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from flashpos.hf.cuda_graphs import capture_stream

_SYNC_WARNING = "called a synchronizing"


class CapturedGraph:
    """A CUDA graph of `step`. The capture runs no kernel. Each replay overwrites `result`, the output of `step`."""

    @staticmethod
    def supports_device(device: torch.device) -> bool:
        return device.type == "cuda"

    @staticmethod
    def get_total_memory(device: torch.device) -> int:
        return torch.cuda.get_device_properties(device).total_memory

    @staticmethod
    def get_stream_key(device: torch.device) -> Hashable:
        """Identify the current stream. Successive calls reuse a graph's buffers, so they must be on one stream."""
        return torch.cuda.current_stream(device).cuda_stream

    @staticmethod
    def detect_synchronization(step: Callable[[], object]) -> bool:
        """Run `step`, and return whether it synchronized with the device, as some operators do internally."""
        previous_mode, show_warning = torch.cuda.get_sync_debug_mode(), warnings.showwarning
        synchronizing_threads = set()

        def record_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
            if _SYNC_WARNING in str(message):
                synchronizing_threads.add(threading.get_ident())
            else:
                show_warning(message, *args, **kwargs)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", f".*{_SYNC_WARNING}")
            warnings.showwarning = record_warning
            # The mode applies to the whole process, so "error" would raise in other threads too.
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        return threading.get_ident() in synchronizing_threads

    def __init__(self, step: Callable[[], Any], device: torch.device) -> None:
        self._graph, self._device = torch.cuda.CUDAGraph(), device
        # Not `torch.cuda.graph`, which synchronizes the device and empties the allocator's cache.
        with torch.cuda.device(device), _disable_garbage_collection():
            stream, reserved_bytes = capture_stream.acquire_stream(), torch.cuda.memory_reserved()
            release_stream = weakref.finalize(self, stream.release)
            try:
                with stream.capture(self._graph):
                    self.result = step()
            except BaseException:
                release_stream()
                raise
            finally:
                stream.pool_bytes += max(torch.cuda.memory_reserved() - reserved_bytes, 0)
        self.num_bytes = stream.pool_bytes

    def replay(self) -> None:
        with torch.cuda.device(self._device):
            self._graph.replay()


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Keep the collector from destroying another CUDA graph, which would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
