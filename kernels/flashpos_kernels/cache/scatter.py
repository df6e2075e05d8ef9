"""Scattering packed tokens to a KV cache by a slot mapping, after RMS norm and RoPE.

This corresponds to vLLM's `reshape_and_cache`. One program handles one token, with all its heads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.cache.qkv_transform import (
    KvLayout,
    KvStorage,
    QkTransform,
    fill_nan_if,
    load_normalized_rows,
    rotate_rows,
    store_rows,
    update_key_norms,
    write_kv_rows,
)
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div, next_power_of_two

PAD_SLOT_ID = tl.constexpr(-1)
_MAX_TILE_ELEMENTS = 8192
# In a smaller tile, each of the 128 threads would load a single channel of each half of the RoPE pairs.
_MIN_TILE_ELEMENTS = 1024


class QkvViews(NamedTuple):
    """The new tokens' q, k and v, as the caller passed them."""

    q: TensorView | None
    k: TensorView | None
    v: TensorView | None


class HeadTiling(NamedTuple):
    """How a token's heads are divided into tiles. Each pass handles one tile of q and one of k and v."""

    num_q_heads: int
    num_kv_heads: int
    q_heads_per_pass: int
    kv_heads_per_pass: int
    num_passes: int


class SlotMapping(NamedTuple):
    """The destination of each token: page * page_size + offset, or PAD_SLOT_ID."""

    base: Buffer | None  # None for the identity mapping.
    stride: int | None
    page_size: UnspecializedInt
    num_slots: UnspecializedInt  # In the whole pool.
    # Set only if there are more tokens than entries. The tokens without an entry are padding.
    entry_count: UnspecializedInt | None = None


