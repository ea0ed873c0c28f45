"""The two copies that a step makes between the host and a GPU."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops.host import as_tensor

_ALIGNMENT = 4  # In words: kernels read up to 16 bytes at a time.


def upload(arrays: Sequence[Array], place: paddle.base.core.Place) -> list[Tensor]:
    """Sends int32 and float32 arrays, none of them empty, in one copy. The tensors are views of it."""
    *starts, size = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
    words = np.zeros(size, np.int32)
    for start, array in zip(starts, arrays, strict=True):
        words[start : start + array.size] = array.reshape(-1).view(np.int32)
    integers = as_tensor(words, place, share=False)
    floats = paddle._C_ops.view_dtype(integers, paddle.float32)
    tensors = []
    for start, array in zip(starts, arrays, strict=True):
        part = (floats if array.dtype == np.float32 else integers)._slice(start, start + array.size)
        tensors.append(part if array.ndim == 1 else paddle._C_ops.view_shape(part, array.shape))
    return tensors


def download(tensor: Tensor) -> Array:
    """Waits for the device."""
    array: Array = tensor.numpy()
    return array
