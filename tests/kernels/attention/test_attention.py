"""Attention's outputs and gradients against the float64 reference."""

import math
from random import Random

import pytest
import torch
import triton
import triton.language as tl

import flashpos as fp
from cases import sample_attention_options, sample_key_mask
from flashpos_kernels.runtime import codegen, launch
from flashpos_kernels.runtime.tile_table import TileConfig, override_tile_configs
from support import (
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_accurate,
    assert_matches_reference,
    get_round_seeds,
    is_program_order_invariant,
    make_random_qkv,
    randn,
    randomize_strides,
    requires_interpreter,
)


def assert_random_call_matches_reference(device, seed):
    """Draw shapes, strides and options from `seed`, and check the results and gradients."""
    random = Random(seed)
    batch_size = random.choice([1, 1, 2])
    num_heads, num_kv_heads = random.choice([(1, 1), (2, 1), (2, 2), (3, 1)])
    seqlen_q, seqlen_k = random.choice([(1, 90), (3, 130), (16, 5), (17, 17), (70, 70), (33, 120), (100, 37), (96, 96)])
    head_dim, value_dim = random.choice([(16, 16), (32, 32), (24, 40), (48, 32), (80, 80), (10, 3)])
    dtype = random.choice(DTYPES)
    tensors = make_random_qkv(
        batch_size, seqlen_q, seqlen_k, num_heads, num_kv_heads, head_dim, value_dim, dtype=dtype, device=device
    )
    options = {
        "causal": random.random() < 0.5,
        **sample_attention_options(random, batch_size, num_heads, head_dim, device),
    }
    if random.random() < 0.4:
        options["key_mask"] = sample_key_mask(random, (batch_size, seqlen_k), device)
        for x in tensors[1:]:
            x[~options["key_mask"]] = math.nan
    if "rope" in options and seqlen_q <= seqlen_k:
        position_tensor = torch.randint(0, 10**6, (batch_size, seqlen_k), device=device)
        options["positions"] = random.choice([None, 1000, position_tensor])
    elif "rope" not in options and random.random() < 0.2:
        options["key_lengths"] = torch.randint(0, seqlen_k + 1, (batch_size,), device=device)
    assert_matches_reference("attention", *(randomize_strides(x, random) for x in tensors), **options)


def assert_one_hot_softmax_is_accurate(device, dtype, magnitude, seqlen):
    """Check the output and dv with scores of about `magnitude` squared, where one key dominates each row."""
    tensors = [x.requires_grad_() for x in make_random_qkv(1, seqlen, seqlen, 1, 1, 16, dtype=dtype, device=device)]
    d_out = randn(*tensors[2].shape, device=device).to(dtype)

    def compute_out_and_dv(function, q, k, v):
        out = function(q, k, v, scale=0.3 * magnitude**2)
        return out, *torch.autograd.grad(out, v, d_out.to(out))

    actual_results = compute_out_and_dv(fp.attention, *tensors)
    exact_results = compute_out_and_dv(fp.reference.attention, *(x.double() for x in tensors))
    for actual, exact in zip(actual_results, exact_results, strict=True):
        assert_accurate(actual, exact, exact)


@pytest.mark.parametrize("seed", get_round_seeds(24))
def test_random_calls_match_reference(device, small_tiles, memory_checks, seed):
    assert_random_call_matches_reference(device, seed)


def test_random_calls_and_large_scores_match_reference_on_sm90_kernel(sm90_inputs, small_tiles, memory_checks):
    for seed in get_round_seeds(10):
        assert_random_call_matches_reference(DEVICE, seed)
    assert_one_hot_softmax_is_accurate(DEVICE, torch.float16, 3e6, seqlen=300)


@pytest.mark.parametrize("outlier_factor", [1, 40])
def test_fixed_max_softmax_matches_reference(kernels, small_tiles, outlier_factor):
    """The outlier key overflows some rows of one query tile, which is then recomputed with the online softmax."""
    q, k, v = make_random_qkv(1, 100, 130, 1, 1, 16, dtype=torch.float16)
    k[0, 5] *= outlier_factor
    with (
        override_tile_configs(forward=TileConfig(32, 16, 4, 2, use_fixed_max=1)),
        codegen.record_launches() as launches,
    ):
        assert_matches_reference("attention", q, k, v, causal=True, alibi_slopes=fp.alibi_slopes(1, device=DEVICE))
    assert [record.arguments[-1].use_fixed_max for record in launches if record.name == "forward_kernel"] == [True]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)])
