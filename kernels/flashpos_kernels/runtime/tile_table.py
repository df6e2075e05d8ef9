"""Looks up tile configurations by architecture, kernel, element size and head size, in the tuned or built-in table."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from flashpos_kernels.runtime import launch
from flashpos_kernels.runtime.tile_table_io import BUILT_IN_PATH, HEAD_SIZES, find_user_table, read_table
from flashpos_kernels.runtime.triton_private import INTERPRETED

# The fields of a `TileConfig`, by architecture, kernel and entry name.
type _TableEntries = dict[str, dict[str, dict[str, list[int]]]]

_overrides: dict[str, "TileConfig"] = {}


class TileConfig(NamedTuple):
    """A program owns `block_m` queries and iterates over `block_n` keys at a time.

    The key gradient kernel swaps the roles of queries and keys. RoPE uses only `block_m` and `num_warps`.
    """

    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    use_fixed_max: int = 0  # 1 if the unmasked tiles of a causal forward pass reuse the masked tiles' row_max.


@functools.cache
def _load_entries(path: Path) -> _TableEntries:
    return read_table(path)["tiles"]


def get_entry_name(dtype: torch.dtype, head_dim: int) -> str:
    """Return the table's key for `dtype` and `head_dim`, such as "16x128"."""
    head_size = next(size for size in HEAD_SIZES if head_dim <= size)
    return f"{8 * dtype.itemsize}x{head_size}"


def _find_built_in_arch(arch: int) -> str:
    """Return the architecture of the built-in table whose entries `arch` uses."""
    if str(arch) in _load_entries(BUILT_IN_PATH):
        return str(arch)
    if arch // 10 == 10:
        return "100"
    # sm_89's tiles fit the smallest shared memory of any supported GPU.
    return "120" if arch >= 120 else "89"


def lookup_tile_config(entries: _TableEntries, arch: int, kernel: str, dtype: torch.dtype, head_dim: int) -> TileConfig:
    """Return the configuration in `entries`, or the built-in one if `entries` has none."""
    # The interpreter spills no registers and its time grows with the tile count, so it takes the larger 16-bit tiles.
    name = get_entry_name(torch.float16 if INTERPRETED else dtype, head_dim)
    entry = entries.get(str(arch), {}).get(kernel, {}).get(name)
    if not entry:
        entry = _load_entries(BUILT_IN_PATH)[_find_built_in_arch(arch)][kernel][name]
    return TileConfig(*entry)


def get_tile_config(arch: int, kernel: str, dtype: torch.dtype, head_dim: int) -> TileConfig:
    """Return the configuration of `kernel`: an override, else the user's tuned entry, else the built-in one."""
    if kernel in _overrides:
        return _overrides[kernel]
    entries = _load_entries(find_user_table() or BUILT_IN_PATH)
    return lookup_tile_config(entries, arch, kernel, dtype, head_dim)


@contextlib.contextmanager
def override_tile_configs(**tile_configs: TileConfig) -> Iterator[None]:
    """Give each named kernel a fixed configuration inside the block, for every input."""
    previous = dict(_overrides)
    _overrides.update(tile_configs)
    launch.clear_plan_cache()
    try:
        yield
    finally:
        _overrides.clear()
        _overrides.update(previous)
        launch.clear_plan_cache()
