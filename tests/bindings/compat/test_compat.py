"""`flashpos.compat`: the attention and rotary functions follow flash-attn's and Liger's conventions."""

import inspect
import math

import numpy as np
import pytest
import torch

import flashpos as fp
from flashpos import compat, reference
from support import DEVICE, make_random_qkv, randn

ROPE = fp.Rope(16, pairing="interleaved", rotary_dim=8)
ANGLES = torch.arange(64, device=DEVICE)[:, None] * ROPE.frequencies().to(DEVICE)
COS, SIN = ANGLES.cos().float(), ANGLES.sin().float()


def make_int32_tensor(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def call_every_attention_function(qkv, *options):
    """Return the results of all six functions on `qkv`, [2, 6, 3, heads, head_dim], with positional `options`."""
    q, k, v = qkv.unbind(2)
    varlen_qkv = qkv.flatten(0, 1)
    cu_seqlens = make_int32_tensor(0, 6, 12).to(qkv.device)
    return [
        compat.flash_attn_func(q, k, v, *options),
        compat.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *options),
        compat.flash_attn_qkvpacked_func(qkv, *options),
        compat.flash_attn_varlen_func(*varlen_qkv.unbind(1), cu_seqlens, cu_seqlens, 6, 6, *options),
        compat.flash_attn_varlen_kvpacked_func(
            varlen_qkv[:, 0], varlen_qkv[:, 1:], cu_seqlens, cu_seqlens, 6, 6, *options
        ),
        compat.flash_attn_varlen_qkvpacked_func(varlen_qkv, cu_seqlens, 6, *options),
    ]


def test_every_attention_function_accepts_positional_options(kernels):
    qkv, slopes = randn(2, 6, 3, 2, 16).requires_grad_(), fp.alibi_slopes(2, device=DEVICE)
    q, k, v = qkv.unbind(2)
    expected = reference.attention(q, k, v, scale=0.3, causal=True, window=(2, None), softcap=4.0, alibi_slopes=slopes)
    results = call_every_attention_function(qkv, 0.0, 0.3, True, (2, -1), 4.0, slopes, True)
    for out in results:
        torch.testing.assert_close(out.view_as(expected), expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), qkv) for out in (results[2], expected)))


def test_defaults_match_the_reference_and_a_fully_masked_row_has_infinite_lse(kernels):
    q, k, v = make_random_qkv(1, 3, 2, 1, 1, 16)
    torch.testing.assert_close(compat.flash_attn_func(q, k, v), reference.attention(q, k, v))
    _, lse, probabilities = compat.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert (lse[0, 0, 0], probabilities.numel()) == (math.inf, 0)


