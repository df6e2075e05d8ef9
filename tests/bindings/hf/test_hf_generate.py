"""generate() on a patched model gives the unpatched model's tokens, with `hf.Cache` and transformers' caches."""

import copy
import inspect
import os
import runpy

import pytest
import torch
import transformers

import flashpos as fp
from flashpos import hf
from support import DEVICE, ROOT
from tiny_models import (
    FAMILIES,
    STATIC_CACHE_OPTIONS,
    VARIANTS,
    WINDOW,
    assert_outputs_close,
    assert_same_generation,
    get_cache_argument_name,
    make_input_ids,
    make_masked_inputs,
    make_multimodal_gemma3,
    make_tiny_config,
    make_tiny_model,
    make_unpatched_and_patched,
    use_fp32_falcon_bias,  # noqa: F401
)

EXAMPLE_PATH = ROOT / "docs" / "examples" / "generate.py"


def drop_none_values(inputs):
    return {key: value for key, value in inputs.items() if value is not None}


def make_left_padded_inputs():
    return make_masked_inputs("000111", "111111")


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_matches_unpatched_on_the_kernels(kernels, family):
    unpatched, patched = make_unpatched_and_patched(family)
    output = assert_same_generation(patched, unpatched, make_masked_inputs("011111"), new_tokens=3)
    assert all(isinstance(layer.store, fp.KVCache) for layer in output[get_cache_argument_name(patched)].layers)


@pytest.mark.parametrize(
    "options", [None, {"cache_implementation": "dynamic"}, STATIC_CACHE_OPTIONS], ids=["flashpos", "dynamic", "static"]
)
def test_a_single_token_step_uses_the_decode_kernel(kernels, options):
    unpatched, patched = make_unpatched_and_patched("bloom", hidden_size=16, num_attention_heads=1)
    assert_same_generation(
        patched, unpatched, make_masked_inputs("0" + "1" * 17), new_tokens=3, patched_options=options
    )
    assert sum("decode" in kernel_name for kernel_name in kernels) == 2


@pytest.mark.parametrize("family", [*FAMILIES, *VARIANTS])
def test_each_cache_type_supports_left_padding_and_beam_search(small_cache_growth, family):
    unpatched, patched = make_unpatched_and_patched(family)
    for options in (None, {"cache_implementation": "dynamic"}, STATIC_CACHE_OPTIONS):
        for num_beams in (1, 2):
            assert_same_generation(
                patched, unpatched, make_left_padded_inputs(), num_beams=num_beams, patched_options=options
            )


@pytest.mark.parametrize("family", ["mistral", "bloom"])
@pytest.mark.parametrize("options", [{"use_cache": False}, STATIC_CACHE_OPTIONS, {"prefill_chunk_size": 2}])
def test_uncached_static_and_chunked_generation_match_unpatched(family, options):
    unpatched, patched = make_unpatched_and_patched(family)
    assert_same_generation(patched, unpatched, {"input_ids": make_input_ids(1, 3)}, patched_options=options)


def test_compiled_generation_with_a_static_cache_matches_unpatched():
    unpatched, patched = make_unpatched_and_patched("bloom")
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config}
    assert_same_generation(patched, unpatched, make_left_padded_inputs(), patched_options=options)


@pytest.mark.parametrize("family", ["mistral", "mpt", "bloom", "falcon"])
@pytest.mark.parametrize("options", [{}, STATIC_CACHE_OPTIONS, {"use_cache": False}])
def test_right_and_interior_padding_match_unpatched(family, options):
    unpatched, patched = make_unpatched_and_patched(family)
    assert_same_generation(
        patched, unpatched, make_masked_inputs("10011", "11100"), new_tokens=3, patched_options=options
    )


@pytest.mark.parametrize("family", ["falcon-7b", "falcon-40b"])
def test_chunked_prefill_supports_a_preallocated_static_cache(family):
    unpatched, patched = make_unpatched_and_patched(family)
    assert_same_generation(
        patched, unpatched, make_left_padded_inputs(), patched_options={**STATIC_CACHE_OPTIONS, "prefill_chunk_size": 2}
    )


