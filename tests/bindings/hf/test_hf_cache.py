"""`hf.Cache` after a user's CUDA graph overflows its capacity, and with transformers' past recording."""

import copy

import pytest
import torch

from flashpos import hf
from support import DEVICE
from tiny_models import (
    WINDOW,
    assert_outputs_close,
    get_cache_argument_name,
    make_input_ids,
    make_tiny_model,
    make_unpatched_and_patched,
)

CAPACITY = 8


def run_step(model, cache, input_ids):
    return model(input_ids, **{get_cache_argument_name(model): cache}).logits


def capture_step(graphs, model, length=6, token_count=1):
    """Return a cache of `length` tokens, and a graph of a step on it. On a GPU, that is a real CUDA graph."""
    cache, input_ids = hf.Cache(reserve=CAPACITY), make_input_ids(2, token_count)
    run_step(model, cache, make_input_ids(2, length - token_count))
    run_step(model, cache, input_ids)  # Compiles the kernels.
    return cache, graphs(lambda: run_step(model, cache, input_ids), input_ids.device)


def replay_until_overflow(graph):
    for is_overflow in (False, False, True):
        graph.replay()
        assert graph.result.isnan().all() if is_overflow else graph.result.isfinite().all()


def assign_keys_and_values(cache):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()


CACHE_EDITS = {
    "none": lambda cache: None,
    "crop": lambda cache: cache.crop(-3),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0], device=DEVICE)),
    "resize the batch": lambda cache: (cache.batch_repeat_interleave(2), cache.batch_select_indices([0, 3])),
    "assign": assign_keys_and_values,
}


@torch.no_grad()
@pytest.mark.parametrize("edit", CACHE_EDITS.values(), ids=CACHE_EDITS)
@pytest.mark.parametrize("family", ["qwen2", "mpt"])
def test_an_overflow_persists_until_reset(graphs, family, edit):
    unpatched, model = make_unpatched_and_patched(family)
    cache, graph = capture_step(graphs, model)
    replay_until_overflow(graph)
    edit(cache)
    for edited_cache in (copy.deepcopy(cache), cache, cache):
        assert run_step(model, edited_cache, make_input_ids(2, 1)).isnan().all()
        assert edited_cache.layers[0].store.failed.all()
    cache.reset()
    assert_outputs_close(run_step(model, cache, make_input_ids(2, 5)), unpatched(make_input_ids(2, 5)).logits)


@torch.no_grad()
def test_an_overflow_persists_in_a_shorter_step_that_fits(graphs):
    cache, graph = capture_step(graphs, model := hf.patch(make_tiny_model("llama")), length=3, token_count=2)
    replay_until_overflow(graph)
    assert cache.get_seq_length() == CAPACITY - 1
    assert run_step(model, cache, make_input_ids(2, 1)).isnan().all()


@torch.no_grad()
def test_an_overflow_persists_in_generate(graphs):
    cache, graph = capture_step(graphs, model := hf.patch(make_tiny_model("llama")))
    replay_until_overflow(graph)
    options = {"return_dict_in_generate": True, "output_logits": True, get_cache_argument_name(model): cache}
    output = model.generate(make_input_ids(2, CAPACITY + 1), max_new_tokens=5, **options)
    assert torch.stack(output.logits).isnan().all()


@torch.no_grad()
def test_a_full_cache_grows_and_fails_only_if_its_stale_graph_is_replayed(graphs):
    unpatched, model = make_unpatched_and_patched("llama")
    cache, graph = capture_step(graphs, model)
    graph.replay()
    graph.replay()
    input_ids = torch.cat([make_input_ids(2, 5), make_input_ids(2, 1).repeat(1, 4)], 1)
    assert_outputs_close(run_step(model, cache, make_input_ids(2, 1)), unpatched(input_ids).logits[:, -1:])
    graph.replay()
    assert run_step(model, cache, make_input_ids(2, 1)).isnan().all()


@torch.no_grad()
@pytest.mark.parametrize("prompt_length", [0, 20])
def test_past_recording_allows_a_crop_back_to_its_start(small_cache_growth, prompt_length):
    (unpatched, model), cache, input_ids = make_unpatched_and_patched("mistral"), hf.Cache(), make_input_ids(1, 60)
    if prompt_length:
        run_step(model, cache, input_ids[:, :prompt_length])
    cache.activate_past_recording()
    for chunk in input_ids[:, prompt_length:].split(10, dim=1):
        run_step(model, cache, chunk)
    cache.crop(prompt_length + 1 - 60)
    assert_outputs_close(
        run_step(model, cache, input_ids[:, prompt_length + 1 :]), unpatched(input_ids).logits[:, prompt_length + 1 :]
    )


@torch.no_grad()
def test_a_crop_releases_the_recorded_tokens(small_cache_growth):
    model, cache = hf.patch(make_tiny_model("mistral")), hf.Cache()
    cache.activate_past_recording()
    for token in make_input_ids(1, 40).split(1, dim=1):
        run_step(model, cache, token)
        cache.crop(0)
    assert cache.layers[0].store.max_length <= 3 * WINDOW


def test_an_assistant_model_can_roll_back_more_speculative_tokens_than_its_window(small_cache_growth):
    unpatched, model = make_unpatched_and_patched("mistral")
    assistant = hf.patch(make_tiny_model("mistral", num_hidden_layers=2))
    assistant.generation_config.update(num_assistant_tokens=16, assistant_confidence_threshold=0)
    actual = model.generate(make_input_ids(1, 12), max_new_tokens=18, assistant_model=assistant)
    assert torch.equal(actual, unpatched.generate(make_input_ids(1, 12), max_new_tokens=18))


@torch.no_grad()
def test_is_initialized_after_the_first_step():
    model, cache = hf.patch(make_tiny_model("llama")), hf.Cache()
    assert not cache.is_initialized
    run_step(model, cache, make_input_ids(1, 3))
    assert cache.is_initialized
    cache.reset()
    assert not cache.is_initialized
