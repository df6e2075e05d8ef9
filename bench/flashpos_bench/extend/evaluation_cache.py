"""An on-disk cache of the result of every forward pass. Every later release must be able to read version 1.

A run is determined by its seed and by these results, so it resumes by restarting and hitting the cache.
"""

import hashlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from flashpos_bench.common import output_files
from flashpos_bench.extend.result_types import ConfigFields

KIND, VERSION = "extension search", 1
_SAVE_INTERVAL_SECONDS = 2


class EvaluationResult(NamedTuple):
    values: list[float]
    seconds: float


class EvaluationCache:
    """Loads `path` if it exists. With `path=None`, results are cached only in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._last_save_time = -math.inf
        self.results: dict[str, EvaluationResult] = {}
        self.best_fields: ConfigFields | None = None  # For a user who opens the file after an interruption.
        if path and path.exists():
            self._load_file(path)

    def _load_file(self, path: Path) -> None:
        content = output_files.read_versioned_json(path, KIND, VERSION)
        self.best_fields = content.get("best_fields")
        try:
            for key, (values, seconds) in content["passes"].items():
                self.results[key] = EvaluationResult(list(map(float, values)), float(seconds))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is corrupt: delete it to restart the run") from error

    def get_or_compute(self, inputs: object, compute_result: Callable[[], EvaluationResult]) -> EvaluationResult:
        """Return the result for `inputs`, a JSON value of everything that it depends on. Only their hash is stored."""
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:24]
        if key not in self.results:
            self.results[key] = compute_result()
            if time.monotonic() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
                self.save_file()
        return self.results[key]

    def save_best_fields(self, fields: ConfigFields) -> None:
        self.best_fields = fields
        self.save_file()

    def save_file(self) -> None:
        if self._path and self.results:
            content = {"best_fields": self.best_fields, "passes": self.results}
            output_files.write_versioned_json(self._path, KIND, VERSION, content)
        self._last_save_time = time.monotonic()
