"""The cases of `flashpos bench --sweep`: a pairwise covering design over the whole API.

Every supported pair of values of two factors occurs in at least one case.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flashpos_bench.benchmark.case import LOWER_BOUND_PREFIX, MODULE_WORKLOADS, Case
from flashpos_bench.results import FLASHPOS_NAME, Row

_COMPAT_NAME = "flashpos.compat"
_COPY_BOUND = f"{LOWER_BOUND_PREFIX}copy"
_SDPA_BOUND = f"{LOWER_BOUND_PREFIX}SDPA, no positions"
_SMALL_MODEL_CONFIG = ("num_hidden_layers", 1), ("vocab_size", 512), ("intermediate_size", 512)
_LLAMA_CONFIG = ("model_type", "llama"), ("hidden_size", 1792), *_SMALL_MODEL_CONFIG
_BLOOM_CONFIG = ("model_type", "bloom"), *_SMALL_MODEL_CONFIG
# The first implementation of each is flashpos. The second, if any, is its baseline.
ENTRY_POINTS = [
    Case("apply_rope_", "rope", (FLASHPOS_NAME, _COPY_BOUND), rope="plain"),
    Case("apply_rope backward", "rope", (FLASHPOS_NAME, _COPY_BOUND), rope="plain", backward=True),
    Case("compat RoPE", "rope", (_COMPAT_NAME, _COPY_BOUND), rope="plain"),
    Case("add_sinusoidal_", "sinusoidal", (FLASHPOS_NAME, _COPY_BOUND), rope="plain"),
    Case("attention ALiBi", "attention", (FLASHPOS_NAME, _SDPA_BOUND), alibi=True),
    Case("attention RoPE", "attention", (FLASHPOS_NAME, _SDPA_BOUND), rope="plain"),
    Case("attention backward", "attention", (FLASHPOS_NAME, _SDPA_BOUND), alibi=True, backward=True),
    Case("packed backward", "attention", (FLASHPOS_NAME,), batch_size=3, ragged="packed", rope="plain", backward=True),
    Case("padded", "attention", (FLASHPOS_NAME,), batch_size=2, ragged="padded", alibi=True, causal=False),
    Case("compat attention", "attention", (_COMPAT_NAME, _SDPA_BOUND)),
    Case("decode RoPE", "decode", (FLASHPOS_NAME, "SDPA"), batch_size=4, rope="plain"),
    Case("decode ALiBi", "decode", (FLASHPOS_NAME, "SDPA"), batch_size=4, alibi=True),
    Case("compat decode", "decode", (_COMPAT_NAME, "SDPA"), batch_size=4, rope="plain"),
    Case("append_to_cache", "append", (FLASHPOS_NAME, "separate kernels"), rope="plain"),
    Case("nn.Attention backward", "attention_module", (FLASHPOS_NAME,), rope="plain", alibi=True, backward=True),
    Case("Llama prefill", "model_prefill", (FLASHPOS_NAME, "stock"), model_config=_LLAMA_CONFIG),
    Case("BLOOM decode", "model_decode", (FLASHPOS_NAME, "stock"), model_config=_BLOOM_CONFIG),
]
_MAX_SIZE = 100_000
_MAX_DRY_RUN_SIZES = {"append": 65} | dict.fromkeys(MODULE_WORKLOADS, 1100)
_CANDIDATES_PER_CASE = 200
# No kernel takes less time than this, however little work it does.
_MIN_KERNEL_US = 2.0


class SweepPoint(NamedTuple):
    """One value of each factor."""

    entry_point: Case
    head_dim: int
    gqa_group_size: int
    size: int
    layout: str
    dtype: str
    compiled: bool


# The values of each field of SweepPoint, in the same order.
FACTORS: dict[str, Sequence[Any]] = {
    "entry_point": ENTRY_POINTS,
    "head_dim": (64, 80, 96, 128, 192, 256),
    "gqa_group_size": (1, 2, 4, 7, 16),
    "size": (1, 17, 1000, 4097, _MAX_SIZE),
    "layout": ("contiguous", "transposed", "fused"),
    "dtype": ("float16", "bfloat16", "float32"),
    "compiled": (False, True),
}
# A SweepPoint as one index into the values of each factor.
_ValueIndices = tuple[int, ...]
# Two items (factor index, value index).
_ValuePair = tuple[tuple[int, int], tuple[int, int]]


class Slowdown(NamedTuple):
    ratio: float  # flashpos's time divided by the baseline's.
    baseline: str


def _is_supported(point: SweepPoint) -> bool:
    workload = point.entry_point.workload
    if point.layout != "contiguous" and workload in (*MODULE_WORKLOADS, "sinusoidal"):
        return False
    # fp32 attention is quadratic, and takes many seconds per call at the maximum size.
    is_fp32_attention = workload == "attention" and point.dtype == "float32"
    if point.size == _MAX_SIZE and (workload in ("append", *MODULE_WORKLOADS) or is_fp32_attention):
        return False
    # BLOOM has no GQA, and flashpos.hf.Cache does not support torch.compile.
    return workload != "model_decode" or (point.gqa_group_size == 1 and not point.compiled)


def _lookup_point(indices: _ValueIndices) -> SweepPoint:
    return SweepPoint._make(values[index] for values, index in zip(FACTORS.values(), indices, strict=True))


def _get_value_pairs(indices: _ValueIndices) -> set[_ValuePair]:
    return set(itertools.combinations(enumerate(indices), 2))


def build_covering_design() -> list[SweepPoint]:
    """Select points greedily: from a random sample of candidates, the one that covers the most uncovered pairs."""
    points_by_pair: dict[_ValuePair, list[_ValueIndices]] = {}
    for indices in itertools.product(*(range(len(values)) for values in FACTORS.values())):
        if _is_supported(_lookup_point(indices)):
            for pair in _get_value_pairs(indices):
                points_by_pair.setdefault(pair, []).append(indices)

    uncovered_pairs, selected, rng = set(points_by_pair), [], random.Random(0)
    while uncovered_pairs:
        candidates = rng.choices(points_by_pair[min(uncovered_pairs)], k=_CANDIDATES_PER_CASE)
        best_candidate = max(candidates, key=lambda indices: len(_get_value_pairs(indices) & uncovered_pairs))
        selected.append(best_candidate)
        uncovered_pairs -= _get_value_pairs(best_candidate)
    # Shuffled, so that a run that reaches its time limit has still sampled every factor.
    rng.shuffle(selected)
    return [_lookup_point(indices) for indices in selected]


def _make_case(point: SweepPoint) -> Case:
    entry_point, group_size = point.entry_point, point.gqa_group_size
    nominal_num_heads = 4 if point.size == _MAX_SIZE or entry_point.workload in MODULE_WORKLOADS else 32
    num_kv_heads = max(nominal_num_heads // group_size, 1)
    mode = "compiled" if point.compiled else "eager"
    return replace(
        entry_point,
        group=f"{entry_point.group} d{point.head_dim} g{group_size} {point.layout} {point.dtype} {mode}",
        size=point.size,
        num_heads=num_kv_heads * group_size,
        num_kv_heads=num_kv_heads,
        head_dim=point.head_dim,
        layout=point.layout,
        dtype=point.dtype,
        compiled=point.compiled,
    )


def list_sweep_cases() -> list[Case]:
    """Return one case for each point of the covering design."""
    return [_make_case(point) for point in build_covering_design()]


def adapt_for_dry_run(case: Case, sm: int) -> Case:
    """Return `case` for a dry run on architecture `sm`, with only its flashpos implementation.

    Sizes are capped because a dry run still zeroes KV caches and runs the matmuls of modules on the CPU.
    """
    return replace(
        case,
        group=f"sm_{sm} {case.group}",
        implementations=case.implementations[:1],
        size=min(case.size, _MAX_DRY_RUN_SIZES.get(case.workload, _MAX_SIZE)),
        batch_size=min(case.batch_size, 2),
    )


def compute_slowdown(case_rows: Sequence[Row]) -> Slowdown | None:
    """Compare flashpos's time with the fastest baseline's or, if no baseline was timed, with the roofline time."""
    flashpos_row, *baseline_rows = case_rows
    baselines = [(row.time_us, row.contender) for row in baseline_rows if row.time_us]
    if not baselines and flashpos_row.limit_us:
        baselines = [(max(flashpos_row.limit_us, _MIN_KERNEL_US), "roofline")]
    if not flashpos_row.time_us or not baselines:
        return None
    baseline_us, baseline_name = min(baselines)
    return Slowdown(flashpos_row.time_us / baseline_us, baseline_name)
