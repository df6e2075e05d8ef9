"""The `flashpos tune` command: runs the tuner on the selected tile table keys and prints the results."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flashpos_bench.benchmark.command import SecondsOption, compute_deadline
from flashpos_bench.benchmark.report import format_number
from flashpos_bench.common import terminal
from flashpos_bench.common.selection import OnlyOption, WorkersOption, filter_by_name
from flashpos_bench.common.workers import WorkerPool, get_default_worker_count

if TYPE_CHECKING:
    from flashpos_bench.tune.tuner import TuningResult

_OutputOption = Annotated[
    Path | None,
    typer.Option(
        "--out",
        "-o",
        help="The tile table to write. Default: FLASHPOS_TILE_TABLE, or else ~/.config/flashpos/tile_table.json.",
    ),
]


def run_tune_command(
    out: _OutputOption = None, only: OnlyOption = "", seconds: SecondsOption = None, workers: WorkersOption = None
) -> None:
    """Autotune the tile configurations on this GPU, and write the fastest to the tile table that the kernels read."""
    deadline = compute_deadline(seconds)
    import torch

    from flashpos_bench.tune.tuner import Tuner, list_table_keys
    from flashpos_kernels.runtime.tile_table_io import get_table_path

    table_keys = filter_by_name(list_table_keys(), only, lambda key: key.label)
    if not torch.cuda.is_available():
        raise ValueError("flashpos tune requires a GPU, but torch.cuda.is_available() is False")
    major, minor = torch.cuda.get_device_capability()
    tuner = Tuner(out or get_table_path(), 10 * major + minor, "cuda")
    with WorkerPool(workers or get_default_worker_count(True)) as pool:
        results = list(terminal.track_progress(tuner.tune_keys(pool, table_keys, deadline), len(table_keys), "Tuning"))
    _print_results(results)
    measured_count = sum(result.new_config is not None for result in results)
    location = f" and saved in {tuner.path}" if measured_count else ""
    terminal.print_message(f"{measured_count} of {len(results)} entries were measured{location}.")
    raise typer.Exit(0 if measured_count else 1)


def _print_results(results: "Sequence[TuningResult]") -> None:
    from flashpos_bench.tune.tuner import format_tile_config

    candidate_rows = [
        [row.group, row.contender, format_number(row.time_us), row.status, row.note]
        for result in results
        for row in result.rows
        if row.status != "out of time"
    ]
    terminal.print_table("Candidates", ["entry", "tile configuration", "µs", "", ""], candidate_rows)
    summary_rows = [
        [
            result.table_key.label,
            format_tile_config(result.old_config),
            format_tile_config(result.new_config) if result.new_config else "not measured",
            format_number(result.speedup),
            ", ".join(f"{count} {status}" for status, count in Counter(row.status for row in result.rows).items()),
        ]
        for result in results
    ]
    terminal.print_table("Entries", ["entry", "before", "after", "speedup", "candidates"], summary_rows)
