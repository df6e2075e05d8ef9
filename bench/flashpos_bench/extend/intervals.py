"""Point estimates with 95% confidence intervals, for means, perplexities, perplexity ratios and proportions."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

import numpy as np

from flashpos_bench.extend.result_types import Estimate

_CONFIDENCE = 0.95
_MAX_LOG_PERPLEXITY = 200  # Results files hold numbers up to 1e100.


@functools.cache
def _compute_t_critical_value(degrees_of_freedom: int) -> float:
    """Return the two-sided critical value of Student's t distribution with ν degrees of freedom.

    In terms of θ = atan(t / √ν), the density is proportional to cos(θ)^(ν − 1), which is integrated over [0, π/2].
    """
    edges = np.linspace(0, math.pi / 2, 10_001)
    cumulative_mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    angle = np.interp(_CONFIDENCE * cumulative_mass[-1], cumulative_mass, edges[1:])
    return math.sqrt(degrees_of_freedom) * math.tan(angle)


def estimate_mean(samples: Sequence[float]) -> Estimate:
    """Return Student's t interval. Each sample is a whole window, because a window's tokens are not independent."""
    mean = fmean(samples)
    margin = _compute_t_critical_value(len(samples) - 1) * stdev(samples) / math.sqrt(len(samples))
    return Estimate(value=mean, low=mean - margin, high=mean + margin)


def estimate_perplexity(losses: Sequence[float]) -> Estimate:
    mean_loss = estimate_mean(losses)
    logs = mean_loss["value"], mean_loss["low"], mean_loss["high"]
    value, low, high = (math.exp(min(log, _MAX_LOG_PERPLEXITY)) for log in logs)
    return Estimate(value=value, low=low, high=high)


def estimate_perplexity_ratio(losses: Sequence[float], baseline_losses: Sequence[float]) -> Estimate:
    """Estimate the ratio from paired losses on the same windows, which cancels most of the between-window variance."""
    return estimate_perplexity([loss - baseline for loss, baseline in zip(losses, baseline_losses, strict=True)])


def estimate_proportion(outcomes: Sequence[float]) -> Estimate:
    """Return the Wilson score interval for outcomes of 0 or 1."""
    proportion = fmean(outcomes)
    z_squared_over_n = NormalDist().inv_cdf((1 + _CONFIDENCE) / 2) ** 2 / len(outcomes)
    center = proportion + z_squared_over_n / 2
    margin = math.sqrt(z_squared_over_n * proportion * (1 - proportion) + z_squared_over_n**2 / 4)
    low = (center - margin) / (1 + z_squared_over_n)
    high = (center + margin) / (1 + z_squared_over_n)
    return Estimate(value=proportion, low=min(max(low, 0.0), proportion), high=max(min(high, 1.0), proportion))
