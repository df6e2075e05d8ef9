"""The arguments of attention over a KV cache or a page pool, and their conversion for the attention kernels."""

from typing import NamedTuple

from flashpos_kernels.attention.common.arguments import AttentionInputs, AttentionProblem
from flashpos_kernels.attention.common.config import AttentionSettings, make_attention_config
from flashpos_kernels.attention.common.scores import make_score_params
from flashpos_kernels.attention.common.seqlen_info import BatchInfo
from flashpos_kernels.attention.dispatch import DispatchInputs
from flashpos_kernels.cache.qkv_transform import KvStorage
from flashpos_kernels.memory.tensor_view import make_view
from flashpos_kernels.memory.tile_loader import BlockTable
from flashpos_kernels.runtime.plan import Buffer, Target
from flashpos_kernels.runtime.tile_table import TileConfig


class CacheAttentionArguments(NamedTuple):
    """An attention call on stored keys and values, before a kernel and a tile configuration are selected."""

    q: Buffer
    storage: KvStorage
    block_table: BlockTable | None
    norm_block_size: int  # See `KvLayout`.
    batch: BatchInfo
    settings: AttentionSettings
    alibi_slopes: Buffer | None
    sinks: Buffer | None

    @property
    def page_size(self) -> int:
        """The number of slots in a page, or 0 if the cache is not paged."""
        return self.storage.k.view.base.shape[1] if self.block_table else 0

    def get_dispatch_inputs(self) -> DispatchInputs:
        """Return the properties of this call that kernel selection depends on."""
        k, v, key_norms, _ = self.storage
        return DispatchInputs(
            self.q,
            k.view.base,
            v.view.base,
            self.batch.seqlen_k,
            self.settings,
            self.alibi_slopes is not None,
            uses_cache=True,
            has_key_norms=key_norms is not None,
            page_size=self.page_size,
            has_tree_mask=self.batch.parents is not None,
        )

    def build_problem(self, target: Target, tile_config: TileConfig, prunes_tiles: bool) -> AttentionProblem:
        """Return the attention kernels' arguments for `tile_config`, with ALiBi tile pruning if `prunes_tiles`."""
        k, v, key_norms, _ = self.storage
        # K's host-side fp8 scale is folded into the softmax scale.
        softmax_scale = self.settings.get_scale(self.q.shape[-1]) * (k.host_scale or 1.0)
        settings = self.settings._replace(scale=softmax_scale)
        inputs = AttentionInputs(
            make_view(self.q),
            k.view,
            v.view,
            self.block_table,
            key_norms if prunes_tiles else None,
            k.per_token_scales or k.fixed_scales,
            v.per_token_scales or v.fixed_scales,
            v.host_scale,
        )
        score_params = make_score_params(settings, self.q, self.batch, self.alibi_slopes, self.sinks)
        config = make_attention_config(
            target, self.q, v.view.base, settings, tile_config, self.page_size, self.norm_block_size
        )
        return AttentionProblem(inputs, self.batch, score_params, config)
