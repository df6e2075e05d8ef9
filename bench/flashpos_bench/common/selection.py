"""The `--only` and `--workers` options of check, bench and tune."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

OnlyOption = Annotated[str, typer.Option(help="Run only the cases whose name matches this regular expression.")]
WorkersOption = Annotated[
    int | None, typer.Option(min=1, max=1024, help="The number of processes that compile in parallel.")
]


def filter_by_name[Item](items: Sequence[Item], only: str, get_name: Callable[[Item], str]) -> list[Item]:
    """Return the items whose name contains a case-insensitive match of `only`. Raise ValueError if none does."""
    try:
        pattern = re.compile(only, re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"--only must be a regular expression, got {only!r}: {error}") from None
    matching_items = [item for item in items if pattern.search(get_name(item))]
    if not matching_items:
        raise ValueError(f"--only {only!r} matches no case. Cases have names such as {get_name(items[0])!r}")
    return matching_items
