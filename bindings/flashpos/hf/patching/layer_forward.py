"""The `forward` replacements for the rotary module and the attention modules. All families share them."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from flashpos.core.pickling import SerializableObject, State
from flashpos.hf.attention import continuous_batching
from flashpos.hf.attention.lazy_mask import LazyMask, run_masked_attention
from flashpos.hf.attention.packed_sequences import mark_cache_packed
from flashpos.hf.cache import Cache, get_cache_argument, get_cached_num_kv_heads
from flashpos.hf.host_sync import DeviceConstant, get_precomputed_values, is_user_capturing
from flashpos.hf.patching.alibi_padding import append_padding_bias_channels
from flashpos.hf.patching.architectures import ARCHITECTURES, Architecture
from flashpos.hf.patching.replaced_code import get_replaced_rotary_function, reject_replaced_attention
from flashpos.hf.patching.rotary import (
    PositionEmbeddings,
    RotaryInputs,
    build_rotary_inputs,
    compute_sequence_length,
    rotate_qk,
)
from flashpos.schemes.rope import Rope

# The attribute that holds the softmax scale differs between families and between transformers versions.
_SCALE_ATTRIBUTES = "scaling", "softmax_scale", "inv_norm_factor"


@dataclass(frozen=True, eq=False)
class RotaryForward(SerializableObject, stored_name="hf.rotary_forward"):
    """Replaces `rotary_emb.forward`. It returns a `Rope` and the positions instead of cos and sin tables."""

    # The key is None if all layers share one rope. The value is None in an ALiBi model.
    ropes_by_layer_type: dict[str | None, Rope | None]

    def __call__(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> PositionEmbeddings | None:
        precomputed = get_precomputed_values()
        ropes = self.ropes_by_layer_type if precomputed is None else precomputed.ropes
        rope = ropes[layer_type]
        if rope is None:
            return None
        if rope.depends_on_length:
            return self._build_dynamic_rotary_inputs(position_ids, layer_type)
        return build_rotary_inputs(rope, position_ids)

    def _export_state(self) -> State:
        return {"ropes": self.ropes_by_layer_type}

    def _import_state(self, state: State) -> None:
        RotaryForward.__init__(self, state["ropes"])

    def get_dynamic_ropes(self) -> dict[str | None, Rope]:
        """Return the ropes whose frequencies depend on the sequence length, by layer type."""
        return {
            layer_type: rope for layer_type, rope in self.ropes_by_layer_type.items() if rope and rope.depends_on_length
        }

    def get_rope_at_length(self, layer_type: str | None, length: int) -> Rope:
        return self.get_dynamic_ropes()[layer_type].at_length(length)

    @torch.compiler.disable
    def _build_dynamic_rotary_inputs(self, positions: Tensor, layer_type: str | None) -> RotaryInputs:
        rope = self.get_rope_at_length(layer_type, compute_sequence_length(positions))
        return build_rotary_inputs(rope, positions)


class DeviceAlibiSlopes(DeviceConstant, SerializableObject, stored_name="hf.alibi_slopes"):
    """A model's ALiBi slopes, as float32 [num_heads] on each device that the model runs on."""

    dtype = torch.float32

    def _export_state(self) -> State:
        return {"values": self._values, "tensors": list(self._by_device.values())}

    def _import_state(self, state: State) -> None:
        self._values, self._by_device = state["values"], {}
        for tensor in state["tensors"]:  # `map_location` may have changed their devices.
            self.get_tensor(tensor.device)


