"""Serving workloads: batched decode on contiguous, paged and fp8 KV caches, and a mixed prefill and decode batch."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

import flashpos as fp
from flashpos import reference
from flashpos_bench.benchmark.case import FP8_CACHE_NAME, PAGED_CACHE_NAME, Case
from flashpos_bench.benchmark.timing import MAX_ITERATIONS
from flashpos_bench.benchmark.workloads.base import ImplementationSpec, Inputs, StepFunction, Workload, apply_eager_rope

_PAGE_SIZE = 16
# In a ragged batch, the longest sequence is about this many times as long as the shortest.
_RAGGED_LENGTH_RATIO = 64
_FP8_SCALE_BYTES = 4


def _make_shuffled_block_table(batch_size: int, pages_per_sequence: int, device: str) -> Tensor:
    page_indices = torch.randperm(batch_size * pages_per_sequence, generator=torch.Generator().manual_seed(0))
    return page_indices.view(batch_size, pages_per_sequence).to(device, torch.int32)


class BatchDecodeWorkload(Workload):
    """A decode step. The arguments are q, k, v, and a contiguous, a paged and an fp8 cache with the same contents."""

    @property
    def cache_seqlens(self) -> list[int]:
        """The lengths before the step. If ragged, they increase geometrically. The step fills the last to `size`."""
        case = self.case
        fractions = [
            _RAGGED_LENGTH_RATIO ** (-index_from_end / case.batch_size) if case.ragged else 1
            for index_from_end in reversed(range(case.batch_size))
        ]
        return [max(int(case.size * fraction) - 1, 0) for fraction in fractions]

    def _make_fp8_exact_tensor(self, num_tokens: int) -> Tensor:
        """Create random powers of two. Per-token fp8 scaling stores them exactly, so all caches share one reference."""
        x = self.make_random_tensor(num_tokens, self.case.num_kv_heads, self.case.head_dim)
        return x if self.uninitialized else x.sign() * x.abs().clamp(0.25, 4).log2().round().exp2()

    def make_inputs(self) -> Inputs:
        case, seqlens = self.case, self.cache_seqlens
        pages_per_sequence = -(-(case.size + MAX_ITERATIONS) // _PAGE_SIZE)
        shape = case.batch_size, pages_per_sequence * _PAGE_SIZE, case.num_kv_heads, case.head_dim
        block_table = _make_shuffled_block_table(case.batch_size, pages_per_sequence, self.device)
        caches = (
            fp.KVCache(*shape, dtype=self.dtype, device=self.device),
            fp.KVCache(*shape, dtype=self.dtype, device=self.device, page_size=_PAGE_SIZE, block_table=block_table),
            fp.KVCache(*shape, dtype=torch.float8_e4m3fn, device=self.device),
        )
        cached_kv = self._make_fp8_exact_tensor(sum(seqlens)), self._make_fp8_exact_tensor(sum(seqlens))
        for cache in caches:
            fp.append_to_cache(None, *cached_kv, cache, new_lengths=seqlens)
        # The new key is zero, the only value that is still exact in fp8 after RoPE.
        q, k, _ = self.make_qkv(case.batch_size, 1)
        return Inputs((q, k.zero_(), self._make_fp8_exact_tensor(case.batch_size)[:, None], *caches))

    def reset_inputs(self, inputs: Inputs) -> None:
        for cache in inputs.arguments[3:]:
            cache.truncate(self.cache_seqlens)

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        """Expect the output of the last sequence, computed from the contiguous cache."""
        q, k, v = (x[-1:].float() for x in inputs.arguments[:3])
        cache, seqlen = inputs.arguments[3], self.cache_seqlens[-1]
        keys, values = (
            torch.cat([cached[-1:, :seqlen].float(), appended], 1)
            for cached, appended in zip((cache.storage.keys, cache.storage.values), (k, v), strict=True)
        )
        return inputs, [reference.attention(reference.rotate(q, self.rope, seqlen), keys, values)]

    def sample_outputs(self, inputs: Inputs, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [outputs[0][-1:]]

    def count_tokens(self) -> int:
        return self.case.batch_size

    def count_bytes_moved(self) -> int:
        case = self.case
        bytes_per_head = case.head_dim + _FP8_SCALE_BYTES if case.fp8 else case.head_dim * self.dtype.itemsize
        return 2 * (sum(self.cache_seqlens) + case.batch_size) * case.num_kv_heads * bytes_per_head

    def build_flashpos(self, cache_index: int = 0) -> StepFunction:
        return lambda q, k, v, *caches: fp.cached_attention(q, k, v, caches[cache_index], rope=self.rope)

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(build_flashpos),
        PAGED_CACHE_NAME: ImplementationSpec(partial(build_flashpos, cache_index=1)),
        FP8_CACHE_NAME: ImplementationSpec(partial(build_flashpos, cache_index=2), {"fp8": True}),
    }


class MixedBatchWorkload(Workload):
    """A chunked-prefill step, with RoPE and the cache write. Every sequence has `case.size` tokens afterwards.

    The last sequence prefills half of its tokens, and the others decode one. The arguments are packed q, k and v, and
    an inference engine's paged k_cache and v_cache, of shape [pages, page_size, kv_heads, head_dim].
    """

    def __init__(self, case: Case, device: str, uninitialized: bool) -> None:
        super().__init__(case, device, uninitialized)
        self.seqlens_q = [1] * (case.batch_size - 1) + [case.size // 2]
        self.block_table = _make_shuffled_block_table(case.batch_size, -(-case.size // _PAGE_SIZE), device)
        self.cu_seqlens_q = torch.tensor([0, *itertools.accumulate(self.seqlens_q)], dtype=torch.int32, device=device)
        positions = torch.cat([torch.arange(case.size - seqlen_q, case.size) for seqlen_q in self.seqlens_q])
        self.positions = positions.to(device)
        seq_indices = torch.arange(case.batch_size).repeat_interleave(torch.tensor(self.seqlens_q)).to(device)
        page_indices = self.block_table[seq_indices, self.positions // _PAGE_SIZE].long()
        self.slot_mapping = page_indices * _PAGE_SIZE + self.positions % _PAGE_SIZE

    def make_inputs(self) -> Inputs:
        q, k, v = (x[0] for x in self.make_qkv(1, self.count_tokens()))
        cache_shape = self.block_table.numel(), _PAGE_SIZE, self.case.num_kv_heads, self.case.head_dim
        return Inputs((q, k, v, self.make_random_tensor(*cache_shape), self.make_random_tensor(*cache_shape)))

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        """Expect the outputs for the last query of the first sequence and of the prefill chunk."""
        q, k, v, *caches = inputs.arguments
        q, k = reference.apply_rope(q.float(), k.float(), self.rope, self.positions)
        expected = []
        assert k is not None
        for cache in caches:
            cache.flatten(0, 1)[self.slot_mapping] = 0  # An earlier implementation may have written these slots.
        for seq_index, new_tokens in ((0, slice(self.seqlens_q[0])), (-1, slice(-self.seqlens_q[-1], None))):
            page_indices, cached_count = self.block_table[seq_index], self.case.size - self.seqlens_q[seq_index]
            keys, values = (
                torch.cat([cache[page_indices].flatten(0, 1)[:cached_count].float(), appended[new_tokens]])
                for cache, appended in zip(caches, (k, v.float()), strict=True)
            )
            expected.append(reference.attention(q[new_tokens][None, -1:], keys[None], values[None])[0, 0])
        return inputs, expected

    def sample_outputs(self, inputs: Inputs, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs[0][self.seqlens_q[0] - 1], outputs[0][-1]

    def count_tokens(self) -> int:
        return sum(self.seqlens_q)

    def count_min_bytes_accessed(self) -> int:
        case = self.case
        return 2 * case.batch_size * case.size * case.num_kv_heads * case.head_dim * self.dtype.itemsize

    def build_flashpos(self) -> StepFunction:
        seqlens_k = torch.full((self.case.batch_size,), self.case.size, dtype=torch.int32, device=self.device)

        def run_step(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
            q = fp.write_to_pages(q, k, v, k_cache, v_cache, self.slot_mapping, self.rope, self.positions)
            return fp.paged_attention(q, k_cache, v_cache, self.block_table, self.cu_seqlens_q, seqlens_k, causal=True)

        return run_step

    def build_flashinfer(self, separate_decode: bool = False) -> StepFunction:
        """Use FlashInfer's prefill kernel. With `separate_decode`, single tokens use its decode kernel, as in vLLM."""
        import flashinfer

        case, pages_per_sequence = self.case, self.block_table.shape[1]
        cos, sin = (table[0, self.positions, None] for table in self.make_rope_tables(0, case.size))
        sizes = case.num_heads, case.num_kv_heads, case.head_dim, _PAGE_SIZE
        num_decodes = case.batch_size - 1 if separate_decode else 0

        def convert_block_table(block_table: Tensor) -> tuple[Tensor, ...]:
            """Return FlashInfer's `indptr`, `indices` and `last_page_len`."""
            indptr = torch.arange(len(block_table) + 1, dtype=torch.int32, device=self.device) * pages_per_sequence
            return indptr, block_table.flatten(), torch.full_like(indptr[1:], (case.size - 1) % _PAGE_SIZE + 1)

        def allocate_workspace() -> Tensor:
            return torch.zeros(256 << 20, dtype=torch.uint8, device=self.device)

        prefill_wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(allocate_workspace(), "NHD")
        qo_indptr = self.cu_seqlens_q[num_decodes:] - num_decodes
        prefill_wrapper.plan(
            qo_indptr, *convert_block_table(self.block_table[num_decodes:]), *sizes, causal=True, q_data_type=self.dtype
        )
        if separate_decode:
            decode_wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                allocate_workspace(), "NHD", use_tensor_cores=True
            )
            decode_wrapper.plan(*convert_block_table(self.block_table[:num_decodes]), *sizes, q_data_type=self.dtype)
        page_indices, page_offsets = self.slot_mapping // _PAGE_SIZE, self.slot_mapping % _PAGE_SIZE

        @self.compile
        def rotate_and_append(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
            q, k = apply_eager_rope(q, k, cos, sin)
            k_cache[page_indices, page_offsets], v_cache[page_indices, page_offsets] = k, v
            return q

        def run_step(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
            q = rotate_and_append(q, k, v, k_cache, v_cache)
            out = torch.empty_like(q)
            prefill_wrapper.run(q[num_decodes:], (k_cache, v_cache), out=out[num_decodes:])
            if separate_decode:
                decode_wrapper.run(q[:num_decodes], (k_cache, v_cache), out=out[:num_decodes])
            return out

        return run_step

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(build_flashpos),
        "FlashInfer": ImplementationSpec(build_flashinfer),
        "FlashInfer, decode apart": ImplementationSpec(partial(build_flashinfer, separate_decode=True)),
    }
