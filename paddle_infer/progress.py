"""Progress bars. They appear only on a terminal, and only once the work has proved to be long."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from paddle_infer.validation import check_flag

_PATIENCE_SECONDS = 0.3
_BATCH_PATIENCE_SECONDS = 2.0
_SECONDS_BETWEEN_COUNTS = 0.1  # Counting a large batch may cost more than a step.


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


@contextmanager
def batch_progress(
    show: bool | None, total: int | None, unit: str, count_done: Callable[[], int]
) -> Iterator[Callable[[], None] | None]:
    """The bar of a call from Python, which may be in a notebook. Yields a function that updates it, or None for no bar.

    With `show` at None, several inputs get one on a terminal or in a notebook, once they have proved to take long.
    """
    if show is not None:
        check_flag("progress", show)
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    if not (show or (show is None and is_watched and total not in (0, 1))):
        yield None
        return
    from tqdm import tqdm  # type: ignore[import-untyped]  # Its text bar needs no widgets in a notebook.

    next_count = 0.0
    delay = 0 if show else _BATCH_PATIENCE_SECONDS
    with tqdm(total=total, unit=unit, delay=delay, leave=bool(show), miniters=0, smoothing=0) as bar:

        def report() -> None:
            nonlocal next_count
            if time.monotonic() >= next_count:
                bar.update(count_done() - bar.n)
                next_count = time.monotonic() + _SECONDS_BETWEEN_COUNTS

        yield report
        bar.update(count_done() - bar.n)