@dataclass(frozen=True, eq=False)
class AttentionForward(SerializableObject, stored_name="hf.attention_forward"):
    """Replaces an attention module's `forward`: QKV projection, RoPE, KV cache append, attention, output projection."""

    module: Any  # The family's attention module. `architecture` names its attributes.
    architecture: Architecture
    num_heads: int
    head_dim: int
    alibi_slopes: DeviceAlibiSlopes | None
    # The positional parameters of the original `forward` after `hidden_states`. Their order differs between families.
    positional_names: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        parameters = inspect.signature(type(self.module).forward).parameters.values()
        names = tuple(parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
        object.__setattr__(self, "positional_names", names[2:])

    def __call__(
        self,
        hidden_states: Tensor,
        *args: Any,
        residual: Tensor | None = None,
        attention_mask: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        if args:
            if self.positional_names[: len(args)] != ("residual",) or residual is not None:
                named = {
                    "residual": residual,
                    "attention_mask": attention_mask,
                    "position_embeddings": position_embeddings,
                }
                return self(hidden_states, **self._bind_positional(args, named), **kwargs)
            (residual,) = args  # BLOOM's own call, which skips the general binding.
        module, architecture = self.module, self.architecture
        cache = get_cache_argument(kwargs)
        is_continuous_batching = "read_index" in kwargs
        self._validate_call(attention_mask, is_continuous_batching)

        q, k, v = architecture.project_qkv(module, hidden_states, self.num_heads, self.head_dim)
        if q.dtype != v.dtype:  # Under autocast, `q_norm` and `k_norm` return fp32.
            q, k = q.to(v.dtype), k.to(v.dtype)
        if self.alibi_slopes is None:
            replaced_function = get_replaced_rotary_function(module)
            q, k = rotate_qk(q, k, position_embeddings, architecture.has_half_width_tables, replaced_function)

        if continuous_batching.is_paged_cache(cache):
            k, v = continuous_batching.append_to_paged_cache(cache, module.layer_idx, k, v, kwargs)
            cache = None
        if is_continuous_batching:
            score_options = self._get_score_options(q.device)
            output = continuous_batching.run_varlen_attention(module, q, k, v, kwargs, **score_options)
        else:
            output = self._run_attention(q, k, v, attention_mask, cache)

        output = getattr(module, architecture.output_projection_name)(output.flatten(2))
        return architecture.postprocess_output(module, output, residual), None

    def _bind_positional(self, args: tuple[object, ...], named: dict[str, object]) -> dict[str, Any]:
        """Return `args` by parameter name, together with the entries of `named` that the caller passed."""
        if len(args) > len(self.positional_names):
            raise TypeError(
                f"{type(self.module).__name__}.forward takes at most {len(self.positional_names) + 1} positional "
                f"arguments, got {len(args) + 1}"
            )
        passed = {name: value for name, value in named.items() if value is not None}
        return dict(**dict(zip(self.positional_names, args, strict=False)), **passed)

    def _run_attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: LazyMask, cache: transformers.Cache | None
    ) -> Tensor:
        """Append k and v to `cache`, if there is one, and attend. All tensors are [batch, seq, heads, head_dim]."""
        score_options, dropout = self._get_score_options(q.device), self._get_dropout_probability()
        padding_counts = mask.interior_padding_counts
        if cache is not None:
            layer_index = self.module.layer_idx
            # In transformers 5.17, Falcon's caches hold a copy of K and V for each query head.
            if (num_repeats := get_cached_num_kv_heads(cache, layer_index) // k.shape[2]) > 1:
                k, v = k.repeat_interleave(num_repeats, 2), v.repeat_interleave(num_repeats, 2)
            if isinstance(cache, Cache) and mask.segment_starts is None and padding_counts is None and not dropout:
                # The fast path: `cached_attention` appends and attends in one call.
                return cache.get_layer(layer_index).append_and_attend(
                    q, k, v, key_mask=mask.key_mask, window_left=mask.window_left, **score_options
                )
            cached_kv = _append_kv(cache, layer_index, k, v)
            if mask.is_packed is None:
                k, v = cached_kv
                if isinstance(cache, Cache) and is_user_capturing(q.device):
                    # k and v span the cache's whole capacity, and each replay reads the lengths from the device.
                    mask = replace(mask, key_lengths=cache.get_layer(layer_index).store.storage.lengths)
            else:
                mark_cache_packed(cache, mask.is_packed)
        if padding_counts is not None:
            slopes, scale = score_options["alibi_slopes"], score_options["scale"]
            q, k = append_padding_bias_channels(q, k, padding_counts, slopes, scale)
        return run_masked_attention(q, k, v, mask, dropout=dropout, **score_options)

    def _validate_call(self, mask: object, is_continuous_batching: bool) -> None:
        reject_replaced_attention(self.module)
        if not is_continuous_batching and not (isinstance(mask, LazyMask) and mask.causal):
            raise ValueError(
                "a patched model takes only a 2-D attention_mask, and its attention implementation cannot be changed: "
                f"its layers got {describe_mask(mask)}. Use flashpos.hf.unpatch"
            )
        if not getattr(self.module, "is_causal", True):
            raise ValueError("is_causal must be True in each attention module of a patched model, got False")

    def _get_dropout_probability(self) -> float:
        dropout = getattr(self.module, self.architecture.dropout_attribute)
        if isinstance(dropout, torch.nn.Module):
            return getattr(dropout, "p", 0.0) if dropout.training else 0.0
        return dropout if self.module.training else 0.0

    def _get_score_options(self, device: torch.device) -> dict[str, Any]:
        """Read the scale, slopes and sinks from the module at each call, as transformers does, so that edits apply."""
        module, factor_attribute = self.module, self.architecture.bias_factor_attribute
        slopes = None if self.alibi_slopes is None else self.alibi_slopes.get_tensor(device)
        if factor_attribute and (bias_factor := getattr(module, factor_attribute)) != 1:
            slopes = slopes * bias_factor
        scales = [getattr(module, name, None) for name in _SCALE_ATTRIBUTES]
        return {
            "scale": next(scale for scale in scales if scale is not None),
            "alibi_slopes": slopes,
            "sinks": getattr(module, "sinks", None),
        }

    def _export_state(self) -> State:
        model_types = {architecture.class_prefix: name for name, architecture in ARCHITECTURES.items()}
        return {
            "module": self.module,
            "model_type": model_types[self.architecture.class_prefix],
            "num_heads": self.num_heads,
            "head_dim": self.head_dim,
            "alibi_slopes": self.alibi_slopes,
        }

    def _import_state(self, state: State) -> None:
        architecture = ARCHITECTURES[state["model_type"]]
        AttentionForward.__init__(
            self, state["module"], architecture, state["num_heads"], state["head_dim"], state["alibi_slopes"]
        )


def describe_mask(mask: object) -> str:
    """Return a tensor's shape, or the type of any other mask, for an error message."""
    return str(list(mask.shape)) if isinstance(mask, Tensor) else type(mask).__name__


def _append_kv(cache: transformers.Cache, layer_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Append k and v to one layer of any cache, and return all of that layer's keys and values."""
    if isinstance(cache, Cache):
        return cache.get_layer(layer_index).append_kv(k, v)
    k, v = cache.update(k.transpose(1, 2), v.transpose(1, 2), layer_index)
    return k.transpose(1, 2), v.transpose(1, 2)
