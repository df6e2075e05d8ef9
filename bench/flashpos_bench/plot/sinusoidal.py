"""Plots the sinusoidal position table as a heat map."""

from matplotlib.figure import Figure

import flashpos as fp
from flashpos.schemes.scalings import validate_positive_fp32
from flashpos_bench.plot.figures import create_subplots

_MAX_ELEMENTS = 1 << 25


def plot_heat_map(length: int, dim: int, base: float) -> Figure:
    if length * dim > _MAX_ELEMENTS:
        raise ValueError(f"length × dim must be at most {_MAX_ELEMENTS:,} to be plotted, got {length:,} × {dim:,}")
    figure, (axes,) = create_subplots(1, size=(7, 6.4))
    table = fp.sinusoidal(length, dim, base=validate_positive_fp32("base", base)).numpy()
    image = axes.imshow(table, aspect="auto", cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
    axes.set(
        title=f"Sinusoidal encoding, {length:,} × {dim:,}, base {base:,g}",
        xlabel="channel (sine in even, cosine in odd)",
        ylabel="position",
    )
    figure.colorbar(image)
    return figure
