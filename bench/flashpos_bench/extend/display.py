"""Progress on stderr: bars in a terminal, and periodic lines when stderr is redirected."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import Progress
from rich.text import Text

_LOG_INTERVAL_SECONDS = 30


class ProgressDisplay:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress

    def print_line(self, text: str) -> None:
        self._progress.console.print(Text(text), soft_wrap=True)

    def start_stage(self, title: str) -> Callable[[float], None]:
        """Add a progress bar, and return a function that sets its completed fraction."""
        self.print_line(title)
        task_id = self._progress.add_task(title, total=1)
        last_log_time = time.monotonic()

        def update_progress(fraction: float) -> None:
            nonlocal last_log_time
            self._progress.update(task_id, completed=fraction, visible=fraction < 1)
            if self._progress.disable and fraction < 1 and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                self.print_line(f"  {fraction:.0%} done")

        return update_progress

    def track_items[Item](self, title: str, items: Sequence[Item]) -> Iterator[Item]:
        update_progress = self.start_stage(title)
        for completed_count, item in enumerate(items, 1):
            yield item
            update_progress(completed_count / len(items))


@contextlib.contextmanager
def open_progress_display(enabled: bool) -> Iterator[ProgressDisplay]:
    console = Console(stderr=True, quiet=not enabled)
    with Progress(
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=600,
    ) as progress:
        yield ProgressDisplay(progress)
