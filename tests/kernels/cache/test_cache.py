"""Steps on a KV cache, compared with one reference attention call over all of each sequence's tokens."""

import copy
import math
from random import Random

import pytest
import torch

import flashpos as fp
from cases import sample_attention_options
from flashpos_kernels.runtime import codegen, launch
from support import (
    DEVICE,
    DTYPES,
    assert_accurate,
    get_round_seeds,
    make_random_qkv,
    randn,
    randomize_strides,
    requires_gpu,
    requires_interpreter,
)

FP8 = torch.float8_e4m3fn
ROPE = fp.Rope(16, pairing="half")


def fill_with_nan(cache):
    """Make a read of an unwritten slot visible. It bypasses `cache.keys`, which would disable tile pruning."""
    for x in (cache.storage.keys, cache.values, cache.storage.key_scales, cache.value_scales):
        if x is not None:
            x.fill_(math.nan)
    return cache


def clone_cache_tensors(cache):
    tensors = cache.storage.keys, cache.values, cache.lengths, cache.key_norms, cache.block_table
    return [x.clone() for x in tensors if x is not None]


class StepChecker:
    """Runs steps on a cache, and compares each with the reference on the inputs of all steps so far."""

    def __init__(self, cache, options):
        self.cache = cache
        self.options = {**options, "return_lse": True}
        # For each sequence, [k, v] before the norm and RoPE.
        self.kv_history = [
            [torch.zeros(0, cache.kv_heads, dim, device=cache.device) for dim in (cache.head_dim, cache.value_dim)]
            for _ in range(cache.batch)
        ]

    def check_step(self, q, k, v, new_lengths=None):
        output, lse = fp.cached_attention(q, k, v, self.cache, new_lengths=new_lengths, **self.options)
        rounded_to = q.dtype if self.options.keys() & {"rope", "q_norm"} else None
        for seq_index in range(len(q)):
            token_count = q.shape[1] if new_lengths is None else int(new_lengths[seq_index])
            new_q, new_k, new_v = (x[seq_index, :token_count] for x in (q, k, v))
            old_k, old_v = self.kv_history[seq_index]
            self.kv_history[seq_index] = [torch.cat([old_k, new_k.float()]), torch.cat([old_v, new_v.float()])]
            pytorch_output, pytorch_lse = self.compute_reference(seq_index, new_q, q.dtype)
            exact_output, exact_lse = self.compute_reference(seq_index, new_q, torch.float64)
            assert_accurate(output[seq_index, :token_count], pytorch_output[0], exact_output[0], "output")
            assert_accurate(lse[seq_index, :, :token_count], pytorch_lse[0], exact_lse[0], "LSE", rounded_to)
            assert not output[seq_index, token_count:].any()
        assert self.cache.lengths.tolist() == [len(k) for k, _ in self.kv_history]

    def compute_reference(self, seq_index, q, dtype):
        options = dict(self.options)
        k, v = self.kv_history[seq_index]
        q, k, norm_eps = q.double(), k.double(), options.pop("norm_eps", 1e-6)
        if (q_norm := options.pop("q_norm", None)) is not None:
            q = fp.reference.rms_norm(q, q_norm, norm_eps)
        if (k_norm := options.pop("k_norm", None)) is not None:
            k = fp.reference.rms_norm(k, k_norm, norm_eps)
        if "alibi_slopes" in options and options["alibi_slopes"].ndim == 2:
            options["alibi_slopes"] = options["alibi_slopes"][seq_index]
        if "key_mask" in options:
            options["key_mask"] = options["key_mask"][seq_index : seq_index + 1, : len(k)]
        return fp.reference.attention(*(x[None].to(dtype) for x in (q, k, v)), causal=True, arithmetic=dtype, **options)


