"""The sm90 forward kernel and its launch: a persistent, warp-specialized kernel with one program per SM.

One producer warp loads tiles by TMA, and two consumer warpgroups compute 64 query rows each.
"""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from flashpos_kernels.attention.common.arguments import AttentionProblem
from flashpos_kernels.attention.sm90.config import (
    SM90_KERNEL_NAME,
    SWIZZLE_WIDTH,
    OutputView,
    QueryRopeParams,
    Sm90ScoreParams,
    Sm90Specialization,
    StridedTable,
    make_sm90_config,
)
from flashpos_kernels.attention.sm90.consumer import run_consumer
from flashpos_kernels.attention.sm90.pipeline import (
    NUM_CONSUMER_WARPGROUPS,
    WARPGROUP_ROWS,
    WORD_LAYOUT,
    SharedStorage,
    TmaDescriptor,
    allocate_barriers,
    allocate_pipeline,
)
from flashpos_kernels.attention.sm90.producer import run_producer
from flashpos_kernels.attention.sm90.work_tile import WORK_TILE_WORDS
from flashpos_kernels.memory.tensor_view import make_lse_view, make_view
from flashpos_kernels.memory.tile_loader import make_tma_descriptor
from flashpos_kernels.runtime.plan import Buffer, DescriptorSpec, Plan, SelfTestSpec, Target
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt, call_symbolic

# Every thread starts with 168 registers. The producer's warpgroup then transfers all but 24 to the consumers.
_REGISTERS_AT_LAUNCH = 168
_CONSUMER_REGISTERS = gl.constexpr(240)
_PRODUCER_REGISTERS = gl.constexpr(24)
_UNBOUNDED_WINDOW = UnspecializedInt(2**30)


@gluon.jit
def sm90_forward_kernel(
    q_descriptor: TmaDescriptor,
    k_descriptor: TmaDescriptor,
    v_descriptor: TmaDescriptor,
    work_tiles: gl.tensor,
    num_work_tiles: gl.tensor,
    out: OutputView,
    lse: OutputView,
    score_params: Sm90ScoreParams,
    key_mask: StridedTable,
    block_table: StridedTable,
    rope_params: QueryRopeParams,
    positions: StridedTable,
    CONFIG: gl.constexpr,
) -> None:
    """Compute attention for all `work_tiles`. The descriptors are [batch or pages, heads, tokens, channels]."""
    shared = SharedStorage(
        allocate_pipeline(q_descriptor, 1, NUM_CONSUMER_WARPGROUPS, WARPGROUP_ROWS, CONFIG.padded_head_dim),
        allocate_pipeline(k_descriptor, CONFIG.key_stages, CONFIG.key_stages, CONFIG.block_n, CONFIG.padded_head_dim),
        allocate_pipeline(
            v_descriptor, CONFIG.value_stages, CONFIG.value_stages, CONFIG.block_n, CONFIG.padded_value_dim
        ),
        gl.allocate_shared_memory(gl.int32, [2 * WORK_TILE_WORDS, 1], WORD_LAYOUT),
        gl.allocate_shared_memory(gl.int32, [CONFIG.key_stages, 1], WORD_LAYOUT),
        allocate_barriers(1, NUM_CONSUMER_WARPGROUPS),
    )
    fence_async_shared()
    # With programmatic dependent launch, the setup above overlaps the launch that writes `work_tiles`.
    gl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], gl.int32, False, 1)
    gl.warp_specialize(
        [
            (run_consumer, (shared, out, lse, score_params, key_mask, rope_params, positions, 0, CONFIG)),
            (run_consumer, (shared, out, lse, score_params, key_mask, rope_params, positions, 1, CONFIG)),
            (
                run_producer,
                (q_descriptor, k_descriptor, v_descriptor, shared, work_tiles, num_work_tiles, block_table, CONFIG),
            ),
        ],
        [4, 1],  # Warps of the second consumer and of the producer. The first consumer has the launch's 4.
        [_CONSUMER_REGISTERS, _PRODUCER_REGISTERS],
    )


def _make_head_major_descriptor(target: Target, x: Buffer, box_tokens: int, box_channels: int) -> DescriptorSpec:
    """Return a TMA descriptor of `x` as [batch, heads, tokens, channels] that copies [box_tokens, box_channels]."""
    token_major = make_tma_descriptor(target, x, box_tokens)
    assert token_major is not None, "select_kernel() chooses the sm90 kernel only for TMA-compatible q, k and v"
    axes = 0, 2, 1, 3
    shape = [token_major.shape[axis] for axis in axes]
    strides = [token_major.strides[axis] for axis in axes]
    return DescriptorSpec(x, shape, strides, [1, 1, box_tokens, box_channels], for_gluon=True)


def _make_strided_table(x: Buffer | None) -> StridedTable:
    """Pass `x` with unspecialized alignment and strides, so that a specialization has one binary to self-test."""
    if not x:
        return StridedTable()
    return StridedTable(replace(x, misalignment=1), *map(UnspecializedInt, x.broadcast_strides(2)))


def plan_sm90_kernel(
    plan: Plan,
    problem: AttentionProblem,
    specialization: Sm90Specialization,
    work_tiles: Buffer,
    num_work_tiles: UnspecializedInt,
    out: Buffer,
    lse: Buffer,
    rope_params: QueryRopeParams | None,
    positions: Buffer | None,
) -> None:
    """Add the launch of `sm90_forward_kernel` to `plan`."""
    inputs, batch, score_params, _ = problem
    config = make_sm90_config(specialization)
    out_strides = [
        stride if config.stride_unit == 1 else UnspecializedInt(stride // config.stride_unit)
        for stride in make_view(out)[1:4]
    ]
    k_box_channels = SWIZZLE_WIDTH if inputs.pages else config.padded_head_dim
    v_box_channels = SWIZZLE_WIDTH if inputs.pages else config.padded_value_dim
    window_left = _UNBOUNDED_WINDOW if score_params.window_left is None else score_params.window_left
    window_right = _UNBOUNDED_WINDOW if score_params.window_right is None else score_params.window_right
    num_programs = call_symbolic(min, num_work_tiles, plan.target.num_sms)
    plan.launch(
        sm90_forward_kernel,
        num_programs,
        _make_head_major_descriptor(plan.target, inputs.q.base, WARPGROUP_ROWS.value, config.padded_head_dim),
        _make_head_major_descriptor(plan.target, inputs.k.base, config.keys_per_copy, k_box_channels),
        _make_head_major_descriptor(plan.target, inputs.v.base, config.keys_per_copy, v_box_channels),
        work_tiles,
        num_work_tiles,
        OutputView(out, *out_strides),
        OutputView(*make_lse_view(lse)[:4]),
        Sm90ScoreParams(score_params.scale, score_params.softcap, window_left, window_right),
        _make_strided_table(batch.key_mask),
        _make_strided_table(inputs.pages.table if inputs.pages else None),
        rope_params,
        _make_strided_table(positions),
        config,
        self_test=SelfTestSpec(SM90_KERNEL_NAME, f"{__package__}.self_test", specialization.list_related()),
        maxnreg=_REGISTERS_AT_LAUNCH,
        launch_pdl=True,
    )
