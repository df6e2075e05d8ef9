"""Tests of `flashpos bench`: implementations and timing at tiny sizes, targets, reports and the modes without a GPU."""

import itertools
import json
import re
from dataclasses import asdict, replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import flashpos as fp
from flashpos_bench import cli, results
from flashpos_bench.benchmark import comparison, measure, suite, sweep, targets, timing, without_gpu
from flashpos_bench.benchmark.workloads import WORKLOADS, create_workload, flex
from flashpos_bench.results import Row
from support import DEVICE, ROOT

VERSION_1_RESULTS_PATH = ROOT / "tests/data" / "bench_v1.json"
H100_RESULTS_PATH = ROOT / "bench" / "results" / "bench-h100-f058b6e.json"
GPU_ONLY_IMPLEMENTATIONS = ("flash-attn", "FlashInfer", "FlashInfer, decode apart", "cuDNN front end")
requires_interpreter = pytest.mark.skipif(torch.cuda.is_available(), reason="requires Triton's interpreter")


def run_bench(*arguments):
    """Run `flashpos bench` in this process and return its exit code."""
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["bench", *map(str, arguments)])
    return exit_info.value.code


def generate_distinct_cases():
    """Yield tiny cases that run each implementation once per workload, mask and direction."""
    # These differ from "FlexAttention" only in their GPU kernel options.
    flex_variants = list(flex.KERNEL_OPTIONS)[1:]
    sweep_cases = [suite.shrink_case(replace(case, size=9)) for case in sweep.ENTRY_POINTS]
    seen = set()
    for case in [*suite.list_tiny_cases(), *sweep_cases]:
        features = case.workload, case.backward, case.ragged, case.window, case.causal, case.model_config
        new_names = [
            name for name in case.implementations if (features, name) not in seen and name not in flex_variants
        ]
        seen |= {(features, name) for name in new_names}
        if new_names:
            yield pytest.param(replace(case.with_implementations(*new_names), size=min(case.size, 9)), id=case.group)


@requires_interpreter
@pytest.mark.parametrize("case", list(generate_distinct_cases()))
def test_each_implementation_matches_the_reference(case):
    for row in measure.validate_case(case, "cpu"):
        is_flex_backward = case.backward and row.contender in flex.KERNEL_OPTIONS
        requires_gpu = row.contender in GPU_ONLY_IMPLEMENTATIONS or is_flex_backward
        assert row.status == "ok" or (requires_gpu and row.status == "missing"), row


def test_implementation_names_exist_and_every_target_has_a_case():
    cases = suite.list_cases() + without_gpu.COUNTING_CASES + without_gpu.HOST_TIME_CASES
    for case in cases:
        names = set(case.implementations) - {without_gpu.LIGER_BASELINE_NAME}
        assert names <= set(WORKLOADS[case.workload].implementations)
    metrics = dict.fromkeys(("of limit", "saving", "tokens/s", "TFLOP/s"), 1.0)
    rows = [
        Row(case.group, case.size, name, device_us=1, wall_us=1, figures=metrics)
        for case in cases
        for name in case.implementations
    ]
    target_results = list(targets.evaluate_targets(rows))
    assert {result.target for result in target_results} == set(targets.TARGETS)
    assert all(result.value == 1 for result in target_results)


def test_targets_use_the_fastest_baseline_and_ignore_lower_bounds():
    times_us = {
        "flashpos": 10,
        "flashpos, no skipping": 20,
        "FlexAttention": 40,
        "FlexAttention, TMA": 21,
        "bound: x": 1,
    }
    rows = [Row("ALiBi forward", 16384, name, device_us=time_us) for name, time_us in times_us.items()]
    actual = [(result.value, result.status) for result in targets.evaluate_targets(rows)]
    assert actual == [(2.1, "MISSED"), (1.05, "MISSED")]
    assert [result.status for result in targets.evaluate_targets(rows[:1])] == ["no result"]


@pytest.mark.parametrize("group", ["packed", "padded", "windowed"])
def test_block_mask_and_flop_count_match_the_dense_mask(group):
    case = replace(next(case for case in suite.MASKED_CASES if case.group == group), size=1100, batch_size=2)
    workload = create_workload(replace(case, window=case.window and 300), "cpu")
    (batch_size, seqlen), mask_mod = workload.batch_shape, workload.make_mask_mod()
    actual = flex.make_block_mask(mask_mod, batch_size, seqlen, "cpu")
    expected = create_block_mask(mask_mod, batch_size, 1, seqlen, seqlen, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(actual, name), getattr(expected, name))
    positions = torch.arange(seqlen)
    dense_mask = mask_mod(torch.arange(batch_size)[:, None, None], 0, positions[:, None], positions)
    unmasked_pairs = dense_mask.expand(batch_size, -1, -1).sum()
    assert workload.count_flops() == 4 * case.num_heads * case.head_dim * unmasked_pairs


