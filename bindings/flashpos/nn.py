"""`torch.nn` modules: absolute position embeddings, and self-attention with RoPE, ALiBi, both or neither.

No angle or slope is a parameter or a buffer, so casts, the meta device and checkpoints cannot change one.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, overload

import torch
from torch import Tensor

from flashpos.cache.kv_cache import KVCache
from flashpos.core import validation
from flashpos.core.attention_options import validate_dropout
from flashpos.core.pickling import SerializableModule, State
from flashpos.functional.attention import attention
from flashpos.functional.cached import cached_attention
from flashpos.functional.sinusoidal import add_sinusoidal
from flashpos.schemes.alibi import alibi_slopes
from flashpos.schemes.positions import Positions, parse_positions
from flashpos.schemes.rope import Rope

__all__ = ["Attention", "LearnedEmbedding", "SinusoidalEmbedding"]


def _validate_hidden_states(x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if not x.is_floating_point():
        raise TypeError(f"x must have a floating-point dtype, got {x.dtype}")
    if x.ndim != 3 or x.shape[-1] != dim:
        raise ValueError(f"x must have shape [batch, seq, {dim}], got {list(x.shape)}")


class SinusoidalEmbedding(SerializableModule, stored_name="nn.SinusoidalEmbedding"):
    """Adds the original Transformer's sinusoidal position encoding. It stores no table, so it has no maximum length.

    At position p, channel 2i gets sin(p·θᵢ) and channel 2i + 1 gets cos(p·θᵢ), with θᵢ = base^(−2i/dim).

    Args:
        dim: The hidden size.
        base: The base of the frequencies, above 0.

    Raises:
        TypeError: `dim` is not an integer, or `base` is not a number.
        ValueError: `dim` or `base` is not positive.
    """

    def __init__(self, dim: int, *, base: float = 10_000.0) -> None:
        super().__init__()
        self.dim = validation.validate_integer("dim", dim)
        self.base = validation.validate_positive("base", base)

    def forward(self, x: Tensor, positions: Positions = None) -> Tensor:
        """Add the encoding of each token's position to `x`.

        Args:
            x: fp16, bf16 or fp32 [batch, seq, dim].
            positions: None for 0, 1, 2, …, an int offset, or an integer tensor [seq] or [batch or 1, seq].

        Returns:
            A new tensor with the shape and dtype of `x`.

        Raises:
            TypeError: `x` or `positions` has the wrong type or dtype.
            ValueError: `x` or `positions` has the wrong shape or device.
        """
        _validate_hidden_states(x, self.dim)
        return add_sinusoidal(x, positions, base=self.base)

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}"


class LearnedEmbedding(SerializableModule, stored_name="nn.LearnedEmbedding"):
    """Adds a learned absolute position embedding, as in GPT-2 and BERT. Its parameter is `weight`, [max_length, dim].

    Args:
        max_length: The number of positions.
        dim: The hidden size.
        device: The device of `weight`.
        dtype: The dtype of `weight`.

    Raises:
        TypeError: `max_length` or `dim` is not an integer.
        ValueError: `max_length` or `dim` is below 1.
    """

    def __init__(
        self, max_length: int, dim: int, *, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.max_length = validation.validate_integer("max_length", max_length)
        self.dim = validation.validate_integer("dim", dim)
        self.weight = torch.nn.Parameter(torch.empty(self.max_length, self.dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialize `weight` from a normal distribution with a standard deviation of 0.02."""
        torch.nn.init.normal_(self.weight, std=0.02)

    def forward(self, x: Tensor, positions: Positions = None) -> Tensor:
        """Add the row of `weight` at each token's position to `x`.

        Args:
            x: Floating-point [batch, seq, dim].
            positions: None for 0, 1, 2, …, an int offset, or an integer tensor [seq] or [batch or 1, seq].

        Returns:
            A new tensor with the shape and dtype of `x`.

        Raises:
            TypeError: `x` or `positions` has the wrong type or dtype.
            ValueError: A shape or a device is invalid, or a position is outside [0, max_length). The host does not
                read a tensor of positions on a GPU or under `torch.compile`, so that token becomes NaN instead.
        """
        _validate_hidden_states(x, self.dim)
        batch, length, _ = x.shape
        position_ids, offset = parse_positions(positions, batch, length, x.device)
        if position_ids is None:
            if length:
                self._validate_position_range(offset, offset + length - 1)
            return (x + self.weight[offset : offset + length]).to(x.dtype)
        position_ids = position_ids.long()
        if position_ids.is_cpu and position_ids.numel() and not torch.compiler.is_compiling():
            self._validate_position_range(int(position_ids.min()), int(position_ids.max()))
        clamped_ids = position_ids.clamp(0, self.max_length - 1)
        is_in_bounds = clamped_ids == position_ids
        embeddings = torch.nn.functional.embedding(clamped_ids, self.weight).where(is_in_bounds[..., None], math.nan)
        return (x + embeddings).to(x.dtype)

    def _validate_position_range(self, min_position: int, max_position: int) -> None:
        if min_position < 0 or max_position >= self.max_length:
            raise ValueError(
                f"positions must be from 0 to {self.max_length - 1}, for max_length={self.max_length}, "
                f"got {min_position} to {max_position}"
            )

    def extra_repr(self) -> str:
        return f"{self.max_length}, {self.dim}"


