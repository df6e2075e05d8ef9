"""Length-dependent RoPE scalings (dynamic NTK, LongRoPE), whose frequency changes invalidate the keys in a KV cache."""

import torch
import transformers
from torch import Tensor
from torch.nn import Module

from flashpos.hf.patching.layer_forward import RotaryForward
from flashpos.hf.patching.rotary import compute_sequence_length
from flashpos.hf.transformers_private import get_forward_attribute
from flashpos.schemes.rope import Rope

# The attribute of a cache that lists the ropes with which its keys were rotated.
_CACHE_ROPES_ATTRIBUTE = "_flashpos_ropes"
FIXED_FREQUENCIES_HINT = (
    "fix the frequencies with flashpos.hf.patch(model, rope=flashpos.hf.rope_from_config(model.config).at_length(n))"
)


def get_rotary_forward(decoder: Module) -> RotaryForward | None:
    """Return the `forward` of the decoder's rotary module if it is patched."""
    rotary_module = getattr(decoder, "rotary_emb", None)
    forward = None if rotary_module is None else getattr(rotary_module, get_forward_attribute(rotary_module))
    return forward if isinstance(forward, RotaryForward) else None


def get_dynamic_rotary_forward(decoder: Module) -> RotaryForward | None:
    """Return the patched `forward` of the decoder's rotary module if any of its ropes is length-dependent."""
    rotary_forward = get_rotary_forward(decoder)
    return rotary_forward if rotary_forward is not None and rotary_forward.get_dynamic_ropes() else None


def get_ropes_at_length(rotary_forward: RotaryForward, length: int) -> list[Rope]:
    return [rotary_forward.get_rope_at_length(layer_type, length) for layer_type in rotary_forward.get_dynamic_ropes()]


def is_cache_stale(cache: transformers.Cache, rotary_forward: RotaryForward, length: int, num_new_tokens: int) -> bool:
    """Return True if the frequencies at `length` differ from those with which the cached keys were rotated."""
    if not cache.get_seq_length():
        return False
    cached_ropes = getattr(cache, _CACHE_ROPES_ATTRIBUTE, None)
    if not cached_ropes:  # Other code filled the cache. Assume that it is valid for the length before this call.
        cached_ropes = get_ropes_at_length(rotary_forward, max(length - num_new_tokens, 0))
    return cached_ropes != get_ropes_at_length(rotary_forward, length)


@torch.compiler.disable
def validate_and_record_ropes(
    cache: transformers.Cache, rotary_forward: RotaryForward, positions: Tensor | None, num_new_tokens: int
) -> None:
    """Raise ValueError if `cache` is stale, before any layer writes to it. Otherwise record this call's ropes in it."""
    length = int(cache.get_seq_length()) + num_new_tokens if positions is None else compute_sequence_length(positions)
    if is_cache_stale(cache, rotary_forward, length, num_new_tokens):
        raise ValueError(
            f"the model's RoPE frequencies at length {length} differ from those of the cached keys: "
            f"start a new cache from the whole sequence, pass use_cache=False, or {FIXED_FREQUENCIES_HINT}"
        )
    setattr(cache, _CACHE_ROPES_ATTRIBUTE, get_ropes_at_length(rotary_forward, length))
