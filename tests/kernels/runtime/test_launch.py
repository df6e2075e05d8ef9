"""The launch runtime: allocations, device switching, plan reuse, symbolic sizes and large grids."""

import itertools
import operator
import threading
from random import Random
from unittest.mock import MagicMock

import pytest
import torch

import flashpos as fp
from flashpos.core import attention_options
from flashpos_kernels.runtime import codegen, launch
from flashpos_kernels.runtime.symbolic_int import ShapeEnv, SymbolicInt, call_symbolic, ceil_div, format_expression
from support import DEVICE, assert_matches_reference, get_round_seeds, make_random_qkv, randn, requires_gpu

ROPE = fp.Rope(16, pairing="half")


def count_allocated_bytes(call, monkeypatch):
    """Return the bytes that the plans of `call` allocate, without running any kernel."""
    allocation_sizes = []

    def record_allocation(*arguments, **options):
        tensor = torch.empty_strided(*arguments, **options)
        allocation_sizes.append(tensor.nbytes)
        return tensor

    with monkeypatch.context() as patches:
        patches.setattr(codegen, "_allocate", record_allocation)
        patches.setattr(codegen, "_launch_with_hooks", lambda launch, *_: codegen._observers[0].append(launch))
        launch.clear_plan_cache()
        call()
    launch.clear_plan_cache()
    return sum(allocation_sizes)


def test_in_place_rope_allocates_nothing_and_attention_memory_is_linear(kernels, monkeypatch):
    assert (
        count_allocated_bytes(lambda: fp.apply_rope_(*make_random_qkv(1, 999, 999, 4, 2, 16)[:2], ROPE), monkeypatch)
        == 0
    )

    def count_training_bytes(seqlen):
        tensors = [x.requires_grad_() for x in make_random_qkv(1, seqlen, seqlen, 4, 2, 16)]
        slopes = fp.alibi_slopes(4, device=DEVICE)
        return count_allocated_bytes(
            lambda: fp.attention(*tensors, rope=ROPE, alibi_slopes=slopes).sum().backward(), monkeypatch
        )

    assert count_training_bytes(20_480) <= 10 * count_training_bytes(2048)


def test_launch_switches_to_tensor_device_and_restores_it(monkeypatch):
    """The devices are mocked, so that this runs without two GPUs."""
    device_stack, observed_devices = [0], []

    class MockDeviceGuard:
        def __init__(self, device):
            self.index = device.index

        def __enter__(self):
            device_stack.append(self.index)

        def __exit__(self, *_):
            device_stack.pop()

    def record_device(*_):
        observed_devices.append(device_stack[-1])

    def build_mock_plan(*_):
        record_device()
        return lambda *_: record_device

    monkeypatch.setattr(torch.cuda, "device", MockDeviceGuard)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: device_stack[-1])
    monkeypatch.setattr(launch.Planner, "_build_with_fallback", build_mock_plan)
    tensor_groups = ((MagicMock(is_cuda=True, device=torch.device("cuda:1")),),)
    run = launch.Planner(None, tensor_groups).bind(tensor_groups, ())
    run(tensor_groups, 0)
    assert (observed_devices, device_stack) == ([1, 1], [0])


def test_new_lengths_reuse_the_plan_and_repeated_calls_skip_validation(kernels, monkeypatch):
    build_plan = MagicMock(wraps=launch.build_plan)
    validate_qkv = MagicMock(wraps=attention_options.validate_qkv)
    monkeypatch.setattr(launch, "build_plan", build_plan)
    monkeypatch.setattr(attention_options, "validate_qkv", validate_qkv)
    launch.clear_plan_cache()
    for seqlen_k in (33, 300, 47, 300, 33):
        q, k, v = make_random_qkv(2, 1, seqlen_k, 2, 1, 16)
        mask = randn(2, seqlen_k) > 0
        torch.testing.assert_close(fp.attention(q, k, v, key_mask=mask), fp.reference.attention(q, k, v, key_mask=mask))
    assert (build_plan.call_count, validate_qkv.call_count) == (1, 3)


