"""Applies the rules to a pair of lengths or to a model's config, and formats the recommendation."""

import json
import math
import textwrap
from dataclasses import dataclass

import flashpos as fp
from flashpos.hf.config.load import get_config_fields
from flashpos.hf.config.model_types import MODEL_FAMILIES, AlibiParameters, check_rotation_supported
from flashpos.hf.config.overrides import read_slopes_override
from flashpos_bench.common.lengths import validate_head_dim_limit, validate_target_length
from flashpos_bench.common.model_scheme import ModelScheme, read_model_scheme
from flashpos_bench.pick import code, config_fields
from flashpos_bench.pick.budget import Budget
from flashpos_bench.pick.rules import Request, Rule, select_rule


@dataclass(frozen=True)
class Recommendation:
    request: Request
    rule: Rule
    code: str
    config_fields: dict[str, object] | None  # None if the model's class in transformers does not support the scheme.
    note: str = ""


def recommend_for_lengths(
    trained_length: int, target_length: int, budget: Budget, rope: fp.Rope, num_heads: int
) -> Recommendation:
    """Recommend a scheme for a model that has no config, given its unscaled `rope`."""
    validate_target_length(trained_length, target_length)
    validate_head_dim_limit(rope.head_dim)
    request = Request(trained_length, target_length, budget, rope)
    rule = select_rule(request)
    if rule.build_rope is None:
        source = code.format_alibi_example(num_heads, AlibiParameters().max_bias, 1, None)
        return Recommendation(request, rule, source, config_fields.build_alibi_model_fields(num_heads, target_length))
    recommended_rope = rule.build_rope(request, rope)
    source = code.format_rope_example(recommended_rope, target_length, None)
    fields = config_fields.build_rope_fields(rope, recommended_rope, target_length, None)
    note = "Check that the head size, the pairing and the base are your model's: each has an option."
    return Recommendation(request, rule, source, fields, "" if budget is Budget.scratch else note)


def _get_custom_softmax_scale(model: ModelScheme, head_dim: int) -> float | None:
    """Return the model's softmax scale, or None if it is unknown or the default 1 / sqrt(head_dim)."""
    if model.config.model_type not in MODEL_FAMILIES:
        return None
    scale = fp.hf.scale_from_config(model.config)
    return None if math.isclose(scale, head_dim**-0.5) else scale


def _try_apply_fields(model: ModelScheme, fields: dict[str, object], expected_rope: fp.Rope) -> ModelScheme | None:
    """Return the model's scheme with `fields` set, or None if that does not produce `expected_rope`.

    GPT-J ignores every scaling, and Phi-3 accepts only LongRoPE.
    """
    try:
        updated_model = read_model_scheme(get_config_fields(model.config) | fields, expected_rope.pairing)
    except ValueError:
        return None
    return updated_model if updated_model.ropes.get(model.primary_layer_type) == expected_rope else None


def _format_model_alibi_example(model: ModelScheme) -> str:
    alibi = MODEL_FAMILIES[model.config.model_type].get_alibi_parameters(model.config)
    assert alibi is not None
    scale = _get_custom_softmax_scale(model, model.head_dim)
    slopes = read_slopes_override(model.config, model.num_heads)
    if slopes is None:
        return code.format_alibi_example(model.num_heads, alibi.max_bias, alibi.factor, scale)
    return code.format_custom_slopes_example(slopes, scale)


def recommend_for_model(
    model: ModelScheme, trained_length: int | None, target_length: int | None, budget: Budget
) -> Recommendation:
    """Recommend a scheme for a model. `trained_length` defaults to its config's, and `target_length` to that."""
    if trained_length is None:
        trained_length = model.max_length
    if trained_length is None:
        raise ValueError("the config does not specify the model's trained length: pass --trained")
    if target_length is None:
        target_length = trained_length
    validate_target_length(trained_length, target_length)
    layer_type = model.primary_layer_type
    model_rope = model.ropes.get(layer_type)
    if budget is Budget.scratch:
        unscaled_rope = fp.Rope(model.head_dim, pairing=model_rope.pairing if model_rope else "half")
        return recommend_for_lengths(trained_length, target_length, budget, unscaled_rope, model.num_heads)

    check_rotation_supported(model.config)
    if model_rope and model_rope.scaling and model.max_length not in (None, trained_length):
        raise ValueError(f"this model's scaling already supports {model.max_length:,} tokens: omit --trained")
    request = Request(trained_length, target_length, budget, model_rope)
    rule = select_rule(request)
    if rule.build_rope is None or model_rope is None:
        length_fields: dict[str, object] = {model.length_field: target_length} if model.length_field else {}
        return Recommendation(request, rule, _format_model_alibi_example(model), length_fields)

    rope = rule.build_rope(request, model_rope)
    fields = config_fields.build_rope_fields(model_rope, rope, target_length, model)
    updated_model = _try_apply_fields(model, fields, rope)
    final_model = updated_model or model
    source = code.format_rope_example(rope, target_length, _get_custom_softmax_scale(final_model, rope.head_dim))
    other_types = [name for name, other_rope in final_model.ropes.items() if name != layer_type and other_rope != rope]
    note = ""
    if other_types:
        scaled_names, other_names = " and ".join(model.scaled_layer_types), " and ".join(other_types)
        note = f"This is for the {scaled_names} layers. Leave the {other_names} layers unchanged."
    return Recommendation(request, rule, source, None if updated_model is None else fields, note)


def format_markdown(recommendation: Recommendation) -> str:
    request, rule = recommendation.request, recommendation.rule
    lengths = f"From {request.trained_length:,} to {request.target_length:,} tokens"
    paragraphs = [
        f"{lengths}, budget {request.budget}: use {rule.scheme_name}.",
        textwrap.fill(f"{rule.reason} {recommendation.note}", 100),
        f"```python\n{recommendation.code}\n```",
    ]
    if recommendation.config_fields is None:
        paragraphs.append("There are no config fields: this model's class in transformers does not support the scheme.")
    else:
        paragraphs.append("For transformers, set these in config.json or its text_config, and delete any rope_scaling:")
        paragraphs.append(f"```json\n{json.dumps(recommendation.config_fields, indent=2)}\n```")
    if request.budget is not Budget.scratch and request.target_length > request.trained_length:
        command = f"flashpos extend MODEL --length {request.target_length}"
        paragraphs.append(f"This is a heuristic. To measure the scalings on your model, run `{command}`.")
    return "\n\n".join(paragraphs)
