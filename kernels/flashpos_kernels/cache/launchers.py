"""The launch plan of one step on a KV cache: append the new tokens, attend to the cache, and commit the new lengths.

| Step | Launches | Module |
|---|---|---|
| one token for each sequence | one, and another for ALiBi tile pruning | `fused_decode` |
| the same, without attention | one | `append` |
| any other [batch, tokens] | append, attention, commit | `append` |
| any other packed tokens | slot assignment, scatter, mixed prefill and decode | `varlen` |

The fields of `StepTensors`, `CacheTensors` and `StepSettings` are the schema of `torch.ops.flashpos.cache_step`.
"""

from dataclasses import replace
from typing import NamedTuple

from flashpos_kernels.attention.common.config import AttentionSettings
from flashpos_kernels.attention.common.seqlen_info import attach_tree_parents, make_batch_info
from flashpos_kernels.attention.dispatch import KernelKind, select_kernel, select_tile_config
from flashpos_kernels.attention.launchers import allocate_attention_outputs, plan_selected_kernel
from flashpos_kernels.cache.append import AppendArguments, plan_append, plan_commit, plan_token_append
from flashpos_kernels.cache.attention_arguments import CacheAttentionArguments
from flashpos_kernels.cache.fused_decode import can_fuse_decode, plan_fused_decode
from flashpos_kernels.cache.metadata import KEY_NORM_BLOCK, CacheMetadata, make_int_vector
from flashpos_kernels.cache.qkv_transform import (
    KvLayout,
    KvStorage,
    make_kv_layout,
    make_qk_transform,
    make_tensor_storage,
)
from flashpos_kernels.cache.scatter import QkvViews
from flashpos_kernels.cache.varlen import plan_varlen_step
from flashpos_kernels.memory.tensor_view import make_lse_view, make_per_slot_view, make_view
from flashpos_kernels.memory.tile_loader import make_block_table
from flashpos_kernels.position.rotation import Rotation
from flashpos_kernels.runtime.plan import Buffer, Plan, Written
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt


class StepTensors[T](NamedTuple):
    """The caller's inputs. q, k and v are [batch, tokens, heads, dim], or packed as [tokens, heads, dim].

    Packed tokens belong to the cache rows in `sequences`, or to all rows in order. Without `new_lengths`, each sequence
    has one.
    """

    q: T
    k: T | None
    v: T | None
    block_table: T | None = None
    cos: T | None = None
    sin: T | None = None
    alibi_slopes: T | None = None
    sinks: T | None = None
    key_mask: T | None = None
    new_lengths: T | None = None
    q_norm: T | None = None
    k_norm: T | None = None
    sequences: T | None = None
    positions: T | None = None
    parents: T | None = None


class CacheTensors[T](NamedTuple):
    """The cache's state. Keys and values are [batch, slots, heads, dim], or [pages, page_size, heads, dim] if paged.

    The scales and `key_norms` lack the last axis, and `key_norms` has one entry for every KEY_NORM_BLOCK slots.
    """

    keys: Written[T]
    values: Written[T]
    lengths: Written[T]
    failed: Written[T] | None = None
    key_norms: Written[T] | None = None
    norm_floor: T | None = None  # See `KvStorage`.
    key_scales: Written[T] | None = None
    value_scales: Written[T] | None = None
    arrival_counters: Written[T] | None = None  # See `fused_decode`.
    shared_lengths: T | None = None  # See `CacheMetadata`.
    trees: Written[T] | None = None  # `CacheMetadata.tree_ranges`


class StepSettings(NamedTuple):
    """The scalar arguments of a step."""

    attention: AttentionSettings
    max_length: int | None = None  # None for as many slots as the tensors hold.
    attends: bool = True  # If False, the step only appends, and returns q after RMS norm and RoPE.
    return_lse: bool = False
    norm_eps: float = 0.0
    key_scale: float | None = None
    value_scale: float | None = None
    commits: bool = True  # Whether the step advances the lengths.


StepOutputs = tuple[Buffer | None, Buffer | None]  # The output and the LSE.


def get_capacity(tensors: StepTensors, cache: CacheTensors, settings: StepSettings) -> int:
    """Return the maximum number of tokens that one sequence can hold."""
    if settings.max_length is not None:
        return settings.max_length
    pages_per_sequence = 1 if tensors.block_table is None else tensors.block_table.shape[1]
    return cache.keys.shape[1] * pages_per_sequence


