"""Lets a forked child use, and drop, the predictors of its parent."""

import ctypes
import os
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path

from paddle import inference

from paddle_infer.forking import last_before_fork

_LONGEST_WAIT = 2.0  # In seconds. Another library's threads may never rest.


class ForkSafePredictor:
    """A predictor has a thread that frees its tensors, and a fork does not copy it.

    Its destructor would crash the child by joining that thread. So the child never destroys what it inherits, and
    runs a clone, which shares the weights.
    """

    def __init__(self, predictor: "inference.Predictor") -> None:
        self._predictor, self._is_inherited = predictor, False
        _predictors.add(self)

    def get(self) -> "inference.Predictor":
        if self._is_inherited:
            self._predictor, self._is_inherited = self._predictor.clone(), False
        return self._predictor

    def inherit(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._predictor))
        self._is_inherited = True


_predictors: "weakref.WeakSet[ForkSafePredictor]" = weakref.WeakSet()


def _inherit_predictors() -> None:
    for predictor in _predictors:
        predictor.inherit()


def _has_running_native_thread() -> bool:
    in_python = {str(thread.native_id) for thread in threading.enumerate()} | {str(threading.get_native_id())}
    for task in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # It has ended.
            if task.name not in in_python and b"\nState:\tR" in (task / "status").read_bytes():
                return True
    return False


def _await_freeing() -> None:
    """The freeing thread outlasts a run, and takes a lock of Paddle's allocator that a child would find taken.

    Paddle has no call that waits for it.
    """
    deadline = time.monotonic() + _LONGEST_WAIT
    while _predictors and _has_running_native_thread() and time.monotonic() < deadline:
        time.sleep(0.001)


last_before_fork.append(_await_freeing)
os.register_at_fork(after_in_child=_inherit_predictors)
