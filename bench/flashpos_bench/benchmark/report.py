"""Prints benchmark results as terminal tables."""

from collections.abc import Sequence

from flashpos_bench.benchmark import sweep, targets
from flashpos_bench.benchmark.comparison import compute_speedup, format_speedup, group_rows, group_rows_by_case
from flashpos_bench.common import terminal
from flashpos_bench.results import Results, Row

_CAPTIONS_BY_MODE = {
    "gpu": "Timed on {device}{commit}.",
    "sweep": "Timed on {device}{commit}.",
    "tiny": "Smoke test with tiny sizes on a CPU. These times do not indicate performance.",
    "counts": "Counts, not GPU times. Host times are from dry runs on {device} and exclude driver overhead.",
    "dry sweep": "Dry runs, not GPU times. Host times were measured on {device} and exclude driver overhead.",
}
_PEAK_RATE_UNITS = {
    "bytes_per_s": "TB/s in a copy",
    "flop_per_s": "TFLOP/s in a bf16 matmul",
    "fp32_flop_per_s": "TFLOP/s in an fp32 matmul",
}
_LEGEND = (
    "Device time is from CUDA graph replay, and eager time from ordinary calls. Peak memory excludes the inputs.\n"
    "'of limit' is the roofline time without tile pruning over the measured time. A read-only kernel can exceed 1.\n"
    "A 'bound:' row does less work than its case requires, and is never used as a baseline."
)


def format_number(value: float | None) -> str:
    """Format integers and values of at least 100 without decimals, and other values with three significant digits."""
    if value is None:
        return ""
    if value == int(value) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def _format_metrics(row: Row, wall_time_label: str) -> dict[str, str]:
    """Return the metrics that `row` has, formatted and keyed by column name."""
    peak_mib = None if row.peak_bytes is None else round(row.peak_bytes / 2**20, 1)
    metrics = {"device µs": row.device_us, f"{wall_time_label} µs": row.wall_us, "peak MiB": peak_mib, **row.figures}
    return {name: format_number(value) for name, value in metrics.items() if value is not None}


def _format_note(row: Row) -> str:
    return row.note if row.status == "ok" else f"{row.status}: {row.note}"


def _print_rows(title: str, rows: Sequence[Row], wall_time_label: str, include_group: bool = False) -> None:
    if not rows:
        return
    metrics_by_row = [_format_metrics(row, wall_time_label) for row in rows]
    metric_names = list(dict.fromkeys(name for metrics in metrics_by_row for name in metrics))
    table_rows = []
    for row, metrics in zip(rows, metrics_by_row, strict=True):
        case_label = f"{row.group} @{row.size}" if include_group else f"{row.size:,}"
        metric_cells = [metrics.get(name, "") for name in metric_names]
        table_rows.append([case_label, row.contender, *metric_cells, _format_note(row)])
    terminal.print_table(title, ["case" if include_group else "tokens", "", *metric_names, ""], table_rows)


def _print_group(group: str, rows: Sequence[Row]) -> None:
    """Print the table of one group, and each distinct failure below it: as a column, failures would be too wide."""
    rows = sorted(rows, key=lambda row: row.size)
    _print_rows(group, [row for row in rows if row.status == "ok"], "eager")
    failures = group_rows((row for row in rows if row.status != "ok"), lambda row: (row.contender, _format_note(row)))
    for (implementation_name, note), failed_rows in failures.items():
        sizes = ", ".join(f"@{row.size}" for row in failed_rows)
        terminal.print_message(f" {implementation_name} has no result in {group} {sizes}. {note}")
    if failures:
        terminal.print_message("")


def _print_speedups(rows: Sequence[Row]) -> None:
    table_rows = []
    for rows_in_group in group_rows(rows, lambda row: row.group).values():
        for (group, size), case_rows in sorted(group_rows_by_case(rows_in_group).items()):
            has_device_time = any(row.device_us for row in case_rows)
            device_speedup = compute_speedup(case_rows) if has_device_time else None
            speedups = device_speedup, compute_speedup(case_rows, eager=True)
            if any(speedups):
                cells = [
                    f"{format_speedup(speedup.ratio)} {speedup.baseline}" if speedup else "" for speedup in speedups
                ]
                table_rows.append([group, f"{size:,}", *cells])
    if table_rows:
        title = "Speedup of flashpos over the fastest measured baseline: below 1× is slower"
        terminal.print_table(title, ["group", "tokens", "device time", "eager time"], table_rows)


