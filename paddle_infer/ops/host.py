"""Host memory that NumPy and Paddle share without copies."""

import contextlib
import ctypes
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
_MADV_COLLAPSE = 25  # Moves small pages into a huge one, since Linux 6.1.


def float_type(name: str) -> np.dtype:
    """NumPy learns of bfloat16 from ml_dtypes, whose import takes half a second that an export need not pay."""
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


class LazyMemory:
    """An aligned array of zeros that takes up memory only where it is written. It starts in small pages."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else 64
        self._mapping = None
        if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            memory = np.zeros(size + alignment, np.uint8)
        else:
            try:
                self._mapping = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise OutOfMemoryError(
                    f"Cannot map {size} bytes for the weights or the cache ({error.strerror}). Load smaller weights, "
                    "lower cache_bytes, or raise the limit of `ulimit -v`."
                ) from None
            self._advise(mmap.MADV_NOHUGEPAGE, 0, size + alignment)
            memory = np.frombuffer(self._mapping, np.uint8)
        self._origin = -memory.ctypes.data % alignment
        self.array: Array = memory[self._origin : self._origin + size].view(dtype).reshape(shape)

    def use_huge_pages(self, start: int, stop: int, used: int = 0) -> None:
        """Applies to the pages that lie wholly between these bytes of the array, so that no memory is wasted.

        An earlier call covered the bytes from `start` to `used`, which may have been written since.
        """
        first = max(start + -start % _HUGE_PAGE, used - used % _HUGE_PAGE)
        size = stop - stop % _HUGE_PAGE - first
        if self._mapping is not None and size > 0:
            self._advise(mmap.MADV_HUGEPAGE, self._origin + first, size)
            if first < used:
                self._advise(_MADV_COLLAPSE, self._origin + first, _HUGE_PAGE)

    def _advise(self, advice: int, start: int, size: int) -> None:
        assert self._mapping is not None
        with contextlib.suppress(OSError):  # An older kernel, or no huge page to be had.
            self._mapping.madvise(advice, start, size)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An aligned array that takes up memory only where it is written, in huge pages if there are any."""
    memory = LazyMemory(shape, dtype)
    memory.use_huge_pages(0, memory.array.nbytes)
    return memory.array


def release_pages(array: Array) -> None:
    """Gives back the pages that lie wholly within a contiguous array, which must not be read again."""
    start, stop = array.ctypes.data, array.ctypes.data + array.nbytes
    start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
    if start < stop:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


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


class ReusedTensor:
    """A CPU tensor for one input of every step. Filling a tensor costs far less than making one."""

    def __init__(self) -> None:
        self._values: Array | None = None

    def holding(self, array: Array) -> paddle.Tensor:
        """The arrays must all have one type. The tensor owns its memory, which the next call may overwrite."""
        if self._values is not None and self._values.shape == array.shape:
            self._values[...] = array
        else:
            self._tensor = as_tensor(array, share=False)
            self._values = as_array(self._tensor)
        return self._tensor
