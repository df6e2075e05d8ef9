"""Appending a [batch, tokens] step to a KV cache: QK RMS norm, RoPE, the KV write and the key norms.

- `append_kernel` takes any number of tokens, and also prepares the attention that follows: its `SeqlenInfo` records and
  its ALiBi key ranges. The attention launch or `commit_kernel` then advances the lengths.
- `token_append_kernel` takes one token for each sequence when no attention follows, and advances the lengths itself.

The programs of one launch run concurrently, so none reads what another writes. All programs of `append_kernel` read
the old lengths, and a key range depends only on keys and key-norm blocks that were complete before the step.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flashpos_kernels.attention.common.alibi_pruning import allocate_key_ranges
from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.pack_gqa import (
    PackGqaLayout,
    locate_query_tile,
    make_gqa_layout,
    make_gqa_query_tile,
    unpack_gqa_rows,
    write_alibi_key_range,
)
from flashpos_kernels.attention.common.scores import ScoreParams
from flashpos_kernels.attention.common.seqlen_info import (
    BatchInfo,
    SeqlenInfo,
    allocate_seqlen_records,
    commit_length,
    load_seqlen_info,
    replace_lengths,
    store_seqlen_info,
)
from flashpos_kernels.attention.common.tree_mask import compute_tree_depths
from flashpos_kernels.cache.attention_arguments import CacheAttentionArguments
from flashpos_kernels.cache.metadata import (
    AppendRange,
    CacheMetadata,
    commit_append,
    is_append_invalid,
    is_row_duplicated,
    load_append_range,
    locate_slot,
    store_append_status,
)
from flashpos_kernels.cache.qkv_transform import (
    KvLayout,
    KvStorage,
    QkTransform,
    fill_nan_if,
    load_normalized_rows,
    rotate_rows,
    store_rows,
    update_key_norms,
    write_kv_rows,
)
from flashpos_kernels.cache.scatter import QkvViews, make_head_tiling, write_token
from flashpos_kernels.memory.head_tiles import load_rows
from flashpos_kernels.memory.tensor_view import TensorView, get_row_pointers, make_view
from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div

_COMMIT_BLOCK_SIZE = tl.constexpr(256)


class AppendArguments(NamedTuple):
    """A step's new tokens, their transform, and the cache to append them to."""

    new_tokens: QkvViews
    transform: QkTransform
    storage: KvStorage
    metadata: CacheMetadata


@triton.jit
def _get_seqlen_q(metadata: CacheMetadata, batch: BatchInfo, append_range: AppendRange) -> tl.tensor:
    """Return the sequence's number of queries. Without `new_lengths`, it may differ from the number of new keys."""
    return batch.seqlen_q if metadata.new_lengths is None else append_range.num_tokens


@triton.jit
def _extend_seqlen_info(
    metadata: CacheMetadata, batch: BatchInfo, seqlen_info: SeqlenInfo, append_range: AppendRange, failed: tl.tensor
) -> SeqlenInfo:
    """Return `seqlen_info` with the lengths after the append."""
    seqlen_q = _get_seqlen_q(metadata, batch, append_range)
    seqlen_k = append_range.old_length + append_range.num_tokens
    return replace_lengths(batch, seqlen_info, seqlen_q, seqlen_k, failed)


