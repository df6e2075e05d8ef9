"""Detection of the boundaries of packed documents from their markers: position_ids, cu_seq_lens_q and seq_idx.

`token_mask` is bool [batch, tokens], and False for padding. Each `find_*_starts` function returns `document_starts`:
bool [batch, tokens], True at the first token of each document except a row's first.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

from flashpos.core import validation
from flashpos.hf.host_sync import raise_if

# The value of `cu_seq_lens_q`, `cu_seq_lens_k` or `seq_idx`.
IntegerArray = Tensor | Sequence[int] | Sequence[Sequence[int]]

# The keyword arguments that can mark packed documents.
MARKER_NAMES = "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"
CACHE_NOT_EMPTY_MESSAGE = (
    "position_ids, cu_seq_lens_q or seq_idx start a new document, which would attend to the tokens in the cache: "
    "packed documents need an empty cache, or none"
)
_PACKED_ATTRIBUTE = "_flashpos_packed"


def _find_last_true_indices(flags: Tensor) -> Tensor:
    """Return, for each token, the index of the last True at or before it, or -1."""
    return torch.arange(flags.shape[1], device=flags.device).where(flags, -1).cummax(1).values


def _gather_previous(values: Tensor, token_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the value at the previous non-padding token, and a mask of the non-padding tokens that have one."""
    previous_indices = pad(_find_last_true_indices(token_mask)[:, :-1], (1, 0), value=-1)
    return values.gather(1, previous_indices.clamp(min=0)), token_mask & (previous_indices >= 0)


def find_position_starts(positions: Tensor, token_mask: Tensor, split_at_jumps: bool) -> Tensor:
    """Return the starts at which a decoder's positions restart. The positions of padding are ignored.

    With `split_at_jumps`, every step other than +1 starts a document, as in transformers.
    """
    positions = positions.expand_as(token_mask)
    if split_at_jumps:
        return pad(positions.diff() != 1, (1, 0))
    previous_positions, has_previous = _gather_previous(positions, token_mask)
    # A position may repeat, and generate() continues from 1 after right padding. Neither returns to the minimum.
    min_positions = positions.where(token_mask, positions.max()).amin(1, keepdim=True)
    decreases = (positions < previous_positions) & pad(token_mask[:, :-1], (1, 0))
    return has_previous & ((positions == min_positions) | decreases)


def find_encoder_starts(positions: Tensor, token_mask: Tensor, padding_position: int | None) -> Tensor:
    """Return the starts at which positions restart from 0 or the row's first, in rows where they otherwise increase.

    An encoder's positions may be in any order. RoBERTa's start at 2, and give unmasked padding `padding_position`.
    """
    positions = positions.expand_as(token_mask)
    previous_positions, has_previous = _gather_previous(positions, token_mask)
    first_positions = positions.gather(1, token_mask.int().argmax(1, keepdim=True))
    restarts = (positions == first_positions) | (positions == 0)
    is_regular = restarts | (positions > previous_positions) | ~has_previous
    if padding_position is not None:
        is_regular = is_regular | (positions == padding_position)
    return has_previous & restarts & is_regular.all(1, keepdim=True)


def find_multi_axis_starts(positions: Tensor, token_mask: Tensor) -> Tensor:
    """Return the starts for M-RoPE positions, [axes, batch, tokens].

    They decrease and repeat inside an image, but are 0 on all axes only at a document's first token.
    """
    return (positions == 0).all(0) & token_mask & (token_mask.cumsum(1) > 1)


def find_seq_idx_starts(seq_idx: IntegerArray, token_mask: Tensor) -> Tensor:
    """Return the starts at which `seq_idx` changes."""
    document_ids = torch.as_tensor(seq_idx, device=token_mask.device)
    if document_ids.shape not in (token_mask.shape, (1, token_mask.shape[1])):
        raise ValueError(f"seq_idx must be [batch, tokens] = {list(token_mask.shape)}, got {list(document_ids.shape)}")
    document_ids = document_ids.expand_as(token_mask)
    previous_ids, has_previous = _gather_previous(document_ids, token_mask)
    return has_previous & (document_ids != previous_ids)


