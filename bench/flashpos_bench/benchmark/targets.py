"""Performance targets, for an H100 and for the counts measured without a GPU, and their evaluation on result rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flashpos_bench.benchmark.case import FP8_CACHE_NAME, PAGED_CACHE_NAME, TRITON_KERNEL_NAME
from flashpos_bench.benchmark.comparison import BASELINE_PATTERN, compute_speedup
from flashpos_bench.benchmark.suite import (
    CAUSAL,
    FIRST_GENERATE_CASES,
    GENERATE_CASES,
    LARGE_BATCH,
    MASKED_CASES,
    MIXED_STEP,
    PREFILL_SHAPE_CASES,
    RAGGED_BATCH,
    SHORT_SEQUENCES,
    K,
)
from flashpos_bench.common import schemes
from flashpos_bench.results import FLASHPOS_NAME, Row

_FASTEST_BASELINE = "the fastest baseline"
# Maps a baseline's printed description to a pattern of implementation names. The fastest match is used.
_BASELINE_PATTERNS = {
    _FASTEST_BASELINE: BASELINE_PATTERN,
    "FlexAttention": "FlexAttention.*",
    "separate kernels": "separate kernels.*",
    "torch.compile": r"torch\.compile",
    "the unpatched model": "stock",
    "the compiled static cache": "stock, static cache, compiled",
    "unscaled RoPE": FLASHPOS_NAME,
    "the bf16 cache": FLASHPOS_NAME,
    "the Triton kernel": TRITON_KERNEL_NAME,
    "a cached length": "flashpos, a seen length",
    "the wrapped function": "flashpos(, tables)?",
}


class SpeedTarget(NamedTuple):
    """A minimum value of one metric, for the cases of `group` whose size is in `sizes`."""

    group: str
    min_value: float
    # A key of _BASELINE_PATTERNS, for the speedup over that baseline, or else a key of Row.figures.
    metric: str = _FASTEST_BASELINE
    sizes: range = range(2**31)
    implementation_name: str = FLASHPOS_NAME
    eager: bool = False  # Whether the speedup compares wall times instead of device times.


class TargetResult(NamedTuple):
    """The measured value of a target's metric at one size."""

    target: SpeedTarget
    size: int
    value: float | None  # None if flashpos, or every matching baseline, has no measurement.

    @property
    def description(self) -> str:
        target = self.target
        text = target.metric
        if target.metric in _BASELINE_PATTERNS:
            text = f"{'eager speedup' if target.eager else 'speedup'} over {target.metric}"
        return text if target.implementation_name == FLASHPOS_NAME else f"{target.implementation_name}: {text}"

    @property
    def status(self) -> str:
        if self.value is None:
            return "no result"
        return "met" if self.value >= self.target.min_value else "MISSED"


def _make_targets_by_size(
    group: str, min_values: dict[int, float], metric: str = _FASTEST_BASELINE
) -> list[SpeedTarget]:
    return [SpeedTarget(group, min_value, metric, range(size, size + 1)) for size, min_value in min_values.items()]


