"""The ops under torch.compile, opcheck, autocast, tensor subclasses, activation checkpointing and the meta device."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import flashpos as fp
from flashpos import compat
from support import DEVICE, ON_GPU, intercept_kernel_runs, make_random_qkv, randn

ROPE = fp.Rope(16, pairing="half")
DYNAMIC_ROPE = fp.Rope(16, pairing="interleaved", scaling=fp.DynamicNTK(2, 4))
# Inductor's CPU code takes many seconds to build, so without a GPU only the tests of Inductor itself use it.
COMPILE_BACKEND = "inductor" if ON_GPU else "aot_eager"


def rotate_views_in_place(x):
    fused = x * 2
    fp.apply_rope_(fused[:, :, :1], fused[:, :, 1:2], ROPE, 3)
    return fused


def add_sinusoidal_encoding(x):
    embedded = x.flatten(2) * 2
    fp.add_sinusoidal_(embedded, 2)
    return embedded + fp.sinusoidal(x.shape[1], 48, device=x.device)


def attend_and_merge(x):
    slopes, sinks = x[0, 0, :, 0].abs(), x[0, 0, :, 1]
    out, lse = fp.attention(
        x,
        x[:, :, :1],
        x[:, :, 2:],
        causal=True,
        rope=DYNAMIC_ROPE,
        alibi_slopes=slopes,
        sinks=sinks,
        window=(3, 0),
        softcap=9.0,
        return_lse=True,
    )
    return fp.merge_attention([out, x], [lse, lse * 2])[0]


def attend_packed(x):
    cu_seqlens = torch.arange(3, device=x.device) * x.shape[1]
    tokens = x.flatten(0, 1)
    return fp.packed_attention(
        tokens, tokens, tokens, cu_seqlens, cu_seqlens + 0, rope=ROPE, alibi_slopes=fp.alibi_slopes(3, device=x.device)
    )


def construct_rope_in_graph(x):
    return fp.apply_rope(x, None, fp.Rope(16, pairing="half", base=99.0, scaling=fp.Linear(2.0)))[0]


def call_compat_functions(x):
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * torch.ones(16, device=x.device)
    q, k = compat.liger_rotary_pos_emb(x.transpose(1, 2), x.transpose(1, 2), angles.cos()[None], angles.sin()[None])
    rotated = compat.apply_rotary_emb(x, angles[:, :4].cos(), angles[:, :4].sin())
    return compat.flash_attn_func(q.transpose(1, 2), k.transpose(1, 2), rotated, causal=True)


TRACED_FUNCTIONS = [
    rotate_views_in_place,
    add_sinusoidal_encoding,
    attend_and_merge,
    attend_packed,
    construct_rope_in_graph,
    call_compat_functions,
]


@pytest.mark.parametrize("traced_function", TRACED_FUNCTIONS)
def test_compiled_matches_eager_at_two_lengths_without_recompiling(traced_function):
    compiled = torch.compile(traced_function, fullgraph=True, dynamic=True, backend=COMPILE_BACKEND)
    for length, stance in ((5, "default"), (7, "fail_on_recompile")):
        x = randn(2, length, 3, 16).requires_grad_()
        with torch.compiler.set_stance(stance):
            results = compiled(x), traced_function(x)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in results))


def test_inductor_runs_the_kernels_and_preserves_mutations(kernels):
    def traced_function(q, k, v, cache):
        fp.apply_rope_(q, k, ROPE, 7)
        return fp.attention(q, k, v, causal=True), fp.cached_attention(q, k, v, cache, rope=ROPE)

    compiled = torch.compile(traced_function, fullgraph=True)
    caches = [fp.KVCache(1, 8, 1, 16, device=DEVICE) for _ in range(2)]
    for stance in ("default", "default", "fail_on_recompile"):
        inputs = make_random_qkv(1, 2, 2, 2, 1, 16)
        eager_inputs = [x.clone() for x in inputs]
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(*inputs, caches[0]), traced_function(*eager_inputs, caches[1]))
        torch.testing.assert_close(inputs, eager_inputs)
    torch.testing.assert_close(*(fp.cached_attention(*eager_inputs, cache) for cache in caches))
    torch.testing.assert_close(*((cache.keys, cache.key_norms, cache.lengths) for cache in caches))


def collect_kernel_data_pointers(traced_function, *arguments):
    data_pointers = set()

    def record_data_pointers(run, tensors):
        data_pointers.update(x.data_ptr() for x in tensors)
        return run()

    with intercept_kernel_runs(record_data_pointers):
        torch.compile(traced_function, fullgraph=True)(*arguments)
    return data_pointers


def test_inductor_writes_in_place_and_copies_no_cache(kernels):
    def traced_function(q, k, v, cache):
        return fp.cached_attention(*fp.apply_rope_(q, k, ROPE), v, cache)

    inputs, cache = make_random_qkv(1, 2, 2, 2, 1, 16), fp.KVCache(1, 8, 1, 16, device=DEVICE)
    data_pointers = collect_kernel_data_pointers(traced_function, *inputs, cache)
    assert data_pointers >= {x.data_ptr() for x in (*inputs, cache.keys, cache.values, cache.lengths)}


def test_inductor_writes_to_inputs_with_a_storage_offset():
    def traced_function(q, k, x, keys, values, new_tokens):
        fp.apply_rope_(q, k, ROPE, 7)
        fp.add_sinusoidal_(x[:, :, 0])
        fp.write_to_pages(None, new_tokens, new_tokens * 2, keys, values, torch.arange(3, device=DEVICE))

    def run_on_copies(function):
        tensors = [x.clone() for x in base_tensors]
        function(*tensors[0][1:], tensors[1][1], *tensors[2], new_tokens)
        return tensors

    base_tensors = [randn(count, 2, 16, 2, 16) for count in (3, 2, 2)]
    new_tokens = randn(3, 2, 16)
    torch.testing.assert_close(
        run_on_copies(torch.compile(traced_function, fullgraph=True)), run_on_copies(traced_function)
    )


def test_inductor_copies_no_pool_that_is_sliced_inside_the_graph(kernels):
    def traced_function(pool, new_tokens, slots):
        fp.write_to_pages(None, new_tokens, new_tokens, pool[0], pool[1], slots)

    pool = randn(2, 2, 16, 2, 16)
    data_pointers = collect_kernel_data_pointers(traced_function, pool, randn(3, 2, 16), torch.arange(3, device=DEVICE))
    assert data_pointers >= {x.data_ptr() for x in pool}


@pytest.mark.parametrize("container_type", [list, tuple, np.array])
def test_cache_accepts_host_index_arrays_under_fullgraph(container_type):
    def traced_function(q, k, v, cache, new_lengths):
        out = fp.cached_attention(q, k, v, cache, rope=ROPE, new_lengths=new_lengths)
        cache.truncate([3, 9, 9])
        cache.reset([2])
        return out

    compiled, inputs = (
        torch.compile(traced_function, fullgraph=True, backend=COMPILE_BACKEND),
        make_random_qkv(3, 4, 4, 1, 1, 16),
    )
    caches = [fp.KVCache(3, 16, 1, 16, device=DEVICE) for _ in range(2)]
    for new_lengths in map(container_type, ([4, 2, 1], [1, 3, 4])):
        torch.testing.assert_close(
            compiled(*inputs, caches[0], new_lengths), traced_function(*inputs, caches[1], new_lengths)
        )
    assert caches[0].lengths.tolist() == [3, 5, 0]


class WrapperTensor(torch.Tensor):
    """A tensor subclass with no storage of its own, like the result of an asynchronous collective."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, strides=inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, arguments=(), options=None):
        arguments, options = tree_map_only(WrapperTensor, lambda x: x.inner, (arguments, options or {}))
        return op(*arguments, **options)


