"""Compile-time configuration and argument types of the sm90 forward kernel."""

import math
from typing import NamedTuple

from flashpos_kernels.attention.common.softmax import MAX_TILE_ROW_SUM, MAX_TILE_ROW_SUM_FP16
from flashpos_kernels.runtime.plan import Buffer, PositionOffset
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, next_power_of_two

SM90_KERNEL_NAME = "engine"  # The kernel's name in FLASHPOS_WITHOUT.
SWIZZLE_WIDTH = 64  # Channels per 128-byte swizzle atom. A tile in shared memory is a sequence of such atoms.


class Sm90Specialization(NamedTuple):
    """Everything that the kernel's machine code depends on.

    Causality, windows, attention sinks and variable-length packing are run-time values and are not part of it.
    """

    dtype: str
    head_dim: int
    value_dim: int
    alibi: bool
    softcap: bool
    key_mask: bool
    page_size: int  # 0 if K and V are not paged.
    pairing: str  # "half" or "interleaved" if the kernel applies RoPE to Q, otherwise "".
    positions: bool  # Whether Q's RoPE positions come from a tensor.

    def list_related(self) -> list["Sm90Specialization"]:
        """Return this specialization and those that its caller is likely to need too, to self-test them together."""
        with_key_mask_toggled = self._replace(key_mask=not self.key_mask)
        without_paging_or_rope = self._replace(page_size=0, pairing="", positions=False)
        return list(dict.fromkeys([self, with_key_mask_toggled, without_paging_or_rope]))


class Sm90Config(NamedTuple):
    """The compile-time constants derived from a specialization."""

    padded_head_dim: int  # Head dimensions are padded to 64, 128 or 256.
    padded_value_dim: int
    value_dim: int
    block_n: int
    key_stages: int
    value_stages: int
    alibi: bool
    page_size: int
    max_row_sum: float  # The fixed-max path overflows if one tile's probabilities sum to more than this in any row.
    q_in_registers: bool
    interleaved: bool
    stride_unit: int  # Output strides are passed in multiples of this, so that Triton can prove that rows are aligned.

    @property
    def keys_per_copy(self) -> int:
        """Return the number of keys in one TMA copy, which must not cross a page boundary."""
        return math.gcd(self.page_size, self.block_n)


def pad_head_dim(dim: int) -> int:
    """Round `dim` up to a power of two that is at least one swizzle atom."""
    return max(next_power_of_two(dim), SWIZZLE_WIDTH)


def select_block_n(head_dim: int, value_dim: int) -> int:
    """Return the number of keys per tile."""
    return 128 if max(head_dim, value_dim) <= 128 else 64


def make_sm90_config(specialization: Sm90Specialization) -> Sm90Config:
    """Derive the tile sizes and pipeline depths of `specialization`."""
    padded_head_dim = pad_head_dim(specialization.head_dim)
    padded_value_dim = pad_head_dim(specialization.value_dim)
    max_dim = max(padded_head_dim, padded_value_dim)
    max_row_sum = MAX_TILE_ROW_SUM_FP16 if specialization.dtype == "float16" else MAX_TILE_ROW_SUM
    return Sm90Config(
        padded_head_dim=padded_head_dim,
        padded_value_dim=padded_value_dim,
        value_dim=specialization.value_dim,
        block_n=select_block_n(specialization.head_dim, specialization.value_dim),
        key_stages={64: 4, 128: 3, 256: 2}[max_dim],
        value_stages=4 if max_dim == 64 else 2,
        alibi=specialization.alibi,
        page_size=specialization.page_size,
        max_row_sum=max_row_sum.value,
        q_in_registers=max_dim <= 128,
        interleaved=specialization.pairing == "interleaved",
        stride_unit=8 if specialization.value_dim % 16 else 1,
    )


class Sm90ScoreParams(NamedTuple):
    """The softmax scale, soft cap and sliding window. An unbounded window side is passed as a large number."""

    scale: float
    softcap: float | None
    window_left: UnspecializedInt
    window_right: UnspecializedInt


class OutputView(NamedTuple):
    """The output or the LSE, with contiguous channels."""

    base: Buffer
    batch_stride: int
    token_stride: int
    head_stride: int


class StridedTable(NamedTuple):
    """An optional [batch, n] tensor: the key mask, the block table or the RoPE positions. All None if absent."""

    base: Buffer | None = None
    batch_stride: UnspecializedInt | None = None
    stride: UnspecializedInt | None = None


class QueryRopeParams(NamedTuple):
    """RoPE on Q. Row i has position `offset + first_index + i`, or `offset + positions[first_index + i]`."""

    frequency_table: Buffer
    amplitude: float
    offset: PositionOffset
    first_index: UnspecializedInt
