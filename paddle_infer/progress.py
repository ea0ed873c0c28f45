"""Progress bars. They appear only on a terminal, and only once the work has proved to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_PATIENCE_SECONDS = 0.3


@contextmanager
def progress_bar(description: str, total: float | None, at_once: bool = False) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each amount of work done. With no total, the bar always shows at once."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return
    bar = Progress(
        TextColumn(description, markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(description, total=total)
    shown_from = time.monotonic() + _PATIENCE_SECONDS

    def advance(amount: float) -> None:
        bar.advance(task, amount)
        if time.monotonic() > shown_from:
            bar.start()

    try:
        if at_once or total is None:
            bar.start()
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
