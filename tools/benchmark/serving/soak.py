"""Rounds of mixed traffic, with a look at the idle server after each."""

import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from paddle_infer import Engine, SamplingParams

from ..measuring import markdown_table, yes_or_no
from ..processes import memory_bytes, open_files, thread_count
from .server import Server, running_server
from .traffic import ABANDONED_TOKENS, MAX_BODY_BYTES, Bad, Good, HangUp, Visit, draw_bad, draw_good, draw_hang_up

WEIGHTS = "int8"
ROUNDS = 10
BAD_SHARE = HANG_UP_SHARE = 0.2
# Bytes for each request. Some growth is no leak: for log-probabilities, the server spells each token once and keeps it.
MOST_GROWTH = 1000
PREPARING_THREADS = 2  # The server starts each when it first needs it, which can be late.
SETTLING_SECONDS = 30
# A cache takes up memory as it is first written to. One this small is full early, and also forces pre-emption.
# Subtracting a growing one could hide a leak, since huge pages become resident before the blocks on them are used.
CACHE_BLOCKS = 64
HEADINGS = ("Requests", "Resident (MB)", "Cache written to (MB)", "Open files", "Threads", "Blocks held")


@dataclass(frozen=True)
class Sample:
    requests: int
    resident: int
    cache: int
    files: int
    threads: int
    blocks_held: int

    def cells(self) -> list[str]:
        sizes = (f"{size / 1e6:.1f}" for size in (self.resident, self.cache))
        return [f"{self.requests:,}", *sizes, str(self.files), str(self.threads), str(self.blocks_held)]


def _sample(server: Server, requests: int) -> Sample:
    deadline, process = time.monotonic() + SETTLING_SECONDS, server.process.pid
    while True:
        time.sleep(0.2)  # for the last hang-ups to arrive
        metrics = server.metrics()
        if not (metrics["requests_in_flight"] or metrics["cache_blocks_held"]) or time.monotonic() > deadline:
            break
    time.sleep(0.2)  # for the metrics' own connection to close
    sizes = (memory_bytes(process, "VmRSS"), int(metrics["cache_bytes_used"]))
    return Sample(requests, *sizes, open_files(process), thread_count(process), int(metrics["cache_blocks_held"]))


def _draw_round(rng: random.Random, size: int, oracle: Engine) -> list[Visit]:
    visits: list[Visit] = [draw_bad(rng, oracle.info.context_length) for _ in range(round(size * BAD_SHARE))]
    visits += [draw_hang_up(rng) for _ in range(round(size * HANG_UP_SHARE))]
    visits += draw_good(rng, size - len(visits), oracle)
    return rng.sample(visits, size)


def _run_round(server: Server, visits: list[Visit], clients: int) -> list[Visit]:
    """Returns the visits that went wrong."""

    def client(queue: Iterator[Visit]) -> list[Visit]:
        failed = []
        with closing(server.connection()) as connection:
            for visit in queue:
                try:
                    visit.pay(connection)
                except Exception as error:  # One wrong answer should not hide the others.
                    print(f"{visit.kind}: {error!r}", file=sys.stderr)
                    failed.append(visit)
                    connection.close()
        return failed

    with ThreadPoolExecutor(clients) as pool:
        return [visit for failed in pool.map(client, [iter(visits)] * clients) for visit in failed]


def _resource_checks(samples: list[Sample], engine_threads: int) -> Iterator[tuple[str, str, bool]]:
    # In the first half, the allocators still grow to their working size.
    later = samples[len(samples) // 2 :]
    first, last = later[0], later[-1]
    growth = statistics.linear_regression([each.requests for each in later], [each.resident for each in later])
    yield (
        f"Resident memory grows by under {MOST_GROWTH:,} bytes a request, fitted over the second half",
        f"{growth.slope:,.0f}",
        growth.slope < MOST_GROWTH,
    )
    yield "Open files do not grow in the second half", f"{first.files} to {last.files}", last.files <= first.files
    started = max(each.threads for each in samples) - samples[0].threads
    most = engine_threads + PREPARING_THREADS
    yield f"At most {most} threads start: the engine's, and those that prepare requests", str(started), started <= most
    most_held = max(each.blocks_held for each in samples)
    yield "No block is held after any round", str(most_held), most_held == 0


def soak(model: str | Path, requests: int, clients: int, threads: int) -> tuple[list[str], bool]:
    """The sections of the report, and whether every check was met."""
    oracle, rng = Engine.from_pretrained(model, WEIGHTS, threads=threads, device="cpu"), random.Random(0)
    sent: Counter[type] = Counter()
    failed: Counter[type] = Counter()
    good_tokens = 0
    oracle.generate([[0]], SamplingParams(max_new_tokens=1))  # It writes to one block, which tells a block's size.
    cache_bytes = CACHE_BLOCKS * oracle.info.cache_bytes_used
    limits = ("--cache-bytes", str(cache_bytes), "--max-body-bytes", str(MAX_BODY_BYTES))
    with running_server(model, WEIGHTS, threads, *limits) as server:
        samples = [_sample(server, 0)]
        for total in (requests * number // ROUNDS for number in range(1, ROUNDS + 1)):
            visits = _draw_round(rng, total - sent.total(), oracle)
            sent.update(map(type, visits))
            failed.update(map(type, _run_round(server, visits, clients)))
            good_tokens += sum(visit.expected.new_tokens for visit in visits if isinstance(visit, Good))
            samples.append(_sample(server, total))
            print(f"soak: {total:,} of {requests:,} requests", file=sys.stderr)
        metrics = server.metrics()
        wasted = (metrics["generated_tokens_total"] - good_tokens) / sent[HangUp]
        status, log = server.stop(), server.log.read_text(errors="replace")
    if tracebacks := log.count("Traceback"):
        print(log[-3000:], file=sys.stderr)

    def all_right(claim: str, kind: type) -> tuple[str, str, bool]:
        return claim, f"{sent[kind] - failed[kind]:,} of {sent[kind]:,}", not failed[kind]

    checks = [
        all_right("Good requests get the text, finish reason, usage and log-probabilities of `Engine.generate`", Good),
        all_right("Bad requests get their 400, 404 or 413, with a message", Bad),
        all_right("Clients are served until they hang up", HangUp),
        (
            f"Those get, on average, under a tenth of the {ABANDONED_TOKENS:,} tokens or more that they asked for",
            f"{wasted:.1f}",
            wasted < ABANDONED_TOKENS / 10,
        ),
        *_resource_checks(samples, threads),
        ("The log has no traceback", str(tracebacks), not tracebacks),
        ("SIGTERM ends the server with status 0", str(status), status == 0),
    ]
    sections = [
        f"Soak: {requests:,} requests from {clients} clients, on {WEIGHTS} weights and a cache of "
        f"{cache_bytes / 1e6:.1f} MB. Pre-emptions: {metrics['preemptions_total']:,.0f}. Each row is the idle server.",
        markdown_table(HEADINGS, (sample.cells() for sample in samples), text_columns=()),
        markdown_table(("Check", "Found", "Met"), ((*cells, yes_or_no(met)) for *cells, met in checks), (0, -1)),
    ]
    return sections, all(met for *_, met in checks)