def test_invalid_and_unsupported_arguments_are_rejected():
    q, k, v = make_random_qkv(1, 4, 4, 1, 1, 16)
    cu_seqlens = make_int32_tensor(0, 4)
    for message, call in {
        "dropout": lambda: compat.flash_attn_func(q, k, v, 1.5),
        "a row for each": lambda: compat.flash_attn_with_kvcache(q, k[:0], v[:0]),
        "keys must be": lambda: compat.flash_attn_varlen_func(
            q[0], k[0], v[0], cu_seqlens, cu_seqlens, 4, 4, block_table=cu_seqlens
        ),
        "qkv must be": lambda: compat.flash_attn_qkvpacked_func(q),
        "unsqueeze_dim": lambda: compat.liger_rotary_pos_emb(q, k, COS, SIN, None, 2),
        "full": lambda: compat.flash_attn_with_kvcache(q, k, v, k, v, cache_seqlens=1),
        "cache_seqlens is required": lambda: compat.flash_attn_with_kvcache(q, k, v, k, v),
        "new k and v": lambda: compat.flash_attn_with_kvcache(q, k, v, rotary_cos=COS, rotary_sin=SIN),
        "overlap": lambda: compat.flash_attn_with_kvcache(q, k, k, k, v, cache_seqlens=0),
        "requires gradients": lambda: compat.flash_attn_with_kvcache(q.clone().requires_grad_(), k, v),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("inplace", [False, True])
def test_apply_rotary_emb_matches_the_reference_with_offsets_and_cu_seqlens(kernels, inplace):
    x, offsets = randn(2, 5, 2, 16), make_int32_tensor(7, 30)
    for seqlen_offsets, positions in ((3, 3), (offsets, offsets[:, None] + torch.arange(5, device=DEVICE))):
        expected, x_copy = reference.rotate(x, ROPE, positions), x.clone()
        out = compat.apply_rotary_emb(x_copy, COS, SIN, True, inplace, seqlen_offsets)
        torch.testing.assert_close((out, x_copy), (expected, expected if inplace else x))
        varlen_out = compat.apply_rotary_emb(
            x.flatten(0, 1).clone(), COS, SIN, True, inplace, seqlen_offsets, make_int32_tensor(0, 5, 10), 5
        )
        torch.testing.assert_close(varlen_out.view_as(x), expected)


def get_parameter_defaults(function):
    return [(parameter.name, parameter.default) for parameter in inspect.signature(function).parameters.values()]


def test_liger_rotary_pos_emb_matches_liger(kernels):
    liger_function = pytest.importorskip("liger_kernel.transformers.rope").liger_rotary_pos_emb
    assert get_parameter_defaults(compat.liger_rotary_pos_emb)[:6] == get_parameter_defaults(liger_function)[:6]
    q, k = (x.transpose(1, 2) for x in make_random_qkv(2, 5, 5, 4, 2, 16)[:2])
    angles = randn(2, 5, 8).repeat(1, 1, 2)
    original_q = q.clone()
    actual = compat.liger_rotary_pos_emb(q, k, angles.cos(), angles.sin())
    assert torch.equal(q, original_q)
    torch.testing.assert_close(actual, tuple(liger_function(q, k, angles.cos(), angles.sin())))


@pytest.mark.parametrize("layout", ["contiguous", "indexed", "paged"])
@pytest.mark.parametrize("causal", [False, True])
def test_with_kvcache_appends_rotates_and_attends(device, memory_checks, layout, causal):
    q, k, v = make_random_qkv(2, 3, 3, 2, 1, 16, device=device)
    _, keys, values = make_random_qkv(2, 3, 40, 2, 1, 16, device=device)
    lengths, left_padding = make_int32_tensor(30, 9).to(device), make_int32_tensor(4, 0).to(device)
    for x in (keys, values):
        # A read of an unwritten slot or of left padding makes the output NaN.
        x[0, 30:] = x[1, 9:] = x[0, :4] = math.nan
    convert_to_layout, options = {
        "contiguous": (torch.clone, {}),
        "indexed": (
            lambda x: torch.cat([torch.zeros_like(x[:1]), x.flip(0)]),
            {"cache_batch_idx": make_int32_tensor(2, 1).to(device)},
        ),
        "paged": (
            lambda x: x.view(4, 20, 1, 16).flip(0),
            {"block_table": make_int32_tensor(3, 2, 1, 0).view(2, 2).to(device)},
        ),
    }[layout]
    caches = convert_to_layout(keys), convert_to_layout(values)
    slopes = fp.alibi_slopes(2, device=device)
    options.update(cache_leftpad=left_padding, causal=causal, alibi_slopes=slopes)

    out = compat.flash_attn_with_kvcache(q, *caches, k, v, COS.to(device), SIN.to(device), lengths, **options)

    assert lengths.tolist() == [30, 9]
    for seq_index, (length, first_slot) in enumerate(zip(lengths.tolist(), left_padding.tolist(), strict=True)):
        keys[seq_index, length : length + 3] = reference.rotate(k[seq_index], ROPE, length)
        values[seq_index, length : length + 3] = v[seq_index]
        batch_slice = slice(seq_index, seq_index + 1)
        query_positions = length if causal else lengths[seq_index].expand(3)
        rotated_q = reference.rotate(q[batch_slice], ROPE, query_positions)
        unmasked_k, unmasked_v = (x[batch_slice, first_slot : length + 3] for x in (keys, values))
        expected = reference.attention(rotated_q, unmasked_k, unmasked_v, causal=causal, alibi_slopes=slopes)
        torch.testing.assert_close(out[batch_slice], expected)
    torch.testing.assert_close(caches, (convert_to_layout(keys), convert_to_layout(values)), equal_nan=True)


@pytest.mark.parametrize("seqlen_q", [1, 20])
@pytest.mark.parametrize("cache_seqlen", [None, 12])
def test_with_kvcache_attends_without_new_keys(device, memory_checks, seqlen_q, cache_seqlen):
    q, k, v = make_random_qkv(2, seqlen_q, 30, 2, 1, 16, device=device)
    out, lse = compat.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=cache_seqlen, window_size=(5, 9), return_softmax_lse=True
    )
    expected = reference.attention(q, k[:, :cache_seqlen], v[:, :cache_seqlen], window=(5, 9), return_lse=True)
    torch.testing.assert_close((out, lse), expected)