def _print_targets(rows: Sequence[Row], title: str) -> None:
    table_rows = [
        [
            result.target.group,
            f"{result.size:,}",
            result.description,
            format_number(result.target.min_value),
            format_number(result.value) if result.value is None or result.value >= 10 else f"{result.value:.3f}",
            result.status,
        ]
        for result in targets.evaluate_targets(rows)
    ]
    if table_rows:
        terminal.print_table(title, ["group", "tokens", "metric", "minimum", "measured", ""], table_rows)


def _print_slowdowns(rows: Sequence[Row]) -> None:
    """Print the sweep's cases by increasing slowdown, so that the end of a log shows the worst."""
    slowdowns = [
        (slowdown, case_rows[0])
        for case_rows in group_rows_by_case(rows).values()
        if (slowdown := sweep.compute_slowdown(case_rows))
    ]
    table_rows = [
        [f"{row.group} @{row.size}", *map(format_number, (row.device_us, row.wall_us, ratio)), baseline]
        for (ratio, baseline), row in sorted(slowdowns, key=lambda pair: pair[0])
    ]
    title = "Slowdown: flashpos's time divided by the baseline's"
    terminal.print_table(title, ["case", "device µs", "eager µs", "slowdown", "baseline"], table_rows)


def _print_caption(results: Results) -> None:
    device, commit = results.environment.get("device"), results.environment.get("commit")
    caption = _CAPTIONS_BY_MODE.get(results.mode, "")
    terminal.print_message(caption.format(device=device, commit=f", at commit {commit}" if commit else ""))
    if results.ceilings and results.mode != "tiny":
        peak_rates = [
            f"{format_number(rate / 1e12)} {_PEAK_RATE_UNITS.get(name, name)}"
            for name, rate in results.ceilings.items()
        ]
        terminal.print_message(f"Measured peak rates: {', '.join(peak_rates)}.")
    if results.mode == "gpu":
        terminal.print_message(_LEGEND)
    if timed_out_cases := group_rows_by_case(row for row in results.rows if row.status == "out of time"):
        labels = "; ".join(f"{group} @{size}" for group, size in timed_out_cases)
        # An incomplete sweep has dozens of them, with long labels.
        details = "" if "sweep" in results.mode else f": {labels}"
        terminal.print_message(f"The time limit was reached before {len(timed_out_cases)} cases finished{details}.")


def print_results(results: Results) -> None:
    """Print the tables for `results.mode`, followed by a caption that says how they were measured."""
    mode = results.mode
    rows = [row for row in results.rows if row.status != "out of time"]
    kernel_rows = [row for row in rows if "registers" in row.figures]
    call_rows = [row for row in rows if "registers" not in row.figures]
    if mode == "sweep":
        _print_slowdowns(rows)
    elif mode == "dry sweep":
        _print_rows("Calls", [row for row in call_rows if row.status == "ok"], "host", include_group=True)
        title = f"Performance warnings among {len(kernel_rows)} kernels"
        _print_rows(title, [row for row in kernel_rows if row.note], "host", include_group=True)
    elif mode == "counts":
        for category, category_rows in group_rows(call_rows, lambda row: row.group.partition(":")[0]).items():
            _print_rows(category.capitalize(), category_rows, "host", include_group=True)
        _print_rows(f"Machine code for sm_{results.environment.get('sm')}", kernel_rows, "host", include_group=True)
    else:
        for group, rows_in_group in group_rows(rows, lambda row: row.group).items():
            _print_group(group, rows_in_group)
    if mode == "gpu":
        _print_speedups(rows)
    if mode in ("sweep", "dry sweep"):
        _print_rows("Rows with no result", [row for row in rows if row.status != "ok"], "eager", include_group=True)
    elif mode != "tiny":
        _print_targets(results.rows, "Targets for an H100" if mode == "gpu" else "Targets")
    _print_caption(results)