def make_kv_storage(cache: CacheTensors[Buffer], key_scale: float | None, value_scale: float | None) -> KvStorage:
    """Return the cache's keys, values and key norms as kernel arguments."""
    return KvStorage(
        k=make_tensor_storage(cache.keys, cache.key_scales, key_scale),
        v=make_tensor_storage(cache.values, cache.value_scales, value_scale),
        key_norms=cache.key_norms and make_per_slot_view(cache.key_norms),
        norm_floor=cache.norm_floor,
    )


def make_cache_metadata(
    cache: CacheTensors[Buffer],
    block_table: Buffer | None,
    sequences: Buffer | None,
    new_lengths: Buffer | None,
    max_new_tokens: int,
) -> CacheMetadata:
    """Return the cache's per-sequence state as kernel arguments."""
    return CacheMetadata(
        block_table=make_block_table(block_table, cache.keys),
        lengths=cache.lengths,
        shared_lengths=cache.shared_lengths,
        failed=cache.failed,
        tree_ranges=cache.trees,
        num_rows=UnspecializedInt(cache.lengths.shape[0]),
        sequences=make_int_vector(sequences),
        new_lengths=make_int_vector(new_lengths),
        max_new_tokens=UnspecializedInt(max_new_tokens),
    )


def _insert_token_axis(x: Buffer, axis: int = 1) -> Buffer:
    """Return a view of `x` with a new axis of size 1 at index `axis`."""
    shape = (*x.shape[:axis], 1, *x.shape[axis:])
    strides = (*x.strides[:axis], 0, *x.strides[axis:])
    return replace(x, shape=shape, strides=strides)


def _unpack_single_tokens(tensors: StepTensors[Buffer]) -> StepTensors[Buffer]:
    """Return packed inputs with one token for each sequence as views of shape [batch, 1, ...]."""
    positions = tensors.positions
    if positions:
        # Drop the batch axis of size 1, if there is one. 3-D positions have M-RoPE's axis in front of it.
        kept_axes = (0, 2) if len(positions.shape) == 3 else (-1,)
        shape = tuple(positions.shape[axis] for axis in kept_axes)
        strides = tuple(positions.strides[axis] for axis in kept_axes)
        positions = _insert_token_axis(replace(positions, shape=shape, strides=strides), len(kept_axes))
    k, v = (x and _insert_token_axis(x) for x in (tensors.k, tensors.v))
    return tensors._replace(q=_insert_token_axis(tensors.q), k=k, v=v, positions=positions)


def _make_step_arguments(
    plan: Plan,
    tensors: StepTensors[Buffer],
    cache: CacheTensors[Buffer],
    settings: StepSettings,
    rotation: Rotation | None,
) -> tuple[AppendArguments, CacheAttentionArguments]:
    """Return the arguments of the append, and those of attention with the caller's untransformed q."""
    q, k, v = tensors.q, tensors.k, tensors.v
    storage = make_kv_storage(cache, settings.key_scale, settings.value_scale)
    if not tensors.parents:
        cache = cache._replace(trees=None)
    max_new_tokens = k.shape[-3] if k else 0
    metadata = make_cache_metadata(cache, tensors.block_table, tensors.sequences, tensors.new_lengths, max_new_tokens)
    cos_sin_tables, norm_weights = (tensors.cos, tensors.sin), (tensors.q_norm, tensors.k_norm)
    transform = make_qk_transform(plan, rotation, cos_sin_tables, tensors.positions, norm_weights, settings.norm_eps)

    num_padding_sequences = 1 if len(q.shape) == 3 else 0  # See `mixed_batch`.
    num_sequences = (tensors.sequences or cache.lengths).shape[0] + num_padding_sequences
    batch = make_batch_info(num_sequences, q.shape[-3], get_capacity(tensors, cache, settings), tensors.key_mask)
    batch = attach_tree_parents(batch, tensors.parents)

    new_tokens = QkvViews(make_view(q), k and make_view(k), v and make_view(v))
    attention_args = CacheAttentionArguments(
        q, storage, metadata.block_table, KEY_NORM_BLOCK, batch, settings.attention, tensors.alibi_slopes, tensors.sinks
    )
    return AppendArguments(new_tokens, transform, storage, metadata), attention_args


