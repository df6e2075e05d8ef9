"""A patched model's forward and backward passes match the unpatched model's, and `patch` affects no other model."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flashpos import hf
from flashpos.hf.patching.alibi_padding import append_padding_bias_channels
from support import DEVICE
from tiny_models import (
    FAMILIES,
    VARIANTS,
    assert_outputs_close,
    assert_same_generation,
    compute_logits_and_gradients,
    make_input_ids,
    make_masked_inputs,
    make_multimodal_gemma3,
    make_tiny_model,
    make_unpatched_and_patched,
    randomize_weights,
    use_fp32_falcon_bias,  # noqa: F401
)


def assert_same_logits_and_gradients(patched, unpatched, **inputs):
    actual = compute_logits_and_gradients(patched, **inputs)
    assert_outputs_close(actual, compute_logits_and_gradients(unpatched, **inputs))


def snapshot_model(model):
    """Return the identity of every attribute of every module, the forward pre-hooks, and the config's fields."""
    attribute_ids = [{key: id(value) for key, value in vars(module).items()} for module in model.modules()]
    hooks = [dict(module._forward_pre_hooks) for module in model.modules()]
    return attribute_ids, hooks, copy.deepcopy(vars(model.config))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_unpatched_on_the_kernels(kernels, family):
    unpatched, patched = make_unpatched_and_patched(family)
    assert_same_logits_and_gradients(patched, unpatched, **make_masked_inputs("00110" + "1" * 13))


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS])
def test_padding_and_gradient_checkpointing_match_unpatched(family):
    unpatched, patched = make_unpatched_and_patched(family)
    inputs = make_masked_inputs("0001111", "1111100", "1111111")
    assert_same_logits_and_gradients(patched, unpatched, input_ids=inputs["input_ids"])
    for use_reentrant in (False, True):
        patched.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        assert_same_logits_and_gradients(patched, unpatched, **inputs)


@pytest.mark.parametrize("family", ["llama", "mistral", "mpt", "falcon-7b", "bloom", "falcon"])
def test_interior_padding_matches_unpatched(family):
    unpatched, patched = make_unpatched_and_patched(family)
    assert_same_logits_and_gradients(patched, unpatched, **make_masked_inputs("1100101", "0111110"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_padding_bias_channels_encode_the_bias_to_fp32_precision(dtype):
    padding_counts, slopes = torch.tensor([[0, 1, 255, 256, 70_001]]), torch.tensor([0.84089642, 0.0039])
    q, k = append_padding_bias_channels(*torch.zeros(2, 1, 5, 2, 8, dtype=dtype), padding_counts, slopes, scale=0.088)
    bias = 0.088 * (q.double() * k.double()).sum(-1)
    torch.testing.assert_close(bias, padding_counts[..., None] * slopes.double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "phi3"])
def test_fractional_positions_match_unpatched(family):
    unpatched, patched = make_unpatched_and_patched(family)
    positions = 0.75 * torch.arange(7, device=DEVICE)[None]
    assert_same_logits_and_gradients(patched, unpatched, input_ids=make_input_ids(2, 7), position_ids=positions)


@pytest.mark.parametrize(
    ("family", "attribute"),
    [("llama", "scaling"), ("mpt", "softmax_scale"), ("bloom", "inv_norm_factor"), ("bloom", "beta")],
)
def test_an_edited_scale_attribute_takes_effect(family, attribute):
    unpatched, patched = make_unpatched_and_patched(family)
    for module in (*unpatched.modules(), *patched.modules()):
        if hasattr(module, attribute):
            setattr(module, attribute, 0.6)
    assert_outputs_close(patched(make_input_ids(1, 7)).logits, unpatched(make_input_ids(1, 7)).logits)


def register_attention_pre_hook(model, hook):
    for module in model.modules():
        if type(module).__name__.endswith("Attention"):
            module.register_forward_pre_hook(hook, with_kwargs=True)


def pass_arguments_positionally(module, args, kwargs):
    bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    bound.apply_defaults()
    assert len(bound.args) >= 5
    return bound.args[1:], bound.kwargs


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "bloom", "mpt", "falcon", "falcon-7b"])
def test_an_attention_module_accepts_the_original_positional_arguments(family):
    unpatched, patched = make_unpatched_and_patched(family)
    for model in (unpatched, patched):
        register_attention_pre_hook(model, pass_arguments_positionally)
    assert_same_generation(patched, unpatched, make_masked_inputs("0011", "1111"), new_tokens=3)


@pytest.mark.parametrize(
    ("extra_argument_count", "message"), [(1, "multiple values.*position_embeddings"), (4, "at most 4 positional")]
)
def test_an_attention_module_rejects_duplicate_and_excess_positional_arguments(extra_argument_count, message):
    def add_positional_arguments(module, args, kwargs):
        return (kwargs.pop("hidden_states"), *[None] * extra_argument_count), kwargs

    model = hf.patch(make_tiny_model("llama"))
    register_attention_pre_hook(model, add_positional_arguments)
    with pytest.raises(TypeError, match=message):
        model(make_input_ids(1, 4))