def test_window_softcap_and_scale_accept_flash_attn_argument_types():
    q, k, v = make_random_qkv(1, 8, 8, 1, 1, 16)
    for function in (compat.flash_attn_func, compat.flash_attn_with_kvcache):
        for compat_options, reference_options in (
            ({"window_size": torch.tensor([3, 1])}, {"window": (3, 1)}),
            ({"window_size": np.array([3, -1])}, {"window": (3, None)}),
            ({"window_size": (torch.tensor(2), -7)}, {"window": (2, None)}),
            ({"window_size": [-2, 0]}, {"causal": True}),
            ({"window_size": (None, None)}, {}),
            ({"window_size": (2, None)}, {"window": (2, None)}),
            ({"window_size": (None, 1)}, {"window": (None, 1)}),
            ({"softcap": -1.0}, {}),
            ({"softcap": torch.tensor(2.0), "softmax_scale": torch.tensor(0.5)}, {"softcap": 2.0, "scale": 0.5}),
        ):
            torch.testing.assert_close(
                function(q, k, v, **compat_options), reference.attention(q, k, v, **reference_options)
            )
        for window in (3, (1.5, 0), (1, 2, 3)):
            with pytest.raises(TypeError, match="window_size must be two integers"):
                function(q, k, v, window_size=window)


@pytest.mark.parametrize(("window_right", "effective_window_right"), [(2, 2), (3, None)])
def test_window_side_of_at_least_seqlen_k_is_unbounded(window_right, effective_window_right):
    q, k, v = make_random_qkv(1, 9, 3, 1, 1, 16)
    expected = reference.attention(q, k, v, window=(None, effective_window_right))
    torch.testing.assert_close(compat.flash_attn_func(q, k, v, window_size=(-1, window_right)), expected)
    varlen_arguments = q[0], k[0], v[0], make_int32_tensor(0, 9), make_int32_tensor(0, 3), 9, 3
    torch.testing.assert_close(
        compat.flash_attn_varlen_func(*varlen_arguments, window_size=(-1, window_right)), expected[0]
    )


@pytest.mark.parametrize(("window", "position_stride"), [((16, -1), 0), ((16, 99), 0), ((15, -1), 1), ((16, 15), 1)])
def test_window_of_at_least_the_capacity_rotates_all_queries_at_one_position(window, position_stride):
    q, k, v = make_random_qkv(1, 3, 3, 1, 1, 16)
    _, keys, values = make_random_qkv(1, 3, 16, 1, 1, 16)
    out = compat.flash_attn_with_kvcache(q, keys, values, k, v, COS, SIN, 5, window_size=window)
    rotated_q = reference.rotate(q, ROPE, 5 + position_stride * torch.arange(3, device=DEVICE))
    torch.testing.assert_close(out, reference.attention(rotated_q, keys[:, :8], values[:, :8]))


def test_cache_may_have_more_rows_than_the_batch(kernels):
    q, k, v = make_random_qkv(2, 1, 1, 1, 1, 16)
    _, keys, values = make_random_qkv(3, 1, 8, 1, 1, 16)
    expected = keys.clone(), values.clone()
    expected[0][:2, 5:6], expected[1][:2, 5:6] = k, v
    out = compat.flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=make_int32_tensor(5, 5))
    torch.testing.assert_close((keys, values), expected)
    torch.testing.assert_close(out, reference.attention(q, keys[:2, :6], values[:2, :6]))


