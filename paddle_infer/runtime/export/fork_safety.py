"""Lets a forked child use, and drop, the predictors of its parent."""

import ctypes
import os
import weakref

from paddle import inference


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


os.register_at_fork(after_in_child=_inherit_predictors)
