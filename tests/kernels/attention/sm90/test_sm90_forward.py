"""The sm90 kernel against float64 over many tiles, and injected faults that its emulator and self-test must detect."""

import functools
import itertools
import math
from random import Random

import pytest
import torch

import flashpos as fp
from flashpos_kernels.attention.sm90.config import SM90_KERNEL_NAME, Sm90Specialization
from flashpos_kernels.attention.sm90.self_test import make_self_test_case
from flashpos_kernels.runtime import launch, self_test, self_test_cache
from flashpos_kernels.runtime.codegen import record_launches
from support import (
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_accurate,
    get_round_seeds,
    make_random_qkv,
    randn,
    requires_interpreter,
)

SEQLENS = [17, 128, 255, 400, 640, *([1536, 2500] if ON_GPU else [])]
FP16 = {"dtype": torch.float16}


def assert_forward_matches(function_name, *arguments, implementation=None, **options):
    """Check the output and the LSE of `implementation`, by default `fp.<function_name>`, against the reference."""
    reference = getattr(fp.reference, function_name)
    implementation = implementation or getattr(fp, function_name)
    dtype = arguments[0].dtype
    options = options | {"return_lse": True}
    exact = reference(*(x.double() if x.is_floating_point() else x for x in arguments), **options)
    baseline = reference(*arguments, **options, arithmetic=dtype)
    actual = implementation(*arguments, **options)
    for results in zip(actual, baseline, exact, strict=True):
        assert_accurate(*results, rounded_to=dtype if "rope" in options else None)


def add_outlier_keys(k, random):
    """Scale some keys so that their scores overflow the fixed-max path and force the online softmax."""
    for _ in range(random.choice([0, 1, 6])):
        k[..., random.randrange(k.shape[-3]), :, :] *= random.choice([4, 12])
    k.clamp_(-200, 200)


