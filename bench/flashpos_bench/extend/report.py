"""Formats the results of `extend` as tables, as a recommendation, and as a Markdown report."""

import json
import re
import textwrap
from typing import NamedTuple

from flashpos_bench.extend.recommendation import find_passkey_result
from flashpos_bench.extend.result_types import ConfigFields, Estimate, ExtendResults
from flashpos_bench.extend.schemes import SEARCHED_SCHEME_NAME


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]


def _format_number(value: float) -> str:
    if abs(value) < 100:
        return f"{value:.2f}"
    return f"{value:,.0f}" if abs(value) < 1e6 else f"{value:.0e}"


def _format_estimate(estimate: Estimate) -> str:
    value, low, high = map(_format_number, (estimate["value"], estimate["low"], estimate["high"]))
    return f"{value} [{low}, {high}]"


def _format_ratio(ratio: Estimate) -> str:
    """Format a ratio below 2 as a percentage change, and a larger one as a factor."""
    if ratio["low"] == ratio["high"] == 1:
        return "0"
    if ratio["value"] >= 2:
        return f"×{_format_estimate(ratio)}"
    value, low, high = (100 * (x - 1) for x in (ratio["value"], ratio["low"], ratio["high"]))
    high_text = f"{high:+.1f}" if high < 1000 else _format_number(high)
    return f"{value:+.1f}% [{low:+.1f}, {high_text}]"


def _format_proportion(proportion: Estimate) -> str:
    return f"{proportion['value']:.0%} [{100 * proportion['low']:.0f}, {100 * proportion['high']:.0f}]"


def build_summary_table(results: ExtendResults) -> Table:
    columns = [
        "Scheme",
        "Perplexity",
        f"Against {results['best_fixed']}",
        "Last tokens, against truncation",
        f"Loss within {results['trained_length']:,}",
        "Its cost in perplexity",
        "Passkeys",
        "Usable",
    ]
    rows = []
    for name, metrics in results["schemes"].items():
        passkey_result = find_passkey_result(metrics, results["length"])
        row = [
            name,
            _format_estimate(metrics["perplexity"]),
            _format_ratio(metrics["over_best_fixed"]),
            _format_ratio(metrics["tail_over_truncated"]),
            _format_estimate(metrics["short_loss"]),
            _format_ratio(metrics["short_over_as_it_is"]),
            _format_proportion(passkey_result["found"]) if passkey_result else "–",
            "no" if metrics["flaws"] else "yes",
        ]
        rows.append(row)
    return Table(f"{results['model']} at {results['length']:,} tokens, with 95% intervals", columns, rows)


def _build_position_table(results: ExtendResults) -> Table:
    rows = []
    for bin_index, (start, end) in enumerate(results["bins"]):
        cells = [_format_estimate(metrics["by_position"][bin_index]) for metrics in results["schemes"].values()]
        rows.append([f"{start:,} to {end - 1:,}", *cells])
    return Table("Perplexity by position", ["Tokens", *results["schemes"]], rows)


def _build_passkey_table(results: ExtendResults) -> Table:
    rows = []
    for name, metrics in results["schemes"].items():
        for passkey_result in metrics["passkeys"]:
            accuracies = passkey_result["found"], *passkey_result["by_depth"]
            rows.append([name, f"{passkey_result['length']:,}", *map(_format_proportion, accuracies)])
    depth_columns = [f"Depth {depth:.0%}" for depth in results["depths"]]
    return Table("Passkey retrieval, by length and depth", ["Scheme", "Length", "All", *depth_columns], rows)


def _describe_recommended_scheme(results: ExtendResults) -> str:
    name, target_length = results["recommended"], results["length"]
    metrics = results["schemes"][name]
    is_unmodified = name == next(iter(results["schemes"]))
    if results["usable"]:
        conclusion = f"Recommended at {target_length:,} tokens: {'the unmodified model' if is_unmodified else name}."
    else:
        conclusion = (
            f"No scheme is usable at {target_length:,} tokens without fine-tuning. The closest is "
            f"{name!r}, but {', and '.join(metrics['flaws'])}."
        )
    if is_unmodified:
        return f"{conclusion} It costs nothing at short lengths."
    change = _format_ratio(metrics["short_over_as_it_is"])
    return f"{conclusion} Within {results['trained_length']:,} tokens it changes perplexity by {change}."


