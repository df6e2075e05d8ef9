"""RoPE scalings: frequencies and amplitudes against their formulas, length dependence, and argument validation."""

import math

import pytest
import torch

import flashpos as fp
from flashpos.schemes.frequency_table import resolve_spec_at_length
from support import DEVICE

UNSCALED_FREQUENCIES = [1.0, 0.1, 0.01, 0.001]
LONG_ROPE = fp.LongRoPE(4, 16, short_factor=[1, 1, 2, 2], long_factor=[1, 2, 4, 8])


def make_rope(scaling, head_dim=8, base=10_000.0):
    return fp.Rope(head_dim, pairing="half", base=base, scaling=scaling)


def make_random_input(length):
    return torch.randn(1, length, 1, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)


@pytest.mark.parametrize(
    ("scaling", "expected_frequencies", "expected_amplitude"),
    [
        (None, UNSCALED_FREQUENCIES, 1),
        (fp.Linear(4), [0.25, 0.025, 0.0025, 0.00025], 1),
        (fp.NTKAware(8), [1, 0.1 / 2, 0.01 / 4, 0.001 / 8], 1),
        (fp.DynamicNTK(2, 16), UNSCALED_FREQUENCIES, 1),
        # The correction range runs from pair 1 to pair 3, so pair 2 is halfway.
        (fp.YaRN(4, 4096), [1, 0.1, 0.01 * (1 + 1 / 4) / 2, 0.001 / 4], 0.1 * math.log(4) + 1),
        (fp.YaRN(4, 4096, beta_fast=1, beta_slow=1, attention_factor=1.5), [1, 0.1, 0.01, 0.001 / 4], 1.5),
        (fp.YaRN(4, 4096, beta_fast=1, beta_slow=1, truncate=False), [1, 0.1, 0.01, 0.001 / 4], 1.1386294361),
        (LONG_ROPE, [1, 0.1, 0.005, 0.0005], math.sqrt(1.5)),
        # Pair 2 makes 1000 · 0.01 / 2π = 1.5915 revolutions, which is 0.19718 of the way from 1 to 4.
        (fp.Llama3(8, 1000), [1, 0.1, 0.01 * (0.1971831436 + 0.8028168564 / 8), 0.001 / 8], 1),
        (fp.Llama3(8, 1000, low_freq_factor=1, high_freq_factor=1), [1, 0.1, 0.01, 0.001 / 8], 1),
        (fp.Proportional(0.5), [1, 0.1, 0, 0], 1),
        (fp.Proportional(0.5, factor=2), [0.5, 0.05, 0, 0], 1),
        (fp.Frequencies(torch.tensor([3, 0, -0.5, 7]), attention_factor=2), [3, 0, -0.5, 7], 2),
    ],
)
def test_frequencies_and_amplitude_match_the_formula(scaling, expected_frequencies, expected_amplitude):
    rope = make_rope(scaling)
    assert rope.frequencies().dtype == torch.float64
    assert rope.frequencies().tolist() == pytest.approx(expected_frequencies, rel=1e-9, abs=0)
    assert rope.amplitude == pytest.approx(expected_amplitude, rel=1e-9)
    assert fp.Rope.from_spec(rope.spec) == rope


def test_yarn_correction_range_without_truncation():
    scaling = fp.YaRN(32, 4096, truncate=False)
    assert scaling.compute_correction_range(64, 150_000) == pytest.approx((8.09278, 17.39802), abs=1e-5)
    assert fp.YaRN(32, 4096).compute_correction_range(64, 150_000) == (8, 18)
    rope = make_rope(scaling, 64, 150_000)
    assert rope.amplitude == pytest.approx(1.346574, abs=1e-6)
    frequency_ratios = rope.frequencies() / make_rope(None, 64, 150_000).frequencies()
    weight = (12 - 8.09278) / (17.39802 - 8.09278)
    assert frequency_ratios[[8, 12, 18]].tolist() == pytest.approx([1, 1 - weight + weight / 32, 1 / 32], rel=1e-5)


