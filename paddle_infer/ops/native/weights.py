"""Packed weights, and the arguments that they become in a call of a native op."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops import paddle_internals
from paddle_infer.ops.backend import UnfitWeightsError, Weights
from paddle_infer.ops.gpu import view_at
from paddle_infer.ops.host import as_array, as_tensor, lazy_zeros, release_pages
from paddle_infer.ops.native.tiles import lay_out, packed_shape
from paddle_infer.quantization import MatrixFormat, QuantizedMatrix
from paddle_infer.specs import WeightFormat

run_op = paddle_internals.run_custom_op


def as_options(**values: object) -> str:
    return " ".join(f"{key}={int(value) if isinstance(value, bool) else value}" for key, value in values.items())


class PackedWeights(Weights):
    """One tensor for each name, stacked over the layers: an op call costs time for each tensor passed.

    A matrix whose layers differ in format has a tensor NAME.FORMAT for each, with only the layers of that format.
    """

    def __init__(self, weight_format: WeightFormat, layers: int) -> None:
        super().__init__(weight_format, layers)
        self.tensors: dict[str, Tensor] = {}
        self.storage_options: dict[str, object] = {"format": weight_format}
        self._stacks: dict[tuple[str, MatrixFormat], Tensor] = {}  # Each has room for every layer.
        self.held_layers: dict[str, list[int]] = {}  # Of the tensors that have only some layers.

    def _store_floats(
        self, name: str, layer: int, values: Array, gated: bool, input_scales: Array | None, weight_format: WeightFormat
    ) -> None:
        rows, inputs = values.shape
        values = np.ascontiguousarray(values)
        # Paddle reads uint16 as bfloat16.
        source = as_tensor(values.view(np.uint16) if values.dtype.name == "bfloat16" else values)
        options = as_options(format=weight_format, outputs=rows // 2 if gated else rows, inputs=inputs, gated=gated)
        scales = None if input_scales is None else as_tensor(input_scales)
        with self._filling(name, layer, weight_format, packed_shape(weight_format, rows, inputs, gated)) as panels:
            if not run_op("paddle_infer_pack", source, scales, as_tensor(panels[None]), options)[0].item():
                raise UnfitWeightsError

    def _store_levels(self, name: str, layer: int, matrix: QuantizedMatrix, gated: bool) -> None:
        with self._filling(name, layer, matrix.format, packed_shape(matrix.format, *matrix.shape, gated)) as panels:
            lay_out(matrix, gated, panels)

    def _store_order(self, name: str, layer: int, order: Array) -> None:
        if name not in self.tensors:  # The layers share one tensor, though some may have no order of their own.
            for index in range(self.layers):
                self.store_vector(name, index, np.arange(len(order), dtype=np.int32))
        self.store_vector(name, layer, order)

    @contextlib.contextmanager
    def _filling(self, name: str, layer: int, matrix_format: MatrixFormat, shape: tuple[int, ...]) -> Iterator[Array]:
        """Host memory for the bytes of one matrix."""
        with self._writing(self._stack(name, matrix_format, shape), layer) as memory:
            yield memory
        self._note_stored(name, layer, matrix_format)

    def _stack(self, name: str, matrix_format: MatrixFormat, shape: tuple[int, ...]) -> Tensor:
        if len(self.formats.get(name, {})) == self.layers and (name, matrix_format) not in self._stacks:
            raise ValueError(f"Every layer of {name} is stored already.")
        if (name, matrix_format) not in self._stacks:
            self._stacks[name, matrix_format] = self._zeros((self.layers, *shape), "uint8")
        return self._stacks[name, matrix_format]

    def _note_stored(self, name: str, layer: int, matrix_format: MatrixFormat) -> None:
        """Once all layers are there, the matrix gets its tensors, and an option if it is not in the usual format."""
        self.formats.setdefault(name, {})[layer] = matrix_format
        if len(self.formats[name]) < self.layers:
            return
        formats = [self.formats[name][index] for index in range(self.layers)]
        if len(set(formats)) == 1:
            formats = formats[:1]
            self.hold(name, self._stacks[name, matrix_format])
        else:
            for each in dict.fromkeys(formats):
                own = [index for index in range(self.layers) if formats[index] == each]
                self.held_layers[f"{name}.{each}"] = own
                self.hold(f"{name}.{each}", self._gathered(self._stacks.pop((name, each)), own))
        if formats != [self.weight_format]:
            self.storage_options[f"{name}.format"] = ",".join(formats)

    def store_vector(self, name: str, layer: int, values: Array) -> None:
        if name not in self.tensors:
            self.hold(name, self._zeros((self.layers, *values.shape), values.dtype.name))
        self._write(self.tensors[name], layer, values)

    def share_layer(self, whole: "PackedWeights", layer: int, names: Iterable[str]) -> None:
        """Takes one layer of these tensors of `whole` as its own only layer, with no copy."""
        if "plain" in whole.storage_options:
            self.storage_options["plain"] = True
        for name in names:
            held = whole.held_layers.get(name, range(whole.layers))
            if layer not in held:
                continue
            part = view_at(whole.tensors[name], held.index(layer))
            matrix = name.rpartition(".")[0] if name in whole.held_layers else name
            if matrix in whole.formats:
                self._stacks[matrix, whole.formats[matrix][layer]] = part
                self._note_stored(matrix, 0, whole.formats[matrix][layer])
            else:
                self.hold(name, part)

    def add_tensor(self, name: str, values: Array) -> None:
        self.hold(name, as_tensor(values))

    def hold(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor
        self.register_buffer(name.replace(".", "_"), tensor)

    def _zeros(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return as_tensor(lazy_zeros(shape, dtype))

    def _write(self, stack: Tensor, layer: int, values: Array) -> None:
        as_array(stack)[layer] = values

    @contextlib.contextmanager
    def _writing(self, stack: Tensor, layer: int) -> Iterator[Array]:
        yield as_array(stack)[layer]

    def _gathered(self, stack: Tensor, layers: list[int]) -> Tensor:
        gathered = self._zeros((len(layers), *stack.shape[1:]), "uint8")
        for index, layer in enumerate(layers):
            values = self._read(stack, layer)
            self._write(gathered, index, values)
            release_pages(values)  # Or all of these layers would be in memory twice.
        return gathered

    def _read(self, stack: Tensor, layer: int) -> Array:
        return np.asarray(as_array(stack)[layer])


def bind(weights: Weights, prefixes: tuple[str, ...] = ("",), **options: object) -> tuple[list[Tensor], str]:
    """The last two arguments of every op, with the tensors whose names have these prefixes."""
    assert isinstance(weights, PackedWeights)
    names = [name for name in weights.tensors if name.startswith(prefixes)]
    text = as_options(**weights.storage_options, **options, tensors=",".join(names))
    return [weights.tensors[name] for name in names], text
