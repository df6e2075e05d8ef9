"""The largest key norm in each block of keys, which is all that ALiBi tile pruning reads about distant keys."""

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.config import AttentionConfig
from flashpos_kernels.attention.common.seqlen_info import (
    BatchInfo,
    SeqlenInfo,
    compute_key_mask,
    count_tiles,
    get_first_tile_index,
    locate_tile,
)
from flashpos_kernels.memory.head_tiles import compute_row_dots, load_rows
from flashpos_kernels.memory.intrinsics import launch_dependent_grids, nan_to_inf
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, make_view
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt

SQUARED_NORM_FLOOR = tl.constexpr(1e-35)
# The kernels round each dequantized channel to Q's dtype, with a relative error of at most 2^-8 in bf16.
DEQUANTIZATION_MARGIN = tl.constexpr(1 + 2**-7)


@triton.jit
def compute_norm_bounds(squared_norms: tl.tensor) -> tl.tensor:
    """Return upper bounds on the norms: SQUARED_NORM_FLOOR covers squares that underflowed, and NaN becomes +inf."""
    return nan_to_inf(tl.sqrt(squared_norms + SQUARED_NORM_FLOOR))


@triton.jit
def compute_row_norms(tile: tl.tuple) -> tl.tensor:
    """Return an upper bound on the L2 norm of each row of `tile`."""
    return compute_norm_bounds(compute_row_dots(tile, tile))


@triton.jit
def get_key_norm_offset(sequence: SeqlenInfo, CONFIG: tl.constexpr) -> tl.tensor:
    """Return the index of the sequence's first block along the token axis of the key norms."""
    # With packed keys, kv_batch_index is 0 and this is the sequence index. In a KV cache it is 0.
    packed_seq_index = sequence.cache_row - sequence.kv_batch_index if CONFIG.packed else 0
    return get_first_tile_index(sequence.offset_k, packed_seq_index, 0, CONFIG.norm_block, True)


@triton.jit
def key_norms_kernel(
    k: TensorView,
    key_norms: TensorView,
    batch: BatchInfo,
    num_kv_heads: tl.tensor,
    USE_PDL: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Store the largest norm among the unmasked keys of one block of one KV head."""
    if USE_PDL:
        launch_dependent_grids()
    kv_head = tl.program_id(0) % num_kv_heads
    tile_index = tl.program_id(0) // num_kv_heads
    sequence, kv_start = locate_tile(batch, tile_index, True, CONFIG.norm_block, CONFIG.packed)
    key_index = kv_start + tl.arange(0, CONFIG.norm_block)
    is_unmasked = compute_key_mask(batch, sequence, key_index, sequence.kv_start, sequence.kv_end)
    tile = load_rows(k, sequence.batch_index, sequence.offset_k + key_index, kv_head, is_unmasked, CONFIG.qk)
    block_index = get_key_norm_offset(sequence, CONFIG) + kv_start // CONFIG.norm_block
    tl.store(get_row_pointers(key_norms, sequence.batch_index, block_index, kv_head), tl.max(compute_row_norms(tile)))


def plan_key_norms(
    plan: Plan, k: Buffer, batch: BatchInfo, config: AttentionConfig, use_pdl: bool
) -> TensorView | None:
    """Add the launch of `key_norms_kernel` to `plan` and return its output, or return None without tile pruning.

    With `use_pdl` (programmatic dependent launch), the next launch may start before this one ends.
    """
    if not config.norm_block:
        return None
    num_kv_heads = k.shape[-2]
    num_blocks = count_tiles(batch, batch.seqlen_k, config.norm_block, config.packed)
    batch_stride = 0 if config.packed else num_blocks // max(batch.num_sequences, 1)
    storage = plan.allocate_scratch((num_kv_heads, num_blocks), torch.float32)
    key_norms = TensorView(storage, UnspecializedInt(batch_stride), 1, UnspecializedInt(num_blocks), 0)
    num_programs = num_kv_heads * num_blocks
    plan.launch(
        key_norms_kernel, num_programs, make_view(k), key_norms, batch, UnspecializedInt(num_kv_heads), use_pdl, config
    )
    return key_norms
