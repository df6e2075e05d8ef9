"""ALiBi tile pruning: it changes no result beyond rounding, and it saves the expected work."""

import math

import pytest
import torch

import flashpos as fp
from flashpos.distributed import deal_heads
from flashpos_kernels.runtime.codegen import record_launches
from support import DEVICE, ON_GPU, assert_accurate, assert_matches_reference, make_random_qkv, requires_interpreter

if not ON_GPU:
    from flashpos_bench.simulation.counts import count_work

SEQLEN = 208
SLOPES = torch.tensor([1.0], device=DEVICE)


# A modifier is a function of (q, k, v, options) that changes unit-normal inputs in place.


def make_outlier_modifier(key_index, query_index=-1):
    """Return a modifier that aligns one key with one query, with a score that exceeds any ALiBi penalty."""

    def set_outlier_key(q, k, v, options):
        query = q[0, query_index, 0]
        k[0, key_index, 0] = query * 4 * (SEQLEN + 5) / query.square().sum()

    return set_outlier_key


def make_options_modifier(**overrides):
    return lambda q, k, v, options: options.update(overrides)


def make_mask_modifier(start, end):
    """Return a modifier that masks keys [start, end)."""
    key_index = torch.arange(SEQLEN, device=DEVICE)
    return make_options_modifier(key_mask=((key_index < start) | (key_index >= end))[None])


def lower_diagonal_scores(q, k, v, options):
    q[..., 0], k[:, 40:, :, 0] = 20, -30


def negate_scale(q, k, v, options):
    make_outlier_modifier(40)(-q, k, v, options)
    options["scale"] = -0.25


def underflow_squared_key_norms(q, k, v, options):
    make_outlier_modifier(40)(q, k, v, options)
    k *= 1e-26
    q *= 1e17
    options["scale"] = 0.25e9


def increase_norms_with_distance(q, k, v, options):
    """Give every distant key a probability just below the error budget, so that only their sum exceeds it."""
    for x in (q, k, v):
        x.zero_()
    q[..., 0] = 4
    k[0, :170, 0, 0] = SEQLEN - 1 - torch.arange(170) - 12.0
    v[0, :170] = 100


CASES = {
    "unit normal": make_options_modifier(),
    "outlier first key": make_outlier_modifier(0),
    "outlier distant key": make_outlier_modifier(40),
    "outlier future key": make_outlier_modifier(SEQLEN - 20, query_index=3),
    "low diagonal scores": lower_diagonal_scores,
    "zero slope": make_options_modifier(alibi_slopes=SLOPES * 0),
    "negative slope": make_options_modifier(alibi_slopes=SLOPES * -0.1),
    "negative scale": negate_scale,
    "squared norm underflow": underflow_squared_key_norms,
    "norms increase with distance": increase_norms_with_distance,
    "masked diagonal": make_mask_modifier(60, 190),
    "right padding": make_mask_modifier(70, SEQLEN),
    "left padding": make_mask_modifier(0, 130),
    "soft cap": make_options_modifier(softcap=3.0),
}
FP16_CASES = [case for case in CASES if case != "squared norm underflow"]
CAUSAL_CASES = {
    "outlier first key",
    "low diagonal scores",
    "zero slope",
    "negative slope",
    "masked diagonal",
    "left padding",
}
# The bound excludes no key in these cases, so they check that no tile is pruned.
UNPRUNABLE_CASES = {
    "zero slope",
    "negative slope",
    "low diagonal scores",
    "squared norm underflow",
    "norms increase with distance",
}


def make_inputs(case):
    """Return ([q, k, v], options) for the entry `case` of CASES."""
    tensors = make_random_qkv(1, SEQLEN, SEQLEN, 1, 1, 16)
    options = {"alibi_slopes": SLOPES}
    CASES[case](*tensors, options)
    return tensors, options


@pytest.mark.parametrize("case", FP16_CASES)
def test_pruned_results_and_gradients_match_reference(kernels, small_tiles, case):
    """Use fp16: the scores reach hundreds, and recomputing them in the backward pass has an error of 2^-24 of that."""
    tensors, options = make_inputs(case)
    tensors = [x.half() for x in tensors]
    assert_matches_reference("attention", *tensors, causal=case in CAUSAL_CASES, return_lse=True, **options)
    assert "key_norms_kernel" in kernels


