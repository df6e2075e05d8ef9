"""RoPE scalings for context extension. Each is an immutable value that computes frequencies and an amplitude."""

import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from flashpos.core import validation
from flashpos.core.pickling import SerializableValue


def validate_fp32_range(name: str, value: object) -> float:
    """Return `value` as a float. Raise ValueError unless -1e36 <= value <= 1e36."""
    # An int is compared before the conversion, which could overflow.
    number = value if type(value) is int else validation.validate_finite(name, value)
    if abs(number) > validation.MAX_SCALAR:
        raise ValueError(f"{name} must be within ±{validation.MAX_SCALAR:g}, for fp32, got {reprlib.repr(value)}")
    return float(number)


def validate_positive_fp32(name: str, value: object) -> float:
    """Return `value` as a float. Raise ValueError unless 1e-36 <= value <= 1e36.

    Kernels hold the amplitude in fp32. With every other parameter in that range, no frequency overflows in float64.
    """
    return validation.validate_fp32_scale(name, validate_fp32_range(name, value))


def _validate_length(name: str, value: object, minimum: int = 1) -> int:
    length = validation.validate_integer(name, value, minimum)
    if length >= 2**62:
        raise ValueError(f"{name} must be under 2^62, got {reprlib.repr(value)}")
    return length


def _make_sequence_validator(
    validate_item: Callable[[str, object], float],
) -> Callable[[str, object], tuple[float, ...]]:
    """Return a validator that converts a list, tuple, array or tensor to a tuple of validated floats."""

    def validate_sequence(name: str, values: object) -> tuple[float, ...]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, (list, tuple)):
            raise TypeError(f"{name} must be a sequence with one number for each pair, got {values!r}")
        return tuple(validate_item(f"{name}[{index}]", value) for index, value in enumerate(values))

    return validate_sequence


