"""Paddle's devices. What asks a real GPU here has not run on one."""

import contextlib
import functools
import math
import operator
import os
from collections.abc import Iterator, Sequence

import paddle
from paddle import Tensor

from paddle_infer.errors import BackendError, OutOfMemoryError
from paddle_infer.forking import fork_safe_lock
from paddle_infer.ops import paddle_internals
from paddle_infer.ops.host import CPU
from paddle_infer.ops.paddle_internals import Place as Place

# Each lets a float32 matmul keep fewer bits. Releases differ in which of them they have.
_INEXACT_PRODUCT_FLAGS = ("FLAGS_cublas_allow_tf32", "FLAGS_enable_cublas_tensor_op_math")
_default_place_lock = fork_safe_lock()


def gpu_count() -> int:
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def default_place() -> Place:
    """The one that `paddle.set_device` chose, or else Paddle's own choice, which is a GPU if it has one."""
    with _default_place_lock:
        name = paddle.get_device()
        if name.startswith("gpu"):
            return gpu_place(int(name.partition(":")[2] or 0))
        return CPU if name == "cpu" else paddle_internals.default_place()


def gpu_place(index: int) -> Place:
    return paddle.CUDAPlace(index)


def is_gpu(place: Place) -> bool:
    return isinstance(place, paddle.CUDAPlace)


def gpu_of(tensor: Tensor) -> Place | None:
    return gpu_place(tensor.place.gpu_device_id()) if tensor.place.is_gpu_place() else None


def device_name(place: Place) -> str:
    if place is CPU:
        return "cpu"
    return f"gpu:{place.get_device_id()}" if is_gpu(place) else str(place)


def describe(place: Place) -> str:
    if not is_gpu(place):
        return device_name(place)
    card = paddle.device.cuda.get_device_properties(place.get_device_id())
    size = f"{card.total_memory / 2**30:.0f} GiB"
    return f"{device_name(place)}, {card.name}, {size}, compute capability {card.major}.{card.minor}"


def find_gpu(device: str, asker: str, remedy: str) -> Place:
    """The GPU that "gpu:N" names; for "gpu" or "auto", the default one. `asker` and `remedy` go into the error."""
    count, index = gpu_count(), device.partition(":")[2]
    if int(index or 0) < count:
        default = default_place()
        return default if not index and is_gpu(default) else gpu_place(int(index or 0))
    if count or paddle.is_compiled_with_cuda():
        raise BackendError(
            f"{asker} needs a GPU that is not there: Paddle sees {count}. Check the driver and CUDA_VISIBLE_DEVICES, "
            f"or {remedy}."
        )
    raise BackendError(
        f"{asker} needs a GPU, but this Paddle is built without GPU support. Install paddlepaddle-gpu and then "
        f"paddle-infer again, or {remedy}."
    )


def on_device(place: Place) -> contextlib.AbstractContextManager[None]:
    """Stock ops make their tensors on Paddle's default device, and run on its GPU, whatever their inputs'."""
    if is_gpu(place) and _first_process_on_a_gpu() != os.getpid():
        raise BackendError(
            "CUDA cannot run in a process that was forked after its parent used a GPU. "
            "Start it with multiprocessing's method 'spawn', and load the model there."
        )
    return _as_default(place) if gpu_count() else contextlib.nullcontext()


@functools.cache
def _first_process_on_a_gpu() -> int:
    return os.getpid()


@contextlib.contextmanager
def _as_default(place: Place) -> Iterator[None]:
    # The default belongs to the process, so threads take turns.
    with _default_place_lock, paddle_internals.default_place_guard(place):
        yield


@contextlib.contextmanager
def exact_products() -> Iterator[None]:
    """Turns off TF32 for the matmuls queued inside, and then restores the caller's settings.

    Paddle reads these settings as it queues each product. They belong to the process, so threads take turns.
    """
    with _default_place_lock:
        allowed_tf32 = paddle_internals.tf32_is_allowed()
        turned_on = [name for name in _INEXACT_PRODUCT_FLAGS if paddle_internals.flag_is_on(name)]
        try:
            paddle_internals.allow_tf32(False)
            paddle.set_flags(dict.fromkeys(turned_on, False))
            yield
        finally:
            paddle_internals.allow_tf32(allowed_tf32)
            paddle.set_flags(dict.fromkeys(turned_on, True))


def wait_for_stream(place: Place) -> None:
    """Waits for the GPU's current stream, which under a `stream_guard` is one that plain copies do not wait for."""
    if is_gpu(place):
        paddle.device.current_stream(place).synchronize()


def free_bytes(place: Place) -> int:
    """Includes what Paddle's allocator holds idle. `empty_cache` would open a context on every visible card."""
    cuda = paddle.device.cuda
    with on_device(place):
        paddle.zeros([1])  # An op makes this the thread's GPU, which is the one that the next call asks.
        return int(paddle_internals.gpu_memory_available() + cuda.memory_reserved(place) - cuda.memory_allocated(place))


def device_zeros(shape: Sequence[int], dtype: str, place: Place, purpose: str, remedy: str) -> Tensor:
    try:
        with on_device(place):
            zeros = paddle.zeros(shape, dtype)
    except MemoryError:
        raise OutOfMemoryError(f"{device_name(place)} has too little free memory for {purpose}. {remedy}.") from None
    wait_for_stream(place)  # Or the zeros could overwrite what a plain copy or another stream writes next.
    return zeros


def view_at(tensor: Tensor, *index: int) -> Tensor:
    """A view of a contiguous tensor at these leading indices, whose axes stay with a size of 1.

    Not `Tensor._slice`, which returns a copy if the tensor is not on the default device.
    """
    shape = list(tensor.shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offset = tensor.offset + tensor.element_size() * sum(map(operator.mul, index, strides))
    return paddle_internals.strided_view(tensor, [1] * len(index) + shape[len(index) :], strides, offset)
