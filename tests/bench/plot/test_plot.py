"""`flashpos plot`: the plotted data equals the library's values, and invalid input is rejected."""

import io
import json
import math
import os
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from matplotlib.image import imread

import flashpos as fp
from commands import get_cli_error, get_cli_output
from flashpos_bench import results
from flashpos_bench.cli import main
from flashpos_bench.common.model_scheme import read_model_scheme
from flashpos_bench.plot import alibi, benchmark, figures, headlines, rope, sinusoidal
from flashpos_bench.plot.model import plot_model_scheme
from flashpos_bench.results import Results, Row
from support import ROOT

H100_RESULTS_PATH = ROOT / "bench" / "results" / "bench-h100-f058b6e.json"
GEMMA_CONFIG = {
    "model_type": "gemma3_text",
    "max_position_embeddings": 8192,
    "rope_theta": 1e6,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
# Unless it is escaped, this name is invalid mathtext and makes matplotlib raise.
BASELINE_NAME = r"baseline $\nonsense$"
SYNTHETIC_RESULTS = Results(
    "tiny",
    {"device": "a device"},
    rows=[
        Row("prefill", 2048, "flashpos", device_us=30, wall_us=99, limit_us=20, figures={"batch": 4}),
        Row("prefill", 1024, "flashpos", device_us=10, wall_us=100, limit_us=5, figures={"batch": 8}),
        Row("prefill", 1024, BASELINE_NAME, device_us=40, wall_us=50),
        Row("prefill", 1024, "bound: less work", device_us=20, wall_us=20),
        Row("prefill", 2048, BASELINE_NAME, "out of memory"),
        Row("decode", 4096, "flashpos", device_us=7, limit_us=6),
        Row("decode", 4096, BASELINE_NAME, "missing"),
        Row("counted", 1024, "flashpos", figures={"tiles": 3}),
        Row("counted", 2048, "flashpos", figures={"tiles": 5}),
        Row("late", 1024, "flashpos", "out of time"),
    ],
)


def get_y_values_by_label(axes):
    return {line.get_label(): line.get_xydata()[:, 1] for line in axes.lines}


def test_heat_map_equals_the_sinusoidal_table():
    actual = sinusoidal.plot_heat_map(40, 12, 100.0).axes[0].images[0].get_array()
    np.testing.assert_allclose(actual, fp.reference.sinusoidal(40, 12, base=100.0), atol=1e-6)


def test_wavelengths_match_each_scaling():
    wavelengths = get_y_values_by_label(rope.plot_scalings(32, 1e4, 256, 1024).axes[0])
    unscaled = math.tau * 1e4 ** (np.arange(16) / 16)
    np.testing.assert_allclose(wavelengths["plain"], unscaled)
    np.testing.assert_allclose(wavelengths["linear"], 4 * unscaled)
    for name, last_pair_factor in {"NTK-aware": 4, "dynamic NTK, at the target": 13, "YaRN": 4, "Llama 3": 4}.items():
        np.testing.assert_allclose((wavelengths[name] / unscaled)[[0, -1]], [1, last_pair_factor])


def test_score_is_the_mean_cosine_times_the_squared_amplitude():
    yarn_rope = fp.Rope(32, pairing="half", scaling=fp.YaRN(4, 256))
    distances = torch.tensor([0, 1, 700])
    expected = (distances[:, None] * yarn_rope.frequencies()).cos().mean(-1) * yarn_rope.amplitude**2
    torch.testing.assert_close(rope.compute_scores(yarn_rope, distances), expected.float())


def test_model_plot_shows_the_rope_of_each_layer_type():
    wavelengths = get_y_values_by_label(plot_model_scheme(read_model_scheme(GEMMA_CONFIG), None, "gemma").axes[0])
    for label, layer_type in [
        ("sliding_attention: base 10,000", "sliding_attention"),
        ("full_attention: with Linear, as in the model", "full_attention"),
    ]:
        expected = math.tau / fp.hf.rope_from_config(GEMMA_CONFIG, layer_type=layer_type).frequencies()
        np.testing.assert_allclose(wavelengths[label], expected)


def test_alibi_model_plot_shows_the_bias_and_the_pruned_tiles():
    config = {"model_type": "mpt", "d_model": 32, "n_heads": 2, "max_seq_len": 2048}
    large_slope_axes, small_slope_axes, _colorbar = plot_model_scheme(read_model_scheme(config), None, "mpt").axes
    for axes, slope in ((large_slope_axes, 2**-4), (small_slope_axes, 2**-8)):
        bias = axes.images[0].get_array()
        assert (bias[-1, 0], bias[-1, -1], bias[0, -1]) == (-slope * 2047, 0, np.ma.masked)
    pruned_tiles = [path.get_extents() for path in large_slope_axes.collections[0].get_paths()]
    assert pruned_tiles and min(tile.ymin - tile.xmax for tile in pruned_tiles) > 24 * math.log(2) / 2**-4 - 64
    assert large_slope_axes.texts[0].get_text().startswith(f"{len(pruned_tiles)} of ")
    assert not small_slope_axes.collections[0].get_paths()


def test_heads_are_subsampled_in_order_of_decreasing_slope():
    assert alibi.select_heads(fp.alibi_slopes(12)) == [8, 9, 1, 2, 11, 4, 5, 7]


def test_benchmark_plot_shows_speedups_failures_and_the_roofline():
    figure = benchmark.plot_results(SYNTHETIC_RESULTS)
    prefill_axes, decode_axes, counted_axes = figure.axes

    flashpos_line, baseline_line, lower_bound_line, roofline, _unit_speedup_line = prefill_axes.lines
    speedups = [line.get_ydata()[0] for line in (flashpos_line, baseline_line, lower_bound_line, roofline)]
    assert speedups == [4, 1, 2, 8] and math.isnan(flashpos_line.get_ydata()[1])
    assert baseline_line.get_label().endswith("(out of memory at 2k)")
    assert lower_bound_line.get_linestyle() != baseline_line.get_linestyle()
    assert [tick.get_text() for tick in prefill_axes.get_xticklabels()] == ["1k\nbatch 8\n10 µs", "2k\nbatch 4\n30 µs"]

    assert [bar.get_width() for bar in decode_axes.patches] == [7, 0] and decode_axes.lines[0].get_xdata()[0] == 6
    assert decode_axes.get_yticklabels()[1].get_text().endswith("(not available)")

    assert (counted_axes.get_ylabel(), get_y_values_by_label(counted_axes)["flashpos"].tolist()) == ("tiles", [3, 5])
    assert "not GPU times" in figure.get_suptitle() and "late (not run)" in figure.get_supxlabel()


def test_benchmark_plot_can_compare_eager_times():
    (prefill_axes,) = benchmark.plot_results(SYNTHETIC_RESULTS, "prefill", eager=True).axes
    assert prefill_axes.lines[0].get_ydata()[0] == 0.5 and "eager time" in prefill_axes.get_xlabel()


def test_headlines_show_speedups_and_slowdowns_on_one_scale():
    figure = headlines.plot_headlines(results.load(H100_RESULTS_PATH))
    bars_by_label = {
        label.get_text(): (round(bar.get_x() + bar.get_width(), 2), annotation.get_text())
        for axes in figure.axes
        for label, bar, annotation in zip(axes.get_yticklabels(), axes.patches, axes.texts, strict=True)
    }
    assert bars_by_label["ALiBi forward, 16k"] == (3.6, "3.60× cuDNN front end")
    assert bars_by_label["RoPE, 1 token, eager"] == (0.54, "0.54× FlashInfer")
    case_count = sum(len(lengths) for cases in headlines._HEADLINE_CASES.values() for _, lengths, _ in cases)
    assert len(bars_by_label) == case_count
    assert len({axes.get_xlim() for axes in figure.axes}) == 1 and "f058b6e" in figure.get_suptitle()


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    """Change to a temporary directory that holds valid and invalid input files, and an existing output."""
    monkeypatch.chdir(tmp_path)
    results.save(tmp_path / "results.json", SYNTHETIC_RESULTS)
    for name, content in {
        "$_$.json": GEMMA_CONFIG,
        "future.json": {"kind": results.KIND, "version": 99},
        "partial.json": {"kind": "extrapolation", "version": 1},
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "existing.png").write_text("original")
    return tmp_path


@pytest.mark.parametrize("arguments", ["sinusoidal", "rope", "model $_$.json", "bench results.json --group e"])
def test_subcommand_writes_an_image(working_directory, arguments):
    get_cli_output("plot", *arguments.split(), "-o", "new/image.png")
    assert imread(working_directory / "new/image.png").std() > 0.05


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("rope --trained 512 --target 256", "at least the trained length"),
        ("alibi --heads 0", "num_heads"),
        ("alibi --length 1000000", "length must be from 1"),
        ("sinusoidal --length 10000000", "length × dim"),
        ("model existing.png", "not JSON"),
        ("bench future.json", "version 99"),
        ("bench existing.png", "not JSON"),
        ("bench absent.json", "absent.json"),
        ("bench results.json --group none", "'prefill', 'decode'"),
        ("bench results.json --group late", "no measurements to plot in late"),
        ("bench results.json --headlines", "none of the headline cases"),
        ("bench results.json --headlines --group e", "cannot be combined with --group"),
        ("extrapolation results.json", "kind 'benchmark'"),
        ("extrapolation partial.json", "incomplete results"),
    ],
)
def test_invalid_input_is_rejected_without_overwriting(working_directory, arguments, expected_message):
    assert expected_message in get_cli_error("plot", *arguments.split(), "-o", "existing.png")
    assert (working_directory / "existing.png").read_text() == "original"


