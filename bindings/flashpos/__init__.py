"""Fused Triton kernels for transformer position encoding: RoPE, ALiBi attention and the sinusoidal encoding.

Tensors are [batch, seq, heads, head_dim] in fp16, bf16 or fp32, with any strides. CUDA tensors run the kernels, and CPU
tensors run a PyTorch backend. Only functions whose names end in `_` modify their inputs, apart from writes to a KV
cache or a paged KV pool.
"""

import sys

from flashpos import compat, distributed, hf, nn, reference, serialization
from flashpos.cache.kv_cache import KVCache
from flashpos.functional.attention import attention, packed_attention
from flashpos.functional.cached import append_to_cache, cached_attention
from flashpos.functional.merge import merge_attention
from flashpos.functional.paged import paged_attention, refresh_key_norms, write_to_pages
from flashpos.functional.rope import apply_rope, apply_rope_
from flashpos.functional.sinusoidal import add_sinusoidal, add_sinusoidal_, sinusoidal
from flashpos.schemes.alibi import alibi_slopes
from flashpos.schemes.rope import Rope, RopeTables
from flashpos.schemes.scalings import DynamicNTK, Frequencies, Linear, Llama3, LongRoPE, NTKAware, Proportional, YaRN

__all__ = [
    "DynamicNTK",
    "Frequencies",
    "KVCache",
    "Linear",
    "Llama3",
    "LongRoPE",
    "NTKAware",
    "Proportional",
    "Rope",
    "RopeTables",
    "YaRN",
    "add_sinusoidal",
    "add_sinusoidal_",
    "alibi_slopes",
    "append_to_cache",
    "apply_rope",
    "apply_rope_",
    "attention",
    "cached_attention",
    "compat",
    "distributed",
    "hf",
    "merge_attention",
    "nn",
    "packed_attention",
    "paged_attention",
    "reference",
    "refresh_key_norms",
    "sinusoidal",
    "write_to_pages",
]

serialization.install(sys.modules[__name__])
