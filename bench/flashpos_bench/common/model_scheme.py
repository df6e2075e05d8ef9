"""Reads a model's position encoding, RoPE per layer type or ALiBi slopes, from its transformers config."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

import flashpos as fp
from flashpos.core import validation
from flashpos.hf.config.load import load_text_config
from flashpos.hf.config.model_types import MODEL_FAMILIES, ModelFamily, get_head_dim, get_layer_types
from flashpos.hf.config.readers import read_layer_rope
from flashpos.hf.extra import import_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "model_max_length", "seq_length")
# Matches the layer types that have a window, such as "sliding_attention", "chunked_attention" and "hybrid_sliding".
_WINDOWED_LAYER_TYPE = re.compile("sliding|chunk|window|local|swa")


@dataclass(frozen=True)
class ModelScheme:
    """A model's position encoding. Either `ropes` is non-empty or `slopes` is set."""

    config: PreTrainedConfig  # Of the text model.
    ropes: dict[str, fp.Rope]  # By layer type, for the types that use RoPE.
    slopes: Tensor | None

    @property
    def num_heads(self) -> int:
        return validation.validate_integer("num_attention_heads", getattr(self.config, "num_attention_heads", None))

    @property
    def head_dim(self) -> int:
        return next(iter(self.ropes.values())).head_dim if self.ropes else get_head_dim(self.config)

    @property
    def scaled_layer_types(self) -> list[str]:
        """The layer types that a RoPE scaling applies to.

        A windowed layer never attends over a longer distance, so it is scaled only if no other layer uses RoPE.
        """
        unwindowed_types = [name for name in self.ropes if not _WINDOWED_LAYER_TYPE.search(name)]
        return unwindowed_types or list(self.ropes)[:1]

    @property
    def primary_layer_type(self) -> str:
        """The first scaled layer type, or "" for an ALiBi model."""
        return next(iter(self.scaled_layer_types), "")

    @property
    def _rope_parameters(self) -> dict[str, Any]:
        return getattr(self.config, "rope_parameters", None) or {}

    def _find_parameters_key(self, layer_type: str) -> str | None:
        """Return the key of `layer_type` in `rope_parameters`, if any. DeepSeek-V4's keys are not layer types."""
        family = MODEL_FAMILIES.get(self.config.model_type, ModelFamily())
        layer_parameters = family.get_rope_parameters(self.config, get_layer_types(self.config).index(layer_type))
        if layer_type in self._rope_parameters:
            return layer_type
        return next((key for key, value in self._rope_parameters.items() if value is layer_parameters), None)

    @property
    def layer_rope_parameters(self) -> dict[str, Any]:
        """The primary layer type's RoPE parameters, without the legacy `type`, which could contradict `rope_type`."""
        key = self._find_parameters_key(self.primary_layer_type)
        layer_parameters = self._rope_parameters if key is None else self._rope_parameters[key]
        return {name: value for name, value in layer_parameters.items() if name != "type"}

    def merge_rope_parameters(self, layer_parameters: Mapping[str, object]) -> dict[str, object]:
        """Return the config's whole `rope_parameters`, with `layer_parameters` for every scaled layer type."""
        keys = [key for key in map(self._find_parameters_key, self.scaled_layer_types) if key is not None]
        if not keys:
            return dict(layer_parameters)
        if len({self.ropes[name] for name in self.scaled_layer_types}) > 1:
            raise ValueError(
                f"the layer types without a window, {self.scaled_layer_types}, must have one RoPE to be scaled"
            )
        return self._rope_parameters | {key: dict(layer_parameters) for key in keys}

    @property
    def length_field(self) -> str | None:
        """The name of the config field that holds the maximum sequence length, if there is one."""
        return next((name for name in _LENGTH_FIELDS if getattr(self.config, name, None) is not None), None)

    @property
    def max_length(self) -> int | None:
        """The maximum sequence length that the config supports. Qwen's YaRN configs imply it only by `factor`."""
        if self.length_field is None:
            return None
        declared_length = validation.validate_integer(self.length_field, getattr(self.config, self.length_field))
        yarn_scalings = [rope.scaling for rope in self.ropes.values() if isinstance(rope.scaling, fp.YaRN)]
        return max([declared_length, *(int(scaling.factor * scaling.trained_length) for scaling in yarn_scalings)])


@contextlib.contextmanager
def suppress_transformers_warnings() -> Iterator[None]:
    """Disable transformers' logging. It warns of invalid fields that flashpos then rejects with a one-line error."""
    logging = import_transformers().logging
    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)


@suppress_transformers_warnings()
def read_model_scheme(
    source: PreTrainedConfig | Mapping[str, object] | str | os.PathLike[str], pairing: str | None = None
) -> ModelScheme:
    """Read the scheme from a config, its fields or its path. Raise ValueError if it has neither RoPE nor ALiBi."""
    config = load_text_config(source)
    family = MODEL_FAMILIES.get(config.model_type)
    if family and family.get_alibi_parameters(config):
        return ModelScheme(config, {}, fp.hf.slopes_from_config(config))
    ropes: dict[str, fp.Rope] = {}
    for layer_index, layer_type in enumerate(get_layer_types(config)):
        if layer_type not in ropes and (rope := read_layer_rope(config, layer_index, pairing)):
            ropes[layer_type] = rope
    if not ropes:
        raise ValueError(f"no layer of this {config.model_type} model uses RoPE or ALiBi")
    return ModelScheme(config, ropes, None)
