"""Tests of crash recovery and deadlines, in the benchmark's worker processes and in bench/run_on_gpu.py."""

import importlib.util
import math
import os
import signal
import sys
import time

import pytest

import crashing_tasks
from flashpos_bench.benchmark import runner
from flashpos_bench.benchmark.case import Case
from flashpos_bench.common.workers import WorkerPool
from support import ROOT


def run_fake_case(*implementation_names, deadline=math.inf):
    """Run the fake implementations in a worker and return the (status, note) of each."""
    with WorkerPool(1) as pool:
        case = Case("group", "none", implementation_names)
        task = crashing_tasks.run_fake_implementations
        rows = runner.run_with_crash_recovery(pool.workers[0], task, case, deadline=deadline)
    return {row.contender: (row.status, row.note) for row in rows}


def test_implementation_that_crashes_its_worker_fails_only_its_own_row():
    assert run_fake_case("first", "crashes", "raises", "last") == {
        "first": ("ok", ""),
        "crashes": ("failed", "the process ended with status 7"),
        "raises": ("failed", "RuntimeError: an illegal memory access"),
        "last": ("ok", ""),
    }


def test_task_is_stopped_at_its_deadline():
    status, _ = run_fake_case("sleeps", deadline=time.monotonic() + 0.5)["sleeps"]
    assert status == "out of time"


def test_worker_setup_error_propagates_to_the_caller():
    with (
        WorkerPool(1, crashing_tasks.raise_setup_error) as pool,
        pytest.raises(ValueError, match="worker setup failed"),
    ):
        list(pool.map(abs, [-1]))


@pytest.fixture
def run_on_gpu():
    """Import bench/run_on_gpu.py as a new module."""
    spec = importlib.util.spec_from_file_location("run_on_gpu", ROOT / "bench" / "run_on_gpu.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_run_on_gpu_continues_after_a_stage_fails_or_times_out(run_on_gpu, monkeypatch, tmp_path, capsys):
    programs = {"tests": "raise SystemExit(3)", "tune": "import time; time.sleep(60)", "bench": "print('rows')"}
    monkeypatch.setattr(
        run_on_gpu, "build_stage_commands", lambda stage, *_: [[sys.executable, "-S", "-c", programs[stage]]]
    )
    monkeypatch.setattr(run_on_gpu, "STAGE_WEIGHTS", {"tests": 12, "tune": 1, "bench": 12})
    original_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a shell's background job.
    try:
        assert run_on_gpu.main([str(tmp_path), "--seconds", "6"]) == 1
    finally:
        signal.signal(signal.SIGINT, original_handler)
    assert capsys.readouterr().out.endswith("tests: failed with status 3\ntune: out of time\nbench: ok\n")
    assert (tmp_path / "bench.log").read_text().endswith("rows\n")


def test_run_on_gpu_logs_test_failures_before_pytest_is_killed(run_on_gpu, monkeypatch, tmp_path):
    # The second test waits until the first failure is in the log, then kills its parent, the xdist controller.
    (tmp_path / "test_killed.py").write_text(
        "import os, time\n"
        "def test_first(): assert 'this' == 'that'\n"
        "def test_second():\n"
        "    for _ in range(200):\n"
        "        if 'that' in open('tests.log').read(): break\n"
        "        time.sleep(0.02)\n"
        "    os.kill(os.getppid(), 9)\n"
    )
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    (command,) = run_on_gpu.build_stage_commands("tests", tmp_path, 60, None)
    environment, log_path = run_on_gpu.build_stage_environment("tests", tmp_path, ""), tmp_path / "tests.log"
    monkeypatch.setattr(run_on_gpu, "ROOT", tmp_path)
    assert run_on_gpu.run_command(command, environment, log_path, time.monotonic() + 60) == "failed with status -9"
    assert "assert 'this' == 'that'" in log_path.read_text()
    monkeypatch.setitem(run_on_gpu.LOG_TAIL_LINE_COUNTS, "tests", 1)
    assert run_on_gpu.summarize_log("tests", log_path)[-1].endswith(" test_killed.py::test_first")


def test_run_on_gpu_writes_at_most_eight_files_and_uses_the_tuned_table(run_on_gpu, tmp_path):
    output_paths = {
        argument
        for stage in run_on_gpu.STAGE_WEIGHTS
        for command in run_on_gpu.build_stage_commands(stage, tmp_path, 60, None)
        for argument in command
        if argument.startswith(str(tmp_path))
    }
    log_count = len(run_on_gpu.STAGE_WEIGHTS)
    assert len(output_paths) + log_count <= 8
    (tmp_path / "tile_table.json").touch()
    environment = run_on_gpu.build_stage_environment("bench", tmp_path, "site")
    assert environment["FLASHPOS_TILE_TABLE"] == str(tmp_path / "tile_table.json")
    assert "site" in environment["PYTHONPATH"].split(os.pathsep)


@pytest.mark.parametrize("option", [("--wheels", "nonexistent"), ("--only", "sweep=x"), ("--seconds", "0")])
def test_run_on_gpu_rejects_invalid_options_before_writing_files(run_on_gpu, tmp_path, option):
    with pytest.raises(SystemExit) as exit_info:
        run_on_gpu.main([str(tmp_path / "out"), *option])
    assert exit_info.value.code == 2 and not any(tmp_path.iterdir())
