"""The paged KV cache's storage. Which sequence holds which block is the engine's business."""

import math

import numpy as np

from paddle_infer.card import CacheSpec
from paddle_infer.ops.gpu import device_zeros, on_device, view_at
from paddle_infer.ops.host import CPU, LazyMemory, as_tensor
from paddle_infer.ops.paddle_internals import Place


def block_bytes(spec: CacheSpec) -> int:
    return spec.layers * math.prod(spec.block_shape) * np.dtype(spec.dtype).itemsize


class KVCache:
    """On the CPU, blocks take up memory only once they are written."""

    def __init__(self, spec: CacheSpec, blocks: int, place: Place) -> None:
        shape = (spec.layers, blocks, *spec.block_shape)
        self._place, self._layers = place, spec.layers
        if place is CPU:
            self._memory, self._blocks_in_use = LazyMemory(shape, spec.dtype), 0
            self._storage = self._memory.array
            self.tensor = as_tensor(self._storage)
        else:
            self.tensor = device_zeros(shape, spec.dtype, place, "the cache", "Lower cache_bytes")

    def reach(self, blocks: int) -> None:
        """Tells a cache on the CPU that its first `blocks` are in use, so that huge pages can hold them.

        Attention reads those faster. If all of the cache had them, each layer would take up to 4 MB that holds nothing.
        """
        if blocks <= self._blocks_in_use:
            return
        layer_bytes, size = self._storage[0].nbytes, self._storage[0, 0].nbytes
        for start in range(0, self._storage.nbytes, layer_bytes):
            self._memory.use_huge_pages(start, start + blocks * size, start + self._blocks_in_use * size)
        self._blocks_in_use = blocks

    def copy_block(self, source: int, target: int) -> None:
        if self._place is CPU:
            # Layer by layer: for slices that interleave, NumPy would go through a temporary copy.
            for layer in range(self._layers):
                self._storage[layer, target] = self._storage[layer, source]
            return
        # Queued copies of bytes. Paddle's indexing may do arithmetic, and a float16 cache may hold bfloat16's bits.
        with on_device(self._place):
            for layer in range(self._layers):
                view_at(self.tensor, layer, target).copy_(view_at(self.tensor, layer, source), False)
