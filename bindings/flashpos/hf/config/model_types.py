"""Model families: the position-encoding properties that a model's code fixes and its config does not record.

The tables are keyed by transformers' `model_type` of the text model.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from flashpos.core import validation
from flashpos.hf.transformers_private import is_transformers_class
from flashpos.schemes.scalings import compute_yarn_amplitude, validate_fp32_range, validate_positive_fp32

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# `config.rope_parameters`, or its entry for one layer type.
RopeParameters = dict[str, Any]

# Layers of these types compute no softmax scores, so they have no RoPE.
NON_ATTENTION_LAYER_TYPES = ("linear_attention", "conv", "mamba", "recurrent", "moe", "mlp")
# RoPE fields that only some families' code reads.
NONSTANDARD_FIELDS = ("alpha", "rotary_dim", "short_mscale", "long_mscale")


def get_head_dim(config: "PreTrainedConfig") -> int:
    if (head_dim := getattr(config, "head_dim", None)) is not None:
        return validation.validate_integer("head_dim", head_dim)
    hidden_size = validation.validate_integer("hidden_size", getattr(config, "hidden_size", None))
    num_heads = validation.validate_integer("num_attention_heads", getattr(config, "num_attention_heads", None))
    return validation.validate_integer("hidden_size / num_attention_heads", hidden_size // num_heads)


def get_layer_types(config: "PreTrainedConfig") -> list[str]:
    """Return the type of each layer. Without `config.layer_types`, every layer is "full_attention"."""
    if not (layer_types := getattr(config, "layer_types", None)):
        if config.model_type == "recurrent_gemma":  # Its config has no layer_types in transformers 5.17.
            return ["recurrent" if name == "recurrent" else "full_attention" for name in config.layers_block_type]
        num_layers = validation.validate_integer("num_hidden_layers", getattr(config, "num_hidden_layers", 1))
        return ["full_attention"] * num_layers
    if not isinstance(layer_types, (list, tuple)) or not all(isinstance(name, str) for name in layer_types):
        raise ValueError(f"layer_types must be a list of names, got {layer_types!r}")
    return list(layer_types)


def _expand_groups[Value](groups: dict[str, Value]) -> dict[str, Value]:
    """Return a table by model type, from one whose keys are whitespace-separated lists of model types."""
    return {model_type: value for model_types, value in groups.items() for model_type in model_types.split()}


def _compute_default_scale(config: "PreTrainedConfig") -> float:
    return get_head_dim(config) ** -0.5


def _compute_mla_scale(config: "PreTrainedConfig") -> float:
    """Return DeepSeek's scale, which counts rotated and unrotated channels and includes part of YaRN's amplitude."""
    nope_head_dim = validation.validate_integer("qk_nope_head_dim", config.qk_nope_head_dim, minimum=0)
    rope_head_dim = validation.validate_integer("qk_rope_head_dim", config.qk_rope_head_dim)
    scale = (nope_head_dim + rope_head_dim) ** -0.5
    rope_parameters = getattr(config, "rope_parameters", None) or {}
    if rope_parameters.get("rope_type", "default") == "default" or not rope_parameters.get("mscale_all_dim"):
        return scale
    factor = validate_positive_fp32("factor", rope_parameters.get("factor"))
    mscale = validate_fp32_range("mscale_all_dim", rope_parameters["mscale_all_dim"])
    return scale * compute_yarn_amplitude(factor, mscale) ** 2


def _compute_gemma2_scale(config: "PreTrainedConfig") -> float:
    return validation.validate_positive("query_pre_attn_scalar", config.query_pre_attn_scalar) ** -0.5


def _get_layer_entry(config: "PreTrainedConfig", field_name: str, layer_index: int) -> object:
    entries = getattr(config, field_name, None)
    if not isinstance(entries, (list, tuple)) or len(entries) <= layer_index:
        raise ValueError(f"{field_name} must have an entry for each layer, got {entries!r}")
    return entries[layer_index]


def _is_sliding_layer(config: "PreTrainedConfig", layer_index: int) -> bool:
    return get_layer_types(config)[layer_index] == "sliding_attention"


def _get_sliding_window(config: "PreTrainedConfig") -> int | None:
    return getattr(config, "sliding_window", None)


def _has_sliding_window(config: "PreTrainedConfig", layer_index: int) -> bool:
    return _is_sliding_layer(config, layer_index) and _get_sliding_window(config) is not None


def _is_dense_prefix_layer(config: "PreTrainedConfig", layer_index: int) -> bool:
    is_dense = _get_layer_entry(config, "mlp_layer_types", layer_index) == "dense"
    return is_dense and config.prefix_dense_sliding_window_pattern == 1


def _has_rope_by_default(config: "PreTrainedConfig", layer_index: int) -> bool:
    # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE.
    return not getattr(config, "no_rope_layers", None) or bool(_get_layer_entry(config, "no_rope_layers", layer_index))


# For each family, a function of (config, layer index) that is truthy if that attention layer applies RoPE.
_ROPE_CONDITIONS: dict[str, Callable[["PreTrainedConfig", int], object]] = _expand_groups(
    {
        "afmoe lara_mini": _is_sliding_layer,
        "cohere2 flint": _has_sliding_window,
        "cohere2_moe": lambda config, index: (
            _has_sliding_window(config, index) or _is_dense_prefix_layer(config, index)
        ),
        "exaone4 exaone_moe kolibri1": lambda config, index: (
            _get_sliding_window(config) is None or _is_sliding_layer(config, index)
        ),
        "kolibri1_1": lambda config, index: (
            _is_sliding_layer(config, index) and _get_layer_entry(config, "kv_sharing_modes", index) != "reuse"
        ),
        "granite_swa granitemoe_swa muse_glimmer_text muse_spark_text": (
            lambda config, index: _get_layer_entry(config, "layer_rope_theta", index)
        ),
        "granitemoehybrid": lambda config, index: config.position_embedding_type == "rope",
        "mllama_text_model": lambda config, index: index not in config.cross_attention_layers,
        "olmo_hybrid": lambda config, index: config.rope_parameters.get("rope_theta") is not None,
        "zamba2": lambda config, index: config.use_mem_rope,
    }
)


def _get_default_rope_parameters(config: "PreTrainedConfig", layer_index: int) -> RopeParameters | None:
    layer_type = get_layer_types(config)[layer_index]
    has_rope = _ROPE_CONDITIONS.get(config.model_type, _has_rope_by_default)
    if layer_type in NON_ATTENTION_LAYER_TYPES or not has_rope(config, layer_index):
        return None
    if config.model_type in ("granite_swa", "granitemoe_swa"):
        return config.rope_parameters | {"rope_theta": config.layer_rope_theta[layer_index]}
    return config.rope_parameters.get(layer_type, config.rope_parameters)


def _get_deepseek_v4_rope_parameters(config: "PreTrainedConfig", layer_index: int) -> RopeParameters:
    return config.rope_parameters["main" if _is_sliding_layer(config, layer_index) else "compress"]


def _get_gptj_rope_parameters(config: "PreTrainedConfig", layer_index: int) -> RopeParameters:
    return {"rope_type": "default", "rope_theta": 10_000.0}


@dataclass(frozen=True)
class AlibiParameters:
    """A model's slopes are `alibi_slopes(num_heads, max_bias=max_bias) * factor`."""

    max_bias: float = 8.0
    factor: float = 1.0


