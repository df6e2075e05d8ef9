"""A patched model uses its rotary module's frequencies or an override, and a KV cache never mixes two sets."""

import copy
import sys

import pytest
import torch

import flashpos as fp
from flashpos import hf
from support import DEVICE
from tiny_models import (
    STATIC_CACHE_OPTIONS,
    assert_outputs_close,
    compute_logits_and_gradients,
    get_cache_argument_name,
    make_input_ids,
    make_masked_inputs,
    make_tiny_config,
    make_tiny_model,
    make_unpatched_and_patched,
)

UNSCALED_ROPE = {"rope_type": "default", "rope_theta": 50.0}
DYNAMIC_NTK_FIELDS = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "factor": 8.0}
TRAINED_LENGTH_8_FIELDS = {
    "phi3": {"original_max_position_embeddings": 8, "num_hidden_layers": 2},
    "mistral": {"rope_parameters": {**LONGROPE, "original_max_position_embeddings": 8}, "num_hidden_layers": 2},
}


class InterpolatedRotaryEmbedding(torch.nn.Module):
    def __init__(self, rotary_module):
        super().__init__()
        self.rotary_module = rotary_module

    def forward(self, x, position_ids):
        return self.rotary_module(x, position_ids / 3)


def replace_rotary_module(decoder, family="llama", **config_overrides):
    decoder.rotary_emb = type(decoder.rotary_emb)(make_tiny_config(family, **config_overrides)).to(DEVICE)


def wrap_in_custom_module(decoder):
    decoder.rotary_emb = InterpolatedRotaryEmbedding(type(decoder.rotary_emb)(decoder.config).to(DEVICE))


def replace_with_edited_copy(decoder):
    decoder.rotary_emb = copy.deepcopy(decoder.rotary_emb)
    decoder.rotary_emb.inv_freq /= 4


def switch_to_dynamic_ntk(decoder):
    rotary_module = decoder.rotary_emb
    rotary_module.config, rotary_module.rope_type = make_tiny_config("llama", **DYNAMIC_NTK_FIELDS), "dynamic"
    rotary_module.max_seq_len_cached = rotary_module.original_max_seq_len = 8


def negate_sin_in_a_hook(decoder):
    decoder.rotary_emb.register_forward_hook(lambda module, args, cos_sin: (cos_sin[0], -cos_sin[1]))


ROTARY_EDITS = {
    "in place": ("llama", lambda decoder: decoder.rotary_emb.inv_freq.div_(4)),
    "through data": ("gpt_neox", lambda decoder: decoder.rotary_emb.inv_freq.data[-1:].fill_(0.5)),
    "attention_scaling": ("gpt_oss", lambda decoder: setattr(decoder.rotary_emb, "attention_scaling", 0.7)),
    "one layer type": ("gemma3", lambda decoder: decoder.rotary_emb.sliding_attention_inv_freq.div_(4)),
    "longrope": ("phi3", lambda decoder: decoder.rotary_emb.original_inv_freq.div_(4)),
    "replaced module": ("llama", lambda decoder: replace_rotary_module(decoder, rope_parameters=UNSCALED_ROPE)),
    "replaced by a dynamic module": ("llama", lambda decoder: replace_rotary_module(decoder, **DYNAMIC_NTK_FIELDS)),
    "rope_type set to dynamic": ("llama", switch_to_dynamic_ntk),
    "replaced by a copy": ("llama", replace_with_edited_copy),
    "custom module": ("gpt_neox", wrap_in_custom_module),
    "custom module with half-width tables": ("gpt_oss", wrap_in_custom_module),
    "forward hook": ("llama", negate_sin_in_a_hook),
}


@torch.no_grad()
@pytest.mark.parametrize("timing", ["before patch", "after patch"])
@pytest.mark.parametrize(("family", "edit"), ROTARY_EDITS.values(), ids=ROTARY_EDITS)
def test_an_edit_to_the_rotary_module_takes_effect(family, edit, timing):
    unpatched, input_ids = make_tiny_model(family), make_input_ids(2, 12)
    model, original_logits = copy.deepcopy(unpatched), unpatched(input_ids).logits
    if timing == "after patch":
        hf.patch(model)(input_ids)
    edit(unpatched.base_model)
    edit(model.base_model)
    expected = unpatched(input_ids).logits
    assert (expected - original_logits).abs().max() > 0.01
    assert_outputs_close(hf.patch(model)(input_ids).logits, expected)
    assert torch.equal(hf.unpatch(model)(input_ids).logits, expected)


