"""The metrics that `extend` reports equal those of unpatched transformers with the config fields that it writes."""

import dataclasses
import math

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import flashpos as fp
from flashpos_bench.extend import extend, runner
from flashpos_bench.extend.checkpoint import find_checkpoint
from flashpos_bench.extend.schemes import ContextExtension
from saved_models import (
    FAST_EXTEND_OPTIONS,
    TARGET_LENGTH,
    TRAINED_LENGTH,
    VOCAB_SIZE,
    compute_token_losses,
    get_held_out_windows,
    get_tiny_tokenizer,
    load_unpatched_model,
    save_tiny_checkpoint,
    update_config_json,
    write_sample_text,
)
from support import DEVICE
from tiny_models import make_tiny_config, randomize_weights, use_fp32_falcon_bias  # noqa: F401

FIXED_SCHEME_NAMES = ["no scaling", "linear", "NTK-aware", "YaRN", "Llama 3"]
YARN_PARAMETERS = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": TRAINED_LENGTH}
LLAMA3_PARAMETERS = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0}
LEGACY_YARN_FIELDS = {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": YARN_PARAMETERS | {"type": "yarn"}}
DOUBLED_LENGTH_FIELDS = {"max_position_embeddings": 2 * TRAINED_LENGTH}
ORIGINAL_LENGTH_FIELDS = {"original_max_position_embeddings": TRAINED_LENGTH}


def run_extend(model_directory, **options):
    text_path = write_sample_text(model_directory.parent)
    return extend(model_directory, TARGET_LENGTH, text=text_path, progress=False, **FAST_EXTEND_OPTIONS | options)


def assert_matches_unpatched_model(model_directory, results, scheme_names=None):
    windows = get_held_out_windows(results)
    tail_start, _ = results["tail"]
    truncated_windows = torch.cat([windows[:, :1], windows[:, 1 - TRAINED_LENGTH :]], 1)
    truncated_losses = compute_token_losses(load_unpatched_model(model_directory, {}), truncated_windows)
    truncated_tail_loss = truncated_losses[:, tail_start - TARGET_LENGTH :].mean()
    for name in scheme_names or results["schemes"]:
        metrics = results["schemes"][name]
        unpatched_model = load_unpatched_model(model_directory, metrics["fields"], results["section"])
        short_losses = compute_token_losses(unpatched_model, windows[:, :TRAINED_LENGTH])
        long_losses = compute_token_losses(unpatched_model, windows[:, :TARGET_LENGTH])
        bin_losses = [long_losses[:, start - 1 : end - 1].mean() for start, end in results["bins"]]
        expected = [long_losses.mean(), long_losses[:, tail_start - 1 :].mean() - truncated_tail_loss, *bin_losses]
        estimates = [metrics["perplexity"], metrics["tail_over_truncated"], *metrics["by_position"]]
        actual = [math.log(estimate["value"]) for estimate in estimates]
        assert actual == pytest.approx(list(map(float, expected)), abs=2e-5), name
        assert metrics["short_loss"]["value"] == pytest.approx(float(short_losses.mean()), abs=2e-5), name


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        pytest.param("gpt_neox", {}, id="partial rotary"),
        pytest.param("gemma3", {}, id="RoPE parameters per layer type"),
        pytest.param("gemma2", {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5}, id="soft caps"),
        pytest.param("llama4_text", {}, id="chunked attention and layers without RoPE"),
        pytest.param("cohere", {"logit_scale": 3.0}, id="interleaved, with scaled logits"),
        pytest.param("phi3", {"rope_parameters": None} | ORIGINAL_LENGTH_FIELDS, id="LongRoPE only"),
    ],
)
def test_unpatched_model_reproduces_every_scheme(tmp_path, family, overrides):
    directory = save_tiny_checkpoint(tmp_path / "model", family, **overrides)
    results = run_extend(directory)
    assert list(results["schemes"]) == [*FIXED_SCHEME_NAMES, "LongRoPE"]
    assert results["trained_length"] == TRAINED_LENGTH
    distinct_perplexities = {results["schemes"][name]["perplexity"]["value"] for name in FIXED_SCHEME_NAMES}
    assert len(distinct_perplexities) == len(FIXED_SCHEME_NAMES)
    assert_matches_unpatched_model(directory, results)


