"""Thread safety of one KV cache, and the lifetime of cached uploads that several CUDA streams use."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import flashpos as fp
from flashpos.cache import index_arguments, length_tracker, page_allocator
from flashpos.ops import kv_cache
from flashpos.schemes import frequency_table
from support import DEVICE, make_random_qkv, randn, requires_gpu

# Delays a stream until the host has evicted and overwritten the tensor that it will read.
SLEEP_CYCLES = 10**9


@pytest.mark.parametrize(
    ("owner", "method_name"),
    [
        (length_tracker.LengthTracker, "resize_sequences"),
        (page_allocator.PageAllocator, "_upload_array"),
        (kv_cache.cache_step_op, "prepare_call"),
    ],
)
@pytest.mark.parametrize("operation", ["step", "truncate", "reserve"])
def test_threads_may_use_disjoint_sequences(monkeypatch, owner, method_name, operation):
    """The second thread starts when the first reaches `method_name`, which waits for it until a timeout."""
    q, k, v = make_random_qkv(2, 20, 20, 1, 1, 16)
    expected = fp.reference.attention(q, k, v, causal=True)
    cache = fp.KVCache(2, 64, 1, 16, page_size=16, num_pages=6, device=DEVICE)

    def check_step(seq_index, start, end):
        qkv = (x[seq_index, start:end] for x in (q, k, v))
        actual = fp.cached_attention(*qkv, cache, sequences=[seq_index], new_lengths=[end - start])
        torch.testing.assert_close(actual, expected[seq_index, start:end])

    concurrent_call, expected_length, expected_free_pages = {
        "step": (lambda: check_step(1, 16, 18), 18, 2),
        "truncate": (lambda: cache.truncate([64, 3]), 3, 3),
        "reserve": (lambda: cache.reserve([0, 48]), 16, 1),
    }[operation]
    check_step(0, 0, 16)
    check_step(1, 0, 16)
    original_method = getattr(owner, method_name)
    futures, finished = [], threading.Event()

    def run_concurrent_call_first(*arguments, **options):
        if threading.current_thread() is threading.main_thread() and not futures:
            futures.append(executor.submit(concurrent_call))
            futures[0].add_done_callback(lambda _: finished.set())
            finished.wait(0.1)
        return original_method(*arguments, **options)

    monkeypatch.setattr(owner, method_name, run_concurrent_call_first)
    with ThreadPoolExecutor(1) as executor:
        check_step(0, 16, 18)
        futures[0].result(timeout=120)
    assert cache.lengths.tolist() == cache.length_tracker.get_lengths().tolist() == [18, expected_length]
    assert cache.free_pages == expected_free_pages
    check_step(0, 18, 20)
    check_step(1, expected_length, 20)


def test_upload_cache_is_keyed_by_stream(monkeypatch, request):
    request.addfinalizer(index_arguments._upload_cached.cache_clear)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device: self)
    monkeypatch.setattr(index_arguments, "is_capturing", lambda device: False)
    uploads = []
    for stream_id in (1, 2, 1):
        monkeypatch.setattr(index_arguments, "get_current_stream_id", lambda index, stream_id=stream_id: stream_id)
        uploads.append(index_arguments.move_to_device(np.array([3, 1]), torch.device("cuda", 0)))
    assert uploads[0] is uploads[2] and uploads[0] is not uploads[1]


def overwrite_freed_blocks():
    """Reuse the caching allocator's freed blocks, so that a use after free reads other values."""
    return [torch.full((64,), 2**40, device=DEVICE) for _ in range(2048)]


@requires_gpu
def test_evicted_index_array_stays_valid_for_a_pending_read_on_another_stream():
    values = np.array([3, 1, 2])
    device, side_stream = torch.device("cuda", torch.cuda.current_device()), torch.cuda.Stream()
    overwrite_freed_blocks()  # Loads the kernel and grows the allocator's pool, either of which may synchronize.
    for stream in (torch.cuda.current_stream(), side_stream):
        with torch.cuda.stream(stream):
            index_arguments.move_to_device(values, device).clone()
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(SLEEP_CYCLES)
        actual = index_arguments.move_to_device(values, device).clone()
    index_arguments._upload_cached.cache_clear()
    overwrite_freed_blocks()
    torch.cuda.synchronize()
    assert actual.tolist() == [3, 1, 2]


@requires_gpu
def test_evicted_frequency_table_stays_valid_for_a_pending_read_on_another_stream(monkeypatch):
    monkeypatch.setattr(frequency_table, "_MAX_AUTO_RETAINED_TABLES", 0)
    rope = fp.Rope(16, pairing="half", base=4321.0)
    x, side_stream = randn(1, 8, 1, 16), torch.cuda.Stream()
    expected = fp.apply_rope(x, None, rope)[0]
    overwrite_freed_blocks()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        torch.cuda._sleep(SLEEP_CYCLES)
        fp.apply_rope_(x, None, rope)
    frequency_table._upload_frequency_table.cache_clear()
    overwrite_freed_blocks()
    torch.cuda.synchronize()
    torch.testing.assert_close(x, expected)
