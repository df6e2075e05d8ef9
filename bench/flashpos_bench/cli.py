"""The `flashpos` command: registers the subcommands and turns user errors into one-line messages.

This module and those that define subcommands import torch, triton, flashpos and matplotlib only inside a command:
`flashpos check` has to set TRITON_INTERPRET before Triton loads, and `--help` should respond immediately.
"""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from flashpos_bench.benchmark.command import run_bench_command
from flashpos_bench.check.command import run_check_command
from flashpos_bench.extend.command import run_extend_command
from flashpos_bench.extrapolate.command import app as extrapolate_app
from flashpos_bench.pick.command import run_pick_command
from flashpos_bench.plot.command import app as plot_app
from flashpos_bench.tune.command import run_tune_command
from flashpos_kernels.runtime import tile_table_io
from flashpos_kernels.runtime.error_messages import shorten_message

_EXTRA_BY_PACKAGE = {"matplotlib": "plot", "transformers": "hf", "liger_kernel": "peers"}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("check")(run_check_command)
app.command("bench")(run_bench_command)
app.command("tune")(run_tune_command)
app.add_typer(plot_app, name="plot")
app.command("pick")(run_pick_command)
app.command("extend")(run_extend_command)
app.add_typer(extrapolate_app, name="extrapolate")


@app.callback(help="Check, benchmark, tune, plot, select and evaluate position encodings.")
def validate_user_tile_table(context: typer.Context) -> None:
    # check and bench catch kernel errors per case, so an invalid tile table would show as a failure of every case.
    if context.invoked_subcommand in ("check", "bench") and (table_path := tile_table_io.find_user_table()):
        tile_table_io.read_table(table_path)


def _exit_with_error(message: str) -> NoReturn:
    single_line = " ".join(shorten_message(message).splitlines())
    typer.echo(f"flashpos: {single_line}", err=True)
    sys.exit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit. An error that the user can fix prints one line on stderr, with exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr: a file name can hold bytes or characters that the stream's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(args=arguments, prog_name="flashpos")
    except (ValueError, TypeError, OSError) as error:
        _exit_with_error(str(error))
    except ArithmeticError as error:
        _exit_with_error(f"a number in the input is too large or too small: {type(error).__name__}: {error}")
    except ImportError as error:
        # flashpos.hf raises its own ImportError, whose __cause__ names the missing module.
        module_name = getattr(error.__cause__, "name", error.name) or ""
        package = module_name.partition(".")[0]
        if package not in _EXTRA_BY_PACKAGE:
            raise
        _exit_with_error(f"this command needs {package}: pip install 'flashpos[{_EXTRA_BY_PACKAGE[package]}]'")