def test_inv_freq_takes_precedence_over_an_edited_config():
    model = make_tiny_model("mistral")
    model.config.rope_parameters["rope_theta"] = 50.0
    expected = model(make_input_ids(1, 12)).logits
    assert_outputs_close(hf.patch(model)(make_input_ids(1, 12)).logits, expected)


def test_learned_frequencies_get_the_unpatched_models_gradients():
    unpatched, patched = make_unpatched_and_patched("llama")
    for rotary_module in (unpatched.model.rotary_emb, patched.model.rotary_emb):
        rotary_module.inv_freq = torch.nn.Parameter(rotary_module.inv_freq)
    actual = compute_logits_and_gradients(patched, input_ids=make_input_ids(1, 6))
    assert_outputs_close(actual, compute_logits_and_gradients(unpatched, input_ids=make_input_ids(1, 6)))


@pytest.mark.parametrize("casts", [(), (torch.half,), (torch.bfloat16, torch.float), (torch.half, torch.bfloat16)])
@pytest.mark.parametrize("family", ["llama", "gpt_oss", "phi3"])
def test_rounded_frequencies_are_replaced_by_the_exact_ones(family, casts):
    model = make_tiny_model(family)
    for dtype in casts:
        model.to(dtype)
    positions = torch.arange(4, device=DEVICE)[None]
    rotary_inputs = hf.patch(model).model.rotary_emb(torch.empty(0, device=DEVICE), positions)
    assert rotary_inputs.rope == hf.rope_from_config(model.config).at_length(4)


@torch.no_grad()
def test_a_compiled_model_undoes_rounding_and_applies_an_inv_freq_edit():
    unpatched, patched = make_unpatched_and_patched("llama")
    input_ids = make_input_ids(1, 60)
    patched.model.rotary_emb.bfloat16()
    patched.compile(fullgraph=True, backend="eager")
    assert_outputs_close(patched(input_ids).logits, unpatched(input_ids).logits)
    for model in (unpatched, patched):
        model.model.rotary_emb.inv_freq.fill_(0.25)
    assert_outputs_close(patched(input_ids).logits, unpatched(input_ids).logits)


def test_a_rope_override_applies_until_unpatch():
    unpatched, patched = make_unpatched_and_patched("llama")
    input_ids = make_input_ids(1, 12)
    hf.patch(hf.patch(patched, rope=fp.Rope(16, pairing="half", base=50.0)))
    assert_outputs_close(
        patched(input_ids).logits, make_tiny_model("llama", rope_parameters=UNSCALED_ROPE)(input_ids).logits
    )
    assert torch.equal(hf.unpatch(patched)(input_ids).logits, unpatched(input_ids).logits)


def test_a_rope_override_can_be_given_for_each_layer_type():
    model, layer_types = make_tiny_model("gemma3"), ("full_attention", "sliding_attention")
    reference = make_tiny_model("gemma3", rope_parameters=dict.fromkeys(layer_types, UNSCALED_ROPE))
    hf.patch(model, rope=dict.fromkeys(layer_types, fp.Rope(16, pairing="half", base=50.0)))
    assert_outputs_close(model(make_input_ids(1, 12)).logits, reference(make_input_ids(1, 12)).logits)


@pytest.mark.parametrize(
    ("family", "head_dim", "message"), [("falcon", 16, "ALiBi"), ("llama", 8, "head_dim"), ("gemma3", 16, "a dict")]
)
def test_an_incompatible_rope_override_is_rejected(family, head_dim, message):
    model = make_tiny_model(family)
    with pytest.raises(ValueError, match=message):
        hf.patch(model, rope=fp.Rope(head_dim, pairing="half"))
    assert model.config._attn_implementation == "sdpa"


def run_generate(model, **options):
    return model.generate(max_new_tokens=6, return_dict_in_generate=True, output_logits=True, **options)


def assert_matches_uncached_generation(model, inputs, options, **shared_options):
    actual = run_generate(model, **inputs, **options, **shared_options)
    expected = run_generate(model, **inputs, use_cache=False, **shared_options)
    assert_outputs_close(actual.logits, expected.logits)


@pytest.mark.parametrize("family", TRAINED_LENGTH_8_FIELDS)
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "dynamic"}, STATIC_CACHE_OPTIONS], ids=["flashpos", "dynamic", "static"]
)
def test_longrope_recomputes_the_cache_at_the_trained_length(family, options):
    model = hf.patch(make_tiny_model(family, **TRAINED_LENGTH_8_FIELDS[family]))
    assert_matches_uncached_generation(model, make_masked_inputs("0001111", "0111111"), options, num_beams=2)


