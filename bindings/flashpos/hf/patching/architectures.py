"""The model families that `patch` supports: the QKV projection, output projection and ALiBi details of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from flashpos.core.pickling import store_function_as

# Each is [batch, seq, heads, head_dim].
type QKV = tuple[Tensor, Tensor, Tensor]
type Submodule = Callable[[Tensor], Tensor]


class AttentionModule(Protocol):
    """The attributes of transformers' attention modules that this file reads. Each family has a subset."""

    q_proj: Submodule
    k_proj: Submodule
    v_proj: Submodule
    q_norm: Submodule
    k_norm: Submodule
    qkv_proj: Submodule
    Wqkv: Submodule
    query_key_value: Submodule
    clip_qkv: float | None
    hidden_dropout: float
    training: bool


def _split_heads(x: Tensor, head_dim: int) -> Tensor:
    return x.unflatten(-1, (-1, head_dim))


def _project_separate_qkv(module: AttentionModule, hidden_states: Tensor, num_heads: int, head_dim: int) -> QKV:
    q = _split_heads(module.q_proj(hidden_states), head_dim)
    k = _split_heads(module.k_proj(hidden_states), head_dim)
    v = _split_heads(module.v_proj(hidden_states), head_dim)
    return q, k, v


def _project_with_qk_norm(module: AttentionModule, hidden_states: Tensor, num_heads: int, head_dim: int) -> QKV:
    q, k, v = _project_separate_qkv(module, hidden_states, num_heads, head_dim)
    return module.q_norm(q), module.k_norm(k), v


def _split_concatenated_qkv(qkv: Tensor, num_heads: int) -> QKV:
    """Split a fused projection whose heads are ordered as all of Q, all of K, all of V."""
    num_kv_heads = (qkv.shape[2] - num_heads) // 2
    q, k, v = qkv.split([num_heads, num_kv_heads, num_kv_heads], dim=2)
    return q, k, v


def _project_phi3_qkv(module: AttentionModule, hidden_states: Tensor, num_heads: int, head_dim: int) -> QKV:
    return _split_concatenated_qkv(_split_heads(module.qkv_proj(hidden_states), head_dim), num_heads)


def _project_mpt_qkv(module: AttentionModule, hidden_states: Tensor, num_heads: int, head_dim: int) -> QKV:
    qkv = module.Wqkv(hidden_states)
    if module.clip_qkv:
        qkv = qkv.clamp(-module.clip_qkv, module.clip_qkv)
    return _split_concatenated_qkv(_split_heads(qkv, head_dim), num_heads)


def _project_grouped_qkv(module: AttentionModule, hidden_states: Tensor, num_heads: int, head_dim: int) -> QKV:
    """Split a fused projection whose heads are ordered by GQA group: its query heads, its K head, its V head."""
    qkv = _split_heads(module.query_key_value(hidden_states), head_dim)
    num_kv_heads = (qkv.shape[2] - num_heads) // 2
    q, k, v = qkv.unflatten(2, (num_kv_heads, -1)).split([num_heads // num_kv_heads, 1, 1], dim=3)
    return q.flatten(2, 3), k.squeeze(3), v.squeeze(3)


@store_function_as("hf_skip_alibi_bias")
def _skip_alibi_bias(*args: object, **kwargs: object) -> None:
    """Replace a model's ALiBi bias builder. The kernels compute the bias for each tile from the slopes."""


def _return_output(module: AttentionModule, output: Tensor, residual: Tensor | None) -> Tensor:
    return output


def _add_residual(module: AttentionModule, output: Tensor, residual: Tensor) -> Tensor:
    return residual + torch.nn.functional.dropout(output, module.hidden_dropout, module.training)


@dataclass(frozen=True)
class Architecture:
    """How one family's attention module differs from Llama's."""

    # The classes are `{class_prefix}Attention` and, unless `decoder_class_name` is set, `{class_prefix}Model`.
    class_prefix: str
    # (module, hidden_states, num_heads, head_dim) -> q, k, v
    project_qkv: Callable[[AttentionModule, Tensor, int, int], QKV] = _project_separate_qkv
    output_projection_name: str = "o_proj"
    # (module, projected output, residual) -> the module's result
    postprocess_output: Callable[[AttentionModule, Tensor, Any], Tensor] = _return_output
    dropout_attribute: str = "attention_dropout"
    decoder_class_name: str | None = None
    # New values for the decoder's attributes, so that it does not materialize the ALiBi bias.
    bias_builder_overrides: Mapping[str, object] = field(default_factory=dict)
    # Whether ALiBi distances exclude padding tokens. The kernels count slots, which differs only for interior padding.
    alibi_skips_padding: bool = False
    # The attention module's attribute that multiplies the ALiBi bias.
    bias_factor_attribute: str | None = None
    # Whether cos and sin have rotary_dim / 2 columns instead of rotary_dim.
    has_half_width_tables: bool = False
    # Whether the task heads, such as `BloomForCausalLM`, do not forward `**kwargs` to the decoder.
    drops_kwargs: bool = False


# By `config.model_type`.
ARCHITECTURES = {
    "llama": Architecture("Llama"),
    "qwen2": Architecture("Qwen2"),
    "qwen2_moe": Architecture("Qwen2Moe"),
    "qwen3": Architecture("Qwen3", project_qkv=_project_with_qk_norm),
    "qwen3_moe": Architecture("Qwen3Moe", project_qkv=_project_with_qk_norm),
    "mistral": Architecture("Mistral"),
    "mixtral": Architecture("Mixtral"),
    "gemma3_text": Architecture("Gemma3", project_qkv=_project_with_qk_norm, decoder_class_name="Gemma3TextModel"),
    "phi3": Architecture("Phi3", project_qkv=_project_phi3_qkv),
    "gpt_neox": Architecture("GPTNeoX", project_qkv=_project_grouped_qkv, output_projection_name="dense"),
    "gpt_oss": Architecture("GptOss", has_half_width_tables=True),
    "bloom": Architecture(
        "Bloom",
        project_qkv=_project_grouped_qkv,
        output_projection_name="dense",
        postprocess_output=_add_residual,
        bias_builder_overrides={"build_alibi_tensor": _skip_alibi_bias},
        alibi_skips_padding=True,
        bias_factor_attribute="beta",
        drops_kwargs=True,
    ),
    "mpt": Architecture(
        "Mpt",
        project_qkv=_project_mpt_qkv,
        output_projection_name="out_proj",
        dropout_attribute="attn_dropout_p",
        bias_builder_overrides={"build_mpt_alibi_tensor": _skip_alibi_bias},
        drops_kwargs=True,
    ),
    "falcon": Architecture(
        "Falcon",
        project_qkv=_project_grouped_qkv,
        output_projection_name="dense",
        bias_builder_overrides={"use_alibi": False},
        alibi_skips_padding=True,
        drops_kwargs=True,
    ),
}
