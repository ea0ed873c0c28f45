"""Starts one rank's process, reads its warnings, and says how it ended."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection

# Not `multiprocessing`, which would run the user's script again in each rank.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from paddle_infer.runtime.parallel.process import main; main(*map(int, sys.argv[1:4]))"
)
_LAUNCHER_VARIABLES = ("MASTER_", "PADDLE_MASTER", "PADDLE_TRAINER", "PADDLE_RANK", "PADDLE_GLOBAL", "FLAGS_selected_")
_LOG_TAIL_BYTES = 2000
_WARNING_LINE = re.compile(rb"^paddle-infer: warning: (.*)\n", re.MULTILINE)  # As the native ops write it.


def rank_environment(size: int, store: str, gpu: int | None) -> dict[str, str]:
    """What paddle.distributed.launch would set, but for the rank's number. It replaces that of a job around us."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return {name: value for name, value in os.environ.items() if not name.startswith(_LAUNCHER_VARIABLES)} | {
        "PADDLE_TRAINERS_NUM": str(size),
        "PADDLE_MASTER": store,
        "PADDLE_CURRENT_ENDPOINT": store,  # Required, and not used.
        "PADDLE_DISTRI_BACKEND": "gloo" if gpu is None else "nccl",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "GLOG_logtostderr": "1",
        "GLOG_minloglevel": "2",
        **({} if gpu is None else {"FLAGS_selected_gpus": str(gpu)}),
    }


class RankProcess:
    def __init__(self, index: int, size: int, environment: Mapping[str, str]) -> None:
        self.name = f"Rank {index} of {size}"
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._log_read = 0  # Bytes that have been searched for warnings.
        ours, theirs = socket.socketpair()
        with ours, theirs:
            numbers = map(str, (index, size, theirs.fileno()))
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *numbers, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # Out of reach of the terminal's signals.
            )
            self.connection = Connection(ours.detach())

    def clear_log(self) -> None:
        with suppress(ValueError):  # Closed by now, if a rank has died.
            self._log.truncate(0)
        self._log_read = 0

    def new_warnings(self) -> list[str]:
        """The warnings written since the last call. A rank that has written nothing costs one system call."""
        log = self._log.fileno()
        unread = os.fstat(log).st_size - self._log_read
        if unread <= 0:
            return []
        text = os.pread(log, unread, self._log_read)
        self._log_read += text.rfind(b"\n") + 1  # An unfinished line is read again.
        return [warning.decode(errors="replace") for warning in _WARNING_LINE.findall(text)]

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)

    def exit_message(self) -> str:
        code, who = self.process.returncode, f"{self.name} (process {self.process.pid})"
        if code == -signal.SIGKILL:
            return f"{who} was killed, perhaps for lack of memory"
        how = f"exited with code {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        last_line = self._last_line()
        return f"{who} {how}, after writing {last_line!r}" if last_line else f"{who} {how}"

    def close_files(self) -> None:
        assert self.process.stdin is not None
        for file in (self.connection, self.process.stdin, self._log):
            file.close()

    def _last_line(self) -> str:
        try:
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            return self._log.read().decode(errors="replace").strip().rpartition("\n")[2].strip()
        except ValueError:
            return ""