def test_dynamic_ntk_follows_each_calls_length():
    config_overrides = {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}
    patched = hf.patch(make_tiny_model("llama", **config_overrides))
    for length in (12, 24, 12, 6):
        # A new unpatched model for each length, since it keeps the frequencies of its longest call.
        unpatched, input_ids = make_tiny_model("llama", **config_overrides), make_input_ids(1, length)
        assert_outputs_close(patched(input_ids).logits, unpatched(input_ids).logits)


def test_mpt_is_not_limited_to_its_trained_length():
    unpatched, patched = make_tiny_model("mpt", max_seq_len=32), hf.patch(make_tiny_model("mpt", max_seq_len=8))
    assert_outputs_close(patched(make_input_ids(1, 20)).logits, unpatched(make_input_ids(1, 20)).logits)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_cast_does_not_round_angles_or_slopes(family):
    unpatched = make_tiny_model(family)
    with torch.no_grad():
        for parameter in unpatched.parameters():
            parameter.copy_(parameter.bfloat16())
    patched = hf.patch(copy.deepcopy(unpatched)).bfloat16().float()
    assert_outputs_close(patched(make_input_ids(1, 60)).logits, unpatched(make_input_ids(1, 60)).logits)


def test_autocast_error_is_within_twice_the_unpatched_error():
    unpatched, patched = make_unpatched_and_patched("qwen3")
    exact = unpatched(make_input_ids(4, 32)).logits
    with torch.autocast(DEVICE, torch.bfloat16):
        patched_error, unpatched_error = (
            (model(make_input_ids(4, 32)).logits - exact).abs().mean() for model in (patched, unpatched)
        )
    assert patched_error <= 2 * unpatched_error


@pytest.mark.parametrize(("family", "mask_rows"), [("mistral", ()), ("bloom", ("0011111", "1101111"))])
def test_a_patched_model_compiles_without_graph_breaks(family, mask_rows):
    unpatched, patched = make_unpatched_and_patched(family)
    inputs = make_masked_inputs(*mask_rows) if mask_rows else {"input_ids": make_input_ids(2, 7)}
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_logits_and_gradients(patched, unpatched, **inputs, use_cache=False)


def test_multimodal_gemma3_accepts_text_and_rejects_images():
    unpatched = make_multimodal_gemma3()
    patched, input_ids = hf.patch(copy.deepcopy(unpatched)), make_input_ids(2, 9)
    for inputs in ({}, {"token_type_ids": torch.zeros_like(input_ids)}):
        assert_outputs_close(patched(input_ids, **inputs).logits, unpatched(input_ids, **inputs).logits)
    with pytest.raises(ValueError, match="see later ones"):
        patched(input_ids, token_type_ids=torch.ones_like(input_ids))
    patched.compile(fullgraph=True, backend="eager")
    assert_outputs_close(
        patched(input_ids, token_type_ids=torch.zeros_like(input_ids), use_cache=False).logits,
        unpatched(input_ids).logits,
    )


class AllocationCounter(TorchDispatchMode):
    """Sums the storage sizes of every operator's outputs."""

    total_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.total_bytes += sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        return result


@pytest.mark.parametrize("family", ["bloom", "mpt", "falcon"])
def test_alibi_prefill_memory_is_linear_in_the_length(kernels, family):
    model = hf.patch(make_tiny_model(family, hidden_size=16, num_attention_heads=1))

    def measure_allocated_bytes(length):
        with torch.no_grad(), AllocationCounter() as counter:
            model(**make_masked_inputs("010" + "1" * (length - 3)))
        return counter.total_bytes

    assert measure_allocated_bytes(400) <= 10 * measure_allocated_bytes(40)


@pytest.mark.parametrize("family", FAMILIES)
def test_unpatch_restores_every_attribute(family):
    model = make_tiny_model(family)
    logits, original_snapshot = model(make_input_ids(1, 6)).logits, snapshot_model(model)
    assert hf.patch(model) is hf.patch(model) is model
    assert snapshot_model(model) != original_snapshot
    assert hf.unpatch(model) is hf.unpatch(model) is model
    assert snapshot_model(model) == original_snapshot
    assert torch.equal(model(make_input_ids(1, 6)).logits, logits)