def test_default_tile_configs_match_reference(kernels, dtype, head_dim, value_dim):
    seqlen, num_heads = (3000, 8) if ON_GPU else (270, 1)
    tensors = make_random_qkv(1, seqlen, seqlen, num_heads, 1, head_dim, value_dim, dtype=dtype)
    slopes = fp.alibi_slopes(num_heads, device=DEVICE)
    with launch.disable_kernels("engine"):
        assert_matches_reference("attention", *tensors, causal=head_dim != 64, alibi_slopes=slopes)
    assert {"forward_kernel", "query_gradient_kernel", "key_gradient_kernel"} <= set(kernels)


@requires_interpreter
def test_tma_and_pointer_loads_are_bitwise_equal(kernels):
    tensors = make_random_qkv(2, 140, 150, 1, 1, 80, dtype=torch.float16)
    outputs = {}
    for channel_stride in (1, 2):
        q, k, v = (x.repeat_interleave(channel_stride, -1)[..., ::channel_stride] for x in tensors)
        with codegen.record_launches() as launches:
            out = fp.attention(q, k, v)
        k_descriptor = launches[0].arguments[1]
        outputs["pointers" if k_descriptor is None else "tma"] = out
    assert torch.equal(outputs["tma"], outputs["pointers"])


def test_causal_mask_is_bottom_right_aligned(device):
    for seqlen_q, seqlen_k, visible_key_counts in ((2, 5, [4, 5]), (5, 2, [0, 0, 0, 1, 2])):
        q, k, v = make_random_qkv(1, seqlen_q, seqlen_k, 1, 1, 16, device=device)
        out, lse = fp.attention(q * 0, k, v, causal=True, return_lse=True)
        assert lse.exp().flatten().tolist() == pytest.approx(visible_key_counts)
        assert not out[0, : visible_key_counts.count(0)].any()


@pytest.mark.parametrize("seqlen_q", [2, 40])
def test_large_negative_score_offset_does_not_change_output(device, small_tiles, seqlen_q):
    q, k, v = make_random_qkv(1, seqlen_q, 70, 1, 1, 16, device=device)
    q, k = q.round(), k.round()
    q[..., 0], k[..., 0] = 400, -1000
    key_mask = torch.arange(70, device=device)[None] >= 35
    actual = fp.attention(q, k, v, causal=True, key_mask=key_mask)
    q[..., 0] = 0
    expected = fp.reference.attention(q, k, v, causal=True, key_mask=key_mask)
    # Near 1e5, the fp32 spacing is 2^-7.
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02)


@pytest.mark.parametrize(("batch_size", "seqlen_q", "seqlen_k"), [(0, 20, 20), (2, 0, 20), (2, 20, 0), (2, 3, 0)])
def test_empty_inputs_give_zero_output_and_gradients(
    device, small_tiles, memory_checks, batch_size, seqlen_q, seqlen_k
):
    fp.attention(*make_random_qkv(1, 1, 1, 1, 1, 16, device=device))  # The fixture requires at least one launch.
    tensors = make_random_qkv(batch_size, seqlen_q, seqlen_k, 2, 1, 16, dtype=torch.float16, device=device)
    q, k, v = (x.requires_grad_() for x in tensors)
    out, lse = fp.attention(q, k, v, alibi_slopes=fp.alibi_slopes(2, device=device), return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.shape) == (q.shape, (batch_size, 2, seqlen_q))
    assert (lse == -math.inf).all()
    assert not any(x.any() for x in (out, q.grad, k.grad, v.grad))


def test_strided_output_gradient_is_supported_and_not_modified(kernels):
    tensors = [x.requires_grad_() for x in make_random_qkv(2, 20, 20, 2, 1, 16)]
    for d_out in (randn(1).expand(2, 20, 2, 16), randn(16, 2, 20, 2).permute(3, 2, 1, 0)):
        original_d_out = d_out.clone()
        actual = torch.autograd.grad(fp.attention(*tensors), tensors, d_out)
        expected = torch.autograd.grad(fp.reference.attention(*tensors), tensors, d_out)
        torch.testing.assert_close(actual, expected)
        assert torch.equal(d_out, original_d_out)


def test_gradient_through_lse_only_matches_reference(device):
    q, k, v = (x.requires_grad_() for x in make_random_qkv(1, 20, 30, 2, 1, 16, device=device))
    actual, expected = (
        torch.autograd.grad(function(q, k, v, return_lse=True)[1].sum(), (q, k))
        for function in (fp.attention, fp.reference.attention)
    )
    torch.testing.assert_close(actual, expected)


def test_results_and_gradients_do_not_depend_on_program_order(kernels, small_tiles):
    seqlen = 5000 if ON_GPU else 70
    tensors = [
        x.requires_grad_() for x in (*make_random_qkv(1, seqlen, seqlen, 2, 1, 16), fp.alibi_slopes(2, device=DEVICE))
    ]
    q, k, v, slopes = tensors

    def run_forward_decode_and_backward():
        out = fp.attention(q, k, v, causal=True, alibi_slopes=slopes)
        decode_out = fp.attention(q[:, -1:], k, v, alibi_slopes=slopes)
        return out, decode_out, *torch.autograd.grad(out, tensors, out.detach())

    assert is_program_order_invariant(run_forward_decode_and_backward)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("magnitude", [1e4, 3e6])
