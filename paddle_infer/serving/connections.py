"""Ends connections that hold a descriptor without making a request, which an ASGI app never gets to see."""

import asyncio
import errno
import functools
import resource
import socket
import time
from typing import TYPE_CHECKING, Any

from paddle_infer.serving.errors import logger

if TYPE_CHECKING:
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol as AutoHTTPProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol


class Connection(AutoHTTPProtocol):
    """Uvicorn's protocol, with a deadline for a request's headers. Uvicorn's own timer stops at the first byte."""

    def __init__(self, *args: Any, header_timeout: float, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_timeout = header_timeout
        self._header_timer: asyncio.TimerHandle | None = None
        self._idle_since = time.monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= max_connections():
            self._close_longest_idle()
        super().connection_made(transport)
        self._start_header_timer()

    def data_received(self, data: bytes) -> None:
        request = self.cycle
        super().data_received(data)
        if self.cycle is not request:
            self._stop_header_timer()
        elif self._is_idle() and not self._header_timer:
            self._start_header_timer()

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        super().connection_lost(exc)

    def _is_idle(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.transport.is_closing()

    def _start_header_timer(self) -> None:
        self._header_timer = self.loop.call_later(self._header_timeout, self.transport.close)

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _close_longest_idle(self) -> None:
        _warn_of_descriptors()
        if idle := [each for each in self.connections if isinstance(each, Connection) and each._is_idle()]:
            min(idle, key=lambda each: each._idle_since).transport.close()


class ListeningSocket(socket.socket):
    def accept(self) -> tuple[socket.socket, Any]:
        """Leaves a connection in the backlog if there is no descriptor. Asyncio would log thousands of tracebacks."""
        try:
            return super().accept()
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENFILE):
                raise
        _warn_of_descriptors()
        time.sleep(0.002)  # The event loop tries again at once, and would take a core from the engine.
        raise BlockingIOError


def max_connections() -> float:
    """Leaves a quarter of the process's descriptors to its files and pipes."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return float("inf") if limit == resource.RLIM_INFINITY else limit * 3 // 4


@functools.cache  # Once.
def _warn_of_descriptors() -> None:
    logger.warning("The server is short of file descriptors, so it closes idle connections early. Raise `ulimit -n`.")
