"""Small float32 tensors that stock ops use as they are."""

import math
from collections.abc import Mapping

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.remap import Slot
from paddle_infer.layers.fused import FusedLayer
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.host import as_tensor
from paddle_infer.quantization import QuantizedMatrix


class Constants(FusedLayer):
    """Each becomes an attribute of its name, such as a class token or a gate."""

    def __init__(self, backend: Backend, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(backend, "float32")
        self._shapes = shapes

    def slots(self) -> dict[str, Slot]:
        return {name: Slot((math.prod(shape),)) for name, shape in self._shapes.items()}

    def store(self, name: str, layer: int, values: Array | QuantizedMatrix, slot: Slot) -> None:
        shaped = np.array(values, np.float32).reshape(self._shapes[name])
        self.register_buffer(name, as_tensor(shaped, self.backend.place))

    def bind(self) -> None:
        """There is no op to bind."""
