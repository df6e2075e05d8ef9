"""Strided tensor views as kernel arguments, and loads and stores along their channel dimension.

Nested tuples: inside a loop or a branch, Triton 3.6 can lose a stride of 1 that an argument holds two tuples deep.
A kernel that uses one there first assigns the argument to itself, which turns such constants into run-time values.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.runtime.plan import Buffer
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt


class TensorView(NamedTuple):
    """A pointer and the strides of [batch, tokens, heads, channels].

    Variable-length (packed) tokens are a batch of one. In a paged cache, the batch dimension indexes pages.
    """

    base: Buffer
    batch_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int


def make_view(buffer: Buffer) -> TensorView:
    """View a tensor of up to four dimensions. fp8 is viewed as uint8, for `decode_e4m3` and `encode_e4m3`."""
    if buffer.dtype == torch.float8_e4m3fn:
        buffer = replace(buffer, dtype=torch.uint8)
    return TensorView(buffer, *buffer.broadcast_strides(4))


def make_per_slot_view(buffer: Buffer) -> TensorView:
    """View a cache's scales or key norms, [batch or pages, slots or blocks, heads]."""
    batch_stride, slot_stride, head_stride = buffer.strides[:3]
    return TensorView(buffer, UnspecializedInt(batch_stride), slot_stride, UnspecializedInt(head_stride), 0)


def make_lse_view(buffer: Buffer) -> TensorView:
    """View one scalar for each query, such as the LSE: [batch, heads, queries] or [heads, tokens]."""
    batch_stride, head_stride, _ = buffer.broadcast_strides(3)
    return TensorView(buffer, UnspecializedInt(batch_stride), buffer.strides[-1], UnspecializedInt(head_stride), 0)


@triton.jit
def get_row_pointers(view: TensorView, batch_index: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Return pointers to channel 0. Offsets are int64, since any of them may exceed 2^31 elements."""
    batch_pointer = view.base + tl.cast(batch_index, tl.int64) * view.batch_stride
    head_pointer = batch_pointer + tl.cast(head, tl.int64) * view.head_stride
    return head_pointer + tl.cast(token, tl.int64) * view.token_stride


@triton.jit
def load_channels(
    row_pointers: tl.tensor,
    channel_stride: tl.tensor,
    mask: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load COUNT channels from channel START, zero-padded to WIDTH.

    `row_pointers` and `mask` have a last dimension of 1. Masked rows are zeros, and `mask` may be None.
    """
    channel = tl.arange(0, WIDTH)
    pointers = row_pointers + (channel + START).to(tl.int64) * channel_stride
    if mask is None and COUNT == WIDTH:
        return tl.load(pointers)
    elif mask is None:
        return tl.load(pointers, channel < COUNT, other=0)
    else:
        return tl.load(pointers, mask & (channel < COUNT), other=0)


@triton.jit
def store_channels(
    row_pointers: tl.tensor,
    channel_stride: tl.tensor,
    mask: tl.tensor,
    tile: tl.tensor,
    START: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Store the first COUNT channels of `tile` from channel START, in the rows where `mask` is True."""
    channel = tl.arange(0, tile.shape[-1])
    pointers = row_pointers + (channel + START).to(tl.int64) * channel_stride
    tl.store(pointers, tile, mask & (channel < COUNT))