@dataclass(frozen=True)
class ModelFamily:
    """How the code of one model family encodes positions and scales its scores."""

    # "half" or "interleaved". None for a family without RoPE.
    pairing: str | None = None
    # True if its attention can leave channels unrotated, as `partial_rotary_factor` specifies.
    supports_partial_rotary: bool = False
    # True for multi-head latent attention (MLA), which rotates only the last `qk_rope_head_dim` channels of a head.
    uses_mla: bool = False
    # The M-RoPE layout, as in `Rope`. `sections` is the default for a config without `mrope_section`.
    sections: tuple[int, int, int] | None = None
    cycled: bool = False
    # Returns the `rope_parameters` of the layer at an index, or None if that layer has no RoPE.
    get_rope_parameters: Callable[["PreTrainedConfig", int], RopeParameters | None] = _get_default_rope_parameters
    get_alibi_parameters: Callable[["PreTrainedConfig"], AlibiParameters | None] = lambda config: None
    get_softmax_scale: Callable[["PreTrainedConfig"], float] = _compute_default_scale
    # The subset of `NONSTANDARD_FIELDS` that its code reads. The others are ignored.
    nonstandard_fields: tuple[str, ...] = ()


def _get_falcon_alibi_parameters(config: "PreTrainedConfig") -> AlibiParameters | None:
    # Falcon adds the bias before it scales the scores.
    return AlibiParameters(factor=_compute_default_scale(config)) if config.alibi else None


def _get_mpt_alibi_parameters(config: "PreTrainedConfig") -> AlibiParameters | None:
    if not config.attn_config.alibi:
        return None
    return AlibiParameters(max_bias=validate_positive_fp32("alibi_bias_max", config.attn_config.alibi_bias_max))


_HALF = ModelFamily("half")
_PARTIAL = ModelFamily("half", supports_partial_rotary=True)
_MLA = ModelFamily("interleaved", uses_mla=True, get_softmax_scale=_compute_mla_scale)

