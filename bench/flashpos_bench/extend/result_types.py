"""The structure of what `extend` returns and stores. Every key is part of version 1 of the file format."""

from typing import Any, NotRequired, TypedDict

# Fields of a transformers config.json.
ConfigFields = dict[str, Any]


class Estimate(TypedDict):
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float


class PasskeyResult(TypedDict):
    """Passkey retrieval accuracy at one prompt length."""

    length: int
    found: Estimate  # Over all depths.
    by_depth: list[Estimate]


class PerplexityMetrics(TypedDict):
    """One scheme's metrics on the held-out windows. Each "over" key is a ratio of perplexities."""

    perplexity: Estimate
    over_best_fixed: Estimate
    over_as_it_is: Estimate  # "as it is" means the unmodified model.
    tail_over_truncated: Estimate  # On the last tokens, over the unmodified model on a truncated input.
    short_loss: Estimate  # In nats, on inputs of the trained length.
    short_over_as_it_is: Estimate
    by_position: list[Estimate]  # One perplexity per position bin.
    by_position_over_best_fixed: list[Estimate]
    window_losses: list[float]


class SchemeResult(PerplexityMetrics):
    passkeys: list[PasskeyResult]
    fields: ConfigFields
    slope_factor: float
    flaws: list[str]  # The usability criteria that the scheme fails.


class SearchSummary(TypedDict):
    """The cost of the LongRoPE search. The "short" keys are for its second stage, on the short factors."""

    passes: int
    short_passes: int
    candidates: int
    short_candidates: int
    seconds: float
    out_of_time: bool


class TextMetadata(TypedDict):
    """Enough to reproduce the windows from the same text, without any of its content."""

    name: str
    sha256: str
    opening: list[int]  # The prefix token ids of every window.
    search_starts: list[int]
    held_out_starts: list[int]


class ExtendResults(TypedDict):
    """The results of one run. The docstring of `extend` describes the keys."""

    model: str
    revision: str | None
    trained_length: int
    length: int
    recommended: str
    usable: bool
    fields: ConfigFields
    section: str | None
    best_fixed: str
    settings: dict[str, float | None]
    text: TextMetadata
    dtypes: dict[str, str]
    environment: dict[str, object]
    search: SearchSummary | None
    bins: list[list[int]]
    tail: list[int]
    depths: list[float]
    schemes: dict[str, SchemeResult]
    cost: NotRequired[dict[str, float]]  # Added when the run ends.
