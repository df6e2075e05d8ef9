"""Tokenizes a text and splits it into non-overlapping windows: a search set and a held-out set."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flashpos_bench.common import texts
from flashpos_bench.common.model_scheme import suppress_transformers_warnings
from flashpos_bench.extend.result_types import TextMetadata

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_FILE_SEPARATOR = "\n\n"
_MIN_HELD_OUT_WINDOWS = 2  # A confidence interval needs two samples.
# Tokenization takes about 100 bytes per character, so a corpus is truncated to a size that still holds the windows.
_MIN_CHARACTER_LIMIT = 4_000_000
_MAX_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class TokenWindows:
    search: list[Tensor]
    held_out: list[Tensor]
    prefix_ids: list[int]  # The tokens at the start of every window.
    metadata: TextMetadata


@suppress_transformers_warnings()  # transformers warns of a text longer than the model's maximum length.
def encode_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    """Tokenize without special tokens. The string form of a special token is encoded as ordinary text."""
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids


def _get_prefix_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return [bos_token_id] if the tokenizer prepends that token, and otherwise []."""
    return [token_id for token_id in tokenizer("a").input_ids[:1] if token_id == tokenizer.bos_token_id]


def _load_default_text(tokenizer: PreTrainedTokenizerBase, required_tokens: int) -> tuple[str, str]:
    """Return Python's language reference, extended with library source up to `required_tokens`, and its name."""
    parts = [texts.load_python_reference()]
    token_count = len(encode_text(tokenizer, parts[0]))
    sources = texts.iterate_stdlib_sources()
    while token_count < required_tokens and (source := next(sources, None)) is not None:
        parts.append(source)
        token_count += len(encode_text(tokenizer, source))
    name = "Python's language reference" + (" and standard library" if len(parts) > 1 else "")
    return _FILE_SEPARATOR.join(parts), name


def _load_user_text(paths: Sequence[Path], required_tokens: int) -> tuple[str, str]:
    """Return the concatenated files, and a name for them."""
    max_characters = max(_MIN_CHARACTER_LIMIT, required_tokens * _MAX_CHARACTERS_PER_TOKEN)
    character_count = 0
    # Deduplicated by content, because a second copy would leak search text into the held-out windows.
    names_by_content: dict[str, str] = {}
    for path in paths:
        content = texts.read_text_file(path)
        if content not in names_by_content and character_count < max_characters:
            names_by_content[content] = path.name
            character_count += len(content)
    first_name, *other_names = names_by_content.values()
    name = f"{first_name} and {len(other_names)} more" if other_names else first_name
    if character_count > max_characters:
        name = f"the first {max_characters:,} characters of {name}"
    return _FILE_SEPARATOR.join(names_by_content)[:max_characters], name


def build_windows(
    tokenizer: PreTrainedTokenizerBase, paths: Sequence[Path], length: int, search_count: int, held_out_count: int
) -> TokenWindows:
    """Return windows of `length` tokens from `paths` or the default text. A short text gives fewer in each set."""
    requested_count = search_count + held_out_count
    required_tokens = requested_count * length
    text, name = _load_user_text(paths, required_tokens) if paths else _load_default_text(tokenizer, required_tokens)
    token_ids, prefix_ids = encode_text(tokenizer, text), _get_prefix_ids(tokenizer)
    content_length = length - len(prefix_ids)
    window_count = min(requested_count, len(token_ids) // content_length)
    min_window_count = min(search_count, 1) + _MIN_HELD_OUT_WINDOWS
    if window_count < min_window_count:
        raise ValueError(
            f"{name} is too short: it has {len(token_ids):,} tokens, and length {length:,} needs "
            f"{min_window_count * content_length:,}. Pass a longer --text"
        )
    if search_count:
        search_count = max(window_count * search_count // requested_count, 1)
    # Both sets span the whole text, so that they have the same distribution even if its files or chapters differ.
    starts = [i * len(token_ids) // window_count for i in range(window_count)]
    search_starts = [starts[(2 * i + 1) * window_count // (2 * search_count)] for i in range(search_count)]
    held_out_starts = [start for start in starts if start not in search_starts]
    metadata: TextMetadata = {
        "name": name,
        "sha256": hashlib.sha256(text.encode()).hexdigest(),
        "opening": prefix_ids,
        "search_starts": search_starts,
        "held_out_starts": held_out_starts,
    }

    def slice_windows(window_starts: list[int]) -> list[Tensor]:
        return [torch.tensor(prefix_ids + token_ids[start : start + content_length]) for start in window_starts]

    return TokenWindows(slice_windows(search_starts), slice_windows(held_out_starts), prefix_ids, metadata)
