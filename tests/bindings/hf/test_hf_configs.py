"""`rope_from_config`, `slopes_from_config` and `scale_from_config`, on the config fields of published checkpoints."""

import copy
import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import flashpos as fp
from flashpos.hf import rope_from_config, scale_from_config, slopes_from_config
from flashpos.hf.config.load import load_text_config


def make_fields(model_type, hidden_size, num_heads, **fields):
    return {"model_type": model_type, "hidden_size": hidden_size, "num_attention_heads": num_heads, **fields}


def add_scaling(config, scaling_type, trained_length=None, **parameters):
    if trained_length is not None:
        parameters = {"original_max_position_embeddings": trained_length, **parameters}
    return {**config, "rope_scaling": {"type": scaling_type, **parameters}}


def make_half_rope(head_dim, base=10_000.0, **kwargs):
    return fp.Rope(head_dim, pairing="half", base=base, **kwargs)


def make_interleaved_rope(head_dim, base=10_000.0, **kwargs):
    return fp.Rope(head_dim, pairing="interleaved", base=base, **kwargs)


LLAMA = make_fields("llama", 4096, 32, max_position_embeddings=4096, rope_scaling=None)
LLAMA_3 = add_scaling(
    make_fields("llama", 4096, 32, max_position_embeddings=131072, rope_theta=5e5),
    "llama3",
    8192,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
)
LLAMA_4 = {"model_type": "llama4", "text_config": make_fields("llama4_text", 5120, 40, head_dim=128, rope_theta=5e5)}
QWEN_YARN = add_scaling(make_fields("qwen2", 3584, 28, rope_theta=1e6), "yarn", 32768, factor=4.0)
QWEN_VL = add_scaling(make_fields("qwen2_vl", 3584, 28, rope_theta=1e6), "mrope", mrope_section=[16, 24, 24])
QWEN_3_5 = make_fields("qwen3_5_text", 5120, 24, head_dim=256, partial_rotary_factor=0.25, rope_theta=1e7)
DEEPSEEK = add_scaling(
    make_fields("deepseek_v3", 7168, 128, max_position_embeddings=163840, qk_nope_head_dim=128, qk_rope_head_dim=64),
    "yarn",
    4096,
    factor=40,
    mscale=1.0,
    mscale_all_dim=1.0,
)
DEEPSEEK_ROPE = make_interleaved_rope(64, scaling=fp.YaRN(40, 4096, attention_factor=1))
LONGROPE_FACTORS = {
    "short_factor": [1 + pair / 48 for pair in range(48)],
    "long_factor": [1.0 + pair for pair in range(48)],
}
PHI = make_fields("phi3", 3072, 32, max_position_embeddings=131072, original_max_position_embeddings=4096)
PHI_SCALING = fp.LongRoPE(32, 4096, **LONGROPE_FACTORS)
GEMMA_3 = add_scaling(
    make_fields("gemma3_text", 5376, 32, head_dim=128, query_pre_attn_scalar=168),
    "linear",
    rope_type="linear",
    factor=8.0,
)
GEMMA_4 = {
    "model_type": "gemma4",
    "text_config": make_fields("gemma4_text", 2816, 16, head_dim=256, global_head_dim=512),
}
GPT_OSS = add_scaling(
    make_fields("gpt_oss", 2880, 64, head_dim=64, rope_theta=150000), "yarn", 4096, factor=32.0, truncate=False
)
BLOOM = {"model_type": "bloom", "n_embed": 2048, "num_attention_heads": 16}
MPT = {"model_type": "mpt", "d_model": 4096, "n_heads": 32}
UNLISTED = make_fields("not_yet_invented", 512, 8, rope_theta=5e4)

