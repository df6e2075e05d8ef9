"""The fused decode step: its launch count, stream-K partition, arrival counters and self-test.

The randomized tests in test_cache.py and test_sequences.py cover its options.
"""

import collections
import copy
import inspect
from random import Random
from unittest.mock import patch

import pytest
import torch

import flashpos as fp
from flashpos import compat
from flashpos_kernels.cache import self_test
from flashpos_kernels.cache.fused_decode import FUSED_DECODE_KERNEL_NAME, FusedDecodeSelfTestKey
from flashpos_kernels.runtime import launch, self_test_cache
from flashpos_kernels.runtime.self_test import run_self_test
from support import DEVICE, ON_GPU, make_random_qkv, override_program_order, randn, requires_interpreter

if not ON_GPU:
    from triton._C.libtriton.ir import MEM_SEMANTIC
    from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

    from flashpos_bench.simulation.counts import count_work
    from memory_guard import guard_memory_accesses

ROPE = fp.Rope(16, pairing="half")


@pytest.fixture
def three_sms(monkeypatch, small_tiles):
    """Limit the interpreted target to 3 SMs, so that a small batch gives each program several tiles."""
    monkeypatch.setattr(launch, "INTERPRETED_TARGET", launch.INTERPRETED_TARGET._replace(num_sms=3))


def make_filled_cache(lengths, kv_heads=1, **options):
    """Return a cache of random tokens with `lengths`, and with tile pruning enabled."""
    cache = fp.KVCache(len(lengths), max(lengths) + 8, kv_heads, 16, device=DEVICE, **options)
    cache.keys.normal_()
    cache.values.normal_()
    cache.lengths.copy_(torch.tensor(lengths))
    assert cache.refresh_norms()
    return cache


def test_single_token_step_is_one_launch_or_two_with_tile_pruning(kernels, three_sms):
    cache = make_filled_cache([40, 3], page_size=16)
    q, k, v = make_random_qkv(2, 1, 1, 2, 1, 16)
    norm_weight = randn(16)
    options = {"rope": ROPE, "q_norm": norm_weight, "k_norm": norm_weight}
    fp.cached_attention(q, k, v, cache, key_mask=randn(2, 50) > 0, return_lse=True, **options)
    fp.cached_attention(q[0], k[0], v[0], cache, sequences=[1], new_lengths=[1], **options)
    _, k_cache, v_cache = make_random_qkv(2, 9, 9, 1, 1, 16)
    compat.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=3)
    fp.append_to_cache(q, k, v, cache, **options)
    fp.cached_attention(q, k, v, cache, alibi_slopes=fp.alibi_slopes(2, device=DEVICE))
    assert kernels == [
        *["fused_decode_kernel"] * 3,
        "token_append_kernel",
        "fused_decode_key_range_kernel",
        "fused_decode_kernel",
    ]


@pytest.mark.parametrize("lengths", [[100], [150, 0, 31]])
def test_result_is_bitwise_equal_and_race_free_in_any_program_order(kernels, three_sms, memory_checks, lengths):
    batch_size = len(lengths)
    block_table = torch.randperm(10 * batch_size).view(batch_size, 10).to(DEVICE, torch.int32)
    cache = make_filled_cache(lengths, 2, page_size=16, num_pages=block_table.numel(), block_table=block_table)
    qkv = make_random_qkv(batch_size, 1, 1, 4, 2, 16)
    block_table[1:2, 0] = -1  # The second sequence, if there is one, writes to an invalid page.
    options = {"rope": ROPE, "key_mask": randn(batch_size, 120) > -1, "return_lse": True}

    def run_step(cache):
        """Return the output and the LSE, and the cache's keys, values, lengths, failure flags and key norms."""
        return [*fp.cached_attention(*qkv, cache, **options), *cache.storage.tensors[:5]]

    results = []
    for program_order in (list, reversed, lambda programs: Random(0).sample(programs, len(programs))):
        cache_copy = copy.deepcopy(cache)
        with override_program_order(program_order):
            results.append(run_step(cache_copy))
        assert not cache_copy.storage.arrival_counters.any()
        torch.testing.assert_close(results[-1], results[0], rtol=0, atol=0, equal_nan=True)

    kernels.clear()
    with launch.disable_kernels(FUSED_DECODE_KERNEL_NAME):
        unfused_result = run_step(cache)
    assert kernels == ["append_kernel", "decode_kernel", "merge_kernel"]
    torch.testing.assert_close(results[0], unfused_result, equal_nan=True)


