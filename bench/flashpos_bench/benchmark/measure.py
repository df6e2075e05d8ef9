"""Worker tasks for one case: compile and validate each implementation, then time those that are correct."""

import contextlib
import functools
import gc
import math
from collections.abc import Iterator, Mapping

import torch

from flashpos_bench.benchmark import timing
from flashpos_bench.benchmark.case import Case
from flashpos_bench.benchmark.implementation import PreparedImplementation
from flashpos_bench.benchmark.workloads import create_workload
from flashpos_bench.benchmark.workloads.base import Inputs, Workload
from flashpos_bench.common.workers import report_current_step, summarize_exception
from flashpos_bench.results import Row
from flashpos_kernels.runtime.codegen import format_kernel_names, record_launches

# Inputs so small that this many sets fit in the L2 cache would be L2 hits in a real model too.
_MAX_INPUT_SETS = 32
# The case, without its implementation names, whose compiled code Dynamo currently caches.
_compiled_case: Case | None = None


@contextlib.contextmanager
def enter_case(case: Case) -> Iterator[None]:
    """Seed the RNG, disable autograd, and reset Dynamo if it last compiled another case.

    Without the reset, Dynamo would reach its recompile limit after eight shapes and fall back to eager mode with only
    a log message.
    """
    global _compiled_case
    if _compiled_case != case.with_implementations():
        torch.compiler.reset()
        _compiled_case = case.with_implementations()
    torch.manual_seed(0)
    with torch.no_grad(), torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def _release_gpu_memory() -> None:
    """Empty the caching allocator: other workers need the memory, and cached blocks fragment later allocations."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@contextlib.contextmanager
def record_failure(row: Row) -> Iterator[None]:
    """Catch any exception from the block and record it in `row.status` and `row.note`."""
    report_current_step(row.contender)
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError | NotImplementedError):
            row.status = "missing"
        elif isinstance(error, torch.OutOfMemoryError):
            row.status = "out of memory"
        else:
            row.status = "failed"
        row.note = summarize_exception(error)
    # After an illegal memory access this raises, so the worker is restarted with a new CUDA context.
    timing.synchronize_gpu()


def _get_allocated_bytes(device: str) -> int:
    return torch.cuda.memory_allocated() if device == "cuda" else 0


def _prepare_and_validate(workload: Workload, inputs: Inputs, row: Row) -> PreparedImplementation | None:
    """Return the implementation of `row`, or None if it fails or exceeds the tolerance.

    Sets the row's status, error, kernel names and peak memory.
    """
    with record_failure(row):
        initial_bytes = _get_allocated_bytes(workload.device)
        implementation = PreparedImplementation(workload, row.contender)
        error, tolerance = implementation.measure_error(inputs), workload.tolerances[workload.case.dtype]
        row.error = error if math.isfinite(error) else None
        if error > tolerance:
            row.status, row.note = "wrong", f"its error is {error:.1e}, and {tolerance:.0e} is allowed"
            return None
        if workload.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        with record_launches() as launches:
            implementation.bind_inputs(inputs)()
        row.note = format_kernel_names(launches)
        if workload.device == "cuda":
            row.peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes
    return implementation if row.status == "ok" else None


def _validate_implementations(case: Case, device: str, compile_only: bool) -> list[Row]:
    workload = create_workload(case, device)
    skipped_names = {
        name for name, spec in workload.implementations.items() if compile_only and not spec.needs_compilation
    }
    rows = [case.make_row(name) for name in case.implementations if name not in skipped_names]
    inputs = workload.make_inputs()
    for row in rows:
        _prepare_and_validate(workload, inputs, row)
    return rows


def validate_case(case: Case, device: str, compile_only: bool = False) -> list[Row]:
    """Validate the implementations of `case` and return a row for each. Their compiled code stays cached.

    Nothing is timed, so several workers can run this concurrently. With `compile_only`, implementations that need no
    compilation are skipped.
    """
    with enter_case(case):
        rows = _validate_implementations(case, device, compile_only)
    _release_gpu_memory()
    return rows


def _choose_input_set_count(workload: Workload) -> int:
    """Return the number of input sets that total three times the L2 cache size, so that timed calls miss the cache."""
    if workload.device != "cuda" or not workload.count_min_bytes_accessed():
        return 1
    l2_cache_bytes = torch.cuda.get_device_properties().L2_cache_size
    return min(math.ceil(3 * l2_cache_bytes / workload.count_min_bytes_accessed()), _MAX_INPUT_SETS)


def _add_throughput_metrics(row: Row, implementation: PreparedImplementation, peak_rates: Mapping[str, float]) -> None:
    """Add tokens/s, the roofline time, and the achieved FLOP/s or bandwidth to `row`."""
    workload, seconds = implementation.workload, (row.time_us or math.inf) / 1e6
    bytes_moved, flops = workload.count_bytes_moved(), workload.count_flops()
    row.figures |= {"batch": workload.case.batch_size, "tokens/s": workload.count_tokens() / seconds}
    if not bytes_moved or not peak_rates:
        return
    memory_seconds = bytes_moved / peak_rates["bytes_per_s"]
    compute_seconds = flops / peak_rates["fp32_flop_per_s" if workload.case.dtype == "float32" else "flop_per_s"]
    row.limit_us = 1e6 * max(memory_seconds, compute_seconds)
    # bytes_moved and flops include pruned tiles, so with pruning these metrics would overstate hardware utilization.
    if not implementation.prunes_tiles:
        row.figures["of limit"] = row.limit_us / 1e6 / seconds
        row.figures |= {"TFLOP/s": flops / seconds / 1e12} if flops else {"GB/s": bytes_moved / seconds / 1e9}


def _measure_implementations(case: Case, device: str, peak_rates: Mapping[str, float]) -> list[Row]:
    workload = create_workload(case, device)
    input_sets = [workload.make_inputs() for _ in range(_choose_input_set_count(workload))]
    rows = {name: case.make_row(name) for name in case.implementations}
    implementations = {
        name: implementation
        for name, row in rows.items()
        if (implementation := _prepare_and_validate(workload, input_sets[0], row))
    }
    _release_gpu_memory()
    functions = {
        name: timing.chain_calls([implementation.bind_inputs(inputs) for inputs in input_sets])
        for name, implementation in implementations.items()
    }
    reset = timing.chain_calls([functools.partial(workload.reset_inputs, inputs) for inputs in input_sets])
    uses_cuda_graphs = device == "cuda" and workload.supports_cuda_graphs

    # A call with tile overrides rebuilds its launch plan every time, so its wall time is not representative.
    if not (uses_cuda_graphs and case.tile_variants):
        for name, seconds in timing.measure_interleaved(functions, timing.measure_wall_time, reset).items():
            rows[name].wall_us = 1e6 * seconds / len(input_sets)
    if uses_cuda_graphs:
        memory_pool, replays = torch.cuda.graph_pool_handle(), {}
        for name, function in functions.items():
            report_current_step(name)
            reset()
            replays[name] = timing.capture_cuda_graph(function, memory_pool)
        for name, seconds in timing.measure_interleaved(replays, timing.measure_device_time, reset).items():
            rows[name].device_us = 1e6 * seconds / len(input_sets)
    for name, implementation in implementations.items():
        _add_throughput_metrics(rows[name], implementation, peak_rates)
    return list(rows.values())


def measure_case(case: Case, device: str, peak_rates: Mapping[str, float]) -> list[Row]:
    """Validate and time the implementations of `case`. The caller must ensure exclusive use of the GPU."""
    with enter_case(case):
        rows = _measure_implementations(case, device, peak_rates)
    report_current_step(None)
    _release_gpu_memory()
    return rows


def measure_peak_rates(device: str) -> dict[str, float]:
    """Measure the peak bandwidth and FLOP/s of `device`, and release the memory that this took."""
    peak_rates = timing.measure_peak_rates(device)
    _release_gpu_memory()
    return peak_rates
