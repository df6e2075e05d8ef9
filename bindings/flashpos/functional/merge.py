"""Merging partial attention results over disjoint sets of keys, by their log-sum-exp."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flashpos.core import validation
from flashpos.ops.base import NoSettings
from flashpos.ops.merge import merge_op
from flashpos_kernels.attention.merge import PartialResults


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Merge the attention results of the same queries over disjoint sets of keys. It is differentiable.

    Pass `sinks` to only one of the partial calls.

    Args:
        outs: A list or tuple of outputs, all [batch, queries, heads, dim] or all [tokens, heads, dim], with one device
            and one dtype: fp16, bf16 or fp32.
        lses: The LSE of each output, fp32 [batch, heads, queries] or [heads, tokens], from `return_lse=True`.

    Returns:
        (output, LSE) over the union of the keys, with the shapes and dtypes of outs[0] and lses[0].

    Raises:
        TypeError: An argument is not a list or tuple of tensors, or has the wrong dtype.
        ValueError: The lists are empty or differ in length, or a shape or device differs.
    """
    if not isinstance(outs, (list, tuple)) or not isinstance(lses, (list, tuple)):
        raise TypeError(f"outs and lses must be lists of tensors, got {type(outs).__name__} and {type(lses).__name__}")
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs and lses must have the same length, at least 1, got {len(outs)} and {len(lses)}")
    first_out = outs[0]
    validation.validate_tensor("outs[0]", first_out, validation.FLOAT_DTYPES)
    if first_out.ndim not in (3, 4):
        raise ValueError(
            f"outs[0] must be [batch, queries, heads, dim] or [tokens, heads, dim], got {list(first_out.shape)}"
        )
    *batch_shape, query_count, heads, _ = first_out.shape
    lse_shape = (*batch_shape, heads, query_count)
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        validation.validate_tensor(f"outs[{index}]", out, (first_out.dtype,), first_out.device)
        validation.validate_shape(f"outs[{index}]", out, "equal to that of outs[0]", tuple(first_out.shape))
        validation.validate_tensor(f"lses[{index}]", lse, (torch.float32,), first_out.device)
        validation.validate_shape(f"lses[{index}]", lse, "[batch, heads, queries] or [heads, tokens]", lse_shape)
    # The op requires a batch axis, so packed tensors get one of size 1.
    stacked_outs = torch.stack([x if batch_shape else x[None] for x in outs]).contiguous()
    stacked_lses = torch.stack([x if batch_shape else x[None] for x in lses]).contiguous()
    out, lse = merge_op((PartialResults(stacked_outs, stacked_lses),), NoSettings())
    return (out, lse) if batch_shape else (out[0], lse[0])
