"""Small float32 tensors that stock ops use as they are."""

import math
from collections.abc import Mapping

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.checkpoint.remap import Slot
from paddle_infer.layers.fused import FusedLayer
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.elementwise import in_float64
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


class LayerNorm(Constants):
    """For the norms that no product follows directly, and that so have nothing to be fused into."""

    def __init__(self, backend: Backend, width: int, epsilon: float) -> None:
        super().__init__(backend, {"weight": (width,), "bias": (width,)})
        self._width, self._epsilon = width, epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        return paddle.nn.functional.layer_norm(hidden, [self._width], self.weight, self.bias, self._epsilon)


class RMSNorm(Constants):
    def __init__(self, backend: Backend, width: int, epsilon: float) -> None:
        super().__init__(backend, {"weight": (width,)})
        self._epsilon = epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        mean_square = (hidden * hidden).mean(-1, keepdim=True)
        return hidden * in_float64(paddle.rsqrt, mean_square + self._epsilon) * self.weight