def make_negated_view(x):
    """Return the values of `x` as a lazily negated view, whose storage holds their negatives."""
    return torch.complex(x, -x).conj().imag if x.dtype == torch.float32 else x


@pytest.mark.parametrize("wrap_tensor", [WrapperTensor, make_negated_view])
def test_subclasses_and_negated_views_are_resolved_before_the_kernels(kernels, wrap_tensor):
    def assert_plain_tensors(run, tensors):
        assert all(type(x) is torch.Tensor and not x.is_neg() for x in tensors)
        return run()

    def traced_function(q, k, v, cos, slopes, d_out):
        tables = fp.RopeTables(cos, cos, head_dim=16, pairing="half")
        cache, leaf, rotated_q = fp.KVCache(1, 4, 1, 16, device=DEVICE), q.clone().requires_grad_(), q.clone()
        out = fp.attention(leaf, k, v, rope=tables, alibi_slopes=slopes)
        cached_out = fp.cached_attention(q, k, v, cache, rope=tables, alibi_slopes=slopes)
        gradients = torch.autograd.grad(out, leaf, d_out)
        fp.apply_rope_(rotated_q, k, tables)
        return out, cached_out, *gradients, rotated_q, k + 0

    q = randn(1, 4, 1, 16)
    other_inputs = randn(1, 4, 1, 16), randn(1, 4, 1, 16), randn(4, 8), randn(1), randn(1, 4, 1, 16)
    with intercept_kernel_runs(assert_plain_tensors):
        actual = traced_function(q, *(wrap_tensor(x.clone()) for x in other_inputs))
        expected = traced_function(q, *(x.clone() for x in other_inputs))
    torch.testing.assert_close(actual, expected)


