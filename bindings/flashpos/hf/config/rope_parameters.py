"""Conversion of one `rope_parameters` entry, as transformers has normalized it, to a `Rope`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from flashpos.core import validation
from flashpos.hf.config.model_types import (
    NONSTANDARD_FIELDS,
    ModelFamily,
    RopeParameters,
    get_head_dim,
    has_transformers_model,
)
from flashpos.schemes.rope import Rope
from flashpos.schemes.scalings import (
    DynamicNTK,
    Linear,
    Llama3,
    LongRoPE,
    NTKAware,
    Proportional,
    Scaling,
    YaRN,
    compute_yarn_amplitude,
)

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def _get_trained_length(parameters: RopeParameters) -> int:
    field_name = "original_max_position_embeddings"
    return validation.validate_integer(field_name, parameters[field_name])


def _get_max_length(config: "PreTrainedConfig") -> int:
    return validation.validate_integer("max_position_embeddings", getattr(config, "max_position_embeddings", None))


def _get_scaling_factor(parameters: RopeParameters, config: "PreTrainedConfig") -> float:
    if parameters.get("factor") is None:
        return _get_max_length(config) / _get_trained_length(parameters)
    return validation.validate_positive("factor", parameters["factor"])


def _get_partial_rotary_factor(parameters: RopeParameters) -> float:
    fraction = validation.validate_positive("partial_rotary_factor", parameters.get("partial_rotary_factor", 1.0))
    if fraction > 1:
        raise ValueError(f"partial_rotary_factor must be at most 1, got {fraction}")
    return fraction


def _validate_unscaled(parameters: RopeParameters, config: "PreTrainedConfig") -> None:
    # transformers would silently ignore the scaling that `type` or `factor` specifies.
    if parameters.get("type", "default") not in ("default", "mrope") or parameters.get("factor") not in (None, 1):
        raise ValueError(f"rope_type is missing or 'default' in rope_parameters that specify a scaling: {parameters}")


def _build_dynamic_ntk(parameters: RopeParameters, config: "PreTrainedConfig") -> Scaling:
    if parameters.get("alpha"):  # HunYuan's name for the factor of a fixed NTK-aware scaling.
        return NTKAware(validation.validate_positive("alpha", parameters["alpha"]))
    return DynamicNTK(parameters["factor"], _get_max_length(config))


def _build_yarn(parameters: RopeParameters, config: "PreTrainedConfig") -> Scaling:
    factor = _get_scaling_factor(parameters, config)
    amplitude = parameters.get("attention_factor")
    if amplitude is None and parameters.get("mscale") and parameters.get("mscale_all_dim"):
        mscale = validation.validate_finite("mscale", parameters["mscale"])
        mscale_all_dim = validation.validate_finite("mscale_all_dim", parameters["mscale_all_dim"])
        amplitude = compute_yarn_amplitude(factor, mscale) / compute_yarn_amplitude(factor, mscale_all_dim)
    betas = {name: parameters[name] for name in ("beta_fast", "beta_slow") if parameters.get(name)}
    truncate = parameters.get("truncate", True)
    return YaRN(factor, _get_trained_length(parameters), truncate=truncate, attention_factor=amplitude, **betas)


def _build_longrope(parameters: RopeParameters, config: "PreTrainedConfig") -> Scaling:
    # Phi-3.5-MoE specifies its amplitude twice: for lengths up to the trained length, and above it.
    short_mscale, long_mscale = parameters.get("short_mscale"), parameters.get("long_mscale")
    if short_mscale != long_mscale:
        raise ValueError(
            f"short_mscale and long_mscale must be equal: a Rope has one amplitude, got {short_mscale}, {long_mscale}"
        )
    return LongRoPE(
        _get_scaling_factor(parameters, config),
        _get_trained_length(parameters),
        short_factor=parameters["short_factor"],
        long_factor=parameters["long_factor"],
        attention_factor=short_mscale or parameters.get("attention_factor"),
    )


def _build_llama3(parameters: RopeParameters, config: "PreTrainedConfig") -> Scaling:
    frequency_factors = {name: parameters[name] for name in ("low_freq_factor", "high_freq_factor")}
    return Llama3(parameters["factor"], _get_trained_length(parameters), **frequency_factors)


def _build_proportional(parameters: RopeParameters, config: "PreTrainedConfig") -> Scaling:
    return Proportional(_get_partial_rotary_factor(parameters), factor=parameters.get("factor", 1.0))


# By `rope_type`. A builder raises KeyError for a missing field.
_SCALING_BUILDERS: dict[str, Callable[[RopeParameters, "PreTrainedConfig"], Scaling | None]] = {
    "default": _validate_unscaled,
    "mrope": _validate_unscaled,
    "linear": lambda parameters, config: Linear(parameters["factor"]),
    "dynamic": _build_dynamic_ntk,
    "yarn": _build_yarn,
    "longrope": _build_longrope,
    "llama3": _build_llama3,
    "proportional": _build_proportional,
}


def _get_mla_rotary_dim(parameters: RopeParameters, config: "PreTrainedConfig") -> int:
    """Return `qk_rope_head_dim`, after checking that transformers computes frequencies for that many channels.

    transformers derives their count from `head_dim`, which in some families includes the unrotated channels.
    """
    rotary_dim = validation.validate_integer("qk_rope_head_dim", config.qk_rope_head_dim)
    if not has_transformers_model(config):
        return rotary_dim
    head_dim, rope_type = get_head_dim(config), parameters["rope_type"]
    spans_head = rope_type == "proportional" or (rope_type == "default" and head_dim == rotary_dim)
    frequency_dim = head_dim if spans_head else int(head_dim * _get_partial_rotary_factor(parameters))
    if frequency_dim != rotary_dim:
        raise ValueError(
            f"with rope_type {rope_type!r}, model_type {config.model_type!r} computes frequencies for {frequency_dim} "
            f"channels from head_dim and partial_rotary_factor, but qk_rope_head_dim is {rotary_dim}"
        )
    return rotary_dim


def _get_rope_dims(
    parameters: RopeParameters, config: "PreTrainedConfig", family: ModelFamily
) -> tuple[int, int | None]:
    """Return the `head_dim` and `rotary_dim` arguments of `Rope`."""
    if family.uses_mla:
        return _get_mla_rotary_dim(parameters, config), None
    head_dim, fraction = get_head_dim(config), _get_partial_rotary_factor(parameters)
    if fraction == 1 or parameters["rope_type"] == "proportional":
        rotary_dim = getattr(config, "rotary_dim", None) if "rotary_dim" in family.nonstandard_fields else None
        return head_dim, rotary_dim
    if not family.supports_partial_rotary:
        raise ValueError(
            f"partial_rotary_factor must be 1 for model_type {config.model_type!r}, which rotates whole heads, "
            f"got {fraction}"
        )
    return head_dim, int(head_dim * fraction)


def _get_mrope_layout(
    parameters: RopeParameters, family: ModelFamily, num_pairs: int
) -> tuple[Sequence[int] | None, bool]:
    """Return the `sections` and `cycled` arguments of `Rope`."""
    sections = parameters.get("mrope_section", family.sections)
    if sections is None:
        return None, False
    if not isinstance(sections, Sequence) or len(sections) != 3 or not all(map(validation.is_integer, sections)):
        raise ValueError(f"mrope_section must be three integers, got {sections!r}")
    # A family with default sections has its layout fixed in its code, which ignores `mrope_interleaved`.
    cycled = family.cycled if family.sections else bool(parameters.get("mrope_interleaved"))
    if sum(sections) == num_pairs:
        return sections, cycled
    if not cycled:
        raise ValueError(f"mrope_section must sum to the {num_pairs} pairs, got {sections}")
    # In the cycled layout, the height and width axes take every third pair, and the time axis takes the rest.
    height_pairs, width_pairs = (len(range(axis, min(3 * sections[axis], num_pairs), 3)) for axis in (1, 2))
    return (num_pairs - height_pairs - width_pairs, height_pairs, width_pairs), True


def build_rope_from_parameters(
    parameters: RopeParameters, config: "PreTrainedConfig", family: ModelFamily, pairing: str
) -> Rope:
    """Return the `Rope` for one `rope_parameters` entry. `config` supplies the layer's sizes and maximum length."""
    rope_type = parameters.get("rope_type")
    if not isinstance(rope_type, str) or rope_type not in _SCALING_BUILDERS:
        raise ValueError(f"rope_type must be one of {list(_SCALING_BUILDERS)}, got {rope_type!r}")
    ignored_fields = set(NONSTANDARD_FIELDS) - set(family.nonstandard_fields)
    parameters = {name: value for name, value in parameters.items() if name not in ignored_fields}
    if parameters.get("short_mscale") and rope_type not in ("default", "longrope"):
        raise ValueError(
            f"short_mscale and long_mscale are supported with rope_type 'longrope' only, got {rope_type!r}"
        )
    try:
        scaling = _SCALING_BUILDERS[rope_type](parameters, config)
    except KeyError as error:
        raise ValueError(f"rope_type {rope_type!r} needs the field {error}, got {parameters}") from None
    head_dim, rotary_dim = _get_rope_dims(parameters, config, family)
    sections, cycled = _get_mrope_layout(parameters, family, num_pairs=(rotary_dim or head_dim) // 2)
    return Rope(
        head_dim,
        pairing=pairing,
        base=validation.validate_positive("rope_theta", parameters.get("rope_theta")),
        rotary_dim=rotary_dim,
        scaling=scaling,
        sections=sections,
        cycled=cycled,
    )
