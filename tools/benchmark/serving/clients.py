"""Timed clients. They share the processors with the server, so they only keep bytes until the clock has stopped."""

import io
import json
import re
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from http.client import HTTPResponse
from types import SimpleNamespace
from typing import Any

from .answers import EVENT, Answer, read_answer
from .server import HOST, PATIENCE_SECONDS

_JSON_EVENT = re.compile(EVENT + rb"(\{.*)\n\n")


@dataclass
class Client:
    """Its times are seconds from the start of `exchange`."""

    request: bytes
    due: float = 0
    received: bytearray = field(default_factory=bytearray)
    reads: list[tuple[float, int]] = field(default_factory=list)  # The time, and the bytes received by then.

    def receive(self, data: bytes, now: float) -> None:
        self.received += data
        self.reads.append((now, len(self.received)))

    def answer(self, streamed: bool) -> Answer:
        response = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(self.received)))
        response.begin()
        return read_answer(response.status, response.read(), streamed)

    def events(self) -> Iterator[tuple[float, dict[str, Any]]]:
        """Each event of a stream, with the time at which its last byte was read."""
        for event in _JSON_EVENT.finditer(self.received):
            yield next(now for now, size in self.reads if size >= event.end()), json.loads(event[1])


def exchange(port: int, clients: Iterable[Client], nap_seconds: float = 0) -> float:
    """Sends each request when it is due, whatever is still unanswered. Returns the seconds until the last answer ends.

    A nap between reads leaves the server more of the processors, and blurs the events' times.
    """
    unsent = deque(sorted(clients, key=lambda client: client.due))
    with selectors.DefaultSelector() as selector, ExitStack() as connections:
        start = time.perf_counter()
        while unsent or selector.get_map():
            while unsent and unsent[0].due <= time.perf_counter() - start:
                connection = connections.enter_context(socket.create_connection((HOST, port), PATIENCE_SECONDS))
                connection.sendall(unsent[0].request)
                selector.register(connection, selectors.EVENT_READ, unsent.popleft())
            if nap_seconds:
                time.sleep(nap_seconds)
            ready = selector.select(start + unsent[0].due - time.perf_counter() if unsent else PATIENCE_SECONDS)
            if not ready and not unsent:
                raise TimeoutError(f"the server was silent for {PATIENCE_SECONDS} s")
            now = time.perf_counter() - start
            for (connection, _, _, client), _ in ready:
                if data := connection.recv(1 << 16):
                    client.receive(data, now)
                else:
                    selector.unregister(connection)
                    connection.close()
        return time.perf_counter() - start
