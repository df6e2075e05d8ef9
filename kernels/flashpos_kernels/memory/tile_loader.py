"""Loads tiles of one head of one sequence, with TMA or with pointers, from a strided tensor or a paged KV cache."""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.memory.head_tiles import dequantize_tile, get_main_width, load_head
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers
from flashpos_kernels.runtime.plan import Buffer, DescriptorSpec, Target
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt
from flashpos_kernels.runtime.tile_table import TileConfig
from flashpos_kernels.runtime.triton_private import HAS_BLACKWELL_TMA_WORKAROUND

# Some drivers encode the descriptor of a smaller strided tensor incorrectly on Blackwell.
_MIN_BLACKWELL_TMA_BYTES = 0 if HAS_BLACKWELL_TMA_WORKAROUND else 128 << 10
# TMA requires strides that are multiples of 16 bytes and below 2^40 bytes. These are their bits, in 2-byte elements.
_VALID_TMA_STRIDE_BITS = 2**39 - 8


class BlockTable(NamedTuple):
    """A block table, [sequences, max pages per sequence], and the number of pages in the pool."""

    table: Buffer
    sequence_stride: UnspecializedInt
    entry_stride: int
    num_pages: UnspecializedInt


class TileLoader(NamedTuple):
    """The location of one head of one sequence."""

    view: TensorView
    descriptor: tl.tensor_descriptor | None  # None for pointer loads.
    block_table: BlockTable | None  # None unless the tensor is paged.
    batch_index: tl.tensor  # The row of the block table, if the tensor is paged.
    token_offset: tl.tensor  # The sequence's first token in a variable-length batch.
    head: tl.tensor
    scales: TensorView | None  # None unless the view is fp8 with a scale for each token and head.


def make_block_table(table: Buffer | None, pool: Buffer) -> BlockTable | None:
    if table is None:
        return None
    return BlockTable(table, UnspecializedInt(table.strides[0]), table.strides[1], UnspecializedInt(pool.shape[0]))


def get_num_stages(tile_config: TileConfig, block_table: BlockTable | None) -> int:
    """Return the `num_stages` that pipelines tile loads to the configured depth.

    Triton divides the stages between the loads of page indices and the loads of tiles, so a paged tensor needs more.
    """
    return 2 * tile_config.num_stages - 1 if block_table else tile_config.num_stages


def make_tma_descriptor(target: Target, x: Buffer, block_size: int) -> DescriptorSpec | None:
    """Describe tiles of `block_size` tokens of one head. Return None if the GPU or the layout does not support TMA."""
    shape = [1, *x.shape][-4:]
    # A descriptor needs a valid stride even for a dimension of size 1.
    strides = [stride if size > 1 else 16 for size, stride in zip(shape, x.broadcast_strides(4), strict=True)]
    if target.arch < 90 or x.dtype.itemsize != 2 or x.misalignment or strides[3] != 1 or not all(shape):
        return None
    if any(stride & ~_VALID_TMA_STRIDE_BITS or not stride for stride in strides[:3]):
        return None
    if target.arch >= 100 and x.nbytes < _MIN_BLACKWELL_TMA_BYTES:
        return None
    return DescriptorSpec(x, shape, strides, [1, block_size, 1, get_main_width(shape[3])])


@triton.jit
def load_page_indices(block_table: BlockTable, row: tl.tensor, entry: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load `block_table[row, entry]` without validating it: an index may be out of range. `mask` may be None."""
    row_pointer = block_table.table + row.to(tl.int64) * block_table.sequence_stride
    pointers = row_pointer + entry * block_table.entry_stride
    if mask is None:
        return tl.load(pointers)
    else:
        return tl.load(pointers, mask, other=0)


@triton.jit
def get_token_pointers(
    loader: TileLoader, view: TensorView, token: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    """Return pointers to the sequence's tokens in `view`: `loader.view`, or a tensor with the same paging."""
    if loader.block_table is None:
        return get_row_pointers(view, loader.batch_index, loader.token_offset + token, loader.head)
    else:
        # Unsigned, so that the division is a shift and one minimum clamps both ends.
        slot = token.to(tl.uint32)
        entry = (slot // PAGE_SIZE).to(tl.int32)
        page = load_page_indices(loader.block_table, loader.batch_index, entry, mask).to(tl.uint32)
        # A sequence with an out-of-range page is already marked invalid. The clamp only keeps the access in bounds.
        page = tl.minimum(page, tl.cast(loader.block_table.num_pages - 1, tl.uint32)).to(tl.int32)
        return get_row_pointers(view, page, (slot % PAGE_SIZE).to(tl.int32), loader.head)


@triton.jit
def load_tile(
    loader: TileLoader,
    tile_start: tl.tensor,
    mask: tl.tensor,
    ALLOW_TMA: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD: tl.constexpr,
    DTYPE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Load a head tile of BLOCK_SIZE tokens from token `tile_start`, dequantizing fp8 to DTYPE.

    `mask` is None for a full tile. Pointer loads return zeros for masked rows, but TMA does so only past the end of the
    tensor. Since 0 × NaN is NaN, ALLOW_TMA must be False wherever another masked row could reach the result.
    """
    if loader.descriptor is not None and ALLOW_TMA:
        block = loader.descriptor.load([loader.batch_index, loader.token_offset + tile_start, loader.head, 0])
        main = block.reshape(BLOCK_SIZE, HEAD.width)
    else:
        main = None
    token = tile_start + tl.arange(0, BLOCK_SIZE)
    row_pointers = get_token_pointers(loader, loader.view, token, mask, CONFIG.page_size)[:, None]
    tile = load_head(row_pointers, loader.view.channel_stride, None if mask is None else mask[:, None], main, HEAD)
    scales = None
    if loader.scales is not None:
        scale_pointers = get_token_pointers(loader, loader.scales, token, mask, CONFIG.page_size)
        scales = tl.load(scale_pointers) if mask is None else tl.load(scale_pointers, mask, other=0)
    return dequantize_tile(tile, scales, DTYPE, CONFIG)
