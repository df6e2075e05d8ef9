"""Runs a test's body in a child process, for dry runs (Triton either compiles or interprets) and distributed ranks.

Children import this module before their environment is set, so it imports neither torch nor Triton.
"""

import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

TIMEOUT_SECONDS = 900


def start_subprocess(initializer, *arguments):
    """Return an executor with one spawned process, which first calls `initializer(*arguments)`."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer, arguments)


def _call_and_capture_traceback(function, arguments):
    """Call `function`, and return the formatted traceback if it raises."""
    try:
        function(**arguments)
    except BaseException:  # pytest's own failures are not Exceptions.
        return traceback.format_exc()
    return None


def run_in_subprocesses(executors, function, **arguments):
    """Call `function` in all `executors` concurrently, and fail the test with the traceback of each that raises."""
    futures = [executor.submit(_call_and_capture_traceback, function, arguments) for executor in executors]
    tracebacks = [future.result(TIMEOUT_SECONDS) for future in futures]
    if failures := list(filter(None, tracebacks)):
        pytest.fail("\n".join(failures), pytrace=False)


def _initialize_dry_run(sm, triton_version):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import triton

    from flashpos_bench.simulation.dry_run import use_null_driver

    triton.__version__ = triton_version or triton.__version__
    use_null_driver(sm)
    # vLLM sets this hook, which makes Triton serialize each kernel's constexpr arguments as JSON.
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None


_dry_run_executors = {}


def get_dry_run_executor(sm=90, triton_version=None):
    """Return a process that dry-runs for `sm`. Consecutive tests with the same arguments share one."""
    if (key := (sm, triton_version)) not in _dry_run_executors:
        while _dry_run_executors:
            _dry_run_executors.popitem()[1].shutdown()
        _dry_run_executors[key] = start_subprocess(_initialize_dry_run, *key)
    return _dry_run_executors[key]
