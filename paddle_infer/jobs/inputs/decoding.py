"""Turns a stream of bytes into text whose start can be looked at first, even if it comes from a pipe."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import UNDECODED

_HEAD = 1 << 16
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or as text",
    b"\x1f\x8b": "compressed. Unpack it, or pipe it into `--input -`",
    b"\x28\xb5\x2f\xfd": "compressed. Unpack it, or pipe it into `--input -`",
    b"PAR1\x15": "a Parquet file. Save it as JSON Lines or CSV",
    b"%PDF-": "a PDF. Save its prompts as text, or read its pages with `paddle-infer caption`",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\xfd7zXZ\0": "compressed. Unpack it, or pipe it into `--input -`",
    b"SQLite format 3\0": "a database. Save its rows as JSON Lines or CSV",
    b"ARROW1\0": "an Arrow file. Save it as JSON Lines or CSV",
    b"\x93NUMPY": "a NumPy array. Save its rows as JSON Lines",
    b"GGUF\x03\0": "a model. Give it as --model",
} | dict.fromkeys((b"\x89PNG\r\n", b"\xff\xd8\xff", b"II*\0", b"MM\0*"), "an image. Give it to `paddle-infer caption`")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Without white space, and without a terminal's escape.


class Text:
    """Every kind of line end is read as a newline, and a byte that cannot be decoded as a lone surrogate."""

    def __init__(self, stream: BinaryIO, name: str, encoding: str | None) -> None:
        start = stream.read(_HEAD)
        for signature, what in _NOT_TEXT.items():
            if start.startswith(signature):
                raise RequestError(f"{name} is {what}.")
        detected = json.detect_encoding(start)
        if not encoding or detected in ("utf-8-sig", "utf-16", "utf-32"):  # A byte-order mark outranks the flag.
            encoding = detected
        try:
            self._rest = io.TextIOWrapper(io.BufferedReader(_Rejoined(start, stream)), encoding, "surrogateescape")
        except (LookupError, ValueError):
            raise RequestError(f"--input-encoding {encoding!r} is not known. Name one such as cp1252.") from None
        self.head = self._rest.read(_HEAD).lstrip("\ufeff")
        if _is_binary(self.head):
            raise RequestError(
                f"{name} is a binary file. Give text, JSON Lines, JSON, CSV or TSV. If it is text in UTF-16 or "
                "UTF-32, name that with --input-encoding, such as utf-16-le."
            )

    def lines(self) -> Iterator[str]:
        """With their newlines, but without the marks that joined files and DOS leave between them."""
        for line in itertools.chain(io.StringIO(self.head + self._rest.readline()), self._rest):
            yield line.lstrip("\ufeff") if line.endswith("\n") else line.lstrip("\ufeff").removesuffix("\x1a")

    def after_head(self) -> Iterator[str]:
        """In pieces, for a file that may be one long line."""
        return iter(lambda: self._rest.read(_HEAD), "")


def _is_binary(head: str) -> bool:
    """Text may have a damaged line, a run of NULs from a crash, or a control character between its cells."""
    controls = _CONTROL.findall(head)
    lines = [line for line in head.split("\n") if line.strip()]
    damaged = sum("\0" in line or UNDECODED.search(line) is not None for line in lines)
    return len(controls) > len(head) / 50 and len(set(controls)) >= 4 and damaged > len(lines) / 2


class _Rejoined(io.RawIOBase):
    """The bytes that were read already, and then the rest. Closing it leaves the stream open."""

    def __init__(self, start: bytes, stream: BinaryIO) -> None:
        self._start = io.BytesIO(start)
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._start.closed:
            return 0
        data = self._start.read(len(buffer)) or self._stream.read(len(buffer))
        if not data:
            self._start.close()  # A terminal would wait for another Ctrl-D.
        buffer[: len(data)] = data
        return len(data)
