"""Plots saved benchmark results: one subplot per group of cases, with the baselines and the roofline."""

import math
import re
import textwrap
from collections.abc import Callable
from itertools import cycle

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flashpos_bench.benchmark.case import LOWER_BOUND_PREFIX
from flashpos_bench.benchmark.comparison import (
    BASELINE_PATTERN,
    find_fastest_row,
    format_speedup,
    get_time_us,
    group_rows,
)
from flashpos_bench.plot.figures import (
    REFERENCE_LINE_STYLE,
    Style,
    create_subplots,
    escape_text,
    format_length,
    format_provenance,
    set_speedup_axis,
)
from flashpos_bench.results import FLASHPOS_NAME, Results, Row

_ROOFLINE_LABEL = "roofline, without tile pruning"
# Reds for flashpos, greys for the lower bounds, and every other hue for the baselines.
_FLASHPOS_COLORS = ("tab:red", "darkred", "salmon")
_LOWER_BOUND_COLORS = ("black", "0.6")
_BASELINE_COLORS = [colormaps["tab20"](index) for index in (0, 4, 8, 18, 16, 2, 10, 12, 1, 5, 9, 19, 17, 3, 11)]
# Next to an implementation's name, "out of time" would suggest that it was slow.
_STATUS_LABELS = {"out of time": "not run", "missing": "not available"}
_MARKERS = "os^Dv<>PX"
_MIN_BAR_SLOTS = 4  # Without this minimum, a single bar would fill its subplot.
_FOOTER_WIDTH = 150  # In characters, per two subplots.

MetricGetter = Callable[[Row], float | None]


def _assign_styles(rows: list[Row]) -> dict[str, Style]:
    """Return a line style per implementation. Markers differ too, because lines with equal values overlap."""
    names = list(dict.fromkeys(row.contender for row in rows))
    styles = {}
    for pattern, colors, line_style in (
        (f"{FLASHPOS_NAME}.*", _FLASHPOS_COLORS, "-"),
        (BASELINE_PATTERN, _BASELINE_COLORS, "-"),
        (f"{LOWER_BOUND_PREFIX}.*", _LOWER_BOUND_COLORS, "--"),
    ):
        matching_names = [name for name in names if re.fullmatch(pattern, name, re.DOTALL)]
        for name, color, marker in zip(matching_names, cycle(colors), cycle(_MARKERS), strict=False):
            emphasis = {"linewidth": 2.4, "zorder": 3} if name == FLASHPOS_NAME else {"linewidth": 1.1, "markersize": 4}
            styles[name] = {"color": color, "linestyle": line_style, "marker": marker, **emphasis}
    return styles


def _format_status(row: Row) -> str:
    return _STATUS_LABELS.get(row.status, row.status)


def _format_label(rows: list[Row]) -> str:
    """Return the label for one implementation's rows, with the reason for each missing measurement."""
    name = rows[0].contender
    failed_rows = (row for row in rows if row.status != "ok")
    reasons = []
    for status, status_rows in group_rows(failed_rows, _format_status).items():
        lengths = ", ".join(format_length(row.size) for row in status_rows)
        reasons.append(status if status_rows == rows else f"{status} at {lengths}")
    return escape_text(f"{name} ({'; '.join(reasons)})" if reasons else name)


def _format_duration(microseconds: float) -> str:
    value, unit = (microseconds, "µs") if microseconds < 999.5 else (microseconds / 1000, "ms")
    return f"{value:.3g} {unit}" if value < 999.5 else f"{value:,.0f} {unit}"


def _draw_legend(axes: Axes, offset_lines: float) -> None:
    """Draw the legend `offset_lines` lines of text below the axes, where it neither narrows nor covers the plot."""
    axes.legend(
        handles=[line for line in axes.lines if not str(line.get_label()).startswith("_")],
        ncols=2,
        fontsize="x-small",
        frameon=False,
        columnspacing=1,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=1.9 * offset_lines,
    )


