"""attn_implementation="fused_position" matches eager attention in any family, or raises an error with the cause."""

import pytest
import torch
import transformers

from families import build_family_model, classify_family, make_family_config
from flashpos import hf
from tiny_models import assert_outputs_close, make_tiny_model

INPUT_IDS = torch.randint(3, 80, (2, 9), generator=torch.Generator().manual_seed(0))
RIGHT_PADDED_MASK = (torch.arange(9) < torch.tensor([[6], [9]])).long()
PACKED_POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]])
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def build_fused_and_eager(model_type, auto_class=transformers.AutoModelForCausalLM, **overrides):
    hf.register()
    config = make_family_config(model_type, **overrides)
    return build_family_model(config, "fused_position", auto_class), build_family_model(config, "eager", auto_class)


def run_documents_separately(model):
    """Return the logits of the two documents in `PACKED_POSITIONS`, each from its own call."""
    return torch.cat([model(INPUT_IDS[:1, :3]).logits, model(INPUT_IDS[:1, 3:]).logits], 1)


def build_additive_mask(is_visible):
    return torch.zeros(2, 1, 9, 9).masked_fill(~is_visible, torch.finfo(torch.float32).min)


# These cover softcapping, attention sinks, chunked attention, MLA, an indexer, and recurrent layers that read padding.
@pytest.mark.parametrize(
    "model_type", ["gpt2", "gemma2", "granite_swa", "llama4_text", "deepseek_v32", "recurrent_gemma"]
)
def test_sampled_families_match_eager(model_type):
    assert classify_family(model_type) == ("matches", "")


@pytest.mark.parametrize(("model_type", "cause"), [("gpt_neo", "attention interface"), ("doge", "bias")])
def test_unsupported_family_is_rejected_with_the_cause(model_type, cause):
    result, reason = classify_family(model_type)
    assert result == "rejected"
    assert cause in reason


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["deepseek_vl_hybrid", "unlimited_ocr"])
def test_sam_vision_tower_is_rejected_and_the_text_model_can_be_selected_alone(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no model_type {model_type!r}")
    hf.register()
    config, auto_class = make_family_config(model_type), transformers.AutoModelForImageTextToText
    with pytest.raises(ValueError, match=r"SamVision\w+ does not use transformers' attention interface"):
        build_family_model(config, "fused_position", auto_class)
    fused = build_family_model(config, {"text_config": "fused_position"}, auto_class)
    eager = build_family_model(config, "eager", auto_class)
    assert fused.config.text_config._attn_implementation == "fused_position"
    assert_outputs_close(fused(INPUT_IDS).logits, eager(INPUT_IDS).logits)


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [("bert", {}), ("modernbert", {"local_attention": 4}), ("bart", {}), ("clip_text_model", {})],
)
def test_encoder_and_cross_attention_outputs_and_gradients_match_eager(model_type, overrides):
    def compute_output_and_gradient(model):
        decoder_inputs = {"decoder_input_ids": INPUT_IDS[:, :4]} if model_type == "bart" else {}
        output = model(INPUT_IDS, attention_mask=RIGHT_PADDED_MASK, **decoder_inputs)[0]
        output = output if decoder_inputs else output[RIGHT_PADDED_MASK.bool()]
        return output, torch.autograd.grad(output.sin().sum(), model.get_input_embeddings().weight)

    fused, eager = build_fused_and_eager(model_type, transformers.AutoModel, **overrides)
    assert_outputs_close(compute_output_and_gradient(fused), compute_output_and_gradient(eager))


@pytest.mark.parametrize("model_type", ["gemma2", "bart"])
def test_generation_with_a_static_cache_matches_eager(model_type):
    auto_class = transformers.AutoModelForSeq2SeqLM if model_type == "bart" else transformers.AutoModelForCausalLM
    fused, eager = build_fused_and_eager(model_type, auto_class)
    kwargs = {"attention_mask": RIGHT_PADDED_MASK.flip(1), "max_new_tokens": 4, "return_dict_in_generate": True}
    kwargs |= {"output_logits": True, "cache_implementation": "static", "disable_compile": True}
    assert_outputs_close(fused.generate(INPUT_IDS, **kwargs).logits, eager.generate(INPUT_IDS, **kwargs).logits)


