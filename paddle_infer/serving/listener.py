"""Runs the app on a port, until a signal ends it."""

import asyncio
import contextlib
import functools
import gc
import math
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI

from paddle_infer.errors import BackendError, RequestError
from paddle_infer.serving.connections import Connection, ListeningSocket
from paddle_infer.serving.origins import ANY_ORIGIN
from paddle_infer.serving.settings import ServerSettings
from paddle_infer.validation import check_integer

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine

# Longer than clients and proxies keep an idle connection, so that none is closed just as it is used.
_KEEP_ALIVE_SECONDS = 75
# A step lets go of the GIL several times, and each time waits this long for a thread that is preparing a request.
_SWITCH_SECONDS = 0.0005
_SECONDS_TO_SEND_ERRORS = 5


def run_server(load_engine: Callable[[], "Engine"], settings: ServerSettings, host: str, port: int) -> None:
    """Takes the port before it loads the engine, and returns when the requests in flight at a signal have ended."""
    with bound_socket(host, port) as listener:
        engine = load_engine()
        from paddle_infer.serving.app import create_app  # It imports Paddle.

        app = create_app(engine, settings)
        server = Server(app, settings)
        if not app.state.service.core.steps_hold_gil:  # Else a thread that wants it would only wake more often.
            sys.setswitchinterval(_SWITCH_SECONDS)
        gc.freeze()  # Or each full collection would stall all streams while it visits Paddle's modules.
        for number in (signal.SIGTERM, signal.SIGINT):
            # Uvicorn puts these back and raises the signal again when it is done, which by default would kill.
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # A connection that is closed with unread output would otherwise stay for as long as its client likes.
            milliseconds = min(math.ceil(settings.client_timeout * 1000), 2**31 - 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        with _explained(host, port):
            listener.listen(server.config.backlog)
        host, port = listener.getsockname()[:2]
        announce(host, port, settings)
        server.run([listener])
        app.state.service.thread.close()  # A forced exit skips the lifespan's end. Python must not exit in a step.
    if failure := app.state.service.thread.failure:
        raise BackendError(f"The engine had failed: {failure}")


class Server(uvicorn.Server):
    def __init__(self, app: FastAPI, settings: ServerSettings) -> None:
        config = uvicorn.Config(
            app,
            http=functools.partial(Connection, header_timeout=settings.client_timeout),  # type: ignore[arg-type]
            ws="none",
            lifespan="on",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.shutdown_timeout) + _SECONDS_TO_SEND_ERRORS,
        )
        super().__init__(config)
        self._engine_thread, self._shutdown_timeout = app.state.service.thread, settings.shutdown_timeout

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the requests with an error. Only a third cuts them off."""
        if sig == signal.SIGINT and self.should_exit and not self._engine_thread.given_up:
            self._engine_thread.give_up()
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that take too long get a proper error, before Uvicorn would cut them off."""
        asyncio.get_running_loop().call_later(self._shutdown_timeout, self._engine_thread.give_up)
        await super().shutdown(sockets)


def bound_socket(host: str, port: int) -> socket.socket:
    check_integer("port", port, 0, 65535)
    with _explained(host, port), contextlib.ExitStack() as on_error:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = on_error.enter_context(ListeningSocket(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        on_error.pop_all()
    return listener


@contextlib.contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(
            f"Cannot listen on {host}, port {port}: {reason}. Choose another --port or --host."
        ) from None


def announce(host: str, port: int, settings: ServerSettings) -> None:
    if settings.api_key is None and host not in ("localhost", "::1") and not host.startswith("127."):
        print("warning: Anyone who can reach this address can use the server. Set --api-key.", file=sys.stderr)
    if settings.api_key is None and ANY_ORIGIN in settings.allow_origins:
        print("warning: Any web page can use the server. Name the origins, or set --api-key.", file=sys.stderr)
    host = f"[{host}]" if ":" in host else host
    print(f"Serving {settings.model_name} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
