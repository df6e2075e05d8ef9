"""Tests of the setup of the GPU-only baselines.

Fake cuDNN and FlashInfer modules compute attention on the CPU from the layouts that the benchmark declares to them.
"""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import flashpos as fp
from flashpos_bench.benchmark import measure, suite
from flashpos_bench.benchmark.workloads import create_workload, flex

CUDNN_CASES = [case for case in suite.list_tiny_cases() if "cuDNN front end" in case.implementations]


class FakeCudnnTensor:
    """A tensor of a cuDNN graph, with dimensions [batch, heads, seq, head_dim]."""

    def __init__(self, dim=None, stride=None, data_type=None):
        self.dim, self.stride, self.ragged_offset, self.output = dim, stride, None, False

    def __getattr__(self, setter_name):
        """Implement the chainable `set_<attribute>` methods."""
        return lambda value: setattr(self, setter_name.removeprefix("set_"), value) or self

    def view_sequence(self, variant_pack, seq_index, seqlen):
        """View one sequence of the bound torch tensor as [1, seq, heads, head_dim]."""
        if self.ragged_offset is None:
            offset = seq_index * self.stride[0]
        else:
            offset = variant_pack[self.ragged_offset][seq_index]
        shape, strides = (1, seqlen, self.dim[1], self.dim[3]), [self.stride[axis] for axis in (0, 2, 1, 3)]
        return variant_pack[self].detach().as_strided(shape, strides, int(offset))


class FakeCudnnGraph:
    """A `cudnn.pygraph` that holds one SDPA forward or backward node."""

    tensor = FakeCudnnTensor

    def __init__(self, io_data_type, intermediate_data_type, compute_data_type, handle):
        self.build, self.get_workspace_size = lambda modes: None, lambda: 0

    def sdpa(self, q, k, v, *, generate_stats, **options):
        self.inputs, self.options = (q, k, v), options
        self.outputs = [FakeCudnnTensor() for _ in range(1 + generate_stats)]
        return self.outputs if generate_stats else [*self.outputs, None]

    def sdpa_backward(self, q, k, v, out, grad_out, stats, **options):
        self.inputs, self.options = (q, k, v, out, grad_out, stats), options
        self.outputs = [FakeCudnnTensor() for _ in range(3)]
        return self.outputs

    def compute_attention(self, q, k, v):
        left, right = (self.options[f"diagonal_band_{side}_bound"] for side in ("left", "right"))
        slopes = fp.alibi_slopes(q.shape[2]) if self.options["use_alibi_mask"] else None
        options = {"window": (left and left - 1, right), "scale": self.options["attn_scale"], "alibi_slopes": slopes}
        out, lse = fp.reference.attention(q, k, v, return_lse=True, **options)
        return out, lse.transpose(1, 2)[..., None]

    @torch.enable_grad()
    def execute(self, variant_pack, workspace, handle):
        batch_size, _, max_seqlen, _ = self.inputs[0].dim
        is_ragged = self.options.get("use_padding_mask")
        seqlens = variant_pack[self.options["seq_len_q"]] if is_ragged else [max_seqlen] * batch_size
        for seq_index, seqlen in enumerate(seqlens):
            inputs = [tensor.view_sequence(variant_pack, seq_index, int(seqlen)) for tensor in self.inputs]
            qkv = [x.clone().requires_grad_() for x in inputs[:3]]
            results = self.compute_attention(*qkv)
            if backward_inputs := inputs[3:]:
                out, grad_out, lse = backward_inputs
                torch.testing.assert_close((out, lse), results)
                results = torch.autograd.grad(results[0], qkv, grad_out)
            for tensor, result in zip(self.outputs, results, strict=False):
                assert tensor.output
                tensor.view_sequence(variant_pack, seq_index, int(seqlen)).copy_(result.detach())


@pytest.fixture
def fake_cudnn(monkeypatch):
    module = SimpleNamespace(
        pygraph=FakeCudnnGraph,
        create_handle=lambda: 1,
        set_stream=lambda handle, stream: None,
        data_type=SimpleNamespace(FLOAT=0, HALF=1, BFLOAT16=2, INT32=3),
        heur_mode=SimpleNamespace(A=0, FALLBACK=1),
    )
    monkeypatch.setitem(sys.modules, "cudnn", module)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))


