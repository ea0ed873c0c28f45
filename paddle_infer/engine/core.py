"""The engine's core, which takes requests and runs steps. `Engine` and the server are its clients."""

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enum lookups that cost 20 times the call
import gc
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from types import FrameType
from typing import Any

from paddle_infer.batch import BLOCK_TOKENS
from paddle_infer.engine.info import EngineInfo
from paddle_infer.engine.requests.base import BaseRequest
from paddle_infer.engine.requests.factory import RequestFactory
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Group
from paddle_infer.engine.stepper import Stepper
from paddle_infer.engine.tiles import TileEncoder
from paddle_infer.engine.tower.decoding import ImageDecoder
from paddle_infer.engine.tower.encoder import PatchEncoder
from paddle_infer.errors import BackendError, PaddleInferError
from paddle_infer.forking import fork_safe_lock
from paddle_infer.ops.gpu import device_name
from paddle_infer.ops.memory import release_idle_memory
from paddle_infer.ops.products import product_type
from paddle_infer.processing.prompt import PromptEncoder
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.runtime.interface import RunnerLike

_CLOSED = "The engine is closed. Load the model again."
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
        # Paddle Inference keeps the GIL for a whole step, so all else happens only when it is waited for.
        self.steps_hold_gil = runner.exported and runner.ranks == 1
        self.closed = False
        self._last_info: EngineInfo | None = None  # Set when it is closed.
        self._is_released = False
        self._turn_holder: int | None = None
        self._decoder = ImageDecoder()
        self._images = (
            PatchEncoder(runner, scheduler, self._decoder) if self.card.patches else TileEncoder(runner, scheduler)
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
        self.check_open()
        listed = list(requests)
        self._submitted.update(listed)
        self._arrivals.append((listed, group or Group()))

    def cancel(self, requests: Iterable[BaseRequest[Any]]) -> None:
        """Never waits: the collector may drop a stream in the middle of a step, on the stepping thread."""
        self.cancel_at_next_turn(requests)
        while (self._cancellations or self.closed != self._is_released) and self._take_turn(lambda: True):
            pass

    def cancel_at_next_turn(self, requests: Iterable[BaseRequest[Any]]) -> None:
        """Leaves even the freeing of their blocks to the thread that steps next."""
        self._cancellations.extend([request for request in requests if request.outcome is None])

    def run_until(self, is_ready: Callable[[], bool]) -> None:
        """Whichever waiting thread is free runs the next step, for everyone's requests."""
        while not is_ready():
            self.advance(is_ready)
        self.cancel(())

    def advance(self, is_ready: Callable[[], bool]) -> None:
        """Unless `is_ready`, runs one step, or waits for the one that another thread is running."""
        if not self._take_turn(is_ready):
            with self._turn_ended:
                if self._turn.locked() and not is_ready():
                    self._turn_ended.wait()

    def close(self) -> None:
        """Waits for the step that is running. From within a step, as in a signal handler, it takes effect after it."""
        if not self.closed:
            self._last_info = replace(self.info, cache_blocks_held=0)
            self.closed = True
        if self._turn_holder != threading.get_ident():
            self.run_until(lambda: self._is_released)

    def check_open(self) -> None:
        if self.closed:
            raise BackendError(_CLOSED)

    @property
    def runner(self) -> RunnerLike:
        self.check_open()
        return self._runner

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
        if self._last_info:
            return self._last_info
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
                self._turn_holder = threading.get_ident()
                with self._no_fork:
                    self._update_scheduler()
                    if not is_ready():
                        self._step()
            finally:
                self._turn_holder = None
                self._turn.release()
                self._announce_end_of_turn()
        return True

    def _update_scheduler(self) -> None:
        if self.closed:
            self._release()
            return
        scheduler = self.scheduler
        if self._cancellations:
            while self._cancellations:
                self._cancellations.popleft().finish(PaddleInferError("The request was cancelled."), scheduler)
            self._images.drop_ended()
        while self._arrivals:
            requests, group = self._arrivals.popleft()
            for request in requests:
                self._images.add(request, group)

    def _release(self) -> None:
        """Lets go of all that holds the weights or the cache. Requests yet to start fail when they are waited for."""
        self._arrivals.clear()
        self._cancellations.clear()
        if self._is_released:
            return
        for request in {sequence.owner for sequence in self.scheduler.sequences() if sequence.owner}:
            request.finish(BackendError(_CLOSED), self.scheduler)
        place = self._runner.backend.place
        self._runner.close()
        del self._runner, self.stepper, self._images
        try:
            gc.collect()  # Paddle's layers are in reference cycles.
            release_idle_memory(place)
        finally:
            self._is_released = True  # Only now, as `close` may be waiting on another thread.

    def _step(self) -> None:
        self.check_open()
        self._images.step()
        self.stepper.step()

    def _start_afresh(self) -> None:
        """In a forked child, which has none of the threads that held the turn or waited for requests."""
        self._turn, self._turn_ended, self._turn_holder = threading.Lock(), threading.Condition(), None
        if self.closed:
            return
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
