"""Conversion of `patch`'s `rope` argument to config fields, preferring those that transformers itself reads."""

import dataclasses
import itertools
import math
from collections.abc import Mapping

import torch

from flashpos.hf.config.load import ConfigFields, load_text_config
from flashpos.hf.config.model_types import MODEL_FAMILIES, RopeParameters
from flashpos.hf.config.overrides import ROPE_FIELD, encode_ropes, encode_scaling
from flashpos.hf.config.readers import read_layer_rope
from flashpos.schemes.rope import Rope
from flashpos.schemes.scalings import DynamicNTK, Linear, Llama3, LongRoPE, NTKAware, Proportional, YaRN

_TRAINED_LENGTH_FIELD = "original_max_position_embeddings"
_ROPE_TYPES: dict[type, str] = {
    Linear: "linear",
    DynamicNTK: "dynamic",
    YaRN: "yarn",
    LongRoPE: "longrope",
    Llama3: "llama3",
    Proportional: "proportional",
}
_PARAMETER_NAMES = {"trained_length": _TRAINED_LENGTH_FIELD, "fraction": "partial_rotary_factor"}


def build_rope_fields(ropes: Mapping[str | None, Rope], config_fields: ConfigFields) -> ConfigFields:
    """Return the fields to set in `config_fields` so that its model applies `ropes`. None deletes a field."""
    candidates = (_list_candidate_parameters(rope, config_fields) for rope in ropes.values())
    for combination in itertools.product(*candidates):
        parameters_by_layer_type = dict(zip(ropes, combination, strict=True))
        fields = _build_top_level_fields(parameters_by_layer_type, config_fields) | {ROPE_FIELD: None}
        if _reproduces_ropes(config_fields | fields, ropes):
            return fields
    return {ROPE_FIELD: encode_ropes(ropes)}


def _list_candidate_parameters(rope: Rope, config_fields: ConfigFields) -> list[RopeParameters]:
    """Return `rope_parameters` entries in order of preference. Phi-3's config, for example, accepts only LongRoPE."""
    unscaled: RopeParameters = {"rope_type": "default", "rope_theta": rope.base}
    if MODEL_FAMILIES[config_fields["model_type"]].supports_partial_rotary:
        fraction = rope.rotary_dim / rope.head_dim
        is_exact = int(rope.head_dim * fraction) == rope.rotary_dim  # transformers truncates this product.
        unscaled["partial_rotary_factor"] = fraction if is_exact else math.nextafter(fraction, 1)
    if (scaling := rope.scaling) is None:
        return [unscaled]
    if isinstance(scaling, NTKAware):
        return [unscaled | {"rope_theta": scaling.compute_scaled_base(rope.rotary_dim, rope.base)}]
    candidates = []
    if rope_type := _ROPE_TYPES.get(type(scaling)):
        parameters = {_PARAMETER_NAMES.get(name, name): value for name, value in encode_scaling(scaling).items()}
        candidates.append(unscaled | {"rope_type": rope_type} | parameters)
    if not rope.depends_on_length and (rope.frequencies() > 0).all():
        # LongRoPE with equal short and long factors expresses any fixed, positive frequencies.
        factors = (dataclasses.replace(rope, scaling=None).frequencies() / rope.frequencies()).tolist()
        trained_length = config_fields.get(_TRAINED_LENGTH_FIELD, config_fields["max_position_embeddings"])
        parameters = {"factor": 1.0, "attention_factor": rope.amplitude, _TRAINED_LENGTH_FIELD: trained_length}
        parameters |= {"rope_type": "longrope", "short_factor": factors, "long_factor": factors[:]}
        candidates.append(unscaled | parameters)
    return candidates


def _build_top_level_fields(
    parameters_by_layer_type: Mapping[str | None, RopeParameters], config_fields: ConfigFields
) -> ConfigFields:
    """Return the top-level fields for these entries, with each trained length where transformers reads it."""
    fields: ConfigFields = {}
    entries = {layer_type: dict(parameters) for layer_type, parameters in parameters_by_layer_type.items()}
    for parameters in entries.values():
        if parameters["rope_type"] == "dynamic":
            fields["max_position_embeddings"] = parameters.pop(_TRAINED_LENGTH_FIELD)
        elif _TRAINED_LENGTH_FIELD in parameters and _TRAINED_LENGTH_FIELD in config_fields:
            fields[_TRAINED_LENGTH_FIELD] = parameters[_TRAINED_LENGTH_FIELD]
    return fields | {"rope_parameters": entries.get(None) or config_fields["rope_parameters"] | entries}


def _reproduces_ropes(config_fields: ConfigFields, ropes: Mapping[str | None, Rope]) -> bool:
    """Return True if a config that is loaded from `config_fields` is valid and describes `ropes`."""
    try:
        config = load_text_config(config_fields)
        return all(_are_equivalent(read_layer_rope(config, name, None), rope) for name, rope in ropes.items())
    except ValueError:
        return False


def _are_equivalent(actual: Rope | None, expected: Rope) -> bool:
    if actual is None or expected.depends_on_length:
        return actual == expected
    return (
        (actual.pairing, actual.rotary_dim) == (expected.pairing, expected.rotary_dim)
        and actual.amplitude == expected.amplitude
        and torch.allclose(actual.frequencies(), expected.frequencies(), rtol=1e-12, atol=0)
    )
