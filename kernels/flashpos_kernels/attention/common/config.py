"""The scalar options of an attention call, and the compile-time configuration derived from them."""

from typing import NamedTuple

import torch

from flashpos_kernels.memory.head_tiles import HeadShape, make_head_shape
from flashpos_kernels.runtime.plan import Buffer, Target
from flashpos_kernels.runtime.symbolic_int import call_symbolic
from flashpos_kernels.runtime.tile_table import TileConfig


class AttentionSettings(NamedTuple):
    """The scalar options of a call. `left` and `right` bound the window: None is unbounded, `right` = 0 is causal."""

    scale: float | None
    left: int | None
    right: int | None
    softcap: float | None
    skip_tiles: bool  # Whether ALiBi tile pruning is allowed.
    dropout: float = 0.0

    def get_scale(self, head_dim: int) -> float:
        """Return the softmax scale, which defaults to 1 / sqrt(head_dim)."""
        return int(head_dim) ** -0.5 if self.scale is None else self.scale


def get_dropout_threshold(rate: float) -> int:
    """Return the value below which a probability's 24 random bits cause it to be dropped."""
    return int(rate * 2**24)


class AttentionConfig(NamedTuple):
    """The compile-time constants of the Triton attention kernels.

    A program owns `block_m` queries and iterates over tiles of `block_n` keys. The dK/dV kernel swaps the two roles.
    """

    block_m: int
    block_n: int
    qk: HeadShape
    v: HeadShape
    packed: bool  # Whether Q is a variable-length batch, [tokens, heads, dim].
    causal: bool
    positive_scale: bool  # If so, the row maximum can be taken before scaling.
    alibi_via_mma: bool  # Whether unmasked tiles add the ALiBi bias with a matmul.
    use_fixed_max: bool  # Whether unmasked tiles use the fixed-max softmax.
    precision: str  # The input precision of an fp32 `tl.dot`.
    precise_tanh: bool
    native_fp8: bool
    page_size: int  # 0 without a block table.
    norm_block: int  # Keys per entry of `key_norms`. 0 without ALiBi tile pruning.


def get_max_visible_keys(seqlen_k: int, left: int | None, right: int | None) -> int:
    """Return the maximum number of keys inside one query's window (`left`, `right`)."""
    return seqlen_k if left is None or right is None else call_symbolic(min, seqlen_k, left + right + 1)


def make_attention_config(
    target: Target,
    q: Buffer,
    v: Buffer,
    settings: AttentionSettings,
    tile_config: TileConfig,
    page_size: int = 0,
    norm_block: int = 0,
) -> AttentionConfig:
    """Return the compile-time constants for a call with these tensors and settings on `target`."""
    scale = settings.get_scale(q.shape[-1])
    # The matmul adds bias / scale to Q·Kᵀ, which needs scores that are linear in it and a scale that is not tiny.
    can_bias_before_scaling = settings.softcap is None and scale >= 2**-10
    return AttentionConfig(
        block_m=tile_config.block_m,
        block_n=tile_config.block_n,
        qk=make_head_shape(q.shape[-1]),
        v=make_head_shape(v.shape[-1]),
        packed=len(q.shape) == 3,
        causal=settings.right == 0,
        positive_scale=scale > 1e-30,
        # Small heads leave the tensor cores idle. With large ones, the bias operands do not fit in shared memory.
        alibi_via_mma=target.arch >= 90 and q.dtype.itemsize == 2 and q.shape[-1] <= 64 and can_bias_before_scaling,
        use_fixed_max=bool(tile_config.use_fixed_max) and settings.right == 0 and not settings.dropout,
        precision="tf32" if target.tf32 else "ieee",
        precise_tanh=q.dtype == torch.float32,
        native_fp8=target.arch >= 89,
        page_size=page_size,
        norm_block=norm_block,
    )
