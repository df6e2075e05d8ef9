"""The prefill and training attention workload: dense, sliding-window, left-padded or packed (varlen) sequences."""

import itertools
import math
from collections.abc import Sequence
from functools import cached_property, partial
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

import flashpos as fp
from flashpos import compat, reference
from flashpos_bench.benchmark.case import LOWER_BOUND_PREFIX, TRITON_KERNEL_NAME
from flashpos_bench.benchmark.workloads import cudnn_graphs, flex
from flashpos_bench.benchmark.workloads.base import (
    ImplementationSpec,
    Inputs,
    StepFunction,
    Workload,
    apply_eager_rope,
    run_in_fp32,
)

_SAMPLED_QUERY_COUNT = 48
# More sequence lengths than flashpos caches launch plans for.
_DISTINCT_LENGTH_COUNT = 500
_NO_POSITION_ENCODING = {"alibi": False, "rope": None}


def make_sdpa(backend: SDPBackend | None, device: str, **options: object) -> StepFunction:
    """Return SDPA on `backend`. PyTorch selects the backend if it is None, and on a CPU, which has none of these."""
    attend: StepFunction = partial(scaled_dot_product_attention, **options)  # type: ignore[arg-type]
    if backend is None or device != "cuda":
        return attend

    def attend_on_backend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return attend(q, k, v)

    return attend_on_backend


def _wrap_unbatched(attend: StepFunction) -> StepFunction:
    """Adapt `attend` to tensors with a batch dimension of 1. It squeezes because the backward of indexing copies."""
    return lambda q, k, v: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0)


