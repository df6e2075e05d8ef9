"""The reference implementations against scalar loops over the textbook definitions."""

import itertools
import math

import pytest
import torch

import flashpos as fp
from flashpos import reference


@pytest.mark.parametrize("pairing", ["interleaved", "half"])
def test_rope_rotates_each_pair_by_position_times_frequency(pairing):
    x = torch.randn(1, 3, 1, 10, dtype=torch.float64)
    expected = x.clone()
    for token, pair in itertools.product(range(3), range(4)):
        first, second = (2 * pair, 2 * pair + 1) if pairing == "interleaved" else (pair, pair + 4)
        angle = (token + 7) * 500.0 ** (-2 * pair / 8)
        x1, x2 = x[0, token, 0, first].item(), x[0, token, 0, second].item()
        expected[0, token, 0, first] = x1 * math.cos(angle) - x2 * math.sin(angle)
        expected[0, token, 0, second] = x1 * math.sin(angle) + x2 * math.cos(angle)
    rope = fp.Rope(10, pairing=pairing, base=500.0, rotary_dim=8)
    torch.testing.assert_close(reference.apply_rope(x, None, rope, 7)[0], expected, rtol=0, atol=1e-14)


def test_alibi_bias_is_minus_slope_times_distance():
    expected = [[[-(2 ** (-8 * head / 4)) * abs(i - j) for j in range(5)] for i in range(5)] for head in range(1, 5)]
    assert reference.alibi_bias(4, 5).tolist() == expected


def test_slopes_of_non_power_of_two_head_counts_include_alternate_slopes_of_the_next_power():
    assert (-fp.alibi_slopes(12).log2()).tolist() == pytest.approx([*range(1, 9), 0.5, 1.5, 2.5, 3.5])
    assert fp.alibi_slopes(2, max_bias=4).tolist() == [0.25, 0.0625]
    assert fp.alibi_slopes(1).dtype == torch.float32


@pytest.mark.parametrize(("query_count", "key_count"), [(2, 5), (5, 2), (4, 4)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("use_options", [False, True])
def test_attention_is_the_softmax_of_its_scores(query_count, key_count, causal, use_options):
    shapes = (query_count, 4, 3), (key_count, 2, 3), (key_count, 2, 2)
    q, k, v = (torch.randn(1, *shape, dtype=torch.float64) for shape in shapes)
    key_mask, sinks = [j != 1 for j in range(key_count)], [0.5, -1.0, 2.0, 0.0]
    options = {"window": (2, 1), "softcap": 1.5, "sinks": torch.tensor(sinks), "key_mask": torch.tensor([key_mask])}
    out, lse = reference.attention(
        q, k, v, causal=causal, alibi_slopes=fp.alibi_slopes(4), return_lse=True, **options if use_options else {}
    )
    for i, head in itertools.product(range(query_count), range(4)):
        query_position, kv_head, slope = i + key_count - query_count, head // 2, 2 ** (-8 * (head + 1) / 4)
        weights = {}
        for j in range(key_count):
            if causal and j > query_position:
                continue
            if use_options and not (key_mask[j] and query_position - 2 <= j <= query_position + 1):
                continue
            score = math.sumprod(q[0, i, head].tolist(), k[0, j, kv_head].tolist()) / 3**0.5
            score = 1.5 * math.tanh(score / 1.5) if use_options else score
            weights[j] = math.exp(score - slope * abs(query_position - j))
        row_sum = sum(weights.values()) + (math.exp(sinks[head]) if use_options else 0)
        expected = [
            sum(weight / row_sum * v[0, j, kv_head, channel].item() for j, weight in weights.items())
            for channel in range(2)
        ]
        assert out[0, i, head].tolist() == pytest.approx(expected, abs=1e-12)
        assert lse[0, head, i].item() == pytest.approx(math.log(row_sum) if row_sum else -math.inf, abs=1e-12)


def test_sinusoidal_has_sin_in_even_channels_and_cos_in_odd():
    expected = [
        [(math.sin, math.cos)[channel % 2](position * 100.0 ** (-2 * (channel // 2) / 5)) for channel in range(5)]
        for position in range(4)
    ]
    table = reference.sinusoidal(4, 5, base=100.0, dtype=torch.float64)
    torch.testing.assert_close(table, torch.tensor(expected, dtype=torch.float64), rtol=0, atol=1e-14)


def test_mrope_axes_are_contiguous_or_interleaved():
    assert fp.Rope(16, pairing="half", sections=(4, 2, 2)).axes() == [0, 0, 0, 0, 1, 1, 2, 2]
    assert fp.Rope(16, pairing="half", sections=(4, 2, 2), cycled=True).axes() == [0, 1, 2, 0, 1, 2, 0, 0]
