"""Detects other threads that call PyTorch, and pauses them during a capture.

While any stream captures, a device synchronization in any thread fails and invalidates the capture.
"""

import contextlib
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any, Self

from flashpos.core.torch_private import skip_compilation

# The `sys.monitoring` tool ids that Python reserves for no debugger, profiler or optimizer.
_TOOL_IDS = 3, 4
# A thread with a frame in one of these is inside a call that may use the device.
_DEVICE_MODULES = "torch.cuda", "torch.accelerator", "torch.nn", "torch.autograd"
# A paused thread may hold a lock that the capture needs.
PAUSE_TIMEOUT_SECONDS = 5.0


class ThreadMonitor:
    """A context manager. While it is open, `has_seen_torch_call` tells whether another thread has called PyTorch.

    Threads that are blocked, or that run other code, do not count.
    """

    def __init__(self) -> None:
        self.has_seen_torch_call = False
        self._owner_thread_id = threading.get_ident()
        self._tool_id: int | None = None
        self._resume_event = threading.Event()
        self._resume_event.set()

    def __enter__(self) -> Self:
        other_frames = sys._current_frames()
        # A reference to this frame from its own locals would keep the callers' graph and cache alive in a cycle.
        del other_frames[self._owner_thread_id]
        if not other_frames:
            return self
        self._tool_id = next((tool_id for tool_id in _TOOL_IDS if sys.monitoring.get_tool(tool_id) is None), None)
        if self._tool_id is None:
            raise RuntimeError(f"other threads cannot be monitored, since sys.monitoring's ids {_TOOL_IDS} are in use")
        skip_compilation(ThreadMonitor._handle_call_event)
        sys.monitoring.use_tool_id(self._tool_id, "flashpos")
        sys.monitoring.register_callback(self._tool_id, sys.monitoring.events.CALL, self._handle_call_event)
        sys.monitoring.set_events(self._tool_id, sys.monitoring.events.CALL)
        self.has_seen_torch_call |= any(map(_is_inside_device_call, other_frames.values()))
        return self

    def __exit__(self, *_: object) -> None:
        if self._tool_id is not None:
            sys.monitoring.set_events(self._tool_id, sys.monitoring.events.NO_EVENTS)
            sys.monitoring.register_callback(self._tool_id, sys.monitoring.events.CALL, None)
            sys.monitoring.free_tool_id(self._tool_id)

    @contextlib.contextmanager
    def pause_other_threads(self) -> Iterator[None]:
        """Block any other thread that calls PyTorch until the block ends, or for `PAUSE_TIMEOUT_SECONDS`."""
        self._resume_event.clear()
        try:
            yield
        finally:
            self._resume_event.set()

    def _handle_call_event(self, code: types.CodeType, offset: int, function: Any, first_argument: object) -> None:
        if threading.get_ident() == self._owner_thread_id:
            return
        # Only types whose attributes can be read without running the caller's code.
        if type(function) is types.MethodType:
            function = function.__func__
        if type(function) is types.MethodDescriptorType:
            module_name = function.__objclass__.__module__
        elif type(function) in (types.FunctionType, types.BuiltinFunctionType):
            module_name = function.__module__ or type(getattr(function, "__self__", None)).__module__
        else:
            return
        if str(module_name).partition(".")[0] == "torch":
            self.has_seen_torch_call = True
            if not self._resume_event.wait(PAUSE_TIMEOUT_SECONDS):
                self._resume_event.set()


def _is_inside_device_call(top_frame: types.FrameType) -> bool:
    module_names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(top_frame))
    return any(name.startswith(_DEVICE_MODULES) for name in module_names)
