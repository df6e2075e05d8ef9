"""The sm90 kernel's machine code, compiled for sm_90 and launched on a null driver."""

import itertools
import re
import warnings

import pytest
import torch

import flashpos as fp
from flashpos_bench.simulation.machine_code import disassemble_kernel
from flashpos_kernels.attention.sm90.self_test import make_self_test_case
from flashpos_kernels.runtime import launch
from flashpos_kernels.runtime.codegen import record_launches

pytestmark = pytest.mark.dry_run
SLOPES = fp.alibi_slopes(4)
# The fixed-max path: issue Q·Kᵀ, issue the previous tile's P·V, wait for Q·Kᵀ only, run the softmax, wait for P·V.
EXPECTED_ORDER = "ARRIVE HGMMA×8 ARRIVE HGMMA×8 WAIT1 EX2×64 WAIT0"
INSTRUCTION_LABELS = {
    "WARPGROUP.ARRIVE": "ARRIVE",
    "HGMMA": "HGMMA",
    r"WARPGROUP.DEPBAR.LE gsb0, 0x1": "WAIT1",
    r"WARPGROUP.DEPBAR.LE gsb0, 0x0": "WAIT0",
    "MUFU.EX2": "EX2",
    "LDL|STL": "SPILL",
}


def make_qkv(head_dim, batch_size=1, seqlen=2000):
    return [torch.empty(batch_size, seqlen, num_heads, head_dim, dtype=torch.bfloat16) for num_heads in (4, 2, 2)]


def compile_sm90_kernel(call):
    """Return the compiled sm90 kernel that `call` launches, and assert that its self-test runs the same binary."""
    with warnings.catch_warnings(action="error", category=RuntimeWarning), record_launches() as launches:
        call()
    sm90_launch = launches[-1]
    assert sm90_launch.name == "sm90_forward_kernel"
    specialization = sm90_launch.self_test.specializations[0]
    case = make_self_test_case(*specialization, torch.device("cpu"))
    tested_hashes = []
    launch.build_plan(
        launch.get_current_target(), *case[:4], lambda record, _: tested_hashes.append(record.compiled.hash)
    )
    assert tested_hashes == [sm90_launch.compiled.hash], specialization
    return sm90_launch.compiled


def describe_instruction_order(loop):
    """Return the run-length encoded labels of the instructions of `loop` that match INSTRUCTION_LABELS."""
    labels = (
        label
        for instruction in loop.instructions
        for pattern, label in INSTRUCTION_LABELS.items()
        if re.match(pattern, instruction)
    )
    runs = ((label, len(list(run))) for label, run in itertools.groupby(labels))
    return " ".join(label if count == 1 else f"{label}×{count}" for label, count in runs)


@pytest.mark.parametrize(
    "options", [{}, {"alibi_slopes": SLOPES}, {"rope": fp.Rope(128, pairing="half")}], ids=["plain", "ALiBi", "RoPE"]
)
def test_mainloop_overlaps_softmax_with_previous_pv_gemm(options):
    compiled = compile_sm90_kernel(lambda: fp.attention(*make_qkv(128), causal=True, **options))
    orders = [describe_instruction_order(loop) for loop in disassemble_kernel(compiled).main_loops]
    assert [order[: len(EXPECTED_ORDER)] for order in orders] == [EXPECTED_ORDER] * 2, orders


def test_kernel_is_not_specialized_on_causality_packing_sinks_or_strides():
    causal = compile_sm90_kernel(lambda: fp.attention(*make_qkv(128), causal=True))
    cu_seqlens = torch.tensor([0, 700, 2000])
    packed_qkv = [x[0] for x in make_qkv(128)]
    packed = compile_sm90_kernel(lambda: fp.packed_attention(*packed_qkv, cu_seqlens, cu_seqlens, sinks=SLOPES))
    assert packed.hash == causal.hash
    sliced_qkv = [x[:, :17, :1] for x in make_qkv(128, batch_size=3)]
    windowed = compile_sm90_kernel(lambda: fp.attention(*sliced_qkv, window=(1, 16)))
    assert windowed.hash == causal.hash


def test_padded_head_dim_has_no_2_byte_stores():
    cache = fp.KVCache(1, 2048, 2, 72, dtype=torch.bfloat16, page_size=48)
    key_mask = torch.ones(1, 4001, dtype=torch.bool)[:, 1::2]
    compiled = compile_sm90_kernel(lambda: fp.cached_attention(*make_qkv(72), cache, key_mask=key_mask, softcap=30.0))
    assert not disassemble_kernel(compiled).count("STG.E.U16")
