"""Device-to-host reads, and their substitutes under `torch.compile` and CUDA graph capture, which allow none."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flashpos.core.dispatch import is_capturing
from flashpos.core.torch_private import assert_on_device
from flashpos.schemes.rope import Rope

_thread_state = threading.local()


class PrecomputedValues(NamedTuple):
    """Values that the host computes before generate() captures a decode step, so that the step never synchronizes."""

    # By layer type.
    ropes: dict[str | None, Rope | None]
    # By left window size. Each mask spans all cache slots of a layer.
    key_masks: dict[int | None, Tensor]


@contextlib.contextmanager
def use_precomputed_values(values: PrecomputedValues) -> Iterator[None]:
    """Make `get_precomputed_values` return `values` on this thread, inside the `with` block."""
    _thread_state.precomputed = values
    try:
        yield
    finally:
        _thread_state.precomputed = None


def get_precomputed_values() -> PrecomputedValues | None:
    return None if torch.compiler.is_compiling() else getattr(_thread_state, "precomputed", None)


def is_user_capturing(device: torch.device) -> bool:
    """Return True during the user's own CUDA graph capture. No host code of flashpos runs when that graph replays."""
    return not torch.compiler.is_compiling() and is_capturing(device) and get_precomputed_values() is None


def is_host_readable(x: Tensor) -> bool:
    """Return False under `torch.compile`, during CUDA graph capture, and for a meta tensor."""
    return not (torch.compiler.is_compiling() or x.is_meta or is_capturing(x.device))


def raise_if(condition: Tensor, message: str) -> None:
    """Raise ValueError if the scalar `condition` is True. Use a device assert if it is not host-readable."""
    if not is_host_readable(condition):
        assert_on_device(~condition, message)
    elif condition:
        raise ValueError(message)


class DeviceConstant:
    """A constant tensor with a cached copy on each device. It is no buffer, which `model.to(bfloat16)` would round."""

    dtype = torch.float64

    def __init__(self, values: Tensor) -> None:
        self._values = values.tolist()
        self._by_device: dict[torch.device, Tensor] = {}

    def get_tensor(self, device: torch.device) -> Tensor:
        if device in self._by_device:
            return self._by_device[device]
        if torch.compiler.is_compiling():
            return torch.tensor(self._values, dtype=self.dtype, device=device)
        # Autograd cannot save a tensor that was created in inference mode.
        with torch.inference_mode(False):
            return self._by_device.setdefault(device, torch.tensor(self._values, dtype=self.dtype, device=device))
