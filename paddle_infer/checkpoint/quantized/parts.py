"""The tensors that together hold one packed matrix."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, NoReturn

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.quantized.matrix import PackedMatrix
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import TensorError

BITS = (4, 8)
_REMEDY = "Download the checkpoint again, and check that its weights and config.json belong together."


class Parts:
    """Each is checked when it is asked for, and read only when the result is called."""

    def __init__(self, tensors: Tensors, module: str) -> None:
        self._tensors, self._module = tensors, module
        self.used: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._tensors

    def refuse(self, name: str, fault: str, remedy: str = _REMEDY) -> NoReturn:
        raise TensorError(f"The tensor {self._key(name)} {fault}. {remedy}")

    def dtype(self, name: str) -> str:
        if name not in self:
            self.refuse(name, "is missing")
        self.used.add(self._key(name))
        return self._tensors.entries[self._key(name)].dtype

    def matrix_shape(self, name: str) -> tuple[int, int]:
        self.dtype(name)
        shape = self._tensors.entries[self._key(name)].shape
        if len(shape) != 2 or not all(shape):
            self.refuse(name, f"has shape {list(shape)}, which is not a matrix's")
        return shape[0], shape[1]

    def integers(self, name: str, shape: tuple[int, ...], *dtypes: str) -> Callable[[], Array]:
        if self.dtype(name) not in dtypes:
            self.refuse(name, f"has type {self.dtype(name)}, not {' or '.join(dtypes)}")
        self._check_shape(name, shape)
        return partial(self._tensors.read_integers, self._key(name))

    def words(self, name: str, shape: tuple[int, ...]) -> Callable[[], Array]:
        return self.integers(name, shape, "I32", "U32")

    def floats(self, name: str, shape: tuple[int, ...]) -> Callable[[], Array]:
        self.dtype(name)
        self._tensors.check_is_float(self._key(name))
        self._check_shape(name, shape)
        return partial(self._tensors.read, self._key(name))

    def group_index(self, name: str, inputs: int) -> Array:
        return self.integers(name, (inputs,), "I32", "I64")()

    def if_scattered(self, name: str, groups: Array, group_size: int) -> Array | None:
        """Each input's group, once it is checked; or None if the groups are plain runs."""
        runs = np.arange(len(groups)) // group_size
        if np.array_equal(groups, runs):
            return None
        if len(outside := groups[(groups < 0) | (groups > runs[-1])]):
            self.refuse(name, f"names the group {outside[0]}, but the groups are 0 to {runs[-1]}")
        if not np.array_equal(np.sort(groups), runs):
            self.refuse(name, f"does not put {group_size} inputs into each group")
        return groups

    def _key(self, name: str) -> str:
        return f"{self._module}.{name}"

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if (found := self._tensors.entries[self._key(name)].shape) != shape:
            self.refuse(name, f"has shape {list(found)}, but quantization_config and its matrix imply {list(shape)}")


class Method(NamedTuple):
    name: str
    marker: str  # The part that every packed matrix has.
    open: Callable[[Parts], PackedMatrix]


def read_bits(config: Settings, key: str, default: int | None, allowed: tuple[int, ...] = BITS) -> int:
    bits = config.values.get(key, default)
    if type(bits) is not int or bits not in allowed:
        config.refuse(key, " or ".join(map(str, allowed)))
    return bits


def read_group_size(config: Settings, default: int | None) -> int | None:
    """None if each row is one group."""
    return None if config.values.get("group_size", default) == -1 else config.size("group_size", default)


def in_runs(inputs: int, group_size: int | None) -> tuple[int, int]:
    """The size of a row's groups, and their number."""
    size = min(group_size or inputs, inputs)
    return size, -(-inputs // size)
