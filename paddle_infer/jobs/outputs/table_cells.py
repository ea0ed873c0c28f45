"""Writes values as cells that a spreadsheet shows as they are, and never runs."""

import csv
import re
from collections.abc import Iterable
from typing import TextIO

from paddle_infer.jobs import exact_json

# Some spreadsheets trim a cell first, and some take the full-width signs too.
_LIKE_FORMULA = re.compile(r"[\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NEGATIVE_NUMBER = re.compile(r" *-(?:[0-9]+(?:[.,][0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)? *")
_ANY_DELIMITER = re.compile(r"[,;\t]")


def cell_text(value: object) -> str:
    """Text stays as it is, null is empty, and any other value is JSON. An apostrophe disarms a formula."""
    if value is None:
        return ""
    text = value if isinstance(value, str) else exact_json.dumps(value, ensure_ascii=False)
    # A lone surrogate has no UTF-8, and pandas ends a cell at a NUL.
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\u0000")
    return f"'{text}" if _LIKE_FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


class CellWriter:
    """Starts the file with a byte-order mark, without which Excel does not read UTF-8."""

    def __init__(self, file: TextIO, delimiter: str) -> None:
        file.write("\ufeff")
        self._plain = csv.writer(file, delimiter=delimiter)
        self._quoted = csv.writer(file, delimiter=delimiter, quoting=csv.QUOTE_ALL)
        self._delimiter = delimiter
        self.longest_cell = 0

    def write(self, values: Iterable[object]) -> None:
        cells = [cell_text(value) for value in values]
        self.longest_cell = max([self.longest_cell, *map(len, cells)])
        # A spreadsheet may split at other delimiters too, and so start a formula in the middle of an unquoted cell.
        could_split = _ANY_DELIMITER.search("".join(cells).replace(self._delimiter, ""))
        (self._quoted if could_split else self._plain).writerow(cells)
