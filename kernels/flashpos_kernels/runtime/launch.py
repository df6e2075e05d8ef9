"""The plan cache, through which every kernel is launched: plan once, then rerun with each call's sizes and addresses.

A launcher is a pure function `launcher(plan, *buffer_groups, *settings)`. It adds allocations and launches to the plan,
and returns the buffers that are the call's results. Plans are cached by everything but sizes: the device, the settings,
and each tensor's dtype, rank and alignment. Plans with the same cache key differ in their guards on sizes.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from flashpos_kernels.runtime import self_test_cache, triton_private
from flashpos_kernels.runtime.codegen import BindFunction, RunFunction, TensorGroups, generate_bind_function
from flashpos_kernels.runtime.compiler import compile_launch
from flashpos_kernels.runtime.plan import Buffer, KernelDisabledError, Launch, Plan, Target
from flashpos_kernels.runtime.symbolic_int import ShapeEnv, SymbolicInt

Launcher = Callable[..., tuple[Buffer | None, ...]]

# The interpreter selects kernels as an H100 would, except the sm90 kernel ("engine"), since it cannot run Gluon.
INTERPRETED_TARGET = Target(arch=90, num_sms=132, disabled_kernels=frozenset({"engine"}))
# Incremented by `clear_plan_cache`. A cache of run functions must have this and `disabled_kernels` in its key.
plan_generation = 0
disabled_kernels: tuple[str, ...] = ()


def is_tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def get_current_target() -> Target:
    """Return the current GPU's properties, with the kernels that FLASHPOS_WITHOUT and `disable_kernels` disable."""
    if triton_private.INTERPRETED:
        target = INTERPRETED_TARGET
    else:
        target = Target(triton_private.get_arch(), triton_private.get_num_sms())
    disabled_by_environment = os.environ.get("FLASHPOS_WITHOUT", "").replace(",", " ").split()
    return target._replace(disabled_kernels=target.disabled_kernels.union(disabled_by_environment, disabled_kernels))


@contextlib.contextmanager
def disable_kernels(*kernels: str) -> Iterator[None]:
    """Disable the named kernels inside the block, as FLASHPOS_WITHOUT does for the process."""
    global disabled_kernels
    previous = disabled_kernels
    disabled_kernels = (*previous, *kernels)
    try:
        yield
    finally:
        disabled_kernels = previous


def _make_symbolic_buffer(name: str, x: Tensor, shape_env: ShapeEnv) -> Buffer:
    shape: Any = tuple(SymbolicInt(size, f"{name}_size_{axis}", shape_env) for axis, size in enumerate(x.shape))
    strides: Any = tuple(SymbolicInt(size, f"{name}_stride_{axis}", shape_env) for axis, size in enumerate(x.stride()))
    shape_env.lower_bounds |= {size.name: 0 for size in (*shape, *strides)}
    return Buffer(name, shape, strides, x.dtype, x.data_ptr() % 16)


def build_plan(
    target: Target,
    launcher: Launcher,
    tensor_groups: TensorGroups,
    settings: tuple[Hashable, ...],
    frequency_table: Tensor | None,
    validate_launch: Callable[[Launch, torch.device], None],
) -> BindFunction:
    """Trace `launcher` on symbolic sizes, compile its launches, and return the generated `bind` function.

    After all launches are compiled, `validate_launch` is called for each one that has a self-test.
    """
    shape_env, device = ShapeEnv(), tensor_groups[0][0].device
    buffer_groups = tuple(
        group._make(
            None if x is None else _make_symbolic_buffer(f"in_{name}", x, shape_env)
            for name, x in group._asdict().items()
        )
        for group in tensor_groups
    )
    frequency_table_buffer = (
        None
        if frequency_table is None
        else Buffer("frequency_table", tuple(frequency_table.shape), frequency_table.stride(), frequency_table.dtype)
    )
    plan = Plan(target, frequency_table_buffer)
    results = launcher(plan, *buffer_groups, *settings)
    for launch in plan.launches:
        compile_launch(launch)
    for launch in plan.launches:
        if launch.self_test:
            validate_launch(launch, device)
    return generate_bind_function(plan, buffer_groups, results, shape_env, device)


class Planner:
    """Finds or builds the plans of one launcher, for the device, dtypes, ranks and alignments of `tensor_groups`."""

    def __init__(self, launcher: Launcher, tensor_groups: TensorGroups) -> None:
        first_tensor = tensor_groups[0][0]
        self._launcher, self._device = launcher, first_tensor.device
        self._tf32 = first_tensor.dtype is torch.float32 and is_tf32_allowed()
        tensor_keys = (
            None if x is None else (x.dtype, x.ndim, x.data_ptr() % 16) for group in tensor_groups for x in group
        )
        self._cache_key = _intern_key(launcher, self._device, self._tf32, disabled_kernels, *tensor_keys)
        self.is_cacheable = True  # Whether the caller may cache the result of the last `bind`.
        self._may_switch_device = first_tensor.is_cuda and torch.cuda.device_count() > 1

    def bind(
        self, tensor_groups: TensorGroups, settings: tuple[Hashable, ...], frequency_table: Tensor | None = None
    ) -> RunFunction:
        """Return `run(tensor_groups, offset)`, which is valid for any tensors with the same shapes and strides."""
        plans, run = _get_cached_plans(self._cache_key, settings), None
        self.is_cacheable = True
        for bind_plan in reversed(plans):
            if run := bind_plan(tensor_groups, frequency_table):
                break
        else:
            with torch.cuda.device(self._device) if self._may_switch_device else contextlib.nullcontext():
                bind_plan = self._build_with_fallback(tensor_groups, settings, frequency_table)
            if self.is_cacheable:
                plans.append(bind_plan)
            run = bind_plan(tensor_groups, frequency_table)
        assert run is not None, "a new plan must satisfy its own guards"
        return functools.partial(self._run_on_device, run) if self._may_switch_device else run

    def _build_with_fallback(
        self, tensor_groups: TensorGroups, settings: tuple[Hashable, ...], frequency_table: Tensor | None
    ) -> BindFunction:
        """Build a plan, retrying without each kernel that turns out to be disabled."""
        target = get_current_target()._replace(tf32=self._tf32)
        while True:
            try:
                return build_plan(
                    target, self._launcher, tensor_groups, settings, frequency_table, self_test_cache.require_passed
                )
            except KernelDisabledError as error:
                self_test_cache.warn_fallback_once(error)
                self.is_cacheable &= error.is_permanent
                target = target._replace(disabled_kernels=target.disabled_kernels | {error.kernel})

    def _run_on_device(self, run: RunFunction, tensor_groups: TensorGroups, offset: int) -> tuple[Tensor | None, ...]:
        """Call `run` with the tensors' device current, since Triton launches on the current device."""
        if torch.cuda.current_device() == self._device.index:
            return run(tensor_groups, offset)
        with torch.cuda.device(self._device):
            return run(tensor_groups, offset)


@functools.lru_cache(maxsize=1024)
def _intern_key(*key: Hashable) -> object:
    """Return one object for all equal values of `key`. It is faster to hash than the tuple."""
    return object()


@functools.lru_cache(maxsize=1024)
def _get_cached_plans(cache_key: object, settings: tuple[Hashable, ...]) -> list[BindFunction]:
    """Return the mutable list of the plans for this key, oldest first."""
    return []


def clear_plan_cache() -> None:
    """Drop every plan. Call it after changing global state that launchers read, such as the tile table."""
    global plan_generation
    _get_cached_plans.cache_clear()
    plan_generation += 1
