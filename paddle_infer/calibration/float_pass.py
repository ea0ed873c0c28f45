"""Runs a decoder once in float32 on the portable ops, and shows each matrix with the inputs that it multiplies.

All samples make one step, and a matrix is read from the checkpoint only when its turn comes. So memory holds one
matrix and one layer's activations, whatever the family.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array, Run, Step, blocks_for, pack_step
from paddle_infer.calibration.threads import Threads
from paddle_infer.checkpoint.contents import Checkpoint
from paddle_infer.checkpoint.remap import Remapped, Rule, check_tensors, remap_layer
from paddle_infer.layers.cache import KVCache
from paddle_infer.layers.loading import load_layers, slots_by_target
from paddle_infer.models.loader import plan_model
from paddle_infer.ops.backend import TransformerOp, Weights, computing_on
from paddle_infer.ops.host import CPU, as_array, as_tensor
from paddle_infer.ops.portable.backend import PortableBackend
from paddle_infer.ops.portable.weights import PlainWeights
from paddle_infer.runtime.packing import pack_images, pack_rotary_positions, pack_spans
from paddle_infer.specs import AllReduce, TransformerSpec, WeightFormat

# Takes a matrix in float32, and its inputs.
Observer = Callable[[Remapped, Array], None]


class _UnreadWeights(PlainWeights):
    """Holds the vectors. For each matrix it holds a function, which takes the layer and what to apply it to."""

    def __init__(self, layers: int) -> None:
        super().__init__("float32", layers, CPU)
        self.multipliers: dict[str, Callable[[int, Array], Array]] = {}
        self.row_readers: dict[str, Callable[[int, Array], Array]] = {}

    def store_matrix(self, *arguments: object, **options: object) -> None:
        """Keeps nothing."""

    def product(self, x: Tensor, name: str, layer: int = 0) -> Tensor:
        return as_tensor(self.multipliers[name](layer, as_array(x)))

    def matrix(self, name: str, layer: int = 0, rows: Tensor | None = None) -> Tensor:
        assert rows is not None
        return as_tensor(self.row_readers[name](layer, as_array(rows)))


class _UnreadBackend(PortableBackend):
    def new_weights(self, weight_format: WeightFormat, layers: int = 1) -> Weights:
        return _UnreadWeights(layers)

    def transformer(
        self, spec: TransformerSpec, weights: Weights, all_reduce: AllReduce | None = None
    ) -> TransformerOp:
        """No step follows, so all layers take turns on one layer of the cache."""
        return super().transformer(replace(spec, first_cache_layer=0, keeps_cache=False), weights)


class FloatPass:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """Checks the tensors' names and shapes, and reads the vectors."""
        self._backend = _UnreadBackend()
        self.plan = plan = plan_model(checkpoint, self._backend, "float32")
        self.slots = slots_by_target(plan.layers)
        check_tensors(plan.checkpoint.tensors, plan.rules, self.slots, plan.ignored)
        vectors = [rule for rule in plan.rules if self.slots[rule.target].inputs is None]
        load_layers(plan.layers, plan.checkpoint.tensors, vectors, ignored=".*")

    def run(self, samples: Sequence[list[int]], observe: Observer, threads: Threads) -> Array:
        """Returns every token's row after the last layer."""
        self._connect(observe, threads)
        decoder, vision = self.plan.decoder, self.plan.blueprint.vision
        blocks = blocks_for(max(map(len, samples)))
        runs = [Run(each, 0, range(n * blocks, (n + 1) * blocks), len(each)) for n, each in enumerate(samples)]
        step = Step(*map(as_tensor, pack_step(runs, decoder.spec.embedding_width)))
        cache = KVCache(replace(decoder.cache_spec(), layers=1), len(runs) * blocks, CPU)
        memory = spans = None
        if vision and vision.card.cross_attention:
            memory, spans = as_tensor(pack_images([], vision.card.feature_width)), as_tensor(pack_spans(runs)[1])
        axes = decoder.spec.rotary_axes
        extras = {"rotary_positions": as_tensor(pack_rotary_positions(runs, axes))} if axes else {}
        self._backend.use_threads(1)  # Only attention would use more, and their number must change no bit.
        with computing_on(self._backend):
            return as_array(decoder.hidden_states(step, cache.tensor, memory, spans, **extras))

    def _connect(self, observe: Observer, threads: Threads) -> None:
        def multiply(rule: Rule, layer: int, inputs: Array) -> Array:
            matrix, stored = self._read(rule, layer)
            values = stored.astype(np.float32, copy=False)
            observe(replace(matrix, values=values), inputs)
            return threads.project(inputs, values)

        def read_rows(rule: Rule, layer: int, rows: Array) -> Array:
            return self._read(rule, layer)[1][rows].astype(np.float32)

        rules = {rule.target: rule for rule in self.plan.rules}
        for name, layer in self.plan.layers.items():
            assert isinstance(layer.weights, _UnreadWeights)
            for key, slot in layer.slots().items():
                if slot.inputs is not None and (rule := rules.get(f"{name}.{key}")):
                    layer.store(key, 0, np.empty((0, slot.inputs), np.float32), slot)  # A norm may wait for its matrix.
                    layer.weights.multipliers[key] = partial(multiply, rule)
                    layer.weights.row_readers[key] = partial(read_rows, rule)

    def _read(self, rule: Rule, layer: int) -> tuple[Remapped, Array]:
        """The matrix, and its floats. A quantised checkpoint is refused before it gets here."""
        matrix = remap_layer(self.plan.checkpoint.tensors, rule, self.slots[rule.target], layer)
        assert isinstance(matrix.values, np.ndarray)
        return matrix, matrix.values