@pytest.mark.parametrize("case", FP16_CASES)
def test_sm90_kernel_prunes_tiles_and_matches_reference(sm90_kernel, kernels, small_tiles, monkeypatch, case):
    monkeypatch.setitem(globals(), "SEQLEN", 520)
    monkeypatch.setitem(CASES, "outlier future key", make_outlier_modifier(500, query_index=3))
    tensors, options = make_inputs(case)
    if "key_mask" in options:
        options["key_mask"] = options["key_mask"].repeat_interleave(3, 1)[:, :SEQLEN]
    options |= {"causal": case in CAUSAL_CASES, "return_lse": True}
    tensors = [x.half() for x in tensors]
    baseline = fp.reference.attention(*tensors, **options, arithmetic=torch.float16)
    exact = fp.reference.attention(*(x.double() for x in tensors), **options)
    for results in zip(fp.attention(*tensors, **options), baseline, exact, strict=True):
        assert_accurate(*results)
    assert "key_norms_kernel" in kernels
    if case == "unit normal":
        # A NaN in V reaches every row that visits its tile, however small its probability.
        tensors[2][:, 130] = math.nan
        assert fp.attention(*tensors, **options)[0][:, 400:].isfinite().all()


def assert_pruning_changes_only_visited_tiles(case, attend, v):
    """Check that pruning preserves the output of `attend(v, skip_tiles)`, and that it skips tiles if `case` allows."""
    pruned, dense = attend(v, True), attend(v, False)
    # With `dense` as both the baseline and the exact result, the tolerance is only the rounding floor.
    assert_accurate(pruned, dense, dense.double())
    # Channel c of V is NaN in block c of 16 keys, so an output row has one NaN for each block that it visits.
    is_own_block = torch.arange(SEQLEN, device=DEVICE)[:, None, None] // 16 == torch.arange(16, device=DEVICE)
    probe_v = v.masked_fill(is_own_block, math.nan)
    pruned_count, dense_count = (int(attend(probe_v, skip_tiles).isnan().sum()) for skip_tiles in (True, False))
    assert pruned_count == dense_count if case in UNPRUNABLE_CASES else pruned_count < dense_count


@pytest.mark.parametrize("case", CASES)
def test_pruned_and_dense_outputs_agree(kernels, small_tiles, case):
    (q, k, v), options = make_inputs(case)

    def attend(v, skip_tiles):
        return fp.attention(q[:, -64:], k, v, causal=True, skip_tiles=skip_tiles, **options)

    assert_pruning_changes_only_visited_tiles(case, attend, v)


# The cases that run on a paged cache. The others use a contiguous one.
PAGED_CASES = {"unit normal", "norms increase with distance", "masked diagonal", "right padding"}


@pytest.mark.parametrize("case", CASES)
def test_pruned_and_dense_outputs_agree_with_cache(kernels, small_tiles, case):
    (q, k, v), options = make_inputs(case)

    def attend(v, skip_tiles):
        cache = fp.KVCache(1, SEQLEN, 1, 16, device=DEVICE, page_size=16 if case in PAGED_CASES else None)
        fp.append_to_cache(None, k[:, :-20], v[:, :-20], cache)
        steps = [[x[:, tokens] for x in (q, k, v)] for tokens in (slice(-20, -1), [-1])]
        return torch.cat([fp.cached_attention(*step, cache, skip_tiles=skip_tiles, **options) for step in steps], 1)

    assert_pruning_changes_only_visited_tiles(case, attend, v)


@pytest.mark.parametrize("causal", [False, True])
def test_more_queries_than_keys_matches_reference(kernels, small_tiles, causal):
    assert_matches_reference("attention", *make_random_qkv(1, 190, 100, 1, 1, 16), causal=causal, alibi_slopes=SLOPES)


