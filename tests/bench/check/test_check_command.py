"""Tests of `flashpos check`: every check passes, and wrong results, missing launches and crashes fail."""

import pytest

import flashpos as fp
from flashpos.ops.rope import rope_in_place_op, rope_op
from flashpos.schemes.scalings import SCALINGS
from flashpos_bench import cli
from flashpos_bench.check import command
from flashpos_bench.check.cases import get_checks
from flashpos_bench.check.runner import run_check
from flashpos_bench.common import schemes
from flashpos_bench.common.workers import TaskFailedError
from support import DEVICE


def apply_rope_at_wrong_position(q, k, rope, positions):
    return fp.apply_rope(q, k, rope, 1)


@pytest.mark.parametrize("name", get_checks("cpu"))
def test_each_check_launches_a_kernel_and_passes(name):
    result = run_check(name, "float16", DEVICE)
    assert result.passed, result
    assert (result.gradient is not None) == get_checks(DEVICE)[name].backward


def test_every_scaling_has_a_check():
    scaling_types = {name: type(scaling) for name, scaling in schemes.make_example_scalings(8).items() if scaling}
    assert set(scaling_types.values()) == set(SCALINGS.values())
    assert {f"RoPE, {name}" for name in scaling_types} <= set(get_checks("cpu"))


def test_command_prints_the_results_and_what_was_not_checked(capsys):
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["check", "--only", "position 10.* float32", "--workers", "1"])
    output = capsys.readouterr().out
    assert exit_info.value.code == 0
    assert "RoPE, position 10,000,000" in output and "1 of 1" in output and "Not checked here" in output


def test_wrong_output_fails(monkeypatch):
    monkeypatch.setattr(fp, "apply_rope_", apply_rope_at_wrong_position)
    assert not run_check("RoPE, half pairs", "float32", DEVICE).output.passed


def test_wrong_gradient_fails(monkeypatch):
    def apply_rope_with_doubled_gradient(*arguments):
        return [x + (x - x.detach()) for x in fp.apply_rope(*arguments)]

    monkeypatch.setattr(fp, "apply_rope_", apply_rope_with_doubled_gradient)
    result = run_check("RoPE, half pairs", "float32", DEVICE)
    assert result.output.passed and not result.passed


def test_correct_result_without_a_kernel_launch_fails(monkeypatch):
    monkeypatch.setattr("flashpos.ops.base.uses_kernels", lambda x: False)
    monkeypatch.setattr(rope_in_place_op, "_call_cache", {})
    monkeypatch.setattr(rope_op, "_call_cache", {})
    result = run_check("RoPE, half pairs", "float32", "cpu")
    assert result.output.passed and not result.passed


@pytest.mark.parametrize(("worker_crashes", "expected_status"), [(True, "FAILED: [red]crash"), (False, "FAILED")])
def test_failure_prints_a_row_and_exits_with_code_1(monkeypatch, capsys, worker_crashes, expected_status):
    def map_in_process(pool, task, items, *arguments):
        # Only the task that runs a check has extra arguments. The task that lists the checks must succeed.
        if worker_crashes and arguments:
            return [(None, TaskFailedError("[red]crash")) for _ in items]
        return [(None, task(item, *arguments)) for item in items]

    monkeypatch.setattr(command.WorkerPool, "map", map_in_process)
    monkeypatch.setattr(fp, "apply_rope_", apply_rope_at_wrong_position)
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["check", "--only", "half pairs float32"])
    output = capsys.readouterr().out
    assert exit_info.value.code == 1 and expected_status in output and "0 of 1" in output
