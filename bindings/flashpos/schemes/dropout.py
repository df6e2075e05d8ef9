"""Attention dropout: sampling the seed, and a PyTorch implementation of the kernels' counter-based mask."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from flashpos.core.torch_private import is_activation_budget_zero
from flashpos_kernels.attention.common.config import get_dropout_threshold

_UINT32_MASK = 2**32 - 1


class SeededDropout(NamedTuple):
    """The `dropout` argument of an internal caller that samples the seed itself, so that it can recompute the mask."""

    rate: float
    seed: Tensor


def _sample_seed(device: torch.device) -> Tensor:
    return torch.randint(2**62, (1,), dtype=torch.int64, device=device)


# An opaque op, since Inductor rewrites a plain `randint` into nodes that lack its checkpoint policy.
_LIBRARY = torch.library.Library("flashpos", "FRAGMENT")
_LIBRARY.define(
    "dropout_seed(Tensor like) -> Tensor", tags=(torch.Tag.nondeterministic_seeded, torch.Tag.pt2_compliant_tag)
)
_LIBRARY.impl("dropout_seed", lambda like: _sample_seed(like.device), "CompositeExplicitAutograd")
torch.library.register_fake("flashpos::dropout_seed", lambda like: like.new_empty(1, dtype=torch.int64), lib=_LIBRARY)


def _get_save_policy(*_args: object, **_kwargs: object) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE


_create_save_contexts = functools.partial(create_selective_checkpoint_contexts, _get_save_policy)


def sample_dropout_seed(device: torch.device) -> Tensor:
    """Return an int64 [1] seed from torch's generator.

    Activation checkpointing recomputes the same seed, and each replay of a CUDA graph samples a new one.
    torch.compile's partitioner may recompute a random op in backward with a new generator state, unless the op has a
    checkpoint policy.
    """
    if not torch.compiler.is_dynamo_compiling():
        return _sample_seed(device)
    seed_op = torch.ops.flashpos.dropout_seed
    if is_activation_budget_zero():
        # Only the inputs are saved, so backward recomputes the seed. The partitioner would give a recomputed CUDA op a
        # private generator, which neither `manual_seed` nor an eager checkpoint around the compiled function restores.
        return checkpoint(seed_op, torch.empty(0, device="cpu"), use_reentrant=False).to(device)
    return checkpoint(seed_op, torch.empty(0, device=device), use_reentrant=False, context_fn=_create_save_contexts)


def _hash_uint32(x: Tensor) -> Tensor:
    """Hash the low 32 bits of each element of the int64 tensor `x`, as the kernels do in uint32."""
    x = x & _UINT32_MASK
    x = (x ^ (x >> 16)) * 0x7FEB352D & _UINT32_MASK
    # Subtracting 2^32 leaves the multiplier the same modulo 2^32, and keeps the product within int64.
    x = (x ^ (x >> 15)) * (0x846CA68B - 2**32) & _UINT32_MASK
    return x ^ (x >> 16)


def compute_dropout_mask(
    seed: Tensor, rate: float, sequences: range, heads: range, queries: range, keys: range
) -> Tensor:
    """Return bool [sequences, heads, queries, keys] for these index ranges: True where a probability is kept."""
    seq_indices, head_indices, query_indices, key_indices = (
        torch.arange(indices.start, indices.stop, device=seed.device) for indices in (sequences, heads, queries, keys)
    )
    sequence_hashes = _hash_uint32(seed ^ seq_indices)
    head_hashes = _hash_uint32(sequence_hashes[:, None] + head_indices)
    query_hashes = _hash_uint32(head_hashes[..., None] + query_indices)
    key_hashes = _hash_uint32((seed >> 32) + key_indices)
    random_24_bits = _hash_uint32(query_hashes[..., None] ^ key_hashes) >> 8
    return random_24_bits >= get_dropout_threshold(rate)