def compute_unscaled_frequencies(rotary_dim: int, base: float) -> list[float]:
    """Return base^(−2i/rotary_dim) for each pair i: transformers' `inv_freq`."""
    return [base ** (-2 * pair / rotary_dim) for pair in range(rotary_dim // 2)]


def compute_yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    """Return YaRN's factor on cos and sin. DeepSeek's configs set `mscale`."""
    return 0.1 * mscale * math.log(factor) + 1 if factor > 1 else 1.0


def _interpolate_frequency(frequency: float, factor: float, weight: float) -> float:
    """Interpolate linearly from `frequency` at weight <= 0 to `frequency / factor` at weight >= 1."""
    weight = min(max(weight, 0.0), 1.0)
    return frequency * (1 - weight) + frequency / factor * weight


class Scaling(SerializableValue):
    """The base class of the scalings: frozen dataclasses whose fields are Python literals, so a spec can hold them.

    Each method takes the `rotary_dim` and the `base` of the `Rope` that the scaling belongs to.
    """

    depends_on_length: ClassVar[bool] = False

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        """Return each pair's radians per position. A length-dependent scaling gives those of its trained length."""
        raise NotImplementedError

    def compute_amplitude(self) -> float:
        """Return the factor that multiplies cos and sin."""
        return 1.0

    def resolve_at_length(self, length: int, rotary_dim: int, base: float) -> "Scaling | None":
        """Return the length-independent scaling that applies to `length` tokens, or None for unscaled RoPE."""
        return self

    def validate_rope(self, rotary_dim: int, base: float) -> None:
        """Raise ValueError if this scaling is incompatible with `rotary_dim` or `base`."""

    def _validate_fields(self, validate: Callable[[str, object], object], *names: str) -> None:
        """Replace each named field with the normalized value that `validate` returns for it."""
        for name in names:
            object.__setattr__(self, name, validate(name, getattr(self, name)))

    def _validate_pair_count(self, rotary_dim: int, *names: str) -> None:
        pair_count = rotary_dim // 2
        for name in names:
            entry_count = len(getattr(self, name))
            if entry_count != pair_count:
                raise ValueError(f"{name} must have one entry for each of the {pair_count} pairs, got {entry_count}")


@dataclass(frozen=True)
class Linear(Scaling, stored_name="Linear"):
    """Linear scaling (position interpolation): every frequency is divided by `factor`.

    Args:
        factor: The context extension factor: the extended length divided by the trained length.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is outside [1e-36, 1e36].
    """

    factor: float

    def __post_init__(self) -> None:
        self._validate_fields(validate_positive_fp32, "factor")

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        return [frequency / self.factor for frequency in compute_unscaled_frequencies(rotary_dim, base)]


@dataclass(frozen=True)
class NTKAware(Scaling, stored_name="NTKAware"):
    """NTK-aware scaling: the base is multiplied by factor^(d / (d − 2)), where d is `rotary_dim`.

    The highest frequency is unchanged, and the lowest is divided by `factor`.

    Args:
        factor: The context extension factor: the extended length divided by the trained length.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is outside [1e-36, 1e36].
    """

    factor: float

    def __post_init__(self) -> None:
        self._validate_fields(validate_positive_fp32, "factor")

    def compute_scaled_base(self, rotary_dim: int, base: float) -> float:
        """Return the base whose unscaled frequencies equal these scaled ones."""
        # With rotary_dim=2 the exponent's denominator would be 0, but the only pair has frequency 1 for any base.
        return base * self.factor ** (rotary_dim / max(rotary_dim - 2, 1))

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        return compute_unscaled_frequencies(rotary_dim, self.compute_scaled_base(rotary_dim, base))


@dataclass(frozen=True)
class DynamicNTK(Scaling, stored_name="DynamicNTK"):
    """Dynamic NTK scaling: unscaled RoPE up to `trained_length`, and NTK-aware scaling for longer sequences.

    At a length L > trained_length it equals `NTKAware(factor · L / trained_length − factor + 1)`. It keeps no state
    between calls. Use `Rope.at_length` with a tensor of positions, an offset, packed sequences or a KV cache.

    Args:
        factor: The rate at which the NTK-aware factor grows with L / trained_length.
        trained_length: The longest sequence that is not scaled: transformers' `max_position_embeddings`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: `factor` is outside [1e-36, 1e36], or `trained_length` is outside [1, 2^62).
    """

    factor: float
    trained_length: int
    depends_on_length = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_positive_fp32, "factor")
        self._validate_fields(_validate_length, "trained_length")

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        return compute_unscaled_frequencies(rotary_dim, base)

    def resolve_at_length(self, length: int, rotary_dim: int, base: float) -> Scaling | None:
        if length <= self.trained_length:
            return None
        return NTKAware(self.factor * length / self.trained_length - self.factor + 1)


@dataclass(frozen=True)
class YaRN(Scaling, stored_name="YaRN"):
    """YaRN scaling: high frequencies are unchanged, low ones are divided by `factor`, and cos and sin are amplified.

    The pairs in between, the correction range, are interpolated linearly in the pair index. It requires base > 1.

    Args:
        factor: The context extension factor: the extended length divided by the trained length.
        trained_length: The context length before extension: transformers' `original_max_position_embeddings`.
        beta_fast: Pairs that make more revolutions than this in `trained_length` are unchanged.
        beta_slow: Pairs that make fewer revolutions than this are divided by `factor`.
        truncate: Whether the correction range is rounded outward to whole pair indices. gpt-oss uses False.
        attention_factor: The factor on cos and sin. None is 0.1·ln(factor) + 1, or 1 if factor <= 1.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is outside [1e-36, 1e36], `trained_length` is outside [1, 2^62), or
            beta_fast < beta_slow.
    """

    factor: float
    trained_length: int
    _: KW_ONLY
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None

    def __post_init__(self) -> None:
        self._validate_fields(validate_positive_fp32, "factor", "beta_fast", "beta_slow")
        self._validate_fields(_validate_length, "trained_length")
        self._validate_fields(validation.validate_bool, "truncate")
        if self.attention_factor is not None:
            self._validate_fields(validate_positive_fp32, "attention_factor")
        if self.beta_fast < self.beta_slow:
            raise ValueError(f"beta_fast must be at least beta_slow ({self.beta_slow}), got {self.beta_fast}")

    def validate_rope(self, rotary_dim: int, base: float) -> None:
        if base <= 1:
            raise ValueError(f"base must be above 1 for YaRN, got {base}")

    def compute_correction_range(self, rotary_dim: int, base: float) -> tuple[float, float]:
        """Return the pair indices between which the frequencies change from unscaled to divided by `factor`."""
        low, high = (
            rotary_dim * math.log(self.trained_length / (revolutions * math.tau)) / (2 * math.log(base))
            for revolutions in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        return max(low, 0), min(high, rotary_dim - 1)

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        low, high = self.compute_correction_range(rotary_dim, base)
        width = high - low or 0.001  # Checkpoints with an empty correction range were trained with this width.
        return [
            _interpolate_frequency(frequency, self.factor, (pair - low) / width)
            for pair, frequency in enumerate(compute_unscaled_frequencies(rotary_dim, base))
        ]

    def compute_amplitude(self) -> float:
        return self.attention_factor or compute_yarn_amplitude(self.factor)


@dataclass(frozen=True)
class LongRoPE(Scaling, stored_name="LongRoPE"):
    """LongRoPE scaling, as in Phi-3: each frequency has its own divisor, which depends on the sequence length.

    Use `Rope.at_length` with a tensor of positions, an offset, packed sequences or a KV cache.

    Args:
        factor: The extended length divided by the trained length. It determines only the default amplitude.
        trained_length: The context length before extension: transformers' `original_max_position_embeddings`.
        short_factor: The rotary_dim / 2 divisors for sequences of at most `trained_length` tokens.
        long_factor: The rotary_dim / 2 divisors for longer sequences.
        attention_factor: The factor on cos and sin. None is √(1 + ln(factor) / ln(trained_length)), or 1 if
            factor <= 1.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is outside [1e-36, 1e36], or `trained_length` is outside [2, 2^62).
    """

    factor: float
    trained_length: int
    _: KW_ONLY
    short_factor: Sequence[float]
    long_factor: Sequence[float]
    attention_factor: float | None = None
    depends_on_length = True

    def __post_init__(self) -> None:
        self._validate_fields(validate_positive_fp32, "factor")
        self._validate_fields(lambda name, value: _validate_length(name, value, minimum=2), "trained_length")
        self._validate_fields(_make_sequence_validator(validate_positive_fp32), "short_factor", "long_factor")
        if self.attention_factor is not None:
            self._validate_fields(validate_positive_fp32, "attention_factor")

    def validate_rope(self, rotary_dim: int, base: float) -> None:
        self._validate_pair_count(rotary_dim, "short_factor", "long_factor")

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        return self.resolve_at_length(self.trained_length, rotary_dim, base).compute_frequencies(rotary_dim, base)

    def compute_amplitude(self) -> float:
        return self.attention_factor or math.sqrt(1 + math.log(max(self.factor, 1)) / math.log(self.trained_length))

    def resolve_at_length(self, length: int, rotary_dim: int, base: float) -> Scaling:
        divisors = self.long_factor if length > self.trained_length else self.short_factor
        unscaled = compute_unscaled_frequencies(rotary_dim, base)
        radians = [frequency / divisor for frequency, divisor in zip(unscaled, divisors, strict=True)]
        return Frequencies(radians, attention_factor=self.compute_amplitude())


@dataclass(frozen=True)
class Llama3(Scaling, stored_name="Llama3"):
    """Llama 3.1's scaling: high frequencies are unchanged, and low ones are divided by `factor`.

    The pairs in between are interpolated linearly in the number of revolutions that they make in `trained_length`.

    Args:
        factor: The divisor of the low frequencies.
        trained_length: The context length before extension: transformers' `original_max_position_embeddings`.
        low_freq_factor: Pairs that make fewer revolutions than this in `trained_length` are divided by `factor`.
        high_freq_factor: Pairs that make more revolutions than this are unchanged.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is outside [1e-36, 1e36], `trained_length` is outside [1, 2^62), or
            high_freq_factor < low_freq_factor.
    """

    factor: float
    trained_length: int
    _: KW_ONLY
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0

    def __post_init__(self) -> None:
        self._validate_fields(validate_positive_fp32, "factor", "low_freq_factor", "high_freq_factor")
        self._validate_fields(_validate_length, "trained_length")
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                f"high_freq_factor must be at least low_freq_factor ({self.low_freq_factor}), "
                f"got {self.high_freq_factor}"
            )

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        low, high = self.low_freq_factor, self.high_freq_factor

        def compute_weight(frequency: float) -> float:
            revolutions = self.trained_length * frequency / math.tau
            return (high - revolutions) / (high - low) if high > low else float(revolutions < low)

        return [
            _interpolate_frequency(frequency, self.factor, compute_weight(frequency))
            for frequency in compute_unscaled_frequencies(rotary_dim, base)
        ]


@dataclass(frozen=True)
class Proportional(Scaling, stored_name="Proportional"):
    """Proportional RoPE, as in Gemma 4: the first `fraction` of the pairs rotate, and the rest have frequency 0.

    Unlike partial rotary (`rotary_dim` < `head_dim`), the pairs and the exponents span the whole head.

    Args:
        fraction: The fraction of the pairs that rotate, above 0 and at most 1.
        factor: The divisor of their frequencies.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A number is outside [1e-36, 1e36], or fraction > 1.
    """

    fraction: float
    _: KW_ONLY
    factor: float = 1.0

    def __post_init__(self) -> None:
        self._validate_fields(validate_positive_fp32, "fraction", "factor")
        if self.fraction > 1:
            raise ValueError(f"fraction must be at most 1, got {self.fraction}")

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        num_rotated = int(self.fraction * rotary_dim // 2)
        unscaled = compute_unscaled_frequencies(rotary_dim, base)
        return [frequency / self.factor if pair < num_rotated else 0.0 for pair, frequency in enumerate(unscaled)]


@dataclass(frozen=True)
class Frequencies(Scaling, stored_name="Frequencies"):
    """Explicit frequencies, in place of those that the `Rope` would compute from its base.

    Args:
        radians: The rotary_dim / 2 frequencies in radians per position: a list, a tuple, an array or a tensor. They
            are copied, and may be zero or negative.
        attention_factor: The factor on cos and sin.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A frequency is outside ±1e36, `attention_factor` is outside [1e-36, 1e36], or `radians` requires
            gradients.
    """

    radians: Sequence[float]
    _: KW_ONLY
    attention_factor: float = 1.0

    def __post_init__(self) -> None:
        if getattr(self.radians, "requires_grad", False):
            raise ValueError("radians requires gradients, but Frequencies stores constants: pass radians.detach()")
        self._validate_fields(_make_sequence_validator(validate_fp32_range), "radians")
        self._validate_fields(validate_positive_fp32, "attention_factor")

    def validate_rope(self, rotary_dim: int, base: float) -> None:
        self._validate_pair_count(rotary_dim, "radians")

    def compute_frequencies(self, rotary_dim: int, base: float) -> list[float]:
        return list(self.radians)

    def compute_amplitude(self) -> float:
        return self.attention_factor


# The scaling classes by name.
SCALINGS: dict[str, Any] = {
    scaling.__name__: scaling
    for scaling in (Linear, NTKAware, DynamicNTK, YaRN, LongRoPE, Llama3, Proportional, Frequencies)
}