def check_random_steps(device, seed):
    """Run a prefill and four more steps with random options, and a random cache operation after each."""
    random = Random(2000 + seed)
    heads, kv_heads = random.choice([(1, 1), (3, 1), (4, 2)])
    head_dim, value_dim = random.choice([(16, 16), (48, 32)])
    dtype, page_size = random.choice(DTYPES), random.choice([None, 16, 48])
    num_pages = None if page_size is None else random.choice([None, 2 * math.ceil(180 / page_size)])
    paging = {"page_size": page_size, "num_pages": num_pages}
    cache = fp.KVCache(2, 300, kv_heads, head_dim, dtype=dtype, device=device, value_dim=value_dim, **paging)
    options = sample_attention_options(random, 2, heads, head_dim, device)
    if random.random() < 0.4:
        q_norm, k_norm = randn(head_dim, device=device), randn(head_dim, dtype=dtype, device=device)
        options.update(q_norm=q_norm, k_norm=k_norm, norm_eps=0.1)
    checker = StepChecker(fill_with_nan(cache), options)
    for num_tokens in (random.choice([45, 70]), *random.sample([1, 1, 4, 13, 35], 4)):
        new_lengths = random.choice([None, None, [random.randint(0, num_tokens), num_tokens]])
        qkv = make_random_qkv(
            2, num_tokens, num_tokens, heads, kv_heads, head_dim, value_dim, dtype=dtype, device=device
        )
        checker.check_step(*(randomize_strides(x, random) for x in qkv), new_lengths)
        operation, history = random.choice(["none", "none", "reset", "truncate", "reorder"]), checker.kv_history
        if operation == "reset":
            cache.reset([1])
            history[1] = [x[:0] for x in history[1]]
        elif operation == "truncate":
            max_lengths = [random.randint(0, len(k) + 2) for k, _ in history]
            cache.truncate(max_lengths)
            history[:] = [[k[:length], v[:length]] for (k, v), length in zip(history, max_lengths, strict=True)]
        elif operation == "reorder":
            source_indices = random.choice([[1, 0], [0, 0], [1, 1]])
            cache.reorder(source_indices)
            history[:] = [history[source_index] for source_index in source_indices]


@pytest.mark.parametrize("seed", get_round_seeds(8))
def test_random_steps_match_the_reference(device, small_tiles, memory_checks, seed):
    check_random_steps(device, seed)


def test_random_steps_match_the_reference_on_the_sm90_kernel(sm90_inputs, small_tiles, memory_checks):
    for seed in get_round_seeds(3):
        check_random_steps(DEVICE, seed)


@pytest.mark.parametrize("page_size", [None, 16])
def test_lengths_and_indices_may_be_device_tensors(device, memory_checks, monkeypatch, page_size):
    # Without a GPU, this makes the cache treat CPU tensors as device tensors.
    for module_name in ("index_arguments", "kv_cache"):
        monkeypatch.setattr(f"flashpos.cache.{module_name}.is_host_readable", lambda values: False)
    cache = fp.KVCache(3, 100, 1, 16, device=device, page_size=page_size, num_pages=page_size and 9)
    checker = StepChecker(fill_with_nan(cache), {"rope": ROPE})
    new_lengths = torch.tensor([20, 3, 0], device=device)
    if page_size:
        with pytest.raises(ValueError, match="reserve"):
            checker.check_step(*make_random_qkv(3, 20, 20, 1, 1, 16, device=device), new_lengths)
    cache.reserve(40)
    checker.check_step(*make_random_qkv(3, 20, 20, 1, 1, 16, device=device), new_lengths)

    cache.reorder(torch.tensor([1, 0, 0], device=device))
    cache.truncate(torch.tensor([9, 18, 50], device=device))
    cache.reset(torch.tensor([0], device=device))
    checker.kv_history = [[x[:length] for x in checker.kv_history[0]] for length in (0, 18, 20)]
    checker.check_step(*make_random_qkv(3, 2, 2, 1, 1, 16, device=device))

    cache.reorder(torch.tensor([0, 7, 2], device=device))  # Index 7 is out of range.
    output = fp.cached_attention(*make_random_qkv(3, 1, 1, 1, 1, 16, device=device), cache)
    assert output.isnan().flatten(1).all(1).tolist() == [False, True, False]
    cache.reset()
    assert cache.lengths.tolist() == [0, 0, 0]


