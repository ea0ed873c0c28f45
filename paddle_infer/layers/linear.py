"""One matrix, to multiply by or to look rows up in."""

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.checkpoint.remap import Slot
from paddle_infer.layers.fused import FusedLayer, matrix_slots, norm_slots
from paddle_infer.ops.backend import Backend
from paddle_infer.quantization import QUANTIZED_FORMATS, QuantizedMatrix
from paddle_infer.specs import LinearSpec, WeightFormat


class FusedLinear(FusedLayer):
    """A product with a norm before it, and a bias and an activation after it. Tied, it is an embedding too."""

    def __init__(self, spec: LinearSpec, backend: Backend, weight_format: WeightFormat, row_scale: float = 1.0) -> None:
        """`row_scale` multiplies the rows that are looked up."""
        super().__init__(backend, weight_format)
        self.spec = spec
        self._row_scale = row_scale
        self._norm: dict[str, Array] = {}

    def slots(self) -> dict[str, Slot]:
        spec = self.spec
        return matrix_slots("matrix", (spec.outputs,), spec.inputs, gated=spec.gated) | norm_slots("norm", spec.inputs)

    def store(self, name: str, layer: int, values: Array | QuantizedMatrix, slot: Slot) -> None:
        if name.startswith("norm."):
            self._norm[name] = np.array(values, np.float32)
        elif name == "matrix.weight":
            self._store_matrix_and_norm(values)
        else:
            super().store(name, layer, values, slot)

    def _store_matrix_and_norm(self, matrix: Array | QuantizedMatrix) -> None:
        """Quantising moves the square root of the norm's gain into the matrix, which leaves the product as it is.

        A few huge gains would otherwise take up the range of their inputs' int8 group. For GPT-2's head this
        divides the KL from float32 by 17.
        """
        shift = None
        if self._norm and self.weights.weight_format in QUANTIZED_FORMATS and not isinstance(matrix, QuantizedMatrix):
            gain = np.abs(self._norm["norm.weight"])
            shift = np.sqrt(np.clip(gain / max(np.median(gain), np.float32(1e-6)), 1 / 64, 64))
        if shift is not None or self._row_scale != 1:
            factors = np.full(self.spec.inputs, self._row_scale, np.float32)
            self.weights.store_vector("row_factors", 0, factors if shift is None else factors / shift)
        for name, values in self._norm.items():
            self.weights.store_vector(name, 0, values if shift is None else values / shift)
        self.weights.store_matrix("matrix.weight", 0, matrix, self.spec.gated, shift)

    def bind(self) -> None:
        self._linear = self.backend.linear(self.spec, self.weights)
        self._embed = self.backend.embed(self.spec, self.weights)

    def forward(self, hidden: Tensor) -> Tensor:
        return self._linear(hidden)

    def look_up(self, ids: Tensor, overrides: Tensor | None = None) -> Tensor:
        """The matrix's row for each id. The id -1 - n takes row n of `overrides`."""
        return self._embed(ids, overrides)
