"""Runs a coroutine's requests. The event loop does no work for them: other threads prepare them and step."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from typing import Any, TypeVar

from paddle_infer.engine.arguments import named
from paddle_infer.engine.background import BackgroundStepper, Watch
from paddle_infer.engine.calls import checked_requests, has_tiles, outcome_of
from paddle_infer.engine.requests.base import BaseRequest, ImagesRequest, Request
from paddle_infer.engine.requests.generation import SamplingRequest
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.generation.chat_results import ChunkParser
from paddle_infer.generation.results import Chunk, Result

T = TypeVar("T")


async def run_batch(
    stepper: BackgroundStepper, new_request: Callable[..., Request[T]], *arguments: Sequence[Any]
) -> list[T]:
    """Like the blocking `run_batch`."""
    count, abandoned = len(arguments[0]), threading.Event()
    unmade = checked_requests(new_request, *arguments)
    requests: list[Request[T]] = []
    try:
        while request := await asyncio.to_thread(_make_until_tiles, unmade, requests, abandoned):
            await _run(stepper, [images := ImagesRequest(request.images)])
            outcome_of(images)
            requests.append(request)
    except RequestError as error:
        raise named(error, len(requests), count) from None
    finally:
        abandoned.set()
    await _run(stepper, requests)
    return await asyncio.to_thread(_outcomes, requests)


async def stream_chunks(
    stepper: BackgroundStepper, new_request: Callable[[], Request[Result]]
) -> AsyncGenerator[Chunk, None]:
    """The request goes on while the consumer is busy, and its chunks wait."""
    request = await asyncio.to_thread(new_request)
    assert isinstance(request, SamplingRequest)
    chunks, parser = request.collect_chunks(), ChunkParser(request.reply)
    watch = Watch([request], lambda: bool(chunks))
    stepper.core.submit([request])
    try:
        stepper.watch(watch)
        # In this order: the stepping thread adds the last chunk before it sets the outcome.
        while request.outcome is None or chunks:
            await _news(watch)
            while chunks:
                yield parser.parsed(chunks.popleft())
        outcome_of(request)
    finally:
        await _cancel(stepper, [request])


def _make_until_tiles(
    unmade: Iterator[Request[T]], made: list[Request[T]], abandoned: threading.Event
) -> Request[T] | None:
    """Adds to `made` the requests before the next that has tiles, and returns that one."""
    while not abandoned.is_set() and (request := next(unmade, None)):
        if has_tiles(request):
            return request
        made.append(request)
    return None


def _outcomes(requests: list[Request[T]]) -> list[T]:
    outcomes: list[T] = []
    try:
        outcomes.extend(map(outcome_of, requests))
    except (NumericalError, RequestError) as error:
        raise named(error, len(outcomes), len(requests)) from None
    return outcomes


async def _run(stepper: BackgroundStepper, requests: Sequence[BaseRequest[Any]]) -> None:
    watch = Watch(requests)
    stepper.core.submit(requests)
    try:
        stepper.watch(watch)
        await _news(watch)
    finally:
        await _cancel(stepper, requests)


async def _news(watch: Watch) -> None:
    await watch.woken.wait()
    watch.woken.clear()
    if watch.failure:
        raise watch.failure


async def _cancel(stepper: BackgroundStepper, requests: Sequence[BaseRequest[Any]]) -> None:
    """Returns when their blocks are free, which is after the step that is running."""
    running = [request for request in requests if request.outcome is None]
    stepper.core.cancel_at_next_turn(running)
    if running and not stepper.core.closed and _loop_is_running():
        stepper.watch(last := Watch(running[-1:]))  # They end in order.
        await last.woken.wait()


def _loop_is_running() -> bool:
    """It is not when the collector closes a coroutine that its loop left unfinished."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