@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma3"])
@pytest.mark.parametrize("options", [{}, STATIC_CACHE_OPTIONS])
def test_generation_matches_unpatched_if_only_the_decoder_is_patched(family, options):
    unpatched = make_multimodal_gemma3() if family == "gemma3" else make_tiny_model(family)
    enclosing_model = copy.deepcopy(unpatched)
    hf.patch(enclosing_model.model.language_model if family == "gemma3" else enclosing_model.model)
    for inputs in (make_left_padded_inputs(), {"input_ids": make_input_ids(1, 3)}):
        assert_same_generation(enclosing_model, unpatched, inputs, new_tokens=3, patched_options=options)


@pytest.mark.parametrize("family", ["mistral", "bloom"])
def test_rejected_speculative_tokens_are_rolled_back(family):
    unpatched, patched = make_unpatched_and_patched(family)
    assistant = hf.patch(make_tiny_model(family, num_hidden_layers=2))
    inputs = {"input_ids": make_input_ids(1, 5)}
    assert_same_generation(patched, unpatched, inputs, patched_options={"assistant_model": assistant})


def test_decode_steps_append_in_place_within_the_requested_length():
    model, buffers = hf.patch(make_tiny_model("bloom")), set()

    def record_buffer(module, args, output):
        store = output[get_cache_argument_name(model)].layers[0].store
        buffers.add((store.keys.data_ptr(), store.max_length))

    model.register_forward_hook(record_buffer)
    model.generate(make_input_ids(1, 4), max_new_tokens=10)
    expected_capacity = 256 if DEVICE == "cuda" else 14  # On a GPU it is rounded up, so that calls share graphs.
    assert [capacity for _, capacity in buffers] == [expected_capacity]


def test_a_sliding_window_layer_has_bounded_capacity(small_cache_growth):
    unpatched, patched = make_unpatched_and_patched("mistral")
    output = assert_same_generation(patched, unpatched, make_masked_inputs("0" * 18 + "11", "1" * 20), new_tokens=12)
    cache = output[get_cache_argument_name(patched)]
    assert cache.get_seq_length() == 31
    assert cache.layers[0].store.max_length <= 2 * WINDOW
    with pytest.raises(ValueError, match="left the sliding window"):
        cache.crop(-10)


@torch.no_grad()
@pytest.mark.parametrize("use_patch", [True, False])
def test_a_user_cache_supports_copy_crop_and_batch_selection(use_patch):
    unpatched, patched = make_unpatched_and_patched("llama")
    model, input_ids = patched if use_patch else unpatched, make_input_ids(2, 8)
    cache_name = get_cache_argument_name(model)
    original_cache = model(input_ids[:, :6], **{cache_name: hf.Cache()})[cache_name]
    cache = copy.deepcopy(original_cache)
    original_cache.reset()
    cache.crop(-2)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1], device=DEVICE))
    input_ids = input_ids[[1, 0, 0]]
    assert_outputs_close(model(input_ids[:, 4:], **{cache_name: cache}).logits, unpatched(input_ids).logits[:, 4:])
    assert (original_cache.get_seq_length(), cache.get_seq_length()) == (0, 8)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_reading_and_assigning_keys_and_values_matches_dynamic_cache(family):
    def edit_cache_and_continue(model, cache):
        cache_kwargs = {get_cache_argument_name(model): cache}
        model(make_input_ids(2, 6), **cache_kwargs)
        original_kv = [(keys, values) for keys, values, _ in cache]
        cache.crop(-1)
        cache.reorder_cache(torch.tensor([1, 0], device=DEVICE))
        model(make_input_ids(2, 1), **cache_kwargs)
        for layer in cache.layers:
            layer.keys = layer.keys[:1, :, 2:] * 2
            layer.values = layer.values[:1, :, 2:]
            layer.keys[:, :, 0] = 1
        return original_kv, cache.get_seq_length(), model(make_input_ids(1, 2), **cache_kwargs).logits

    unpatched, patched = make_unpatched_and_patched(family)
    assert_outputs_close(
        edit_cache_and_continue(patched, hf.Cache()), edit_cache_and_continue(unpatched, transformers.DynamicCache())
    )


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
def test_only_a_users_read_of_the_keys_disables_alibi_tile_pruning(small_cache_growth, options):
    model = hf.patch(make_tiny_model("bloom"))
    output = model.generate(
        make_input_ids(1, 3).repeat(1, 2), max_new_tokens=6, return_dict_in_generate=True, **options
    )
    (layer,) = output[get_cache_argument_name(model)].layers
    assert not layer.store.storage.keys_exposed
    assert layer.keys is not None
    assert layer.store.key_norms.isinf().all()


