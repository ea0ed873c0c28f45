"""Reads CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from paddle_infer.cli.prompts.decoding import Text
from paddle_infer.cli.prompts.row import FENCE, MOST_ROW_CHARACTERS, Row, encoding_error, named_like, quoted, unpadded
from paddle_infer.errors import RequestError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"  # Not a character, so in no text.
_MOST_TITLE_LINES = 20
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    cells: list[str]
    delimiter: str
    is_spaced: bool  # As in "id, prompt", where the space belongs to the delimiter.
    title_lines: int = 0

    @property
    def names(self) -> list[str]:
        return [name for name in map(unpadded, self.cells) if name]


def find_headers(head: str, column: str) -> Iterator[Header]:
    """The lines near the start that name the column. Whichever delimiter sets its name apart is the file's."""
    delimiters, title_lines = _DELIMITERS, 0
    for number, line in enumerate(head.split("\n"), 1):
        if declared := _SEPARATOR_LINE.fullmatch(line):
            delimiters = declared[1]
        elif line.strip(f'{delimiters}" ') and title_lines <= _MOST_TITLE_LINES:
            splits = {each: _split(line, each) for each in delimiters}
            if fitting := [each for each, cells in splits.items() if named_like(column, cells)]:
                delimiter = max(fitting, key=lambda each: len(splits[each]))
                cells = splits[delimiter]
                is_spaced = line.count(f"{delimiter} ") >= len(cells) - 1 > 0
                # With one column, a comma can only be part of the text.
                yield Header(number, cells, delimiter if len(cells) > 1 else _NO_DELIMITER, is_spaced, title_lines)
            title_lines += 1


def fits_header(head: str, header: Header) -> bool:
    """Whether the first record is as wide as a header of several columns, which prose hardly ever is."""
    records = _records(head.splitlines(keepends=True)[header.line :], header)
    cells = next((cells for _, source, cells in records if source.strip()), None)
    return len(cells or ()) == len(header.cells) > 1


def table_rows(text: Text, name: str, column: str, is_named: bool, note: Callable[[str], None]) -> Iterator[Row]:
    """`is_named` says that the user chose the column, whose exact spelling then decides among several."""
    if not text.head.strip():
        return
    header = _header(text.head, name, column)
    names = _field_names(header, name, column, is_named)
    if header.title_lines:
        note(f"{name}: the header is on line {header.line}, and what is above it is skipped.")
    for line, source, cells in _records(itertools.islice(text.lines(), header.line, None), header):
        place = f"Line {line}"
        if cells is None:
            fix = 'Put the cell in quotes, and write a quote inside it as ""'
            yield Row({column: source}, error=f"{place} has a quote that is stray or never closed. {fix}.")
        elif any(map(str.strip, cells)) and not _repeats(header, cells) and not re.fullmatch(FENCE, source):
            # A column without a name counts only where it holds something.
            filled = zip(names, header.cells, cells, strict=False)
            fields = {field: cell for field, written, cell in filled if unpadded(written) or cell.strip()}
            if error := encoding_error(source, place) or _width_error(header, cells, place):
                yield Row({column: source}, error=error)
            else:
                yield Row(fields, fields[column])


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "))
    except (csv.Error, ValueError):
        return []


def _header(head: str, name: str, column: str) -> Header:
    first, second = itertools.islice(itertools.chain(find_headers(head, column), [None, None]), 2)
    if first is None:
        line = next(line for line in head.split("\n") if line.strip())
        raise RequestError(
            encoding_error(line, f"The start of {name}")
            or f"{name} has no header with a column {column!r}; it starts with {quoted([line])}. Add a header, "
            "name the column with --prompt-column, or give --input-format text for a prompt on each line."
        )
    if second and second.title_lines == first.title_lines + 1 and len(first.names) == 1 < len(second.names):
        raise RequestError(
            f"In {name}, both line {first.line} and line {second.line} could be the header. Delete the first if it "
            "is a title, or put the second in quotes if it is a prompt."
        )
    if error := encoding_error("".join(first.cells), f"The header of {name}"):
        raise RequestError(error)
    return first


def _field_names(header: Header, name: str, column: str, is_named: bool) -> list[str]:
    """One for each cell, and all different."""
    places = named_like(column, header.cells)
    exact = [place for place in places if is_named and unpadded(header.cells[place]) == column]
    if len(exact or places) > 1:
        raise RequestError(
            f"{name} has {len(places)} columns that could be the prompt: "
            f"{quoted(header.cells[place] for place in places)}. Rename all but one, or give the exact spelling of "
            "one as --prompt-column."
        )
    [chosen] = exact or places
    names = [unpadded(cell) for cell in header.cells]
    taken = {column}
    for place, written in enumerate(names):
        field = written or f"column_{place + 1}"
        while field in taken or (field != written and field in names):
            field = f"{field}_{place + 1}"
        names[place] = column if place == chosen else field
        taken.add(names[place])
    return names


def _repeats(header: Header, cells: list[str]) -> bool:
    """Joining files repeats their header. With one column, it could as well be a prompt."""
    return len(cells) == len(header.cells) > 1 and all(
        cell.strip() == name.strip() for cell, name in zip(cells, header.cells, strict=True)
    )


def _width_error(header: Header, cells: list[str], place: str) -> str | None:
    width = len(header.cells)
    if any(map(str.strip, cells[width:])) or any(map(unpadded, header.cells[len(cells) :])):
        return (
            f"{place} has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, but the header has {width}. Give "
            f"it one for each column, and put a cell that holds {header.delimiter!r} or a line break in quotes."
        )
    return None


def _records(lines: Iterable[str], header: Header) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each record's line, text and cells. After a bad quote there are no cells, and the next line is read afresh."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    unread, taken, again = iter(lines), list[str](), deque[str]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(unread, ""):
            taken.append(line)
            yield line

    number = header.line + 1
    while True:
        cells: list[str] | None
        try:
            reader = csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            # Many programs that write tabs never quote, so there a quote is only text.
            cells = taken[0].rstrip("\n").split("\t") if header.delimiter == "\t" else None
        yield number, "".join(taken).removesuffix("\n"), cells
        number += len(taken)
        taken.clear()