@pytest.mark.parametrize(
    ("family", "overrides", "model_scheme_names"),
    [
        pytest.param(
            "qwen3", {"config_json_fields": LEGACY_YARN_FIELDS}, ["its own", "its own, raised"], id="legacy fields"
        ),
        pytest.param(
            "deepseek_v3",
            DOUBLED_LENGTH_FIELDS | {"rope_parameters": YARN_PARAMETERS | {"mscale": 1.0, "mscale_all_dim": 1.0}},
            ["its own", "its own, raised"],
            id="scaling changes the softmax scale",
        ),
        pytest.param(
            "mistral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, ["its own"], id="dynamic"
        ),
        pytest.param("phi3", DOUBLED_LENGTH_FIELDS | ORIGINAL_LENGTH_FIELDS, ["its own"], id="LongRoPE"),
    ],
)
def test_scaled_model_is_extended_from_its_original_length(tmp_path, family, overrides, model_scheme_names):
    directory = save_tiny_checkpoint(tmp_path / "model", family, **overrides)
    results = run_extend(directory)
    assert list(results["schemes"]) == [*model_scheme_names, *FIXED_SCHEME_NAMES, "LongRoPE"]
    assert results["trained_length"] == TRAINED_LENGTH
    assert_matches_unpatched_model(directory, results)
    # The fields also work as keyword arguments of from_pretrained.
    longrope_metrics = results["schemes"]["LongRoPE"]
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, **longrope_metrics["fields"])
    window_losses = compute_token_losses(model, get_held_out_windows(results)).mean(1)
    assert window_losses.tolist() == pytest.approx(longrope_metrics["window_losses"], abs=2e-5)


@pytest.mark.parametrize(
    ("rope_parameters", "raised_scaling"),
    [
        ({"rope_type": "linear", "factor": 2.0}, fp.Linear(2.5)),
        (YARN_PARAMETERS | LLAMA3_PARAMETERS, fp.Llama3(2.5, TRAINED_LENGTH, high_freq_factor=2.0)),
        (YARN_PARAMETERS | {"beta_fast": 4.0}, fp.YaRN(2.5, TRAINED_LENGTH, beta_fast=4.0)),
    ],
)
def test_fields_of_each_fixed_scheme_produce_its_scaling(tmp_path, rope_parameters, raised_scaling):
    make_tiny_config("qwen3", **DOUBLED_LENGTH_FIELDS, rope_parameters=rope_parameters).save_pretrained(tmp_path)
    checkpoint = find_checkpoint(tmp_path)
    schemes = ContextExtension(checkpoint, TARGET_LENGTH, None).build_fixed_schemes()
    expected_scalings = {
        "its own, raised": raised_scaling,
        "no scaling": None,
        "linear": fp.Linear(2.5),
        "NTK-aware": fp.NTKAware(2.5),
        "YaRN": fp.YaRN(2.5, TRAINED_LENGTH),
        "Llama 3": fp.Llama3(2.5, TRAINED_LENGTH),
    }
    for name, scaling in expected_scalings.items():
        actual = fp.hf.rope_from_config(checkpoint.build_config(schemes[name].fields))
        expected = dataclasses.replace(fp.Rope(24, pairing="half"), scaling=scaling)
        torch.testing.assert_close(actual.frequencies(), expected.frequencies())
        torch.testing.assert_close(actual.amplitude, expected.amplitude)


def test_fields_of_a_multimodal_model_belong_in_its_text_config(tmp_path):
    text_config = make_tiny_config("gemma3", vocab_size=VOCAB_SIZE, max_position_embeddings=TRAINED_LENGTH)
    vision_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text_config, vision_config=vision_config)
    directory = tmp_path / "model"
    randomize_weights(transformers.Gemma3ForConditionalGeneration(config)).save_pretrained(directory)
    get_tiny_tokenizer().save_pretrained(directory)
    results = run_extend(directory)
    assert results["section"] == "text_config"
    assert_matches_unpatched_model(directory, results, ["YaRN", "LongRoPE"])


