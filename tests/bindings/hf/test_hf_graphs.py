"""generate() replays its decode step from a CUDA graph, with the eager step's results. On a CPU, the graph is fake."""

import copy
import gc
import pickle
import sys
import threading
import weakref

import peft
import pytest
import torch
import transformers
from accelerate.hooks import attach_align_device_hook
from transformers.models.llama import modeling_llama

from flashpos import hf
from flashpos.hf.cuda_graphs import decode_graph, graph_cache
from support import DEVICE
from tiny_models import (
    FAMILIES,
    assert_outputs_close,
    get_cache_argument_name,
    make_input_ids,
    make_masked_inputs,
    make_multimodal_gemma3,
    make_tiny_model,
)

pytestmark = pytest.mark.usefixtures("graphs")
LEFT_PADDED_ROWS = "00011", "11111"
MOE_FAMILIES = "mixtral", "gpt_oss"


def make_capturing_and_eager(family="llama", **config_overrides):
    """Return two equal patched models, the second with capture=False."""
    model = make_multimodal_gemma3() if family == "multimodal" else make_tiny_model(family, **config_overrides)
    return hf.patch(copy.deepcopy(model)), hf.patch(model, capture=False)


def run_generate(model, mask_rows=LEFT_PADDED_ROWS, max_new_tokens=6, **options):
    torch.manual_seed(0)
    options = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True, **options}
    return model.generate(**make_masked_inputs(*mask_rows), max_new_tokens=max_new_tokens, **options)


def assert_bitwise_equal(actual, expected):
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close((actual.logits, actual.scores), (expected.logits, expected.scores), rtol=0, atol=0)


def assert_replay_matches_eager(capturing, eager, *args, **options):
    output = run_generate(capturing, *args, **options)
    assert hf.why_uncaptured(capturing) is None
    assert_bitwise_equal(output, run_generate(eager, *args, **options))
    return output


def get_cached_graphs(model):
    return model._flashpos_patch.graph_cache.graphs


@pytest.mark.parametrize("family", [family for family in (*FAMILIES, "multimodal") if family not in MOE_FAMILIES])
def test_a_cached_graph_is_reused_with_different_padding(graphs, family):
    capturing, eager = make_capturing_and_eager(family)
    with torch.inference_mode():
        assert_replay_matches_eager(capturing, eager)
    assert_replay_matches_eager(capturing, eager, ("1111111", "0111111"))
    assert (graphs.capture_count, graphs.replay_count) == (1, 10)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_moe_is_captured_unless_its_experts_synchronize(family):
    capturing, eager = make_capturing_and_eager(family)
    for model in (capturing, eager):
        model.set_experts_implementation("batched_mm")
    assert_replay_matches_eager(capturing, eager)
    for model in (capturing, eager):
        model.set_experts_implementation("eager")
    assert_bitwise_equal(run_generate(capturing), run_generate(eager))
    assert "reads a value back" in hf.why_uncaptured(capturing)


def test_replay_matches_eager_on_the_kernels(kernels, small_cache_growth):
    capturing, eager = make_capturing_and_eager("bloom", hidden_size=16, num_attention_heads=1)
    assert_replay_matches_eager(capturing, eager, ["011"], max_new_tokens=5)


@pytest.mark.parametrize("family", ["qwen2", "bloom"])
def test_replay_continues_across_cache_growth_and_eviction(graphs, small_cache_growth, family):
    capturing, eager = make_capturing_and_eager(family)
    output = assert_replay_matches_eager(capturing, eager, ("0001", "1111"), max_new_tokens=26)
    cache = output[get_cache_argument_name(capturing)]
    assert (cache.get_seq_length(), graphs.replay_count) == (29, 25)
    assert graphs.capture_count > 2
    assert (cache.layers[0].num_dropped_tokens > 8) == (family == "qwen2")