# name: (config fields, layer_type, expected Rope).
ROPE_CASES = {
    "Llama 2": (LLAMA, None, make_half_rope(128)),
    "Llama 2, linear": (add_scaling(LLAMA, "linear", factor=2.0), None, make_half_rope(128, scaling=fp.Linear(2))),
    "Llama 2, dynamic": (
        add_scaling(LLAMA, "dynamic", factor=2.0),
        None,
        make_half_rope(128, scaling=fp.DynamicNTK(2, 4096)),
    ),
    "Llama 3.1": (LLAMA_3, None, make_half_rope(128, 5e5, scaling=fp.Llama3(8, 8192))),
    "Llama 4, local": (LLAMA_4, "chunked_attention", make_interleaved_rope(128, 5e5)),
    "Llama 4, global": (LLAMA_4, "full_attention", None),
    "SmolLM3, fourth layer": (make_fields("smollm3", 2048, 16), 3, None),
    "Qwen2.5, YaRN": (QWEN_YARN, None, make_half_rope(128, 1e6, scaling=fp.YaRN(4, 32768))),
    "Qwen3": (make_fields("qwen3", 1024, 16, head_dim=128, rope_theta=1000000), None, make_half_rope(128, 1e6)),
    "Qwen2-VL": (QWEN_VL, None, make_half_rope(128, 1e6, sections=(16, 24, 24))),
    "Qwen3-VL": (
        {"model_type": "qwen3_vl", "text_config": {"head_dim": 128, "rope_theta": 5e6}},
        None,
        make_half_rope(128, 5e6, sections=(24, 20, 20), cycled=True),
    ),
    "Qwen3-VL, small heads": (
        make_fields("qwen3_vl_text", 64, 4, head_dim=16, rope_theta=5e6),
        None,
        make_half_rope(16, 5e6, sections=(3, 3, 2), cycled=True),
    ),
    "Qwen3.5": (QWEN_3_5, None, make_half_rope(256, 1e7, rotary_dim=64, sections=(11, 11, 10), cycled=True)),
    "Qwen3.5, linear attention": (QWEN_3_5, "linear_attention", None),
    "Mistral": (make_fields("mistral", 4096, 32, sliding_window=4096), "sliding_attention", make_half_rope(128)),
    "Mixtral's default base": (make_fields("mixtral", 4096, 32), None, make_half_rope(128, 1e6)),
    "DeepSeek-V3": (DEEPSEEK, None, DEEPSEEK_ROPE),
    "DeepSeek-V3, permuted": ({**DEEPSEEK, "rope_scaling": None, "rope_interleave": False}, None, make_half_rope(64)),
    "Kimi K2": ({**DEEPSEEK, "model_type": "kimi_k2"}, None, DEEPSEEK_ROPE),
    "Kimi K2.5": (
        {"model_type": "kimi_k25", "text_config": {**DEEPSEEK, "model_type": "kimi_k2"}},
        None,
        DEEPSEEK_ROPE,
    ),
    "Phi-2": (make_fields("phi", 2560, 32, partial_rotary_factor=0.4), None, make_half_rope(80, rotary_dim=32)),
    "Phi-3.5": (add_scaling(PHI, "longrope", **LONGROPE_FACTORS), None, make_half_rope(96, scaling=PHI_SCALING)),
    "Phi-3, legacy name": (add_scaling(PHI, "su", **LONGROPE_FACTORS), None, make_half_rope(96, scaling=PHI_SCALING)),
    "Phi-4-mini": (
        add_scaling({**PHI, "num_attention_heads": 24, "partial_rotary_factor": 0.75}, "longrope", **LONGROPE_FACTORS),
        None,
        make_half_rope(128, rotary_dim=96, scaling=PHI_SCALING),
    ),
    "Phi-3.5-MoE": (
        add_scaling(
            {**PHI, "model_type": "phimoe"}, "longrope", 4096, short_mscale=1.25, long_mscale=1.25, **LONGROPE_FACTORS
        ),
        None,
        make_half_rope(96, 1e6, scaling=fp.LongRoPE(32, 4096, attention_factor=1.25, **LONGROPE_FACTORS)),
    ),
    "Gemma 3, local": (GEMMA_3, "sliding_attention", make_half_rope(128)),
    "Gemma 3, global": (GEMMA_3, "full_attention", make_half_rope(128, 1e6, scaling=fp.Linear(8))),
    "Gemma 4, local": (GEMMA_4, "sliding_attention", make_half_rope(256)),
    "Gemma 4, global": (GEMMA_4, "full_attention", make_half_rope(512, 1e6, scaling=fp.Proportional(0.25))),
    "gpt-oss": (GPT_OSS, None, make_half_rope(64, 150_000, scaling=fp.YaRN(32, 4096, truncate=False))),
    "GPT-J": (
        {"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64},
        None,
        make_interleaved_rope(256, rotary_dim=64),
    ),
    "Pythia": (
        make_fields("gpt_neox", 2560, 32, rotary_pct=0.25, rotary_emb_base=500),
        None,
        make_half_rope(80, 500, rotary_dim=20),
    ),
    "Falcon-7B": (make_fields("falcon", 4544, 71, alibi=False), None, make_half_rope(64)),
    "Falcon-40B, legacy name": (
        {"model_type": "RefinedWeb", "hidden_size": 8192, "n_head": 128},
        None,
        make_half_rope(64),
    ),
    "Baichuan-7B": (make_fields("baichuan", 4096, 32), None, make_half_rope(128)),
    "HunYuan": (
        add_scaling(make_fields("hunyuan_v1_dense", 4096, 32, head_dim=128), "dynamic", alpha=1000.0, factor=1.0),
        None,
        make_half_rope(128, scaling=fp.NTKAware(1000)),
    ),
}


@pytest.mark.parametrize("name", ROPE_CASES)
def test_rope_matches_the_checkpoint_and_leaves_the_config_unchanged(name):
    config, layer_type, expected = ROPE_CASES[name]
    config_copy = copy.deepcopy(config)
    assert rope_from_config(config_copy, layer_type=layer_type) == expected
    assert config_copy == config


@pytest.mark.parametrize("length", [100, 200_000])
@pytest.mark.parametrize(
    "name",
    [
        "Llama 2, linear",
        "Llama 2, dynamic",
        "Llama 3.1",
        "Qwen2.5, YaRN",
        "DeepSeek-V3",
        "Phi-4-mini",
        "Gemma 4, global",
        "gpt-oss",
    ],
)
def test_scaled_frequencies_match_transformers(name, length):
    fields, layer_type, _ = ROPE_CASES[name]
    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    rope = rope_from_config(config, layer_type=layer_type).at_length(length)
    text_config = config.get_text_config()
    rope_type = text_config.rope_parameters.get(layer_type, text_config.rope_parameters)["rope_type"]
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[rope_type](text_config, seq_len=length, layer_type=layer_type)
    torch.testing.assert_close(rope.frequencies(), frequencies.double(), rtol=1e-6, atol=0)
    assert rope.amplitude == pytest.approx(amplitude, rel=1e-6)


@pytest.mark.parametrize(
    ("config", "exponents"),
    [
        (BLOOM, [head / 2 for head in range(1, 17)]),
        (MPT, [head / 4 for head in range(1, 33)]),
        ({**MPT, "attn_config": {"alibi_bias_max": 16, "attn_pdrop": 0.0}}, [head / 2 for head in range(1, 33)]),
        (make_fields("falcon", 2048, 32, alibi=True), [3 + head / 4 for head in range(1, 33)]),
        (make_fields("baichuan", 5120, 40), [head / 4 for head in range(1, 33)] + [odd / 8 for odd in range(1, 16, 2)]),
    ],
)
def test_slopes_match_the_checkpoint(config, exponents):
    torch.testing.assert_close(slopes_from_config(config), 2 ** -torch.tensor(exponents), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        (LLAMA, 128**-0.5),
        (GPT_OSS, 0.125),
        (DEEPSEEK, 0.135234),
        ({**DEEPSEEK, "rope_scaling": None}, 192**-0.5),
        (
            add_scaling({**DEEPSEEK, "model_type": "deepseek_v2"}, "yarn", 4096, factor=40, mscale_all_dim=0.707),
            192**-0.5 * (1 + 0.0707 * math.log(40)) ** 2,
        ),
        (GEMMA_3, 168**-0.5),
        (GEMMA_4, 1),
        (BLOOM, 128**-0.5),
        ({**MPT, "attn_config": {"softmax_scale": 0.5}}, 0.5),
    ],
)
def test_softmax_scale_matches_the_checkpoint(config, scale):
    assert scale_from_config(config) == pytest.approx(scale, abs=5e-7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_is_read_from_a_file_or_its_directory(tmp_path, encoding):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(LLAMA_3, indent=2), encoding=encoding, newline="\r\n")
    assert {rope_from_config(path) for path in (file, str(file), tmp_path)} == {ROPE_CASES["Llama 3.1"][2]}


