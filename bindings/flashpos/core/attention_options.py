"""Validation of the tensors and options that all attention functions share."""

from typing import TypedDict

import torch
from torch import Tensor

from flashpos.core import validation
from flashpos_kernels.attention.common.config import AttentionSettings

MAX_HEAD_DIM = 256
# A larger softcap changes no score below 1e20 in fp32, and dividing by it would underflow, so it is treated as None.
_MAX_EFFECTIVE_SOFTCAP = 1e24
_MAX_WINDOW_SIZE = 2**31
_DEFAULT_CAUSAL_SETTINGS = AttentionSettings(None, None, 0, None, True)
Window = tuple[int | None, int | None]


class ScoreOptions(TypedDict, total=False):
    """The keyword arguments that every attention function takes, for the signatures of their overloads."""

    scale: float | None
    alibi_slopes: Tensor | None
    window: Window | None
    softcap: float | None
    sinks: Tensor | None
    key_mask: Tensor | None
    skip_tiles: bool


def cast_float_tensors[Input](dtype: torch.dtype, *tensors: Input) -> list[Input]:
    """Cast the float tensors to `dtype`, as autocast does. Other values are unchanged, so validation reports them."""
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in validation.FLOAT_DTYPES else x for x in tensors]  # type: ignore[misc]


def validate_qkv(
    q: Tensor, k: Tensor, v: Tensor, packed: bool = False, same_batch: bool = True
) -> tuple[torch.Size, torch.Size, torch.Size]:
    """Validate the types, dtypes, devices and shapes of q, k and v, and return the three shapes."""
    validation.validate_tensor("q", q, validation.FLOAT_DTYPES)
    dtypes, device = (q.dtype,), q.device
    validation.validate_tensor("k", k, dtypes, device)
    validation.validate_tensor("v", v, dtypes, device)
    shapes = q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    ndim = 3 if packed else 4
    if len(q_shape) != ndim or len(k_shape) != ndim or len(v_shape) != ndim:
        layout = "[tokens, heads, head_dim]" if packed else "[batch, seq, heads, head_dim]"
        raise ValueError(f"q, k and v must be {layout}, got {list(q_shape)}, {list(k_shape)} and {list(v_shape)}")
    if k_shape[-1] != q_shape[-1] or (same_batch and not packed and k_shape[0] != q_shape[0]):
        raise ValueError(f"k must have the batch and head size of q, {list(q_shape)}, got {list(k_shape)}")
    if v_shape[0] != k_shape[0] or v_shape[1] != k_shape[1] or v_shape[-2] != k_shape[-2]:
        raise ValueError(f"v must have k's shape, {list(k_shape)}, except for the head size, got {list(v_shape)}")
    if not 0 < k_shape[-2] <= q_shape[-2] or q_shape[-2] % k_shape[-2]:
        raise ValueError(f"q's number of heads must be a multiple of k's, got {q_shape[-2]} and {k_shape[-2]}")
    if not (0 < q_shape[-1] <= MAX_HEAD_DIM and 0 < v_shape[-1] <= MAX_HEAD_DIM):
        raise ValueError(f"the head sizes of q and v must be 1 to {MAX_HEAD_DIM}, got {q_shape[-1]} and {v_shape[-1]}")
    return shapes


def validate_slopes_and_sinks(
    alibi_slopes: Tensor | None, sinks: Tensor | None, batch: int, heads: int, device: torch.device
) -> None:
    if alibi_slopes is not None:
        validation.validate_tensor("alibi_slopes", alibi_slopes, (torch.float32,), device)
        validation.validate_shape("alibi_slopes", alibi_slopes, "[heads] or [batch, heads]", (heads,), (batch, heads))
    if sinks is not None:
        validation.validate_tensor("sinks", sinks, validation.FLOAT_DTYPES, device)
        validation.validate_shape("sinks", sinks, "[heads]", (heads,))


def validate_norm_weights(q_norm: Tensor | None, k_norm: Tensor | None, head_dim: int, device: torch.device) -> None:
    for name, weight in (("q_norm", q_norm), ("k_norm", k_norm)):
        if weight is not None:
            validation.validate_tensor(name, weight, validation.FLOAT_DTYPES, device)
            validation.validate_shape(name, weight, "[head_dim]", (head_dim,))


def validate_slot_mask(key_mask: Tensor | None, batch: int, device: torch.device) -> None:
    """Validate a `key_mask` over the slots of a KV cache or pool. It may have any number of columns."""
    if key_mask is not None:
        validation.validate_tensor("key_mask", key_mask, (torch.bool,), device)
        if key_mask.ndim != 2 or key_mask.shape[0] != batch:
            raise ValueError(f"key_mask must have shape [{batch}, slots], got {list(key_mask.shape)}")


def _validate_softcap(softcap: float, scale: float | None) -> float | None:
    """Return `softcap` as a float, or None if it is too large to have an effect."""
    if validation.validate_positive("softcap", softcap) > _MAX_EFFECTIVE_SOFTCAP:
        return None
    softcap = validation.validate_fp32_scale("softcap", softcap)
    if scale is not None and abs(scale) / softcap > validation.MAX_SCALAR:
        raise ValueError(f"scale / softcap must be at most {validation.MAX_SCALAR:g}, for fp32, got {scale / softcap}")
    return softcap


def build_attention_settings(
    causal: bool, scale: float | None, window: Window | None, softcap: float | None, skip_tiles: bool
) -> AttentionSettings:
    """Validate the scalar options and return them as settings. A causal mask becomes a window with right = 0."""
    if causal is True and skip_tiles is True and scale is None and window is None and softcap is None:
        return _DEFAULT_CAUSAL_SETTINGS
    left = right = None
    if window is not None:
        if not isinstance(window, (tuple, list)) or len(window) != 2:
            raise TypeError(f"window must be (left, right), with None for an unbounded side, got {window!r}")
        left, right = window
        if left is not None:
            left = min(validation.validate_integer("window[0]", left, 0), _MAX_WINDOW_SIZE)
        if right is not None:
            right = min(validation.validate_integer("window[1]", right, 0), _MAX_WINDOW_SIZE)
    if scale is not None:
        scale = validation.validate_finite("scale", scale)
        if abs(scale) > validation.MAX_SCALAR:
            raise ValueError(f"scale must lie within ±{validation.MAX_SCALAR:g}, for fp32, got {scale}")
    if softcap is not None:
        softcap = _validate_softcap(softcap, scale)
    if validation.validate_bool("causal", causal):
        right = 0
    return AttentionSettings(scale, left, right, softcap, validation.validate_bool("skip_tiles", skip_tiles))


def validate_dropout(rate: object) -> float:
    """Return `rate` as a float. Raise ValueError unless 0 <= rate < 1."""
    number = validation.validate_finite("dropout", rate)
    if not 0 <= number < 1:
        raise ValueError(f"dropout must be at least 0 and less than 1, got {rate}")
    return number