def test_sliding_window_eviction_in_place_needs_only_one_graph(graphs, small_cache_growth):
    options = {"mask_rows": ("0" * 22 + "11", "1" * 24), "max_new_tokens": 16}
    output = assert_replay_matches_eager(*make_capturing_and_eager("mistral"), **options)
    assert_outputs_close(output.logits, run_generate(make_tiny_model("mistral"), **options).logits)
    assert graphs.capture_count == 1


def stop_after_five_tokens(input_ids, scores, **kwargs):
    return input_ids[:, -1] * 0 + input_ids.shape[1] > 5


DECODING_STRATEGIES = {
    "sampling": {"do_sample": True, "top_k": 5, "repetition_penalty": 1.3, "num_return_sequences": 2},
    "beam search": {"num_beams": 2},
    "classifier-free guidance": {"mask_rows": ["111"], "guidance_scale": 2.0},
    "stopping criteria": {"mask_rows": ["1"], "stopping_criteria": [stop_after_five_tokens]},
    "speculative": {"mask_rows": ["11111"], "prompt_lookup_num_tokens": 2},
}


@pytest.mark.parametrize("options", DECODING_STRATEGIES.values(), ids=DECODING_STRATEGIES)
def test_replay_matches_eager_for_each_decoding_strategy(graphs, options):
    assert_replay_matches_eager(*make_capturing_and_eager(), **options)
    assert graphs.replay_count > decode_graph.NUM_VERIFIED_REPLAYS


def test_a_replay_skips_the_layers_python_code_and_streams_each_token():
    capturing, eager = make_capturing_and_eager()
    expected = assert_replay_matches_eager(capturing, eager).sequences
    called_functions, streamed_tokens = set(), []

    def record_call_after_prefill(frame, event, argument):
        if len(streamed_tokens) > 1:
            called_functions.add(frame.f_code.co_qualname)

    class ProfilingStreamer:
        def put(self, token_ids):
            streamed_tokens.append(token_ids.view(2, -1))
            sys.setprofile(record_call_after_prefill)

        def end(self):
            sys.setprofile(None)

    run_generate(capturing, streamer=ProfilingStreamer())
    assert torch.cat(streamed_tokens, 1).tolist() == expected.tolist()
    assert "DecodeGraph.replay" in called_functions
    eager_functions = {"LlamaModel.forward", "LlamaMLP.forward", "CacheLayer.append_and_attend", "cached_attention"}
    assert not called_functions & eager_functions


@torch.no_grad()
@pytest.mark.parametrize("exposes_views", [False, True])
def test_a_later_call_does_not_overwrite_a_returned_cache(exposes_views):
    def run_two_turns(model):
        cache, cache_name, views = hf.Cache(), get_cache_argument_name(model), []

        def record_view(input_ids, scores):
            views.append(cache.layers[0].values if exposes_views else None)
            return scores

        first_turn = run_generate(model, logits_processor=[record_view], **{cache_name: cache})
        run_generate(model, ("111", "011"), max_new_tokens=9, **{cache_name: hf.Cache()})
        view_contents = copy.deepcopy(views[-1])
        mask = torch.nn.functional.pad(make_masked_inputs(*LEFT_PADDED_ROWS)["attention_mask"], (0, 6), value=1)
        second_turn = model.generate(first_turn.sequences, attention_mask=mask, max_new_tokens=4, **{cache_name: cache})
        return first_turn.logits, second_turn, view_contents, [(keys, values) for keys, values, _ in cache]

    capturing, eager = make_capturing_and_eager()
    assert_outputs_close(run_two_turns(capturing), run_two_turns(eager))


def replace_parameter(model):
    projection = model.model.layers[0].mlp.up_proj
    projection.weight = torch.nn.Parameter(projection.weight * 2)


def replace_parameter_data(model):
    model.model.norm.weight.data = model.model.norm.weight.data * 2


MODEL_EDITS = {
    "replaced parameter": replace_parameter,
    "replaced parameter data": replace_parameter_data,
    "in-place weight update": lambda model: model.model.norm.weight.data.mul_(2),
    "scalar attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.7),
    "replaced module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh().eval()),
    "inv_freq": lambda model: model.model.rotary_emb.inv_freq.data.div_(4),
    "forward hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda _, args, output: -output),
}


