"""What the readers of weight files share: tensors that are still on disk, and the faults of a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.errors import CheckpointError

T = TypeVar("T")
Window = tuple[slice, ...]  # For each axis, a run that is not empty, with its start and stop given.

# Types go by their names in safetensors, whatever the file.
TYPE_NAMES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8",
    "uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8",
    "complex128": "C128", "complex64": "C64", "complex32": "C32",
    "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e8m0fnu": "F8_E8M0",
    "float8_e5m2": "F8_E5M2", "float8_e5m2fnuz": "F8_E5M2FNUZ",
}  # fmt: skip

_MOST_AXES = 32
_MOST_VALUES = 1 << 56
_LFS_POINTER = b"version https://git-lfs"


class MalformedError(Exception):
    """What is wrong inside a file. `reading` adds the file's name and the remedy."""


class NotWeightsError(Exception):
    """What a sound file holds, that plain weights do not."""


@dataclass(frozen=True)
class StoredTensor:
    dtype: str
    shape: tuple[int, ...]
    read: Callable[[], Array]  # Gives the values' bits, as any type of their width.
    read_window: Callable[[Window], Array] | None = None  # Where the file allows reading less than all.


def item_size(dtype: str) -> int:
    return 1 if dtype == "BOOL" else int(dtype.partition("_")[0].lstrip("BCFIU")) // 8


def bits_type(dtype: str, big_endian: bool) -> np.dtype:
    """Holds one value of the type. None that is wider than 8 bytes is ever used as a number."""
    size = item_size(dtype)
    return np.dtype(f"{'>' if big_endian else '<'}u{size}" if size <= 8 else f"V{size}")


def expect(value: object, kind: type[T], what: str) -> T:
    """Never shows the value, which a few bytes of pickle can make endless."""
    if not isinstance(value, kind):
        raise MalformedError(f"{what} has the wrong type")
    return value


def expect_count(value: object, what: str) -> int:
    if type(value) is not int or not 0 <= value < _MOST_VALUES:
        raise MalformedError(f"{what} is not a possible number")
    return value


def expect_counts(value: Any, what: str) -> tuple[int, ...]:
    if not isinstance(value, tuple | list) or len(value) > _MOST_AXES:
        raise MalformedError(f"{what} is not a short list of numbers")
    return tuple(expect_count(count, what) for count in value)


def expect_shape(value: object) -> tuple[int, ...]:
    shape = expect_counts(value, "a tensor's shape")
    expect_count(prod(max(count, 1) for count in shape), "a tensor's size")
    return shape


def read_range(file: Path, start: int, size: int) -> Array:
    """Copies, as a file that stayed mapped would count against this process's memory."""
    content = np.fromfile(file, np.uint8, size, offset=start)
    if len(content) != size:
        raise MalformedError("it ends inside a tensor")
    return content


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise CheckpointError(
                    f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its folder to fetch them."
                )
        yield
    except MalformedError as error:
        raise CheckpointError(f"{file} is cut off or damaged ({error}). Download or copy it again.") from None
    except NotWeightsError as error:
        raise CheckpointError(
            f"{file} {error}. If you trust the file, load it with the library that wrote it, "
            "and save only the tensors of the model's `state_dict()`."
        ) from None
    except OSError:
        raise CheckpointError(f"{file} is missing or cannot be read. Download or copy it again.") from None
