"""Where an output goes: a stream is written to, and a file is replaced once its successor is whole."""

import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from paddle_infer.errors import RequestError
from paddle_infer.jobs.outputs.write_errors import write_errors

_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d{1,9})")
_MOST_LINKS = 40


def is_stream(path: Path) -> bool:
    """A pipe, a device, or a descriptor such as /dev/stdout, even if the shell has opened a file for that."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or _descriptor(path) is not None


def stream_target(path: Path) -> Path | int:
    """What to open. Opening a descriptor's name would lose its position, and fail for a socket."""
    found = _descriptor(path)
    is_own = found and found["process"] in (None, os.path.basename(os.path.realpath("/proc/self")))
    return os.dup(int(found["number"])) if found and is_own else path


def partial_path(path: Path) -> Path:
    return Path(f"{os.path.realpath(path)}.partial")


def touched_paths(path: Path) -> tuple[Path, Path, Path]:
    """The output, the file that grows as rows come, and the one that is renamed at the end."""
    partial = partial_path(path)
    return path, partial, partial_path(partial)


def check_working_file(path: Path) -> None:
    """A pipe in its place would block for ever, and a link would lead the rows into another file."""
    with suppress(OSError):
        if not stat.S_ISREG(os.lstat(path).st_mode):
            raise RequestError(
                f"{path} is needed for unfinished results, but it is not a regular file. Remove it, or name another "
                "output."
            )


def creation_mode(output: Path) -> int:
    """For a working file: what will replace a private file is private from its first byte."""
    try:
        return os.stat(output).st_mode & 0o666 | 0o600
    except FileNotFoundError:
        return 0o666


@contextmanager
def open_output(path: Path, working: Path | None = None) -> Iterator[TextIO]:
    """A file's text goes to `working`, by default NAME.partial, which takes the file's place at the end."""
    with write_errors(path):
        if is_stream(path):
            with open(stream_target(path), "a", encoding="utf-8") as file:
                yield file
            return
        working = working or partial_path(path)
        check_working_file(working)
        working.unlink(missing_ok=True)
        descriptor = os.open(working, os.O_WRONLY | os.O_CREAT | os.O_EXCL, creation_mode(path))
        try:
            with open(descriptor, "w", encoding="utf-8") as file:
                _copy_permissions(path, working)
                yield file
                file.flush()
                os.fsync(descriptor)  # Before the only other copy goes.
            os.replace(working, os.path.realpath(path))  # A link stays a link.
        finally:
            working.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """The group, the owner, the mode and any ACL, as far as this user and the file system allow."""
    with suppress(OSError):
        old = os.stat(source)
        os.chown(target, -1, old.st_gid)
        os.chown(target, old.st_uid, -1)
    with suppress(OSError):
        shutil.copystat(source, target)


def _descriptor(path: Path) -> re.Match[str] | None:
    """Follows links one at a time, since `realpath` would go on to the file behind a descriptor."""
    name = os.fspath(path)
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(name))
        name = os.path.join(folder, os.path.basename(name))
        if (found := _DESCRIPTOR.fullmatch(name)) or not os.path.islink(name):
            return found
        name = os.path.join(folder, os.readlink(name))
    return None
