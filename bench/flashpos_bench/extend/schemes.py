"""Builds the schemes to compare. Each is defined by config fields, so it is measured as transformers would run it.

The scheme names are keys of the results file.
"""

from dataclasses import dataclass, replace

import torch

import flashpos as fp
from flashpos.schemes.scalings import Scaling
from flashpos_bench.common.lengths import validate_length
from flashpos_bench.extend.checkpoint import Checkpoint
from flashpos_bench.extend.meta_model import MetaModel
from flashpos_bench.extend.result_types import ConfigFields

SEARCHED_SCHEME_NAME = "LongRoPE"
_ORIGINAL_LENGTH_FIELD = "original_max_position_embeddings"
# The keys of `rope_parameters` that describe a scaling. The others, such as the rotary fraction, describe the model.
_SCALING_FIELDS = """type rope_type factor alpha attention_factor beta_fast beta_slow truncate mscale mscale_all_dim
    short_factor long_factor short_mscale long_mscale low_freq_factor high_freq_factor""".split()


@dataclass(frozen=True)
class Scheme:
    fields: ConfigFields
    rope: fp.Rope | None = None  # None for ALiBi.
    slope_factor: float = 1.0  # Multiplies the ALiBi slopes, for which transformers has no config field.

    @property
    def depends_on_length(self) -> bool:
        return self.rope is not None and self.rope.depends_on_length


def _are_ropes_equivalent(actual: fp.Rope, expected: fp.Rope, lengths: tuple[int, int]) -> bool:
    """Return whether both have the same amplitude, and the same frequencies at each of `lengths`."""

    def flatten_rope(rope: fp.Rope) -> torch.Tensor:
        frequencies = [rope.at_length(length).frequencies() for length in lengths]
        return torch.cat([*frequencies, torch.tensor([rope.amplitude])])

    if actual.rotary_dim != expected.rotary_dim:
        return False
    return torch.allclose(flatten_rope(actual), flatten_rope(expected), rtol=1e-6, atol=0)


