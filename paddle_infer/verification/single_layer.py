"""Runs one layer of a fused stack alone, on the very weights that the stack holds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS, Array, Run, Step, pack_step, pack_tables
from paddle_infer.layers.cache import KVCache
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.ops.backend import Backend, Weights, computing_on
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.native.weights import PackedWeights
from paddle_infer.ops.portable.weights import PlainWeights

_FROM_THE_SPEC = ("attention_scales", "windows", "rotary_frequencies", "long_rotary_frequencies", "rotary_axes")
_CROSS_LENGTH, _CROSS_BLOCKS = BLOCK_TOKENS + 3, 2


class _PlainLayer(PlainWeights):
    def __init__(self, stack: FusedMultiTransformer, whole: PlainWeights, layer: int) -> None:
        super().__init__(whole.weight_format, 1, stack.backend.place)
        self._whole, self._layer = whole, layer

    def vector(self, name: str, layer: int = 0) -> Tensor | None:
        return super().vector(name) if name in _FROM_THE_SPEC else self._whole.vector(name, self._layer)

    def matrix(self, name: str, layer: int = 0, rows: Tensor | None = None) -> Tensor:
        return self._whole.matrix(name, self._layer, rows)


def _weights_of(stack: FusedMultiTransformer, layer: int) -> Weights:
    whole = stack.weights
    if isinstance(whole, PlainWeights):
        return _PlainLayer(stack, whole, layer)
    own = stack.backend.new_weights(whole.weight_format)
    assert isinstance(whole, PackedWeights) and isinstance(own, PackedWeights)
    own.share_layer(whole, layer, [name for name in whole.tensors if name not in _FROM_THE_SPEC])
    return own


def run_layer(
    stack: FusedMultiTransformer, layer: int, inputs: Sequence[Array], steps: Sequence[Step[Array]]
) -> list[Array]:
    """Every row's output for each step. The steps share a new cache."""
    spec, backend, place = stack.spec, stack.backend, stack.backend.place
    alone = replace(spec.cut(layer, layer + 1), first_cache_layer=0)
    run = backend.transformer(alone, _weights_of(stack, layer))
    own_blocks = 1 + max(int(step.block_tables.max()) for step in steps)
    cache = KVCache(replace(stack.cache_spec(), layers=1), own_blocks + _CROSS_BLOCKS, place)
    cross_blocks = range(own_blocks, own_blocks + _CROSS_BLOCKS)
    if spec.cross_attention:  # It attends to noise, so that a fault in the encoder is not blamed on this layer too.
        noise = np.random.default_rng(0).normal(size=(_CROSS_LENGTH, 2 * spec.kv_heads * spec.head_size))
        prompt = _as_tensors(pack_step([Run([0] * _CROSS_LENGTH, 0, cross_blocks, 0)], spec.width), backend)
        with computing_on(backend):
            rows = as_tensor(noise.astype(np.float32), place)
            backend.write_cache(alone, stack.weights.weight_format, 0, rows, prompt, cache.tensor)
    outputs = []
    for hidden, step in zip(inputs, steps, strict=True):
        every_row = step._replace(wanted_rows=np.arange(len(hidden), dtype=np.int32))
        extras, sequences = {}, len(step.block_tables)
        if spec.cross_attention:
            extras["cross_block_tables"] = as_tensor(pack_tables([cross_blocks] * sequences), place)
            extras["cross_lengths"] = as_tensor(np.full(sequences, _CROSS_LENGTH, np.int32), place)
        if spec.kind.rotary and (axes := spec.kind.rotary.axes):  # Each axis has other positions.
            positions = step.positions[:, None] // np.arange(1, max(axes) + 2, dtype=np.int32)
            extras["rotary_positions"] = as_tensor(positions, place)
        with computing_on(backend):
            output = run(as_tensor(hidden, place), _as_tensors(every_row, backend), cache.tensor, **extras)
            outputs.append(output.numpy())
    return outputs


def _as_tensors(step: Step[Array], backend: Backend) -> Step[Tensor]:
    return Step(*[None if field is None else as_tensor(field, backend.place) for field in step])
