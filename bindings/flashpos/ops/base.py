"""The base class of the `flashpos::<name>` torch ops, with an eager fast path that bypasses PyTorch's dispatcher.

Dispatch and validation each cost more host time than a kernel launch. So both are resolved once for each layout of the
tensors, and a repeated call is one cache lookup, its allocations and its launches. The call cache has three levels:

1. the settings and the call state (`collect_call_state`) select a `_CallCacheEntry`;
2. the tensors' dtypes, devices and ranks select a `_DispatchEntry`;
3. their shapes and strides select a run function.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from flashpos.core.dispatch import collect_call_state, get_tensor_signature, needs_dispatcher, uses_kernels
from flashpos.core.inductor_workaround import copy_if_offset_input
from flashpos.core.schema import flatten_tuple, format_schema, iterate_schema_fields, unflatten_tuple
from flashpos.core.torch_private import build_layout_guard
from flashpos.schemes.frequency_table import get_frequency_table, is_table_retained
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.runtime import launch
from flashpos_kernels.runtime.codegen import RunFunction, TensorGroups

_LIBRARY = torch.library.Library("flashpos", "DEF")
_MAX_CALL_CACHE_ENTRIES = 1024
_MAX_LAYOUTS_PER_ENTRY = 128

OpResults = tuple[Any, ...]
# `validator(tensor_groups, settings, rope, offset)` raises on invalid input. It is skipped on a cache hit, so it must
# not depend on the tensors' values.
InputValidator = Callable[[TensorGroups, Any, Any, int], None]
type _DispatcherResult = Tensor | tuple[Tensor, ...] | None


class RopeArguments(NamedTuple):
    """The last two arguments of every op's schema: the RoPE spec, and the position of the first token."""

    rope: str | None
    offset: int


class NoSettings(NamedTuple):
    """The settings of an op that has no scalar arguments."""


class SavedForward[Settings](NamedTuple):
    """The arguments and results of a forward call, as saved for its backward pass."""

    tensor_groups: TensorGroups
    results: OpResults
    settings: Settings
    rope: Rope | None
    offset: int
    needs_gradient: tuple[bool, ...]


class _DispatchEntry(NamedTuple):
    """The backend and the autograd mode of calls that differ only in shapes and strides."""

    planner: launch.Planner | None  # None for the CPU backend.
    records_gradients: bool | None  # None inside the dispatcher, which handles autograd itself.
    runs_by_layout: dict[Hashable, RunFunction]


class _CallCacheEntry:
    """The cached decisions for calls with the same settings and call state."""

    def __init__(self) -> None:
        self.dispatch_entries: dict[Hashable, _DispatchEntry] = {}
        # The offset key, the layout guard and the run function of the most recent cache hit.
        self.last_hit: tuple[int, Callable[..., bool], RunFunction] | None = None


def _skip_validation(*_unused: object) -> None:
    """Do nothing. This validator marks a call from inside the dispatcher, which was validated before dispatch."""


def detach_version_counters(tensor_groups: TensorGroups) -> TensorGroups:
    """Return aliases with their own version counters, so that the CPU backend, like a kernel, bumps no version."""
    return tuple(group._make(None if x is None else x.data for x in group) for group in tensor_groups)


def _insert_bounded[Value](cache: dict[Hashable, Value], key: Hashable, value: Value, max_size: int) -> Value:
    """Store and return `value`. A cache that has `max_size` entries is cleared first."""
    if len(cache) >= max_size:
        cache.clear()
    cache[key] = value
    return value