@pytest.mark.parametrize("timing", ["between calls", "during a call"])
@pytest.mark.parametrize("edit", MODEL_EDITS.values(), ids=MODEL_EDITS)
def test_a_model_edit_applies_despite_a_cached_graph(edit, timing):
    def generate_with_edit(model):
        def edit_at_third_step(input_ids, scores):
            if input_ids.shape[1] == 7:
                edit(model)
            return scores

        if timing == "between calls":
            edit(model)
        return run_generate(model, logits_processor=[edit_at_third_step] if timing == "during a call" else [])

    capturing, eager = make_capturing_and_eager()
    unedited = assert_replay_matches_eager(capturing, eager)
    expected = generate_with_edit(eager)
    assert not torch.equal(unedited.logits[-1], expected.logits[-1])
    assert_bitwise_equal(generate_with_edit(capturing), expected)


def test_replay_follows_switched_merged_and_disabled_lora_adapters():
    def add_two_adapters(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        model.add_adapter("other", peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        return model.eval()

    def compute_checksum_after(edit):
        edit(capturing)
        edit(eager)
        return assert_replay_matches_eager(capturing, eager).logits[-1].sum().item()

    capturing, eager = map(add_two_adapters, make_capturing_and_eager())
    default_checksum = compute_checksum_after(lambda model: None)
    switched_checksum = compute_checksum_after(lambda model: model.set_adapter("other"))
    compute_checksum_after(lambda model: model.merge_adapter())
    disabled_checksum = compute_checksum_after(lambda model: model.disable_adapter_layers())
    assert len({default_checksum, switched_checksum, disabled_checksum}) == 3


def test_autocast_has_its_own_graph_which_casts_the_current_weights(graphs):
    capturing, eager = make_capturing_and_eager()
    for _ in range(2):
        with torch.autocast(DEVICE, torch.bfloat16):
            assert_replay_matches_eager(capturing, eager)
        for model in (capturing, eager):
            model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
        assert_replay_matches_eager(capturing, eager)
    assert graphs.capture_count == 2


def test_longrope_captures_one_graph_for_each_set_of_factors(graphs):
    capturing, eager = make_capturing_and_eager("phi3", original_max_position_embeddings=9)
    assert_replay_matches_eager(capturing, eager, max_new_tokens=10)
    assert graphs.capture_count == 2


class CallCounter(torch.nn.Module):
    call_count = 0

    def forward(self, x):
        CallCounter.call_count += 1
        return x


def skip_rotation(q, k, cos, sin):
    return q, k


def make_activation_edit(function):
    """Return an edit that runs `function` inside one of transformers' own modules, which the module checks accept."""

    def replace_activation(model, monkeypatch):
        activation = model.model.layers[0].mlp.act_fn = transformers.activations.GELUActivation().eval()
        activation.act = function

    return replace_activation


# By a part of the message that `why_uncaptured` must return: an `edit(model, monkeypatch)` that prevents a capture.
UNCAPTURABLE_EDITS = {
    "has a forward hook": lambda model, _: model.model.norm.register_forward_pre_hook(lambda *_: None),
    "has a replaced forward": lambda model, _: setattr(model.model.norm, "forward", torch.tanh),
    "not from one of": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", CallCounter().eval()),
    "training mode": lambda model, _: model.train(),
    "has an accelerate hook": lambda model, _: attach_align_device_hook(model.model.norm, DEVICE),
    "reads a value back from the device, in aten": make_activation_edit(lambda x: x * x.max().item()),
    "reads a value back": make_activation_edit(lambda x: x * x.max().tolist()),
    "a tensor on meta": lambda model, _: model.model.norm.register_buffer("unused", torch.ones(1, device="meta")),
    "random numbers": make_activation_edit(lambda x: x + 0 * torch.rand_like(x)),
    "apply_rotary_pos_emb has been replaced": lambda _, monkeypatch: monkeypatch.setattr(
        modeling_llama, "apply_rotary_pos_emb", skip_rotation
    ),
    "rotary_emb has a forward hook": lambda model, _: model.model.rotary_emb.register_forward_hook(lambda *_: None),
    "rotary_emb has learned parameters": lambda model, _: model.model.rotary_emb.inv_freq.requires_grad_(),
}


@pytest.mark.parametrize(("expected_reason", "edit"), UNCAPTURABLE_EDITS.items(), ids=UNCAPTURABLE_EDITS)
def test_an_uncapturable_model_is_detected_before_any_capture(graphs, monkeypatch, expected_reason, edit):
    capturing, eager = make_capturing_and_eager()
    for model in (capturing, eager):
        edit(model, monkeypatch)
    assert_bitwise_equal(run_generate(capturing), run_generate(eager))
    reason = hf.why_uncaptured(capturing)
    assert expected_reason in reason or (DEVICE == "cuda" and "on cpu" in reason)
    assert graphs.capture_count == 0
    assert "capture=False" in hf.why_uncaptured(eager)


@pytest.mark.parametrize(
    ("family", "options", "expected_reason"),
    [
        ("bloom", {"mask_rows": ("10011", "11111")}, "interior padding"),
        ("llama", {"output_hidden_states": True}, "returns more"),
        ("llama", {"cache_implementation": "dynamic"}, "DynamicCache"),
    ],
)
def test_an_uncapturable_call_does_not_prevent_later_captures(graphs, family, options, expected_reason):
    capturing, eager = make_capturing_and_eager(family)
    assert_bitwise_equal(run_generate(capturing, **options), run_generate(eager, **options))
    assert expected_reason in hf.why_uncaptured(capturing)
    assert graphs.capture_count == 0
    assert_replay_matches_eager(capturing, eager)


def reassign_values(cache):
    cache.layers[0].values = cache.layers[0].values.clone()


def mark_as_captured(cache):
    cache.layers[0].is_captured = True


@pytest.mark.parametrize(
    ("edit", "expected_reason"),
    [(reassign_values, "cache layer 0 has no allocated store"), (mark_as_captured, "that the caller captured")],
)
def test_why_uncaptured_names_the_state_of_the_cache(edit, expected_reason):
    model, cache = hf.patch(make_tiny_model("llama")), hf.Cache()

    def edit_cache(input_ids, scores):
        edit(cache)
        return scores

    run_generate(model, max_new_tokens=2, logits_processor=[edit_cache], **{get_cache_argument_name(model): cache})
    assert expected_reason in hf.why_uncaptured(model)


def test_why_uncaptured_distinguishes_an_unpatched_model_from_a_patched_submodule():
    model = make_tiny_model("llama")
    assert "is not patched" in hf.why_uncaptured(model)
    assert "has not been called" in hf.why_uncaptured(hf.patch(model))
    assert "the one that patch was given" in hf.why_uncaptured(model.model)


def test_a_graph_that_fails_its_second_verification_is_discarded(graphs, monkeypatch):
    copy_inputs = decode_graph.DecodeGraph._copy_inputs

    def copy_inputs_for_first_replay_only(graph, *args):
        if graph.num_unverified_replays == decode_graph.NUM_VERIFIED_REPLAYS:
            copy_inputs(graph, *args)

    capturing, eager = make_capturing_and_eager()
    monkeypatch.setattr(decode_graph.DecodeGraph, "_copy_inputs", copy_inputs_for_first_replay_only)
    for _ in range(2):
        assert_bitwise_equal(run_generate(capturing), run_generate(eager))
        assert "differed" in hf.why_uncaptured(capturing)
    assert (graphs.capture_count, graphs.replay_count, get_cached_graphs(capturing)) == (1, 2, [])


def test_concurrent_generate_calls_do_not_share_a_graph(graphs):
    capturing, eager = make_capturing_and_eager()
    assert_replay_matches_eager(capturing, eager)
    barrier, outputs = threading.Barrier(2, timeout=60), {}

    def wait_for_other_thread(input_ids, scores):
        barrier.wait()
        return scores

    def generate_in_lockstep(mask_rows):
        outputs[mask_rows] = run_generate(capturing, mask_rows, logits_processor=[wait_for_other_thread])

    batches = ("0111", "1111"), ("111", "001")
    threads = [threading.Thread(target=generate_in_lockstep, args=[mask_rows]) for mask_rows in batches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(outputs), graphs.capture_count, graphs.replay_count) == (2, 1, 10)
    for mask_rows, output in outputs.items():
        assert_bitwise_equal(output, run_generate(eager, mask_rows))


def test_the_graph_cache_respects_its_count_and_memory_limits(graphs, monkeypatch):
    model = hf.patch(make_tiny_model("llama"))
    monkeypatch.setattr(graph_cache, "MAX_GRAPHS", 2)
    for batch_size in (1, 2, 3):
        run_generate(model, ["11"] * batch_size, max_new_tokens=2)
    assert [graph.stores[0].batch for graph in get_cached_graphs(model)] == [2, 3]

    total_memory = get_cached_graphs(model)[-1].num_bytes / graph_cache.MAX_MEMORY_FRACTION + 10
    monkeypatch.setattr(graphs, "get_total_memory", lambda device: total_memory)
    for batch_size in (3, 4):
        run_generate(model, ["11"] * batch_size, max_new_tokens=2)
    assert [graph.stores[0].batch for graph in get_cached_graphs(model)] == [3]
    assert get_cached_graphs(pickle.loads(pickle.dumps(model))) == get_cached_graphs(copy.deepcopy(model)) == []


@pytest.mark.parametrize("trigger", ["unpatch", "capture=False", "training", "del"])
def test_cached_graphs_are_freed(trigger, request):
    # An automatic collection would hide a reference cycle.
    gc.disable()
    request.addfinalizer(gc.enable)
    model = hf.patch(make_tiny_model("llama"))
    output = run_generate(model, max_new_tokens=2)
    graph_ref = weakref.ref(get_cached_graphs(model)[0])
    match trigger:
        case "unpatch":
            hf.unpatch(model)
        case "capture=False":
            hf.patch(model, capture=False)
        case "training":
            model.train()(output.sequences)
        case "del":
            del model
            gc.collect()
    assert graph_ref() is None


@torch.no_grad()
@pytest.mark.parametrize(
    ("family", "mask_rows"), [("qwen2", LEFT_PADDED_ROWS), ("llama", None), ("bloom", ("01011", "11111"))]
)
def test_a_user_can_capture_and_replay_a_decode_step(graphs, small_cache_growth, family, mask_rows):
    model, input_ids, cache = hf.patch(make_tiny_model(family)), make_input_ids(2, 20), hf.Cache(reserve=20)
    mask = None
    if mask_rows:
        mask = torch.nn.functional.pad(make_masked_inputs(*mask_rows)["attention_mask"], (0, 15), value=1)
    expected = model(input_ids, attention_mask=mask).logits

    def run_step(new_ids, length):
        step_mask = None if mask is None else mask[:, :length]
        return model(new_ids, attention_mask=step_mask, **{get_cache_argument_name(model): cache}).logits[:, 0]

    static_ids = input_ids[:, 5:6].clone()
    run_step(input_ids[:, :5], 5)
    run_step(static_ids, 6)
    graph = graphs(lambda: run_step(static_ids, 7), static_ids.device)
    for position in range(6, 20):
        static_ids.copy_(input_ids[:, position, None])
        graph.replay()
        assert_outputs_close(graph.result, expected[:, position])
    assert cache.get_seq_length() == 20
    if family != "bloom":  # With interior padding, the CPU backend raises instead of returning NaN.
        cache.reset()
        graph.replay()
        assert graph.result.isnan().all()
