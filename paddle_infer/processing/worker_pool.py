"""Processes for work that a thread could neither interrupt nor survive."""

import atexit
import contextlib
import marshal
import os
import subprocess
import sys
from typing import Any

_RUN_SCRIPT = "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"


class WorkerDied(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"its process ended with status {status}")
        self.status = status


class WorkerPool:
    """Runs a script that answers each marshalled value on its stdin with one on its stdout. Any thread may ask."""

    def __init__(self, script: str) -> None:
        self._script = script
        self._idle: list[subprocess.Popen[bytes]] = []
        atexit.register(self._end_idle)
        os.register_at_fork(after_in_child=self._idle.clear)  # Two processes must not share a worker's pipes.

    def ask(self, request: Any) -> Any:
        worker = self._take()
        assert worker.stdin and worker.stdout
        try:
            marshal.dump(request, worker.stdin)
            worker.stdin.flush()
            reply = marshal.load(worker.stdout)
        except BaseException as error:
            _end(worker)
            if isinstance(error, EOFError | BrokenPipeError):
                raise WorkerDied(worker.returncode) from None
            raise
        self._idle.append(worker)
        return reply

    def _take(self) -> "subprocess.Popen[bytes]":
        """Starts one if none is idle, so that no thread waits for another's work."""
        with contextlib.suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _end(worker)
            return worker
        command = [sys.executable, "-c", _RUN_SCRIPT, self._script, *filter(None, sys.path)]
        # In a session of its own, which Ctrl-C in a terminal does not reach.
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def _end_idle(self) -> None:
        while self._idle:
            _end(self._idle.pop())


def _end(worker: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
