"""Generates straight-line Python from a launch plan, since host time dominates a call at decode sizes.

The generated code has this form:

    def bind(groups, frequency_table):            # once for each combination of shapes and strides
        <the launcher's arithmetic on sizes, with `return None` where a guard fails>
        def run(groups, offset):         # on every call
            <allocations, addresses and launches>
        return run
"""

import contextlib
import dataclasses
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flashpos_kernels.runtime import triton_private
from flashpos_kernels.runtime.compiler import launch_with_public_api, make_tensor_descriptor
from flashpos_kernels.runtime.plan import Buffer, DescriptorSpec, Launch, Plan, PositionOffset
from flashpos_kernels.runtime.symbolic_int import ShapeEnv, SymbolicInt, format_expression
from flashpos_kernels.runtime.triton_private import LAUNCHES_DIRECTLY

# An op's tensor arguments, as NamedTuples. Most fields may be None, but never the first field of the first group.
TensorGroups = tuple[Any, ...]
RunFunction = Callable[[TensorGroups, int], tuple[Any, ...]]
BindFunction = Callable[[TensorGroups, Tensor | None], RunFunction | None]

# Matches the local variables of the generated `bind`.
_BIND_VARIABLE = re.compile(r"\b(?:(?:\w+_)?(?:size|stride|bound)_\d+|frequency_table)\b")
_observers: list[list[Launch]] = []
# An unobserved launch skips Triton's empty hook chains, which cost as much host time as the launch itself.
_is_observed = triton_private.make_observer_check(globals(), "_observers")
_thread_state = threading.local()
_allocate = torch.empty_strided  # PyTorch's public allocation function with the lowest host time.


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Yield a list to which each launch inside the block is appended."""
    launches: list[Launch] = []
    _observers.append(launches)
    try:
        yield launches
    finally:
        _observers[:] = [observer for observer in _observers if observer is not launches]


def format_kernel_names(launches: Sequence[Launch]) -> str:
    """Return the distinct kernel names of `launches`, comma-separated and without the `_kernel` suffix."""
    return ", ".join(dict.fromkeys(launch.name.removesuffix("_kernel") for launch in launches))


def _launch_with_hooks(launch: Launch, num_programs: int, *arguments: object) -> None:
    """Launch on the slow path, which notifies Triton's hooks and every active `record_launches`."""
    if compiled := launch.compiled:
        triton_private.launch_compiled(compiled, num_programs, arguments)
    else:
        compiled = launch_with_public_api(launch, num_programs, arguments)
    for observer in _observers:
        observer.append(dataclasses.replace(launch, num_programs=num_programs, compiled=compiled))


def _ensure_cuda_context(device: torch.device) -> None:
    """Bind a CUDA context to a new thread. Encoding a TMA descriptor needs one, and Triton binds it only afterwards."""
    if not hasattr(_thread_state, "has_context"):
        torch.cuda.set_device(device)
        _thread_state.has_context = True


