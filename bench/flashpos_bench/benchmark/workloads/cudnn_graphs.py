"""The cuDNN attention baseline, through cudnn-frontend: PyTorch's SDPA has no ALiBi, sliding window or ragged batch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flashpos_bench.benchmark.case import Case
from flashpos_bench.benchmark.workloads.base import StepFunction

if TYPE_CHECKING:
    from cudnn import tensor as GraphTensor


class _AttentionGraph:
    """A cuDNN graph for one forward or backward pass on contiguous [batch, seq, heads, head_dim] or packed tensors.

    `token_offsets` holds the index of each sequence's first token in the flattened batch, then the end of the last one.
    """

    def __init__(self, case: Case, device: str, token_offsets: Sequence[int], seqlens: Sequence[int]) -> None:
        import cudnn

        self._cudnn, self._case, self._device, self._token_offsets = cudnn, case, device, token_offsets
        self._handle = cudnn.create_handle()
        self._constants: dict[GraphTensor, Tensor] = {}
        compute_dtype = cudnn.data_type.FLOAT
        io_dtype = cudnn.data_type.BFLOAT16 if case.dtype == "bfloat16" else cudnn.data_type.HALF
        self._graph = cudnn.pygraph(
            io_data_type=io_dtype,
            intermediate_data_type=compute_dtype,
            compute_data_type=compute_dtype,
            handle=self._handle,
        )
        self._sdpa_options: dict[str, object] = {
            "attn_scale": case.head_dim**-0.5,
            "use_alibi_mask": case.alibi,
            # cuDNN's left bound includes the query's own position, and case.window does not.
            "diagonal_band_left_bound": None if case.window is None else case.window + 1,
            "diagonal_band_right_bound": 0 if case.causal else None,
        }
        if case.ragged:
            seqlen_tensors = {name: self._declare_constant(seqlens) for name in ("seq_len_q", "seq_len_kv")}
            self._sdpa_options |= {"use_padding_mask": True, **seqlen_tensors}
        self._qkv = [self._declare_tensor(count) for count in (case.num_heads, case.num_kv_heads, case.num_kv_heads)]

    def _declare_constant(self, values: Sequence[int]) -> "GraphTensor":
        """Add an int32 input that holds `values` in every execution."""
        graph_tensor = self._graph.tensor(
            dim=[len(values), 1, 1, 1], stride=[1] * 4, data_type=self._cudnn.data_type.INT32
        )
        self._constants[graph_tensor] = torch.tensor(values, dtype=torch.int32, device=self._device)
        return graph_tensor

    def _declare_tensor(self, num_heads: int, output: "GraphTensor | None" = None) -> "GraphTensor":
        """Set the shape and strides of `output` or, if it is None, of a new input."""
        case, token_stride = self._case, num_heads * self._case.head_dim
        shape = [case.batch_size, num_heads, case.size, case.head_dim]
        strides = [case.size * token_stride, case.head_dim, token_stride, 1]
        if output is None:
            graph_tensor = self._graph.tensor(dim=shape, stride=strides)
        else:
            graph_tensor = output.set_output(True).set_dim(shape).set_stride(strides)
        if case.ragged:
            # The benchmark pads on the left and cuDNN on the right, so padded batches need ragged offsets too.
            element_offsets = [offset * token_stride for offset in self._token_offsets]
            graph_tensor.set_ragged_offset(self._declare_constant(element_offsets))
        return graph_tensor

    def _get_lse_layout(self) -> dict[str, list[int]]:
        """Return the layout of the log-sum-exp, which cuDNN calls `stats`."""
        case = self._case
        return {
            "dim": [case.batch_size, case.num_heads, case.size, 1],
            "stride": [case.num_heads * case.size, case.size, 1, 1],
        }

    def _build_executor(self, graph_tensors: "Sequence[GraphTensor]") -> StepFunction:
        """Build the graph. Return a function that takes a tensor for each of `graph_tensors` and writes the outputs."""
        cudnn = self._cudnn
        self._graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        workspace = torch.empty(self._graph.get_workspace_size(), dtype=torch.uint8, device=self._device)

        def execute_graph(*tensors: Tensor) -> None:
            cudnn.set_stream(handle=self._handle, stream=torch.cuda.current_stream().cuda_stream)
            variant_pack = dict(zip(graph_tensors, tensors, strict=True)) | self._constants
            self._graph.execute(variant_pack, workspace, handle=self._handle)

        return execute_graph

    def build_forward(self) -> StepFunction:
        """Return a function of (q, k, v, out), or of (q, k, v, out, lse) if the case has a backward pass."""
        out, lse = self._graph.sdpa(*self._qkv, generate_stats=self._case.backward, **self._sdpa_options)
        graph_tensors = [*self._qkv, self._declare_tensor(self._case.num_heads, out)]
        if self._case.backward:
            layout = self._get_lse_layout()
            lse.set_output(True).set_dim(layout["dim"]).set_stride(layout["stride"])
            lse.set_data_type(self._cudnn.data_type.FLOAT)
            graph_tensors.append(lse)
        return self._build_executor(graph_tensors)

    def build_backward(self) -> StepFunction:
        """Return a function of (q, k, v, out, grad_out, lse, grad_q, grad_k, grad_v)."""
        case = self._case
        lse = self._graph.tensor(**self._get_lse_layout(), data_type=self._cudnn.data_type.FLOAT)
        out, grad_out = self._declare_tensor(case.num_heads), self._declare_tensor(case.num_heads)
        inputs = [*self._qkv, out, grad_out, lse]
        gradients = self._graph.sdpa_backward(*inputs, **self._sdpa_options)
        head_counts = case.num_heads, case.num_kv_heads, case.num_kv_heads
        return self._build_executor([*inputs, *map(self._declare_tensor, head_counts, gradients)])


def build_attention(case: Case, device: str, token_offsets: Sequence[int], seqlens: Sequence[int]) -> StepFunction:
    """Return cuDNN attention as a function of (q, k, v). It leaves the output rows of padding tokens uninitialized."""
    if case.alibi and not case.causal:
        raise NotImplementedError("cuDNN has ALiBi only under a causal mask")
    run_forward = _AttentionGraph(case, device, token_offsets, seqlens).build_forward()

    def attend(q: Tensor, k: Tensor, v: Tensor, *lse: Tensor) -> Tensor:
        out = torch.empty_like(q)
        run_forward(q, k, v, out, *lse)
        return out

    if not case.backward:
        return attend
    run_backward = _AttentionGraph(case, device, token_offsets, seqlens).build_backward()

    class CudnnAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: torch.autograd.function.FunctionCtx, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            lse = q.new_empty(case.batch_size, case.num_heads, case.size, dtype=torch.float32)
            out = attend(q, k, v, lse)
            ctx.save_for_backward(q, k, v, out, lse)
            return out

        @staticmethod
        def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, ...]:
            q, k, v, out, lse = ctx.saved_tensors
            gradients = tuple(map(torch.empty_like, (q, k, v)))
            run_backward(q, k, v, out, grad_out.contiguous(), lse, *gradients)
            return gradients

    return CudnnAttention.apply