def test_key_mask_excludes_nan_in_left_padding(device, small_tiles, memory_checks):
    key_mask = torch.arange(100, device=device) >= torch.tensor([[50], [0]], device=device)
    cache = fp.KVCache(2, 100, 1, 16, device=device)
    checker = StepChecker(cache, {"key_mask": key_mask, "rope": ROPE, "alibi_slopes": torch.ones(2, device=device)})
    q, k, v = make_random_qkv(2, 90, 90, 2, 1, 16, device=device)
    k[0, :50] = v[0, :50] = math.nan
    checker.check_step(q, k, v)
    checker.check_step(*make_random_qkv(2, 1, 1, 2, 1, 16, device=device))


@pytest.mark.parametrize("num_tokens", [5, 40])
def test_multi_token_step_is_three_launches(kernels, num_tokens):
    cache = fp.KVCache(1, 1100, 1, 16, device=DEVICE, page_size=16)
    options = {"alibi_slopes": randn(2).abs(), "k_norm": randn(16), "key_mask": randn(1, 50) > 0}
    fp.cached_attention(*make_random_qkv(1, num_tokens, num_tokens, 2, 1, 16), cache, rope=ROPE, **options)
    attention_kernels = ["decode_kernel", "merge_kernel"] if num_tokens <= 16 else ["forward_kernel", "commit_kernel"]
    assert kernels == ["append_kernel", *attention_kernels]


def test_append_to_cache_returns_rotated_q_and_stores_k_and_v(device):
    cache = fp.KVCache(2, 40, 1, 16, device=device)
    q, k, v = make_random_qkv(2, 21, 21, 3, 1, 16, device=device)
    q_norm = randn(16, device=device)
    rotated_chunks = [
        fp.append_to_cache(q[:, chunk], k[:, chunk], v[:, chunk], cache, rope=ROPE, q_norm=q_norm)
        for chunk in (slice(20), slice(20, 21))
    ]
    expected_q, expected_k = fp.reference.apply_rope(fp.reference.rms_norm(q, q_norm, 1e-6), k, ROPE)
    actual = torch.cat(rotated_chunks, 1), cache.keys[:, :21], cache.values[:, :21]
    torch.testing.assert_close(actual, (expected_q, expected_k, v))
    assert cache.lengths.tolist() == [21, 21]


def test_fp8_quantization_matches_pytorch_and_saturates(device):
    representable = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    lower, upper = representable[:-1], representable[1:]
    ties = (lower + upper) / 2
    edge_cases = torch.tensor([449, 1e9, math.inf, 1e-9, 1e-40, 464, math.nan])
    magnitudes = torch.cat([representable, ties, ties.nextafter(upper), ties.nextafter(lower), edge_cases])
    x = torch.cat([magnitudes, -magnitudes]).view(1, 64, 1, 16).to(device)
    cache = fp.KVCache(1, 64, 1, 16, dtype=FP8, device=device, key_scale=0.5, value_scale=1)
    fp.append_to_cache(x, x / 2, x, cache)
    expected = x.clamp(-448, 448).where(x.isfinite(), math.nan).to(FP8).float()
    for stored in (cache.keys, cache.values):
        torch.testing.assert_close(stored.float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "page_size", "key_scale"), [(torch.float16, 16, None), (torch.float32, None, 0.01)])
