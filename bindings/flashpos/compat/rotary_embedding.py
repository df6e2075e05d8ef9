"""flash-attn's `RotaryEmbedding` module. Programs subclass it and read its tables, so it has the same private names."""

from typing import overload

import torch
from torch import Tensor

from flashpos.compat.rotary import apply_rotary_emb, apply_rotary_emb_kv_, apply_rotary_emb_qkv_
from flashpos.core.pickling import SerializableModule


class RotaryEmbedding(SerializableModule, stored_name="compat.RotaryEmbedding"):
    """In-place RoPE or XPos, with cos and sin tables that are cached and grow with the sequence length.

    Args:
        dim: The number of leading channels of each head to rotate. It must be even.
        base: The base of the frequencies.
        interleaved: True pairs channels (2i, 2i + 1), and False pairs (i, i + dim / 2).
        scale_base: None for RoPE. For XPos, the number of positions over which a pair decays by its `scale`.
        device: The device of the `inv_freq` and `scale` buffers.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim = dim
        self.base = float(base)
        self.interleaved = interleaved
        self.scale_base = scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        xpos_scale = (torch.arange(0, dim, 2, dtype=torch.float32, device=device) / dim + 0.4) / 1.4
        self.register_buffer("scale", None if scale_base is None else xpos_scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim
        return 1 / self.base**exponents

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        """Recompute the tables, unless the cached ones cover `seqlen` positions on `device` in `dtype`."""
        cached_cos = self._cos_cached
        if (
            cached_cos is not None
            and seqlen <= self._seq_len_cached
            and (cached_cos.device, cached_cos.dtype) == (device, dtype)
            # Autograd cannot save an inference tensor for backward.
            and not (cached_cos.is_inference() and torch.is_grad_enabled())
        ):
            return
        # If the module was cast to another dtype, `inv_freq` may have been rounded.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float64, device=device)[:, None]
        angles = positions * frequencies.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None:
            assert self.scale_base is not None
            xpos_decay = self.scale.to(positions.device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / xpos_decay).to(dtype or torch.float32)
            tables = tables * xpos_decay
        self._cos_cached, self._sin_cached = tables.to(dtype or torch.float32)
        self._seq_len_cached = seqlen

    @overload
    def forward(
        self,
        qkv: Tensor,
        kv: None = ...,
        seqlen_offset: int | Tensor = ...,
        max_seqlen: int | None = ...,
        num_heads_q: int | None = ...,
    ) -> Tensor: ...
    @overload
    def forward(
        self,
        qkv: Tensor,
        kv: Tensor,
        seqlen_offset: int | Tensor = ...,
        max_seqlen: int | None = ...,
        num_heads_q: int | None = ...,
    ) -> tuple[Tensor, Tensor]: ...
    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate Q and K in place.

        Args:
            qkv: fp16, bf16 or fp32 [batch, seq, 3, heads, head_dim], or for GQA
                [batch, seq, num_heads_q + 2 * kv_heads, head_dim]. With `kv`, only Q: [batch, seq, heads, head_dim].
            kv: K and V as [batch, seq, 2, kv_heads, head_dim], or None if `qkv` holds them.
            seqlen_offset: The position of each sequence's first token: an int, or int32 or int64 [batch].
            max_seqlen: The number of positions that the tables must cover. None is seq + `seqlen_offset` for an int
                offset, and keeps the cached tables for a tensor.
            num_heads_q: The number of query heads, for a GQA `qkv`.

        Returns:
            The rotated `qkv`, or (q, kv) if `kv` is given. Only the returned tensors have the rotation's gradient.

        Raises:
            TypeError: An argument has the wrong type or dtype.
            ValueError: A shape or a device is invalid, or the first call has a tensor offset and no `max_seqlen`.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if cos is None or sin is None:
            raise ValueError("max_seqlen must be given to size the tables if seqlen_offset is a tensor, got None")
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        if self.scale is not None:
            assert cos_k is not None and sin_k is not None
            cos, sin = cos_k, sin_k
        return q, apply_rotary_emb_kv_(kv, cos, sin, self.interleaved, seqlen_offset)
