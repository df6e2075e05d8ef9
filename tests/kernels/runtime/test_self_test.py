"""Kernel self-tests: the child process, the cache of results, and the fallback when a kernel is disabled."""

import sys
import textwrap
import warnings
from types import SimpleNamespace

import pytest
import torch

import flashpos as fp
from flashpos_kernels.attention.sm90 import launchers
from flashpos_kernels.attention.sm90.config import SM90_KERNEL_NAME, Sm90Specialization
from flashpos_kernels.runtime import launch, self_test_cache
from flashpos_kernels.runtime.plan import KernelDisabledError, SelfTestSpec
from flashpos_kernels.runtime.self_test_cache import PASSED, RESULT_PREFIX, UNFINISHED
from flashpos_kernels.runtime.triton_private import UNTESTED_REASON
from support import make_random_qkv, requires_interpreter

GPU = torch.device("cuda:0")
SPECIALIZATION = Sm90Specialization("float16", 64, 64, False, False, False, 0, "", False)


def make_mock_launch(cubin=b"code"):
    spec = SelfTestSpec(SM90_KERNEL_NAME, "flashpos_kernels.attention.sm90.self_test", SPECIALIZATION.list_related())
    return SimpleNamespace(self_test=spec, compiled=SimpleNamespace(asm={"cubin": cubin}))


@pytest.fixture
def set_child_script(monkeypatch, tmp_path):
    """Return a function that sets the child's script and clears the in-memory results, as a new process would.

    In the script, KEY is the cache key of `make_mock_launch()`, and `report(result, key)` prints a result.
    """
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(self_test_cache, "_describe_gpu_and_driver", lambda device: "an H100")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)

    def set_script(script):
        preamble = f"""
            import os, signal, time
            KEY = {self_test_cache.compute_cache_key(make_mock_launch(), GPU)!r}
            def report(result={UNFINISHED!r}, key=KEY): print({RESULT_PREFIX!r}, key, result, flush=True)
        """
        source = textwrap.dedent(preamble) + textwrap.dedent(script)
        monkeypatch.setattr(self_test_cache, "CHILD_COMMAND", [sys.executable, "-c", source])
        monkeypatch.setattr(self_test_cache, "_results", {})

    return set_script


def get_result(cubin=b"code"):
    """Return PASSED, or the reason why the kernel with this binary is disabled."""
    try:
        self_test_cache.require_passed(make_mock_launch(cubin), GPU)
    except KernelDisabledError as error:
        return str(error)
    return PASSED


@pytest.mark.parametrize(
    ("script", "expected_result", "is_stored"),
    [
        ("report(); report('passed')", "passed", True),
        ("report(); report('its result was wrong')", "wrong", True),
        ("report(); signal.setitimer(signal.ITIMER_REAL, 0.01); time.sleep(60)", "timed out", False),
        ("report(); raise RuntimeError('an illegal memory access')", "crashed", True),
        ("raise ImportError('no torch')", "no torch", False),
        ("report(); report('none'); raise RuntimeError('out of memory')", "out of memory", False),
        ("report(); os.kill(os.getpid(), signal.SIGKILL)", "could not be run", False),
        ("report('passed', 'other code')", "could not be run", False),
    ],
)
def test_only_conclusive_results_are_stored(set_child_script, script, expected_result, is_stored):
    set_child_script(script)
    assert expected_result in get_result()
    set_child_script("report('a second self-test')")
    assert (expected_result if is_stored else "a second self-test") in get_result()


def test_child_timeout_stores_no_result(set_child_script, monkeypatch):
    set_child_script("time.sleep(60)")
    monkeypatch.setattr(self_test_cache, "CHILD_TIMEOUT_SECONDS", 0.2)
    assert "exceeded its timeout" in get_result()
    assert [path.suffix for path in self_test_cache.get_cache_directory().iterdir()] == [".lock"]


