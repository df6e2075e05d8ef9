"""Variable-length steps, speculative trees, prefix sharing and sliding windows on a KV cache."""

import itertools
import lzma
import math
import pickle
from random import Random
from typing import NamedTuple

import pytest
import torch

import flashpos as fp
from cases import sample_attention_options, sample_key_mask
from flashpos.cache.page_allocator import CacheFullError
from support import DEVICE, DTYPES, ROOT, assert_accurate, get_round_seeds, make_random_qkv, randn

ROPE = fp.Rope(16, pairing="half")


def make_packed_qkv(num_tokens, device="cpu"):
    return make_random_qkv(None, num_tokens, num_tokens, 1, 1, 16, device=device)


def run_sequence_step(cache, seq_index, num_tokens, **options):
    """Run a step of `num_tokens` random tokens on one sequence, and return its output."""
    qkv = make_packed_qkv(num_tokens, cache.device)
    return fp.cached_attention(*qkv, cache, sequences=[seq_index], new_lengths=[num_tokens], **options)


def clone_cache_tensors(cache):
    """Clone the cache's tensors for `torch.equal`, which requires that NaN is replaced."""
    return [x.clone().nan_to_num(7) for x in (*cache.storage.tensors, cache.block_table) if x is not None]


class Token(NamedTuple):
    k: torch.Tensor  # Before RoPE.
    v: torch.Tensor
    position: int


