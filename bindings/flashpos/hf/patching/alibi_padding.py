"""ALiBi with interior padding, for BLOOM and Falcon: their distances exclude padding, but the kernels count slots.

The kernels' score for a key is too low by slope × (padding slots between the key and the query). Softmax is invariant
to a constant per query, so slope × (padding slots after the key) is an equivalent correction. That is a product of a
per-head and a per-key factor, so extra channels of q and k add it to the dot product.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# bf16 has 8 significant bits. Each factor is therefore split into three terms, and the kernels sum the nine products in
# fp32. The terms of a padding count are its base-256 digits.
_NUM_TERMS = 3
_RADIX = 256
_NUM_EXTRA_CHANNELS = 16


def count_interior_padding(key_mask: Tensor) -> Tensor:
    """Return, for each unmasked key, the number of padding slots between it and the last unmasked key of its row."""
    num_padding_before = (~key_mask).cumsum(1) * key_mask
    return (num_padding_before.amax(1, keepdim=True) - num_padding_before) * key_mask


def append_padding_bias_channels(
    q: Tensor, k: Tensor, padding_counts: Tensor, slopes: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """Return q and k with extra channels, which add slopes[head] × padding_counts[batch, key] to the scaled scores."""
    # Without interior padding the channels are 0, which preserves the norms that ALiBi tile pruning uses.
    remainder = slopes / scale * padding_counts.any()
    terms = []
    for _ in range(_NUM_TERMS):
        # Truncate to bf16 with a bit mask, since a compiler may eliminate a cast to bf16 and back.
        terms.append((remainder.view(torch.int32) & -(1 << 16)).view(torch.float32))
        remainder = remainder - terms[-1]
    slope_terms = torch.stack(terms, -1)

    # The high digit's weight, 256², exceeds the range of fp16, so q and k each take a factor of 256.
    q_channels = torch.cat([slope_terms, slope_terms, slope_terms * _RADIX], -1)
    low_term = padding_counts % _RADIX
    middle_term = padding_counts // _RADIX % _RADIX * _RADIX
    high_term = padding_counts // _RADIX**2 * _RADIX
    k_channels = torch.stack((low_term, middle_term, high_term), -1).repeat_interleave(_NUM_TERMS, -1)[:, :, None]
    return _append_channels(q, q_channels), _append_channels(k, k_channels)


def _append_channels(x: Tensor, channels: Tensor) -> Tensor:
    channels = pad(channels.to(x.dtype), (0, _NUM_EXTRA_CHANNELS - channels.shape[-1]))
    return torch.cat([x, channels.expand(*x.shape[:3], -1)], -1)
