"""Measures each scheme's perplexity on the held-out windows, and its passkey retrieval accuracy."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from torch import Tensor

from flashpos_bench.extend.display import ProgressDisplay
from flashpos_bench.extend.evaluator import Evaluator, Span
from flashpos_bench.extend.intervals import (
    estimate_mean,
    estimate_perplexity,
    estimate_perplexity_ratio,
    estimate_proportion,
)
from flashpos_bench.extend.passkeys import DEPTHS, PasskeyPrompt
from flashpos_bench.extend.result_types import PasskeyResult, PerplexityMetrics
from flashpos_bench.extend.schemes import SEARCHED_SCHEME_NAME, Scheme
from flashpos_bench.extend.windows import TokenWindows

# The number of position bins below the trained length, and again above it.
_BINS_PER_RANGE = 4


@dataclass(frozen=True)
class EvaluationSpans:
    """The ranges of token positions over which losses are averaged."""

    trained_length: int
    target_length: int

    @property
    def last_tokens(self) -> Span:
        """The tokens that keep half of the trained length as context, even in an input truncated to that length."""
        return max(self.target_length - self.trained_length // 2, self.trained_length), self.target_length

    @property
    def bins(self) -> list[Span]:
        edges = [
            *np.linspace(0, self.trained_length, _BINS_PER_RANGE + 1),
            *np.linspace(self.trained_length, self.target_length, _BINS_PER_RANGE + 1),
        ]
        # Token 0 is never predicted.
        return list(itertools.pairwise(sorted({max(round(edge), 1) for edge in edges})))


def _evaluate_prompts(evaluator: Evaluator, scheme: Scheme, length: int, prompts: list[PasskeyPrompt]) -> PasskeyResult:
    outcomes_by_depth: dict[float, list[float]] = {depth: [] for depth in DEPTHS}
    for prompt in prompts:
        outcomes = evaluator.compute_exact_matches(scheme, prompt.input_ids, list(prompt.answer_spans.values()))
        for depth, outcome in zip(prompt.answer_spans, outcomes, strict=True):
            outcomes_by_depth[depth].append(outcome)
    all_outcomes = list(itertools.chain.from_iterable(outcomes_by_depth.values()))
    return {
        "length": length,
        "found": estimate_proportion(all_outcomes),
        "by_depth": list(map(estimate_proportion, outcomes_by_depth.values())),
    }


def measure_passkey_retrieval(
    evaluator: Evaluator,
    schemes: dict[str, Scheme],
    prompts_by_length: dict[int, list[PasskeyPrompt]],
    display: ProgressDisplay,
) -> dict[str, list[PasskeyResult]]:
    """Return, by scheme name, one result per prompt length."""
    results: dict[str, list[PasskeyResult]] = {name: [] for name in schemes}
    tasks = list(itertools.product(schemes, prompts_by_length))
    for name, length in display.track_items("Measuring passkey retrieval", tasks):
        results[name].append(_evaluate_prompts(evaluator, schemes[name], length, prompts_by_length[length]))
    return results


@dataclass(frozen=True)
class _SchemeLosses:
    """One scheme's mean losses. Each sequence has one element per held-out window."""

    full_window: Sequence[float]
    short_context: Sequence[float]
    last_tokens: Sequence[float]
    bins: Sequence[Sequence[float]]

    @staticmethod
    def from_window_rows(rows: list[list[float]]) -> "_SchemeLosses":
        full_window, short_context, last_tokens, *bins = zip(*rows, strict=True)
        return _SchemeLosses(full_window, short_context, last_tokens, bins)


def _compute_window_losses(evaluator: Evaluator, scheme: Scheme, window: Tensor, spans: EvaluationSpans) -> list[float]:
    """Return the mean loss over the full window, the trained length, the last tokens, and then each bin."""
    short_span = 1, spans.trained_length
    all_spans = [(1, spans.target_length), short_span, spans.last_tokens, *spans.bins]
    losses = list(evaluator.compute_losses(scheme, window, all_spans, evaluator.report_dtype).values)
    # For other schemes, the first tokens of a long input have the same losses as a short input.
    if scheme.depends_on_length:
        short_window = window[: spans.trained_length]
        losses[1] = evaluator.compute_losses(scheme, short_window, [short_span], evaluator.report_dtype).values[0]
    return losses


def _compute_truncated_loss(
    evaluator: Evaluator, scheme: Scheme, window: Tensor, prefix_length: int, spans: EvaluationSpans
) -> float:
    """Return the loss on the last tokens of an input truncated to the trained length: the no-extension baseline."""
    dropped_count = spans.target_length - spans.trained_length
    truncated_window = window[[*range(prefix_length), *range(prefix_length + dropped_count, spans.target_length)]]
    span = spans.last_tokens[0] - dropped_count, spans.trained_length
    return evaluator.compute_losses(scheme, truncated_window, [span], evaluator.report_dtype).values[0]


def _summarize_losses(
    losses: _SchemeLosses, best_fixed: _SchemeLosses, unmodified: _SchemeLosses, truncated_losses: list[float]
) -> PerplexityMetrics:
    return {
        "perplexity": estimate_perplexity(losses.full_window),
        "over_best_fixed": estimate_perplexity_ratio(losses.full_window, best_fixed.full_window),
        "over_as_it_is": estimate_perplexity_ratio(losses.full_window, unmodified.full_window),
        "tail_over_truncated": estimate_perplexity_ratio(losses.last_tokens, truncated_losses),
        "short_loss": estimate_mean(losses.short_context),
        "short_over_as_it_is": estimate_perplexity_ratio(losses.short_context, unmodified.short_context),
        "by_position": list(map(estimate_perplexity, losses.bins)),
        "by_position_over_best_fixed": list(map(estimate_perplexity_ratio, losses.bins, best_fixed.bins)),
        "window_losses": list(losses.full_window),
    }


def measure_perplexities(
    evaluator: Evaluator,
    schemes: dict[str, Scheme],
    windows: TokenWindows,
    spans: EvaluationSpans,
    display: ProgressDisplay,
) -> tuple[dict[str, PerplexityMetrics], str]:
    """Return each scheme's metrics, and the name of the best fixed scheme. The first scheme is the unmodified model."""
    unmodified_name, prefix_length = next(iter(schemes)), len(windows.prefix_ids)
    window_rows: dict[str, list[list[float]]] = {name: [] for name in schemes}
    truncated_losses = []
    for name, window in display.track_items("Measuring perplexity", list(itertools.product(schemes, windows.held_out))):
        window_rows[name].append(_compute_window_losses(evaluator, schemes[name], window, spans))
        if name == unmodified_name:
            truncated_losses.append(_compute_truncated_loss(evaluator, schemes[name], window, prefix_length, spans))
    losses = {name: _SchemeLosses.from_window_rows(rows) for name, rows in window_rows.items()}
    fixed_names = [name for name in schemes if name != SEARCHED_SCHEME_NAME]
    best_fixed_name = min(fixed_names, key=lambda name: fmean(losses[name].full_window))
    metrics = {
        name: _summarize_losses(losses[name], losses[best_fixed_name], losses[unmodified_name], truncated_losses)
        for name in schemes
    }
    return metrics, best_fixed_name
