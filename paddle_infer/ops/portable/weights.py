"""Weights as plain tensors, one for each layer."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops.backend import UnfitWeightsError, Weights
from paddle_infer.ops.host import as_tensor, float_type
from paddle_infer.ops.paddle_internals import Place
from paddle_infer.ops.portable.quantization import GROUP, quantize_int4, quantize_int8
from paddle_infer.quantization import QUANTIZED_FORMATS
from paddle_infer.specs import WeightFormat

_LARGEST = {"float32": 3.38e38, "bfloat16": 3.38e38, "float16": 65504, "int8": 3.38e38, "int4": 65504}


def _buffer_name(name: str, layer: int) -> str:
    return f"{name.replace('.', '_')}_{layer}"


class PlainWeights(Weights):
    """16-bit weights are rounded but held as float32, since Paddle's CPU build cannot multiply them.

    Quantised weights stay small, and are widened each time they are used.
    """

    def __init__(self, weight_format: WeightFormat, layers: int, place: Place) -> None:
        super().__init__(weight_format, layers)
        self._place = place
        self._inputs: dict[str, int] = {}

    def store_matrix(
        self, name: str, layer: int, values: Array, gated: bool = False, input_scales: Array | None = None
    ) -> None:
        values = values.astype(np.float32, copy=False) if input_scales is None else values * input_scales
        if not -_LARGEST[self.weight_format] <= values.min() <= values.max() <= _LARGEST[self.weight_format]:
            raise UnfitWeightsError
        self._inputs[name] = values.shape[1]
        if self.weight_format not in QUANTIZED_FORMATS:
            rounded = values.astype(float_type(self.weight_format), copy=False)
            self.store_vector(name, layer, rounded.astype(np.float32, copy=False))
            return
        if self.weight_format == "int8":
            levels, scales = quantize_int8(values)
        else:
            levels, scales = quantize_int4(values)
            nibbles = (levels + 8).astype(np.uint8)
            levels = nibbles[..., : GROUP // 2] | nibbles[..., GROUP // 2 :] << 4
        self.store_vector(name, layer, levels)
        self.store_vector(f"{name}.scales", layer, scales[..., None])

    def store_vector(self, name: str, layer: int, values: Array) -> None:
        self.register_buffer(_buffer_name(name, layer), as_tensor(np.array(values, order="C"), self._place))

    def vector(self, name: str, layer: int = 0) -> Tensor | None:
        # As an attribute, a buffer becomes a parameter of the program that is being traced.
        return getattr(self, _buffer_name(name, layer), None)

    def matrix(self, name: str, layer: int = 0, rows: Tensor | None = None) -> Tensor:
        """The matrix as float32 [outputs, inputs], or just these rows of it."""
        values, scales = self.vector(name, layer), self.vector(f"{name}.scales", layer)
        assert values is not None
        if rows is not None:
            values = paddle.gather(values, rows)
        if scales is None:
            return values
        scales = scales.astype("float32")
        if rows is not None:
            scales = paddle.gather(scales, rows)
        levels = values.astype("float32")
        if self.weight_format == "int8":
            return levels * scales
        high = paddle.floor(levels / 16)
        widened = ((paddle.concat([levels - 16 * high, high], axis=-1) - 8) * scales).flatten(1)
        return widened[:, : self._inputs[name]] if self._inputs[name] % GROUP else widened
