"""The benchmark's handle on a process that runs `worker_main`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .contenders import Contender
from .environments import NO_TELEMETRY, EngineError, describe_failure
from .storage import REPOSITORY


class Worker:
    """One loaded engine. It is stopped between calls, so that its spinning threads slow nobody else."""

    def __init__(self, contender: Contender, path: Path, threads: int) -> None:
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
            self.call("load", adapter=adapter, path=str(path), threads=threads, options=options)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, **arguments: Any) -> Any:
        """Runs a method of `worker_main.Handlers`. A failure ends the worker and raises `EngineError`."""
        process = self._process
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # a dead worker shows as an empty reply
            print(json.dumps([method, arguments]), file=process.stdin, flush=True)
        reply = process.stdout.readline()
        if not reply:
            status = process.wait()
            self._log.seek(0)
            log = self._log.read()
            print(log[-3000:], file=sys.stderr)
            raise EngineError(describe_failure(status, log))
        process.send_signal(signal.SIGSTOP)
        return json.loads(reply)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()
