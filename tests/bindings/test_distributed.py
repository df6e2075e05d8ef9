"""Tensor and context parallelism, in gloo processes on loopback."""

import contextlib
import datetime
import os

import pytest
import torch
import torch.distributed as dist

import flashpos as fp
from flashpos.distributed import context_parallel_attention, tensor_parallel_slopes
from subprocesses import run_in_subprocesses, start_subprocess
from support import ROOT, run_python


def initialize_rank(store_path, rank, world_size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store_path.as_uri(), datetime.timedelta(seconds=120), world_size, rank)


@pytest.fixture(scope="module", params=[2, 4])
def rank_processes(request, tmp_path_factory):
    store_path, world_size = tmp_path_factory.mktemp("gloo") / "store", request.param
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(start_subprocess(initialize_rank, store_path, rank, world_size))
            for rank in range(world_size)
        ]


def make_qkv():
    torch.manual_seed(0)
    return [torch.randn(2, 23, heads, dim, requires_grad=True) for heads, dim in ((16, 16), (8, 16), (8, 8))]


def get_shard(x, axis=1):
    return x.tensor_split(dist.get_world_size(), axis)[dist.get_rank()]


def assert_matches_single_process(position_kind):
    qkv, rope = make_qkv(), fp.Rope(16, pairing="half", scaling=fp.DynamicNTK(2, 8))
    if position_kind == "tensor":
        options = {"window": (6, 2), "softcap": 5.0, "rope": rope.at_length(40)}
        per_token_options = {"positions": torch.randint(0, 99, (2, 23)), "key_mask": torch.rand(2, 23) > 0.2}
        lengths = [len(part) for part in torch.arange(23).tensor_split(dist.get_world_size())]
    else:
        slopes, sinks = fp.alibi_slopes(16).requires_grad_(), torch.randn(16, requires_grad=True)
        options = {"causal": True, "rope": rope, "alibi_slopes": slopes, "sinks": sinks}
        if position_kind == "offset":
            options |= {"rope": rope.at_length(28), "positions": 5}
        per_token_options, lengths = {}, None
    leaves = [*qkv, *(x for x in options.values() if torch.is_tensor(x))]
    out, lse = fp.attention(*qkv, return_lse=True, **options, **per_token_options)
    expected = torch.autograd.grad(out.sin().sum() + lse.exp().sum(), leaves)

    options |= {name: get_shard(x) for name, x in per_token_options.items()}
    local_out, local_lse = context_parallel_attention(
        *map(get_shard, qkv), return_lse=True, slice_lengths=lengths, **options
    )
    torch.testing.assert_close((local_out, local_lse), (get_shard(out), get_shard(lse, 2)))
    gradients = [x.contiguous() for x in torch.autograd.grad(local_out.sin().sum() + local_lse.exp().sum(), leaves)]
    for gradient in gradients:
        dist.all_reduce(gradient)
    torch.testing.assert_close(gradients, list(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("position_kind", ["default", "offset", "tensor"])
def test_context_parallel_attention_matches_a_single_process(rank_processes, position_kind):
    run_in_subprocesses(rank_processes, assert_matches_single_process, position_kind=position_kind)


def assert_invalid_calls_raise():
    (q, k, v), rank = map(get_shard, make_qkv()), dist.get_rank()
    with pytest.raises(ValueError, match=f"divisible by the world size, {dist.get_world_size()}, got 3"):
        context_parallel_attention(q[:, :, :3], k[:, :, :3], v[:, :, :3])
    with pytest.raises(ValueError, match="sinks must have shape"):
        context_parallel_attention(q, k, v, sinks=torch.zeros(3) if rank == 1 else None)
    with pytest.raises(ValueError, match="at_length"):
        context_parallel_attention(q, k, v, rope=fp.Rope(16, pairing="half", scaling=fp.DynamicNTK(2, 8)), positions=5)
    with pytest.raises(ValueError, match="must agree"):
        context_parallel_attention(*(x[: 1 + (rank == 0)] for x in (q, k, v)))


def test_all_ranks_raise_together(rank_processes):
    run_in_subprocesses(rank_processes, assert_invalid_calls_raise)


def assert_default_slopes_match_shard():
    assert torch.equal(tensor_parallel_slopes(16), get_shard(fp.alibi_slopes(16), 0))


def test_slopes_default_to_the_process_groups_rank(rank_processes):
    run_in_subprocesses(rank_processes, assert_default_slopes_match_shard)


def test_example_matches_a_single_process(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    script = ROOT / "docs/examples/context_parallel.py"
    output = run_python("-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", script)
    assert output.count("equal the single-process result") == 2


def test_rank_gets_a_contiguous_shard_of_the_slopes():
    assert tensor_parallel_slopes(8, rank=1, world_size=2).tolist() == [2**-5, 2**-6, 2**-7, 2**-8]
    with pytest.raises(ValueError, match="divisible by the world size, 3,"):
        tensor_parallel_slopes(8, rank=1, world_size=3)
