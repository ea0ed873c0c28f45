"""Runs a model in this process. Loaded and exported models differ only in the abstract methods."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise, repeat

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array, Run, Step, pack_step, pack_tables
from paddle_infer.card import ModelCard, PatchCard
from paddle_infer.layers.cache import KVCache, block_bytes
from paddle_infer.ops import gpu, transfers
from paddle_infer.ops.backend import Backend, computing_on
from paddle_infer.ops.host import CPU, ReusedTensor, as_array
from paddle_infer.ops.readout.device import DeviceReadout
from paddle_infer.ops.readout.host import answer_on_host, draw_edited
from paddle_infer.query import Answers, Query
from paddle_infer.runtime.packing import (
    pack_images,
    pack_pooled_rows,
    pack_rotary_positions,
    pack_spans,
    pack_token_types,
)
from paddle_infer.runtime.patches import TowerPass, pack_patches


class Runner(ABC):
    ranks = 1
    exported = False
    _shares_inputs = True  # On the CPU, the tensors use the arrays' memory.

    def __init__(self, card: ModelCard, backend: Backend, threads: int, inputs: Iterable[str]) -> None:
        """`inputs` names what the model's step declares. It is fed those, and no others."""
        self.card = card
        self.backend = backend
        self.threads = threads
        self.block_bytes = block_bytes(card.cache)
        self._array_names = [name for name in inputs if name != "cache"]
        reused = (*Step._fields, "cross_block_tables", "cross_lengths", "rotary_positions", "draws")
        self._reused = {name: ReusedTensor() for name in reused if backend.place is CPU}
        # Decoding sees the same images step after step, so they are packed and uploaded only when they change.
        self._packed_images: tuple[list[Array], Array] | None = None
        self._uploaded_images: tuple[Array, Tensor] | None = None

    def new_cache(self, blocks: int) -> KVCache:
        return KVCache(self.card.cache, blocks, self.backend.place)

    def answer(self, runs: Sequence[Run], cache: KVCache, query: Query) -> Answers:
        """Runs a step. The query's rows are the runs' wanted tokens, in order."""
        if self.backend.name == "cpu" and query.draws and not (query.scorings or query.whole_rows):
            return self._draw_in_place(query, self.run_packed(self.pack(runs), cache)[0])
        if not self.backend.reads_on_device:
            return answer_on_host(query, self.run(runs, cache), self.backend.sample)
        readout = DeviceReadout(query, self.card.output_width)
        logits, words = self.run_packed(self.pack(runs), cache, readout.words)
        with gpu.on_device(self.backend.place):
            return readout.answers(logits, words)

    def run(self, runs: Sequence[Run], cache: KVCache) -> Array:
        """Returns float32 logits for the runs' wanted tokens, in order. The next step may overwrite them."""
        logits = self.run_packed(self.pack(runs), cache)[0]
        return as_array(logits) if self.backend.place is CPU else transfers.download(logits)

    def pack(self, runs: Sequence[Run]) -> dict[str, Array]:
        """The step's inputs by name, except for the cache."""
        arrays, vision = pack_step(runs, self.card.embedding_width)._asdict(), self.card.vision
        if vision and vision.cross_attention:
            images, arrays["memory_spans"] = pack_spans(runs)
            arrays["memory"] = self._pack_images(images, vision.feature_width)
        if self.card.encoder:
            arrays["cross_block_tables"] = pack_tables([run.cross_blocks for run in runs])
            arrays["cross_lengths"] = np.array([run.cross_length for run in runs], np.int32)
        if self.card.bidirectional:
            pooling = self.card.embedding.pooling if self.card.embedding else ("cls",)
            arrays["wanted_rows"], arrays["wanted_texts"] = pack_pooled_rows(runs, arrays["offsets"], pooling)
        if "token_types" in self._array_names:
            arrays["token_types"] = pack_token_types(runs)
        if self.card.rotary_axes:
            arrays["rotary_positions"] = pack_rotary_positions(runs, self.card.rotary_axes)
        return {name: arrays[name] for name in self._array_names}

    def run_packed(self, packed: Mapping[str, Array], cache: KVCache, *extras: Array) -> tuple[Tensor, ...]:
        """Returns the logits, on the backend's device, and then the `extras`, which go there with the step."""
        inputs, uploaded = self._feed(packed, cache, *extras)
        return self._forward(inputs), *uploaded

    def encode(self, runs: Sequence[Run], cache: KVCache) -> None:
        """Runs an encoder-decoder's encoder, and leaves in each run's blocks what the decoder attends to.

        Each run is one whole prompt. Only its tokens, its blocks and its `embeds` count.
        """
        step = pack_step([run._replace(past_length=0, logit_rows=0) for run in runs], self.card.embedding_width)
        every_row = np.arange(len(step.token_ids), dtype=np.int32)
        step = step._replace(prefix_lengths=np.diff(step.offsets), wanted_rows=every_row)
        self._encode_prompts(self._feed(step._asdict(), cache)[0])

    def _feed(
        self, packed: Mapping[str, Array], cache: KVCache, *extras: Array
    ) -> tuple[dict[str, Tensor], Sequence[Tensor]]:
        """Readies the backend for a program. Returns its inputs, and the `extras` as tensors."""
        inputs = {"cache": cache.tensor}
        if self.backend.place is CPU:
            cache.reach(int(packed["block_tables"].max()) + 1)
        if self.backend.reads_on_device:
            memory = packed.get("memory")
            if self._uploaded_images and self._uploaded_images[0] is memory:
                inputs["memory"] = self._uploaded_images[1]
                packed = {name: array for name, array in packed.items() if name != "memory"}
            tensors = transfers.upload([*packed.values(), *extras], self.backend.place)
        else:
            memory, tensors = None, [*map(self._as_step_input, packed, packed.values()), *self._as_inputs(*extras)]
        inputs.update(zip(packed, tensors, strict=False))
        if memory is not None:
            self._uploaded_images = memory, inputs["memory"]
        self.backend.use_threads(self.threads)
        return inputs, tensors[len(packed) :]

    def encode_tile(self, pixels: Array) -> tuple[Array, Array]:
        """Takes float32 [3, size, size]. Returns its features, and the mean of the tower's tokens."""
        self.backend.use_threads(self.threads)
        features, mean = self._encode_tile(*self._as_inputs(pixels))
        return transfers.download(features), transfers.download(mean)

    def embed_patches(self, images: Sequence[Array]) -> TowerPass:
        """Starts images on their way through a tower of patches. Each is float32 [rows, columns, values of a patch]."""
        embedded, layout, windows, feature_rows = pack_patches(images, self._tower)
        # A program must be fed every input, so those that a stage does not read have one row.
        unread = {name: array[:1].copy() for name, array in embedded.items()}
        unread["hidden"] = np.zeros((1, self._tower.width), np.float32)
        state = TowerPass(self._as_named_inputs(layout | unread), self._as_named_inputs(windows), feature_rows)
        self.backend.use_threads(self.threads)
        state.inputs["hidden"] = self._run_stage(0, state.inputs | self._as_named_inputs(embedded))
        return state

    def run_tower(self, state: TowerPass, first: int, stop: int) -> None:
        """Runs the layers from `first`, which must be the next one, to before `stop`."""
        if not state.layers_done == first <= stop <= self._tower.layers:
            raise ValueError(f"Layers {first} to {stop} cannot follow {state.layers_done} of {self._tower.layers}.")
        self.backend.use_threads(self.threads)
        for layer in range(first, stop):
            inputs = state.inputs if layer in self._tower.full_layers else state.inputs | state.windows
            state.inputs["hidden"] = self._run_stage(1 + layer, inputs)
            state.layers_done += 1

    def project(self, state: TowerPass) -> list[tuple[Array, Array]]:
        """After the last layer: each image's features, in raster order, and the mean of the tower's tokens."""
        layers, merged = self._tower.layers, self._tower.merge**2
        if state.layers_done != layers:
            raise ValueError(f"The projector cannot follow {state.layers_done} of {layers} layers.")
        self.backend.use_threads(self.threads)
        tokens = self._run_stage(layers + 1, state.inputs)
        features = transfers.download(self._run_stage(layers + 2, state.inputs | {"hidden": tokens}))
        spans = pairwise(accumulate((merged * len(rows) for rows in state.feature_rows), initial=0))
        with computing_on(self.backend):
            means = [transfers.download(tokens[start:stop].mean(0)) for start, stop in spans]
        return [(features[rows], mean) for rows, mean in zip(state.feature_rows, means, strict=True)]

    @property
    def _tower(self) -> PatchCard:
        assert self.card.patches
        return self.card.patches

    def free_gpu_bytes(self) -> int:
        return gpu.free_bytes(self.backend.place)

    def close(self) -> None:  # noqa: B027
        """Ends any other processes. Memory in this one is freed when the runner is dropped."""

    def check_alive(self) -> None:  # noqa: B027
        """Raises RankError if the model has lost a process. This one has none to lose."""

    def _draw_in_place(self, query: Query, logits: Tensor) -> Answers:
        """The usual step. Its logits go from op to op, and pay for passing through NumPy only if they need edits."""

        def draw() -> list[int]:
            draws = self._reused["draws"].holding(np.array(query.draws, np.float64))
            drawn: list[int] = self.backend.draw(logits, draws).numpy().tolist()
            return drawn

        return Answers(draw_edited(query, draw, lambda: as_array(logits)), {}, {})

    def _pack_images(self, images: list[Array], width: int) -> Array:
        if not self._packed_images or list(map(id, images)) != list(map(id, self._packed_images[0])):
            self._packed_images = images, pack_images(images, width)
        return self._packed_images[1]

    def _as_step_input(self, name: str, array: Array) -> Tensor:
        return self._reused[name].holding(array) if name in self._reused else self._as_inputs(array)[0]

    def _as_inputs(self, *arrays: Array) -> list[Tensor]:
        return [*map(transfers.to_device, arrays, repeat(self.backend.place), repeat(self._shares_inputs))]

    def _as_named_inputs(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        return dict(zip(arrays, self._as_inputs(*arrays.values()), strict=True))

    @abstractmethod
    def _forward(self, inputs: Mapping[str, Tensor]) -> Tensor: ...

    @abstractmethod
    def _encode_prompts(self, inputs: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def _encode_tile(self, pixels: Tensor) -> Sequence[Tensor]: ...

    @abstractmethod
    def _run_stage(self, stage: int, inputs: Mapping[str, Tensor]) -> Tensor:
        """One stage of a tower of patches. No later call overwrites its result."""
