"""Attention over packed (variable-length) batches."""

import itertools
import math
from random import Random

import pytest
import torch

import flashpos as fp
from cases import sample_attention_options, sample_key_mask
from support import DEVICE, DTYPES, assert_matches_reference, get_round_seeds, make_random_qkv, randomize_strides


def make_cu_seqlens(seqlens, device=DEVICE, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(seqlens)], dtype=dtype, device=device)


def assert_random_call_matches_reference(device, seed):
    """Draw lengths, strides and options from `seed`, and check the results and gradients."""
    random = Random(1000 + seed)
    num_sequences = random.randint(1, 4)
    num_heads, num_kv_heads = random.choice([(1, 1), (2, 1)])
    seqlens_q = [random.choice([0, 1, 9, 32, 70]) for _ in range(num_sequences)]
    seqlens_q[0] += 3
    seqlens_k = random.choice([seqlens_q, [random.choice([0, 5, 33, 80]) for _ in range(num_sequences)]])
    cu_seqlens_q = make_cu_seqlens(seqlens_q, device, random.choice([torch.int32, torch.int64]))
    cu_seqlens_k = cu_seqlens_q if seqlens_k is seqlens_q else make_cu_seqlens(seqlens_k, device)
    num_padding_tokens = random.choice([0, 7])
    total_q, total_k = sum(seqlens_q) + num_padding_tokens, sum(seqlens_k) + num_padding_tokens
    head_dim, value_dim = random.choice([(16, 16), (48, 32)])
    dtype = random.choice(DTYPES)
    tensors = make_random_qkv(
        None, total_q, total_k, num_heads, num_kv_heads, head_dim, value_dim, dtype=dtype, device=device
    )
    options = {
        "causal": random.random() < 0.5,
        **sample_attention_options(random, num_sequences, num_heads, head_dim, device),
    }
    if random.random() < 0.3:
        options["key_mask"] = sample_key_mask(random, (total_k,), device)
    if "rope" in options and all(seqlen_q <= seqlen_k for seqlen_q, seqlen_k in zip(seqlens_q, seqlens_k, strict=True)):
        options["positions"] = random.choice([77, torch.randint(0, 10**6, (total_k,), device=device)])
    strided_tensors = [randomize_strides(x, random) for x in tensors]
    assert_matches_reference("packed_attention", *strided_tensors, cu_seqlens_q, cu_seqlens_k, **options)


@pytest.mark.parametrize("seed", get_round_seeds(12))
def test_random_calls_match_reference(device, small_tiles, memory_checks, seed):
    assert_random_call_matches_reference(device, seed)


def test_random_calls_match_reference_on_sm90_kernel(sm90_inputs, small_tiles, memory_checks):
    for seed in get_round_seeds(6):
        assert_random_call_matches_reference(DEVICE, seed)


@pytest.mark.parametrize("positions", [None, 5, "three axes"])
def test_empty_sequences_and_per_sequence_positions_match_reference(device, positions):
    rope = fp.Rope(16, pairing="half", sections=(4, 2, 2))
    positions = torch.randint(0, 99, (3, 1, 8), device=device) if positions == "three axes" else positions
    cu_seqlens = make_cu_seqlens([0, 1, 0, 1], device), make_cu_seqlens([0, 3, 0, 5], device)
    options = {"causal": True, "rope": rope, "positions": positions, "alibi_slopes": fp.alibi_slopes(9, device=device)}
    assert_matches_reference(
        "packed_attention", *make_random_qkv(None, 2, 8, 9, 3, 16, device=device), *cu_seqlens, **options
    )


def test_nan_does_not_propagate_between_sequences(kernels):
    """Use fp16, so that tiles are loaded by TMA, which reads past the end of a sequence."""
    tensors = make_random_qkv(None, 200, 200, 1, 1, 16, dtype=torch.float16)
    cu_seqlens = make_cu_seqlens([150, 50])
    for x in tensors:
        x[150:] = math.nan
        x.requires_grad_()
    out = fp.packed_attention(*tensors, cu_seqlens, cu_seqlens)
    out.backward(out.detach())
    assert all(x[:150].isfinite().all() for x in (out, *(x.grad for x in tensors)))


@pytest.mark.parametrize(
    "offsets", [[0, 30, 10, 40], [0, 10, 20, 4000], [5, 10, 20, 40], [0, -7, 20, 40], [0, 2**32 + 10, 20, 40]]
)
@pytest.mark.parametrize("parameter", ["cu_seqlens_q", "cu_seqlens_k"])
def test_invalid_cu_seqlens_give_nan_without_out_of_bounds_access(
    kernels, small_tiles, memory_checks, monkeypatch, offsets, parameter
):
    invalid, valid = torch.tensor(offsets, device=DEVICE), make_cu_seqlens([10, 10, 20])
    cu_seqlens = (invalid, valid) if parameter == "cu_seqlens_q" else (valid, invalid)
    tensors = [x.requires_grad_() for x in make_random_qkv(None, 40, 40, 1, 1, 16)]
    options = {"rope": fp.Rope(16, pairing="half"), "alibi_slopes": torch.ones(3, 1, device=DEVICE, requires_grad=True)}
    out = fp.packed_attention(*tensors, *cu_seqlens, **options)
    out.sum().backward()
    assert all(x.isnan().all() for x in (out, *(x.grad for x in tensors)))
    # The CPU backend can read the offsets, so it raises instead.
    monkeypatch.delenv("FLASHPOS_BACKEND")
    with pytest.raises(ValueError, match=parameter):
        fp.packed_attention(*(x.cpu() for x in (*tensors, *cu_seqlens)))


def test_query_without_aligned_key_position_is_nan(device):
    cu_seqlens = make_cu_seqlens([3, 2], device), make_cu_seqlens([2, 3], device)
    tensors = make_random_qkv(None, 5, 5, 1, 1, 16, device=device)
    out = fp.packed_attention(*tensors, *cu_seqlens, rope=fp.Rope(16, pairing="half"), positions=4)
    assert out.isnan().all(-1).flatten().tolist() == [True, False, False, False, False]
