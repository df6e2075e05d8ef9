"""Merging partial attention results over disjoint sets of keys, weighted by their LSE."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.memory.tensor_view import store_channels
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div, next_power_of_two


class PartialResults[T](NamedTuple):
    """The stacked partial results. Both tensors are contiguous."""

    outs: T  # [parts, batch, queries, heads, dim]
    lses: T  # [parts, batch, heads, queries]


class MergeConfig(NamedTuple):
    """The merge loads tiles of [parts_per_step, rows, padded_dim]."""

    parts_per_step: int
    rows: int
    dim: int
    padded_dim: int


@triton.jit
def merge_partial_results(
    out_pointers: tl.tensor,
    lse_pointers: tl.tensor,
    row_mask: tl.tensor,
    num_parts: tl.tensor,
    part_stride: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the merged [rows, padded_dim] output and its LSE, by an online softmax over the parts in a fixed order.

    The pointers address each row in part 0, and parts are `part_stride` rows apart. The output of a part whose LSE is
    −inf is ignored, even if it is NaN.
    """
    part = tl.arange(0, CONFIG.parts_per_step)[:, None, None]
    channel = tl.arange(0, CONFIG.padded_dim)[None, None, :]
    out_pointers = out_pointers[None, :, None] + channel
    lse_pointers = lse_pointers[None, :, None]
    row_mask = row_mask[None, :, None]
    row_max = tl.full((1, CONFIG.rows, 1), float("-inf"), tl.float32)
    row_sum = tl.zeros((1, CONFIG.rows, 1), tl.float32)
    acc = tl.zeros((1, CONFIG.rows, CONFIG.padded_dim), tl.float32)
    for first_part in tl.range(0, num_parts, CONFIG.parts_per_step, num_stages=1):
        mask = (part < num_parts - first_part) & row_mask
        step_offset = tl.cast(first_part, tl.int64) * part_stride
        part_offset = part.to(tl.int64) * part_stride
        # ".cg" bypasses L1, which is not coherent: another program of this launch may have written the parts.
        lse = tl.load(lse_pointers + step_offset + part_offset, mask, other=float("-inf"), cache_modifier=".cg")
        part_pointers = out_pointers + step_offset * CONFIG.dim + part_offset * CONFIG.dim
        out = tl.load(part_pointers, mask & (channel < CONFIG.dim), other=0, cache_modifier=".cg")
        new_row_max = tl.maximum(row_max, tl.max(lse, 0, keep_dims=True))
        safe_row_max = tl.where(new_row_max == float("-inf"), 0.0, new_row_max)
        weights = tl.exp(lse - safe_row_max)
        rescale_factor = tl.exp(row_max - safe_row_max)
        out = tl.where(lse == float("-inf"), 0.0, out.to(tl.float32))
        acc = acc * rescale_factor + tl.sum(weights * out, 0, keep_dims=True)
        row_sum = row_sum * rescale_factor + tl.sum(weights, 0, keep_dims=True)
        row_max = new_row_max
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    merged_out = tl.reshape(acc / row_sum, (CONFIG.rows, CONFIG.padded_dim))
    merged_lse = tl.reshape(row_max + tl.log(row_sum), (CONFIG.rows,))
    return merged_out, merged_lse


@triton.jit
def merge_attention_kernel(
    partial_outs: tl.tensor,
    partial_lses: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    num_parts: tl.tensor,
    num_rows: tl.tensor,
    seqlen_q: tl.tensor,
    num_heads: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Merge CONFIG.rows rows. Outputs are ordered [batch, queries, heads], and LSEs [batch, heads, queries]."""
    row = tl.program_id(0) * CONFIG.rows + tl.arange(0, CONFIG.rows)
    batch_index = row // (seqlen_q * num_heads)
    batch_head_index = batch_index * num_heads + row % num_heads
    lse_index = batch_head_index * seqlen_q + row // num_heads % seqlen_q
    out_offset = row.to(tl.int64) * CONFIG.dim
    merged_out, merged_lse = merge_partial_results(
        partial_outs + out_offset, partial_lses + lse_index, row < num_rows, num_parts, num_rows, CONFIG
    )
    tl.store(lse + lse_index, merged_lse, row < num_rows)
    store_channels(out + out_offset[:, None], 1, (row < num_rows)[:, None], merged_out, 0, CONFIG.dim)


def plan_merge_attention(plan: Plan, parts: PartialResults[Buffer]) -> tuple[Buffer, Buffer]:
    """Add the launch of `merge_attention_kernel` to `plan`, and return the merged output and LSE."""
    assert parts.outs.is_contiguous() and parts.lses.is_contiguous()
    num_parts, batch_size, seqlen_q, num_heads, dim = parts.outs.shape
    out = plan.allocate_output(parts.outs.shape[1:], parts.outs.dtype)
    lse = plan.allocate_output(parts.lses.shape[1:], torch.float32)
    num_rows = batch_size * seqlen_q * num_heads
    config = MergeConfig(parts_per_step=2, rows=16, dim=dim, padded_dim=next_power_of_two(dim))
    sizes = map(UnspecializedInt, (num_parts, num_rows, seqlen_q, num_heads))
    plan.launch(merge_attention_kernel, ceil_div(num_rows, config.rows), *parts, out, lse, *sizes, config)
    return out, lse