def _try_plan_single_token_step(
    plan: Plan,
    q: Buffer,
    append_args: AppendArguments,
    attention_args: CacheAttentionArguments,
    layout: KvLayout,
    arrival_counters: Buffer | None,
    settings: StepSettings,
) -> StepOutputs | None:
    """Plan a step of one token for each sequence. Return None, with `plan` unchanged, if it needs the general path.

    `q` is the caller's tensor, which may be packed, and gives the output its shape.
    """
    is_packed = len(q.shape) == 3
    if not settings.attends:
        q_out = plan.allocate_output(q.shape, q.dtype)
        plan_token_append(plan, append_args, attention_args, _insert_token_axis(q_out) if is_packed else q_out, layout)
        return q_out, None
    if not arrival_counters or attention_args.q.shape[1] != 1:
        return None
    selection = select_kernel(attention_args.get_dispatch_inputs(), plan.target)
    problem = attention_args.build_problem(plan.target, selection.tiles, selection.prunes_tiles)
    if not can_fuse_decode(plan.target, problem):
        return None

    out, lse = allocate_attention_outputs(plan, q, problem.inputs.v.base, settings.return_lse)
    out_view = make_view(_insert_token_axis(out) if is_packed else out)
    lse_view = make_lse_view(lse)
    if is_packed:
        lse_view = lse_view._replace(batch_stride=1)  # A packed LSE is [heads, tokens].
    plan_fused_decode(
        plan, append_args, problem, selection.tiles, layout, out_view, lse_view, arrival_counters, settings.commits
    )
    return out, lse


def _plan_batched_step(
    plan: Plan,
    append_args: AppendArguments,
    attention_args: CacheAttentionArguments,
    q_out: Buffer | None,
    layout: KvLayout,
    settings: StepSettings,
) -> StepOutputs:
    """Plan the general path for [batch, tokens] inputs: append, attention and commit."""
    dispatch_inputs, target = attention_args.get_dispatch_inputs(), plan.target
    selection = select_kernel(dispatch_inputs, target)
    # The append tiles its queries as the decode kernel does, so that it can compute that kernel's key ranges.
    decode_tile_config = select_tile_config(KernelKind.DECODE, dispatch_inputs, target)
    append_problem = attention_args.build_problem(target, decode_tile_config, selection.prunes_tiles)
    batch, key_ranges = plan_append(
        plan,
        append_args,
        append_problem,
        q_out and make_view(q_out),
        layout,
        has_attention=settings.attends,
        computes_key_ranges=settings.attends and selection.prunes_tiles and selection.kernel is KernelKind.DECODE,
    )

    metadata = append_args.metadata
    lengths_to_commit = metadata.lengths if settings.commits and metadata.max_new_tokens else None
    outputs: StepOutputs = q_out, None
    if settings.attends:
        problem = attention_args._replace(batch=batch).build_problem(target, selection.tiles, selection.prunes_tiles)
        outputs = plan_selected_kernel(plan, selection, problem, settings.return_lse, key_ranges, lengths_to_commit)
    is_committed_by_attention = settings.attends and selection.commits_lengths
    if lengths_to_commit and not is_committed_by_attention:
        plan_commit(plan, batch, lengths_to_commit)
    return outputs


def plan_cache_step(
    plan: Plan,
    tensors: StepTensors[Buffer],
    cache: CacheTensors[Buffer],
    settings: StepSettings,
    rotation: Rotation | None,
) -> StepOutputs:
    """Add all launches of one step to `plan`. Return the output, and the LSE if `settings.return_lse`."""
    layout = make_kv_layout(cache.keys, cache.values, rotation, KEY_NORM_BLOCK)
    q, is_packed = tensors.q, len(tensors.q.shape) == 3
    is_single_token_step = False
    if tensors.k and not tensors.parents:
        is_single_token_step = not tensors.new_lengths if is_packed else tensors.k.shape[1] == 1

    outputs = None
    if is_single_token_step:
        batched_tensors = _unpack_single_tokens(tensors) if is_packed else tensors
        append_args, attention_args = _make_step_arguments(plan, batched_tensors, cache, settings, rotation)
        outputs = _try_plan_single_token_step(
            plan, q, append_args, attention_args, layout, cache.arrival_counters, settings
        )
    if outputs is None:
        append_args, attention_args = _make_step_arguments(plan, tensors, cache, settings, rotation)
        q_out = None
        if rotation or tensors.q_norm or not settings.attends:
            allocate = plan.allocate_scratch if settings.attends else plan.allocate_output
            q_out = allocate(q.shape, q.dtype)
            attention_args = attention_args._replace(q=q_out)
        if is_packed:
            outputs = plan_varlen_step(
                plan, append_args, attention_args, q_out, layout, settings.attends, settings.return_lse
            )
        else:
            outputs = _plan_batched_step(plan, append_args, attention_args, q_out, layout, settings)
    out, lse = outputs
    return out, lse if settings.return_lse else None
