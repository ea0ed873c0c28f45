"""The benchmark's handle on a process that runs `worker_main`."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .checkouts import THIS_CHECKOUT, Checkout
from .contenders import Contender
from .environments import NO_TELEMETRY, EngineError, describe_failure
from .storage import REPOSITORY


class Worker:
    """One loaded engine. It is stopped between calls, so that its spinning threads slow nobody else."""

    def __init__(self, contender: Contender, path: Path, threads: int, checkout: Checkout = THIS_CHECKOUT) -> None:
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed in `close`)
        self._process = subprocess.Popen(
            [contender.engine.environment.python, "-m", f"{__package__}.worker_main"],
            cwd=REPOSITORY,
            env={**os.environ, **NO_TELEMETRY, "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            # If the benchmark is killed, the kernel ends a stopped process that has a group of its own.
            process_group=0,
        )
        try:
            adapter, options = contender.engine.adapter, dict(contender.options)
            folder = str(checkout.folder)
            self.call("load", adapter=adapter, path=str(path), threads=threads, options=options, checkout=folder)
            if contender.engine.is_ours:
                checkout.require_loaded_by(self._process.pid)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, **arguments: Any) -> Any:
        """Runs a method of `worker_main.Handlers`. A failure ends the worker and raises `EngineError`."""
        self._send(method, arguments)
        return self._receive()

    def call_in_slices(self, seconds: float, method: str, **arguments: Any) -> Iterator[float]:
        """Runs a method for about `seconds` at a time, and yields how long each slice ran. The reply is dropped."""
        start = time.perf_counter()
        self._send(method, arguments)
        while not select.select([self._process.stdout], [], [], seconds)[0]:
            self._pause()
            yield time.perf_counter() - start
            start = time.perf_counter()
            self._process.send_signal(signal.SIGCONT)
        self._receive()
        yield time.perf_counter() - start

    def _send(self, method: str, arguments: dict[str, Any]) -> None:
        process = self._process
        process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # a dead worker shows as an empty reply
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)

    def _receive(self) -> Any:
        process = self._process
        assert process.stdout
        reply = process.stdout.readline()
        if not reply:
            status = process.wait()
            self._log.seek(0)
            log = self._log.read()
            print(log[-3000:], file=sys.stderr)
            raise EngineError(describe_failure(status, log))
        self._pause()
        return json.loads(reply)

    def _pause(self) -> None:
        """Returns once all its threads have stopped, so that the next worker finds the processors free."""
        self._process.send_signal(signal.SIGSTOP)
        if self._process.returncode is None:
            os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()
