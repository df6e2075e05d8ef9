"""Backend selection, the choice between PyTorch's dispatcher and the eager fast path, and the call cache's keys."""

import os
from collections.abc import Hashable

import torch
from torch import Tensor

from flashpos.core import torch_private
from flashpos.core.torch_private import is_plain_eager
from flashpos_kernels.runtime import launch
from flashpos_kernels.runtime.codegen import TensorGroups
from flashpos_kernels.runtime.triton_private import INTERPRETED

_PLAIN_TENSOR_TYPES = Tensor, torch.nn.Parameter


def uses_kernels(x: Tensor) -> bool:
    """Return True for a CUDA tensor, and for a CPU tensor if FLASHPOS_BACKEND=triton. False selects the CPU backend."""
    if not x.is_cuda:
        if not x.is_cpu:
            raise ValueError(f"tensors must be on a CUDA device or the CPU, got {x.device}")
        backend = os.environ.get("FLASHPOS_BACKEND")
        if not backend:
            return False
        if backend != "triton":
            raise ValueError(f"FLASHPOS_BACKEND must be 'triton' or unset, got {backend!r}")
    if INTERPRETED and x.dtype == torch.bfloat16:
        raise TypeError("Triton's interpreter does not support torch.bfloat16: use torch.float16 or torch.float32")
    return True


def needs_dispatcher(tensor_groups: TensorGroups) -> bool:
    """Return True if a tracer or a dispatch mode must see the op, or kernels cannot read a tensor's memory directly."""
    if torch.compiler.is_compiling():
        return True
    if torch_private.is_forward_ad_active():
        raise RuntimeError("flashpos has no forward-mode derivatives: use flashpos.reference")
    for group in tensor_groups:
        for x in group:
            if x is None:
                continue
            if torch_private.is_functorch_wrapped(x):
                raise RuntimeError("flashpos does not support torch.func (functorch): use flashpos.reference")
            if type(x) not in _PLAIN_TENSOR_TYPES or x.is_meta or x.is_neg() or torch_private.is_zero_tensor(x):
                return True
    return torch_private.is_dispatch_intercepted()


def collect_call_state(tensor_groups: TensorGroups, key_parts: list[Hashable]) -> list[Tensor] | None:
    """Append PyTorch's global state, and each tensor's presence and 16-byte alignment, to `key_parts`.

    Return the tensors that are not None. Return None if the call cannot be cached: under a tracer, a dispatch mode or
    a functional transform, or with a tensor subclass.
    """
    first_tensor, tensors = tensor_groups[0][0], []
    if first_tensor is None or not is_plain_eager():
        return None
    for group in tensor_groups:
        for x in group:
            if x is None:
                key_parts.append(None)
            elif type(x) in _PLAIN_TENSOR_TYPES:
                # The entry is 0 for a tensor with a null data pointer.
                key_parts.append((address := x.data_ptr()) and address % 16 + 1)
                tensors.append(x)
            else:
                return None
    uses_tf32 = first_tensor.dtype is torch.float32 and launch.is_tf32_allowed()
    backend = first_tensor.is_cuda or os.environ.get("FLASHPOS_BACKEND")
    key_parts += uses_tf32, backend, torch.is_grad_enabled(), launch.plan_generation, launch.disabled_kernels
    return tensors


def get_tensor_signature(tensors: list[Tensor]) -> tuple[Hashable, Hashable]:
    """Return the other cache keys: the tensors' types (dtype, device, rank, flags), and their shapes and strides."""
    tensor_types: list[Hashable] = []
    layouts: list[Hashable] = []
    for x in tensors:
        strides = x.stride()
        tensor_types += x.dtype, x.device, len(strides), x.requires_grad, x.is_neg()
        layouts += x.shape, strides
    return tuple(tensor_types), tuple(layouts)


def get_autocast_dtype(x: Tensor) -> torch.dtype | None:
    """Return the autocast dtype for the device of `x`, or None if autocast is disabled there."""
    device_type = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def is_capturing(device: torch.device) -> bool:
    """Return True if `device` is a GPU and the current stream is capturing a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
