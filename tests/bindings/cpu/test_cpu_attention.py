"""The CPU backend against the reference: chunks, ALiBi pruning, PyTorch's fused kernel and NaN propagation."""

import math
import threading
from random import Random
from unittest.mock import patch

import pytest
import torch

import flashpos as fp
from flashpos.cpu import attention, chunks
from support import assert_matches_reference, get_round_seeds, make_random_qkv

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_MAX_SCORES_PER_CHUNK", 4096)
    monkeypatch.setattr(chunks, "_MIN_QUERIES_PER_CHUNK", 16)
    monkeypatch.setattr(attention, "_MIN_QUERIES_FOR_FLASH", 16)


@pytest.mark.parametrize("seed", get_round_seeds(60))
def test_random_calls_match_the_reference(seed):
    random = Random(seed)
    key_count, kv_heads = random.randint(1, 200), random.randint(1, 3)
    query_count, heads = random.choice([key_count, random.randint(1, 200)]), kv_heads * random.randint(1, 3)
    sizes = 2, query_count, key_count, heads, kv_heads, 16, random.choice([16, 8])
    q, k, v = make_random_qkv(*sizes, dtype=random.choice(DTYPES), device="cpu")
    choices = {
        "window": (random.randint(0, 210), random.choice([None, 0, 30])),
        "softcap": 2.0,
        "scale": random.choice([0.1, -0.1]),
        "alibi_slopes": torch.rand(random.choice([(heads,), (2, heads)])) * 2,
        "sinks": torch.randn(heads),
        "key_mask": torch.rand(2, key_count) > 0.3,
        "key_lengths": torch.randint(key_count + 1, (2,)),
    }
    options = {name: value for name, value in choices.items() if random.random() < 0.35}
    assert_matches_reference("attention", q, k, v, causal=random.random() < 0.6, return_lse=True, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_plain_calls_use_the_fused_kernel(dtype, causal):
    with patch.object(attention, "run_cpu_flash_attention", wraps=attention.run_cpu_flash_attention) as run_flash:
        tensors = make_random_qkv(2, 90, 90, 4, 2, 16, dtype=dtype, device="cpu")
        assert_matches_reference("attention", *tensors, causal=causal, return_lse=True)
    assert run_flash.call_count == 1


def count_scores(*tensors, **options):
    with patch.object(attention, "_compute_scores", wraps=attention._compute_scores) as compute_scores:
        fp.attention(*tensors, **options)
    return sum(len(call.args[1].queries) * len(call.args[1].keys) for call in compute_scores.call_args_list)


def test_alibi_prunes_distant_keys_but_not_a_dominant_one():
    q, k, v = make_random_qkv(1, 600, 600, 1, 1, 16, device="cpu")
    options = {"causal": True, "alibi_slopes": torch.ones(1)}
    assert 3 * count_scores(q, k, v, **options) < count_scores(q, k, v, skip_tiles=False, **options)
    # Key 5 gets a score of 650 with the last query, which exceeds its ALiBi penalty of 594.
    k[0, 5, 0] = q[0, -1, 0] * 4 * 650 / q[0, -1, 0].square().sum()
    torch.testing.assert_close(fp.attention(q, k, v, **options)[0, -1], v[0, 5])


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("tensor_index", range(3), ids=["q", "k", "v"])
@pytest.mark.parametrize("slopes", [None, torch.ones(1)], ids=["plain", "ALiBi"])
def test_non_finite_input_propagates_to_the_same_rows_as_in_the_reference(slopes, tensor_index, value):
    tensors = make_random_qkv(1, 300, 300, 1, 1, 16, device="cpu")
    tensors[tensor_index][0, 3] = value
    actual = fp.attention(*tensors, causal=True, alibi_slopes=slopes)
    expected = fp.reference.attention(*tensors, causal=True, alibi_slopes=slopes)
    assert not expected.isfinite().all()
    assert torch.equal(actual.isfinite(), expected.isfinite())


def test_a_concurrent_call_leaves_this_threads_autocast_state_unchanged(monkeypatch):
    tensors, compute_scores = make_random_qkv(1, 4, 4, 1, 1, 16, device="cpu"), attention._compute_scores

    def compute_scores_during_another_call(*arguments):
        monkeypatch.setattr(attention, "_compute_scores", compute_scores)
        thread = threading.Thread(target=fp.attention, args=tensors)
        thread.start()
        thread.join()
        return compute_scores(*arguments)

    monkeypatch.setattr(attention, "_compute_scores", compute_scores_during_another_call)
    with torch.autocast("cpu", torch.bfloat16):
        fp.attention(*tensors)
        assert torch.is_autocast_enabled("cpu")
