"""Runs forward passes through the evaluation cache, each in the cheapest dtype that is accurate enough for its use."""

import gc
import hashlib
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from flashpos.core.dispatch import uses_kernels
from flashpos_bench.common import output_files
from flashpos_bench.extend import cpu
from flashpos_bench.extend.checkpoint import Checkpoint
from flashpos_bench.extend.evaluation_cache import EvaluationCache, EvaluationResult
from flashpos_bench.extend.runner import ModelRunner, compute_cross_entropy, compute_top1_matches
from flashpos_bench.extend.schemes import Scheme

Span = tuple[int, int]  # The half-open range of the indices of predicted tokens.
# In nats, the mean absolute change of a token's loss in bf16. SmolLM-135M has 0.03, and Pythia-70M has 2.6.
_MAX_BF16_LOSS_ERROR = 0.05
# The names are hashed into the keys of stored evaluation caches, so they must not change.
_SCORE_FUNCTIONS = {"loss": compute_cross_entropy, "is_likeliest": compute_top1_matches}


class Evaluator:
    """Reported losses use `report_dtype`. The search and the passkeys only compare values, and use `search_dtype`."""

    def __init__(self, checkpoint: Checkpoint, cache: EvaluationCache, device: str, dtype: torch.dtype | None) -> None:
        self.cache = cache
        self._checkpoint = checkpoint
        self._device = device
        self._is_dtype_automatic = dtype is None
        checkpoint_dtype = checkpoint.build_config({}).dtype
        use_checkpoint_dtype = device == "cuda" and checkpoint_dtype in (torch.float16, torch.bfloat16)
        self.report_dtype = self.search_dtype = dtype or (checkpoint_dtype if use_checkpoint_dtype else torch.float32)
        self.environment = output_files.collect_environment(device, "transformers")
        self._fingerprint = checkpoint.compute_fingerprint(), self.environment["device"], self.environment["versions"]
        self._runner: ModelRunner | None = None
        self._get_runner(self.report_dtype)  # Rejects weights that do not load, before any progress is shown.

    def _get_runner(self, dtype: torch.dtype) -> ModelRunner:
        """Return the runner for `dtype`, reloading the model if needed. Only one copy of the weights is in memory."""
        if self._runner is None or self._runner.dtype != dtype:
            self._runner = None
            gc.collect()
            self._runner = ModelRunner(self._checkpoint, dtype, self._device)
            self._timer_start = time.perf_counter()
        return self._runner

    def select_search_dtype(self, scheme: Scheme, input_ids: Tensor) -> None:
        """Set `search_dtype` to bf16 if that is faster, and accurate enough for this model on `input_ids`."""
        # On a CPU, kernels run in Triton's interpreter, which does not support bf16.
        is_bf16_faster = self._device == "cuda" or (cpu.has_native_bf16() and not uses_kernels(input_ids))
        if not (self._is_dtype_automatic and self.report_dtype == torch.float32 and is_bf16_faster):
            return

        def measure_bf16_error() -> EvaluationResult:
            target_indices = torch.arange(1, len(input_ids))
            fp32_losses = self._get_runner(torch.float32).score_tokens(scheme, input_ids, target_indices)
            bf16_losses = self._get_runner(torch.bfloat16).score_tokens(scheme, input_ids, target_indices)
            self._timer_start = time.perf_counter()
            mean_error = (bf16_losses - fp32_losses).abs().mean().nan_to_num(1.0, 1.0)
            return EvaluationResult([float(mean_error)], 0.0)

        result = self.cache.get_or_compute(self._build_cache_inputs("rounding", scheme, input_ids), measure_bf16_error)
        if result.values[0] < _MAX_BF16_LOSS_ERROR:
            self.search_dtype = torch.bfloat16

    def compute_losses(
        self, scheme: Scheme, input_ids: Tensor, spans: Sequence[Span], dtype: torch.dtype
    ) -> EvaluationResult:
        """Return the mean cross-entropy of each span."""
        return self._compute_span_means("loss", scheme, input_ids, spans, dtype)

    def compute_exact_matches(self, scheme: Scheme, input_ids: Tensor, spans: Sequence[Span]) -> list[float]:
        """Return 1 for each span that greedy decoding would generate, and 0 for the others."""
        accuracies = self._compute_span_means("is_likeliest", scheme, input_ids, spans, self.search_dtype).values
        return [float(accuracy == 1) for accuracy in accuracies]

    def _build_cache_inputs(self, metric_name: str, scheme: Scheme, input_ids: Tensor) -> list[object]:
        input_digest = hashlib.sha256(input_ids.numpy().tobytes()).hexdigest()
        return [metric_name, self._fingerprint, scheme.fields, scheme.slope_factor, input_digest]

    def _compute_span_means(
        self, metric_name: str, scheme: Scheme, input_ids: Tensor, spans: Sequence[Span], dtype: torch.dtype
    ) -> EvaluationResult:
        def run_forward_pass() -> EvaluationResult:
            target_indices = torch.cat([torch.arange(*span) for span in spans]).unique()
            compute_scores = _SCORE_FUNCTIONS[metric_name]
            scores = self._get_runner(dtype).score_tokens(scheme, input_ids, target_indices, compute_scores).double()
            if not scores.isfinite().all():
                raise ValueError(f"{self._checkpoint.name} gives losses that are not finite in {dtype}")
            means = [float(scores[(start <= target_indices) & (target_indices < end)].mean()) for start, end in spans]
            # The time includes the host work since the previous pass, which is significant for a small model.
            now = time.perf_counter()
            seconds = now - self._timer_start
            self._timer_start = now
            return EvaluationResult(means, round(seconds, 4))

        cache_inputs = [*self._build_cache_inputs(metric_name, scheme, input_ids), spans, str(dtype)]
        return self.cache.get_or_compute(cache_inputs, run_forward_pass)