@triton.jit
def _write_seqlen_record(
    metadata: CacheMetadata,
    batch: BatchInfo,
    score_params: ScoreParams,
    records: tl.tensor,
    seq_index: tl.tensor,
    HAS_ATTENTION: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Validate one sequence's append, and write its `SeqlenInfo` record for the launches that follow."""
    append_range = load_append_range(metadata, batch.seqlen_k, seq_index)
    seqlen_info = load_seqlen_info(batch, seq_index, False)
    failed = is_append_invalid(
        metadata,
        batch,
        score_params,
        seqlen_info,
        append_range,
        _get_seqlen_q(metadata, batch, append_range) if HAS_ATTENTION else None,
        CONFIG.page_size,
    )
    extended_info = _extend_seqlen_info(metadata, batch, seqlen_info, append_range, failed)
    store_seqlen_info(records, seq_index, extended_info, None)
    store_append_status(metadata, append_range, failed, seq_index >= 0)


@triton.jit
def _append_kv_block(
    args: AppendArguments,
    batch: BatchInfo,
    gqa_layout: PackGqaLayout,
    work_index: tl.tensor,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Append one KV head's new tokens within one key-norm block. `work_index` flattens (block, sequence, KV head)."""
    new_tokens, transform = args.new_tokens, args.transform
    kv_head = work_index % gqa_layout.num_kv_heads
    seq_index = work_index // gqa_layout.num_kv_heads % batch.num_sequences
    append_range = load_append_range(args.metadata, batch.seqlen_k, seq_index)
    old_length = append_range.old_length
    first_block = old_length // LAYOUT.norm_block_size
    block_offset = work_index // gqa_layout.num_kv_heads // batch.num_sequences
    block_start = (first_block + block_offset) * LAYOUT.norm_block_size
    token = block_start + tl.arange(0, LAYOUT.norm_block_size) - old_length
    mask = (token >= 0) & (token < append_range.num_tokens)
    seqlen_info = load_seqlen_info(batch, seq_index, False)
    position = old_length + compute_tree_depths(batch, seqlen_info, token, mask)

    v_pointers = get_row_pointers(new_tokens.v, seq_index, token, kv_head)
    v = load_normalized_rows(new_tokens.v, v_pointers, mask, None, None, LAYOUT.v)
    k_pointers = get_row_pointers(new_tokens.k, seq_index, token, kv_head)
    k = load_normalized_rows(new_tokens.k, k_pointers, mask, transform.k_norm, transform.norm_eps, LAYOUT.qk)
    k = rotate_rows(k, transform, seq_index, token, position, mask, LAYOUT.qk)

    page_or_row, slot, store_mask = locate_slot(
        args.metadata.block_table, seq_index, old_length + token, mask, CONFIG.page_size
    )
    key_norms = write_kv_rows(args.storage, (page_or_row, slot, kv_head), store_mask, k, v, LAYOUT)
    if args.storage.key_norms is not None:
        is_written = tl.sum(store_mask.to(tl.int32)) > 0
        page_or_row, slot, is_written = locate_slot(
            args.metadata.block_table, seq_index, block_start, is_written, CONFIG.page_size
        )
        block_norm = tl.max(key_norms)
        is_new_block = block_start >= old_length
        update_key_norms(args.storage, (page_or_row, slot, kv_head), is_written, block_norm, is_new_block, LAYOUT)


@triton.jit
def _prepare_query_tile(
    args: AppendArguments,
    inputs: AttentionInputs,
    batch: BatchInfo,
    score_params: ScoreParams,
    gqa_layout: PackGqaLayout,
    q_out: TensorView,
    key_ranges: tl.tensor,
    work_tile: tl.tensor,
    HAS_ATTENTION: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Write one decode work tile's transformed q to `q_out`, and its ALiBi key range to `key_ranges`, if not None."""
    seq_index, first_row = locate_query_tile(gqa_layout, work_tile // gqa_layout.num_kv_heads, CONFIG)
    token, head = unpack_gqa_rows(gqa_layout, work_tile, first_row + tl.arange(0, CONFIG.block_m))
    append_range = load_append_range(args.metadata, batch.seqlen_k, seq_index)
    seqlen_info = load_seqlen_info(batch, seq_index, False)
    if q_out is not None:
        transform = args.transform
        mask = token < batch.seqlen_q
        q_pointers = get_row_pointers(args.new_tokens.q, seq_index, token, head)
        query_position = append_range.old_length + compute_tree_depths(batch, seqlen_info, token, mask)
        q = load_normalized_rows(args.new_tokens.q, q_pointers, mask, transform.q_norm, transform.norm_eps, LAYOUT.qk)
        q = rotate_rows(q, transform, seq_index, token, query_position, mask, LAYOUT.qk)
        # Attention reads `failed` from the sequence's record. Without attention, q is the only output that can show it.
        if not HAS_ATTENTION:
            failed = is_append_invalid(
                args.metadata, batch, score_params, seqlen_info, append_range, None, CONFIG.page_size
            )
            q = fill_nan_if(q, failed)
        store_rows(q_out, get_row_pointers(q_out, seq_index, token, head), mask, q, LAYOUT.qk)
        tl.debug_barrier()  # `inputs.q`, which is loaded below, is `q_out`.
    if key_ranges is not None:
        extended_info = _extend_seqlen_info(args.metadata, batch, seqlen_info, append_range, append_range.failed)
        q_tile = load_rows(inputs.q, seq_index, token, head, token < extended_info.seqlen_q, CONFIG.qk)
        queries = make_gqa_query_tile(
            q_tile, gqa_layout, batch, score_params, extended_info, work_tile, first_row, CONFIG
        )
        write_alibi_key_range(
            queries,
            inputs,
            gqa_layout,
            batch,
            score_params,
            extended_info,
            work_tile,
            append_range.old_length,
            key_ranges,
            CONFIG,
        )


@triton.jit
def append_kernel(
    args: AppendArguments,
    inputs: AttentionInputs,
    batch: BatchInfo,
    score_params: ScoreParams,
    gqa_layout: PackGqaLayout,
    q_out: TensorView,
    key_ranges: tl.tensor,
    records: tl.tensor,
    num_query_programs: tl.tensor,
    HAS_ATTENTION: tl.constexpr,
    LAYOUT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """Run three ranges of programs: one program for each query work tile, each sequence, and each KV block.

    `inputs` is None if `key_ranges` is.
    """
    args = args  # See "Nested tuples" in tensor_view.py.
    if key_ranges is not None:
        inputs = inputs
    program = tl.program_id(0)
    if program < num_query_programs:
        if q_out is not None or key_ranges is not None:
            _prepare_query_tile(
                args, inputs, batch, score_params, gqa_layout, q_out, key_ranges, program, HAS_ATTENTION, LAYOUT, CONFIG
            )
    elif program < num_query_programs + batch.num_sequences:
        seq_index = program - num_query_programs
        _write_seqlen_record(args.metadata, batch, score_params, records, seq_index, HAS_ATTENTION, CONFIG)
    elif args.new_tokens.k is not None:
        work_index = program - num_query_programs - batch.num_sequences
        _append_kv_block(args, batch, gqa_layout, work_index, LAYOUT, CONFIG)


def plan_append(
    plan: Plan,
    append_args: AppendArguments,
    problem: AttentionProblem,
    q_out: TensorView | None,
    layout: KvLayout,
    *,
    has_attention: bool,
    computes_key_ranges: bool,
) -> tuple[BatchInfo, Buffer | None]:
    """Add `append_kernel` to `plan`.

    Return the batch with its records, and each decode work tile's ALiBi key range if `computes_key_ranges`.
    """
    inputs, batch, score_params, config = problem
    gqa_layout = make_gqa_layout(inputs.q.base, inputs.k.base.shape[2], config.block_m)
    num_work_tiles = gqa_layout.num_tiles * gqa_layout.num_kv_heads
    key_ranges = allocate_key_ranges(plan, num_work_tiles) if computes_key_ranges else None
    records = allocate_seqlen_records(plan, batch)

    num_query_programs = num_work_tiles if q_out or key_ranges else 0
    num_tokens, block_size = append_args.metadata.max_new_tokens, layout.norm_block_size
    # The first new token may lie at any offset in its key-norm block.
    max_blocks = ceil_div(num_tokens + block_size - 1, block_size) if num_tokens else 0
    num_programs = num_query_programs + batch.num_sequences * (1 + max_blocks * gqa_layout.num_kv_heads)
    plan.launch(
        append_kernel,
        num_programs,
        append_args,
        inputs if key_ranges else None,
        batch,
        score_params,
        gqa_layout,
        q_out,
        key_ranges,
        records,
        UnspecializedInt(num_query_programs),
        has_attention,
        layout,
        config,
    )
    return batch._replace(records=records), key_ranges


@triton.jit
def commit_kernel(batch: BatchInfo, cache_lengths: tl.tensor) -> None:
    """Copy each valid sequence's new length from its record to `cache_lengths`."""
    seq_index = tl.program_id(0) * _COMMIT_BLOCK_SIZE + tl.arange(0, _COMMIT_BLOCK_SIZE)
    commit_length(batch, cache_lengths, seq_index, seq_index < batch.num_sequences)


def plan_commit(plan: Plan, batch: BatchInfo, cache_lengths: Buffer) -> None:
    """Add `commit_kernel` to `plan`, for a step in which no attention launch advances the lengths."""
    plan.launch(commit_kernel, ceil_div(batch.num_sequences, _COMMIT_BLOCK_SIZE.value), batch, cache_lengths)


@triton.jit
def token_append_kernel(
    args: AppendArguments,
    q_out: TensorView,
    capacity: tl.tensor,
    HEAD_TILING: tl.constexpr,
    LAYOUT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Append one token to each sequence. One program handles a whole sequence, so it also commits the length."""
    args = args  # See "Nested tuples" in tensor_view.py.
    seq_index = tl.program_id(0)
    append_range = load_append_range(args.metadata, capacity, seq_index)
    has_token = append_range.num_tokens > 0
    is_duplicated = is_row_duplicated(args.metadata.sequences, tl.num_programs(0), append_range.cache_row)
    page_or_row, slot, store_mask = locate_slot(
        args.metadata.block_table,
        append_range.cache_row,
        append_range.old_length,
        has_token & ~is_duplicated,
        PAGE_SIZE,
    )
    failed = append_range.failed | (has_token & ~store_mask)
    is_new_block = slot % LAYOUT.norm_block_size == 0
    write_token(
        args.new_tokens,
        q_out,
        args.transform,
        args.storage,
        (seq_index, seq_index * 0, append_range.old_length),
        (page_or_row, slot),
        store_mask,
        is_new_block,
        failed,
        HEAD_TILING,
        LAYOUT,
    )
    tl.debug_barrier()  # Every thread must load the old length before it is overwritten.
    commit_append(args.metadata, append_range, failed, seq_index >= 0)


def plan_token_append(
    plan: Plan, append_args: AppendArguments, attention_args: CacheAttentionArguments, q_out: Buffer, layout: KvLayout
) -> None:
    """Add `token_append_kernel` to `plan`. `q_out` has no heads if the caller passed no q."""
    q = q_out if q_out.shape[2] else None
    plan.launch(
        token_append_kernel,
        attention_args.batch.num_sequences,
        append_args,
        q and make_view(q),
        attention_args.batch.seqlen_k,
        make_head_tiling(q, append_args.storage.k.view.base),
        layout,
        attention_args.page_size,
    )
