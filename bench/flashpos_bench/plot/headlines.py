"""Plots the main cases of a GPU run as one bar chart of flashpos's speedup over the fastest baseline."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flashpos_bench.benchmark.comparison import Speedup, compute_speedup, format_speedup, group_rows_by_case
from flashpos_bench.plot.figures import create_subplots, escape_text, format_length, format_provenance, set_speedup_axis
from flashpos_bench.results import Results

_1K, _4K, _8K, _16K, _32K, _64K, _128K = (1024 * count for count in (1, 4, 8, 16, 32, 64, 128))
# By subplot title: (group, lengths, whether to compare eager times even if device times exist).
_HEADLINE_CASES = {
    "ALiBi": [
        ("ALiBi forward", [_1K], True),
        ("ALiBi forward", [_1K, _4K, _16K, _64K], False),
        ("ALiBi forward, inputs ×3", [_16K, _64K], False),
        ("ALiBi forward+backward", [_1K], True),
        ("ALiBi forward+backward", [_1K, _4K, _16K, _64K], False),
        ("ALiBi decode", [_4K, _16K, _64K], False),
        ("BLOOM-1b7 prefill", [_8K], True),
        ("BLOOM-1b7 decode", [_8K], True),
    ],
    "RoPE": [
        ("RoPE", [1], True),
        ("RoPE", [1, _1K, _8K, _64K], False),
        ("RoPE attention", [_1K, _8K, _32K], False),
        ("RoPE decode", [_1K, _16K, _128K], False),
        ("RoPE decode, batch 1", [_1K], True),
        ("norm, RoPE and append", [1, 256], False),
        ("Llama-3.2-1B prefill", [_8K], True),
        ("Llama-3.2-1B decode", [_1K], True),
    ],
}
_FASTER_COLOR, _SLOWER_COLOR = "tab:blue", "tab:orange"
# The x axis extends past the longest bar by this factor, so that the bar's label fits.
_LABEL_MARGIN_FACTOR = 12


def _format_case_label(group: str, length: int, eager: bool) -> str:
    label = f"{group}, {format_length(length)}"
    if length < _1K:
        label += " token" if length == 1 else " tokens"
    return f"{label}, eager" if eager else label


def _collect_speedups(results: Results, eager: bool) -> dict[str, dict[str, Speedup]]:
    """Return the speedups by subplot title and case label, omitting the cases and subplots that have none."""
    rows_by_case = group_rows_by_case(results.rows)
    speedups_by_title: dict[str, dict[str, Speedup]] = {}
    for title, cases in _HEADLINE_CASES.items():
        for group, lengths, is_eager_case in cases:
            use_eager_time = is_eager_case or eager
            for length in lengths:
                if speedup := compute_speedup(rows_by_case.get((group, length), []), eager=use_eager_time):
                    label = _format_case_label(group, length, use_eager_time)
                    speedups_by_title.setdefault(title, {})[label] = speedup
    return speedups_by_title


def _draw_speedup_bars(axes: Axes, speedups: dict[str, Speedup]) -> None:
    """Draw bars that start at 1×, so that 0.5× and 2× have the same length on the logarithmic axis."""
    ratios = [speedup.ratio for speedup in speedups.values()]
    colors = [_FASTER_COLOR if ratio >= 1 else _SLOWER_COLOR for ratio in ratios]
    axes.barh(list(speedups), [ratio - 1 for ratio in ratios], left=1, color=colors)
    for index, (ratio, baseline) in enumerate(speedups.values()):
        text = escape_text(f"{format_speedup(ratio)} {baseline}")
        axes.annotate(text, (max(ratio, 1), index), (4, 0), textcoords="offset points", va="center", size="small")
    axes.axvline(1, color="black", linewidth=1)


def plot_headlines(results: Results, eager: bool = False) -> Figure:
    speedups_by_title = _collect_speedups(results, eager)
    if not speedups_by_title:
        raise ValueError("none of the headline cases has times for both flashpos and a baseline in these results")
    ratios = [speedup.ratio for speedups in speedups_by_title.values() for speedup in speedups.values()]
    min_ratio, max_ratio = min(*ratios, 0.5), max(*ratios, 2)
    max_bar_count = max(map(len, speedups_by_title.values()))
    figure, subplots = create_subplots(len(speedups_by_title), size=(6.6, 1.5 + 0.26 * max_bar_count))
    for axes, (title, speedups) in zip(subplots, speedups_by_title.items(), strict=True):
        _draw_speedup_bars(axes, speedups)
        # The subplots share one range, so that their bar lengths are comparable.
        set_speedup_axis(axes, "x", min_ratio / 1.1, _LABEL_MARGIN_FACTOR * max_ratio, max_tick=max_ratio * 1.5)
        axes.set(title=title, ylim=(max_bar_count - 0.4, -0.6))
    figure.suptitle(f"Speedup over the fastest measured baseline\n{format_provenance(results)}")
    time_name = "Eager time" if eager else "Device time, unless marked eager"
    figure.supxlabel(f"Left of 1×, flashpos is slower. Log scale. {time_name}.", size="medium")
    return figure
