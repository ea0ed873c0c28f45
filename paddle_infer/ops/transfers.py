"""Copies between the host and a GPU. They have not run on one.

Each is queued on the GPU's current stream, in order with the kernels. Paddle's blocking copies are not: they ignore
the stream of a `stream_guard`.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops import gpu, paddle_internals
from paddle_infer.ops.host import CPU, as_tensor

_ALIGNMENT = 4  # In words: kernels read up to 16 bytes at a time.


def upload(arrays: Sequence[Array], place: gpu.Place) -> list[Tensor]:
    """Sends int32 and float32 vectors and matrices, none empty, in one copy. The tensors are views of it."""
    *starts, size = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
    words = np.zeros(size, np.int32)
    for start, array in zip(starts, arrays, strict=True):
        words[start : start + array.size] = array.reshape(-1).view(np.int32)
    with gpu.on_device(place):
        integers = to_device(words, place)
        floats = paddle_internals.view_as(integers, paddle.float32)
        # Not `_slice`, which copies its result to Paddle's default device if that is another.
        return [
            paddle_internals.strided_view(
                floats if array.dtype == np.float32 else integers,
                array.shape,
                (*array.shape[1:], 1),
                start * words.itemsize,
            )
            for start, array in zip(starts, arrays, strict=True)
        ]


def to_device(array: Array, place: gpu.Place, share: bool = False) -> Tensor:
    """With `share`, a CPU tensor uses the array's memory."""
    return _to_gpu(as_tensor(array), place) if gpu.is_gpu(place) else as_tensor(array, place, share)


def download(tensor: Tensor) -> Array:
    """Returns a copy of the tensor, once the work queued before it is done."""
    # `numpy` alone would copy the tensor's whole allocation, and wait for the thread's current GPU, whichever it is.
    array: Array = _to_host(tensor).numpy()
    return array


def moved_to(tensor: Tensor, place: gpu.Place) -> Tensor:
    """Paddle moves the inputs of stock ops by itself, but not those of the native ones. A traced tensor is left."""
    if not paddle.in_dynamic_mode() or paddle_internals.is_on(tensor, place):
        return tensor
    on_host = _to_host(tensor)
    return _to_gpu(on_host, place) if gpu.is_gpu(place) else paddle_internals.blocking_copy(on_host, place)


def _to_gpu(on_host: Tensor, place: gpu.Place) -> Tensor:
    # CUDA is done with pageable memory when the call returns, so the source need not outlive the copy.
    with gpu.on_device(place):
        return _queued_copy(on_host, place)


def _to_host(tensor: Tensor) -> Tensor:
    place = gpu.gpu_of(tensor)
    if place is None:
        return tensor if tensor.place.is_cpu_place() else paddle_internals.blocking_copy(tensor, CPU)
    with gpu.on_device(place):  # Paddle refuses to copy from any GPU but its default one.
        on_host = _queued_copy(tensor, CPU)
        gpu.wait_for_stream(place)
    return on_host


def _queued_copy(source: Tensor, place: gpu.Place) -> Tensor:
    # Not Paddle's copy to a place, which would also queue a host callback that stalls the stream.
    target = paddle_internals.empty_tensor(source.shape, source.dtype, place)
    target.copy_(source.contiguous(), False)
    return target
