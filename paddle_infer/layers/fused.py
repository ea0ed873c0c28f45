"""What the fused layers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import paddle

from paddle_infer.batch import Array
from paddle_infer.checkpoint.remap import Slot
from paddle_infer.ops.backend import Backend
from paddle_infer.quantization import QuantizedMatrix
from paddle_infer.specs import WeightFormat


class FusedLayer(paddle.nn.Layer, ABC):
    """A layer whose weights are stored slot by slot, and then bound to its op."""

    def __init__(self, backend: Backend, weight_format: WeightFormat, layers: int = 1) -> None:
        super().__init__()
        self.backend = backend
        self.weights = backend.new_weights(weight_format, layers)

    @abstractmethod
    def slots(self) -> dict[str, Slot]:
        """Every tensor that the layer can have. Norms and biases that stay empty are left out of it."""

    def store(self, name: str, layer: int, values: Array | QuantizedMatrix, slot: Slot) -> None:
        """Fills one layer of a slot. A layer's vectors must be stored before its matrices."""
        if slot.inputs is None:
            assert not isinstance(values, QuantizedMatrix)
            self.weights.store_vector(name, layer, values.astype(np.float32))
        else:
            self.weights.store_matrix(name, layer, values, slot.gated)

    @abstractmethod
    def bind(self) -> None:
        """Called once, after the weights are stored."""


def matrix_slots(
    name: str, parts: tuple[int, ...], inputs: int, layers: int = 1, gated: bool = False
) -> dict[str, Slot]:
    parts = parts * 2 if gated else parts
    return {f"{name}.weight": Slot(parts, inputs, layers, gated), f"{name}.bias": Slot(parts, layers=layers)}


def norm_slots(name: str, width: int, layers: int = 1) -> dict[str, Slot]:
    return {f"{name}.{kind}": Slot((width,), layers=layers) for kind in ("weight", "bias")}


def fused_layers(model: paddle.nn.Layer) -> dict[str, FusedLayer]:
    """By their dotted paths, which are how rules name them."""
    return {name: layer for name, layer in model.named_sublayers() if isinstance(layer, FusedLayer)}


def size_in_bytes(model: paddle.nn.Layer) -> int:
    return sum(int(tensor.size) * tensor.element_size() for tensor in model.buffers())


def other_formats(layers: Iterable[FusedLayer]) -> tuple[str, ...]:
    """The formats that some matrices have in place of their layer's. An export needs them on its card."""
    return tuple(
        sorted(
            {
                matrix_format
                for layer in layers
                for by_layer in layer.weights.formats.values()
                for matrix_format in by_layer.values()
                if matrix_format != layer.weights.weight_format
            }
        )
    )
