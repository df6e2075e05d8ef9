"""The command line of `flashpos extend`."""

import re
from dataclasses import astuple
from pathlib import Path
from typing import Annotated

import typer

from flashpos_bench.common import terminal
from flashpos_bench.common.devices import Device, DeviceOption
from flashpos_bench.extend.outputs import OutputPaths
from flashpos_bench.extend.settings import CPU_DEFAULTS, CPU_LONG_CONTEXT_DEFAULTS, GPU_DEFAULTS, LONG_CONTEXT_THRESHOLD

_SIGINT_EXIT_STATUS = 130


def _make_count_option(setting_name: str, help_text: str) -> typer.models.OptionInfo:
    """Return an option whose help shows the setting's default for each device."""
    cpu_default = getattr(CPU_DEFAULTS, setting_name)
    long_context_default = getattr(CPU_LONG_CONTEXT_DEFAULTS, setting_name)
    defaults = f"{getattr(GPU_DEFAULTS, setting_name)} on a GPU; on a CPU {cpu_default}"
    if long_context_default != cpu_default:
        defaults += f" or {long_context_default} past {LONG_CONTEXT_THRESHOLD} tokens"
    return typer.Option(help=help_text, show_default=defaults)


def run_extend_command(
    model: Annotated[str, typer.Argument(help="A model id on the Hugging Face Hub, or a directory.")],
    length: Annotated[int, typer.Option(help="The target context length, in tokens.")],
    more_text: Annotated[list[Path] | None, typer.Argument(help="The files after the first one of --text.")] = None,
    text: Annotated[
        list[Path] | None,
        typer.Option(help="UTF-8 files like your inputs.", show_default="Python's language reference and library"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            help="The results file. The other outputs go in the same directory.",
            show_default="extend-MODEL-LENGTH.json",
        ),
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="The search's time budget. It can end before --passes.")] = None,
    passes: Annotated[int | None, _make_count_option("passes", "The search's budget of forward passes.")] = None,
    windows: Annotated[
        int | None, _make_count_option("windows", "Held-out windows. The search uses half as many others.")
    ] = None,
    trials: Annotated[int | None, _make_count_option("trials", "Passkeys per length and depth.")] = None,
    seed: Annotated[int, typer.Option(help="The random seed of the search and the passkeys.")] = 0,
    trained: Annotated[int | None, typer.Option(help="The trained length. By default, the config's.")] = None,
    device: DeviceOption = Device.auto,
    dtype: Annotated[str, typer.Option(help="auto, float32, bfloat16 or float16.")] = "auto",
) -> None:
    """Evaluate context-extension schemes on a model, search for LongRoPE factors, and write the config fields."""
    # A shell expands `--text *.txt` to one option value and several positional arguments.
    if more_text and not text:
        raise ValueError(f"extend takes one model, got {more_text[0]} too: put --text before text files")
    model_name = re.sub(r"[^\w.-]", "-", Path(model).resolve().name)[:100]
    output_paths = OutputPaths.from_results_path(out or Path(f"extend-{model_name}-{length}.json"))
    from flashpos_bench.extend import report, run

    try:
        results = run.extend(
            model,
            length,
            text=[*(text or ()), *(more_text or ())],
            out=output_paths.results,
            seconds=seconds,
            passes=passes,
            windows=windows,
            trials=trials,
            seed=seed,
            trained=trained,
            device=device.value,
            dtype=dtype,
        )
    except KeyboardInterrupt:
        cache_path = output_paths.evaluation_cache
        cache_note = f" {cache_path} keeps the evaluations and the best fields so far." if cache_path.exists() else ""
        typer.echo(f"flashpos: interrupted.{cache_note} Run the same command to resume.", err=True)
        raise typer.Exit(_SIGINT_EXIT_STATUS) from None
    terminal.print_table(*report.build_summary_table(results))
    typer.echo(report.format_recommendation(results))
    typer.echo(f"\nWrote {', '.join(map(str, astuple(output_paths)))}")
