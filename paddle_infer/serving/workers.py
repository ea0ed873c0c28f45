"""Threads for the slow parts of a request, which on the event loop would stall every stream."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_THREADS_PER_LANE = 2  # So that one slow request holds up nobody.
_SMALLEST_LANE_BITS = 13  # All bodies under 8 KiB share a lane.


class Workers:
    """Work waits only for other work in its lane, and a lane has few threads, which bounds the memory that it takes."""

    def __init__(self) -> None:
        self.images = asyncio.Semaphore(_THREADS_PER_LANE)  # A body's size says little about its pixels.
        self.answers = asyncio.Semaphore(_THREADS_PER_LANE)
        self._text_lanes: dict[tuple[int, bool], asyncio.Semaphore] = {}
        self._busy = 0
        self._change = threading.Condition()

    def text(self, body_bytes: int, compiles: bool = False) -> asyncio.Semaphore:
        """The lane of the bodies that are within a factor of two of this size, so that none waits for a far larger.

        Requests that compile a grammar have lanes of their own, since a short one can be slow.
        """
        bits = max(body_bytes.bit_length(), _SMALLEST_LANE_BITS)
        return self._text_lanes.setdefault((bits, compiles), asyncio.Semaphore(_THREADS_PER_LANE))

    async def run(self, lane: asyncio.Semaphore | None, work: Callable[[], T]) -> T:
        """With no lane, here and now. Work that is cancelled while it waits for its lane is dropped at once."""
        if lane is None:
            return work()
        await lane.acquire()
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()  # It cannot be cancelled from here on, as a thread cannot be stopped.
        finished = asyncio.wrap_future(outcome)
        loop = asyncio.get_running_loop()
        self._count(1)

        def run_work() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            self._count(-1)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(lane.release)

        # A daemon, so that the process need not wait at its exit for work whose request has ended.
        threading.Thread(target=run_work, name="prepare", daemon=True).start()
        return await finished

    def wait_until_idle(self, seconds: float) -> None:
        with self._change:
            self._change.wait_for(lambda: not self._busy, seconds)

    def _count(self, change: int) -> None:
        with self._change:
            self._busy += change
            self._change.notify_all()