def test_image_never_overwrites_a_results_file(working_directory):
    assert "must end in .png" in get_cli_error("plot", "bench", "results.json", "-o", "results.json")
    assert results.load(working_directory / "results.json") == SYNTHETIC_RESULTS


def test_missing_matplotlib_error_names_the_extra(working_directory, monkeypatch):
    monkeypatch.delitem(sys.modules, figures.__name__)
    monkeypatch.delattr("flashpos_bench.plot.figures")
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "flashpos[plot]" in get_cli_error("plot", "rope")


@pytest.mark.parametrize(
    ("file_stem", "expected_title"), [("模型", "模型"), (os.fsdecode(b"caf\xe9\x01"), r"caf\udce9\x01")]
)
def test_non_ascii_file_name_is_plotted_and_printed_without_a_warning(
    tmp_path, monkeypatch, recwarn, file_stem, expected_title
):
    config_path = tmp_path / f"{file_stem}.json"
    config_path.write_text('{"model_type": "llama"}')
    image_path = config_path.with_suffix(".svg")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding="utf-8"))
    with pytest.raises(SystemExit, match="0"):
        main(["plot", "model", str(config_path), "-o", str(image_path)])
    assert f"{expected_title}: RoPE" in ElementTree.parse(image_path).getroot().itertext()
    assert not [warning for warning in recwarn if "font" in str(warning.message)]
