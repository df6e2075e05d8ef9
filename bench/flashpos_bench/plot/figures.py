"""Creates, formats and saves matplotlib figures without pyplot, which keeps global state and probes for a display."""

import io
import math
import re
import warnings
from pathlib import Path
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, StrMethodFormatter

from flashpos_bench.common import output_files
from flashpos_bench.results import Results

# Keyword arguments of a matplotlib artist.
Style = dict[str, Any]

IMAGE_FORMATS = ("png", "svg", "pdf")
REFERENCE_LINE_STYLE: Style = {"color": "0.45", "linestyle": ":", "linewidth": 1.2}
# Control characters, and the surrogates that represent a file name's undecodable bytes.
_UNPRINTABLE_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\ud800-\udfff]")


def create_subplots(
    count: int, *, columns: int = 2, size: tuple[float, float] = (5.4, 3.9)
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its `count` subplots. `size` is the width and height of one subplot, in inches."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def escape_text(text: object) -> str:
    """Escape unprintable characters, and dollar signs, which matplotlib parses as mathtext delimiters."""
    printable_text = _UNPRINTABLE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))
    return printable_text.replace("$", r"\$")


def set_length_axis(axes: Axes, lengths: list[int]) -> None:
    """Make the x axis logarithmic, with a tick at each length."""
    axes.set_xscale("log", base=2)
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.xaxis.set_minor_locator(NullLocator())


def set_perplexity_axis(axes: Axes, low: float, high: float) -> None:
    """Make the y axis logarithmic, with tick labels in decimal notation."""
    axes.set(yscale="log", ylim=(low, high))
    tick_multiples: tuple[int, ...] = (1,)
    if high / low < 100:
        tick_multiples = (1, 2, 3, 5, 7)
    elif high / low < 10_000:
        tick_multiples = (1, 3)
    axes.yaxis.set(
        major_locator=LogLocator(subs=tick_multiples),
        major_formatter=StrMethodFormatter("{x:g}"),
        minor_formatter=NullFormatter(),
    )


def set_speedup_axis(
    axes: Axes, axis_name: Literal["x", "y"], low: float, high: float, max_tick: float = math.inf
) -> None:
    """Make an axis logarithmic, with a tick at each power of 2 up to `max_tick`."""
    axes.set(**{f"{axis_name}scale": "log", f"{axis_name}lim": (low, high)})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    exponents = range(math.ceil(math.log2(low)), math.floor(math.log2(min(high, max_tick))) + 1)
    labels = [f"{2.0**exponent:g}×" if exponent >= -2 else f"1/{2**-exponent}×" for exponent in exponents]
    axis.set_ticks([2.0**exponent for exponent in exponents], labels)
    axis.set_minor_locator(NullLocator())


def format_length(length: int) -> str:
    """Abbreviate a multiple of 1,024, such as 4096 to "4k"."""
    return f"{length // 1024}k" if length and length % 1024 == 0 else f"{length:,}"


def format_provenance(results: Results) -> str:
    """Return the device and the commit for a title, because an image is often shared without its results file."""
    text = str(results.environment.get("device"))
    if commit := results.environment.get("commit"):
        text += f", commit {commit}"
    if results.mode not in ("gpu", "sweep"):
        text += f"\n({results.mode} run: not GPU times)"
    return escape_text(text)


def validate_image_path(path: Path) -> None:
    if path.suffix[1:].lower() not in IMAGE_FORMATS:
        raise ValueError(f"the image path must end in .{' or .'.join(IMAGE_FORMATS)}, got {path}")
    output_files.validate_writable(path)


def save_figure(figure: Figure, path: Path) -> None:
    validate_image_path(path)
    buffer = io.BytesIO()
    # A title can name a file in any script. An SVG keeps it as text, and other formats draw a placeholder glyph.
    with warnings.catch_warnings(), matplotlib.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure.savefig(buffer, format=path.suffix[1:], dpi=90)
    output_files.write_bytes_atomically(path, buffer.getvalue())
