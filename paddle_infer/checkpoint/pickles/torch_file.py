"""Reads what `torch.save` writes: a pickle of views into storages, which lie beside it in a zip archive or after it."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.pickles.archive import ZIP_MAGIC, Archive, Record
from paddle_infer.checkpoint.pickles.unpickle import ordered_dict, unpickle
from paddle_infer.checkpoint.stored import (
    TYPE_NAMES,
    MalformedError,
    NotWeightsError,
    StoredTensor,
    Window,
    bits_type,
    expect,
    expect_count,
    expect_counts,
    expect_shape,
    item_size,
    read_range,
)

_LEGACY_MAGIC, _LEGACY_VERSION = 0x1950A86A20F9469CFC6C, 1001
_LARGEST_PICKLE = 32 << 20
_LARGEST_EXPANSION = 64 << 20  # In bytes, of a view that repeats its storage's values.
_STORAGE_TYPES = {
    "Double": "F64", "Float": "F32", "Half": "F16", "BFloat16": "BF16", "Bool": "BOOL",
    "Long": "I64", "Int": "I32", "Short": "I16", "Char": "I8", "Byte": "U8",
    "ComplexDouble": "C128", "ComplexFloat": "C64",
}  # fmt: skip


@dataclass(frozen=True)
class _Type:
    name: str


@dataclass(frozen=True)
class _Storage:
    key: str
    dtype: str
    start: int = 0  # In bytes. Only the oldest files have storages that are parts of others.


@dataclass(frozen=True)
class _View:
    key: str
    dtype: str
    start: int  # In bytes.
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        """The bytes from its first value to its last."""
        last = sum((count - 1) * stride for count, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * item_size(self.dtype)


def _view(storage: object, offset: object, shape: object, strides: object) -> _View:
    base, counts, steps = (
        expect(storage, _Storage, "a storage"),
        expect_shape(shape),
        expect_counts(strides, "a stride"),
    )
    if len(counts) != len(steps):
        raise MalformedError("a tensor's strides do not match its shape")
    start = base.start + expect_count(offset, "a tensor's offset") * item_size(base.dtype)
    return _View(base.key, base.dtype, start, counts, steps)


def _view_v2(
    storage: object, offset: object, shape: object, strides: object, _grad: object, _hooks: object, flags: object = None
) -> _View:
    if flags is not None and expect(flags, dict, "a tensor's flags").get("neg"):
        raise NotWeightsError("holds a lazily negated tensor, which needs `resolve_neg()`")
    return _view(storage, offset, shape, strides)


def _view_v3(storage: object, *fields: Any) -> _View:
    """The newer types have no storage class, and name their type after the hooks."""
    dtype = expect(fields[5] if len(fields) > 5 else None, _Type, "a tensor's type")
    return _view_v2(replace(expect(storage, _Storage, "a storage"), dtype=dtype.name), *fields[:5], *fields[6:])


def _with_attributes(rebuild: object, _class: object, arguments: object, _attributes: object) -> _View:
    if rebuild is not _view_v2 and rebuild is not _view_v3:
        raise MalformedError("a tensor is made in an unknown way")
    return rebuild(*expect(arguments, tuple, "a tensor"))


ALLOWED: dict[str, object] = {
    "collections.OrderedDict": ordered_dict,
    "torch._utils._rebuild_tensor": _view,
    "torch._utils._rebuild_tensor_v2": _view_v2,
    "torch._utils._rebuild_tensor_v3": _view_v3,
    "torch._utils._rebuild_parameter": lambda view, _grad, _hooks: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, _grad, _hooks, _attributes: view,
    "torch._tensor._rebuild_from_type_v2": _with_attributes,
    "torch.Tensor": object(),
    "torch.Size": lambda counts: expect(counts, tuple, "a shape"),
    "torch.storage.UntypedStorage": _Type("U8"),
    **{f"torch.{name}Storage": _Type(dtype) for name, dtype in _STORAGE_TYPES.items()},
    **{f"torch.{name}": _Type(dtype) for name, dtype in TYPE_NAMES.items()},
}


def open_torch_file(file: Path) -> dict[str, StoredTensor]:
    """Leaves out the entries that are no tensors."""
    with file.open("rb") as stream:
        is_zip = stream.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        stream.seek(0)
        state, records, big_endian = _open_zip(file) if is_zip else _open_legacy(file, stream)
    state = expect(state, dict, "the state dict")
    if isinstance(state.get("state_dict"), dict):  # As training loops save it.
        state = state["state_dict"]
    views = {key: view for key, view in state.items() if isinstance(key, str) and isinstance(view, _View)}
    return {key: _stored(view, records, big_endian) for key, view in views.items()}


def _storage(types: dict[str, str], reference: object) -> _Storage:
    """Notes the storage's type in `types`."""
    fields = expect(reference, tuple, "a storage")
    if len(fields) not in (5, 6) or fields[0] != "storage":
        raise MalformedError("it refers to something other than a storage")
    storage = _Storage(expect(fields[2], str, "a storage's name"), expect(fields[1], _Type, "a storage's type").name)
    types.setdefault(storage.key, storage.dtype)
    if len(fields) == 5 or fields[5] is None:
        return storage
    part = expect(fields[5], tuple, "a part of a storage")
    offset = expect_count(part[1] if len(part) == 3 else None, "a storage's offset")
    return replace(storage, start=offset * item_size(storage.dtype))


