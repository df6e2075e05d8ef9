#!/usr/bin/env python3
"""Runs the tests, tune and bench from this checkout on a GPU machine, without network access or installation.

The machine needs torch, Triton, numpy, rich and typer, and for the tests pytest and pytest-xdist. The stages share one
time budget, and time that a stage does not use goes to the later stages. A failed stage does not stop the others.
"""

import argparse
import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

ROOT = Path(__file__).resolve().parents[1]
# The relative time budget of each stage, in execution order.
STAGE_WEIGHTS = {"tests": 3, "tune": 2, "bench": 6, "sweep": 6, "sanitize": 3}
DEFAULT_STAGES = ["tests", "tune", "bench"]
TILE_TABLE_NAME = "tile_table.json"
FLASHPOS_COMMAND = [sys.executable, "-m", "flashpos_bench"]
# Subtracted from a command's --seconds, for its startup and for printing its tables.
COMMAND_OVERHEAD_SECONDS = 12
# The time between SIGINT and SIGKILL.
SHUTDOWN_TIMEOUT_SECONDS = 8
# The number of lines to print from the end of each stage's log.
LOG_TAIL_LINE_COUNTS = {"bench": 100, "tune": 32, "sweep": 30}
DEFAULT_LOG_TAIL_LINE_COUNT = 15
FAILURE_PREFIX = "FAILED NOW "


class ImmediateFailureReporter:
    """A pytest plugin that prints each failure immediately. A run that is killed never prints pytest's summary."""

    def __init__(self, config: "pytest.Config") -> None:
        self._plugin_manager = config.pluginmanager

    def pytest_runtest_logreport(self, report: "pytest.TestReport | pytest.CollectReport") -> None:
        if report.failed:
            terminal_reporter = self._plugin_manager.get_plugin("terminalreporter")
            terminal_reporter.write(f"\n{FAILURE_PREFIX}{report.nodeid}\n{report.longreprtext}\n", flush=True)

    pytest_collectreport = pytest_runtest_logreport


def pytest_configure(config: "pytest.Config") -> None:
    """Register the reporter when the tests stage loads this file as a plugin.

    Only the xdist controller registers it, because the workers send their reports there.
    """
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(ImmediateFailureReporter(config))


def build_stage_commands(stage: str, output_directory: Path, seconds: float, pattern: str | None) -> list[list[str]]:
    """Return the command lines of `stage`, for a budget of `seconds` and the tests or cases that match `pattern`."""
    if stage == "tests":
        worker_count = str(min(len(os.sched_getaffinity(0)), 16))
        pytest_command = [sys.executable, "-m", "pytest", "-n", worker_count, "--dist=worksteal"]
        report_options = ["-q", "-rfE", "--tb=short", "--durations=10"]
        plugin_options = ["-p", "no:cacheprovider", "-p", Path(__file__).stem]
        return [[*pytest_command, *report_options, *plugin_options, *(["-k", pattern] if pattern else [])]]
    only_options = ["--only", pattern] if pattern else []
    if stage == "sanitize":
        check_command = [*FLASHPOS_COMMAND, "check", *(only_options or ["--only", "bfloat16"])]
        sanitizer = ["compute-sanitizer", "--target-processes", "all", "--error-exitcode", "1", "--print-limit", "10"]
        # racecheck skips PyTorch's kernels, whose mangled names contain "_Z", and cuBLAS's kernels.
        exclusions = [word for name in ("_Z", "cublas", "nvjet") for word in ("--kernel-name-exclude", f"kns={name}")]
        tools = (["--tool", "memcheck"], ["--tool", "racecheck", *exclusions])
        # The first run fills the compilation cache, because compiling under the sanitizer is slow.
        return [check_command, *([*sanitizer, *tool, *check_command, "--workers", "4"] for tool in tools)]
    limit_options = [*only_options, "--seconds", f"{max(seconds - COMMAND_OVERHEAD_SECONDS, 1):.0f}"]
    if stage == "tune":
        return [[*FLASHPOS_COMMAND, "tune", "--out", str(output_directory / TILE_TABLE_NAME), *limit_options]]
    bench_command = [*FLASHPOS_COMMAND, "bench", *(["--sweep"] if stage == "sweep" else [])]
    return [[*bench_command, "--out", str(output_directory / f"{stage}.json"), *limit_options]]


def format_exit_status(exit_code: int) -> str:
    return f"failed with status {exit_code}" if exit_code else "ok"


