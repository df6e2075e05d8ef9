"""The two launches of an sm90 forward pass: the tile scheduler, then the attention kernel."""

from typing import NamedTuple

from flashpos_kernels.attention.common.arguments import AttentionProblem
from flashpos_kernels.attention.sm90.config import SM90_KERNEL_NAME, QueryRopeParams, Sm90Specialization
from flashpos_kernels.attention.sm90.tile_scheduler import plan_work_tiles
from flashpos_kernels.position.rope import RopeLaunch
from flashpos_kernels.position.rotation import Rotation
from flashpos_kernels.runtime.plan import Buffer, KernelDisabledError, Plan
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt
from flashpos_kernels.runtime.triton_private import IS_TESTED, UNTESTED_REASON


class PendingRope(NamedTuple):
    """RoPE work that is fused into the two launches."""

    prologue_launch: RopeLaunch | None = None  # Runs as extra programs of the tile scheduler's launch.
    rotation: Rotation | None = None  # If set, the attention kernel rotates Q: see `QueryRopeParams`.
    positions: Buffer | None = None
    first_index: int = 0


NO_ROPE = PendingRope()


def _make_specialization(problem: AttentionProblem, rope: PendingRope) -> Sm90Specialization:
    """Return the specialization of the attention kernel that `problem` and `rope` need."""
    inputs, batch, score_params, config = problem
    pairing = ""
    if rope.rotation is not None:
        pairing = "interleaved" if rope.rotation.interleaved else "half"
    return Sm90Specialization(
        dtype=str(inputs.q.base.dtype).removeprefix("torch."),
        head_dim=config.qk.dim,
        value_dim=config.v.dim,
        alibi=score_params.alibi_slopes is not None,
        softcap=score_params.softcap is not None,
        key_mask=batch.key_mask is not None,
        page_size=int(config.page_size),
        pairing=pairing,
        positions=rope.positions is not None,
    )


def plan_sm90_forward(
    plan: Plan, problem: AttentionProblem, out: Buffer, lse: Buffer, cache_lengths: Buffer | None, rope: PendingRope
) -> None:
    """Add both launches to `plan`. Raise KernelDisabledError on an untested Triton release."""
    # Gluon's API and the kernel's instruction order change between releases.
    if not IS_TESTED:
        raise KernelDisabledError(SM90_KERNEL_NAME, UNTESTED_REASON)
    # Imported after the check, because the import fails if Gluon's API differs.
    from flashpos_kernels.attention.sm90.forward import plan_sm90_kernel

    rope_params = None
    if rope.rotation and plan.frequency_table:
        rope_params = QueryRopeParams(
            plan.frequency_table, rope.rotation.amplitude, plan.offset, UnspecializedInt(rope.first_index)
        )
    work_tiles, num_work_tiles = plan_work_tiles(plan, problem, rope.prologue_launch, cache_lengths)
    specialization = _make_specialization(problem, rope)
    plan_sm90_kernel(plan, problem, specialization, work_tiles, num_work_tiles, out, lse, rope_params, rope.positions)
