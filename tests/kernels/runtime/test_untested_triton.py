"""On an untested Triton release, every call goes through `kernel[grid](...)` or raises an error that says so."""

import warnings
from unittest.mock import patch

import pytest
import torch
import triton

import flashpos as fp
from flashpos_bench.simulation.dry_run import SHARED_KIB
from flashpos_bench.simulation.launch_recorder import recorder
from flashpos_kernels.runtime.codegen import record_launches
from flashpos_kernels.runtime.launch import clear_plan_cache
from flashpos_kernels.runtime.tile_table import TileConfig, override_tile_configs
from support import run_python

UNTESTED_VERSION = "3.10.0a0+git1234"
dry_run_untested = pytest.mark.dry_run(triton_version=UNTESTED_VERSION)
ROPE, SLOPES = fp.Rope(16, pairing="half"), fp.alibi_slopes(1)


def make_qkv(*shape, head_dim=16):
    return [torch.zeros(*shape, 1, head_dim, dtype=torch.float16) for _ in range(3)]


def make_indices(*values):
    return torch.tensor(values, dtype=torch.int32)


def run_rope():
    fp.apply_rope_(*make_qkv(1, 1)[:2], ROPE, 1)
    fp.apply_rope(*make_qkv(1, 1)[:2], fp.RopeTables(*torch.zeros(2, 1, 8), head_dim=16, pairing="half"))
    fp.add_sinusoidal_(torch.zeros(1, 1, 16), 1)


def run_training():
    for query_count, key_count, options in ((1, 1, {"window": (1, 1), "dropout": 0.5}), (17, 1100, {})):
        q, k, v = make_qkv(1, query_count)[0].requires_grad_(), *make_qkv(1, key_count)[:2]
        key_mask = torch.ones(1, key_count, dtype=torch.bool)
        out, lse = fp.attention(q, k, v, alibi_slopes=SLOPES, key_mask=key_mask, return_lse=True, **options)
        out.sum().backward()
    fp.merge_attention([out, out], [lse, lse])


def run_packed():
    q, k, v = make_qkv(1)
    fp.packed_attention(q.requires_grad_(), k, v, make_indices(0, 1), make_indices(0, 1), rope=ROPE).sum().backward()


def run_cache_steps():
    for options in ({}, {"page_size": 2048, "dtype": torch.float8_e4m3fn}):
        cache = fp.KVCache(1, 2048, 1, 16, **{"dtype": torch.float16, **options})
        fp.append_to_cache(*make_qkv(1, 1), cache, rope=ROPE)
        fp.cached_attention(*make_qkv(1, 1), cache, rope=ROPE, alibi_slopes=SLOPES)
    fp.cached_attention(*make_qkv(1), cache, rope=ROPE, sequences=[0], new_lengths=[1], parents=[-1])
    cache.keep([0], [[0]])


def run_paged_steps():
    (keys, values, _), key_norms = make_qkv(1, 2048), torch.zeros(1, 2048, 1)
    fp.write_to_pages(*make_qkv(1), keys, values, make_indices(0), key_norms=key_norms)
    fp.refresh_key_norms(keys, key_norms, make_indices(0))
    for token_count in (1, 17):
        batch_metadata = make_indices(0)[None], make_indices(0, token_count), make_indices(token_count)
        fp.paged_attention(
            make_qkv(token_count)[0], keys, values, *batch_metadata, True, alibi_slopes=SLOPES, key_norms=key_norms
        )


@dry_run_untested
@pytest.mark.parametrize("run_calls", [run_rope, run_training, run_packed, run_cache_steps, run_paged_steps])
def test_every_launch_uses_public_api_and_compiles_with_sizes_of_one(run_calls):
    """The public launcher turns each integer that equals 1 into a constant, which has none of a tensor's methods."""
    with (
        patch.object(triton.JITFunction, "run", autospec=True, side_effect=triton.JITFunction.run) as public_launch,
        recorder.record_launches() as driver_launches,
        warnings.catch_warnings(action="ignore"),
    ):
        run_calls()
    kernel_names = [launch.name for launch in driver_launches]
    assert kernel_names and [call.args[0].__name__ for call in public_launch.call_args_list] == kernel_names
    assert not {"sm90_forward_kernel", "fused_decode_kernel"} & set(kernel_names)


@dry_run_untested
def test_num_stages_is_lowered_until_kernel_fits_shared_memory():
    with (
        override_tile_configs(forward=TileConfig(64, 128, 4, 4)),
        record_launches() as launches,
        warnings.catch_warnings(action="ignore"),
    ):
        fp.attention(*make_qkv(1, 40, head_dim=128))
    assert launches[-1].options["num_stages"] < 4
    assert launches[-1].compiled.metadata.shared <= SHARED_KIB[90] * 1024


@dry_run_untested
def test_launch_error_names_the_triton_release():
    clear_plan_cache()
    with patch.object(triton.JITFunction, "run", side_effect=TypeError("a changed interface")):
        with pytest.raises(RuntimeError, match=r"rope_kernel: Triton 3\.10\.0a0.* tested releases, 3\.6 to 3\.9"):
            run_rope()


def test_results_match_reference():
    script = f"""
import os, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.update(FLASHPOS_BACKEND="triton", TRITON_INTERPRET=str(int(device == "cpu")))
import triton
triton.__version__ = {UNTESTED_VERSION!r}
import flashpos as fp
q, k, v = torch.randn(3, 1, 41, 1, 64, device=device).half()
options = dict(rope=fp.Rope(64, pairing="half"), alibi_slopes=fp.alibi_slopes(1, device=device))
cache = fp.KVCache(1, 64, 1, 64, device=device, dtype=torch.float16)
spans = slice(40), slice(40, 41)
steps = [fp.cached_attention(q[:, span], k[:, span], v[:, span], cache, **options) for span in spans]
expected = fp.reference.attention(q.double(), k.double(), v.double(), causal=True, **options)
print((torch.cat(steps, 1) - expected).abs().max().item())
"""
    assert float(run_python("-c", script)) < 4e-3
