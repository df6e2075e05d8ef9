"""Unit tests of `extend`: the evolutionary search, passkey prompts, text windows, intervals and the recommendation."""

import contextlib
import functools
import re

import numpy as np
import pytest
import torch

import flashpos as fp
from flashpos_bench.extend import intervals, passkeys, report, windows
from flashpos_bench.extend.checkpoint import find_checkpoint
from flashpos_bench.extend.evaluation_cache import EvaluationCache
from flashpos_bench.extend.evaluator import Evaluator
from flashpos_bench.extend.evolution import Candidate, EvolutionarySearch, SearchSpace
from flashpos_bench.extend.recommendation import list_failed_criteria, recommend_scheme
from flashpos_bench.extend.schemes import Scheme
from saved_models import get_tiny_tokenizer, load_unpatched_model, save_tiny_checkpoint
from support import get_round_seeds


@pytest.mark.parametrize("seed", get_round_seeds(4))
def test_search_converges_and_keeps_factors_monotonic(seed):
    pair_positions = np.linspace(0, 1, 32)
    optimum = Candidate(tuple(1 + 3.5 / (1 + np.exp(-12 * (pair_positions - 0.45)))), 1.08)
    initial_candidates = [Candidate(tuple(factors), 1.0) for factors in ([4.0] * 32, 4**pair_positions, [1.0] * 32)]
    evaluated = []

    @functools.cache
    def compute_error(candidate):
        squared_errors = (candidate.to_genes() - optimum.to_genes()) ** 2
        return squared_errors[:-1].mean() + 4 * squared_errors[-1]

    def compute_loss(candidate, window_index):
        if len(evaluated) == 300:
            raise TimeoutError
        evaluated.append(candidate)
        return window_index + compute_error(candidate)

    search = EvolutionarySearch(initial_candidates, SearchSpace(8, 0.2, 0.03), 3, compute_loss, seed)
    with contextlib.suppress(TimeoutError):
        for candidate in search.iterate_improvements():
            assert candidate == search.best_candidate
    best_error = compute_error(search.best_candidate)
    assert best_error == min(map(compute_error, search.mean_losses))
    assert best_error < min(map(compute_error, initial_candidates)) / 8
    for candidate in evaluated:
        assert candidate.factors[0] >= 1 and list(candidate.factors) == sorted(candidate.factors)
    # Early stopping: a candidate that is clearly worse than the best so far is evaluated on only one window.
    worse_candidates = [
        candidate
        for index, candidate in enumerate(evaluated)
        if compute_error(candidate) > min(map(compute_error, evaluated[: index + 1])) + 0.001
    ]
    assert len(worse_candidates) == len(set(worse_candidates)) > 10


def test_search_terminates_when_the_space_is_exhausted():
    optimum = Candidate((1.0,), 1.0)
    search = EvolutionarySearch([optimum], SearchSpace(1.01, 0.05, 0), 1, lambda candidate, _: candidate.factors[0], 0)
    assert list(search.iterate_improvements()) == [optimum]


@pytest.mark.parametrize(("trained_length", "target_length", "keys_per_prompt"), [(2048, 8192, 5), (200, 450, 1)])
def test_passkeys_are_inserted_at_their_depths(trained_length, target_length, keys_per_prompt):
    tokenizer = get_tiny_tokenizer()
    prompts_by_length = passkeys.build_prompts(tokenizer, [1], trained_length, target_length, trials=2, seed=0)
    assert list(prompts_by_length) == [trained_length, round((trained_length * target_length) ** 0.5), target_length]
    for length, prompts in prompts_by_length.items():
        assert sorted(depth for prompt in prompts for depth in prompt.answer_spans) == sorted(2 * passkeys.DEPTHS)
        for prompt in prompts:
            input_ids = prompt.input_ids
            assert (len(input_ids), input_ids[0], len(prompt.answer_spans)) == (length, 1, keys_per_prompt)
            text = tokenizer.decode(input_ids[1:])
            for depth, (start, end) in prompt.answer_spans.items():
                key = tokenizer.decode(input_ids[start:end]).strip()
                city = re.search(r"for (\w+) is ?$", tokenizer.decode(input_ids[:start]))[1]
                preceding_text = text[: text.index(f"The pass key for {city} is {key}. Remember")]
                assert re.fullmatch(r"\d{5}", key)
                # "river" occurs once in each repetition of the filler.
                assert preceding_text.count("river") == pytest.approx(depth * text.count("river"), abs=1)


def test_length_too_short_for_a_passkey_is_omitted():
    assert list(passkeys.build_prompts(get_tiny_tokenizer(), [1], 16, 400, trials=1, seed=0)) == [80, 400]


