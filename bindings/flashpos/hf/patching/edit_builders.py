"""The attribute edits that make up a patch, as (object, attribute name, new value). Nothing here applies them."""

import dataclasses

from torch import Tensor
from transformers import PreTrainedModel

from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION
from flashpos.hf.config.model_types import get_head_dim
from flashpos.hf.config.readers import slopes_from_config
from flashpos.hf.cuda_graphs.graph_cache import GraphCache
from flashpos.hf.generation import build_generation_edits
from flashpos.hf.patching import validation
from flashpos.hf.patching.architectures import Architecture
from flashpos.hf.patching.attribute_edits import AttributeEdit, AttributeEditLog
from flashpos.hf.patching.layer_forward import AttentionForward, DeviceAlibiSlopes, RotaryForward
from flashpos.hf.patching.model_forward import DecoderForward, TaskHeadForward
from flashpos.hf.patching.rotary_frequencies import build_module_rotary_forward
from flashpos.hf.transformers_private import (
    ATTENTION_IMPLEMENTATION_ATTRIBUTE,
    PREPARE_CACHE_METHOD,
    get_forward_attribute,
)


def build_rotary_edits(decoder: PreTrainedModel, rope_override: object) -> list[AttributeEdit]:
    """Replace `rotary_emb.forward`. If `rope_override` is None, the module's own frequencies are used."""
    rotary_module = getattr(decoder, "rotary_emb", None)
    forward: RotaryForward | None
    if rope_override is not None:
        forward = RotaryForward({**validation.normalize_rope_argument(rope_override, decoder)})
    elif validation.uses_alibi(decoder):
        forward = RotaryForward({None: None})  # Falcon calls its rotary module even if it uses ALiBi.
    else:
        forward = build_module_rotary_forward(rotary_module)
    if rotary_module is None or forward is None:
        return []
    return [(rotary_module, get_forward_attribute(rotary_module), forward)]


def build_attention_edits(decoder: PreTrainedModel, architecture: Architecture) -> list[AttributeEdit]:
    """Replace each attention module's `forward`, and keep the decoder from materializing an ALiBi bias."""
    config = decoder.config
    attention_modules = validation.find_attention_modules(decoder, architecture)
    validation.validate_alibi_bias(decoder, architecture)
    slopes = None
    if validation.uses_alibi(decoder):
        slopes = _upload_slopes(slopes_from_config(config, device="cpu"), decoder)
    num_heads, head_dim = config.num_attention_heads, get_head_dim(config)
    edits: list[AttributeEdit] = [
        (module, get_forward_attribute(module), AttentionForward(module, architecture, num_heads, head_dim, slopes))
        for module in attention_modules
    ]
    return edits + [(decoder, name, value) for name, value in architecture.bias_builder_overrides.items()]


def build_alibi_slope_edits(decoder: PreTrainedModel, alibi_slopes: Tensor) -> list[AttributeEdit]:
    """Replace the slopes of every attention module in a patched decoder."""
    slopes = _upload_slopes(alibi_slopes, decoder)
    return [
        (module, name, dataclasses.replace(forward, alibi_slopes=slopes))
        for module in decoder.modules()
        for name, forward in vars(module).items()
        if isinstance(forward, AttentionForward)
    ]


def build_model_edits(
    model: PreTrainedModel,
    decoder: PreTrainedModel,
    architecture: Architecture,
    edit_log: AttributeEditLog,
    graph_cache: GraphCache,
) -> list[AttributeEdit]:
    """Select "fused_position" in the decoder's config, and wrap the decoder's `forward` and generate()."""
    edits: list[AttributeEdit] = [
        (decoder.config, ATTENTION_IMPLEMENTATION_ATTRIBUTE, ATTN_IMPLEMENTATION),
        (decoder, get_forward_attribute(decoder), DecoderForward(decoder, edit_log, graph_cache)),
    ]
    if architecture.drops_kwargs and model is not decoder:
        edits.append((model, get_forward_attribute(model), TaskHeadForward(model)))
    if hasattr(model, PREPARE_CACHE_METHOD):
        edits += build_generation_edits(model, decoder, graph_cache)
    return edits


def _upload_slopes(values: Tensor, decoder: PreTrainedModel) -> DeviceAlibiSlopes:
    """Create the device tensor now, since a compiled call or a CUDA graph capture cannot cache one that it creates."""
    slopes = DeviceAlibiSlopes(values)
    slopes.get_tensor(decoder.device)
    return slopes