def run_command(command: Sequence[str], environment: dict[str, str], log_path: Path, deadline: float) -> str:
    """Run `command` until `deadline`, append its output to `log_path`, and return its status as text."""
    with log_path.open("a") as log_file:
        print("$", *command, file=log_file, flush=True)
        if time.monotonic() >= deadline:
            return "out of time"
        # A shell's background job ignores SIGINT, and the child would inherit that.
        restore_sigint = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdout=log_file,
            stderr=log_file,
            process_group=0,
            preexec_fn=restore_sigint,
        )
        try:
            return format_exit_status(process.wait(deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            # SIGINT lets the command stop its workers and remove its temporary files.
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            return "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def build_stage_environment(stage: str, output_directory: Path, site_directory: str) -> dict[str, str]:
    """Return the environment variables for `stage`. `site_directory` holds the packages installed from --wheels."""
    source_directories = [str(ROOT / name) for name in ("kernels", "bindings", "bench")]
    python_path = os.pathsep.join(filter(None, [*source_directories, site_directory, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": python_path, "PYTHONUNBUFFERED": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    if stage != "tests" and (output_directory / TILE_TABLE_NAME).exists():
        environment["FLASHPOS_TILE_TABLE"] = str(output_directory / TILE_TABLE_NAME)
    if stage == "sanitize":
        # memcheck cannot detect an out-of-bounds access that stays inside a block of the caching allocator.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    return environment


def summarize_log(stage: str, log_path: Path) -> list[str]:
    """Return the last lines of the log, followed by the name of every failed test."""
    lines = [" ".join(line.split()) for line in log_path.read_text(errors="replace").splitlines() if line.strip()]
    failure_lines = dict.fromkeys(line for line in lines if line.startswith(FAILURE_PREFIX))
    tail_lines = lines[-LOG_TAIL_LINE_COUNTS.get(stage, DEFAULT_LOG_TAIL_LINE_COUNT) :]
    return [*(line[:160] for line in tail_lines if line not in failure_lines), *failure_lines]


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the output directory for logs and results (at most eight files)")
    parser.add_argument("--stages", nargs="+", choices=STAGE_WEIGHTS, default=DEFAULT_STAGES)
    parser.add_argument("--seconds", type=float, default=560, help="the total time budget of all stages")
    parser.add_argument("--wheels", type=Path, help="a directory of wheels, such as Liger's, to use for this run only")
    parser.add_argument(
        "--only", action="append", default=[], metavar="STAGE=PATTERN", help="run only the matching cases of a stage"
    )
    options = parser.parse_args(arguments)
    if not 0 < options.seconds < float("inf"):
        parser.error(f"--seconds must be positive and finite, got {options.seconds}")
    if options.out.exists() and not options.out.is_dir():
        parser.error(f"{options.out} is not a directory")
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels {options.wheels} contains no .whl file")
    for value in options.only:
        if "=" not in value or value.partition("=")[0] not in options.stages:
            parser.error(f"--only must be STAGE=PATTERN for one of {', '.join(options.stages)}, got {value!r}")
    if "sanitize" in options.stages and not shutil.which("compute-sanitizer"):
        parser.error("the sanitize stage needs compute-sanitizer on the PATH")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    deadline, output_directory = time.monotonic() + options.seconds, options.out.resolve()
    patterns = dict(value.split("=", 1) for value in options.only)
    stages = [stage for stage in STAGE_WEIGHTS if stage in options.stages]
    statuses_by_stage = {}
    with tempfile.TemporaryDirectory() as site_directory:
        if options.wheels:
            pip_install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile"]
            wheel_paths = options.wheels.glob("*.whl")
            exit_code = subprocess.run([*pip_install, "--target", site_directory, *wheel_paths], check=False).returncode
            statuses_by_stage["wheels"] = [format_exit_status(exit_code)]
        output_directory.mkdir(parents=True, exist_ok=True)
        for stage_index, stage in enumerate(stages):
            start, log_path = time.monotonic(), output_directory / f"{stage}.log"
            remaining_weight = sum(STAGE_WEIGHTS[name] for name in stages[stage_index:])
            seconds = (deadline - start) * STAGE_WEIGHTS[stage] / remaining_weight
            log_path.write_text("")
            environment = build_stage_environment(stage, output_directory, site_directory)
            statuses_by_stage[stage] = [
                run_command(command, environment, log_path, start + seconds)
                for command in build_stage_commands(stage, output_directory, seconds, patterns.get(stage))
            ]
            print(
                f"== {stage}, {time.monotonic() - start:.0f} s", *summarize_log(stage, log_path), sep="\n", flush=True
            )
    print(*(f"{stage}: {', '.join(statuses)}" for stage, statuses in statuses_by_stage.items()), sep="\n")
    return int(any(status != "ok" for statuses in statuses_by_stage.values() for status in statuses))


if __name__ == "__main__":
    sys.exit(main())
