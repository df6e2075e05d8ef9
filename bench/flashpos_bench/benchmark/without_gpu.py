"""Metrics that need no GPU: tile and byte counts from Triton's interpreter, machine code and host time from dry runs.

The tasks import torch and flashpos lazily, because the parent process only needs the case lists.
"""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from flashpos_bench.benchmark import suite
from flashpos_bench.benchmark.case import MODULE_WORKLOADS, Case
from flashpos_bench.benchmark.suite import K
from flashpos_bench.results import FLASHPOS_NAME, Row

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

# The baseline of every host time case: Liger's RoPE on one token.
LIGER_BASELINE_NAME = "Liger's RoPE call"
_LIGER_BASELINE_CASE = replace(suite.ROPE.with_implementations("Liger"), size=1, num_kv_heads=8)
_SAMPLED_PROGRAM_COUNT = 64
_CALLS_PER_ITERATION = 10


def _make_counting_cases(category: str, case: Case, sizes: list[int]) -> list[Case]:
    counting_case = replace(case, group=f"{category}: {case.group}", implementations=(FLASHPOS_NAME,), dtype="float16")
    return [replace(counting_case, size=size) for size in sizes]


def _make_tile_counting_cases(case: Case, sizes: list[int]) -> list[Case]:
    # One KV head leaves the tile count unchanged, and shortens the pass that computes the key norms.
    return _make_counting_cases("tiles", replace(case, num_kv_heads=1), sizes)


def _make_host_time_case(name: str, case: Case, size: int, *implementation_names: str) -> Case:
    implementations = (*(implementation_names or [FLASHPOS_NAME]), LIGER_BASELINE_NAME)
    return replace(case, group=f"host: {name}", implementations=implementations, size=size)


COUNTING_CASES = [
    *_make_tile_counting_cases(suite.ALIBI, [2 * K, 4 * K, 8 * K, 16 * K, 64 * K]),
    *_make_tile_counting_cases(suite.ALIBI_X3, [16 * K]),
    *(case for masked_case in suite.MASKED_ALIBI_CASES for case in _make_tile_counting_cases(masked_case, [8 * K])),
    *_make_counting_cases("bytes", suite.ROPE, [8]),
    *_make_counting_cases("bytes", suite.SINUSOIDAL, [8]),
    *_make_counting_cases("bytes", suite.ROPE_DECODE, [K]),
    *_make_counting_cases("bytes", suite.ALIBI_DECODE, [4 * K, 16 * K, 64 * K]),
]

_GQA_ROPE = replace(suite.ROPE, num_kv_heads=8)
# Two heads keep the output small. A large allocation is slow on the CPU, unlike in the CUDA caching allocator.
_SMALL_ALIBI, _SMALL_ALIBI_TRAINING, _SMALL_PACKED = (
    replace(case, num_heads=2, num_kv_heads=2) for case in (suite.ALIBI, suite.ALIBI_TRAINING, suite.PACKED)
)
HOST_TIME_CASES = [
    _make_host_time_case("apply_rope_", _GQA_ROPE, 1),
    _make_host_time_case("apply_rope_, YaRN", _GQA_ROPE, 1, "flashpos, YaRN"),
    _make_host_time_case("apply_rope", _GQA_ROPE, 1, "flashpos, copying"),
    _make_host_time_case("add_sinusoidal_", suite.SINUSOIDAL, 1),
    _make_host_time_case("cached_attention, RoPE", suite.ROPE_DECODE, 4 * K),
    _make_host_time_case("cached_attention, ALiBi", suite.ALIBI_DECODE, 4 * K),
    _make_host_time_case("append_to_cache", suite.APPEND, 1),
    _make_host_time_case("attention, ALiBi", _SMALL_ALIBI, 2 * K),
    _make_host_time_case("attention, ALiBi, forward+backward", _SMALL_ALIBI_TRAINING, 2 * K),
    _make_host_time_case(
        "attention, new lengths", _SMALL_ALIBI, 2 * K, "flashpos, a new length", "flashpos, a seen length"
    ),
    _make_host_time_case("packed_attention", _SMALL_PACKED, 256),
    _make_host_time_case("compat.liger_rotary_pos_emb", _GQA_ROPE, 1, "flashpos.compat", "flashpos, tables"),
    _make_host_time_case("compat.flash_attn_func", _SMALL_ALIBI, 2 * K, "flashpos.compat", FLASHPOS_NAME),
    _make_host_time_case("compat.flash_attn_with_kvcache", suite.ROPE_DECODE, 4 * K, "flashpos.compat", FLASHPOS_NAME),
]


