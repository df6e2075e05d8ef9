"""The consumer warpgroups of the sm90 kernel: the mainloop (S = Q·Kᵀ, softmax, O += P·V) and the epilogue.

As in FlashAttention 3, the two warpgroups issue their GEMMs in ping-pong order, and each overlaps the softmax of key
tile n with P·V of tile n − 1. Unlike there, unmasked tiles reuse the running row maximum and skip the rescale of O
unless they overflow: see `softmax`.

Throughput depends on the instruction order of the mainloop, which test_sm90_machine_code.py checks.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from flashpos_kernels.attention.sm90.config import OutputView, QueryRopeParams, Sm90ScoreParams, StridedTable
from flashpos_kernels.attention.sm90.pipeline import (
    MASKED,
    MASKED_ZERO_V,
    TILE_KIND_BITS,
    UNMASKED_LEFT,
    WARPGROUP_ROWS,
    SharedStorage,
    consumer_release,
    consumer_wait,
    get_stage_index,
    get_work_tile,
    load_field,
    load_float_field,
    load_word,
    sync_threads,
)
from flashpos_kernels.attention.sm90.rope import rotate_queries
from flashpos_kernels.attention.sm90.softmax import compute_key_mask, compute_probs_fixed_max, compute_probs_online

_LN_2 = gl.constexpr(math.log(2))

# Named barrier IDs for ping-pong scheduling. Warpgroup i waits on barrier i, and the other warpgroup arrives on it.
_PING_PONG_BARRIER_0 = gl.constexpr(8)
_PING_PONG_BARRIER_1 = gl.constexpr(9)
_NUM_CONSUMER_THREADS = gl.constexpr(256)


@gluon.constexpr_function
def _format_barrier_instruction(opcode: str, barrier_id: int, num_threads: int) -> str:
    """Return the PTX instruction that applies `opcode` to a named barrier."""
    return f"{opcode} {barrier_id}, {num_threads};"


@gluon.jit
def _wait_ping_pong_barrier(WARPGROUP: gl.constexpr) -> None:
    """Wait until the other warpgroup has issued its GEMMs, so that its softmax overlaps this warpgroup's GEMMs."""
    OWN_BARRIER: gl.constexpr = _PING_PONG_BARRIER_0 if WARPGROUP == 0 else _PING_PONG_BARRIER_1
    INSTRUCTION: gl.constexpr = _format_barrier_instruction("bar.sync", OWN_BARRIER, _NUM_CONSUMER_THREADS)
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], gl.int32, False, 1)


@gluon.jit
def _arrive_ping_pong_barrier(WARPGROUP: gl.constexpr) -> None:
    """Allow the other warpgroup to issue its GEMMs."""
    OTHER_BARRIER: gl.constexpr = _PING_PONG_BARRIER_1 if WARPGROUP == 0 else _PING_PONG_BARRIER_0
    INSTRUCTION: gl.constexpr = _format_barrier_instruction("bar.arrive", OTHER_BARRIER, _NUM_CONSUMER_THREADS)
    gl.inline_asm_elementwise(INSTRUCTION, "=r", [], gl.int32, False, 1)


