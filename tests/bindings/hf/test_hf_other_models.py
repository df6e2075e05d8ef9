"""Models that are constructed from a patched model's config, and models that PEFT wraps."""

import copy

import peft
import pytest
import torch
import transformers

from flashpos import hf
from support import DEVICE
from tiny_models import (
    FAMILIES,
    assert_outputs_close,
    assert_same_generation,
    make_input_ids,
    make_masked_inputs,
    make_multimodal_gemma3,
    make_tiny_model,
    make_unpatched_and_patched,
    use_fp32_falcon_bias,  # noqa: F401
)


def assert_isolates_packed_documents(model):
    input_ids, positions = make_input_ids(2, 3), torch.arange(3, device=DEVICE).repeat(1, 2)
    packed_output = model(input_ids=input_ids.view(1, 6), position_ids=positions)[0]
    batched_output = model(input_ids=input_ids)[0]
    assert_outputs_close(packed_output.flatten(), batched_output.flatten())


def compute_training_losses(model):
    """Run three SGD steps, and return their losses."""
    inputs, losses = make_masked_inputs("11100", "11111"), []
    labels = inputs["input_ids"].where(inputs["attention_mask"].bool(), -100)
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.1)
    for _ in range(3):
        losses.append(model.train()(**inputs, labels=labels).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    assert losses[-1] != losses[0]
    return losses


@torch.no_grad()
@pytest.mark.parametrize("name", [*FAMILIES, "vision"])
def test_model_built_from_a_patched_config_is_patched_independently(name):
    unpatched = make_multimodal_gemma3() if name == "vision" else make_tiny_model(name)
    patched = hf.patch(copy.deepcopy(unpatched))
    new_model = type(unpatched)(patched.config).to(DEVICE).eval()
    new_model.load_state_dict(unpatched.state_dict())
    hf.unpatch(patched)
    assert_same_generation(new_model, unpatched, make_masked_inputs("0011", "1111"), new_tokens=2)
    assert_isolates_packed_documents(new_model)
    assert torch.equal(hf.unpatch(new_model)(make_input_ids(1, 6)).logits, unpatched(make_input_ids(1, 6)).logits)


@pytest.mark.parametrize("name", ["llama", "falcon"])
def test_from_pretrained_accepts_the_registered_implementation(tmp_path, name):
    hf.register()
    unpatched = make_tiny_model(name)
    unpatched.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path, attn_implementation="fused_position", device_map=DEVICE)
    assert_outputs_close(loaded(make_input_ids(1, 6))[0], unpatched.base_model(make_input_ids(1, 6))[0])
    assert_isolates_packed_documents(loaded)


def test_attn_implementation_can_be_set_and_reverted():
    hf.register()
    model, expected = make_tiny_model("llama"), make_tiny_model("llama")(make_input_ids(1, 6)).logits
    model.set_attn_implementation("fused_position")
    assert_isolates_packed_documents(model)
    assert_isolates_packed_documents(hf.patch(model))
    new_model = type(model)(model.config).to(DEVICE).eval()
    new_model.load_state_dict(model.state_dict())
    new_model.set_attn_implementation("sdpa")
    assert torch.equal(new_model(make_input_ids(1, 6)).logits, expected)


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize("peft_config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.LoraConfig])
@pytest.mark.parametrize("patch_first", [True, False])
def test_peft_model_matches_unpatched_in_inference_and_training(name, peft_config_class, patch_first):
    def add_adapter(model):
        torch.manual_seed(0)
        fields = {"init_lora_weights": False} if peft_config_class is peft.LoraConfig else {"num_virtual_tokens": 3}
        return peft.get_peft_model(model, peft_config_class(task_type="CAUSAL_LM", **fields)).eval()

    unpatched, inputs = add_adapter(make_tiny_model(name)), make_masked_inputs("00111", "11111")
    model = make_tiny_model(name)
    patched = add_adapter(hf.patch(model)) if patch_first else hf.patch(add_adapter(model))
    assert patched.config._attn_implementation == "fused_position"
    assert_outputs_close(patched(**inputs).logits[:, -3:], unpatched(**inputs).logits[:, -3:])
    assert_same_generation(patched, unpatched, inputs, new_tokens=3)
    if peft_config_class is peft.LoraConfig:
        assert_isolates_packed_documents(patched)
    assert_outputs_close(compute_training_losses(patched), compute_training_losses(unpatched))
    assert_same_generation(hf.unpatch(patched), unpatched, inputs, new_tokens=2)


def test_patch_survives_adding_and_removing_accelerate_autocast():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    _, model = make_unpatched_and_patched("bloom")
    AcceleratorState._reset_state(True)
    accelerator = Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
    try:
        assert_isolates_packed_documents(accelerator.unwrap_model(accelerator.prepare(model), keep_fp32_wrapper=False))
    finally:
        AcceleratorState._reset_state(True)