def test_dynamic_ntk_resolves_to_the_frequencies_for_a_length():
    rope = make_rope(fp.DynamicNTK(2, 16))
    assert rope.at_length(16) == make_rope(None)
    # 2 · 72 / 16 − 2 + 1 = 8
    assert rope.at_length(72).frequencies().tolist() == pytest.approx([1, 0.05, 0.0025, 0.000125], rel=1e-12)
    assert not rope.at_length(72).depends_on_length


def test_longrope_uses_long_factor_above_the_trained_length_with_the_same_amplitude():
    rope = make_rope(LONG_ROPE)
    assert rope.at_length(16).frequencies().tolist() == pytest.approx([1, 0.1, 0.005, 0.0005], rel=1e-12)
    assert rope.at_length(17).frequencies().tolist() == pytest.approx([1, 0.05, 0.0025, 0.000125], rel=1e-12)
    assert rope.at_length(16).amplitude == rope.at_length(17).amplitude == rope.amplitude


@pytest.mark.parametrize("scaling", [None, fp.YaRN(4, 16), fp.DynamicNTK(2, 16), LONG_ROPE])
@pytest.mark.parametrize("length", [0, 16, 17])
def test_resolving_a_spec_matches_at_length(scaling, length):
    rope = fp.Rope(16, pairing="interleaved", base=500, rotary_dim=8, scaling=scaling, sections=(2, 1, 1), cycled=True)
    assert resolve_spec_at_length(rope.spec, length) == rope.at_length(length).spec


def test_at_length_returns_self_for_a_length_independent_scaling():
    rope = make_rope(fp.YaRN(4, 4096))
    assert rope.at_length(10**6) is rope


def test_dynamic_ntk_is_stateless(kernels):
    rope, q = make_rope(fp.DynamicNTK(2, 16)), make_random_input(64)
    before_longer_call, longer_call, after_longer_call = (
        fp.apply_rope(q[:, :length], None, rope)[0] for length in (32, 64, 32)
    )
    assert torch.equal(before_longer_call, after_longer_call)
    assert not torch.allclose(before_longer_call, longer_call[:, :32], atol=1e-2)
    torch.testing.assert_close(
        before_longer_call, fp.reference.apply_rope(q[:, :32], None, make_rope(fp.NTKAware(3)))[0]
    )


def test_dynamic_ntk_is_unscaled_below_the_trained_length(kernels):
    q = make_random_input(512)
    scaled, unscaled = (fp.apply_rope(q, None, make_rope(scaling))[0] for scaling in (fp.DynamicNTK(2, 2048), None))
    assert torch.equal(scaled, unscaled)


@pytest.mark.parametrize("scaling", [fp.DynamicNTK(2, 16), LONG_ROPE])
def test_cached_attention_rejects_a_length_dependent_scaling(scaling):
    x, cache = make_random_input(17), fp.KVCache(1, 32, 1, 8, dtype=torch.float32, device=DEVICE)
    with pytest.raises(ValueError, match="at_length"):
        for chunk in x.split(16, dim=1):
            fp.cached_attention(chunk, chunk, chunk, cache, rope=make_rope(scaling))


@pytest.mark.parametrize(
    "scaling",
    [
        fp.Linear(4),
        fp.NTKAware(8),
        fp.DynamicNTK(2, 16),
        fp.YaRN(4, 4096),
        LONG_ROPE,
        fp.Llama3(8, 1000),
        fp.Proportional(0.5),
        fp.Frequencies([3, 0, -0.5, 7]),
    ],
    ids=lambda scaling: type(scaling).__name__,
)
def test_kernel_scores_depend_only_on_relative_position(kernels, scaling):
    rope, x = make_rope(scaling).at_length(10**6), make_random_input(5).requires_grad_()

    def compute_scores_and_gradient(apply_rope, offset):
        q, k = apply_rope(x, x.flip(-1), rope, offset)
        scores = q[0, :, 0] @ k[0, :, 0].T
        return scores, torch.autograd.grad(scores.tril().sum(), x)[0]

    torch.testing.assert_close(
        compute_scores_and_gradient(fp.apply_rope, 900_000), compute_scores_and_gradient(fp.reference.apply_rope, 0)
    )


