"""Detects what a CUDA graph would omit or fail to capture. This runs first: a failed capture can corrupt a stream."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from flashpos.core import torch_private
from flashpos.hf.patching.attribute_edits import is_library_function
from flashpos.hf.patching.layer_forward import AttentionForward, RotaryForward
from flashpos.hf.patching.replaced_code import get_replaced_rotary_function, reject_replaced_attention
from flashpos.hf.transformers_private import has_accelerate_hook, is_output_capturing_hook

# Packages whose modules keep no Python state between calls, so a replay can skip their `forward`.
_STATELESS_PACKAGES = "transformers", "torch", "kernels", "peft", "liger_kernel"


class NotCapturableError(Exception):
    """The step must run eagerly. The message is what `why_uncaptured` returns."""


class OtherThreadActiveError(NotCapturableError):
    """Another thread prevents a capture now, but a later generate() call may capture."""


def check_modules_capturable(decoder: Module, device: torch.device) -> None:
    """Raise NotCapturableError if a replay would not reproduce the behaviour of one of the decoder's modules."""
    if torch_private.has_global_forward_hooks():
        raise NotCapturableError("a global forward hook is registered")
    for name, module in decoder.named_modules(prefix=type(decoder).__name__):
        if reason := _find_uncapturable_reason(module, module is decoder, device):
            raise NotCapturableError(f"{name} {reason}")


def _find_uncapturable_reason(module: Module, is_decoder: bool, device: torch.device) -> str | None:
    instance_forward = vars(module).get("forward")
    if module.training:
        return "is in training mode"
    if has_accelerate_hook(module):
        return "has an accelerate hook, which offloads or moves tensors"
    if not all(map(is_output_capturing_hook, torch_private.get_forward_hooks(module))):
        return "has a forward hook"
    if torch_private.is_compiled(module):
        return "is compiled"
    if isinstance(instance_forward, AttentionForward):
        reject_replaced_attention(module)
        if get_replaced_rotary_function(module) is not None:
            return "has a replaced apply_rotary_pos_emb"
    elif instance_forward is not None and not is_decoder and not isinstance(instance_forward, RotaryForward):
        if getattr(instance_forward, "__func__", None) is not type(module).forward:
            return "has a replaced forward"
    if not is_library_function(type(module).forward, _STATELESS_PACKAGES):
        return f"has a forward that is not from one of {', '.join(_STATELESS_PACKAGES)}"
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor.device != device:
            return f"has a tensor on {tensor.device}, but the step runs on {device}"
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            return f"has a tensor subclass, {type(tensor).__name__}"
    return None


class CaptureCheckMode(torch_private.DispatchMode):
    """A dispatch mode that raises NotCapturableError at the first operator that a graph could not replay."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    def __torch_dispatch__(
        self, operator: Any, types: object, args: tuple[object, ...] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        inputs = torch_private.collect_tensors((args, kwargs))
        has_data_dependent_shape = torch.Tag.dynamic_output_shape in operator.tags
        if operator is torch.ops.aten.index.Tensor:  # It has that tag, which applies only to boolean indices.
            has_data_dependent_shape = any(index.dtype in (torch.bool, torch.uint8) for index in inputs[1:])
        if has_data_dependent_shape or torch.Tag.data_dependent_output in operator.tags:
            raise NotCapturableError(f"the step reads a value back from the device, in {operator}")
        # In inference mode, `dropout` is dispatched without decomposition, even with train=False.
        is_disabled_dropout = operator is torch.ops.aten.dropout.default and not args[2]
        if torch.Tag.nondeterministic_seeded in operator.tags and not is_disabled_dropout:
            raise NotCapturableError(f"the step draws random numbers, in {operator}")
        outputs = operator(*args, **(kwargs or {}))
        for tensor in (*inputs, *torch_private.collect_tensors(outputs)):
            if tensor.device != self.device:
                raise NotCapturableError(f"the step uses a tensor on {tensor.device}, in {operator}")
        return outputs
