"""The arguments that all attention kernels take, for plain tensors and for a KV cache alike."""

from typing import NamedTuple

from flashpos_kernels.attention.common.config import AttentionConfig
from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import BatchInfo
from flashpos_kernels.memory.tensor_view import TensorView
from flashpos_kernels.memory.tile_loader import BlockTable


class AttentionInputs(NamedTuple):
    """Q, K and V, with the tensors that locate, bound and dequantize K and V."""

    q: TensorView
    k: TensorView
    v: TensorView
    pages: BlockTable | None  # None if K and V are not paged.
    key_norms: TensorView | None  # The largest key norm in each block. None without ALiBi tile pruning.
    # fp8 dequantization scales for each token and head, or None.
    key_scales: TensorView | None = None
    value_scales: TensorView | None = None
    value_scale: float | None = None  # V's per-tensor fp8 scale, or None.


class AttentionProblem(NamedTuple):
    """Everything that a launcher needs to know about one attention call, except for its outputs."""

    inputs: AttentionInputs
    batch: BatchInfo
    score_params: ScoreParams
    config: AttentionConfig
