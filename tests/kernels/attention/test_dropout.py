"""Dropout. The kernels and the reference derive the same mask from torch's seed, so their results are comparable."""

import pytest
import torch
import torch._functorch.config
from torch.utils.checkpoint import checkpoint

import flashpos as fp
from flashpos import compat, reference
from flashpos.schemes.dropout import compute_dropout_mask, sample_dropout_seed
from support import make_random_qkv, randn


def compute_output_and_gradients(function, inputs, **options):
    """Call `function` with a fixed seed, and return its output and the gradients of all inputs that require one."""
    torch.manual_seed(3)
    leaves = [x for x in (*inputs, *options.values()) if isinstance(x, torch.Tensor) and x.requires_grad]
    out = function(*inputs, **options)
    return out, torch.autograd.grad(out.sin().sum(), leaves)


@pytest.mark.parametrize("case", ["alibi", "one query", "packed"])
def test_output_and_gradients_match_reference(device, small_tiles, monkeypatch, case):
    monkeypatch.setattr("flashpos.cpu.chunks._MAX_SCORES_PER_CHUNK", 1)
    monkeypatch.setattr("flashpos.cpu.chunks._MIN_QUERIES_PER_CHUNK", 16)
    inputs = [
        x.requires_grad_() for x in make_random_qkv(2, 1 if case == "one query" else 40, 50, 2, 1, 16, device=device)
    ]
    function_name = "packed_attention" if case == "packed" else "attention"
    options = {"causal": True, "sinks": randn(2, device=device).requires_grad_()}
    if case == "alibi":
        options["alibi_slopes"] = fp.alibi_slopes(2, device=device).requires_grad_()
    elif case == "packed":
        cu_seqlens = [torch.tensor(offsets, dtype=torch.int32, device=device) for offsets in ([0, 7, 40], [0, 9, 50])]
        inputs = [*(x[0] for x in inputs), *cu_seqlens]
        options = {"window": (12, 3), "softcap": 3.0, "rope": fp.Rope(16, pairing="half")}
    actual = compute_output_and_gradients(getattr(fp, function_name), inputs, dropout=0.3, **options)
    expected = compute_output_and_gradients(getattr(reference, function_name), inputs, dropout=0.3, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)
    out_without_dropout = getattr(reference, function_name)(*inputs, **options)
    assert (expected[0] - out_without_dropout).abs().max() > 0.05


def test_mask_has_expected_rate_and_no_autocorrelation():
    keep_mask = compute_dropout_mask(
        sample_dropout_seed(torch.device("cpu")), 0.25, range(4), range(4), range(128), range(256)
    )
    centered = keep_mask.float() - 0.75
    # Allow 5 standard errors. Bernoulli(0.75) has standard deviation 0.433 and variance 0.1875.
    tolerance = 5 / centered.numel() ** 0.5
    assert centered.mean().abs() < tolerance * 0.433
    for axis in range(4):
        assert (centered * centered.roll(1, axis)).mean().abs() < tolerance * 0.1875


def test_mask_is_reproducible_under_checkpoint_and_compile_and_preserves_mean():
    def attend(*inputs):
        return fp.attention(*inputs, dropout=0.5)

    q, k, v = inputs = [x.requires_grad_() for x in make_random_qkv(1, 8, 512, 2, 2, 16)]
    expected = compute_output_and_gradients(attend, inputs)
    assert not torch.equal(attend(*inputs), expected[0])
    for variant in (
        lambda *inputs: checkpoint(attend, *inputs, use_reentrant=False),
        lambda *inputs: compat.flash_attn_func(*inputs, 0.5),
        torch.compile(attend, fullgraph=True, backend="aot_eager"),
    ):
        torch.testing.assert_close(compute_output_and_gradients(variant, inputs), expected)
    assert abs(attend(q * 0, k, v * 0 + 1).mean() - 1) < 0.05


def test_module_applies_dropout_and_consumes_rng_only_in_training():
    layer, x = fp.nn.Attention(16, 2, dropout=0.5), torch.randn(1, 6, 16)
    assert not torch.equal(layer(x), layer(x))
    rng_state = torch.get_rng_state()
    assert torch.equal(layer.eval()(x), layer(x))
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("rate", [-0.1, 1, float("nan")])
def test_out_of_range_rate_is_rejected(rate):
    with pytest.raises(ValueError, match="dropout"):
        fp.attention(*make_random_qkv(1, 2, 2, 1, 1, 16), dropout=rate)


def attend_twice(q, k, first_v, second_v):
    return fp.attention(q, k, first_v, dropout=0.5), fp.attention(q, k, second_v, dropout=0.5)


def assert_backward_uses_forward_mask(attend):
    """Use v = identity: the output is then the probability matrix after dropout, and dv its transpose times d_out."""
    q, k, d_out = randn(3, 1, 32, 2, 32)
    values = [torch.eye(32).to(q)[None, :, None].repeat(1, 1, 2, 1).requires_grad_() for _ in range(2)]
    torch.manual_seed(5)
    outputs, later_outputs = attend(q, k, *values), attend(q, k, *values)
    assert not torch.equal(*outputs) and not torch.equal(outputs[0], later_outputs[0])
    for probs, dv in zip(outputs, torch.autograd.grad(outputs, values, (d_out, d_out)), strict=True):
        assert 0.4 < (probs == 0).float().mean() < 0.6
        torch.testing.assert_close(dv, torch.einsum("bihj,bihd->bjhd", probs, d_out))
    torch.manual_seed(5)
    assert torch.equal(attend(q, k, *values)[0], outputs[0])


@pytest.mark.parametrize(
    ("backend", "memory_budget", "checkpointing"),
    [
        *(
            ("aot_eager_decomp_partition", memory_budget, checkpointing)
            for memory_budget in (1.0, 0.5, 0.0)
            for checkpointing in (None, "inside", "outside")
        ),
        ("inductor", 0.5, None),
        ("inductor", 0.0, None),
    ],
)
def test_compiled_backward_uses_forward_mask(backend, memory_budget, checkpointing):
    def add_checkpoint(function):
        return lambda *inputs: checkpoint(function, *inputs, use_reentrant=False)

    function = add_checkpoint(attend_twice) if checkpointing == "inside" else attend_twice
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    with torch._functorch.config.patch(activation_memory_budget=memory_budget):
        assert_backward_uses_forward_mask(add_checkpoint(compiled) if checkpointing == "outside" else compiled)


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs a newer torch")
@pytest.mark.parametrize("memory_budget", [0.5, 0.0])
def test_compiled_backward_uses_forward_mask_under_region_memory_budget(memory_budget):
    def attend(*inputs):
        with torch.autograd.graph.region_activation_memory_budget(memory_budget):
            return attend_twice(*inputs)

    assert_backward_uses_forward_mask(torch.compile(attend, backend="aot_eager_decomp_partition", fullgraph=True))
