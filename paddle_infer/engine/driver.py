"""Lets any number of threads share one engine, with no thread of its own."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enum lookups that cost 20 times the call
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.stepper import Stepper
from paddle_infer.errors import PaddleInferError
from paddle_infer.forking import fork_safe_lock

_drivers: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class Driver:
    """Whichever waiting thread is free runs the next step, for everyone's requests."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._arrivals: deque[Request[Any]] = deque()
        self._cancellations: deque[Request[Any]] = deque()
        self._turn = threading.Lock()
        self._turn_ended = threading.Condition()
        self._no_fork = fork_safe_lock()
        self._submitted: weakref.WeakSet[Request[Any]] = weakref.WeakSet()
        _drivers.add(self)

    def submit(self, request: Request[Any]) -> None:
        self._submitted.add(request)
        self._arrivals.append(request)

    def cancel(self, requests: Iterable[Request[Any]]) -> None:
        """Never waits: the collector may drop a stream in the middle of a step, on the stepping thread."""
        self._cancellations.extend(request for request in requests if request.outcome is None)
        while self._cancellations and self._take_turn(lambda: True):
            pass

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        while not is_ready():
            if not self._take_turn(is_ready):
                with self._turn_ended:
                    if self._turn.locked() and not is_ready():
                        self._turn_ended.wait()
        self.cancel(())

    def step(self, afterwards: Callable[[], None]) -> None:
        """Runs one step, and then `afterwards` before any other thread can run the next."""
        try:
            with self._turn, self._no_fork:
                self._update_scheduler()
                self._stepper.step()
                afterwards()
        finally:
            self._announce_end_of_turn()

    def _announce_end_of_turn(self) -> None:
        with self._turn_ended:
            self._turn_ended.notify_all()

    def _take_turn(self, is_ready: Callable[[], bool]) -> bool:
        """Runs a step unless `is_ready`. False if another thread has the turn."""
        with _DeferredInterrupt():
            if not self._turn.acquire(blocking=False):
                return False
            try:
                with self._no_fork:
                    self._update_scheduler()
                    if not is_ready():
                        self._stepper.step()
            finally:
                self._turn.release()
                self._announce_end_of_turn()
        return True

    def _update_scheduler(self) -> None:
        scheduler = self._stepper.scheduler
        while self._cancellations:
            self._cancellations.popleft().finish(PaddleInferError("The request was cancelled."), scheduler)
        while self._arrivals:
            request = self._arrivals.popleft()
            if request.outcome is None:
                scheduler.add(request.root)

    def _start_afresh(self) -> None:
        """In a forked child, which has none of the threads that held the turn or waited for requests."""
        self._turn, self._turn_ended = threading.Lock(), threading.Condition()
        error = PaddleInferError("The request belongs to the process that was forked. Send it again in this one.")
        for request in list(self._submitted):
            request.finish(error, self._stepper.scheduler)


def _start_all_afresh() -> None:
    for driver in _drivers:
        driver._start_afresh()


os.register_at_fork(after_in_child=_start_all_afresh)


class _DeferredInterrupt:
    """Holds Ctrl-C back until the end of the block, so that it cannot leave the books half updated."""

    def __enter__(self) -> None:
        self._frames: list[FrameType | None] = []
        self._handler = None
        if threading.current_thread() is threading.main_thread() and callable(_signal.getsignal(signal.SIGINT)):
            self._handler = _signal.signal(signal.SIGINT, lambda _, frame: self._frames.append(frame))

    def __exit__(self, *_: object) -> None:
        if self._handler:
            _signal.signal(signal.SIGINT, self._handler)
            if self._frames:
                self._handler(signal.SIGINT, self._frames[0])
