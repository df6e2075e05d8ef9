"""Runs one loaded model under any scheme. Logits are computed in chunks, so memory is linear in the length."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

import flashpos as fp
from flashpos.core.dispatch import uses_kernels
from flashpos_bench.common.model_scheme import suppress_transformers_warnings
from flashpos_bench.extend import cpu
from flashpos_bench.extend.checkpoint import Checkpoint
from flashpos_bench.extend.meta_model import MetaModel
from flashpos_bench.extend.schemes import Scheme

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

_MAX_LOGITS_PER_CHUNK = {"cpu": 6 << 20, "cuda": 128 << 20}

# Maps fp32 logits [rows, vocab_size] and target ids [rows] to scores [rows].
ScoreFunction = Callable[[Tensor, Tensor], Tensor]


def compute_cross_entropy(logits: Tensor, target_ids: Tensor) -> Tensor:
    """Return the loss in nats. Overwrites `logits`, because on a CPU allocation costs more than the arithmetic."""
    return -torch.log_softmax(logits, -1, out=logits).gather(-1, target_ids[:, None])[:, 0]


def compute_top1_matches(logits: Tensor, target_ids: Tensor) -> Tensor:
    return (logits.argmax(-1) == target_ids).float()


class _CachedDecoderForward:
    """Replaces a decoder's `forward`: runs it once, and returns only the hidden states at `positions` in each call.

    The model's own LM head, soft cap and logit scale then run on one chunk of positions at a time.
    """

    def __init__(self, forward: Callable[..., ModelOutput]) -> None:
        self._forward = forward
        self.output: ModelOutput | None = None
        self.positions: Tensor | None = None

    def __call__(self, *args: object, **kwargs: object) -> ModelOutput:
        if self.output is None:
            self.output = self._forward(*args, **kwargs)
        return dataclasses.replace(self.output, last_hidden_state=self.output.last_hidden_state[:, self.positions])


@contextlib.contextmanager
def _cache_decoder_output(model: PreTrainedModel) -> Iterator[_CachedDecoderForward]:
    decoder = model.model if model.base_model is model else model.base_model  # Llama 4 misnames its base model.
    original_forward = decoder.forward
    decoder.forward = cached_forward = _CachedDecoderForward(original_forward)
    try:
        yield cached_forward
    finally:
        decoder.forward = original_forward


class ModelRunner:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: str) -> None:
        self.dtype = dtype
        self._checkpoint = checkpoint
        self._model = checkpoint.load_model(dtype, device)
        self._device = self._model.device
        self._active_scheme = Scheme({})
        self._uses_kernels = uses_kernels(torch.empty(0, device=self._device))

    def _apply_scheme(self, scheme: Scheme) -> None:
        if scheme.rope is None:
            # The loaded model's config holds the previous scheme's slopes, so read the checkpoint's.
            slopes = fp.hf.slopes_from_config(self._checkpoint.build_config({})) * scheme.slope_factor
            fp.hf.patch(self._model, alibi_slopes=slopes)
            return
        meta_model = MetaModel(self._checkpoint.build_config(scheme.fields))
        meta_model.apply_to(self._model)
        if not self._uses_kernels:
            for rotary_embedding in meta_model.rotary_embeddings.values():
                # With a hook, a patched model's rotary embedding computes cos and sin once for all layers. Without
                # one, the reference implementation would compute them in every layer.
                rotary_embedding.register_forward_hook(lambda *_: None)

    @suppress_transformers_warnings()
    @torch.no_grad()
    def score_tokens(
        self,
        scheme: Scheme,
        input_ids: Tensor,
        target_indices: Tensor,
        compute_scores: ScoreFunction = compute_cross_entropy,
    ) -> Tensor:
        """Return, on the CPU, the score of the model's prediction of each token `input_ids[target_indices]`."""
        # A length-dependent scheme is always reapplied, because transformers' dynamic NTK keeps its longest length.
        if scheme != self._active_scheme or scheme.depends_on_length:
            self._apply_scheme(scheme)
            self._active_scheme = scheme
        vocab_size = len(self._model.get_input_embeddings().weight)
        max_token_id = int(input_ids.max())
        if max_token_id >= vocab_size:
            raise ValueError(
                f"the tokenizer of {self._checkpoint.name} gives token {max_token_id}, "
                f"but the model's vocabulary has {vocab_size} tokens"
            )
        input_ids = input_ids.to(self._device)
        chunk_size = max(_MAX_LOGITS_PER_CHUNK[self._device.type] // vocab_size, 1)
        matmul_context = contextlib.nullcontext() if self._uses_kernels else cpu.use_fastest_fp32_matmul()
        scores = []
        with matmul_context, _cache_decoder_output(self._model) as cached_forward:
            for chunk_indices in target_indices.to(self._device).split(chunk_size):
                cached_forward.positions = chunk_indices - 1
                logits = self._model(input_ids=input_ids[None], use_cache=False, return_dict=True).logits[0].float()
                if cached_forward.output is None or len(logits) != len(chunk_indices):
                    raise ValueError(f"{type(self._model).__name__} cannot compute its logits in chunks")
                scores.append(compute_scores(logits, input_ids[chunk_indices]))
        return torch.cat(scores).cpu()