def _parse_slopes(alibi: bool | Tensor | Sequence[float], heads: int) -> tuple[float, ...] | None:
    """Return the slope of each head as a Python float, or None if `alibi` is False."""
    if isinstance(alibi, bool):
        return tuple(alibi_slopes(heads, device="cpu").tolist()) if alibi else None
    if isinstance(alibi, Tensor):
        if alibi.requires_grad:
            raise ValueError("alibi requires gradients, but is stored as a constant: pass alibi_slopes= to each call")
        if alibi.is_meta:
            raise ValueError("alibi must hold values, got a tensor on the meta device: create it with device='cpu'")
        alibi = alibi.tolist()
    if not isinstance(alibi, Sequence) or isinstance(alibi, str):
        raise TypeError(f"alibi must be True, False or a slope for each head, got {alibi!r}")
    if len(alibi) != heads:
        raise ValueError(f"alibi must have one slope for each of the {heads} heads, got {len(alibi)}")
    slopes = tuple(validation.validate_finite(f"alibi[{head}]", slope) for head, slope in enumerate(alibi))
    if max(map(abs, slopes)) > validation.MAX_SCALAR:
        raise ValueError(f"alibi's slopes must lie within ±{validation.MAX_SCALAR:g}, for fp32, got {slopes}")
    return slopes


def _replace_load_hook(state: State, old_hook: object, new_hook: object) -> State:
    """Return `state` with one `load_state_dict` hook replaced. Pickles store None for the module's private hook."""
    hooks = state["_load_state_dict_post_hooks"]
    new_hooks = OrderedDict((key, new_hook if hook is old_hook else hook) for key, hook in hooks.items())
    return state | {"_load_state_dict_post_hooks": new_hooks}


