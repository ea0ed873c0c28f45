"""Reads what `paddle.save` writes: a pickle of NumPy arrays, whose values lie inside it."""

import codecs
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.pickles.unpickle import Span, Stateful, ordered_dict, unpickle
from paddle_infer.checkpoint.stored import (
    MalformedError,
    NotWeightsError,
    StoredTensor,
    bits_type,
    expect,
    expect_counts,
    expect_shape,
    item_size,
    read_range,
)

# Protocols 2 and 3 cannot hold 4 GiB in one piece, so Paddle stores large arrays as flat slices.
_SLICED = "UnpackBigParamInfor@@"
_TEXT_CHUNK = 1 << 20
# NumPy has no bfloat16, and Paddle stores it as uint16.
_TYPES = {
    "f8": "F64", "f4": "F32", "f2": "F16", "u2": "BF16", "b1": "BOOL", "c8": "C64", "c16": "C128",
    "i8": "I64", "i4": "I32", "i2": "I16", "i1": "I8", "u8": "U64", "u4": "U32", "u1": "U8",
}  # fmt: skip


@dataclass
class _Dtype(Stateful):
    name: str
    big_endian: bool = False

    def set_state(self, state: object) -> None:
        fields = expect(state, tuple, "an array's type")
        if len(fields) < 5 or fields[1] not in ("<", ">", "|", "=") or any(part is not None for part in fields[2:5]):
            raise MalformedError("an array's type is not a plain number")
        self.big_endian = fields[1] == ">"


@dataclass(frozen=True)
class _Layout:
    content: Span | str  # A short text stands for its Latin-1 bytes.
    dtype: str
    big_endian: bool
    stored_shape: tuple[int, ...]
    axes: tuple[int, ...]  # The transposition that turns the stored array into the real one.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[axis] for axis in self.axes)

    @property
    def size(self) -> int:
        return prod(self.stored_shape) * item_size(self.dtype)


class _Array(Stateful):
    layout: _Layout | None = None

    def set_state(self, state: object) -> None:
        fields = expect(state, tuple, "an array")
        if len(fields) != 5:
            raise MalformedError("an array is incomplete")
        _, shape, dtype, fortran, content = fields
        self.layout = _from_buffer(content, dtype, shape, "F" if fortran else "C").layout


def _dtype(code: object, _align: object = None, _copy: object = None) -> _Dtype:
    name = expect(code, str, "an array's type")
    if name not in _TYPES:
        raise NotWeightsError(
            f"holds an array of type {'object' if name.startswith('O') else name[:20]!a}, not of numbers"
        )
    return _Dtype(_TYPES[name])


def _from_buffer(content: object, dtype: object, shape: object, order: object, axis_order: object = None) -> _Array:
    stored_shape, kind = expect_shape(shape), expect(dtype, _Dtype, "an array's type")
    axes = tuple(range(len(stored_shape)))
    if order == "F":
        stored_shape, axes = stored_shape[::-1], axes[::-1]
    elif order == "K" and sorted(permuted := expect_counts(axis_order, "an array's order")) == list(axes):
        axes = permuted
    elif order != "C":
        raise MalformedError("an array's order is unknown")
    if not isinstance(content, Span | str):
        raise MalformedError("an array has no values")
    layout = _Layout(content, kind.name, kind.big_endian, stored_shape, axes)
    size, utf8 = (len(content), False) if isinstance(content, str) else (content.size, content.utf8)
    # As text, a byte takes one or two.
    if not layout.size <= size <= layout.size * (2 if utf8 else 1):
        raise MalformedError("an array's values do not fill its shape")
    array = _Array()
    array.layout = layout
    return array


def _encode(text: object, encoding: object) -> object:
    if encoding != "latin1":
        raise MalformedError("its bytes are in an unknown encoding")
    return text


ALLOWED: dict[str, object] = {
    "numpy.ndarray": object(),
    "numpy.dtype": _dtype,
    "numpy.core.multiarray._reconstruct": lambda _class, _shape, _type: _Array(),
    "numpy._core.multiarray._reconstruct": lambda _class, _shape, _type: _Array(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy._core.numeric._frombuffer": _from_buffer,
    "collections.OrderedDict": ordered_dict,
    "builtins.tuple": lambda values: expect(values, tuple, "a named tensor"),
    "builtins.bytes": lambda: "",
    "_codecs.encode": _encode,
}


def open_paddle_file(file: Path) -> dict[str, StoredTensor]:
    """Leaves out the entries that are no tensors, such as the table of the parameters' own names."""
    with file.open("rb") as stream:
        state = expect(unpickle(stream, ALLOWED), dict, "the state dict")
    layouts = {key: layout for key, value in state.items() if isinstance(key, str) and (layout := _layout_of(value))}
    joined = {
        expect(key, str, "a tensor's name"): _join(file, expect(plan, dict, _SLICED), layouts)
        for key, plan in expect(state.get(_SLICED, {}), dict, _SLICED).items()
    }
    return {key: StoredTensor(it.dtype, it.shape, partial(_read, file, it)) for key, it in layouts.items()} | joined


def _layout_of(value: object) -> _Layout | None:
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str):
        value = value[1]  # A tensor with its name.
    return expect(value.layout, _Layout, "an array") if isinstance(value, _Array) else None


def _join(file: Path, plan: dict[str, Any], layouts: dict[str, _Layout]) -> StoredTensor:
    """Takes the tensor's slices out of `layouts`."""
    shape = expect_shape(plan.get("OriginShape"))
    names = expect(plan.get("slices"), list, "a tensor's slices")
    slices = [expect(layouts.pop(expect(name, str, "a slice's name"), None), _Layout, "a slice") for name in names]
    size = sum(part.size for part in slices)
    if len({part.dtype for part in slices}) != 1 or size != prod(shape) * item_size(slices[0].dtype):
        raise MalformedError("a tensor's slices do not fill its shape")
    # Slices that share their bytes could make a small file into an enormous tensor.
    if size > file.stat().st_size:
        raise MalformedError("a tensor is larger than the file")

    def read() -> Array:
        values, start = np.empty(prod(shape), bits_type(slices[0].dtype, big_endian=False)), 0
        for part in slices:
            values[start : (start := start + prod(part.shape))] = _read(file, part).ravel()
        return values.reshape(shape)

    return StoredTensor(slices[0].dtype, shape, read)


def _read(file: Path, layout: _Layout) -> Array:
    if isinstance(layout.content, Span) and not layout.content.utf8:
        content = read_range(file, layout.content.start, layout.size)
    else:
        content = np.frombuffer(_bytes_of_text(file, layout.content), np.uint8)
    if len(content) != layout.size:
        raise MalformedError("an array's values do not fill its shape")
    return content.view(bits_type(layout.dtype, layout.big_endian)).reshape(layout.stored_shape).transpose(layout.axes)


def _bytes_of_text(file: Path, text: Span | str) -> bytearray:
    try:
        if isinstance(text, str):
            return bytearray(text, "latin-1")
        content, decoder = bytearray(), codecs.getincrementaldecoder("utf-8")()
        for done in range(0, text.size, _TEXT_CHUNK):
            chunk = read_range(file, text.start + done, min(_TEXT_CHUNK, text.size - done)).tobytes()
            content += decoder.decode(chunk, final=done + _TEXT_CHUNK >= text.size).encode("latin-1")
        return content
    except UnicodeError:
        raise MalformedError("an array's values are not bytes") from None
