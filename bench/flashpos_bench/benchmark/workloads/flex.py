"""The FlexAttention baseline: its kernel options, block masks and ALiBi `score_mod`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, noop_mask

# Takes the batch, head, query and key indices, and returns True where the query attends to the key.
MaskMod = Callable[[Tensor | int, Tensor | int, Tensor, Tensor], Tensor]
# By implementation name. The targets compare flashpos with the fastest of these.
KERNEL_OPTIONS: dict[str, dict[str, int]] = {
    "FlexAttention": {},
    "FlexAttention, TMA": {"USE_TMA": True},
    "FlexAttention, 128×128": {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 128, "fwd_num_stages": 2, "fwd_num_warps": 8},
}
_BLOCK_SIZE = 128
_QUERY_BLOCKS_PER_CHUNK = 8
_INT32_MAX = 2**31 - 1


def _convert_to_block_lists(is_selected: Tensor) -> tuple[Tensor, Tensor]:
    """Convert a mask over blocks to BlockMask's `kv_num_blocks` and `kv_indices`."""
    return is_selected.sum(-1, dtype=torch.int32), is_selected.int().argsort(dim=-1, descending=True, stable=True).int()


def make_block_mask(mask_mod: MaskMod, batch_size: int, seqlen: int, device: str) -> BlockMask:
    """Compute the result of `create_block_mask` in chunks of queries. Its dense mask takes tens of GB at 64k tokens."""
    num_blocks = -(-seqlen // _BLOCK_SIZE)
    indices = torch.arange(num_blocks * _BLOCK_SIZE, dtype=torch.int32, device=device)
    in_bounds, clamped_indices = indices < seqlen, indices.clamp(max=seqlen - 1)
    batch_indices = torch.arange(batch_size, device=device)[:, None, None]
    query_chunks = (x[:, None].split(_BLOCK_SIZE * _QUERY_BLOCKS_PER_CHUNK) for x in (clamped_indices, in_bounds))
    nonempty_chunks, full_chunks = [], []
    for q_indices, q_in_bounds in zip(*query_chunks, strict=True):
        mask = mask_mod(batch_indices, 0, q_indices, clamped_indices) & q_in_bounds & in_bounds
        blocks = mask.expand(batch_size, -1, -1).reshape(batch_size, 1, -1, _BLOCK_SIZE, num_blocks, _BLOCK_SIZE)
        nonempty_chunks.append(blocks.any(5).any(3))
        full_chunks.append(blocks.all(5).all(3))

    is_full = torch.cat(full_chunks, 2)
    is_partial = torch.cat(nonempty_chunks, 2) & ~is_full
    block_lists = *_convert_to_block_lists(is_partial), *_convert_to_block_lists(is_full)
    return BlockMask.from_kv_blocks(
        *block_lists, BLOCK_SIZE=_BLOCK_SIZE, mask_mod=mask_mod, seq_lengths=(seqlen, seqlen)
    )


def make_decode_block_mask(seqlen_k: int, device: str) -> BlockMask:
    """Create a block mask that masks nothing, to enable split-KV.

    Without a block mask all keys form one block, which the kernel's first split processes alone.
    """
    return create_block_mask(noop_mask, None, None, 1, seqlen_k, device=device)


def split_batch_for_int32_indexing(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `attend` to run on the minimum number of batch chunks whose keys and values span under 2³¹ elements each.

    On larger tensors Inductor uses int64 indices, and its decode kernel fails to compile: it selects between the end of
    a split, which is then int64, and the last block of the mask, which is still int32.
    """

    def attend_in_chunks(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        max_batch_size = max(_INT32_MAX // max(k_cache.stride(0), v_cache.stride(0)), 1)
        if len(q) <= max_batch_size:
            return attend(q, k_cache, v_cache)
        chunk_count = -(-len(q) // max_batch_size)
        chunks = zip(*(x.chunk(chunk_count) for x in (q, k_cache, v_cache)), strict=True)
        return torch.cat([attend(*chunk) for chunk in chunks])

    return attend_in_chunks


def make_alibi_score_mod(slopes: Tensor | None, causal: bool, query_offset: int = 0) -> Callable[..., Tensor] | None:
    """Return a `score_mod` that adds the ALiBi bias, with query 0 at position `query_offset`. None without `slopes`."""
    if slopes is None:
        return None

    def score_mod(score: Tensor, batch_index: Tensor, head_index: Tensor, q_index: Tensor, kv_index: Tensor) -> Tensor:
        distance = q_index + query_offset - kv_index
        return score - slopes[head_index] * (distance if causal else distance.abs())

    return score_mod