def _draw_lines(axes: Axes, rows: list[Row], lengths: list[int], get_metric: MetricGetter) -> None:
    """Draw one line per implementation. The lengths are evenly spaced, so that their tick labels fit."""
    styles = _assign_styles(rows)
    for name, implementation_rows in group_rows(rows, lambda row: row.contender).items():
        length_indices = [lengths.index(row.size) for row in implementation_rows]
        values = [get_metric(row) or math.nan for row in implementation_rows]
        style = {"linestyle": ""} if all(map(math.isnan, values)) else styles[name]
        axes.plot(length_indices, values, label=_format_label(implementation_rows), **style)
    axes.set_xticks(range(len(lengths)), map(format_length, lengths))
    axes.set(xlabel="tokens", xlim=(-0.4, len(lengths) - 0.6))


def _annotate_speedup(axes: Axes, length_index: int, speedup: float) -> None:
    axes.annotate(
        format_speedup(speedup),
        (length_index, speedup),
        (0, 7 if speedup > 0.995 else -14),
        textcoords="offset points",
        ha="center",
        size="small",
        color="tab:red",
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 0.6},
    )


def _draw_speedups(axes: Axes, rows: list[Row], time_name: str, eager: bool) -> None:
    """Draw speedups against the length. Times span orders of magnitude, which would hide even a 50% difference."""
    rows_by_length = group_rows(rows, lambda row: row.size)
    lengths = list(rows_by_length)
    if find_fastest_row(rows, eager=eager):
        baseline_pattern, baseline_name = BASELINE_PATTERN, "the fastest baseline"
    else:
        baseline_pattern, baseline_name = FLASHPOS_NAME, FLASHPOS_NAME
    baseline_times = {
        length: get_time_us(baseline_row, eager)
        for length, case_rows in rows_by_length.items()
        if (baseline_row := find_fastest_row(case_rows, baseline_pattern, eager))
    }

    def get_speedup(length: int, time_us: float | None) -> float | None:
        baseline_us = baseline_times.get(length)
        return baseline_us / time_us if baseline_us and time_us else None

    def get_row_speedup(row: Row) -> float | None:
        return get_speedup(row.size, get_time_us(row, eager))

    _draw_lines(axes, rows, lengths, get_row_speedup)
    speedups = [speedup for row in rows if (speedup := get_row_speedup(row))]
    # The axis spans at least 0.5× to 2×, so that a difference of a few percent is not magnified.
    y_min, y_max = min([*speedups, 0.6]) / 1.25, max([*speedups, 1.5]) * 1.5
    roofline_speedups = [
        get_speedup(length, max(row.limit_us or 0 for row in case_rows)) or math.nan
        for length, case_rows in rows_by_length.items()
    ]
    if not all(map(math.isnan, roofline_speedups)):
        is_visible = any(speedup < y_max for speedup in roofline_speedups)
        label = _ROOFLINE_LABEL if is_visible else f"{_ROOFLINE_LABEL} (above the axis range)"
        axes.plot(roofline_speedups, **REFERENCE_LINE_STYLE, label=label)
    set_speedup_axis(axes, "y", y_min, y_max)
    axes.axhline(1, color="0.85", linewidth=4, zorder=0)

    # The batch size can shrink as the length grows. Unlabelled, that would look like a decrease in time.
    batch_sizes = {row.size: row.figures["batch"] for row in rows if "batch" in row.figures}
    shows_batch_size = any(batch_size != 1 for batch_size in batch_sizes.values())
    tick_labels = []
    for length_index, (length, case_rows) in enumerate(rows_by_length.items()):
        flashpos_row = find_fastest_row(case_rows, FLASHPOS_NAME, eager)
        flashpos_us = get_time_us(flashpos_row, eager) if flashpos_row else None
        batch_line = [f"batch {batch_sizes[length]:g}"] if shows_batch_size and length in batch_sizes else []
        time_line = _format_duration(flashpos_us) if flashpos_us else ""
        tick_labels.append("\n".join([format_length(length), *batch_line, time_line]))
        if speedup := get_speedup(length, flashpos_us):
            _annotate_speedup(axes, length_index, speedup)
        elif flashpos_us:
            axes.annotate("no baseline time\nto compare", (length_index, 1.1), ha="center", size="small")
    axes.set_xticks(range(len(lengths)), tick_labels, size="small")
    axes.set(xlabel=f"tokens, and flashpos's {time_name}", ylabel=f"speedup over {baseline_name}\n(higher is faster)")
    _draw_legend(axes, 3.4 + shows_batch_size)


