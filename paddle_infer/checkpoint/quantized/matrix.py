"""A matrix as all of these methods define it, and its exact form among our formats."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.quantization import GROUP, MatrixFormat, QuantizedMatrix


def unpack(words: Array, bits: int) -> Array:
    """Each row of 32-bit words as uint8 codes, lowest bits first."""
    codes = np.ascontiguousarray(words.astype(np.uint32, copy=False), "<u4").view(np.uint8)
    return codes if bits == 8 else np.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1)


def word_count(values: int, bits: int) -> int:
    return -(-values * bits // 32)


@dataclass(frozen=True, eq=False)
class PackedMatrix:
    """A weight is `scale * (code - zero)`, with a scale and a zero for each output and group of inputs."""

    shape: tuple[int, int]  # [outputs, inputs]
    bits: int
    group_size: int  # At most the inputs.
    codes: Callable[[slice], Array]  # These rows, as uint8.
    scales: Callable[[], Array]  # [outputs, groups]
    zeros: Callable[[], Array]  # The same, as uint8.
    scattered_groups: Array | None = None  # Each input's group, unless the groups are runs of inputs.

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def is_widened(self) -> bool:
        """Whether a scale changes within one of our groups."""
        return self.group_size % GROUP != 0 and self.group_size < self.shape[1]

    @cached_property
    def format(self) -> MatrixFormat:
        if self.is_widened:
            return "grouped_int8" if self.bits == 4 else "float16"
        if (self.zeros() != self.middle).any():
            return "uint4" if self.bits == 4 else "uint8"
        if self.bits == 4:
            return "int4"
        return "int8" if self.group_size == self.shape[1] else "grouped_int8"

    @cached_property
    def input_order(self) -> Array | None:
        """Brings each group's inputs together."""
        if self.scattered_groups is None or self.is_widened:
            return None
        return np.argsort(self.scattered_groups, kind="stable").astype(np.int32)

    def describe(self) -> str:
        groups = "by rows" if self.group_size == self.shape[1] else f"in groups of {self.group_size}"
        return f"{self.bits}-bit {groups}{'' if self.scattered_groups is None else ' by activation order'}"

    def weights(self, rows: slice) -> Array:
        groups = np.arange(self.shape[1]) // self.group_size if self.scattered_groups is None else self.scattered_groups
        weights = np.subtract(self.codes(rows), self.zeros()[rows].take(groups, 1), dtype=np.float32)
        with np.errstate(all="ignore"):  # Loading refuses what is not finite, by name.
            weights *= self.scales()[rows].astype(np.float32).take(groups, 1)
        return weights

    def levels(self, rows: slice) -> QuantizedMatrix:
        if self.is_widened:
            return QuantizedMatrix.nearest(self.weights(rows))
        codes, order, scales = self.codes(rows), self.input_order, self.scales()[rows].astype(np.float32)
        levels = ((codes if order is None else codes.take(order, 1)) - np.uint8(self.middle)).view(np.int8)
        if self.format == "int8":
            return QuantizedMatrix(levels, scales[:, 0], bits=8)
        groups, offsets = np.arange(0, self.shape[1], GROUP) // self.group_size, None
        with np.errstate(all="ignore"):
            if self.format in ("uint4", "uint8"):
                steps = self.middle - self.zeros()[rows].astype(np.float32)
                offsets = (scales * steps).astype(np.float16).take(groups, 1)
            return QuantizedMatrix(levels, scales.astype(np.float16).take(groups, 1), offsets, self.bits, order)
