"""An evolutionary search for one scale factor per channel pair, non-decreasing with wavelength, and an amplitude.

It follows LongRoPE (Ding et al. 2024, arXiv 2402.13753): known scalings are the initial population, and the best
candidates undergo mutation and crossover. Three changes make tens of forward passes enough: most mutations move many
pairs together, a step is repeated or reversed as in a line search, and the evaluation of a candidate stops at the first
window on which it is clearly worse than the best.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

_PARENT_POOL_SIZE = 4
_CROSSOVER_PROBABILITY = 0.15
_FACTOR_DECIMALS = 3
# In nats, how far a candidate's loss may exceed the best before its last window. It is about bf16's error in a mean.
_LOSS_TOLERANCE = 0.001
# Consecutive iterations without a new candidate. A search space of one or two pairs can be exhausted.
_MAX_STALLED_ITERATIONS = 1000
_AMPLITUDE_RANGE = 0.5, 2.0


@dataclass(frozen=True)
class Candidate:
    factors: tuple[float, ...]
    amplitude: float

    def to_genes(self) -> np.ndarray:
        """Return the logarithms of the factors, followed by that of the amplitude."""
        return np.log([*self.factors, self.amplitude])


@dataclass(frozen=True)
class SearchSpace:
    max_factor: float
    factor_step: float  # A typical change of a factor's logarithm.
    amplitude_step: float  # 0 keeps the amplitude fixed.

    def project_genes(self, genes: np.ndarray) -> Candidate:
        """Return the valid candidate for `genes`: its factors are sorted, and its values clipped and rounded."""
        values = np.exp(genes)
        factors = np.sort(values[:-1]).clip(1, self.max_factor).round(_FACTOR_DECIMALS)
        amplitude = round(float(values[-1].clip(*_AMPLITUDE_RANGE)), _FACTOR_DECIMALS + 1)
        return Candidate(tuple(factors.tolist()), amplitude)


class EvolutionarySearch:
    """Minimizes the mean over windows of `compute_loss(candidate, window_index)`.

    `compute_loss` can end the search by raising an exception, after which `best_candidate` is still valid.
    """

    def __init__(
        self,
        initial_candidates: Sequence[Candidate],
        space: SearchSpace,
        window_count: int,
        compute_loss: Callable[[Candidate, int], float],
        seed: int,
    ) -> None:
        self._initial_candidates = [space.project_genes(candidate.to_genes()) for candidate in initial_candidates]
        self._space = space
        self._window_count = window_count
        self._compute_loss = compute_loss
        self._rng = np.random.default_rng(seed)
        self._best_window_losses: dict[int, float] = {}
        self.best_candidate = self._initial_candidates[0]
        self.mean_losses: dict[Candidate, float] = {}  # Estimated for the candidates that were stopped early.

    def iterate_improvements(self) -> Iterator[Candidate]:
        """Run the search, and yield each new best candidate."""
        yield from filter(self._try_candidate, self._initial_candidates)
        stalled_iterations = 0
        while stalled_iterations < _MAX_STALLED_ITERATIONS:
            evaluated_count = len(self.mean_losses)
            parent = self._sample_parent()
            genes = parent.to_genes()
            use_crossover = self._rng.random() < _CROSSOVER_PROBABILITY
            step = (self._cross_genes(genes) if use_crossover else self._mutate_genes(genes)) - genes
            for direction in (step, -step):
                while self._try_candidate(child := self._space.project_genes(parent.to_genes() + direction)):
                    parent = child
                    yield child
                has_improved = parent.to_genes().tolist() != genes.tolist()
                # If a step did not increase the loss, its reverse is unlikely to decrease it.
                if has_improved or self.mean_losses[child] < self.mean_losses[parent] + _LOSS_TOLERANCE / 2:
                    break
            stalled_iterations = stalled_iterations + 1 if len(self.mean_losses) == evaluated_count else 0

    def _try_candidate(self, candidate: Candidate) -> bool:
        """Evaluate `candidate` with early stopping, unless it is a duplicate. Return True if it is the new best."""
        if candidate in self.mean_losses:
            return False
        window_losses: dict[int, float] = {}
        for offset in range(self._window_count):
            # The first window rotates between candidates, so that no single window decides which are stopped early.
            window_index = (len(self.mean_losses) + offset) % self._window_count
            window_losses[window_index] = self._compute_loss(candidate, window_index)
            if self._best_window_losses:
                excess_loss = fmean(loss - self._best_window_losses[index] for index, loss in window_losses.items())
                if excess_loss >= _LOSS_TOLERANCE * (1 - len(window_losses) / self._window_count):
                    self.mean_losses[candidate] = self.mean_losses[self.best_candidate] + excess_loss
                    return False
        self.best_candidate = candidate
        self._best_window_losses = window_losses
        self.mean_losses[candidate] = fmean(window_losses.values())
        return True

    def _get_parent_pool(self) -> list[Candidate]:
        return sorted(self.mean_losses, key=self.mean_losses.__getitem__)[:_PARENT_POOL_SIZE]

    def _sample_parent(self) -> Candidate:
        parent_pool = self._get_parent_pool()
        rank = min(int(self._rng.geometric(0.8)), len(parent_pool))
        return parent_pool[rank - 1]

    def _cross_genes(self, genes: np.ndarray) -> np.ndarray:
        """Apply single-point crossover with a member of the parent pool or of the initial population."""
        mates = [*self._get_parent_pool(), *self._initial_candidates]
        mate_genes = mates[self._rng.integers(len(mates))].to_genes()
        is_high_frequency = np.arange(len(genes)) < self._rng.integers(1, len(genes))
        from_mate = is_high_frequency if self._rng.random() < 0.5 else ~is_high_frequency
        from_mate[-1] = False  # Keep the amplitude.
        return np.where(from_mate, mate_genes, genes)

    def _mutate_genes(self, genes: np.ndarray) -> np.ndarray:
        rng, factor_step = self._rng, self._space.factor_step
        log_factors, log_amplitude = genes[:-1], genes[-1]
        pair_positions = np.linspace(0, 1, len(log_factors))
        strength = rng.choice([-1, 1]) * rng.uniform(0.4, 1.4)
        mutation_types = ["band", "band", "band", "scale", "shift", "resample"]  # Repeats are sampling weights.
        if self._space.amplitude_step:
            mutation_types += ["amplitude", "amplitude"]
        match rng.choice(mutation_types):
            case "band":
                center, width = rng.random(), rng.uniform(0.06, 0.25)
                # High-frequency pairs encode the order of nearby tokens, and tolerate only smaller changes.
                height = strength * factor_step * (0.3 + center)
                log_factors = log_factors + height * np.exp(-(((pair_positions - center) / width) ** 2) / 2)
            case "scale":
                log_factors = log_factors * (1 + strength * factor_step / max(log_factors[-1], 2 * factor_step))
            case "shift":
                log_factors = np.interp(pair_positions + 0.05 * strength, pair_positions, log_factors)
            case "resample":  # The paper's mutation: some factors are resampled between their neighbours.
                bounds = np.concatenate([[0], log_factors, [log_factors[-1] + factor_step]])
                is_resampled = rng.random(len(log_factors)) < 0.3
                log_factors = np.where(is_resampled, rng.uniform(bounds[:-2], bounds[2:]), log_factors)
            case "amplitude":
                log_amplitude += strength * self._space.amplitude_step
        return np.append(log_factors, log_amplitude)
