"""The standard per-head slopes of ALiBi (attention with linear biases)."""

import torch
from torch import Tensor

from flashpos.core import validation

_MAX_NUM_HEADS = 2**20


def alibi_slopes(num_heads: int, *, max_bias: float = 8.0, device: torch.device | str | None = None) -> Tensor:
    """Return the standard ALiBi slope of each head.

    If H = `num_heads` is a power of two, head h = 1…H has the slope 2^(−max_bias·h/H). Any other head count takes the
    slopes of the power of two below it, followed by every second slope of the power of two above it.

    Args:
        num_heads: The number of query heads, from 1 to 2^20.
        max_bias: The negated base-2 exponent of the smallest slope, above 0. MPT calls it `alibi_bias_max`.
        device: The device of the result. None is torch's default device.

    Returns:
        fp32 [num_heads], for the `alibi_slopes` argument of the attention functions.

    Raises:
        TypeError: `num_heads` is not an integer, or `max_bias` is not a number.
        ValueError: `num_heads` or `max_bias` is out of range.
    """
    num_heads = validation.validate_integer("num_heads", num_heads)
    if num_heads > _MAX_NUM_HEADS:
        raise ValueError(f"num_heads must be at most {_MAX_NUM_HEADS}, got {num_heads}")
    max_bias = validation.validate_positive("max_bias", max_bias)
    power_of_two = 1 << (num_heads.bit_length() - 1)
    exponent_steps = [head + 1.0 for head in range(power_of_two)]
    exponent_steps += [head + 0.5 for head in range(num_heads - power_of_two)]
    slopes = [2 ** (-max_bias * step / power_of_two) for step in exponent_steps]
    return torch.tensor(slopes, dtype=torch.float32, device=device)
