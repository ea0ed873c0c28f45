"""Packed weights, and the arguments that they become in a call of a native op."""

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops import paddle_internals
from paddle_infer.ops.backend import UnfitWeightsError, Weights
from paddle_infer.ops.host import as_tensor, lazy_zeros
from paddle_infer.specs import WeightFormat

# These mirror custom_ops/core/layout.h; the ops refuse any other shape.
_TILE = 32
_TILE_BYTES = {"float32": 4096, "float16": 2048, "bfloat16": 2048, "int8": 1024, "int4": 576}
_INT8_SCALE_BYTES = 128

run_op = paddle_internals.run_custom_op


def as_options(**values: object) -> str:
    return " ".join(f"{key}={int(value) if isinstance(value, bool) else value}" for key, value in values.items())


class PackedWeights(Weights):
    """One tensor for each name, stacked over the layers: an op call costs time for each tensor passed."""

    def __init__(self, weight_format: WeightFormat, layers: int) -> None:
        super().__init__(weight_format, layers)
        self._arrays: dict[str, Array] = {}
        self.tensors: dict[str, Tensor] = {}
        self.storage_options: dict[str, object] = {"format": weight_format}

    def store_matrix(
        self, name: str, layer: int, values: Array, gated: bool = False, input_scales: Array | None = None
    ) -> None:
        halves = 2 if gated else 1
        outputs, inputs = values.shape[0] // halves, values.shape[1]
        scale_bytes = _INT8_SCALE_BYTES if self.weight_format == "int8" else 0
        shape = (halves * -(-outputs // _TILE), -(-inputs // _TILE) * _TILE_BYTES[self.weight_format] + scale_bytes)
        packed = as_tensor(self._stacked(name, shape, np.dtype(np.uint8))[layer : layer + 1])
        values = np.ascontiguousarray(values)
        # Paddle reads uint16 as bfloat16.
        source = as_tensor(values.view(np.uint16) if values.dtype.name == "bfloat16" else values)
        options = as_options(format=self.weight_format, outputs=outputs, inputs=inputs, gated=gated)
        scales = None if input_scales is None else as_tensor(input_scales)
        if not run_op("paddle_infer_pack", source, scales, packed, options)[0].item():
            raise UnfitWeightsError

    def store_vector(self, name: str, layer: int, values: Array) -> None:
        self._stacked(name, values.shape, values.dtype)[layer] = values

    def _stacked(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        if name not in self._arrays:
            self._arrays[name] = lazy_zeros((self.layers, *shape), dtype)
            self.add_tensor(name, self._arrays[name])
        return self._arrays[name]

    def add_tensor(self, name: str, values: Array) -> None:
        self.hold(name, as_tensor(values))

    def hold(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor
        self.register_buffer(name.replace(".", "_"), tensor)


def bind(weights: Weights, prefixes: tuple[str, ...] = ("",), **options: object) -> tuple[list[Tensor], str]:
    """The last two arguments of every op, with the tensors whose names have these prefixes."""
    assert isinstance(weights, PackedWeights)
    names = [name for name in weights.tensors if name.startswith(prefixes)]
    text = as_options(**weights.storage_options, **options, tensors=",".join(names))
    return [weights.tensors[name] for name in names], text
