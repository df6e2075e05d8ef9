"""One instance of each RoPE scaling, for `flashpos check` and `flashpos bench`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flashpos.schemes.scalings import Scaling

SCALING_NAMES = ("linear", "NTK-aware", "dynamic NTK", "YaRN", "LongRoPE", "Llama 3", "proportional", "own frequencies")


def make_example_scalings(rotary_dim: int) -> "dict[str, Scaling | None]":
    """Return the scalings by name, with None for "plain".

    The length-dependent ones have a trained length of 16, so that even short inputs are scaled.
    """
    import flashpos as fp

    num_pairs = rotary_dim // 2
    short_factor = [1 + i / num_pairs for i in range(num_pairs)]
    long_factor = [1 + 7 * i / num_pairs for i in range(num_pairs)]
    scalings = (
        fp.Linear(4),
        fp.NTKAware(4),
        fp.DynamicNTK(2, 16),
        fp.YaRN(4, 4096),
        fp.LongRoPE(8, 16, short_factor=short_factor, long_factor=long_factor),
        fp.Llama3(8, 8192),
        fp.Proportional(0.5),
        fp.Frequencies([1 / (1 + i) for i in range(num_pairs)]),
    )
    return {"plain": None, **dict(zip(SCALING_NAMES, scalings, strict=True))}
