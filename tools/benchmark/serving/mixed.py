"""Latency under a mixed load of short chats and long prompts, for one checkout or several in turns."""

import statistics
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from ..checkouts import Checkout
from ..measuring import alternating, markdown_table, percentile
from .clients import Client, exchange
from .schedule import LONG, LONG_PROMPT, NEW_TOKENS, SHORT, Arrival, draw_schedule
from .server import Server, encode_body, encode_post, running_server

WEIGHTS = "int8"
WARM_UP_SECONDS = 2
HEADINGS = (
    *("Requests", "Server"),
    *("First token, median (ms)", "99th percentile", "Samples"),
    *("Between tokens, median (ms)", "99th percentile", "Samples"),
)


@dataclass
class Latencies:
    """In seconds."""

    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)

    def add(self, client: Client) -> None:
        """The wait counts from when the request was due, so a client that was held up hides no delay."""
        times = [
            now for now, event in client.events() for choice in event["choices"] for _ in choice.get("token_ids") or ()
        ]
        if len(times) != NEW_TOKENS:
            raise RuntimeError(f"asked for {NEW_TOKENS} tokens, but the stream has {len(times)}")
        self.first_token.append(times[0] - client.due)
        self.between_tokens += [later - earlier for earlier, later in pairwise(times)]

    def cells(self) -> list[str]:
        cells = []
        for samples in (self.first_token, self.between_tokens):
            cells += [f"{seconds * 1e3:,.1f}" for seconds in (statistics.median(samples), percentile(samples, 99))]
            cells.append(f"{len(samples):,}")
        return cells


@dataclass
class _Side:
    label: str
    server: Server
    latencies: dict[str, Latencies] = field(default_factory=lambda: {SHORT: Latencies(), LONG: Latencies()})
    total_seconds: float = 0

    def run_round(self, schedule: list[Arrival]) -> float:
        clients = [Client(encode_post(each.path, encode_body(each.fields), "close"), each.due) for each in schedule]
        seconds = exchange(self.server.port, clients)
        for arrival, client in zip(schedule, clients, strict=True):
            client.answer(streamed=True)  # It raises for an error, with the server's message.
            self.latencies[arrival.kind].add(client)
        self.total_seconds += seconds
        return seconds


def measure_mixed_load(
    checkpoint: Path, checkouts: Sequence[Checkout], rounds: int, seconds: float, threads: int
) -> list[str]:
    """The sections of the report."""
    sides = []
    with ExitStack() as stack:
        for checkout in checkouts:
            server = stack.enter_context(running_server(checkpoint, WEIGHTS, threads, checkout=checkout))
            # Its latencies are dropped, and no round has its seed.
            _Side(checkout.label, server).run_round(draw_schedule(rounds, WARM_UP_SECONDS))
            sides.append(_Side(checkout.label, server))
        for number in range(rounds):
            schedule = draw_schedule(number, seconds)
            for side in alternating(sides, number):
                taken = side.run_round(schedule)
                print(f"mixed load, round {number + 1} of {rounds}: {side.label}, {taken:.1f} s", file=sys.stderr)
    rows = [[kind, each.label, *each.latencies[kind].cells()] for kind in (SHORT, LONG) for each in sides]
    totals = "; ".join(f"{each.label}, {each.total_seconds:.1f} s" for each in sides)
    return [
        f"Mixed load on {WEIGHTS} weights. Rounds: {rounds}, each with {seconds:g} s of arrivals. Tokens in a long "
        f"prompt: {LONG_PROMPT.prompt_lengths[0]:,}. New tokens: {NEW_TOKENS} each. Threads: {threads}.",
        markdown_table(HEADINGS, rows, text_columns=(0, 1)),
        f"Total time, to the last answer of each round: {totals}.",
    ]
