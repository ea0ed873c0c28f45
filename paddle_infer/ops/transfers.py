"""The two copies that a step makes between the host and a GPU."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops.host import CPU, as_tensor

_ALIGNMENT = 4  # In words: kernels read up to 16 bytes at a time.


def upload(arrays: Sequence[Array], place: paddle.base.core.Place) -> list[Tensor]:
    """Sends int32 and float32 vectors and matrices, none empty, in one copy. The tensors are views of it."""
    *starts, size = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
    words = np.zeros(size, np.int32)
    for start, array in zip(starts, arrays, strict=True):
        words[start : start + array.size] = array.reshape(-1).view(np.int32)
    # Paddle is done with the array when this returns, and its stream waits for the copy.
    integers = as_tensor(words, place, share=False)
    floats = paddle._C_ops.view_dtype(integers, paddle.float32)
    # Not `_slice`, which copies its result to Paddle's default device if that is another.
    return [
        paddle._C_ops.as_strided(
            floats if array.dtype == np.float32 else integers,
            array.shape,
            (*array.shape[1:], 1),
            start * words.itemsize,
        )
        for start, array in zip(starts, arrays, strict=True)
    ]


def download(tensor: Tensor) -> Array:
    """Waits for the device."""
    # `numpy` alone would copy the tensor's whole allocation, and wait for the thread's current GPU, whichever it is.
    array: Array = tensor._copy_to(CPU, True).numpy()
    return array
