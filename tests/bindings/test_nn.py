"""`flashpos.nn`: the modules match the reference, also after casts, meta initialization, copies and pickling."""

import copy
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flashpos as fp
from support import DEVICE

DIM, HEADS, KV_HEADS, HEAD_DIM = 24, 6, 2, 16
ROPE = fp.Rope(HEAD_DIM, pairing="interleaved", scaling=fp.YaRN(4, 64))
SCHEMES = {"neither": {}, "rope": {"rope": ROPE}, "alibi": {"alibi": True}, "both": {"rope": ROPE, "alibi": True}}
LARGE_POSITION = 1_000_003  # At this position, an angle in fp32 or less exceeds the tolerance.


def make_attention(scheme="both", device=DEVICE, **options):
    sizes = {"kv_heads": KV_HEADS, "head_dim": HEAD_DIM, "causal": True}
    return fp.nn.Attention(DIM, HEADS, **sizes | SCHEMES[scheme] | options, device=device)


def run_reference_attention(module, x, scheme="both", **options):
    q, k, v = (
        torch.nn.functional.linear(x, projection.weight, projection.bias).unflatten(-1, (-1, HEAD_DIM))
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    slopes = fp.alibi_slopes(HEADS, device=x.device) if "alibi" in SCHEMES[scheme] else None
    options = {"causal": True, "rope": SCHEMES[scheme].get("rope"), "alibi_slopes": slopes} | options
    return module.o_proj(fp.reference.attention(q, k, v, **options).flatten(2))


def compute_sinusoidal_table(length, positions=None):
    return fp.reference.sinusoidal(length, DIM, positions=positions, device=DEVICE)


# By name: a module factory, and the reference implementation of its forward pass.
MODULES = {
    "attention": (make_attention, run_reference_attention),
    "sinusoidal": (
        lambda device: fp.nn.SinusoidalEmbedding(DIM),
        lambda module, x, positions: (x + compute_sinusoidal_table(x.shape[1], positions)).to(x.dtype),
    ),
    "learned": (
        lambda device: fp.nn.LearnedEmbedding(40, DIM, device=device),
        lambda module, x, positions: x + module.weight[positions : positions + x.shape[1]],
    ),
}
parametrize_modules = pytest.mark.parametrize(
    ("name", "offset"), [("attention", LARGE_POSITION), ("sinusoidal", LARGE_POSITION), ("learned", 3)]
)


def make_input(length=9, batch=2, **options):
    return torch.randn(batch, length, DIM, device=DEVICE, **options)


def assert_outputs_and_gradients_close(actual, expected, module, x):
    torch.testing.assert_close(actual, expected)
    grad_out, leaves = torch.randn_like(actual), [x, *module.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, grad_out) for out in (actual, expected)))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_attention_matches_the_reference(kernels, scheme):
    module, x = make_attention(scheme, bias=True), make_input(batch=1, requires_grad=True)
    assert_outputs_and_gradients_close(module(x), run_reference_attention(module, x, scheme), module, x)


def test_sinusoidal_embedding_matches_the_reference_and_does_not_modify_its_input(kernels):
    module, x = fp.nn.SinusoidalEmbedding(DIM), make_input(3, requires_grad=True)
    positions, original_x = torch.tensor([[0, 1, 2], [LARGE_POSITION, 8, 9]], device=DEVICE), x.detach().clone()
    assert_outputs_and_gradients_close(module(x, positions), x + compute_sinusoidal_table(3, positions), module, x)
    assert torch.equal(x, original_x)


def test_call_options_override_module_options():
    module_options = {"scale": 0.4, "softcap": 2.0, "window": (3, 0)}
    module, x = make_attention(**module_options), make_input()
    torch.testing.assert_close(module(x), run_reference_attention(module, x, **module_options))
    key_mask = torch.arange(9, device=DEVICE) >= torch.tensor([[0], [4]], device=DEVICE)
    call_options = {"causal": False, "window": None, "key_mask": key_mask, "sinks": torch.randn(HEADS, device=DEVICE)}
    out, lse = module(x, return_lse=True, **call_options)
    torch.testing.assert_close(out, run_reference_attention(module, x, **module_options | call_options))
    assert lse.shape == (2, HEADS, 9)


def test_attention_uses_custom_slopes_and_a_reassigned_rope():
    slopes = fp.alibi_slopes(HEADS, max_bias=3.0, device=DEVICE)
    module, x = make_attention(alibi=slopes), make_input()
    module.rope = fp.Rope(HEAD_DIM, pairing="half", scaling=fp.Linear(2))
    torch.testing.assert_close(module(x), run_reference_attention(module, x, alibi_slopes=slopes, rope=module.rope))


