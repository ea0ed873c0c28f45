"""The batch workload, with a client for each prompt, against `Engine.generate`."""

import io
import random
import selectors
import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from http.client import HTTPResponse
from pathlib import Path
from types import SimpleNamespace

from ..contenders import DYNAMIC, contender_of
from ..measuring import markdown_table, medians_of_turns, yes_or_no
from ..worker import Worker
from ..workloads import Workload
from .answers import EVENT, read_answer
from .server import COMPLETIONS, HOST, PATIENCE_SECONDS, Server, encode_body, encode_post, running_server

PRECISIONS = ("16-bit", "int8")
TARGET = 0.85  # the least share of the offline speed
# Between reads, so that the client wakes once or twice for a step and not for each event. It counts against the server.
NAP_SECONDS = 0.002
HEADINGS = (
    *("Weights", "Way", "Tokens/s", "Share of offline", "First token, median (s)", "First token, slowest (s)"),
    *("Target, at least", "Met"),
)


@dataclass
class _Client:
    """It shares the processors with the server, so it only keeps bytes until the clock has stopped."""

    request: bytes
    received: bytearray = field(default_factory=bytearray)
    first_event: float | None = None  # seconds from the start

    def response(self) -> tuple[int, bytes]:
        response = HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(self.received)))
        response.begin()
        return response.status, response.read()


def _exchange(port: int, clients: list[_Client]) -> float:
    """Seconds from the first connection to the end of the last response."""
    with selectors.DefaultSelector() as selector, ExitStack() as connections:
        start = time.perf_counter()
        for client in clients:
            connection = connections.enter_context(socket.create_connection((HOST, port)))
            connection.sendall(client.request)
            selector.register(connection, selectors.EVENT_READ, client)
        while selector.get_map():
            time.sleep(NAP_SECONDS)
            if not (ready := selector.select(PATIENCE_SECONDS)):
                raise TimeoutError(f"the server was silent for {PATIENCE_SECONDS} s")
            for (connection, _, _, client), _ in ready:
                if not (data := connection.recv(1 << 16)):
                    selector.unregister(connection)
                client.received += data
                if client.first_event is None and EVENT in client.received:
                    client.first_event = time.perf_counter() - start
        return time.perf_counter() - start


def _serve(server: Server, prompts: list[list[int]], new_tokens: int, streamed: bool) -> tuple[float, list[_Client]]:
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": streamed}
    clients = [_Client(encode_post(COMPLETIONS, encode_body(fields | {"prompt": each}), "close")) for each in prompts]
    seconds = _exchange(server.port, clients)
    for prompt, client in zip(prompts, clients, strict=True):
        answer = read_answer(*client.response(), streamed)
        if (counts := (answer.prompt_tokens, answer.new_tokens)) != (len(prompt), new_tokens):
            raise RuntimeError(f"asked for {new_tokens} tokens after {len(prompt)}, but the usage is {counts}")
    return seconds, clients


def _rows(checkpoint: Path, precision: str, workload: Workload, repeats: int, threads: int) -> Iterator[list[str]]:
    contender, new_tokens, rng = contender_of(DYNAMIC, precision), workload.new_tokens, random.Random(0)
    with (
        closing(Worker(contender, checkpoint, threads)) as worker,
        running_server(checkpoint, contender.weights, threads) as server,
    ):

        def turn() -> list[float]:
            whole, _ = _serve(server, workload.draw_prompts(rng), new_tokens, streamed=False)
            offline = worker.call("time_generation", prompts=workload.draw_prompts(rng), new_tokens=new_tokens)
            streamed, clients = _serve(server, workload.draw_prompts(rng), new_tokens, streamed=True)
            waits = [client.first_event for client in clients]
            return [offline, whole, streamed, statistics.median(waits), max(waits)]

        offline, whole, streamed, *waits = medians_of_turns(turn, repeats)

    def served(way: str, seconds: float, wait_cells: list[str]) -> list[str]:
        speed, share = workload.counted_tokens / seconds, offline / seconds
        verdict = (f"{TARGET:.0%}", yes_or_no(share >= TARGET))
        return [contender.weights, way, f"{speed:,.0f}", f"{share:.1%}", *wait_cells, *verdict]

    yield [contender.weights, "`Engine.generate`", f"{workload.counted_tokens / offline:,.0f}", *[""] * 5]
    yield served("Server", whole, ["", ""])
    yield served("Server, streaming", streamed, [f"{wait:.2f}" for wait in waits])


def measure_throughput(checkpoint: Path, workload: Workload, repeats: int, threads: int) -> list[str]:
    """The sections of the report."""
    rows = [row for precision in PRECISIONS for row in _rows(checkpoint, precision, workload, repeats, threads)]
    return [
        f"Clients: {len(workload.prompt_lengths)}, all at once. Prompt tokens: {sum(workload.prompt_lengths):,}. "
        f"New tokens: {workload.new_tokens} each. Threads: {threads}. Repeats: {repeats}.",
        markdown_table(HEADINGS, rows, text_columns=(0, 1, -1)),
    ]