class CacheStateMachine:
    """Applies random operations to a cache of 3 sequences and to `histories`, the list of tokens of each."""

    def __init__(self, random, device):
        self.random = random
        self.dtype = random.choice(DTYPES)
        self.query_heads, self.kv_heads = random.choice([(1, 1), (2, 1), (4, 2)])
        paging = random.choice([{}, {"page_size": 16}, *[{"page_size": 16, "num_pages": 7}] * 3])
        self.cache = fp.KVCache(3, 96, self.kv_heads, 16, dtype=self.dtype, device=device, **paging)
        self.options = sample_attention_options(random, 3, self.query_heads, 16, device) | {"return_lse": True}
        if random.random() < 0.4:
            self.options["key_mask"] = sample_key_mask(random, (3, 96), device)
        self.histories = [[], [], []]

    def run_random_operation(self):
        """Run one operation. If the cache rejects it, check that nothing changed, and free pages for the next."""
        operations = [
            *[self.check_step] * 4,
            self.check_speculative_step,
            *[self.fork_sequence] * 2,
            self.reorder_sequences,
            self.truncate_sequences,
            self.reserve_pages,
        ]
        self.fill_unused_slots_with_nan()
        tensors_before = clone_cache_tensors(self.cache)
        try:
            self.random.choice(operations)()
        except ValueError as error:
            assert isinstance(error, CacheFullError) or "outside an earlier step's window" in str(error)
            assert all(map(torch.equal, tensors_before, clone_cache_tensors(self.cache)))
            longest_index = max(range(3), key=lambda seq_index: len(self.histories[seq_index]))
            self.cache.reserve(0)
            self.cache.reset(longest_index)
            self.histories[longest_index] = []
        assert self.cache.storage.lengths.tolist() == [len(history) for history in self.histories]
        assert not self.cache.failed.any()

    def fill_unused_slots_with_nan(self):
        storage, block_table = self.cache.storage, self.cache.block_table
        is_unused = torch.ones(storage.keys.shape[:2], dtype=torch.bool)
        for seq_index, history in enumerate(self.histories):
            slots = torch.arange(len(history))
            if block_table is None:
                is_unused[seq_index, slots] = False
            else:
                pages = block_table.cpu()[seq_index, slots // 16]
                is_unused[pages[pages >= 0], slots[pages >= 0] % 16] = False
        storage.keys[is_unused] = storage.values[is_unused] = math.nan

    def check_step(self, is_tree=False):
        """Run a random packed or padded step, and compare it with the reference.

        Return, by sequence index, the path from a root to each new token. Without `is_tree`, the tokens form a chain.
        """
        random, device = self.random, self.cache.device
        is_packed = random.random() < 0.7
        seq_indices = random.sample(range(3), random.randint(1, 3)) if is_packed else range(3)
        count_choices = random.choice([[1], [0, 1, 3, 6], [1, 2, 20, 35]])
        token_counts = [random.choice(count_choices) for _ in seq_indices]

        # All inputs and results are flat over the tokens. A padded batch is reshaped only for the call.
        row_counts = token_counts if is_packed else [max(token_counts)] * 3
        *token_offsets, total_count = 0, *itertools.accumulate(row_counts)
        q, k, v = make_random_qkv(
            None, total_count, total_count, self.query_heads, self.kv_heads, 16, dtype=self.dtype, device=device
        )
        parents, positions = torch.full((total_count,), -1), None
        for token_offset, token_count in zip(token_offsets, token_counts, strict=True):
            for index in range(token_count):
                parents[token_offset + index] = random.randint(-1, index - 1) if is_tree else index - 1
        if "rope" in self.options and random.random() < 0.4:
            positions = torch.randint(1000, parents.shape, device=device)

        def reshape_input(x):
            return x if is_packed or x is None else x.unflatten(0, (3, max(token_counts)))

        output, lse = fp.cached_attention(
            *map(reshape_input, (q, k, v)),
            self.cache,
            sequences=seq_indices if is_packed else None,
            new_lengths=token_counts,
            parents=reshape_input(parents) if is_tree else None,
            positions=reshape_input(positions),
            **self.options,
        )
        output, lse = (output, lse.T) if is_packed else (output.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1))

        paths_by_sequence, output_comparisons, lse_comparisons = {}, [], []
        for seq_index, token_offset, token_count in zip(seq_indices, token_offsets, token_counts, strict=True):
            history, paths, new_tokens = self.histories[seq_index], [], []
            for index in range(token_count):
                row = token_offset + index
                parent = int(parents[row])
                ancestors = paths[parent] if parent >= 0 else []
                paths.append([*ancestors, index])
                position = len(history) + len(ancestors) if positions is None else int(positions[row])
                new_tokens.append(Token(k[row], v[row], position))
            # A tree needs a reference call for the last token of each path, and a chain only one for all tokens.
            for path in paths if is_tree else paths[-1:]:
                query_rows = [token_offset + index for index in (path[-1:] if is_tree else path)]
                visible_tokens = history + [new_tokens[index] for index in path]
                visible_slots = [*range(len(history)), *(len(history) + index for index in path)]
                (pytorch_output, pytorch_lse), (exact_output, exact_lse) = (
                    self.compute_reference(seq_index, q[query_rows], visible_tokens, visible_slots, dtype)
                    for dtype in (self.dtype, torch.float64)
                )
                output_comparisons.append((output[query_rows], pytorch_output, exact_output))
                lse_comparisons.append((lse[query_rows], pytorch_lse, exact_lse))
            paths_by_sequence[seq_index] = paths
            self.histories[seq_index] = history + new_tokens

        if output_comparisons:
            lse_rounded_to = self.dtype if "rope" in self.options else None
            assert_accurate(*map(torch.cat, zip(*output_comparisons, strict=True)))
            assert_accurate(*map(torch.cat, zip(*lse_comparisons, strict=True)), rounded_to=lse_rounded_to)
        return paths_by_sequence

    def compute_reference(self, seq_index, q, tokens, slots, dtype):
        """Return the output and the LSE [queries, heads] of q over `tokens`, which the cache holds in `slots`."""
        options = dict(self.options)
        keys, values, positions = zip(*tokens, strict=True)
        if "alibi_slopes" in options and options["alibi_slopes"].ndim == 2:
            options["alibi_slopes"] = options["alibi_slopes"][seq_index]
        if "key_mask" in options:
            options["key_mask"] = options["key_mask"][seq_index, None, slots]
        if "rope" in options:
            options["positions"] = torch.tensor(positions, device=q.device)
        qkv = (x[None].to(dtype) for x in (q, torch.stack(keys), torch.stack(values)))
        output, lse = fp.reference.attention(*qkv, causal=True, arithmetic=dtype, **options)
        return output[0], lse[0].T

    def check_speculative_step(self):
        paths_by_sequence = self.check_step(is_tree=True)
        # The last paths tend to be the longest, so they get twice the weight.
        accepted_paths = [self.random.choice([[], *paths, *paths[-3:]]) for paths in paths_by_sequence.values()]
        self.cache.keep([*paths_by_sequence], accepted_paths)
        for (seq_index, paths), accepted_path in zip(paths_by_sequence.items(), accepted_paths, strict=True):
            history = self.histories[seq_index]
            tree_start = len(history) - len(paths)
            self.histories[seq_index] = history[:tree_start] + [history[tree_start + index] for index in accepted_path]

    def fork_sequence(self):
        source, *targets = self.random.sample(range(3), self.random.randint(2, 3))
        length = self.random.choice([None, self.random.randint(0, len(self.histories[source]))])
        self.cache.fork(source, targets, length)
        for target in targets:
            self.histories[target] = self.histories[source][:length]

    def reorder_sequences(self):
        source_indices = self.random.choices(range(3), k=3)
        self.cache.reorder(source_indices)
        self.histories = [self.histories[source_index] for source_index in source_indices]

    def truncate_sequences(self):
        max_lengths = [self.random.choice([0, 96, max(len(history) - 7, 0)]) for history in self.histories]
        self.cache.truncate(max_lengths)
        self.histories = [history[:length] for history, length in zip(self.histories, max_lengths, strict=True)]

    def reserve_pages(self):
        self.cache.reserve([self.random.choice([0, 0, 0, 20]) for _ in range(3)])