_AT_LEAST_8K = range(8 * K, 2**31)
TARGETS = [
    *_make_targets_by_size("ALiBi forward", {K: 1.6, 4 * K: 2.3, 16 * K: 5.5, 64 * K: 19}),
    *_make_targets_by_size("ALiBi forward+backward", {K: 1.0, 4 * K: 2.0, 16 * K: 4.0, 64 * K: 12.0}),
    SpeedTarget("ALiBi forward", 1.1, "FlexAttention", implementation_name="flashpos, no skipping"),
    SpeedTarget("ALiBi forward+backward", 1.1, "FlexAttention", implementation_name="flashpos, no skipping"),
    SpeedTarget("RoPE", 0.92, "of limit", _AT_LEAST_8K),
    SpeedTarget("RoPE", 1),
    SpeedTarget("RoPE", 1, eager=True),
    # The goal is equal speed. 0.95 allows for the few percent by which two timings of one kernel differ.
    *(
        SpeedTarget("scalings", 0.95, "unscaled RoPE", implementation_name=f"flashpos, {name}", eager=True)
        for name in schemes.SCALING_NAMES
    ),
    SpeedTarget("sinusoidal", 0.92, "of limit", _AT_LEAST_8K),
    *_make_targets_by_size("RoPE attention", {K: 1.3, 8 * K: 1.25, 32 * K: 1.25}),
    *_make_targets_by_size(CAUSAL.group, {16 * K: 750}, "TFLOP/s"),
    *(
        SpeedTarget(case.group, 1, "the Triton kernel")
        for case in (CAUSAL, *PREFILL_SHAPE_CASES, SHORT_SEQUENCES, *MASKED_CASES)
    ),
    *(SpeedTarget(group, 1.7, "FlexAttention", _AT_LEAST_8K) for group in ("packed", "padded", "windowed")),
    *(SpeedTarget(group, 1.1, "FlexAttention") for group in ("symmetric", "windowed, ALiBi")),
    *(SpeedTarget(f"{group}, ALiBi", 2, "FlexAttention", _AT_LEAST_8K) for group in ("packed", "padded", "symmetric")),
    *_make_targets_by_size("ALiBi decode", {4 * K: 3.1, 16 * K: 10, 64 * K: 40}),
    SpeedTarget("RoPE decode", 0.98, "of limit"),
    *(
        SpeedTarget(case.group, 0.98, "of limit", implementation_name=name)
        for case in (LARGE_BATCH, RAGGED_BATCH)
        for name in (FLASHPOS_NAME, PAGED_CACHE_NAME)
    ),
    SpeedTarget(LARGE_BATCH.group, 1.8, "the bf16 cache", implementation_name=FP8_CACHE_NAME),
    SpeedTarget(MIXED_STEP.group, 1.2),
    *_make_targets_by_size("RoPE decode, batch 1", {K: 1.8, 16 * K: 1.2}),
    SpeedTarget("RoPE decode, batch 1", 2, eager=True),
    SpeedTarget("norm, RoPE and append", 2, "separate kernels"),
    *_make_targets_by_size("norm, RoPE and append", {1: 1.5, 256: 2}, "torch.compile"),
    *_make_targets_by_size("BLOOM-1b7 prefill", {8 * K: 5}),
    # Any throughput at this size shows that the case fits in GPU memory.
    *_make_targets_by_size("BLOOM-1b7 prefill", {128 * K: 1}, "tokens/s"),
    SpeedTarget("Llama-3.2-1B prefill", 1),
    SpeedTarget("Llama-3.2-1B decode", 1),
    *(SpeedTarget(case.group, 5, "the unpatched model") for case in GENERATE_CASES),
    *(SpeedTarget(case.group, 1, "the compiled static cache") for case in GENERATE_CASES),
    # A first call counts as one token, so this requires the whole call to take under one second.
    *(SpeedTarget(case.group, 1, "tokens/s") for case in FIRST_GENERATE_CASES),
    # Within 15% of the theoretical saving of ALiBi tile pruning, and within 20% in decode.
    *_make_targets_by_size(
        "tiles: ALiBi forward", {4 * K: 2.1 * 0.85, 16 * K: 4.9 * 0.85, 64 * K: 17 * 0.85}, "saving"
    ),
    *_make_targets_by_size("bytes: ALiBi decode", {4 * K: 2.9 * 0.8, 16 * K: 8.9 * 0.8, 64 * K: 35 * 0.8}, "saving"),
    # Host time. A minimum speedup of 1 / f allows f times the baseline's time.
    SpeedTarget("host: apply_rope_", 1 / 0.2),
    SpeedTarget("host: cached_attention, RoPE", 1 / 0.4),
    SpeedTarget("host: cached_attention, ALiBi", 1 / 0.4),
    SpeedTarget(
        "host: attention, new lengths", 1 / 1.5, "a cached length", implementation_name="flashpos, a new length"
    ),
    *(
        SpeedTarget(f"host: compat.{name}", 1 / 1.3, "the wrapped function", implementation_name="flashpos.compat")
        for name in ("liger_rotary_pos_emb", "flash_attn_func", "flash_attn_with_kvcache")
    ),
]


def _evaluate_target(target: SpeedTarget, flashpos_row: Row, case_rows: Sequence[Row]) -> TargetResult:
    if target.metric not in _BASELINE_PATTERNS:
        return TargetResult(target, flashpos_row.size, flashpos_row.figures.get(target.metric))
    speedup = compute_speedup(case_rows, _BASELINE_PATTERNS[target.metric], target.eager, target.implementation_name)
    return TargetResult(target, flashpos_row.size, speedup.ratio if speedup else None)


def evaluate_targets(rows: Sequence[Row]) -> Iterator[TargetResult]:
    """Yield a result for each target at each size for which `rows` has the target's implementation."""
    for target in TARGETS:
        target_rows = [row for row in rows if row.group == target.group and row.size in target.sizes]
        flashpos_rows = [row for row in target_rows if row.contender == target.implementation_name]
        for flashpos_row in sorted(flashpos_rows, key=lambda row: row.size):
            case_rows = [row for row in target_rows if row.size == flashpos_row.size]
            yield _evaluate_target(target, flashpos_row, case_rows)
