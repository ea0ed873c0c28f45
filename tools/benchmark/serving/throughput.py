"""The batch workload, with a client for each prompt, against `Engine.generate`."""

import random
import statistics
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ..contenders import DYNAMIC, contender_of
from ..measuring import markdown_table, medians_of_turns, yes_or_no
from ..worker import Worker
from ..workloads import Workload
from .clients import Client, exchange
from .server import COMPLETIONS, Server, encode_body, encode_post, running_server

PRECISIONS = ("16-bit", "int8")
TARGET = 0.85  # the least share of the offline speed
# Between reads, so that the client wakes once or twice for a step and not for each event. It counts against the server.
NAP_SECONDS = 0.002
HEADINGS = (
    *("Weights", "Way", "Tokens/s", "Share of offline", "First token, median (s)", "First token, slowest (s)"),
    *("Target, at least", "Met"),
)


def _serve(server: Server, prompts: list[list[int]], new_tokens: int, streamed: bool) -> tuple[float, list[Client]]:
    fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": streamed}
    clients = [Client(encode_post(COMPLETIONS, encode_body(fields | {"prompt": each}), "close")) for each in prompts]
    seconds = exchange(server.port, clients, NAP_SECONDS)
    for prompt, client in zip(prompts, clients, strict=True):
        answer = client.answer(streamed)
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
            waits = [next(client.events())[0] for client in clients]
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
