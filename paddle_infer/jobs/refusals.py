"""Keeps the rows that fail before they reach the engine in their places among its answers."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import Row

T = TypeVar("T")


def input_or_refusal(make_input: Callable[[Row], T], row: Row) -> T | RequestError:
    try:
        return RequestError(row.error) if row.error else make_input(row)
    except RequestError as refusal:
        return refusal


def outcomes_in_place(
    inputs: Iterable[object],
    answer_each: Callable[[Iterator[Any]], Iterable[T | Exception]],
    describe: Callable[[Exception], str] = str,
) -> Generator[T | str, None, None]:
    """Yields each input's answer or error message. An input that is a RequestError yields its own message."""
    refusals: deque[str | None] = deque()

    def submitted() -> Iterator[object]:
        for each in inputs:
            refusals.append(str(each) if isinstance(each, RequestError) else None)
            yield None if isinstance(each, RequestError) else each  # The engine refuses None, at no cost.

    for outcome in answer_each(submitted()):
        yield refusals.popleft() or (describe(outcome) if isinstance(outcome, Exception) else outcome)
