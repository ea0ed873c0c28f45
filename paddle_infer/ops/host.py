"""Host memory that NumPy and Paddle share without copies."""

import contextlib
import importlib
import math
import mmap
from types import SimpleNamespace

import numpy as np
import paddle
from numpy.typing import DTypeLike

from paddle_infer.batch import Array
from paddle_infer.errors import OutOfMemoryError
from paddle_infer.ops import paddle_internals
from paddle_infer.ops.paddle_internals import Place

CPU = paddle.CPUPlace()

_HUGE_PAGE = 2 << 20


def float_type(name: str) -> np.dtype:
    """NumPy learns of bfloat16 from ml_dtypes, whose import takes half a second that an export need not pay."""
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An aligned array that takes up memory only where it is written, in huge pages if there are any."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 64
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        memory = np.zeros(size + alignment, np.uint8)
    else:
        try:
            mapping = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise OutOfMemoryError(
                f"Cannot map {size} bytes for the weights or the cache ({error.strerror}). Load smaller weights, "
                "lower cache_bytes, or raise the limit of `ulimit -v`."
            ) from None
        with contextlib.suppress(OSError):  # A kernel without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size].view(dtype).reshape(shape)


def as_tensor(array: Array, place: Place = CPU, share: bool = True) -> paddle.Tensor:
    """With `share`, a CPU tensor uses the contiguous array's memory, and keeps it alive."""
    return paddle_internals.new_tensor(array, place, share and place is CPU)


def as_array(tensor: paddle.Tensor) -> Array:
    """On the CPU the array shares the tensor's memory, and can be written to."""
    if not tensor.place.is_cpu_place():
        return tensor.numpy()
    array = np.from_dlpack(tensor)
    if array.flags.writeable:
        return array
    # The first DLPack protocol, which Paddle 3.2 and NumPy 1 speak, makes every array read-only.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
