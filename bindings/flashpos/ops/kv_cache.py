"""The ops on a KV cache: the append and attention step, and compaction after speculative decoding."""

from collections.abc import Hashable

from flashpos.core import inplace_checks
from flashpos.cpu import attention, kv_cache
from flashpos.ops.base import NoSettings, Op, OpResults, detach_version_counters
from flashpos.schemes.frequency_table import get_rotation, resolve_spec_at_length
from flashpos_kernels.cache.compact import CompactTensors, plan_compact
from flashpos_kernels.cache.launchers import CacheTensors, StepSettings, StepTensors, plan_cache_step
from flashpos_kernels.runtime.codegen import RunFunction, TensorGroups


class _CacheStep(Op[StepSettings]):
    name = "cache_step"
    group_types = StepTensors, CacheTensors
    settings_type = StepSettings
    launcher = plan_cache_step
    num_results = 2

    def resolve_rope_spec(
        self, tensor_groups: TensorGroups, settings: StepSettings, spec: str | None, offset: int
    ) -> str | None:
        """Resolve at length 1: validation ensures that the frequencies are the same up to the cache's capacity."""
        return spec and resolve_spec_at_length(spec, 1)

    def get_launcher_settings(self, settings: StepSettings, spec: str | None) -> tuple[Hashable, ...]:
        return settings, spec and get_rotation(spec)

    def uses_frequency_table(self, tensor_groups: TensorGroups) -> bool:
        return tensor_groups[0].cos is None

    def run_cpu(self, tensor_groups: TensorGroups, settings: StepSettings, spec: str | None, offset: int) -> OpResults:
        # A KVCache would interpret a version bump as an external write.
        tensors, cache = detach_version_counters(tensor_groups)
        out, lse = kv_cache.run_cache_step(tensors, cache, settings, spec)
        return out, lse if settings.return_lse else None

    def create_fake_results(self, tensor_groups: TensorGroups, settings: StepSettings) -> OpResults:
        tensors, cache = tensor_groups
        output_dim = cache.values.shape[-1] if settings.attends else tensors.q.shape[-1]
        out, lse = attention.allocate_outputs(tensors.q, output_dim)
        return out, lse if settings.return_lse else None

    def add_write_checks(self, run: RunFunction, tensor_groups: TensorGroups) -> RunFunction:
        """Add the checks only for a caller's own cache tensors.

        A KVCache, which alone provides `failed`, has disjoint tensors and tracks their versions itself.
        """
        tensors, cache = tensor_groups
        if cache.failed is not None or tensors.k is None:
            return run
        return inplace_checks.add_pair_write_checks(run, tensor_groups, "k_cache", "v_cache")


class _CompactCache(Op[NoSettings]):
    name = "cache_keep"
    group_types = CompactTensors, CacheTensors
    launcher = plan_compact
    num_results = 0

    def run_cpu(self, tensor_groups: TensorGroups, settings: NoSettings, spec: str | None, offset: int) -> OpResults:
        kv_cache.compact_cache(*detach_version_counters(tensor_groups))
        return ()


cache_step_op, cache_keep_op = _CacheStep(), _CompactCache()