def test_key_norms_include_rope_attention_factor(kernels, small_tiles):
    rope = fp.Rope(16, pairing="half", scaling=fp.Frequencies([0.0] * 8, attention_factor=4))
    (q, k, v), options = make_inputs("outlier distant key")
    cache = fp.KVCache(1, SEQLEN, 1, 16, device=DEVICE)
    fp.append_to_cache(None, k[:, :-1] / 4, v[:, :-1], cache, rope=rope)
    out = fp.cached_attention(q[:, -1:] / 4, k[:, -1:] / 4, v[:, -1:], cache, rope=rope, **options)
    torch.testing.assert_close(out, fp.reference.attention(q[:, -1:], k, v, **options), rtol=0, atol=1e-4)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_distant_nan_key_is_not_pruned(kernels, small_tiles, softcap):
    q, k, v = make_random_qkv(1, 20, SEQLEN, 1, 1, 16)
    k[0, 40] = math.nan
    assert fp.attention(q, k, v, causal=True, alibi_slopes=SLOPES, softcap=softcap).isnan().all()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("write_method", ["data", "earlier alias", "assignment", "data and refresh_norms"])
def test_externally_written_keys_are_not_pruned_with_stale_norms(kernels, small_tiles, write_method, compiled):
    (q, k, v), options = make_inputs("outlier distant key")
    cache = fp.KVCache(1, SEQLEN, 1, 16, device=DEVICE)
    alias = cache.keys.data if write_method == "earlier alias" else None
    refreshes_norms = write_method == "data and refresh_norms"

    def attend(tokens):
        return fp.cached_attention(q[:, tokens], k[:, tokens], v[:, tokens], cache, **options)

    run_step = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    fp.append_to_cache(None, k[:, :-2] * 0, v[:, :-2], cache)
    run_step(slice(-2, -1))
    if write_method == "assignment":
        cache.keys = k.clone()
    else:
        (cache.keys.data if alias is None else alias)[:, :-1] = k[:, :-1]
    if refreshes_norms:
        cache.refresh_norms()
    out = run_step(slice(-1, None))
    torch.testing.assert_close(out, fp.reference.attention(q[:, -1:], k, v, **options), rtol=0, atol=1e-4)
    assert (cache.key_norms.isfinite() == refreshes_norms).all()


def test_fp8_key_norms_are_those_of_dequantized_keys(kernels, small_tiles):
    (q, k, v), options = make_inputs("outlier first key")
    cache = fp.KVCache(1, SEQLEN, 1, 16, dtype=torch.float8_e4m3fn, device=DEVICE)
    fp.append_to_cache(None, k[:, :-1] * 1000, v[:, :-1], cache)
    norms_from_append = cache.key_norms.clone()
    cache.refresh_norms()
    torch.testing.assert_close(cache.key_norms, norms_from_append)

    def attend(v, skip_tiles):
        cache.reset()
        fp.append_to_cache(None, k[:, :-1] * 1000, v[:, :-1], cache)
        return fp.cached_attention(q[:, -1:] / 1000, k[:, -1:], v[:, -1:], cache, skip_tiles=skip_tiles, **options)

    assert_pruning_changes_only_visited_tiles("outlier first key", attend, v)