def test_unpatch_keeps_a_config_edit():
    model = hf.patch(make_tiny_model("llama"))
    model.resize_token_embeddings(60, mean_resizing=False)
    hf.unpatch(model)
    assert (model.config.vocab_size, model.config._attn_implementation) == (60, "sdpa")


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_model_that_shares_the_config_is_unchanged(family):
    model = make_tiny_model(family)
    sibling = randomize_weights(type(model)(model.config))
    assert sibling.config is model.config
    inputs = make_masked_inputs("0011", "1111")
    logits, original_snapshot = sibling(**inputs).logits, snapshot_model(sibling)
    hf.patch(model)
    assert snapshot_model(sibling) == original_snapshot
    assert torch.equal(sibling(**inputs).logits, logits)


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
def test_a_clone_is_patched_and_independent(family, clone):
    unpatched, patched = make_unpatched_and_patched(family)
    cloned, expected = clone(patched), unpatched(make_input_ids(1, 6)).logits
    torch.nn.utils.vector_to_parameters(torch.zeros(patched.num_parameters(), device=DEVICE), patched.parameters())
    assert_outputs_close(cloned(make_input_ids(1, 6)).logits, expected)
    assert torch.equal(hf.unpatch(cloned)(make_input_ids(1, 6)).logits, expected)
    assert cloned.config._attn_implementation != patched.config._attn_implementation


def test_save_pretrained_writes_an_unpatched_checkpoint(tmp_path):
    unpatched, patched = make_unpatched_and_patched("llama")
    patched.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert torch.equal(loaded(make_input_ids(1, 6)).logits, unpatched(make_input_ids(1, 6)).logits)


def make_model_with_replaced_forward():
    model = make_tiny_model("qwen2")
    model.model.layers[1].self_attn.forward = print
    return model


def make_model_with_replaced_bias_builder():
    model = make_tiny_model("bloom")
    model.transformer.build_alibi_tensor = lambda *args, **kwargs: None
    return model


def make_model_with_attention_subclass():
    model = make_tiny_model("llama")
    attention = model.model.layers[0].self_attn
    attention.__class__ = type("LlamaAttention", (type(attention),), {})
    return model


@pytest.mark.parametrize(
    ("make_model", "message"),
    [
        (lambda: transformers.GPT2Model(transformers.GPT2Config(n_embd=8, n_head=1, n_layer=1)), "got 'gpt2'"),
        (lambda: make_tiny_model("gemma3", use_bidirectional_attention=True), "use_bidirectional_attention"),
        (lambda: make_tiny_model("bloom", slow_but_exact=True, pretraining_tp=3), "slow_but_exact"),
        (lambda: make_tiny_model("mpt", attn_config={"alibi": False}), "does not use RoPE"),
        (make_model_with_replaced_forward, "already been replaced"),
        (make_model_with_replaced_bias_builder, "build_alibi_tensor has been replaced"),
        (make_model_with_attention_subclass, "transformers' own LlamaAttention"),
    ],
)
def test_an_unsupported_model_is_rejected_and_unchanged(make_model, message):
    model = make_model()
    original_snapshot = snapshot_model(model)
    with pytest.raises(ValueError, match=message):
        hf.patch(model)
    assert snapshot_model(model) == original_snapshot


@pytest.mark.parametrize("function", [hf.patch, hf.unpatch])
def test_a_non_transformers_module_or_a_patched_submodule_is_rejected(function):
    with pytest.raises(TypeError, match="PreTrainedModel"):
        function(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="the one that patch was given"):
        function(hf.patch(make_tiny_model("llama")).model)


@pytest.mark.parametrize(
    ("family", "inputs", "message"),
    [
        ("llama", {"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool, device=DEVICE)}, "2-D attention_mask"),
        ("mpt", {"attention_mask": torch.zeros(1, 1, 4, 4, device=DEVICE)}, "2-D attention_mask"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("mpt", {"output_attentions": True}, "output_attentions"),
        ("phi3", {"attention_mask": torch.ones(1, 9, device=DEVICE)}, "9 keys"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 1, 5])}, "cu_seq_lens_q"),
        ("bloom", {"cu_seq_lens_q": torch.tensor([0, 3, 2, 4])}, "cu_seq_lens_q"),
    ],
)
def test_unsupported_forward_arguments_are_rejected(family, inputs, message):
    with pytest.raises(ValueError, match=message):
        hf.patch(make_tiny_model(family))(**{"input_ids": make_input_ids(1, 4), **inputs})


@pytest.mark.parametrize("family", ["llama", "bloom", "falcon"])
def test_attention_dropout_applies_only_in_training(family):
    unpatched, patched = make_unpatched_and_patched(family, attention_dropout=0.1)
    assert_outputs_close(patched(make_input_ids(1, 4)).logits, unpatched(make_input_ids(1, 4)).logits)
    patched.train()
    results = []
    for uses_checkpointing in (False, True):
        if uses_checkpointing:
            patched.gradient_checkpointing_enable()
        torch.manual_seed(0)
        results.append(compute_logits_and_gradients(patched, input_ids=make_input_ids(2, 9), use_cache=False))
    assert_outputs_close(*results)
    assert (results[0][0] - unpatched(make_input_ids(2, 9)).logits).abs().max() > 0.01