@pytest.mark.parametrize("function", [compat.flash_attn_func, compat.flash_attn_with_kvcache])
def test_autocast_does_not_cast_half_precision_inputs(function):
    q, k, v = (x.half() for x in make_random_qkv(1, 4, 4, 1, 1, 16))
    with torch.autocast(q.device.type, torch.bfloat16):
        out = function(q, k, v)
        assert compat.flash_attn_func(q.float(), k.float(), v).dtype == torch.bfloat16
    torch.testing.assert_close(out, function(q, k, v), atol=0, rtol=0)


@pytest.mark.parametrize("input_kind", ["leaves", "views of a leaf", "unbind", "slices"])
@pytest.mark.parametrize("offsets", [3, make_int32_tensor(3)])
def test_inplace_rotary_accepts_tensors_that_autograd_forbids_writing_to(input_kind, offsets):
    source = randn(1, 5, 3, 2, 16)
    leaf = source.clone().requires_grad_()
    q, k, v = {
        "leaves": lambda: [x.clone().requires_grad_() for x in source.unbind(2)],
        "views of a leaf": lambda: [leaf[:, :, index] for index in range(3)],
        "unbind": lambda: (leaf * 1).unbind(2),
        "slices": lambda qkv=leaf * 1: [qkv[:, :, index] for index in range(3)],
    }[input_kind]()
    rotated_qk = [compat.apply_rotary_emb(x, COS, SIN, True, True, offsets) for x in (q, k)]
    assert [x.data_ptr() for x in rotated_qk] == [q.data_ptr(), k.data_ptr()]
    loss = reference.attention(*rotated_qk, v).square().sum()
    if input_kind == "leaves":
        actual_gradient = torch.stack(torch.autograd.grad(loss, (q, k, v)), 2)
    else:
        (actual_gradient,) = torch.autograd.grad(loss, leaf)

    *source_qk, source_v = source.requires_grad_().unbind(2)
    expected_qk = [reference.rotate(x, ROPE, 3) for x in source_qk]
    expected_loss = reference.attention(*expected_qk, source_v).square().sum()
    torch.testing.assert_close([q, k], expected_qk)
    torch.testing.assert_close(actual_gradient, torch.autograd.grad(expected_loss, source)[0])


def test_inplace_rotary_accepts_an_inference_tensor_and_mixed_table_dtypes():
    with torch.inference_mode():
        x = randn(1, 5, 2, 16)
    expected = reference.rotate(x, ROPE)
    compat.apply_rotary_emb(x, COS, SIN.double(), True, True)
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize(
    ("head_dim", "table_shape", "rotary_dim", "k_dtype"),
    [
        (15, (1, 3, 15), None, torch.float32),
        (15, (1, 3, 16), None, torch.float32),
        (16, (3, 9), None, torch.float32),
        (16, (2, 3, 1, 16), 6, torch.float32),
        (16, (2, 1, 3, 16), None, torch.float16),
    ],
)
def test_liger_accepts_odd_sizes_extra_table_columns_and_mixed_dtypes(
    device, head_dim, table_shape, rotary_dim, k_dtype
):
    q, k = (x.transpose(1, 2) for x in make_random_qkv(2, 3, 3, 2, 1, head_dim, device=device)[:2])
    k = k.to(k_dtype)
    cos, sin = torch.randn(2, *table_shape, device=device)
    num_pairs = (rotary_dim or min(head_dim, table_shape[-1])) // 2
    pair_cos, pair_sin = (x.reshape(-1, 1, 3, table_shape[-1])[..., :num_pairs] for x in (cos, sin))
    for x, out in zip((q, k), compat.liger_rotary_pos_emb(q, k, cos, sin, rotary_dim=rotary_dim), strict=True):
        x1, x2, unrotated = x.float().split([num_pairs, num_pairs, head_dim - 2 * num_pairs], -1)
        expected = torch.cat([x1 * pair_cos - x2 * pair_sin, x2 * pair_cos + x1 * pair_sin, unrotated], -1)
        torch.testing.assert_close(out, expected.to(x.dtype))


