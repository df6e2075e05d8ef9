"""Output files: path validation, atomic writes, versioned JSON, and the environment that results record."""

import errno
import functools
import json
import os
import platform
import resource
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flashpos_kernels.runtime.error_messages import shorten_errors
from flashpos_kernels.runtime.json_file import read_json_object

if TYPE_CHECKING:
    import torch

# Plots multiply and divide stored numbers, and NumPy accepts only 64-bit integers.
_MAX_MAGNITUDE = {int: 1e18, float: 1e100}


def validate_writable(path: Path) -> None:
    """Raise the OSError that writing `path` would, without writing. Long runs call it first, to lose no result."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory: specify a file to write")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a device or a pipe, which writing would replace: specify a regular file")
    existing_parent = next(parent for parent in path.resolve().parents if parent.exists())
    if not existing_parent.is_dir():
        raise NotADirectoryError(f"cannot write {path}: {existing_parent} is not a directory")
    if not os.access(existing_parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def validate_overwritable(json_formats: Mapping[Path, tuple[str, int]], derived_paths: Sequence[Path]) -> None:
    """Raise unless each output path is writable, and is either absent or the output of an earlier run.

    `json_formats` maps each JSON file to its kind and version. The `derived_paths` record neither, so they count as
    the output of an earlier run only if one of its JSON files exists.
    """
    for path in (*json_formats, *derived_paths):
        validate_writable(path)
    existing_json_paths = [path for path in json_formats if path.exists()]
    for path in existing_json_paths:
        try:
            read_versioned_json(path, *json_formats[path])
        except ValueError as error:
            raise ValueError(f"{error}. It is not overwritten: choose another --out") from error
    for path in derived_paths:
        if path.exists() and not existing_json_paths:
            raise ValueError(f"{path} exists without the results of an earlier run: delete it or choose another --out")


def validate_json_suffix(output_path: Path) -> None:
    """Raise unless `output_path` ends in .json, so that it differs from the files named by replacing its suffix."""
    if output_path.suffix.lower() != ".json":
        raise ValueError(f"--out must end in .json, got {output_path}")


def validate_distinct_paths(input_path: Path, output_path: Path) -> None:
    if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
        raise ValueError(f"{output_path} is this command's input: choose another output file")


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Write `path`, creating missing directories. A failed or interrupted write leaves an existing file unchanged."""
    validate_writable(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A temporary directory, because tempfile creates files that only their owner can read.
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".flashpos-") as directory:
        temporary_path = Path(directory, path.name)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)


def write_versioned_json(path: Path, kind: str, version: int, content: Mapping[str, object]) -> None:
    """Write `content` with `kind` and `version` keys. Raise ValueError for NaN and infinity, which JSON lacks."""
    text = json.dumps({"kind": kind, "version": version, **content}, indent=1, allow_nan=False)
    write_bytes_atomically(path, f"{text}\n".encode())


def _parse_bounded_number(number_type: type[int] | type[float], text: str) -> float:
    number, limit = number_type(text), _MAX_MAGNITUDE[number_type]
    if not abs(number) <= limit:  # Also rejects NaN.
        raise ValueError(f"{text:.30} is not within the limit of ±{limit:g}")
    return number


@shorten_errors()
def read_versioned_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Return the `content` that `write_versioned_json` stored. Raise ValueError for another `kind` or `version`."""
    parse_int = functools.partial(_parse_bounded_number, int)
    parse_float = functools.partial(_parse_bounded_number, float)
    content = read_json_object(
        path, "the file", parse_int=parse_int, parse_float=parse_float, parse_constant=parse_float
    )
    for key, expected in (("version", version), ("kind", kind)):
        if (actual := content.pop(key, None)) != expected:
            raise ValueError(f"{path} has {key} {actual!r}, but this command reads {key} {expected!r}")
    return content


def _get_git_commit() -> str | None:
    """Return the checkout's commit, or None for an installed copy, which may be inside an unrelated repository."""
    root = Path(__file__).resolve().parents[3]
    if not (root / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None


def collect_environment(device: "torch.device | str", *packages: str) -> dict[str, Any]:
    """Return the device name, the commit, and the versions of Python, torch, Triton and the installed `packages`."""
    import torch

    is_gpu = torch.device(device).type == "cuda"
    device_name = torch.cuda.get_device_name(device) if is_gpu else torch.cpu.get_capabilities()["cpu_name"]
    versions = {"python": platform.python_version()}
    versions |= {package: metadata.version(package) for package in ("torch", "triton", *packages)}
    return {"device": device_name, "versions": versions, "commit": _get_git_commit()}


def get_peak_host_mib() -> int:
    """Return this process's peak resident set size in MiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
