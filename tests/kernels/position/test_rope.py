"""The RoPE kernel: values, strided layouts, cos and sin tables, and gradients."""

import copy
import pickle
from random import Random

import pytest
import torch

import flashpos as fp
from support import DEVICE, DTYPES, assert_matches_reference, get_round_seeds, make_random_qkv, randn, randomize_strides

HALF_ROPE = fp.Rope(64, pairing="half")
SCALINGS = [
    fp.Linear(4),
    fp.NTKAware(4),
    fp.DynamicNTK(2, 16),
    fp.YaRN(32, 64, truncate=False),
    fp.LongRoPE(8, 16, short_factor=[1.1] * 16, long_factor=list(range(1, 17))),
    fp.Llama3(8, 64),
    fp.Proportional(0.25),
    fp.Frequencies([-7.0, 100.0, *range(14)], attention_factor=0.5),
]


def rotate_copies_in_place(q, k, rope, positions=None):
    return fp.apply_rope_(q.clone(), None if k is None else k.clone(), rope, positions)


def assert_rotated(actual, x, rope, positions=None):
    expected = fp.reference.rotate(x.double(), rope, positions)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-5)


def duplicate_columns(table, layout):
    return table.repeat_interleave(2, -1) if layout == "interleaved" else torch.cat([table, table], -1)


def make_full_width_tables(rope, layout, device, dtype=torch.float32):
    angles = duplicate_columns(torch.arange(16)[:, None] * rope.frequencies(), layout)
    return angles.cos().to(device, dtype), angles.sin().to(device, dtype)


def wrap_tables(rope, cos, sin):
    return fp.RopeTables(cos, sin, head_dim=rope.head_dim, pairing=rope.pairing, rotary_dim=rope.rotary_dim)


