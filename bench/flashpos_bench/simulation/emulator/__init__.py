"""Emulates the sm90 kernel's Gluon source on the CPU, which Triton's interpreter cannot run.

Each warp-specialized partition is a thread. One runs at a time, in a seeded random order. TMA copies and asynchronous
MMAs complete as late as the code allows, and a copy fills its destination with NaN when it is issued, so a missing wait
or an early release gives NaN. A deadlock or an out-of-bounds access raises AssertionError. Layouts, proxy fences, races
inside one partition and overlapping launches are not modeled. Import this after `interpreter.use_interpreter()`.
"""

import contextlib
import functools
import importlib
import inspect
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from flashpos_bench.simulation.emulator.language import EMULATED_LANGUAGE, EMULATED_MODULES
from flashpos_bench.simulation.emulator.program import EmulatedDescriptor, EmulatedProgram, thread_state
from flashpos_bench.simulation.emulator.values import EmulatedPointer, EmulatedTensor, to_torch_tensor
from flashpos_kernels.attention.sm90 import forward
from flashpos_kernels.runtime import launch

# In dependency order: each imports only from those before it.
_GLUON_MODULES = [
    f"{forward.__package__}.{name}" for name in ("pipeline", "producer", "softmax", "rope", "consumer", "forward")
]
# Small, so that each program of a small call gets several work tiles.
_NUM_SMS = 2


def _convert_global(value: Any) -> object:
    """Return the emulator's version of a global: unwrap a constexpr, and rebind a Triton function's own globals."""
    if isinstance(value, tl.constexpr):
        return value.value
    if not isinstance(value, InterpretedFunction):
        return EMULATED_LANGUAGE if value is tl else value
    code, scope = value.fn.__code__, value.fn.__globals__
    return types.FunctionType(code, {name: _convert_global(scope[name]) for name in code.co_names if name in scope})


@functools.cache
def _load_kernel_function(source_edit: tuple[str, str] | None) -> Callable[..., None]:
    """Execute the kernel's modules again with Gluon emulated, and return the kernel as a plain Python function."""
    sources = {name: inspect.getsource(importlib.import_module(name)) for name in _GLUON_MODULES}
    if source_edit and not any(source_edit[0] in source for source in sources.values()):
        raise ValueError(f"source_edit replaces {source_edit[0]!r}, which is not in the sm90 kernel's source")
    with patch.dict(sys.modules, EMULATED_MODULES):
        for name, source in sources.items():
            path = inspect.getfile(sys.modules[name])
            edited_source = source.replace(*source_edit, 1) if source_edit else source
            module = sys.modules[name] = types.ModuleType(name)
            exec(compile(edited_source, path, "exec"), vars(module))
            vars(module).update({key: _convert_global(value) for key, value in vars(module).items()})
    return module.sm90_forward_kernel


def _convert_argument(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return EmulatedPointer.from_tensor(argument)
    if hasattr(argument, "block_shape"):
        return EmulatedDescriptor(argument.base.as_strided(argument.shape, argument.strides), argument.block_shape)
    if isinstance(argument, tuple):
        return type(argument)(*map(_convert_argument, argument))
    return None if argument is None else EmulatedTensor(to_torch_tensor(argument))


class _EmulatedKernel:
    """Has the launch interface of a Triton kernel, `kernel[grid](...)`. Only the last argument is a constexpr."""

    __name__ = "sm90_forward_kernel"
    fn = staticmethod(forward.sm90_forward_kernel.fn)

    def __init__(self, source_edit: tuple[str, str] | None, seed: int) -> None:
        self._function, self._random = _load_kernel_function(source_edit), random.Random(seed)

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        (num_programs,) = grid

        def run_grid(*arguments: object, **_options: object) -> None:
            *runtime_arguments, config = arguments
            for program_id in range(num_programs):
                thread_state.program = EmulatedProgram(program_id, num_programs, self._random)
                self._function(*map(_convert_argument, runtime_arguments), config)

        return run_grid


@contextlib.contextmanager
def emulate_sm90(seed: int = 0, source_edit: tuple[str, str] | None = None) -> Iterator[None]:
    """Inside the block, send interpreted calls to the emulated sm90 kernel wherever an H100 would select it.

    Args:
        seed: Seeds the order in which partitions are scheduled.
        source_edit: (old, new), to inject a fault. It replaces the first `old` in each of the kernel's modules.
    """
    target = launch.INTERPRETED_TARGET._replace(num_sms=_NUM_SMS, disabled_kernels=frozenset())
    with (
        patch.object(forward, "sm90_forward_kernel", _EmulatedKernel(source_edit, seed)),
        patch.object(launch, "INTERPRETED_TARGET", target),
    ):
        launch.clear_plan_cache()
        try:
            yield
        finally:
            launch.clear_plan_cache()