def test_the_example_script_matches_transformers(kernels):
    model, prefix = make_tiny_model("llama"), make_input_ids(1, 17)
    prompts = [make_input_ids(1, length) for length in (5, 1, 2)]
    expected = [model.generate(torch.cat([prefix, prompt], 1), max_new_tokens=2)[0, -2:].tolist() for prompt in prompts]
    serve = runpy.run_path(str(EXAMPLE_PATH))["serve_requests"]
    prompt_lists = [prompt[0].tolist() for prompt in prompts]
    assert serve(model, prefix[0].tolist(), prompt_lists, 2, max_batch_size=2, chunk_size=3) == expected


@pytest.mark.skipif(
    not os.environ.get("FLASHPOS_TEST_DOWNLOADS"), reason="set FLASHPOS_TEST_DOWNLOADS=1: needs the hub"
)
def test_smollm2_matches_transformers_on_the_kernels(kernels):
    example = runpy.run_path(str(EXAMPLE_PATH))
    model = transformers.AutoModelForCausalLM.from_pretrained(example["MODEL"], dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(example["MODEL"])
    prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids.to(DEVICE)
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)[0].tolist()
    assert example["serve_requests"](model, expected[:2], [expected[2:-4]], 4) == [expected[-4:]]
    assert hf.patch(model).generate(prompt, max_new_tokens=4, do_sample=False)[0].tolist() == expected


@pytest.mark.parametrize("family", ["llama", "phi3", "bloom", "mpt"])
def test_prepare_inputs_for_generation_accepts_the_original_positional_arguments(family):
    unpatched, patched = make_unpatched_and_patched(family)
    values = {"next_sequence_length": 2, "attention_mask": torch.ones_like(make_input_ids(1, 4))}
    parameter_names = list(inspect.signature(unpatched.prepare_inputs_for_generation).parameters)
    arguments = [
        values.get(parameter) for parameter in parameter_names[1 : parameter_names.index("attention_mask") + 1]
    ]
    actual, expected = (
        model.prepare_inputs_for_generation(make_input_ids(1, 4), *arguments) for model in (patched, unpatched)
    )
    assert_outputs_close(drop_none_values(actual), drop_none_values(expected))


def test_a_subclass_can_forward_positional_arguments():
    class Subclass(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            return super().prepare_inputs_for_generation(*args, **kwargs)

    model = hf.patch(Subclass(make_tiny_config("llama")).to(DEVICE))
    assert torch.equal(
        model.prepare_inputs_for_generation(make_input_ids(1, 4), 1)["input_ids"], make_input_ids(1, 4)[:, -1:]
    )


@pytest.mark.parametrize(
    "method", ["generate", "prepare_inputs_for_generation", "_prepare_cache_for_generation", "_get_candidate_generator"]
)
def test_a_replaced_method_keeps_its_signature(method):
    unpatched, patched = make_unpatched_and_patched("phi3")
    assert inspect.signature(getattr(patched, method)) == inspect.signature(getattr(unpatched, method))
