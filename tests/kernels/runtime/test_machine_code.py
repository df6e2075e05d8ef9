"""Dry runs of the Triton kernels that check their SASS: shared memory, spills, load widths and recompilation."""

import re

import pytest
import torch
import triton

import flashpos as fp
from flashpos_bench.simulation.dry_run import SHARED_KIB
from flashpos_bench.simulation.machine_code import disassemble_kernel
from flashpos_kernels.runtime.codegen import record_launches
from flashpos_kernels.runtime.launch import disable_kernels
from flashpos_kernels.runtime.tile_table import TileConfig, override_tile_configs

pytestmark = pytest.mark.dry_run
KERNELS_WITH_MAIN_LOOP = {"forward", "query_gradient", "key_gradient", "fused_decode"}
SLOPES = fp.alibi_slopes(4)


def make_empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def make_qkv(batch_size, seqlen, head_dim):
    return tuple(make_empty(batch_size, seqlen, num_heads, head_dim) for num_heads in (4, 2, 2))


def compile_kernels(call):
    """Return the machine code of each kernel that `call` launches, by name, with the sm90 kernel disabled."""
    with disable_kernels("engine"), record_launches() as launches:
        call()
    return {launch.name.removesuffix("_kernel"): disassemble_kernel(launch.compiled) for launch in launches}


def compile_forward(head_dim, slopes):
    return compile_kernels(lambda: fp.attention(*make_qkv(1, 2000, head_dim), causal=True, alibi_slopes=slopes))[
        "forward"
    ]


def run_training_step(head_dim, **options):
    out = fp.attention(
        *(x.requires_grad_() for x in make_qkv(1, 2000, head_dim)), causal=True, alibi_slopes=SLOPES, **options
    )
    out.backward(torch.empty_like(out))


def run_cache_step(seqlen, head_dim=128, **options):
    cache = fp.KVCache(1, 2048, 2, head_dim, **{"dtype": torch.bfloat16, **options})
    fp.cached_attention(
        *make_qkv(1, seqlen, head_dim), cache, rope=fp.Rope(head_dim, pairing="half"), alibi_slopes=SLOPES
    )


@pytest.mark.parametrize("sm", [80, 89, 100, 120, 90])
def test_main_kernels_fit_shared_memory_without_spills_or_narrow_loads(sm):
    """sm_89 and sm_120 have the least shared memory, and the largest head_dim needs the most."""
    head_dim = 256 if sm == 89 else 128

    def run_calls():
        run_training_step(head_dim, rope=fp.Rope(head_dim, pairing="interleaved"))
        run_cache_step(1, head_dim)

    kernels = compile_kernels(run_calls)
    assert set(kernels) == {
        "rope",
        "key_norms",
        "forward",
        "query_gradient",
        "key_gradient",
        "fused_decode_key_range",
        "fused_decode",
    }
    for name, code in kernels.items():
        assert code.shared_bytes <= SHARED_KIB[sm] * 1024, name
        if sm in (80, 90):
            assert bool(code.main_loops) == (name in KERNELS_WITH_MAIN_LOOP), (
                f"{name} has {len(code.main_loops)} main loops"
            )
            assert not code.load_widths[2], f"{name} has 2-byte loads"
            assert not any(loop.local_accesses for loop in code.main_loops), f"{name} spills in its loop"
    if sm >= 100 and triton.__version__.startswith(("3.6", "3.7")):
        assert not compile_kernels(lambda: fp.attention(*make_qkv(1, 40, 64)))["forward"].count("UTMALDG")
    assert not kernels["rope"].spill_bytes
    assert kernels["rope"].load_widths[16]


def test_serving_kernels_have_no_narrow_loads_or_loop_spills():
    cache, rope = fp.KVCache(2, 2048, 2, 128, dtype=torch.bfloat16, page_size=16), fp.Rope(128, pairing="half")
    new_qkv = [x[0] for x in make_qkv(1, 4, 128)]
    zeros = torch.zeros(4, dtype=torch.int32)
    table = cache.block_table

    def run_calls():
        fp.append_to_cache(*make_qkv(2, 1, 128), cache, rope=rope, k_norm=make_empty(128))
        fp.cached_attention(*new_qkv, cache, rope=rope, sequences=[1], new_lengths=[4], parents=[-1, 0, 0, 1])
        cache.keep([1], [[0, 2]])
        norms = torch.empty(cache.keys.shape[:3])
        fp.refresh_key_norms(cache.keys, norms)
        fp.paged_attention(new_qkv[0], cache.keys, cache.values, table, zeros[:3], zeros[:2], True, key_norms=norms)

    kernels = compile_kernels(run_calls)
    assert (
        " ".join(kernels)
        == "token_append assign_slots scatter decode merge compact refresh_key_norms paged_seqlen_info"
    )
    assert not any(code.load_widths[2] for code in kernels.values())
    (loop,) = kernels["decode"].main_loops
    assert loop.count("LDGSTS") and not loop.local_accesses


