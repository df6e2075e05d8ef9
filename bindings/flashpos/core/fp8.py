"""PyTorch helpers for stored keys and values: fp8 indexing, and the key norms for ALiBi tile pruning."""

import math

import torch
from torch import Tensor

from flashpos_kernels.attention.common.key_norms import SQUARED_NORM_FLOOR

FP8 = torch.float8_e4m3fn


def view_fp8_as_uint8(x: Tensor) -> Tensor:
    """Return a uint8 view of an fp8 tensor, which PyTorch cannot index, and any other tensor unchanged."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def compute_key_norms(keys: Tensor) -> Tensor:
    """Return an upper bound of each key's L2 norm, as the kernels compute it. A key with NaN gets +inf."""
    return (keys.square().sum(-1) + SQUARED_NORM_FLOOR.value).sqrt().nan_to_num(math.inf, math.inf)
