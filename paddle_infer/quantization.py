"""The quantised formats, and a matrix that is in one already."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.specs import WEIGHT_FORMATS, WeightFormat

# A matrix may also have a format that only quantised files bring.
MatrixFormat = WeightFormat | Literal["grouped_int8", "uint8"]

GROUP = 32  # The inputs that share a scale, and an offset.


class Coding(NamedTuple):
    """A weight is `scale * level + offset`. Levels are signed in every format, so the offset is the middle level's."""

    bits: int
    grouped: bool = True  # If not, each output has one float32 scale.
    has_offsets: bool = False


# Narrowest first.
CODINGS: dict[MatrixFormat, Coding] = {
    "int4": Coding(4),
    "uint4": Coding(4, has_offsets=True),
    "int8": Coding(8, grouped=False),
    "grouped_int8": Coding(8),
    "uint8": Coding(8, has_offsets=True),
}
QUANTIZED_FORMATS: tuple[WeightFormat, ...] = tuple(name for name in WEIGHT_FORMATS if name in CODINGS)


def group_count(inputs: int) -> int:
    return -(-inputs // GROUP)


def keeps_groups(inputs: range) -> bool:
    """Whether this run of inputs starts where a group does, or else stays within one."""
    return inputs.start % GROUP == 0 or inputs[0] // GROUP == inputs[-1] // GROUP


def in_groups(matrix: Array) -> Array:
    """[outputs, inputs] as [outputs, groups, 32], padded with zeros."""
    if padding := -matrix.shape[1] % GROUP:
        matrix = np.pad(matrix, ((0, 0), (0, padding)))
    return matrix.reshape(len(matrix), -1, GROUP)


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """Levels with their scales, which a backend stores as they are.

    `levels` is int8 [outputs, inputs], from -8 to 7 if `bits` is 4. `scales` and `offsets` are float16
    [outputs, groups], and the last group may be short. For the format int8, `scales` is float32 [outputs].
    With `input_order`, the columns are in that order, and the groups are runs of the columns.
    """

    levels: Array
    scales: Array
    offsets: Array | None = None
    bits: int = 4
    input_order: Array | None = None  # int32: the input that each column multiplies.

    def __post_init__(self) -> None:
        if self.levels.dtype != np.int8 or self.levels.ndim != 2 or not self.levels.size:
            raise ValueError(f"levels must be int8 [outputs, inputs], not {self.levels.dtype} {self.levels.shape}.")
        if self.coding not in CODINGS.values():
            raise ValueError(f"There is no format with {self.coding}.")
        outputs, inputs = self.shape
        dtype, shape = ("float16", (outputs, group_count(inputs))) if self.coding.grouped else ("float32", (outputs,))
        for name, values in (("scales", self.scales), ("offsets", self.offsets)):
            if values is not None and (values.dtype != dtype or values.shape != shape):
                raise ValueError(f"{name} must be {dtype} {shape}, not {values.dtype} {values.shape}.")
        if self.bits == 4 and not -8 <= self.levels.min() <= self.levels.max() <= 7:
            raise ValueError("Levels of 4 bits must be from -8 to 7.")
        order = self.input_order
        if order is not None and (order.dtype != np.int32 or not np.array_equal(np.sort(order), np.arange(inputs))):
            raise ValueError(f"input_order must be an int32 permutation of {inputs} inputs.")

    @property
    def coding(self) -> Coding:
        return Coding(self.bits, self.scales.ndim == 2, self.offsets is not None)

    @property
    def format(self) -> MatrixFormat:
        return next(name for name, coding in CODINGS.items() if coding == self.coding)

    @property
    def shape(self) -> tuple[int, int]:
        return self.levels.shape[0], self.levels.shape[1]

    @property
    def size(self) -> int:
        return self.levels.size

    @staticmethod
    def nearest(weights: Array) -> "QuantizedMatrix":
        """In grouped_int8, for weights that no format holds exactly. Those not finite leave a scale that is not."""
        groups = in_groups(weights.astype(np.float32, copy=False))
        with np.errstate(all="ignore"):
            exact = np.abs(groups).max(2) / 127
            scales = exact.astype(np.float16)
            scales = np.where(scales < exact, np.nextafter(scales, np.float16(np.inf)), scales)
            levels = np.rint(groups / np.where(scales == 0, 1, scales).astype(np.float32)[..., None]).astype(np.int8)
        return QuantizedMatrix(levels.reshape(len(weights), -1)[:, : weights.shape[1]], scales, bits=8)

    def is_finite(self) -> bool:
        return all(np.isfinite(values).all() for values in (self.scales, self.offsets) if values is not None)

    def dequantize(self) -> Array:
        """float32 [outputs, inputs]."""
        outputs, inputs = self.shape
        weights = in_groups(self.levels) * self.scales.astype(np.float32).reshape(outputs, -1, 1)
        if self.offsets is not None:
            weights += self.offsets.astype(np.float32)[..., None]
        columns = weights.reshape(outputs, -1)[:, :inputs]
        return columns if self.input_order is None else columns.take(np.argsort(self.input_order), 1)

    def take_rows(self, rows: slice | range | Array) -> "QuantizedMatrix":
        """Cuts or permutes the outputs."""
        offsets = None if self.offsets is None else self.offsets[rows]
        return replace(self, levels=self.levels[rows], scales=self.scales[rows], offsets=offsets)

    def can_cut(self, inputs: range) -> bool:
        return self.input_order is None and (not self.coding.grouped or keeps_groups(inputs))

    def take_inputs(self, inputs: range) -> "QuantizedMatrix":
        """A run of the inputs. It starts where a group does, or else stays within one."""
        if not self.can_cut(inputs):
            raise ValueError(
                f"A quantised matrix can be cut only between groups of {GROUP} inputs, not at {inputs.start}."
            )
        start, stop = inputs.start, inputs.stop
        levels = self.levels[:, start:stop]
        if not self.coding.grouped:
            return replace(self, levels=levels)
        groups = slice(start // GROUP, group_count(stop))
        offsets = None if self.offsets is None else self.offsets[:, groups]
        return replace(self, levels=levels, scales=self.scales[:, groups], offsets=offsets)

    def widen(self, matrix_format: MatrixFormat) -> "QuantizedMatrix":
        """The same weights in another format. Raises ValueError if that cannot hold them exactly."""
        if not self._fits(matrix_format):
            raise ValueError(f"The format {matrix_format} cannot hold this {self.format} matrix exactly.")
        coding, scales, offsets = CODINGS[matrix_format], self.scales, self.offsets
        if coding.grouped and not self.coding.grouped:
            scales = np.repeat(scales.astype(np.float16)[:, None], group_count(self.shape[1]), 1)
        if coding.has_offsets and offsets is None:
            offsets = np.zeros_like(scales)
        return QuantizedMatrix(self.levels, scales, offsets, coding.bits, self.input_order)

    def _fits(self, matrix_format: MatrixFormat) -> bool:
        own, wider = self.coding, CODINGS.get(matrix_format)
        if wider is None or any(needed > offered for needed, offered in zip(own, wider, strict=True)):
            return False
        with np.errstate(over="ignore"):
            return own.grouped == wider.grouped or np.array_equal(self.scales.astype(np.float16), self.scales)

    @staticmethod
    def common_format(parts: Sequence["QuantizedMatrix"]) -> MatrixFormat | None:
        if len({None if part.input_order is None else part.input_order.tobytes() for part in parts}) > 1:
            return None
        return next((name for name in CODINGS if all(part._fits(name) for part in parts)), None)

    @staticmethod
    def join(parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """The parts' rows end to end, in the narrowest format that holds them all exactly."""
        common = QuantizedMatrix.common_format(parts)
        if common is None:
            raise ValueError(f"No format holds all of {', '.join(part.format for part in parts)} exactly.")
        wide = [part.widen(common) for part in parts]
        offsets = [part.offsets for part in wide if part.offsets is not None]
        return QuantizedMatrix(
            np.concatenate([part.levels for part in wide]),
            np.concatenate([part.scales for part in wide]),
            np.concatenate(offsets) if offsets else None,
            CODINGS[common].bits,
            parts[0].input_order,
        )


Values = Array | QuantizedMatrix


def as_floats(values: Values) -> Array:
    return values.dequantize() if isinstance(values, QuantizedMatrix) else values


def rows_of(values: Values, rows: slice | Array) -> Values:
    return values.take_rows(rows) if isinstance(values, QuantizedMatrix) else values[rows]


def inputs_of(matrix: Values, inputs: range) -> Values:
    """A quantised matrix that cannot be cut there goes to grouped_int8."""
    if not isinstance(matrix, QuantizedMatrix):
        return matrix[:, inputs.start : inputs.stop]
    if len(inputs) == matrix.shape[1]:
        return matrix
    if matrix.can_cut(inputs):
        return matrix.take_inputs(inputs)
    return QuantizedMatrix.nearest(matrix.dequantize()[:, inputs.start : inputs.stop])


def joined(parts: Sequence[Values]) -> Values:
    """The parts' rows end to end. If some are quantised, those that no common format holds go to grouped_int8."""
    if len(parts) == 1:
        return parts[0]
    floats = [part for part in parts if not isinstance(part, QuantizedMatrix)]
    if len(floats) == len(parts):
        return np.concatenate(floats, dtype=np.float32 if len({part.dtype for part in floats}) > 1 else None)
    levels = [part if isinstance(part, QuantizedMatrix) else QuantizedMatrix.nearest(part) for part in parts]
    if QuantizedMatrix.common_format(levels) is None:
        levels = [
            part if part._fits("uint8") and part.input_order is None else QuantizedMatrix.nearest(part.dequantize())
            for part in levels
        ]
    return QuantizedMatrix.join(levels)
