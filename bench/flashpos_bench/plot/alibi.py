"""Plots each head's ALiBi bias, overlaid with the tiles that tile pruning skips."""

import math

import torch
from matplotlib.collections import PatchCollection
from matplotlib.colors import SymLogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from flashpos.core.attention_options import MAX_HEAD_DIM
from flashpos_bench.common.lengths import validate_head_dim_limit
from flashpos_bench.plot.figures import Style, create_subplots, escape_text
from flashpos_bench.plot.tiles import trace_tiles_in_subprocess

DEFAULT_LENGTH = 4096
_MAX_PLOTTED_HEADS = 8
_MAX_IMAGE_SIZE = 256
_MAX_LENGTH = 16_384  # The time in Triton's interpreter is quadratic in the length.
_SKIPPED_TILE_STYLE: Style = {"facecolor": (1, 1, 1, 0.6), "edgecolor": "0.35", "linewidth": 0.25}


def select_heads(slopes: Tensor) -> list[int]:
    """Return the indices of up to `_MAX_PLOTTED_HEADS` heads, evenly spaced from the largest slope to the smallest."""
    ranks = torch.linspace(0, len(slopes) - 1, min(len(slopes), _MAX_PLOTTED_HEADS)).round().long()
    return slopes.argsort(descending=True)[ranks].tolist()


def plot_bias(slopes: Tensor, length: int, head_dim: int, scale: float | None, title: str) -> Figure:
    if not 1 <= length <= _MAX_LENGTH:
        raise ValueError(f"the length must be from 1 to {_MAX_LENGTH:,} to plot its tiles, got {length:,}")
    validate_head_dim_limit(head_dim, MAX_HEAD_DIM)
    heads = select_heads(slopes)
    tiles_by_head = trace_tiles_in_subprocess(slopes[heads].tolist(), length, head_dim, scale)
    positions = torch.linspace(0, length - 1, min(length, _MAX_IMAGE_SIZE))
    distances = positions[:, None] - positions
    distances[distances < 0] = math.nan  # The causal mask.
    color_norm = SymLogNorm(linthresh=1, vmin=-max(float(slopes.max()) * length, 1), vmax=0)
    figure, subplots = create_subplots(len(heads), columns=4, size=(2.7, 2.8) if len(heads) > 3 else (6, 5))
    for axes, head, (tile_count, skipped_tiles) in zip(subplots, heads, tiles_by_head, strict=True):
        image = axes.imshow((-slopes[head] * distances).numpy(), norm=color_norm, extent=(0, length, length, 0))
        boxes = [Rectangle((keys.start, queries.start), len(keys), len(queries)) for queries, keys in skipped_tiles]
        axes.add_collection(PatchCollection(boxes, **_SKIPPED_TILE_STYLE))
        axes.set_title(f"head {head}, slope {slopes[head]:.3g}", size="medium")
        summary = f"{len(skipped_tiles):,} of {tile_count:,}\ntiles skipped"
        axes.text(0.96, 0.96, summary, ha="right", va="top", transform=axes.transAxes)
        axes.set(xlabel="key", ylabel="query")
        axes.label_outer()
    figure.colorbar(image, ax=subplots, label="bias", format="{x:g}")
    label = f"skipped by the kernel, for unit-normal q and k of size {head_dim}"
    figure.legend(handles=[Patch(**_SKIPPED_TILE_STYLE, label=label)], loc="outside lower center", frameon=False)
    figure.suptitle(escape_text(title))
    return figure
