"""The on-disk cache of self-test results, keyed by a kernel's binary, the GPU and the driver.

An incorrect barrier hangs the GPU and an illegal address destroys the CUDA context, so a self-test runs in a child
process: see `self_test`. Each one runs only once for each cache key.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from flashpos_kernels.runtime import triton_private
from flashpos_kernels.runtime.plan import KernelDisabledError, Launch, SelfTestSpec

# A result is PASSED or the reason for a failure. INCONCLUSIVE is never stored.
PASSED, UNFINISHED, INCONCLUSIVE = "passed", "it crashed in its self-test", "none"
# The child prints "<RESULT_PREFIX> <cache key> <result>": UNFINISHED before a kernel runs, and the result afterwards.
RESULT_PREFIX = "self-test-result"
# -P keeps the working directory out of the child's sys.path.
CHILD_COMMAND = [sys.executable, "-P", "-m", "flashpos_kernels.runtime.self_test"]
# For the whole child, including imports and compilation. The child sets a shorter timeout on each kernel.
CHILD_TIMEOUT_SECONDS = 300.0
# Part of each cache key. Increment it when the meaning of a stored result changes.
_FORMAT_VERSION = 2
# A timeout on a shared GPU, or a kill when the host runs out of memory, is no evidence of a bug in the kernel.
_INTERRUPTING_SIGNALS = (signal.SIGALRM, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_results: dict[str, str] = {}  # By cache key.
_emitted_warnings: set[str] = set()


def get_cache_directory() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME", "")
    # The XDG specification says to ignore a relative path.
    if not os.path.isabs(cache_home):
        cache_home = os.path.expanduser("~/.cache")
    return Path(cache_home, "flashpos", "verdicts")


def _describe_gpu_and_driver(device: torch.device) -> str:
    cuda_version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda_version))
    driver_builds = [path.read_text() for path in Path("/proc/driver/nvidia").glob("version")]
    return f"{torch.cuda.get_device_name(device)} {cuda_version.value} {driver_builds}"


def compute_cache_key(launch: Launch, device: torch.device) -> str:
    """Hash the GPU and driver with the kernel's binary or, unless `is_exact`, with its source and specialization."""
    if launch.self_test and not launch.self_test.is_exact:
        source_key = triton_private.get_source_key(launch.kernel)
        specialization = launch.self_test.specializations[0]
        kernel_key = json.dumps([*source_key, launch.options["num_warps"], specialization]).encode()
    else:
        kernel_key = triton_private.get_cubin(launch.compiled)
    environment_key = f"{_describe_gpu_and_driver(device)} {_FORMAT_VERSION}".encode()
    return hashlib.sha256(kernel_key + environment_key).hexdigest()


def _store_result(cache_key: str, result: str) -> None:
    """Write `result` atomically. If the cache directory is not writable, keep it for this process only."""
    _results[cache_key] = result
    directory = get_cache_directory()
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=directory, delete=False) as file:
            file.write(result)
        os.replace(file.name, directory / cache_key)


def _load_result(cache_key: str) -> str | None:
    if cache_key not in _results:
        with contextlib.suppress(OSError, UnicodeError):
            if result := (get_cache_directory() / cache_key).read_text(encoding="utf-8"):
                _results[cache_key] = result
    return _results.get(cache_key)


@contextlib.contextmanager
def _acquire_file_lock(cache_key: str) -> Iterator[None]:
    """Lock `cache_key` across processes, so that ranks that reach a kernel together share one self-test."""
    directory = get_cache_directory()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            lock_file = stack.enter_context((directory / f"{cache_key}.lock").open("w"))
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        yield


def _get_import_paths() -> list[str]:
    """Return this process's `sys.path` for the child.

    Imports ignore entries that are not strings. The empty one means the working directory, which may have changed since
    this process imported its modules, so this package's own directory replaces it.
    """
    paths = [entry for entry in sys.path if isinstance(entry, str) and entry]
    return [*paths, str(Path(__file__).parents[2])]


def _run_child(spec: SelfTestSpec, device: torch.device) -> tuple[str, str, int | None]:
    """Return the child's stdout, its last error message, and its exit code: None if it timed out or did not start."""
    request = json.dumps({"spec": spec, "device": str(device)})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(_get_import_paths())}
    try:
        process = subprocess.run(
            [*CHILD_COMMAND, request],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=CHILD_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as error:
        stdout = (error.stdout or b"").decode(errors="replace")
        return stdout, f"the child process exceeded its timeout of {CHILD_TIMEOUT_SECONDS:g} s", None
    except OSError as error:
        return "", str(error), None
    last_stderr_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    error_message = last_stderr_line or f"exit status {process.returncode}"
    return process.stdout.decode(errors="replace"), error_message, process.returncode


def _parse_results(stdout: str) -> dict[str, str]:
    """Return the last result that the child printed for each cache key."""
    records = (line.split(" ", 2) for line in stdout.splitlines() if line.startswith(f"{RESULT_PREFIX} "))
    return {cache_key: result for _, cache_key, result in records}


def _run_and_store_self_test(spec: SelfTestSpec, cache_key: str, device: torch.device) -> str:
    """Run the child, store each of its conclusive results, and return the result for `cache_key`."""
    stdout, error_message, exit_code = _run_child(spec, device)
    was_interrupted = exit_code is None or -exit_code in _INTERRUPTING_SIGNALS
    if exit_code == -signal.SIGALRM:
        error_message = "the kernel timed out"
    for tested_key, result in _parse_results(stdout).items():
        is_inconclusive = result == INCONCLUSIVE or (was_interrupted and result == UNFINISHED)
        if not is_inconclusive:
            _store_result(tested_key, result)
    # An inconclusive self-test disables the kernel in this process only.
    return _results.setdefault(cache_key, f"its self-test could not be run: {error_message}")


def require_passed(launch: Launch, device: torch.device) -> None:
    """Raise KernelDisabledError unless the kernel has passed its self-test, which runs now if no result is cached.

    Dry runs and the interpreter execute nothing on a GPU, so they skip the self-test.
    """
    spec = launch.self_test
    if spec is None or launch.compiled is None or device.type != "cuda":
        return
    cache_key = compute_cache_key(launch, device)
    result = _load_result(cache_key)
    if result is None:
        if torch.cuda.is_current_stream_capturing():
            reason = "its first use is inside a CUDA graph capture, where its self-test cannot run"
            raise KernelDisabledError(spec.kernel, reason, is_permanent=False)
        with _acquire_file_lock(cache_key):
            result = _load_result(cache_key) or _run_and_store_self_test(spec, cache_key, device)
    if result != PASSED:
        raise KernelDisabledError(spec.kernel, f"{result}, for {spec.specializations[0]}")


def warn_fallback_once(error: KernelDisabledError) -> None:
    message = f"flashpos disabled its {error.kernel!r} kernel and falls back to its other Triton kernels, since {error}"
    if message not in _emitted_warnings:
        _emitted_warnings.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)