@pytest.mark.parametrize("mode", ["embeddings", "chunked prefill", "assistant", "prefilled cache"])
def test_longrope_matches_an_uncached_forward_in_each_generation_mode(mode):
    unpatched, model = make_unpatched_and_patched("phi3", **TRAINED_LENGTH_8_FIELDS["phi3"])
    input_ids, cache_name = make_input_ids(1, 10 if mode == "chunked prefill" else 6), get_cache_argument_name(model)
    options = {
        "embeddings": {"input_ids": None, "inputs_embeds": model.get_input_embeddings()(input_ids)},
        "chunked prefill": {"prefill_chunk_size": 3},
        "assistant": {"assistant_model": copy.deepcopy(model)},
        "prefilled cache": {cache_name: run_generate(model, input_ids=input_ids[:, :1])[cache_name]},
    }[mode]
    if mode == "prefilled cache":
        options[cache_name].crop(-5)
    if mode == "assistant":
        options["assistant_model"].generation_config.assistant_confidence_threshold = 0
    output = run_generate(model, **{"input_ids": input_ids, **options})
    all_ids = torch.cat([input_ids, output.sequences[:, -6:]], 1)
    expected = [unpatched(all_ids[:, : input_ids.shape[1] + step], use_cache=False).logits[:, -1] for step in range(6)]
    assert_outputs_close(list(output.logits), expected)


@torch.no_grad()
def test_a_manual_step_across_the_trained_length_is_rejected_in_both_directions():
    model = hf.patch(make_tiny_model("phi3", **TRAINED_LENGTH_8_FIELDS["phi3"]))
    for prefill_length, crop_argument in ((8, 0), (10, -5)):
        cache = hf.Cache()
        model(make_input_ids(1, prefill_length), **{get_cache_argument_name(model): cache})
        cache.crop(crop_argument)
        with pytest.raises(ValueError, match="start a new cache"):
            model(make_input_ids(1, 1), **{get_cache_argument_name(model): cache})
        assert cache.get_seq_length() == prefill_length + crop_argument


def test_dynamic_ntk_is_rejected_before_the_prefill_unless_its_frequencies_are_fixed():
    model, calls = hf.patch(make_tiny_model("llama", **DYNAMIC_NTK_FIELDS)), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    for options in ({"max_new_tokens": 6}, {"max_length": 10, **STATIC_CACHE_OPTIONS}):
        with pytest.raises(ValueError, match=r"patch\(model, rope="):
            model.generate(make_input_ids(1, 4), **options)
    assert not calls
    assert_matches_uncached_generation(model, make_masked_inputs("00111"), {})
    hf.patch(model, rope=hf.rope_from_config(model.config).at_length(16))
    assert_matches_uncached_generation(model, {"input_ids": make_input_ids(1, 7)}, {})


@pytest.mark.parametrize("family", ["bloom", "mpt", "falcon"])
def test_an_alibi_slopes_override_applies_until_unpatch(family, monkeypatch, graphs):
    unpatched, patched = make_unpatched_and_patched(family)
    inputs = make_masked_inputs("00111111")
    original_output = run_generate(patched, **inputs)
    hf.patch(hf.patch(patched, alibi_slopes=hf.slopes_from_config(unpatched.config) / 4))
    with monkeypatch.context() as scoped_monkeypatch:
        builder_name = "build_mpt_alibi_tensor" if family == "mpt" else "build_alibi_tensor"
        module = sys.modules[type(unpatched).__module__]
        build_bias = getattr(module, builder_name)
        scoped_monkeypatch.setattr(module, builder_name, lambda *args, **kwargs: build_bias(*args, **kwargs) / 4)
        expected = run_generate(unpatched, **inputs)
    assert_outputs_close(run_generate(patched, **inputs).logits, expected.logits)
    assert not torch.allclose(expected.logits[0], original_output.logits[0], atol=1e-3)
    assert torch.equal(hf.unpatch(patched)(**inputs).logits, unpatched(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "slopes", "message"),
    [
        ("llama", torch.ones(2), "RoPE"),
        ("falcon", torch.ones(3), "heads"),
        ("falcon", torch.ones(2, requires_grad=True), "detach"),
        ("falcon", torch.tensor([1, torch.nan]), "finite"),
    ],
)
def test_invalid_alibi_slopes_are_rejected(family, slopes, message):
    model = make_tiny_model(family)
    with pytest.raises(ValueError, match=message):
        hf.patch(model, alibi_slopes=slopes)
    assert model.config._attn_implementation == "sdpa"
