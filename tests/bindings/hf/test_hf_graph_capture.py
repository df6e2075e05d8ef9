"""CUDA graph capture of a decode step with concurrent threads, other streams and out-of-memory errors."""

import contextlib
import copy
import gc
import threading
import time
import warnings

import pytest
import torch
import transformers

from flashpos import hf
from flashpos.hf.cuda_graphs import capture, thread_monitor
from support import DEVICE, ON_GPU, requires_gpu
from tiny_models import make_input_ids, make_tiny_model

CUDA_DEVICE = torch.device("cuda", 0)


def generate_tokens(model, **options):
    return model.generate(make_input_ids(1, 5), max_new_tokens=6, **options).tolist()


def build_model_and_expected_tokens():
    model = make_tiny_model("llama")
    return hf.patch(copy.deepcopy(model)), generate_tokens(hf.patch(model, capture=False))


def use_device():
    torch.rand(4, device=DEVICE).sum().item()
    if ON_GPU:
        torch.cuda.synchronize()


@contextlib.contextmanager
def run_in_background(iteration):
    """Call `iteration(stop_event)` repeatedly on another thread, and fail if it raises."""
    stop_event, errors = threading.Event(), []

    def run_loop():
        try:
            while not stop_event.is_set():
                iteration(stop_event)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    assert errors == []


def test_capture_is_skipped_only_while_another_thread_calls_torch(graphs):
    model, expected = build_model_and_expected_tokens()
    with run_in_background(lambda _: (use_device(), time.sleep(1e-4))):
        assert generate_tokens(model) == expected
    assert graphs.capture_count == 0
    assert "another thread may be using CUDA" in hf.why_uncaptured(model)
    assert generate_tokens(model) == expected
    with run_in_background(lambda _: (use_device(), time.sleep(1e-4))):
        assert generate_tokens(model) == expected
    assert (graphs.capture_count, hf.why_uncaptured(model)) == (1, None)


@pytest.mark.parametrize("iteration", [threading.Event.wait, lambda _: time.sleep(1e-3)], ids=["blocked", "polling"])
def test_an_idle_thread_does_not_prevent_capture_after_from_pretrained(graphs, tmp_path, iteration):
    model, expected = build_model_and_expected_tokens()
    model.save_pretrained(tmp_path)
    model = hf.patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE))
    with run_in_background(iteration):
        assert generate_tokens(model) == expected
    assert (graphs.capture_count, hf.why_uncaptured(model)) == (1, None)


def test_text_iterator_streamer_does_not_prevent_capture(graphs):
    class Tokenizer:
        def decode(self, token_ids):
            return "".join(f"{token_id} " for token_id in token_ids)

    model, expected = build_model_and_expected_tokens()
    streamer = transformers.TextIteratorStreamer(Tokenizer(), timeout=120)
    thread = threading.Thread(target=generate_tokens, args=[model], kwargs={"streamer": streamer})
    thread.start()
    text = "".join(streamer)
    thread.join()
    assert [int(word) for word in text.split()] == expected[0]
    assert (graphs.capture_count, hf.why_uncaptured(model)) == (1, None)


def test_a_thread_that_calls_torch_during_a_capture_blocks_until_it_ends(graphs, monkeypatch):
    model, expected = build_model_and_expected_tokens()
    capture_started, events, init_graph = threading.Event(), [], graphs.__init__

    def capture_slowly(graph, step, device):
        def run_step():
            capture_started.set()
            time.sleep(0.1)
            result = step()
            events.append("captured")
            return result

        init_graph(graph, run_step, device)

    def use_device_once(stop_event):
        assert capture_started.wait(120)
        use_device()
        events.append("used the device")
        stop_event.wait()

    monkeypatch.setattr(graphs, "__init__", capture_slowly)
    monkeypatch.setattr(thread_monitor, "PAUSE_TIMEOUT_SECONDS", 120)
    with run_in_background(use_device_once):
        assert generate_tokens(model) == expected
    assert (events, hf.why_uncaptured(model)) == (["captured", "used the device"], None)


