"""Builds a `Rope` from the `inv_freq` and `attention_scaling` of transformers' rotary module.

Both are read at each call, so that edits to the module apply. `inv_freq` is rounded to the model's dtype, so where it
equals the config's frequencies up to that rounding, the exact ones are used.
"""

import copy
import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from flashpos.core.pickling import State
from flashpos.hf.config.readers import rope_from_config
from flashpos.hf.host_sync import DeviceConstant, get_precomputed_values, is_host_readable
from flashpos.hf.patching.architectures import ARCHITECTURES
from flashpos.hf.patching.attribute_edits import has_instance_forward, is_library_function, is_transformers_module
from flashpos.hf.patching.layer_forward import RotaryForward
from flashpos.hf.patching.replaced_code import get_replaced_rotary_function
from flashpos.hf.patching.rotary import PositionEmbeddings, build_rotary_inputs, build_tabulated_rotary_inputs
from flashpos.schemes.rope import Rope
from flashpos.schemes.scalings import DynamicNTK, Frequencies, LongRoPE

_SUPPORTED_CLASS_NAMES = {f"{architecture.class_prefix}RotaryEmbedding" for architecture in ARCHITECTURES.values()}
_DYNAMIC_SCALINGS = {"dynamic": DynamicNTK, "longrope": LongRoPE}
# transformers computes `inv_freq` in fp32.
_FP32_RELATIVE_ERROR = 4e-6
# The sequences of `model.to(dtype)` calls that may have rounded it since.
_CAST_SEQUENCES = ((), (torch.half,), (torch.bfloat16,), (torch.half, torch.bfloat16), (torch.bfloat16, torch.half))


