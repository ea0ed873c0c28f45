"""A rank's process: it calls the functions that it is sent, one at a time, and answers each."""

import fcntl
import os
import pickle
import signal
import sys
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from paddle_infer.errors import PaddleInferError


@dataclass(frozen=True)
class Rank:
    """The first argument of every function that is sent."""

    index: int
    size: int
    held: dict[int, Any] = field(default_factory=dict)  # Models and caches, under the keys that the engine chose.


class Failure(NamedTuple):
    """An exception, which itself might not survive pickling."""

    kind: type[Exception] | None  # Set for those that the engine's process raises as its own.
    arguments: tuple[Any, ...]
    summary: str
    trace: str


def main(index: int, size: int, descriptor: int) -> None:
    _end_with_the_engine()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    rank, connection = Rank(index, size), Connection(descriptor)
    try:
        while True:
            connection.send_bytes(_run_call(rank, connection.recv_bytes()))
    except (EOFError, OSError):
        os._exit(0)  # Paddle's destructors would wait for the other ranks.


def _end_with_the_engine() -> None:
    """Only the engine's process holds the other end of stdin. When that closes, SIGIO ends us, even inside an op."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def _run_call(rank: Rank, message: bytes) -> bytes:
    try:
        dropped, function, arguments = pickle.loads(message)
        for key in dropped:
            rank.held.pop(key, None)
        return pickle.dumps(function(rank, *arguments), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle.dumps(_describe(error))


def _describe(error: Exception) -> Failure:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # Paddle's errors start with a C++ trace, and end with the cause and sometimes a hint.
    cause = next((line for line in reversed(lines) if not line.startswith("[")), lines[-1] if lines else "")
    described = f"{type(error).__name__}: {cause}", traceback.format_exc()
    if isinstance(error, PaddleInferError):
        return Failure(type(error), (str(error),), *described)
    if isinstance(error, MemoryError):
        return Failure(MemoryError, (cause,), *described)
    if isinstance(error, OSError):
        return Failure(OSError, (error.errno, error.strerror or cause), *described)
    return Failure(None, (), *described)
