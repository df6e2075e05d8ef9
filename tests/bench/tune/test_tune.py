"""Tests of `flashpos tune` and of the tile table file, with real kernels at tiny sizes and mocked timings."""

import contextlib
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from commands import get_cli_error, get_cli_output
from flashpos_bench import cli
from flashpos_bench.benchmark import measure, suite, timing
from flashpos_bench.results import Row
from flashpos_bench.tune import command, tuner
from flashpos_bench.tune.tuner import TableKey, Tuner
from flashpos_kernels.runtime import tile_table, tile_table_io
from flashpos_kernels.runtime.tile_table import TileConfig
from support import DEVICE, ROOT, intercept_kernel_runs

VERSION_1_TABLE_PATH = ROOT / "tests/data" / "tile_table_v1.json"
FORWARD_KEY = TableKey("forward", "bfloat16", 128)
CURRENT, FASTER, FASTEST = TileConfig(32, 64, 4, 1), TileConfig(32, 32, 4, 1), TileConfig(16, 32, 4, 1)


class InProcessPool:
    """A fake WorkerPool, and its only Worker, that runs tasks in the test's process."""

    def __init__(self):
        self.workers = [self]

    def run(self, task, *arguments, deadline):
        return task(*arguments)

    def map(self, task, items, *arguments, deadline):
        return [(self, task(item, *arguments)) for item in items]


def get_candidate_name(config):
    return f"flashpos {tuner.format_tile_config(config)}"


def get_built_in_config(kernel):
    return TileConfig(*tile_table_io.read_table(tile_table_io.BUILT_IN_PATH)["tiles"]["90"][kernel]["16x128"])


@pytest.fixture
def table_path(tmp_path):
    return Path(shutil.copy(VERSION_1_TABLE_PATH, tmp_path))


@pytest.fixture
def run_tuner(monkeypatch, table_path, kernels):
    """Return a function that tunes one key, given a dict from each candidate to its mocked time in seconds."""
    make_timing_case = tuner.make_timing_case
    monkeypatch.setattr(
        tuner, "make_timing_case", lambda key: replace(suite.shrink_case(make_timing_case(key)), size=68, num_heads=2)
    )

    def tune_key(seconds_by_config, key=FORWARD_KEY):
        seconds_by_name = {get_candidate_name(config): seconds for config, seconds in seconds_by_config.items()}
        monkeypatch.setattr(tuner, "list_candidates", lambda key, current: list(seconds_by_config))
        monkeypatch.setattr(
            timing, "measure_interleaved", lambda functions, *_: {name: seconds_by_name[name] for name in functions}
        )
        (result,) = Tuner(table_path, 90, DEVICE).tune_keys(InProcessPool(), [key], math.inf)
        return result

    return tune_key


def test_fastest_config_is_saved_and_other_entries_are_preserved(run_tuner, table_path):
    result = run_tuner({CURRENT: 3, FASTER: 2, FASTEST: 1})
    assert (result.old_config, result.new_config, result.speedup) == (CURRENT, FASTEST, pytest.approx(3))
    expected, actual = json.loads(VERSION_1_TABLE_PATH.read_text()), tile_table_io.read_table(table_path)
    expected["tiles"]["90"]["forward"]["16x128"] = list(FASTEST[:4])
    assert actual["tiles"] == expected["tiles"]
    assert actual["tuned"]["90"]["entries"] == ["forward 16x128"] and actual["tuned"]["90"]["versions"]["torch"]


def test_fixed_max_is_a_candidate_and_is_saved_when_fastest(run_tuner, table_path):
    fixed_max_config = CURRENT._replace(use_fixed_max=1)
    assert fixed_max_config in tuner.list_candidates(FORWARD_KEY, CURRENT)
    assert run_tuner({CURRENT: 2, fixed_max_config: 1}).new_config == fixed_max_config
    assert tile_table_io.read_table(table_path)["tiles"]["90"]["forward"]["16x128"] == [*CURRENT[:4], 1]


def test_speedup_below_the_noise_threshold_keeps_the_current_config(run_tuner):
    assert run_tuner({CURRENT: 1, FASTER: 0.999}).new_config == CURRENT