def test_config_object_is_unmodified_and_matches_its_saved_file(tmp_path):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(GEMMA_4))
    original_fields = copy.deepcopy(config.to_dict())
    config.save_pretrained(tmp_path)
    for source in (config, config.text_config, tmp_path):
        assert rope_from_config(source, layer_type="full_attention") == ROPE_CASES["Gemma 4, global"][2]
    assert config.to_dict() == original_fields


def test_saved_config_with_infinity_is_decoded(tmp_path):
    transformers.FalconH1Config(time_step_limit=[0.0, math.inf]).save_pretrained(tmp_path)
    assert rope_from_config(tmp_path) == make_half_rope(128)


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text("raise RuntimeError('remote code ran')")
    fields = {**DEEPSEEK, "model_type": "kimi_k2", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert rope_from_config(tmp_path) == DEEPSEEK_ROPE


def test_remote_config_class_is_read_by_its_fields():
    class BaichuanConfig(transformers.PreTrainedConfig):
        model_type = "baichuan"

    assert len(slopes_from_config(BaichuanConfig(hidden_size=5120, num_attention_heads=40))) == 40


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (UNLISTED, make_interleaved_rope(64, 5e4)),
        ({**UNLISTED, "rotary_pct": 0.5}, make_interleaved_rope(64, 5e4, rotary_dim=32)),
        (add_scaling(UNLISTED, "linear", factor=2), make_interleaved_rope(64, 5e4, scaling=fp.Linear(2))),
        ({"model_type": "wrapper", "text_config": UNLISTED}, make_interleaved_rope(64, 5e4)),
        (make_fields("helium", 512, 8, head_dim=64), make_interleaved_rope(64, 1e5)),
        (LLAMA, make_interleaved_rope(128)),
    ],
)
def test_pairing_enables_an_unlisted_family_and_overrides_a_listed_one(config, expected):
    assert rope_from_config(config, pairing="interleaved") == expected


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (add_scaling(LLAMA, "sideways", factor=2.0), {}, "rope_type must be one of .* got 'sideways'"),
        ({**LLAMA, "rope_scaling": {"factor": 2.0}}, {}, "rope_type is missing"),
        (add_scaling(LLAMA, "linear"), {}, "factor"),
        (add_scaling(LLAMA, "linear", factor=0), {}, "factor must be above 0"),
        (add_scaling(LLAMA, "yarn", 1024, factor=-1.0), {}, "factor must be above 0"),
        (add_scaling(PHI, "longrope", **{**LONGROPE_FACTORS, "long_factor": [1.0]}), {}, "long_factor"),
        (add_scaling(LLAMA, "longrope", 1024, **LONGROPE_FACTORS), {}, "short_factor must have one entry"),
        (make_fields("gpt_neox", 2560, 32, rotary_pct=0.1875), {}, "even.*rotary_dim=15"),
        ({**LLAMA, "partial_rotary_factor": 0.5}, {}, "partial_rotary_factor must be 1"),
        (make_fields("phi", 2560, 32, partial_rotary_factor=1.01), {}, "partial_rotary_factor must be at most 1"),
        ({**LLAMA, "rope_theta": 0}, {}, "rope_theta"),
        ({**LLAMA, "hidden_size": "4096"}, {}, "hidden_size"),
        (add_scaling(QWEN_VL, "mrope", mrope_section=[16, 16, 16]), {}, "mrope_section"),
        (UNLISTED, {}, "'not_yet_invented'.*pairing"),
        ({**UNLISTED, "rope_ratio": 50}, {"pairing": "half"}, "rope_ratio"),
        ({**UNLISTED, "rope_parameters": {"a": {}, "b": {"rope_theta": 9}}}, {"pairing": "half"}, "layer_type"),
        ({"model_type": "gpt2"}, {"pairing": "half"}, "'gpt2' is not a language model with RoPE"),
        (LLAMA, {"pairing": "both"}, "pairing"),
        (GEMMA_3, {}, "layer_type must be one of .'full_attention', 'sliding_attention'."),
        (LLAMA_4, {}, "layer_type must be one of"),
        (make_fields("smollm3", 2048, 16), {}, "layer_type must be a layer's index"),
        (GEMMA_3, {"layer_type": "local"}, "layer_type .* got 'local'"),
        (LLAMA, {"layer_type": 32}, "index below 32"),
        (BLOOM, {}, "ALiBi, not RoPE"),
        (make_fields("baichuan", 5120, 40), {"pairing": "half"}, "ALiBi, not RoPE"),
        (make_fields("baichuan", 64, 4), {}, "hidden_size"),
        ("some-owner/some-model", {}, "no file 'some-owner/some-model'"),
    ],
)
def test_invalid_rope_config_raises_an_error_that_names_the_cause(config, options, message):
    with pytest.raises(ValueError, match=message):
        rope_from_config(config, **options)