@torch.no_grad()
def test_cached_decode_matches_a_full_forward_pass(kernels):
    module, x = make_attention(), make_input(6, batch=1)
    cache = fp.KVCache(1, 8, KV_HEADS, HEAD_DIM, dtype=torch.float32, device=DEVICE)
    step_outputs = [module(chunk, cache=cache) for chunk in x.split([4, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(step_outputs, dim=1), run_reference_attention(module, x))


def test_learned_embedding_supports_per_sequence_positions_and_gradients():
    module, x = fp.nn.LearnedEmbedding(10, DIM, device=DEVICE), make_input(3, requires_grad=True)
    positions = torch.tensor([[0, 1, 2], [9, 2, 2]], device=DEVICE)
    assert_outputs_and_gradients_close(module(x, positions.to(torch.uint8)), x + module.weight[positions], module, x)
    torch.testing.assert_close(module(x), x + module.weight[:3])


@pytest.mark.parametrize("positions", [8, -1, torch.tensor([0, 1, 10]), torch.tensor([-1, 0, 1])])
def test_learned_embedding_rejects_an_out_of_range_host_position(positions):
    with pytest.raises(ValueError, match="positions must be"):
        fp.nn.LearnedEmbedding(10, DIM)(torch.zeros(1, 3, DIM), positions)


def test_compiled_learned_embedding_gives_nan_for_an_out_of_range_position():
    module, x = fp.nn.LearnedEmbedding(10, DIM, device=DEVICE), make_input(4, batch=1)
    out = torch.compile(module, fullgraph=True, backend="eager")(x, torch.tensor([-1, 0, 9, 10], device=DEVICE))
    assert out[0, [0, 3]].isnan().all()
    torch.testing.assert_close(out[:, 1:3], x[:, 1:3] + module.weight[[0, 9]])


def build_with_bfloat16_round_trip(make_module):
    return make_module(device=DEVICE).to(torch.bfloat16).float()


def build_from_meta_with_to_empty(make_module):
    with torch.device("meta"):
        module = make_module(device=None)
    module.to_empty(device=DEVICE).load_state_dict(make_module(device=DEVICE).state_dict())
    return module


def build_from_meta_with_assign(make_module):
    module = make_module(device="meta")
    module.load_state_dict(make_module(device=DEVICE).state_dict(), assign=True)
    return module


def build_with_deepcopy(make_module):
    return copy.deepcopy(make_module(device=DEVICE))


def build_with_pickle_round_trip(make_module):
    buffer = io.BytesIO()
    torch.save(make_module(device=DEVICE), buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


MODULE_BUILDERS = [
    build_with_bfloat16_round_trip,
    build_from_meta_with_to_empty,
    build_from_meta_with_assign,
    build_with_deepcopy,
    build_with_pickle_round_trip,
]


@parametrize_modules
@pytest.mark.parametrize("build_module", MODULE_BUILDERS)
def test_casts_copies_and_loading_preserve_angles_and_slopes(name, offset, build_module):
    make_module, run_reference = MODULES[name]
    module, x = build_module(make_module), make_input()
    torch.testing.assert_close(module(x, positions=offset), run_reference(module, x, positions=offset))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_slopes_stay_fp32_and_are_not_in_the_state_dict(dtype):
    module = make_attention(alibi=[0.1, 0.2, 0.3, 0.4, 0.6, 0.7]).to(dtype)
    assert torch.equal(module.alibi_slopes.cpu(), torch.tensor([0.1, 0.2, 0.3, 0.4, 0.6, 0.7]))
    assert module(make_input(dtype=dtype)).dtype == dtype
    assert set(module.state_dict()) == {f"{name}_proj.weight" for name in "qkvo"}


class HostTensorCounter(TorchDispatchMode):
    """Counts `torch.tensor` calls, which are uploads when their device is a GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten.lift_fresh.default
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("build_module", MODULE_BUILDERS)
def test_first_call_does_not_upload_slopes(build_module):
    module, x = build_module(lambda device: make_attention("alibi", device)), make_input()
    with HostTensorCounter() as counter:
        module(x)
        assert counter.count == 0
        torch.tensor([1.0], device=DEVICE)
    assert counter.count == 1


def test_training_works_after_a_first_call_in_inference_mode(kernels):
    weights = {name: weight.detach().requires_grad_() for name, weight in make_attention().state_dict().items()}
    # With its own weights on the meta device, the module must create its slopes inside the call.
    module = make_attention(device="meta", rope=fp.Rope(HEAD_DIM, pairing="half", base=1234.0))
    embed, x = fp.nn.SinusoidalEmbedding(DIM, base=1234.0), make_input(4, batch=1)
    with torch.inference_mode():
        inference_out = torch.func.functional_call(module, weights, embed(x))
    out = torch.func.functional_call(module, weights, embed(x))
    out.sum().backward()
    assert torch.equal(out, inference_out)
    assert all(weight.grad.abs().sum() > 0 for weight in weights.values())


@parametrize_modules
def test_module_compiles_with_fullgraph_and_dynamic_shapes(name, offset):
    make_module, run_reference = MODULES[name]
    module = build_from_meta_with_to_empty(make_module)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((9, "default"), (12, "fail_on_recompile")):
        x = make_input(length, requires_grad=True)
        with torch.compiler.set_stance(stance):
            out = compiled(x, positions=offset)
        assert_outputs_and_gradients_close(out, run_reference(module, x, positions=offset), module, x)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: fp.nn.Attention(10, 4), ValueError, "heads must divide dim"),
        (lambda: fp.nn.Attention(16, 4, kv_heads=3), ValueError, "kv_heads must divide"),
        (lambda: fp.nn.Attention(16, 4, head_dim=8, rope=ROPE), ValueError, "rope must have a head size"),
        (lambda: fp.nn.Attention(16, 4, rope=True), TypeError, "rope must be"),
        (lambda: fp.nn.Attention(16, 4, alibi=[0.5]), ValueError, "one slope for each"),
        (lambda: fp.nn.Attention(16, 4, alibi=8), TypeError, "alibi must be"),
        (lambda: fp.nn.Attention(16, 4, alibi=torch.ones(4, requires_grad=True)), ValueError, "requires gradients"),
        (lambda: make_attention()(make_input()[..., 1:]), ValueError, "x must have shape"),
        (lambda: make_attention(causal=False)(make_input(), cache=object()), ValueError, "cache needs causal=True"),
        (lambda: fp.nn.SinusoidalEmbedding(DIM + 2)(make_input()), ValueError, "x must have shape"),
        (lambda: fp.nn.SinusoidalEmbedding(DIM)(make_input().long()), TypeError, "floating-point"),
        (
            lambda: fp.nn.LearnedEmbedding(9, DIM, device=DEVICE)(make_input(), make_input()[0, :, 0]),
            TypeError,
            "positions",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
