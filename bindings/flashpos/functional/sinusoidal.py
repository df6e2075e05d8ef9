"""The sinusoidal position encoding of the original Transformer: sin in even channels, cos in odd channels."""

import torch
from torch import Tensor

from flashpos.core import validation
from flashpos.ops.base import Op, OpResults
from flashpos.ops.sinusoidal import sinusoidal_in_place_op, sinusoidal_op
from flashpos.schemes.positions import Positions, split_positions, validate_positions
from flashpos_kernels.position.sinusoidal import SinusoidalSettings, SinusoidalTensors
from flashpos_kernels.runtime.codegen import TensorGroups


def sinusoidal(
    length: int,
    dim: int,
    *,
    base: float = 10_000.0,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Return the table of the sinusoidal position encoding.

    Args:
        length: The number of positions, at least 0.
        dim: The number of channels, at least 1. It may be odd.
        base: The positive base of the frequencies.
        dtype: fp16, bf16 or fp32. The default is torch's default dtype.
        device: The table's device. The default is torch's default device.

    Returns:
        [length, dim], with sin(position * base ** (-2i / dim)) in channel 2i and its cosine in channel 2i + 1.

    Raises:
        TypeError: An argument has the wrong type, or `dtype` is unsupported.
        ValueError: `length`, `dim` or `base` is out of range.
    """
    length = validation.validate_integer("length", length, minimum=0)
    dim = validation.validate_integer("dim", dim)
    validation.validate_dtype("dtype", dtype or torch.get_default_dtype(), validation.FLOAT_DTYPES)
    table = torch.empty((1, length, dim), dtype=dtype, device=device)
    settings = SinusoidalSettings(validation.validate_positive("base", base), adds=False)
    sinusoidal_in_place_op((SinusoidalTensors(table, None),), settings)
    return table[0]


def _validate_sinusoidal_inputs(tensor_groups: TensorGroups, *_unused: object) -> None:
    ((x, positions),) = tensor_groups
    validation.validate_tensor("x", x, validation.FLOAT_DTYPES)
    if x.ndim != 3 or x.shape[2] == 0:
        raise ValueError(f"x must be [batch, seq, dim] with dim at least 1, got {list(x.shape)}")
    if positions is not None:
        validate_positions(positions, x.shape[0], x.shape[1], x.device)


def _add_encoding(op: Op[SinusoidalSettings], x: Tensor, positions: Positions, base: float) -> OpResults:
    position_ids, offset = split_positions(positions)
    settings = SinusoidalSettings(validation.validate_positive("base", base))
    return op((SinusoidalTensors(x, position_ids),), settings, _validate_sinusoidal_inputs, None, offset)


def add_sinusoidal(x: Tensor, positions: Positions = None, *, base: float = 10_000.0) -> Tensor:
    """Return x plus the sinusoidal position encoding, in one pass with no table. It is differentiable.

    Args:
        x: [batch, seq, dim] in fp16, bf16 or fp32, with any strides.
        positions: None for 0, 1, 2, ...; an int for the first token's position; or an integer tensor [seq], [1, seq]
            or [batch, seq].
        base: The positive base of the frequencies, as in `sinusoidal`.

    Returns:
        A new tensor with x's shape and dtype.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or `base` is invalid.
    """
    return _add_encoding(sinusoidal_op, x, positions, base)[0]


def add_sinusoidal_(x: Tensor, positions: Positions = None, *, base: float = 10_000.0) -> Tensor:
    """Add the sinusoidal position encoding to x in place, in one pass with no table. It is differentiable.

    Args:
        x: [batch, seq, dim] in fp16, bf16 or fp32, with any strides.
        positions: None for 0, 1, 2, ...; an int for the first token's position; or an integer tensor [seq], [1, seq]
            or [batch, seq].
        base: The positive base of the frequencies, as in `sinusoidal`.

    Returns:
        x, the same object.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, a device or `base` is invalid, x overlaps itself, or autograd forbids modifying x.
    """
    _add_encoding(sinusoidal_in_place_op, x, positions, base)
    return x
