"""The engine's core, which takes requests and runs steps. `Engine` and the server are its clients."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enum lookups that cost 20 times the call
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from types import FrameType
from typing import Any

from paddle_infer.batch import BLOCK_TOKENS
from paddle_infer.engine.images import ImageEncoder
from paddle_infer.engine.info import EngineInfo
from paddle_infer.engine.requests.base import BaseRequest
from paddle_infer.engine.requests.factory import RequestFactory
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group
from paddle_infer.engine.stepper import Stepper
from paddle_infer.engine.tower.decoding import ImageDecoder
from paddle_infer.engine.tower.encoder import PatchEncoder
from paddle_infer.errors import PaddleInferError
from paddle_infer.forking import fork_safe_lock
from paddle_infer.ops.gpu import device_name
from paddle_infer.ops.products import product_type
from paddle_infer.processing.prompt import PromptEncoder
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.runtime.interface import RunnerLike

_cores: "weakref.WeakSet[EngineCore]" = weakref.WeakSet()


class EngineCore:
    """Any thread may submit, cancel and step. It has no thread of its own, so nothing runs unless a client steps."""

    def __init__(
        self, runner: RunnerLike, scheduler: Scheduler, tokenizer: Tokenizer | None, prompts: PromptEncoder
    ) -> None:
        self.card, self.tokenizer, self.prompts, self.scheduler = runner.card, tokenizer, prompts, scheduler
        self.sampling_defaults: dict[str, Any] = {}  # The checkpoint's, for the clients to apply, if it was asked for.
        self.cache_tokens = scheduler.blocks.capacity * BLOCK_TOKENS
        self.requests = RequestFactory(runner, tokenizer, prompts, scheduler.blocks.capacity)
        self.stepper = Stepper(runner, scheduler)
        self._runner = runner
        self._decoder = ImageDecoder()
        self.takes_patches = bool(self.card.vision and self.card.vision.patches)
        self._images = (
            PatchEncoder(runner, scheduler, self._decoder) if self.takes_patches else ImageEncoder(runner, scheduler)
        )
        self._arrivals: deque[tuple[list[BaseRequest[Any]], Group]] = deque()
        self._cancellations: deque[BaseRequest[Any]] = deque()
        self._turn = threading.Lock()
        self._turn_ended = threading.Condition()
        self._no_fork = fork_safe_lock()
        self._submitted: weakref.WeakSet[BaseRequest[Any]] = weakref.WeakSet()
        _cores.add(self)

    def submit(self, requests: Iterable[BaseRequest[Any]], group: Group | None = None) -> None:
        """The requests are one group, which shares the engine with the others. They may join an earlier `group`."""
        listed = list(requests)
        self._submitted.update(listed)
        self._arrivals.append((listed, group or Group()))

    def cancel(self, requests: Iterable[BaseRequest[Any]]) -> None:
        """Never waits: the collector may drop a stream in the middle of a step, on the stepping thread."""
        self._cancellations.extend(request for request in requests if request.outcome is None)
        while self._cancellations and self._take_turn(lambda: True):
            pass

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        """Whichever waiting thread is free runs the next step, for everyone's requests."""
        while not is_ready():
            if not self._take_turn(is_ready):
                with self._turn_ended:
                    if self._turn.locked() and not is_ready():
                        self._turn_ended.wait()
        self.cancel(())

    def step(self, afterwards: Callable[[], None]) -> None:
        """Runs a tile or a slice of the tower, and then a step. Calls `afterwards` before the next can begin."""
        try:
            with self._turn, self._no_fork:
                self._update_scheduler()
                self._step()
                afterwards()
        finally:
            self._announce_end_of_turn()

    def decode_images_on(self, workers: Executor | None) -> None:
        """Where images of patches are decoded, shortly before their turn. By default the stepping thread does it."""
        with self._turn:
            self._decoder.prepare(())
            self._decoder.workers = workers
        self._announce_end_of_turn()

    def keep_all_prefixes(self, keep: bool = True) -> None:
        """Lets the prefix cache fill the whole budget, as suits a server, or else grow only as it is reused."""
        self.scheduler.blocks.keep_all_prefixes(keep)

    @property
    def info(self) -> EngineInfo:
        runner, card, scheduler = self._runner, self._runner.card, self.scheduler
        return EngineInfo(
            family=card.family,
            exported=runner.exported,
            backend=runner.backend.name,
            instruction_set=runner.backend.instruction_set,
            threads=runner.threads,
            weights=card.weights,
            vocab_size=card.vocab_size,
            context_length=card.context_length,
            weight_bytes=card.weight_bytes,
            streamed_bytes=card.streamed_bytes,
            cache_bytes=scheduler.blocks.capacity * runner.block_bytes,
            cache_bytes_used=scheduler.blocks.touched * runner.block_bytes,
            cache_blocks_held=scheduler.blocks.held,
            steps=self.stepper.steps,
            tokens_computed=self.stepper.tokens_computed,
            preemptions=scheduler.preemptions,
            takes_images=card.vision is not None,
            tiles_encoded=self._images.tiles_encoded,
            device=device_name(runner.backend.place),
            tensor_parallel=runner.ranks,
            products=product_type(card.weights, runner.backend),
            calibration=card.calibration,
            other_formats=tuple(each for each in card.other_formats if each != card.weights),
            quantization=card.quantization,
            jobs=card.jobs,
            dimensions=card.embedding.width if card.embedding else None,
        )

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
                        self._step()
            finally:
                self._turn.release()
                self._announce_end_of_turn()
        return True

    def _update_scheduler(self) -> None:
        scheduler = self.scheduler
        if self._cancellations:
            while self._cancellations:
                self._cancellations.popleft().finish(PaddleInferError("The request was cancelled."), scheduler)
            self._images.drop_ended()
        while self._arrivals:
            requests, group = self._arrivals.popleft()
            for request in requests:
                self._images.add(request, group)

    def _step(self) -> None:
        self._images.step()
        self.stepper.step()

    def _start_afresh(self) -> None:
        """In a forked child, which has none of the threads that held the turn or waited for requests."""
        self._turn, self._turn_ended = threading.Lock(), threading.Condition()
        error = PaddleInferError("The request belongs to the process that was forked. Send it again in this one.")
        for request in list(self._submitted):
            request.finish(error, self.scheduler)
        self._decoder.forget_workers()
        self._images.drop_ended()


def _start_all_afresh() -> None:
    for core in _cores:
        core._start_afresh()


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
