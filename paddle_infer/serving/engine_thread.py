"""The one thread that steps the engine for all clients."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from paddle_infer.engine.core import EngineCore
from paddle_infer.errors import BackendError
from paddle_infer.serving.errors import engine_failed, logger, shutting_down
from paddle_infer.serving.metrics import Metrics
from paddle_infer.serving.submissions import Submission
from paddle_infer.serving.workers import Workers

_LONGEST_LOOP_TURN = 0.05  # Seconds. A busy event loop slows the steps, but cannot stop them.
_PASSES_TO_ADMIT = 10  # Of the event loop, to take a request from a new connection to `submit`.


class EngineThread:
    """Takes turns with the event loop: a step, and then the writing of all that it gave.

    Side by side, the two would trade the GIL at every write, and the loop would take a core from under a kernel.
    """

    def __init__(self, core: EngineCore, workers: Workers, metrics: Metrics) -> None:
        self.failure: Exception | None = None
        self._core, self._workers, self._metrics = core, workers, metrics
        # Paddle Inference keeps the GIL for a whole step, so all else happens only when it is waited for.
        self.steps_hold_gil = core.info.exported and core.info.tensor_parallel == 1
        self._arrivals: deque[Submission] = deque()
        self._departures: deque[Submission] = deque()
        self._submissions: dict[Submission, None] = {}
        self._changed: list[Submission] = []
        self._has_work = threading.Event()
        self._thread: threading.Thread | None = None
        self._closing = self.given_up = False

    def submit(self, submission: Submission) -> None:
        self._loop = asyncio.get_running_loop()
        self._arrivals.append(submission)
        self._has_work.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
            self._thread.start()

    def cancel(self, submission: Submission) -> None:
        if not submission.done:
            self._departures.append(submission)
            self._has_work.set()

    def fail(self, error: Exception) -> None:
        """For good: all submissions end with an error, and so do all later ones."""
        if self.failure is None:
            self.failure = error
            logger.error("The engine has failed, and the server must be restarted.", exc_info=error)
            self._has_work.set()

    def give_up(self) -> None:
        """Ends all submissions, and all later ones, because a shutdown can wait no longer."""
        self.given_up = True

    def close(self) -> None:
        """Waits for the step that is running."""
        if self._thread:
            self._closing = True
            self._has_work.set()
            self._thread.join()
            self._thread, self._closing = None, False

    def _run(self) -> None:
        with ThreadPoolExecutor(1, "decode") as decoder:  # Its thread starts only with the first image of patches.
            self._core.decode_images_on(decoder)
            try:
                self._step_until_closed()
            finally:
                self._core.decode_images_on(None)

    def _step_until_closed(self) -> None:
        while not self._closing:
            if not self._submissions:
                self._has_work.wait()
                self._has_work.clear()
                self._give_loop_a_turn(_PASSES_TO_ADMIT)  # So that requests that came together start together.
            try:
                self._update_submissions()
                if self._submissions and not self.failure:
                    self._step()
            except Exception as error:  # What a step does not catch itself may have left the scheduler inconsistent.
                self.fail(error)
            if self.failure or self.given_up:
                self._fail_submissions()
            if self._changed or self.steps_hold_gil:
                self._give_loop_a_turn(_PASSES_TO_ADMIT if self.steps_hold_gil else 1)
        self._fail_submissions()

    def _update_submissions(self) -> None:
        departures = [self._departures.popleft() for _ in range(len(self._departures))]
        # In this order, no submission's departure is seen before its arrival.
        while self._arrivals:
            self._submissions[submission := self._arrivals.popleft()] = None
            self._core.submit(submission.requests)
        for submission in departures:
            self._remove(submission)

    def _step(self) -> None:
        start = time.monotonic()
        self._core.step(self._observe_submissions)
        seconds = time.monotonic() - start
        self._metrics.step_seconds.observe(seconds)
        for submission in self._changed:
            if isinstance(submission.error, BackendError):
                self.fail(submission.error)
            if submission.done:
                self._remove(submission)
        if self.steps_hold_gil:
            self._workers.wait_until_idle(seconds)

    def _observe_submissions(self) -> None:
        generated = 0
        for submission in self._submissions:
            generated -= submission.generated
            if submission.observe():
                self._changed.append(submission)
            generated += submission.generated
        self._metrics.generated_tokens.inc(generated)

    def _remove(self, submission: Submission) -> None:
        self._submissions.pop(submission, None)
        self._core.cancel(submission.requests)

    def _fail_submissions(self) -> None:
        for submission in list(self._submissions):
            submission.fail(engine_failed() if self.failure else shutting_down())
            self._changed.append(submission)
            with contextlib.suppress(Exception):  # The clients must be told, whatever state the engine is in.
                self._remove(submission)

    def _give_loop_a_turn(self, passes: int) -> None:
        turn_ended, loop = threading.Event(), self._loop
        changed, self._changed = self._changed, []

        def begin() -> None:
            for submission in changed:
                submission.updated.set()
            loop.call_soon(count_down, passes, len(self._arrivals))

        def count_down(left: int, arrivals: int) -> None:
            if len(self._arrivals) > arrivals:
                left = _PASSES_TO_ADMIT  # More may be on their way.
            if left > 1:
                loop.call_soon(count_down, left - 1, len(self._arrivals))
            else:
                turn_ended.set()

        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(begin)
            turn_ended.wait(_LONGEST_LOOP_TURN)
