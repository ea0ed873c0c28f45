"""Turns a failure to write into an error that names the output."""

from collections.abc import Iterator
from contextlib import contextmanager

from paddle_infer.errors import RequestError


class ReaderGoneError(Exception):
    """The other end of a pipe was closed, as `head` does once it has enough."""


@contextmanager
def write_errors(name: object) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise ReaderGoneError from None
    except OSError as error:
        raise RequestError(f"Cannot write {name}: {error.strerror}. Check the path and the free space.") from None