class ContextExtension:
    """The extension of one checkpoint from its original trained length to `target_length`."""

    def __init__(self, checkpoint: Checkpoint, target_length: int, trained_length: int | None) -> None:
        self.checkpoint = checkpoint
        self.target_length = target_length
        self._model = checkpoint.read_scheme({})
        self.uses_rope = bool(self._model.ropes)
        if self.uses_rope:
            self._validate_model_rope()
        self.trained_length = self._infer_trained_length() if trained_length is None else trained_length
        validate_length("the length", target_length)
        if target_length <= self.trained_length:
            raise ValueError(
                f"length {target_length:,} is within the {self.trained_length:,} tokens that {checkpoint.name} was "
                "trained at: increase --length, or correct the trained length with --trained"
            )
        self.factor = target_length / self.trained_length

    @property
    def model_rope(self) -> fp.Rope:
        """The checkpoint's RoPE in the layers that are scaled. It requires `uses_rope`."""
        return self._model.ropes[self._model.primary_layer_type]

    def _validate_model_rope(self) -> None:
        name = self.checkpoint.name
        if isinstance(self.model_rope.scaling, fp.Proportional):
            raise ValueError(f"{name} has proportional RoPE, which a config cannot combine with a scaling")
        if not self._model_applies_rope({}, self.model_rope):
            raise ValueError(f"{name} cannot be extended: its layers do not apply its config's RoPE")

    def _infer_trained_length(self) -> int:
        """Return the length that the model was trained at before any scaling."""
        scaling = self.model_rope.scaling if self.uses_rope else None
        if scaling is not None and hasattr(scaling, "trained_length"):
            return scaling.trained_length
        max_length = self._model.max_length
        if max_length is None:
            raise ValueError(f"the config of {self.checkpoint.name} specifies no trained length: pass --trained")
        if isinstance(scaling, fp.Linear):
            declared_length = self._model.layer_rope_parameters.get(_ORIGINAL_LENGTH_FIELD)
            return declared_length or max(round(max_length / scaling.factor), 2)
        return max_length

    def build_fixed_schemes(self) -> dict[str, Scheme]:
        """Return the schemes that need no search, by name. The first is the unmodified model."""
        unmodified = self._build_unmodified_scheme()
        if not self.uses_rope:
            return {"as it is": unmodified, "slopes interpolated": replace(unmodified, slope_factor=1 / self.factor)}
        if self.model_rope.scaling is None:
            schemes = {"no scaling": unmodified}
        else:
            schemes = {"its own": unmodified}
            if raised_factor_scheme := self._build_raised_factor_scheme():
                schemes["its own, raised"] = raised_factor_scheme
            schemes["no scaling"] = self._build_scheme(None, "default")
        factor, trained_length = self.factor, self.trained_length
        schemes["linear"] = self._build_scheme(fp.Linear(factor), "linear", factor=factor)
        # transformers has no rope_type for NTK-aware scaling, which is equivalent to a larger base.
        ntk = fp.NTKAware(factor)
        ntk_base = ntk.compute_scaled_base(self.model_rope.rotary_dim, self.model_rope.base)
        schemes["NTK-aware"] = self._build_scheme(ntk, "default", rope_theta=ntk_base)
        length_parameters = {"factor": factor, _ORIGINAL_LENGTH_FIELD: trained_length}
        schemes["YaRN"] = self._build_scheme(fp.YaRN(factor, trained_length), "yarn", **length_parameters)
        schemes["Llama 3"] = self._build_scheme(
            fp.Llama3(factor, trained_length), "llama3", **length_parameters, low_freq_factor=1.0, high_freq_factor=4.0
        )
        return schemes

    def compute_pair_factors(self, rope: fp.Rope, length: int) -> list[float]:
        """Return each pair's unscaled frequency divided by its frequency in `rope`, for an input of `length`."""
        unscaled_frequencies = replace(self.model_rope, scaling=None).frequencies()
        return (unscaled_frequencies / rope.at_length(length).frequencies()).tolist()

    def build_longrope_scheme(self, short_factor: list[float], long_factor: list[float], amplitude: float) -> Scheme:
        parameters: ConfigFields = {
            "attention_factor": amplitude,
            "short_factor": short_factor,
            "long_factor": long_factor,
        }
        rope = replace(self.model_rope, scaling=fp.LongRoPE(self.factor, self.trained_length, **parameters))
        length_parameters = {"factor": self.factor, _ORIGINAL_LENGTH_FIELD: self.trained_length}
        fields = self._build_fields("longrope", **length_parameters, **parameters)
        if not self._config_yields_rope(fields, rope):
            raise ValueError(f"{self.checkpoint.name} cannot be extended: its config class does not support LongRoPE")
        return Scheme(fields, rope)

    def _build_unmodified_scheme(self) -> Scheme:
        """Return the model's own scheme, with only its maximum length raised where that has no other effect."""
        length_field, max_length = self._model.length_field, self._model.max_length
        fields = {}
        if length_field and max_length and max_length < self.target_length:
            fields = {length_field: self.target_length}
        if not self.uses_rope:
            return Scheme(fields)
        # Dynamic NTK starts to scale at that field, and a scaling without a factor derives one from it.
        return Scheme(fields if self._config_yields_rope(fields, self.model_rope) else {}, self.model_rope)

    def _build_raised_factor_scheme(self) -> Scheme | None:
        """Return the model's own scaling with a larger factor. The weights may depend on its other parameters."""
        scaling, max_length = self.model_rope.scaling, self._model.max_length
        if not isinstance(scaling, (fp.Linear, fp.YaRN, fp.Llama3)):
            return None
        if max_length is None or max_length >= self.target_length:
            return None
        parameters = self._model.layer_rope_parameters
        parameters["factor"] = scaling.factor * self.target_length / max_length
        fields = self._build_fields(parameters.pop("rope_type"), **parameters)
        return Scheme(fields, self._read_rope(fields))

    def _build_scheme(self, scaling: Scaling | None, rope_type: str, **parameters: object) -> Scheme:
        rope = replace(self.model_rope, scaling=scaling)
        fields = self._build_fields(rope_type, **parameters)
        if not (self._config_yields_rope(fields, rope) and self._model_applies_rope(fields, rope)):
            # Phi-3 supports only LongRoPE, which can express any fixed scaling.
            factors = self.compute_pair_factors(rope, self.target_length)
            fields = self.build_longrope_scheme(factors, factors, rope.amplitude).fields
        return Scheme(fields, rope)

    def _build_fields(self, rope_type: str, **parameters: object) -> ConfigFields:
        """Return the config fields that replace the model's scaling with `rope_type` and its `parameters`."""
        fields: ConfigFields = {"max_position_embeddings": self.target_length}
        if hasattr(self._model.config, _ORIGINAL_LENGTH_FIELD):  # It overrides the one in `rope_parameters`.
            fields[_ORIGINAL_LENGTH_FIELD] = parameters.get(_ORIGINAL_LENGTH_FIELD, self.trained_length)
        if self.checkpoint.text_fields.get("rope_scaling"):  # It overrides `rope_parameters`.
            fields["rope_scaling"] = None
        model_parameters = {
            name: value for name, value in self._model.layer_rope_parameters.items() if name not in _SCALING_FIELDS
        }
        layer_parameters = {"rope_type": rope_type, **model_parameters, **parameters}
        return fields | {"rope_parameters": self._model.merge_rope_parameters(layer_parameters)}

    def _read_rope(self, fields: ConfigFields) -> fp.Rope:
        return self.checkpoint.read_scheme(fields).ropes[self._model.primary_layer_type]

    def _config_yields_rope(self, fields: ConfigFields, rope: fp.Rope) -> bool:
        """Return whether the config class accepts `fields`, and then describes `rope`."""
        try:
            return _are_ropes_equivalent(self._read_rope(fields), rope, (self.trained_length, self.target_length))
        except ValueError:
            return False

    def _model_applies_rope(self, fields: ConfigFields, rope: fp.Rope) -> bool:
        """Return whether the modeling code, given `fields`, uses the frequencies of `rope`."""
        return MetaModel(self.checkpoint.build_config(fields)).uses_frequencies(rope.frequencies())
