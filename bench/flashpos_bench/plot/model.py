"""Plots the RoPE or ALiBi that a model's config specifies."""

from dataclasses import replace

from matplotlib.figure import Figure

import flashpos as fp
from flashpos_bench.common.model_scheme import ModelScheme
from flashpos_bench.plot.alibi import DEFAULT_LENGTH, plot_bias
from flashpos_bench.plot.rope import plot_ropes


def _label_ropes(model: ModelScheme) -> dict[str, fp.Rope]:
    """Return each distinct RoPE by its legend label. A scaled one is preceded by its unscaled version."""
    ropes_by_label = {}
    distinct_ropes = dict.fromkeys(model.ropes.values())
    for rope in distinct_ropes:
        layer_types = ", ".join(layer_type for layer_type, layer_rope in model.ropes.items() if layer_rope == rope)
        prefix = f"{layer_types}: " if len(distinct_ropes) > 1 else ""
        ropes_by_label[f"{prefix}base {rope.base:,.0f}"] = replace(rope, scaling=None)
        if rope.scaling is not None:
            ropes_by_label[f"{prefix}with {type(rope.scaling).__name__}, as in the model"] = rope
    return ropes_by_label


def plot_model_scheme(model: ModelScheme, length: int | None, model_name: str) -> Figure:
    if model.slopes is not None:
        length = length or min(model.max_length or DEFAULT_LENGTH, DEFAULT_LENGTH)
        title = f"{model_name}: ALiBi with {model.num_heads} heads, at length {length:,}"
        return plot_bias(model.slopes, length, model.head_dim, fp.hf.scale_from_config(model.config), title)
    length = length or model.max_length
    if length is None:
        raise ValueError("the config does not specify a maximum sequence length: pass --length")
    return plot_ropes(_label_ropes(model), {"length": length}, f"{model_name}: RoPE")
