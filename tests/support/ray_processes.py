"""Runs a command that starts Ray, and finds the processes that belong to it."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PATIENCE = 240  # Only a hang takes this long, however loaded the machine.
_LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.1)
    return value


class Command:
    def __init__(self, arguments, folder, variables):
        self._out, self._err = Path(folder, "out"), Path(folder, "err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "paddle_infer", *map(str, arguments)],
                env=os.environ | {"RAY_TMPDIR": folder} | variables,
                stdin=subprocess.PIPE,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    def write(self, data):
        try:
            self.process.stdin.write(data)
            self.process.stdin.flush()
        except BrokenPipeError:
            raise AssertionError(f"The command ended early: {self.err}") from None

    def wait_for(self, condition):
        value = wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.err
        return value

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(PATIENCE)

    def processes(self, named=""):
        """The command line of each living process of its session, by id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                state, _, _, session = (folder / "stat").read_text().rpartition(")")[2].split()[:4]
                if int(session) == self.process.pid and state != "Z":
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ")
        return {pid: line for pid, line in found.items() if named in line}


@contextlib.contextmanager
def started(*arguments, **variables):
    """Use it inside `private_network`."""
    # Ray's sockets need a shorter path than pytest's.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        command = Command(arguments, folder, variables)
        try:
            yield command
        finally:
            for pid in command.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            command.finish()


def public_listeners():
    """The addresses beyond loopback in this thread's network namespace, in the kernel's hexadecimal."""
    tables = [Path("/proc/thread-self/net", name) for name in ("tcp", "tcp6")]
    rows = [line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A"} - _LOOPBACK