def test_fp8_scales_are_per_token_and_head(device, small_tiles, memory_checks, dtype, page_size, key_scale):
    """Magnitudes span 1e-3 to 1e3, and differ 10 times between heads. Each keeps fp8's relative error of 2^-4."""
    cache_options = {"dtype": FP8, "device": device, "value_dim": 48, "page_size": page_size, "key_scale": key_scale}
    cache = fill_with_nan(fp.KVCache(2, 48, 2, 24, **cache_options))
    rope, slopes = fp.Rope(24, pairing="half", rotary_dim=8), torch.tensor([2.0, 0.5], device=device)
    q, k, v = make_random_qkv(2, 41, 41, 2, 2, 24, 48, device=device)
    magnitudes = 10 ** (torch.rand(2, 41, 1, 1, device=device) * 5 - 3) * torch.tensor([[1], [10]], device=device)
    q, k, v = (x.to(dtype) for x in (q / 1000, k if key_scale else k * magnitudes, v * magnitudes))
    v[0, 3] = 0

    # `reorder` swaps the two sequences between the steps. It and `grow` must move the scales too.
    prefill_output = fp.cached_attention(q[:, :40], k[:, :40], v[:, :40], cache, rope=rope, alibi_slopes=slopes)
    cache.reorder([1, 0])
    if page_size is None:
        cache.grow(50)
    swapped_qkv = (x[:, 40:].flip(0) for x in (q, k, v))
    decode_output = fp.cached_attention(*swapped_qkv, cache, rope=rope, alibi_slopes=slopes).flip(0)

    def dequantize(quantized, scales):
        x = quantized.float() * (key_scale if scales is None else scales[..., None])
        if page_size is not None:
            x = x[cache.block_table.long()].flatten(1, 2)
        return x[:, :41].flip(0)

    keys, values = dequantize(cache.keys, cache.key_scales), dequantize(cache.values, cache.value_scales)
    rotated_q, rotated_k = fp.reference.apply_rope(q.float(), k.float(), rope)
    for actual, expected in ((keys, rotated_k), (values, v.float())):
        assert ((actual - expected).norm(dim=-1) <= 2**-4 * expected.norm(dim=-1)).all()
    pytorch_output, exact_output = (
        fp.reference.attention(
            *(x.to(arithmetic) for x in (rotated_q, keys, values)),
            causal=True,
            alibi_slopes=slopes,
            arithmetic=arithmetic,
        )
        for arithmetic in (dtype, torch.float64)
    )
    assert_accurate(torch.cat([prefill_output, decode_output], 1), pytorch_output, exact_output)


@pytest.mark.parametrize("value_scale", [None, 1.0])
def test_fp8_keeps_infinity_non_finite(device, value_scale):
    q, k, v = make_random_qkv(2, 3, 3, 1, 1, 16, device=device)
    v[0, 0, 0, 5] = math.inf
    cache = fp.KVCache(2, 16, 1, 16, dtype=FP8, device=device, value_scale=value_scale)
    output = fp.cached_attention(q, k, v, cache)
    assert output[..., 0, 5].isfinite().tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize("arch", [90, pytest.param(80, marks=requires_interpreter)])
def test_fp8_attention_matches_the_reference_on_representable_values(device, small_tiles, monkeypatch, arch):
    monkeypatch.setattr(launch, "INTERPRETED_TARGET", launch.INTERPRETED_TARGET._replace(arch=arch))
    cache = fp.KVCache(1, 100, 1, 32, dtype=FP8, device=device, page_size=16, key_scale=0.25, value_scale=2)
    checker = StepChecker(fill_with_nan(cache), {"alibi_slopes": torch.tensor([1.0, 0.5], device=device)})
    for num_tokens in (90, 1):
        q, k, v = make_random_qkv(1, num_tokens, num_tokens, 2, 1, 32, dtype=torch.float16, device=device)
        checker.check_step(q, (k * 4).to(FP8).half() / 4, (v / 2).to(FP8).half() * 2)


@pytest.mark.parametrize("paging", [{}, {"page_size": 16}, {"page_size": 16, "num_pages": 3}])
def test_step_on_a_full_cache_raises_and_changes_nothing(device, paging):
    cache = fp.KVCache(2, 20, 1, 16, device=device, **paging)
    fp.cached_attention(*make_random_qkv(2, 19, 19, 1, 1, 16, device=device), cache, new_lengths=[19, 15])
    tensors_before = clone_cache_tensors(cache)
    new_lengths = [0, 2] if "num_pages" in paging else None  # This exceeds `num_pages`, and None `max_length`.
    for full_cache in (cache, copy.deepcopy(cache)):
        with pytest.raises(ValueError, match="full"):
            fp.cached_attention(*make_random_qkv(2, 2, 2, 1, 1, 16, device=device), full_cache, new_lengths=new_lengths)
    assert all(map(torch.equal, tensors_before, clone_cache_tensors(cache)))
    fp.cached_attention(*make_random_qkv(2, 1, 1, 1, 1, 16, device=device), cache)
    assert cache.lengths.tolist() == [20, 16]


