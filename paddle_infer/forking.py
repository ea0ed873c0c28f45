"""Keeps a fork from copying work that another thread has half done."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable

_locks: weakref.WeakValueDictionary[int, "threading.RLock"] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_locks_lock = threading.RLock()
_forking = threading.local()
# Every fork calls these once it holds the locks, when no new work can start.
last_before_fork: list[Callable[[], None]] = []


def fork_safe_lock() -> "threading.RLock":
    """A lock for which every fork waits, so that the child gets it free, and what it guards whole.

    A fork takes the newest first. A thread that holds one may therefore only go on to take older ones.
    """
    with _locks_lock:
        lock = _locks[next(_numbers)] = threading.RLock()
    return lock


def _acquire_all() -> None:
    _forking.held = []
    _acquire(_locks_lock)
    for lock in reversed(list(_locks.values())):
        _acquire(lock)
    for function in last_before_fork:
        function()


def _acquire(lock: "threading.RLock") -> None:
    lock.acquire()
    _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