@pytest.mark.parametrize("family", ["bloom", "mpt", "falcon"])
def test_alibi_model_is_evaluated_unmodified_and_with_interpolated_slopes(tmp_path, family):
    overrides = {"max_seq_len": TRAINED_LENGTH} if family == "mpt" else {}
    directory = save_tiny_checkpoint(tmp_path / "model", family, **overrides)
    if family == "mpt":
        update_config_json(directory, {"max_position_embeddings": None})
    results = run_extend(directory)
    assert (list(results["schemes"]), results["search"]) == (["as it is", "slopes interpolated"], None)
    assert_matches_unpatched_model(directory, results, ["as it is"])
    model = load_unpatched_model(directory, {})
    fp.hf.patch(model, alibi_slopes=fp.hf.slopes_from_config(model.config) * TRAINED_LENGTH / TARGET_LENGTH)
    expected_perplexity = math.exp(compute_token_losses(model, get_held_out_windows(results)).mean())
    unmodified, interpolated = (metrics["perplexity"]["value"] for metrics in results["schemes"].values())
    assert interpolated == pytest.approx(expected_perplexity, rel=2e-5)
    assert interpolated != pytest.approx(unmodified, rel=2e-4)


@pytest.mark.parametrize(
    ("family", "expected_kernel"), [("qwen3", "rope"), ("bloom", "forward"), ("cohere", "forward")]
)
def test_kernel_losses_match_the_unpatched_model(tmp_path, kernels, family, expected_kernel):
    directory = save_tiny_checkpoint(tmp_path / "model", family)
    checkpoint = find_checkpoint(directory)
    extension = ContextExtension(checkpoint, 64, 32)
    input_ids = torch.randint(VOCAB_SIZE, (64,))
    schemes = [next(iter(extension.build_fixed_schemes().values()))]
    if extension.uses_rope:
        num_pairs = extension.model_rope.rotary_dim // 2
        long_factor = torch.linspace(1, 3, num_pairs).tolist()
        schemes.append(extension.build_longrope_scheme([1.0] * num_pairs, long_factor, 1.2))
    model_runner = runner.ModelRunner(checkpoint, torch.float32, DEVICE)
    for scheme in schemes:
        expected = compute_token_losses(load_unpatched_model(directory, scheme.fields), input_ids[None])[0]
        actual = model_runner.score_tokens(scheme, input_ids, torch.arange(1, 64))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert any(expected_kernel in kernel_name for kernel_name in kernels)


class MaxStorageTracker(TorchDispatchMode):
    """Records the element count of the largest storage that an op returns."""

    max_numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.max_numel = max(self.max_numel, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "bloom"])
def test_full_logits_and_attention_scores_are_never_materialized(tmp_path, monkeypatch, family):
    monkeypatch.setitem(runner._MAX_LOGITS_PER_CHUNK, "cpu", 100 * VOCAB_SIZE)
    length = 2048
    checkpoint = find_checkpoint(save_tiny_checkpoint(tmp_path / "model", family))
    *_, scheme = ContextExtension(checkpoint, length, None).build_fixed_schemes().values()
    model_runner = runner.ModelRunner(checkpoint, torch.float32, "cpu")
    with MaxStorageTracker() as tracker:
        losses = model_runner.score_tokens(scheme, torch.randint(VOCAB_SIZE, (length,)), torch.arange(1, length))
    assert len(losses) == length - 1
    assert 0 < tracker.max_numel <= 256 * length < VOCAB_SIZE * length


@pytest.mark.parametrize(("weight_offset", "expected_search_dtype"), [(0, "bfloat16"), (100, "float32")])
def test_search_uses_bf16_only_if_it_is_accurate(tmp_path, monkeypatch, weight_offset, expected_search_dtype):
    monkeypatch.setattr("flashpos_bench.extend.cpu.has_native_bf16", lambda: True)
    directory = save_tiny_checkpoint(tmp_path / "model", "gpt_neox")
    model = load_unpatched_model(directory, {})
    # As in Pythia, a large offset common to all logits leaves bf16 no precision for their differences.
    model.get_output_embeddings().weight.data += weight_offset
    model.save_pretrained(directory)
    results = run_extend(directory, dtype="auto", device="cpu", passes=2)
    assert results["dtypes"] == {"exact": "float32", "quick": expected_search_dtype}


def test_unwindowed_layer_types_are_scaled_regardless_of_name(tmp_path):
    layer_types = ["hybrid_sliding", "hybrid"] * 2
    directory = save_tiny_checkpoint(tmp_path / "model", "zaya", layer_types=layer_types, sliding_window=8)
    results = run_extend(directory)
    rope_parameters = results["schemes"]["YaRN"]["fields"]["rope_parameters"]
    assert rope_parameters["hybrid"]["rope_type"] == "yarn"
    assert rope_parameters["hybrid_sliding"]["rope_type"] == "default"
    assert_matches_unpatched_model(directory, results, ["YaRN"])
