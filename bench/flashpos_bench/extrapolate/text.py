"""Encodes the language model's text as bytes, and splits it into training and held-out data."""

import torch
from torch import Tensor

_HELD_OUT_DIVISOR = 10


def split_text(text: str, name: str, window_length: int) -> tuple[Tensor, Tensor]:
    """Return the first nine tenths and the last tenth as uint8. That tenth must hold one window and its next byte."""
    data = bytearray(text.encode())
    min_byte_count = _HELD_OUT_DIVISOR * (window_length + 1)
    if len(data) < min_byte_count:
        raise ValueError(
            f"{name} is too short: it has {len(data):,} bytes, and length {window_length:,} needs {min_byte_count:,}"
        )
    token_ids = torch.frombuffer(data, dtype=torch.uint8)
    held_out_count = len(data) // _HELD_OUT_DIVISOR
    return token_ids[:-held_out_count], token_ids[-held_out_count:]