def test_exact_match_requires_greedy_decoding_to_generate_the_whole_span(tmp_path):
    directory = save_tiny_checkpoint(tmp_path / "model")
    model = load_unpatched_model(directory, {})
    input_ids = model.generate(torch.tensor([[1, 7, 9]]), max_new_tokens=8, do_sample=False)[0]
    input_ids[-1] = input_ids[-1] ^ 1
    evaluator = Evaluator(find_checkpoint(directory), EvaluationCache(None), "cpu", torch.float32)
    scheme = Scheme({}, fp.Rope(24, pairing="half"))
    assert evaluator.compute_exact_matches(scheme, input_ids, [(3, 10), (7, 11)]) == [1, 0]


def test_default_text_grows_with_the_length():
    short, long = (windows.build_windows(get_tiny_tokenizer(), [], length, 1, 2) for length in (4096, 100_000))
    assert short.metadata["name"] == "Python's language reference" and "standard library" in long.metadata["name"]
    assert [len(window) for window in (*long.search, *long.held_out)] == [100_000] * 3


def test_special_token_strings_are_encoded_as_text():
    assert 1 not in windows.encode_text(get_tiny_tokenizer(), "a <s> b")


def test_confidence_intervals_match_known_values():
    def assert_estimate_close(estimate, expected, **tolerance):
        assert (estimate["value"], estimate["low"], estimate["high"]) == pytest.approx(expected, **tolerance)

    assert_estimate_close(intervals.estimate_mean([1, 3]), (2, 2 - 12.7062, 2 + 12.7062), abs=1e-3)
    assert_estimate_close(intervals.estimate_mean([1, 2, 3, 4, 5]), (3, 1.03676, 4.96324), abs=1e-4)
    assert_estimate_close(intervals.estimate_perplexity_ratio([2, 5, 9], [1, 4, 8]), (np.e,) * 3)
    assert_estimate_close(intervals.estimate_proportion([1] * 8 + [0] * 2), (0.8, 0.49016, 0.94332), abs=1e-5)
    assert_estimate_close(intervals.estimate_proportion([0] * 10), (0, 0, 0.27753), abs=1e-5)


def make_scheme_result(perplexity, *, tail_ratio=1.0, short_ratio=1.0, passkey_accuracy=0.8, significant=True):
    """Return the metrics of a scheme for trained length 10 and target length 20."""

    def make_estimate(value):
        return {"value": value, "low": value * 0.999, "high": value * (1.001 if significant else 2)}

    return {
        "perplexity": make_estimate(perplexity),
        "tail_over_truncated": make_estimate(tail_ratio),
        "short_over_as_it_is": make_estimate(short_ratio),
        "over_best_fixed": make_estimate(perplexity / 10),
        "over_as_it_is": make_estimate(perplexity / 11),
        "passkeys": [
            {"length": length, "found": make_estimate(accuracy), "by_depth": [make_estimate(accuracy)]}
            for length, accuracy in ((10, 0.8), (20, passkey_accuracy))
        ],
        "slope_factor": 1,
    }


UNUSABLE = {"tail_ratio": 9}
NOT_SIGNIFICANT = {"significant": False}


@pytest.mark.parametrize(
    ("unscaled_options", "yarn_options", "longrope_options", "expected_text"),
    [
        (UNUSABLE, {}, {"short_ratio": 1.02}, "LongRoPE. Within 10 tokens it changes perplexity by +2.0%"),
        (UNUSABLE, {}, NOT_SIGNIFICANT, "Recommended at 20 tokens: YaRN."),
        (UNUSABLE, {}, {"passkey_accuracy": 0.3}, "Recommended at 20 tokens: YaRN."),
        (UNUSABLE, {"short_ratio": 1.2}, NOT_SIGNIFICANT, "Recommended at 20 tokens: LongRoPE."),
        ({}, NOT_SIGNIFICANT, NOT_SIGNIFICANT, "Recommended at 20 tokens: the unmodified model. It costs nothing"),
        (UNUSABLE, {"tail_ratio": 1.3}, {"tail_ratio": 1.2}, "No scheme is usable at 20 tokens without fine-tuning."),
    ],
)
def test_recommendation_requires_usability_and_a_significant_gain(
    unscaled_options, yarn_options, longrope_options, expected_text
):
    schemes = {
        "no scaling": make_scheme_result(11, **unscaled_options),
        "YaRN": make_scheme_result(10, **yarn_options),
        "LongRoPE": make_scheme_result(9, **longrope_options),
    }
    for metrics in schemes.values():
        metrics["flaws"] = list_failed_criteria(metrics, schemes["no scaling"], 10, 20)
    recommended_name = recommend_scheme(schemes, "YaRN")
    results = {
        "schemes": schemes,
        "recommended": recommended_name,
        "usable": not schemes[recommended_name]["flaws"],
        "best_fixed": "YaRN",
        "trained_length": 10,
        "length": 20,
        "depths": [0.5],
        "search": {"candidates": 5, "out_of_time": False},
        "fields": {},
    }
    text = " ".join(report.format_recommendation(results).split())
    assert expected_text in text
    assert ("factors beat" if longrope_options.get("significant", True) else "factors did not clearly beat") in text
