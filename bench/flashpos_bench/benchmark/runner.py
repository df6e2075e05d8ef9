"""Runs cases on a pool of worker processes, which compile in parallel and then time one case at a time."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from flashpos_bench.benchmark.case import Case
from flashpos_bench.common.workers import TaskFailedError, Worker, WorkerPool
from flashpos_bench.results import Row

# The fraction of the remaining time that compilation may use. The rest is reserved for timing the compiled code.
_COMPILE_TIME_FRACTION = 0.7


def _get_failure_status(failure: TaskFailedError) -> str:
    if failure.timed_out:
        return "out of time"
    return "out of memory" if "OutOfMemoryError" in str(failure) else "failed"


def convert_to_rows(case: Case, task_result: list[Row] | TaskFailedError) -> list[Row]:
    """Return the rows of a successful task, or for a failed task one failure row per implementation."""
    if not isinstance(task_result, TaskFailedError):
        return task_result
    return [case.make_row(name, _get_failure_status(task_result), str(task_result)) for name in case.implementations]


def run_with_crash_recovery(
    worker: Worker, task: Callable[..., list[Row]], case: Case, *task_arguments: object, deadline: float
) -> list[Row]:
    """Run `task(case, *task_arguments)` on `worker` and return one row per implementation.

    An implementation that crashes the worker gets a failure row, and the task is retried without it.
    """
    if not case.implementations:
        return []
    try:
        return worker.run(task, case, *task_arguments, deadline=deadline)
    except TaskFailedError as failure:
        failed_name = failure.last_step
        if failed_name is None or failed_name not in case.implementations:
            return convert_to_rows(case, failure)
        rows = convert_to_rows(case.with_implementations(failed_name), failure)
    remaining_case = case.with_implementations(*(name for name in case.implementations if name != failed_name))
    rows += run_with_crash_recovery(worker, task, remaining_case, *task_arguments, deadline=deadline)
    return sorted(rows, key=lambda row: case.implementations.index(row.contender))


def compute_compile_deadline(deadline: float) -> float:
    """Return a deadline for compilation that leaves time for measurement before `deadline`."""
    return time.monotonic() + _COMPILE_TIME_FRACTION * (deadline - time.monotonic())


def measure_cases(
    pool: WorkerPool, cases: Sequence[Case], device: str, peak_rates: dict[str, float], deadline: float
) -> Iterator[list[Row]]:
    """Yield the rows of each case, in order. If `peak_rates` is empty, fill it in before timing a case."""
    from flashpos_bench.benchmark import measure

    worker_count = len(pool.workers)
    for start in range(0, len(cases), worker_count):
        case_batch, workers = cases[start : start + worker_count], pool.workers
        if worker_count > 1:
            compile_only, compile_deadline = True, compute_compile_deadline(deadline)
            task_results = pool.map(measure.validate_case, case_batch, device, compile_only, deadline=compile_deadline)
            # Each case is timed on the worker that holds its compiled code.
            workers = [worker for worker, _ in task_results]
        if not peak_rates:
            with contextlib.suppress(TaskFailedError):  # If the GPU is unusable, the rows will report the cause.
                peak_rates |= workers[0].run(measure.measure_peak_rates, device, deadline=deadline)
        for worker, case in zip(workers, case_batch, strict=True):
            yield run_with_crash_recovery(worker, measure.measure_case, case, device, peak_rates, deadline=deadline)