@pytest.mark.parametrize(
    ("construct", "error_type", "message"),
    [
        (lambda: fp.Linear(0), ValueError, "factor must be above 0"),
        (lambda: fp.NTKAware(-2), ValueError, "factor must be above 0"),
        (lambda: fp.Linear(math.nan), ValueError, "factor must be finite"),
        (lambda: fp.Linear("2"), TypeError, "factor must be a number"),
        (lambda: fp.DynamicNTK(2, 0), ValueError, "trained_length"),
        (lambda: fp.YaRN(2, 16, beta_fast=1, beta_slow=2), ValueError, "beta_fast"),
        (lambda: fp.YaRN(2, 16, attention_factor=0), ValueError, "attention_factor"),
        (lambda: make_rope(fp.YaRN(2, 16), base=1), ValueError, "base"),
        (lambda: fp.Llama3(2, 16, low_freq_factor=5), ValueError, "high_freq_factor"),
        (lambda: fp.LongRoPE(2, 16, short_factor=[1, 0], long_factor=[1, 1]), ValueError, r"short_factor\[1\]"),
        (lambda: make_rope(LONG_ROPE, head_dim=16), ValueError, "short_factor must have one entry for each of the 8"),
        (lambda: fp.Proportional(1.5), ValueError, "fraction"),
        (lambda: make_rope(fp.Frequencies([1, 2, 3])), ValueError, "radians must have one entry"),
        (lambda: fp.Frequencies(torch.ones(4, requires_grad=True)), ValueError, "requires gradients"),
        (lambda: make_rope({"type": "linear", "factor": 2}), TypeError, "scaling must be"),
    ],
)
def test_invalid_arguments_are_rejected(construct, error_type, message):
    with pytest.raises(error_type, match=message):
        construct()


@pytest.mark.parametrize("value", [1e39, 1e-39, 1e308, 10**400], ids=["1e39", "1e-39", "1e308", "10^400"])
def test_error_names_the_parameter_outside_the_fp32_range(value):
    divisors = {"short_factor": [1.0], "long_factor": [1.0]}
    for name, construct in (
        ("factor", lambda: fp.Linear(value)),
        ("factor", lambda: fp.NTKAware(value)),
        ("factor", lambda: fp.DynamicNTK(value, 8)),
        ("factor", lambda: fp.Llama3(value, 8)),
        ("factor", lambda: fp.Proportional(0.5, factor=value)),
        ("beta_slow", lambda: fp.YaRN(2, 8, beta_slow=value)),
        ("attention_factor", lambda: fp.YaRN(2, 8, attention_factor=value)),
        ("attention_factor", lambda: fp.LongRoPE(2, 8, **divisors, attention_factor=value)),
        ("attention_factor", lambda: fp.Frequencies([1.0], attention_factor=value)),
        ("long_factor", lambda: fp.LongRoPE(2, 8, **divisors | {"long_factor": [value]})),
        ("base", lambda: fp.Rope(4, pairing="half", base=value)),
    ):
        with pytest.raises(ValueError, match=f"^{name}.*for fp32"):
            construct()


@pytest.mark.parametrize("base", [1e-36, 1e36])
@pytest.mark.parametrize("factor", [1e-36, 1e36])
def test_frequencies_are_finite_at_the_limits_of_the_fp32_range(base, factor):
    for scaling in (fp.Linear(factor), fp.NTKAware(factor), fp.Llama3(factor, 2**62 - 1)):
        frequencies = fp.Rope(4, pairing="half", base=base, scaling=scaling).frequencies()
        assert frequencies.isfinite().all() and (frequencies > 0).all()
