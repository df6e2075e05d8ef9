"""The default benchmark suite: its cases, their sizes, and the order in which they run.

Results files store the group and implementation names, and users select cases by them, so they must not change.
"""

from dataclasses import replace
from typing import NamedTuple, TypedDict

from flashpos_bench.benchmark.case import (
    FP8_CACHE_NAME,
    LOWER_BOUND_PREFIX,
    PAGED_CACHE_NAME,
    TRITON_KERNEL_NAME,
    Case,
    ModelConfigItems,
)
from flashpos_bench.common import schemes
from flashpos_bench.results import FLASHPOS_NAME

K = 1024
# A KV cache of this many tokens saturates the GPU and still fits comfortably in its memory.
_SATURATING_CACHE_TOKENS = 512 * K
_MAX_BATCH_SIZE = 256

# Implementation names.
_WITH_AND_WITHOUT_PRUNING = (FLASHPOS_NAME, "flashpos, no skipping")
_SM90_AND_TRITON = (FLASHPOS_NAME, TRITON_KERNEL_NAME)
_FLEX_BACKWARD = ("FlexAttention", "FlexAttention, TMA")
_FLEX_FORWARD = (*_FLEX_BACKWARD, "FlexAttention, 128×128")
_CUDNN = "cuDNN front end"
_ATTENTION_LIBRARIES = ("flash-attn", "FlashInfer", _CUDNN)
_CUDNN_NO_BIAS = f"{LOWER_BOUND_PREFIX}cuDNN, no bias"
_NO_BIAS_BOUNDS = (_CUDNN_NO_BIAS, f"{LOWER_BOUND_PREFIX}flash, no bias")
_COPY_BOUND = f"{LOWER_BOUND_PREFIX}copy"
_ROPE_BASELINES = ("eager", "torch.compile", "Liger")
_MODEL_PREFILL_NAMES = (FLASHPOS_NAME, "stock")
_MODEL_DECODE_NAMES = (*_MODEL_PREFILL_NAMES, "stock, static cache, compiled")