def find_cu_seqlens_starts(cu_seq_lens_q: IntegerArray, token_mask: Tensor) -> Tensor:
    """Return the starts in `cu_seq_lens_q`, which indexes the flattened batch, with or without its padding."""
    cu_seqlens = torch.as_tensor(cu_seq_lens_q, device=token_mask.device)
    validation.validate_tensor("cu_seq_lens_q", cu_seqlens, validation.LENGTH_DTYPES)
    if cu_seqlens.ndim == 2 and cu_seqlens.shape[0] == 1:
        cu_seqlens = cu_seqlens[0]
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seq_lens_q must be [documents + 1], got {list(cu_seqlens.shape)}")
    batch_size, num_tokens = token_mask.shape
    flat_mask, total_tokens = token_mask.flatten(), batch_size * num_tokens
    excludes_padding = cu_seqlens[-1] == flat_mask.sum()
    matches_padded_size = cu_seqlens[-1] <= num_tokens if batch_size == 1 else cu_seqlens[-1] == total_tokens
    raise_if(
        ~(excludes_padding | matches_padded_size) | (cu_seqlens[0] != 0) | (cu_seqlens.diff() < 0).any(),
        "cu_seq_lens_q must be non-decreasing, from 0 to the number of tokens in the whole batch",
    )
    is_counted = flat_mask | ~excludes_padding
    flat_indices = is_counted.cumsum(0) - 1
    is_boundary = flat_mask.new_zeros(total_tokens + 1).index_fill(0, cu_seqlens.long().clamp(0, total_tokens), True)
    has_previous = pad(token_mask.cumsum(1)[:, :-1] > 0, (1, 0))
    return (is_boundary[flat_indices] & is_counted).view_as(token_mask) & has_previous


def find_explicit_starts(cu_seqlens: IntegerArray | None, seq_idx: IntegerArray | None, token_mask: Tensor) -> Tensor:
    """Return the union of the starts that `cu_seqlens` and `seq_idx` mark."""
    starts = torch.zeros_like(token_mask) if cu_seqlens is None else find_cu_seqlens_starts(cu_seqlens, token_mask)
    return starts if seq_idx is None else starts | find_seq_idx_starts(seq_idx, token_mask)


def get_cu_seqlens(kwargs: Mapping[str, Any]) -> IntegerArray | None:
    """Return `cu_seq_lens_q`, or else `cu_seq_lens_k`, which marks the same documents in self-attention."""
    return kwargs.get("cu_seq_lens_k") if kwargs.get("cu_seq_lens_q") is None else kwargs["cu_seq_lens_q"]


def compute_document_positions(document_starts: Tensor) -> Tensor:
    """Return int64 [batch, tokens]: the position of each token within its document."""
    token_indices = torch.arange(document_starts.shape[1], device=document_starts.device)
    return token_indices - _find_last_true_indices(document_starts).clamp(min=0)


def compute_cu_seqlens(document_starts: Tensor) -> Tensor:
    """Return int32 `cu_seqlens` over the flattened batch, in which each row also starts a document."""
    flat_starts = pad(document_starts[:, 1:], (1, 0), value=True).flatten()
    return pad(flat_starts.nonzero()[:, 0], (0, 1), value=len(flat_starts)).int()


def mark_cache_packed(cache: Cache, is_packed: Tensor) -> None:
    """Record for `reject_packed_cache` whether this call writes packed documents to `cache`."""
    setattr(cache, _PACKED_ATTRIBUTE, is_packed)


def reject_packed_cache(cache: Cache) -> None:
    """Raise ValueError if `cache` holds packed documents.

    transformers' caches cannot store document boundaries that would stay valid after a crop or a reorder.
    """
    if (is_packed := getattr(cache, _PACKED_ATTRIBUTE, None)) is not None:
        raise_if(
            is_packed & (cache.get_seq_length() > 0),
            "this cache holds packed documents, and new tokens would attend to all of them: to continue a document, "
            "put it in its own batch row",
        )
        setattr(cache, _PACKED_ATTRIBUTE, None)