class _CodeGenerator:
    """Emits the source of a plan's allocations and launches, and collects the variables that the source needs.

    A direct launch takes addresses and plain tuples. `kernel[grid](...)` takes tensors and NamedTuples.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.constants: list[object] = []
        # Each maps an expression to the variable that holds it, so that no expression is evaluated twice.
        self.bind_variables: dict[str, str] = {}
        self.run_variables: dict[str, str] = {}

    def add_constant(self, value: object) -> str:
        """Return the name of a global of the generated code that holds `value`."""
        self.constants.append(value)
        return f"constant_{len(self.constants) - 1}"

    def add_bind_variable(self, expression: str) -> str:
        """Return the name of a variable that `bind` sets to `expression`."""
        return self.bind_variables.setdefault(expression, f"bound_{len(self.bind_variables)}")

    def add_run_variable(self, expression: str) -> str:
        """Return the name of a variable that `run` sets to `expression` on every call."""
        return self.run_variables.setdefault(expression, f"value_{len(self.run_variables)}")

    def emit_sizes(self, sizes: Sequence[int]) -> str:
        items = "".join(f"{format_expression(size)}, " for size in sizes)
        return self.add_bind_variable(f"({items})")

    def emit_buffer(self, buffer: Buffer) -> str:
        start, dtype = buffer.scratch_offset, self.add_constant(buffer.dtype)
        if LAUNCHES_DIRECTLY:
            address = self.add_run_variable(f"{buffer.name}.data_ptr()")
            if start is None or format_expression(start) == "0":
                return address
            return self.add_run_variable(f"{address} + {format_expression(start)}")
        if start is None:
            tensor = f"{buffer.name}.detach()"
        else:
            tensor = f"{buffer.name}[{format_expression(start)} : {format_expression(start + buffer.nbytes)}]"
        return self.add_run_variable(f"{tensor}.view({dtype})")

    def emit_descriptor(self, spec: DescriptorSpec) -> str:
        buffer = spec.buffer
        base = self.emit_buffer(buffer)
        layout = f"{self.emit_sizes(spec.shape)}, {self.emit_sizes(spec.strides)}"
        if not LAUNCHES_DIRECTLY:
            constructor = self.add_constant(functools.partial(make_tensor_descriptor, spec))
            return self.add_run_variable(f"{constructor}({base}, {layout})")
        is_scratch = buffer.scratch_offset is not None
        base = f"{self.add_constant(triton_private.RawPointer)}({base})" if is_scratch else buffer.name
        template = self.add_constant(make_tensor_descriptor(spec, buffer, spec.shape, spec.strides))
        clone = self.add_constant(triton_private.clone_descriptor)
        return self.add_run_variable(f"{clone}({template}, {base}, {layout})")

    def emit_argument(self, argument: object) -> str:
        if isinstance(argument, Buffer):
            return self.emit_buffer(argument)
        if isinstance(argument, DescriptorSpec):
            return self.emit_descriptor(argument)
        if isinstance(argument, PositionOffset):
            return "offset"
        if isinstance(argument, (SymbolicInt, int)) or argument is None:
            return format_expression(argument)
        if not isinstance(argument, tuple):
            return self.add_constant(argument)
        items = [self.emit_argument(item) for item in argument]
        constructor = "" if LAUNCHES_DIRECTLY else self.add_constant(type(argument))
        expression = f"{constructor}({', '.join(items)},)"
        varies_per_call = any(item.startswith(("value", "offset")) for item in items)
        return self.add_run_variable(expression) if varies_per_call else self.add_bind_variable(expression)

    def emit_num_programs(self, launch: Launch) -> str:
        return format_expression(launch.num_programs)

    def emit_launches(self, launches: list[Launch]) -> list[str]:
        """Return the lines that make every launch: directly if it is compiled and unobserved, else with hooks."""
        hooked_calls, direct_calls = [], []
        for launch in launches:
            constexpr_flags = triton_private.get_constexpr_flags(launch.kernel)
            arguments = ", ".join(
                self.add_constant(argument) if is_constexpr else self.emit_argument(argument)
                for is_constexpr, argument in zip(constexpr_flags, launch.arguments, strict=True)
            )
            num_programs = self.emit_num_programs(launch)
            launch_with_hooks = self.add_constant(_launch_with_hooks)
            hooked_calls.append(f"{launch_with_hooks}({self.add_constant(launch)}, {num_programs}, {arguments})")
            if launch.compiled:
                direct_calls.append(
                    triton_private.format_direct_launch(launch.compiled, num_programs, arguments, self.add_constant)
                )

        lines = []
        uses_tma = any(isinstance(argument, DescriptorSpec) for launch in launches for argument in launch.arguments)
        if uses_tma and self.device.type == "cuda":
            lines.append(f"{self.add_constant(_ensure_cuda_context)}({self.add_constant(self.device)})")
        if not direct_calls:
            return [*lines, *hooked_calls]
        stream = triton_private.format_current_stream(self.add_constant)
        return [
            *lines,
            f"if {self.add_constant(_is_observed)}():",
            *_indent_lines(hooked_calls),
            "else:",
            *_indent_lines([f"stream = {stream}", *direct_calls]),
        ]

    def emit_allocation(self, name: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> str:
        options = f"dtype={self.add_constant(dtype)}, device={self.add_constant(self.device)}"
        # `_allocate` is looked up on every call, so that replacing it also affects cached plans.
        return f"{name} = codegen['_allocate']({self.emit_sizes(shape)}, {self.emit_sizes(strides)}, {options})"


def _indent_lines(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _format_assignments(variables: dict[str, str]) -> list[str]:
    return [f"{name} = {expression}" for expression, name in variables.items()]


def _format_unpacking(buffer_groups: TensorGroups) -> str:
    """Return the statement that unpacks `groups` into one variable for each tensor."""
    targets = ("".join(f"{buffer.name}, " if buffer else "_, " for buffer in group) for group in buffer_groups)
    return "".join(f"({group_targets}), " for group_targets in targets) + "= groups"


def _format_size_reads(buffer_groups: TensorGroups) -> Iterator[str]:
    """Yield the statements that read each tensor's shape and strides into the variables of their symbolic ints."""
    for group in buffer_groups:
        for buffer in filter(None, group):
            for sizes, attribute in ((buffer.shape, "shape"), (buffer.strides, "stride()")):
                targets = "".join(f"{size.name}, " for size in sizes)
                yield f"{targets}= {buffer.name}.{attribute}"


def _emit_run_body(generator: _CodeGenerator, plan: Plan, results: Sequence[Buffer | None]) -> list[str]:
    launches = generator.emit_launches(plan.launches)
    allocations = [
        generator.emit_allocation(buffer.name, buffer.shape, buffer.strides, buffer.dtype)
        for buffer in filter(None, results)
    ]
    if plan.scratch_bytes:
        allocations.append(generator.emit_allocation("scratch", [plan.scratch_bytes], [1], torch.uint8))
    result_names = "".join(f"{buffer and buffer.name}, " for buffer in results)
    return [*allocations, *_format_assignments(generator.run_variables), *launches, f"return ({result_names})"]


def generate_bind_function(
    plan: Plan, buffer_groups: TensorGroups, results: Sequence[Buffer | None], shape_env: ShapeEnv, device: torch.device
) -> BindFunction:
    """Generate and compile `bind`. The launcher that filled `plan` received `buffer_groups` and returned `results`."""
    generator = _CodeGenerator(device)
    unpacking = _format_unpacking(buffer_groups)
    run_body = [unpacking, *_emit_run_body(generator, plan, results)]

    # `run` captures variables as default arguments, which share one tuple. A closure would allocate a cell for each.
    captured_names = sorted(set(_BIND_VARIABLE.findall("\n".join(run_body))))
    defaults = "".join(f", {name}={name}" for name in captured_names)
    bind_body = [
        unpacking,
        *_format_size_reads(buffer_groups),
        *shape_env.lines,
        *_format_assignments(generator.bind_variables),
        f"def run(groups, offset{defaults}):",
        *_indent_lines(run_body),
        "return run",
    ]
    source = "\n".join(["def bind(groups, frequency_table):", *_indent_lines(bind_body)])

    namespace: dict[str, Any] = {f"constant_{index}": value for index, value in enumerate(generator.constants)}
    namespace |= {"codegen": globals(), **shape_env.functions}
    exec(compile(source, "<flashpos plan>", "exec"), namespace)
    return namespace["bind"]