def check_random_operations(seed, device, operation_count):
    """Run `operation_count` random operations, and then check that no page has leaked."""
    state_machine = CacheStateMachine(Random(7000 + seed), device)
    for _ in range(operation_count):
        state_machine.run_random_operation()
    cache = state_machine.cache
    cache.reserve(0)
    cache.reset()
    assert cache.free_pages in (None, len(cache.values))


@pytest.mark.parametrize("seed", get_round_seeds(3))
def test_random_operations_match_the_reference_on_the_kernels(kernels, small_tiles, memory_checks, seed):
    check_random_operations(seed, DEVICE, 9)


@pytest.mark.parametrize("seed", get_round_seeds(10))
def test_random_operations_match_the_reference_on_the_cpu_backend(seed):
    check_random_operations(seed, "cpu", 40)


def test_sm90_kernel_indexes_cache_and_key_mask_by_sequence_index(sm90_kernel):
    """The prefill sequence has index 1 in the step, and index 2 in the cache and in `key_mask`."""
    cache = fp.KVCache(3, 64, 1, 16, dtype=torch.float16, device=DEVICE)
    key_mask = randn(3, 64) > -1
    q, k, v = make_random_qkv(None, 41, 41, 1, 1, 16, dtype=torch.float16)
    output = fp.cached_attention(q, k, v, cache, sequences=[0, 2], new_lengths=[1, 40], key_mask=key_mask)
    pytorch_output, exact_output = (
        fp.reference.attention(
            *(x[None, 1:].to(dtype) for x in (q, k, v)), causal=True, key_mask=key_mask[2:, :40], arithmetic=dtype
        )
        for dtype in (torch.float16, torch.float64)
    )
    assert_accurate(output[None, 1:], pytorch_output, exact_output)


