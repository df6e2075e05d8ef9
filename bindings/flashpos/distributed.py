"""Tensor parallelism for ALiBi slopes, and context parallelism by all-to-all (Ulysses), on `torch.distributed`."""

from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

import torch
import torch.distributed as dist
from torch import Tensor

from flashpos.core import attention_options, validation
from flashpos.core.attention_options import ScoreOptions, Window
from flashpos.functional.attention import attention
from flashpos.functional.rope import apply_rope
from flashpos.schemes import alibi
from flashpos.schemes.positions import (
    Positions,
    is_mrope,
    parse_positions,
    validate_length_independent,
    validate_table_range,
)
from flashpos.schemes.rope import Rope, RopeTables

# Evaluated lazily, since a PyTorch build without distributed support has no `ProcessGroup`.
type _Group = dist.ProcessGroup | None


class _ContextParallelOptions(ScoreOptions, total=False):
    group: _Group
    slice_lengths: Sequence[int] | None
    causal: bool
    rope: Rope | RopeTables | None
    positions: Positions


def _count_heads_per_rank(name: str, heads: int, world_size: int) -> int:
    if heads % world_size:
        raise ValueError(f"{name} must be divisible by the world size, {world_size}, got {heads}")
    return heads // world_size


def tensor_parallel_slopes(
    num_heads: int,
    *,
    group: _Group = None,
    rank: int | None = None,
    world_size: int | None = None,
    max_bias: float = 8.0,
    device: torch.device | str | None = None,
) -> Tensor:
    """Return this rank's contiguous shard of the standard ALiBi slopes, for tensor parallelism.

    Args:
        num_heads: The number of query heads of the whole model.
        group: The process group that provides the defaults of `rank` and `world_size`. None is the default group.
        rank: This process's rank.
        world_size: The number of ranks.
        max_bias: As in `flashpos.alibi_slopes`: the smallest slope is 2 ** -max_bias.
        device: The result's device.

    Returns:
        fp32 [num_heads / world_size].

    Raises:
        TypeError: `num_heads`, `rank` or `world_size` is not an integer.
        ValueError: `num_heads` is not divisible by `world_size`, or `rank` is outside [0, world_size).
    """
    if world_size is None:
        world_size = dist.get_world_size(group)
    else:
        world_size = validation.validate_integer("world_size", world_size)
    rank = dist.get_rank(group) if rank is None else validation.validate_integer("rank", rank, minimum=0)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be 0 to {world_size - 1}, got {rank}")
    slopes = alibi.alibi_slopes(num_heads, max_bias=max_bias, device=device)
    heads_per_rank = _count_heads_per_rank("num_heads", num_heads, world_size)
    return slopes[rank * heads_per_rank : (rank + 1) * heads_per_rank].clone()


def deal_heads(alibi_slopes: Tensor, kv_heads: int, world_size: int) -> Tensor:
    """Assign KV heads to ranks so that their work is balanced under ALiBi tile pruning.

    A head's unpruned key range is proportional to 1 / slope. The KV heads are sorted by that cost, and assigned
    round-robin with every second round reversed. Nothing is read back from the device.

    Args:
        alibi_slopes: fp32 [heads] or [batch, heads], the slopes of all query heads.
        kv_heads: The number of KV heads, which divides heads.
        world_size: The number of ranks.

    Returns:
        The KV head indices of each rank, int64 [world_size, kv_heads / world_size], on the slopes' device.

    Raises:
        ValueError: `kv_heads` is not divisible by `world_size`.
    """
    heads_per_rank = _count_heads_per_rank("kv_heads", kv_heads, world_size)
    slopes = torch.atleast_2d(alibi_slopes.detach()).unflatten(1, (kv_heads, -1))
    cost_per_kv_head = slopes.clamp(min=2**-32).reciprocal().sum((0, 2))
    rounds = cost_per_kv_head.argsort(descending=True, stable=True).view(heads_per_rank, world_size)
    rounds[1::2] = rounds[1::2].flip(1)
    return rounds.T


