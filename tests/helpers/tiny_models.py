"""Tiny random transformers models of each family that `flashpos.hf.patch` supports, their inputs, and assertions."""

import copy
import inspect

import pytest
import torch
import transformers
from transformers.models.bloom import modeling_bloom
from transformers.models.falcon import modeling_falcon

from flashpos import hf
from support import DEVICE

VOCAB_SIZE = 50
WINDOW = 4
STATIC_CACHE_OPTIONS = {"cache_implementation": "static", "disable_compile": True}
GQA_FIELDS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 16}
MIXED_LAYER_FIELDS = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
}
MOE_FIELDS = {"num_local_experts": 2, "num_experts_per_tok": 2}
QWEN_MOE_FIELDS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 4.0, 5.0]}

# family: (model_type, config fields). head_dim is 16 unless the fields change it.
FAMILIES = {
    "llama": ("llama", {**GQA_FIELDS, "rope_parameters": {**LLAMA3_ROPE, "original_max_position_embeddings": 16}}),
    "qwen2": ("qwen2", {**GQA_FIELDS, **MIXED_LAYER_FIELDS, "use_sliding_window": True}),
    "qwen3": ("qwen3", {**GQA_FIELDS, "head_dim": 24}),
    "mistral": ("mistral", {**GQA_FIELDS, "sliding_window": WINDOW}),
    "mixtral": ("mixtral", {**GQA_FIELDS, **MOE_FIELDS}),
    "gemma3": ("gemma3_text", {**GQA_FIELDS, **MIXED_LAYER_FIELDS, "head_dim": 16, "query_pre_attn_scalar": 9}),
    "phi3": (
        "phi3",
        {
            **GQA_FIELDS,
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 32,
            "rope_parameters": LONG_ROPE,
        },
    ),
    "gpt_neox": ("gpt_neox", {"num_attention_heads": 2, "intermediate_size": 16}),
    "gpt_oss": (
        "gpt_oss",
        {**GQA_FIELDS, **MIXED_LAYER_FIELDS, **MOE_FIELDS, "head_dim": 16, "max_position_embeddings": 131072},
    ),
    "bloom": ("bloom", {"hidden_size": 48, "num_attention_heads": 3}),
    "mpt": (
        "mpt",
        {"num_attention_heads": 2, "attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.3}, "use_cache": True},
    ),
    "falcon": ("falcon", {"num_attention_heads": 2, "alibi": True, "multi_query": False, "parallel_attn": False}),
}
VARIANTS = {
    "qwen2_moe": ("qwen2_moe", {**GQA_FIELDS, **QWEN_MOE_FIELDS, "shared_expert_intermediate_size": 16}),
    "qwen3_moe": ("qwen3_moe", {**GQA_FIELDS, **QWEN_MOE_FIELDS}),
    "falcon-7b": ("falcon", {"num_attention_heads": 2}),
    "falcon-40b": ("falcon", {"num_attention_heads": 4, "num_kv_heads": 2, "new_decoder_architecture": True}),
}


@pytest.fixture(autouse=True)
def use_fp32_falcon_bias(monkeypatch):
    """Use BLOOM's builder of the same ALiBi bias, since Falcon's rounds it to bf16 even in an fp32 model."""
    monkeypatch.setattr(modeling_falcon, "build_alibi_tensor", modeling_bloom.build_alibi_tensor)


def make_tiny_config(family, **config_overrides):
    model_type, fields = {**FAMILIES, **VARIANTS}[family]
    sizes = {"vocab_size": VOCAB_SIZE, "hidden_size": 32, "num_hidden_layers": 1, "max_position_embeddings": 64}
    token_fields = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False}
    return transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy({**sizes, **token_fields, **fields, **config_overrides})
    )


def randomize_weights(model):
    """Add enough noise to the weights that the output depends strongly on attention, and so on the positions."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return model.to(DEVICE).eval()


def make_tiny_model(family, **config_overrides):
    torch.manual_seed(0)
    return randomize_weights(
        transformers.AutoModelForCausalLM.from_config(make_tiny_config(family, **config_overrides))
    )


def make_multimodal_gemma3():
    vision_config = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=make_tiny_config("gemma3"), vision_config=vision_config)
    return randomize_weights(transformers.Gemma3ForConditionalGeneration(config))


def make_unpatched_and_patched(family, **config_overrides):
    unpatched = make_tiny_model(family, **config_overrides)
    return unpatched, hf.patch(copy.deepcopy(unpatched))


def make_input_ids(batch_size, length):
    return torch.randint(1, VOCAB_SIZE, (batch_size, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)


def make_masked_inputs(*mask_rows):
    """Return `input_ids` and `attention_mask`, from one string such as "0011" for each row of the mask."""
    mask = torch.tensor([[int(bit) for bit in row] for row in mask_rows], device=DEVICE)
    return {"input_ids": make_input_ids(*mask.shape) * mask, "attention_mask": mask}


def get_cache_argument_name(model):
    """Return "cache", or "past_key_values" in the transformers versions before that rename."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def compute_logits_and_gradients(model, **inputs):
    """Exclude padding tokens, for which the unpatched model outputs an arbitrary average of the values."""
    logits = model(**inputs).logits
    if "attention_mask" in inputs:
        logits = logits[inputs["attention_mask"].bool()]
    model.zero_grad()
    logits.sin().sum(-1).mean().backward()
    return logits, {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_outputs_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_same_generation(patched, unpatched, inputs, *, new_tokens=6, patched_options=None, **options):
    """Assert that generate() gives equal tokens and close logits, and return the patched model's output."""
    options = {"max_new_tokens": new_tokens, "return_dict_in_generate": True, "output_logits": True, **options}
    expected = unpatched.generate(**inputs, **options)
    actual = patched.generate(**inputs, **options, **(patched_options or {}))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_outputs_close(actual.logits, expected.logits)
    return actual
