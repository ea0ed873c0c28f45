"""What all requests to one app share."""

import contextlib
from collections.abc import Iterator

from paddle_infer.engine.engine import Engine, core_of
from paddle_infer.errors import BackendError
from paddle_infer.processing.token_texts import TokenTexts
from paddle_infer.serving import paddleocr
from paddle_infer.serving.engine_thread import EngineThread
from paddle_infer.serving.errors import ApiError, engine_failed
from paddle_infer.serving.metrics import Metrics
from paddle_infer.serving.settings import ServerSettings
from paddle_infer.serving.workers import Workers


class Service:
    def __init__(self, engine: Engine, settings: ServerSettings) -> None:
        self.core, self.settings = core_of(engine), settings
        self.model_names: tuple[str, ...] = (settings.model_name,)
        self.heartbeat_seconds: float | None = None  # The longest silence before a whole answer.
        if self.core.card.family == paddleocr.FAMILY:
            self.model_names = paddleocr.model_names(settings.model_name)
            self.heartbeat_seconds = paddleocr.HEARTBEAT_SECONDS
        else:  # Each region's prompt opens with an image of its own, so keeping them all would only take memory.
            self.core.keep_all_prefixes()
        self._check_alive = engine.check_alive
        self._in_flight = 0
        self.metrics = Metrics(self.core, lambda: self._in_flight)
        self.token_texts = TokenTexts(self.core.tokenizer)
        self.workers = Workers()
        self.thread = EngineThread(self.core, self.workers, self.metrics)

    @property
    def failure(self) -> Exception | None:
        """Why the engine is dead for good, if it is."""
        try:
            self._check_alive()
        except BackendError as error:
            self.thread.fail(error)
        return self.thread.failure

    def check_health(self) -> None:
        if self.failure:
            raise engine_failed()

    @contextlib.contextmanager
    def place_in_queue(self) -> Iterator[None]:
        """Held from before the body is read until the answer is written, so it bounds the memory of both."""
        self.check_health()
        if self._in_flight >= self.settings.max_queue:
            raise ApiError(
                f"The server is at its limit of {self.settings.max_queue} requests (--max-queue). Try again shortly.",
                status=429,
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
