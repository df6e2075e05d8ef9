"""A model built on the meta device, which shows how transformers interprets a config without loading weights."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flashpos.hf.extra import import_transformers
from flashpos_bench.common.model_scheme import suppress_transformers_warnings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_POSITION_FIELDS = "max_position_embeddings", "original_max_position_embeddings", "rope_parameters"


def _get_inv_freq_buffers(module: torch.nn.Module) -> list[Tensor]:
    """Return the module's own frequency buffers. A rotary embedding may hold one per layer type."""
    return [buffer for name, buffer in module.named_buffers(recurse=False) if name.endswith("inv_freq")]


class MetaModel:
    @suppress_transformers_warnings()
    def __init__(self, config: PreTrainedConfig) -> None:
        with torch.device("meta"):
            self.model = import_transformers().AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        self.config = self.model.config.get_text_config(decoder=True)
        # By module name, rebuilt with real tensors. The config class excludes a vision tower's rotary embedding.
        self.rotary_embeddings = {
            name: type(module)(module.config)
            for name, module in self.model.named_modules()
            if _get_inv_freq_buffers(module) and type(getattr(module, "config", None)) is type(self.config)
        }

    def uses_frequencies(self, frequencies: Tensor) -> bool:
        """Return whether every rotary embedding holds `frequencies`, in any order: some families permute pairs."""
        expected = frequencies.sort().values.float()

        def matches_expected(actual: Tensor) -> bool:
            return actual.shape == expected.shape and torch.allclose(actual.sort().values, expected, rtol=1e-4, atol=0)

        modules = self.rotary_embeddings.values()
        return bool(modules) and all(any(map(matches_expected, _get_inv_freq_buffers(module))) for module in modules)

    def apply_to(self, model: PreTrainedModel) -> None:
        """Update a loaded `model` in place, as if it had been loaded with this config."""
        position_fields = {name: value for name, value in vars(self.config).items() if name in _POSITION_FIELDS}
        vars(model.config.get_text_config(decoder=True)).update(position_fields)
        for name, module in self.model.named_modules():
            if name in self.rotary_embeddings:
                model.set_submodule(name, self.rotary_embeddings[name].to(model.device))
            # Float attributes include DeepSeek's softmax scale, which depends on YaRN's factor.
            elif float_attributes := {key: value for key, value in vars(module).items() if isinstance(value, float)}:
                vars(model.get_submodule(name)).update(float_attributes)
