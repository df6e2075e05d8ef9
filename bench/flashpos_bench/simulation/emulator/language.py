"""Emulated versions of the Gluon modules and functions that the sm90 kernel uses."""

from types import SimpleNamespace

import torch

from flashpos_bench.simulation.emulator.program import (
    EmulatedSharedMemory,
    allocate_shared_memory,
    arrive_mbarrier,
    copy_async,
    emulate_inline_asm,
    init_mbarrier,
    issue_mma,
    thread_state,
    wait_mbarrier,
    wait_mma,
)
from flashpos_bench.simulation.emulator.values import (
    EmulatedTensor,
    atomic_add,
    load_global,
    store_global,
    to_torch_tensor,
    wrap_torch_function,
)


def _reduce_max(x: EmulatedTensor, axis: int) -> EmulatedTensor:
    """Return the maximum along `axis`, ignoring NaN as the GPU does."""
    data = x.data.nan_to_num(-torch.inf, torch.inf, -torch.inf) if x.data.is_floating_point() else x.data
    return EmulatedTensor(data.amax(axis))


def _do_nothing(*_: object) -> None:
    return None


def _return_unchanged[T](value: T) -> T:
    return value


_LAYOUT_NAMES = "BlockedLayout SliceLayout DotOperandLayout NVMMADistributedLayout SwizzledSharedLayout".split()

# Replaces both `gluon.language` and, in the Triton functions that the kernel calls, `triton.language`.
EMULATED_LANGUAGE = SimpleNamespace(
    # Types, layouts and compile-time constructs
    int32=torch.int32,
    uint32=torch.int32,
    int64=torch.int64,
    float32=torch.float32,
    tensor=EmulatedTensor,
    tuple=tuple,
    constexpr=_return_unchanged,
    static_range=range,
    convert_layout=lambda x, layout: x,
    **dict.fromkeys(_LAYOUT_NAMES, _do_nothing),
    # Creation and shape
    to_tensor=wrap_torch_function(torch.clone),
    arange=lambda start, end, layout: EmulatedTensor(torch.arange(start, end, dtype=torch.int32)),
    full=lambda shape, x, dtype, layout: EmulatedTensor(to_torch_tensor(x).to(dtype).expand(shape)),
    zeros=lambda shape, dtype, layout: EmulatedTensor(torch.zeros(shape, dtype=dtype)),
    zeros_like=wrap_torch_function(torch.zeros_like),
    reshape=lambda x, shape: EmulatedTensor(x.data.reshape(shape)),
    permute=lambda x, order: EmulatedTensor(x.data.permute(order)),
    split=lambda x: map(EmulatedTensor, x.data.unbind(-1)),
    join=wrap_torch_function(lambda x0, x1: torch.stack([x0, x1], -1)),
    # Math
    **{name: wrap_torch_function(getattr(torch, name)) for name in ("exp2", "log2", "abs", "cos", "sin", "where")},
    maximum=wrap_torch_function(torch.fmax),
    minimum=wrap_torch_function(torch.fmin),
    fma=wrap_torch_function(lambda x, factor, addend: (x.double() * factor + addend).float()),
    max=_reduce_max,
    sum=lambda x, axis: EmulatedTensor(x.data.sum(axis)),
    inline_asm_elementwise=emulate_inline_asm,
    # Memory
    load=load_global,
    store=store_global,
    atomic_add=atomic_add,
    shared_memory_descriptor=EmulatedSharedMemory,
    allocate_shared_memory=allocate_shared_memory,
    # Programs and partitions
    program_id=lambda axis: EmulatedTensor(to_torch_tensor(thread_state.program.program_id)),
    num_programs=lambda axis: EmulatedTensor(to_torch_tensor(thread_state.program.num_programs)),
    num_warps=_do_nothing,
    barrier=_do_nothing,
    warp_specialize=lambda *arguments: thread_state.program.warp_specialize(*arguments),
)
_MBARRIER = SimpleNamespace(
    MBarrierLayout=_do_nothing, init=init_mbarrier, wait=wait_mbarrier, arrive=arrive_mbarrier, expect=arrive_mbarrier
)
_HOPPER = SimpleNamespace(
    fence_async_shared=_do_nothing,
    mbarrier=_MBARRIER,
    tma=SimpleNamespace(async_load=copy_async, tensor_descriptor=SimpleNamespace),
    warpgroup_mma=issue_mma,
    warpgroup_mma_wait=wait_mma,
)
_GLUON = SimpleNamespace(jit=_return_unchanged, constexpr_function=_return_unchanged, language=EMULATED_LANGUAGE)

# Entries for `sys.modules`.
EMULATED_MODULES = {
    "triton.experimental": SimpleNamespace(gluon=_GLUON),
    "triton.experimental.gluon": _GLUON,
    "triton.experimental.gluon.language.nvidia.hopper": _HOPPER,
}
