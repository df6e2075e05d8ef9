"""The ops on an inference engine's paged KV pool."""

from collections.abc import Hashable

from flashpos.core import inplace_checks
from flashpos.cpu import attention, paged
from flashpos.ops.base import NoSettings, Op, OpResults, detach_version_counters
from flashpos.schemes.frequency_table import get_rotation
from flashpos_kernels.cache.paged import (
    KeyNormTensors,
    MutablePoolTensors,
    NewTokenTensors,
    PagedSettings,
    PoolTensors,
    QueryTensors,
    WriteSettings,
    plan_paged_attention,
    plan_refresh_key_norms,
    plan_write_to_pages,
)
from flashpos_kernels.runtime.codegen import RunFunction, TensorGroups


class _WriteToPages(Op[WriteSettings]):
    name = "write_to_pages"
    group_types = NewTokenTensors, MutablePoolTensors
    settings_type = WriteSettings
    launcher = plan_write_to_pages
    num_results = 1

    def get_launcher_settings(self, settings: WriteSettings, spec: str | None) -> tuple[Hashable, ...]:
        return settings, spec and get_rotation(spec)

    def uses_frequency_table(self, tensor_groups: TensorGroups) -> bool:
        return tensor_groups[0].cos is None

    def run_cpu(self, tensor_groups: TensorGroups, settings: WriteSettings, spec: str | None, offset: int) -> OpResults:
        tensors, pool = detach_version_counters(tensor_groups)
        return (paged.write_to_pages(tensors, pool, settings, spec),)

    def create_fake_results(self, tensor_groups: TensorGroups, settings: WriteSettings) -> OpResults:
        q = tensor_groups[0].q
        return (None if q is None else q.new_empty(q.shape),)

    def add_write_checks(self, run: RunFunction, tensor_groups: TensorGroups) -> RunFunction:
        # With one tensor, `build_overlap_check` only rejects self-overlap, which does not depend on the data pointer.
        for name in ("key_norms", "key_scales", "value_scales"):
            if (x := getattr(tensor_groups[1], name)) is not None:
                inplace_checks.build_overlap_check(name, x)
        return inplace_checks.add_pair_write_checks(run, tensor_groups, "keys", "values")


class _PagedAttention(Op[PagedSettings]):
    name = "paged_attention"
    group_types = QueryTensors, PoolTensors
    settings_type = PagedSettings
    launcher = plan_paged_attention
    num_results = 2

    def run_cpu(self, tensor_groups: TensorGroups, settings: PagedSettings, spec: str | None, offset: int) -> OpResults:
        out, lse = paged.compute_paged_attention(tensor_groups[0], tensor_groups[1], settings)
        return out, lse if settings.return_lse else None

    def create_fake_results(self, tensor_groups: TensorGroups, settings: PagedSettings) -> OpResults:
        out, lse = attention.allocate_outputs(tensor_groups[0].q, tensor_groups[1].values.shape[-1])
        return out, lse if settings.return_lse else None


class _RefreshKeyNorms(Op[NoSettings]):
    name = "refresh_key_norms"
    group_types = (KeyNormTensors,)
    launcher = plan_refresh_key_norms
    num_results = 0

    def run_cpu(self, tensor_groups: TensorGroups, settings: NoSettings, spec: str | None, offset: int) -> OpResults:
        paged.refresh_key_norms(*detach_version_counters(tensor_groups))
        return ()

    def add_write_checks(self, run: RunFunction, tensor_groups: TensorGroups) -> RunFunction:
        inplace_checks.build_overlap_check("key_norms", tensor_groups[0].key_norms)
        return run


write_to_pages_op, paged_attention_op, refresh_key_norms_op = _WriteToPages(), _PagedAttention(), _RefreshKeyNorms()
