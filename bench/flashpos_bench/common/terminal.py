"""Progress bars, messages and tables. Strings are printed literally, never as rich markup."""

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from rich.text import Text

# Redirected output has no terminal width, and rich would wrap it at 80 columns.
_REDIRECTED_WIDTH = 200


def _make_console() -> Console:
    return Console() if Console().is_terminal else Console(width=_REDIRECTED_WIDTH)


def track_progress[Item](items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    # The auto-refresh thread would take CPU time from the code that is being timed.
    yield from track(items, description, total, auto_refresh=False, console=Console(stderr=True), transient=True)


def print_message(text: str) -> None:
    _make_console().print(Text(text))


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        table.add_column(Text(column), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    _make_console().print(Text(title, style="bold"), table)
