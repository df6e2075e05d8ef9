"""The `flashpos bench` command: selects the mode and the cases, runs them, and saves and prints the results."""

import contextlib
import functools
import itertools
import math
import time
from collections.abc import Generator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from flashpos_bench import results
from flashpos_bench.benchmark import report, runner, suite, without_gpu
from flashpos_bench.benchmark.case import Case
from flashpos_bench.benchmark.sweep import adapt_for_dry_run, list_sweep_cases
from flashpos_bench.common import output_files, terminal
from flashpos_bench.common.selection import OnlyOption, WorkersOption, filter_by_name
from flashpos_bench.common.workers import WorkerPool, get_default_worker_count
from flashpos_bench.results import FLASHPOS_NAME, Results, Row
from flashpos_bench.simulation import dry_run
from flashpos_bench.simulation.interpreter import use_interpreter

SecondsOption = Annotated[
    float | None, typer.Option(min=1, help="Stop after this many seconds, and keep the results measured so far.")
]
_OutputOption = Annotated[Path, typer.Option("--out", "-o", help="The JSON results file, saved after each case.")]
_BASELINE_PACKAGES = ("transformers", "liger-kernel", "flash-attn", "flashinfer-python", "nvidia-cudnn-frontend")
_DEFAULT_SM = 90

# Yields the result rows of one case at a time.
_RowGenerator = Generator[list[Row], None, None]


def compute_deadline(seconds: float | None) -> float:
    """Return the `time.monotonic` value `seconds` from now, or infinity if `seconds` is None."""
    if seconds is None:
        return math.inf
    if math.isnan(seconds):
        raise ValueError("--seconds must be a number, got nan")
    return time.monotonic() + seconds


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def _run_timed_cases(
    cases: list[Case], device: str, worker_count: int, deadline: float, peak_rates: dict[str, float]
) -> _RowGenerator:
    # On a CPU, Liger's kernels need Triton's interpreter.
    setup = None if device == "cuda" else use_interpreter
    with WorkerPool(min(worker_count, len(cases)), setup) as pool:
        yield from runner.measure_cases(pool, cases, device, peak_rates, deadline)


def _run_cases_without_gpu(cases: list[Case], sm: int, worker_count: int, deadline: float) -> _RowGenerator:
    """Run the counting cases in Triton's interpreter and, concurrently, dry-run the others for `sm`."""
    counting_cases = [case for case in cases if case in without_gpu.COUNTING_CASES]
    dry_run_cases = [case for case in cases if case not in counting_cases]
    dry_run_worker_count = max(worker_count - bool(counting_cases), 1)
    with (
        WorkerPool(1, use_interpreter) as interpreter_pool,
        WorkerPool(dry_run_worker_count, functools.partial(dry_run.use_null_driver, sm)) as dry_run_pool,
    ):
        task_results = itertools.chain(
            interpreter_pool.map(without_gpu.count_case_work, counting_cases, deadline=deadline),
            dry_run_pool.map(without_gpu.dry_run_case, dry_run_cases, deadline=deadline),
        )
        for case, (_, task_result) in zip(counting_cases + dry_run_cases, task_results, strict=True):
            yield runner.convert_to_rows(case, task_result)


def _run_dry_sweep(
    cases: list[Case], architectures: Sequence[int], worker_count: int, deadline: float
) -> _RowGenerator:
    """Dry-run the cases of one architecture at a time, because a worker's null driver simulates only one."""
    for sm in architectures:
        arch_cases = [case for case in cases if case.group.startswith(f"sm_{sm} ")]
        yield from _run_cases_without_gpu(arch_cases, sm, worker_count, deadline)


def _select_cases(mode: str, architectures: Sequence[int], pattern: str) -> list[Case]:
    if mode == "dry sweep":
        cases = [adapt_for_dry_run(case, sm) for case in list_sweep_cases() for sm in architectures]
    elif mode == "counts":
        cases = without_gpu.COUNTING_CASES + without_gpu.HOST_TIME_CASES
    else:
        cases = {"gpu": suite.list_cases, "tiny": suite.list_tiny_cases, "sweep": list_sweep_cases}[mode]()
    return filter_by_name(cases, pattern, lambda case: case.label)


def _select_mode(tiny: bool, sweep: bool, architectures: Sequence[int]) -> str:
    """Validate the options and return the value for `Results.mode`."""
    for sm in architectures:
        dry_run.validate_arch(sm)
    if tiny and (sweep or architectures):
        raise ValueError("--tiny cannot be combined with --sweep or --sm")
    if len(architectures) > 1 and not sweep:
        raise ValueError(f"more than one --sm requires --sweep, got {len(architectures)} values")
    import torch

    uses_gpu = not architectures and torch.cuda.is_available()
    if tiny:
        return "tiny"
    if sweep:
        return "sweep" if uses_gpu else "dry sweep"
    return "gpu" if uses_gpu else "counts"


def run_bench_command(
    out: _OutputOption = Path("bench.json"),
    only: OnlyOption = "",
    sweep: Annotated[bool, typer.Option("--sweep", help="Benchmark every function on untuned shapes.")] = False,
    sm: Annotated[
        list[int] | None, typer.Option(help="Dry-run for this compute capability instead of timing on a GPU.")
    ] = None,
    tiny: Annotated[
        bool, typer.Option("--tiny", help="Smoke-test the timing code and the baselines on the CPU.")
    ] = False,
    seconds: SecondsOption = None,
    workers: WorkersOption = None,
    list_cases: Annotated[bool, typer.Option("--list", help="List the case names without running them.")] = False,
    show: Annotated[Path | None, typer.Option(help="Print the tables of a saved results file and exit.")] = None,
) -> None:
    """Benchmark flashpos against baselines. Without a GPU, report tiles, bytes, registers and host time."""
    if show is not None:
        return report.print_results(results.load(show))
    deadline = compute_deadline(seconds)
    output_files.validate_writable(out)
    if out.exists():
        results.load(out)  # Raises unless it is a results file, so that no other file is overwritten.
    mode = _select_mode(tiny, sweep, sm or ())
    architectures = list(dict.fromkeys(sm or [_DEFAULT_SM]))
    cases = _select_cases(mode, architectures, only)
    if list_cases:
        return terminal.print_message("\n".join(case.label for case in cases))

    device = "cuda" if mode in ("gpu", "sweep") else "cpu"
    worker_count = workers or (1 if tiny else get_default_worker_count(device == "cuda"))
    environment = output_files.collect_environment(device, *filter(_is_installed, _BASELINE_PACKAGES))
    run_results = Results(mode, environment)
    if mode == "counts":
        run_results.environment["sm"] = architectures[0]
        row_generator = _run_cases_without_gpu(cases, architectures[0], worker_count, deadline)
    elif mode == "dry sweep":
        row_generator = _run_dry_sweep(cases, architectures, worker_count, deadline)
    else:
        row_generator = _run_timed_cases(cases, device, worker_count, deadline, run_results.ceilings)
    with contextlib.closing(row_generator):
        for rows in terminal.track_progress(row_generator, len(cases), "Measuring"):
            run_results.rows += rows
            results.save(out, run_results)
    report.print_results(run_results)
    terminal.print_message(f"Saved in {out}.")
    flashpos_failed = any(
        row.contender.startswith(FLASHPOS_NAME) and row.status in ("wrong", "failed") for row in run_results.rows
    )
    raise typer.Exit(1 if flashpos_failed else 0)
