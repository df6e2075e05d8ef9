"""The RoPE ops on q and k, out of place and in place. The backward pass is the same op with negated angles."""

from collections.abc import Hashable

from torch import Tensor

from flashpos.cpu.rope import rotate_qk
from flashpos.ops.base import Op, OpResults, SavedForward
from flashpos.ops.inplace import InPlaceOp
from flashpos.schemes.frequency_table import get_rotation, resolve_spec_at_length
from flashpos.schemes.rope import Rope, RopeTables
from flashpos_kernels.position.rope import AngleTensors, QkTensors, RopeSettings, plan_rope, plan_rope_in_place
from flashpos_kernels.runtime.codegen import TensorGroups

FORWARD_ROTATION = RopeSettings()


def transpose_qk(qk: QkTensors) -> QkTensors:
    """Swap the sequence and head axes of q and k."""
    return QkTensors(*[None if x is None else x.transpose(1, 2) for x in qk])


class RotaryOp[Settings: tuple[object, ...]](Op[Settings]):
    """An op whose first tensor group starts with q and k, and whose second group is `AngleTensors`."""

    def resolve_rope_spec(
        self, tensor_groups: TensorGroups, settings: Settings, spec: str | None, offset: int
    ) -> str | None:
        """Resolve at this call's length, which is a concrete int here even under torch.compile with dynamic shapes."""
        q, k = tensor_groups[0][:2]
        return spec and resolve_spec_at_length(spec, offset + (q if k is None else k).shape[-3])

    def depends_on_offset(self, tensor_groups: TensorGroups, rope: Rope | RopeTables | None) -> bool:
        return tensor_groups[1].cos is not None or rope.depends_on_length  # type: ignore[union-attr]

    def get_launcher_settings(self, settings: Settings, spec: str | None) -> tuple[Hashable, ...]:
        return settings, spec and get_rotation(spec)

    def uses_frequency_table(self, tensor_groups: TensorGroups) -> bool:
        return tensor_groups[1].cos is None


class _Rope(RotaryOp[RopeSettings]):
    name = "rope"
    group_types = QkTensors, AngleTensors
    settings_type = RopeSettings
    launcher = plan_rope
    num_results = num_differentiable_inputs = 2
    saves_inputs_and_results = False

    def run_cpu(self, tensor_groups: TensorGroups, settings: RopeSettings, spec: str | None, offset: int) -> OpResults:
        assert spec is not None
        qk, angles = tensor_groups
        if not settings.heads_first:
            return rotate_qk(qk, angles, spec, offset, settings.inverse)
        cos, sin = (table[..., : get_rotation(spec).rotary_dim // 2] for table in angles[:2])
        angles = angles._replace(cos=cos, sin=sin)
        return transpose_qk(rotate_qk(transpose_qk(qk), angles, spec, offset, settings.inverse))

    def create_fake_results(self, tensor_groups: TensorGroups, settings: RopeSettings) -> OpResults:
        # With `heads_first`, the results are transposed views of contiguous [batch, seq, heads, head_dim] tensors.
        qk = transpose_qk(tensor_groups[0]) if settings.heads_first else tensor_groups[0]
        results: QkTensors = QkTensors._make(None if x is None else x.new_empty(x.shape) for x in qk)
        return transpose_qk(results) if settings.heads_first else results

    def backward(self, saved: SavedForward[RopeSettings], *gradients: Tensor | None) -> OpResults:
        dq, dk = gradients
        # If k was None, the dispatcher passes an empty 1-D tensor as dk.
        qk = QkTensors(dq, None if dk is None or dk.ndim == 1 else dk)
        inverse_settings = saved.settings._replace(inverse=not saved.settings.inverse)
        return self((qk, saved.tensor_groups[1]), inverse_settings, None, saved.rope, saved.offset)


rope_op = _Rope()


class _RopeInPlace(InPlaceOp[RopeSettings], RotaryOp[RopeSettings]):
    name = "rope_"
    group_types, settings_type = rope_op.group_types, rope_op.settings_type
    launcher = plan_rope_in_place
    out_of_place_op = rope_op


rope_in_place_op = _RopeInPlace()
