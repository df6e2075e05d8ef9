"""`flashpos extend`: output files, input validation, seeding, the time budget and resuming."""

import itertools
import json
import os
import re
import shutil
import types

import pytest
import safetensors.torch
import torch
import transformers
from matplotlib.image import imread

from commands import get_cli_error, get_cli_output, run_cli
from flashpos.hf.config import model_types
from flashpos_bench.extend import extend, report
from flashpos_bench.extend.evaluation_cache import EvaluationCache
from flashpos_bench.extend.runner import ModelRunner
from saved_models import (
    FAST_EXTEND_OPTIONS,
    SAMPLE_TEXT,
    TARGET_LENGTH,
    save_tiny_checkpoint,
    update_config_json,
    write_sample_text,
)
from support import ROOT

FAST_CLI_OPTIONS = [f"--{name}={value}" for name, value in FAST_EXTEND_OPTIONS.items()]
CLI_OPTIONS = ["--length", TARGET_LENGTH, "--text", "text.txt", *FAST_CLI_OPTIONS]


@pytest.fixture(scope="module")
def shared_model_directory(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def model_directory(shared_model_directory, tmp_path, monkeypatch):
    """Change to a temporary directory that holds text.txt and a checkpoint named "model"."""
    monkeypatch.chdir(tmp_path)
    write_sample_text(tmp_path)
    return shutil.copytree(shared_model_directory, tmp_path / "model")


@pytest.fixture
def forward_passes(monkeypatch):
    """Count forward passes, advance a fake clock by one second for each, and interrupt pass number `interrupt_at`."""
    state = types.SimpleNamespace(count=0, interrupt_at=None)
    score_tokens = ModelRunner.score_tokens

    def count_and_score_tokens(*args):
        state.count += 1
        if state.count == state.interrupt_at:
            raise KeyboardInterrupt
        return score_tokens(*args)

    monkeypatch.setattr(ModelRunner, "score_tokens", count_and_score_tokens)
    monkeypatch.setattr("flashpos_bench.extend.evaluator.time", types.SimpleNamespace(perf_counter=lambda: state.count))
    return state


def select_reproducible_results(results):
    return {key: results[key] for key in ("recommended", "fields", "schemes", "search")}


def run_extend(**options):
    return extend("model", TARGET_LENGTH, **{"text": "text.txt", "progress": False, **FAST_EXTEND_OPTIONS, **options})


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_command_writes_the_results_that_the_function_returns(tmp_path, model_directory):
    original_files = read_all_files(model_directory)
    status, stdout, stderr = run_cli(["extend", "model", *CLI_OPTIONS])
    assert status == 0 and "Searching for long factors" in stderr and "Measuring perplexity" in stderr
    assert read_all_files(model_directory) == original_files
    results_path = tmp_path / "extend-model-120.json"
    results = json.loads(results_path.read_text())
    assert (results["kind"], results["version"]) == ("extension", 1)
    returned_schemes = run_extend()["schemes"]
    assert all(returned_schemes[name] == metrics for name, metrics in results["schemes"].items())

    saved_fields = json.loads(results_path.with_suffix(".fields.json").read_text())
    printed_fields = json.loads(re.search(r"```json(.*)```", stdout, re.DOTALL)[1])
    assert saved_fields == results["fields"] == printed_fields
    markdown = results_path.with_suffix(".table.md").read_text(encoding="utf-8")
    for metrics in results["schemes"].values():
        assert all(f"{metrics['short_loss']['value']:.2f} [" in text for text in (stdout, markdown))
    assert imread(results_path.with_suffix(".png")).std() > 0.05
    get_cli_output("plot", "extension", results_path, "-o", "replotted.png")
    assert (tmp_path / "replotted.png").read_bytes() == results_path.with_suffix(".png").read_bytes()
    assert SAMPLE_TEXT[:30] not in results_path.read_text() + results_path.with_suffix(".search.json").read_text()


def test_seed_determines_the_search_result():
    first, same_seed, other_seed = (run_extend(seed=seed, passes=24)["schemes"]["LongRoPE"] for seed in (1, 1, 2))
    assert first == same_seed and first["fields"] != other_seed["fields"]
    for name in ("short_factor", "long_factor"):
        factors = first["fields"]["rope_parameters"][name]
        assert factors == sorted(factors) and factors[0] >= 1


def test_search_and_held_out_windows_are_disjoint(monkeypatch):
    input_prefixes = []
    score_tokens = ModelRunner.score_tokens

    def record_and_score_tokens(runner, scheme, input_ids, *args):
        input_prefixes.append(tuple(input_ids[:40].tolist()))
        return score_tokens(runner, scheme, input_ids, *args)

    monkeypatch.setattr(ModelRunner, "score_tokens", record_and_score_tokens)
    results = run_extend(windows=4)
    starts = sorted(results["text"]["search_starts"] + results["text"]["held_out_starts"])
    assert len(starts) == 6
    assert all(next_start - start >= TARGET_LENGTH - 1 for start, next_start in itertools.pairwise(starts))
    search_pass_count = results["search"]["passes"] + results["search"]["short_passes"]
    search_prefixes = set(input_prefixes[:search_pass_count])
    assert len(search_prefixes) == 2
    assert search_prefixes.isdisjoint(input_prefixes[search_pass_count:])


def test_interrupted_run_saves_its_best_fields_and_resumes(tmp_path, forward_passes):
    expected = select_reproducible_results(run_extend())
    uninterrupted_pass_count = forward_passes.count
    forward_passes.count, forward_passes.interrupt_at = 0, 7
    status, stdout, stderr = run_cli(["extend", "model", *CLI_OPTIONS, "-o", "out.json"])
    assert (status, stdout) == (130, "") and "out.search.json keeps" in stderr
    assert json.loads((tmp_path / "out.search.json").read_text())["best_fields"]["rope_parameters"]["long_factor"]
    # Only the interrupted pass is repeated, and a second rerun needs no passes.
    for _ in range(2):
        assert select_reproducible_results(run_extend(out="out.json")) == expected
        assert forward_passes.count == uninterrupted_pass_count + 1


def test_evaluation_cache_is_not_reused_for_other_text_or_weights(tmp_path, model_directory):
    original_schemes = run_extend(out="out.json")["schemes"]
    (tmp_path / "other.txt").write_text(SAMPLE_TEXT[::-1], encoding="utf-8")
    schemes_with_cache = run_extend(out="out.json", text="other.txt")["schemes"]
    assert schemes_with_cache == run_extend(text="other.txt")["schemes"] != original_schemes
    weights_path = model_directory / "model.safetensors"
    weights = safetensors.torch.load_file(weights_path)
    safetensors.torch.save_file({name: 2 * weight for name, weight in weights.items()}, weights_path)
    assert run_extend(out="out.json")["schemes"] == run_extend()["schemes"] != original_schemes


def test_time_budget_ends_the_search_and_its_pass_count_reproduces_it(forward_passes):
    results = run_extend(seconds=12, passes=1000)
    search = results["search"]
    assert search["out_of_time"] and search["seconds"] == 12 and search["short_passes"]
    assert f"--passes {search['passes']} " in " ".join(report.format_recommendation(results).split())
    assert run_extend(passes=search["passes"])["schemes"] == results["schemes"]


def test_text_files_may_have_a_bom_crlf_and_duplicates(tmp_path):
    lines = SAMPLE_TEXT.replace("\n", "\n\n").split("\n\n")
    (tmp_path / "a.txt").write_text("\n".join(lines[:20]), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "b.txt").write_text("\n".join(lines[20:]), encoding="utf-8")
    (tmp_path / "all.txt").write_text("\n".join([*lines[:20], "", *lines[20:]]), encoding="utf-8")
    text_options = ["--text", "a.txt", "b.txt", "a.txt"]
    get_cli_output("extend", "model", *FAST_CLI_OPTIONS, "--length", TARGET_LENGTH, *text_options, "-o", "out.json")
    assert json.loads((tmp_path / "out.json").read_text())["schemes"] == run_extend(text="all.txt")["schemes"]


@pytest.mark.parametrize(("trained_length", "target_length"), [(2, 3), (150, 151)])
def test_alibi_model_can_be_extended_by_one_token(tmp_path, trained_length, target_length):
    save_tiny_checkpoint(tmp_path / "bloom", "bloom")
    length_options = ["--trained", trained_length, "--length", target_length]
    stdout = get_cli_output("extend", "bloom", *CLI_OPTIONS, *length_options, "-o", "out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert results["bins"][-1] == results["tail"] == [trained_length, target_length]
    assert "slopes interpolated" in stdout and "Passkeys were not a criterion" in stdout


def test_markup_in_the_model_name_is_escaped(tmp_path, model_directory):
    name = "[b]$x^$|<i>"
    model_directory.rename(name)
    assert name in get_cli_output("extend", name, *CLI_OPTIONS, "-o", "out.json")
    assert r"\[b\]\$x^\$\|\<i\>" in (tmp_path / "out.table.md").read_text(encoding="utf-8")


# Each of these returns or is a setup function for `test_invalid_input_...`, which takes the model directory.
def replace_config(config):
    return lambda directory: config.save_pretrained(directory)


def override_config(**fields):
    return lambda directory: update_config_json(directory, fields)


def delete_files(*names):
    return lambda directory: [(directory / name).unlink() for name in names]


def write_file(name, content):
    return lambda directory: (directory.parent / name).write_bytes(content)


def hardlink_output_to_config(directory):
    (directory.parent / "x.json").hardlink_to(directory / "config.json")


def delete_one_weight(directory):
    weights = safetensors.torch.load_file(directory / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("setup", "arguments", "expected_message"),
    [
        (None, "model --length 48", "length 48 is within the 48 tokens"),
        (None, "model --length 1500", "text.txt is too short"),
        (None, "./absent", "there is no model ./absent"),
        (None, "absent/model", "there is no model absent/model"),
        (None, "model/config.json", "specify the model's directory"),
        (None, "model --text absent.txt", "absent.txt"),
        (None, "model --seconds nan", "seconds must be finite"),
        (None, "model --windows 1", "windows must be at least 2"),
        (None, "model --dtype int8", "dtype must be one of"),
        (None, "model -o out.png", "must end in .json"),
        (None, "model -o model/config.json", "in the model's directory"),
        (hardlink_output_to_config, "model -o x.json", "input"),
        (write_file("x.table.md", SAMPLE_TEXT.encode()), "model --text x.table.md -o x.json", "input"),
        (
            write_file("x.search.json", b'{"kind": "benchmark", "version": 1}'),
            "model -o x.json",
            "has kind 'benchmark'",
        ),
        (write_file("x.search.json", b'{"kind": "extension search", "version": 1}'), "model -o x.json", "corrupt"),
        (write_file("text.txt", SAMPLE_TEXT.encode("utf-16")), "model", "not UTF-8"),
        (replace_config(transformers.GPT2Config()), "model", "learned positions"),
        (replace_config(transformers.GPTJConfig()), "model", "reads no RoPE scaling"),
        (replace_config(transformers.Zamba2Config()), "model", "no layer of this zamba2 model uses RoPE"),
        (replace_config(transformers.T5Config()), "model", "not a causal language model"),
        (replace_config(transformers.BloomConfig()), "model", "pass --trained"),
        (override_config(num_hidden_layers=10**9), "model", "must be at most 4,096"),
        (delete_files("config.json"), "model", "no config.json"),
        (delete_files("tokenizer.json", "tokenizer_config.json"), "model", "tokenizer"),
        (delete_files("model.safetensors"), "model", "cannot load model"),
        (delete_one_weight, "model", "lacks 1 of its weights"),
    ],
)
def test_invalid_input_is_rejected_without_writing_files(
    tmp_path, model_directory, monkeypatch, setup, arguments, expected_message
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if setup:
        setup(model_directory)
    original_files = read_all_files(tmp_path)
    assert expected_message in get_cli_error("extend", *CLI_OPTIONS, *arguments.split())
    assert read_all_files(tmp_path) == original_files


def test_remote_code_and_pickled_code_are_never_run(tmp_path, model_directory):
    marker_path = tmp_path / "executed"
    (model_directory / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    (model_directory / "custom_generate").mkdir()
    shutil.copy(model_directory / "custom.py", model_directory / "custom_generate/generate.py")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    update_config_json(model_directory, {"auto_map": auto_map})
    tokenizer_config_path = model_directory / "tokenizer_config.json"
    tokenizer_config = json.loads(tokenizer_config_path.read_text())
    tokenizer_config["auto_map"] = {"AutoTokenizer": ["custom.Tokenizer", None]}
    tokenizer_config_path.write_text(json.dumps(tokenizer_config))
    assert run_extend()["trained_length"] == 48

    class CreatesMarkerWhenUnpickled:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    (model_directory / "model.safetensors").unlink()
    torch.save({"weight": CreatesMarkerWhenUnpickled()}, model_directory / "pytorch_model.bin")
    assert "cannot load model" in get_cli_error("extend", "model", *CLI_OPTIONS)
    update_config_json(model_directory, {"model_type": "custom"})
    assert "remote code of model is never run" in get_cli_error("extend", "model", *CLI_OPTIONS)
    assert not marker_path.exists()


def test_version_1_files_load():
    get_cli_output("plot", "extension", ROOT / "tests/data/extension_v1.json")
    cache = EvaluationCache(ROOT / "tests/data/extension_search_v1.json")
    assert len(cache.results) > 20 and cache.best_fields["rope_parameters"]["rope_type"] == "longrope"


@pytest.mark.parametrize("suffix", ["json", "fields.json", "search.json", "table.md", "png"])
def test_unrelated_file_is_not_overwritten(tmp_path, forward_passes, suffix):
    path, content = tmp_path / f"run.{suffix}", '{"kind": "benchmark", "version": 1}'
    path.write_text(content)
    assert path.name in get_cli_error("extend", "model", *CLI_OPTIONS, "-o", "run.json")
    assert (path.read_text(), list(tmp_path.glob("run.*")), forward_passes.count) == (content, [path], 0)


def test_file_names_may_be_latin_1_or_chinese(tmp_path, model_directory, recwarn):
    model_path = model_directory.rename(tmp_path / "模型")
    text_path = (tmp_path / "text.txt").rename(tmp_path / os.fsdecode(b"caf\xe9.txt"))
    results_path = tmp_path / os.fsdecode(b"r\xe9sultat.json")
    extend(model_path, TARGET_LENGTH, text=text_path, out=results_path, progress=False, **FAST_EXTEND_OPTIONS)
    markdown = results_path.with_suffix(".table.md").read_text(encoding="utf-8")
    assert "模型" in markdown and r"caf\udce9.txt" in markdown
    assert imread(results_path.with_suffix(".png")).std() > 0.05
    assert not [warning for warning in recwarn if "font" in str(warning.message)]


def test_error_message_truncates_a_long_model_type(model_directory):
    update_config_json(model_directory, {"model_type": "x" * 5_000_000})
    with pytest.raises(ValueError, match=r"has no model of type 'xxx.*is never run") as error_info:
        run_extend()
    assert len(str(error_info.value)) < 500


def test_family_that_ignores_its_configs_rope_is_rejected(tmp_path, monkeypatch):
    """Without its table entry, Zamba2 represents a family whose condition for using RoPE flashpos does not know."""
    monkeypatch.delitem(model_types._ROPE_CONDITIONS, "zamba2")
    save_tiny_checkpoint(tmp_path / "zamba2", "zamba2")
    assert "do not apply its config's RoPE" in get_cli_error("extend", "zamba2", *CLI_OPTIONS)