class _AllToAll(torch.autograd.Function):
    """A differentiable all-to-all along the first axis. Its backward swaps the send and receive sizes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, send_sizes: list[int], receive_sizes: list[int], group: _Group) -> Tensor:
        ctx.backward_arguments = receive_sizes, send_sizes, group
        received = x.new_empty(sum(receive_sizes), *x.shape[1:])
        dist.all_to_all_single(received, x.contiguous(), receive_sizes, send_sizes, group)
        return received

    @staticmethod
    def backward(ctx: Any, *d_received: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(*d_received, *ctx.backward_arguments), None, None, None


def _gather_slice_lengths(
    call_signature: dict[str, object], token_count: int, local_error: Exception | None, group: _Group
) -> list[int]:
    """Return each rank's token count.

    If any rank has a `local_error` or a different `call_signature`, raise on all ranks, so that none is left blocked in
    a collective.
    """
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, (call_signature, token_count, local_error and str(local_error)), group)
    if local_error:
        raise local_error
    signatures, token_counts, error_messages = zip(*reports, strict=True)
    for rank, message in enumerate(error_messages):
        if message:
            raise ValueError(f"on rank {rank}, {message}")
    for rank, signature in enumerate(signatures):
        if signature != signatures[0]:
            raise ValueError(
                "all ranks must agree on everything except the token count: "
                f"rank 0 has {signatures[0]}, rank {rank} has {signature}"
            )
    return list(token_counts)


@overload
def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Unpack[_ContextParallelOptions]
) -> Tensor: ...
@overload
def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Unpack[_ContextParallelOptions]
) -> tuple[Tensor, Tensor]: ...
@overload
def context_parallel_attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: Unpack[_ContextParallelOptions]
) -> Tensor | tuple[Tensor, Tensor]: ...
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: _Group = None,
    slice_lengths: Sequence[int] | None = None,
    causal: bool = False,
    scale: float | None = None,
    rope: Rope | RopeTables | None = None,
    positions: Positions = None,
    alibi_slopes: Tensor | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    skip_tiles: bool = True,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `flashpos.attention` over a sequence that is sharded in consecutive slices across the ranks of `group`.

    An all-to-all gives each rank the whole sequence for a subset of the heads, and a second one returns the slices.
    Every rank must make the call. It is differentiable. A rank gets the gradients of `alibi_slopes` and `sinks` only
    for the heads assigned to it, so sum those over the ranks.

    Args:
        q: This rank's slice, [batch, tokens, heads, head_dim] in fp16, bf16 or fp32. tokens may differ between ranks.
        k: This rank's slice, [batch, tokens, kv_heads, head_dim]. kv_heads is divisible by the world size.
        v: This rank's slice, [batch, tokens, kv_heads, value_dim].
        group: The process group. None is the default group.
        slice_lengths: Every rank's token count. Without it the ranks first exchange their shapes, which synchronizes
            with the device. With it each rank validates only its own arguments.
        causal: If True, apply a causal mask over the whole sequence.
        scale: The softmax scale. The default is head_dim ** -0.5.
        rope: A `Rope` or `RopeTables` that rotates q and k first.
        positions: For `rope`: an integer tensor for this rank's slice, or an int offset of the whole sequence.
        alibi_slopes: fp32 [heads] or [batch, heads], for all heads.
        window: A sliding window (left, right), inclusive. None on a side is unbounded.
        softcap: If given, a score becomes softcap * tanh(score / softcap).
        sinks: Float [heads], the attention sink logits of all heads.
        key_mask: bool [batch, tokens] for this rank's slice, True to attend.
        skip_tiles: If True, prune the key tiles that ALiBi makes negligible.
        return_lse: If True, also return the log-sum-exp.

    Returns:
        This rank's slice of the output, [batch, tokens, heads, value_dim] in q's dtype, or with `return_lse`
        (output, LSE), where the LSE is fp32 [batch, heads, tokens].

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape or option is invalid. Without `slice_lengths`, also if another rank's arguments are invalid
            or differ from this rank's in more than the token count.
    """
    rank, world_size = dist.get_rank(group), dist.get_world_size(group)
    call_signature: dict[str, object] = {}
    local_error, token_count = None, 0
    try:
        q_shape, k_shape, v_shape = attention_options.validate_qkv(q, k, v)
        (batch, token_count, heads, head_dim), kv_heads = q_shape, k_shape[2]
        if k_shape[1] != token_count:
            raise ValueError(f"k must have q's {token_count} tokens, got {k_shape[1]}")
        kv_heads_per_rank = _count_heads_per_rank("k's number of heads", kv_heads, world_size)
        attention_options.validate_slopes_and_sinks(alibi_slopes, sinks, batch, heads, q.device)
        attention_options.build_attention_settings(causal, scale, window, softcap, skip_tiles)
        if key_mask is not None:
            validation.validate_tensor("key_mask", key_mask, (torch.bool,), q.device)
            validation.validate_shape("key_mask", key_mask, "[batch, this rank's tokens]", (batch, token_count))
        if rope is None and positions is not None:
            raise ValueError("positions needs rope, got rope=None")
        _, offset = parse_positions(positions, batch, token_count, q.device, is_mrope(rope))
        if rope is not None and offset != 0:
            validate_length_independent(rope, "an offset of positions")
        call_signature = {
            "batch": batch,
            "heads": heads,
            "kv_heads": kv_heads,
            "head_dim": head_dim,
            "value_dim": v_shape[3],
            "dtype": str(q.dtype),
            "key_mask": key_mask is not None,
            "alibi_slopes": alibi_slopes is not None,
            "return_lse": bool(return_lse),
        }
    except (ValueError, TypeError) as error:
        if slice_lengths is not None:
            raise
        local_error = error
    if slice_lengths is None:
        lengths = _gather_slice_lengths(call_signature, token_count, local_error, group)
    else:
        lengths = list(slice_lengths)
    if len(lengths) != world_size or lengths[rank] != token_count:
        raise ValueError(
            f"slice_lengths must have {world_size} entries, with q's {token_count} tokens for rank {rank}, "
            f"got {lengths}"
        )

    if rope is not None:
        if not isinstance(positions, Tensor):
            end_position = offset + sum(lengths)
            if isinstance(rope, Rope):
                rope = rope.at_length(max(end_position, 0))
            elif isinstance(rope, RopeTables):
                # Validate the whole sequence, not this slice, so that all ranks raise together.
                validate_table_range(rope.cos, offset, end_position)
            positions = offset + sum(lengths[:rank])
        q, k = apply_rope(q, k, rope, positions)

    # Both assignments are [world_size, heads of one rank]. A GQA group stays with its KV head.
    if alibi_slopes is None:
        kv_head_assignment = torch.arange(kv_heads, device=q.device).view(world_size, kv_heads_per_rank)
    else:
        kv_head_assignment = deal_heads(alibi_slopes, kv_heads, world_size)
    group_size = heads // kv_heads
    group_offsets = torch.arange(group_size, device=q.device)
    head_assignment = (kv_head_assignment[..., None] * group_size + group_offsets).flatten(1)
    local_sizes = [token_count] * world_size

    def gather_sequence(x: Tensor) -> Tensor:
        """Exchange [batch, local tokens, world_size, ...] for [batch, all tokens, ...]."""
        by_destination = x.movedim((2, 1), (0, 1)).flatten(0, 1)
        return _AllToAll.apply(by_destination, local_sizes, lengths, group).transpose(0, 1)

    def gather_heads(x: Tensor) -> Tensor:
        """Exchange [batch, all tokens, local heads, ...] for [batch, local tokens, all heads, ...]."""
        received = _AllToAll.apply(x.transpose(0, 1), lengths, local_sizes, group)
        in_assignment_order = received.unflatten(0, (world_size, token_count)).movedim((0, 1), (2, 1)).flatten(2, 3)
        return in_assignment_order[:, :, head_assignment.flatten().argsort()]

    # q, k and v share one all-to-all, and are then views of its result.
    qkv_by_rank = q[:, :, head_assignment], k[:, :, kv_head_assignment], v[:, :, kv_head_assignment]
    fused_qkv = gather_sequence(torch.cat([x.flatten(3) for x in qkv_by_rank], 3))
    flat_qkv = fused_qkv.split([x.shape[3] * x.shape[4] for x in qkv_by_rank], 2)
    q, k, v = (flat.unflatten(2, x.shape[3:]) for flat, x in zip(flat_qkv, qkv_by_rank, strict=True))
    if key_mask is not None:
        key_mask = gather_sequence(key_mask[:, :, None].expand(-1, -1, world_size).byte()).bool()
    local_heads = head_assignment[rank]
    out, lse = attention(
        q,
        k,
        v,
        causal=causal,
        scale=scale,
        alibi_slopes=None if alibi_slopes is None else alibi_slopes[..., local_heads],
        window=window,
        softcap=softcap,
        sinks=None if sinks is None else sinks[local_heads],
        key_mask=key_mask,
        skip_tiles=skip_tiles,
        return_lse=True,
    )
    out = gather_heads(out)
    if not return_lse:
        return out
    return out, gather_heads(lse.transpose(1, 2)).transpose(1, 2)
