"""A pool of worker processes that restart after a failed task.

Tasks run in subprocesses for three reasons: an illegal memory access corrupts the CUDA context, Triton's interpreter
and compiler cannot share a process, and compilation should use every core.
"""

import contextlib
import math
import multiprocessing
import os
import queue
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

_MAX_WORKERS = 16
# A CUDA context takes about 0.7 GB, and most GPU memory must stay free for the case that is being timed.
_GPU_BYTES_PER_WORKER = 4 << 30
# A worker that sends no message for this long counts as hung.
_MESSAGE_TIMEOUT_SECONDS = 180
_EXIT_TIMEOUT_SECONDS = 3
# Set only in a worker. It sends (message type, payload), of type "step", "result", "task_error" or "setup_error".
_parent_connection: Connection | None = None


class TaskFailedError(Exception):
    """A task raised, crashed or missed its deadline. `last_step` is what it last passed to `report_current_step`."""

    def __init__(self, reason: str, last_step: str | None = None, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.last_step = last_step
        self.timed_out = timed_out


def summarize_exception(error: BaseException) -> str:
    """Format `error` as one line. Keep the end of a long message, where a compiler error states its cause."""
    message = " ".join(str(error).split())
    if len(message) > 400:
        message = f"{message[:200]} … {message[-200:]}"
    return f"{type(error).__name__}: {message}"


def report_current_step(step: str | None) -> None:
    """Tell the parent process which step to attribute a later failure of this task to."""
    if _parent_connection is not None:
        _parent_connection.send(("step", step))


def _run_worker_loop(connection: Connection, setup: Callable[[], None] | None, interpreted: bool) -> None:
    global _parent_connection
    _parent_connection = connection
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent terminates its workers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    if not interpreted:
        os.environ.pop("TRITON_INTERPRET", None)
    setup_error = None
    try:
        if setup is not None:
            setup()
    except (ValueError, OSError) as error:
        setup_error = error
    with contextlib.suppress(EOFError):
        while setup_error is not None:
            connection.recv_bytes()
            connection.send(("setup_error", setup_error))
        while True:
            task, *arguments = connection.recv()
            try:
                connection.send(("result", task(*arguments)))
            except Exception as error:
                connection.send(("task_error", summarize_exception(error)))


class Worker:
    """One process. It starts at the first task and after each failure, and runs `setup` before importing Triton."""

    def __init__(self, setup: Callable[[], None] | None, interpreted: bool) -> None:
        self._setup = setup
        self._interpreted = interpreted
        self._process: BaseProcess | None = None
        self._closed = False

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        arguments = child_connection, self._setup, self._interpreted
        self._process = context.Process(target=_run_worker_loop, args=arguments, daemon=True)
        self._process.start()
        child_connection.close()

    def _stop_process(self) -> int | None:
        """Stop the process, if there is one, and return its exit code."""
        process, self._process = self._process, None
        if process is None:
            return None
        # SIGTERM before SIGKILL, so that the process removes its temporary files.
        process.terminate()
        process.join(_EXIT_TIMEOUT_SECONDS)
        process.kill()
        process.join()
        return process.exitcode

    def close(self) -> None:
        self._closed = True
        self._stop_process()

    def run[Result](self, task: Callable[..., Result], *arguments: object, deadline: float = math.inf) -> Result:
        """Return `task(*arguments)`, computed in the worker process. `deadline` is a `time.monotonic` value.

        Raise TaskFailedError if the task fails, and re-raise a ValueError or OSError from `setup`.
        """
        # The messages of TaskFailedError are stored in results files, as `Row.note`.
        if self._closed or time.monotonic() >= deadline:
            raise TaskFailedError("no time was left", timed_out=True)
        if self._process is None:
            self._start_process()
        last_step = None
        try:
            self._connection.send((task, *arguments))
            while self._connection.poll(min(max(deadline - time.monotonic(), 0), _MESSAGE_TIMEOUT_SECONDS)):
                message_type, payload = self._connection.recv()
                if message_type == "result":
                    return payload
                if message_type != "step":
                    self._stop_process()
                    raise payload if message_type == "setup_error" else TaskFailedError(payload, last_step)
                last_step = payload
        except (EOFError, ConnectionError):
            raise TaskFailedError(f"the process ended with status {self._stop_process()}", last_step) from None
        self._stop_process()
        if time.monotonic() < deadline:
            raise TaskFailedError(f"it hung for {_MESSAGE_TIMEOUT_SECONDS} seconds", last_step)
        raise TaskFailedError("no time was left", timed_out=True)


class WorkerPool:
    """A context manager that owns `size` workers."""

    def __init__(self, size: int, setup: Callable[[], None] | None = None, interpreted: bool = False) -> None:
        self.workers = [Worker(setup, interpreted) for _ in range(size)]
        self._executor = ThreadPoolExecutor(size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with ThreadPoolExecutor(len(self.workers)) as close_executor:
            list(close_executor.map(Worker.close, self.workers))
        self._executor.shutdown(cancel_futures=True)

    def map[Result](
        self, task: Callable[..., Result], items: Iterable[object], *arguments: object, deadline: float = math.inf
    ) -> Iterator[tuple[Worker, Result | TaskFailedError]]:
        """Run `task(item, *arguments)` for each item on an idle worker. Yield (worker, result or error) in order."""
        idle_workers: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self.workers:
            idle_workers.put(worker)

        def run_task(item: object) -> tuple[Worker, Result | TaskFailedError]:
            worker = idle_workers.get()
            try:
                return worker, worker.run(task, item, *arguments, deadline=deadline)
            except TaskFailedError as error:
                return worker, error
            finally:
                idle_workers.put(worker)

        return self._executor.map(run_task, items)


def get_default_worker_count(on_gpu: bool) -> int:
    """Return one worker per CPU core, limited by GPU memory, or to 2 without a GPU."""
    import torch

    memory_limit = torch.cuda.get_device_properties(0).total_memory // _GPU_BYTES_PER_WORKER if on_gpu else 2
    core_count = len(os.sched_getaffinity(0))
    return max(min(core_count, memory_limit, _MAX_WORKERS), 1)
