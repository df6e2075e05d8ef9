"""Splits a decode step's arguments into graph inputs and constants.

They are validated outside the graph, where a failure is a Python exception instead of a device assert.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from flashpos.core.dispatch import get_autocast_dtype
from flashpos.core.torch_private import get_forward_hooks, is_dispatch_intercepted
from flashpos.hf.attention.lazy_mask import LazyMask, MaskArguments, does_alibi_skip_padding
from flashpos.hf.cache import Cache
from flashpos.hf.cuda_graphs import capture
from flashpos.hf.cuda_graphs.capture_checks import NotCapturableError
from flashpos.hf.host_sync import is_user_capturing
from flashpos.hf.patching.dynamic_rope import get_rotary_forward
from flashpos.hf.patching.layer_forward import describe_mask
from flashpos.hf.patching.replaced_code import get_replaced_rotary_function
from flashpos.hf.patching.rotary import RotaryInputs
from flashpos.schemes.rope import Rope
from flashpos_kernels.runtime import launch

_TENSOR_ARGUMENT_NAMES = "input_ids", "inputs_embeds", "position_ids"


class DecodeGraphInputs(NamedTuple):
    tensors: dict[str, Tensor]  # Copied into static buffers before each replay.
    constants: dict[str, bool | int | str | None]
    cache_name: str  # The name of the decoder's cache parameter.
    key_mask: Tensor | None  # bool [batch, cached, evicted and new tokens], or None without padding.
    ropes: dict[str | None, Rope | None]  # By layer type.

    def compute_input_key(self, device: torch.device) -> Hashable:
        """Return everything that a capture freezes of these inputs and of the calling thread's settings."""
        layouts = tuple((name, x.shape, x.dtype) for name, x in self.tensors.items())
        arguments = layouts, tuple(self.constants.items()), self.key_mask is None, tuple(self.ropes.values())
        autocast_dtype = get_autocast_dtype(next(iter(self.tensors.values())))
        stream_key = capture.CapturedGraph.get_stream_key(device)
        return arguments, autocast_dtype, launch.is_tf32_allowed(), launch.plan_generation, stream_key


def build_decode_graph_inputs(
    decoder: PreTrainedModel, kwargs: dict[str, Any], cache: Cache, device: torch.device
) -> DecodeGraphInputs:
    """Convert the result of `prepare_decoder_arguments`. Raise NotCapturableError if a graph cannot take it."""
    if torch.is_grad_enabled():
        raise NotCapturableError("the step runs with gradients enabled")
    if is_dispatch_intercepted():
        raise NotCapturableError("the step runs under a dispatch mode")
    if is_user_capturing(device):
        raise NotCapturableError("the step runs inside the caller's CUDA graph capture")
    tensors, constants, cache_name = {}, {}, ""
    for name, value in kwargs.items():
        if value is cache:
            cache_name = name
        elif name in _TENSOR_ARGUMENT_NAMES and isinstance(value, Tensor) and value.device == device:
            tensors[name] = value
        elif value is None or isinstance(value, (bool, int, str)):
            constants[name] = value
        elif name in _TENSOR_ARGUMENT_NAMES and isinstance(value, Tensor):
            raise NotCapturableError(f"{name} is on {value.device}, but the cache is on {device}")
        elif name != "attention_mask":
            raise NotCapturableError(f"the step's argument {name}, a {type(value).__name__}, cannot be a graph input")
    mask_shape = cache.layers[0].store.batch, cache.get_seq_length() + 1
    key_mask = _extract_key_mask(decoder, kwargs["attention_mask"], mask_shape)
    ropes = _resolve_ropes(decoder, tensors.get("position_ids"))
    return DecodeGraphInputs(tensors, constants, cache_name, key_mask, ropes)


def _extract_key_mask(
    decoder: PreTrainedModel, mask_arguments: MaskArguments | dict[str, LazyMask], expected_shape: tuple[int, int]
) -> Tensor | None:
    if isinstance(mask_arguments, dict):
        # One mask for each layer type, validated when it was built. All have the same key mask, over every token.
        mask_arguments = MaskArguments(next(iter(mask_arguments.values())), None, None)
    if mask_arguments.cu_seqlens is not None:
        raise NotCapturableError("the step has cu_seq_lens_q, which may start a new packed document")
    if mask_arguments.position_ids is not None and not mask_arguments.position_ids.all():
        raise NotCapturableError("the step's position_ids contain 0, which may start a new packed document")
    mask = mask_arguments.attention_mask
    if isinstance(mask, LazyMask):
        mask = mask.key_mask
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != expected_shape:
        raise NotCapturableError(
            f"attention_mask must be [batch, tokens] = {list(expected_shape)}, got {describe_mask(mask)}"
        )
    key_mask = mask.bool()
    if key_mask.all():
        return None
    if does_alibi_skip_padding(decoder.config) and (key_mask[:, :-1] > key_mask[:, 1:]).any():
        raise NotCapturableError("attention_mask has interior padding, which this model's ALiBi distances exclude")
    return key_mask


def _resolve_ropes(decoder: PreTrainedModel, positions: Tensor | None) -> dict[str | None, Rope | None]:
    """Call the rotary module at each step, so that an edit or LongRoPE's change of factors selects another graph."""
    rotary_forward = get_rotary_forward(decoder)
    if positions is None and hasattr(decoder, "rotary_emb"):
        raise NotCapturableError("the step has no position_ids, so the decoder would compute them on the host")
    if rotary_forward is None or positions is None:
        return {}
    ropes: dict[str | None, Rope | None] = dict.fromkeys(rotary_forward.ropes_by_layer_type)
    for layer_type in ropes:
        if (rotary_inputs := rotary_forward(positions, positions, layer_type)) is not None:
            if not isinstance(rotary_inputs, RotaryInputs) or not isinstance(rotary_inputs.rope, Rope):
                raise NotCapturableError(_explain_rotary_tables(decoder, positions))
            ropes[layer_type] = rotary_inputs.rope
    return ropes


def _explain_rotary_tables(decoder: PreTrainedModel, positions: Tensor) -> str:
    """Return the reason why the patched rotary module produced cos and sin tables instead of a `Rope`."""
    if positions.is_floating_point():
        return f"CUDA graph capture requires integer position_ids, got {positions.dtype}"
    if get_replaced_rotary_function(decoder.rotary_emb) is not None:
        return "apply_rotary_pos_emb has been replaced"
    if get_forward_hooks(decoder.rotary_emb):
        return "rotary_emb has a forward hook"
    return "rotary_emb has learned parameters, with requires_grad=True"