@pytest.fixture
def disable_torch_compile(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


@pytest.mark.parametrize("case", CUDNN_CASES, ids=lambda case: case.group)
def test_cudnn_graph_declares_each_mask_and_layout(fake_cudnn, case):
    (row,) = measure.validate_case(replace(case.with_implementations("cuDNN front end"), num_kv_heads=1), "cpu")
    assert row.status == ("missing" if case.group == "symmetric, ALiBi" else "ok"), row


def test_cudnn_is_a_baseline_in_every_attention_case_that_has_flex_attention():
    flex_cases = [
        case
        for case in suite.list_tiny_cases()
        if case.workload == "attention" and "FlexAttention" in case.implementations
    ]
    assert flex_cases and set(flex_cases) <= set(CUDNN_CASES)


class FakeHndDecodeWrapper:
    """FlashInfer's BatchDecodeWithPagedKVCacheWrapper, for the "HND" layout."""

    def __init__(self, workspace, kv_layout, use_tensor_cores):
        assert kv_layout == "HND"
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr,
        indices,
        last_page_len,
        num_heads,
        num_kv_heads,
        head_dim,
        page_size,
        pos_encoding_mode,
        q_data_type,
    ):
        assert page_size == 16 and self.use_tensor_cores == (num_heads > num_kv_heads)
        assert indptr.dtype == indices.dtype == last_page_len.dtype == torch.int32
        self.sequences = list(zip(indices.split(indptr.diff().tolist()), last_page_len, strict=True))
        self.slopes = fp.alibi_slopes(num_heads) if pos_encoding_mode == "ALIBI" else None

    def run(self, q, kv_cache):
        outputs = []
        for query, (page_indices, last_page_len) in zip(q, self.sequences, strict=True):
            seqlen = 16 * (len(page_indices) - 1) + last_page_len
            k, v = (x[page_indices].transpose(1, 2).flatten(0, 1)[None, :seqlen] for x in kv_cache)
            outputs.append(fp.reference.attention(query[None, None], k, v, alibi_slopes=self.slopes)[0])
        return torch.cat(outputs)


@pytest.mark.parametrize(("case", "size"), [(suite.ALIBI_DECODE, 32), (suite.ROPE_DECODE, 37)])
def test_flashinfer_decode_uses_page_size_16_and_tensor_cores_for_gqa(monkeypatch, disable_torch_compile, case, size):
    fake_flashinfer = SimpleNamespace(BatchDecodeWithPagedKVCacheWrapper=FakeHndDecodeWrapper)
    monkeypatch.setitem(sys.modules, "flashinfer", fake_flashinfer)
    shape = {"size": size, "batch_size": 3, "num_heads": 2 if case.alibi else 4, "num_kv_heads": 2}
    (row,) = measure.validate_case(replace(suite.shrink_case(case).with_implementations("FlashInfer"), **shape), "cpu")
    assert row.status == "ok", row


def test_flex_attention_decode_splits_caches_that_need_int64_indices():
    def record_element_count(q, k_cache, v_cache):
        element_counts.append(len(k_cache) * k_cache.stride(0))
        return q

    for case in (case for case in suite.list_cases() if case.group == "ALiBi decode"):
        capacity, element_counts = create_workload(case, "cpu").capacity, []
        storage = torch.empty(case.batch_size, case.num_kv_heads, capacity, case.head_dim, device="meta")
        q, k_cache = torch.arange(case.batch_size), storage[:, :, : case.size]
        assert torch.equal(flex.split_batch_for_int32_indexing(record_element_count)(q, k_cache, k_cache), q)
        assert max(element_counts) < 2**31 and len(element_counts) == (1 if case.size == 1024 else 2)


def test_static_cache_is_truncated_between_timing_samples(disable_torch_compile):
    decode_cases = [case for case in suite.list_tiny_cases() if case.workload == "model_decode"]
    assert decode_cases
    for case in decode_cases:
        workload = create_workload(case, "cpu")
        inputs = workload.make_inputs()
        static_cache_step, dynamic_cache_step = workload.build_static_cache_step(), workload.build_step(patched=False)
        (input_ids,) = inputs.arguments
        static_cache_step(input_ids[:, :5])
        for _ in range(2):
            torch.testing.assert_close(static_cache_step(input_ids), dynamic_cache_step(input_ids))
            workload.reset_inputs(inputs)


class FakeNhdPrefillWrapper:
    """FlashInfer's BatchPrefillWithPagedKVCacheWrapper, for the "NHD" layout."""

    def __init__(self, workspace, kv_layout, use_tensor_cores=True):
        assert kv_layout == "NHD"

    def plan(
        self,
        qo_indptr,
        indptr,
        indices,
        last_page_len,
        num_heads,
        num_kv_heads,
        head_dim,
        page_size,
        causal,
        q_data_type,
    ):
        seqlens_k = (indptr.diff() - 1) * page_size + last_page_len
        self.attention_arguments = indices.view(len(seqlens_k), -1), qo_indptr, seqlens_k, causal

    def run(self, q, kv_cache, out):
        out.copy_(fp.paged_attention(q, *kv_cache, *self.attention_arguments))


class FakeNhdDecodeWrapper(FakeNhdPrefillWrapper):
    """FlashInfer's BatchDecodeWithPagedKVCacheWrapper, for the "NHD" layout: a prefill of one query per sequence."""

    def plan(self, indptr, *arguments, q_data_type):
        super().plan(torch.arange(len(indptr)), indptr, *arguments, causal=False, q_data_type=q_data_type)


@pytest.mark.parametrize("name", ["FlashInfer", "FlashInfer, decode apart"])
def test_flashinfer_mixed_batch_matches_the_reference(monkeypatch, disable_torch_compile, name):
    fake_flashinfer = SimpleNamespace(
        BatchPrefillWithPagedKVCacheWrapper=FakeNhdPrefillWrapper,
        BatchDecodeWithPagedKVCacheWrapper=FakeNhdDecodeWrapper,
    )
    monkeypatch.setitem(sys.modules, "flashinfer", fake_flashinfer)
    case = replace(suite.shrink_case(suite.MIXED_STEP).with_implementations(name), size=37, batch_size=3)
    (row,) = measure.validate_case(case, "cpu")
    assert row.status == "ok", row
