"""Weights as plain tensors, one for each layer."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops.backend import UnfitWeightsError, Weights, order_name
from paddle_infer.ops.host import as_tensor, float_type
from paddle_infer.ops.paddle_internals import Place
from paddle_infer.ops.portable.quantization import quantize
from paddle_infer.quantization import CODINGS, GROUP, QuantizedMatrix, in_groups
from paddle_infer.specs import WeightFormat


def _largest(weight_format: WeightFormat) -> float:
    """The scales of groups are float16."""
    coding = CODINGS.get(weight_format)
    return 65504 if weight_format == "float16" or (coding and coding.grouped) else 3.38e38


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

    def _store_floats(
        self, name: str, layer: int, values: Array, gated: bool, input_scales: Array | None, weight_format: WeightFormat
    ) -> None:
        values = values.astype(np.float32, copy=False) if input_scales is None else values * input_scales
        if not -_largest(weight_format) <= values.min() <= values.max() <= _largest(weight_format):
            raise UnfitWeightsError
        if weight_format in CODINGS:
            self._store_levels(name, layer, quantize(values, weight_format), gated)
            return
        rounded = values.astype(float_type(weight_format), copy=False)
        self.store_vector(name, layer, rounded.astype(np.float32, copy=False))
        self.formats.setdefault(name, {})[layer] = weight_format

    def _store_levels(self, name: str, layer: int, matrix: QuantizedMatrix, gated: bool) -> None:
        levels = in_groups(matrix.levels) if matrix.coding.grouped else matrix.levels
        if matrix.bits == 4:
            nibbles = (levels + 8).astype(np.uint8)
            levels = nibbles[..., : GROUP // 2] | nibbles[..., GROUP // 2 :] << 4
        self.store_vector(name, layer, levels)
        self.store_vector(f"{name}.scales", layer, matrix.scales[..., None])
        if matrix.offsets is not None:
            self.store_vector(f"{name}.offsets", layer, matrix.offsets[..., None])
        self._inputs[name] = matrix.shape[1]
        self.formats.setdefault(name, {})[layer] = matrix.format

    def store_vector(self, name: str, layer: int, values: Array) -> None:
        self.register_buffer(_buffer_name(name, layer), as_tensor(np.array(values, order="C"), self._place))

    def vector(self, name: str, layer: int = 0) -> Tensor | None:
        # As an attribute, a buffer becomes a parameter of the program that is being traced.
        return getattr(self, _buffer_name(name, layer), None)

    def product(self, x: Tensor, name: str, layer: int = 0) -> Tensor:
        if (order := self.vector(order_name(name), layer)) is not None:
            x = paddle.gather(x, order, axis=1)
        return paddle.matmul(x, self.matrix(name, layer), transpose_y=True)

    def matrix(self, name: str, layer: int = 0, rows: Tensor | None = None) -> Tensor:
        """The matrix as float32 [outputs, inputs], or just these rows of it, with its columns as they are stored."""
        coding = CODINGS.get(self.formats[name][layer])

        def read(suffix: str, dtype_to_gather: str | None = None) -> Tensor:
            values = self.vector(name + suffix, layer)
            assert values is not None
            values = values.astype(dtype_to_gather) if dtype_to_gather else values
            return values if rows is None else paddle.gather(values, rows)

        if coding is None:
            return read("")
        levels = read("").astype("float32")
        if coding.bits == 4:
            high = paddle.floor(levels / 16)
            levels = paddle.concat([levels - 16 * high, high], axis=-1) - 8
        weights = levels * read(".scales", "float32")
        if not coding.grouped:
            return weights
        widened = (weights + read(".offsets", "float32") if coding.has_offsets else weights).flatten(1)
        return widened[:, : self._inputs[name]] if self._inputs[name] % GROUP else widened
