"""Runs a call's requests on the core, on the caller's own thread."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from paddle_infer.engine.arguments import named
from paddle_infer.engine.core import EngineCore
from paddle_infer.engine.requests.base import BaseRequest, ImagesRequest, Request
from paddle_infer.engine.requests.generation import GenerationRequest, SamplingRequest
from paddle_infer.engine.sequence import Group
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.generation.chat_results import ChunkParser, parsed_result
from paddle_infer.generation.results import Chunk, Result
from paddle_infer.progress import batch_progress

T = TypeVar("T")

_READ_AHEAD = 512
_TILES_AHEAD = 6  # A tile is slow to encode, and holds back the results before it.
_PATCH_PROMPTS_AHEAD = 32  # These wait as files or in 8 bits, and their long answers gain from being batched.


def run_batch(
    core: EngineCore, new_request: Callable[..., Request[T]], *arguments: Sequence[Any], progress: bool | None
) -> list[T]:
    """Makes and checks all requests before it submits any. Raises the first error, with its prompt's index."""
    count = len(arguments[0])
    requests: list[Request[T]] = []
    with batch_progress(
        progress, count, "prompt", lambda: sum(each.outcome is not None for each in requests)
    ) as report:
        try:
            for request in checked_requests(new_request, *arguments):
                if has_tiles(request):
                    run_alone(core, ImagesRequest(request.images))
                requests.append(request)
        except RequestError as error:
            raise named(error, len(requests), count) from None
        outcomes: list[T] = []
        try:
            core.submit(requests)
            for request in requests:
                while report and request.outcome is None:
                    core.advance(lambda: request.outcome is not None)  # noqa: B023 - it is called at once
                    report()
                outcomes.append(_wait(core, request))
            return outcomes
        except (NumericalError, RequestError) as error:
            raise named(error, len(outcomes), count) from None
        finally:
            core.cancel(requests)


def checked_requests(new_request: Callable[..., Request[T]], *arguments: Sequence[Any]) -> Iterator[Request[T]]:
    for each in zip(*arguments, strict=True):
        request = new_request(*each)
        if len(arguments[0]) > 1:  # Bad pixels must not waste the prompts before them.
            for image in request.images:
                image.check_pixels()
        yield request


def has_tiles(request: Request[T]) -> bool:
    """A batch encodes those before it makes the next request, so that only one prompt's are in memory at a time."""
    return any(image.held_tiles for image in request.images)


def run_alone(core: EngineCore, request: BaseRequest[T]) -> T:
    try:
        core.submit([request])
        return _wait(core, request)
    finally:
        core.cancel([request])


def run_lazily(
    core: EngineCore, new_request: Callable[..., Request[T]], arguments: Iterable[tuple[Any, ...]]
) -> Generator[T | RequestError | NumericalError, None, None]:
    """Keeps a bounded number of requests going. Yields each one's outcome or its error, in order."""
    window: deque[Request[T] | RequestError] = deque()

    def take_first() -> T | RequestError | NumericalError:
        try:
            return window[0] if isinstance(window[0], RequestError) else _wait(core, window[0])
        except (NumericalError, RequestError) as error:
            return error

    group, tiles = Group(), 0
    read_ahead = _PATCH_PROMPTS_AHEAD if core.card.patches else _READ_AHEAD
    try:
        for each in arguments:
            try:
                window.append(request := new_request(*each))
                tiles += sum(image.held_tiles for image in request.images)
                core.submit([request], group)
            except RequestError as error:
                window.append(error)
            while window and (len(window) == read_ahead or tiles >= _TILES_AHEAD):
                yield take_first()
                window.popleft()
            tiles = tiles if window else 0
        while window:
            yield take_first()
            window.popleft()
    finally:
        core.cancel(entry for entry in window if isinstance(entry, Request))


def stream_chunks(core: EngineCore, request: Request[Result]) -> Generator[Chunk, None, None]:
    assert isinstance(request, SamplingRequest)
    chunks, parser = request.collect_chunks(), ChunkParser(request.reply)
    try:
        core.submit([request])
        # In this order: another thread adds the last chunk before it sets the outcome.
        while request.outcome is None or chunks:
            core.run_until(lambda: bool(chunks) or request.outcome is not None)
            while chunks:
                yield parser.parsed(chunks.popleft())
        _wait(core, request)
    finally:
        core.cancel([request])


def outcome_of(request: BaseRequest[T]) -> T:
    """What a request that has ended gives its caller. Raises its error."""
    if isinstance(request.outcome, Exception):
        raise request.outcome
    assert request.outcome is not None
    if isinstance(request, GenerationRequest):
        return cast(T, parsed_result(cast(Result, request.outcome), request.reply))
    return request.outcome


def _wait(core: EngineCore, request: BaseRequest[T]) -> T:
    core.run_until(lambda: request.outcome is not None)
    return outcome_of(request)
