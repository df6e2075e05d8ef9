"""A monkey patch of transformers' code, applied before or after `patch`, either takes effect or raises."""

import copy
import functools

import pytest
import torch
from liger_kernel.transformers.rope import liger_rotary_pos_emb
from transformers.models.bloom import modeling_bloom
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import flashpos as fp
from flashpos import hf
from tiny_models import (
    assert_outputs_close,
    assert_same_generation,
    compute_logits_and_gradients,
    make_input_ids,
    make_tiny_model,
    make_unpatched_and_patched,
)

ORIGINAL_APPLY_ROTARY = modeling_llama.apply_rotary_pos_emb
ORIGINAL_BUILD_ALIBI = modeling_bloom.build_alibi_tensor
ORIGINAL_FORWARD = modeling_llama.LlamaAttention.forward


def apply_inverse_rotation(q, k, cos, sin):
    return ORIGINAL_APPLY_ROTARY(q, k, cos, -sin)


@functools.wraps(ORIGINAL_FORWARD)
def double_attention_output(*args, **kwargs):
    return 2 * ORIGINAL_FORWARD(*args, **kwargs)[0], None


def build_interpolated_alibi(mask, num_heads, dtype):
    return ORIGINAL_BUILD_ALIBI(mask, num_heads, dtype) * min(1, 2048 / mask.shape[1])


@pytest.mark.parametrize(
    ("function_name", "replacement"),
    [
        ("apply_rotary_pos_emb", apply_inverse_rotation),
        ("apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
        ("rotate_half", torch.neg),
    ],
)
def test_a_replaced_rotary_function_takes_effect(monkeypatch, function_name, replacement):
    unpatched, patched_earlier = make_unpatched_and_patched("llama")
    inputs = {"input_ids": make_input_ids(2, 7)}
    original_logits = patched_earlier(**inputs).logits
    monkeypatch.setattr(modeling_llama, function_name, replacement)
    expected = compute_logits_and_gradients(unpatched, **inputs)
    assert (expected[0] - original_logits).abs().max() > 0.01
    for patched in (patched_earlier, hf.patch(copy.deepcopy(unpatched))):
        assert_outputs_close(compute_logits_and_gradients(patched, **inputs), expected)
    assert_same_generation(patched_earlier, unpatched, inputs, new_tokens=3)
    with pytest.raises(ValueError, match="apply_rotary_pos_emb has been replaced"):
        hf.patch(patched_earlier, rope=fp.Rope(16, pairing="half"))(**inputs)


@torch.no_grad()
def test_a_replacement_after_compilation_takes_effect(monkeypatch):
    unpatched, patched = make_unpatched_and_patched("llama")
    patched.compile(fullgraph=True, backend="eager")
    patched(make_input_ids(1, 7), use_cache=False)
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", apply_inverse_rotation)
    assert_outputs_close(patched(make_input_ids(1, 7), use_cache=False).logits, unpatched(make_input_ids(1, 7)).logits)


@pytest.mark.parametrize("replacement", [liger_rotary_pos_emb, fp.compat.liger_rotary_pos_emb])
def test_ligers_rotary_function_is_superseded_by_the_fused_kernel(monkeypatch, replacement):
    model, input_ids = make_tiny_model("llama"), make_input_ids(1, 7)
    expected = model(input_ids).logits
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", replacement)
    assert_outputs_close(hf.patch(model)(input_ids).logits, expected)
    assert isinstance(model.model.rotary_emb(expected, input_ids).rope, fp.Rope)


@pytest.mark.parametrize(
    ("family", "owner", "function_name", "replacement"),
    [
        ("llama", modeling_llama.LlamaAttention, "forward", double_attention_output),
        ("bloom", modeling_bloom.BloomAttention, "_reshape", print),
        ("bloom", modeling_bloom, "build_alibi_tensor", build_interpolated_alibi),
    ],
)
def test_replaced_attention_code_is_rejected(monkeypatch, family, owner, function_name, replacement):
    unpatched, patched = make_unpatched_and_patched(family)
    monkeypatch.setattr(owner, function_name, replacement)
    for call in (lambda: hf.patch(unpatched), lambda: patched(make_input_ids(1, 3))):
        with pytest.raises(ValueError, match=f"{function_name} has been replaced"):
            call()