def test_fork_shares_pages_with_copy_on_write():
    cache = fp.KVCache(3, 96, 1, 16, page_size=16, num_pages=8)
    run_sequence_step(cache, 0, 40)
    cache.fork(0, [1, 2])
    assert cache.free_pages == 5
    assert (cache.block_table == cache.block_table[0]).all()
    run_sequence_step(cache, 1, 1)
    assert cache.free_pages == 4
    assert (cache.block_table[1] != cache.block_table[0]).nonzero().tolist() == [[2]]
    cache.reorder([1, 1, 2])
    assert cache.free_pages == 4
    for seq_index, expected_free_pages in ((2, 5), (0, 5), (1, 8)):
        cache.reset(seq_index)
        assert cache.free_pages == expected_free_pages


def test_pages_outside_the_window_are_freed_and_reading_them_raises():
    cache = fp.KVCache(1, 200, 1, 16, page_size=16, num_pages=3)
    q, k, v = make_random_qkv(1, 200, 200, 1, 1, 16, device="cpu")
    chunks = zip(*(x[:, :190].split(10, 1) for x in (q, k, v)), strict=True)
    output = torch.cat([fp.cached_attention(*chunk, cache, window=(20, 0)) for chunk in chunks], 1)
    torch.testing.assert_close(output, fp.reference.attention(q, k, v, window=(20, 0))[:, :190])
    with pytest.raises(ValueError, match=r"sequence 0 from slot 0, .* use a smaller window"):
        run_sequence_step(cache, 0, 1)
    assert cache.lengths.tolist() == [190]


@pytest.mark.parametrize("is_write_detected", [True, False])
def test_externally_reduced_length_never_causes_a_write_to_a_shared_page(device, is_write_detected):
    cache = fp.KVCache(2, 48, 1, 16, page_size=16, device=device)
    _, k, v = make_packed_qkv(17, device)
    fp.append_to_cache(None, k, v, cache, sequences=[0], new_lengths=[17])
    cache.reorder([0, 0])
    values_before = cache.values[cache.block_table[0]]
    # After a detected write the host copies the shared page. Otherwise the kernel rejects the step.
    lengths = cache.lengths if is_write_detected else cache.lengths.data
    lengths[1] = 3
    assert run_sequence_step(cache, 1, 1).isnan().all() == (not is_write_detected)
    assert torch.equal(cache.values[cache.block_table[0]], values_before)


@pytest.fixture
def device_only_indices(monkeypatch):
    """Treat CPU index tensors as GPU tensors, whose values the host cannot validate."""
    for module_name in ("index_arguments", "batch_metadata", "compaction"):
        monkeypatch.setattr(f"flashpos.cache.{module_name}.is_host_readable", lambda values: False)


def test_invalid_device_metadata_fails_only_its_sequence(device, memory_checks, device_only_indices):
    def make_tensors(**lists):
        return {name: torch.tensor(values, device=device) for name, values in lists.items()}

    cache = fp.KVCache(4, 16, 1, 16, device=device)
    q, k, v = make_packed_qkv(8, device)
    # Index 9 is out of range, a token of sequence 0 is its own parent, and the last token is padding.
    metadata = make_tensors(sequences=[2, 9, 0, 1], new_lengths=[3, 1, 2, 1], parents=[-1, 0, 0, -1, -1, 1, -1, -1])
    output = fp.cached_attention(q, k, v, cache, rope=ROPE, **metadata)
    assert output.isnan().flatten(1).all(1).tolist() == [False] * 3 + [True] * 3 + [False] * 2
    assert not output[7].any()
    assert (cache.lengths.tolist(), cache.failed.tolist()) == ([0, 1, 3, 0], [True, False, False, False])

    # The path of sequence 1 is outside its tree of one token.
    cache.keep(**make_tensors(sequences=[2, 1, -1], tokens=[[0, 2], [1, -1], [0, -1]]))
    assert cache.lengths.tolist() == [0, -1, 2, 0]
    assert torch.equal(cache.values[2, 1], v[2])

    # `new_lengths` sums to more than the 8 tokens, which invalidates the whole step.
    assert fp.cached_attention(q, k, v, cache, **make_tensors(sequences=[3, 2], new_lengths=[8, 1])).isnan().all()
    assert cache.lengths.tolist() == [0, -1, 2, 0]


