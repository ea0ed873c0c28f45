"""One row of a prompt file, whatever its format."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

# A quote that is never closed would otherwise draw the whole file into memory.
MOST_ROW_CHARACTERS = 1 << 25
MOST_DEPTH = 100  # Of a prompt's JSON, which can nest deeper than pickle can.
# The line that a table or JSON has before and after it when it is copied from a chat.
FENCE = r"[ \t]*```\w*[ \t]*"
UNDECODED = re.compile("[\udc80-\udcff]")  # A byte that the encoding does not have.

_PADDING = re.compile(r"^[\s\ufeff\u200b]+|[\s\ufeff\u200b]+$")


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]  # Carried through to the output.
    prompt: Any = None  # A string or a list, unless there is an error.
    error: str | None = None
    cell_spans: tuple[tuple[int, int], ...] = ()  # Where in the prompt a template has put cells.


def shallow(prompt: Any, depth: int = MOST_DEPTH) -> Any:
    """A copy without what is nested deeper."""
    if isinstance(prompt, list):
        return [shallow(each, depth - 1) for each in prompt] if depth else []
    if isinstance(prompt, dict):
        return {name: shallow(each, depth - 1) for name, each in prompt.items()} if depth else {}
    return prompt


def unpadded(name: str) -> str:
    return _PADDING.sub("", name)


def named_like(column: str, names: Iterable[str]) -> list[int]:
    """The places of the names that differ from the column's only in letter case, spacing and how accents are coded."""
    folded = _folded(column)
    return [place for place, name in enumerate(names) if len(name) < 1000 and _folded(name) == folded]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", " ".join(unpadded(name).split())).casefold()


def matching(column: str, fields: dict[str, Any]) -> list[str]:
    """The names of the fields that could be the column. Its exact spelling outranks the others."""
    names = list(fields)
    return [column] if column in fields else [names[place] for place in named_like(column, names)]


def nearest_name(column: str, names: Iterable[str]) -> str:
    """A question for an error, with a space before it. It is empty if no name is close to the column's."""
    spelling = {_folded(name): name for name in names if len(name) < 1000}
    nearest = difflib.get_close_matches(_folded(column), spelling, 1)
    return f" Did you mean {unpadded(spelling[nearest[0]])!r}?" if nearest else ""


def encoding_error(text: str, place: str) -> str | None:
    if "\0" in text:
        return f"{place} has NUL bytes. Save the file as UTF-8 text, or name its encoding with --input-encoding."
    if "\u0a00" in text:  # No character has this code. It is a line end with its two bytes swapped.
        return f"{place} is UTF-16 in the other byte order. Give --input-encoding utf-16-le or utf-16-be."
    if undecoded := UNDECODED.search(text):
        return (
            f"{place} is not Unicode text: it has the byte 0x{ord(undecoded[0]) & 0xFF:02X}. Save the file as UTF-8, "
            "or name its encoding with --input-encoding, such as cp1252 or gb18030."
        )
    return None


def quoted(names: Iterable[str], width: int = 120) -> str:
    """For a message of one short line."""
    listed = ", ".join(map(repr, names))
    return listed if len(listed) <= width else f"{listed[:width]}..."
