"""Loading of a config object, dict or file into a private, normalized transformers config of the text model."""

import copy
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

from flashpos.hf.config.model_types import MODEL_FAMILIES
from flashpos.hf.extra import import_transformers
from flashpos.hf.transformers_private import get_config_class_names
from flashpos_kernels.runtime.json_file import read_json_object

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# A config object, its fields, or the path of a config.json or of its directory.
ConfigSource = Union["PreTrainedConfig", Mapping[str, object], str, os.PathLike[str]]
# The contents of a config.json.
ConfigFields = dict[str, Any]

# Model types with remote code, each mapped to the transformers model type that has the same position encoding.
_EQUIVALENT_MODEL_TYPES = {
    "kimi_k2": "deepseek_v3",
    "deepseek": "llama",
    "phi3_v": "phi3",
    "phi4mm": "phi3",
    "RefinedWeb": "falcon",
    "RefinedWebModel": "falcon",
}
# No field records whether a Baichuan model uses ALiBi. The 13B has BLOOM's slopes, and the 7B has Llama's RoPE.
_BAICHUAN_TYPES_BY_HIDDEN_SIZE = {4096: "llama", 5120: "bloom"}
# transformers and flashpos allocate lists of these lengths, so their values are limited to `_MAX_COUNT`.
_COUNT_FIELD_PATTERN = re.compile(r"n(um)?_(\w+_)?(layers?|heads?)|first_k_dense_replace")
_MAX_COUNT = 4096
_MPT_POSITION_FIELDS = ("alibi", "alibi_bias_max", "softmax_scale")
_LEGACY_FIELD_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
}
# A field with one of these words in its name is assumed to affect the position encoding.
_POSITION_KEYWORDS = {"rope", "rotary", "ntk", "alibi"}
_RECOGNIZED_POSITION_FIELDS = {
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "partial_rotary_factor",
    "rotary_dim",
    "qk_rope_head_dim",
    "no_rope_layers",
}


def load_text_config(source: ConfigSource) -> "PreTrainedConfig":
    """Return the text model's config, which shares no state with `source`.

    This accesses no network and runs no remote code.
    """
    transformers = import_transformers()
    if isinstance(source, (str, os.PathLike)):
        source = read_config_file(Path(source))
    elif not isinstance(source, (Mapping, transformers.PreTrainedConfig)):
        raise TypeError(
            f"config must be a transformers config, a dict, a config.json or its directory, got {type(source).__name__}"
        )
    elif not isinstance(source, Mapping) and not isinstance(source, _get_config_class(source.model_type) or ()):
        source = get_config_fields(source)  # Its class is remote code, so rebuild it from its fields.
    try:
        if isinstance(source, Mapping):
            config = _build_config(copy_validated_fields("config", source))
        else:
            config = copy.deepcopy(source)
        text_config = config.get_text_config(decoder=True)
        if getattr(text_config, "rope_parameters", None):
            text_config.standardize_rope_params()
    except ValueError:
        raise
    except Exception as error:  # Config classes report an invalid field with KeyError or their own exception types.
        raise ValueError(f"config is not valid: {type(error).__name__}: {error}") from error
    return text_config


def get_config_fields(config: "PreTrainedConfig") -> ConfigFields:
    """Return `config.to_dict()` with the instance's model type. `to_dict` gives the class's, which may be generic."""
    return config.to_dict() | {"model_type": config.model_type}


def copy_validated_fields(name: object, value: object) -> Any:
    """Return a deep copy of the config field `name`. Raise ValueError for a size that would hang a config class."""
    if isinstance(value, Mapping):
        # transformers would allocate a name for each label, and labels do not affect the position encoding.
        return {key: copy_validated_fields(key, item) for key, item in value.items() if key != "num_labels"}
    if isinstance(value, list):
        if name == "layer_types" and len(value) > _MAX_COUNT:
            raise ValueError(f"layer_types must have at most {_MAX_COUNT:,} entries, got {len(value):,}")
        return [copy_validated_fields(name, item) for item in value]
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} must be within a float's range of ±{sys.float_info.max:.2g}, got a larger integer")
    if isinstance(value, (int, float)) and value > _MAX_COUNT and _COUNT_FIELD_PATTERN.fullmatch(str(name)):
        raise ValueError(f"{name} must be at most {_MAX_COUNT:,}, got {value}")
    return copy.deepcopy(value)


def read_config_file(path: Path) -> ConfigFields:
    """Return the fields of the file `path`, or of the config.json in that directory."""
    path = path.expanduser()
    file = path / "config.json" if path.is_dir() else path
    if file.exists() and not file.is_file():
        raise ValueError(f"config must be a config.json or its directory, but {str(file)!r} is not a regular file")
    if not file.exists():
        raise ValueError(
            f"config must be a local config.json or its directory, but there is no file {str(file)!r}. "
            "For a model on the hub, pass transformers.AutoConfig.from_pretrained(name)"
        )
    return read_json_object(file, "the config file", object_hook=_decode_tagged_float)


