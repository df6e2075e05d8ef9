"""Timers for wall, host and device time, interleaved measurement, and the device's peak bandwidth and FLOP/s."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

from flashpos_bench.common.workers import report_current_step

TimedFunction = Callable[[], object]
# Takes a function and an iteration count, and returns the seconds per iteration.
Timer = Callable[[TimedFunction, int], float]

# The maximum number of iterations in one sample, and so between two resets. An iteration runs every input set once.
MAX_ITERATIONS = 24
_TARGET_SECONDS_PER_SAMPLE = 0.01
_TARGET_SECONDS_PER_CASE = 0.4
_MIN_ROUNDS, _MAX_ROUNDS = 3, 15


def synchronize_gpu() -> None:
    """Wait for the GPU, without initializing CUDA if nothing has used it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_wall_time(
    function: TimedFunction, iterations: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    """Return the seconds per call of `function`, including the wait for the GPU to finish."""
    synchronize_gpu()
    start = clock()
    for _ in range(iterations):
        function()
    synchronize_gpu()
    return (clock() - start) / iterations


def measure_host_time(function: TimedFunction, iterations: int) -> float:
    """Return the process CPU seconds per call, which machine load does not affect. For dry runs, which never block."""
    return measure_wall_time(function, iterations, time.process_time)


def measure_device_time(function: TimedFunction, iterations: int) -> float:
    """Return the GPU seconds per call of `function`, measured with CUDA events."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    # This blocks the stream for about 50 µs, so the first iteration is already enqueued when `start` is reached.
    torch.cuda._sleep(100_000)
    start.record()
    for _ in range(iterations):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / iterations


def chain_calls(calls: Sequence[TimedFunction]) -> TimedFunction:
    """Return a function that makes each of `calls` in order."""

    def run_calls() -> None:
        for call in calls:
            call()

    return run_calls


def capture_cuda_graph(function: TimedFunction, memory_pool: "torch.cuda._POOL_HANDLE") -> TimedFunction:
    """Capture `function` in a CUDA graph and return the graph's `replay`.

    Graphs can share `memory_pool` because they never replay concurrently and their outputs are never read.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=memory_pool):
        function()
    return graph.replay


def measure_interleaved(
    functions: Mapping[str, TimedFunction], timer: Timer, reset: TimedFunction = lambda: None
) -> dict[str, float]:
    """Return the median seconds per call of each function. `reset` runs, untimed, before each sample.

    Samples are taken round-robin, so that drift in the clock frequency affects all functions equally.
    """

    def take_sample(name: str, iterations: int) -> float:
        report_current_step(name)
        reset()
        return max(timer(functions[name], iterations), 1e-9)

    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        estimates = {name: take_sample(name, 1) for name in functions}
        iterations = {
            name: min(max(int(_TARGET_SECONDS_PER_SAMPLE / estimates[name]), 1), MAX_ITERATIONS) for name in functions
        }
        seconds_per_round = sum(estimates[name] * iterations[name] for name in functions) or 1
        round_count = min(max(int(_TARGET_SECONDS_PER_CASE / seconds_per_round), _MIN_ROUNDS), _MAX_ROUNDS)
        rounds = [{name: take_sample(name, iterations[name]) for name in functions} for _ in range(round_count)]
    finally:
        if was_gc_enabled:
            gc.enable()
    return {name: statistics.median(samples[name] for samples in rounds) for name in functions}


def measure_peak_rates(device: str) -> dict[str, float]:
    """Measure the bandwidth of a large copy (bytes read plus written) and the FLOP/s of matmuls on random data."""
    element_count, matrix_size = (1 << 29, 8192) if device == "cuda" else (1 << 12, 32)
    source = torch.randn(element_count, dtype=torch.bfloat16, device=device)
    destination = torch.empty_like(source)
    bf16_matrix = source[: matrix_size * matrix_size].view(matrix_size, matrix_size)
    fp32_matrix = torch.randn(matrix_size // 2, matrix_size // 2, device=device)
    work_per_call = {
        "bytes_per_s": 2 * source.nbytes,
        "flop_per_s": 2 * matrix_size**3,
        "fp32_flop_per_s": 2 * (matrix_size // 2) ** 3,
    }
    functions: dict[str, TimedFunction] = {
        "bytes_per_s": lambda: destination.copy_(source),
        "flop_per_s": lambda: bf16_matrix @ bf16_matrix,
        "fp32_flop_per_s": lambda: fp32_matrix @ fp32_matrix,
    }
    chain_calls(list(functions.values()))()  # Warm up.
    seconds = measure_interleaved(functions, measure_device_time if device == "cuda" else measure_wall_time)
    return {name: work_per_call[name] / seconds[name] for name in work_per_call}
