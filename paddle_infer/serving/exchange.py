"""One request for the engine, from its body to the last byte of its answer, or to its client's leaving."""

import asyncio
import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from paddle_infer.errors import BackendError
from paddle_infer.serving.bodies import parse_object, read_body
from paddle_infer.serving.errors import ApiError, as_api_error, engine_failed, shutting_down
from paddle_infer.serving.fields import B
from paddle_infer.serving.gate import CLIENT_LEFT, OUTCOME
from paddle_infer.serving.service import Service
from paddle_infer.serving.submissions import Submission

Respond = Callable[[], Awaitable[None]]

UNBUFFERED_HEADER = (b"x-accel-buffering", b"no")  # For a proxy.
_JSON_HEADER = (b"content-type", b"application/json")
_SMALL_BODY_BYTES = 4096  # Up to this, the work takes a millisecond or two, and is not worth a thread.
_CHECK_SECONDS = 1.0
_PIECE_BYTES = 1 << 16


class Exchange(Response, ABC):
    """A response that does the work, as only a response can both write and watch the connection."""

    def __init__(self, service: Service) -> None:
        super().__init__()
        self._service = service
        self._arrived = time.monotonic()
        self._writing_since = math.inf
        self._status = CLIENT_LEFT
        self._submitted = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            with self._service.place_in_queue():
                await self._answer_while_connected(Request(scope, receive))
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = self._as_api_error(error)
            self._status = refusal.status
            # The frames hold the body, and refer back to the error: a cycle, which could wait long for the collector.
            error.__traceback__ = error.__context__ = None
            await refusal.response()(scope, receive, send)
        finally:
            scope[OUTCOME] = self._status

    async def _answer_while_connected(self, request: Request) -> None:
        settings = self._service.settings
        answering = asyncio.create_task(self._answer([await read_body(request, settings)]))
        leaving = asyncio.create_task(_disconnect(request.receive))
        try:
            while not answering.done() and not leaving.done():
                if time.monotonic() - self._writing_since > settings.client_timeout:
                    return
                if self._service.thread.given_up and not self._submitted:  # The engine's thread tells the others.
                    raise shutting_down()
                interval = min(settings.client_timeout / 4, _CHECK_SECONDS)
                await asyncio.wait((answering, leaving), timeout=interval, return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()

    async def _answer(self, body: list[bytes]) -> None:
        """`body` is in a list so that it can be let go of, with its images, long before the answer ends."""
        service = self._service
        submission, respond = await self._prepare(body.pop())
        service.metrics.prompt_tokens.inc(submission.prompt_tokens)
        service.thread.submit(submission)
        self._submitted = True
        try:
            await respond()
        finally:
            service.thread.cancel(submission)
        if self._status == 200:
            service.metrics.record_answer(submission, self._arrived, time.monotonic())

    @abstractmethod
    async def _prepare(self, body: bytes) -> tuple[Submission, Respond]: ...

    async def _read(self, kind: type[B], body: bytes) -> B:
        def read() -> B:
            fields = kind.read(parse_object(body), self._service.settings, self._service.model_names)
            self._service.core.card.check_job(kind.job)
            return fields

        return await self._service.workers.run(self._lane(len(body)), read)

    def _lane(self, size: int) -> asyncio.Semaphore | None:
        return self._service.workers.text(size) if size > _SMALL_BODY_BYTES else None

    async def _send_whole(self, submission: Submission, write: Callable[[], Awaitable[bytes]]) -> None:
        started = await self._wait_with_heartbeats(submission.updated)
        try:
            if submission.error:
                raise self._as_api_error(submission.error)
            body, status = await write(), 200
        except Exception as error:
            if not started:
                raise
            refusal = self._as_api_error(error)
            body, status = refusal.json().encode(), refusal.status
        if not started:
            await self._start([_JSON_HEADER, (b"content-length", b"%d" % len(body))])
        await self._write(body, status)

    async def _wait_with_heartbeats(self, event: asyncio.Event) -> bool:
        """True if the response has started. A heartbeat is a space, which JSON allows before a value."""
        started = False
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(event.wait(), self._service.heartbeat_seconds)
                return started
            if not started:
                await self._start([_JSON_HEADER, UNBUFFERED_HEADER])
                started = True
            await self._write(b" ")

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        try:
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        except OSError:
            raise ClientDisconnect from None

    async def _write(self, body: bytes, final_status: int | None = None) -> None:
        """In pieces, as the HTTP server buffers whatever it is given, and waits for the client only between them."""
        try:
            for start in range(0, len(body), _PIECE_BYTES):
                self._writing_since, end = time.monotonic(), start + _PIECE_BYTES
                more = final_status is None or end < len(body)
                await self._send({"type": "http.response.body", "body": body[start:end], "more_body": more})
        except OSError:
            raise ClientDisconnect from None
        self._writing_since = math.inf
        self._status = final_status or self._status

    def _as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, BackendError):
            self._service.thread.fail(error)
            return engine_failed()
        return as_api_error(error)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
