"""The self-test case on which each specialization of the sm90 kernel is compared with the Triton forward kernel."""

import math
from typing import NamedTuple

import torch

from flashpos_kernels.attention.common.arguments import AttentionProblem
from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.dispatch import select_kernel
from flashpos_kernels.attention.launchers import (
    AttentionTensors,
    make_dispatch_inputs,
    plan_attention,
    plan_problem,
    plan_rope_attention,
    plan_selected_kernel,
)
from flashpos_kernels.attention.sm90.config import Sm90Specialization
from flashpos_kernels.memory.tensor_view import make_view
from flashpos_kernels.memory.tile_loader import make_block_table
from flashpos_kernels.position.rope import AngleTensors
from flashpos_kernels.position.rotation import Rotation
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.self_test import SelfTestCase

# Some queries have unmasked tiles on both sides of the diagonal, and the window is wide enough for tile pruning.
_SEQLEN_Q, _SEQLEN_K, _WINDOW = 380, 1200, (900, 360)
_SHORT_SEQLEN_K = 333  # The second sequence ends inside a key tile.
_NUM_PROGRAMS = 3  # Few enough that each program processes several work tiles.
# One key scores this much above the others, which overflows the fixed-max path in both fp16 and bf16.
_OUTLIER_SCORE, _OUTLIER_KEY_INDEX = 45.0, 700


class _PagedKv[T](NamedTuple):
    keys: T
    values: T
    block_table: T


def _plan_paged_attention(
    plan: Plan, tensors: AttentionTensors[Buffer], paged_kv: _PagedKv[Buffer], settings: AttentionSettings
) -> tuple[Buffer, Buffer]:
    """Plan the same launches as `plan_attention`, but read K and V from `paged_kv`."""
    page_size = int(paged_kv.keys.shape[1])
    dispatch_inputs = make_dispatch_inputs(tensors, settings)
    dispatch_inputs = dispatch_inputs._replace(k=paged_kv.keys, v=paged_kv.values, page_size=page_size)
    selection = select_kernel(dispatch_inputs, plan.target)
    inputs, batch, score_params, config = plan_problem(plan, tensors, settings, selection)
    block_table = make_block_table(paged_kv.block_table, paged_kv.keys)
    inputs = inputs._replace(k=make_view(paged_kv.keys), v=make_view(paged_kv.values), pages=block_table)
    problem = AttentionProblem(inputs, batch, score_params, config._replace(page_size=page_size))
    return plan_selected_kernel(plan, selection, problem)


def _make_paged_kv(
    tensors: AttentionTensors[torch.Tensor], page_size: int, generator: torch.Generator
) -> _PagedKv[torch.Tensor]:
    """Copy K and V to randomly ordered pages, with NaN in the unused slots."""
    pages_per_sequence = math.ceil(_SEQLEN_K / page_size)
    page_indices = torch.randperm(2 * pages_per_sequence, generator=generator).to(tensors.q.device)
    padding = 0, 0, 0, 0, 0, pages_per_sequence * page_size - _SEQLEN_K

    def scatter_to_pages(x: torch.Tensor) -> torch.Tensor:
        pages = torch.nn.functional.pad(x, padding, value=math.nan).view(-1, page_size, *x.shape[2:])
        return pages[page_indices.argsort()]

    block_table = page_indices.view(2, pages_per_sequence).int()
    return _PagedKv(scatter_to_pages(tensors.k), scatter_to_pages(tensors.v), block_table)


def _make_tensors(
    specialization: Sm90Specialization, generator: torch.Generator, device: torch.device
) -> AttentionTensors:
    """Return two sequences with 2 query heads and 1 KV head, one outlier key, and NaN in all masked keys."""
    head_dim, value_dim = specialization.head_dim, specialization.value_dim
    shapes = (_SEQLEN_Q, 2, head_dim), (_SEQLEN_K, 1, head_dim), (_SEQLEN_K, 1, value_dim)
    q, k, v = (torch.randn(2, *shape, generator=generator, dtype=torch.float32) for shape in shapes)
    # The outlier lies along the last channel, which is nonzero only in the first query head.
    q[..., -1] = torch.tensor([4.0, 0.0])
    k[..., -1] = 0
    k[0, _OUTLIER_KEY_INDEX, :, -1] = _OUTLIER_SCORE * math.sqrt(head_dim) / 4

    key_lengths = torch.tensor([_SEQLEN_K, _SHORT_SEQLEN_K])
    is_unmasked = torch.arange(_SEQLEN_K) < key_lengths[:, None]
    if specialization.key_mask:
        is_unmasked[0, :150] = False
        is_unmasked[1] &= torch.rand(_SEQLEN_K, generator=generator) < 0.7
    k[~is_unmasked] = v[~is_unmasked] = math.nan

    q, k, v = (x.to(getattr(torch, specialization.dtype)) for x in (q, k, v))
    alibi_slopes = torch.tensor([2.0**-8, 0.25]) if specialization.alibi else None
    sinks = torch.tensor([-math.inf, 1.0])
    key_mask = is_unmasked if specialization.key_mask else None
    tensors = q, k, v, alibi_slopes, sinks, key_mask, key_lengths
    return AttentionTensors(*(None if x is None else x.to(device) for x in tensors))


def make_self_test_case(
    *arguments: *tuple[str, int, int, bool, bool, bool, int, str, bool, torch.device],
) -> SelfTestCase:
    """Return the case for one specialization. `arguments` are an `Sm90Specialization`'s fields and a device."""
    specialization, device = Sm90Specialization(*arguments[:-1]), arguments[-1]
    generator = torch.Generator().manual_seed(0)
    tensors = _make_tensors(specialization, generator, device)
    skip_tiles = not specialization.page_size and not specialization.pairing
    settings = AttentionSettings(None, *_WINDOW, 50.0 if specialization.softcap else None, skip_tiles)
    if specialization.page_size:
        paged_kv = _make_paged_kv(tensors, specialization.page_size, generator)
        return SelfTestCase(_plan_paged_attention, (tensors, paged_kv), (settings,), num_sms=_NUM_PROGRAMS)
    if not specialization.pairing:
        return SelfTestCase(plan_attention, (tensors,), (settings,), num_sms=_NUM_PROGRAMS)

    frequency_table = torch.randint(-(2**62), 2**62, (2, specialization.head_dim // 2), generator=generator)
    frequency_table[0, -1] = 0  # The pair that holds the outlier has frequency 0.
    frequency_table[1] = 0  # Every pair uses position axis 0.
    positions, offset = None, 2**33 + 5
    if specialization.positions:
        positions, offset = torch.randint(2**40, (2, _SEQLEN_K), generator=generator).to(device), 0
    rotation = Rotation(specialization.head_dim, specialization.pairing == "interleaved", 1.125)
    tensor_groups = tensors, AngleTensors(positions=positions)
    return SelfTestCase(
        plan_rope_attention, tensor_groups, (settings, rotation), frequency_table.to(device), offset, _NUM_PROGRAMS
    )