class Op[Settings: tuple[object, ...]](abc.ABC):
    """A torch op with a kernel launcher and a CPU implementation. Constructing it registers it with `torch.library`."""

    name: ClassVar[str]
    group_types: ClassVar[tuple[Any, ...]]  # The NamedTuple types of its tensor arguments.
    settings_type: ClassVar[type] = NoSettings  # The NamedTuple type of its scalar arguments.
    launcher: ClassVar[launch.Launcher]
    num_results: ClassVar[int]  # Through the dispatcher, a result of None becomes an empty tensor.
    num_differentiable_inputs: ClassVar[int] = 0  # The number of leading tensors that may require gradients.
    saves_inputs_and_results: ClassVar[bool] = True  # Whether backward needs those tensors and the results.
    materializes_gradients: ClassVar[bool] = True  # Whether an unused result's gradient is zeros rather than None.
    caches_last_layout: ClassVar[bool] = True  # Whether to test the last layout first, which costs time on a miss.

    def __init__(self) -> None:
        self._call_cache: dict[Hashable, _CallCacheEntry] = {}
        mutated_names = self.get_mutated_fields()
        fields = [
            field._replace(is_mutated=True) if field.name in mutated_names else field
            for tuple_type in (*self.group_types, self.settings_type, RopeArguments)
            for field in iterate_schema_fields(tuple_type)
        ]
        self._mutated_indices = [index for index, field in enumerate(fields) if field.is_mutated]
        _LIBRARY.define(format_schema(self.name, fields, self.num_results), tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(self.name, self._run_from_dispatcher, "CompositeExplicitAutograd")
        self.overload = getattr(torch.ops.flashpos, self.name).default
        torch.library.register_fake(self.overload, self._run_fake, lib=_LIBRARY)
        if self.num_differentiable_inputs:
            self._register_autograd(len(fields))

    # Hooks for subclasses.

    @abc.abstractmethod
    def run_cpu(self, tensor_groups: TensorGroups, settings: Settings, spec: str | None, offset: int) -> OpResults:
        """Compute the results on the CPU backend."""

    def create_fake_results(self, tensor_groups: TensorGroups, settings: Settings) -> OpResults:
        """Return uninitialized tensors with the results' shapes, strides and dtypes."""
        return ()

    def backward(self, saved: SavedForward[Settings], *gradients: Any) -> OpResults:
        """Return one gradient for each differentiable input, given one for each result."""
        raise RuntimeError(f"flashpos::{self.name} has no derivative: use flashpos.reference for a second derivative")

    def get_mutated_fields(self) -> tuple[str, ...]:
        """Return the names of the mutated tensors, other than those that are annotated as `Written`."""
        return ()

    def resolve_rope_spec(
        self, tensor_groups: TensorGroups, settings: Settings, spec: str | None, offset: int
    ) -> str | None:
        """Return the length-independent spec of this call's frequencies."""
        return spec

    def depends_on_offset(self, tensor_groups: TensorGroups, rope: Rope | RopeTables | None) -> bool:
        """Return True if validation or the frequencies depend on the offset, which is then part of the cache key."""
        return False

    def uses_frequency_table(self, tensor_groups: TensorGroups) -> bool:
        """Return False if the kernel reads the caller's cos and sin tables instead of the frequency table."""
        return True

    def get_launcher_settings(self, settings: Settings, spec: str | None) -> tuple[Hashable, ...]:
        """Return the launcher's arguments after its buffers."""
        return (settings,) if settings else ()

    def wrap_launch(self, run: RunFunction, settings: Settings) -> RunFunction:
        """Wrap `run` with the PyTorch operations that precede or follow the kernel launches."""
        return run

    def add_write_checks(self, run: RunFunction, tensor_groups: TensorGroups) -> RunFunction:
        """Wrap `run` with the checks that depend on data pointers, and so must run on every call."""
        return run

    # The eager path.

    def __call__(
        self,
        tensor_groups: TensorGroups,
        settings: Settings,
        validator: InputValidator | None = None,
        rope: Rope | RopeTables | None = None,
        offset: int = 0,
    ) -> OpResults:
        return self.prepare_call(tensor_groups, settings, validator, rope, offset)(tensor_groups, offset)

    def prepare_call(
        self,
        tensor_groups: TensorGroups,
        settings: Settings,
        validator: InputValidator | None = None,
        rope: Rope | RopeTables | None = None,
        offset: int = 0,
        layout_key: Hashable = None,
    ) -> RunFunction:
        """Validate the call unless it is cached, and return `run(tensor_groups, offset)`, which executes it.

        If `layout_key` is given, it replaces the last tensor group in the cache key, and that group is not inspected.
        """
        spec, tensors = None if rope is None else rope.spec, None
        if not torch.compiler.is_compiling():
            key_parts: list[Hashable] = [settings, validator, spec, layout_key]
            tensors = collect_call_state(tensor_groups if layout_key is None else tensor_groups[:-1], key_parts)
        if tensors is None:
            return self._build_run(tensor_groups, settings, validator, rope, offset, _CallCacheEntry(), None, None)

        offset_key = offset if offset and self.depends_on_offset(tensor_groups, rope) else 0
        cache_entry = self._call_cache.get(call_key := tuple(key_parts))
        if cache_entry is None:
            cache_entry = _insert_bounded(self._call_cache, call_key, _CallCacheEntry(), _MAX_CALL_CACHE_ENTRIES)
        last_hit = cache_entry.last_hit
        if last_hit and last_hit[0] == offset_key and last_hit[1](*tensors):
            return last_hit[2]

        type_key, layouts = get_tensor_signature(tensors)
        dispatch_entry = cache_entry.dispatch_entries.get(type_key)
        run_key = offset_key, layouts
        if not dispatch_entry or not (run := dispatch_entry.runs_by_layout.get(run_key)):
            return self._build_run(tensor_groups, settings, validator, rope, offset, cache_entry, type_key, run_key)
        if self.caches_last_layout:
            cache_entry.last_hit = offset_key, build_layout_guard(tensors), run
        return run

    def _build_run(
        self,
        tensor_groups: TensorGroups,
        settings: Settings,
        validator: InputValidator | None,
        rope: Rope | RopeTables | None,
        offset: int,
        cache_entry: _CallCacheEntry,
        type_key: Hashable,
        run_key: Hashable,
    ) -> RunFunction:
        """Handle a cache miss: validate the call, select its backend, and store its run function in `cache_entry`."""
        spec = None if rope is None else rope.spec
        dispatch_entry = cache_entry.dispatch_entries.get(type_key)
        if validator is not None:
            validator(tensor_groups, settings, rope, offset)
        if dispatch_entry is None:
            is_inside_dispatcher = validator is _skip_validation
            if not is_inside_dispatcher and needs_dispatcher(tensor_groups):
                return functools.partial(self.call_dispatcher, settings, spec)
            planner = launch.Planner(type(self).launcher, tensor_groups) if uses_kernels(tensor_groups[0][0]) else None
            records_gradients = None if is_inside_dispatcher else self.records_gradients(tensor_groups)
            dispatch_entry = cache_entry.dispatch_entries[type_key] = _DispatchEntry(planner, records_gradients, {})
        run, is_cacheable = self._bind_backend(dispatch_entry.planner, tensor_groups, settings, spec, offset)
        run = self.add_write_checks(run, tensor_groups)
        if dispatch_entry.records_gradients is not None:
            run = self.add_autograd(run, dispatch_entry.records_gradients, settings, spec)
        if is_cacheable:
            _insert_bounded(dispatch_entry.runs_by_layout, run_key, run, _MAX_LAYOUTS_PER_ENTRY)
        return run

    def _bind_backend(
        self,
        planner: launch.Planner | None,
        tensor_groups: TensorGroups,
        settings: Settings,
        spec: str | None,
        offset: int,
    ) -> tuple[RunFunction, bool]:
        """Return the backend's run function, and whether it may be cached.

        It may not if its frequency table is not retained, since a CUDA graph could outlive that table.
        """
        spec = self.resolve_rope_spec(tensor_groups, settings, spec, offset)
        if planner is None:
            return lambda tensor_groups, offset: self.run_cpu(tensor_groups, settings, spec, offset), True
        frequency_table, is_cacheable = None, True
        if spec and self.uses_frequency_table(tensor_groups):
            device = tensor_groups[0][0].device
            frequency_table = get_frequency_table(spec, device)
            is_cacheable = is_table_retained(spec, device)
        run = planner.bind(tensor_groups, self.get_launcher_settings(settings, spec), frequency_table)
        return self.wrap_launch(run, settings), is_cacheable and planner.is_cacheable

    def add_autograd(
        self, run: RunFunction, records_gradients: bool, settings: Settings, spec: str | None
    ) -> RunFunction:
        """Wrap `run` in this op's `torch.autograd.Function`, if `records_gradients`."""
        if not records_gradients:
            return run
        apply_function, input_count = self._autograd_function.apply, self.num_differentiable_inputs

        def run_with_autograd(tensor_groups: TensorGroups, offset: int) -> OpResults:
            differentiable_inputs = [*itertools.chain(*tensor_groups)][:input_count]
            return apply_function((run, tensor_groups, settings, spec, offset), *differentiable_inputs)

        return run_with_autograd

    def records_gradients(self, tensor_groups: TensorGroups) -> bool:
        """Return True if autograd must record this call."""
        differentiable_inputs = flatten_tuple(tensor_groups)[: self.num_differentiable_inputs]
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in differentiable_inputs)

    # The dispatcher path: torch.compile, dispatch modes, tensor subclasses and meta tensors.

    def call_dispatcher(
        self, settings: Settings, spec: str | None, tensor_groups: TensorGroups, offset: int
    ) -> OpResults:
        """Call the registered op.

        The dispatcher resolves lazily negated views and wrapper subclasses, but does not propagate a mutation to
        either. So a negated view is copied back, and a wrapper's version is bumped, here.
        """
        arguments: list[Any] = [*flatten_tuple(tensor_groups), *flatten_tuple(settings), spec, offset]
        is_compiling = torch.compiler.is_compiling()
        mutated = [(index, x) for index in self._mutated_indices if (x := arguments[index]) is not None]
        for index, x in mutated:
            arguments[index] = copy_if_offset_input(x) if is_compiling else x.resolve_neg()
        results = self.overload(*arguments)
        for index, x in mutated:
            if arguments[index] is not x:
                x.copy_(arguments[index])
            elif not is_compiling and type(x) is not Tensor:
                torch.autograd.graph.increment_version(x)
        return (results,) if self.num_results == 1 else results

    def group_tensors(self, tensors: Iterator[object]) -> TensorGroups:
        """Build this op's tensor groups, consuming only as many `tensors` as they have fields."""
        return tuple(group._make(itertools.islice(tensors, len(group._fields))) for group in self.group_types)

    def _parse_arguments(self, arguments: tuple[Any, ...]) -> tuple[TensorGroups, Settings, str | None, int]:
        """Convert the schema's flat arguments to (tensor_groups, settings, spec, offset)."""
        values = iter(arguments)
        return self.group_tensors(values), unflatten_tuple(self.settings_type, values), next(values), next(values)

    def _convert_results(self, tensor_groups: TensorGroups, results: OpResults) -> _DispatcherResult:
        """Convert `results` to the schema's return type, which has an empty tensor for None."""
        tensors = tuple(tensor_groups[0][0].new_empty(0) if x is None else x for x in results)
        return tensors[0] if len(tensors) == 1 else tensors or None

    def _run_from_dispatcher(self, *arguments: object) -> _DispatcherResult:
        tensor_groups, settings, spec, offset = self._parse_arguments(arguments)
        rope = Rope.from_spec(spec) if spec else None
        return self._convert_results(tensor_groups, self(tensor_groups, settings, _skip_validation, rope, offset))

    def _run_fake(self, *arguments: object) -> _DispatcherResult:
        tensor_groups, settings, _, _ = self._parse_arguments(arguments)
        return self._convert_results(tensor_groups, self.create_fake_results(tensor_groups, settings))

    def _register_autograd(self, argument_count: int) -> None:
        """Define the gradient in `torch.library`, and as a `torch.autograd.Function` for the eager path."""
        input_count = self.num_differentiable_inputs

        def save_context(ctx: Any, tensor_groups: TensorGroups, results: OpResults, *scalar_arguments: object) -> None:
            tensors = [*itertools.chain(*tensor_groups)]
            if self.saves_inputs_and_results:
                ctx.save_for_backward(*tensors, *results)
            else:
                ctx.save_for_backward(*[None] * input_count, *tensors[input_count:])
            ctx.scalar_arguments = scalar_arguments
            ctx.set_materialize_grads(self.materializes_gradients)

        def compute_gradients(ctx: Any, needs_gradient: tuple[bool, ...], d_results: OpResults) -> list[Tensor | None]:
            saved_tensors = iter(ctx.saved_tensors)
            tensor_groups, results = self.group_tensors(saved_tensors), tuple(saved_tensors)
            settings, spec, offset = ctx.scalar_arguments
            saved = SavedForward(
                tensor_groups, results, settings, spec and Rope.from_spec(spec), offset, needs_gradient
            )
            gradients = self.backward(saved, *d_results)
            return [x if is_needed else None for x, is_needed in zip(gradients, needs_gradient, strict=True)]

        def save_dispatcher_context(ctx: object, inputs: tuple[object, ...], output: Any) -> None:
            tensor_groups, *scalar_arguments = self._parse_arguments(inputs)
            save_context(ctx, tensor_groups, (output,) if self.num_results == 1 else output, *scalar_arguments)

        def run_dispatcher_backward(ctx: Any, *d_results: Tensor | None) -> OpResults:
            gradients = compute_gradients(ctx, ctx.needs_input_grad[:input_count], d_results)
            return *gradients, *[None] * (argument_count - input_count)

        def run_eager_forward(
            ctx: object, call: tuple[RunFunction, TensorGroups, Settings, str | None, int], *_inputs: Tensor | None
        ) -> OpResults:
            run, tensor_groups, settings, spec, offset = call
            results = run(tensor_groups, offset)
            save_context(ctx, tensor_groups, results, settings, spec, offset)
            return tuple(results)

        def run_eager_backward(ctx: Any, *d_results: Tensor | None) -> OpResults:
            return None, *compute_gradients(ctx, ctx.needs_input_grad[1:], d_results)

        torch.library.register_autograd(
            self.overload, run_dispatcher_backward, setup_context=save_dispatcher_context, lib=_LIBRARY
        )
        # The class name appears in `grad_fn` and in profiles.
        class_name = f"Flashpos{type(self).__name__.strip('_')}"
        methods = {"forward": staticmethod(run_eager_forward), "backward": staticmethod(run_eager_backward)}
        self._autograd_function: type[torch.autograd.Function] = type(class_name, (torch.autograd.Function,), methods)
