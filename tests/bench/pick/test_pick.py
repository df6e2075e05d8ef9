"""`flashpos pick`: its rules, and that the Python code and the config fields that it prints are equivalent."""

import json
import re
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import flashpos as fp
from commands import get_cli_error, get_cli_output

LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
LARGER_FACTOR_SCHEME = "the model's own scaling, with a larger factor"


class PickOutput(NamedTuple):
    scheme_name: str
    rope: fp.Rope | None  # This and `slopes` are the variables that the printed code defines.
    slopes: torch.Tensor | None
    fields: dict | None
    stdout: str


def run_pick(*arguments):
    """Run the command, execute the code that it prints, and parse the config fields."""
    stdout = get_cli_output("pick", *arguments)
    code_blocks = dict(re.findall(r"```(\w+)\n(.*?)```", stdout, re.DOTALL))
    namespace = {}
    exec(code_blocks["python"], namespace)
    scheme_name = re.search(r"use (.*)\.", stdout)[1]
    fields = json.loads(code_blocks.get("json", "null"))
    return PickOutput(scheme_name, namespace.get("rope"), namespace.get("slopes"), fields, stdout)


def save_config(directory, config):
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def apply_fields(config, fields):
    """Edit `config` as the recommendation instructs: set `fields`, and delete `rope_scaling`."""
    return {name: value for name, value in config.items() if name != "rope_scaling"} | fields


def assert_matches_transformers(rope, fields, length, layer_type=None):
    config = transformers.AutoConfig.for_model(**fields)
    rope_parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if rope_parameters["rope_type"] == "default":
        frequencies, amplitude = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq, 1.0
    else:
        compute_rope_parameters = ROPE_INIT_FUNCTIONS[rope_parameters["rope_type"]]
        frequencies, amplitude = compute_rope_parameters(config, seq_len=length, layer_type=layer_type)
    torch.testing.assert_close(rope.at_length(length).frequencies(), frequencies.double(), rtol=1e-6, atol=0)
    assert rope.amplitude == pytest.approx(amplitude, rel=1e-6)
    assert fp.hf.rope_from_config(fields, layer_type=layer_type) == rope


@pytest.mark.parametrize(
    ("target_length", "budget", "scheme_name", "scaling", "base"),
    [
        (4096, "none", "the model's own RoPE", None, 1e4),
        (4096, "fine-tune", "the model's own RoPE", None, 1e4),
        (4096, "scratch", "RoPE, with a base for the length", None, 1e5),
        (8192, "none", "dynamic NTK", fp.DynamicNTK(2, 4096), 1e4),
        (10_240, "none", "YaRN", fp.YaRN(2.5, 4096), 1e4),
        (8192, "fine-tune", "YaRN", fp.YaRN(2, 4096), 1e4),
    ],
)
def test_lengths_and_budget_select_the_scheme(target_length, budget, scheme_name, scaling, base):
    output = run_pick("--trained", 4096, "--target", target_length, "--budget", budget)
    assert (output.scheme_name, output.rope) == (scheme_name, fp.Rope(128, pairing="half", base=base, scaling=scaling))
    assert_matches_transformers(output.rope, LLAMA | output.fields, target_length)


def test_alibi_is_recommended_for_a_new_model_that_must_extrapolate():
    output = run_pick("--trained", 1024, "--target", 4096, "--budget", "scratch", "--heads", 12)
    assert (output.scheme_name, output.fields["max_seq_len"]) == ("ALiBi", 4096)
    bias = transformers.models.mpt.modeling_mpt.build_mpt_alibi_tensor(output.fields["n_heads"], 2)
    torch.testing.assert_close(output.slopes, bias[:, 0, 1] - bias[:, 0, 0])
    assert torch.equal(fp.hf.slopes_from_config(output.fields | {"d_model": 768}), output.slopes)


