"""Shared test helpers: the test device, random inputs, accuracy assertions and hooks into kernel launches."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import flashpos as fp
from flashpos_bench.common import accuracy
from flashpos_kernels.runtime import launch

ROOT = Path(__file__).resolve().parents[2]
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]
LAYOUTS = ["dense", "transposed", "sliced", "strided"]

requires_gpu = pytest.mark.skipif(not ON_GPU, reason="requires a GPU")
requires_interpreter = pytest.mark.skipif(ON_GPU, reason="requires Triton's interpreter")


def get_round_seeds(count):
    """Return `count` seeds for a property test. FLASHPOS_TEST_ROUND=n selects the nth disjoint range of seeds."""
    first_seed = count * int(os.environ.get("FLASHPOS_TEST_ROUND", "0"))
    return range(first_seed, first_seed + count)


def randn(*shape, dtype=torch.float32, device=DEVICE):
    """Sample on the CPU, so that a seed gives the same values on every device."""
    return torch.randn(shape).to(device, dtype)


def make_random_qkv(batch, query_count, key_count, heads, kv_heads, head_dim, value_dim=None, **options):
    """Return [q, k, v]. With batch=None they have no batch axis, as packed tensors."""
    batch_shape = () if batch is None else (batch,)
    q = randn(*batch_shape, query_count, heads, head_dim, **options)
    k = randn(*batch_shape, key_count, kv_heads, head_dim, **options)
    v = randn(*batch_shape, key_count, kv_heads, value_dim or head_dim, **options)
    return [q, k, v]


def randomize_strides(x, random):
    """Return the values of `x` in a random layout: dense, transposed, sliced from a wider tensor, or with stride 2."""
    layout = random.choice(LAYOUTS)
    if layout == "transposed":
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    if layout == "dense":
        return x
    # The padding is NaN, so a read outside the view corrupts the result.
    padded = x.new_full((*x.shape[:-1], 2 * x.shape[-1] + 16), torch.nan)
    start, step = random.choice([1, 8]), 2 if layout == "strided" else 1
    return padded[..., start::step][..., : x.shape[-1]].copy_(x)


def assert_accurate(actual, baseline, exact, label="the result", rounded_to=None):
    """Assert the tolerance rule: the error of `actual` against `exact` is bounded by that of PyTorch's `baseline`."""
    measurement = accuracy.measure_accuracy(actual, baseline, exact, rounded_to)
    assert measurement.passed, f"{label}: {measurement}"


def _compute_results_and_gradients(function, arguments, options, use_float64):
    """Return the results of `function`, and the gradients of all its float inputs, by descriptive label."""
    leaves = {}

    def make_leaf(name, x):
        if not (isinstance(x, torch.Tensor) and x.is_floating_point()):
            return x
        leaves[name] = (x.double() if use_float64 else x).detach().requires_grad_()
        return leaves[name]

    leaf_arguments = [make_leaf(index, x) for index, x in enumerate(arguments)]
    leaf_options = {name: make_leaf(name, x) for name, x in options.items()}
    results = function(*leaf_arguments, **leaf_options)
    results = [x for x in (results if isinstance(results, tuple) else (results,)) if x is not None]
    generator = torch.Generator().manual_seed(1)
    # Small multiples of 1/16 are exact in every dtype.
    d_results = [(torch.randn(x.shape, generator=generator) * 16).round().div(16).to(x) for x in results]
    gradients = torch.autograd.grad(results, list(leaves.values()), d_results, materialize_grads=True)
    labels = [f"result {index}" for index in range(len(results))] + [f"gradient of {name}" for name in leaves]
    return dict(zip(labels, [*results, *gradients], strict=True))


def assert_matches_reference(name, *arguments, implementation=None, **options):
    """Assert the tolerance rule for the results of `fp.<name>`, and for the gradients of all its float inputs."""
    reference, dtype = getattr(fp.reference, name), arguments[0].dtype
    exact = _compute_results_and_gradients(reference, arguments, options, use_float64=True)
    baseline = _compute_results_and_gradients(reference, arguments, {**options, "arithmetic": dtype}, use_float64=False)
    actual = _compute_results_and_gradients(implementation or getattr(fp, name), arguments, options, use_float64=False)
    assert actual.keys() == exact.keys()
    for label, value in actual.items():
        assert value.dtype == baseline[label].dtype
        assert_accurate(value, baseline[label], exact[label], label, dtype if "rope" in options else None)


@contextlib.contextmanager
def intercept_kernel_runs(wrapper):
    """Replace each call that reaches the kernels with `wrapper(run, tensors)`, where `run()` executes the call."""
    original_bind = launch.Planner.bind

    def bind_with_wrapper(*arguments):
        run = original_bind(*arguments)

        def run_with_wrapper(tensor_groups, offset):
            tensors = [x for group in tensor_groups for x in group if x is not None]
            return wrapper(lambda: run(tensor_groups, offset), tensors)

        return run_with_wrapper

    launch.clear_plan_cache()
    with patch.object(launch.Planner, "bind", bind_with_wrapper):
        yield
    launch.clear_plan_cache()


def is_program_order_invariant(call):
    """Return True if two runs of `call` are bitwise equal. The interpreter runs the second's programs in reverse."""
    first_results = call()
    with override_program_order(reversed):
        return all(map(torch.equal, first_results, call()))


def override_program_order(order):
    """Make the interpreter run each launch's programs in the order `order(range(num_programs))`. A GPU ignores it."""
    if ON_GPU:
        return contextlib.nullcontext()
    from triton.runtime.interpreter import interpreter_builder

    def set_program_id(index, *_):
        program_ids = list(order(range(interpreter_builder.grid_dim[0])))
        interpreter_builder.grid_idx = program_ids[index], 0, 0

    return patch.object(interpreter_builder, "set_grid_idx", set_program_id)


def run_python(*arguments, timeout=900):
    """Run Python in a subprocess without Triton's interpreter, assert that it succeeds, and return its stdout."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "FLASHPOS_BACKEND")
    }
    environment["PYTHONPATH"] = os.pathsep.join(
        str(ROOT / directory) for directory in ("kernels", "bindings", "bench", "tests/helpers")
    )
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, check=False)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]
    return process.stdout
