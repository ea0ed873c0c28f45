"""The benchmark's handle on a `paddle-infer serve` process."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from ..checkouts import THIS_CHECKOUT, Checkout
from ..environments import NO_TELEMETRY, EngineError, describe_failure
from ..storage import scratch_folder

HOST = "127.0.0.1"
MODEL_NAME = "benchmark"
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PATIENCE_SECONDS = 300  # for the start, and for any one answer


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    def connection(self) -> HTTPConnection:
        return HTTPConnection(HOST, self.port, timeout=PATIENCE_SECONDS)

    def metrics(self) -> dict[str, float]:
        """Without the project's prefix, and summed over labels."""
        with closing(self.connection()) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        totals: dict[str, float] = {}
        for sample in (sample for family in text_string_to_metric_families(text) for sample in family.samples):
            name = sample.name.removeprefix("paddle_infer_")
            totals[name] = totals.get(name, 0) + sample.value
        return totals

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        return self.process.wait(PATIENCE_SECONDS)


@contextmanager
def running_server(
    model: str | Path, weights: str, threads: int, *flags: str, checkout: Checkout = THIS_CHECKOUT
) -> Iterator[Server]:
    command = [sys.executable, "-m", "paddle_infer", "serve", "--model", str(model), "--weights", weights]
    command += ["--threads", str(threads), "--device", "cpu", "--served-model-name", MODEL_NAME]
    command += ["--host", HOST, "--port", "0", *flags]
    variables = {name: value for name, value in os.environ.items() if name != "PADDLE_INFER_API_KEY"} | NO_TELEMETRY
    with (
        scratch_folder() as scratch,
        (log := Path(scratch, "server.log")).open("wb") as output,
        subprocess.Popen(command, cwd=checkout.folder, env=variables, stdout=output, stderr=output) as process,
    ):
        try:
            port = _announced_port(process, log)
            checkout.require_loaded_by(process.pid)
            yield Server(process, port, log)
        except Exception:
            print(log.read_text(errors="replace")[-3000:], file=sys.stderr)
            raise
        finally:
            process.kill()


def _announced_port(process: subprocess.Popen, log: Path) -> int:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (announcement := re.search(rf"http://{HOST}:(\d+)/v1", log.read_text(errors="replace"))):
        if process.poll() is not None or time.monotonic() > deadline:
            failure = describe_failure(process.poll(), log.read_text(errors="replace"))
            raise EngineError(f"the server did not start ({failure})")
        time.sleep(0.1)
    return int(announcement[1])


def encode_body(fields: dict[str, Any]) -> bytes:
    usage = {"stream_options": {"include_usage": True}} if fields.get("stream") is True else {}
    return json.dumps({"model": MODEL_NAME} | fields | usage).encode()


def encode_post(path: str, body: bytes, connection: str = "keep-alive") -> bytes:
    """A whole HTTP request, for a client that writes to its own socket."""
    head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nConnection: {connection}\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