@pytest.mark.parametrize("failure_count", [1, 2])
def test_an_out_of_memory_capture_is_retried_once_after_empty_cache(graphs, monkeypatch, failure_count):
    model, expected = build_model_and_expected_tokens()
    events, init_graph = [], graphs.__init__

    def capture_or_fail(graph, step, device):
        def run_step():
            result = step()
            events.append("capture")
            if events.count("capture") <= failure_count:
                raise torch.OutOfMemoryError("injected")
            return result

        init_graph(graph, run_step, device)

    monkeypatch.setattr(graphs, "__init__", capture_or_fail)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("empty_cache"))
    assert generate_tokens(model) == expected
    assert events == ["capture", "empty_cache", "capture"]
    assert ("not enough memory" in str(hf.why_uncaptured(model))) == (failure_count == 2)


def test_detect_synchronization_ignores_other_threads(monkeypatch):
    def synchronize():
        if ON_GPU:
            torch.ones(1, device=DEVICE).item()
        else:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def synchronize_on_another_thread():
        thread = threading.Thread(target=synchronize)
        thread.start()
        thread.join()

    if not ON_GPU:
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    assert capture.CapturedGraph.detect_synchronization(synchronize)
    assert not capture.CapturedGraph.detect_synchronization(synchronize_on_another_thread)


def call_on_another_thread(function):
    """Return the function's result, or its RuntimeError."""
    results = []

    def store_result():
        try:
            results.append(function())
        except RuntimeError as error:
            results.append(error)

    thread = threading.Thread(target=store_result)
    thread.start()
    thread.join()
    return results[0]


@requires_gpu
@pytest.mark.parametrize("launches_afterwards", [False, True])
def test_an_invalidated_capture_leaves_the_generator_and_the_allocator_usable(launches_afterwards):
    x = torch.ones(8, device=CUDA_DEVICE)

    def run_step():
        doubled = x * 2
        assert isinstance(call_on_another_thread(torch.cuda.synchronize), RuntimeError)
        return doubled + 1 if launches_afterwards else doubled

    torch.manual_seed(1)
    expected = torch.rand(8, device=CUDA_DEVICE)
    torch.manual_seed(1)
    with pytest.raises(RuntimeError):
        capture.CapturedGraph(run_step, CUDA_DEVICE)
    assert torch.equal(torch.rand(8, device=CUDA_DEVICE), expected)

    torch.empty(2**28, device=CUDA_DEVICE)
    reserved_bytes = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved_bytes - 2**30
    graph = capture.CapturedGraph(lambda: x * 3, CUDA_DEVICE)
    graph.replay()
    assert graph.result.tolist() == [3] * 8


@requires_gpu
def test_other_threads_may_draw_random_numbers_and_use_every_pooled_stream_during_a_capture():
    counter = torch.zeros(32, device=CUDA_DEVICE)
    streams = [torch.cuda.Stream() for _ in counter]

    def use_streams():
        for index, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                counter[index].add_(1)
        return torch.rand(8, device=CUDA_DEVICE)

    results = [use_streams()]
    torch.cuda.synchronize()
    capture.CapturedGraph(lambda: (results.append(call_on_another_thread(use_streams)), counter * 2), CUDA_DEVICE)
    torch.cuda.synchronize()
    assert isinstance(results[1], torch.Tensor) and not torch.equal(*results)
    assert counter.tolist() == [2] * 32


@requires_gpu
def test_a_graph_keeps_its_cublas_workspace_when_inductor_clears_them():
    # This shape makes cuBLAS split along k, which uses the workspace.
    left, right = torch.randn(2, 64, 65_536, device=CUDA_DEVICE)
    expected = left @ right.T
    for _ in range(2):  # The second graph reuses the stream of the first.
        graph = None
        gc.collect()
        graph = capture.CapturedGraph(lambda: left @ right.T, CUDA_DEVICE)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    new_blocks = [torch.zeros(2**23, device=CUDA_DEVICE) for _ in range(8)]
    graph.replay()
    torch.testing.assert_close(graph.result, expected)
    assert not any(block.any() for block in new_blocks)
