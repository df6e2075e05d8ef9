"""Speedup of flashpos over a baseline. The targets, the tables and the plots all compute it here."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from flashpos_bench.benchmark.case import LOWER_BOUND_PREFIX
from flashpos_bench.results import FLASHPOS_NAME, Row

# Matches the name of every implementation that is neither flashpos nor a lower bound.
BASELINE_PATTERN = f"(?!{FLASHPOS_NAME}|{LOWER_BOUND_PREFIX}).*"


class Speedup(NamedTuple):
    ratio: float  # The baseline's time divided by flashpos's.
    baseline: str


def group_rows[Key: Hashable](rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    """Group `rows` by `key(row)`, in order of first appearance."""
    groups: dict[Key, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def group_rows_by_case(rows: Iterable[Row]) -> dict[tuple[str, int], list[Row]]:
    """Group `rows` by (group, size)."""
    return group_rows(rows, lambda row: (row.group, row.size))


def get_time_us(row: Row, eager: bool = False) -> float | None:
    """Return the wall time if `eager` is set or the row has no device time, and otherwise the device time."""
    return row.wall_us if eager else row.time_us


def find_fastest_row(case_rows: Sequence[Row], name_pattern: str = BASELINE_PATTERN, eager: bool = False) -> Row | None:
    """Return the fastest row of one case whose implementation name matches `name_pattern`, or None if none is timed."""
    timed_rows = [row for row in case_rows if re.fullmatch(name_pattern, row.contender) and get_time_us(row, eager)]
    return min(timed_rows, key=lambda row: get_time_us(row, eager) or 0, default=None)


def compute_speedup(
    case_rows: Sequence[Row],
    baseline_pattern: str = BASELINE_PATTERN,
    eager: bool = False,
    implementation_name: str = FLASHPOS_NAME,
) -> Speedup | None:
    """Return the speedup of an implementation over the fastest matching baseline, or None if either has no time."""
    flashpos_row = find_fastest_row(case_rows, re.escape(implementation_name), eager)
    baseline_row = find_fastest_row(case_rows, baseline_pattern, eager)
    if flashpos_row is None or baseline_row is None:
        return None
    ratio = (get_time_us(baseline_row, eager) or 0) / (get_time_us(flashpos_row, eager) or 1)
    return Speedup(ratio, baseline_row.contender)


def format_speedup(ratio: float) -> str:
    """Format `ratio` with about three significant digits, which is the precision of a single run."""
    return f"{ratio:.2f}×" if ratio < 9.995 else f"{ratio:.1f}×"