def test_large_scores_give_dominant_keys_value_and_gradient(device, small_tiles, dtype, magnitude):
    assert_one_hot_softmax_is_accurate(device, dtype, magnitude, seqlen=40)


@pytest.mark.parametrize("options", [{}, {"causal": True, "softcap": 30.0}, {"window": (20, 3), "sinks": 1.0}])
def test_shared_key_offset_does_not_reduce_dq_accuracy(kernels, small_tiles, options):
    """q is 0 in the offset's channels, so the scores are unaffected and the exact dq is 0 in those channels."""
    q, k, v = make_random_qkv(1, 64, 64, 1, 1, 16, dtype=torch.float16)
    q[..., :4], k[..., :4] = 0, 200
    if "sinks" in options:
        options = options | {"sinks": torch.ones(1, device=DEVICE)}
    assert_matches_reference("attention", q * 4, k, v, **options)
    if not options:
        (dq,) = torch.autograd.grad(fp.attention(q.requires_grad_(), k, v), q, v)
        assert dq[..., :4].abs().max() < 2**-10 * dq.abs().max()


def test_softcap_above_fp32_range_has_no_effect(device):
    assert_matches_reference("attention", *make_random_qkv(1, 20, 20, 1, 1, 16, device=device), softcap=1e39)


def test_double_backward_raises(device):
    q, k, v = (x.requires_grad_() for x in make_random_qkv(1, 3, 3, 1, 1, 16, device=device))
    (dq,) = torch.autograd.grad(fp.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (dq.square().sum() + q.sum()).backward()


def test_few_queries_use_split_kv(kernels):
    tensors = make_random_qkv(1, 2, 4096, 4, 1, 32)
    options = {"causal": True, "sinks": randn(4), "return_lse": True}
    exact = fp.reference.attention(*(x.double() for x in tensors), **options)
    baseline = fp.reference.attention(*tensors, **options)
    for results in zip(fp.attention(*tensors, **options), baseline, exact, strict=True):
        assert_accurate(*results)
    assert kernels == ["decode_kernel", "merge_kernel"]


@pytest.mark.parametrize("seqlen_q", [1, 20])
def test_out_of_range_key_length_gives_nan_only_for_its_sequence(kernels, memory_checks, seqlen_q):
    q, k, v = make_random_qkv(3, seqlen_q, 30, 1, 1, 16)
    out = fp.attention(q, k, v, key_lengths=torch.tensor([2**32 + 3, 30, -1], device=DEVICE))
    assert out[[0, 2]].isnan().all()
    torch.testing.assert_close(out[1], fp.reference.attention(q, k, v)[1])


@pytest.mark.parametrize("packed", [False, True])
def test_merged_partial_results_match_full_attention(device, packed):
    def attend_and_merge(q, k, v, key_mask, return_lse):
        splits = slice(0, 9), slice(9, 20), slice(20, 30)
        partial_results = [
            fp.attention(q, k[:, split], v[:, split], key_mask=key_mask[:, split], return_lse=True) for split in splits
        ]
        outs, lses = zip(*partial_results, strict=True)
        if not packed:
            return fp.merge_attention(outs, lses)
        per_sequence = [
            fp.merge_attention([out[index] for out in outs], [lse[index] for lse in lses]) for index in range(len(q))
        ]
        return tuple(torch.stack(results) for results in zip(*per_sequence, strict=True))

    key_mask = torch.arange(30, device=device) >= torch.tensor([[12], [30]], device=device)
    tensors = make_random_qkv(2, 5, 30, 3, 1, 24, device=device)
    assert_matches_reference("attention", *tensors, key_mask=key_mask, return_lse=True, implementation=attend_and_merge)


def test_cpu_backend_memory_is_linear_in_seqlen():
    def measure_largest_allocation(seqlen):
        tensors = make_random_qkv(1, seqlen, seqlen, 2, 2, 16, device="cpu")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            fp.attention(*tensors, causal=True, alibi_slopes=fp.alibi_slopes(2))
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert measure_largest_allocation(4096) <= 2 * measure_largest_allocation(1024) < 4096 * 4096


@requires_interpreter
def test_program_order_check_detects_atomic_sums():
    @triton.jit
    def atomic_sum_kernel(terms, total):
        tl.atomic_add(total, tl.load(terms + tl.program_id(0)))

    def compute_sum():
        total = torch.zeros(1)
        atomic_sum_kernel[(3,)](torch.tensor([1, 1e8, -1e8]), total)
        return (total,)

    assert not is_program_order_invariant(compute_sum)