def _draw_bars(axes: Axes, rows: list[Row], metric_label: str, get_metric: MetricGetter) -> None:
    styles = _assign_styles(rows)
    for row in rows:
        value = get_metric(row)
        bar = axes.barh(_format_label([row]), value or 0, color=styles[row.contender]["color"])
        axes.bar_label(bar, ["" if value is None else f"{value:,.1f}"], padding=2, size="small")
    axes.set(xlabel=f"{metric_label}, at {format_length(rows[0].size)} tokens", xmargin=0.3)
    axes.set_ylim(max(len(rows), _MIN_BAR_SLOTS), -0.6)
    if roofline_us := max(row.limit_us or 0 for row in rows):
        axes.axvline(roofline_us, **REFERENCE_LINE_STYLE, label=_ROOFLINE_LABEL)
        _draw_legend(axes, 2.6)


def _draw_group(axes: Axes, rows: list[Row], mode: str, eager: bool) -> None:
    """Draw lines against the length, or bars for a single length. Untimed rows show "saving" or their first metric."""
    rows = sorted(rows, key=lambda row: row.size)
    has_times = any(get_time_us(row, eager) for row in rows)
    if not has_times:
        metric_names = [name for row in rows for name in row.figures]
        metric_name = "saving" if "saving" in metric_names else metric_names[0]
    elif not eager and any(row.device_us for row in rows):
        metric_name = "device time"
    else:
        metric_name = "host time" if mode in ("counts", "dry sweep") else "eager time"

    def get_metric(row: Row) -> float | None:
        return get_time_us(row, eager) if has_times else row.figures.get(metric_name)

    rows = [row for row in rows if row.status != "ok" or get_metric(row) is not None]
    lengths = sorted({row.size for row in rows})
    if has_times and (mode == "gpu" or len(lengths) > 1):
        _draw_speedups(axes, rows, metric_name, eager)
    elif len(lengths) == 1:
        metric_label = f"{metric_name}, µs (lower is better)" if has_times else escape_text(metric_name)
        _draw_bars(axes, rows, metric_label, get_metric)
    else:
        _draw_lines(axes, rows, lengths, get_metric)
        axes.set(ylabel=escape_text(metric_name), ylim=(0, None))
        _draw_legend(axes, 2.6)


def plot_results(results: Results, group: str = "", eager: bool = False) -> Figure:
    """Plot the groups whose names contain `group`. Groups without measurements are listed in the footer."""
    all_groups = group_rows(results.rows, lambda row: row.group)
    selected_groups = {name: rows for name, rows in all_groups.items() if group in name}
    if not selected_groups:
        raise ValueError(f"no group's name contains {group!r}: the results have {list(all_groups) or 'no rows'}")
    measured_groups = {
        name: rows
        for name, rows in selected_groups.items()
        if any(get_time_us(row, eager) or row.figures for row in rows)
    }
    unmeasured_names = "; ".join(
        f"{name} ({_format_status(rows[0])})" for name, rows in selected_groups.items() if name not in measured_groups
    )
    if not measured_groups:
        raise ValueError(f"there are no measurements to plot in {unmeasured_names}")
    column_count = 2 if len(measured_groups) <= 4 else 3
    figure, subplots = create_subplots(len(measured_groups), columns=column_count, size=(6.2, 5))
    for axes, (name, rows) in zip(subplots, measured_groups.items(), strict=True):
        _draw_group(axes, rows, results.mode, eager)
        axes.set_title(escape_text(name))
    figure.suptitle(format_provenance(results))
    if unmeasured_names:
        width = _FOOTER_WIDTH * min(len(measured_groups), column_count) // 2
        figure.supxlabel(escape_text(textwrap.fill(f"No measurements for: {unmeasured_names}", width)), size="small")
    return figure
