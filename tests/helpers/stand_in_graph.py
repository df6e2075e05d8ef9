"""A fake CUDA graph for the CPU, which records a step's operators with their scalars and tensor addresses frozen.

As on a GPU, a capture modifies no tensor and fails on a device-to-host read, and a replay runs only the operators.
"""

import threading

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from flashpos.hf import host_sync
from flashpos.hf.cuda_graphs import capture

aten = torch.ops.aten
_HOST_READ_METHODS = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu
# `lift_fresh` is a host-to-device copy.
_SYNCHRONIZING_OPERATORS = aten._local_scalar_dense, aten.nonzero, aten.equal, aten.lift_fresh
_thread_state = threading.local()


class SynchronizationError(RuntimeError):
    """On a GPU, the operation would synchronize the host with the device."""


class _RejectHostReads(TorchFunctionMode):
    """Detects the reads that dispatch no operator for a CPU tensor."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in _HOST_READ_METHODS:
            raise SynchronizationError(function)
        return function(*args, **(kwargs or {}))


def _freeze_addresses(tree):
    """Return aliases that stay on the current memory, even if a tensor's `data` is reassigned."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach(), tree)


class _OperatorRecorder(TorchDispatchMode):
    """Runs and records each operator, and saves the previous contents of every tensor that it mutates."""

    def __init__(self):
        super().__init__()
        self.calls, self.undo_log = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        indices = args[1] if operator is aten.index.Tensor else ()
        has_boolean_index = any(index is not None and index.dtype == torch.bool for index in indices)
        if has_boolean_index or operator.overloadpacket in _SYNCHRONIZING_OPERATORS:
            raise SynchronizationError(operator)
        for position, parameter in enumerate(operator._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(parameter.name)
            if parameter.alias_info and parameter.alias_info.is_write and value is not None:
                self.undo_log.append((_freeze_addresses(value), value.clone()))
        frozen_args, frozen_kwargs = _freeze_addresses((args, kwargs))
        outputs = operator(*args, **kwargs)
        if not operator.is_view:
            self.calls.append((operator, frozen_args, frozen_kwargs, tree_leaves(_freeze_addresses(outputs))))
        return outputs


class FakeCapturedGraph:
    """Has the interface of `capture.CapturedGraph`."""

    supports_device = staticmethod(lambda device: True)
    get_total_memory = staticmethod(lambda device: 2**30)
    get_stream_key = staticmethod(lambda device: 0)
    num_bytes = 0

    @staticmethod
    def detect_synchronization(step):
        try:
            with _RejectHostReads(), _OperatorRecorder():
                step()
        except SynchronizationError:
            return True
        return False

    def __init__(self, step, device):
        recorder = _OperatorRecorder()
        _thread_state.is_capturing = True
        try:
            with _RejectHostReads(), recorder:
                self.result = step()
        finally:
            _thread_state.is_capturing = False
            with torch.inference_mode():
                for tensor, previous_contents in reversed(recorder.undo_log):
                    tensor.copy_(previous_contents)
        self.calls = recorder.calls

    @torch.inference_mode()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, static_outputs in self.calls:
                outputs = tree_leaves(operator(*args, **kwargs))
                for static_output, output in zip(static_outputs, outputs, strict=True):
                    if isinstance(static_output, torch.Tensor) and static_output.data_ptr() != output.data_ptr():
                        static_output.copy_(output)


def install_counting_graph(monkeypatch):
    """Install and return a graph class that counts captures and replays. On a GPU, it captures real CUDA graphs."""

    class CountingGraph(capture.CapturedGraph if torch.cuda.is_available() else FakeCapturedGraph):
        capture_count = replay_count = 0

        def __init__(self, step, device):
            CountingGraph.capture_count += 1
            super().__init__(step, device)

        def replay(self):
            CountingGraph.replay_count += 1
            super().replay()

    monkeypatch.setattr(capture, "CapturedGraph", CountingGraph)
    if not torch.cuda.is_available():
        monkeypatch.setattr(host_sync, "is_capturing", lambda device: getattr(_thread_state, "is_capturing", False))
    return CountingGraph