def _open_zip(file: Path) -> tuple[object, Mapping[str, Record], bool]:
    archive = Archive(file)
    if "constants.pkl" in archive.records:
        raise NotWeightsError("is a TorchScript program")
    structure = io.BytesIO(archive.read("data.pkl", _LARGEST_PICKLE))
    state = unpickle(structure, ALLOWED, partial(_storage, {}))
    records = {name.removeprefix("data/"): it for name, it in archive.records.items() if name.startswith("data/")}
    return state, records, "byteorder" in archive.records and archive.read("byteorder", 16) == b"big"


def _open_legacy(file: Path, stream: IO[bytes]) -> tuple[object, Mapping[str, Record], bool]:
    """Five pickles, then each storage after its count of values. They are little-endian whatever wrote them."""
    types: dict[str, str] = {}
    next_pickle = partial(unpickle, stream, ALLOWED, partial(_storage, types))
    if next_pickle() != _LEGACY_MAGIC or next_pickle() != _LEGACY_VERSION:
        raise MalformedError("torch.save did not write it")
    _system, state, keys = next_pickle(), next_pickle(), next_pickle()
    records, end = {}, file.stat().st_size
    for key in expect(keys, list, "the list of storages"):
        if expect(key, str, "a storage's name") not in types:
            raise MalformedError("it holds a storage of no known type")
        start = stream.tell() + 8
        size = int.from_bytes(stream.read(8), "little") * item_size(types[key])
        if start + size > end:
            raise MalformedError("it ends inside a tensor")
        records[key] = Record(size, partial(_read_from, file, start))
        stream.seek(start + size)
    return state, records, False


def _read_from(file: Path, origin: int, start: int, size: int) -> Array:
    return read_range(file, origin + start, size)


def _stored(view: _View, records: Mapping[str, Record], big_endian: bool) -> StoredTensor:
    if view.key not in records:
        raise MalformedError("a tensor's storage is missing")
    if view.size and view.start + view.size > records[view.key].size:
        raise MalformedError("a tensor reaches beyond its storage")
    if prod(view.shape) * item_size(view.dtype) > max(view.size, _LARGEST_EXPANSION):
        raise MalformedError("a tensor is far larger than its storage")
    read = partial(_read, read_bytes=records[view.key].read, big_endian=big_endian)
    return StoredTensor(view.dtype, view.shape, partial(read, view), lambda window: read(_narrowed(view, window)))


def _narrowed(view: _View, window: Window) -> _View:
    skipped = sum(run.start * stride for run, stride in zip(window, view.strides, strict=True))
    shape = tuple(run.stop - run.start for run in window)
    return _View(view.key, view.dtype, view.start + skipped * item_size(view.dtype), shape, view.strides)


def _read(view: _View, read_bytes: Callable[[int, int], Array], big_endian: bool) -> Array:
    bits = bits_type(view.dtype, big_endian)
    if not view.size:
        return np.empty(view.shape, bits)
    strides = [stride * bits.itemsize for stride in view.strides]
    # Unlike `as_strided`, the constructor checks the view against the buffer.
    values: Array = np.ndarray(view.shape, bits, read_bytes(view.start, view.size), strides=strides)
    return values if values.flags.forc else values.copy()
