"""The self-test case on which the fused decode kernel is compared with separate append, decode and merge launches.

The interpreter tests the kernel's arithmetic and options. Only a GPU can show that the arrival counters synchronize its
programs, so the case has many programs, long and short sequences, and one sequence that overflows the cache.
"""

import math

import torch

from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.cache.fused_decode import count_arrival_counters
from flashpos_kernels.cache.launchers import CacheTensors, StepSettings, StepTensors, plan_cache_step
from flashpos_kernels.cache.metadata import KEY_NORM_BLOCK
from flashpos_kernels.position.rotation import Rotation
from flashpos_kernels.runtime.codegen import TensorGroups
from flashpos_kernels.runtime.self_test import SelfTestCase

_CAPACITY = 1536
_LENGTHS = 1531, 0, 700, _CAPACITY, 128, 47
_NUM_KV_HEADS = 2
_PAGE_SIZE = KEY_NORM_BLOCK


def make_self_test_case(
    dtype_name: str,
    fp8: bool,
    group_size: int,
    head_dim: int,
    value_dim: int,
    rotary_dim: int,
    interleaved: bool,
    paged: bool,
    single_sequence: bool,
    device: torch.device,
) -> SelfTestCase:
    """Return one decode step with seeded inputs. The parameters before `device` are a `FusedDecodeSelfTestKey`."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.tensor(_LENGTHS[:1] if single_sequence else _LENGTHS, dtype=torch.int32)
    batch_size = len(lengths)

    def sample_normal(num_tokens: int, num_heads: int, dim: int) -> torch.Tensor:
        return torch.randn(batch_size, num_tokens, num_heads, dim, generator=generator, dtype=torch.float32)

    q = sample_normal(1, _NUM_KV_HEADS * group_size, head_dim)
    k = sample_normal(1, _NUM_KV_HEADS, head_dim)
    v = sample_normal(1, _NUM_KV_HEADS, value_dim)
    keys = sample_normal(_CAPACITY, _NUM_KV_HEADS, head_dim)
    values = sample_normal(_CAPACITY, _NUM_KV_HEADS, value_dim)
    is_unused = torch.arange(_CAPACITY) >= lengths[:, None]
    keys[is_unused] = values[is_unused] = math.nan
    block_table = None
    if paged:
        page_indices = torch.randperm(batch_size * _CAPACITY // _PAGE_SIZE, generator=generator)
        keys, values = (x.view(-1, _PAGE_SIZE, *x.shape[2:])[page_indices.argsort()] for x in (keys, values))
        block_table = page_indices.view(batch_size, -1).int()

    dtype = getattr(torch, dtype_name)
    cache_dtype = torch.float8_e4m3fn if fp8 else dtype
    cache = CacheTensors(
        keys=keys.to(cache_dtype),
        values=values.to(cache_dtype),
        lengths=lengths,
        failed=torch.zeros(batch_size, dtype=torch.bool),
        arrival_counters=torch.zeros(count_arrival_counters(batch_size), dtype=torch.int32),
    )
    cpu_groups: TensorGroups = StepTensors(q.to(dtype), k.to(dtype), v.to(dtype), block_table), cache
    tensor_groups = tuple(group._make(None if x is None else x.to(device) for x in group) for group in cpu_groups)
    settings = StepSettings(AttentionSettings(None, None, 0, None, False), return_lse=True)
    if not rotary_dim:
        return SelfTestCase(plan_cache_step, tensor_groups, (settings, None))
    frequency_table = torch.randint(-(2**62), 2**62, (2, rotary_dim // 2), generator=generator)
    rotation = Rotation(rotary_dim, interleaved)
    return SelfTestCase(plan_cache_step, tensor_groups, (settings, rotation), frequency_table.to(device))
