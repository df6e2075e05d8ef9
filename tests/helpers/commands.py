"""Runs the `flashpos` command in the test process, and captures its exit status and output."""

import contextlib
import io

import pytest

from flashpos_bench.cli import main


def run_cli(arguments):
    """Return (exit status, stdout, stderr)."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code, stdout.getvalue(), stderr.getvalue()


def get_cli_output(*arguments):
    """Assert that the command succeeds, and return its stdout."""
    status, stdout, stderr = run_cli(arguments)
    assert status == 0, stderr
    return stdout


def get_cli_error(*arguments):
    """Assert that the command exits with status 1 and prints only one line on stderr, and return that line."""
    status, stdout, stderr = run_cli(arguments)
    assert (status, stdout, len(stderr.splitlines())) == (1, "", 1), stdout + stderr
    return stderr
