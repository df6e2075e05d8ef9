"""A patched model's outputs for packed documents match an unpatched model's for each document separately."""

import copy
import itertools

import pytest
import torch
import transformers

from flashpos import hf
from support import DEVICE
from tiny_models import (
    FAMILIES,
    STATIC_CACHE_OPTIONS,
    VARIANTS,
    assert_outputs_close,
    get_cache_argument_name,
    make_input_ids,
    make_masked_inputs,
    make_tiny_model,
    make_unpatched_and_patched,
    use_fp32_falcon_bias,  # noqa: F401
)

POSITIONS = torch.tensor([[0, 1, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 0, 0]], device=DEVICE)
CU_SEQLENS = torch.tensor([0, 2, 8, 14, 15, 16], dtype=torch.int32, device=DEVICE)
SEQ_IDX = (POSITIONS == 0).cumsum(1).int()
BLOCK_DIAGONAL = (SEQ_IDX[:, None, :, None] == SEQ_IDX[:, None, None]).tril()


def run_documents_separately(model, input_ids, cu_seqlens=CU_SEQLENS):
    """Run each document in its own call. Return the outputs as [total tokens, channels]."""
    spans = itertools.pairwise(cu_seqlens.tolist())
    return torch.cat([model(input_ids.flatten()[None, start:end])[0][0] for start, end in spans])


@torch.no_grad()
@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_each_marker_isolates_documents(name):
    (unpatched, patched), input_ids = make_unpatched_and_patched(name), make_input_ids(2, 8)
    expected = run_documents_separately(unpatched, input_ids)
    for markers in ({"position_ids": POSITIONS}, {"cu_seq_lens_q": CU_SEQLENS}, {"seq_idx": SEQ_IDX}):
        for kwargs in ({}, {"attention_mask": torch.ones_like(input_ids)}, {"use_cache": False}):
            assert_outputs_close(patched(input_ids, **markers, **kwargs).logits.flatten(0, 1), expected)
        embeddings = patched.get_input_embeddings()(input_ids)
        hidden_states = patched.base_model.forward(inputs_embeds=embeddings, **markers)[0]
        assert_outputs_close(patched.get_output_embeddings()(hidden_states).flatten(0, 1), expected)


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "mistral", "gemma3", "gpt_neox"])
def test_block_diagonal_mask_matches_eager(name):
    """As in eager attention, the mask overrides the 4-token windows of Mistral and Gemma 3."""
    (unpatched, patched), input_ids = make_unpatched_and_patched(name), make_input_ids(2, 8)
    unpatched.set_attn_implementation("eager")
    token_mask = torch.arange(8, device=DEVICE) < torch.tensor([[7], [8]], device=DEVICE)
    padded_block_diagonal = BLOCK_DIAGONAL & token_mask[:, None, None] & token_mask[:, None, :, None]
    for is_visible in (BLOCK_DIAGONAL, BLOCK_DIAGONAL[:1], padded_block_diagonal):
        additive_mask = torch.where(is_visible, 0.0, torch.finfo(torch.float32).min)
        for kwargs in ({}, {"use_cache": False, "position_ids": POSITIONS if len(is_visible) == 2 else None}):
            expected = unpatched(input_ids, attention_mask=additive_mask, **kwargs).logits[token_mask]
            for mask in (additive_mask, is_visible):
                assert_outputs_close(patched(input_ids, attention_mask=mask, **kwargs).logits[token_mask], expected)
    irregular_mask = BLOCK_DIAGONAL.clone()
    irregular_mask[0, 0, 5, 0] = True
    with pytest.raises(ValueError, match="only causal, padding and packed documents"):
        patched(input_ids, attention_mask=irregular_mask)


@torch.no_grad()
@pytest.mark.parametrize("name", ["bloom", "llama"])
def test_block_diagonal_mask_compiles_without_a_graph_break(name):
    (unpatched, patched), input_ids = make_unpatched_and_patched(name), make_input_ids(2, 8)
    patched.compile(fullgraph=True, backend="eager")
    actual = patched(input_ids, attention_mask=BLOCK_DIAGONAL).logits.flatten(0, 1)
    assert_outputs_close(actual, run_documents_separately(unpatched, input_ids))


@torch.no_grad()
@pytest.mark.parametrize(("name", "patch_in_place"), [("bloom", True), ("mpt", True), ("falcon", False)])
def test_task_head_passes_markers_to_a_separately_patched_decoder(name, patch_in_place):
    model, input_ids = make_tiny_model(name), make_input_ids(2, 8)
    expected, expected_tokens = run_documents_separately(model, input_ids), model.generate(input_ids, max_new_tokens=2)
    if patch_in_place:
        hf.patch(model.transformer)
    else:
        model.transformer = hf.patch(copy.deepcopy(model.transformer))
    for task_model in (model, copy.deepcopy(model)):
        for markers in ({"position_ids": POSITIONS}, {"cu_seq_lens_q": CU_SEQLENS}):
            assert_outputs_close(task_model(input_ids, **markers).logits.flatten(0, 1), expected)
    for kwargs in ({}, STATIC_CACHE_OPTIONS):
        assert torch.equal(model.generate(input_ids, max_new_tokens=2, **kwargs), expected_tokens)
    hf.unpatch(model.transformer)
    assert "forward" not in vars(model)


