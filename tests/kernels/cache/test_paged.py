"""`write_to_pages` and `paged_attention` on paged KV pools in the memory layouts of vLLM and SGLang."""

import itertools
import math
import re
from random import Random

import pytest
import torch

import flashpos as fp
from cases import sample_attention_options, sample_key_mask
from flashpos import compat
from flashpos_kernels.runtime.codegen import record_launches
from support import (
    DEVICE,
    DTYPES,
    ON_GPU,
    ROOT,
    assert_accurate,
    get_round_seeds,
    make_random_qkv,
    randn,
    requires_gpu,
    requires_interpreter,
)

if not ON_GPU:
    from flashpos_bench.simulation.counts import count_work
    from memory_guard import guard_memory_accesses

FP8 = torch.float8_e4m3fn
ROPE = fp.Rope(16, pairing="half")
# For each layout, the shape of its buffer, and the buffer's (keys, values) as [pages, page_size, heads, dim] views.
POOL_LAYOUTS = {
    "vLLM, NHD": (
        lambda pages, page_size, heads, dim: (2, pages, page_size, heads, dim),
        lambda x, page_size: x.unbind(0),
    ),
    "vLLM, HND": (
        lambda pages, page_size, heads, dim: (2, pages, heads, page_size, dim),
        lambda x, page_size: x.transpose(2, 3).unbind(0),
    ),
    "vLLM, K and V in each page, NHD": (
        lambda pages, page_size, heads, dim: (pages, 2, page_size, heads, dim),
        lambda x, page_size: x.unbind(1),
    ),
    "vLLM, K and V in each page, HND": (
        lambda pages, page_size, heads, dim: (pages, 2, heads, page_size, dim),
        lambda x, page_size: x.transpose(2, 3).unbind(1),
    ),
    "vLLM, K and V in each row": (
        lambda pages, page_size, heads, dim: (pages, heads, page_size, 2 * dim),
        lambda x, page_size: x.transpose(1, 2).chunk(2, -1),
    ),
    "SGLang": (
        lambda pages, page_size, heads, dim: (2, pages * page_size, heads, dim),
        lambda x, page_size: x.unflatten(1, (-1, page_size)).unbind(0),
    ),
}


