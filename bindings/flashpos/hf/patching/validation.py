"""Locates the modules that `patch` edits, and rejects models and arguments for which it would change the results."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module

from flashpos.core.validation import validate_shape, validate_tensor
from flashpos.hf.config.model_types import MODEL_FAMILIES, get_head_dim
from flashpos.hf.config.readers import rope_from_config
from flashpos.hf.extra import import_transformers
from flashpos.hf.patching.architectures import ARCHITECTURES, Architecture
from flashpos.hf.patching.attribute_edits import has_instance_forward, is_library_function, is_transformers_module
from flashpos.hf.patching.replaced_code import reject_replaced_attention
from flashpos.hf.transformers_private import get_attention_implementation, uses_attention_interface
from flashpos.schemes.rope import Rope

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# The multimodal model types whose text decoder `patch` supports.
MULTIMODAL_WRAPPERS = ("gemma3",)


def list_pretrained_models(root: object) -> list["PreTrainedModel"]:
    """Return the transformers models in the module tree of `root`, including `root`, with parents before children."""
    modules = root.modules() if isinstance(root, Module) else ()
    return [module for module in modules if isinstance(module, import_transformers().PreTrainedModel)]


def unwrap_model(wrapper: object) -> "PreTrainedModel":
    """Return `wrapper` if it is a transformers model, or the model inside a PEFT or `torch.compile` wrapper."""
    models = list_pretrained_models(wrapper)
    if not models or len(list_pretrained_models(models[0])) != len(models):
        raise TypeError(
            "model must be a transformers PreTrainedModel or a module that wraps exactly one, "
            f"got {type(wrapper).__name__}"
        )
    return models[0]


def validate_attention_interface(model: "PreTrainedModel", implementation: str) -> None:
    """Raise ValueError if the model would accept `implementation` but silently run its own attention."""
    model_type = model.config.model_type
    if get_attention_implementation(model.config) != implementation or model_type in ARCHITECTURES:
        return
    # In GIT, only the vision tower uses the interface.
    if model_type == "git" or not uses_attention_interface(model):
        raise ValueError(
            f"{type(model).__name__} does not use transformers' attention interface, so it cannot take "
            f"attn_implementation={implementation!r}. If it is a submodel, pass a dict that names only the others"
        )


def find_decoder(model: "PreTrainedModel") -> tuple["PreTrainedModel", Architecture]:
    """Return the model's decoder and its architecture. Raise ValueError for an unsupported family or config."""
    config = model.config.get_text_config() if model.config.model_type in MULTIMODAL_WRAPPERS else model.config
    if config.model_type not in ARCHITECTURES:
        raise ValueError(f"patch supports the model types {list(ARCHITECTURES)}, got {config.model_type!r}")
    for field_name in ("output_attentions", "use_bidirectional_attention"):
        if value := getattr(config, field_name, False):
            raise ValueError(f"config.{field_name} must be False to patch a model, got {value!r}")
    if not getattr(config, "is_causal", True):
        raise ValueError("config.is_causal must be True to patch a model, got False")
    if getattr(config, "slow_but_exact", False) and config.pretraining_tp > 1:
        raise ValueError("config.slow_but_exact must be False to patch a model with pretraining_tp above 1, got True")

    architecture = ARCHITECTURES[config.model_type]
    class_name = architecture.decoder_class_name or f"{architecture.class_prefix}Model"
    decoders = _find_modules_of_class(model, class_name)
    if len(decoders) != 1:
        raise ValueError(
            f"model must hold one of transformers' own {class_name}, found {len(decoders)}: "
            "load it without trust_remote_code"
        )
    return decoders[0], architecture