def test_forward_uses_wgmma_and_tma_and_alibi_adds_few_instructions():
    for head_dim in (64, 128):
        plain, alibi = compile_forward(head_dim, None), compile_forward(head_dim, SLOPES)
        for code in (plain, alibi):
            assert not code.spill_bytes, head_dim
            assert code.main_loops[0].count("HGMMA")
            assert code.main_loops[0].count("UTMALDG")
        assert len(alibi.main_loops[0]) <= 1.15 * len(plain.main_loops[0]), head_dim


def test_rope_issues_all_loads_before_it_rotates():
    for pairing, num_kv_heads in (("half", 32), ("interleaved", 8)):
        rope, k = fp.Rope(128, pairing=pairing), make_empty(1, 1, num_kv_heads, 128)
        code = compile_kernels(lambda: fp.apply_rope_(make_empty(1, 1, 32, 128), k, rope))["rope"]  # noqa: B023
        order = "".join(opcode[0] for opcode in code.opcodes if opcode.startswith(("LDG", "MUFU.SIN", "STG")))
        # Loads, then sines, then stores: once for Q and once for K.
        assert re.fullmatch("(L+M+S+){2}", order), order
        assert code.registers <= 72, "seven programs should fit on one SM"


def test_optional_features_compile():
    q, k, v = (x[0].requires_grad_() for x in make_qkv(1, 2000, 80))
    cu_seqlens, learned_slopes = torch.tensor([0, 2000]), SLOPES.clone().requires_grad_()
    options = {
        "window": (900, 900),
        "softcap": 30.0,
        "key_mask": torch.ones(2000, dtype=torch.bool),
        "sinks": learned_slopes,
    }

    def run_calls():
        results = fp.packed_attention(
            q, k, v, cu_seqlens, cu_seqlens, alibi_slopes=learned_slopes, return_lse=True, **options
        )
        torch.autograd.backward(results, [x.detach() for x in results])
        fp.merge_attention(results[:1] * 2, results[1:] * 2)
        fp.add_sinusoidal_(make_empty(1, 9, 1000), torch.arange(9))
        with override_tile_configs(forward=TileConfig(64, 32, 4, 2, use_fixed_max=1)):
            run_cache_step(300, 64, dtype=torch.float8_e4m3fn, page_size=16)

    assert {"varlen_seqlen_info", "seqlen_info", "sinusoidal", "commit"} <= set(compile_kernels(run_calls))


@disable_kernels("engine")
def test_new_lengths_and_amplitudes_do_not_recompile():
    rope, cache = fp.Rope(16, pairing="half"), fp.KVCache(1, 9000, 2, 16, dtype=torch.bfloat16)
    with record_launches() as launches:
        for seqlen in range(100, 165):
            fp.attention(
                *make_qkv(2, seqlen, 16), causal=True, rope=rope, positions=torch.ones(2, seqlen, dtype=torch.long)
            )
        # A search over scaling factors tries hundreds of frequencies and amplitudes.
        for amplitude in (1.0, 1.1, 1.2):
            scaled_rope = fp.Rope(
                16, pairing="half", scaling=fp.Frequencies([amplitude] * 8, attention_factor=amplitude)
            )
            fp.attention(
                *make_qkv(2, 100, 16), causal=True, rope=scaled_rope, positions=torch.ones(2, 100, dtype=torch.long)
            )
    assert len({launch.compiled.hash for launch in launches}) == 2
    with record_launches() as launches:
        for seqlen in [*range(1, 101), *[1] * 500]:
            fp.cached_attention(*make_qkv(1, seqlen, 16), cache, rope=rope)
    assert len({launch.compiled.hash for launch in launches}) <= 10


def test_grids_of_more_than_65535_programs_launch():
    """The null driver rejects a grid that a GPU would."""
    with disable_kernels("engine"), record_launches() as launches:
        fp.attention(*make_qkv(65536, 17, 16), causal=True)
        fp.attention(make_empty(10923, 1, 6, 16), *[make_empty(10923, 1, 6, 16)] * 2)
        for shape in ((65536, 1), (1, 65536)):
            fp.apply_rope_(*make_qkv(*shape, 16)[:2], fp.Rope(16, pairing="half"))
    assert {"forward_kernel", "rope_kernel"} <= {launch.name for launch in launches if launch.num_programs > 65535}
