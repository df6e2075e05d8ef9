"""`flashpos extrapolate` with the `--quick` settings: training, data generation, seeding and output files."""

import json
import math
from dataclasses import replace

import pytest
import torch
from matplotlib.image import imread
from rich.progress import Progress

from commands import get_cli_error, get_cli_output
from flashpos_bench.common import texts
from flashpos_bench.extrapolate import copying, language
from flashpos_bench.extrapolate.model import ModelSize, PositionEncoding, Transformer
from flashpos_bench.extrapolate.text import split_text
from flashpos_bench.extrapolate.training import IGNORE_INDEX, compute_token_losses, train_model
from support import DEVICE, run_python

DISABLED_PROGRESS = Progress(disable=True)


def run_quick_experiment(output_path, *arguments):
    """Return the saved results and stdout, after asserting that the figure is not blank."""
    stdout = get_cli_output("extrapolate", *arguments, "--quick", "-o", output_path)
    assert imread(output_path.with_suffix(".png")).std() > 0.05
    return json.loads(output_path.read_text()), stdout


def test_language_model_learns_a_user_text(tmp_path):
    text_path = tmp_path / "[b]$_$.txt"
    # The byte after an "a" depends on the byte before it, so a transformer can beat the bigram baseline.
    text_path.write_text("abacadé\r\n" * 200, encoding="utf-8-sig")
    results, stdout = run_quick_experiment(tmp_path / "out.json", "text", text_path, "--steps", 50)
    assert list(results["models"]) == ["RoPE", "RoPE, linear", "RoPE, NTK-aware", "RoPE, YaRN", "sinusoidal", "ALiBi"]
    assert (results["text"], results["trained_bytes"], results["did_not_learn"]) == (text_path.name, 1620, [])
    perplexities = [by_stage["as_trained"]["at_target_length"] for by_stage in results["models"].values()]
    assert len(set(perplexities)) == 6 and all(f"{perplexity:.2f}" in stdout for perplexity in perplexities)


def test_copy_task_reports_models_that_did_not_learn_and_can_be_replotted(tmp_path):
    results, stdout = run_quick_experiment(tmp_path / "out.json", "copy", "--steps", 2)
    assert results["did_not_learn"] == list(results["models"]) == ["RoPE", "ALiBi", "RoPE + ALiBi"]
    assert "ALiBi did not learn" in stdout
    assert (results["lengths"][0], results["lengths"][-1]) == (16, 64)
    get_cli_output("plot", "extrapolation", tmp_path / "out.json", "-o", tmp_path / "replotted.png")
    assert (tmp_path / "replotted.png").read_bytes() == (tmp_path / "out.png").read_bytes()


def test_seed_determines_the_results():
    data = torch.arange(900).byte()
    settings = replace(language.QUICK_SETTINGS, steps=2, fine_tune_steps=1, most_test_tokens=1)
    first, same_seed, other_seed = (
        language.run_experiment(data, data, settings, seed, "cpu", DISABLED_PROGRESS) for seed in (0, 0, 1)
    )
    assert first == same_seed != other_seed


def test_training_launches_the_kernels_and_reduces_the_loss(kernels):
    encoding = PositionEncoding(rope=True, alibi=True, sinusoidal=True)
    size = ModelSize(layers=1, width=16, heads=1, head_dim=16, hidden=16)
    model = Transformer(8, size, encoding, seed=0).to(DEVICE)
    batch = copying.make_copy_batch([4], 8, 8, 1, torch.Generator().manual_seed(0))._replace(first_layer_window_left=1)
    initial_loss = compute_token_losses(model, batch).sum()
    kernels.clear()
    train_model(model, lambda *_: batch, steps=2, learning_rate=1e-2, seed=0, progress=DISABLED_PROGRESS, label="")
    assert {name.split("_")[0] for name in kernels} >= {"sinusoidal", "rope", "query", "key"}
    assert compute_token_losses(model, batch).sum() < initial_loss


