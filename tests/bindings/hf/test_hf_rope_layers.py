"""`rope_from_config` describes what transformers' layers apply, or raises."""

import importlib

import pytest
import torch
import transformers

import flashpos as fp
from flashpos.hf import rope_from_config
from rope_sweep import build_config, compare_layers


def skip_unless_available(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no model_type {model_type!r}")


@pytest.mark.parametrize(
    ("model_type", "variant", "fields"),
    [
        ("exaone4", "unchanged", {}),
        ("exaone4", "unchanged", {"sliding_window": None, "layer_types": ["full_attention"] * 4}),
        ("exaone_moe", "yarn", {}),
        ("afmoe", "unchanged", {}),
        ("flint", "unchanged", {}),
        ("lara_mini", "unchanged", {}),
        ("kolibri1", "unchanged", {}),
        ("cohere2_moe", "unchanged", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("granite_swa", "unchanged", {"layer_rope_theta": [0, 50.0, 1e4, 0]}),
        ("muse_glimmer_text", "unchanged", {}),
        ("granitemoehybrid", "unchanged", {}),
        ("granitemoehybrid", "unchanged", {"position_embedding_type": "rope"}),
        ("recurrent_gemma", "unchanged", {}),
        ("lfm2_moe", "unchanged", {}),
        ("minimax_m3_vl_text", "unchanged", {}),
        ("llama", "alpha", {}),
        ("hunyuan_v1_dense", "alpha", {}),
        ("deepseek_v3", "proportional", {}),
        ("persimmon", "partial linear", {}),
    ],
)
def test_rope_of_each_layer_matches_transformers(model_type, variant, fields):
    skip_unless_available(model_type)
    assert compare_layers(build_config(model_type, variant, **fields)) == dict.fromkeys(range(4), "matches")


@pytest.mark.parametrize(
    ("model_type", "parameters", "message"),
    [
        ("deepseek_v4", {"rope_type": "proportional"}, "'proportional'.* 512 channels"),
        ("mistral4", {"rope_type": "proportional"}, "'proportional'.* 128 channels"),
        ("deepseek_v3", {"rope_type": "linear", "factor": 2.0, "partial_rotary_factor": 0.5}, "32 channels"),
        ("granite", {"rope_type": "default", "partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("nanochat", {"rope_type": "default"}, "negative angles"),
        ("ernie4_5_vl_moe_text", {"rope_type": "default"}, "position axes"),
    ],
)
def test_rotation_that_no_rope_expresses_is_rejected(model_type, parameters, message):
    config = {"model_type": model_type, "rope_parameters": {"rope_theta": 1e4, **parameters}}
    with pytest.raises(ValueError, match=message):
        rope_from_config(config, layer_type="compress" if model_type == "deepseek_v4" else 0, pairing="half")


def test_cross_attention_layers_have_no_rope():
    config = {"model_type": "mllama_text_model", "cross_attention_layers": [1]}
    assert rope_from_config(config, layer_type=0) == fp.Rope(128, pairing="half", base=5e5)
    assert rope_from_config(config, layer_type=1) is None


def test_llama_ignores_nonstandard_rope_fields():
    factors = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64}
    parameters = {"rope_type": "longrope", "factor": 4.0, "short_mscale": 3.0, "long_mscale": 3.0, **factors}
    rope = rope_from_config({"model_type": "llama", "max_position_embeddings": 64, "rope_parameters": parameters})
    assert rope.scaling == fp.LongRoPE(4.0, 64, **factors)


@pytest.mark.parametrize(
    ("model_type", "class_name"),
    [("cosmos3_edge_text", "Cosmos3EdgeTextRotaryEmbedding"), ("glm_ocr_text", "GlmOcrTextRotaryEmbedding")],
)
def test_mrope_axes_match_transformers(model_type, class_name):
    config, positions = transformers.AutoConfig.for_model(model_type), torch.tensor([3, 50, 700])
    modeling_module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    _, sin = getattr(modeling_module, class_name)(config)(torch.zeros(1), positions[:, None, None])
    rope = rope_from_config(config, pairing="half")
    expected = (positions[rope.axes()] * rope.frequencies()).sin().float().repeat(2)
    torch.testing.assert_close(sin.flatten().sort().values, expected.sort().values, atol=1e-4, rtol=0)
