"""Deals a stream of items out in batches, and puts their results back in order."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol, TypeVar

Kept = TypeVar("Kept")


class Pool(Protocol):
    def submit(self, number: int, batch: list[Any]) -> None: ...

    def has_result(self, number: int) -> bool: ...

    def result(self, number: int) -> list[Any]: ...


def in_batches(items: Iterator[Any], workers: int, batch_rows: int) -> Iterator[list[Any]]:
    """The last ones are smaller, so that every worker gets some of a short input."""
    while dealt := list(itertools.islice(items, workers * batch_rows)):
        cuts = [len(dealt) * worker // workers for worker in range(workers + 1)]
        yield from (dealt[start:end] for start, end in itertools.pairwise(cuts) if end > start)


def in_order(pool: Pool, batches: Iterator[list[tuple[Kept, Any]]], ahead: int) -> Iterator[tuple[Kept, Any]]:
    pending: deque[tuple[int, list[Kept]]] = deque()

    def take_first() -> Iterator[tuple[Kept, Any]]:
        number, kept = pending.popleft()
        return zip(kept, pool.result(number), strict=True)

    for number, batch in enumerate(batches):
        pool.submit(number, [sent for _, sent in batch])
        pending.append((number, [kept for kept, _ in batch]))
        while pending and (len(pending) == ahead or pool.has_result(pending[0][0])):
            yield from take_first()
    while pending:
        yield from take_first()
