"""Reads parts of the records of Torch's zip archives."""

import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.stored import MalformedError, read_range

ZIP_MAGIC = b"PK\x03\x04"

_HEADER = struct.Struct("<4s22xHH")  # The magic, and the lengths of the two fields between it and the content.
# Torch does not compress, and weights that were zipped again shrink little.
_MOST_COMPRESSION, _ALWAYS_UNPACKED = 20, 1 << 20
_CHUNK = 1 << 20


class Record(NamedTuple):
    size: int
    read: Callable[[int, int], Array]  # Takes the start and the size, and gives bytes.


class Archive:
    """The records go by their paths below the archive's one folder."""

    def __init__(self, file: Path) -> None:
        self._file, self._size = file, file.stat().st_size
        self._shared: tuple[zipfile.ZipInfo, Array] | None = None
        with file.open("rb") as stream, _unzipping(), zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
        if sum(member.file_size for member in members) > self._size * _MOST_COMPRESSION + _ALWAYS_UNPACKED:
            raise MalformedError("it would unpack to far more than weights do")
        self.records = {member.filename.partition("/")[2]: self._record(member) for member in members}

    def read(self, name: str, most_bytes: int) -> bytes:
        if name not in self.records or self.records[name].size > most_bytes:
            raise MalformedError(f"its {name} is missing or too large")
        return self.records[name].read(0, self.records[name].size).tobytes()

    def _record(self, member: zipfile.ZipInfo) -> Record:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.flag_bits & 1:
            raise MalformedError("it is encrypted, or compressed in a way that Torch does not read")
        is_stored = member.compress_type == zipfile.ZIP_STORED
        fits = 0 <= member.header_offset <= self._size - member.compress_size
        if not fits or (is_stored and member.file_size != member.compress_size):
            raise MalformedError("a record's size or place is wrong")
        return Record(member.file_size, partial(self._read_stored if is_stored else self._read_deflated, member))

    def _read_stored(self, member: zipfile.ZipInfo, start: int, size: int) -> Array:
        """`zipfile` would read all that comes before, and insist on a checksum that Torch may leave out."""
        magic, *lengths = _HEADER.unpack(read_range(self._file, member.header_offset, _HEADER.size).tobytes())
        if magic != ZIP_MAGIC:
            raise MalformedError("a record is not where the archive says")
        return read_range(self._file, member.header_offset + _HEADER.size + sum(lengths) + start, size)

    def _read_deflated(self, member: zipfile.ZipInfo, start: int, size: int) -> Array:
        """A record unpacks only from its start. Many tensors may be parts of one, so the last such one is kept."""
        if size == member.file_size:
            return self._unpacked(member)
        if self._shared is None or self._shared[0] is not member:
            self._shared = member, self._unpacked(member)
        return self._shared[1][start : start + size].copy()

    def _unpacked(self, member: zipfile.ZipInfo) -> Array:
        content = bytearray()
        with _unzipping(), self._zip.open(member) as stream:
            while len(content) < member.file_size:
                if not (chunk := stream.read(_CHUNK)):
                    raise MalformedError("a record is shorter than the archive says")
                content += chunk
        return np.frombuffer(content, np.uint8)

    @cached_property
    def _zip(self) -> zipfile.ZipFile:
        """It stays open, as opening reads the list of all records."""
        return zipfile.ZipFile(self._file)


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OverflowError, OSError):
        raise MalformedError("its zip archive is not whole") from None
