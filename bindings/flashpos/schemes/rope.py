"""The two ways to specify a RoPE: `Rope`, by its frequencies, and `RopeTables`, by precomputed cos and sin tables."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor

from flashpos.core import validation
from flashpos.core.pickling import SerializableValue
from flashpos.schemes.frequency_table import retain_frequency_table
from flashpos.schemes.scalings import SCALINGS, Scaling, compute_unscaled_frequencies, validate_positive_fp32
from flashpos.schemes.spec import DEFAULT_BASE, compute_position_axes, format_spec, parse_spec

_MAX_HEAD_DIM = 65_536


def _validate_channel_layout(head_dim: int, rotary_dim: int | None, pairing: str) -> tuple[int, int]:
    """Return `head_dim` and `rotary_dim` as ints. `rotary_dim` defaults to `head_dim`."""
    head_dim = validation.validate_integer("head_dim", head_dim)
    argument_name = "head_dim" if rotary_dim is None else "rotary_dim"
    rotary_dim = validation.validate_integer(argument_name, head_dim if rotary_dim is None else rotary_dim, minimum=2)
    # A symbolic size must be specialized, since it is part of the spec.
    head_dim, rotary_dim = operator.index(head_dim), operator.index(rotary_dim)
    if head_dim > _MAX_HEAD_DIM:
        raise ValueError(f"head_dim must be at most {_MAX_HEAD_DIM:,}, got {head_dim}")
    if rotary_dim % 2:
        raise ValueError(
            f"the rotary dimension must be even, since channels rotate in pairs, got {argument_name}={rotary_dim}"
        )
    if rotary_dim > head_dim:
        raise ValueError(f"rotary_dim must be at most head_dim ({head_dim}), got {rotary_dim}")
    if pairing not in ("half", "interleaved"):
        raise ValueError(f"pairing must be 'half' or 'interleaved', got {pairing!r}")
    return head_dim, rotary_dim


@dataclass(frozen=True, init=False)
class Rope(SerializableValue, stored_name="Rope"):
    """Rotary position encoding (RoPE), as an immutable and hashable value.

    At position p, channel pair i rotates by the angle p·θᵢ, with θᵢ = base^(−2i/rotary_dim) before scaling. A `Rope`
    is not a module, so no cast, autocast or device move can change its angles.

    Args:
        head_dim: The head size of q and k, at most 65,536.
        pairing: "half" pairs channels (i, i + rotary_dim / 2), as in Llama and GPT-NeoX. "interleaved" pairs channels
            (2i, 2i + 1), as in GPT-J. It has no default, since the wrong pairing gives wrong results without an error.
        base: The base of the frequencies, from 1e-36 to 1e36. transformers calls it `rope_theta`.
        rotary_dim: The number of leading channels to rotate, even and at most `head_dim`. None rotates all of them.
        scaling: None, or a `Linear`, `NTKAware`, `DynamicNTK`, `YaRN`, `LongRoPE`, `Llama3`, `Proportional` or
            `Frequencies`.
        sections: For M-RoPE, the number of pairs on each of the three position axes (time, height, width). They sum
            to rotary_dim / 2.
        cycled: Whether the M-RoPE axes alternate (t h w t h w …, as in Qwen3-VL) instead of taking consecutive bands
            of pairs (as in Qwen2-VL). It requires `sections`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument is out of range, or `scaling` or `sections` does not match `rotary_dim` or `base`.
    """

    head_dim: int
    pairing: str
    base: float
    rotary_dim: int
    scaling: Scaling | None
    sections: tuple[int, ...] | None
    cycled: bool
    # The fields above as a string, which is how torch ops take them.
    spec: str = field(init=False, repr=False, compare=False)

    def __init__(
        self,
        head_dim: int,
        *,
        pairing: str,
        base: float = DEFAULT_BASE,
        rotary_dim: int | None = None,
        scaling: Scaling | None = None,
        sections: Sequence[int] | None = None,
        cycled: bool = False,
    ) -> None:
        head_dim, rotary_dim = _validate_channel_layout(head_dim, rotary_dim, pairing)
        base = validate_positive_fp32("base", base)
        if scaling is not None:
            if SCALINGS.get(type(scaling).__name__) is not type(scaling):
                raise TypeError(f"scaling must be None or one of flashpos.{', '.join(SCALINGS)}, got {scaling!r}")
            scaling.validate_rope(rotary_dim, base)
        if sections is not None:
            sections = tuple(validation.validate_integer("each of sections", count, minimum=0) for count in sections)
            if len(sections) != 3 or sum(sections) != rotary_dim // 2:
                raise ValueError(f"sections must be three counts that sum to {rotary_dim // 2} pairs, got {sections}")
        if validation.validate_bool("cycled", cycled) and sections is None:
            raise ValueError("cycled=True needs sections, got sections=None")
        fields = {
            "head_dim": head_dim,
            "pairing": str(pairing),
            "base": base,
            "rotary_dim": rotary_dim,
            "sections": sections,
            "cycled": cycled,
        }
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "spec", format_spec(fields, scaling))
        object.__setattr__(self, "scaling", scaling)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_spec(spec: str) -> "Rope":
        """Return the `Rope` whose `.spec` is the string `spec`."""
        return Rope(**parse_spec(spec)._asdict())

    @property
    def amplitude(self) -> float:
        """The factor that multiplies cos and sin. transformers calls it `attention_factor`."""
        return 1.0 if self.scaling is None else self.scaling.compute_amplitude()

    @property
    def depends_on_length(self) -> bool:
        """Whether the frequencies depend on the sequence length, as those of `DynamicNTK` and `LongRoPE` do."""
        return self.scaling is not None and self.scaling.depends_on_length

    def frequencies(self) -> Tensor:
        """Return each pair's frequency in radians per position, as float64 [rotary_dim / 2] on the CPU.

        A length-dependent scaling gives the frequencies at its trained length. For another length, use `at_length`.
        """
        compute_frequencies = compute_unscaled_frequencies if self.scaling is None else self.scaling.compute_frequencies
        return torch.tensor(compute_frequencies(self.rotary_dim, self.base), dtype=torch.float64, device="cpu")

    def axes(self) -> list[int]:
        """Return the M-RoPE position axis (0, 1 or 2) of each of the rotary_dim / 2 pairs: 0 without `sections`."""
        return compute_position_axes(self.rotary_dim, self.sections, self.cycled)

    def at_length(self, length: int) -> "Rope":
        """Return a length-independent `Rope` with the frequencies and the amplitude for `length` tokens.

        A length-dependent scaling requires this wherever the host does not know the whole sequence's length: with a
        tensor of positions, a nonzero offset, packed sequences or a KV cache.

        Args:
            length: The sequence length, at least 0.

        Returns:
            A new `Rope`, or this one if its frequencies do not depend on the length.

        Raises:
            TypeError: `length` is not an integer.
            ValueError: `length` is negative.
        """
        length = validation.validate_integer("length", length, minimum=0)
        if self.scaling is None or not self.scaling.depends_on_length:
            return self
        return dataclasses.replace(self, scaling=self.scaling.resolve_at_length(length, self.rotary_dim, self.base))

    def upload(self, device: torch.device | str) -> None:
        """Copy the frequency table to `device` ahead of a CUDA graph capture, and never free it.

        Outside a capture this is optional, since the first call on a device uploads the table. A length-dependent
        scaling uploads the table for its trained length.

        Args:
            device: The device of the tensors that will be rotated.

        Raises:
            RuntimeError: A CUDA graph is capturing, and the table is not on `device` yet.
        """
        indexed_device = torch.empty(0, device=device).device  # Resolves "cuda" to the current device's index.
        retain_frequency_table(self.at_length(0).spec, indexed_device)


@dataclass(frozen=True, eq=False)
class RopeTables(SerializableValue, stored_name="RopeTables"):
    """A RoPE given by precomputed cos and sin tables, accepted wherever a `Rope` is. Positions index their rows.

    The tables get no gradient, and a call that records gradients rejects tables that require them.

    Args:
        cos: fp16, bf16, fp32 or float64 [rows, width] or [batch or 1, rows, width], on the device of q and k. The
            width is rotary_dim / 2, or rotary_dim with each value twice: as two halves or interleaved, under either
            `pairing`. A full-width row in neither layout rotates its token to NaN.
        sin: A tensor with the shape, dtype and device of `cos`.
        head_dim: The head size of q and k.
        pairing: The channel pairs of q and k: "half" for (i, i + rotary_dim / 2), or "interleaved" for (2i, 2i + 1).
        rotary_dim: The number of leading channels to rotate, even and at most `head_dim`. None rotates all of them.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: An argument is out of range, or a table has the wrong shape or device.
    """

    cos: Tensor
    sin: Tensor
    _: KW_ONLY
    head_dim: int
    pairing: str
    rotary_dim: int | None = None
    # The spec of a `Rope` with the same channel layout.
    spec: str = field(init=False, repr=False)

    def __post_init__(self) -> None:
        head_dim, rotary_dim = _validate_channel_layout(self.head_dim, self.rotary_dim, self.pairing)
        fields = {"head_dim": head_dim, "pairing": str(self.pairing), "rotary_dim": rotary_dim}
        for name, value in fields.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "spec", format_spec(fields, None))
        validate_tables(self.cos, self.sin, rotary_dim)


def validate_tables(cos: Tensor, sin: Tensor, rotary_dim: int) -> None:
    """Raise unless `cos` and `sin` are matching half-width or full-width tables for `rotary_dim`."""
    validation.validate_tensor("cos", cos, (*validation.FLOAT_DTYPES, torch.float64))
    validation.validate_tensor("sin", sin, (cos.dtype,), cos.device)
    if cos.ndim not in (2, 3) or cos.shape[-1] not in (rotary_dim // 2, rotary_dim):
        raise ValueError(
            f"cos must be [rows, width] or [batch, rows, width] with a width of {rotary_dim // 2} or {rotary_dim} "
            f"for rotary_dim={rotary_dim}, got {list(cos.shape)}"
        )
    validation.validate_shape("sin", sin, "equal to that of cos", tuple(cos.shape))