@dataclass(frozen=True, eq=False)
class ModuleRotaryForward(RotaryForward, stored_name="hf.module_rotary_forward"):
    """A `RotaryForward` that follows the module's buffers. `ropes_by_layer_type` holds the ropes of its config."""

    module: Any  # The family's rotary module, whose buffer names depend on the layer types.
    rope_type: str | dict[str, str]
    rounding_bounds: dict[str | None, DeviceConstant]
    # Under "config", the config's RoPE fields when they were last read. A dict, since the dataclass is frozen.
    _last_read: dict[str, str] = field(default_factory=dict)

    def _export_state(self) -> State:
        return super()._export_state() | {"module": self.module, "rope_type": self.rope_type}

    def _import_state(self, state: State) -> None:
        ropes = state["ropes"]
        ModuleRotaryForward.__init__(self, ropes, state["module"], state["rope_type"], _build_rounding_bounds(ropes))

    def is_valid_for(self, module: Module) -> bool:
        """Return False for a shallow copy of the module, and after a change to its `rope_type` or its code."""
        return module is self.module and module.rope_type == self.rope_type and _is_supported_module(module)

    def __call__(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> PositionEmbeddings | None:
        if get_precomputed_values() is not None:
            return super().__call__(x, position_ids, layer_type)
        rope = self.ropes_by_layer_type[layer_type]
        assert rope is not None
        inv_freq = self._get_module_attribute("inv_freq", layer_type)
        amplitude = self._get_module_attribute("attention_scaling", layer_type)

        # Gradients need transformers' cos and sin. So do a forward hook and a replaced `apply_rotary_pos_emb`.
        inputs = inv_freq, amplitude, position_ids
        requires_grad = any(isinstance(value, Tensor) and value.requires_grad for value in inputs)
        if requires_grad or self.module._forward_hooks or get_replaced_rotary_function(self.module) is not None:
            return type(self.module).forward(self.module, x, position_ids, *([layer_type] if layer_type else []))
        if rope.depends_on_length:
            return self._build_dynamic_rotary_inputs(position_ids, layer_type)

        # Eager calls upload the bounds too, since a later CUDA graph capture cannot.
        rounding_bounds = self.rounding_bounds[layer_type].get_tensor(x.device)
        if is_host_readable(x) and not position_ids.is_floating_point():
            module_rope = _build_module_rope(rope, tuple(inv_freq.tolist()), float(amplitude))
            return build_rotary_inputs(module_rope, position_ids)
        frequencies = _undo_rounding(inv_freq.to(x.device), rounding_bounds)
        return build_tabulated_rotary_inputs(frequencies, amplitude, position_ids, rope.head_dim, "half")

    def get_rope_at_length(self, layer_type: str | None, length: int) -> Rope:
        """Build the rope from the buffer that transformers would use at `length`."""
        self._refresh_dynamic_ropes()
        rope = self.get_dynamic_ropes()[layer_type]
        assert isinstance(rope.scaling, (DynamicNTK, LongRoPE))
        exceeds_trained_length = length > rope.scaling.trained_length
        if isinstance(rope.scaling, LongRoPE):
            buffer_name = "long_inv_freq" if exceeds_trained_length else "original_inv_freq"
        elif exceeds_trained_length:
            return rope.at_length(length)
        else:
            # A longer call of the unpatched module has overwritten `inv_freq`.
            max_length_seen = self._get_module_attribute("max_seq_len_cached", layer_type) or 0
            buffer_name = "original_inv_freq" if max_length_seen > self.module.original_max_seq_len else "inv_freq"
        buffer = self._get_module_attribute(buffer_name, layer_type)
        inv_freq = None if buffer is None else tuple(buffer.tolist())
        amplitude = self._get_module_attribute("attention_scaling", layer_type)
        return _build_module_rope(rope.at_length(length), inv_freq, float(amplitude))

    def _refresh_dynamic_ropes(self) -> None:
        """Apply edits to the config, which transformers' length-dependent scalings read at each call."""
        config_fields = repr((self.module.config.rope_parameters, self.module.config.max_position_embeddings))
        if self._last_read.get("config") != config_fields:
            ropes = {layer_type: _read_config_rope(self.module, layer_type) for layer_type in self.get_dynamic_ropes()}
            self.ropes_by_layer_type.update(ropes)
            self._last_read["config"] = config_fields

    def _get_module_attribute(self, name: str, layer_type: str | None) -> Any:
        return getattr(self.module, f"{layer_type}_{name}" if layer_type else name, None)


def build_module_rotary_forward(module: Any) -> ModuleRotaryForward | None:
    """Return None for a module with unknown behaviour. It keeps its `forward`, and the layers apply its cos and sin."""
    if not _is_supported_module(module) or has_instance_forward(module):
        return None
    layer_types: list[str | None] = getattr(module, "layer_types", [None])
    try:
        ropes = {layer_type: _read_config_rope(module, layer_type) for layer_type in layer_types}
    except ValueError:
        return None
    return ModuleRotaryForward({**ropes}, module, copy.copy(module.rope_type), _build_rounding_bounds(ropes))


def _is_supported_module(module: Module) -> bool:
    return (
        type(module).__name__ in _SUPPORTED_CLASS_NAMES
        and is_transformers_module(module)
        and is_library_function(type(module).forward)
    )


def _read_config_rope(module: Any, layer_type: str | None) -> Rope:
    """Return the rope of the module's config. It is length-dependent only if the module's `rope_type` is."""
    rope = rope_from_config(module.config, layer_type=layer_type, pairing="half")
    rope_type = module.rope_type if layer_type is None else module.rope_type[layer_type]
    is_dynamic = "dynamic" in rope_type or rope_type == "longrope"
    if rope is None or rope.sections or (is_dynamic and type(rope.scaling) is not _DYNAMIC_SCALINGS.get(rope_type)):
        raise ValueError(f"the rotary module's rope_type, {rope_type!r}, must match config.rope_parameters")
    return rope if is_dynamic else rope.at_length(0)


@functools.lru_cache(maxsize=256)
def _build_module_rope(config_rope: Rope, inv_freq: tuple[float, ...] | None, amplitude: float) -> Rope:
    """Return `config_rope` if `inv_freq` and `amplitude` match it up to rounding, and otherwise a rope with them."""
    frequencies = exact_frequencies = config_rope.frequencies()
    if inv_freq is not None:
        module_frequencies = torch.tensor(inv_freq, dtype=torch.float64, device="cpu")
        frequencies = _undo_rounding(module_frequencies, _compute_rounding_bounds(config_rope))
    if frequencies.equal(exact_frequencies) and math.isclose(amplitude, config_rope.amplitude, rel_tol=1e-7):
        return config_rope
    scaling = Frequencies(frequencies.tolist(), attention_factor=amplitude)
    return dataclasses.replace(config_rope, rotary_dim=2 * len(frequencies), scaling=scaling)


def _compute_rounding_bounds(rope: Rope) -> Tensor:
    """Return [cast sequences, 3, rotary_dim / 2]: each frequency's lower bound, upper bound and exact value."""
    exact = rope.frequencies()
    fp32_bounds = torch.stack([exact * (1 - _FP32_RELATIVE_ERROR), exact * (1 + _FP32_RELATIVE_ERROR)])
    cast_bounds = (functools.reduce(Tensor.to, dtypes, fp32_bounds).double() for dtypes in _CAST_SEQUENCES)
    return torch.stack([torch.cat([bounds, exact[None]]) for bounds in cast_bounds])


def _build_rounding_bounds(ropes: dict[str | None, Rope]) -> dict[str | None, DeviceConstant]:
    return {layer_type: DeviceConstant(_compute_rounding_bounds(rope)) for layer_type, rope in ropes.items()}


def _undo_rounding(inv_freq: Tensor, rounding_bounds: Tensor) -> Tensor:
    """Return the exact frequencies if one cast sequence explains all of `inv_freq`, and otherwise `inv_freq`."""
    inv_freq = inv_freq.double()
    lower, upper, exact = rounding_bounds.unbind(1)
    if inv_freq.shape != exact[0].shape:
        return inv_freq
    is_within_bounds = (lower <= inv_freq) & (inv_freq <= upper)
    return exact[0].where(is_within_bounds.all(1).any(), inv_freq)