_FAMILY_GROUPS = {
    "llama mllama_text_model smollm3 mistral ministral ministral3 mixtral gemma gpt_oss falcon_h1": _HALF,
    "qwen2 qwen2_moe qwen3 qwen3_moe olmo olmo2 olmo3 starcoder2": _HALF,
    "hunyuan_v1_dense hunyuan_v1_moe": replace(_HALF, nonstandard_fields=("alpha",)),
    "phimoe": replace(_HALF, nonstandard_fields=("short_mscale", "long_mscale")),
    "phi phi3 phi4_multimodal gpt_neox gpt_neox_japanese qwen3_next recurrent_gemma glm4_moe stablelm": _PARTIAL,
    "qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text": replace(_HALF, sections=(16, 24, 24)),
    "qwen3_vl_text qwen3_vl_moe_text qwen3_omni_moe_text": replace(_HALF, sections=(24, 20, 20), cycled=True),
    "qwen3_5_text qwen3_5_moe_text qwen4_text qwen4_moe_text qwen4_exp_text": replace(
        _PARTIAL, sections=(11, 11, 10), cycled=True
    ),
    "gemma2 gemma3_text vaultgemma": replace(_HALF, get_softmax_scale=_compute_gemma2_scale),
    "gemma3n_text gemma4_text gemma4_unified_text": replace(_HALF, get_softmax_scale=lambda config: 1.0),
    "llama4_text cohere cohere2": ModelFamily("interleaved"),
    "glm glm4": ModelFamily("interleaved", supports_partial_rotary=True),
    "gptj codegen": ModelFamily(
        "interleaved",
        supports_partial_rotary=True,
        get_rope_parameters=_get_gptj_rope_parameters,
        nonstandard_fields=("rotary_dim",),
    ),
    "deepseek_v2 deepseek_v3 deepseek_v32 mistral4": _MLA,
    "deepseek_v4": ModelFamily("interleaved", uses_mla=True, get_rope_parameters=_get_deepseek_v4_rope_parameters),
    "kimi_linear": replace(_MLA, get_rope_parameters=lambda config, layer_index: None),
    "falcon": replace(_HALF, get_alibi_parameters=_get_falcon_alibi_parameters),
    "bloom": ModelFamily(get_alibi_parameters=lambda config: AlibiParameters()),
    "mpt": ModelFamily(
        get_alibi_parameters=_get_mpt_alibi_parameters,
        get_softmax_scale=lambda config: config.attn_config.softmax_scale or _compute_default_scale(config),
    ),
}
MODEL_FAMILIES = _expand_groups(_FAMILY_GROUPS)

# Properties of transformers' other families, for which the caller passes `pairing`. The rest rotate whole heads.
_UNLISTED_FAMILY_GROUPS = {
    """bamba cohere_asr_v2_decoder diffusion_gemma_text dots3_note_text laguna mellum mimo_v2_flash minimax_m2
    minimax_m3_vl_text moonshine moonshine_streaming nemotron nemotron3_5_transcribe_word_timestamp neomme persimmon
    solar_open step3p5 zaya""": ModelFamily(supports_partial_rotary=True),
    "glm4v_text glm4v_moe_text glm_image_text glm_ocr_text": ModelFamily(
        supports_partial_rotary=True, sections=(8, 12, 12)
    ),
    "paddleocr_vl_text qwen2_5_omni_talker": ModelFamily(sections=(16, 24, 24)),
    "cosmos3_edge_text hy_v4_vl_text qwen3_omni_moe_talker_text": ModelFamily(sections=(24, 20, 20), cycled=True),
    "hunyuan_vl_text": ModelFamily(nonstandard_fields=("alpha",)),
}
_UNLISTED_FAMILIES = _expand_groups(_UNLISTED_FAMILY_GROUPS)

# Families whose config gives the frequencies, but whose rotation no `Rope` expresses, each with the reason.
_UNSUPPORTED_ROTATIONS = _expand_groups(
    {
        "nanochat": "rotates by negative angles",
        "cohere_compass_text ernie4_5_vl_moe_text hunyuan_vl_text neomme": (
            "assigns channels to position axes in a nonstandard layout"
        ),
    }
)


def has_transformers_model(config: "PreTrainedConfig") -> bool:
    """Return False for a checkpoint with remote code, for which transformers has no config class."""
    return is_transformers_class(type(config))


def build_unlisted_family(config: "PreTrainedConfig", pairing: str) -> ModelFamily:
    """Return the family of a model that is not in `MODEL_FAMILIES`. Remote code is assumed to read every field."""
    if has_transformers_model(config):
        family = _UNLISTED_FAMILIES.get(config.model_type, ModelFamily())
    else:
        family = ModelFamily(supports_partial_rotary=True, nonstandard_fields=NONSTANDARD_FIELDS)
    return replace(family, pairing=pairing, uses_mla=bool(getattr(config, "qk_rope_head_dim", None)))


def check_rotation_supported(config: "PreTrainedConfig") -> None:
    """Raise ValueError if no `Rope` expresses the rotation of the config's model family."""
    if reason := _UNSUPPORTED_ROTATIONS.get(config.model_type):
        raise ValueError(f"no Rope can be read for model_type {config.model_type!r}, which {reason}")
