"""A network of loopback alone, for tests whose libraries listen on every interface."""

import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, get_errno

import pytest

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@contextmanager
def private_network() -> Iterator[None]:
    """Moves this thread, and the threads and processes that it starts, to a new network namespace.

    Fetch models first. Skips the test where that is not allowed; `unshare -rn pytest ...` then runs it.
    """
    if [name for _, name in socket.if_nameindex()] == ["lo"]:
        _raise_loopback()
        yield
        return
    if sys.platform != "linux":
        pytest.skip("Network namespaces need Linux.")
    libc = CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip(f"No private network ({os.strerror(get_errno())}). Run pytest under `unshare -rn`.")
        try:
            _raise_loopback()
            yield
        finally:
            if libc.setns(home.fileno(), _CLONE_NEWNET):
                raise OSError(get_errno(), "Cannot return from the private network")


def _raise_loopback() -> None:
    with socket.socket() as handle:
        try:
            handle.bind(("127.0.0.1", 0))
            handle.listen()
            socket.create_connection(handle.getsockname()).close()
        except OSError:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
