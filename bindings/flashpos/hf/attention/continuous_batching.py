"""Attention for `generate_batch`, transformers' continuous batching.

It packs its requests into one row, and its paged KV cache gathers their keys, so this is varlen attention.
"""

from typing import Any

from torch import Tensor

from flashpos.functional.attention import packed_attention
from flashpos.hf.transformers_private import get_paged_cache_classes

# The keyword arguments that it passes to every layer, besides the cumulative and maximum sequence lengths.
LAYER_ARGUMENT_NAMES = "cache", "read_index", "write_index", "block_table", "logits_indices", "logits_processor_args"
_PAGED_CACHE_CLASSES = get_paged_cache_classes()


def is_paged_cache(cache: object) -> bool:
    return isinstance(cache, _PAGED_CACHE_CLASSES)


def append_to_paged_cache(
    cache: Any, layer_index: int, k: Tensor, v: Tensor, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Append k and v, [1, tokens, heads, head_dim]. Return the keys and values of all requests in that layout."""
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if "max_seqlen_q" in kwargs:  # transformers 5.17.
        k, v = cache.update(k, v, layer_index, kwargs["read_index"], kwargs["write_index"])
        return k[None], v[None]
    k, v = cache.update(k, v, layer_index, kwargs=kwargs)
    return k.transpose(1, 2), v.transpose(1, 2)


def run_varlen_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, kwargs: dict[str, Any], **attention_kwargs: Any
) -> Tensor:
    """Run causal attention on [1, tokens, heads, head_dim] tensors, for the layer `module` and its `kwargs`.

    The sliding window comes from the config, so it is the one by which the cache evicts this layer's keys.
    """
    if kwargs.get("block_table") is not None:
        raise ValueError("block_table is supported only by flash-attn's decode kernel: set max_blocks_per_request=0")
    sliding_window = getattr(module.config, "sliding_window", None)
    if layer_types := getattr(module.config, "layer_types", None):
        layer_type = layer_types[module.layer_idx]
    else:
        layer_type = "full_attention" if sliding_window is None else "sliding_attention"
    if layer_type not in ("full_attention", "sliding_attention"):
        raise ValueError(
            f"generate_batch on flashpos supports the layer types 'full_attention' and 'sliding_attention', got "
            f"{layer_type!r}: use generate"
        )
    cu_seqlens_q, cu_seqlens_k = kwargs["cu_seq_lens_q"], kwargs["cu_seq_lens_k"]
    if isinstance(cu_seqlens_k, dict):
        cu_seqlens_k = cu_seqlens_k[layer_type]
    window = (sliding_window - 1, None) if sliding_window and layer_type == "sliding_attention" else None
    out = packed_attention(q[0], k[0], v[0], cu_seqlens_q, cu_seqlens_k, causal=True, window=window, **attention_kwargs)
    return out[None]