@pytest.mark.parametrize(
    "corrupt",
    [lambda out: out * 1.1, lambda out: out * torch.nan, lambda out: 2 * out - out.detach()],
    ids=["scaled output", "NaN output", "doubled gradient"],
)
def test_wrong_output_or_gradient_is_not_timed(monkeypatch, corrupt):
    attention = fp.attention
    monkeypatch.setattr(fp, "attention", lambda *tensors, **options: corrupt(attention(*tensors, **options)))
    case = suite.shrink_case(replace(suite.ALIBI_TRAINING.with_implementations("flashpos", "SDPA, dense bias"), size=9))
    flashpos_row, baseline_row = measure.measure_case(case, "cpu", {})
    assert (flashpos_row.status, flashpos_row.time_us) == ("wrong", None)
    assert baseline_row.status == "ok" and baseline_row.time_us > 0


@pytest.mark.parametrize(
    "case",
    [suite.ROPE.with_implementations("flashpos", "eager"), suite.ALIBI_DECODE.with_implementations("flashpos", "SDPA")],
)
def test_device_time_and_peak_memory_are_measured_only_on_a_gpu(case):
    for row in measure.measure_case(suite.shrink_case(replace(case, size=9)), DEVICE, timing.measure_peak_rates("cpu")):
        assert row.wall_us > 0 and row.limit_us > 0, row
        assert (row.device_us is not None) == (row.peak_bytes is not None) == (DEVICE == "cuda")


def test_timing_is_interleaved_and_returns_medians():
    call_order, samples = [], {"a": iter([1, 5, 2, 90]), "b": iter([1, 7, 7, 1])}
    functions = {name: lambda name=name: call_order.append(name) or next(samples[name]) for name in samples}
    medians = timing.measure_interleaved(
        functions, timer=lambda function, iterations: function(), reset=lambda: call_order.append("-")
    )
    assert medians == {"a": 5, "b": 7}
    assert "".join(call_order) == "-a-b" * 4


def test_cache_capacity_covers_all_iterations_between_resets():
    workload = create_workload(suite.shrink_case(replace(suite.ALIBI_DECODE, size=9)), "cpu")
    inputs = workload.make_inputs()
    for _ in range(timing.MAX_ITERATIONS):
        assert workload.build_flashpos()(*inputs.arguments).isfinite().all()
    workload.reset_inputs(inputs)
    assert inputs.arguments[-1].lengths.tolist() == [8]


@requires_interpreter
def test_decode_workload_keeps_tile_pruning_enabled():
    case = replace(suite.ALIBI_DECODE, size=2048, num_heads=2, num_kv_heads=2, head_dim=16, dtype="float16")
    (row,) = without_gpu.count_case_work(case)
    assert row.figures["saving"] > 1.2


def test_sweep_pairs_every_head_dim_with_every_value_of_the_other_factors():
    points = sweep.build_covering_design()
    assert len(points) < 120
    for factor in sweep.FACTORS.keys() - {"head_dim"}:
        actual_pairs = {(point.head_dim, getattr(point, factor)) for point in points}
        assert actual_pairs == set(itertools.product(sweep.FACTORS["head_dim"], sweep.FACTORS[factor]))


def test_sweep_report_is_sorted_by_slowdown(tmp_path, capsys):
    rows = [
        Row("worst", 1, "flashpos", device_us=30.0),
        Row("worst", 1, "SDPA", device_us=10.0),
        Row("best", 1, "flashpos", device_us=50.0, limit_us=40.0),
    ]
    results.save(tmp_path / "sweep.json", results.Results("sweep", {}, rows=rows))
    assert run_bench("--show", tmp_path / "sweep.json") == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines() if "@1" in line]
    assert [line[:4] for line in lines] == [["best", "@1", "50", "1.25"], ["worst", "@1", "30", "3"]]


@requires_interpreter
def test_tiny_mode_measures_and_saves_results(tmp_path, capsys):
    assert run_bench("--tiny", "--only", "sinusoidal", "--workers", 2, "--out", tmp_path / "tiny.json") == 0
    saved = results.load(tmp_path / "tiny.json")
    assert saved.mode == "tiny" and saved.environment["versions"]["triton"]
    assert len(saved.rows) == 3 and all(row.wall_us > 0 and row.limit_us > 0 for row in saved.rows)
    assert "do not indicate performance" in capsys.readouterr().out


