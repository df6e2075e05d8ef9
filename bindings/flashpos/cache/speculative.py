"""The host's record of the speculative trees that await `KVCache.keep`, and the validation of trees and paths."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class SpeculativeTree(NamedTuple):
    """The tokens that a step with `parents` appended to one sequence."""

    start: int  # The slot of the first token.
    num_tokens: int
    parents: list[int] | None  # Indices within the tree, or -1 for a root. None if the host cannot read them.


def validate_parents(parents: np.ndarray) -> None:
    """Raise ValueError unless -1 <= parents[i] < i for each of one sequence's new tokens."""
    invalid_indices = np.flatnonzero((parents < -1) | (parents >= np.arange(len(parents))))
    if len(invalid_indices):
        token_index = invalid_indices[0]
        raise ValueError(
            "each of parents must be -1 or the index of an earlier new token of the same sequence, "
            f"got {parents[token_index]} for token {token_index}"
        )


def validate_accepted_path(path: list[int], tree: SpeculativeTree | None) -> None:
    """Raise ValueError unless `path` descends from a root of `tree`. If `tree` is None, validate only the order."""
    if path != sorted(set(path) - {-1}):
        raise ValueError(f"each path in tokens must be strictly increasing, with -1 only as padding, got {path}")
    if tree is None:
        return
    if path and path[-1] >= tree.num_tokens:
        raise ValueError(f"each path in tokens must be within the step's {tree.num_tokens} new tokens, got {path}")
    expected_parents = [-1, *path][:-1]
    if tree.parents is not None and [tree.parents[token_index] for token_index in path] != expected_parents:
        raise ValueError(f"tokens must be a path down from a root of the tree with parents {tree.parents}, got {path}")


class SpeculativeTrees(dict[int, SpeculativeTree]):
    """The latest tree of each sequence, by sequence index."""

    def discard_trees(self, seq_indices: Iterable[int]) -> None:
        if self:
            for seq_index in seq_indices:
                self.pop(seq_index, None)

    def get_pending_tree(self, seq_index: int, length: int) -> SpeculativeTree:
        """Return the tree at the end of a sequence of `length` tokens. Raise ValueError if it does not end in one."""
        tree = self.get(seq_index)
        if tree is None or tree.start + tree.num_tokens != length:
            raise ValueError(
                f"keep must directly follow a step with parents, but sequence {seq_index} has no pending tree"
            )
        return tree
