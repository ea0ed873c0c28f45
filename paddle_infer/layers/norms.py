"""The norms that no product follows directly, and that so have nothing to be fused into."""

import paddle
from paddle import Tensor

from paddle_infer.layers.constants import Constants
from paddle_infer.ops.backend import Backend
from paddle_infer.ops.elementwise import in_float64
from paddle_infer.specs import NormSpec


class LayerNorm(Constants):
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


def norm_layer(backend: Backend, width: int, spec: NormSpec) -> LayerNorm | RMSNorm:
    return (RMSNorm if spec.kind == "rms" else LayerNorm)(backend, width, spec.epsilon)
