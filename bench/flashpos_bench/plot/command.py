"""The command line of `flashpos plot`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from flashpos_bench.common import output_files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

app = typer.Typer(no_args_is_help=True, help="Plot a position encoding, or saved results.")

OutputOption = Annotated[Path, typer.Option("--out", "-o", help="The image to write: .png, .svg or .pdf.")]
LengthOption = Annotated[int, typer.Option(min=1)]


@contextlib.contextmanager
def _open_image_writer(image_path: Path) -> Iterator[Callable[["Figure"], None]]:
    """Validate `image_path` before any work is done, and yield a function that saves a figure to it."""
    from flashpos_bench.plot import figures

    figures.validate_image_path(image_path)
    yield lambda figure: figures.save_figure(figure, image_path)
    typer.echo(f"Wrote {image_path}")


@app.command("sinusoidal")
def run_sinusoidal_command(
    length: LengthOption = 512, dim: int = 128, base: float = 10_000.0, out: OutputOption = Path("sinusoidal.png")
) -> None:
    """Plot the sinusoidal table as a heat map."""
    with _open_image_writer(out) as save_figure:
        from flashpos_bench.plot.sinusoidal import plot_heat_map

        save_figure(plot_heat_map(length, dim, base))


@app.command("rope")
def run_rope_command(
    head_dim: int = 128,
    base: float = 10_000.0,
    trained: int = 4096,
    target: int = 32_768,
    out: OutputOption = Path("rope.png"),
) -> None:
    """Plot RoPE's wavelengths and its attention score against distance, for each scaling."""
    with _open_image_writer(out) as save_figure:
        from flashpos_bench.plot.rope import plot_scalings

        save_figure(plot_scalings(head_dim, base, trained, target))


@app.command("alibi")
def run_alibi_command(
    heads: int = 8,
    length: LengthOption = 4096,
    head_dim: Annotated[int, typer.Option(min=1)] = 128,
    max_bias: float = 8.0,
    out: OutputOption = Path("alibi.png"),
) -> None:
    """Plot each head's ALiBi bias, and the tiles that tile pruning skips."""
    with _open_image_writer(out) as save_figure:
        import flashpos as fp
        from flashpos_bench.plot.alibi import plot_bias

        slopes = fp.alibi_slopes(heads, max_bias=max_bias)
        save_figure(plot_bias(slopes, length, head_dim, None, f"ALiBi with {heads} heads, at length {length:,}"))


@app.command("model")
def run_model_command(
    config: Annotated[Path, typer.Argument(help="A model's config.json, or its directory.")],
    length: Annotated[int | None, typer.Option(min=1, help="By default, the config's; for ALiBi, up to 4,096.")] = None,
    pairing: Annotated[str | None, typer.Option(help="half or interleaved, for an unknown model family.")] = None,
    out: OutputOption = Path("model.png"),
) -> None:
    """Plot a model's position encoding, from its config."""
    with _open_image_writer(out) as save_figure:
        from flashpos_bench.common.model_scheme import read_model_scheme
        from flashpos_bench.plot.model import plot_model_scheme

        path = config.resolve()
        model_name = path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
        save_figure(plot_model_scheme(read_model_scheme(config, pairing), length, model_name))


@app.command("bench")
def run_bench_command(
    file: Annotated[Path, typer.Argument(help="JSON from `flashpos bench`.")],
    group: Annotated[str, typer.Option(help="Plot only the groups whose names contain this.")] = "",
    headlines: Annotated[bool, typer.Option("--headlines", help="Plot only the main cases, one bar each.")] = False,
    eager: Annotated[bool, typer.Option("--eager", help="Compare eager times instead of device times.")] = False,
    out: OutputOption = Path("bench.png"),
) -> None:
    """Plot saved benchmark results, against the baselines and the roofline."""
    with _open_image_writer(out) as save_figure:
        from flashpos_bench.plot.benchmark import plot_results
        from flashpos_bench.plot.headlines import plot_headlines
        from flashpos_bench.results import load

        if headlines and group:
            raise ValueError("--headlines selects its own cases, so it cannot be combined with --group")
        results = load(file)
        save_figure(plot_headlines(results, eager) if headlines else plot_results(results, group, eager))


def _plot_saved_results[Results](
    path: Path, kind: str, version: int, plot_results: Callable[[Results], "Figure"]
) -> "Figure":
    results = cast(Results, output_files.read_versioned_json(path, kind, version))
    try:
        return plot_results(results)
    except (LookupError, AttributeError, StopIteration) as error:
        raise ValueError(f"{path} holds incomplete results: {error!r}") from error


@app.command("extrapolation")
def run_extrapolation_command(
    file: Annotated[Path, typer.Argument(help="JSON from `flashpos extrapolate`.")],
    out: OutputOption = Path("extrapolation.png"),
) -> None:
    """Plot the saved results of `flashpos extrapolate`."""
    with _open_image_writer(out) as save_figure:
        from flashpos_bench.extrapolate import report

        save_figure(_plot_saved_results(file, report.KIND, report.VERSION, report.plot_results))


@app.command("extension")
def run_extension_command(
    file: Annotated[Path, typer.Argument(help="JSON from `flashpos extend`.")],
    out: OutputOption = Path("extension.png"),
) -> None:
    """Plot the saved results of `flashpos extend`."""
    with _open_image_writer(out) as save_figure:
        from flashpos_bench.extend import chart, outputs

        save_figure(_plot_saved_results(file, outputs.KIND, outputs.VERSION, chart.plot_results))
