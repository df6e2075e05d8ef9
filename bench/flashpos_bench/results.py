"""The JSON results file of `flashpos bench`. Every later release must be able to read version 1."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from flashpos_bench.common import output_files

KIND = "benchmark"
VERSION = 1
FLASHPOS_NAME = "flashpos"  # The name of every flashpos implementation starts with this.
# Every other field of `Row` is a number or None.
_ROW_FIELD_TYPES = {"size": int, "figures": dict, "group": str, "contender": str, "status": str, "note": str}


@dataclass
class Row:
    """The measurements of one implementation on one benchmark case.

    Attributes:
        group: The name of the workload, such as "ALiBi forward".
        size: The sequence length in tokens.
        contender: The name of the implementation: flashpos, a baseline, or a lower bound on time.
        status: "ok", "missing", "out of memory", "wrong", "failed" or "out of time". Only "ok" has measurements.
        note: The reason for a status other than "ok".
        device_us: The time of a CUDA graph replay, in microseconds.
        wall_us: The time of an eager call, in microseconds.
        limit_us: The roofline time: the case's bytes and FLOPs at the measured peak rates, without tile pruning.
        peak_bytes: The peak memory allocated in addition to the inputs.
        error: The relative error, ‖output − reference‖ / ‖reference‖.
        figures: Other metrics by name, such as rates and counts.
    """

    group: str
    size: int
    contender: str
    status: str = "ok"
    note: str = ""
    device_us: float | None = None
    wall_us: float | None = None
    limit_us: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def time_us(self) -> float | None:
        """`device_us` if it was measured, and otherwise `wall_us`."""
        return self.wall_us if self.device_us is None else self.device_us


@dataclass
class Results:
    """One run of `flashpos bench`.

    Attributes:
        mode: "gpu" or "sweep", which hold GPU times, or "tiny", "counts" or "dry sweep", which do not.
        environment: The device name, the package versions and the commit.
        ceilings: The measured peak rates: "bytes_per_s" of a copy, and "flop_per_s" of a matmul.
        rows: One `Row` per implementation and case.
    """

    mode: str
    environment: dict[str, Any]
    ceilings: dict[str, float] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)


def save(path: Path, results: Results) -> None:
    """Write benchmark results as JSON, atomically.

    Args:
        path: The file to create or replace. Missing directories are created.
        results: The results to store.

    Raises:
        OSError: If `path` is not writable, or is not a regular file.
        ValueError: If a number is NaN or infinite.
    """
    output_files.write_versioned_json(path, KIND, VERSION, asdict(results))


def load(path: Path) -> Results:
    """Read the JSON file that `flashpos bench` wrote.

    Args:
        path: The results file, of format version 1.

    Returns:
        A `Results`, whose `rows` hold one `Row` per implementation and case. Times are in microseconds.

    Raises:
        OSError: If the file cannot be read.
        ValueError: If the file is not JSON, is larger than 32 MiB or nested deeper than 64 levels, has another kind or
            version, or has a field that is missing, unknown, of the wrong type or out of range.
    """
    content = output_files.read_versioned_json(path, KIND, VERSION)
    try:
        content["rows"] = [Row(**row) for row in content["rows"]]
        results = Results(**content)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} does not hold benchmark results of version {VERSION}: {error!r}") from error
    for name in ("environment", "ceilings"):
        if not isinstance(getattr(results, name), dict):
            raise ValueError(f"the {name} of {path} must be an object")
    for row in results.rows:
        for row_field in fields(Row):
            value = getattr(row, row_field.name)
            if not isinstance(value, _ROW_FIELD_TYPES.get(row_field.name, int | float | None)):
                raise ValueError(f"{path} has a row whose {row_field.name} is {value!r}")
    return results
