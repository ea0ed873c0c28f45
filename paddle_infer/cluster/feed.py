"""A Ray Data source for batches that this process is still reading, as from a pipe. Ray Data has none."""

import asyncio
import itertools
import pickle
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow
import ray
from ray.data.block import BlockMetadata
from ray.data.datasource import Datasource, ReadTask


def block_of(number: int, pickled: bytes) -> pyarrow.Table:
    """A batch is one opaque cell, as Arrow would change or refuse big integers, mixed types and lone surrogates."""
    return pyarrow.table({"number": [number], "batch": pyarrow.array([pickled], pyarrow.large_binary())})


def opened(block: pyarrow.Table) -> Iterator[tuple[int, Any]]:
    return ((row["number"], pickle.loads(row["batch"])) for row in block.to_pylist())


class Feed:
    """An actor. It keeps each batch until its result is in, so a reader that is restarted loses none."""

    def __init__(self) -> None:
        self._batches: dict[int, bytes] = {}
        self._attempts: Counter[int] = Counter()
        self._dropped = 0
        self._ended = False
        self._changed = asyncio.Condition()
        self._workers: set[str] = set()

    async def put(self, number: int, pickled: bytes) -> None:
        async with self._changed:
            self._batches[number] = pickled
            self._changed.notify_all()

    async def end(self) -> None:
        async with self._changed:
            self._ended = True
            self._changed.notify_all()

    async def get(self, number: int) -> bytes | None:
        async with self._changed:
            await self._changed.wait_for(lambda: number in self._batches or number < self._dropped or self._ended)
            if self._ended:
                return None
            # A restarted reader begins again, and Ray discards as many blocks as it already had.
            return self._batches.get(number) or pickle.dumps([])

    async def drop(self, number: int) -> None:
        del self._batches[number], self._attempts[number]
        self._dropped = max(self._dropped, number + 1)

    async def attempt(self, number: int) -> int:
        self._attempts[number] += 1
        return self._attempts[number]

    async def announce(self, worker: str) -> None:
        self._workers.add(worker)

    async def workers(self) -> int:
        return len(self._workers)


class FeedSource(Datasource):
    def __init__(self, feed: Any) -> None:
        super().__init__()
        self._feed = feed

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        feed = self._feed

        def read() -> Iterator[pyarrow.Table]:
            for number in itertools.count():
                if (pickled := ray.get(feed.get.remote(number))) is None:
                    return
                yield block_of(number, pickled)

        return [ReadTask(read, BlockMetadata(num_rows=None, size_bytes=None, exec_stats=None, input_files=None))]