@pytest.mark.parametrize("num_tokens", [2, 20])
def test_invalid_length_or_page_fails_only_its_sequence(device, memory_checks, num_tokens):
    block_table = torch.arange(18, dtype=torch.int32, device=device).view(6, 3)
    cache = fp.KVCache(6, 48, 1, 16, device=device, page_size=16, block_table=block_table)
    # Sequences 0, 3 and 4 have invalid lengths, and 1 and 2 invalid pages. Sequence 5 never accesses its invalid page.
    initial_lengths = [47, 17, 17, -5, 2**31 - 1, 0]
    cache.lengths.copy_(torch.tensor(initial_lengths))
    block_table[1, 1], block_table[2, 0], block_table[5, 2] = 18, -1, -1
    q, k, v = make_random_qkv(6, num_tokens, num_tokens, 1, 1, 16, device=device)
    output, lse = fp.cached_attention(q, k, v, cache, rope=ROPE, return_lse=True)
    assert output[:5].isnan().all()
    assert lse[:5].isnan().all()
    torch.testing.assert_close(output[5], fp.reference.attention(q, k, v, causal=True, rope=ROPE)[5])
    assert cache.lengths.tolist() == [*initial_lengths[:5], num_tokens]
    assert cache.failed.tolist() == [True] * 5 + [False]


@pytest.mark.parametrize("rope", [None, fp.Rope(16, pairing="half", rotary_dim=8)])
def test_failed_append_returns_nan_q_and_sets_failed(device, memory_checks, rope):
    """Sequence 0 writes to an invalid page, 1 overflows, and 2 has an invalid page that the append does not access."""
    block_table = torch.tensor([[0, -1], [1, 2], [-1, 3]], dtype=torch.int32, device=device)
    cache = fp.KVCache(3, 32, 1, 16, device=device, page_size=16, num_pages=4, block_table=block_table)
    cache.lengths.copy_(torch.tensor([12, 30, 16]))
    q, k, v = make_random_qkv(3, 8, 8, 2, 1, 16, device=device)
    rotated_q = fp.append_to_cache(q, k, v, cache, rope=rope)
    assert rotated_q[:2].isnan().all() and rotated_q[2].isfinite().all()
    assert (cache.failed.tolist(), cache.lengths.tolist()) == ([True, True, False], [12, 30, 24])
    cache.reset([0])
    fp.append_to_cache(None, k[:, :1], v[:, :1], cache, rope=rope)
    assert cache.failed.tolist() == [False, True, False]
    fp.append_to_cache(None, k, v, cache, rope=rope)
    assert (cache.failed.tolist(), cache.lengths.tolist()) == ([False, True, True], [9, 31, 25])


@pytest.mark.parametrize("cache_kind", ["contiguous", "small pool", "external block table", "assigned lengths"])
def test_untracked_write_to_lengths_causes_no_spurious_full_error(cache_kind):
    paging = {
        "small pool": {"page_size": 16, "num_pages": 1},
        "external block table": {"page_size": 16, "block_table": torch.tensor([[0, 1]], dtype=torch.int32)},
    }.get(cache_kind, {})
    cache = fp.KVCache(1, 32, 1, 16, **paging)
    if cache_kind == "assigned lengths":
        cache.lengths = torch.zeros(1, dtype=torch.int32)
    for _ in range(5):
        StepChecker(cache, {"rope": ROPE}).check_step(*make_random_qkv(1, 12, 12, 1, 1, 16, device="cpu"))
        cache.lengths.data.zero_()  # `.data` bypasses the version counter.
    with pytest.raises(ValueError, match="full"):
        fp.cached_attention(*make_random_qkv(1, 33, 33, 1, 1, 16, device="cpu"), cache)


def test_reorder_copies_tokens_beyond_the_host_lengths():
    cache = fp.KVCache(2, 32, 1, 16)
    cache.values[0] = 7
    cache.lengths.data[0] = 20
    cache.reorder([0, 0])
    assert (cache.values[1, :20] == 7).all()


