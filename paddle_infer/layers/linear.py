"""One matrix, to multiply by or to look rows up in."""

from paddle import Tensor

from paddle_infer.checkpoint.remap import Slot
from paddle_infer.config import LinearSpec, WeightFormat
from paddle_infer.layers.fused import FusedLayer, matrix_slots, norm_slots
from paddle_infer.ops.backend import Backend


class FusedLinear(FusedLayer):
    """A product with a norm before it, and a bias and an activation after it. Tied, it is an embedding too."""

    def __init__(self, spec: LinearSpec, backend: Backend, weight_format: WeightFormat) -> None:
        super().__init__(backend, weight_format)
        self.spec = spec

    def slots(self) -> dict[str, Slot]:
        spec = self.spec
        return matrix_slots("matrix", (spec.outputs,), spec.inputs, gated=spec.gated) | norm_slots("norm", spec.inputs)

    def bind(self) -> None:
        self._linear = self.backend.linear(self.spec, self.weights)
        self._embed = self.backend.embed(self.spec, self.weights)

    def forward(self, hidden: Tensor) -> Tensor:
        return self._linear(hidden)

    def look_up(self, ids: Tensor, overrides: Tensor | None = None) -> Tensor:
        """The matrix's row for each id. The id -1 - n takes row n of `overrides`."""
        return self._embed(ids, overrides)
