"""The transform of new q, k and v rows that all append kernels share: RMS norm, RoPE, fp8 quantization and the store.

All arithmetic is in fp32, with one rounding at the store. In registers, rows are a tuple of channel segments, each
[rows, 1, a power of two]: the first and the second elements of the RoPE pairs, if there are any, and then the
pass-through channels, if there are any.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.attention.common.key_norms import DEQUANTIZATION_MARGIN, compute_norm_bounds
from flashpos_kernels.memory.intrinsics import decode_e4m3, encode_e4m3
from flashpos_kernels.memory.tensor_view import (
    TensorView,
    get_row_pointers,
    load_channels,
    make_per_slot_view,
    make_view,
    store_channels,
)
from flashpos_kernels.position.rotation import (
    AngleSource,
    ChannelLayout,
    PositionView,
    Rotation,
    load_cos_sin,
    load_pairs,
    load_positions,
    make_angle_source,
    make_channel_layout,
    make_position_view,
    rotate_pairs,
    store_pairs,
)
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt

FP8_MAX = tl.constexpr(448.0)
MIN_FP8_SCALE = tl.constexpr(2.0**-120)


class QkTransform(NamedTuple):
    """The per-head RMS norm and the RoPE that are applied to new queries and keys."""

    q_norm: TensorView | None  # The RMS norm's weights, along the channel axis. None for no norm.
    k_norm: TensorView | None
    norm_eps: float
    angles: AngleSource | None  # None for no RoPE.
    positions: PositionView


class TensorStorage(NamedTuple):
    """The cache's K or V tensor. In fp8, exactly one of the three scale fields is set."""

    view: TensorView
    per_token_scales: TensorView | None  # A dynamic scale for each token and head, written with the row.
    fixed_scales: TensorView | None  # A static scale on the device, for each head or for all.
    host_scale: float | None  # A static scale that is passed by value.


class KvStorage(NamedTuple):
    """The cache's keys and values, [cache rows or pages, slots, heads, dim], and the keys' norms."""

    k: TensorStorage
    v: TensorStorage
    key_norms: TensorView | None  # Upper bounds on the keys' L2 norms, for ALiBi tile pruning.
    norm_floor: Buffer | None  # The minimum of any norm written. It is +inf while a caller may write to the keys.


class KvLayout(NamedTuple):
    """The compile-time parameters of every append kernel."""

    qk: ChannelLayout
    v: ChannelLayout
    norm_block_size: int  # The number of slots that share a key norm. With 1, the norm excludes the key's fp8 scale.


def make_qk_transform(
    plan: Plan,
    rotation: Rotation | None,
    cos_sin_tables: tuple[Buffer | None, Buffer | None],
    positions: Buffer | None,
    norm_weights: tuple[Buffer | None, Buffer | None],
    norm_eps: float,
) -> QkTransform:
    """Return the kernel arguments for RMS norm and RoPE. `norm_weights` holds those of q and of k."""
    q_norm, k_norm = (weight and make_view(weight) for weight in norm_weights)
    angles = rotation and make_angle_source(rotation, plan.frequency_table, *cos_sin_tables)
    return QkTransform(q_norm, k_norm, norm_eps, angles, make_position_view(positions))


def make_tensor_storage(tensor: Buffer, scales: Buffer | None, host_scale: float | None) -> TensorStorage:
    """Return the storage of K or V. A 3-D `scales` is per token and head, and any other is per head or per tensor."""
    view = make_view(tensor)
    if scales is None:
        is_fp8 = tensor.dtype == torch.float8_e4m3fn
        return TensorStorage(view, None, None, (host_scale or 1.0) if is_fp8 else None)
    if len(scales.shape) == 3:
        return TensorStorage(view, make_per_slot_view(scales), None, None)
    head_stride = UnspecializedInt(scales.broadcast_strides(1)[0])
    return TensorStorage(view, None, TensorView(scales, 0, 0, head_stride, 0), None)


def make_kv_layout(keys: Buffer, values: Buffer, rotation: Rotation | None, norm_block_size: int) -> KvLayout:
    """Return the channel layouts of q and k, which `rotation` applies to, and of v."""
    qk_channels = make_channel_layout(keys.shape[-1], rotation)
    v_channels = make_channel_layout(values.shape[-1], None)
    return KvLayout(qk_channels, v_channels, norm_block_size)


