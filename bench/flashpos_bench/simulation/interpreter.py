"""Enables Triton's interpreter, and speeds it up, for `flashpos check`, the work counts and the tests."""

import dataclasses
import os
import sys


def use_interpreter() -> None:
    """Make this process interpret its kernels. Call it before anything imports Triton."""
    if "triton" in sys.modules and not os.environ.get("TRITON_INTERPRET"):
        raise RuntimeError("Triton was imported without TRITON_INTERPRET=1: call use_interpreter() in a new process")
    os.environ["TRITON_INTERPRET"] = "1"
    import numpy as np

    from flashpos_kernels.runtime.triton_private import IS_TESTED, patch_interpreter

    patch_interpreter()
    # Infinities and NaN raise no warning on a GPU.
    np.seterr(all="ignore")
    if IS_TESTED:
        _speed_up_interpreter()


def _speed_up_interpreter() -> None:
    from triton.runtime.interpreter import GridExecutor, InterpretedFunction, interpreter_builder

    # Triton checks each integer operation for overflow, and discards the result outside its debug mode.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
    run_grid, call_function = GridExecutor.__call__, InterpretedFunction.__call__
    if run_grid.__module__ == __name__:
        return
    # Holds True once the language is patched for Triton's own functions in this launch, and False once it is for ours.
    patched_scopes: set[bool] = set()

    def reset_and_run_grid(executor: GridExecutor, *arguments: object, **options: object) -> object:
        patched_scopes.clear()
        return run_grid(executor, *arguments, **options)

    def call_without_repatching(function: InterpretedFunction, *arguments: object, **options: object) -> object:
        """Patch `triton.language` once for each launch. Triton does so on every call, which dominates its time."""
        is_built_in = function.fn.__module__.startswith("triton.")
        if is_built_in in patched_scopes:
            return function.rewrite()(*arguments, **options)
        patched_scopes.add(is_built_in)
        return call_function(function, *arguments, **options)

    GridExecutor.__call__ = reset_and_run_grid
    InterpretedFunction.__call__ = call_without_repatching
