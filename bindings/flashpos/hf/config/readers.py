"""The public readers of a model's config: its RoPE, its ALiBi slopes and its softmax scale."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flashpos.core import validation
from flashpos.hf.config.load import ConfigSource, load_text_config
from flashpos.hf.config.model_types import (
    MODEL_FAMILIES,
    NON_ATTENTION_LAYER_TYPES,
    ModelFamily,
    RopeParameters,
    build_unlisted_family,
    check_rotation_supported,
    get_layer_types,
)
from flashpos.hf.config.overrides import ROPE_FIELD, read_rope_override, read_slopes_override
from flashpos.hf.config.rope_parameters import build_rope_from_parameters
from flashpos.schemes.alibi import alibi_slopes
from flashpos.schemes.rope import Rope
from flashpos.schemes.scalings import validate_fp32_range
from flashpos_kernels.runtime.error_messages import shorten_errors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@shorten_errors()
def rope_from_config(
    config: ConfigSource, *, layer_type: str | int | None = None, pairing: str | None = None
) -> Rope | None:
    """Return the RoPE that a model applies, with its base, scaling, rotary dimension and M-RoPE sections.

    Args:
        config: A transformers config, a dict of its fields, or the path of a local config.json or of its directory.
            It is not modified. A multimodal config gives the RoPE of its text model.
        layer_type: An entry of the config's `layer_types`, or a layer index. Required if layers differ in their RoPE.
        pairing: "half" or "interleaved". Required for a model family that flashpos does not list, since no config
            records it. It overrides the pairing of a listed family.

    Returns:
        The `Rope`, or None if the selected layers apply none. With MLA (DeepSeek, Kimi), it covers only the last
        `qk_rope_head_dim` channels of each head. A `rope` override that `patch` stored in the config takes precedence.

    Raises:
        TypeError: `config` or `layer_type` has none of these types.
        ValueError: The config is missing or invalid, the model does not use RoPE, no `Rope` can express its rotation,
            or `layer_type` or `pairing` is invalid, or is required and missing.
        ImportError: transformers is not installed.
    """
    text_config = load_text_config(config)
    check_rotation_supported(text_config)
    return read_layer_rope(text_config, layer_type, pairing)


@shorten_errors()
def slopes_from_config(config: ConfigSource, *, device: torch.device | str | None = None) -> Tensor:
    """Return the ALiBi slopes that reproduce a model's bias, to pass to attention as `alibi_slopes`.

    Args:
        config: A transformers config, a dict of its fields, or the path of a local config.json or of its directory.
            It is not modified.
        device: The device of the result. None selects torch's default device.

    Returns:
        fp32 [num_attention_heads]. An `alibi_slopes` override that `patch` stored in the config takes precedence.

    Raises:
        TypeError: `config` has none of these types.
        ValueError: The config is missing or invalid, flashpos does not list its model family, or the model does not
            use ALiBi.
        ImportError: transformers is not installed.
    """
    text_config = load_text_config(config)
    family = _get_listed_family(text_config, hint="call flashpos.alibi_slopes directly")
    alibi = family.get_alibi_parameters(text_config)
    if alibi is None:
        raise ValueError("config describes a model without ALiBi: for RoPE, use rope_from_config")
    num_heads = validation.validate_integer("num_attention_heads", text_config.num_attention_heads)
    if (override := read_slopes_override(text_config, num_heads)) is not None:
        return torch.tensor(override, dtype=torch.float32, device=device)
    return alibi_slopes(num_heads, max_bias=alibi.max_bias, device=device) * alibi.factor


@shorten_errors()
def scale_from_config(config: ConfigSource) -> float:
    """Return a model's softmax scale, to pass to attention as `scale`.

    Args:
        config: A transformers config, a dict of its fields, or the path of a local config.json or of its directory.
            It is not modified.

    Returns:
        The factor on q·k. It is head_dim ** -0.5 in most model families, but not in DeepSeek or Gemma.

    Raises:
        TypeError: `config` has none of these types.
        ValueError: The config is missing or invalid, or flashpos does not list its model family.
        ImportError: transformers is not installed.
    """
    text_config = load_text_config(config)
    family = _get_listed_family(text_config, hint="take the scale from the model's code")
    return validate_fp32_range("the model's softmax scale", family.get_softmax_scale(text_config))


def read_layer_rope(config: "PreTrainedConfig", layer_type: str | int | None, pairing: str | None) -> Rope | None:
    """Return `rope_from_config` for a result of `load_text_config`, without `check_rotation_supported`.

    Callers that use only the frequencies can thus read families whose rotation no `Rope` expresses.
    """
    family = _get_rope_family(config, pairing)
    override = read_rope_override(config)
    layer_types = get_layer_types(config)
    if layer_type == "sliding_attention" and not getattr(config, "layer_types", None):
        layer_type = None  # Mistral and Phi-3 have no layer_types. All of their layers have a sliding window, or none.
    top_level_parameters = getattr(config, "rope_parameters", None) or {}

    def build_rope(rope_parameters: RopeParameters, layer_config: "PreTrainedConfig") -> Rope:
        if not isinstance(rope_parameters, dict):
            raise ValueError(f"a layer's rope_parameters must be an object, got {rope_parameters!r}")
        if rope_parameters.get("rope_type") == "yarn":
            # transformers reads YaRN's `truncate` only at the top level, never in the entry of one layer type.
            rope_parameters = rope_parameters | {"truncate": bool(top_level_parameters.get("truncate", True))}
        resolved_pairing = _get_pairing(config, family) if pairing is None else pairing
        return build_rope_from_parameters(rope_parameters, layer_config, family, resolved_pairing)

    def get_layer_rope(layer_index: int) -> Rope | None:
        if override is not None:
            rope = override.get(layer_types[layer_index]) if isinstance(override, dict) else override
            if rope is None:
                raise ValueError(f"config.{ROPE_FIELD} has no entry for layer type {layer_types[layer_index]!r}")
            return rope if pairing is None else dataclasses.replace(rope, pairing=pairing)
        rope_parameters = family.get_rope_parameters(config, layer_index)
        layer_config = config.per_layer_config[layer_index] if config.is_heterogeneous else config
        return None if rope_parameters is None else build_rope(rope_parameters, layer_config)

    # `rope_parameters` can have keys that are not layer types, such as DeepSeek-V4's "compress".
    if isinstance(layer_type, str) and layer_type not in layer_types:
        if isinstance(top_level_parameters.get(layer_type), dict):
            return build_rope(top_level_parameters[layer_type], config)

    ropes = {get_layer_rope(layer_index) for layer_index in _select_layer_indices(layer_types, layer_type)}
    if len(ropes) > 1:
        distinct_types = sorted(set(layer_types))
        choices = "a layer's index" if layer_type or len(distinct_types) == 1 else f"one of {distinct_types}"
        raise ValueError(f"this model's layers differ in their RoPE: layer_type must be {choices}, got {layer_type!r}")
    return ropes.pop()


def _get_listed_family(config: "PreTrainedConfig", hint: str) -> ModelFamily:
    """Return the config's entry in `MODEL_FAMILIES`, or raise a ValueError that ends with `hint`."""
    if config.model_type not in MODEL_FAMILIES:
        raise ValueError(f"model_type {config.model_type or None!r} is not a supported model family: {hint}")
    return MODEL_FAMILIES[config.model_type]