@requires_interpreter
def test_counts_mode_reports_tiles_bytes_host_time_and_machine_code(tmp_path, capsys):
    pattern = "tiles: ALiBi forward @4096|bytes: RoPE @|apply_rope_ @"
    assert run_bench("--only", pattern, "-o", tmp_path / "counts.json") == 0
    tiles_row, bytes_row, flashpos_row, liger_row, kernel_row = results.load(tmp_path / "counts.json").rows
    assert tiles_row.figures["saving"] == pytest.approx(2.1, rel=0.15) and "sample" in tiles_row.note
    assert bytes_row.figures["bytes read"] == 8 * 64 * 128 * 2
    assert flashpos_row.wall_us > 0 and liger_row.wall_us > 0 and flashpos_row.device_us is None
    assert kernel_row.contender == "rope_kernel"
    assert kernel_row.figures["widest load"] == 16 and kernel_row.figures["registers"] > 0
    assert "Counts, not GPU times" in capsys.readouterr().out


def test_version_1_results_file_loads_without_data_loss(capsys):
    loaded = {"kind": "benchmark", "version": 1, **asdict(results.load(VERSION_1_RESULTS_PATH))}
    assert loaded == json.loads(VERSION_1_RESULTS_PATH.read_text())
    assert run_bench("--show", VERSION_1_RESULTS_PATH) == 0
    output = capsys.readouterr().out
    assert "[bold]flash_attn" in output and "met" in output.split()


def test_report_names_the_fastest_baseline_and_the_cases_without_results(tmp_path, capsys):
    saved = results.load(H100_RESULTS_PATH)
    saved.rows = [row for row in saved.rows if row.group.startswith("RoPE attention") or row.size == 1]
    saved.rows += [Row("RoPE", size, "absent", "missing", "reason") for size in (1, 64)]
    results.save(tmp_path / "subset.json", saved)
    assert run_bench("--show", tmp_path / "subset.json") == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "RoPE 1 0.72× torch.compile 0.54× FlashInfer" in output and "commit f058b6e" in output
    assert "absent has no result in RoPE @1, @64. missing: reason" in output
    assert output.endswith("RoPE attention forward+backward @8192.")


def test_documented_speedups_match_the_results_file():
    rows_by_case = comparison.group_rows_by_case(results.load(H100_RESULTS_PATH).rows)
    measured_cases = {case for case, rows in rows_by_case.items() if comparison.compute_speedup(rows)}
    markdown = (ROOT / "docs" / "figures.md").read_text(encoding="utf-8").partition("## Method")[0]
    # Captures the group, the lengths, and the speedups in device time and in eager time.
    table_row_pattern = r"^\| ([^|]+) \| ([\dk /]+) \|[^|]+\|([^|]+)\|([^|]+)\|[^|]+\|$"
    documented_cases = set()
    for group, lengths, device_cell, eager_cell in re.findall(table_row_pattern, markdown, re.M):
        sizes = [int(text.strip("k ")) * (1024 if "k" in text else 1) for text in lengths.split("/")]
        documented_cases |= {(group, size) for size in sizes}
        has_device_time = rows_by_case[group, sizes[0]][0].device_us is not None
        for eager, cell in ((False, device_cell), (True, eager_cell)):
            ratios = [comparison.compute_speedup(rows_by_case[group, size], eager=eager).ratio for size in sizes]
            expected = " / ".join(map(comparison.format_speedup, ratios)).replace("×", "")
            assert cell.strip() == (expected if eager or has_device_time else ""), group
    assert documented_cases == measured_cases


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"version": 2}, "version 2"),
        ({"rows": [{}]}, "does not hold"),
        ({"rows": [asdict(Row("a", "b", "c"))]}, "size"),
    ],
)
def test_invalid_results_file_is_rejected_and_not_overwritten(tmp_path, capsys, overrides, expected_message):
    path, text = tmp_path / "other.json", json.dumps(json.loads(VERSION_1_RESULTS_PATH.read_text()) | overrides)
    path.write_text(text)
    assert run_bench("--tiny", "--out", path) == 1
    assert expected_message in capsys.readouterr().err and path.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--only", "("], "regular expression"),
        (["--only", "nothing at all"], "matches no case"),
        (["--sm", "75"], "got 75"),
        (["--sm", "80", "--sm", "90"], "--sweep"),
        (["--tiny", "--sweep"], "--tiny"),
    ],
)
def test_invalid_options_print_a_one_line_error(tmp_path, capsys, arguments, expected_message):
    assert run_bench("--out", tmp_path / "out.json", *arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line and not any(tmp_path.iterdir())
