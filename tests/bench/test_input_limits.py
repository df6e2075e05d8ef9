"""Every command rejects a file or a number that exceeds a documented limit, with a one-line error that names it."""

import json
import logging
import math
import os
import traceback

import pytest

import flashpos as fp
from commands import get_cli_error
from flashpos_kernels.runtime.json_file import read_json_object

LLAMA = {"model_type": "llama", "hidden_size": 512, "num_attention_heads": 4, "max_position_embeddings": 4096}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture(autouse=True)
def change_to_temporary_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def make_nested_json(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    "command",
    [
        "pick {}",
        "plot model {}",
        "plot bench {}",
        "plot extrapolation {}",
        "plot extension {}",
        "bench --show {}",
        "bench --out {}",
        "check",
    ],
)
def test_json_file_that_is_too_deep_or_too_large_is_rejected(monkeypatch, tmp_path, command):
    path = tmp_path / "input.json"
    if command == "check":
        monkeypatch.setenv("FLASHPOS_TILE_TABLE", str(path))
    arguments = command.format(path.name).split()
    for depth in (65, 100_000):
        path.write_text(make_nested_json(depth))
        assert "input.json is nested deeper than the limit of 64" in get_cli_error(*arguments)
    os.truncate(path, 32 * 2**20 + 1)
    assert "input.json is larger than the limit of 32 MiB" in get_cli_error(*arguments)


def test_json_file_at_both_limits_is_read(tmp_path):
    path = tmp_path / "input.json"
    path.write_text(make_nested_json(64).ljust(32 * 2**20))
    assert read_json_object(path, "the file") == json.loads(make_nested_json(64))


def test_device_files_and_pipes_are_rejected():
    os.mkfifo("pipe.png")
    assert "limit of 32 MiB" in get_cli_error("bench", "--show", "/dev/zero")
    assert "null bytes" in get_cli_error("extrapolate", "text", "/dev/zero", "--quick")
    assert "not a regular file" in get_cli_error("pick", "pipe.png")
    assert "a device or a pipe" in get_cli_error("plot", "rope", "--out", "pipe.png")


@pytest.mark.parametrize("number", ["NaN", "-Infinity", "1e308", "9" * 30])
def test_out_of_range_number_in_a_results_file_is_rejected(tmp_path, number):
    (tmp_path / "saved.json").write_text(f'{{"kind": "benchmark", "version": 1, "ceilings": {{"a": {number}}}}}')
    assert f"saved.json has a bad number: {number}" in get_cli_error("bench", "--show", "saved.json")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"rope_scaling": YARN | {"factor": 1e308}}, "factor must be within ±1e+36"),
        ({"rope_scaling": YARN | {"factor": math.nan}}, "factor must be finite"),
        ({"rope_scaling": YARN | {"factor": -1.0}}, "factor must be above 0"),
        ({"rope_scaling": YARN | {"attention_factor": 1e39}}, "attention_factor must be within ±1e+36"),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 10**30}}, "under 2^62"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 1e308}}, "factor must be within ±1e+36"),
        ({"rope_theta": 10**400}, "rope_theta must be within a float's range"),
        ({"model_type": "gpt_neox", "rotary_pct": 1e308}, "flashpos: "),
        ({"head_dim": 2**20}, "head_dim must be at most 65,536"),
        ({"max_position_embeddings": 10**30}, "under 2^62"),
        ({"num_hidden_layers": 5000}, "num_hidden_layers must be at most 4,096"),
        ({"model_type": "bloom", "n_head": 5000}, "n_head must be at most 4,096"),
        ({"model_type": "mpt", "attn_config": {"softmax_scale": math.inf}}, "softmax scale must be finite"),
    ],
)
def test_out_of_range_config_field_is_rejected_without_a_warning(monkeypatch, tmp_path, fields, expected_message):
    from transformers.utils.logging import get_logger

    log_records = []
    handler = logging.Handler()
    handler.emit = log_records.append
    monkeypatch.setattr(get_logger(), "handlers", [handler])
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | fields))
    assert expected_message in get_cli_error("pick", ".")
    assert expected_message in get_cli_error("plot", "model", ".")
    assert not log_records


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (f"pick --trained 8 --target {10**400}", "target length must be under 2^62"),
        ("pick --trained 8 --target 16 --base 1e308", "base must be within ±1e+36"),
        ("pick --trained 8 --target 8 --budget scratch --head-dim 4096", "head size must be at most 2,048"),
        ("plot rope --head-dim 4096", "head size must be at most 2,048"),
        ("plot alibi --head-dim 10000000000", "head size must be at most 256"),
        ("plot sinusoidal --base 1e-320", "base must lie from 1e-36"),
        ("extrapolate copy --target 10000000000", "target length must be at most 1,048,576"),
        (f"extrapolate copy --steps {10**400}", "--steps must be at most"),
    ],
    ids=lambda text: text[:40],
)
def test_out_of_range_option_is_rejected(command, expected_message):
    assert expected_message in get_cli_error(*command.split())


def test_results_file_with_a_non_object_environment_is_rejected(tmp_path):
    content = {"kind": "benchmark", "version": 1, "mode": "gpu", "environment": 5, "rows": []}
    (tmp_path / "input.json").write_text(json.dumps(content))
    assert "environment of input.json must be an object" in get_cli_error("bench", "--show", "input.json")


@pytest.mark.parametrize("field", ["model_type", "hidden_size", "rope_parameters", "layer_types"])
def test_error_message_truncates_a_long_value(tmp_path, field):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {field: "x" * 5_000_000}))
    assert len(get_cli_error("pick", ".")) < 500
    with pytest.raises(ValueError, match=r"xxx|config is not valid") as error_info:
        fp.hf.rope_from_config(".")
    assert len("".join(traceback.format_exception(error_info.value))) < 20_000
