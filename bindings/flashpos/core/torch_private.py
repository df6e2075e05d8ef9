"""Every use of PyTorch's private APIs, so that a PyTorch upgrade can break only this file."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

DispatchMode = TorchDispatchMode
disable_dispatch_modes = _disable_current_modes
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_is_functorch_active = torch._C._are_functorch_transforms_active


# The next two decorators do not import Dynamo. The public ones do, which doubles the time of `import flashpos`.
def assume_constant_result[Function: Callable[..., object]](function: Function) -> Function:
    """Make Dynamo call `function` at trace time and inline its result, like `torch.compiler.assume_constant_result`."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def disable_dynamo[Function: Callable[..., object]](function: Function) -> Function:
    """Exclude `function` from tracing, like `torch.compiler.disable`."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def skip_compilation(function: Callable[..., object]) -> None:
    """Make torch.compile ignore the frames of `function`, at no cost for each call."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)


@assume_constant_result
def is_activation_budget_zero() -> bool:
    """Return True if the graph that is being compiled saves only its inputs for backward."""
    from torch._functorch import config
    from torch.fx import traceback

    # Releases with `region_activation_memory_budget` keep the region's budget in an annotation.
    annotations = traceback.get_current_meta().get("custom", {})
    region_key = getattr(traceback, "MEMORY_BUDGET_ANNOTATION_KEY", None)
    return annotations.get(region_key, config.activation_memory_budget) == 0


def specialize_scalar[Scalar: (int, float)](value: Scalar) -> Scalar:
    """Return `value` as a constant. Under torch.compile, a symbolic number gets a guard on its current value."""
    if not torch.compiler.is_compiling():
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    constant: Any = guard_scalar(value)
    return constant


def get_current_stream_id(device_index: int) -> int:
    """Return `torch.cuda.current_stream(device_index).cuda_stream`, without the cost of constructing a Stream."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_functorch_wrapped(x: Tensor) -> bool:
    """Return True if a `torch.func` transform has wrapped `x`."""
    return torch._C._functorch.is_functorch_wrapped_tensor(x)


def is_dispatch_intercepted() -> bool:
    """Return True if a dispatch mode or the JIT tracer must see each op."""
    return _count_dispatch_modes() > 0 or _is_jit_tracing()


def is_plain_eager() -> bool:
    """Return True outside all dispatch modes, tracers and transforms. Every eager call runs this, so it is inlined."""
    return not (
        _count_dispatch_modes() or _is_jit_tracing() or forward_ad._current_level >= 0 or _is_functorch_active()
    )


def build_layout_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Return a predicate that is True for tensors that differ from `tensors` only in their data pointers.

    It is several times faster than a comparison in Python. It is False whenever one tensor is passed twice.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_zero_tensor(x: Tensor) -> bool:
    """Return True for autograd's ZeroTensor, which has no storage."""
    return x._is_zerotensor()


def get_tensor_version(x: Tensor) -> int:
    """Return the version counter, or 0 for an inference tensor, which has none. A kernel's write does not bump it."""
    return 0 if x.is_inference() else x._version


def _count_storage_references(x: Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def is_storage_shared(x: Tensor) -> bool:
    """Return True if another tensor, array or storage object refers to the memory of `x`."""
    return _count_storage_references(x) != _count_storage_references(torch.empty(0, device="cpu"))


def get_view_base(x: Tensor) -> Tensor | None:
    return x._base


def is_unwritable_view(x: Tensor) -> bool:
    """Return True for a view from split, chunk, unbind, no_grad or a custom Function, which autograd cannot rebase."""
    autograd = torch._C._autograd
    return x._base is not None and autograd._get_creation_meta(x) != autograd.CreationMeta.DEFAULT


def aliases_offset_input(x: Tensor) -> bool:
    """Return True if `x` is a fake tensor that shares its storage with a graph input at a nonzero storage offset."""
    if (mode := getattr(x, "fake_mode", None)) is None:
        return False
    converter = mode.fake_tensor_converter.meta_converter
    # The memo also holds results of the graph's own ops, but their source tensors are on the meta device.
    memo_keys = [key for source, key in converter.describer.lookup_tensor.items() if not source.is_meta]
    fake_inputs = [converter.tensor_memo.get(key) for key in memo_keys]
    strided_inputs = [fake for fake in fake_inputs if fake is not None and fake.layout is torch.strided]
    return any(fake.untyped_storage() is x.untyped_storage() and fake.storage_offset() != 0 for fake in strided_inputs)


def collect_tensors(nested: object) -> list[Tensor]:
    """Return the tensors among the leaves of a pytree."""
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor)]


def get_forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_forward_hooks() -> bool:
    return bool(torch.nn.modules.module._global_forward_pre_hooks or torch.nn.modules.module._global_forward_hooks)


def is_compiled(module: torch.nn.Module) -> bool:
    """Return True if `module.compile()` has been called."""
    return module._compiled_call_impl is not None


def run_cpu_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Run SDPA's CPU kernel on [batch, tokens, heads, head_dim]. Unlike the public function, also return the LSE."""
    q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=is_causal, scale=scale)
    return out.transpose(1, 2), lse


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


@contextlib.contextmanager
def enable_autograd_in_op() -> Iterator[None]:
    """Enable autograd inside an op's implementation, where the dispatcher excludes the autograd dispatch keys."""
    with contextlib.ExitStack() as stack:
        for key in (torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield
