"""The tile autotuner. Each run takes one hill-climbing step from every selected entry of the tile table."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from flashpos_bench.benchmark import measure, runner
from flashpos_bench.benchmark.case import Case
from flashpos_bench.common import output_files
from flashpos_bench.common.workers import WorkerPool
from flashpos_bench.results import Row
from flashpos_kernels.runtime import tile_table, tile_table_io
from flashpos_kernels.runtime.tile_table import TileConfig

# A smaller speedup may be measurement noise.
_MIN_SPEEDUP = 1.01
# At most this many of the fastest candidates are validated on the edge case.
_MAX_FINALISTS = 3
_REGISTERS_PER_THREAD = 256
_THREADS_PER_WARP = 32
# The neighbours of a configuration: factors on block_m, block_n and num_warps, and an increment of num_stages.
_NEIGHBOUR_STEPS = [
    (2, 1, 1, 0),
    (0.5, 1, 1, 0),
    (1, 2, 1, 0),
    (1, 0.5, 1, 0),
    (1, 1, 2, 0),
    (1, 1, 0.5, 0),
    (1, 1, 1, 1),
    (1, 1, 1, -1),
    (2, 1, 2, 0),
    (0.5, 1, 0.5, 0),
    (1, 2, 1, -1),
    (1, 0.5, 1, 1),
    (0.5, 0.5, 0.5, 0),
]


class TableKey(NamedTuple):
    """Identifies one entry of the tile table, within one architecture."""

    kernel: str
    dtype: str
    head_dim: int

    @property
    def entry_name(self) -> str:
        """The element size in bits and the head dimension, such as "16x128"."""
        return tile_table.get_entry_name(getattr(torch, self.dtype), self.head_dim)

    @property
    def label(self) -> str:
        """The name that `--only` matches."""
        return f"{self.kernel} {self.entry_name}"


class TuningResult(NamedTuple):
    table_key: TableKey
    old_config: TileConfig
    new_config: TileConfig | None  # None if nothing was measured.
    speedup: float | None
    rows: list[Row]  # One for each candidate.


def list_table_keys() -> list[TableKey]:
    """Return every key, the most commonly used first. The RoPE kernel has one entry for all head dimensions."""
    head_dims = sorted(tile_table_io.HEAD_SIZES, key=lambda head_dim: head_dim != 128)
    return [
        TableKey(kernel, dtype, head_dim)
        for dtype, head_dim, kernel in itertools.product(("bfloat16", "float32"), head_dims, tile_table_io.KERNELS)
        if kernel != "rope" or head_dim == 128
    ]


def _estimate_accumulator_registers(key: TableKey, config: TileConfig) -> float:
    """Estimate the registers per thread that an attention kernel needs for its fp32 output and score tiles."""
    output_tile_count = 2 if key.kernel == "key_gradient" else 1  # dK and dV.
    score_tile_count = 2 if key.kernel.endswith("gradient") else 1  # P and dP.
    element_count = config.block_m * (output_tile_count * key.head_dim + score_tile_count * config.block_n)
    return element_count / (_THREADS_PER_WARP * max(config.num_warps, 1))


def _is_viable_candidate(key: TableKey, current: TileConfig, candidate: TileConfig) -> bool:
    if key.kernel == "rope":
        is_in_range = 1 <= candidate.block_m <= tile_table_io.MAX_BLOCK_SIZE and 1 <= candidate.num_warps <= 16
        return is_in_range and (candidate.block_n, candidate.num_stages) == (current.block_n, current.num_stages)
    is_in_range = (
        16 <= candidate.block_m <= 256
        and 16 <= candidate.block_n <= 256
        and candidate.num_warps in (2, 4, 8)
        and 1 <= candidate.num_stages <= 5
    )
    if key.kernel == "decode":
        # A single-token decode step does not use block_m, so timing cannot compare its values.
        return is_in_range and candidate.block_m == current.block_m
    # A configuration whose accumulators alone exceed the register limit is slow to compile and never the fastest.
    return is_in_range and _estimate_accumulator_registers(key, candidate) < _REGISTERS_PER_THREAD


def list_candidates(key: TableKey, current: TileConfig) -> list[TileConfig]:
    """Return `current`, followed by its viable neighbours."""
    neighbours = [
        TileConfig(
            int(current.block_m * block_m_factor),
            int(current.block_n * block_n_factor),
            int(current.num_warps * warp_factor),
            current.num_stages + stage_increment,
            current.use_fixed_max,
        )
        for block_m_factor, block_n_factor, warp_factor, stage_increment in _NEIGHBOUR_STEPS
    ]
    if key.kernel == "forward":
        neighbours.append(current._replace(use_fixed_max=1 - current.use_fixed_max))
    return [current, *(config for config in neighbours if _is_viable_candidate(key, current, config))]


def format_tile_config(config: TileConfig) -> str:
    text = f"{config.block_m}×{config.block_n}, {config.num_warps} warps, {config.num_stages} stages"
    return f"{text}, fixed max" if config.use_fixed_max else text


def make_timing_case(key: TableKey) -> Case:
    """Return the case, without implementations, on which the candidates for `key` are timed."""
    case = Case(key.label, "attention", (), 8192, head_dim=key.head_dim, dtype=key.dtype)
    if key.kernel == "rope":
        return replace(case, workload="rope", rope="plain")
    if key.kernel == "decode":
        return replace(case, workload="decode", batch_size=32, num_kv_heads=8, rope="plain")
    return replace(case, alibi=True, backward=key.kernel != "forward", size=2048 if key.dtype == "float32" else 8192)


def _make_edge_case(case: Case) -> Case:
    """Return a variant of `case` that takes the kernel's other paths: masks, non-causal tiles and large GQA groups.

    A new configuration must be correct, and fit in the GPU's resources, on these paths too.
    """
    if case.workload == "attention":
        return replace(case, size=case.size // 4 + 1, batch_size=2, ragged="padded", causal=False)
    if case.workload == "decode":
        return replace(
            case, size=case.size // 4 + 1, batch_size=2, num_heads=2 * case.num_heads, num_kv_heads=1, alibi=True
        )
    return replace(case, size=17, num_heads=7, num_kv_heads=1)


def _is_key_gradient(key: TableKey) -> bool:
    return key.kernel == "key_gradient"


class Tuner:
    """Tunes the entries for architecture `arch` in the tile table at `path`.

    If `path` does not exist, the table starts as a copy of the user's table, or empty. It never copies the built-in
    table, because the copy would override the improved entries of a later release.
    """

    def __init__(self, path: Path, arch: int, device: str) -> None:
        output_files.validate_writable(path)
        self.path, self.arch, self.device = path, arch, device
        source_path = next((source for source in (path, tile_table_io.get_table_path()) if source.exists()), None)
        self.table: dict[str, Any] = (
            tile_table_io.read_table(source_path) if source_path else {"version": tile_table_io.VERSION, "tiles": {}}
        )
        self._environment = output_files.collect_environment(device)

    def tune_keys(self, pool: WorkerPool, keys: Sequence[TableKey], deadline: float) -> Iterator[TuningResult]:
        """Yield the result for each key, saving the table after each.

        The dK/dV kernel depends on the dQ kernel's configuration, so it is tuned afterwards, with the new one.
        """
        for _, same_entry_keys in itertools.groupby(keys, key=lambda key: key.entry_name):
            for _, key_batch in itertools.groupby(sorted(same_entry_keys, key=_is_key_gradient), key=_is_key_gradient):
                yield from self._tune_batch(pool, list(key_batch), deadline)

    def _get_tile_config(self, key: TableKey) -> TileConfig:
        dtype = getattr(torch, key.dtype)
        return tile_table.lookup_tile_config(self.table["tiles"], self.arch, key.kernel, dtype, key.head_dim)

    def _make_candidate_case(self, key: TableKey) -> Case:
        """Return a case with one implementation per candidate, the current configuration first.

        The other kernels keep their current configurations. One call runs both backward kernels, so the difference
        between two candidates' times is that of the tuned kernel alone.
        """
        current_configs = tuple(
            (other_key.kernel, self._get_tile_config(other_key))
            for other_key in list_table_keys()
            if other_key.entry_name == key.entry_name
        )
        variants = {
            f"flashpos {format_tile_config(config)}": ((key.kernel, config),)
            for config in list_candidates(key, self._get_tile_config(key))
        }
        return replace(
            make_timing_case(key),
            implementations=tuple(variants),
            tile_overrides=current_configs,
            tile_variants=tuple(variants.items()),
        )

    def _validate_candidates(self, pool: WorkerPool, cases: Sequence[Case], deadline: float) -> list[list[Row]]:
        """Compile and validate each candidate in its own task. Return the rows of each case."""
        task_cases = [case.with_implementations(name) for case in cases for name in case.implementations]
        compile_deadline = runner.compute_compile_deadline(deadline)
        task_results = pool.map(measure.validate_case, task_cases, self.device, deadline=compile_deadline)
        rows = [
            runner.convert_to_rows(task_case, task_result)[0]
            for task_case, (_, task_result) in zip(task_cases, task_results, strict=True)
        ]
        return [[row for row in rows if row.group == case.group] for case in cases]

    def _tune_batch(self, pool: WorkerPool, keys: Sequence[TableKey], deadline: float) -> Iterator[TuningResult]:
        """Validate all candidates, time the correct ones, then validate the fastest on the edge case."""
        cases = [self._make_candidate_case(key) for key in keys]
        edge_cases, rows_by_case = [], []
        for case, validated_rows in zip(cases, self._validate_candidates(pool, cases, deadline), strict=True):
            valid_case = case.with_implementations(*(row.contender for row in validated_rows if row.status == "ok"))
            timed_rows = runner.run_with_crash_recovery(
                pool.workers[0], measure.measure_case, valid_case, self.device, {}, deadline=deadline
            )
            rows_by_case.append({row.contender: row for row in (*validated_rows, *timed_rows)})
            times_us = {row.contender: row.time_us for row in timed_rows if row.time_us}
            threshold_us = times_us.get(case.implementations[0], math.inf) / _MIN_SPEEDUP
            faster_names = sorted(
                (name for name in times_us if times_us[name] < threshold_us), key=times_us.__getitem__
            )
            edge_cases.append(_make_edge_case(case.with_implementations(*faster_names[:_MAX_FINALISTS])))

        edge_rows_by_case = self._validate_candidates(pool, edge_cases, deadline)
        for key, case, rows, edge_rows in zip(keys, cases, rows_by_case, edge_rows_by_case, strict=True):
            current_row, old_config = rows[case.implementations[0]], self._get_tile_config(key)
            rows |= {row.contender: row for row in edge_rows if row.status != "ok"}
            best_row = next((rows[row.contender] for row in edge_rows if row.status == "ok"), current_row)
            # Without a time for the current configuration, replace it only if it failed or was wrong. Running out of
            # memory does not count as a failure, because the other workers share the GPU.
            if not best_row.time_us or current_row.status in ("out of time", "out of memory"):
                yield TuningResult(key, old_config, None, None, list(rows.values()))
                continue
            ((_, config_fields),) = dict(case.tile_variants)[best_row.contender]
            new_config = TileConfig(*config_fields)
            self._save_tile_config(key, new_config)
            speedup = current_row.time_us and current_row.time_us / best_row.time_us
            yield TuningResult(key, old_config, new_config, speedup, list(rows.values()))

    def _save_tile_config(self, key: TableKey, config: TileConfig) -> None:
        """Set the entry for `key`, record the environment in which it was tuned, and rewrite the file atomically."""
        arch = str(self.arch)
        kernel_entries = self.table["tiles"].setdefault(arch, {}).setdefault(key.kernel, {})
        kernel_entries[key.entry_name] = list(config if config.use_fixed_max else config[:4])
        previous_record = self.table.setdefault("tuned", {}).get(arch, {})
        tuned_labels = sorted({*previous_record.get("entries", ()), key.label})
        self.table["tuned"][arch] = {**self._environment, "entries": tuned_labels}
        # Each configuration goes on one line, which keeps diffs readable.
        text = re.sub(r"\[[\d,\s]+\]", lambda match: str(json.loads(match[0])), json.dumps(self.table, indent=1))
        output_files.write_bytes_atomically(self.path, f"{text}\n".encode())
