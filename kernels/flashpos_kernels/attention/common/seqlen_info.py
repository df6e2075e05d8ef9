"""The offsets, lengths and unmasked key range of each sequence in a batch.

A batch without padding needs only its shape. For a packed (variable-length) or padded batch, a small first launch
validates the lengths on the device and writes one record per sequence, so the attention kernels never read a length
that is out of range. A packed batch ends with one extra padding sequence, which owns the tokens after the last offset.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flashpos_kernels.runtime.plan import Buffer, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, ceil_div

_SCAN_BLOCK_SIZE = tl.constexpr(2048)


class SeqlenInfo(NamedTuple):
    """One sequence. The fields before `seq_index` form its int32 record. Key indices are relative to `offset_k`."""

    offset_q: tl.tensor  # The sequence's first row in Q and the outputs.
    padded_seqlen_q: tl.tensor  # Output rows to write. Rows >= seqlen_q are padding.
    seqlen_q: tl.tensor
    offset_k: tl.tensor  # The sequence's first row in K and V.
    padded_seqlen_k: tl.tensor
    seqlen_k: tl.tensor  # The last query is aligned with key seqlen_k − 1.
    kv_start: tl.tensor  # All unmasked keys lie in [kv_start, kv_end).
    kv_end: tl.tensor
    is_dense: tl.tensor  # 1 if that range has no interior padding.
    failed: tl.tensor  # 1 if a length or a page index was out of range. The sequence then has no keys, and NaN outputs.
    cache_row: tl.tensor  # The row of the KV cache or block table, otherwise seq_index. It indexes the ALiBi slopes.
    kv_batch_index: tl.tensor  # The batch index into K, V, the block table and the key mask. 0 if keys are packed.
    seq_index: tl.tensor
    batch_index: tl.tensor  # The batch index into Q and the outputs. 0 if queries are packed.


_OFFSET_K_FIELD = tl.constexpr(SeqlenInfo._fields.index("offset_k"))
_SEQLEN_K_FIELD = tl.constexpr(SeqlenInfo._fields.index("seqlen_k"))
_FAILED_FIELD = tl.constexpr(SeqlenInfo._fields.index("failed"))
_RECORD_WORDS = tl.constexpr(SeqlenInfo._fields.index("seq_index"))


class BatchInfo(NamedTuple):
    """The shape of a batch, and the optional tensors that describe its sequences."""

    num_sequences: UnspecializedInt
    seqlen_q: UnspecializedInt  # Per sequence, or the total if packed.
    seqlen_k: UnspecializedInt
    records: Buffer | None = None  # One `SeqlenInfo` record per sequence. None if the shape says everything.
    key_mask: Buffer | None = None
    mask_batch_stride: UnspecializedInt | None = None
    mask_key_stride: int | None = None
    mask_length: UnspecializedInt | None = None  # Keys >= mask_length are masked.
    parents: Buffer | None = None  # See `tree_mask`.
    parents_batch_stride: UnspecializedInt | None = None
    parents_token_stride: UnspecializedInt | None = None


@triton.jit
def load_seqlen_info(batch: BatchInfo, seq_index: tl.tensor, PACKED: tl.constexpr) -> SeqlenInfo:
    """Return the `SeqlenInfo` of `seq_index`, a scalar or a vector, from its record or else from the batch's shape."""
    zero = seq_index * 0
    if batch.records is None:
        seqlen_q, seqlen_k = zero + batch.seqlen_q, zero + batch.seqlen_k
        return SeqlenInfo(
            zero,  # offset_q
            seqlen_q,  # padded_seqlen_q
            seqlen_q,
            zero,  # offset_k
            seqlen_k,  # padded_seqlen_k
            seqlen_k,
            zero,  # kv_start
            seqlen_k,  # kv_end
            zero + 1,  # is_dense
            zero,  # failed
            seq_index,  # cache_row
            seq_index,  # kv_batch_index
            seq_index,
            seq_index,  # batch_index
        )
    else:
        record = batch.records + seq_index * _RECORD_WORDS
        return SeqlenInfo(
            tl.load(record) if PACKED else zero,  # offset_q
            tl.load(record + 1),  # padded_seqlen_q
            tl.load(record + 2),  # seqlen_q
            tl.load(record + 3) if PACKED else zero,  # offset_k
            tl.load(record + 4),  # padded_seqlen_k
            tl.load(record + 5),  # seqlen_k
            tl.load(record + 6),  # kv_start
            tl.load(record + 7),  # kv_end
            tl.load(record + 8),  # is_dense
            tl.load(record + 9),  # failed
            tl.load(record + 10) if PACKED else seq_index,  # cache_row
            tl.load(record + 11) if PACKED else seq_index,  # kv_batch_index
            seq_index,
            zero if PACKED else seq_index,  # batch_index
        )


