"""The Workload base class, and the helpers that the workloads share: eager RoPE and forward+backward calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

import flashpos as fp
from flashpos_bench.benchmark.case import Case
from flashpos_bench.common.schemes import make_example_scalings

# A function of a workload's arguments. Its signature depends on the workload.
StepFunction = Callable[..., Any]
Outputs = Tensor | Sequence[Tensor]


class Inputs(NamedTuple):
    """One input set: the arguments of the step function, and for a backward case the gradients of its outputs."""

    arguments: tuple[Any, ...]
    grad_outputs: tuple[Tensor, ...] = ()


class ImplementationSpec(NamedTuple):
    """How to build and call one implementation of a workload."""

    # Takes the workload and returns the step function. Its setup, such as building a table or a mask, is not timed.
    build: Callable[[Any], StepFunction]
    # Fields of Case to replace, both for this implementation and for its reference.
    case_overrides: Mapping[str, Any] = {}
    # Whether the step function takes and returns [batch, heads, seq, head_dim] views.
    heads_first: bool = False
    # Whether to run it in the parallel compilation phase that precedes timing.
    needs_compilation: bool = True


class Workload:
    """An operation to benchmark, for one case. With `uninitialized`, inputs are allocated but not filled (dry runs)."""

    implementations: ClassVar[dict[str, ImplementationSpec]]
    supports_cuda_graphs = True
    # Relative errors that only separate wrong results from correct ones. `flashpos check` measures accuracy.
    tolerances: ClassVar[dict[str, float]] = {"bfloat16": 4e-2, "float16": 1e-2, "float32": 1e-3}

    def __init__(self, case: Case, device: str, uninitialized: bool) -> None:
        self.case, self.device, self.uninitialized = case, device, uninitialized
        self.dtype: torch.dtype = getattr(torch, case.dtype)
        self.alibi_slopes = fp.alibi_slopes(case.num_heads, device=device) if case.alibi else None
        self.rope: Any = None
        if case.rope is not None:
            self.rope = fp.Rope(case.head_dim, pairing="half", scaling=make_example_scalings(case.head_dim)[case.rope])

    def make_inputs(self) -> Inputs:
        """Create a new random input set."""
        raise NotImplementedError

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        """Return inputs whose reference is cheap to compute, and the expected result of `sample_outputs` on them."""
        raise NotImplementedError

    def sample_outputs(self, inputs: Inputs, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Select the parts to compare with the reference. `outputs` holds the outputs and then the gradients."""
        return outputs

    def reset_inputs(self, inputs: Inputs) -> None:
        """Undo the in-place changes that calls have made to `inputs`. This runs between timing samples."""

    def count_bytes_moved(self) -> int:
        """Count the bytes to read each input once and write each output once. Return 0 if no roofline applies."""
        return 0

    def count_min_bytes_accessed(self) -> int:
        """Count the minimum bytes that a call accesses. This determines how many input sets overflow the L2 cache."""
        return self.count_bytes_moved()

    def count_flops(self) -> int:
        """Count the matmul FLOPs, over unmasked keys only."""
        return 0

    def count_tokens(self) -> int:
        """Count the tokens that one call processes."""
        return self.case.batch_size * self.case.size

    def make_random_tensor(self, *shape: int) -> Tensor:
        x = torch.empty(shape, dtype=self.dtype, device=self.device)
        return x if self.uninitialized else x.normal_()

    def make_qkv(self, batch_size: int, seqlen: int) -> tuple[Tensor, Tensor, Tensor]:
        """Create q, k and v as [batch, seq, heads, head_dim], with the strides of `case.layout`."""
        case = self.case
        head_counts = [case.num_heads, case.num_kv_heads, case.num_kv_heads]
        if case.layout == "fused":
            qkv = self.make_random_tensor(batch_size, seqlen, sum(head_counts), case.head_dim)
            q, k, v = qkv.split(head_counts, dim=2)
        elif case.layout == "transposed":
            q, k, v = (
                self.make_random_tensor(batch_size, num_heads, seqlen, case.head_dim).transpose(1, 2)
                for num_heads in head_counts
            )
        else:
            q, k, v = (
                self.make_random_tensor(batch_size, seqlen, num_heads, case.head_dim) for num_heads in head_counts
            )
        return (q, k, v) if case.qk_std == 1 else (q.mul_(case.qk_std), k.mul_(case.qk_std), v)

    def make_rope_tables(self, start: int, end: int) -> tuple[Tensor, Tensor]:
        """Return cos and sin for positions [start, end) in transformers' layout, [1, tokens, head_dim].

        Unlike in transformers, the angles are computed in float64.
        """
        angles = torch.arange(start, end, device=self.device)[:, None] * self.rope.frequencies().to(self.device)
        angles = angles.repeat(1, 2)[None]
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)

    def compile(self, function: StepFunction, fullgraph: bool = True, mode: str | None = None) -> StepFunction:
        """Apply torch.compile. On a CPU, where times are irrelevant, only trace: Inductor's C++ build takes minutes."""
        backend, mode = ("inductor", mode) if self.device == "cuda" else ("aot_eager", None)
        return torch.compile(function, backend=backend, mode=mode, dynamic=False, fullgraph=fullgraph)

    def compile_flashpos(self, step: StepFunction) -> StepFunction:
        """Compile a flashpos step function, for a case with `compiled` set."""
        return self.compile(step)


def apply_eager_rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply RoPE with `rotate_half`, as transformers models do, to [batch, heads, seq, head_dim] tensors."""

    def rotate(x: Tensor) -> Tensor:
        first_half, second_half = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second_half, first_half), dim=-1) * sin

    return rotate(q), rotate(k)


def import_liger_rope() -> StepFunction:
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    return liger_rotary_pos_emb


def run_forward_backward(forward: StepFunction, inputs: Inputs) -> tuple[Tensor, ...]:
    """Return the outputs of `forward`, followed by the gradient of each argument."""
    # Each call needs new leaves. Autograd binds a leaf to the stream of its first use, and a CUDA graph capture cannot
    # synchronize with that stream.
    leaves = [argument.detach().requires_grad_() for argument in inputs.arguments]
    with torch.enable_grad():
        outputs = as_tuple(forward(*leaves))
    return *outputs, *torch.autograd.grad(outputs, leaves, inputs.grad_outputs)


def as_tuple(outputs: Outputs) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def map_inputs(function: Callable[[Tensor], Tensor], inputs: Inputs) -> Inputs:
    """Apply `function` to each argument and each output gradient."""
    return Inputs(tuple(map(function, inputs.arguments)), tuple(map(function, inputs.grad_outputs)))


def run_in_fp32(forward: StepFunction, inputs: Inputs, backward: bool) -> tuple[Tensor, ...]:
    """Run a reference on fp32 copies of `inputs`, so that an in-place implementation cannot change its result."""
    fp32_inputs = map_inputs(lambda x: x.to(torch.float32, copy=True), inputs)
    return run_forward_backward(forward, fp32_inputs) if backward else as_tuple(forward(*fp32_inputs.arguments))