@gluon.jit
def _zero_masked_v_rows(
    shared: SharedStorage,
    kv_iteration: gl.tensor,
    zeroing_count: gl.tensor,
    kv_start: gl.tensor,
    work_tile: gl.tuple,
    key_mask: StridedTable,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """Zero the V rows of masked keys in shared memory, because they may hold NaN and 0 × NaN is NaN.

    Each warpgroup handles half of the tile and waits for the other. Return `zeroing_count` + 1, whose parity is the
    next phase of the `v_zeroed` mbarrier.
    """
    HALF_N: gl.constexpr = CONFIG.block_n // 2
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    v_half = consumer_wait(shared.v, kv_iteration).slice(WARPGROUP * HALF_N, HALF_N)
    key_index = kv_start + WARPGROUP * HALF_N + gl.arange(0, HALF_N, gl.SliceLayout(1, LAYOUT))
    is_unmasked = compute_key_mask(work_tile, key_index, key_mask)
    v = v_half.load(LAYOUT)
    v_half.store(gl.where(is_unmasked[:, None], v, gl.zeros_like(v)))
    fence_async_shared()
    sync_threads()
    mbarrier.arrive(shared.v_zeroed.index(0))
    mbarrier.wait(shared.v_zeroed.index(0), zeroing_count & 1)
    return zeroing_count + 1


@gluon.jit
def _get_row_pointers(view: OutputView, work_tile: gl.tuple, row: gl.tensor, STRIDE_UNIT: gl.constexpr) -> gl.tensor:
    """Return a pointer to each `row` of the work tile. The strides of `view` are in multiples of STRIDE_UNIT."""
    batch_index = load_field(work_tile, "batch_index").to(gl.int64)
    head = load_field(work_tile, "head").to(gl.int64)
    token = (load_field(work_tile, "offset_q") + row).to(gl.int64)
    head_pointer = view.base + batch_index * view.batch_stride * STRIDE_UNIT + head * view.head_stride * STRIDE_UNIT
    return head_pointer + token * view.token_stride * STRIDE_UNIT


@gluon.jit
def _store_output(
    acc_o: gl.tensor,
    row_max: gl.tensor,
    row_sum: gl.tensor,
    row: gl.tensor,
    work_tile: gl.tuple,
    out: OutputView,
    lse: OutputView,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Store O = acc_o / row_sum and the natural-log LSE.

    A padding row, or one that attended to no key, gets 0 and −inf, or NaN if its sequence is invalid.
    """
    DTYPE: gl.constexpr = out.base.dtype.element_ty  # type: ignore[attr-defined]
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, acc_o.type.layout)
    STORE_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])  # 16 bytes per thread.
    fill_value = load_float_field(work_tile, "fill_value")
    num_stored_rows = load_field(work_tile, "num_stored_rows")
    has_result = (row < load_field(work_tile, "num_valid_rows")) & (row_sum != 0)

    lse_pointers = _get_row_pointers(lse, work_tile, row, 1)
    row_lse = gl.where(has_result, (row_max + gl.log2(row_sum)) * _LN_2, float("-inf") + fill_value)
    gl.store(lse_pointers, row_lse, row < num_stored_rows)

    result = acc_o * gl.convert_layout(1 / row_sum, ROW_LAYOUT)[:, None]
    result = gl.where(gl.convert_layout(has_result, ROW_LAYOUT)[:, None], result, fill_value)
    result = gl.convert_layout(result.to(DTYPE), STORE_LAYOUT)
    store_row = WARPGROUP * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, STORE_LAYOUT))
    channel = gl.arange(0, CONFIG.padded_value_dim, gl.SliceLayout(0, STORE_LAYOUT))[None, :]
    store_mask = (store_row < num_stored_rows)[:, None] & (channel < CONFIG.value_dim)
    out_pointers = _get_row_pointers(out, work_tile, store_row, CONFIG.stride_unit)[:, None] + channel
    gl.store(out_pointers, result, store_mask)


@gluon.jit
def run_consumer(
    shared: SharedStorage,
    out: OutputView,
    lse: OutputView,
    score_params: Sm90ScoreParams,
    key_mask: StridedTable,
    rope_params: QueryRopeParams,
    positions: StridedTable,
    WARPGROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Compute this warpgroup's 64 query rows of each work tile that the producer publishes.

    `acc_s` is the fp32 accumulator of Q·Kᵀ, which the softmax overwrites with the unnormalized probabilities. `probs`
    is its 16-bit copy, the register operand of P·V. `acc_o` accumulates the output.
    """
    S_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.block_n, 16])
    O_LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.padded_value_dim, 16])
    P_LAYOUT: gl.constexpr = gl.DotOperandLayout(0, O_LAYOUT, 2)
    DTYPE: gl.constexpr = shared.q.buffers.dtype
    row = WARPGROUP * WARPGROUP_ROWS + gl.arange(0, WARPGROUP_ROWS, gl.SliceLayout(1, S_LAYOUT))
    zero_s = gl.zeros([WARPGROUP_ROWS, CONFIG.block_n], gl.float32, S_LAYOUT)
    # Warpgroup 0 issues its GEMMs first.
    if WARPGROUP == 1:
        _arrive_ping_pong_barrier(WARPGROUP)
    work_iteration = gl.to_tensor(0)  # The state of the Q pipeline.
    zeroing_count = gl.to_tensor(0)
    kv_iteration = gl.to_tensor(0).to(gl.uint32)  # The state of the K and V pipelines. It runs on across work tiles.
    mbarrier.wait(shared.q.full.index(0), 0)
    num_key_tiles = load_field(get_work_tile(shared, work_iteration), "num_tiles")
    while num_key_tiles > 0:
        # Prologue: Q·Kᵀ and the online softmax of the first key tile, which initializes row_max.
        work_tile = get_work_tile(shared, work_iteration)
        q = shared.q.buffers.index(WARPGROUP).reshape([WARPGROUP_ROWS, CONFIG.padded_head_dim])
        if rope_params is not None:
            rotate_queries(q, work_tile, rope_params, positions, WARPGROUP, CONFIG)
        if CONFIG.q_in_registers:
            q = q.load(gl.DotOperandLayout(0, S_LAYOUT, 2))
        first_k = consumer_wait(shared.k, kv_iteration).permute([1, 0])
        qk_gemm = warpgroup_mma(q, first_k, zero_s, use_acc=False, is_async=True)
        tile_tag = load_word(shared.tile_tags, get_stage_index(shared.k, kv_iteration))
        query_position = load_field(work_tile, "query_position") + row
        slope = load_float_field(work_tile, "slope")
        sink_logit = load_float_field(work_tile, "sink")
        # An attention sink acts as a first key with no value: row_max = sink_logit (−inf if none) and row_sum = 1.
        # Rows >= num_valid_rows start with row_max = +inf, so their probabilities are 0 and never trigger a rescale.
        row_max = gl.where(row < load_field(work_tile, "num_valid_rows"), sink_logit, float("inf"))
        acc_s = warpgroup_mma_wait(0, deps=[qk_gemm])
        consumer_release(shared.k, kv_iteration)
        if CONFIG.q_in_registers:
            consumer_release(shared.q, work_iteration)
        kv_start = tile_tag & ~TILE_KIND_BITS
        acc_s, row_max, rescale_factor = compute_probs_online(
            acc_s, row_max, query_position - kv_start, kv_start, slope, work_tile, score_params, key_mask, CONFIG
        )
        row_sum = rescale_factor + gl.sum(acc_s, 1)  # The first term is the sink's row_sum of 1, rescaled.
        probs = gl.convert_layout(acc_s.to(DTYPE), P_LAYOUT)
        if (tile_tag & TILE_KIND_BITS) == MASKED_ZERO_V:
            zeroing_count = _zero_masked_v_rows(
                shared, kv_iteration, zeroing_count, kv_start, work_tile, key_mask, WARPGROUP, CONFIG
            )
        acc_o = gl.zeros([WARPGROUP_ROWS, CONFIG.padded_value_dim], gl.float32, O_LAYOUT)

        for _ in range(1, num_key_tiles):
            # Issue Q·Kᵀ of this key tile, then P·V of the previous one.
            k = consumer_wait(shared.k, kv_iteration + 1).permute([1, 0])
            _wait_ping_pong_barrier(WARPGROUP)
            qk_gemm = warpgroup_mma(q, k, zero_s, use_acc=False, is_async=True)
            pv_gemm = warpgroup_mma(probs, consumer_wait(shared.v, kv_iteration), acc_o, is_async=True)
            _arrive_ping_pong_barrier(WARPGROUP)
            tile_tag = load_word(shared.tile_tags, get_stage_index(shared.k, kv_iteration + 1))
            kv_start = tile_tag & ~TILE_KIND_BITS
            tile_kind = tile_tag & TILE_KIND_BITS

            # Wait for Q·Kᵀ only. For an unmasked tile, run the fixed-max softmax while P·V is in flight.
            acc_s = warpgroup_mma_wait(1, deps=[qk_gemm])
            needs_rescale = tile_kind >= MASKED
            tile_row_sum = row_sum  # A placeholder that defines the type: both softmax paths overwrite it.
            # This branch also prevents ptxas from hoisting the wait for P·V above the softmax.
            if not needs_rescale:
                relative_position = query_position - kv_start
                signed_slope = gl.where(tile_kind == UNMASKED_LEFT, slope, -slope)
                acc_s = compute_probs_fixed_max(acc_s, row_max, relative_position, signed_slope, score_params, CONFIG)
                tile_row_sum = gl.sum(acc_s, 1)
                needs_rescale = gl.max(tile_row_sum, 0) > CONFIG.max_row_sum
            acc_o, probs = warpgroup_mma_wait(0, deps=[pv_gemm, probs])
            consumer_release(shared.v, kv_iteration)
            kv_iteration += 1

            # For a masked tile, or after an overflow, run the online softmax: update row_max and rescale O.
            if needs_rescale:
                if tile_kind < MASKED:
                    # The fixed-max softmax overwrote the scores. K is not released yet, so recompute them.
                    acc_s = warpgroup_mma(q, k, zero_s, use_acc=False)
                acc_s, row_max, rescale_factor = compute_probs_online(
                    acc_s,
                    row_max,
                    query_position - kv_start,
                    kv_start,
                    slope,
                    work_tile,
                    score_params,
                    key_mask,
                    CONFIG,
                )
                tile_row_sum = gl.sum(acc_s, 1)
                row_sum *= rescale_factor
                acc_o *= gl.convert_layout(rescale_factor, gl.SliceLayout(1, O_LAYOUT))[:, None]
                if tile_kind == MASKED_ZERO_V:
                    zeroing_count = _zero_masked_v_rows(
                        shared, kv_iteration, zeroing_count, kv_start, work_tile, key_mask, WARPGROUP, CONFIG
                    )
            consumer_release(shared.k, kv_iteration)
            row_sum += tile_row_sum
            probs = gl.convert_layout(acc_s.to(DTYPE), P_LAYOUT)

        # Epilogue: P·V of the last key tile, then the store.
        if not CONFIG.q_in_registers:
            consumer_release(shared.q, work_iteration)
        pv_gemm = warpgroup_mma(probs, consumer_wait(shared.v, kv_iteration), acc_o, is_async=True)
        acc_o, probs = warpgroup_mma_wait(0, deps=[pv_gemm, probs])
        consumer_release(shared.v, kv_iteration)
        _store_output(acc_o, row_max, row_sum, row, work_tile, out, lse, WARPGROUP, CONFIG)
        kv_iteration += 1

        # Wait for the next work tile. One with no key tiles ends the loop.
        work_iteration += 1
        mbarrier.wait(shared.q.full.index(0), work_iteration & 1)
        num_key_tiles = load_field(get_work_tile(shared, work_iteration), "num_tiles")