def relax_atomics():
    """Return a patch that gives every atomic read-modify-write relaxed memory ordering."""
    create_atomic_rmw = InterpreterBuilder.create_atomic_rmw

    def create_relaxed_atomic_rmw(*arguments):
        return create_atomic_rmw(*arguments[:5], MEM_SEMANTIC.RELAXED, arguments[6])

    return patch.object(InterpreterBuilder, "create_atomic_rmw", create_relaxed_atomic_rmw)


def remove_barrier(removed_index):
    """Return a patch that removes the first (0) or the second (1) of the two barriers in `arrive_on_counters`."""
    create_barrier, barrier_count = InterpreterBuilder.create_barrier, 0

    def create_barrier_unless_removed(builder):
        nonlocal barrier_count
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "arrive_on_counters":
            frame = frame.f_back
        if frame is not None:
            barrier_index = barrier_count % 2
            barrier_count += 1
            if barrier_index == removed_index:
                return
        create_barrier(builder)

    return patch.object(InterpreterBuilder, "create_barrier", create_barrier_unless_removed)


@requires_interpreter
@pytest.mark.parametrize(
    "inject_fault",
    [relax_atomics, lambda: remove_barrier(0), lambda: remove_barrier(1)],
    ids=["relaxed atomics", "no first barrier", "no second barrier"],
)
def test_race_detector_catches_a_relaxed_atomic_or_a_missing_barrier(kernels, three_sms, inject_fault):
    cache = make_filled_cache([40])
    qkv = make_random_qkv(1, 1, 1, 1, 1, 16)
    with guard_memory_accesses():
        fp.cached_attention(*qkv, cache)
    with guard_memory_accesses(), inject_fault(), pytest.raises(AssertionError, match="fused_decode_kernel has a race"):
        fp.cached_attention(*qkv, cache)


@requires_interpreter
@pytest.mark.parametrize("num_tokens", [1, 2])
def test_stream_k_balances_key_tiles_across_programs(kernels, three_sms, num_tokens):
    cache = make_filled_cache([5, 1500, 70, 0, 190])
    tile_counts_by_program = collections.Counter()

    class ProgramTileCounter(list):
        def append(self, visit):
            tile_counts_by_program[interpreter_builder.grid_idx[0]] += 1

    with count_work() as work_counts:
        work_counts.visits = ProgramTileCounter()
        fp.cached_attention(*make_random_qkv(5, num_tokens, num_tokens, 1, 1, 16), cache)
    assert sorted(tile_counts_by_program.values()) == [8, 10, 10, 10, 10, 10]


def test_caches_do_not_share_arrival_counters():
    caches = [make_filled_cache([1]), make_filled_cache([1])]
    caches.append(copy.deepcopy(caches[0]))
    assert len({cache.storage.arrival_counters.data_ptr() for cache in caches}) == 3


@pytest.mark.parametrize(
    "self_test_key",
    [
        FusedDecodeSelfTestKey("float16", False, 3, 24, 16, 8, True, True, False),
        FusedDecodeSelfTestKey("float32", True, 1, 16, 16, 0, False, False, True),
    ],
)
def test_self_test_passes_and_detects_a_skipped_merge(kernels, monkeypatch, self_test_key):
    monkeypatch.setattr(self_test, "_CAPACITY", 400)
    monkeypatch.setattr(self_test, "_LENGTHS", (390, 0, 400))
    case = self_test.make_self_test_case(*self_test_key, torch.device(DEVICE))._replace(num_sms=2)
    tested_launches = []
    assert run_self_test(FUSED_DECODE_KERNEL_NAME, case, tested_launches.append) == self_test_cache.PASSED
    assert tested_launches[0].self_test.specializations[0] == self_test_key
    if self_test_key.single_sequence:
        case.groups[1].arrival_counters[0] = 7  # No program then counts as the last to arrive, which merges.
        assert run_self_test(FUSED_DECODE_KERNEL_NAME, case, tested_launches.append) != self_test_cache.PASSED