@triton.jit
def make_varlen_seqlen_info(
    seq_index: tl.tensor, offset_q: tl.tensor, padded_seqlen_q: tl.tensor, cache_row: tl.tensor
) -> SeqlenInfo:
    """Return a sequence with packed queries and its keys in `cache_row`. Its lengths are 0 until `replace_lengths`."""
    zero = seq_index * 0
    return SeqlenInfo(
        offset_q,
        padded_seqlen_q,
        zero,  # seqlen_q
        zero,  # offset_k
        zero,  # padded_seqlen_k
        zero,  # seqlen_k
        zero,  # kv_start
        zero,  # kv_end
        zero + 1,  # is_dense
        zero,  # failed
        cache_row,
        cache_row,  # kv_batch_index
        seq_index,
        zero,  # batch_index
    )


@triton.jit
def store_seqlen_info(records: tl.tensor, index: tl.tensor, sequence: SeqlenInfo, mask: tl.tensor) -> None:
    """Store the record of `sequence` to `records[index]`."""
    for field_index in tl.static_range(_RECORD_WORDS):
        tl.store(records + index * _RECORD_WORDS + field_index, sequence[field_index], mask)


@triton.jit
def get_first_tile_index(
    offset: tl.tensor, seq_index: tl.tensor, seqlen: tl.tensor, BLOCK_SIZE: tl.constexpr, PACKED: tl.constexpr
) -> tl.tensor:
    """Return the batch-wide index of a sequence's first tile, from its `offset` if PACKED and otherwise from `seqlen`.

    In a packed batch no tile spans two sequences, and each sequence has at most one empty tile.
    """
    if PACKED:
        return offset // BLOCK_SIZE + seq_index
    else:
        return seq_index * ((seqlen + BLOCK_SIZE - 1) // BLOCK_SIZE)


def count_tiles(batch: BatchInfo, seqlen: int, block_size: int, packed: bool) -> int:
    """Return the number of tiles in the batch, as `get_first_tile_index` numbers them."""
    if packed:
        return seqlen // block_size + batch.num_sequences
    return batch.num_sequences * ceil_div(seqlen, block_size)


@triton.jit
def locate_tile(
    batch: BatchInfo, tile_index: tl.tensor, IS_KEY_TILE: tl.constexpr, BLOCK_SIZE: tl.constexpr, PACKED: tl.constexpr
) -> tuple[SeqlenInfo, tl.tensor]:
    """Return the sequence that contains a query tile or key tile, and the tile's first row within that sequence."""
    seqlen = batch.seqlen_k if IS_KEY_TILE else batch.seqlen_q
    if PACKED:
        # Binary search for the last sequence whose first tile is <= tile_index. offset_q is field 0 of a record.
        offsets = batch.records + _OFFSET_K_FIELD * IS_KEY_TILE
        seq_index = tile_index * 0
        search_end = seq_index + batch.num_sequences
        while search_end - seq_index > 1:
            middle = (seq_index + search_end) // 2
            middle_offset = tl.load(offsets + middle * _RECORD_WORDS)
            in_upper_half = get_first_tile_index(middle_offset, middle, seqlen, BLOCK_SIZE, True) <= tile_index
            seq_index = tl.where(in_upper_half, middle, seq_index)
            search_end = tl.where(in_upper_half, search_end, middle)
    else:
        seq_index = tile_index // ((seqlen + BLOCK_SIZE - 1) // BLOCK_SIZE)
    sequence = load_seqlen_info(batch, seq_index, PACKED)
    offset = sequence.offset_k if IS_KEY_TILE else sequence.offset_q
    first_tile_index = get_first_tile_index(offset, seq_index, seqlen, BLOCK_SIZE, PACKED)
    return sequence, (tile_index - first_tile_index) * BLOCK_SIZE


@triton.jit
def compute_key_mask(
    batch: BatchInfo, sequence: SeqlenInfo, key_index: tl.tensor, kv_start: tl.tensor, kv_end: tl.tensor
) -> tl.tensor:
    """Return True where `key_index` is in [kv_start, kv_end) and not masked by `batch.key_mask`."""
    is_unmasked = (key_index >= kv_start) & (key_index < kv_end)
    if batch.key_mask is not None:
        row = batch.key_mask + sequence.kv_batch_index.to(tl.int64) * batch.mask_batch_stride
        column = (sequence.offset_k + key_index).to(tl.int64)
        is_unmasked &= tl.load(row + column * batch.mask_key_stride, is_unmasked, other=0) != 0
    return is_unmasked


@triton.jit
def replace_lengths(
    batch: BatchInfo, sequence: SeqlenInfo, seqlen_q: tl.tensor, seqlen_k: tl.tensor, failed: tl.tensor
) -> SeqlenInfo:
    """Return `sequence` with these lengths, or 0 if `failed`, and with its key range recomputed from the key mask."""
    seqlen_q = tl.where(failed, 0, seqlen_q)
    seqlen_k = tl.where(failed, 0, seqlen_k)
    kv_start, kv_end, is_dense = sequence.kv_start, seqlen_k, sequence.is_dense
    if batch.key_mask is not None:
        scan_end = tl.minimum(seqlen_k, batch.mask_length - sequence.offset_k)
        partial_starts = tl.zeros((_SCAN_BLOCK_SIZE,), tl.int32) + seqlen_k
        partial_ends = tl.zeros((_SCAN_BLOCK_SIZE,), tl.int32)
        unmasked_counts = tl.zeros((_SCAN_BLOCK_SIZE,), tl.int32)
        for scan_start in range(0, scan_end, _SCAN_BLOCK_SIZE):
            key_index = scan_start + tl.arange(0, _SCAN_BLOCK_SIZE)
            is_unmasked = compute_key_mask(batch, sequence, key_index, 0, scan_end)
            partial_starts = tl.where(is_unmasked, tl.minimum(partial_starts, key_index), partial_starts)
            partial_ends = tl.where(is_unmasked, key_index + 1, partial_ends)
            unmasked_counts += is_unmasked.to(tl.int32)
        kv_end = tl.max(partial_ends)
        kv_start = tl.minimum(tl.min(partial_starts), kv_end)
        is_dense = (tl.sum(unmasked_counts) == kv_end - kv_start).to(tl.int32)
    return SeqlenInfo(
        sequence.offset_q,
        sequence.padded_seqlen_q,
        seqlen_q,
        sequence.offset_k,
        sequence.padded_seqlen_k,
        seqlen_k,
        kv_start,
        kv_end,
        is_dense,
        failed.to(tl.int32),
        sequence.cache_row,
        sequence.kv_batch_index,
        sequence.seq_index,
        sequence.batch_index,
    )


@triton.jit
def get_fill_value(sequence: SeqlenInfo) -> tl.tensor:
    """Return the value of the sequence's padding rows: NaN if it failed validation, otherwise 0."""
    return tl.where(sequence.failed != 0, float("nan"), 0.0)


@triton.jit
def store_cache_length(
    cache_lengths: tl.tensor, cache_row: tl.tensor, new_length: tl.tensor, failed: tl.tensor, mask: tl.tensor
) -> None:
    """Store `new_length` unless the sequence `failed`. No program may still read the old length. `mask` may be None."""
    tl.store(cache_lengths + cache_row, new_length, ~failed if mask is None else mask & ~failed)


@triton.jit
def commit_length(batch: BatchInfo, cache_lengths: tl.tensor, seq_index: tl.tensor, mask: tl.tensor) -> None:
    """Store the `seqlen_k` of `seq_index` to `cache_lengths`, where `mask` is True.

    A failed sequence keeps its old length. Call this only after every program has finished reading the old length.
    """
    record = batch.records + seq_index * _RECORD_WORDS
    failed = tl.load(record + _FAILED_FIELD, mask, other=1)
    store_cache_length(cache_lengths, seq_index, tl.load(record + _SEQLEN_K_FIELD, mask), failed != 0, None)


@triton.jit
def seqlen_info_kernel(
    batch: BatchInfo, key_lengths: tl.tensor, key_lengths_stride: tl.tensor, records: tl.tensor, PACKED: tl.constexpr
) -> None:
    """Write one sequence's record from the key mask and `key_lengths`. A length outside [0, seqlen_k] fails it."""
    sequence = load_seqlen_info(batch, tl.program_id(0), PACKED)
    seqlen_k, failed = sequence.seqlen_k, sequence.failed != 0
    if key_lengths is not None:
        key_length = tl.load(key_lengths + sequence.seq_index.to(tl.int64) * key_lengths_stride)
        seqlen_k = key_length.to(tl.int32)
        failed = (key_length < 0) | (key_length > batch.seqlen_k)
    sequence = replace_lengths(batch, sequence, sequence.seqlen_q, seqlen_k, failed)
    store_seqlen_info(records, sequence.seq_index, sequence, None)


@triton.jit
def _load_packed_span(
    cu_seqlens: tl.tensor, stride: tl.tensor, seq_index: tl.tensor, padding_index: tl.tensor, total_tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return (offset, length, is_invalid) of each sequence. Sequence `padding_index` extends to `total_tokens`."""
    pointer = cu_seqlens + seq_index.to(tl.int64) * stride
    start = tl.load(pointer, seq_index <= padding_index, other=0).to(tl.int64)
    has_end = seq_index < padding_index
    end = tl.where(has_end, tl.load(pointer + stride, has_end, other=0).to(tl.int64), total_tokens)
    offset, length = start.to(tl.int32), (end - start).to(tl.int32)
    is_invalid = (end < start) | ((seq_index == 0) & (start != 0))
    return offset, length, is_invalid


@triton.jit
def varlen_seqlen_info_kernel(
    batch: BatchInfo, cu_seqlens_q: tl.tensor, q_stride: tl.tensor, cu_seqlens_k: tl.tensor, k_stride: tl.tensor
) -> None:
    """Write the records of a packed batch. If any offset is invalid, the padding sequence owns all tokens and fails."""
    SEQUENCES_PER_SCAN: tl.constexpr = _SCAN_BLOCK_SIZE // 8
    padding_index = batch.num_sequences - 1
    invalid_counts = tl.zeros((SEQUENCES_PER_SCAN,), tl.int32)
    for scan_start in range(0, batch.num_sequences, SEQUENCES_PER_SCAN):
        seq_index = scan_start + tl.arange(0, SEQUENCES_PER_SCAN)
        _, _, is_q_invalid = _load_packed_span(cu_seqlens_q, q_stride, seq_index, padding_index, batch.seqlen_q)
        _, _, is_k_invalid = _load_packed_span(cu_seqlens_k, k_stride, seq_index, padding_index, batch.seqlen_k)
        invalid_counts += (is_q_invalid | is_k_invalid).to(tl.int32)
    is_valid = (tl.sum(invalid_counts) == 0).to(tl.int32)

    for scan_start in range(0, batch.num_sequences, SEQUENCES_PER_SCAN):
        seq_index = scan_start + tl.arange(0, SEQUENCES_PER_SCAN)
        offset_q, seqlen_q, _ = _load_packed_span(cu_seqlens_q, q_stride, seq_index, padding_index, batch.seqlen_q)
        offset_k, seqlen_k, _ = _load_packed_span(cu_seqlens_k, k_stride, seq_index, padding_index, batch.seqlen_k)
        is_active = (seq_index < padding_index).to(tl.int32) * is_valid
        failed = (seq_index == padding_index).to(tl.int32) * (1 - is_valid)
        zero = seq_index * 0
        sequence = SeqlenInfo(
            offset_q * is_valid,
            seqlen_q * is_valid + batch.seqlen_q * failed,  # padded_seqlen_q
            seqlen_q * is_active,
            offset_k * is_valid,
            seqlen_k * is_valid + batch.seqlen_k * failed,  # padded_seqlen_k
            seqlen_k * is_active,
            zero,  # kv_start
            seqlen_k * is_active,  # kv_end
            zero + 1,  # is_dense
            failed,
            seq_index,  # cache_row
            zero,  # kv_batch_index
            seq_index,
            zero,  # batch_index
        )
        store_seqlen_info(batch.records, seq_index, sequence, seq_index <= padding_index)


def make_batch_info(num_sequences: int, seqlen_q: int, seqlen_k: int, key_mask: Buffer | None) -> BatchInfo:
    """Return a `BatchInfo` without records."""
    batch = BatchInfo(UnspecializedInt(num_sequences), UnspecializedInt(seqlen_q), UnspecializedInt(seqlen_k))
    if key_mask is None:
        return batch
    return batch._replace(
        key_mask=key_mask,
        mask_batch_stride=UnspecializedInt(key_mask.broadcast_strides(2)[0]),
        mask_key_stride=key_mask.strides[-1],
        mask_length=UnspecializedInt(key_mask.shape[-1]),
    )


def attach_tree_parents(batch: BatchInfo, parents: Buffer | None) -> BatchInfo:
    """Return `batch` with the tree mask that `parents` describes, if any."""
    if parents is None:
        return batch
    batch_stride, token_stride = map(UnspecializedInt, parents.broadcast_strides(2))
    return batch._replace(parents=parents, parents_batch_stride=batch_stride, parents_token_stride=token_stride)


def allocate_seqlen_records(plan: Plan, batch: BatchInfo) -> Buffer:
    """Allocate scratch memory for one `SeqlenInfo` record per sequence."""
    return plan.allocate_scratch((batch.num_sequences, _RECORD_WORDS.value), torch.int32)


def plan_batch_info(
    plan: Plan,
    q: Buffer,
    k: Buffer,
    key_mask: Buffer | None,
    key_lengths: Buffer | None,
    cu_seqlens_q: Buffer | None,
    cu_seqlens_k: Buffer | None,
) -> BatchInfo:
    """Return the `BatchInfo`, and add the launches that write its records to `plan`: none for an unpadded batch."""
    # For n packed sequences, cu_seqlens_q has n + 1 entries, which counts the padding sequence.
    num_sequences = cu_seqlens_q.shape[0] if cu_seqlens_q else q.shape[0]
    batch = make_batch_info(num_sequences, q.shape[-3], k.shape[-3], key_mask)
    if cu_seqlens_q and cu_seqlens_k:
        batch = batch._replace(records=allocate_seqlen_records(plan, batch))
        q_stride, k_stride = cu_seqlens_q.strides[0], cu_seqlens_k.strides[0]
        plan.launch(varlen_seqlen_info_kernel, 1, batch, cu_seqlens_q, q_stride, cu_seqlens_k, k_stride)
    if key_mask or key_lengths:
        records = allocate_seqlen_records(plan, batch)
        key_lengths_stride = key_lengths.strides[0] if key_lengths else None
        packed = cu_seqlens_q is not None
        plan.launch(seqlen_info_kernel, batch.num_sequences, batch, key_lengths, key_lengths_stride, records, packed)
        batch = batch._replace(records=records)
    return batch
