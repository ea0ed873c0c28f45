"""Splits a table's lines into records, and says where its quotes can be read in two ways."""

import csv
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import MOST_ROW_CHARACTERS, unpadded

NO_DELIMITER = "\uffff"  # Not a character, so in no text.

_SAY_WHICH = "Give --input-quoting none if quotes are only text, or --input-quoting csv if they enclose cells"


@dataclass(frozen=True)
class Header:
    line: int  # Its last, if a name has a line break.
    cells: list[str]
    delimiter: str
    is_spaced: bool  # As in "id, prompt", where the space belongs to the delimiter.
    title_lines: int = 0
    has_quotes: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name in map(unpadded, self.cells) if name]

    def fits(self, cells: list[str]) -> bool:
        """Only empty cells may be extra, and only columns without a name may be missing."""
        return not any(map(str.strip, cells[len(self.cells) :])) and not any(map(unpadded, self.cells[len(cells) :]))


class Record(NamedTuple):
    line: int
    source: str
    cells: list[str] | None  # None after a bad quote.


class RecordReader:
    """`quoting` is "csv", "none", or None if the user has not said."""

    def __init__(
        self,
        header: Header,
        name: str,
        note: Callable[[str], None],
        says_tabs: bool = False,
        quoting: str | None = None,
    ) -> None:
        self._header, self._name, self._note, self._quoting = header, name, note, quoting
        # Many programs that write tabs never quote.
        self._may_be_unquoted = header.delimiter == "\t" or (says_tabs and header.delimiter == NO_DELIMITER)
        self._has_noted = False

    def records(self, lines: Iterable[str]) -> Iterator[Record]:
        """A bad quote costs only its line. Each line is parsed at most twice."""
        csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
        unread, taken, again = iter(lines), list[str](), deque[str]()

        def feed() -> Iterator[str]:
            while line := again.popleft() if again else next(unread, ""):
                taken.append(line)
                yield line
                if again:  # A quote that is open here leads where the last bad one did.
                    return

        number = self._header.line + 1
        while True:
            cells = self._parse(feed())
            if not taken:
                return
            if cells is not None and self._quoting is None and self._is_misread(number, taken, cells):
                cells = None
            if cells is None:
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
                is_text = self._quoting == "none" or (self._quoting is None and self._header.delimiter == "\t")
                cells = self._split(taken[0]) if is_text else None
            yield Record(number, "".join(taken).removesuffix("\n"), cells)
            number += len(taken)
            taken.clear()

    def _parse(self, lines: Iterator[str]) -> list[str] | None:
        quoting: Literal[0, 3] = csv.QUOTE_NONE if self._quoting == "none" else csv.QUOTE_MINIMAL
        header = self._header
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, quoting=quoting, strict=True
        )
        try:
            return next(reader, None)
        except csv.Error:
            return None

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\n").split(self._header.delimiter)

    def _is_misread(self, number: int, lines: list[str], cells: list[str]) -> bool:
        """Whether two stray quotes have joined rows or cells. Where it cannot be told, this says so."""
        if len(lines) == 1:
            return self._has_joined_cells(number, lines[0], cells)
        filled = [line for line in lines if line.strip()]
        # The lines of a real cell seldom have a row's delimiters.
        if sum(self._header.fits(self._split(line)) for line in filled) < max(2, len(filled) / 2):
            return False
        if not self._header.fits(cells):
            return True
        place = f"lines {number} to {number + len(lines) - 1}"
        if self._may_be_unquoted and not self._header.has_quotes:
            raise RequestError(
                f"In {self._name}, {place} could be one row with a quoted cell, or several rows whose text has "
                f"quotes. {_SAY_WHICH}."
            )
        self._note_once(f"quotes make one row of {place}, though those could be several rows")
        return False

    def _has_joined_cells(self, number: int, line: str, cells: list[str]) -> bool:
        if not self._may_be_unquoted or self._header.has_quotes or '"' not in line:
            return False
        written = self._split(line)
        if self._header.fits(written) and not self._header.fits(cells):
            return True
        if any(each == f'"{cell}"' for each, cell in zip(written, cells, strict=False)):
            self._note_once(f"the quotes around a cell on line {number} are dropped, as in CSV")
        return False

    def _note_once(self, what: str) -> None:
        if not self._has_noted:
            self._note(f"{self._name}: {what}. {_SAY_WHICH}.")
        self._has_noted = True