def test_config_that_fails_to_compile_is_skipped(run_tuner):
    result = run_tuner({CURRENT: 2, TileConfig(24, 32, 4, 1): 1})
    assert result.new_config == CURRENT and [row.status for row in result.rows] == ["ok", "failed"]


@pytest.mark.parametrize("only_with_key_mask", [False, True])
def test_config_with_wrong_output_is_never_selected(run_tuner, only_with_key_mask):
    def corrupt_fastest_output(run_kernels, tensors):
        outputs, has_key_mask = run_kernels(), any(x.dtype == torch.bool for x in tensors)
        is_fastest = tile_table.get_tile_config(90, "forward", torch.float16, 128) == FASTEST
        if is_fastest and (has_key_mask or not only_with_key_mask):
            outputs[0].mul_(2)
        return outputs

    with intercept_kernel_runs(corrupt_fastest_output):
        result = run_tuner({CURRENT: 3, FASTER: 2, FASTEST: 1})
    assert result.new_config == FASTER and result.rows[-1].status == "wrong"


@pytest.mark.parametrize("kernel", ["rope", "key_gradient", "decode"])
def test_timing_case_launches_the_tuned_kernel(run_tuner, kernels, kernel):
    slow_config, fast_config = TileConfig(64, 64, 4, 1), TileConfig(64, 32, 4, 1)
    assert run_tuner({slow_config: 2, fast_config: 1}, FORWARD_KEY._replace(kernel=kernel)).new_config == fast_config
    assert {f"{kernel}_kernel", f"fused_{kernel}_kernel"} & set(kernels)


def test_every_table_key_has_distinct_candidates_with_the_current_config_first():
    keys, built_in = tuner.list_table_keys(), tile_table_io.read_table(tile_table_io.BUILT_IN_PATH)["tiles"]["90"]
    assert {key.label for key in keys} == {f"{kernel} {name}" for kernel in built_in for name in built_in[kernel]}
    for key in keys:
        current = TileConfig(*built_in[key.kernel][key.entry_name])
        first_candidate, *neighbours = tuner.list_candidates(key, current)
        assert first_candidate == current and len(set(neighbours) - {current}) == len(neighbours) >= 2


def test_version_1_tile_table_loads_without_data_loss(monkeypatch):
    monkeypatch.setenv("FLASHPOS_TILE_TABLE", str(VERSION_1_TABLE_PATH))
    content = json.loads(VERSION_1_TABLE_PATH.read_text())
    assert tile_table_io.read_table(VERSION_1_TABLE_PATH) == content
    for arch, entries_by_kernel in content["tiles"].items():
        for kernel, entries in entries_by_kernel.items():
            for entry_name, fields in entries.items():
                head_dim = int(entry_name.removeprefix("16x"))
                assert tile_table.get_tile_config(int(arch), kernel, torch.float16, head_dim) == TileConfig(*fields)


def test_table_with_an_unknown_version_is_not_overwritten(table_path):
    table_path.write_text('{"version": 2, "tiles": {}}')
    with pytest.raises(ValueError, match="got version 2"):
        Tuner(table_path, 90, "cpu")
    assert table_path.read_text() == '{"version": 2, "tiles": {}}'


@pytest.fixture
def mock_gpu_statuses(monkeypatch, tmp_path):
    """Mock an sm_90 GPU on which fewer stages are faster. Return a dict that overrides candidates' statuses by name."""
    statuses = {}

    def fake_measure_case(case, *_):
        num_stages = {name: config.num_stages for name, ((_, config),) in case.tile_variants}
        return [
            Row(case.group, case.size, name, statuses.get(name, "ok"), device_us=num_stages[name])
            for name in case.implementations
        ]

    def fake_validate_case(case, *_):
        return [replace(row, device_us=None) for row in fake_measure_case(case)]

    def fake_list_candidates(key, current):
        return [current, current._replace(num_stages=current.num_stages - 1)]

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "mock GPU")
    monkeypatch.setattr(command, "WorkerPool", lambda worker_count: contextlib.nullcontext(InProcessPool()))
    monkeypatch.setattr(tuner, "list_candidates", fake_list_candidates)
    monkeypatch.setattr(measure, "measure_case", fake_measure_case)
    monkeypatch.setattr(measure, "validate_case", fake_validate_case)
    return statuses


