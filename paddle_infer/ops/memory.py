"""Returns freed memory to the system, which allocators otherwise keep for this process."""

import ctypes

import paddle

from paddle_infer.ops import gpu
from paddle_infer.ops.paddle_internals import Place


def release_idle_memory(place: Place) -> None:
    """The branch for a GPU has never run on one."""
    if gpu.is_gpu(place):
        paddle.device.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
        trim(0)
