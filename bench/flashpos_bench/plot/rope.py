"""Plots RoPE's wavelength per channel pair, and its attention score against distance."""

import math

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

import flashpos as fp
from flashpos_bench.common.lengths import validate_head_dim_limit, validate_length, validate_target_length
from flashpos_bench.plot.figures import REFERENCE_LINE_STYLE, create_subplots, escape_text

_POINT_COUNT = 100
_DISTANCES_PER_POINT = 64
_LINE_STYLES = ("-", "--", "-.")  # Scalings agree on many pairs, where one solid line would hide the others.


def compute_wavelengths(rope: fp.Rope) -> Tensor:
    """Return the positions per revolution of each pair, or infinity for a pair that is not rotated."""
    return math.tau / rope.frequencies()


def compute_scores(rope: fp.Rope, distances: Tensor) -> Tensor:
    """Return q·k at each distance, where q and k are the same unit vector with equal elements before rotation."""
    x = torch.full((1, len(distances), 1, rope.head_dim), rope.head_dim**-0.5)
    q, _ = fp.apply_rope(x, None, rope, distances)
    k, _ = fp.apply_rope(x, None, rope, torch.zeros_like(distances))
    return (q * k).sum(-1).flatten()


def _average_per_point(values: Tensor) -> np.ndarray:
    """Average neighbouring values. At long distances the score oscillates faster than the plot can resolve."""
    return values.view(_POINT_COUNT, -1).double().mean(1).numpy()


def plot_ropes(ropes: dict[str, fp.Rope], lengths: dict[str, int], title: str) -> Figure:
    """Plot `ropes` at the maximum of `lengths`, with a reference line at each length. The keys are labels."""
    max_length = max(lengths.values())
    validate_length("the length", max_length)
    validate_head_dim_limit(max(rope.head_dim for rope in ropes.values()))
    distances = torch.logspace(0, math.log10(max_length), _POINT_COUNT * _DISTANCES_PER_POINT).round().long()
    figure, (wavelength_axes, score_axes) = create_subplots(2)
    for index, (label, rope) in enumerate(ropes.items()):
        static_rope = rope.at_length(max_length)
        line_style = _LINE_STYLES[index % len(_LINE_STYLES)]
        wavelength_axes.plot(compute_wavelengths(static_rope).numpy(), line_style, label=escape_text(label))
        scores = compute_scores(static_rope, distances)
        score_axes.plot(_average_per_point(distances), _average_per_point(scores), line_style)
    for label, length in lengths.items():
        wavelength_axes.axhline(length, **REFERENCE_LINE_STYLE)
        score_axes.axvline(length, **REFERENCE_LINE_STYLE)
        transform = wavelength_axes.get_yaxis_transform()
        wavelength_axes.text(0.02, length, f"{label}: {length:,}", transform=transform, va="bottom", size="small")
    wavelength_axes.set(title="Wavelength of each pair", xlabel="pair", ylabel="positions per revolution", yscale="log")
    score_axes.set(title="Score of a query and an equal key", xlabel="distance", ylabel="q·k, smoothed", xscale="log")
    wavelength_axes.legend(loc="lower right", fontsize="small")
    figure.suptitle(escape_text(title))
    return figure


def plot_scalings(head_dim: int, base: float, trained_length: int, target_length: int) -> Figure:
    """Plot each scaling that the two lengths determine. LongRoPE and proportional RoPE need model parameters."""
    validate_target_length(trained_length, target_length)
    factor = target_length / trained_length
    scalings = {
        "plain": None,
        "linear": fp.Linear(factor),
        "NTK-aware": fp.NTKAware(factor),
        "dynamic NTK, at the target": fp.DynamicNTK(factor, trained_length),
        "YaRN": fp.YaRN(factor, trained_length),
        "Llama 3": fp.Llama3(factor, trained_length),
    }
    ropes = {name: fp.Rope(head_dim, pairing="half", base=base, scaling=scaling) for name, scaling in scalings.items()}
    title = f"RoPE scaled by a factor of {factor:g}: head size {head_dim}, base {base:,.0f}"
    return plot_ropes(ropes, {"trained": trained_length, "target": target_length}, title)
