"""Converts a position encoding to the fields to set in a transformers config.json."""

from typing import Any

import flashpos as fp
from flashpos.hf.config.model_types import AlibiParameters
from flashpos_bench.common.model_scheme import ModelScheme


def _get_changed_parameters(old_rope: fp.Rope, new_rope: fp.Rope) -> dict[str, object]:
    """Return the `rope_parameters` that differ. A rule raises an existing factor, or adds dynamic NTK or YaRN."""
    scaling: Any = new_rope.scaling
    if scaling == old_rope.scaling:
        return {}
    if old_rope.scaling is not None:
        # transformers supports a static NTK-aware scaling only through HunYuan's `alpha` field.
        return {"alpha" if isinstance(scaling, fp.NTKAware) else "factor": scaling.factor}
    if isinstance(scaling, fp.DynamicNTK):
        return {"rope_type": "dynamic", "factor": scaling.factor}
    return {"rope_type": "yarn", "factor": scaling.factor, "original_max_position_embeddings": scaling.trained_length}


def build_rope_fields(
    old_rope: fp.Rope, new_rope: fp.Rope, target_length: int, model: ModelScheme | None
) -> dict[str, object]:
    """Return the config fields that replace `old_rope` with `new_rope`."""
    layer_parameters = {
        "rope_type": "default",
        **(model.layer_rope_parameters if model else {}),
        "rope_theta": new_rope.base,
        **_get_changed_parameters(old_rope, new_rope),
    }
    # Dynamic NTK starts to scale at max_position_embeddings, so that field must remain the trained length.
    max_length = new_rope.scaling.trained_length if isinstance(new_rope.scaling, fp.DynamicNTK) else target_length
    return {
        "max_position_embeddings": max_length,
        "rope_parameters": model.merge_rope_parameters(layer_parameters) if model else layer_parameters,
    }


def build_alibi_model_fields(num_heads: int, target_length: int) -> dict[str, object]:
    """Return the fields of an MPT config: in transformers, ALiBi is part of an architecture and not an option."""
    attention_config = {"alibi": True, "alibi_bias_max": int(AlibiParameters().max_bias)}
    return {"model_type": "mpt", "n_heads": num_heads, "max_seq_len": target_length, "attn_config": attention_config}