@pytest.mark.parametrize("seed", get_round_seeds(60))
def test_traced_arithmetic_matches_the_function_wherever_its_guards_hold(seed):
    random = Random(seed)
    all_comparisons = operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt
    comparisons, constants = random.choices(all_comparisons, k=4), random.choices(range(5), k=4)

    def compute_size(m, n):
        operands = m, m, m + n, m // 2
        outcomes = [compare(x, constant) for compare, x, constant in zip(comparisons, operands, constants, strict=True)]
        m += sum(outcome << bit for bit, outcome in enumerate(outcomes))
        row_count = ceil_div(m * n + 3, 16) if m > n else call_symbolic(max, m - n, -5) % 7
        return row_count * int(n) if m & 1 else 2 * min(row_count, 40) + bool(n)

    shape_env = ShapeEnv()
    shape_env.lower_bounds |= {"m": 0, "n": 0}
    result = compute_size(*(SymbolicInt(random.randint(0, 9), name, shape_env) for name in "mn"))
    namespace = dict(shape_env.functions)
    exec("\n ".join(["def run_trace(m, n):", *shape_env.lines, f"return {format_expression(result)}"]), namespace)

    traced_results = {sizes: namespace["run_trace"](*sizes) for sizes in itertools.product(range(30), repeat=2)}
    actual = {sizes: value for sizes, value in traced_results.items() if value is not None}
    assert actual and actual == {sizes: compute_size(*sizes) for sizes in actual}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_non_current_gpu(kernels):
    assert_matches_reference("attention", *make_random_qkv(1, 40, 40, 2, 1, 16, device="cuda:1"), rope=ROPE)
    assert torch.cuda.current_device() == 0


@requires_gpu
def test_first_call_in_new_thread(kernels):
    """A new thread has no CUDA context yet, and a TMA descriptor needs one."""
    tensors = make_random_qkv(1, 300, 300, 2, 1, 64, dtype=torch.float16)
    results = [fp.attention(*tensors)]
    thread = threading.Thread(target=lambda: results.append(fp.attention(*tensors)))
    thread.start()
    thread.join()
    assert torch.equal(*results)


@requires_gpu
@pytest.mark.parametrize(("batch_size", "seqlen", "num_heads"), [(10_923, 17, 6), (65_536, 1, 1)])
def test_grids_larger_than_65535_match_reference(kernels, batch_size, seqlen, num_heads):
    tensors = make_random_qkv(batch_size, seqlen, seqlen + 3, num_heads, num_heads, 16, dtype=torch.bfloat16)
    assert_matches_reference("attention", *tensors, rope=ROPE)


@requires_gpu
def test_last_rows_of_long_sequence_match_reference(kernels):
    q, k, v = make_random_qkv(1, 65_536, 65_536, 8, 2, 128, dtype=torch.bfloat16)
    options = {"causal": True, "alibi_slopes": fp.alibi_slopes(8, device=DEVICE)}
    last_queries = q[:, -200:]
    assert_matches_reference("attention", last_queries, k, v, **options)
    torch.testing.assert_close(
        fp.attention(q, k, v, **options)[:, -200:], fp.attention(last_queries, k, v, **options), atol=2**-6, rtol=0
    )


@requires_gpu
def test_calls_do_not_synchronize_with_the_host(kernels):
    q, k, v = make_random_qkv(1, 40, 40, 2, 1, 16)
    cu_seqlens, cache = torch.tensor([0, 10, 40], device=DEVICE), fp.KVCache(1, 999, 1, 16, device=DEVICE)
    options, mask = {"rope": ROPE, "alibi_slopes": fp.alibi_slopes(2, device=DEVICE)}, randn(1, 40) > 0
    ROPE.upload(DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        fp.cached_attention(q, k, v, cache, **options)
        fp.attention(q.requires_grad_(), k, v, key_mask=mask, **options).sum().backward()
        fp.packed_attention(q[0], k[0], v[0], cu_seqlens, cu_seqlens.clone(), **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "varlen_seqlen_info_kernel" in kernels


def test_call_cache_distinguishes_each_tensor_property(kernels):
    x = randn(2, 2, 2, 32)[..., :16]
    variants = (
        x.half(),
        x.transpose(1, 2),
        x[:1],
        x.contiguous(),
        torch.complex(x, -x).conj().imag,
        x.detach().requires_grad_(),
    )
    for variant in variants:
        for q in (x, x, x, variant):
            actual, expected = fp.apply_rope(q, None, ROPE)[0], fp.reference.rotate(q, ROPE)
        torch.testing.assert_close(actual, expected)
        assert actual.requires_grad == variant.requires_grad
