"""Finds a table's header by the columns that it must name, and names its fields."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.columns import PromptColumns
from paddle_infer.jobs.inputs.conversations import MESSAGES
from paddle_infer.jobs.inputs.row import encoding_error, named_like, nearest_name, quoted, unpadded
from paddle_infer.jobs.inputs.table_records import NO_DELIMITER, Header, RecordReader

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_MOST_HEADER_LINES = 100
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*', re.IGNORECASE)


def find_headers(head: str, columns: Sequence[str]) -> Iterator[Header]:
    """The lines near the start that name all the columns. Whichever delimiter sets them apart is the file's."""
    delimiters, title_lines, header_end = _DELIMITERS, 0, 0
    lines = head.split("\n")
    for number, line in enumerate(lines, 1):
        if number <= header_end:
            continue
        if declared := _SEPARATOR_LINE.fullmatch(line):
            delimiters = declared[1]
        elif line.strip(f'{delimiters}" ') and title_lines <= _MOST_TITLE_LINES:
            wrapped = _until_quotes_close(lines[number - 1 : number - 1 + _MOST_HEADER_LINES])
            splits = {each: _wrapped_cells(wrapped, each, columns) or _split(line, each) for each in delimiters}
            fitting = [each for each, cells in splits.items() if _names_all(cells, columns)]
            if fitting:
                delimiter = max(fitting, key=lambda each: len(splits[each]))
                cells = splits[delimiter]
                header_end = number + "".join(cells).count("\n")
                is_spaced = "\n".join(lines[number - 1 : header_end]).count(f"{delimiter} ") >= len(cells) - 1 > 0
                # With one column, a comma can only be part of the text.
                delimiter = delimiter if len(cells) > 1 else NO_DELIMITER
                yield Header(header_end, cells, delimiter, is_spaced, title_lines, has_quotes=line.startswith('"'))
            title_lines += 1


def _names_all(cells: list[str], columns: Sequence[str]) -> bool:
    return all(named_like(column, cells) for column in columns)


def _until_quotes_close(lines: list[str]) -> list[str]:
    quotes = itertools.accumulate(line.count('"') for line in lines)
    return lines[: next((end for end, count in enumerate(quotes, 1) if count % 2 == 0), 1)]


def _wrapped_cells(lines: list[str], delimiter: str, columns: Sequence[str]) -> list[str]:
    """The cells of a header in which a quoted name has a line break, as a spreadsheet saves it, or else none."""
    if len(lines) == 1:
        return []
    try:
        cells = next(
            csv.reader(["\n".join(lines)], delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True)
        )
    except (csv.Error, ValueError):
        return []
    # If the first line is a whole header by itself, a stray quote in it may have swallowed rows.
    has_rows = _names_all(_split(lines[0], delimiter), columns) and any(
        cell.count(delimiter) >= max(1, len(cells) - 1) for cell in cells if "\n" in cell
    )
    return cells if not has_rows and _names_all(cells, columns) else []


def fits_header(head: str, header: Header, quoting: str | None) -> bool:
    """Whether the first record is as wide as a header of several columns, which prose hardly ever is."""
    lines = head.splitlines(keepends=True)[header.line :]
    records = RecordReader(header, "stdin", lambda _: None, quoting=quoting).records(lines)
    cells = next((record.cells for record in records if record.source.strip()), None)
    return len(cells or ()) == len(header.cells) > 1


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=delimiter != " "))
    except (csv.Error, ValueError):
        return []


def choose_header(head: str, name: str, columns: PromptColumns) -> Header:
    headers = list(find_headers(head, columns.required))
    if not headers and columns.may_be_messages:
        headers = list(find_headers(head, [MESSAGES]))
    first, second, *_ = *headers, None, None
    if first is None:
        raise RequestError(_no_header_error(head, name, columns))
    if columns.template and first.title_lines:
        # A misspelt column may happen to be a cell of an early row.
        above = next(
            each for each in find_headers(head, []) if len(each.names) >= len(first.names) or each.line >= first.line
        )
        if above.line < first.line and len(above.names) > 1:
            columns.template.check(above.names, f"The header of {name}, on line {above.line},")
    if second and second.title_lines == first.title_lines + 1 and len(first.names) == 1 < len(second.names):
        raise RequestError(
            f"In {name}, both line {first.line} and line {second.line} could be the header. Delete the first if it "
            "is a title, or put the second in quotes if it is a prompt."
        )
    if error := encoding_error("".join(first.cells), f"The header of {name}"):
        raise RequestError(error)
    return first


def _no_header_error(head: str, name: str, columns: PromptColumns) -> str:
    line = next(line for line in head.split("\n") if line.strip())
    if error := encoding_error(line, f"The start of {name}"):
        return error
    if columns.template and (error := columns.template.missing_error(_likeliest_names(head, columns.required), name)):
        return error
    column = columns.required[0]
    guess = nearest_name(column, _likeliest_names(head, [column])) or nearest_name(column, [line])
    return (
        f"{name} has no header with a column {column!r}; it starts with {quoted([line])}.{guess} Add a header, "
        "name the column with --prompt-column or several with --template, or give --input-format text for a prompt "
        "on each line."
    )


def _likeliest_names(head: str, columns: Sequence[str]) -> list[str]:
    """For a message, where no line names all the columns: the first that names the most, or else has several cells."""
    lines = [each for column in columns for each in find_headers(head, [column])] or list(find_headers(head, []))
    ranks = [
        (sum(bool(named_like(column, each.cells)) for column in columns), len(each.names) > 1, -each.line)
        for each in lines
    ]
    return lines[ranks.index(max(ranks))].names if lines else []


def field_names(header: Header, name: str, columns: PromptColumns) -> list[str]:
    """One for each cell, and all different. Only the prompt's own column is respelt."""
    chosen = {
        _place(header, name, column, columns): column for column in columns.required if named_like(column, header.cells)
    }
    if not chosen:
        chosen = {_place(header, name, MESSAGES, columns): MESSAGES}
    names = [unpadded(cell) for cell in header.cells]
    if columns.template:
        chosen = {place: names[place] for place in chosen}
    taken = set(chosen.values())
    for place, written in enumerate(names):
        field = written or f"column_{place + 1}"
        while field in taken or (field != written and field in names):
            field = f"{field}_{place + 1}"
        names[place] = chosen.get(place, field)
        taken.add(names[place])
    return names


def _place(header: Header, name: str, column: str, columns: PromptColumns) -> int:
    """If the user named the column, its exact spelling decides among several."""
    places, is_named = named_like(column, header.cells), columns.named or columns.template
    exact = [place for place in places if is_named and unpadded(header.cells[place]) == column]
    if len(exact or places) > 1:
        what, how = (repr(column), "in --template") if columns.template else ("the prompt", "as --prompt-column")
        raise RequestError(
            f"{name} has {len(places)} columns that could be {what}: "
            f"{quoted(header.cells[place] for place in places)}. Rename all but one, or give the exact spelling of "
            f"one {how}."
        )
    return (exact or places)[0]
