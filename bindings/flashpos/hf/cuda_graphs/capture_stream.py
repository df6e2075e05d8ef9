"""Private CUDA streams for graph capture, each with the memory pool that holds its cuBLAS workspace.

`torch.cuda.Stream()` returns one of 32 shared streams, so a capture on it could record another user's kernels.
"""

import collections
import contextlib
import ctypes
import functools
import warnings
from collections.abc import Iterator

import torch

# From cuda.h.
_CU_STREAM_NON_BLOCKING = 1
_CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1
_CU_STREAM_CAPTURE_STATUS_ACTIVE = 1

# Keyed by the stream that replays the graphs, which orders a new graph after the previous user of its pool. Streams are
# never destroyed: PyTorch's allocator keeps their handles.
_idle_streams: dict[torch.cuda.Stream, list["CaptureStream"]] = collections.defaultdict(list)


@functools.cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(function_name: str, *arguments: object) -> None:
    if status := getattr(_load_driver(), function_name)(*arguments):
        raise RuntimeError(f"{function_name} failed with CUDA error {status}")


def acquire_stream() -> "CaptureStream":
    """Return a stream of the current device that no live graph was captured on."""
    idle_streams = _idle_streams[torch.cuda.current_stream()]
    return idle_streams.pop() if idle_streams else CaptureStream()


class CaptureStream:
    """A stream that only captures, and serves one graph at a time.

    PyTorch allocates a stream's cuBLAS workspace at its first matrix product, so here inside a capture's pool. torch
    2.11 keeps it after that graph is destroyed, and Inductor may free it at any time. Each graph therefore takes over
    the pool of the previous one, which keeps the workspace's memory valid for as long as it can be replayed.
    """

    def __init__(self) -> None:
        self._replay_stream, self._handle = torch.cuda.current_stream(), ctypes.c_void_p()
        _call_driver("cuStreamCreate", ctypes.byref(self._handle), _CU_STREAM_NON_BLOCKING)
        self._stream = torch.cuda.ExternalStream(self._handle.value)
        self._pool_owner: torch.cuda.CUDAGraph | None = None
        self.pool_bytes = 0

    def release(self) -> None:
        _idle_streams[self._replay_stream].append(self)

    @contextlib.contextmanager
    def capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Capture the block's work in `graph`. After a failure, the generator and the allocator are usable."""
        pool = None if self._pool_owner is None else self._pool_owner.pool()
        with torch.cuda.stream(self._stream):
            with _use_cloned_generator_state(), torch.inference_mode(False):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                yield
                if not self._is_capture_active():
                    raise RuntimeError("a CUDA call that is not permitted during a capture invalidated it")
            except BaseException:
                self._abort_capture(graph)
                self._pool_owner = graph
                raise
            graph.capture_end()
            self._pool_owner = graph

    def _is_capture_active(self) -> bool:
        status = ctypes.c_int()
        _call_driver("cuStreamIsCapturing", self._handle, ctypes.byref(status))
        return status.value == _CU_STREAM_CAPTURE_STATUS_ACTIVE

    def _abort_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        """Restart with an empty capture and end that: on an invalidated one, `capture_end` skips its clean-up."""
        partial_graph = ctypes.c_void_p()
        if not _load_driver().cuStreamEndCapture(self._handle, ctypes.byref(partial_graph)):
            _call_driver("cuGraphDestroy", partial_graph)
        _call_driver("cuStreamBeginCapture_v2", self._handle, _CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()


@contextlib.contextmanager
def _use_cloned_generator_state() -> Iterator[None]:
    """Give the default generator a cloned state inside the block. A captured step draws no random numbers.

    On torch 2.11, `capture_begin` puts the generator's state in capture mode, where other threads cannot use it.
    """
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    original_state = generator.graphsafe_get_state()
    generator.graphsafe_set_state(generator.clone_state())
    try:
        yield
    finally:
        generator.graphsafe_set_state(original_state)
