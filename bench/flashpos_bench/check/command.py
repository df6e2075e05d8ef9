"""The `flashpos check` command: runs the accuracy checks in worker processes and prints a table of errors."""

import typer

from flashpos_bench.common import terminal
from flashpos_bench.common.selection import OnlyOption, WorkersOption, filter_by_name
from flashpos_bench.common.workers import TaskFailedError, WorkerPool, get_default_worker_count
from flashpos_bench.simulation.interpreter import use_interpreter

_INTERPRETER_DTYPES = "float32", "float16"
_GPU_DTYPES = *_INTERPRETER_DTYPES, "bfloat16"
_COLUMNS = "check", "dtype", "error", "PyTorch's", "gradients", "PyTorch's", "kernels", ""


# The next two functions run in the workers. They return strings, so that the parent process does not spend seconds
# importing flashpos.
def _list_check_names(device: str) -> list[str]:
    from flashpos_bench.check.cases import get_checks

    return list(get_checks(device))


def _run_and_format_check(case: tuple[str, str], device: str) -> list[str]:
    """Run the check for (name, dtype) and return the table cells that follow those two columns."""
    from flashpos_bench.check.runner import run_check

    result = run_check(*case, device)
    error_cells = []
    for accuracy in (result.output, result.gradient):
        error_cells += (
            ["", ""] if accuracy is None else [f"{accuracy.actual_error:.1e}", f"{accuracy.pytorch_error:.1e}"]
        )
    if result.passed:
        status = "ok"
    else:
        status = "FAILED" if result.kernel_names else "FAILED: no kernel ran"
    return [*error_cells, result.kernel_names, status]


def _make_table_row(case: tuple[str, str], task_result: list[str] | TaskFailedError) -> list[str]:
    if isinstance(task_result, TaskFailedError):
        empty_cells = [""] * (len(_COLUMNS) - len(case) - 1)
        return [*case, *empty_cells, f"FAILED: {task_result}"]
    return [*case, *task_result]


def run_check_command(only: OnlyOption = "", workers: WorkersOption = None) -> None:
    """Compare each kernel with a float64 reference, on the GPU or, without one, in Triton's interpreter."""
    import torch

    has_gpu = torch.cuda.is_available()
    device, dtypes = ("cuda", _GPU_DTYPES) if has_gpu else ("cpu", _INTERPRETER_DTYPES)
    # The interpreter compiles nothing, so a second worker would spend most of its time on imports.
    worker_count = workers or (get_default_worker_count(True) if has_gpu else 1)
    with WorkerPool(worker_count, None if has_gpu else use_interpreter) as pool:
        # Every worker gets this task, so that all of them import flashpos in parallel.
        (_, check_names), *_ = pool.map(_list_check_names, [device] * len(pool.workers))
        if isinstance(check_names, TaskFailedError):
            raise OSError(f"the checks could not be set up: {check_names}")
        cases = filter_by_name([(name, dtype) for name in check_names for dtype in dtypes], only, " ".join)
        task_results = terminal.track_progress(pool.map(_run_and_format_check, cases, device), len(cases), "Checking")
        rows = [_make_table_row(case, task_result) for case, (_, task_result) in zip(cases, task_results, strict=True)]

    if has_gpu:
        platform, unchecked = f"on {torch.cuda.get_device_name()}", "other GPUs, and performance"
    else:
        platform = "in Triton's interpreter and the sm90 emulator"
        unchecked = (
            "bfloat16, compiled code with its approximate sin and cos, data races and performance, which need a GPU"
        )
    terminal.print_table(f"Maximum errors against float64, {platform}", _COLUMNS, rows)
    failure_count = sum(row[-1] != "ok" for row in rows)
    terminal.print_message(
        f"{len(cases) - failure_count} of {len(cases)} are within twice PyTorch's error plus a rounding floor."
    )
    terminal.print_message(f"Not checked here: {unchecked}.")
    raise typer.Exit(1 if failure_count else 0)