def count_case_work(case: Case) -> list[Row]:
    """Count the tiles of an attention case, or the bytes that another case reads. Requires Triton's interpreter.

    The "saving" metric is the count without tile pruning divided by the count with it.
    """
    from torch import Tensor

    from flashpos_bench.benchmark.implementation import PreparedImplementation
    from flashpos_bench.benchmark.measure import enter_case
    from flashpos_bench.benchmark.workloads import create_workload
    from flashpos_bench.simulation.counts import count_work

    with enter_case(case):
        workload, row = create_workload(case, "cpu"), case.make_row(FLASHPOS_NAME)
        inputs = workload.make_inputs()
        if case.workload != "attention":
            with count_work(compute=True) as counts:
                PreparedImplementation(workload, FLASHPOS_NAME).bind_inputs(inputs)()
            tensors = [argument for argument in inputs.arguments if isinstance(argument, Tensor)]
            bytes_read, input_bytes = counts.count_bytes_read(*tensors), sum(tensor.nbytes for tensor in tensors)
            row.figures = {"bytes read": bytes_read, "bytes of input": input_bytes, "saving": input_bytes / bytes_read}
            return [row]
        estimated_programs = workload.count_tokens() * case.num_heads // 128
        sample_interval = max(estimated_programs // _SAMPLED_PROGRAM_COUNT, 1)
        tile_counts = []
        for name in (FLASHPOS_NAME, "flashpos, no skipping"):
            with count_work(sample_interval=sample_interval) as counts:
                PreparedImplementation(workload, name).bind_inputs(inputs)()
            tile_counts.append(counts.count_tiles())
    pruned_count, unpruned_count = tile_counts
    row.figures = {"tiles": pruned_count, "with no skipping": unpruned_count, "saving": unpruned_count / pruned_count}
    row.note = f"a sample of one program in {sample_interval}" if sample_interval > 1 else ""
    return [row]


def _make_kernel_row(case: Case, kernel: "CompiledKernel") -> Row:
    """Summarize the machine code of `kernel`. For a 16-bit case, the note lists performance warnings."""
    from flashpos_bench.simulation.machine_code import disassemble_kernel

    machine_code = disassemble_kernel(kernel)
    row = case.make_row(machine_code.name)
    row.figures = {
        "registers": machine_code.registers,
        "shared bytes": machine_code.shared_bytes,
        "spill bytes": machine_code.spill_bytes,
        "spills in loop": sum(loop.local_accesses for loop in machine_code.main_loops),
        "widest load": max(machine_code.load_widths, default=0),
        "2-byte loads": machine_code.load_widths[2],
    }
    if machine_code.main_loops:
        row.figures["loop length"] = len(machine_code.main_loops[0])
    if case.dtype != "float32":
        row.note = " and ".join(metric for metric in ("spills in loop", "2-byte loads") if row.figures[metric])
    return row


def dry_run_case(case: Case) -> list[Row]:
    """Return a row with the host time of each implementation, then one for each kernel. Requires the null driver."""
    from flashpos_bench.benchmark import timing
    from flashpos_bench.benchmark.implementation import PreparedImplementation
    from flashpos_bench.benchmark.measure import enter_case, record_failure
    from flashpos_bench.benchmark.workloads import create_workload
    from flashpos_kernels.runtime.codegen import record_launches

    rows = {name: case.make_row(name) for name in case.implementations}
    functions = {}
    kernels_by_hash: dict[str, CompiledKernel] = {}
    calls_per_iteration = _CALLS_PER_ITERATION if LIGER_BASELINE_NAME in rows else 1
    with enter_case(case):
        for name, row in rows.items():
            with record_failure(row):
                is_liger = name == LIGER_BASELINE_NAME
                workload = create_workload(_LIGER_BASELINE_CASE if is_liger else case, "cpu", uninitialized=True)
                implementation = PreparedImplementation(workload, "Liger" if is_liger else name)
                call = implementation.bind_inputs(workload.make_inputs())
                start = time.perf_counter()
                with record_launches() as launches:
                    call()
                if not is_liger:
                    row.figures = {"launches": len(launches), "first call s": time.perf_counter() - start}
                    kernels_by_hash |= {launch.compiled.hash: launch.compiled for launch in launches}
                    if not launches:
                        raise RuntimeError("no kernel was launched")
                # Compiled cases and modules are not timed: CPU copies and matmuls would dominate their host time.
                if not case.compiled and case.workload not in MODULE_WORKLOADS:
                    functions[name] = timing.chain_calls([call] * calls_per_iteration)
        for name, seconds in timing.measure_interleaved(functions, timing.measure_host_time).items():
            rows[name].wall_us = 1e6 * seconds / calls_per_iteration
    return [*rows.values(), *(_make_kernel_row(case, kernel) for kernel in kernels_by_hash.values())]
