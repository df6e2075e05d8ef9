"""Kernel and tile selection: pure functions of a call's layouts and the GPU's capabilities, which launch nothing."""

import enum
import math
from typing import NamedTuple

from flashpos_kernels.attention.common.config import AttentionSettings, get_max_visible_keys
from flashpos_kernels.attention.sm90.config import SM90_KERNEL_NAME, pad_head_dim, select_block_n
from flashpos_kernels.attention.sm90.work_tile import BLOCK_M
from flashpos_kernels.memory.tile_loader import make_tma_descriptor
from flashpos_kernels.runtime.plan import Buffer, Target
from flashpos_kernels.runtime.symbolic_int import ceil_div
from flashpos_kernels.runtime.tile_table import TileConfig, get_tile_config

# With up to this many visible keys per query, computing the key norms costs about what pruning saves (an estimate).
MAX_UNPRUNED_KEYS = 1024
MAX_DECODE_QUERIES = 16
MIN_DECODE_BLOCK_M = 16
# A prefill chunk of up to this many queries uses split-KV if the forward kernel would leave most SMs idle.
_MAX_SPLIT_KV_QUERIES = 256


class KernelKind(enum.Enum):
    """The attention kernels. Except for SM90_FORWARD, the lowercase names are keys of the tile table."""

    DECODE = enum.auto()
    FORWARD = enum.auto()  # The Triton kernel, which runs on every GPU.
    SM90_FORWARD = enum.auto()
    QUERY_GRADIENT = enum.auto()
    KEY_GRADIENT = enum.auto()


class DispatchInputs(NamedTuple):
    """Everything about a call that kernel selection depends on."""

    q: Buffer
    k: Buffer
    v: Buffer
    max_seqlen_k: int  # Separate from the shapes, because `k` and `v` may be paged.
    settings: AttentionSettings
    alibi: bool
    uses_cache: bool = False
    has_key_norms: bool = False
    page_size: int = 0
    rotated_pairs: int = 0  # Q's RoPE pairs for a `Rope` with an offset or one-axis int64 positions, otherwise 0.
    has_tree_mask: bool = False  # Only the decode kernel supports it.


class KernelSelection(NamedTuple):
    """The kernel chosen for a call, and its options."""

    kernel: KernelKind
    tiles: TileConfig
    prunes_tiles: bool  # Whether ALiBi tile pruning is enabled.
    rotates_q: bool = False  # Whether the kernel applies RoPE to Q itself.

    @property
    def commits_lengths(self) -> bool:
        """Return True if the kernel's launches also store a KV cache's new lengths."""
        return self.kernel is not KernelKind.FORWARD


def select_tile_config(kernel: KernelKind, inputs: DispatchInputs, target: Target) -> TileConfig:
    """Return the tile table's entry for `kernel`, with a smaller `block_m` for a decode of few rows."""
    q, v = inputs.q, inputs.v
    max_head_dim = max(int(q.shape[-1]), int(v.shape[-1]))
    tile_config = get_tile_config(target.arch, kernel.name.lower(), q.dtype, max_head_dim)
    if kernel is KernelKind.DECODE and len(q.shape) == 4:
        # Decode uses only two values of block_m, which limits the number of compiled kernels.
        rows_per_kv_head = q.shape[1] * q.shape[2] // v.shape[2]
        if rows_per_kv_head <= MIN_DECODE_BLOCK_M:
            return tile_config._replace(block_m=MIN_DECODE_BLOCK_M)
    return tile_config


def _should_split_kv(inputs: DispatchInputs, target: Target) -> bool:
    """Return True if the call should use the decode kernel."""
    is_packed = len(inputs.q.shape) == 3
    if is_packed:
        return False
    batch_size, seqlen_q, num_heads, _ = inputs.q.shape
    if seqlen_q <= MAX_DECODE_QUERIES or inputs.has_tree_mask:
        return seqlen_q > 0
    if not inputs.uses_cache or seqlen_q > _MAX_SPLIT_KV_QUERIES or inputs.max_seqlen_k < 32 * seqlen_q:
        return False
    num_forward_programs = batch_size * num_heads * ceil_div(seqlen_q, 128)
    return 2 * num_forward_programs <= target.num_sms


