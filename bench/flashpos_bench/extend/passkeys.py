"""Prompts for passkey retrieval: five-digit keys inside filler text, followed by a question and answer for each."""

from __future__ import annotations

import itertools
import math
import operator
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flashpos_bench.extend.windows import encode_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Fractions of the filler length. A key at depth 0.1 is the farthest from its question.
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
_CITIES = "Oslo Lima Cairo Tokyo Paris Delhi Rome Berlin Sydney Dublin".split()
_FILLER = " The river is wide. The hill is steep. The road is long. We walk out, and we walk home."
_STATEMENT = "\nThe pass key for {city} is {key}. Remember it. {key} is the pass key for {city}.\n"
_QUESTION = "\nWhat is the pass key for {city}? The pass key for {city} is {key}"


@dataclass(frozen=True)
class PasskeyPrompt:
    input_ids: Tensor
    answer_spans: dict[float, tuple[int, int]]  # By depth, the token range of the key in its answer.


@dataclass(frozen=True)
class _Passkey:
    depth: float
    statement_ids: list[int]
    question_ids: list[int]
    answer_ids: list[int]

    @property
    def token_count(self) -> int:
        return len(self.statement_ids) + len(self.question_ids) + len(self.answer_ids)


def _encode_passkey(tokenizer: PreTrainedTokenizerBase, depth: float, city: str, key: int) -> _Passkey:
    # A tokenizer may merge the space with the first digit, so the question is the prefix shared with another key.
    token_ids = encode_text(tokenizer, _QUESTION.format(city=city, key=key))
    other_key_ids = encode_text(tokenizer, _QUESTION.format(city=city, key=0))
    question_length = sum(itertools.takewhile(bool, map(operator.eq, token_ids, other_key_ids)))
    statement_ids = encode_text(tokenizer, _STATEMENT.format(city=city, key=key))
    return _Passkey(depth, statement_ids, token_ids[:question_length], token_ids[question_length:])


def _build_prompt(passkeys: list[_Passkey], prefix_ids: list[int], filler_ids: list[int], length: int) -> PasskeyPrompt:
    filler_length = length - len(prefix_ids) - sum(passkey.token_count for passkey in passkeys)
    context_ids = (filler_ids * math.ceil(filler_length / len(filler_ids)))[:filler_length]
    # Deepest first, so that an insertion does not shift the remaining indices.
    for passkey in sorted(passkeys, key=lambda passkey: -passkey.depth):
        index = round(passkey.depth * filler_length)
        context_ids[index:index] = passkey.statement_ids
    input_ids = prefix_ids + context_ids
    answer_spans = {}
    for passkey in passkeys:
        input_ids += passkey.question_ids + passkey.answer_ids
        answer_spans[passkey.depth] = len(input_ids) - len(passkey.answer_ids), len(input_ids)
    return PasskeyPrompt(torch.tensor(input_ids), answer_spans)


def _get_min_prompt_length(groups: list[list[_Passkey]], prefix_ids: list[int]) -> int:
    return len(prefix_ids) + max(sum(passkey.token_count for passkey in group) for group in groups)


def build_prompts(
    tokenizer: PreTrainedTokenizerBase,
    prefix_ids: list[int],
    trained_length: int,
    target_length: int,
    trials: int,
    seed: int,
) -> dict[int, list[PasskeyPrompt]]:
    """Return prompts by length, with `trials` keys per depth. Omit a length that is too short for one key."""
    rng = random.Random(seed)
    groups = []  # The passkeys of each prompt.
    for _ in range(trials):
        depths, cities = rng.sample(DEPTHS, len(DEPTHS)), rng.sample(_CITIES, len(DEPTHS))
        keys = [rng.randrange(10_000, 100_000) for _ in DEPTHS]
        groups.append([_encode_passkey(tokenizer, *values) for values in zip(depths, cities, keys, strict=True)])
    if not all(passkey.answer_ids for group in groups for passkey in group):
        return {}  # This tokenizer encodes different numbers identically.

    # One forward pass covers every depth, unless the keys would take more than half of the trained length.
    if _get_min_prompt_length(groups, prefix_ids) > trained_length // 2:
        groups = [[passkey] for group in groups for passkey in group]
    filler_ids = encode_text(tokenizer, _FILLER)
    lengths = sorted({trained_length, math.isqrt(trained_length * target_length), target_length})
    return {
        length: [_build_prompt(group, prefix_ids, filler_ids, length) for group in groups]
        for length in lengths
        if length >= _get_min_prompt_length(groups, prefix_ids)
    }
