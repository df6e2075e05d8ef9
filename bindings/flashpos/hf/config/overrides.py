"""The config fields that store a `Rope` or ALiBi slopes for which transformers has no field of its own."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from flashpos.schemes.rope import Rope
from flashpos.schemes.scalings import SCALINGS, Scaling, validate_fp32_range

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

ROPE_FIELD = "flashpos_rope"
SLOPES_FIELD = "flashpos_alibi_slopes"


def encode_ropes(ropes: Mapping[str | None, Rope]) -> dict[str, object]:
    """Return JSON: the arguments of one `Rope` if `ropes` has the key None, or else those of each layer type's."""
    encoded = {layer_type: _encode_rope(rope) for layer_type, rope in ropes.items()}
    return encoded.get(None) or {str(layer_type): arguments for layer_type, arguments in encoded.items()}


def _encode_rope(rope: Rope) -> dict[str, object]:
    arguments = {name: getattr(rope, name) for name in ("head_dim", "pairing", "base", "rotary_dim")}
    if rope.scaling is not None:
        arguments["scaling"] = {"type": type(rope.scaling).__name__, **encode_scaling(rope.scaling)}
    return arguments


def encode_scaling(scaling: Scaling) -> dict[str, object]:
    """Return the fields of `scaling` that are not None, with lists for tuples, as they come back from JSON."""
    all_fields = dataclasses.asdict(scaling)  # type: ignore[call-overload]  # Only its subclasses are dataclasses.
    fields = {name: value for name, value in all_fields.items() if value is not None}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}


def read_rope_override(config: "PreTrainedConfig") -> Rope | dict[str, Rope] | None:
    """Return the override in the form of `patch`'s `rope` argument, or None if `config` has none."""
    if (encoded := getattr(config, ROPE_FIELD, None)) is None:
        return None
    try:
        if "pairing" in encoded:
            return _decode_rope(**encoded)
        return {layer_type: _decode_rope(**arguments) for layer_type, arguments in encoded.items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"config.{ROPE_FIELD} is not valid: {type(error).__name__}: {error}") from error


def _decode_rope(scaling: Mapping[str, Any] | None = None, **arguments: Any) -> Rope:
    if scaling is None:
        return Rope(**arguments)
    scaling_class = SCALINGS[scaling["type"]]
    scaling_arguments = {name: value for name, value in scaling.items() if name != "type"}
    return Rope(scaling=scaling_class(**scaling_arguments), **arguments)


def read_slopes_override(config: "PreTrainedConfig", num_heads: int) -> list[float] | None:
    """Return the slopes that `patch` stored in `config`, or None if it has none."""
    if (slopes := getattr(config, SLOPES_FIELD, None)) is None:
        return None
    if not isinstance(slopes, list) or len(slopes) != num_heads:
        raise ValueError(f"config.{SLOPES_FIELD} must be a list of {num_heads} slopes, got {slopes!r}")
    return [validate_fp32_range(f"config.{SLOPES_FIELD}[{index}]", slope) for index, slope in enumerate(slopes)]
