"""`patch(rope=)` and `patch(alibi_slopes=)` are stored in the config, so that a rebuilt model applies them too."""

import copy
import json
import pickle

import peft
import pytest
import torch
import transformers

import flashpos as fp
from flashpos import hf
from support import DEVICE
from tiny_models import assert_outputs_close, make_input_ids, make_multimodal_gemma3, make_tiny_model

LONGROPE_FACTORS = {
    "short_factor": [1.0 + pair / 8 for pair in range(8)],
    "long_factor": [2.0 + pair for pair in range(8)],
}
INTERLEAVED_ROPE = fp.Rope(16, pairing="interleaved", scaling=fp.LongRoPE(4, 16, **LONGROPE_FACTORS))


def build_rope(scaling=None, **options):
    return fp.Rope(16, pairing="half", scaling=scaling, **{"base": 50.0} | options)


def build_gemma_ropes(full_attention):
    return {"full_attention": full_attention, "sliding_attention": build_rope(base=7.0)}


# Overrides that the family's own config fields can express, and those that need a `flashpos_*` field.
NATIVE_OVERRIDES = {
    "base": ("llama", build_rope()),
    "linear": ("mistral", build_rope(fp.Linear(8))),
    "NTK-aware": ("qwen2", build_rope(fp.NTKAware(8))),
    "dynamic": ("llama", build_rope(fp.DynamicNTK(4, 16))),
    "YaRN": ("gpt_oss", build_rope(fp.YaRN(4, 16, beta_fast=2, truncate=False, attention_factor=1.5))),
    "LongRoPE": ("llama", build_rope(fp.LongRoPE(4, 16, **LONGROPE_FACTORS))),
    "Llama 3": ("falcon-7b", build_rope(fp.Llama3(4, 16, high_freq_factor=2))),
    "proportional": ("llama", build_rope(fp.Proportional(0.5, factor=2))),
    "frequencies": ("llama", build_rope(fp.Frequencies([0.9**pair for pair in range(8)], attention_factor=1.2))),
    "partial": ("gpt_neox", build_rope(fp.Linear(2), rotary_dim=12)),
    "YaRN in Phi-3": ("phi3", build_rope(fp.YaRN(4, 16))),
    "LongRoPE in Phi-3": ("phi3", build_rope(fp.LongRoPE(4, 16, **LONGROPE_FACTORS))),
    "layer types": ("gemma3", build_gemma_ropes(build_rope(fp.YaRN(4, 16, truncate=False)))),
}
FLASHPOS_OVERRIDES = {
    "interleaved": ("llama", {"rope": INTERLEAVED_ROPE}),
    "partial in Llama": ("llama", {"rope": build_rope(rotary_dim=8)}),
    "negative frequencies": ("llama", {"rope": build_rope(fp.Frequencies([-0.5] * 8))}),
    "dynamic in Phi-3": ("phi3", {"rope": build_rope(fp.DynamicNTK(4, 16))}),
    "interleaved layer type": ("gemma3", {"rope": build_gemma_ropes(INTERLEAVED_ROPE)}),
    "BLOOM": ("bloom", {"alibi_slopes": torch.tensor([0.9, 0.0, 0.3])}),
    "MPT": ("mpt", {"alibi_slopes": torch.tensor([0.7, 0.3])}),
    "Falcon": ("falcon", {"alibi_slopes": torch.tensor([0.7, 0.3])}),
}


@torch.no_grad()
def compute_logits(model):
    return model(make_input_ids(1, 24), use_cache=False).logits


def save_and_load(model, directory):
    model.save_pretrained(directory)
    return type(model).from_pretrained(directory).to(DEVICE)


def rebuild_from_config(model):
    rebuilt = transformers.AutoModelForCausalLM.from_config(model.config).to(DEVICE).eval()
    rebuilt.load_state_dict(model.state_dict())
    return rebuilt


def patch_and_compute_logits(model, **override):
    original = compute_logits(model)
    overridden = compute_logits(hf.patch(model, **override))
    assert (overridden - original).abs().max() > 0.01
    return overridden


@pytest.mark.parametrize(("family", "rope"), NATIVE_OVERRIDES.values(), ids=NATIVE_OVERRIDES)
def test_unpatched_transformers_applies_a_saved_rope(tmp_path, family, rope):
    expected = patch_and_compute_logits(model := make_tiny_model(family), rope=rope)
    assert_outputs_close(compute_logits(save_and_load(model, tmp_path)), expected)
    assert "flashpos" not in (tmp_path / "config.json").read_text()
    assert_outputs_close(compute_logits(rebuild_from_config(model)), expected)


@pytest.mark.parametrize(("family", "override"), FLASHPOS_OVERRIDES.values(), ids=FLASHPOS_OVERRIDES)
def test_patch_applies_an_override_that_transformers_cannot_express(tmp_path, family, override):
    expected = patch_and_compute_logits(model := make_tiny_model(family), **override)
    assert_outputs_close(compute_logits(hf.patch(save_and_load(model, tmp_path))), expected)
    assert_outputs_close(compute_logits(rebuild_from_config(model)), expected)
    built_patched = type(model).from_pretrained(tmp_path, attn_implementation="fused_position").to(DEVICE)
    assert_outputs_close(compute_logits(built_patched), expected)


