"""Norms, products and activations."""

from collections.abc import Callable

import paddle
from paddle import Tensor
from paddle.nn import functional

from paddle_infer.ops.portable.weights import PlainWeights
from paddle_infer.specs import Activation, NormSpec

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate=True),
    "quick_gelu": lambda x: x * functional.sigmoid(1.702 * x),
    "silu": functional.silu,
}


def normalize(x: Tensor, spec: NormSpec, weights: PlainWeights, name: str, layer: int = 0) -> Tensor:
    """Returns `x` as it is if there is no norm of that name."""
    weight, bias = weights.vector(f"{name}.weight", layer), weights.vector(f"{name}.bias", layer)
    if weight is None:
        return x
    if spec.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + spec.epsilon) * weight
    return x if bias is None else x + bias


def project(x: Tensor, weights: PlainWeights, name: str, layer: int = 0) -> Tensor:
    product = weights.product(x, f"{name}.weight", layer)
    bias = weights.vector(f"{name}.bias", layer)
    return product if bias is None else product + bias


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, values = paddle.split(x, 2, axis=-1)
    return _ACTIVATIONS[activation](gate) * values
