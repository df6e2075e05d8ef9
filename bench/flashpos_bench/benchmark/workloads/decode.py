"""The decode and append workloads: one new token per sequence on a contiguous KV cache.

Every implementation runs the whole step: QK norm and RoPE if the case has them, the append and, for decode, attention.
"""

import functools
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import rms_norm

import flashpos as fp
from flashpos import compat, reference
from flashpos_bench.benchmark.case import Case
from flashpos_bench.benchmark.timing import MAX_ITERATIONS
from flashpos_bench.benchmark.workloads import flex
from flashpos_bench.benchmark.workloads.attention import make_sdpa
from flashpos_bench.benchmark.workloads.base import (
    ImplementationSpec,
    Inputs,
    StepFunction,
    Workload,
    apply_eager_rope,
    import_liger_rope,
)

_PAGE_SIZE = 16
_NORM_EPS = 1e-6
# A decode step reads at least this many keys after ALiBi tile pruning.
_MIN_KEYS_AFTER_PRUNING = 1024
_APPEND_SEQLEN = 16


class _SingleTokenWorkload(Workload):
    """The arguments are q, k, v, k_cache, v_cache and the KVCache.

    k_cache and v_cache are views of the KVCache's storage, up to and including the slot of the new token.
    """

    norm_weight: Tensor | None = None

    @property
    def batch_size(self) -> int:
        return self.case.batch_size

    @property
    def seqlen(self) -> int:
        """The length of each sequence after the step."""
        return self.case.size

    @property
    def capacity(self) -> int:
        """The slots per sequence, with space for the token that flashpos appends in each iteration until the reset.

        Rounding up to whole pages aligns the strides like those of a real cache.
        """
        return _PAGE_SIZE * -(-(self.seqlen + MAX_ITERATIONS) // _PAGE_SIZE)

    def count_tokens(self) -> int:
        return self.batch_size

    def make_inputs(self) -> Inputs:
        case, batch_size, seqlen = self.case, self.batch_size, self.seqlen
        cache_shape = batch_size, self.capacity, case.num_kv_heads, case.head_dim
        cache = fp.KVCache(*cache_shape, dtype=self.dtype, device=self.device)
        # Through `storage`: reading `cache.keys` turns pruning off for as long as the baselines hold their views.
        k_cache, v_cache = cache.storage.keys, cache.storage.values
        if not self.uninitialized:
            k_cache.normal_(std=case.qk_std)
            v_cache.normal_()
        if case.alibi or not self.uninitialized:
            cache.refresh_norms()
        cache.lengths.fill_(seqlen - 1)
        return Inputs((*self.make_qkv(batch_size, 1), k_cache[:, :seqlen], v_cache[:, :seqlen], cache))

    def reset_inputs(self, inputs: Inputs) -> None:
        inputs.arguments[-1].truncate(self.seqlen - 1)

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        """Expect the last sequence's q after norm and RoPE, and the key and value that the step appends."""
        q, k, v, k_cache, v_cache = (tensor[-1:] for tensor in inputs.arguments[:5])
        k_cache[:, -1], v_cache[:, -1] = 0, 0  # An earlier implementation may have written this slot.
        q, k = (
            x.float() if self.norm_weight is None else reference.rms_norm(x, self.norm_weight, _NORM_EPS)
            for x in (q, k)
        )
        if self.rope is not None:
            q, k = (reference.rotate(x, self.rope, self.seqlen - 1) for x in (q, k))
        return inputs, [q.clone(), k.clone(), v.float().clone()]

    def sample_outputs(self, inputs: Inputs, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        k_cache, v_cache = inputs.arguments[3:5]
        return outputs[0][-1:], k_cache[-1:, -1:], v_cache[-1:, -1:]

    def build_unfused_append(self, apply_rope: StepFunction = apply_eager_rope) -> StepFunction:
        """Build norm, RoPE and the cache write as separate kernels, on [batch, heads, seq, head_dim]. It returns q."""
        seqlen, weight = self.seqlen, self.norm_weight
        rope_tables = self.rope and self.make_rope_tables(seqlen - 1, seqlen)
        slot_index = torch.tensor([seqlen - 1], device=self.device)

        def append(
            q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, cache: fp.KVCache | None = None
        ) -> Tensor:
            if weight is not None:
                q, k = rms_norm(q, weight.shape, weight, _NORM_EPS), rms_norm(k, weight.shape, weight, _NORM_EPS)
            if rope_tables is not None:
                q, k = apply_rope(q, k, *rope_tables)
            k_cache.index_copy_(2, slot_index, k)
            v_cache.index_copy_(2, slot_index, v)
            return q

        return append


class DecodeWorkload(_SingleTokenWorkload):
    """A decode step: append one token, then attend over `case.size` keys."""

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        _, (q, k, v) = super().prepare_validation(inputs)
        keys, values = (
            torch.cat([cached[-1:, :-1].float(), appended], 1)
            for cached, appended in zip(inputs.arguments[3:5], (k, v), strict=True)
        )
        return inputs, [reference.attention(q, keys, values, alibi_slopes=self.alibi_slopes), k, v]

    def count_bytes_moved(self) -> int:
        case = self.case
        return 2 * case.batch_size * case.size * case.num_kv_heads * case.head_dim * self.dtype.itemsize

    def count_min_bytes_accessed(self) -> int:
        min_keys_read = min(self.case.size, _MIN_KEYS_AFTER_PRUNING) if self.case.alibi else self.case.size
        return self.count_bytes_moved() * min_keys_read // self.case.size

    def build_flashpos(self) -> StepFunction:
        options = {"rope": self.rope, "alibi_slopes": self.alibi_slopes, "skip_tiles": self.case.skip_tiles}
        return lambda q, k, v, k_cache, v_cache, cache: fp.cached_attention(q, k, v, cache, **options)

    def _build_baseline_step(self, attend: StepFunction, append: StepFunction | None = None) -> StepFunction:
        """Build a step that runs `append` and then `attend(q, k_cache, v_cache)`."""
        if append is None:
            # Compiling fuses RoPE and the append into one kernel. Without RoPE, the append is only two small copies.
            append = self.build_unfused_append() if self.rope is None else self.compile(self.build_unfused_append())
        return lambda q, k, v, k_cache, v_cache, cache: attend(append(q, k, v, k_cache, v_cache), k_cache, v_cache)

    def build_sdpa(
        self, backend: SDPBackend | None = None, use_liger: bool = False, compile_append: bool = False
    ) -> StepFunction:
        case, bias = self.case, None
        if self.alibi_slopes is not None:
            relative_positions = torch.arange(1 - case.size, 1, device=self.device)
            bias = (self.alibi_slopes[None, :, None, None] * relative_positions).to(self.dtype)
        attend = make_sdpa(backend, self.device, attn_mask=bias, enable_gqa=case.num_heads != case.num_kv_heads)
        append = self.build_unfused_append(import_liger_rope() if use_liger else apply_eager_rope)
        return self._build_baseline_step(attend, self.compile(append) if compile_append else append)

    def build_flex_attention(self) -> StepFunction:
        case = self.case
        score_mod = flex.make_alibi_score_mod(self.alibi_slopes, causal=True, query_offset=case.size - 1)
        options = {
            "block_mask": flex.make_decode_block_mask(case.size, self.device),
            "enable_gqa": case.num_heads != case.num_kv_heads,
        }
        attend = partial(self.compile(flex_attention), score_mod=score_mod, **options)
        return self._build_baseline_step(flex.split_batch_for_int32_indexing(attend))

    def build_flash_attn(self, library: ModuleType | None = None) -> StepFunction:
        """Build a step that calls flash-attn, or another `library` with the same API."""
        if library is None:
            import flash_attn

            library = flash_attn
        case = self.case
        cache_seqlens = torch.full((case.batch_size,), case.size - 1, dtype=torch.int32, device=self.device)
        options = {
            "cache_seqlens": cache_seqlens,
            "causal": True,
            "alibi_slopes": self.alibi_slopes,
            "rotary_interleaved": False,
        }
        if self.rope is not None:
            cos, sin = (table[0, :, : case.head_dim // 2].contiguous() for table in self.make_rope_tables(0, case.size))
            options |= {"rotary_cos": cos, "rotary_sin": sin}
        return lambda q, k, v, k_cache, v_cache, cache: library.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, **options
        )

    def build_flashinfer(self) -> StepFunction:
        """Build FlashInfer's decode on a paged view of the cache, because it splits KV only at page boundaries."""
        from flashinfer import BatchDecodeWithPagedKVCacheWrapper

        case = self.case
        workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=self.device)
        # With GQA, FlashInfer's kernel without tensor cores is compute-bound.
        is_gqa = case.num_heads != case.num_kv_heads
        wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=is_gqa)
        seq_indices, logical_pages = torch.arange(case.batch_size + 1), torch.arange(-(-case.size // _PAGE_SIZE))
        page_indices = seq_indices[:-1, None] * (case.num_kv_heads * self.capacity // _PAGE_SIZE) + logical_pages
        last_page_lengths = torch.full((case.batch_size,), (case.size - 1) % _PAGE_SIZE + 1)
        page_indptr = seq_indices * len(logical_pages)
        page_table = [x.to(self.device, torch.int32) for x in (page_indptr, page_indices.flatten(), last_page_lengths)]
        sizes = case.num_heads, case.num_kv_heads, case.head_dim, _PAGE_SIZE
        wrapper.plan(*page_table, *sizes, pos_encoding_mode="ALIBI" if case.alibi else "NONE", q_data_type=self.dtype)
        num_pages = int(page_indices.max()) + 1

        @functools.cache  # An inference engine already stores pages, so creating this view must not be timed.
        def view_as_pages(x: Tensor) -> Tensor:
            """View `x` as [pages, heads, page_size, head_dim]. A page starts at every 16th slot of every head."""
            shape = num_pages, case.num_kv_heads, _PAGE_SIZE, case.head_dim
            return x.as_strided(shape, (_PAGE_SIZE * x.stride(2), *x.stride()[1:]))

        def attend(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
            return wrapper.run(q.squeeze(2), (view_as_pages(k_cache), view_as_pages(v_cache))).unsqueeze(2)

        return self._build_baseline_step(attend)

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(build_flashpos),
        "flashpos, no skipping": ImplementationSpec(build_flashpos, {"skip_tiles": False}),
        "flashpos.compat": ImplementationSpec(partial(build_flash_attn, library=compat)),
        "SDPA": ImplementationSpec(build_sdpa, heads_first=True),
        "SDPA, flash": ImplementationSpec(
            partial(build_sdpa, backend=SDPBackend.FLASH_ATTENTION), heads_first=True, needs_compilation=False
        ),
        "Liger + SDPA": ImplementationSpec(partial(build_sdpa, use_liger=True), heads_first=True),
        "torch.compile + SDPA": ImplementationSpec(partial(build_sdpa, compile_append=True), heads_first=True),
        "FlexAttention": ImplementationSpec(build_flex_attention, heads_first=True),
        "flash-attn": ImplementationSpec(build_flash_attn, needs_compilation=False),
        "FlashInfer": ImplementationSpec(build_flashinfer, heads_first=True),
    }


class AppendWorkload(_SingleTokenWorkload):
    """RMSNorm, RoPE and the cache write without attention, for `case.size` sequences."""

    def __init__(self, case: Case, device: str, uninitialized: bool) -> None:
        super().__init__(case, device, uninitialized)
        self.norm_weight = torch.linspace(0.5, 1.5, case.head_dim, dtype=self.dtype, device=device)

    @property
    def batch_size(self) -> int:
        return self.case.size

    @property
    def seqlen(self) -> int:
        return _APPEND_SEQLEN

    def count_bytes_moved(self) -> int:
        case = self.case
        return 2 * case.size * (case.num_heads + 2 * case.num_kv_heads) * case.head_dim * self.dtype.itemsize

    def build_flashpos(self) -> StepFunction:
        options = {"rope": self.rope, "q_norm": self.norm_weight, "k_norm": self.norm_weight, "norm_eps": _NORM_EPS}
        return lambda q, k, v, k_cache, v_cache, cache: fp.append_to_cache(q, k, v, cache, **options)

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(build_flashpos),
        "separate kernels": ImplementationSpec(
            _SingleTokenWorkload.build_unfused_append, heads_first=True, needs_compilation=False
        ),
        "separate kernels, Liger": ImplementationSpec(
            lambda self: self.build_unfused_append(import_liger_rope()), heads_first=True
        ),
        "torch.compile": ImplementationSpec(lambda self: self.compile(self.build_unfused_append()), heads_first=True),
    }