@pytest.mark.parametrize("config", [LLAMA, make_fields("falcon", 4544, 71), {**MPT, "attn_config": {"alibi": False}}])
def test_slopes_are_rejected_for_a_model_without_alibi(config):
    with pytest.raises(ValueError, match="without ALiBi"):
        slopes_from_config(config)


@pytest.mark.parametrize("function", [slopes_from_config, scale_from_config])
def test_slopes_and_scale_are_rejected_for_an_unlisted_family(function):
    with pytest.raises(ValueError, match="not_yet_invented"):
        function(UNLISTED)


@pytest.mark.parametrize(
    ("content", "message"), [(b"model_type: llama", "not JSON"), (b"\x80\x02\xff", "not JSON"), (b"[]", "JSON object")]
)
def test_file_without_a_json_object_is_rejected(tmp_path, content, message):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        rope_from_config(tmp_path)


def test_transformers_is_imported_lazily():
    program = "import sys; sys.modules['transformers'] = None; import flashpos.hf; flashpos.hf.rope_from_config({})"
    setup = f"import sys; sys.path[:] = {sys.path!r}; "
    result = subprocess.run([sys.executable, "-c", setup + program], capture_output=True, text=True)
    assert "flashpos[hf]" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("fields", "layer_type"),
    [
        ({}, None),
        ({"layer_types": ["local", "global", "local"]}, "global"),
        ({"rope_parameters": {"near": {"rope_theta": 9}, "far": {"rope_theta": 5e4}}}, "far"),
    ],
)
def test_loaded_config_of_an_unlisted_family_can_be_loaded_again(fields, layer_type):
    config = load_text_config({**UNLISTED, "num_hidden_layers": 3, **fields})
    assert rope_from_config(config, layer_type=layer_type, pairing="half") == make_half_rope(64, 5e4)
    with pytest.raises(ValueError, match="not_yet_invented"):
        rope_from_config(config)