def apply_signed_probabilities(probabilities, v, dropout_p):
    """Return the output of one sequence, from probabilities whose signs hold the dropout mask."""
    scaled_probabilities = probabilities.float().where(probabilities >= 0, 0) / (1 - dropout_p)
    return torch.einsum(
        "hij,jhd->ihd", scaled_probabilities, v.float().repeat_interleave(len(scaled_probabilities) // v.shape[1], 1)
    )


def test_every_function_returns_the_dropout_mask_in_its_probabilities(device):
    qkv, slopes = randn(2, 6, 3, 2, 16, device=device), fp.alibi_slopes(2, device=device)
    v, options = qkv[:, :, 2], (0.3, 0.3, True, (2, -1), 4.0, slopes, False, True)
    for out, _, probabilities in call_every_attention_function(qkv, *options):
        assert probabilities.shape == (2, 2, 6, 6) and (probabilities < 0).any()
        torch.testing.assert_close(probabilities.abs().sum(-1), torch.ones(2, 2, 6, device=device))
        for index, actual in enumerate(out.view_as(v)):
            torch.testing.assert_close(actual, apply_signed_probabilities(probabilities[index], v[index], 0.3))


@pytest.mark.parametrize("compiled", [False, True])
def test_varlen_probabilities_are_zero_padded_to_max_seqlen(compiled):
    q, k, v = make_random_qkv(None, 9, 10, 4, 2, 16)
    slopes = randn(3, 4).abs()
    function = compat.flash_attn_varlen_func
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    cu_seqlens = make_int32_tensor(0, 3, 3, 9), make_int32_tensor(0, 5, 6, 10)
    out, _, probabilities = function(
        q, k, v, *cu_seqlens, 6, 5, 0.5, causal=True, alibi_slopes=slopes, return_attn_probs=True
    )
    assert probabilities.shape == (3, 4, 6, 5)
    torch.testing.assert_close(out[:3], apply_signed_probabilities(probabilities[0, :, :3], v[:5], 0.5))
    torch.testing.assert_close(out[3:], apply_signed_probabilities(probabilities[2, :, :, :4], v[6:], 0.5))
    assert not (probabilities[0, :, 3:].any() or probabilities[1].any() or probabilities[2, :, :, 4:].any())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dropped_probability_stays_negative_on_underflow(dtype):
    q, k, v = make_random_qkv(1, 16, 16, 1, 1, 16, dtype=dtype)
    keep_masks = []
    for softmax_scale in (0.01, 100.0):
        torch.manual_seed(1)
        keep_masks.append(compat.flash_attn_func(q, k, v, 0.5, softmax_scale, return_attn_probs=True)[2] >= 0)
    assert torch.equal(*keep_masks)


@pytest.mark.parametrize(
    ("rotate", "rotated_heads"),
    [
        (lambda x: compat.apply_rotary_emb_qkv_(x, COS, SIN, None, None, True, 3, num_heads_q=4), 5),
        (lambda x: compat.apply_rotary_emb_qkv_(x.unflatten(2, (3, 2)), COS, SIN, None, None, True, 3), 4),
        (lambda x: compat.apply_rotary_emb_kv_(x.unflatten(2, (2, 3)), COS, SIN, True, 3), 3),
        (lambda x: compat.apply_rotary_emb(x, COS, SIN, True, True, 3), 6),
    ],
)
def test_compiled_inplace_rotary_accepts_a_leaf(rotate, rotated_heads):
    source, grad_out = randn(2, 5, 6, 16).requires_grad_(), randn(2, 5, 6, 16)
    expected = torch.cat([reference.rotate(source[:, :, :rotated_heads], ROPE, 3), source[:, :, rotated_heads:]], 2)
    leaf = source.detach().clone().requires_grad_()
    out = torch.compile(rotate, backend="aot_eager", fullgraph=True)(leaf).view_as(leaf)
    torch.testing.assert_close((out, leaf), (expected, expected))
    torch.testing.assert_close(
        torch.autograd.grad(out, leaf, grad_out), torch.autograd.grad(expected, source, grad_out)
    )
