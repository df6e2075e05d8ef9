"""The small pre-norm causal transformer that both experiments train."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

import flashpos as fp
from flashpos.schemes.scalings import Scaling


@dataclass(frozen=True)
class PositionEncoding:
    rope: bool = False
    alibi: bool = False
    sinusoidal: bool = False


@dataclass(frozen=True)
class ModelSize:
    """The field names are keys of the results file."""

    layers: int
    width: int  # transformers' hidden_size.
    heads: int
    head_dim: int
    hidden: int  # transformers' intermediate_size.


def _make_rope(size: ModelSize, scaling: Scaling | None = None) -> fp.Rope:
    return fp.Rope(size.head_dim, pairing="half", scaling=scaling)


class DecoderLayer(torch.nn.Module):
    def __init__(self, size: ModelSize, encoding: PositionEncoding) -> None:
        super().__init__()
        rope = _make_rope(size) if encoding.rope else None
        self.attention_norm = torch.nn.LayerNorm(size.width)
        self.attention = fp.nn.Attention(
            size.width, size.heads, head_dim=size.head_dim, rope=rope, alibi=encoding.alibi, causal=True
        )
        self.mlp_norm = torch.nn.LayerNorm(size.width)
        self.up_proj = torch.nn.Linear(size.width, size.hidden, bias=False)
        self.down_proj = torch.nn.Linear(size.hidden, size.width, bias=False)
        # Initially the layer only copies the tokens that it attends to, which shortens the copy task's loss plateau.
        with torch.no_grad():
            self.attention.o_proj.weight.copy_(self.attention.v_proj.weight.T)
            self.down_proj.weight.zero_()

    def forward(self, x: Tensor, window: tuple[int, int] | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), window=window)
        return x + self.down_proj(self.up_proj(self.mlp_norm(x)).relu())


class Transformer(torch.nn.Module):
    """Maps token ids [batch, seq] to next-token logits, with tied embeddings.

    No position encoding has parameters, so one seed gives every encoding the same initial weights.
    """

    def __init__(self, vocab_size: int, size: ModelSize, encoding: PositionEncoding, seed: int) -> None:
        super().__init__()
        self.size = size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.embedding = torch.nn.Embedding(vocab_size, size.width)
            torch.nn.init.normal_(self.embedding.weight, std=size.width**-0.5)
            self.layers = torch.nn.ModuleList(DecoderLayer(size, encoding) for _ in range(size.layers))
        self.position_embedding = fp.nn.SinusoidalEmbedding(size.width) if encoding.sinusoidal else torch.nn.Identity()
        self.norm = torch.nn.LayerNorm(size.width)

    def forward(self, input_ids: Tensor, first_layer_window_left: int | None = None) -> Tensor:
        # Scaled to unit variance, so that the sinusoids do not dominate the token embeddings.
        x = self.embedding(input_ids.to(self.embedding.weight.device)) * math.sqrt(self.size.width)
        x = self.position_embedding(x)
        first_layer_window = None if first_layer_window_left is None else (first_layer_window_left, 0)
        for layer_index, layer in enumerate(self.layers):
            x = layer(x, first_layer_window if layer_index == 0 else None)
        return self.norm(x) @ self.embedding.weight.T

    def set_rope_scaling(self, scaling: Scaling) -> None:
        for module in self.modules():
            if isinstance(module, fp.nn.Attention):
                module.rope = _make_rope(self.size, scaling)
