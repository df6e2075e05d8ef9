"""The output files of a run. Every later release must be able to read version 1 of the results file."""

import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from flashpos_bench.common import output_files
from flashpos_bench.extend import evaluation_cache
from flashpos_bench.extend.result_types import ExtendResults

KIND, VERSION = "extension", 1


@dataclass(frozen=True)
class OutputPaths:
    results: Path
    table: Path
    chart: Path
    fields: Path
    evaluation_cache: Path

    @staticmethod
    def from_results_path(path: Path) -> "OutputPaths":
        output_files.validate_json_suffix(path)
        return OutputPaths(path, *map(path.with_suffix, (".table.md", ".png", ".fields.json", ".search.json")))

    def validate_writable(self, model_directory: Path, text_paths: Sequence[Path]) -> None:
        """Raise before any work is done if a write would fail, or would overwrite an input or an unrelated file."""
        import flashpos_bench.extend.chart  # noqa: F401 (raises ImportError now if matplotlib is missing)

        for path in astuple(self):
            if model_directory.resolve() in (path.parent.resolve(), path.resolve().parent):
                raise ValueError(f"{path} is in the model's directory, which is never modified: choose another --out")
            for input_path in (*text_paths, *model_directory.iterdir()):
                output_files.validate_distinct_paths(input_path, path)
        json_formats = {
            self.results: (KIND, VERSION),
            self.evaluation_cache: (evaluation_cache.KIND, evaluation_cache.VERSION),
        }
        output_files.validate_overwritable(json_formats, (self.table, self.chart, self.fields))

    def write_results(self, results: ExtendResults) -> None:
        from flashpos_bench.extend import chart, report
        from flashpos_bench.plot import figures

        output_files.write_versioned_json(self.results, KIND, VERSION, results)
        output_files.write_bytes_atomically(self.fields, f"{json.dumps(results['fields'], indent=2)}\n".encode())
        markdown = report.format_markdown(results)
        output_files.write_bytes_atomically(self.table, markdown.encode(errors="backslashreplace"))
        figures.save_figure(chart.plot_results(results), self.chart)
