"""Searches for LongRoPE's long factors and amplitude, and then for its short factors, within a budget."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from flashpos_bench.extend.display import ProgressDisplay
from flashpos_bench.extend.evaluator import Evaluator
from flashpos_bench.extend.evolution import Candidate, EvolutionarySearch, SearchSpace
from flashpos_bench.extend.result_types import SearchSummary
from flashpos_bench.extend.schemes import ContextExtension, Scheme

_LONG_PASSES_PER_SHORT_PASS = 3
# Most promising first, so that early stopping saves the most passes on the others.
_INITIAL_SCHEME_ORDER = "its own, raised", "its own", "YaRN", "Llama 3", "NTK-aware", "linear", "no scaling"


class _BudgetExhaustedError(Exception):
    pass


@dataclass
class _SearchBudget:
    max_passes: int
    max_seconds: float
    used_passes: int = 0
    used_seconds: float = 0.0  # Sums the cached times, so a resumed search stops where an uninterrupted one would.
    timed_out: bool = False

    @property
    def used_fraction(self) -> float:
        return max(self.used_passes / self.max_passes, self.used_seconds / self.max_seconds)

    def raise_if_exhausted(self) -> None:
        """Raise unless one more forward pass of average duration fits in the budget."""
        if self.used_passes >= self.max_passes:
            raise _BudgetExhaustedError
        if self.used_passes and self.used_seconds * (1 + 1 / self.used_passes) > self.max_seconds:
            self.timed_out = True
            raise _BudgetExhaustedError


@dataclass(frozen=True)
class LongRopeSearch:
    extension: ContextExtension
    evaluator: Evaluator
    seed: int
    display: ProgressDisplay

    def find_scheme(
        self, fixed_schemes: dict[str, Scheme], windows: Sequence[Tensor], max_passes: int, max_seconds: float | None
    ) -> tuple[Scheme, SearchSummary]:
        """Return the best LongRoPE scheme on `windows`, and a summary of the search."""
        extension = self.extension
        initial_candidates = [
            Candidate(tuple(extension.compute_pair_factors(rope, extension.target_length)), rope.amplitude)
            for name in _INITIAL_SCHEME_ORDER
            if name in fixed_schemes and (rope := fixed_schemes[name].rope)
        ]
        model_short_factors = extension.compute_pair_factors(extension.model_rope, extension.trained_length)
        max_factor = 2 * max(max(candidate.factors) for candidate in initial_candidates)
        log_length_ratio = max(math.log(extension.factor), 0.3)

        def build_long_scheme(candidate: Candidate) -> Scheme:
            return extension.build_longrope_scheme(model_short_factors, list(candidate.factors), candidate.amplitude)

        # Only this stage has a time budget, so that its pass count alone reproduces the whole search. The second stage
        # fits in the remaining time, because its passes are shorter.
        long_time_fraction = _LONG_PASSES_PER_SHORT_PASS / (_LONG_PASSES_PER_SHORT_PASS + 1)
        long_budget = _SearchBudget(max_passes, math.inf if max_seconds is None else max_seconds * long_time_fraction)
        best_long, long_candidate_count = self._run_stage(
            "long factors",
            initial_candidates,
            SearchSpace(max_factor, factor_step=0.15 * log_length_ratio, amplitude_step=0.03),
            windows,
            long_budget,
            build_long_scheme,
        )

        def build_final_scheme(short_candidate: Candidate) -> Scheme:
            short_factors = list(short_candidate.factors)
            return extension.build_longrope_scheme(short_factors, list(best_long.factors), best_long.amplitude)

        initial_short_factors = (
            model_short_factors,
            [1.0] * len(model_short_factors),
            [math.sqrt(factor) for factor in best_long.factors],
            best_long.factors,
        )
        short_budget = _SearchBudget(long_budget.used_passes // _LONG_PASSES_PER_SHORT_PASS, math.inf)
        best_short, short_candidate_count = self._run_stage(
            "short factors",
            [Candidate(tuple(factors), best_long.amplitude) for factors in initial_short_factors],
            SearchSpace(max_factor, factor_step=0.05, amplitude_step=0),
            [window[: extension.trained_length] for window in windows],
            short_budget,
            build_final_scheme,
        )
        return build_final_scheme(best_short), {
            "passes": long_budget.used_passes,
            "short_passes": short_budget.used_passes,
            "candidates": long_candidate_count,
            "short_candidates": short_candidate_count,
            "seconds": round(long_budget.used_seconds + short_budget.used_seconds, 1),
            "out_of_time": long_budget.timed_out,
        }

    def _run_stage(
        self,
        stage_name: str,
        initial_candidates: Sequence[Candidate],
        space: SearchSpace,
        windows: Sequence[Tensor],
        budget: _SearchBudget,
        build_scheme: Callable[[Candidate], Scheme],
    ) -> tuple[Candidate, int]:
        """Search until `budget` is exhausted. Return the best candidate and the number of candidates evaluated."""
        evaluator = self.evaluator
        update_progress = self.display.start_stage(f"Searching for {stage_name}")

        def compute_loss(candidate: Candidate, window_index: int) -> float:
            budget.raise_if_exhausted()
            scheme, window = build_scheme(candidate), windows[window_index]
            result = evaluator.compute_losses(scheme, window, [(1, len(window))], evaluator.search_dtype)
            budget.used_passes += 1
            budget.used_seconds += result.seconds
            update_progress(budget.used_fraction)
            return result.values[0]

        search = EvolutionarySearch(initial_candidates, space, len(windows), compute_loss, self.seed)
        with contextlib.suppress(_BudgetExhaustedError):
            for candidate in search.iterate_improvements():
                evaluator.cache.save_best_fields(build_scheme(candidate).fields)
                perplexity = math.exp(search.mean_losses[candidate])
                self.display.print_line(
                    f"  pass {budget.used_passes}: perplexity {perplexity:.3f} on the search windows"
                )
        update_progress(1)
        return search.best_candidate, len(search.mean_losses)