def test_forward_mode_and_functorch_raise(device):
    x = randn(1, 2, 1, 16, device=device)
    fp.apply_rope(x, None, ROPE)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: fp.apply_rope(x, None, ROPE)[0], (x,), (x,))
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: fp.attention(x, x, x).sum())(x)


def test_compiled_function_mutates_two_views_of_one_input():
    def traced_function(fused):
        fp.apply_rope_(fused[:, :, :2], fused[:, :, 2:3], ROPE)

    x = randn(2, 5, 4, 16)
    expected = x.clone()
    torch.compile(traced_function, fullgraph=True, backend=COMPILE_BACKEND)(x)
    traced_function(expected)
    assert torch.equal(x, expected)


def test_opcheck_passes_for_every_op(device):
    calls = {}

    class OpRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace == "flashpos":
                calls.setdefault(op, arguments)
            return op(*arguments, **options or {})

    x = randn(1, 3, 3, 16, device=device).requires_grad_()
    with OpRecorder():
        attend_and_merge(x).sum().backward()
        add_sinusoidal_encoding(x)
        with torch.no_grad():
            fp.apply_rope_(x * 1, x * 2, ROPE)
            detached = x.detach()
            fp.attention(detached, detached, detached, rope=ROPE)
            cache = fp.KVCache(1, 16, 3, 16, device=device, page_size=16)
            fp.cached_attention(detached, detached, detached, cache, rope=ROPE, parents=[-1, 0, 0])
            cache.keep([0], [[0, 2]])
            pool, slots = (cache.keys, cache.values), torch.arange(3, device=device)
            fp.write_to_pages(*[detached[0]] * 3, *pool, slots)
            fp.paged_attention(detached[0], *pool, cache.block_table, slots[:2], slots[2:])
            fp.refresh_key_norms(pool[0], torch.zeros(1, 16, 3, device=device))
            torch.ops.flashpos.displacement(torch.ops.flashpos.opaque_copy(detached))
            torch.ops.flashpos.dropout_seed(detached)
    assert {op.name().split("::")[1] for op in calls} == set(torch.ops.flashpos)
    for op, arguments in calls.items():
        is_differentiable = "backward" not in op.name()
        leaves = [
            value.detach().clone().requires_grad_(value.requires_grad and is_differentiable)
            if torch.is_tensor(value)
            else value
            for value in arguments
        ]
        torch.library.opcheck(op, leaves)


def test_autocast_casts_qkv_but_not_the_slopes(device):
    tensors, slopes = make_random_qkv(1, 20, 20, 2, 1, 16, device=device), fp.alibi_slopes(2, device=device)
    q = tensors[0].requires_grad_()
    with torch.autocast(device, torch.float16):
        out = fp.attention(*tensors, rope=ROPE, alibi_slopes=slopes)
        out.sum().backward()
    assert torch.equal(out, fp.attention(*(x.half() for x in tensors), rope=ROPE, alibi_slopes=slopes))
    assert q.grad.dtype == torch.float32


def test_meta_tensors_give_result_shapes():
    q, k, v = make_random_qkv(2, 5, 5, 4, 2, 16, 8, device="meta")
    assert fp.apply_rope_(q, k, ROPE)[0] is q
    out, lse = fp.attention(q, k, v, rope=ROPE, return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 5, 4, 8), (2, 4, 5), True)


def test_activation_checkpointing_preserves_gradients(kernels):
    x = randn(2, 4, 3, 16).requires_grad_()

    def run_block(x):
        return attend_and_merge(rotate_views_in_place(x))

    results = torch.utils.checkpoint.checkpoint(run_block, x, use_reentrant=False), run_block(x)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))
