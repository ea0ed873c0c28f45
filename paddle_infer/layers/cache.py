"""The paged KV cache's storage. Which sequence holds which block is the engine's business."""

import math

import numpy as np
import paddle

from paddle_infer.config import CacheSpec
from paddle_infer.ops.host import CPU, as_tensor, lazy_zeros


def block_bytes(spec: CacheSpec) -> int:
    return spec.layers * math.prod(spec.block_shape) * np.dtype(spec.dtype).itemsize


class KVCache:
    """On the CPU, blocks take up memory only once they are written."""

    def __init__(self, spec: CacheSpec, blocks: int, place: paddle.base.core.Place) -> None:
        shape = (spec.layers, blocks, *spec.block_shape)
        if place is CPU:
            self._storage = lazy_zeros(shape, spec.dtype)
            self.tensor = as_tensor(self._storage)
        else:
            self._storage = self.tensor = paddle.zeros(shape, spec.dtype)

    def copy_block(self, source: int, target: int) -> None:
        # Layer by layer: for slices that interleave, NumPy would go through a temporary copy.
        for layer in range(self._storage.shape[0]):
            self._storage[layer, target] = self._storage[layer, source]
