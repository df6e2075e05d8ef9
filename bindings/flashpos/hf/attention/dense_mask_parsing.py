"""Parsing of a dense 4-D mask into a band, key padding and diagonal blocks. Any other mask is rejected."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashpos.hf.attention.mask_parsing import MaskSpec
from flashpos.hf.host_sync import is_host_readable

_UNSUPPORTED_MASK_MESSAGE = (
    "flashpos supports a 4-D attention_mask only if it combines causal masking, a sliding window, padding and packed "
    "documents"
)


class UnsupportedMaskError(ValueError):
    """The mask adds no bias, but masks keys in a pattern that the kernels do not support."""


class ParsedDenseMask(NamedTuple):
    spec: MaskSpec
    # bool [batch, seqlen_k]: False for padding.
    key_mask: Tensor
    # The key index of the first query.
    query_offset: int
    # bool [batch, seqlen_k], or None if the mask has no diagonal blocks.
    document_starts: Tensor | None


def classify_mask_entries(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return `is_visible` and `is_masked` for a boolean or additive mask. An entry that is neither is a bias."""
    if mask.is_floating_point():
        return mask == 0, mask <= torch.finfo(torch.float16).min
    return mask != 0, mask == 0


def convert_to_boolean_mask(mask: Tensor, batch_size: int, seqlen_q: int, seqlen_k: int) -> Tensor:
    """Return bool [batch_size, seqlen_q, seqlen_k], True where a key is visible."""
    shape = mask.shape
    if mask.ndim != 4 or shape[0] not in (1, batch_size) or shape[2] not in (1, seqlen_q) or shape[3] != seqlen_k:
        raise ValueError(f"attention_mask must be [{batch_size}, 1, {seqlen_q}, {seqlen_k}] here, got {list(shape)}")
    if not is_host_readable(mask):
        raise ValueError("a 4-D attention_mask cannot be read during CUDA graph capture: pass a 2-D attention_mask")
    is_visible, is_masked = classify_mask_entries(mask)
    if mask.requires_grad or not (is_visible | is_masked).all():
        raise ValueError(f"{_UNSUPPORTED_MASK_MESSAGE}, but this one adds a bias to the scores")
    if (is_visible != is_visible[:, :1]).any():
        raise ValueError(f"{_UNSUPPORTED_MASK_MESSAGE}, but this one differs between heads")
    return is_visible[:, 0].expand(batch_size, seqlen_q, seqlen_k)


def parse_dense_mask(mask: Tensor, batch_size: int, seqlen_q: int, seqlen_k: int) -> ParsedDenseMask:
    """Fit a specification to `mask`. Raise UnsupportedMaskError unless it reproduces the mask exactly."""
    is_visible = convert_to_boolean_mask(mask, batch_size, seqlen_q, seqlen_k)
    key_mask = is_visible.any(1)
    # A query with no visible key is padding. Its output is unused, so its row need not match.
    query_mask = is_visible.any(2)
    if (is_visible == key_mask[:, None])[query_mask].all():
        return ParsedDenseMask(MaskSpec(), key_mask, seqlen_k - seqlen_q, None)

    # Fit the narrowest band of diagonals that contains every visible entry.
    query_indices, key_indices = (torch.arange(seqlen, device=mask.device) for seqlen in (seqlen_q, seqlen_k))
    diagonals = key_indices - query_indices[:, None]
    min_diagonal, max_diagonal = map(int, diagonals[is_visible.any(0)].aminmax())
    query_offset = min(max(max_diagonal, 0), seqlen_k - seqlen_q)
    window_left, window_right = max(query_offset - min_diagonal, 0), max(max_diagonal - query_offset, 0)
    is_in_band = (diagonals >= query_offset - window_left) & (diagonals <= query_offset + window_right)
    expected = key_mask[:, None] & is_in_band

    document_starts = None
    if seqlen_q == seqlen_k and not (is_visible == expected)[query_mask].all():
        document_starts = _find_diagonal_block_starts(is_visible, key_indices)
        document_ids = document_starts.cumsum(1)
        expected &= document_ids[:, :, None] == document_ids[:, None]
    if not (is_visible == expected)[query_mask].all():
        raise UnsupportedMaskError(_UNSUPPORTED_MASK_MESSAGE)
    spec = MaskSpec(causal=window_right == 0, window_left=window_left, window_right=window_right or None)
    return ParsedDenseMask(spec, key_mask, query_offset, document_starts)


def _find_diagonal_block_starts(is_visible: Tensor, indices: Tensor) -> Tensor:
    """Return bool [batch, tokens], True at each index > 0 that no visible entry of the square mask crosses."""
    is_connected = (is_visible | is_visible.mT).to(torch.uint8)
    last_connected = len(indices) - 1 - is_connected.flip(2).argmax(2)
    last_connected = last_connected.where(is_connected.any(2).bool(), indices)
    block_ends = last_connected.cummax(1).values
    return pad(block_ends[:, :-1] < indices[1:], (1, 0))
