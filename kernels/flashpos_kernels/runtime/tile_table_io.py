"""Locates, reads and validates tile table files. It does not import Triton, so a command can validate a table first.

The format is {"version": 1, "tiles": {arch: {kernel: {"<bits>x<head size>": entry}}}}, where an entry is
[block_m, block_n, num_warps, num_stages]. A "forward" entry may have a fifth number, `use_fixed_max`. An optional
"tuned" object records where each architecture's entries were measured.
"""

import os
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flashpos_kernels.runtime.json_file import read_json_object

VERSION = 1
KERNELS = ("rope", "forward", "query_gradient", "key_gradient", "decode")
HEAD_SIZES = (64, 128, 192, 256)
BUILT_IN_PATH = Path(__file__).with_name("tile_table.json")
MAX_BLOCK_SIZE = 1024
_MAX_WARPS, _MAX_STAGES = 32, 16
_MIN_DOT_SIZE = 16  # The smallest dimension that tl.dot accepts.
_ENTRY_NAMES = tuple(f"{bits}x{head_size}" for bits in (16, 32) for head_size in HEAD_SIZES)


def get_table_path() -> Path:
    """Return the path that `flashpos tune` writes and launchers read: FLASHPOS_TILE_TABLE, or the user's default."""
    if path := os.environ.get("FLASHPOS_TILE_TABLE"):
        return Path(path)
    config_home = os.environ.get("XDG_CONFIG_HOME", "")
    # The XDG specification says to ignore a relative path.
    if not os.path.isabs(config_home):
        config_home = os.path.expanduser("~/.config")
    return Path(config_home, "flashpos", "tile_table.json")


def find_user_table() -> Path | None:
    """Return the path of the user's table, or None. FLASHPOS_TILE_TABLE is returned even if its file is missing."""
    path = get_table_path()
    return path if os.environ.get("FLASHPOS_TILE_TABLE") or os.path.exists(path) else None


def _get_validated_items(
    json_path: str, value: object, allowed_keys: tuple[str, ...] = ()
) -> Iterable[tuple[str, object]]:
    """Return the items of a JSON object. Its keys must be in `allowed_keys` or, by default, compute capabilities."""
    if not isinstance(value, dict):
        raise ValueError(f"{json_path} must be an object, got {reprlib.repr(value)}")
    for key in value:
        is_allowed = key in allowed_keys if allowed_keys else key.isdecimal()
        if not is_allowed:
            choices = ", ".join(allowed_keys) or "compute capabilities such as 90"
            raise ValueError(f"the keys of {json_path} must be among {choices}, got {reprlib.repr(key)}")
    return value.items()


def _validate_entry(json_path: str, kernel: str, entry: object) -> None:
    if kernel == "forward" and isinstance(entry, list) and entry[4:] in ([0], [1]):
        entry = entry[:4]
    if not isinstance(entry, list) or len(entry) != 4 or any(type(value) is not int for value in entry):
        raise ValueError(
            f"{json_path} must be four integers, [block_m, block_n, num_warps, num_stages], got {reprlib.repr(entry)}"
        )
    block_m, block_n, num_warps, num_stages = entry
    min_block_size = 1 if kernel == "rope" else _MIN_DOT_SIZE
    for name, value, minimum, maximum in (
        ("the block_m rows", block_m, min_block_size, MAX_BLOCK_SIZE),
        ("the block_n columns", block_n, min_block_size, MAX_BLOCK_SIZE),
        ("num_warps", num_warps, 1, _MAX_WARPS),
    ):
        if not minimum <= value <= maximum or value.bit_count() != 1:
            raise ValueError(f"{name} of {json_path} must be a power of two from {minimum} to {maximum}, got {value}")
    if not 1 <= num_stages <= _MAX_STAGES:
        raise ValueError(f"num_stages of {json_path} must be from 1 to {_MAX_STAGES}, got {num_stages}")


def _validate_table(table: dict[str, object]) -> None:
    if (version := table.get("version")) != VERSION:
        raise ValueError(f"this release reads version {VERSION}, got version {reprlib.repr(version)}")
    for arch, kernels in _get_validated_items("tiles", table.get("tiles")):
        for kernel, entries in _get_validated_items(f"tiles.{arch}", kernels, KERNELS):
            for name, entry in _get_validated_items(f"tiles.{arch}.{kernel}", entries, _ENTRY_NAMES):
                _validate_entry(f"tiles.{arch}.{kernel}.{name}", kernel, entry)
    for arch, record in _get_validated_items("tuned", table.get("tuned", {})):
        labels = record.get("entries", []) if isinstance(record, dict) else None
        if not isinstance(labels, list) or not all(isinstance(label, str) for label in labels):
            raise ValueError(f"tuned.{arch} must be an object whose entries are names, got {reprlib.repr(record)}")


def read_table(path: Path) -> dict[str, Any]:
    """Return the table in the file `path`. Raise OSError if it cannot be read, and ValueError if it is invalid."""
    try:
        table = read_json_object(path, "the tile table")
    except OSError as error:
        raise type(error)(f"the tile table {path} cannot be read: {error.strerror}") from None
    try:
        _validate_table(table)
    except ValueError as error:
        raise ValueError(f"the tile table {path} is not valid: {error}") from None
    return table