def test_the_config_readers_return_the_override():
    assert hf.rope_from_config(hf.patch(make_tiny_model("llama"), rope=INTERLEAVED_ROPE).config) == INTERLEAVED_ROPE
    slopes = torch.tensor([0.7, 0.3])
    assert torch.equal(hf.slopes_from_config(hf.patch(make_tiny_model("mpt"), alibi_slopes=slopes).config), slopes)


@pytest.mark.parametrize("clone", [lambda model: model, lambda model: pickle.loads(pickle.dumps(model))])
def test_each_override_replaces_the_previous_one_and_unpatch_restores_the_config(clone):
    model = make_tiny_model("llama")
    model.set_attn_implementation("eager")
    original_fields, original_logits = model.config.to_dict(), compute_logits(model)
    for rope in (build_rope(fp.DynamicNTK(4, 16)), INTERLEAVED_ROPE, build_rope(fp.Linear(2))):
        model = clone(hf.patch(model, rope=rope))
        assert hf.rope_from_config(model.config) == rope
    assert model.config.max_position_embeddings == original_fields["max_position_embeddings"]
    model.config.use_cache = False  # After an edit, `unpatch` keeps the patched model's copy of the config.
    assert hf.unpatch(model).config.to_dict() == original_fields | {"use_cache": False}
    assert model.config._attn_implementation == "eager"
    assert torch.equal(compute_logits(model), original_logits)


def test_models_that_share_a_config_keep_their_own_rope():
    model = make_tiny_model("llama")
    sibling, original_fields = type(model)(model.config), model.config.to_dict()
    reference = rebuild_from_config(hf.patch(model, rope=build_rope()))
    hf.patch(model, rope=INTERLEAVED_ROPE)
    assert (sibling.config.to_dict(), hf.rope_from_config(reference.config)) == (original_fields, build_rope())
    hf.unpatch(hf.patch(reference, rope=build_rope(base=9.0)))
    assert hf.rope_from_config(model.config) == INTERLEAVED_ROPE


@pytest.mark.parametrize("edit", [hf.unpatch, lambda model: hf.patch(model, rope=INTERLEAVED_ROPE)])
def test_an_unpatched_model_that_shares_the_patched_config_keeps_its_fields(edit):
    model = hf.patch(make_tiny_model("llama"), rope=build_rope())
    eager_model = transformers.AutoModelForCausalLM.from_config(model.config, attn_implementation="eager")
    edit(model)
    assert (hf.rope_from_config(eager_model.config), eager_model.config._attn_implementation) == (build_rope(), "eager")


@pytest.mark.parametrize("patched_module", ["decoder", "language model", "multimodal model"])
def test_an_enclosing_model_saves_the_override(tmp_path, patched_module):
    model = make_tiny_model("llama") if patched_module == "decoder" else make_multimodal_gemma3()
    submodule_path = {"decoder": "model", "language model": "model.language_model", "multimodal model": ""}[
        patched_module
    ]
    target = model.get_submodule(submodule_path)
    shared_config, original_fields = model.config, copy.deepcopy(model.config.to_dict())
    hf.patch(target, rope=build_rope() if patched_module == "decoder" else build_gemma_ropes(build_rope()))
    assert shared_config.to_dict() == original_fields
    assert_outputs_close(compute_logits(save_and_load(model, tmp_path)), compute_logits(model))
    hf.unpatch(target)
    assert model.config.get_text_config().rope_parameters == shared_config.get_text_config().rope_parameters


def test_a_peft_models_config_has_the_override():
    model = peft.get_peft_model(make_tiny_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))
    assert hf.rope_from_config(hf.patch(model, rope=INTERLEAVED_ROPE).config) == INTERLEAVED_ROPE


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("llama", "flashpos_rope", 5),
        ("llama", "flashpos_rope", {"head_dim": 16, "pairing": "half", "scaling": {"type": "Unknown"}}),
        ("mpt", "flashpos_alibi_slopes", [0.5]),
        ("mpt", "flashpos_alibi_slopes", [0.5, float("inf")]),
    ],
)
def test_an_invalid_stored_override_is_rejected(family, field, value):
    model = make_tiny_model(family, **{field: value})
    with pytest.raises(ValueError, match=field):
        hf.patch(model)
    with pytest.raises(ValueError, match=field):
        transformers.AutoModelForCausalLM.from_config(model.config, attn_implementation="fused_position")


def test_flashpos_rope_has_a_stable_json_format(tmp_path):
    rope = fp.Rope(16, pairing="interleaved", scaling=fp.Linear(2))
    hf.patch(make_tiny_model("llama"), rope=rope).save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["flashpos_rope"] == {
        "head_dim": 16,
        "pairing": "interleaved",
        "base": 10_000.0,
        "rotary_dim": 16,
        "scaling": {"type": "Linear", "factor": 2.0},
    }
