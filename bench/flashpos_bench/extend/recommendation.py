"""Decides which schemes are usable without fine-tuning, and which one to recommend."""

from flashpos_bench.extend.result_types import PasskeyResult, SchemeResult
from flashpos_bench.extend.schemes import SEARCHED_SCHEME_NAME

# Both thresholds are relative to the unmodified model. They are heuristics of this project.
_MAX_PERPLEXITY_RATIO = 1.1
_MIN_RETRIEVAL_RATIO = 0.5


def find_passkey_result(metrics: SchemeResult, length: int) -> PasskeyResult | None:
    """Return the passkey result at `length`, or None if no passkey fits in that length."""
    return next((result for result in metrics["passkeys"] if result["length"] == length), None)


def list_failed_criteria(
    metrics: SchemeResult, unmodified_metrics: SchemeResult, trained_length: int, target_length: int
) -> list[str]:
    """Return a clause for each usability criterion that the scheme fails. The results file stores them as "flaws"."""
    failed_criteria = []
    if (ratio := metrics["tail_over_truncated"]["value"]) > _MAX_PERPLEXITY_RATIO:
        failed_criteria.append(
            f"its perplexity on the last tokens is {ratio:,.2f} times that of an input cut to {trained_length:,}"
        )
    if (ratio := metrics["short_over_as_it_is"]["value"]) > _MAX_PERPLEXITY_RATIO:
        failed_criteria.append(f"its perplexity within {trained_length:,} tokens is {ratio:,.2f} times the model's own")
    baseline = find_passkey_result(unmodified_metrics, trained_length)
    extended = find_passkey_result(metrics, target_length)
    if baseline and extended:
        baseline_accuracy, accuracy = baseline["found"]["value"], extended["found"]["value"]
        if accuracy < _MIN_RETRIEVAL_RATIO * baseline_accuracy:
            failed_criteria.append(
                f"it finds {accuracy:.0%} of passkeys, "
                f"where the model found {baseline_accuracy:.0%} at {trained_length:,}"
            )
    return failed_criteria


def recommend_scheme(schemes: dict[str, SchemeResult], best_fixed_name: str) -> str:
    """Return the name with the lowest perplexity, preferring usable schemes. The first is the unmodified model."""
    eligible_names = [name for name, metrics in schemes.items() if not metrics["flaws"]] or list(schemes)
    recommended_name = min(eligible_names, key=lambda name: schemes[name]["perplexity"]["value"])
    # A gain must be statistically significant: the search's over a fixed scaling, and either's over no change.
    if recommended_name == SEARCHED_SCHEME_NAME and best_fixed_name in eligible_names:
        if schemes[recommended_name]["over_best_fixed"]["high"] >= 1:
            recommended_name = best_fixed_name
    unmodified_name = next(iter(schemes))
    if not schemes[unmodified_name]["flaws"] and schemes[recommended_name]["over_as_it_is"]["high"] >= 1:
        recommended_name = unmodified_name
    return recommended_name