def measure_tile_reduction(seqlen, first_key_factor=1, sample_interval=1):
    """Return the number of causal tiles divided by the number that the forward kernel visits with pruning."""
    q, k, v = make_random_qkv(1, seqlen, seqlen, 32, 1, 128, dtype=torch.float16)
    k[:, 0] *= first_key_factor
    with count_work(sample_interval=sample_interval) as counts:
        fp.attention(q, k, v, causal=True, alibi_slopes=fp.alibi_slopes(32))
    programs = {(visit.head, visit.queries) for visit in counts.visits}
    return sum(queries.stop // 128 for _, queries in programs) / counts.count_tiles()


@requires_interpreter
def test_forward_tile_reduction_holds_with_large_first_key(kernels):
    reduction = measure_tile_reduction(8192, sample_interval=24)
    assert reduction >= 0.85 * 3.0
    assert measure_tile_reduction(8192, first_key_factor=10, sample_interval=24) >= 0.9 * reduction


@requires_interpreter
def test_backward_kernels_prune_tiles(kernels, small_tiles):
    tile_counts = {}
    for skip_tiles in (True, False):
        tensors = [x.requires_grad_() for x in make_random_qkv(1, 384, 384, 1, 1, 16)]
        out = fp.attention(*tensors, causal=True, alibi_slopes=SLOPES, skip_tiles=skip_tiles)
        with count_work() as counts:
            out.sum().backward()
        tile_counts[skip_tiles] = counts.count_tiles("query_gradient"), counts.count_tiles("key_gradient")
    assert all(2 * pruned < dense for pruned, dense in zip(tile_counts[True], tile_counts[False], strict=True))


@requires_interpreter
def test_tiles_are_pruned_when_diagonal_is_masked(kernels, small_tiles):
    key_mask = (torch.arange(400) < 300) | (torch.arange(400) == 399)
    with count_work() as counts:
        fp.attention(*make_random_qkv(1, 32, 400, 1, 1, 16), causal=True, alibi_slopes=SLOPES, key_mask=key_mask[None])
    assert min(visit.keys.start for visit in counts.visits) >= 240


@requires_interpreter
def test_no_tile_outside_window_or_in_padding_is_visited(kernels, small_tiles):
    tensors = [x.requires_grad_() for x in make_random_qkv(1, 256, 256, 1, 1, 16)]
    key_mask = (torch.arange(256) >= 70) & (torch.arange(256) < 200)
    with count_work() as counts:
        fp.attention(*tensors, window=(40, 9), key_mask=key_mask[None]).sum().backward()
    assert {visit.kernel for visit in counts.visits} == {"forward", "query_gradient", "key_gradient"}
    for visit in counts.visits:
        first_key, last_key = max(visit.keys[0], 70), min(visit.keys[-1], 199)
        assert first_key <= last_key
        assert visit.queries[0] - 40 <= last_key
        assert first_key <= visit.queries[-1] + 9


@requires_interpreter
def test_packed_batch_visits_only_tiles_within_sequences(kernels, small_tiles):
    cu_seqlens = torch.tensor([0, *range(320, 320 + 21 * 8, 8)])
    with count_work() as counts, record_launches() as launches:
        fp.packed_attention(*make_random_qkv(None, 480, 480, 1, 1, 16), cu_seqlens, cu_seqlens)
    assert counts.count_tiles() == 10 * 20 + 20
    assert launches[-1].num_programs <= 480 // 32 + len(cu_seqlens)


def measure_decode_read_fraction(seqlen, num_heads, num_kv_heads, slopes):
    """Return the bytes that one decode step reads from the cache, divided by the size of its keys and values."""
    cache = fp.KVCache(1, seqlen, num_kv_heads, 128, dtype=torch.float16)
    cache.keys.normal_()
    cache.lengths.fill_(seqlen - 1)
    assert cache.refresh_norms()
    tensors = make_random_qkv(1, 1, 1, num_heads, num_kv_heads, 128, dtype=torch.float16)
    with count_work(compute=True) as counts:
        fp.cached_attention(*tensors, cache, alibi_slopes=slopes)
    bytes_read = counts.count_bytes_read(cache.keys, cache.values, cache.key_norms)
    return bytes_read / (cache.keys.nbytes + cache.values.nbytes)


@requires_interpreter
def test_decode_reads_cache_once_and_skips_pruned_keys(kernels):
    assert 1 <= measure_decode_read_fraction(1024, 8, 2, None) <= 1.001
    # Every fourth of the 32 standard slopes.
    assert 1 / measure_decode_read_fraction(4096, 8, 8, fp.alibi_slopes(32)[1::4].contiguous()) >= 0.8 * 2.9


@requires_interpreter
def test_head_assignment_balances_work_across_ranks(kernels):
    """Each head is represented by one query tile at position 32k, the middle of a 64k sequence."""
    slopes = fp.alibi_slopes(32)
    with count_work() as counts:
        fp.attention(*make_random_qkv(1, 128, 32768, 32, 1, 128, dtype=torch.float16), causal=True, alibi_slopes=slopes)
    tiles_per_head = torch.tensor([visit.head for visit in counts.visits]).bincount()
    tiles_per_rank = tiles_per_head[deal_heads(slopes, 32, 4)].sum(1).float()
    assert tiles_per_rank.max() <= 1.15 * tiles_per_rank.mean()