@triton.jit
def _load_segments(pointers: tl.tensor, stride: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Load the rows at `pointers`, [rows, 1, 1], as fp32 channel segments."""
    if CHANNELS.num_pairs > 0:
        x1, x2 = load_pairs(pointers, stride, mask, CHANNELS)
    if CHANNELS.pass_dim == 0:
        return x1, x2
    else:
        x_pass = load_channels(
            pointers, stride, mask, 2 * CHANNELS.num_pairs, CHANNELS.pass_dim, CHANNELS.padded_pass_dim
        ).to(tl.float32)
        if CHANNELS.num_pairs > 0:
            return x1, x2, x_pass
        else:
            return (x_pass,)


@triton.jit
def _sum_squares(segments: tl.tuple) -> tl.tensor:
    """Return each row's sum of squares, [rows, 1, 1]."""
    square_sum = tl.sum(segments[0] * segments[0], 2, keep_dims=True)
    for index in tl.static_range(1, len(segments)):
        square_sum += tl.sum(segments[index] * segments[index], 2, keep_dims=True)
    return square_sum


@triton.jit
def load_normalized_rows(
    x: TensorView, pointers: tl.tensor, mask: tl.tensor, weight: TensorView, eps: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tuple:
    """Load the rows of `x` at the vector `pointers`, and apply RMS norm unless `weight` is None. Masked rows are 0."""
    segments = _load_segments(pointers[:, None, None], x.channel_stride, mask[:, None, None], CHANNELS)
    if weight is None:
        return segments
    else:
        # The weights are loaded for every row: a single row, distributed over all threads, would need 2-byte loads.
        weight_pointers = weight.base + tl.zeros((pointers.shape[0], 1, 1), tl.int32)
        weights = _load_segments(weight_pointers, weight.channel_stride, None, CHANNELS)
        mean_square = _sum_squares(segments) / (2 * CHANNELS.num_pairs + CHANNELS.pass_dim)
        rstd = tl.rsqrt(mean_square + eps)
        if len(segments) == 1:
            return (segments[0] * rstd * weights[0],)
        elif len(segments) == 2:
            return segments[0] * rstd * weights[0], segments[1] * rstd * weights[1]
        else:
            return segments[0] * rstd * weights[0], segments[1] * rstd * weights[1], segments[2] * rstd * weights[2]


@triton.jit
def rotate_rows(
    segments: tl.tuple,
    transform: QkTransform,
    batch_index: tl.tensor,
    token: tl.tensor,
    default_position: tl.tensor,
    mask: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Apply RoPE at `transform.positions[batch_index, token]`, or at `default_position` if there is no such tensor.

    `token`, `default_position` and `mask` are vectors with an element for each row.
    """
    if CHANNELS.num_pairs == 0:
        return segments
    else:
        index = default_position if transform.positions.base is None else token
        position = load_positions(
            transform.positions, transform.angles, batch_index, index[:, None, None], mask[:, None, None], CHANNELS
        )
        cos, sin = load_cos_sin(transform.angles, 0, position, CHANNELS)
        x1, x2 = rotate_pairs(segments[0], segments[1], cos, sin)
        if CHANNELS.pass_dim > 0:
            return x1, x2, segments[2]
        else:
            return x1, x2


@triton.jit
def store_rows(x: TensorView, pointers: tl.tensor, mask: tl.tensor, segments: tl.tuple, CHANNELS: tl.constexpr) -> None:
    """Store `segments` to the rows of `x` at the vector `pointers`."""
    pointers, mask = pointers[:, None, None], mask[:, None, None]
    if CHANNELS.num_pairs > 0:
        store_pairs(pointers, x.channel_stride, mask, segments[0], segments[1], CHANNELS)
    if CHANNELS.pass_dim > 0:
        x_pass = segments[len(segments) - 1]
        store_channels(pointers, x.channel_stride, mask, x_pass, 2 * CHANNELS.num_pairs, CHANNELS.pass_dim)


@triton.jit
def fill_nan_if(segments: tl.tuple, failed: tl.tensor) -> tl.tuple:
    """Return `segments`, or NaN in every channel if `failed`."""
    return [tl.where(failed, float("nan"), segment) for segment in segments]


@triton.jit
def _quantize_fp8(x: tl.tensor, inverse_scale: tl.tensor) -> tl.tensor:
    """Return the e4m3 bits of `x * inverse_scale`. A finite `x` saturates, even if the product overflows fp32."""
    is_finite = tl.abs(x) < float("inf")
    saturated = tl.clamp(x * inverse_scale, -FP8_MAX, FP8_MAX)
    return encode_e4m3(tl.where(is_finite, saturated, x))


@triton.jit
def _write_cache_rows(
    storage: TensorStorage,
    location: tl.tuple,
    mask: tl.tensor,
    segments: tl.tuple,
    NORM_INCLUDES_SCALE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Round or quantize rows, and store them. Return an upper bound on the L2 norm of each row as stored.

    The bound includes a per-token fp8 scale only if NORM_INCLUDES_SCALE, and never a static scale.
    """
    page_or_row, slot, head = location
    pointers = get_row_pointers(storage.view, page_or_row, slot, head)
    if pointers.dtype.element_ty != tl.uint8:
        rounded = [segment.to(pointers.dtype.element_ty) for segment in segments]
        store_rows(storage.view, pointers, mask, rounded, CHANNELS)
        norms = compute_norm_bounds(_sum_squares([segment.to(tl.float32) for segment in rounded]))
        return tl.reshape(norms, mask.shape)
    else:
        if storage.per_token_scales is not None:
            abs_max = tl.max(tl.abs(segments[0]), 2, keep_dims=True)
            for index in tl.static_range(1, len(segments)):
                abs_max = tl.maximum(tl.max(tl.abs(segments[index]), 2, keep_dims=True), abs_max)
            scale = tl.maximum(abs_max / FP8_MAX, MIN_FP8_SCALE)
            scale_pointers = get_row_pointers(storage.per_token_scales, page_or_row, slot, head)
            tl.store(scale_pointers[:, None, None], scale, mask[:, None, None])
        elif storage.fixed_scales is not None:
            scale_pointers = get_row_pointers(storage.fixed_scales, page_or_row, slot, head)
            scale = tl.load(scale_pointers, mask, other=1)[:, None, None]
        else:
            scale = storage.host_scale
        quantized = [_quantize_fp8(segment, 1 / scale) for segment in segments]
        store_rows(storage.view, pointers, mask, quantized, CHANNELS)
        norms = compute_norm_bounds(_sum_squares([decode_e4m3(bits, False).to(tl.float32) for bits in quantized]))
        if NORM_INCLUDES_SCALE and storage.per_token_scales is not None:
            norms *= scale * DEQUANTIZATION_MARGIN
        return tl.reshape(norms, mask.shape)


@triton.jit
def write_kv_rows(
    storage: KvStorage, location: tl.tuple, mask: tl.tensor, k: tl.tuple, v: tl.tuple, LAYOUT: tl.constexpr
) -> tl.tensor:
    """Store k and v to the cache. Return an upper bound on each key's norm, or 0 for a masked row.

    `location` is (page or cache row, slot, KV head), of which at least one is a vector.
    """
    _write_cache_rows(storage.v, location, mask, v, False, LAYOUT.v)
    key_norms = _write_cache_rows(storage.k, location, mask, k, LAYOUT.norm_block_size > 1, LAYOUT.qk)
    return tl.where(mask, key_norms, 0.0)


@triton.jit
def update_key_norms(
    storage: KvStorage,
    location: tl.tuple,
    mask: tl.tensor,
    norms: tl.tensor,
    is_new_block: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    """Overwrite the norm of a new key-norm block, or raise that of a block that already holds keys.

    The atomic maximum gives the same result in any order, so it is deterministic.
    """
    if storage.key_norms is not None:
        page_or_row, slot, head = location
        pointers = get_row_pointers(storage.key_norms, page_or_row, slot // LAYOUT.norm_block_size, head)
        if storage.norm_floor is not None:
            norms = tl.maximum(norms, tl.load(storage.norm_floor))
        tl.store(pointers, norms, mask & is_new_block)
        if LAYOUT.norm_block_size > 1:
            tl.atomic_max(pointers, norms, mask & ~is_new_block, sem="relaxed")