def test_model_type_is_case_insensitive():
    assert rope_from_config({**LLAMA, "model_type": "Llama"}) == make_half_rope(128)
    multimodal_config = {"model_type": "wrapper", "text_config": {**DEEPSEEK, "model_type": "Kimi_K2"}}
    assert rope_from_config(multimodal_config) == DEEPSEEK_ROPE
    assert len(slopes_from_config(make_fields("Baichuan", 5120, 40))) == 40
    assert scale_from_config({**GEMMA_3, "model_type": "GEMMA3_TEXT"}) == 168**-0.5


@pytest.mark.parametrize(
    ("model_type", "layer_type", "truncate", "expected_truncate"),
    [
        ("gemma3_text", "full_attention", False, True),
        ("olmo3", "full_attention", False, True),
        ("llama", None, False, False),
        ("llama", None, None, False),
    ],
)
def test_yarn_truncate_applies_only_where_transformers_reads_it(model_type, layer_type, truncate, expected_truncate):
    yarn_parameters = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "truncate": truncate}
    parameters = (
        {layer_type: yarn_parameters, "sliding_attention": {"rope_type": "default"}} if layer_type else yarn_parameters
    )
    config = transformers.AutoConfig.for_model(model_type, head_dim=64, rope_parameters=parameters)
    rope = rope_from_config(config, layer_type=layer_type)
    assert rope.scaling.truncate is expected_truncate
    frequencies, _ = ROPE_INIT_FUNCTIONS["yarn"](config, layer_type=layer_type)
    torch.testing.assert_close(rope.frequencies(), frequencies.double(), rtol=1e-6, atol=0)
