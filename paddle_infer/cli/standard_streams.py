"""Makes a failure to write stdout an error like any other, in every command."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

from paddle_infer.errors import RequestError
from paddle_infer.jobs.outputs.write_errors import ReaderGoneError, write_errors


@contextmanager
def checked_stdout() -> Iterator[None]:
    """Also flushes stdout at the end, where Python would do that too late for a message."""
    stream = sys.stdout
    checked: Any = _CheckedStdout(stream)
    try:
        with redirect_stdout(checked):
            yield
    finally:
        try:
            checked.flush()
        except (RequestError, ReaderGoneError):
            with suppress(OSError):
                stream.close()  # Drops what is buffered, which would fail again at exit.
            raise


def print_last_error(message: object) -> None:
    """stderr may be on the same full disk, and the exit code must still be ours."""
    try:
        print(f"error: {message}", file=sys.stderr)
    except OSError:
        with suppress(OSError):
            sys.stderr.close()


class _CheckedStdout:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream  # None if the process was started without one.

    def write(self, text: str) -> int:
        with write_errors("stdout"):
            if self._stream is None:
                raise OSError(errno.EBADF, os.strerror(errno.EBADF))
            return self._stream.write(text)

    def flush(self) -> None:
        if self._stream is not None:
            with write_errors("stdout"):
                self._stream.flush()

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
