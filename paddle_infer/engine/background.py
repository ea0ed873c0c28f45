"""Steps the core on a thread of its own, for as long as a coroutine waits for a request."""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from paddle_infer.engine.core import EngineCore
from paddle_infer.engine.loop_turns import FULL_TURN, give_loop_a_turn
from paddle_infer.engine.requests.base import BaseRequest
from paddle_infer.forking import fork_safe_lock


class Watch:
    """Requests that a coroutine waits for. It is woken when all have ended, and whenever `has_news`."""

    def __init__(self, requests: Iterable[BaseRequest[Any]], has_news: Callable[[], bool] = lambda: False) -> None:
        self.requests, self.has_news = list(requests), has_news
        self.loop, self.woken = asyncio.get_running_loop(), asyncio.Event()
        self.failure: BaseException | None = None  # Of the engine, rather than of a request.
        self._running = deque(self.requests)

    def is_over(self) -> bool:
        """Only the stepping thread asks. As in a blocking call, an error counts once all before it have ended."""
        while self._running and (outcome := self._running[0].outcome) is not None:
            if isinstance(outcome, Exception):
                return True
            self._running.popleft()
        return self.failure is not None or not self._running or self.loop.is_closed()


class BackgroundStepper:
    """It takes turns with any blocking callers, so that all share one batch. One serves any number of event loops."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self._lock = fork_safe_lock()
        self._process: int | None = None

    def watch(self, watch: Watch) -> None:
        """Steps until it is over. Its requests must have been submitted."""
        with self._lock:
            if self._process != os.getpid():  # A forked child has none of its parent's threads.
                self._process, self._thread = os.getpid(), ThreadPoolExecutor(1, "paddle_infer")
                self._watches: list[Watch] = []
            if not self._watches:
                self._thread.submit(self._run)
            self._watches = [*self._watches, watch]

    def _run(self) -> None:
        with self._lock:
            watches = self._watches
        while watches:
            try:
                self.core.advance(lambda: any(each.is_over() for each in self._watches))
                over = {each for each in self._watches if each.is_over()}
                self.core.cancel(request for each in over for request in each.requests)
            except BaseException as error:  # Nobody else would see it, and the coroutines would wait forever.
                over = set(self._watches)
                for each in over:
                    each.failure = error
            with self._lock:
                before, watches = self._watches, [each for each in self._watches if each not in over]
                self._watches = watches
            for loop in {each.loop for each in before}:
                news = [each for each in before if each.loop is loop and (each in over or each.has_news())]
                self._wake(loop, news, give_turn=bool(watches) and self.core.steps_hold_gil)

    def _wake(self, loop: asyncio.AbstractEventLoop, watches: list[Watch], give_turn: bool) -> None:
        """A loop lets go of the GIL at each system call. Without a turn, each could cost it a whole step."""

        def wake() -> None:
            for each in watches:
                each.woken.set()

        if watches or give_turn:
            give_loop_a_turn(loop, wake, FULL_TURN if give_turn else 0)
