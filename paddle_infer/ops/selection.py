"""Turns a backend's name into a backend."""

import functools
import logging

from paddle_infer.config import BACKENDS
from paddle_infer.errors import BackendError
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.cpu import CpuBackend
from paddle_infer.ops.library import MissingLibraryError
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.validation import check_choice


def select_backend(name: str) -> Backend:
    check_choice("backend", name, BACKENDS)
    if name == "cuda":
        raise BackendError("There are no native CUDA ops yet. Use the backend 'portable' on a GPU, or 'cpu'.")
    if name == "portable":
        return PortableBackend()
    try:
        return CpuBackend()
    except MissingLibraryError as error:
        if name == "cpu":
            raise
        _warn_once(f"paddle-infer is running on stock Paddle ops, which are several times slower. {error}")
        return PortableBackend()


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("paddle_infer").warning(message)
