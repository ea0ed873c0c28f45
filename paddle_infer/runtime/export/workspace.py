"""Temporary folders that do not outlast a killed process: the next one made in the same place removes them.

Each holds a lock file. The kernel releases the lock when its owner dies, so an unlocked folder is an abandoned one.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import lock_descriptor

_PREFIX = ".paddle-infer-tmp-"
_LOCK, _NEW, _PREVIOUS = "lock", "new", "previous"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """An empty folder under `parent`. It is removed at the end, unless `move_into_place` has taken it."""
    remove_abandoned(parent)
    workspace, lock = _new_workspace(parent)
    try:
        (workspace / _NEW).mkdir()
        yield workspace / _NEW
    finally:
        _remove(workspace, lock)


def move_into_place(scratch: Path, name: str) -> None:
    """Gives a scratch folder this name in its parent. If this is cut short, what had the name is put back."""
    workspace = scratch.parent
    destination = workspace.parent / name
    if destination.exists():
        shutil.copymode(destination, scratch)
        (workspace / _PREVIOUS).mkdir()
        destination.rename(workspace / _PREVIOUS / name)
    scratch.rename(destination)


def remove_abandoned(parent: Path) -> None:
    for workspace in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is gone, or on a file system that has no locks.
            if not workspace.is_symlink() and workspace.stat().st_uid == os.geteuid():
                with (workspace / _LOCK).open("ab") as lock:
                    if lock_descriptor(lock.fileno(), blocking=False):
                        _remove(workspace, lock)


def _new_workspace(parent: Path) -> tuple[Path, BinaryIO]:
    """Until it is locked, a new folder looks abandoned, and another process may remove it."""
    while True:
        workspace = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        try:
            lock = (workspace / _LOCK).open("ab")
        except FileNotFoundError:
            continue
        with suppress(OSError):  # Where there are no locks, nothing counts as abandoned.
            lock_descriptor(lock.fileno())
        if (workspace / _LOCK).exists():
            return workspace, lock
        lock.close()


def _remove(workspace: Path, lock: BinaryIO) -> None:
    with lock:
        if (workspace / _NEW).exists():  # It never took the place of what was moved aside.
            for previous in (workspace / _PREVIOUS).glob("*"):
                _put_back(previous, workspace)
        shutil.rmtree(workspace, ignore_errors=True)
    with suppress(OSError):
        workspace.rmdir()  # On NFS, the lock file stays until it is closed.


def _put_back(previous: Path, workspace: Path) -> None:
    destination = workspace.with_name(previous.name)
    try:
        previous.rename(destination)
    except OSError:
        kept = previous.rename(workspace.with_name(f"previous-export-{workspace.name.removeprefix(_PREFIX)}"))
        logging.getLogger("paddle_infer").warning(
            "An unfinished export had moved %s aside, and it cannot be put back. It is now %s.", destination, kept
        )