@pytest.mark.parametrize("seed", get_round_seeds(24))
def test_random_shapes_strides_and_positions_match_reference(device, memory_checks, seed):
    random = Random(seed)
    batch_size, seqlen = random.choice([None, 1, 3]), random.choice([1, 2, 17])
    head_dim = random.choice([2, 30, 64, 80, 96, 512])
    rotary_dim = random.choice([head_dim, 2 * random.randint(1, head_dim // 2)])
    pairing = random.choice(["half", "interleaved"])
    dtype, num_heads = random.choice(DTYPES), random.choice([1, 4, 6])
    tensors = make_random_qkv(batch_size, seqlen, seqlen, num_heads, 2, head_dim, dtype=dtype, device=device)
    q, k, _ = (randomize_strides(x, random) for x in tensors)

    positions_shape = random.choice([(seqlen,), (1, seqlen), (batch_size or 1, seqlen)])
    positions_dtype = random.choice([torch.int32, torch.int64])
    strided_positions = torch.randint(-100, 10**7, (*positions_shape, 2), dtype=positions_dtype)[..., 0].to(device)
    arguments = q, random.choice([k, None]), fp.Rope(head_dim, pairing=pairing, rotary_dim=rotary_dim)
    positions = random.choice([None, 2**33 // 1000, strided_positions, strided_positions])
    assert_matches_reference(
        "apply_rope", *arguments, positions, implementation=random.choice([None, rotate_copies_in_place])
    )


@pytest.mark.parametrize("position", [131_071, 10_000_000])
def test_large_angles_are_exact(device, position):
    x, rope = randn(1, 4, 8, 128, device=device), fp.Rope(128, pairing="half", base=5e5)
    assert_rotated(fp.apply_rope(x, None, rope, position)[0], x, rope, position)


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: type(scaling).__name__)
def test_each_scaling_matches_reference_and_is_translation_invariant(kernels, scaling):
    rope = fp.Rope(32, pairing="interleaved", scaling=scaling)
    q, k, _ = make_random_qkv(1, 20, 20, 1, 1, 32)
    assert_matches_reference("apply_rope", q, k, rope, 0 if rope.depends_on_length else 5)
    scores, shifted_scores = (
        torch.einsum("bihd,bjhd->ij", *fp.apply_rope(q, k, rope.at_length(64), offset)) for offset in (0, 9_000_000)
    )
    torch.testing.assert_close(shifted_scores, scores, rtol=0, atol=1e-4)
    assert set(kernels) == {"rope_kernel"}


@pytest.mark.parametrize("cycled", [False, True])
def test_mrope_uses_one_position_axis_per_section(device, cycled):
    rope = fp.Rope(48, pairing="half", rotary_dim=40, sections=(8, 6, 6), cycled=cycled)
    q, k, _ = make_random_qkv(2, 5, 5, 2, 1, 48, device=device)
    positions = torch.randint(0, 1000, (3, 2, 5), device=device)
    assert_matches_reference("apply_rope", q, k, rope, positions)
    single_axis_rope = fp.Rope(48, pairing="half", rotary_dim=40)
    assert_rotated(fp.apply_rope(q, k, rope, positions[0])[0], q, single_axis_rope, positions[0])


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("full_width", [False, True])
@pytest.mark.parametrize("per_token", [False, True])
def test_cos_sin_tables_match_their_source_rope(kernels, memory_checks, pairing, full_width, per_token):
    rope, x = fp.Rope(40, pairing=pairing, rotary_dim=24), randn(2, 5, 3, 40)
    positions = torch.randint(0, 16, (2, 5), device=DEVICE)
    table_positions = positions if per_token else torch.arange(16, device=DEVICE)
    angles = table_positions[..., None] * rope.frequencies().to(DEVICE)
    if full_width:
        angles = duplicate_columns(angles, pairing)
    tables = fp.RopeTables(angles.cos().float(), angles.sin().float(), head_dim=40, pairing=pairing, rotary_dim=24)
    assert_rotated(fp.apply_rope(x, None, tables, None if per_token else positions)[0], x, rope, positions)
    assert_matches_reference("apply_rope", x, x, tables, None if per_token else positions)


def test_out_of_range_table_position_makes_only_its_row_nan(device, memory_checks):
    ones = torch.ones(16, 4, device=device)
    tables, x = fp.RopeTables(ones, ones * 0, head_dim=8, pairing="half"), randn(1, 3, 2, 8, device=device)
    out = fp.apply_rope(x, None, tables, torch.tensor([63, 15, -1], device=device))[0]
    assert out[0, [0, 2]].isnan().all()
    assert torch.equal(out[0, 1], x[0, 1])
    with pytest.raises(ValueError, match="16 rows"):
        fp.apply_rope(x, None, tables, 14)


def test_autocast_does_not_round_positions(device):
    x = torch.tensor([1.0, 0.0], device=device).expand(1, 2, 1, 2)
    with torch.autocast(device, torch.bfloat16):
        out = fp.apply_rope(x, None, fp.Rope(2, pairing="half"), torch.tensor([256, 257], device=device))[0]
    assert out[0, :, 0, 0].tolist() == pytest.approx([-0.03979, 0.81931], abs=1e-5)


def test_in_place_on_slices_of_fused_qkv_writes_only_rotary_channels(kernels, memory_checks):
    fused = randn(2, 4, 8, 192)
    original, rope = fused.clone(), fp.Rope(64, pairing="half", rotary_dim=48)
    q, k = fused[:, :, :4, 128:], fused[:, :, 4:6, 128:]
    rotated_q, rotated_k = fp.apply_rope_(q, k, rope)
    assert rotated_q is q and rotated_k is k
    assert kernels == ["rope_kernel"]
    assert_rotated(fused[:, :, :6, 128:], original[:, :, :6, 128:], rope)
    fused[:, :, :6, 128:176] = original[:, :, :6, 128:176]
    assert torch.equal(fused, original)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_element_offsets_beyond_int32(kernels, axis):
    """The storage is 4 GiB of address space, of which three rows are accessed."""
    shape, strides = [1, 1, 1, 64], [64, 64, 64, 1]
    shape[axis], strides[axis] = 3, 2**30
    strided = torch.empty_strided(shape, strides, dtype=torch.float16, device=DEVICE).copy_(randn(*shape))
    contiguous = strided.contiguous()
    assert torch.equal(
        fp.attention(strided, strided, strided, causal=True),
        fp.attention(contiguous, contiguous, contiguous, causal=True),
    )
    assert torch.equal(
        fp.apply_rope_(strided, None, HALF_ROPE, 3)[0], fp.apply_rope_(contiguous, None, HALF_ROPE, 3)[0]
    )


@pytest.mark.parametrize("shape", [(0, 3, 2, 64), (2, 0, 2, 64), (2, 3, 0, 64)])
def test_empty_inputs(device, shape):
    x = randn(*shape, device=device).requires_grad_()
    q, k = fp.apply_rope_(*fp.apply_rope(x, x, HALF_ROPE), HALF_ROPE)
    (q + k).sum().backward()
    assert x.grad.shape == q.shape == shape
    fp.apply_rope(randn(1, 1, 1, 64, device=device), None, HALF_ROPE)


def test_in_place_on_saved_tensor_raises_version_counter_error(device):
    for rotate_without_gradients in (False, True):
        q = randn(1, 3, 1, 64, device=device).requires_grad_().exp()
        fp.apply_rope_(q.detach() if rotate_without_gradients else q, None, HALF_ROPE)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            q.sum().backward()


def test_in_place_gradients_flow_when_return_value_is_ignored(device):
    x = randn(2, 3, 5, 64, device=device).requires_grad_()
    grad_output = randn(64, 5, 3, 2, device=device).permute(3, 2, 1, 0)
    original_grad_output, fused = grad_output.clone(), x * 1
    fp.apply_rope_(fused[:, :, :2], fused[:, :, 2:4], HALF_ROPE, 11)
    expected = torch.cat([fp.reference.rotate(x[:, :, :4], HALF_ROPE, 11), x[:, :, 4:]], 2)
    torch.testing.assert_close(
        torch.autograd.grad(fused, x, grad_output), torch.autograd.grad(expected, x, grad_output)
    )
    assert torch.equal(grad_output, original_grad_output)


def test_second_derivatives_match_reference(device):
    x = randn(1, 3, 1, 64, device=device).requires_grad_()

    def compute_second_derivative(rotate):
        (gradient,) = torch.autograd.grad(rotate(x * 1, None, HALF_ROPE)[0].pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.sum(), x)

    for rotate in (fp.apply_rope, fp.apply_rope_):
        torch.testing.assert_close(
            compute_second_derivative(rotate), compute_second_derivative(fp.reference.apply_rope), rtol=0, atol=1e-4
        )


def test_dynamic_ntk_is_stateless(device):
    rope, x = fp.Rope(64, pairing="half", scaling=fp.DynamicNTK(2, 16)), randn(1, 64, 1, 64, device=device)
    first, _, repeated, short = (fp.apply_rope(x[:, :length], None, rope)[0] for length in (32, 64, 32, 8))
    assert torch.equal(first, repeated)
    assert_rotated(first, x[:, :32], rope.at_length(32))
    assert_rotated(short, x[:, :8], HALF_ROPE)


def test_training_works_after_first_call_in_inference_mode(device):
    rope, x = fp.Rope(64, pairing="half", base=1234.5), randn(1, 2, 1, 64, device=device)
    with torch.inference_mode():
        positions = torch.tensor([3, 4], device=device)
        fp.apply_rope_(x.clone(), None, rope)
    fp.apply_rope_(x.requires_grad_() * 1, None, rope, positions)[0].square().sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)


def test_rope_is_immutable_hashable_and_serializable():
    with torch.device("meta"):
        rope = fp.Rope(32, pairing="half", scaling=SCALINGS[4])
        frequencies = rope.frequencies()
    assert (frequencies.dtype, frequencies.device.type) == (torch.float64, "cpu")
    assert {copy.deepcopy(rope), pickle.loads(pickle.dumps(rope)), fp.Rope.from_spec(rope.spec)} == {rope}
    assert HALF_ROPE.at_length(10**6) is HALF_ROPE
    with pytest.raises(AttributeError):
        rope.base = 2.0


@pytest.mark.parametrize(("pairing", "layout"), [("half", "interleaved"), ("interleaved", "half")])
@pytest.mark.parametrize("rotary_dim", [2, 12, 16])
def test_full_width_tables_in_other_layout_follow_the_pairing(device, memory_checks, pairing, layout, rotary_dim):
    rope, (q, k, v) = (
        fp.Rope(16, pairing=pairing, rotary_dim=rotary_dim),
        make_random_qkv(1, 6, 6, 2, 1, 16, device=device),
    )
    tables = wrap_tables(rope, *make_full_width_tables(rope, layout, device))
    rotated = fp.apply_rope(q.requires_grad_(), None, tables, 3)[0]
    assert_rotated(rotated, q, rope, 3)
    torch.testing.assert_close(torch.autograd.grad(rotated, q, rotated)[0], q)

    q, expected = q.detach(), fp.reference.attention(q, k, v, causal=True, rope=rope)
    torch.testing.assert_close(fp.attention(q, k, v, causal=True, rope=tables), expected)
    cache = fp.KVCache(1, 16, 1, 16, device=device)
    for tokens in (slice(5), slice(5, 6)):
        actual = fp.cached_attention(q[:, tokens], k[:, tokens], v[:, tokens], cache, rope=tables)
        torch.testing.assert_close(actual, expected[:, tokens])


@pytest.mark.parametrize("pairing", ["half", "interleaved"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_table_row_matching_no_layout_gives_nan(device, pairing, dtype):
    rope, x = fp.Rope(20, pairing=pairing, rotary_dim=16), randn(1, 16, 2, 20, device=device)
    cos, sin = make_full_width_tables(rope, pairing, device, dtype)
    expected = fp.apply_rope(x, None, wrap_tables(rope, cos, sin))[0]
    cos[2, -1] += 0.1
    sin[3, 0] += 0.1
    sin[4] = make_full_width_tables(rope, "interleaved" if pairing == "half" else "half", device, dtype)[1][4]
    cos[5, -1] *= 1 - torch.finfo(dtype).eps  # A difference in rounding between the copies is accepted.
    expected[0, 2:5, :, :16] = torch.nan
    torch.testing.assert_close(fp.apply_rope(x, None, wrap_tables(rope, cos, sin))[0], expected, equal_nan=True)


@pytest.mark.parametrize(("pairing", "angles"), [("half", [1, 1, 2, 2]), ("interleaved", [1, 2, 1, 2])])
def test_table_row_matching_both_layouts_follows_the_pairing(device, pairing, angles):
    row, x = torch.tensor([[1.0, 1, 2, 2, 1, 1, 2, 2]], device=device), randn(1, 1, 1, 8, device=device)
    rope = fp.Rope(8, pairing=pairing, scaling=fp.Frequencies(angles))
    assert_rotated(fp.apply_rope(x, None, wrap_tables(rope, row.cos(), row.sin()))[0], x, rope, 1)


@pytest.mark.parametrize("scaling", [SCALINGS[2], SCALINGS[4]], ids=["DynamicNTK", "LongRoPE"])
def test_offset_with_length_dependent_scaling_requires_at_length(device, scaling):
    rope, (q, k, v) = fp.Rope(32, pairing="half", scaling=scaling), make_random_qkv(1, 20, 20, 1, 1, 32, device=device)
    assert_rotated(fp.apply_rope(q, k, rope, 0)[0], q, rope.at_length(20))
    original, layer = q.clone(), fp.nn.Attention(32, 1, rope=rope, device=device)
    for call in (
        lambda: fp.apply_rope(q, k, rope, 20),
        lambda: fp.apply_rope_(q, k, rope, -1),
        lambda: fp.attention(q, k, v, rope=rope, positions=20),
        lambda: layer(q[:, :, 0], positions=20),
        lambda: torch.compile(fp.apply_rope, backend="eager", dynamic=True)(q, k, rope, 20),
    ):
        with pytest.raises(ValueError, match=r"pin it with rope\.at_length"):
            call()
    assert torch.equal(q, original)
    assert_rotated(fp.apply_rope(q, k, rope.at_length(40), 20)[0], q, rope.at_length(40), 20)


@pytest.mark.parametrize(
    "make_scaling",
    [
        lambda factor: fp.YaRN(factor, 64),
        lambda factor: fp.Llama3(factor, 64),
        lambda factor: fp.DynamicNTK(factor, 4),
        lambda factor: fp.LongRoPE(factor, 4, short_factor=[1.5] * 4, long_factor=[factor] * 4),
        lambda factor: fp.Proportional(0.5, factor=factor),
        lambda factor: fp.Frequencies([factor, 1, 0.5, 0.25]),
        fp.Linear,
        fp.NTKAware,
    ],
)
def test_rope_can_be_constructed_under_dynamic_compile(make_scaling):
    def rotate(x, factor):
        rope = fp.Rope(x.shape[-1], pairing="half", base=100 * factor, scaling=make_scaling(factor))
        return fp.apply_rope(x, None, rope)[0]

    compiled = torch.compile(rotate, backend="aot_eager", dynamic=True, fullgraph=True)
    for length, factor in ((6, 4.0), (9, 2.0)):
        x = randn(1, length, 2, 8)
        eager_rope = fp.Rope(8, pairing="half", base=100 * factor, scaling=make_scaling(factor))
        assert_rotated(compiled(x, factor), x, eager_rope)
