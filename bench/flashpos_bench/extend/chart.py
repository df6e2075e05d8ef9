"""Plots the results of `extend`: perplexity by position, and passkey retrieval by length and depth."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from flashpos_bench.extend.result_types import Estimate, ExtendResults
from flashpos_bench.plot.figures import (
    REFERENCE_LINE_STYLE,
    Style,
    create_subplots,
    escape_text,
    set_length_axis,
    set_perplexity_axis,
)

# The axis of relative perplexity spans at least ±8%.
_MIN_RELATIVE_RANGE = 0.08


def _draw_estimates(axes: Axes, x: np.ndarray, estimates: Sequence[Estimate], style: Style, offset: float = 0) -> None:
    """Draw a line with error bars, after subtracting `offset` from the estimates."""
    triples = [[estimate["value"], estimate["low"], estimate["high"]] for estimate in estimates]
    value, low, high = np.array(triples).T - offset
    axes.errorbar(x, value, (value - low, high - value), marker=".", elinewidth=0.6, **style)


def _get_relative_range(results: ExtendResults) -> float:
    """Return a y range that fits the recommended and the last scheme. Much worse schemes fall outside it."""
    schemes = results["schemes"]
    max_change = max(
        abs(ratio["value"] - 1)
        for name in (results["recommended"], list(schemes)[-1])
        for ratio in schemes[name]["by_position_over_best_fixed"]
    )
    return max(_MIN_RELATIVE_RANGE, 1.3 * max_change)


def plot_results(results: ExtendResults) -> Figure:
    schemes, depths = results["schemes"], results["depths"]
    trained_length, target_length = results["trained_length"], results["length"]
    passkey_lengths = [passkey_result["length"] for passkey_result in next(iter(schemes.values()))["passkeys"]]
    figure, (absolute_axes, relative_axes, *passkey_subplots) = create_subplots(4 if passkey_lengths else 2)
    for index, (name, metrics) in enumerate(schemes.items()):
        is_recommended = name == results["recommended"]
        style = {"color": f"C{index}", "linewidth": 2.4 if is_recommended else 1.1, "zorder": 2 + is_recommended}
        # Each scheme is shifted horizontally, so that the error bars do not overlap.
        x_shift = 0.008 * (index - (len(schemes) - 1) / 2)
        bin_centers = np.mean(results["bins"], 1) + x_shift * target_length
        _draw_estimates(absolute_axes, bin_centers, metrics["by_position"], style | {"label": escape_text(name)})
        _draw_estimates(relative_axes, bin_centers, metrics["by_position_over_best_fixed"], style, offset=1)
        if passkey_results := metrics["passkeys"]:
            shifted_lengths = np.multiply(passkey_lengths, (target_length / trained_length) ** x_shift)
            accuracies = [passkey_result["found"] for passkey_result in passkey_results]
            _draw_estimates(passkey_subplots[0], shifted_lengths, accuracies, style)
            _draw_estimates(passkey_subplots[1], np.add(depths, x_shift), passkey_results[-1]["by_depth"], style)

    perplexities = [estimate["value"] for metrics in schemes.values() for estimate in metrics["by_position"]]
    absolute_axes.set(title="Perplexity by position", ylabel="perplexity")
    set_perplexity_axis(absolute_axes, min(perplexities) / 1.5, max(perplexities) * 1.5)
    relative_range = _get_relative_range(results)
    relative_axes.set(ylabel="change in perplexity", ylim=(max(-relative_range, -1), relative_range))
    relative_axes.set_title(escape_text(f"Against the best fixed scheme, {results['best_fixed']}"))
    for axes in (absolute_axes, relative_axes):
        axes.set(xlabel="position in the window", xlim=(0, target_length))
        trained_length_line = axes.axvline(trained_length, **REFERENCE_LINE_STYLE, label="trained length")
    if passkey_lengths:
        length_axes, depth_axes = passkey_subplots
        length_axes.set(title="Passkeys by length", xlabel="tokens")
        set_length_axis(length_axes, passkey_lengths)
        depth_axes.set_title(f"Passkeys by depth, at {target_length:,}")
        depth_axes.set_xlabel("depth: farthest from the question first")
        depth_axes.set_xticks(depths, [f"{depth:.0%}" for depth in depths])
    for axes in passkey_subplots:
        axes.set(ylabel="retrieval accuracy", ylim=(-0.03, 1.03))
    for axes in (relative_axes, *passkey_subplots):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(handles=[*absolute_axes.containers, trained_length_line], loc="outside right center")
    title = f"{results['model']} from {trained_length:,} to {target_length:,} tokens, with 95% intervals"
    figure.suptitle(escape_text(title))
    return figure