def _should_prune_tiles(inputs: DispatchInputs) -> bool:
    """Return True if ALiBi tile pruning is allowed, possible, and expected to save time."""
    settings = inputs.settings
    if not settings.skip_tiles or not inputs.alibi or (inputs.uses_cache and not inputs.has_key_norms):
        return False
    return get_max_visible_keys(inputs.max_seqlen_k, settings.left, settings.right) > MAX_UNPRUNED_KEYS


def _can_use_sm90_kernel(inputs: DispatchInputs, target: Target) -> bool:
    """Return True if the sm90 kernel is enabled on `target` and supports the tensors' layouts."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if target.arch != 90 or SM90_KERNEL_NAME in target.disabled_kernels:
        return False
    if not all(make_tma_descriptor(target, x, 1) for x in (q, k, v)):
        return False
    out_strides_fit_int32 = math.prod(q.shape[-3:-1]) * v.shape[-1] < 2**31 or len(q.shape) == 3 or q.shape[0] == 1
    # A TMA copy from a page fills a multiple of 8 rows, and the epilogue stores 8 channels at a time.
    is_aligned = not inputs.page_size % 8 and not v.shape[-1] % 8
    return is_aligned and out_strides_fit_int32 and inputs.max_seqlen_k < 2**30


def select_kernel(inputs: DispatchInputs, target: Target) -> KernelSelection:
    """Select the kernel of a forward pass: decode for few queries, else the sm90 kernel, else the Triton kernel."""
    has_dropout = inputs.settings.dropout > 0  # Only the Triton forward kernel supports it.
    if not has_dropout and _should_split_kv(inputs, target):
        tile_config = select_tile_config(KernelKind.DECODE, inputs, target)
        # Without a cache's stored norms, pruning needs a pass over K, which costs half as much as the attention itself.
        prunes_tiles = inputs.uses_cache and _should_prune_tiles(inputs)
        return KernelSelection(KernelKind.DECODE, tile_config, prunes_tiles)
    if not has_dropout and _can_use_sm90_kernel(inputs, target):
        head_dim = int(inputs.q.shape[-1])
        prunes_tiles = _should_prune_tiles(inputs)
        # Pruning reads the rotated Q before the attention kernel starts.
        rotates_q = 2 * inputs.rotated_pairs == pad_head_dim(head_dim) and not prunes_tiles
        tile_config = TileConfig(BLOCK_M.value, select_block_n(head_dim, int(inputs.v.shape[-1])), 4, 1)
        return KernelSelection(KernelKind.SM90_FORWARD, tile_config, prunes_tiles, rotates_q)
    tile_config = select_tile_config(KernelKind.FORWARD, inputs, target)
    return KernelSelection(KernelKind.FORWARD, tile_config, _should_prune_tiles(inputs))


def select_backward_kernels(inputs: DispatchInputs, target: Target) -> tuple[KernelSelection, KernelSelection]:
    """Return the selections for the dQ kernel and for the dK/dV kernel."""
    dq_tile_config = select_tile_config(KernelKind.QUERY_GRADIENT, inputs, target)
    dkv_tile_config = select_tile_config(KernelKind.KEY_GRADIENT, inputs, target)
    # The workspace is padded to the dQ kernel's block_m, and the dK/dV kernel reads block_n rows of it without a mask.
    dkv_tile_config = dkv_tile_config._replace(block_n=min(dkv_tile_config.block_n, dq_tile_config.block_m))
    prunes_tiles = _should_prune_tiles(inputs)
    return (
        KernelSelection(KernelKind.QUERY_GRADIENT, dq_tile_config, prunes_tiles),
        KernelSelection(KernelKind.KEY_GRADIENT, dkv_tile_config, prunes_tiles),
    )