@torch.no_grad()
@pytest.mark.parametrize("model_type", ["gpt2", "gemma2", "persimmon"])
def test_packed_documents_match_separate_calls_and_cannot_be_continued(model_type):
    fused, eager = build_fused_and_eager(model_type)
    expected = run_documents_separately(eager)
    for kwargs in ({}, {"use_cache": False}, {"attention_mask": RIGHT_PADDED_MASK[1:]}):
        assert_outputs_close(fused(INPUT_IDS[:1], position_ids=PACKED_POSITIONS, **kwargs).logits, expected)
    with pytest.raises(ValueError, match="holds packed documents"):
        fused.generate(INPUT_IDS[:1], position_ids=PACKED_POSITIONS, max_new_tokens=2)


@torch.no_grad()
def test_indexer_selects_keys_within_each_document():
    """The second document is longer than the indexer's top-k of 4."""
    fused, eager = build_fused_and_eager("deepseek_v32", index_n_heads=32)  # With few heads, its scores tie at 0.
    expected = run_documents_separately(eager)
    inputs = {"input_ids": INPUT_IDS[:1], "position_ids": PACKED_POSITIONS}
    cu_seqlens = torch.tensor([0, 3, 9], dtype=torch.int32)
    assert_outputs_close(fused(**inputs, cu_seq_lens_q=cu_seqlens, cu_seq_lens_k=cu_seqlens).logits, expected)
    if hasattr(transformers.masking_utils, "build_attention_mask_from_topk"):  # This version's indexer reads no mask.
        with pytest.raises(ValueError, match="indexer isolates packed documents only if cu_seq_lens_q is passed"):
            fused(**inputs)
    else:
        assert_outputs_close(fused(**inputs).logits, expected)


@torch.no_grad()
def test_compiled_model_matches_eager():
    fused, eager = build_fused_and_eager("olmo", num_hidden_layers=1)
    fused.compile(backend="eager")
    kwargs = {"attention_mask": RIGHT_PADDED_MASK, "use_cache": False}
    assert_outputs_close(fused(INPUT_IDS, **kwargs).logits, eager(INPUT_IDS, **kwargs).logits)


@torch.no_grad()
def test_dense_masks_match_eager_and_unsupported_arguments_are_rejected():
    fused, eager = build_fused_and_eager("olmo")
    relative_positions = torch.arange(9) - torch.arange(9)[:, None]
    document_ids = torch.tensor([0, 0, 0, 0, 1, 1, 1, 1, 1])
    is_causal, is_same_document = relative_positions <= 0, document_ids == document_ids[:, None]
    for is_visible in (
        is_causal & RIGHT_PADDED_MASK.bool()[:, None, None],
        (relative_positions >= -2) & (relative_positions <= 1),
        is_causal & is_same_document,
        is_same_document,
    ):
        mask = build_additive_mask(is_visible)
        assert_outputs_close(fused(INPUT_IDS, attention_mask=mask).logits, eager(INPUT_IDS, attention_mask=mask).logits)
    for kwargs, cause in (
        ({"attention_mask": build_additive_mask(relative_positions % 2 == 0)}, "4-D attention_mask only if"),
        ({"attention_mask": build_additive_mask(is_causal) + relative_positions}, "bias"),
        ({"temperature": 2.0}, "temperature"),
        ({"output_attentions": True}, "output_attentions"),
    ):
        with pytest.raises(ValueError, match=cause):
            fused(INPUT_IDS, **kwargs)


@pytest.mark.parametrize("model_type", ["gemma2", "qwen2"])
def test_generate_batch_matches_generate(model_type):
    if model_type == "gemma2":
        fused, baseline = build_fused_and_eager(model_type)
    else:
        fused, baseline = hf.patch(make_tiny_model(model_type)), make_tiny_model(model_type)
    prompts = [[3, 4, 5, 6, 7, 8, 9, 10, 11], [12, 13], [14, 15, 16, 17, 18]]
    generation_config = transformers.GenerationConfig(
        max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    batching_config = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=8)
    outputs = fused.generate_batch(prompts, generation_config, batching_config, progress_bar=False)
    expected = [
        baseline.generate(torch.tensor([prompt], device=baseline.device), generation_config)[0].tolist()
        for prompt in prompts
    ]
    assert [output.prompt_ids + output.generated_tokens for output in outputs.values()] == expected
    assert fused.config._attn_implementation == "fused_position"


def test_generate_batch_is_rejected_in_a_family_that_drops_its_arguments():
    with pytest.raises(ValueError, match="do not support generate_batch"):
        hf.patch(make_tiny_model("bloom")).generate_batch([[1, 2, 3]])