def _get_rope_family(config: "PreTrainedConfig", pairing: str | None) -> ModelFamily:
    """Return the family of a model that uses RoPE. An unlisted family requires `pairing`."""
    if pairing is not None and config.model_type not in MODEL_FAMILIES:
        if unrecognized_fields := getattr(config, "unrecognized_position_fields", None):
            raise ValueError(
                f"config has the unrecognized position fields {unrecognized_fields}: construct the Rope directly"
            )
        if not getattr(config, "rope_parameters", None):
            raise ValueError(f"model_type {config.model_type!r} has no rope_parameters: it does not use RoPE")
        return build_unlisted_family(config, pairing)
    family = _get_listed_family(config, hint="pass pairing='half' or pairing='interleaved', which no config records")
    if family.get_alibi_parameters(config):
        raise ValueError("config describes a model with ALiBi, not RoPE: use slopes_from_config")
    if family.pairing is None:
        raise ValueError(f"model_type {config.model_type!r} does not use RoPE")
    return family


def _get_pairing(config: "PreTrainedConfig", family: ModelFamily) -> str:
    assert family.pairing is not None  # `_get_rope_family` has rejected families without RoPE.
    # A DeepSeek-V3 checkpoint with rope_interleave=False has its weights permuted for the other pairing.
    return "half" if family.uses_mla and not getattr(config, "rope_interleave", True) else family.pairing


def _select_layer_indices(layer_types: list[str], layer_type: str | int | None) -> list[int]:
    """Return the indices of the layers that `layer_type` selects. None selects every attention layer."""
    if layer_type is None:
        indices = [index for index, name in enumerate(layer_types) if name not in NON_ATTENTION_LAYER_TYPES]
    elif isinstance(layer_type, str):
        indices = [index for index, name in enumerate(layer_types) if name == layer_type]
    else:
        layer_index = validation.validate_integer("layer_type", layer_type, minimum=0)
        indices = [layer_index] if layer_index < len(layer_types) else []
    if not indices:
        raise ValueError(
            f"layer_type must be one of {sorted(set(layer_types))} or an index below {len(layer_types)}, "
            f"got {layer_type!r}"
        )
    return indices