def test_only_predictable_symbols_are_targets():
    input_ids, targets, _ = copying.make_copy_batch([5, 8], 21, 1000, 3, torch.Generator().manual_seed(0))
    for row, (string_length, expected_indices) in enumerate([(5, [7, 8, 17, 18]), (8, [10, 11, 12, 13, 14])]):
        (target_indices,) = torch.where(targets[row] != IGNORE_INDEX)
        assert target_indices.tolist() == expected_indices
        assert torch.equal(targets[row, target_indices], input_ids[row, target_indices + 1])
        assert torch.equal(targets[row, target_indices], input_ids[row, target_indices + 1 - string_length])


def test_curriculum_ends_at_the_trained_length_without_a_window():
    settings = copying.CopySettings()
    batches = [copying.make_curriculum_batch(settings, percent / 100, torch.Generator()) for percent in range(100)]
    lengths = [batch.input_ids.shape[1] for batch in batches]
    assert lengths == sorted(lengths)
    assert (lengths[0], batches[0].first_layer_window_left) == (32, 1)
    assert {(batch.input_ids.shape[1], batch.first_layer_window_left) for batch in batches[85:]} == {(512, None)}


def test_default_text_has_no_duplicate_paragraphs_and_splits_without_overlap():
    text = texts.load_python_reference()
    paragraphs = text.split("\n")
    assert len(set(paragraphs)) == len(paragraphs)
    train_data, held_out_data = split_text(text, "default", 1024)
    assert torch.cat([train_data, held_out_data]).numpy().tobytes() == text.encode()
    assert len(held_out_data) > 16 * 1024


def test_bigram_perplexity_matches_the_closed_form():
    data = torch.frombuffer(bytearray(b"abac" * 50_000), dtype=torch.uint8)
    assert language.compute_bigram_perplexity(data, data[:401]) == pytest.approx(math.sqrt(2), rel=1e-3)


@pytest.mark.parametrize(
    ("input_content", "arguments", "expected_message"),
    [
        (None, "text input", "No such file"),
        (b"", "text input", "input is empty"),
        (b" \n" * 9000, "text input", "input is empty"),
        (b"word " * 100, "text input", "has 500 bytes, and length 1,024 needs 10,250"),
        ("word ".encode("utf-16") * 9000, "text input", "not UTF-8"),
        (None, "text --target 128", "at least the trained length (256), got 128"),
        (None, "copy --trained 4096", "at least the trained length (4,096), got 2,048"),
        (None, "text out.json", "this command's input"),
        (None, "copy -o out.png", "must end in .json"),
        (None, "copy -o out.png/inside.json", "out.png is not a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_rejected_without_overwriting(
    tmp_path, monkeypatch, input_content, arguments, expected_message
):
    monkeypatch.chdir(tmp_path)
    if input_content is not None:
        (tmp_path / "input").write_bytes(input_content)
    for name in ("out.json", "out.png"):
        (tmp_path / name).write_text("original")
    subcommand, *options = arguments.split()
    assert expected_message in get_cli_error("extrapolate", subcommand, "-o", "out.json", *options)
    assert (tmp_path / "out.json").read_text() == (tmp_path / "out.png").read_text() == "original"


def test_importing_the_cli_does_not_import_torch_triton_or_matplotlib():
    program = "import sys, flashpos_bench.cli; print(*{'torch', 'triton', 'matplotlib'} & set(sys.modules))"
    assert run_python("-c", program) == "\n"


@pytest.mark.parametrize("experiment", ["text", "copy"])
@pytest.mark.parametrize("file_name", ["run.json", "run.png"])
def test_unrelated_file_is_not_overwritten(tmp_path, experiment, file_name):
    path, content = tmp_path / file_name, '{"model_type": "llama"}'
    path.write_text(content)
    assert file_name in get_cli_error("extrapolate", experiment, "--quick", "-o", tmp_path / "run.json")
    assert (path.read_text(), list(tmp_path.iterdir())) == (content, [path])


def test_output_of_an_earlier_run_is_overwritten(tmp_path):
    for seed in (1, 2):
        results, _ = run_quick_experiment(tmp_path / "run.json", "copy", "--steps", 1, "--seed", seed)
        assert results["seed"] == seed