def find_attention_modules(decoder: "PreTrainedModel", architecture: Architecture) -> list[Module]:
    """Return the attention module of each layer. Raise ValueError unless all run transformers' unmodified code."""
    class_name, num_layers = f"{architecture.class_prefix}Attention", decoder.config.num_hidden_layers
    modules = _find_modules_of_class(decoder, class_name)
    if len(modules) != num_layers:
        raise ValueError(f"all {num_layers} layers must have transformers' own {class_name}, found {len(modules)}")
    if any(map(has_instance_forward, modules)):
        raise ValueError(f"{class_name}.forward has already been replaced on this model: restore it before patching")
    # Only "eager" runs these functions. `patch` is an explicit request to replace any other implementation.
    is_eager = get_attention_implementation(decoder.config) == "eager"
    reject_replaced_attention(modules[0], ("eager_attention_forward", "repeat_kv") if is_eager else ())
    return modules


def _find_modules_of_class(root: Module, class_name: str) -> list[Module]:
    return [
        module for module in root.modules() if type(module).__name__ == class_name and is_transformers_module(module)
    ]


def uses_alibi(decoder: "PreTrainedModel") -> bool:
    return MODEL_FAMILIES[decoder.config.model_type].get_alibi_parameters(decoder.config) is not None


def validate_alibi_bias(decoder: "PreTrainedModel", architecture: Architecture) -> None:
    """Raise ValueError unless the decoder builds the bias that its config describes, as the kernels will."""
    if not uses_alibi(decoder) and not hasattr(decoder, "rotary_emb"):
        rope_from_config(decoder.config)  # Raises, with the reason why the model has neither ALiBi nor RoPE.
    for name in architecture.bias_builder_overrides:
        value = getattr(decoder, name)
        is_original = is_library_function(value) if callable(value) else bool(value) == uses_alibi(decoder)
        if not is_original:
            raise ValueError(f"this model's {name} has been replaced, and flashpos can only compute its config's bias")


def validate_alibi_slopes(slopes: Tensor, decoder: "PreTrainedModel") -> None:
    if not uses_alibi(decoder):
        raise ValueError("alibi_slopes must be None for a model with RoPE")
    validate_tensor("alibi_slopes", slopes, (torch.float32,))
    validate_shape("alibi_slopes", slopes, "[heads]", (decoder.config.num_attention_heads,))
    if slopes.requires_grad:
        raise ValueError("alibi_slopes requires gradients, but a patched model stores it as a constant: detach it")
    if not slopes.isfinite().all():
        raise ValueError(f"alibi_slopes must be finite, got {slopes.tolist()}")


def normalize_rope_argument(rope: object, decoder: "PreTrainedModel") -> dict[str | None, Rope]:
    """Validate `patch`'s `rope`, and return it keyed by the `layer_type` that the decoder passes to `rotary_emb`."""
    config = decoder.config
    if uses_alibi(decoder):
        raise ValueError("rope must be None for a model with ALiBi")
    layer_types = sorted(set(config.layer_types)) if config.model_type == "gemma3_text" else [None]
    if isinstance(rope, Mapping) and layer_types != [None]:
        ropes = dict(rope)
    else:
        config_ropes = {rope_from_config(config, layer_type=layer_type) for layer_type in layer_types if layer_type}
        if len(config_ropes) > 1:
            raise ValueError(
                f"the model's layers differ in their RoPE: rope must be a dict with the keys {layer_types}"
            )
        ropes = dict.fromkeys(layer_types, rope)
    if set(ropes) != set(layer_types):
        raise ValueError(f"rope must have the keys {layer_types}, got {list(ropes)}")
    for layer_rope in ropes.values():
        if not isinstance(layer_rope, Rope):
            raise TypeError(f"rope must be a flashpos.Rope, got {type(layer_rope).__name__}")
        if layer_rope.head_dim != (head_dim := get_head_dim(config)):
            raise ValueError(f"rope must have the model's head_dim, {head_dim}, got {layer_rope.head_dim}")
        if layer_rope.sections is not None:
            raise ValueError(
                f"rope must have no sections, since patch does not support M-RoPE, got {layer_rope.sections}"
            )
    return ropes