@pytest.mark.parametrize(
    ("overrides", "target_length", "scheme_name", "factor", "layer_type"),
    [
        ({"rope_theta": 1e6}, 16_384, "YaRN", 4, None),
        ({"model_type": "gpt_neox", "rotary_pct": 0.25}, 16_384, "YaRN", 4, None),
        ({"model_type": "gemma3_text", "rope_theta": 1e6}, 16_384, "YaRN", 4, "full_attention"),
        ({"rope_scaling": {"type": "dynamic", "factor": 3.0}}, 8192, "the model's own RoPE", 3, None),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, 8192, LARGER_FACTOR_SCHEME, 4, None),
        ({"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 512}}, 8192, LARGER_FACTOR_SCHEME, 16, None),
        # As in Qwen's configs, only the factor implies that this model already supports 16,384 tokens.
        ({"model_type": "qwen2", "rope_scaling": YARN}, 32_768, LARGER_FACTOR_SCHEME, 8, None),
    ],
)
def test_config_selects_the_scheme_and_factor(tmp_path, overrides, target_length, scheme_name, factor, layer_type):
    config = LLAMA | overrides
    output = run_pick(save_config(tmp_path, config), "--target", target_length)
    assert (output.scheme_name, output.rope.scaling.factor) == (scheme_name, factor)
    assert_matches_transformers(output.rope, apply_fields(config, output.fields), target_length, layer_type)


def test_deepseek_softmax_scale_uses_the_new_factor(tmp_path):
    config = LLAMA | {"model_type": "deepseek_v3", "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
    output = run_pick(save_config(tmp_path, config), "--target", 163_840)
    assert_matches_transformers(output.rope, apply_fields(config, output.fields), 163_840)
    assert float(re.search(r"scale=([\d.]+)", output.stdout)[1]) == pytest.approx(0.135234, abs=1e-6)


def test_alibi_model_keeps_its_slopes(tmp_path):
    config = LLAMA | {"model_type": "falcon", "alibi": True}
    output = run_pick(save_config(tmp_path, config), "--target", 9000, "--budget", "fine-tune")
    assert (output.scheme_name, output.fields) == ("the model's own ALiBi", {"max_position_embeddings": 9000})
    assert torch.equal(output.slopes, fp.hf.slopes_from_config(config | output.fields))


def test_fields_that_transformers_would_ignore_are_not_printed(tmp_path):
    config = {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "n_positions": 2048, "rotary_dim": 64}
    output = run_pick(save_config(tmp_path, config), "--target", 8192)
    assert output.rope == fp.Rope(256, pairing="interleaved", rotary_dim=64, scaling=fp.YaRN(4, 2048))
    assert output.fields is None and "no config fields" in output.stdout


@pytest.mark.parametrize("length", [4096, 32_768])
def test_base_is_the_smallest_power_of_ten_with_non_negative_scores(length):
    def compute_min_score(base):
        angles = torch.arange(length)[:, None] * fp.Rope(128, pairing="half", base=base).frequencies()
        return angles.cos().sum(-1).min()

    base = run_pick("--trained", length, "--target", length, "--budget", "scratch").rope.base
    assert compute_min_score(base) >= 0 > compute_min_score(base / 10)


@pytest.mark.parametrize(
    ("config", "arguments", "expected_message"),
    [
        (None, "--trained 4096 --target 2048", "at least the trained length (4,096), got 2,048"),
        (None, "--trained 0 --target 2048", "trained length must be at least 1"),
        (None, "--target 2048", "both --trained and --target"),
        (None, "--trained 8 --target 16 --head-dim 7", "head_dim=7"),
        (None, "absent.json", "absent.json"),
        (LLAMA, "--target 2048", "at least the trained length"),
        (LLAMA, "--base 5", "come from the config"),
        (LLAMA | {"rope_scaling": YARN}, "--trained 4096 --target 8192", "already supports 16,384"),
        (LLAMA | {"model_type": "phi3", "rope_scaling": LONGROPE}, "--target 8192", "LongRoPE"),
        ({"model_type": "bloom"}, "--target 8192", "pass --trained"),
    ],
)
def test_invalid_input_is_rejected(tmp_path, config, arguments, expected_message):
    config_arguments = [save_config(tmp_path, config)] if config else []
    assert expected_message in get_cli_error("pick", *config_arguments, *arguments.split())


@pytest.mark.parametrize(("model_type", "options"), [("homemade", ["--pairing", "half"]), ("Llama", [])])
def test_model_type_unknown_to_transformers_is_supported(tmp_path, model_type, options):
    directory = save_config(tmp_path, LLAMA | {"model_type": model_type, "num_hidden_layers": 3, "rope_theta": 1e6})
    output = run_pick(directory, "--target", 16_384, *options)
    assert output.rope == fp.Rope(128, pairing="half", base=1e6, scaling=fp.YaRN(4, 4096))
    assert output.fields["rope_parameters"]["factor"] == 4
    assert "Wrote" in get_cli_output("plot", "model", directory, *options, "-o", tmp_path / "model.svg")


def test_extend_is_suggested_only_for_a_longer_context(tmp_path):
    directory = save_config(tmp_path, LLAMA)
    assert "flashpos extend MODEL --length 9000" in run_pick(directory, "--target", 9000).stdout
    assert "flashpos extend" not in run_pick(directory).stdout


@pytest.mark.parametrize(
    ("overrides", "expected_scaled_keys"),
    [
        ({"model_type": "zaya", "layer_types": ["hybrid_sliding", "hybrid"], "sliding_window": 8}, ["hybrid"]),
        (
            {"model_type": "deepseek_v4", "layer_types": ["sliding_attention", "compressed_sparse_attention"]},
            ["compress"],
        ),
        (
            {
                "model_type": "not_yet_invented",
                "layer_types": ["local", "global", "sparse"],
                "rope_parameters": {name: {"rope_theta": 1e4} for name in ("local", "global", "sparse")},
            },
            ["global", "sparse"],
        ),
    ],
)
def test_unwindowed_layer_types_are_scaled_regardless_of_name(tmp_path, overrides, expected_scaled_keys):
    config = LLAMA | overrides | {"num_hidden_layers": len(overrides["layer_types"])}
    output = run_pick(save_config(tmp_path, config), "--target", 32768, "--pairing", "half")
    scaled_keys = [
        key
        for key, parameters in output.fields["rope_parameters"].items()
        if isinstance(parameters, dict) and parameters["rope_type"] == "yarn"
    ]
    assert scaled_keys == expected_scaled_keys


def test_printed_code_uses_the_slopes_stored_in_the_config(tmp_path):
    config = {"model_type": "mpt", "n_heads": 2, "flashpos_alibi_slopes": [0.75, 0.5]}
    assert run_pick(save_config(tmp_path, config)).slopes.tolist() == [0.75, 0.5]