@pytest.mark.parametrize("new_lengths", [None, [1, 1, 2]])
def test_duplicate_sequence_index_on_the_device_fails_that_sequence(device, device_only_indices, new_lengths):
    sequences, num_tokens = torch.tensor([1, 0, 1], device=device), 4 if new_lengths else 3
    for run_step in (fp.cached_attention, fp.append_to_cache):
        cache = fp.KVCache(3, 16, 1, 16, device=device)
        output = run_step(*make_packed_qkv(num_tokens, device), cache, sequences=sequences, new_lengths=new_lengths)
        assert output.isnan().flatten(1).all(1).tolist() == [True, False, True, True][:num_tokens]
        assert cache.lengths.tolist() == [1, 0, 0]


def test_keep_moves_scales_and_norms_with_their_keys(kernels):
    cache = fp.KVCache(1, 32, 1, 16, dtype=torch.float8_e4m3fn, device=DEVICE)
    q, k, v = make_random_qkv(1, 18, 18, 1, 1, 16)
    k[0, 17] *= 100
    fp.append_to_cache(q, k, v, cache, parents=[-1] * 18)
    cache.keep([0], [[17]])
    assert cache.key_norms[0, 0] >= k[0, 17].norm() * 0.9
    dequantized_key = cache.keys[0, 0].float() * cache.key_scales[0, 0]
    assert (dequantized_key - k[0, 17]).norm() <= 2**-4 * k[0, 17].norm()


