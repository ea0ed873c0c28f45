"""Turns the names of a backend and a device into a backend."""

import functools
import logging

from paddle_infer.config import BACKENDS
from paddle_infer.errors import RequestError
from paddle_infer.ops import gpu
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.cpu import CpuBackend
from paddle_infer.ops.cuda import CudaBackend
from paddle_infer.ops.host import CPU
from paddle_infer.ops.library import MissingCudaError, MissingLibraryError
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.validation import check_choice


def select_place(backend: str, device: str) -> gpu.Place:
    """Refuses a device that is not there, or that the backend cannot run on."""
    check_choice("backend", backend, BACKENDS)
    wants_gpu = gpu.check_device(device).startswith("gpu")
    place = gpu.find_gpu(device, f"The device '{device}'", "use the device 'cpu'") if wants_gpu else None
    if (backend == "cpu" and wants_gpu) or (backend == "cuda" and device == "cpu"):
        raise RequestError(f"The backend '{backend}' cannot run on the device '{device}'. Leave one of them at 'auto'.")
    if place is not None:
        return place
    if backend == "cuda":
        return gpu.find_gpu(device, "The backend 'cuda'", "use the backend 'cpu' or 'portable'")
    return CPU if "cpu" in (backend, device) else gpu.default_place()


def select_backend(name: str, device: str = "auto") -> Backend:
    place = select_place(name, device)
    on_gpu = gpu.is_gpu(place)
    if on_gpu:
        gpu.require_exact_products()
    if name == "portable":
        return PortableBackend(place)
    try:
        return CudaBackend(place) if on_gpu else CpuBackend()
    except (MissingLibraryError, MissingCudaError) as error:
        if name != "auto":
            raise
        _warn_once(f"paddle-infer is running on stock Paddle ops, which are several times slower. {error}")
        return PortableBackend(place)


def select_native_backend(name: str, device: str) -> Backend:
    """For a program of native ops, which cannot fall back on stock ones. Left to choose, it falls back on the CPU."""
    if not gpu.is_gpu(select_place(name, device)):
        return CpuBackend()
    try:
        return select_backend("cuda", device)
    except MissingCudaError as error:
        if (name, device) != ("auto", "auto"):
            raise
        _warn_once(f"paddle-infer is running this export on the CPU. {error}")
        return CpuBackend()


@functools.cache
def _warn_once(message: str) -> None:
    logging.getLogger("paddle_infer").warning(message)