class _ModelShape(TypedDict):
    """The fields of a Case that describe a transformers model."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    model_config: ModelConfigItems


def _make_config_items(**fields: str | int) -> ModelConfigItems:
    return tuple(fields.items())


# transformers models.
_BLOOM_1B7 = _ModelShape(
    num_heads=16,
    num_kv_heads=16,
    head_dim=128,
    model_config=_make_config_items(model_type="bloom", num_hidden_layers=24, vocab_size=250_880),
)
_LLAMA_1B = _ModelShape(
    num_heads=32,
    num_kv_heads=8,
    head_dim=64,
    model_config=_make_config_items(
        model_type="llama", num_hidden_layers=16, vocab_size=128_256, intermediate_size=8192
    ),
)
_MODEL_SHAPES = {"Llama-3.2-1B": _LLAMA_1B, "BLOOM-1b7": _BLOOM_1B7}
_BLOOM_PREFILL = Case("BLOOM-1b7 prefill", "model_prefill", _MODEL_PREFILL_NAMES, **_BLOOM_1B7)
_BLOOM_DECODE = Case("BLOOM-1b7 decode", "model_decode", _MODEL_DECODE_NAMES, batch_size=4, **_BLOOM_1B7)
_LLAMA_PREFILL = Case("Llama-3.2-1B prefill", "model_prefill", _MODEL_PREFILL_NAMES, **_LLAMA_1B)
_LLAMA_DECODE = Case("Llama-3.2-1B decode", "model_decode", _MODEL_DECODE_NAMES, batch_size=4, **_LLAMA_1B)
GENERATE_CASES = [
    Case(
        f"{model_name} generate, batch {batch_size}",
        "model_generate",
        (*_MODEL_DECODE_NAMES, "flashpos, uncaptured"),
        batch_size=batch_size,
        **shape,
    )
    for model_name, shape in _MODEL_SHAPES.items()
    for batch_size in (1, 16)
]
FIRST_GENERATE_CASES = [
    Case(f"{model_name} generate, first call", "first_generate", (FLASHPOS_NAME,), **shape)
    for model_name, shape in _MODEL_SHAPES.items()
]

# Elementwise kernels.
ROPE = Case(
    "RoPE", "rope", (FLASHPOS_NAME, "flashpos, copying", *_ROPE_BASELINES, "FlashInfer", _COPY_BOUND), rope="plain"
)
_ROPE_TRAINING = replace(
    ROPE, group="RoPE forward+backward", implementations=(FLASHPOS_NAME, *_ROPE_BASELINES), backward=True
)
_ROPE_SCALINGS = replace(
    ROPE, group="scalings", implementations=(FLASHPOS_NAME, *(f"flashpos, {name}" for name in schemes.SCALING_NAMES))
)
SINUSOIDAL = Case("sinusoidal", "sinusoidal", (FLASHPOS_NAME, "eager, with a table", _COPY_BOUND), rope="plain")

# Prefill and training attention.
ALIBI = Case(
    "ALiBi forward",
    "attention",
    (
        *_WITH_AND_WITHOUT_PRUNING,
        TRITON_KERNEL_NAME,
        *_FLEX_FORWARD,
        "SDPA, dense bias",
        *_ATTENTION_LIBRARIES,
        *_NO_BIAS_BOUNDS,
    ),
    alibi=True,
)
ALIBI_TRAINING = Case(
    "ALiBi forward+backward",
    "attention",
    (*_WITH_AND_WITHOUT_PRUNING, *_FLEX_BACKWARD, "SDPA, dense bias", "flash-attn", _CUDNN, *_NO_BIAS_BOUNDS),
    alibi=True,
    backward=True,
)
ALIBI_X3 = replace(
    ALIBI,
    group="ALiBi forward, inputs ×3",
    implementations=(*_WITH_AND_WITHOUT_PRUNING, *_FLEX_FORWARD, _CUDNN),
    qk_std=3.0,
)
_ALIBI_TRAINING_X3 = replace(
    ALIBI_TRAINING,
    group="ALiBi forward+backward, inputs ×3",
    implementations=(*_WITH_AND_WITHOUT_PRUNING, *_FLEX_BACKWARD, _CUDNN),
    qk_std=3.0,
)
_ROPE_ATTENTION = Case("RoPE attention", "attention", (*_SM90_AND_TRITON, "compiled RoPE + cuDNN"), rope="plain")
_ROPE_ATTENTION_TRAINING = replace(_ROPE_ATTENTION, group="RoPE attention forward+backward", backward=True)
_MASKED_NAMES = (*_SM90_AND_TRITON, *_FLEX_FORWARD, "flash-attn", _CUDNN)
PACKED = Case("packed", "attention", _MASKED_NAMES, batch_size=4, ragged="packed")
MASKED_CASES = [
    PACKED,
    Case("padded", "attention", (*_SM90_AND_TRITON, *_FLEX_FORWARD, _CUDNN), batch_size=4, ragged="padded"),
    Case("windowed", "attention", _MASKED_NAMES, window=K),
    Case("symmetric", "attention", _MASKED_NAMES, causal=False),
]
MASKED_ALIBI_CASES = [replace(case, group=f"{case.group}, ALiBi", alibi=True) for case in MASKED_CASES]
CAUSAL = Case("causal, no bias", "attention", (*_SM90_AND_TRITON, _CUDNN, "flash-attn"))
PREFILL_SHAPE_CASES = [
    *(replace(CAUSAL, group=f"causal, heads of {head_dim}", head_dim=head_dim) for head_dim in (64, 96, 256)),
    replace(CAUSAL, group="causal, 8 KV heads", num_kv_heads=8),
    Case("paged prefill", "attention", (*_SM90_AND_TRITON, _CUDNN_NO_BIAS), num_kv_heads=8, prefill_page_size=16),
]
SHORT_SEQUENCES = replace(CAUSAL, group="many short sequences", batch_size=96, ragged="packed")

# Steps on a KV cache.
ALIBI_DECODE = Case(
    "ALiBi decode",
    "decode",
    (*_WITH_AND_WITHOUT_PRUNING, "SDPA", "FlexAttention", "flash-attn", "FlashInfer"),
    alibi=True,
)
ROPE_DECODE = Case(
    "RoPE decode",
    "decode",
    (
        FLASHPOS_NAME,
        "SDPA",
        "SDPA, flash",
        "Liger + SDPA",
        "torch.compile + SDPA",
        "FlexAttention",
        "flash-attn",
        "FlashInfer",
    ),
    num_kv_heads=8,
    rope="plain",
)
APPEND = Case(
    "norm, RoPE and append",
    "append",
    (FLASHPOS_NAME, "separate kernels", "separate kernels, Liger", "torch.compile"),
    num_kv_heads=8,
    rope="plain",
)
LARGE_BATCH = Case(
    "large batch", "batch_decode", (FLASHPOS_NAME, PAGED_CACHE_NAME, FP8_CACHE_NAME), num_kv_heads=8, rope="plain"
)
RAGGED_BATCH = replace(LARGE_BATCH, group="ragged batch", batch_size=64, ragged="padded")
MIXED_STEP = Case(
    "mixed step",
    "mixed_batch",
    (FLASHPOS_NAME, "FlashInfer", "FlashInfer, decode apart"),
    batch_size=64,
    num_kv_heads=8,
    rope="plain",
)


class _ScheduleEntry(NamedTuple):
    """A case and its sizes in three priority tiers. Every case of one tier runs before the next tier starts."""

    case: Case
    headline_sizes: list[int]
    target_sizes: list[int]  # The other sizes that have a performance target.
    other_sizes: list[int]


_SCHEDULE = [
    _ScheduleEntry(ALIBI, [K, 4 * K, 16 * K, 64 * K], [], [8 * K]),
    _ScheduleEntry(ROPE, [1, 8 * K], [64, K, 64 * K], []),
    _ScheduleEntry(ALIBI_TRAINING, [K, 4 * K, 16 * K, 64 * K], [], []),
    _ScheduleEntry(ALIBI_DECODE, [4 * K, 16 * K, 64 * K], [], [K, 128 * K]),
    _ScheduleEntry(ROPE_DECODE, [16 * K], [128 * K], [K]),
    _ScheduleEntry(_ROPE_ATTENTION, [8 * K], [K, 32 * K], []),
    _ScheduleEntry(CAUSAL, [16 * K], [], [K]),
    *(_ScheduleEntry(case, [], [8 * K], []) for case in PREFILL_SHAPE_CASES),
    _ScheduleEntry(SHORT_SEQUENCES, [], [256], []),
    _ScheduleEntry(_BLOOM_PREFILL, [8 * K], [128 * K], [K]),
    _ScheduleEntry(replace(ROPE_DECODE, group="RoPE decode, batch 1"), [], [K, 16 * K], [128 * K]),
    _ScheduleEntry(APPEND, [], [1, 256], []),
    _ScheduleEntry(LARGE_BATCH, [], [16 * K], [2 * K]),
    _ScheduleEntry(RAGGED_BATCH, [], [32 * K], []),
    _ScheduleEntry(MIXED_STEP, [], [4 * K], []),
    _ScheduleEntry(SINUSOIDAL, [], [32 * K], [K]),
    _ScheduleEntry(_ROPE_SCALINGS, [], [1, 8 * K], []),
    *(_ScheduleEntry(case, [], [8 * K], [2 * K]) for case in MASKED_CASES),
    *(_ScheduleEntry(case, [], [8 * K], [32 * K]) for case in MASKED_ALIBI_CASES),
    _ScheduleEntry(ALIBI_X3, [], [16 * K], [4 * K, 64 * K]),
    _ScheduleEntry(_LLAMA_PREFILL, [], [8 * K], [K, 32 * K]),
    _ScheduleEntry(_LLAMA_DECODE, [], [K], [16 * K]),
    *(
        _ScheduleEntry(case, [256], [], [2 * K]) if case.batch_size == 1 else _ScheduleEntry(case, [], [256], [2 * K])
        for case in GENERATE_CASES
    ),
    *(_ScheduleEntry(case, [], [64], []) for case in FIRST_GENERATE_CASES),
    _ScheduleEntry(_BLOOM_DECODE, [], [8 * K], [K]),
    _ScheduleEntry(replace(ALIBI_DECODE, group="ALiBi decode, batch 1"), [], [], [K, 16 * K, 128 * K]),
    _ScheduleEntry(_ALIBI_TRAINING_X3, [], [], [16 * K]),
    _ScheduleEntry(_ROPE_ATTENTION_TRAINING, [], [], [8 * K]),
    _ScheduleEntry(_ROPE_TRAINING, [], [], [8 * K]),
]


def _resize_case(case: Case, size: int) -> Case:
    """Return `case` at `size`. The throughput decode cases also get a batch size that saturates the GPU."""
    if case in (ALIBI_DECODE, ROPE_DECODE, LARGE_BATCH):
        return replace(case, size=size, batch_size=min(_SATURATING_CACHE_TOKENS // size, _MAX_BATCH_SIZE))
    return replace(case, size=size)


def list_cases() -> list[Case]:
    """Return every case at every size, in order of priority."""
    return [
        *(_resize_case(entry.case, size) for entry in _SCHEDULE for size in entry.headline_sizes),
        *(_resize_case(entry.case, size) for entry in _SCHEDULE for size in entry.target_sizes),
        *(_resize_case(entry.case, size) for entry in _SCHEDULE for size in entry.other_sizes),
    ]


def shrink_case(case: Case) -> Case:
    """Return a version of `case` that is small enough for a CPU, in float32, which every CPU kernel supports."""
    model_config = dict(case.model_config) | {"num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 32}
    return replace(
        case,
        size=min(case.size, 24),
        batch_size=min(case.batch_size, 2),
        num_heads=2,
        num_kv_heads=2 if case.num_kv_heads == case.num_heads else 1,
        head_dim=16,
        dtype="float32",
        window=case.window and 5,
        model_config=case.model_config and _make_config_items(**model_config),
    )


def list_tiny_cases() -> list[Case]:
    """Return the cases of `--tiny`: one small case for each group."""
    return [shrink_case(_resize_case(entry.case, K)) for entry in _SCHEDULE]
