"""What the engine sees of a model. Loaded and exported models differ only in `_forward` and `_encode`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from paddle import Tensor

from paddle_infer.batch import Array, Run, Step, pack_memory, pack_step
from paddle_infer.config import ModelCard
from paddle_infer.layers.cache import KVCache, block_bytes
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.host import as_array, as_tensor


class Runner(ABC):
    def __init__(self, card: ModelCard, backend: Backend, threads: int) -> None:
        self.card = card
        self.backend = backend
        self.threads = threads
        self.block_bytes = block_bytes(card.cache)

    def new_cache(self, blocks: int) -> KVCache:
        return KVCache(self.card.cache, blocks, self.backend.place)

    def run(self, runs: Sequence[Run], cache: KVCache) -> Array:
        """Returns float32 logits for the runs' wanted tokens, in order. The next step may overwrite them."""
        step = Step(*map(self._as_input, pack_step(runs, self.card.embedding_width)))
        vision = self.card.vision
        memory = pack_memory(runs, vision.feature_width) if vision and vision.cross_attention else ()
        self.backend.use_threads(self.threads)
        return as_array(self._forward(step, cache.tensor, *map(self._as_input, memory)))

    def encode_tile(self, pixels: Array) -> tuple[Array, Array]:
        """Takes float32 [3, size, size]. Returns its features, and the mean of the tower's tokens."""
        self.backend.use_threads(self.threads)
        features, mean = self._encode(self._as_input(pixels))
        return features.numpy(), mean.numpy()

    def _as_input(self, array: Array) -> Tensor:
        return as_tensor(array, self.backend.place)

    @abstractmethod
    def _forward(self, step: Step[Tensor], cache: Tensor, *memory: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode(self, pixels: Tensor) -> Sequence[Tensor]: ...