def _describe_retrieval(results: ExtendResults) -> str:
    trained_length, depths = results["trained_length"], results["depths"]
    baseline = find_passkey_result(next(iter(results["schemes"].values())), trained_length)
    extended = find_passkey_result(results["schemes"][results["recommended"]], results["length"])
    if baseline is None or extended is None or not baseline["found"]["value"]:
        return f"Passkeys were not a criterion: at {trained_length:,} tokens the model retrieved none, or none fits."
    text = (
        f"It retrieves {_format_proportion(extended['found'])} of passkeys, against "
        f"{_format_proportion(baseline['found'])} for the unmodified model at {trained_length:,}."
    )
    accuracies = zip(depths, extended["by_depth"], strict=True)
    failed_depths = [f"{depth:.0%}" for depth, accuracy in accuracies if not accuracy["value"]]
    if 0 < len(failed_depths) < len(depths):
        text += f" It retrieved none at depth {', '.join(failed_depths)}."
    return text


def _describe_search(results: ExtendResults) -> str:
    search = results["search"]
    if search is None:
        return ""
    ratio = results["schemes"][SEARCHED_SCHEME_NAME]["over_best_fixed"]
    if ratio["high"] < 1:
        comparison = "beat"
    else:
        comparison = "did not clearly beat" if ratio["value"] < 1 else "did not beat"
    text = (
        f"On held-out text, the {SEARCHED_SCHEME_NAME} factors {comparison} the best fixed scheme, "
        f"{results['best_fixed']}: {_format_ratio(ratio)} in perplexity, after {search['candidates']} candidates."
    )
    if search["out_of_time"]:
        text += f" The time budget ended the search: --passes {search['passes']} instead of --seconds reproduces it."
    return text


def _format_fields(fields: ConfigFields) -> str:
    """Format `fields` as indented JSON, with each list of factors on a single line."""
    return re.sub(r"\[[^\[\]{}]*\]", lambda match: json.dumps(json.loads(match[0])), json.dumps(fields, indent=2))


def _format_instructions(results: ExtendResults) -> list[str]:
    paragraphs = []
    if results["fields"]:
        section = f"the {results['section']} of " if results["section"] else ""
        paragraphs.append(f"Set these in {section}a copy of config.json:")
        paragraphs.append(f"```json\n{_format_fields(results['fields'])}\n```")
    slope_factor = results["schemes"][results["recommended"]]["slope_factor"]
    if slope_factor != 1:
        code = f"fp.hf.patch(model, alibi_slopes=fp.hf.slopes_from_config(model.config) * {slope_factor})"
        paragraphs.append("transformers has no field for the slopes, so scale them with flashpos:")
        paragraphs.append(f"```python\n{code}\n```")
    return paragraphs or ["The config needs no change."]


def format_recommendation(results: ExtendResults) -> str:
    descriptions = _describe_recommended_scheme(results), _describe_retrieval(results), _describe_search(results)
    paragraphs = [textwrap.fill(text, 100, break_on_hyphens=False) for text in descriptions if text]
    return "\n\n".join([*paragraphs, *_format_instructions(results)])


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|#&~$]", r"\\\g<0>", " ".join(text.split()))


def _format_markdown_table(table: Table) -> str:
    rows = table.columns, ["---"] * len(table.columns), *table.rows
    return "\n".join([f"## {_escape_markdown(table.title)}", "", *(f"| {' | '.join(row)} |" for row in rows)])


def format_markdown(results: ExtendResults) -> str:
    text, (tail_start, tail_end) = results["text"], results["tail"]
    method = (
        f"Losses are in nats, in {results['dtypes']['exact']}, on {len(text['held_out_starts'])} held-out windows of "
        f"{_escape_markdown(text['name'])}. The last {tail_end - tail_start:,} tokens are compared with the unmodified "
        f"model on an input truncated to {results['trained_length']:,} tokens. Each length and depth has "
        f"{results['settings']['trials']} passkeys, and those at a small depth are farthest from their question."
    )
    sections = [_format_markdown_table(build_summary_table(results)), method, format_recommendation(results)]
    detail_tables = _build_position_table(results), _build_passkey_table(results)
    sections += [_format_markdown_table(table) for table in detail_tables if table.rows]
    return "\n\n".join(sections) + "\n"
