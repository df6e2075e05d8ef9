"""Formats the results of an extrapolation experiment as a table and as a figure."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich.table import Column, Table

from flashpos_bench.plot.figures import (
    REFERENCE_LINE_STYLE,
    create_subplots,
    escape_text,
    set_length_axis,
    set_perplexity_axis,
)

KIND, VERSION = "extrapolation", 1
# The content of a results file. Its "experiment" key, "text" or "copy", determines the other keys.
ExperimentResults = dict[str, Any]
_STAGE_LABELS = {"as_trained": "as trained", "fine_tuned": "fine-tuned"}
_COPY_TASK_LABELS = {"one_string": "one string", "short_strings": "short strings"}


def _build_model_table(title: str, headings: list[str], cells_by_model: dict[str, list[str]]) -> Table:
    table = Table("model", *(Column(heading, justify="right") for heading in headings), title=title)
    for name, cells in cells_by_model.items():
        table.add_row(name, *cells)
    return table


def _build_text_table(results: ExperimentResults) -> Table:
    title = f"Perplexity per byte (bigram baseline: {results['bigram_perplexity']:.2f})"
    columns = [(stage, length_key) for stage in _STAGE_LABELS for length_key in ("trained_length", "target_length")]
    headings = [f"{_STAGE_LABELS[stage]}\nat {results['settings'][length_key]:,}" for stage, length_key in columns]
    cells_by_model = {
        name: [f"{by_stage[stage][f'at_{length_key}']:.2f}" for stage, length_key in columns]
        for name, by_stage in results["models"].items()
    }
    return _build_model_table(title, headings, cells_by_model)


def _build_copy_table(results: ExperimentResults) -> Table:
    headings = [f"{length:,}" for length in results["lengths"]]
    cells_by_model = {
        f"{name}, {task_label}": [f"{accuracy:.1%}" for accuracy in by_task[task]]
        for task, task_label in _COPY_TASK_LABELS.items()
        for name, by_task in results["models"].items()
    }
    return _build_model_table("Copy accuracy, by sequence length", headings, cells_by_model)


def _format_model_label(name: str, results: ExperimentResults) -> str:
    return escape_text(f"{name} (did not learn)" if name in results["did_not_learn"] else name)


def _plot_text_results(results: ExperimentResults) -> Figure:
    settings = results["settings"]
    trained_length, target_length = settings["trained_length"], settings["target_length"]
    figure, (pretrained_axes, fine_tuned_axes) = create_subplots(2)
    fine_tuned_axes.sharey(pretrained_axes)
    for axes, stage in zip((pretrained_axes, fine_tuned_axes), _STAGE_LABELS, strict=True):
        for name, by_stage in results["models"].items():
            perplexities = by_stage[stage]["by_position"]
            bin_centers = (np.arange(len(perplexities)) + 0.5) * target_length / len(perplexities)
            axes.plot(bin_centers, perplexities, marker=".", label=_format_model_label(name, results))
        axes.axvline(trained_length, **REFERENCE_LINE_STYLE, label="trained length")
        axes.axhline(results["bigram_perplexity"], color="0.45", linestyle="--", linewidth=1.2, label="bigram baseline")
        axes.set(xlabel="position in the window", xlim=(0, target_length), yscale="log")
    pretrained_axes.set(title=f"Trained at {trained_length:,}", ylabel="perplexity per byte")
    fine_tuned_axes.set_title(f"After {settings['fine_tune_steps']} more steps at {target_length:,}")
    set_perplexity_axis(pretrained_axes, *pretrained_axes.get_ylim())
    figure.legend(handles=pretrained_axes.lines, loc="outside right center")
    figure.suptitle(escape_text(f"A language model on {results['text']}"))
    return figure


def _plot_copy_results(results: ExperimentResults) -> Figure:
    figure, (one_string_axes, short_strings_axes) = create_subplots(2)
    for axes, task in zip((one_string_axes, short_strings_axes), _COPY_TASK_LABELS, strict=True):
        for name, by_task in results["models"].items():
            axes.plot(results["lengths"], by_task[task], marker="o", label=_format_model_label(name, results))
        set_length_axis(axes, results["lengths"])
        axes.set(xlabel="sequence length", ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    one_string_axes.set(title="One string and its copy: the distance grows", ylabel="copy accuracy")
    short_strings_axes.set_title(f"Strings of {results['short_string']}, each copied: only the length grows")
    short_strings_axes.legend(loc="lower left")
    figure.suptitle(f"Copying, trained at length {results['settings']['trained_length']:,}")
    return figure


def build_table(results: ExperimentResults) -> Table:
    return {"text": _build_text_table, "copy": _build_copy_table}[results["experiment"]](results)


def plot_results(results: ExperimentResults) -> Figure:
    return {"text": _plot_text_results, "copy": _plot_copy_results}[results["experiment"]](results)
