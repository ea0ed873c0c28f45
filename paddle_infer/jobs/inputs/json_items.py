"""Splits a JSON array, or objects one after another, into the text of each item, without reading the whole file."""

import itertools
import json
import re
from collections.abc import Iterator

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import FENCE, MOST_ROW_CHARACTERS

FILLER = rf"(?:{FENCE}|[ \t]*(?://.*|#.*)?)"  # A line that holds no data.
FILLER_LINES = re.compile(rf"(?:{FILLER}\n)*(?:{FILLER}\Z)?")

# The decoder sees only a window of the text, as each of its errors takes time in proportion to what it was given.
_FIRST_WINDOW = 1 << 12
_DECODER = json.JSONDecoder(parse_int=str)  # Python may refuse to convert a long integer.
_NOT_SPACE = re.compile(r"\S")
# An escaped quote opens no string. If it did, each one after a stray quote would search to the end of the line.
_STRING_OR_PUNCTUATION = re.compile(r'(?<!\\)"[^"\\\n]*(?:\\.[^"\\\n]*)*(?:"|\\?\Z)|[\[\]{},]')


def json_items(pieces: Iterator[str], name: str, is_array: bool) -> Iterator[tuple[int, str]]:
    """Each item's line and text. An item that is not valid JSON is among them, if its brackets match."""
    # A last newline ends the string that a stray quote on the last line opens.
    unread = _Unread(itertools.chain(pieces, ["\n"]))
    is_open, size = False, _FIRST_WINDOW
    while True:
        window = unread.peek(size)
        start = _skip_space(window, 0)
        separators = ",]" if is_open else "[" if is_array else ","
        if window.startswith(tuple(separators), start):
            is_open ^= window[start] in "[]"
            unread.skip(start + 1)
        elif (end := _item_end(window, start, separators)) is None:
            if len(window) == size <= MOST_ROW_CHARACTERS:
                size *= 2
                continue
            if len(window) < size and not is_open and FILLER_LINES.fullmatch(window.removesuffix("\x1a\n")):
                return
            break
        elif end == start or (is_array and not is_open and window[end - 1] == "}"):
            break
        else:
            yield unread.line + window.count("\n", 0, start), window[start:end].rstrip()
            unread.skip(end)
        size = _FIRST_WINDOW
    line = unread.line + window[:-1].count("\n", 0, start)
    raise RequestError(
        f"{name} is cut off, or has a stray bracket or quote, at or after line {line}, so its items cannot be told "
        "apart. Mend it there."
    )


def _item_end(window: str, start: int, separators: str) -> int | None:
    """None if the item may go on after the window. Only an object needs no separator after it."""
    try:
        value, end = _DECODER.raw_decode(window, start)
    except (ValueError, RecursionError):
        return _invalid_item_end(window, start, separators)
    if isinstance(value, dict) or window.startswith(tuple(separators), _skip_space(window, end)):
        return end
    return _invalid_item_end(window, start, separators)


def _invalid_item_end(window: str, start: int, separators: str) -> int | None:
    """No decoder goes on after an error, but a bad row must cost only itself. Returns `start` for a stray bracket."""
    depth = 0
    for token in _STRING_OR_PUNCTUATION.finditer(window, start):
        mark = window[token.start()]
        if depth == 0 and mark in separators:
            return token.start()
        depth += (mark in "[{") - (mark in "]}")
        if depth < 0:
            return start
        if depth == 0 and mark == "}":
            return token.end()
    return None


def _skip_space(window: str, position: int) -> int:
    found = _NOT_SPACE.search(window, position)
    return found.start() if found else len(window)


class _Unread:
    """The text that has not been split yet, and the line on which it starts."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces = pieces
        self._buffer, self._position = "", 0
        self.line = 1

    def peek(self, size: int) -> str:
        """Shorter only at the end of the text."""
        missing, more = self._position + size - len(self._buffer), []
        while missing > 0 and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            missing -= len(piece)
        if more:
            self._buffer, self._position = "".join([self._buffer[self._position :], *more]), 0
        return self._buffer[self._position : self._position + size]

    def skip(self, size: int) -> None:
        self.line += self._buffer.count("\n", self._position, self._position + size)
        self._position += size
