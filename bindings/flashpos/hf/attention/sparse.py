"""Sparse attention on the top-k keys that a model's indexer selects for each query, as in DeepSeek-V3.2."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flashpos.functional.attention import attention
from flashpos.hf.attention.dense_mask_parsing import UnsupportedMaskError, convert_to_boolean_mask
from flashpos.hf.attention.lazy_mask import LazyMask, build_mask_from_dense, run_masked_attention
from flashpos.hf.attention.packed_call import get_document_starts

# The backward pass allocates one gradient of K and V for each query of a call, so queries run in chunks.
_MAX_KV_ELEMENTS_PER_CHUNK = 2**27


def _convert_indices_to_mask(indices: Tensor, batch_size: int, seqlen_q: int, seqlen_k: int) -> Tensor:
    """Return bool [batch_size, seqlen_q, seqlen_k]. An index outside [0, seqlen_k) selects no key."""
    if indices.ndim != 3 or indices.shape[:2] != (batch_size, seqlen_q):
        raise ValueError(f"indices must be [{batch_size}, {seqlen_q}, top_k], got {list(indices.shape)}")
    # Out-of-range indices go to an extra column, which is dropped.
    columns = indices.long().where((indices >= 0) & (indices < seqlen_k), seqlen_k)
    is_selected = columns.new_zeros(batch_size, seqlen_q, seqlen_k + 1, dtype=torch.bool)
    return is_selected.scatter_(2, columns, True)[..., :seqlen_k]


def _attend_per_query(q: Tensor, k: Tensor, v: Tensor, is_visible: Tensor, **attention_kwargs: Any) -> Tensor:
    """Run each query as a sequence with its own key mask, on a broadcast view of K and V. It is as slow as dense."""
    chunk_size = max(_MAX_KV_ELEMENTS_PER_CHUNK // max(k[0].numel(), v[0].numel()), 1)
    row_outputs = []
    for row_q, row_k, row_v, row_mask in zip(q, k, v, is_visible, strict=True):
        chunk_outputs = []
        for chunk_q, key_mask in zip(row_q.split(chunk_size), row_mask.split(chunk_size), strict=True):
            chunk_k, chunk_v = (x.expand(len(chunk_q), *x.shape) for x in (row_k, row_v))
            chunk_outputs.append(attention(chunk_q[:, None], chunk_k, chunk_v, key_mask=key_mask, **attention_kwargs))
        row_outputs.append(torch.cat(chunk_outputs)[:, 0])
    return torch.stack(row_outputs)


@torch.compiler.disable
def reject_unmarked_packing(
    attention_mask: object, kwargs: Mapping[str, object], batch_size: int, seqlen_q: int
) -> None:
    """Raise ValueError if the call has packed documents whose boundaries the indexer did not receive.

    An indexer selects keys within a document only if the mask or `cu_seq_lens_q` marks the boundaries. The isolation
    probe cannot detect this, since it has fewer tokens than an indexer's top-k.
    """
    if isinstance(attention_mask, Tensor) and kwargs.get("cu_seq_lens_q") is None:
        document_starts = get_document_starts(batch_size, seqlen_q)
        if document_starts is not None and document_starts.any():
            raise ValueError("this model's indexer isolates packed documents only if cu_seq_lens_q is passed")


@torch.compiler.disable
def run_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, attention_mask: LazyMask | Tensor | None, indices: Tensor, **attention_kwargs: Any
) -> Tensor:
    """Attend to the keys that both `indices`, integers [batch, seqlen_q, top_k], and `attention_mask` allow."""
    shape = q.shape[0], q.shape[1], k.shape[1]
    is_visible = _convert_indices_to_mask(indices, *shape)
    if isinstance(attention_mask, LazyMask):
        is_visible = is_visible & attention_mask.to_boolean_mask()
    elif attention_mask is not None:
        is_visible = is_visible & convert_to_boolean_mask(attention_mask, *shape)
    try:  # Up to a length of top_k, the indexer selects every key, so the mask is one that the kernels support.
        mask = build_mask_from_dense(is_visible[:, None], *shape)
    except UnsupportedMaskError:
        return _attend_per_query(q, k, v, is_visible, **attention_kwargs)
    return run_masked_attention(q, k, v, mask, **attention_kwargs)