@pytest.mark.parametrize(("name", "mask_row"), [("mistral", "11100110"), ("bloom", "11010110")])
def test_documents_are_isolated_with_left_and_interior_padding(device, name, mask_row):
    (unpatched, patched), inputs = make_unpatched_and_patched(name), make_masked_inputs("00111111", mask_row)
    unpatched, patched = unpatched.to(device), patched.to(device)
    inputs = {key: x.to(device) for key, x in inputs.items()}
    token_mask = inputs["attention_mask"].bool()
    unpadded_cu_seqlens = torch.tensor([0, 2, 6, 9, 11])
    expected = run_documents_separately(unpatched, inputs["input_ids"][token_mask], unpadded_cu_seqlens)
    positions = torch.tensor([[1, 1, 0, 1, 0, 1, 2, 3], [0, 1, 2, 2, 0, 0, 1, 0]], device=device)
    padded_cu_seqlens = torch.tensor([0, 4, 8, 12, 16])
    for markers in (
        {"position_ids": positions},
        {"cu_seq_lens_q": unpadded_cu_seqlens},
        {"cu_seq_lens_q": padded_cu_seqlens},
    ):
        assert_outputs_close(patched(**inputs, **markers).logits[token_mask], expected)


@pytest.mark.parametrize("use_cache", [True, False])
def test_position_jumps_split_documents_only_where_transformers_does(use_cache):
    unpatched, patched = make_unpatched_and_patched("llama")
    inputs = {"position_ids": torch.tensor([[0, 1, 1, 7, 8]], device=DEVICE), "use_cache": use_cache}
    input_ids = make_input_ids(1, 5)
    assert_outputs_close(patched(input_ids, **inputs).logits, unpatched(input_ids, **inputs).logits)


@pytest.mark.parametrize("name", ["mistral", "mpt"])
def test_packed_call_compiles_without_a_graph_break(name):
    (unpatched, patched), input_ids = make_unpatched_and_patched(name), make_input_ids(2, 8)
    patched.compile(fullgraph=True, backend="eager")
    actual = patched(input_ids, position_ids=POSITIONS).logits.flatten(0, 1)
    assert_outputs_close(actual, run_documents_separately(unpatched, input_ids))


@torch.no_grad()
@pytest.mark.parametrize("name", ["mistral", "bloom"])
@pytest.mark.parametrize("cache_type", ["flashpos", "dynamic", "static"])
def test_documents_cannot_attend_to_each_other_through_a_cache(name, cache_type):
    (unpatched, patched), input_ids = make_unpatched_and_patched(name), make_input_ids(2, 8)

    def make_cache_kwargs():
        caches = {
            "flashpos": hf.Cache(),
            "dynamic": transformers.DynamicCache(),
            "static": transformers.StaticCache(patched.config, max_cache_len=20),
        }
        return {get_cache_argument_name(patched): caches[cache_type]}

    cache_kwargs = make_cache_kwargs()
    actual = patched(input_ids, position_ids=POSITIONS, **cache_kwargs).logits.flatten(0, 1)
    assert_outputs_close(actual, run_documents_separately(unpatched, input_ids))
    with pytest.raises(ValueError, match="holds packed documents"):
        patched(input_ids[:, :1], **cache_kwargs)
    cache_kwargs = make_cache_kwargs()
    patched(input_ids, **cache_kwargs)
    for positions in (POSITIONS + 8, POSITIONS[:, :1]):
        with pytest.raises(ValueError, match="need an empty cache"):
            patched(input_ids[:, : positions.shape[1]], position_ids=positions, **cache_kwargs)


@pytest.mark.parametrize(
    "collator", [transformers.DataCollatorWithFlattening(), None], ids=["packed by collator", "packed in dataset"]
)
def test_trainer_step_with_gradient_checkpointing_matches_unpacked_gradients(tmp_path, collator):
    (unpatched, patched), input_ids = make_unpatched_and_patched("bloom"), make_input_ids(2, 5)
    unpatched(input_ids, labels=input_ids).loss.backward()
    dataset = [{"input_ids": document} for document in input_ids.tolist()]
    if collator is None:
        dataset = [{key: x[0] for key, x in transformers.DataCollatorWithFlattening()(dataset).items()}]
    single_sgd_step = {
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0.0,
        "max_steps": 1,
        "save_strategy": "no",
    }
    training_arguments = transformers.TrainingArguments(
        tmp_path, gradient_checkpointing=True, use_cpu=DEVICE == "cpu", disable_tqdm=True, **single_sgd_step
    )
    transformers.Trainer(patched, training_arguments, collator, dataset).train()
    expected_parameters = [parameter - parameter.grad for parameter in unpatched.parameters()]
    assert_outputs_close(list(patched.parameters()), expected_parameters)


def test_dynamic_rope_uses_document_lengths_from_cu_seq_lens():
    model, input_ids = make_tiny_model("phi3", original_max_position_embeddings=6), make_input_ids(2, 8)
    expected = run_documents_separately(model, input_ids)
    actual = hf.patch(model)(input_ids, cu_seq_lens_q=CU_SEQLENS).logits.flatten(0, 1)
    assert_outputs_close(actual, expected)
