"""Reads a GGUF file's metadata and its table of tensors.

The `gguf` package gives the format's tables. Its own reader is not used: it follows a damaged file's counts without
checking them, and makes several arrays for each token of the vocabulary, which takes many seconds.
"""

import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from paddle_infer.checkpoint.stored import MalformedError, expect_shape, reading
from paddle_infer.errors import CheckpointError

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
# Each is many times what a published model has. In a file of gigabytes, its size alone bounds little.
_MOST_HEADER_BYTES = 1 << 27
_MOST_ENTRIES = 1 << 16
_MOST_ITEMS = 1 << 22  # In all of the lists together.
_LONGEST_NAME = (1 << 16) - 1
_MOST_AXES = 4
_LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # In NumPy's order, so a matrix is [outputs, inputs].
    file: Path
    start: int
    size: int


@dataclass(frozen=True)
class Header:
    """Values are plain numbers, flags, text, and lists of them. Bytes that are not UTF-8 are surrogate escapes."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


def read_header(file: Path) -> Header:
    """Also checks that the file holds all of every tensor."""
    with reading(file), file.open("rb") as stream:
        if stream.read(len(_MAGIC)) != _MAGIC:
            raise CheckpointError(f"{file} is not a GGUF file: it does not start with 'GGUF'. Download it again.")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _Parser(file, content).header()


class _Parser:
    def __init__(self, file: Path, content: mmap.mmap) -> None:
        self._file, self._content = file, content
        self._position, self._end = len(_MAGIC), min(len(content), _MOST_HEADER_BYTES)
        self._items_left = _MOST_ITEMS

    def header(self) -> Header:
        self._check_version(self._integer(4))
        tensor_count, key_count = self._count("tensors", _MOST_ENTRIES), self._count("metadata keys", _MOST_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name(metadata)
            metadata[key] = self._value(key)
        tensors: dict[str, TensorInfo] = {}
        for _ in range(tensor_count):
            name = self._name(tensors)
            tensors[name] = self._tensor(name)

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
            raise MalformedError("general.alignment is not a power of two")
        origin = self._position + -self._position % alignment
        tensors = {name: info._replace(start=origin + info.start) for name, info in tensors.items()}
        self._check_places(tensors, alignment)
        return Header(metadata, tensors)

    def _check_version(self, version: int) -> None:
        if version in (known << 24 for known in _VERSIONS):
            raise CheckpointError(
                f"{self._file} is a big-endian GGUF file. Convert it with `gguf-convert-endian FILE little`."
            )
        if version not in _VERSIONS:
            raise CheckpointError(
                f"{self._file} has GGUF version {version}, and only versions 2 and 3 are read. Convert the model again."
            )

    def _check_places(self, tensors: dict[str, TensorInfo], alignment: int) -> None:
        for name, info in tensors.items():
            if info.start + info.size > len(self._content):
                raise MalformedError(
                    f"it has {len(self._content):,} bytes, and the tensor {name} ends at {info.start + info.size:,}"
                )
            if info.start % alignment:
                raise MalformedError(f"the tensor {name} is not aligned")
        for first, second in pairwise(sorted(tensors, key=lambda name: tensors[name].start)):
            if tensors[first].start + tensors[first].size > tensors[second].start:
                raise MalformedError(f"the tensors {first} and {second} overlap")

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            raise self._overrun()
        return self._content[start : self._position]

    def _overrun(self) -> MalformedError:
        if self._position > len(self._content):
            return MalformedError("its header runs past the end of the file")
        return MalformedError(f"its header is longer than {_MOST_HEADER_BYTES >> 20} MB")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _count(self, what: str, most: int, size: int = 8) -> int:
        count = self._integer(size)
        if count > most:
            raise MalformedError(f"it claims {count:,} {what}")
        return count

    def _name(self, taken: dict[str, Any]) -> str:
        name = self._take(self._count("bytes for a name", _LONGEST_NAME)).decode(errors="surrogateescape")
        if not name or not name.isprintable():
            raise MalformedError("a name in its header is not text")
        if name in taken:
            raise MalformedError(f"it has {name} twice")
        return name

    def _value(self, key: str) -> Any:
        kind = self._integer(4)
        if kind != GGUFValueType.ARRAY:
            return self._values(key, kind, 1)[0]
        kind, count = self._integer(4), self._count(f"items for {key}", self._items_left)
        self._items_left -= count
        return self._values(key, kind, count)

    def _values(self, key: str, kind: Any, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self._texts(count)
        if kind not in GGUFReader.gguf_scalar_to_np:  # llama.cpp reads no lists of lists either.
            raise MalformedError(f"{key} has the unknown type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[kind]).newbyteorder("<")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist()

    def _texts(self, count: int) -> list[str]:
        """Written out, as a vocabulary and its merges have half a million."""
        content, position, end, texts = self._content, self._position, self._end, []
        for _ in range(count):
            start = position + _LENGTH.size
            position = start + (_LENGTH.unpack_from(content, position)[0] if start <= end else 0)
            if position > end:
                break
            texts.append(content[start:position].decode("utf-8", "surrogateescape"))
        self._position = position
        if position > end:
            raise self._overrun()
        return texts

    def _tensor(self, name: str) -> TensorInfo:
        axes = self._count(f"axes for the tensor {name}", _MOST_AXES, size=4)
        shape = expect_shape([self._integer(8) for _ in range(axes)])[::-1]
        number, offset = self._integer(4), self._integer(8)
        if number not in GGML_QUANT_SIZES:
            raise CheckpointError(
                f"The tensor {name} of {self._file} has type number {number}, which the gguf package does not know. "
                "Use a file of another type, such as Q4_K_M or Q8_0."
            )
        kind = GGMLQuantizationType(number)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or not all(shape) or shape[-1] % block_values:
            raise MalformedError(f"the {kind.name} tensor {name} cannot have the shape {list(shape)}")
        return TensorInfo(kind, shape, self._file, offset, prod(shape) // block_values * block_bytes)