def test_invalid_step_keep_or_fork_raises_and_changes_nothing():
    cache, qkv = fp.KVCache(3, 16, 1, 16), make_packed_qkv(3)
    run_sequence_step(cache, 0, 3, parents=[-1, 0, 0])
    run_sequence_step(cache, 1, 3)
    tensors_before = clone_cache_tensors(cache)
    invalid_calls = {
        "at most once": lambda: fp.cached_attention(*qkv, cache, sequences=[1, 1], new_lengths=[1, 2]),
        "sequences must be at most 2": lambda: fp.cached_attention(*qkv, cache, sequences=[3], new_lengths=[3]),
        "sum to the 3 tokens": lambda: fp.cached_attention(*qkv, cache, sequences=[1, 2]),
        r"must be \[tokens": lambda: fp.cached_attention(*(x[None] for x in qkv), cache, sequences=[1]),
        "an earlier new token": lambda: run_sequence_step(cache, 2, 3, parents=[-1, 1, 0]),
        "parents must have shape": lambda: run_sequence_step(cache, 2, 3, parents=[-1, 0]),
        "positions needs rope": lambda: run_sequence_step(cache, 2, 3, positions=torch.arange(3)),
        "positions must have shape": lambda: run_sequence_step(cache, 2, 3, rope=ROPE, positions=torch.arange(2)),
        "a path down from a root": lambda: cache.keep([0], [[0, 1, 2]]),
        "strictly increasing": lambda: cache.keep([0], [[2, 0]]),
        "within the step's 3": lambda: cache.keep([0], [[0, 3]]),
        "sequence 1 has no pending tree": lambda: cache.keep([0, 1], [[0], [0]]),
        "must not include the source": lambda: cache.fork(0, [1, 0]),
        "at most that of sequence 0": lambda: cache.fork(0, 1, 4),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert all(map(torch.equal, tensors_before, clone_cache_tensors(cache)))


def test_packed_steps_trees_and_keep_compile_with_fullgraph():
    def run_steps(q, k, v, cache, positions):
        metadata = {"sequences": [2, 0], "new_lengths": [3, 1], "parents": [-1, 0, 0, -1], "positions": positions}
        tree_output = fp.cached_attention(q, k, v, cache, rope=ROPE, **metadata)
        cache.keep([2, 0], [[0, 2], []])
        return tree_output, fp.cached_attention(q[:1], k[:1], v[:1], cache, sequences=[2])

    compiled_cache, eager_cache = (fp.KVCache(3, 16, 1, 16) for _ in range(2))
    qkv, positions = make_packed_qkv(4), torch.arange(4) * 5
    run_compiled_steps = torch.compile(run_steps, fullgraph=True, backend="aot_eager")
    actual = run_compiled_steps(*qkv, compiled_cache, positions)
    torch.testing.assert_close(actual, run_steps(*qkv, eager_cache, positions))
    assert compiled_cache.lengths.tolist() == [0, 0, 3]


def test_caches_pickled_by_release_0_1_load_and_continue():
    """Each cache is stored with the inputs of its next step, and that release's output and lengths after it."""
    cases = pickle.loads(lzma.decompress((ROOT / "tests/data/caches_0.1.pickle.xz").read_bytes()))
    assert len(cases) == 4
    rope = fp.Rope(2, pairing="half")
    for loaded_cache, qkv, expected_output, expected_lengths in cases:
        for cache in (pickle.loads(pickle.dumps(loaded_cache)), loaded_cache):
            torch.testing.assert_close(fp.cached_attention(*qkv, cache, rope=rope), expected_output)
            assert cache.lengths.tolist() == expected_lengths
    small_pool_cache = cases[1][0]
    small_pool_cache.fork(0, 1)
    assert small_pool_cache.free_pages == 1


@pytest.mark.parametrize("num_tokens", [3, 1])
@pytest.mark.parametrize("is_packed", [False, True], ids=["padded", "packed"])
def test_steps_apply_mrope_positions(device, memory_checks, is_packed, num_tokens):
    rope = fp.Rope(16, pairing="half", sections=(2, 3, 3))
    q, k, v = make_random_qkv(2, num_tokens, num_tokens, 2, 1, 16, device=device)
    positions = torch.randint(10**6, (3, 2, num_tokens), device=device)
    expected_q, expected_k = fp.reference.apply_rope(q, k, rope, positions)
    options = {"rope": rope, "positions": positions}
    if is_packed:  # The sequences are packed in reverse order.
        q, k, v, expected_q = (x.flip(0).flatten(0, 1) for x in (q, k, v, expected_q))
        options |= {"positions": positions.flip(1).flatten(1), "sequences": [1, 0], "new_lengths": [num_tokens] * 2}
    append_cache, attention_cache = (fp.KVCache(2, 8, 1, 16, device=device) for _ in range(2))
    torch.testing.assert_close(fp.append_to_cache(q, k, v, append_cache, **options), expected_q)
    fp.cached_attention(q, k, v, attention_cache, **options)
    for cache in (append_cache, attention_cache):
        torch.testing.assert_close(cache.keys[:, :num_tokens], expected_k)


def test_steps_accept_zero_tokens_and_zero_sequences(device):
    cache = fp.KVCache(2, 16, 1, 16, device=device, page_size=16)
    for run_step in (fp.cached_attention, fp.append_to_cache):
        for sequences, new_lengths in (([], []), ([], None), ([1], [0])):
            output = run_step(*make_packed_qkv(0, device), cache, sequences=sequences, new_lengths=new_lengths)
            assert output.shape == (0, 1, 16)
    padding_q, _, _ = make_packed_qkv(2, device)
    cu_seqlens_q = torch.zeros(1, dtype=torch.int32, device=device)
    block_table, key_lengths = cache.block_table[:0], cu_seqlens_q[:0]
    assert not fp.paged_attention(padding_q, cache.keys, cache.values, block_table, cu_seqlens_q, key_lengths).any()
    assert cache.lengths.tolist() == [0, 0]
