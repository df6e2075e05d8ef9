"""KV cache compaction after tree speculative decoding: keep the accepted path, and drop the other speculative tokens.

The accepted tokens move to the first slots of the tree. RoPE was applied to each key at its depth in the tree, which
is the slot that it moves to, so no key is rotated again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.cache.launchers import CacheTensors, make_cache_metadata, make_kv_storage
from flashpos_kernels.cache.metadata import (
    KEY_NORM_BLOCK,
    CacheMetadata,
    has_invalid_page,
    is_row_duplicated,
    load_cache_row,
    locate_slot,
)
from flashpos_kernels.cache.qkv_transform import KvStorage, TensorStorage
from flashpos_kernels.memory.head_tiles import load_rows, make_head_shape, store_head
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt

_HEADS_PER_PASS = tl.constexpr(16)


class CompactTensors[T](NamedTuple):
    """The caller's inputs to `KVCache.keep`."""

    tokens: T  # [sequences, max path length]: the accepted tokens' indices in the tree, padded with −1.
    sequences: T | None = None
    block_table: T | None = None


@triton.jit
def _copy_rows(
    storage: TensorStorage,
    source: tl.tuple,
    destination: tl.tuple,
    head: tl.tensor,
    mask: tl.tensor,
    HEAD_SHAPE: tl.constexpr,
) -> None:
    """Copy one token's rows of K or V, with their fp8 scales, between two results of `locate_slot`."""
    rows = load_rows(storage.view, source[0], source[1], head, mask, HEAD_SHAPE)
    pointers = get_row_pointers(storage.view, destination[0], destination[1], head)
    store_head(pointers, storage.view.channel_stride, mask, rows, HEAD_SHAPE)
    if storage.per_token_scales is not None:
        scales = tl.load(get_row_pointers(storage.per_token_scales, source[0], source[1], head), mask)
        tl.store(get_row_pointers(storage.per_token_scales, destination[0], destination[1], head), scales, mask)


@triton.jit
def compact_kernel(
    storage: KvStorage,
    metadata: CacheMetadata,
    accepted_tokens: TensorView,
    num_kv_heads: tl.tensor,
    K_SHAPE: tl.constexpr,
    V_SHAPE: tl.constexpr,
    NORM_BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Compact one sequence in each program.

    A sequence fails, and gets length −1, unless its last step was a tree and its `accepted_tokens` are strictly
    increasing indices into that tree.
    """
    storage, metadata = storage, metadata  # See "Nested tuples" in tensor_view.py.
    seq_index = tl.program_id(0)
    cache_row, is_row_valid = load_cache_row(metadata.sequences, metadata.num_rows, seq_index)
    tree_start = tl.load(metadata.tree_ranges + 2 * cache_row)
    tree_end = tl.load(metadata.tree_ranges + 2 * cache_row + 1)

    # Validate the tree's range and the whole path before anything is moved.
    failed = ~is_row_valid | (tree_end < 0) | (tl.load(metadata.lengths + cache_row) != tree_end)
    is_duplicated = is_row_duplicated(metadata.sequences, tl.num_programs(0), cache_row)
    failed |= is_duplicated | has_invalid_page(metadata.block_table, cache_row, tree_start, tree_end, PAGE_SIZE)
    if metadata.shared_lengths is not None:
        failed |= (tree_start < tl.load(metadata.shared_lengths + cache_row)) & (tree_end > tree_start)
    num_accepted = seq_index * 0
    previous_token = seq_index.to(tl.int64) * 0 - 1
    for depth in range(0, metadata.max_new_tokens):
        token = tl.load(get_row_pointers(accepted_tokens, seq_index, depth, 0)).to(tl.int64)
        is_accepted = token != -1
        is_out_of_range = (token <= previous_token) | (token >= tree_end - tree_start)
        follows_padding = num_accepted < depth
        failed |= is_accepted & (is_out_of_range | follows_padding)
        num_accepted += is_accepted.to(tl.int32)
        previous_token = tl.maximum(previous_token, token)

    for depth in tl.range(0, tl.where(failed, 0, num_accepted), num_stages=1):
        token = tl.load(get_row_pointers(accepted_tokens, seq_index, depth, 0)).to(tl.int32)
        source = locate_slot(metadata.block_table, cache_row, tree_start + token, is_row_valid, PAGE_SIZE)
        destination = locate_slot(metadata.block_table, cache_row, tree_start + depth, is_row_valid, PAGE_SIZE)
        num_heads_to_copy = tl.where(token == depth, 0, num_kv_heads)
        for head_start in tl.range(0, num_heads_to_copy, _HEADS_PER_PASS, num_stages=1):
            head = head_start + tl.arange(0, _HEADS_PER_PASS)
            mask = head < num_kv_heads
            _copy_rows(storage.k, source, destination, head, mask, K_SHAPE)
            _copy_rows(storage.v, source, destination, head, mask, V_SHAPE)
            # The norm of the source's block bounds the key, so the destination's block is raised to it.
            norms = tl.load(get_row_pointers(storage.key_norms, source[0], source[1] // NORM_BLOCK_SIZE, head), mask)
            norm_pointers = get_row_pointers(storage.key_norms, destination[0], destination[1] // NORM_BLOCK_SIZE, head)
            tl.atomic_max(norm_pointers, norms, mask, sem="relaxed")
        tl.debug_barrier()  # The next token's destination may be this token's source.

    tl.debug_barrier()  # Every thread must load the length and the tree's range before they are overwritten.
    tl.store(metadata.lengths + cache_row, tl.where(failed, -1, tree_start + num_accepted), is_row_valid)
    tl.store(metadata.failed + cache_row, failed, is_row_valid & failed)
    tl.store(metadata.tree_ranges + 2 * cache_row + 1, -1, is_row_valid)


def plan_compact(plan: Plan, tensors: CompactTensors[Buffer], cache: CacheTensors[Buffer]) -> tuple[()]:
    """Add `compact_kernel` to `plan`. The op has no outputs."""
    tokens = tensors.tokens
    num_sequences, max_path_length = tokens.shape[0], tokens.shape[1]
    metadata = make_cache_metadata(cache, tensors.block_table, tensors.sequences, None, max_path_length)
    accepted_tokens = TensorView(tokens, UnspecializedInt(tokens.strides[0]), UnspecializedInt(tokens.strides[1]), 0, 0)
    page_size = cache.keys.shape[1] if tensors.block_table else 0
    plan.launch(
        compact_kernel,
        num_sequences,
        make_kv_storage(cache, None, None),
        metadata,
        accepted_tokens,
        UnspecializedInt(cache.keys.shape[2]),
        make_head_shape(cache.keys.shape[3]),
        make_head_shape(cache.values.shape[3]),
        KEY_NORM_BLOCK,
        page_size,
    )
    return ()