@pytest.mark.parametrize("first_layer", [0, 1])
def test_shared_lengths_must_be_restored_between_layers(first_layer):
    caches = [fp.KVCache(1, 16, 1, 16) for _ in range(2)]
    qkv = make_random_qkv(1, 8, 8, 1, 1, 16, device="cpu")
    shared_lengths = caches[1].lengths = caches[0].lengths
    first, second = (StepChecker(caches[layer], {"rope": ROPE}) for layer in (first_layer, 1 - first_layer))
    first.check_step(*qkv)
    with pytest.raises(ValueError, match="give each layer its own"):
        second.check_step(*qkv)
    for checker, length in ((second, 0), (first, 8), (second, 8)):
        shared_lengths.data.fill_(length)
        checker.check_step(*qkv)


def test_external_block_table_may_share_pages_and_omit_those_outside_the_window(device, memory_checks):
    block_table = torch.tensor([[4, 2, 0], [4, 2, 1]], dtype=torch.int32, device=device)
    cache = fp.KVCache(2, 48, 1, 16, device=device, page_size=16, num_pages=5, block_table=block_table)
    checker = StepChecker(fill_with_nan(cache), {"window": (10, 0)})
    checker.check_step(*make_random_qkv(2, 32, 32, 1, 1, 16, device=device), [32, 0])
    cache.lengths[1] = 32
    checker.kv_history[1] = checker.kv_history[0]
    block_table[:, 0] = -1
    checker.check_step(*make_random_qkv(2, 1, 1, 1, 1, 16, device=device))


def test_grow_preserves_the_contents(device):
    cache = fp.KVCache(1, 20, 1, 16, device=device)
    checker = StepChecker(cache, {"rope": ROPE})
    with torch.inference_mode():
        checker.check_step(*make_random_qkv(1, 20, 20, 1, 1, 16, device=device))
        cache.grow(23)
    checker.check_step(*make_random_qkv(1, 3, 3, 1, 1, 16, device=device))


def test_rope_frequencies_must_be_constant_up_to_max_length(device):
    rope = fp.Rope(16, pairing="half", scaling=fp.DynamicNTK(2, 16))
    qkv = make_random_qkv(1, 3, 3, 1, 1, 16, device=device)
    cache = fp.KVCache(1, 32, 1, 16, device=device)
    with pytest.raises(ValueError, match="at_length"):
        fp.cached_attention(*qkv, cache, rope=rope)
    StepChecker(cache, {"rope": rope.at_length(32)}).check_step(*qkv)
    StepChecker(fp.KVCache(1, 16, 1, 16, device=device), {"rope": rope}).check_step(*qkv)


def test_exception_in_a_step_rolls_back_the_host_lengths(kernels, monkeypatch):
    cache = fp.KVCache(1, 2, 1, 16, device=DEVICE)
    qkv = make_random_qkv(1, 2, 2, 1, 1, 16)
    with monkeypatch.context() as failure_patch:
        failure_patch.setattr(codegen, "_allocate", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fp.cached_attention(*qkv, cache)
    StepChecker(cache, {}).check_step(*qkv)


@requires_gpu
@pytest.mark.parametrize("paging", [{}, {"page_size": 16, "num_pages": 200}])
def test_cuda_graph_replay_matches_eager_as_lengths_increase(kernels, paging):
    graph_cache, eager_cache = (
        fp.KVCache(2, 2000, 2, 64, dtype=torch.float16, device=DEVICE, **paging) for _ in range(2)
    )
    options = {"rope": fp.Rope(64, pairing="half"), "alibi_slopes": fp.alibi_slopes(8, device=DEVICE)}
    prefill_qkv = make_random_qkv(2, 1200, 1200, 8, 2, 64, dtype=torch.float16)
    decode_qkv = make_random_qkv(2, 1, 1, 8, 2, 64, dtype=torch.float16)
    for cache in (graph_cache, eager_cache):
        cache.reserve(1300)
        fp.cached_attention(*prefill_qkv, cache, new_lengths=[1200, 700], **options)
        fp.cached_attention(*decode_qkv, cache, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = fp.cached_attention(*decode_qkv, graph_cache, **options)
    for _ in range(40):
        for x in decode_qkv:
            x.normal_()
        graph.replay()
        assert torch.equal(output, fp.cached_attention(*decode_qkv, eager_cache, **options))
    assert graph_cache.lengths.tolist() == [1241, 741]
