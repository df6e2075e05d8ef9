"""The budgets of a run and their defaults, which the command line shows without importing torch."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Settings:
    """The arguments of `extend` with these names. The field names are keys of the results file."""

    passes: int
    windows: int
    trials: int
    seconds: float | None = None
    seed: int = 0


GPU_DEFAULTS = Settings(passes=600, windows=12, trials=8)
CPU_DEFAULTS = Settings(passes=72, windows=5, trials=2)
# A longer window costs more to evaluate, and its mean loss has a lower variance.
LONG_CONTEXT_THRESHOLD = 4096
CPU_LONG_CONTEXT_DEFAULTS = Settings(passes=40, windows=3, trials=2)
_VALID_RANGES = {"passes": (1, 100_000), "windows": (2, 1000), "trials": (1, 1000), "seed": (0, 2**32 - 1)}


def resolve_settings(device: str, length: int, seconds: float | None, **integer_settings: int | None) -> Settings:
    """Validate the given settings, and use the defaults for `device` and `length` for those that are None."""
    from flashpos.core import validation

    overrides = {
        name: validation.validate_integer(name, value, _VALID_RANGES[name][0])
        for name, value in integer_settings.items()
        if value is not None
    }
    for name, value in overrides.items():
        _, maximum = _VALID_RANGES[name]
        if value > maximum:
            raise ValueError(f"{name} must be at most {maximum:,}, got {value:,}")
    if seconds is not None:
        seconds = validation.validate_positive("seconds", seconds)
    cpu_defaults = CPU_LONG_CONTEXT_DEFAULTS if length > LONG_CONTEXT_THRESHOLD else CPU_DEFAULTS
    return replace(GPU_DEFAULTS if device == "cuda" else cpu_defaults, seconds=seconds, **overrides)