def _decode_tagged_float(json_object: dict[str, object]) -> object:
    """Decode a non-finite float. transformers saves infinity as {"__float__": "Infinity"}."""
    return float(str(json_object["__float__"])) if json_object.keys() == {"__float__"} else json_object


def _get_config_class(model_type: str) -> "type[PreTrainedConfig] | None":
    """Return transformers' own config class, never one that remote code has registered."""
    class_name = get_config_class_names().get(model_type)
    return getattr(import_transformers(), class_name, None) if class_name else None


def _build_config(fields: ConfigFields) -> "PreTrainedConfig":
    fields = _normalize_fields(fields)
    model_type = fields.get("model_type", "")
    if config_class := _get_config_class(model_type):
        sub_configs = config_class.sub_configs
        has_text_model = "text_config" in sub_configs or "thinker_config" in sub_configs
        is_multimodal = has_text_model and "backbone_config" not in sub_configs
        # Check before construction, since some vision configs download their backbone's config from the hub.
        if not (is_multimodal or model_type in MODEL_FAMILIES or hasattr(config_class, "rope_parameters")):
            raise ValueError(f"model_type {model_type!r} is not a language model with RoPE or ALiBi")
        return config_class(**fields)
    if isinstance(fields.get("text_config"), dict):
        return _build_config(fields["text_config"])
    return _build_generic_config(fields)


def _normalize_model_type(model_type: str) -> str:
    """Return the known model type that equals `model_type` ignoring case, or `model_type` if there is none."""
    known_types = (*get_config_class_names(), *MODEL_FAMILIES, *_EQUIVALENT_MODEL_TYPES, "baichuan", "kimi_vl")
    if model_type in known_types:
        return model_type
    return {name.lower(): name for name in known_types}.get(model_type.lower(), model_type)


def _normalize_fields(fields: ConfigFields) -> ConfigFields:
    """Return the fields of the transformers model type that has the same position encoding, if there is one."""
    model_type = fields.get("model_type")
    if isinstance(model_type, str):
        model_type = _normalize_model_type(model_type)
        fields = {**fields, "model_type": model_type}
    elif model_type is not None:
        raise ValueError(f"model_type must be a string, got {model_type!r}")
    if model_type == "baichuan":
        if (hidden_size := fields.get("hidden_size")) not in _BAICHUAN_TYPES_BY_HIDDEN_SIZE:
            raise ValueError(
                f"hidden_size must be 4096 (7B, RoPE) or 5120 (13B, ALiBi) for Baichuan, got {hidden_size!r}"
            )
        return {**fields, "model_type": _BAICHUAN_TYPES_BY_HIDDEN_SIZE[hidden_size]}
    if model_type == "kimi_vl":
        return {**fields["text_config"], "model_type": "deepseek_v3"}
    if model_type == "mpt":
        # transformers rejects values that published checkpoints have in the other fields of attn_config.
        attn_config = fields.get("attn_config") or {}
        position_fields = {name: attn_config[name] for name in _MPT_POSITION_FIELDS if name in attn_config}
        return {**fields, "attn_config": position_fields}
    if model_type in _EQUIVALENT_MODEL_TYPES:
        fields = {**_rename_legacy_fields(fields), "model_type": _EQUIVALENT_MODEL_TYPES[model_type]}
    if isinstance(fields.get("text_config"), dict):
        fields = {**fields, "text_config": _normalize_fields(fields["text_config"])}
    if isinstance(rope_scaling := fields.get("rope_scaling"), dict) and rope_scaling.get("type") == "su":
        # "su" is Phi-3's legacy name for LongRoPE, on which transformers 5.17 fails.
        fields = {**fields, "rope_scaling": {**rope_scaling, "type": "longrope"}}
    return fields


def _rename_legacy_fields(fields: ConfigFields) -> ConfigFields:
    return {_LEGACY_FIELD_NAMES.get(name, name): value for name, value in fields.items()}


def _build_generic_config(fields: ConfigFields) -> "PreTrainedConfig":
    """Return an instance of the base class, so that no other model's default replaces a missing size."""
    fields = _rename_legacy_fields(fields)
    rope_scaling, rope_parameters = fields.pop("rope_scaling", None), fields.pop("rope_parameters", None)
    # The constructor accepts only the layer types of transformers' own models.
    layer_types = fields.pop("layer_types", None)
    fields.pop("mlp_layer_types", None)
    config = import_transformers().PreTrainedConfig(**fields)
    config.rope_parameters = rope_scaling or rope_parameters or {}
    if not layer_types:
        layer_types = [name for name, entry in config.rope_parameters.items() if isinstance(entry, dict)]
    config.layer_types = layer_types
    config.convert_rope_params_to_dict()
    config.unrecognized_position_fields = [
        name
        for name, value in fields.items()
        if value and name not in _RECOGNIZED_POSITION_FIELDS and _POSITION_KEYWORDS & set(name.split("_"))
    ]
    return config
