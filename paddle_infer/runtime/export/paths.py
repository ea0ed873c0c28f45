"""Paths as Paddle's C++ code can take them. It encodes a str as UTF-8, whatever bytes the file system has."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def utf8_path(path: Path) -> Iterator[str]:
    """For `paddle.jit`, which takes no bytes. A folder whose path is not UTF-8 is reached through a descriptor."""
    if os.fsencode(path) == str(path).encode(errors="replace"):
        yield str(path)
        return
    descriptor = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not os.path.isdir(alias := f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.EILSEQ, "Paddle takes only UTF-8 paths")
        yield f"{alias}/{path.name}"
    finally:
        os.close(descriptor)
