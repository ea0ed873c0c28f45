"""Runs a model in this process. Loaded and exported models differ only in `_forward` and `_encode`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import repeat

from paddle import Tensor

from paddle_infer.batch import Array, Run, Step, pack_images, pack_spans, pack_step
from paddle_infer.card import ModelCard
from paddle_infer.layers.cache import KVCache, block_bytes
from paddle_infer.ops import gpu, transfers
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.host import CPU, as_array
from paddle_infer.ops.readout.device import DeviceReadout
from paddle_infer.ops.readout.host import answer_on_host
from paddle_infer.query import Answers, Query

_STEP_ARRAYS = len(Step._fields)


class Runner(ABC):
    ranks = 1
    exported = False
    _shares_inputs = True  # On the CPU, the tensors use the arrays' memory.

    def __init__(self, card: ModelCard, backend: Backend, threads: int) -> None:
        self.card = card
        self.backend = backend
        self.threads = threads
        self.block_bytes = block_bytes(card.cache)
        # Decoding sees the same images step after step, so they are packed and uploaded only when they change.
        self._packed_images: tuple[list[Array], Array] | None = None
        self._uploaded_images: tuple[Array, Tensor] | None = None

    def new_cache(self, blocks: int) -> KVCache:
        return KVCache(self.card.cache, blocks, self.backend.place)

    def answer(self, runs: Sequence[Run], cache: KVCache, query: Query) -> Answers:
        """Runs a step. The query's rows are the runs' wanted tokens, in order."""
        if not self.backend.reads_on_device:
            return answer_on_host(query, self.run(runs, cache), self.backend.sample)
        readout = DeviceReadout(query, self.card.vocab_size)
        logits, words = self.run_packed(self.pack(runs), cache, readout.words)
        with gpu.on_device(self.backend.place):
            return readout.answers(logits, words)

    def run(self, runs: Sequence[Run], cache: KVCache) -> Array:
        """Returns float32 logits for the runs' wanted tokens, in order. The next step may overwrite them."""
        logits = self.run_packed(self.pack(runs), cache)[0]
        return as_array(logits) if self.backend.place is CPU else transfers.download(logits)

    def pack(self, runs: Sequence[Run]) -> Sequence[Array]:
        """The arrays of a Step and, for cross-attention, the images and each token's span of them."""
        step, vision = pack_step(runs, self.card.embedding_width), self.card.vision
        if not (vision and vision.cross_attention):
            return step
        images, spans = pack_spans(runs)
        return *step, self._pack_images(images, vision.feature_width), spans

    def run_packed(self, packed: Sequence[Array], cache: KVCache, *extras: Array) -> tuple[Tensor, ...]:
        """Returns the logits, on the backend's device, and then the `extras`, which go there with the step."""
        inputs = self._upload(packed, extras) if self.backend.reads_on_device else self._as_inputs(*packed, *extras)
        self.backend.use_threads(self.threads)
        logits = self._forward(Step(*inputs[:_STEP_ARRAYS]), cache.tensor, *inputs[_STEP_ARRAYS : len(packed)])
        return logits, *inputs[len(packed) :]

    def encode_tile(self, pixels: Array) -> tuple[Array, Array]:
        """Takes float32 [3, size, size]. Returns its features, and the mean of the tower's tokens."""
        self.backend.use_threads(self.threads)
        features, mean = self._encode(*self._as_inputs(pixels))
        return transfers.download(features), transfers.download(mean)

    def free_gpu_bytes(self) -> int:
        return gpu.free_bytes(self.backend.place)

    def check_alive(self) -> None:  # noqa: B027
        """Raises RankError if the model has lost a process. This one has none to lose."""

    def _pack_images(self, images: list[Array], width: int) -> Array:
        if not self._packed_images or list(map(id, images)) != list(map(id, self._packed_images[0])):
            self._packed_images = images, pack_images(images, width)
        return self._packed_images[1]

    def _upload(self, packed: Sequence[Array], extras: Sequence[Array]) -> list[Tensor]:
        arrays, place = [*packed, *extras], self.backend.place
        if len(packed) == _STEP_ARRAYS:
            return transfers.upload(arrays, place)
        images = arrays[_STEP_ARRAYS]
        if self._uploaded_images and self._uploaded_images[0] is images:
            del arrays[_STEP_ARRAYS]
            tensors = transfers.upload(arrays, place)
            tensors.insert(_STEP_ARRAYS, self._uploaded_images[1])
        else:
            tensors = transfers.upload(arrays, place)
            self._uploaded_images = images, tensors[_STEP_ARRAYS]
        return tensors

    def _as_inputs(self, *arrays: Array) -> list[Tensor]:
        return [*map(transfers.to_device, arrays, repeat(self.backend.place), repeat(self._shares_inputs))]

    @abstractmethod
    def _forward(self, step: Step[Tensor], cache: Tensor, *memory: Tensor) -> Tensor: ...

    @abstractmethod
    def _encode(self, pixels: Tensor) -> Sequence[Tensor]: ...
