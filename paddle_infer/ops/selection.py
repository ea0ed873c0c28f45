"""Turns the names of a backend and a device into a backend."""

import functools
import logging
from pathlib import Path

from paddle_infer.errors import BackendError, RequestError
from paddle_infer.ops import gpu
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.host import CPU
from paddle_infer.ops.library import MissingCudaError, MissingLibraryError
from paddle_infer.ops.native.backend import CpuBackend
from paddle_infer.ops.native.cuda import CudaBackend
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.options import check_device
from paddle_infer.specs import BACKENDS
from paddle_infer.validation import check_choice


def select_place(backend: str, device: str) -> gpu.Place:
    """Refuses a device that is not there, or that the backend cannot run on."""
    check_choice("backend", backend, BACKENDS)
    wants_gpu = (device := check_device(device)).startswith("gpu")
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
    if name == "portable":
        return PortableBackend(place)
    try:
        return CudaBackend(place) if gpu.is_gpu(place) else CpuBackend()
    except (MissingLibraryError, MissingCudaError) as error:
        if name != "auto":
            raise
        _warn_once(f"paddle-infer is running on stock Paddle ops, which are several times slower. {error}")
        return PortableBackend(place)


def select_for_export(folder: Path, exported_with: str, name: str, device: str) -> Backend:
    """A program's ops are fixed. Those of a `cpu` export run on a GPU too, but a `cuda` one's weights only there."""
    if name not in ("auto", exported_with) and (exported_with, name) != ("cpu", "cuda"):
        raise RequestError(
            f"{folder} was exported with backend '{exported_with}', so it cannot run with '{name}'. "
            "Leave backend at 'auto', or export the checkpoint again."
        )
    if exported_with == "portable":
        return select_backend("portable", device)
    if exported_with == "cuda":
        asker = f"{folder} was exported with backend 'cuda', so it"
        remedy = "export the checkpoint again with the backend 'cpu', whose exports run on both"
        if device == "cpu":
            raise RequestError(f"{asker} cannot run on the device 'cpu'. Use a GPU, or {remedy}.")
        gpu.find_gpu(check_device(device), asker, remedy)
        name = "cuda"
    try:
        return _native_backend(name, device)
    except (MissingLibraryError, MissingCudaError) as error:
        raise BackendError(
            f"{folder} needs the native ops; an export with the backend 'portable' would not. {error}"
        ) from None


def _native_backend(name: str, device: str) -> Backend:
    """It cannot fall back on stock ops. Left to choose, it falls back on the CPU."""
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
