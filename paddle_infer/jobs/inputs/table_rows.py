"""Reads CSV and TSV as spreadsheets and people write them. Every cell stays text."""

import itertools
import re
from collections.abc import Callable, Iterator

from paddle_infer.jobs.inputs.columns import PromptColumns
from paddle_infer.jobs.inputs.decoding import Text
from paddle_infer.jobs.inputs.row import FENCE, MOST_ROW_CHARACTERS, Row, encoding_error, unpadded
from paddle_infer.jobs.inputs.table_headers import choose_header, field_names
from paddle_infer.jobs.inputs.table_records import Header, RecordReader


def table_rows(
    text: Text,
    name: str,
    columns: PromptColumns,
    note: Callable[[str], None],
    says_tabs: bool = False,
    quoting: str | None = None,
    on_blank: Callable[[int], None] = lambda _: None,
) -> Iterator[Row]:
    if not text.head.strip():
        return
    header = choose_header(text.head, name, columns)
    names = field_names(header, name, columns)
    if header.title_lines:
        note(f"{name}: the header is on line {header.line}, and what is above it is skipped.")
    reader = RecordReader(header, name, note, says_tabs, quoting)
    for line, source, cells in reader.records(itertools.islice(text.lines(), header.line, None)):
        place = f"Line {line}"
        if cells is None:
            yield columns.unread_row(source, _parse_error(source, place))
        elif not any(map(str.strip, cells)):
            on_blank(line)
        elif not _repeats(header, cells) and not re.fullmatch(FENCE, source):
            # A column without a name counts only where it holds something.
            filled = zip(names, header.cells, cells, strict=False)
            fields = {field: cell for field, written, cell in filled if unpadded(written) or cell.strip()}
            if error := encoding_error(source, place) or _width_error(header, cells, source, line):
                yield columns.unread_row(source, error)
            else:
                yield columns.row(fields, place)


def _repeats(header: Header, cells: list[str]) -> bool:
    """Joining files repeats their header. With one column, it could as well be a prompt."""
    return len(cells) == len(header.cells) > 1 and all(
        cell.strip() == name.strip() for cell, name in zip(cells, header.cells, strict=True)
    )


def _parse_error(source: str, place: str) -> str:
    if len(source) > MOST_ROW_CHARACTERS:
        return f"{place} has more than {MOST_ROW_CHARACTERS} characters. Shorten it."
    return (
        f'{place} has a quote that is stray or never closed. Put the cell in quotes and write a quote inside it as "", '
        "or give --input-quoting none."
    )


def _width_error(header: Header, cells: list[str], source: str, line: int) -> str | None:
    if header.fits(cells):
        return None
    last = line + source.count("\n")
    place = f"Line {line}" if last == line else f"The row that quotes make of lines {line} to {last}"
    return (
        f"{place} has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, but the header has {len(header.cells)}. "
        f"Give it one for each column, and put a cell that holds {header.delimiter!r} or a line break in quotes."
    )
