"""Threads for the slow parts of a request, which on the event loop would stall every stream."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Lane = Literal["text", "images"]


class Workers:
    """One thread for text and one for images, so that text never waits for an image, and one image is in memory."""

    def __init__(self) -> None:
        self._lanes = {"text": asyncio.Lock(), "images": asyncio.Lock()}
        self._pool = ThreadPoolExecutor(len(self._lanes), "prepare")
        self._busy = 0
        self._change = threading.Condition()

    async def run(self, lane: Lane | None, work: Callable[[], T]) -> T:
        """With no lane, here and now. Work that is cancelled while it waits for its lane is dropped at once."""
        if lane is None:
            return work()
        lock = self._lanes[lane]
        await lock.acquire()

        def release(future: "asyncio.Future[Any]") -> None:
            lock.release()
            future.exception()  # Or asyncio would log it if the client has gone.

        self._count(1)
        future = asyncio.get_running_loop().run_in_executor(self._pool, self._run_counted, work)
        future.add_done_callback(release)
        await asyncio.wait([future])  # Unlike awaiting it, this leaves the lane taken until the thread is free.
        return future.result()

    def wait_until_idle(self, seconds: float) -> None:
        with self._change:
            self._change.wait_for(lambda: not self._busy, seconds)

    def _run_counted(self, work: Callable[[], T]) -> T:
        try:
            return work()
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._change:
            self._busy += change
            self._change.notify_all()