class AttentionWorkload(Workload):
    """Self-attention over whole sequences. The arguments are q, k and v."""

    @cached_property
    def seqlens(self) -> list[int]:
        """The sequence lengths. In a ragged case they decrease from `size` towards `size / 2`, not tile-aligned."""
        size, batch_size = self.case.size, self.case.batch_size
        decrement = size // (2 * batch_size) + 1 if self.case.ragged else 0
        return [max(size - seq_index * decrement, 1) for seq_index in range(batch_size)]

    @property
    def batch_shape(self) -> tuple[int, int]:
        """The first two dimensions of q, k and v."""
        return (1, sum(self.seqlens)) if self.case.ragged == "packed" else (self.case.batch_size, self.case.size)

    @cached_property
    def sampled_queries(self) -> Tensor:
        """The query indices to validate, within the last sequence, which ends each tensor in every batch layout."""
        last_index = self.seqlens[-1] - 1
        # Sampling starts after query 0: its output is one value row, not an average, and would dominate the norm.
        indices = {last_index * (i + 1) // _SAMPLED_QUERY_COUNT for i in range(_SAMPLED_QUERY_COUNT)}
        return torch.tensor(sorted(indices), device=self.device)

    def _slice_last_sequence(self, x: Tensor) -> Tensor:
        return x[-1:, -self.seqlens[-1] :]

    def make_inputs(self) -> Inputs:
        q, k, v = self.make_qkv(*self.batch_shape)
        return Inputs((q, k, v), (self.make_random_tensor(*q.shape),) if self.case.backward else ())

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        """Zero the output gradient outside the sampled queries, so that they alone determine dQ, dK and dV."""
        query_indices = self.sampled_queries
        sampled_grads = tuple(self._slice_last_sequence(grad)[:, query_indices] for grad in inputs.grad_outputs)
        sparse_grads = tuple(torch.zeros_like(grad) for grad in inputs.grad_outputs)
        for sparse_grad, sampled_grad in zip(sparse_grads, sampled_grads, strict=True):
            self._slice_last_sequence(sparse_grad)[:, query_indices] = sampled_grad

        def attend_sampled_queries(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q = q[:, query_indices]
            if self.rope is not None:
                q, k = reference.rotate(q, self.rope, query_indices), reference.rotate(k, self.rope)
            position_offsets = (query_indices - torch.arange(len(query_indices), device=self.device))[:, None]
            return reference.attention(q, k, v, first_query=position_offsets, **self._get_attention_options())

        reference_inputs = Inputs(tuple(map(self._slice_last_sequence, inputs.arguments)), sampled_grads)
        expected = run_in_fp32(attend_sampled_queries, reference_inputs, self.case.backward)
        return Inputs(inputs.arguments, sparse_grads), expected

    def sample_outputs(self, inputs: Inputs, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        out, *gradients = map(self._slice_last_sequence, outputs)
        return out[:, self.sampled_queries], *gradients

    def count_tokens(self) -> int:
        return sum(self.seqlens)

    def count_bytes_moved(self) -> int:
        case = self.case
        forward_elements = 2 * self.count_tokens() * (case.num_heads + case.num_kv_heads) * case.head_dim
        return forward_elements * self.dtype.itemsize * (3 if case.backward else 1)

    def count_flops(self) -> int:
        case, unmasked_pairs = self.case, 0
        for seqlen in self.seqlens:
            outside_window = 0 if case.window is None else math.comb(max(seqlen - case.window, 0), 2)
            above_diagonal = math.comb(seqlen, 2) if case.causal else 0
            unmasked_pairs += seqlen * seqlen - outside_window - above_diagonal
        # 2 FLOPs per multiply-add, in two forward matmuls and five backward matmuls.
        return unmasked_pairs * case.num_heads * case.head_dim * (14 if case.backward else 4)

    def _get_attention_options(self) -> dict[str, Any]:
        window = None if self.case.window is None else (self.case.window, None)
        return {"causal": self.case.causal, "alibi_slopes": self.alibi_slopes, "window": window}

    def _make_cu_seqlens(self) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.seqlens)], dtype=torch.int32, device=self.device)

    def make_mask_mod(self) -> flex.MaskMod | None:
        """Return the case's mask as a FlexAttention `mask_mod`, or None if nothing is masked."""
        causal, window, ragged = self.case.causal, self.case.window, self.case.ragged
        seqlens = torch.tensor(self.seqlens, device=self.device)
        left_padding, seq_indices = (self.case.size - seqlens).int(), torch.repeat_interleave(seqlens).int()
        conditions = [
            condition
            for is_enabled, condition in (
                (causal, lambda batch_index, q_index, kv_index: kv_index <= q_index),
                (window is not None, lambda batch_index, q_index, kv_index: kv_index >= q_index - window),
                (ragged == "padded", lambda batch_index, q_index, kv_index: kv_index >= left_padding[batch_index]),
                (
                    ragged == "packed",
                    lambda batch_index, q_index, kv_index: seq_indices[q_index] == seq_indices[kv_index],
                ),
            )
            if is_enabled
        ]

        def mask_mod(batch_index: Tensor | int, head_index: Tensor | int, q_index: Tensor, kv_index: Tensor) -> Tensor:
            mask = conditions[0](batch_index, q_index, kv_index)
            for condition in conditions[1:]:
                mask = mask & condition(batch_index, q_index, kv_index)
            return mask

        return mask_mod if conditions else None

    def build_flashpos(self) -> StepFunction:
        options: dict[str, Any] = self._get_attention_options() | {
            "rope": self.rope,
            "skip_tiles": self.case.skip_tiles,
        }
        if self.case.ragged == "packed":
            cu_seqlens = self._make_cu_seqlens()
            return _wrap_unbatched(lambda q, k, v: fp.packed_attention(q, k, v, cu_seqlens, cu_seqlens, **options))
        if self.case.ragged == "padded":
            distance_to_end = torch.arange(self.case.size, 0, -1, device=self.device)
            options["key_mask"] = distance_to_end <= torch.tensor(self.seqlens, device=self.device)[:, None]
        if self.case.prefill_page_size:
            return self._build_paged_prefill(options)
        return lambda q, k, v: fp.attention(q, k, v, **options)

    def _build_paged_prefill(self, options: dict[str, Any]) -> StepFunction:
        case, page_size = self.case, self.case.prefill_page_size
        cache_shape = case.batch_size, case.size, case.num_kv_heads, case.head_dim
        cache = fp.KVCache(*cache_shape, dtype=self.dtype, device=self.device, page_size=page_size)
        del options["causal"]

        def run_prefill(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache.lengths.zero_()
            return fp.cached_attention(q, k, v, cache, **options)

        return run_prefill

    def build_flashpos_on_slices(self, vary_length: bool) -> StepFunction:
        """Build a step for host timing that cycles through slices of q, k and v, of one length or of many."""
        attend, (q, k, v) = self.build_flashpos(), self.make_inputs().arguments
        seqlens = [
            self.case.size - (i if vary_length else _DISTINCT_LENGTH_COUNT // 2) for i in range(_DISTINCT_LENGTH_COUNT)
        ]
        slices = itertools.cycle([[x[:, :seqlen] for x in (q, k, v)] for seqlen in seqlens])
        return lambda *_: attend(*next(slices))

    def build_flash_attn(self, library: ModuleType | None = None) -> StepFunction:
        """Build a step that calls flash-attn, or another `library` with the same API."""
        if library is None:
            import flash_attn

            library = flash_attn
        case = self.case
        window_size = (-1 if case.window is None else case.window, -1)
        options = {"causal": case.causal, "alibi_slopes": self.alibi_slopes, "window_size": window_size}
        if case.ragged != "packed":
            return lambda q, k, v: library.flash_attn_func(q, k, v, **options)
        cu_seqlens = self._make_cu_seqlens()
        varlen_arguments = cu_seqlens, cu_seqlens, case.size, case.size
        return _wrap_unbatched(lambda q, k, v: library.flash_attn_varlen_func(q, k, v, *varlen_arguments, **options))

    def build_flex_attention(self, kernel_options: dict[str, int]) -> StepFunction:
        case, mask_mod = self.case, self.make_mask_mod()
        if case.backward and self.device != "cuda":
            raise NotImplementedError("FlexAttention has no backward pass on a CPU")
        block_mask = mask_mod and flex.make_block_mask(mask_mod, *self.batch_shape, self.device)
        return partial(
            self.compile(flex_attention),
            score_mod=flex.make_alibi_score_mod(self.alibi_slopes, case.causal),
            block_mask=block_mask,
            enable_gqa=case.num_heads != case.num_kv_heads,
            kernel_options=dict(kernel_options),
        )

    def build_sdpa_with_dense_bias(self) -> StepFunction:
        case, mask_mod = self.case, self.make_mask_mod()
        bias_bytes = case.num_heads * case.size**2 * self.dtype.itemsize
        # Timing is interleaved, so the bias must fit in GPU memory together with the other implementations.
        if self.device == "cuda" and bias_bytes > torch.cuda.get_device_properties().total_memory // 3:
            raise torch.OutOfMemoryError(f"the bias alone takes {bias_bytes >> 30} GiB, over a third of the card")
        positions = torch.arange(case.size, dtype=torch.float32, device=self.device)
        distance = (positions[:, None] - positions).abs()
        if mask_mod is not None:
            distance.masked_fill_(~mask_mod(0, 0, positions[:, None], positions), math.inf)
        bias = torch.empty(1, case.num_heads, case.size, case.size, dtype=self.dtype, device=self.device)
        for head_index, slope in enumerate(fp.alibi_slopes(case.num_heads).tolist()):
            bias[0, head_index] = distance * -slope
        return make_sdpa(None, self.device, attn_mask=bias, enable_gqa=case.num_heads != case.num_kv_heads)

    def build_sdpa(self, backend: SDPBackend | None) -> StepFunction:
        """Build SDPA without a bias, preceded by compiled RoPE if the case has RoPE."""
        case = self.case
        attend = make_sdpa(backend, self.device, is_causal=case.causal, enable_gqa=case.num_heads != case.num_kv_heads)
        if self.rope is None:
            return attend
        apply_rope, (cos, sin) = self.compile(apply_eager_rope), self.make_rope_tables(0, case.size)
        return lambda q, k, v: attend(*apply_rope(q, k, cos, sin), v)

    def build_flashinfer(self) -> StepFunction:
        from flashinfer import single_prefill_with_kv_cache

        pos_encoding_mode = "ALIBI" if self.case.alibi else "NONE"
        return _wrap_unbatched(partial(single_prefill_with_kv_cache, causal=True, pos_encoding_mode=pos_encoding_mode))

    def build_cudnn_frontend(self) -> StepFunction:
        case = self.case
        seq_ends = [case.size * (seq_index + 1) for seq_index in range(case.batch_size)]
        if case.ragged == "packed":
            seq_ends = list(itertools.accumulate(self.seqlens))
        seq_starts = [end - seqlen for end, seqlen in zip(seq_ends, self.seqlens, strict=True)]
        return cudnn_graphs.build_attention(case, self.device, [*seq_starts, seq_ends[-1]], self.seqlens)

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(build_flashpos),
        TRITON_KERNEL_NAME: ImplementationSpec(build_flashpos),
        "flashpos, no skipping": ImplementationSpec(build_flashpos, {"skip_tiles": False}),
        "flashpos, a seen length": ImplementationSpec(partial(build_flashpos_on_slices, vary_length=False)),
        "flashpos, a new length": ImplementationSpec(partial(build_flashpos_on_slices, vary_length=True)),
        "flashpos.compat": ImplementationSpec(partial(build_flash_attn, library=compat)),
        "SDPA, dense bias": ImplementationSpec(build_sdpa_with_dense_bias, heads_first=True, needs_compilation=False),
        "compiled RoPE + cuDNN": ImplementationSpec(
            partial(build_sdpa, backend=SDPBackend.CUDNN_ATTENTION), heads_first=True
        ),
        "flash-attn": ImplementationSpec(build_flash_attn, needs_compilation=False),
        "FlashInfer": ImplementationSpec(build_flashinfer),
        "cuDNN front end": ImplementationSpec(build_cudnn_frontend),
        f"{LOWER_BOUND_PREFIX}cuDNN, no bias": ImplementationSpec(
            partial(build_sdpa, backend=SDPBackend.CUDNN_ATTENTION), _NO_POSITION_ENCODING, heads_first=True
        ),
        f"{LOWER_BOUND_PREFIX}flash, no bias": ImplementationSpec(
            partial(build_sdpa, backend=SDPBackend.FLASH_ATTENTION),
            _NO_POSITION_ENCODING,
            heads_first=True,
            needs_compilation=False,
        ),
        f"{LOWER_BOUND_PREFIX}SDPA, no positions": ImplementationSpec(
            partial(build_sdpa, backend=None), _NO_POSITION_ENCODING, heads_first=True
        ),
    }


# Outside the class body, because a comprehension cannot read class attributes.
AttentionWorkload.implementations |= {
    name: ImplementationSpec(partial(AttentionWorkload.build_flex_attention, kernel_options=options), heads_first=True)
    for name, options in flex.KERNEL_OPTIONS.items()
}