@pytest.mark.parametrize("seed", get_round_seeds(18))
def test_random_calls_match_reference(sm90_kernel, small_tiles, memory_checks, seed):
    random = Random(5000 + seed)
    entry_point = ("plain", "packed", "cache")[seed % 3]
    head_dim, value_dim = random.choice([(64, 64), (128, 128), (128, 128), (256, 256), (96, 96), (192, 128), (72, 72)])
    num_heads, num_kv_heads = random.choice([(1, 1), (2, 1)])
    head_shape = num_heads, num_kv_heads, head_dim, value_dim
    dtype = random.choice(DTYPES[1:])
    candidate_options = {
        "alibi_slopes": fp.alibi_slopes(num_heads, device=DEVICE) * random.choice([1, 64, -0.1]),
        "rope": fp.Rope(head_dim, pairing=random.choice(["half", "interleaved"]), scaling=fp.YaRN(4, 64)),
        "window": (random.choice([0, 50, 300]), random.choice([0, 200])),
        "softcap": 30.0,
        "sinks": randn(num_heads),
        "scale": -0.05,
    }
    options = {name: value for name, value in candidate_options.items() if random.random() < 0.35}
    options["causal"] = entry_point == "cache" or random.random() < 0.5
    if entry_point == "packed":
        seqlens_q = [random.choice([0, 1, 40, 128, 300]) for _ in range(3)] + [140]
        seqlens_k = random.choice([seqlens_q, [seqlen + random.choice([0, 77, 300]) for seqlen in seqlens_q]])
        cu_seqlens = [
            torch.tensor([0, *itertools.accumulate(seqlens)], device=DEVICE) for seqlens in (seqlens_q, seqlens_k)
        ]
        q, k, v = make_random_qkv(None, sum(seqlens_q) + 9, sum(seqlens_k) + 9, *head_shape, dtype=dtype)
        add_outlier_keys(k, random)
        k[-9:], v[-9:] = math.nan, math.nan
        assert_forward_matches("packed_attention", q, k, v, *cu_seqlens, **options)
        return

    seqlens = random.choices(SEQLENS, k=2)
    has_more_queries = entry_point == "plain" and random.random() < 0.2
    seqlen_q, seqlen_k = sorted(seqlens, reverse=has_more_queries)
    q, k, v = make_random_qkv(2, seqlen_q, seqlen_k, *head_shape, dtype=dtype)
    add_outlier_keys(k, random)
    if random.random() < 0.4:
        key_mask = torch.arange(seqlen_k) >= torch.randint(seqlen_k // 2, (2, 1))
        key_mask &= torch.rand(2, seqlen_k) < random.choice([1, 0.5])
        k[~key_mask], v[~key_mask] = math.nan, math.nan
        options["key_mask"] = key_mask.to(DEVICE)

    def attend_with_cache(q, k, v, causal, **options):
        page_size = random.choice([None, 16, 48, 256])
        cache = fp.KVCache(
            2, seqlen_k, num_kv_heads, head_dim, device=DEVICE, dtype=dtype, page_size=page_size, value_dim=value_dim
        )
        cache.storage.keys.fill_(math.nan)
        cache.values.fill_(math.nan)
        fp.append_to_cache(None, k[:, :-seqlen_q], v[:, :-seqlen_q], cache, rope=options.get("rope"))
        results = fp.cached_attention(q, k[:, -seqlen_q:], v[:, -seqlen_q:], cache, **options)
        assert cache.lengths.tolist() == [seqlen_k, seqlen_k]
        return results

    implementation = attend_with_cache if entry_point == "cache" else None
    assert_forward_matches("attention", q, k, v, implementation=implementation, **options)


@pytest.mark.parametrize(
    ("rope", "positions", "rotates_q"),
    [
        (fp.Rope(64, pairing="half"), 10**7, True),
        (fp.Rope(64, pairing="interleaved"), torch.int64, True),
        (fp.Rope(64, pairing="half"), torch.int32, False),
        (fp.Rope(64, pairing="half", rotary_dim=32), None, False),
        (fp.RopeTables(*randn(2, 200, 32), head_dim=64, pairing="half"), None, False),
    ],
)
def test_rope_needs_no_extra_launch(sm90_kernel, rope, positions, rotates_q):
    if isinstance(positions, torch.dtype):
        positions = torch.randint(10**6, (2, 200), dtype=positions, device=DEVICE)
    with record_launches() as launches:
        assert_forward_matches(
            "attention", *make_random_qkv(2, 150, 200, 2, 1, 64, **FP16), rope=rope, positions=positions
        )
    assert [record.name for record in launches] == ["work_tiles_kernel", "sm90_forward_kernel"]
    assert bool(launches[1].self_test.specializations[0].pairing) == rotates_q


def test_prefill_with_cache_takes_three_launches(sm90_kernel, kernels):
    cache = fp.KVCache(1, 1100, 1, 64, device=DEVICE, page_size=16, **FP16)
    fp.cached_attention(*make_random_qkv(1, 300, 300, 1, 1, 64, **FP16), cache, alibi_slopes=randn(1).abs())
    assert kernels == ["append_kernel", "work_tiles_kernel", "sm90_forward_kernel"]


def test_nn_compat_and_patched_models_use_sm90_kernel(sm90_kernel, kernels):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=64, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    model = transformers.LlamaModel(config).to(DEVICE, torch.float16)
    layer = fp.nn.Attention(64, 1, rope=fp.Rope(64, pairing="half"), device=DEVICE, **FP16)
    layer(randn(1, 20, 64, **FP16))
    fp.compat.flash_attn_qkvpacked_func(randn(1, 20, 3, 1, 64, **FP16))
    fp.hf.patch(model)(torch.zeros(1, 20, dtype=torch.long, device=DEVICE))
    assert kernels.count("sm90_forward_kernel") == 3


def test_unsupported_inputs_fall_back_to_triton_kernel(sm90_kernel, kernels):
    q, k, v = make_random_qkv(1, 40, 40, 1, 1, 64, **FP16)
    fp.attention(q, k, v)
    fp.attention(q.float(), k.float(), v.float())
    fp.attention(q[..., 1:], k[..., 1:], v)  # Misaligned for TMA.
    fp.attention(q, k, v[..., :12])  # value_dim is not a multiple of 8.
    assert kernels == ["work_tiles_kernel", "sm90_forward_kernel", *["forward_kernel"] * 3]


def test_results_do_not_depend_on_which_program_takes_which_work_tile(sm90_kernel, monkeypatch):
    tensors = make_random_qkv(1, 300, 300, 2, 1, 64, **FP16)
    target = launch.get_current_target()
    results = []
    for program_count in (1, 4, 6):
        monkeypatch.setattr(launch, "get_current_target", functools.partial(target._replace, num_sms=program_count))
        launch.clear_plan_cache()
        with record_launches() as launches:
            results.append(fp.attention(*tensors, causal=True, return_lse=True))
        assert launches[-1].num_programs == program_count
    launch.clear_plan_cache()
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


BASE_SPECIALIZATION = Sm90Specialization("float16", 64, 64, False, False, False, 0, "", False)
SPECIALIZATIONS = [
    BASE_SPECIALIZATION._replace(alibi=True, key_mask=True),
    BASE_SPECIALIZATION._replace(head_dim=256, value_dim=72, softcap=True, page_size=24),
    BASE_SPECIALIZATION._replace(pairing="interleaved", positions=True),
]


@pytest.mark.parametrize("specialization", SPECIALIZATIONS)
def test_self_test_passes_on_its_specialization_and_preserves_rng_state(sm90_kernel, specialization):
    tested_launches = []
    rng_state = torch.get_rng_state()
    case = make_self_test_case(*specialization, torch.device(DEVICE))
    assert self_test.run_self_test(SM90_KERNEL_NAME, case, tested_launches.append) == self_test_cache.PASSED
    assert tested_launches[0].self_test.specializations[0] == specialization
    assert torch.equal(torch.get_rng_state(), rng_state)


# Each fault is (source text, replacement). The emulator replaces the first occurrence in each module of the kernel.
PLANTED_FAULTS = {
    "no overflow check": ("gl.max(tile_row_sum, 0) > CONFIG.max_row_sum", "False"),
    "wrong bias sign on the fixed-max path": ("UNMASKED_LEFT, slope, -slope", "UNMASKED_LEFT, slope, slope"),
    "masked V rows are not zeroed": ("gl.where(is_unmasked[:, None], v, gl.zeros_like(v))", "v"),
    "V is released before its GEMM completes": (
        "            tile_kind = tile_tag & TILE_KIND_BITS\n",
        "            tile_kind = tile_tag & TILE_KIND_BITS\n            consumer_release(shared.v, kv_iteration)\n",
    ),
    "no wait for an empty V stage": ("    producer_acquire(shared.v, kv_iteration)\n", ""),
    "stale mbarrier phase for the second work tile": ("full.index(0), work_iteration & 1)", "full.index(0), 0)"),
    "no initial ping-pong arrival": ("    if WARPGROUP == 1:\n        _arrive_ping_pong_barrier(WARPGROUP)\n", ""),
    "no row mask on the output store": ("(store_row < num_stored_rows)[:, None] & ", ""),
}


@requires_interpreter
@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_emulated_self_test_detects_injected_fault(kernels, fault):
    from flashpos_bench.simulation.emulator import emulate_sm90

    case = make_self_test_case(*BASE_SPECIALIZATION._replace(alibi=True), torch.device("cpu"))
    with (
        emulate_sm90(source_edit=PLANTED_FAULTS[fault]),
        pytest.raises(AssertionError, match=r"wrong|deadlock|bounds|arrivals"),
    ):
        assert self_test.run_self_test(SM90_KERNEL_NAME, case, lambda _: None) == self_test_cache.PASSED, "wrong"