def make_head_tiling(q: Buffer | None, keys: Buffer) -> HeadTiling:
    """Return a tiling of one token's heads with at most _MAX_TILE_ELEMENTS elements in a tile."""
    num_q_heads = int(q.shape[-2]) if q else 0
    num_kv_heads = int(keys.shape[2])
    padded_head_dim = next_power_of_two(keys.shape[3])
    min_heads = min(_MIN_TILE_ELEMENTS // padded_head_dim, 64)
    max_heads = _MAX_TILE_ELEMENTS // padded_head_dim
    q_heads_per_pass = min(max(next_power_of_two(num_q_heads), min_heads), max_heads)
    kv_heads_per_pass = min(max(next_power_of_two(num_kv_heads), min_heads), max_heads)
    num_passes = max(ceil_div(num_q_heads, q_heads_per_pass), ceil_div(num_kv_heads, kv_heads_per_pass))
    return HeadTiling(num_q_heads, num_kv_heads, q_heads_per_pass, kv_heads_per_pass, num_passes)


def make_slot_mapping(slots: Buffer | None, keys: Buffer) -> SlotMapping:
    """Return the mapping into `keys` that `slots` holds, or the identity mapping if it is None."""
    return SlotMapping(
        base=slots,
        stride=slots and slots.strides[0],
        page_size=UnspecializedInt(keys.shape[1]),
        num_slots=UnspecializedInt(keys.shape[0] * keys.shape[1]),
    )


@triton.jit
def load_slot(slot_mapping: SlotMapping, token: tl.tensor) -> tl.tuple:
    """Return the token's page, its offset in the page, whether it lies in the pool, and whether it is padding."""
    slot = token.to(tl.int64)
    if slot_mapping.entry_count is not None:
        pointer = slot_mapping.base + slot * slot_mapping.stride
        slot = tl.load(pointer, slot < slot_mapping.entry_count, other=PAD_SLOT_ID).to(tl.int64)
    elif slot_mapping.base is not None:
        slot = tl.load(slot_mapping.base + slot * slot_mapping.stride).to(tl.int64)
    page, offset = slot // slot_mapping.page_size, slot % slot_mapping.page_size
    in_bounds = (slot >= 0) & (slot < slot_mapping.num_slots)
    return page, offset, in_bounds, slot == PAD_SLOT_ID


@triton.jit
def write_token(
    new_tokens: QkvViews,
    q_out: TensorView,
    transform: QkTransform,
    storage: KvStorage,
    source: tl.tuple,
    destination: tl.tuple,
    store_mask: tl.tensor,
    is_new_block: tl.tensor,
    failed: tl.tensor,
    HEAD_TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Transform all heads of one token. Store k and v to the cache if `store_mask`, and q to `q_out`: NaN if `failed`.

    `source` is (batch index, token index, default RoPE position), and `destination` is (page or cache row, slot).
    """
    batch_index, token, position = source
    for pass_index in tl.static_range(HEAD_TILING.num_passes):
        # All loads come before the first store, since a load that follows a store would have to wait for it.
        kv_head = pass_index * HEAD_TILING.kv_heads_per_pass + tl.arange(0, HEAD_TILING.kv_heads_per_pass)
        kv_mask = kv_head < HEAD_TILING.num_kv_heads
        v_pointers = get_row_pointers(new_tokens.v, batch_index, token, kv_head)
        v = load_normalized_rows(new_tokens.v, v_pointers, kv_mask, None, None, LAYOUT.v)
        k_pointers = get_row_pointers(new_tokens.k, batch_index, token, kv_head)
        k = load_normalized_rows(new_tokens.k, k_pointers, kv_mask, transform.k_norm, transform.norm_eps, LAYOUT.qk)
        k = rotate_rows(k, transform, batch_index, kv_head * 0 + token, kv_head * 0 + position, kv_mask, LAYOUT.qk)
        if q_out is not None:
            q_head = pass_index * HEAD_TILING.q_heads_per_pass + tl.arange(0, HEAD_TILING.q_heads_per_pass)
            q_pointers = get_row_pointers(new_tokens.q, batch_index, token, q_head)
            q_mask = q_head < HEAD_TILING.num_q_heads
            q = load_normalized_rows(new_tokens.q, q_pointers, q_mask, transform.q_norm, transform.norm_eps, LAYOUT.qk)
            q = rotate_rows(q, transform, batch_index, q_head * 0 + token, q_head * 0 + position, q_mask, LAYOUT.qk)
            q_out_pointers = get_row_pointers(q_out, batch_index, token, q_head)
            store_rows(q_out, q_out_pointers, q_mask, fill_nan_if(q, failed), LAYOUT.qk)
        location = destination[0], destination[1], kv_head
        kv_store_mask = kv_mask & store_mask
        key_norms = write_kv_rows(storage, location, kv_store_mask, k, v, LAYOUT)
        update_key_norms(storage, location, kv_store_mask, key_norms, is_new_block, LAYOUT)


@triton.jit
def scatter_kernel(
    new_tokens: QkvViews,
    q_out: TensorView,
    transform: QkTransform,
    storage: KvStorage,
    slot_mapping: SlotMapping,
    HEAD_TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Write each token to its slot. If slots share a key norm, an earlier launch must zero that of each new block."""
    token = tl.program_id(0)
    page, offset, in_bounds, is_padding = load_slot(slot_mapping, token)
    source = token * 0, token, token
    is_new_block = tl.full((), LAYOUT.norm_block_size == 1, tl.int1)
    failed = ~(in_bounds | is_padding)
    write_token(
        new_tokens,
        q_out,
        transform,
        storage,
        source,
        (page, offset),
        in_bounds,
        is_new_block,
        failed,
        HEAD_TILING,
        LAYOUT,
    )


def plan_scatter(
    plan: Plan,
    new_tokens: QkvViews,
    q_out: TensorView | None,
    transform: QkTransform,
    storage: KvStorage,
    slots: Buffer,
    layout: KvLayout,
) -> None:
    """Add `scatter_kernel` to `plan`.

    Tokens past the end of `slots` are padding, and need a program only to fill their rows of `q_out`.
    """
    keys, num_tokens = storage.k.view.base, slots.shape[0]
    slot_mapping = make_slot_mapping(slots, keys)
    if q_out and q_out.base.shape[-3] > num_tokens:
        slot_mapping = slot_mapping._replace(entry_count=UnspecializedInt(num_tokens))
        num_tokens = q_out.base.shape[-3]
    head_tiling = make_head_tiling(q_out and q_out.base, keys)
    plan.launch(scatter_kernel, num_tokens, new_tokens, q_out, transform, storage, slot_mapping, head_tiling, layout)