class Attention(SerializableModule, stored_name="nn.Attention"):
    """Self-attention (MHA, GQA or MQA) with the linear layers `q_proj`, `k_proj`, `v_proj` and `o_proj`.

    To extend the context of a trained model, assign a `Rope` with a scaling to `.rope`.

    Args:
        dim: The hidden size of the input and the output.
        heads: The number of query heads.
        kv_heads: The number of key and value heads, which divides `heads`. None is `heads`.
        head_dim: The head size. None is that of `rope`, or dim / heads without one.
        rope: The `Rope` to apply to q and k, or None.
        alibi: False for no ALiBi, True for the standard slopes, or one constant slope for each query head.
        causal: Whether to mask later keys. It is required with a KV cache.
        scale: The factor on q·k. None is head_dim^−0.5.
        window: The sliding window (left, right), inclusive. None is unbounded, for one side or for both.
        softcap: If not None, scores become softcap·tanh(score / softcap).
        dropout: The attention dropout probability in training mode, in [0, 1).
        bias: Whether the four projections have biases.
        device: The device of the parameters.
        dtype: The dtype of the parameters. The slopes are always fp32.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A value is out of range, the sizes are inconsistent, or `alibi` requires gradients.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        rope: Rope | None = None,
        alibi: bool | Tensor | Sequence[float] = False,
        causal: bool = False,
        scale: float | None = None,
        window: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim = validation.validate_integer("dim", dim)
        self.heads = validation.validate_integer("heads", heads)
        self.kv_heads = self.heads if kv_heads is None else validation.validate_integer("kv_heads", kv_heads)
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads ({heads}), got {kv_heads}")
        if rope is not None and not isinstance(rope, Rope):
            raise TypeError(f"rope must be a flashpos.Rope or None, got {type(rope).__name__}")
        if head_dim is None:
            if rope is None and dim % heads:
                raise ValueError(f"heads must divide dim ({dim}) unless head_dim is given, got {heads}")
            head_dim = dim // heads if rope is None else rope.head_dim
        self.head_dim = validation.validate_integer("head_dim", head_dim)
        if rope is not None and rope.head_dim != head_dim:
            raise ValueError(f"rope must have a head size of head_dim ({head_dim}), got {rope.head_dim}")
        self.rope = rope
        self.causal = validation.validate_bool("causal", causal)
        self.scale, self.window, self.softcap = scale, window, softcap
        self.dropout = validate_dropout(dropout)
        self._slope_values = _parse_slopes(alibi, self.heads)
        self._slopes: Tensor | None = None
        validation.validate_bool("bias", bias)

        def create_projection(in_features: int, out_features: int) -> torch.nn.Linear:
            return torch.nn.Linear(in_features, out_features, bias=bias, device=device, dtype=dtype)

        self.q_proj = create_projection(self.dim, self.heads * self.head_dim)
        self.k_proj = create_projection(self.dim, self.kv_heads * self.head_dim)
        self.v_proj = create_projection(self.dim, self.kv_heads * self.head_dim)
        self.o_proj = create_projection(self.heads * self.head_dim, self.dim)
        # A compiled call cannot cache a tensor that it creates, so the slopes move to the weights' device beforehand.
        self._move_slopes_to_weights()
        self.register_load_state_dict_post_hook(Attention._move_slopes_to_weights)

    @property
    def alibi_slopes(self) -> Tensor | None:
        """The slopes as fp32 [heads] on the weights' device, or None without ALiBi."""
        return self._get_slopes(self.q_proj.weight.device)

    def _get_slopes(self, device: torch.device) -> Tensor | None:
        """Return the slopes on `device`. The tensor is cached, except under torch.compile."""
        if self._slope_values is None or (self._slopes is not None and self._slopes.device == device):
            return self._slopes
        if torch.compiler.is_compiling():
            return torch.tensor(self._slope_values, dtype=torch.float32, device=device)
        # Autograd cannot save an inference tensor for backward.
        with torch.inference_mode(False):
            self._slopes = torch.tensor(self._slope_values, dtype=torch.float32, device=device)
        return self._slopes

    def _move_slopes_to_weights(self, *_hook_arguments: object) -> None:
        self._get_slopes(self.q_proj.weight.device)

    def _export_state(self) -> State:
        state = super()._export_state()
        state["alibi_slope_values"] = state.pop("_slope_values")
        state["alibi_slope_tensor"] = state.pop("_slopes")
        return _replace_load_hook(state, Attention._move_slopes_to_weights, None)

    def _import_state(self, state: State) -> None:
        self._slope_values = state.pop("alibi_slope_values")
        self._slopes = state.pop("alibi_slope_tensor")
        super()._import_state(_replace_load_hook(state, None, Attention._move_slopes_to_weights))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._move_slopes_to_weights()
        return self

    @overload
    def forward(
        self, x: Tensor, *, cache: KVCache | None = ..., return_lse: Literal[False] = ..., **options: object
    ) -> Tensor: ...
    @overload
    def forward(
        self, x: Tensor, *, cache: KVCache | None = ..., return_lse: Literal[True], **options: object
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def forward(
        self, x: Tensor, *, cache: KVCache | None = ..., return_lse: bool, **options: object
    ) -> Tensor | tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, *, cache: KVCache | None = None, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
        """Project `x` to q, k and v, compute attention, and apply the output projection.

        Args:
            x: fp16, bf16 or fp32 [batch, seq, dim].
            cache: A `KVCache` to append the keys and values to, and to attend over. It is for inference, and requires
                causal attention without dropout.
            **options: Keyword arguments of `flashpos.attention`, or with `cache` of `flashpos.cached_attention`, such
                as `positions`, `key_mask` and `return_lse`. They override the module's settings for this call.

        Returns:
            The output [batch, seq, dim]. With `return_lse=True`, (output, lse), with an fp32 LSE [batch, heads, seq].

        Raises:
            TypeError: `x` or an option has the wrong type or dtype, or an option is unknown.
            ValueError: A shape or an option is invalid, or `cache` is combined with dropout or with causal=False.
        """
        _validate_hidden_states(x, self.dim)
        q = self.q_proj(x).unflatten(-1, (-1, self.head_dim))
        k = self.k_proj(x).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        options = {
            "causal": self.causal,
            "rope": self.rope,
            "alibi_slopes": self._get_slopes(q.device),
            "scale": self.scale,
            "window": self.window,
            "softcap": self.softcap,
            **options,
        }
        dropout = options.pop("dropout", self.dropout if self.training else 0.0)
        if cache is None:
            result = attention(q, k, v, dropout=dropout, **options)
        elif dropout:
            raise ValueError(f"cache is for inference and takes no dropout, got dropout={dropout}: call eval()")
        elif options.pop("causal"):
            result = cached_attention(q, k, v, cache, **options)
        else:
            raise ValueError(
                "cache needs causal=True, since cached tokens cannot attend to later ones, got causal=False"
            )
        if isinstance(result, tuple):
            out, lse = result
            return self.o_proj(out.flatten(2)), lse
        return self.o_proj(result.flatten(2))

    def extra_repr(self) -> str:
        return (
            f"{self.dim}, {self.heads}, kv_heads={self.kv_heads}, head_dim={self.head_dim}, rope={self.rope}, "
            f"alibi={self._slope_values is not None}, causal={self.causal}"
        )