def make_int32_tensor(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def make_cu_seqlens(lengths, device):
    return make_int32_tensor([0, *itertools.accumulate(lengths)], device)


class PagedBatch:
    """Packed q, k and v for sequences of `lengths`, and a NaN-filled pool with shuffled pages. Page 0 is unused."""

    def __init__(
        self, lengths, device, layout="vLLM, NHD", page_size=16, dtype=torch.float32, pool_dtype=None, heads=(4, 2)
    ):
        self.lengths, self.device, self.page_size = lengths, device, page_size
        query_heads, kv_heads = heads
        pages_per_sequence = math.ceil(max(lengths) / page_size)
        used_page_count = len(lengths) * pages_per_sequence

        get_buffer_shape, split_buffer = POOL_LAYOUTS[layout]
        buffer_shape = get_buffer_shape(used_page_count + 1, page_size, kv_heads, 16)
        self.buffer = torch.full(buffer_shape, math.nan, device=device).to(pool_dtype or dtype)
        self.pool = split_buffer(self.buffer, page_size)
        self.block_table = (torch.randperm(used_page_count) + 1).view(-1, pages_per_sequence).to(device, torch.int32)

        # These have one entry for each token.
        self.positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        self.seq_indices = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
        pages = self.block_table[self.seq_indices, self.positions // page_size]
        self.slots = pages * page_size + self.positions % page_size
        self.q, self.k, self.v = make_random_qkv(
            None, sum(lengths), sum(lengths), query_heads, kv_heads, 16, dtype=dtype, device=device
        )

    def write_tokens(self, **options):
        self.q = fp.write_to_pages(self.q, self.k, self.v, *self.pool, self.slots, **options)

    def read_tokens(self, scales=(1, 1)):
        """Return the packed keys and values from the pool, in fp32 and multiplied by their `scales`."""
        index = self.slots // self.page_size, self.slots % self.page_size
        return [(x.float() * scale)[index] for x, scale in zip(self.pool, scales, strict=True)]

    def make_attention_arguments(self, query_counts, padding_count=0):
        """Return the positional arguments of `paged_attention` for the last `query_counts` tokens of each sequence."""
        key_lengths = make_int32_tensor(self.lengths, self.device)
        query_starts = key_lengths - make_int32_tensor(query_counts, self.device)
        q = self.q[self.positions >= query_starts[self.seq_indices]]
        q = torch.cat([q, q.new_full((padding_count, *q.shape[1:]), math.nan)])
        return q, *self.pool, self.block_table, make_cu_seqlens(query_counts, self.device), key_lengths

    def check_attention(self, query_counts, padding_count=0, stored_kv=None, pool_options=None, **options):
        """Compare `paged_attention` with the reference on `stored_kv`. Only the former gets `pool_options`."""
        arguments = self.make_attention_arguments(query_counts, padding_count)
        options["return_lse"] = True
        actual_results = fp.paged_attention(*arguments, **options, **(pool_options or {}))

        if "key_mask" in options:
            options["key_mask"] = options["key_mask"][self.seq_indices, self.positions]
        q, *_, cu_seqlens_q, _ = arguments
        k, v = stored_kv or self.read_tokens()
        cu_seqlens_k = make_cu_seqlens(self.lengths, self.device)
        pytorch_results, exact_results = (
            fp.reference.packed_attention(
                q.to(dtype), k.to(dtype), v.to(dtype), cu_seqlens_q, cu_seqlens_k, arithmetic=dtype, **options
            )
            for dtype in (q.dtype, torch.float64)
        )
        for actual, pytorch, exact in zip(actual_results, pytorch_results, exact_results, strict=True):
            assert_accurate(actual, pytorch, exact)


@pytest.mark.parametrize(
    ("layout", "page_size"), [*zip(POOL_LAYOUTS, (16, 32, 256, 16, 16, 1), strict=True), ("SGLang", 64), ("SGLang", 5)]
)
def test_write_and_attention_support_each_pool_layout_and_padding_slot(device, layout, page_size):
    batch = PagedBatch([19, 3], device, layout, page_size, torch.float16)
    # SGLang writes all padding tokens to slot 0, which is a benign race. vLLM gives them slot -1.
    writes_padding = layout == "SGLang"
    q, k, v, positions = (torch.cat([x, x[:2]]) for x in (batch.q, batch.k, batch.v, batch.positions))
    slots = torch.cat([batch.slots, batch.slots.new_full((2,), 0 if writes_padding else -1)])
    with guard_memory_accesses(check_races=not writes_padding) if device == "cpu" and not ON_GPU else torch.no_grad():
        rotated_q = fp.write_to_pages(q, k, v, *batch.pool, slots, ROPE, positions)
        expected_q, expected_k = fp.reference.apply_rope(batch.q, batch.k, ROPE, batch.positions)
        batch.q = rotated_q[:-2]
        stored_k, stored_v = (x.half() for x in batch.read_tokens())
        torch.testing.assert_close([batch.q, stored_k, stored_v], [expected_q, expected_k, batch.v])
        written_slot_count, elements_per_slot = 22 + writes_padding, 2 * 2 * 16
        assert (~batch.buffer.isnan()).sum() == written_slot_count * elements_per_slot
        batch.check_attention([19, 1], causal=True)


def check_random_mixed_batch(device, seed):
    """Check one step of prefill, decode and empty sequences, with a random layout and random options."""
    random = Random(5000 + seed)
    query_counts = random.sample([0, 1, 1, 5, 16, 17, 45], 4)
    lengths = [max(query_count + random.choice([0, 9, 70]), 1) for query_count in query_counts]
    heads, dtype = random.choice([(1, 1), (3, 1), (4, 2)]), random.choice(DTYPES)
    layout, page_size = random.choice([*POOL_LAYOUTS]), random.choice([8, 16, 48])
    batch = PagedBatch(lengths, device, layout, page_size, dtype, heads=heads)
    options = sample_attention_options(random, 4, heads[0], 16, device) | {"causal": random.random() < 0.7}
    options.pop("rope", None)
    if random.random() < 0.4:
        options["key_mask"] = sample_key_mask(random, (4, max(lengths)), device)
    keys, values = batch.pool
    index = batch.slots // page_size, batch.slots % page_size
    keys[index], values[index] = batch.k, batch.v
    key_norms = torch.full(keys.shape[:3], math.inf, device=device)
    fp.refresh_key_norms(keys, key_norms, batch.slots)
    batch.check_attention(query_counts, random.choice([0, 3, 20]), pool_options={"key_norms": key_norms}, **options)


@pytest.mark.parametrize("seed", get_round_seeds(3))
def test_random_mixed_batch_matches_the_reference(device, small_tiles, memory_checks, seed):
    check_random_mixed_batch(device, seed)


def test_random_mixed_batch_matches_the_reference_on_the_sm90_kernel(sm90_inputs, small_tiles, memory_checks):
    for seed in get_round_seeds(2):
        check_random_mixed_batch(DEVICE, seed)


@requires_interpreter
def test_sequences_are_dispatched_to_prefill_or_decode_on_the_device(kernels, small_tiles):
    """The two mixed batches must have identical launches, as a CUDA graph replay does."""
    batch = PagedBatch([60, 60, 60], "cpu", heads=(1, 1))
    launches_by_step = []
    for query_counts, prefill_indices in (([1, 40, 2], {1}), ([20, 3, 20], {0, 2})):
        with count_work() as work_counts, record_launches() as launches:
            fp.paged_attention(*batch.make_attention_arguments(query_counts), causal=True)
        expected = {("forward" if seq_index in prefill_indices else "decode", seq_index) for seq_index in range(3)}
        assert {(visit.kernel, visit.sequence) for visit in work_counts.visits} == expected
        launches_by_step.append([(launch.name, launch.num_programs) for launch in launches])
    assert launches_by_step[0] == launches_by_step[1]
    kernels.clear()
    with count_work():
        fp.paged_attention(*batch.make_attention_arguments([1, 1, 1]))
    assert kernels == ["paged_seqlen_info_kernel", "decode_kernel", "merge_kernel"]


def test_write_applies_qk_norm_and_mrope(device, memory_checks):
    batch = PagedBatch([7], device)
    rope, positions = fp.Rope(16, pairing="half", sections=(2, 3, 3)), torch.randint(10**6, (3, 7), device=device)
    q_norm, k_norm = randn(2, 16, device=device)
    normalized_q = fp.reference.rms_norm(batch.q, q_norm, 0.1)
    normalized_k = fp.reference.rms_norm(batch.k, k_norm, 0.1)
    batch.write_tokens(rope=rope, positions=positions, q_norm=q_norm, k_norm=k_norm, norm_eps=0.1)
    expected = fp.reference.apply_rope(normalized_q, normalized_k, rope, positions[:, None])
    torch.testing.assert_close((batch.q, batch.read_tokens()[0]), expected)


@pytest.mark.parametrize("scale_kind", ["float", "tensor", "per token"])
def test_fp8_pool_supports_each_kind_of_scale_and_records_key_norms(device, small_tiles, memory_checks, scale_kind):
    batch = PagedBatch([18, 2], device, pool_dtype=FP8)
    scale_shape, head_scales = batch.pool[0].shape[:3], torch.tensor([0.02, 0.5], device=device)
    key_scales, value_scales = (torch.full(scale_shape, math.nan, device=device) for _ in range(2))
    scales = {
        "float": {"key_scale": 0.25, "value_scale": 0.03},
        "tensor": {"key_scale": head_scales, "value_scale": head_scales[1]},
        "per token": {"key_scales": key_scales, "value_scales": value_scales},
    }[scale_kind]
    written_norms, refreshed_norms = torch.full((2, *scale_shape), math.inf, device=device)
    batch.write_tokens(key_norms=written_norms, **scales)
    stored_kv = batch.read_tokens([torch.as_tensor(scale, device=device)[..., None] for scale in scales.values()])
    for actual, expected in zip(stored_kv, (batch.k, batch.v), strict=True):
        assert ((actual - expected).norm(dim=-1) <= 2**-4 * expected.norm(dim=-1)).all()
    fp.refresh_key_norms(batch.pool[0], refreshed_norms)
    torch.testing.assert_close(written_norms, refreshed_norms)
    assert written_norms.isfinite().sum() == 20 * 2
    batch.check_attention([18, 1], stored_kv=stored_kv, pool_options=scales, causal=True)


@requires_interpreter
@pytest.mark.parametrize("query_count", [1, 20])
def test_alibi_pruning_uses_key_norms_and_keeps_a_dominant_distant_key(kernels, small_tiles, query_count):
    """The pool is fp8 with `key_scale=8`, which `key_norms` excludes, so that the kernel must apply it."""
    batch = PagedBatch([260], "cpu", page_size=4, pool_dtype=FP8, heads=(1, 1))
    batch.k[70] = batch.q[-1] * 4 * 200 / batch.q[-1].square().sum()  # Its score is 200 before the bias.
    for stored, tokens in zip(batch.pool, (batch.k / 8, batch.v), strict=True):
        stored.view(torch.uint8)[batch.slots // 4, batch.slots % 4] = tokens.to(FP8).view(torch.uint8)
    key_norms = torch.full(batch.pool[0].shape[:3], math.inf)
    pool_options = {"key_norms": key_norms, "key_scale": torch.tensor(8.0), "value_scale": 1}

    def check_and_count_tiles():
        stored_kv = batch.read_tokens((8, 1))
        with count_work(compute=True) as work_counts:
            batch.check_attention([query_count], 0, stored_kv, pool_options, causal=True, alibi_slopes=torch.ones(1))
        return work_counts.count_tiles()

    unpruned_tile_count = check_and_count_tiles()
    fp.refresh_key_norms(batch.pool[0], key_norms)
    assert check_and_count_tiles() < unpruned_tile_count


def test_out_of_range_metadata_gives_nan_only_where_it_applies(device, memory_checks):
    batch = PagedBatch([20, 20, 20, 20, 20], device, heads=(1, 1))
    slots = torch.tensor([-2, batch.pool[0].shape[0] * 16, 2**40, -1], device=device)
    q = fp.write_to_pages(batch.q[:4], batch.k[:4], batch.v[:4], *batch.pool, slots)
    assert q.isnan().flatten(1).all(1).tolist() == [True, True, True, False]
    assert batch.buffer.isnan().all()

    batch.buffer.normal_()
    arguments = batch.make_attention_arguments([1, 20, 1, 1, 2])
    _, keys, _, block_table, cu_seqlens_q, key_lengths = arguments
    expected = fp.paged_attention(*arguments)
    block_table[0, 1], block_table[1, 0] = -1, len(keys)
    key_lengths[2], key_lengths[3] = 33, -1
    output, lse = fp.paged_attention(*arguments, return_lse=True)
    assert output[:23].isnan().all() and lse[:, :23].isnan().all()
    torch.testing.assert_close(output[23:], expected[23:])

    cu_seqlens_q[2] = 30  # This invalidates the whole batch.
    assert fp.paged_attention(*arguments).isnan().all()


def test_invalid_arguments_raise_before_any_write():
    batch, fp8_batch = PagedBatch([5], "cpu"), PagedBatch([5], "cpu", pool_dtype=FP8)
    qkv, slots = (batch.q, batch.k, batch.v), batch.slots
    q, keys, values, block_table, cu_seqlens_q, key_lengths = batch.make_attention_arguments([1])
    metadata = block_table, cu_seqlens_q, key_lengths
    invalid_calls = {
        "needs key_scale": lambda: fp8_batch.write_tokens(value_scale=1.0),
        "needs value_scale": lambda: fp.paged_attention(*fp8_batch.make_attention_arguments([1]), key_scale=1.0),
        "need a pool of": lambda: batch.write_tokens(key_scale=2.0),
        r"keys\.view": lambda: fp.write_to_pages(*qkv, *(x.view(torch.uint8) for x in fp8_batch.pool), slots),
        "rope needs positions": lambda: batch.write_tokens(rope=ROPE),
        "positions needs rope": lambda: batch.write_tokens(positions=slots),
        "positions must have shape": lambda: batch.write_tokens(rope=ROPE, positions=slots[:2]),
        "slots must have shape": lambda: fp.write_to_pages(*qkv, keys, values, slots.repeat(2)),
        "overlap in memory": lambda: fp.write_to_pages(*qkv, keys, keys, slots),
        "key_norms must have shape": lambda: batch.write_tokens(key_norms=torch.zeros(2, 16)),
        "key_norms overlaps itself": lambda: fp.refresh_key_norms(keys, torch.zeros(1).expand(keys.shape[:3])),
        "key_lengths must have shape": lambda: fp.paged_attention(q, keys, values, *metadata[:2], cu_seqlens_q),
        "q must be": lambda: fp.paged_attention(q[None], keys, values, *metadata),
        "requires gradients": lambda: fp.paged_attention(q.clone().requires_grad_(), keys, values, *metadata),
    }
    for message, call in invalid_calls.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    assert batch.buffer.isnan().all()


def test_flash_attn_varlen_func_accepts_a_block_table():
    batch = PagedBatch([20, 7], "cpu")
    batch.write_tokens()
    q, keys, values, block_table, cu_seqlens_q, _ = batch.make_attention_arguments([4, 7])
    seqlen_arguments = cu_seqlens_q, make_cu_seqlens(batch.lengths, "cpu"), 7, 20
    options = {"causal": True, "return_attn_probs": True}
    torch.testing.assert_close(
        compat.flash_attn_varlen_func(q, keys, values, *seqlen_arguments, block_table=block_table, **options),
        compat.flash_attn_varlen_func(q, batch.k, batch.v, *seqlen_arguments, **options),
    )


def run_paged_step(batch, key_norms, buffer, metadata):
    """Write `batch` to the pool in `buffer`, and attend. `metadata` is (block_table, cu_seqlens_q, key_lengths)."""
    keys, values = buffer.unbind(0)
    q = fp.write_to_pages(batch.q, batch.k, batch.v, keys, values, batch.slots, ROPE, batch.positions)
    fp.refresh_key_norms(keys, key_norms, batch.slots)
    return fp.paged_attention(q, keys, values, *metadata, causal=True, key_norms=key_norms)


def test_step_compiles_with_fullgraph():
    batch = PagedBatch([5, 2], "cpu")
    metadata = batch.make_attention_arguments([5, 2])[3:]
    compiled_state, eager_state = ((torch.zeros(3, 16, 2), batch.buffer.clone()) for _ in range(2))
    run_compiled_step = torch.compile(run_paged_step, fullgraph=True, backend="aot_eager")
    actual = run_compiled_step(batch, *compiled_state, metadata)
    torch.testing.assert_close(actual, run_paged_step(batch, *eager_state, metadata))
    torch.testing.assert_close(compiled_state, eager_state, equal_nan=True)


@requires_gpu
def test_cuda_graph_replay_reads_updated_lengths_and_block_table(kernels):
    batch = PagedBatch([200, 1, 99], DEVICE, dtype=torch.float16)
    key_norms = torch.zeros(batch.pool[0].shape[:3], device=DEVICE)
    metadata = batch.make_attention_arguments([200, 1, 99])[3:]
    run_paged_step(batch, key_norms, batch.buffer, metadata)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run_paged_step(batch, key_norms, batch.buffer, metadata)
    block_table, cu_seqlens_q, key_lengths = metadata
    for query_offsets in ([0, 1, 150, 151], [0, 0, 2, 3]):
        block_table.copy_(block_table.roll(1, 0))
        cu_seqlens_q.copy_(make_int32_tensor(query_offsets))
        key_lengths.copy_(key_lengths.roll(1))
        graph.replay()
        assert torch.equal(output, run_paged_step(batch, key_norms, batch.buffer, metadata))


@pytest.mark.parametrize(("slot_count", "position_count"), [(5, 8), (5, 5), (0, 8)])
def test_tokens_past_the_end_of_slots_are_padding(device, memory_checks, slot_count, position_count):
    q, k, v = make_random_qkv(None, 8, 8, 2, 2, 16, device=device)
    k[slot_count:] = v[slot_count:] = math.nan
    # The entries after the slice are valid slots, so a read past its end would write a NaN.
    slots = make_int32_tensor([17, 18, 3, 40, 41, 0, 1, 2], device)[:slot_count]
    positions = torch.arange(8, device=device) + 3
    pool, expected_pool = torch.zeros(2, 2, 3, 16, 2, 16, device=device)
    expected_q, expected_k = fp.reference.apply_rope(q, k, ROPE, positions)
    expected_pool.flatten(1, 2)[:, slots] = torch.stack([expected_k, v])[:, :slot_count]
    for optional_q in (None, q):
        key_norms = torch.full((3, 16, 2), math.inf, device=device)
        actual_q = fp.write_to_pages(
            optional_q, k, v, *pool.zero_(), slots, ROPE, positions[:position_count], key_norms=key_norms
        )
        torch.testing.assert_close(pool, expected_pool)
        assert key_norms.isfinite().sum() == slot_count * 2
    assert actual_q.shape == q.shape and actual_q.isfinite().all()
    torch.testing.assert_close(actual_q[:position_count], expected_q[:position_count])


def evaluate_documented_layout(description, **variables):
    """Evaluate the expression in the row of docs/serving.md's table of layouts that starts with `description`."""
    markdown = (ROOT / "docs/serving.md").read_text(encoding="utf-8")
    expression = re.search(rf"^\| {re.escape(description)}[^|]*\| `([^`]+)`", markdown, re.MULTILINE)[1]
    return eval(expression, variables)


def assert_attends_to_stored_rows(pool, read_rows, qkv, **scales):
    """Write and attend through the views in `pool`. `read_rows(page, offset)` reads k and v without those views."""
    q, k, v = qkv
    slots = make_int32_tensor([8, 9, 10, 11, 0, 1], q.device)
    fp.write_to_pages(None, k, v, *pool, slots, **scales)
    stored_kv = read_rows(slots // 4, slots % 4)
    torch.testing.assert_close(stored_kv, (k, v), rtol=2**-4 if scales else 0, atol=1e-4 if scales else 0)
    block_table, cu_seqlens_q, key_lengths = (make_int32_tensor(x, q.device) for x in ([[2, 0]], [0, 6], [6]))
    actual = fp.paged_attention(q, *pool, block_table, cu_seqlens_q, key_lengths, causal=True, **scales)
    expected = fp.reference.attention(*(x[None] for x in (q, *stored_kv)), causal=True)[0]
    torch.testing.assert_close(actual, expected)


def test_vllm_rows_with_unequal_key_and_value_sizes(device, memory_checks):
    kv = torch.full((3, 2, 4, 24 + 16), math.nan, device=device)
    pool = evaluate_documented_layout("vLLM, `[pages, heads, page_size, dim + value_dim]`", kv=kv, dim=24, value_dim=16)

    def read_rows(page, offset):
        return kv[page, :, offset, :24], kv[page, :, offset, 24:]

    assert_attends_to_stored_rows(pool, read_rows, make_random_qkv(None, 6, 6, 2, 2, 24, 16, device=device))


def test_vllm_rows_with_inline_scales(device, memory_checks):
    kv = torch.zeros(3, 2, 4, 24 + 4 + 16 + 4, dtype=torch.uint8, device=device)
    keys, key_scales, values, value_scales = kv.transpose(1, 2).split([24, 4, 16, 4], -1)
    scales = {
        "key_scales": key_scales.view(torch.float32)[..., 0],
        "value_scales": value_scales.view(torch.float32)[..., 0],
    }

    def read_rows(page, offset):
        rows = kv[page, :, offset]
        return tuple(
            rows[..., start:end].view(FP8).float() * rows[..., end : end + 4].contiguous().view(torch.float32)
            for start, end in ((0, 24), (28, 44))
        )

    qkv = make_random_qkv(None, 6, 6, 2, 2, 24, 16, device=device)
    assert_attends_to_stored_rows((keys.view(FP8), values.view(FP8)), read_rows, qkv, **scales)


def test_sglang_hnd_pool(device, memory_checks):
    buffers = torch.full((2, 3, 2, 4, 16), math.nan, device=device)
    pool = [evaluate_documented_layout("SGLang, two of `[pages, heads, page_size, dim]`", x=x) for x in buffers]

    def read_rows(page, offset):
        return tuple(x[page, :, offset] for x in buffers)

    assert_attends_to_stored_rows(pool, read_rows, make_random_qkv(None, 6, 6, 2, 2, 16, device=device))
