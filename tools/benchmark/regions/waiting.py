"""The server's peak memory while the pipeline's 200 requests wait, each with a large region."""

import base64
import select
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from http import HTTPStatus

from ..contenders import Contender
from ..environments import EngineError
from ..measuring import markdown_table, yes_or_no
from ..processes import memory_bytes
from ..serving.server import CHAT, PATIENCE_SECONDS, Server, encode_body, running_server
from ..worker import Worker
from .workloads import LARGE, random_checkpoint

REQUESTS = 200
ALLOWANCE = 1.5e9  # bytes, besides the weights
HEADINGS = ("Weights", "Their size (MB)", "Peak memory (MB)", "Besides the weights", "Of which cache", "Met")


def _request() -> bytes:
    """As the pipeline sends it. Random weights never end an answer, so each runs to the length."""
    url = f"data:image/jpeg;base64,{base64.b64encode(LARGE.jpeg()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "OCR:"}]
    return encode_body(
        {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_completion_tokens": 4096}
    )


def _flood(server: Server, regions: int) -> dict[str, float]:
    """Returns the server's metrics once so many regions have passed the tower, and hangs up."""
    with ExitStack() as stack:
        connections = [stack.enter_context(closing(server.connection())) for _ in range(REQUESTS)]
        for connection in connections:
            connection.request("POST", CHAT, _request(), {"Content-Type": "application/json"})
        deadline = time.monotonic() + regions * PATIENCE_SECONDS
        while (metrics := server.metrics())["image_tiles_total"] < regions:
            if time.monotonic() > deadline:
                raise EngineError(f"the server did not get through {regions} regions")
            time.sleep(1)
        for connection in connections:
            is_answered = select.select([connection.sock], [], [], 0)[0]
            if is_answered and (response := connection.getresponse()).status != HTTPStatus.OK:
                raise EngineError(f"a request got {response.status}: {response.read().decode()}")
        return metrics


def measure_waiting(contenders: Iterable[Contender], threads: int, regions: int) -> str:
    rows = []
    for contender in contenders:
        with closing(Worker(contender, random_checkpoint(), threads)) as worker:
            weights = worker.call("describe")["weight_bytes"]
        with running_server(random_checkpoint(), contender.weights, threads) as server:
            cache = _flood(server, regions)["cache_bytes_used"]
            peak = memory_bytes(server.process.pid, "VmHWM")
        sizes = (f"{size / 1e6:,.0f}" for size in (weights, peak, peak - weights, cache))
        rows.append([contender.weights, *sizes, yes_or_no(peak <= weights + ALLOWANCE)])
    table = markdown_table(HEADINGS, rows, text_columns=(0, -1))
    return f"{REQUESTS} requests, until {regions} have passed the tower.\n\n{table}"
