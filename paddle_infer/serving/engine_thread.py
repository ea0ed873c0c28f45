"""The one thread that steps the engine for all clients."""

import asyncio
import contextlib
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from paddle_infer.engine.core import EngineCore
from paddle_infer.engine.loop_turns import FULL_TURN, give_loop_a_turn
from paddle_infer.errors import BackendError
from paddle_infer.serving.errors import engine_failed, logger, shutting_down
from paddle_infer.serving.metrics import Metrics
from paddle_infer.serving.submissions import Submission
from paddle_infer.serving.workers import Workers


class EngineThread:
    """Takes turns with the event loop: a step, and then the writing of all that it gave.

    Side by side, the two would trade the GIL at every write, and the loop would take a core from under a kernel.
    """

    def __init__(self, core: EngineCore, workers: Workers, metrics: Metrics) -> None:
        self.failure: Exception | None = None
        self._core, self._workers, self._metrics = core, workers, metrics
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
                self._give_loop_a_turn(FULL_TURN)  # So that requests that came together start together.
            try:
                self._update_submissions()
                if self._submissions and not self.failure:
                    self._step()
            except Exception as error:  # What a step does not catch itself may have left the scheduler inconsistent.
                self.fail(error)
            if self.failure or self.given_up:
                self._fail_submissions()
            if self._changed or self._core.steps_hold_gil:
                self._give_loop_a_turn(FULL_TURN if self._core.steps_hold_gil else 1)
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
        if self._core.steps_hold_gil:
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
        changed, self._changed = self._changed, []

        def wake() -> None:
            for submission in changed:
                submission.updated.set()

        give_loop_a_turn(self._loop, wake, passes, lambda: len(self._arrivals))
