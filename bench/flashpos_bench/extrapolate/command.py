"""The command line of the two length-extrapolation experiments: language modeling and copying."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich
import typer
from rich.console import Console
from rich.progress import Progress

from flashpos_bench.common import devices, output_files, texts
from flashpos_bench.common.devices import Device, DeviceOption
from flashpos_bench.common.lengths import validate_target_length

if TYPE_CHECKING:
    from flashpos_bench.extrapolate.copying import CopySettings
    from flashpos_bench.extrapolate.language import LanguageSettings

_MAX_TARGET_LENGTH = 2**20
_MAX_STEPS = 10**9

app = typer.Typer(no_args_is_help=True, help="Train small models at one length, and evaluate them at longer ones.")

OutputOption = Annotated[
    Path, typer.Option("--out", "-o", help="The JSON file. The figure has the same name, as .png.")
]
SeedOption = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The seed of the initial weights and the data.")]
QuickOption = Annotated[bool, typer.Option("--quick", help="Train tiny models for a few seconds, as a smoke test.")]
TrainedOption = Annotated[int | None, typer.Option(min=16, help="The training sequence length.")]
TargetOption = Annotated[int | None, typer.Option(help="The maximum evaluation sequence length.")]
StepsOption = Annotated[int | None, typer.Option(min=1, help="Training steps per model.")]


def _resolve_settings[Settings: (CopySettings, LanguageSettings)](
    defaults: Settings, trained_length: int | None, target_length: int | None, steps: int | None
) -> Settings:
    """Return `defaults` with the options that were given, after validating them."""
    settings = dataclasses.replace(
        defaults,
        trained_length=defaults.trained_length if trained_length is None else trained_length,
        target_length=defaults.target_length if target_length is None else target_length,
        steps=defaults.steps if steps is None else steps,
    )
    validate_target_length(settings.trained_length, settings.target_length)
    if settings.target_length > _MAX_TARGET_LENGTH:
        raise ValueError(f"the target length must be at most {_MAX_TARGET_LENGTH:,}, got {settings.target_length:,}")
    if settings.steps > _MAX_STEPS:
        raise ValueError(f"--steps must be at most {_MAX_STEPS:,}, got {settings.steps:,}")
    return settings


def _run_and_report[Settings: (CopySettings, LanguageSettings)](
    run_experiment: Callable[[Settings, int, str, Progress], Mapping[str, object]],
    metadata: Mapping[str, str],
    settings: Settings,
    seed: int,
    device: Device,
    output_path: Path,
) -> None:
    import torch

    from flashpos_bench.extrapolate import report
    from flashpos_bench.plot import figures

    output_files.validate_json_suffix(output_path)
    image_path = output_path.with_suffix(".png")
    output_files.validate_overwritable({output_path: (report.KIND, report.VERSION)}, [image_path])
    device_type = devices.resolve_device(device)

    environment = output_files.collect_environment(device_type) | {"threads": torch.get_num_threads()}
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    with Progress(console=Console(stderr=True), refresh_per_second=2) as progress:
        metrics = run_experiment(settings, seed, device_type, progress)
    results: report.ExperimentResults = {
        **metadata,
        "seed": seed,
        "settings": dataclasses.asdict(settings),
        "environment": environment,
        "cost": {
            "wall_seconds": round(time.perf_counter() - wall_start, 1),
            "cpu_seconds": round(time.process_time() - cpu_start, 1),
            "peak_host_mib": output_files.get_peak_host_mib(),
        },
        **metrics,
    }
    output_files.write_versioned_json(output_path, report.KIND, report.VERSION, results)
    figures.save_figure(report.plot_results(results), image_path)
    rich.print(report.build_table(results))
    for name in results["did_not_learn"]:
        typer.echo(f"{name} did not learn at the trained length: its metrics say nothing about extrapolation.")
    typer.echo(f"Wrote {output_path} and {image_path}")


@app.command("text")
def run_text_command(
    file: Annotated[Path | None, typer.Argument(help="UTF-8 text. By default, Python's language reference.")] = None,
    out: OutputOption = Path("extrapolate-text.json"),
    seed: SeedOption = 0,
    quick: QuickOption = False,
    trained: TrainedOption = None,
    target: TargetOption = None,
    steps: StepsOption = None,
    device: DeviceOption = Device.auto,
) -> None:
    """Train a language model at 256 and evaluate it at 1,024: RoPE with each scaling, sinusoidal and ALiBi."""
    from flashpos_bench.extrapolate import language, text

    defaults = language.QUICK_SETTINGS if quick else language.LanguageSettings()
    settings = _resolve_settings(defaults, trained, target, steps)
    if file is None:
        content, text_name = texts.load_python_reference(), "Python's language reference"
    else:
        output_files.validate_distinct_paths(file, out)
        output_files.validate_distinct_paths(file, out.with_suffix(".png"))
        content, text_name = texts.read_text_file(file), file.name
    train_data, held_out_data = text.split_text(content, text_name, settings.target_length)
    run_experiment = functools.partial(language.run_experiment, train_data, held_out_data)
    _run_and_report(run_experiment, {"experiment": "text", "text": text_name}, settings, seed, device, out)


@app.command("copy")
def run_copy_command(
    out: OutputOption = Path("extrapolate-copy.json"),
    seed: SeedOption = 0,
    quick: QuickOption = False,
    trained: TrainedOption = None,
    target: TargetOption = None,
    steps: StepsOption = None,
    device: DeviceOption = Device.auto,
) -> None:
    """Train a 4-layer transformer to copy strings at 512 and evaluate it up to 2,048: RoPE, ALiBi and both."""
    from flashpos_bench.extrapolate import copying

    defaults = copying.QUICK_SETTINGS if quick else copying.CopySettings()
    settings = _resolve_settings(defaults, trained, target, steps)
    _run_and_report(copying.run_experiment, {"experiment": "copy"}, settings, seed, device, out)
