"""The recommendation rules, in priority order: the first that applies to a request is selected."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

import flashpos as fp
from flashpos.schemes.scalings import Scaling
from flashpos_bench.pick.budget import Budget

_YARN_PAPER = "Peng et al. 2023, arXiv 2309.00071"
_ALIBI_PAPER = "Press et al. 2021, arXiv 2108.12409"
_BASE_PAPER = "Men et al. 2024, arXiv 2405.14591"
_CANDIDATE_BASES = [10.0**exponent for exponent in range(4, 16)]
_MAX_DISTANCES = 1 << 20  # For a longer target length, the distances are sampled.
_DISTANCES_PER_CHUNK = 1 << 14


@dataclass(frozen=True)
class Request:
    trained_length: int
    target_length: int
    budget: Budget
    rope: fp.Rope | None  # The model's current RoPE, or None if it uses ALiBi.

    @property
    def length_ratio(self) -> float:
        return self.target_length / self.trained_length

    @property
    def scaling(self) -> Scaling | None:
        return None if self.rope is None else self.rope.scaling


@dataclass(frozen=True)
class Rule:
    scheme_name: str
    applies_to: Callable[[Request], bool]
    build_rope: Callable[[Request, fp.Rope], fp.Rope] | None  # From the model's current RoPE. None for ALiBi.
    reason: str


def _select_base(request: Request, rope: fp.Rope) -> fp.Rope:
    """Apply Men et al.'s bound: use the first base for which q·k >= 0 at every distance when q equals k."""
    length = request.target_length
    distances = torch.linspace(0, length - 1, min(length, _MAX_DISTANCES), dtype=torch.float64).round()
    for base in _CANDIDATE_BASES:
        candidate = replace(rope, base=base, scaling=None)
        frequencies = candidate.frequencies()
        scores = ((chunk[:, None] * frequencies).cos().sum(-1) for chunk in distances.split(_DISTANCES_PER_CHUNK))
        if all(chunk_scores.min() >= 0 for chunk_scores in scores):
            return candidate
    raise ValueError(f"no base up to {base:g} supports {length:,} tokens with a head size of {rope.head_dim}")


def _add_dynamic_ntk(request: Request, rope: fp.Rope) -> fp.Rope:
    return replace(rope, scaling=fp.DynamicNTK(request.length_ratio, request.trained_length))


def _add_yarn(request: Request, rope: fp.Rope) -> fp.Rope:
    return replace(rope, scaling=fp.YaRN(request.length_ratio, request.trained_length))


def _increase_scaling_factor(request: Request, rope: fp.Rope) -> fp.Rope:
    scaling: Any = rope.scaling
    if isinstance(scaling, fp.LongRoPE):
        raise ValueError(
            f"no rule extends this model past {request.trained_length:,} tokens: its LongRoPE factors came from a "
            f"search, which `flashpos extend MODEL --length {request.target_length}` repeats"
        )
    return replace(rope, scaling=replace(scaling, factor=scaling.factor * request.length_ratio))


RULES = (
    Rule(
        "RoPE, with a base for the length",
        lambda request: request.budget is Budget.scratch and request.length_ratio == 1,
        _select_base,
        "The model is trained at its full length, so nothing has to extrapolate. The base must grow with the length: "
        f"if it is too small, perplexity stays low while long-range retrieval fails ({_BASE_PAPER}).",
    ),
    Rule(
        "ALiBi",
        lambda request: request.budget is Budget.scratch,
        None,
        f"ALiBi keeps its perplexity past the trained length with no further training ({_ALIBI_PAPER}). It does so by "
        "favouring nearby keys: if you need exact long-range retrieval, use RoPE and fine-tune at the target length.",
    ),
    Rule(
        "the model's own ALiBi",
        lambda request: request.rope is None,
        None,
        f"ALiBi extrapolates past the trained length unchanged ({_ALIBI_PAPER}), and the weights depend on these "
        "slopes. Retrieval still degrades at distances that the model was not trained on.",
    ),
    Rule(
        "the model's own RoPE",
        lambda request: request.length_ratio == 1 or isinstance(request.scaling, fp.DynamicNTK),
        lambda request, rope: rope,
        "It already supports this length, and the weights depend on its frequencies.",
    ),
    Rule(
        "the model's own scaling, with a larger factor",
        lambda request: request.scaling is not None,
        _increase_scaling_factor,
        "The weights are trained for this scaling, so keep its type and raise its factor in proportion to the length. "
        "A second extension is the least reliable of these rules: fine-tune if you can, and test retrieval.",
    ),
    Rule(
        "dynamic NTK",
        lambda request: request.budget is Budget.none and request.length_ratio <= 2,
        _add_dynamic_ntk,
        "It leaves inputs up to the trained length unchanged, and raises the base only for longer ones. "
        f"It is designed for models that are not fine-tuned ({_YARN_PAPER}).",
    ),
    Rule(
        "YaRN",
        lambda request: request.budget is Budget.none,
        _add_yarn,
        "It interpolates only the low frequencies, whose angles would leave the trained range, and keeps the high "
        f"frequencies that order nearby tokens ({_YARN_PAPER}). Without fine-tuning, expect a loss of quality that "
        "grows with the factor, on short inputs too.",
    ),
    Rule(
        "YaRN",
        lambda request: True,
        _add_yarn,
        "It keeps the high frequencies that order nearby tokens, so it needs little fine-tuning: the paper reports a "
        f"tenth of the tokens that earlier methods needed ({_YARN_PAPER}). Fine-tune with the scaling enabled.",
    ),
)


def select_rule(request: Request) -> Rule:
    return next(rule for rule in RULES if rule.applies_to(request))