def test_child_ignores_working_directory_and_non_string_path_entries(monkeypatch, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", tmp_path, *sys.path])
    spec = SelfTestSpec(SM90_KERNEL_NAME, "missing_module", [()])
    _, error_message, _ = self_test_cache._run_child(spec, torch.device("cpu"))
    assert error_message == "ModuleNotFoundError: No module named 'missing_module'"


def test_cache_key_depends_on_binary_and_gpu(set_child_script, monkeypatch):
    set_child_script("report('passed')")
    assert get_result() == PASSED
    set_child_script("raise SystemExit('cache miss')")
    assert "cache miss" in get_result(b"other code")
    monkeypatch.setattr(self_test_cache, "_describe_gpu_and_driver", lambda device: "another driver")
    assert "cache miss" in get_result()


def test_graph_capture_uses_cached_result_and_starts_no_child(set_child_script, monkeypatch):
    set_child_script("report('passed')")
    with monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert "capture" in get_result()
    assert get_result() == PASSED
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert get_result() == PASSED


@requires_interpreter
def test_real_child_tests_each_specialization_and_times_out_on_hang(set_child_script):
    """The child runs the emulated sm90 kernel, with a hang injected into the specialization that has a key mask."""
    set_child_script("""
        from flashpos_bench.simulation.interpreter import use_interpreter
        use_interpreter()
        from flashpos_bench.simulation.emulator import emulate_sm90
        from flashpos_kernels.runtime import self_test, self_test_cache
        self_test_cache.compute_cache_key = lambda launch, device: (
            "masked" if launch.self_test.specializations[0].key_mask else KEY
        )
        # Shortens the child's alarm, if it has set one.
        hang = "import signal, time; signal.alarm(0) and signal.setitimer(0, 0.01); time.sleep(600)"
        with emulate_sm90(source_edit=("row = key_mask.base + ", hang + "; row = key_mask.base + ")):
            self_test.main()
    """)
    mock_launch = make_mock_launch()
    cache_key = self_test_cache.compute_cache_key(mock_launch, GPU)
    assert self_test_cache._run_and_store_self_test(mock_launch.self_test, cache_key, torch.device("cpu")) == PASSED
    assert [path.read_text() for path in self_test_cache.get_cache_directory().iterdir()] == [PASSED]


@pytest.mark.parametrize("cause", ["a failed self-test", "a graph capture", "Triton is untested", "FLASHPOS_WITHOUT"])
def test_disabled_sm90_kernel_falls_back_and_warns_once(sm90_kernel, kernels, monkeypatch, cause):
    is_temporary = cause == "a graph capture"

    def raise_disabled(*_):
        raise KernelDisabledError(SM90_KERNEL_NAME, cause, is_permanent=not is_temporary)

    tensors = make_random_qkv(1, 40, 40, 1, 1, 64, dtype=torch.float16)
    monkeypatch.setattr(self_test_cache, "_emitted_warnings", set())
    launch.clear_plan_cache()
    with monkeypatch.context() as patches, warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if cause == "Triton is untested":
            patches.setattr(launchers, "IS_TESTED", False)
            expected_reasons = [UNTESTED_REASON]
        elif cause == "FLASHPOS_WITHOUT":
            patches.setenv("FLASHPOS_WITHOUT", "engine")
            expected_reasons = []
        else:
            patches.setattr(self_test_cache, "require_passed", raise_disabled)
            expected_reasons = [cause]
        for causal in (True, False):
            fallback_out = fp.attention(*tensors, causal=causal)
    assert kernels == ["forward_kernel"] * 2
    messages = [str(warning.message) for warning in caught_warnings if "flashpos" in str(warning.message)]
    assert [message.partition("since ")[2] for message in messages] == expected_reasons

    fp.attention(*tensors)
    assert (kernels[-1] == "sm90_forward_kernel") == is_temporary
    launch.clear_plan_cache()
    torch.testing.assert_close(fp.attention(*tensors), fallback_out, atol=2e-3, rtol=0)