@pytest.mark.parametrize("use_environment_path", [False, True])
def test_command_writes_the_user_table_that_kernels_read(
    mock_gpu_statuses, monkeypatch, tmp_path, use_environment_path
):
    path, built_in_bytes = tmp_path / "flashpos" / "tile_table.json", tile_table_io.BUILT_IN_PATH.read_bytes()
    old_config = get_built_in_config("forward")
    assert tile_table.get_tile_config(90, "forward", torch.float16, 128) == old_config
    if use_environment_path:
        path = tmp_path / "custom.json"
        monkeypatch.setenv("FLASHPOS_TILE_TABLE", str(path))
    new_config = old_config._replace(num_stages=old_config.num_stages - 1)
    output = get_cli_output("tune", "--only", "forward 16x128", "--workers", 1)
    assert tuner.format_tile_config(new_config) in output and "1 of 1 entries" in output
    assert tile_table_io.read_table(path)["tiles"] == {"90": {"forward": {"16x128": list(new_config[:4])}}}
    assert tile_table.get_tile_config(90, "forward", torch.float16, 128) == new_config
    assert tile_table.get_tile_config(90, "decode", torch.float16, 128) == get_built_in_config("decode")
    assert tile_table_io.BUILT_IN_PATH.read_bytes() == built_in_bytes


def test_current_config_is_kept_if_it_runs_out_of_memory(mock_gpu_statuses, table_path):
    mock_gpu_statuses[get_candidate_name(TileConfig(64, 32, 4, 2))] = "out of memory"
    (result,) = Tuner(table_path, 90, "cpu").tune_keys(InProcessPool(), [FORWARD_KEY._replace(head_dim=64)], math.inf)
    assert result.new_config is None and table_path.read_bytes() == VERSION_1_TABLE_PATH.read_bytes()


@pytest.mark.parametrize("config_directory", ["", "relative"])
def test_user_table_defaults_to_the_home_directory(monkeypatch, tmp_path, config_directory):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", config_directory)
    assert tile_table_io.get_table_path() == tmp_path / ".config" / "flashpos" / "tile_table.json"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "No such file"),
        ({"tiles": []}, "tiles must be an object"),
        ({"tiles": {"sm_90": {}}}, "'sm_90'"),
        ({"tiles": {"90": {"forwards": {}}}}, "'forwards'"),
        ({"tiles": {"90": {"forward": {"16x96": [64, 64, 4, 2]}}}}, "'16x96'"),
        ({"tiles": {"90": {"forward": {"16x64": [64, 64, 4]}}}}, "tiles.90.forward.16x64 must be four integers"),
        ({"tiles": {"90": {"forward": {"16x64": [48, 64, 4, 2]}}}}, "rows of tiles.90.forward.16x64 must be a power"),
        ({"tiles": {"90": {"forward": {"16x64": [64, 2**40, 4, 2]}}}}, "columns"),
        ({"tiles": {"90": {"forward": {"16x64": [64, 64, 4, -1]}}}}, "stages"),
        ({"tiles": {}, "tuned": {"90": 1}}, "tuned.90"),
    ],
)
def test_invalid_table_error_names_the_file_and_the_field(monkeypatch, tmp_path, content, expected_message):
    path = tmp_path / "bad.json"
    monkeypatch.setenv("FLASHPOS_TILE_TABLE", str(path))
    if content:
        path.write_text(json.dumps({"version": 1, **content}))
    with pytest.raises((ValueError, FileNotFoundError), match=f"bad.json.*{expected_message}"):
        tile_table.get_tile_config(90, "decode", torch.float16, 128)
    assert expected_message in get_cli_error("bench", "--list")


def test_command_fails_without_a_gpu(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as exit_info:
        cli.main(["tune", "--out", str(tmp_path / "table.json")])
    assert exit_info.value.code == 1 and "GPU" in capsys.readouterr().err and not any(tmp_path.iterdir())
