"""A prompt file or stdin: which format it has, and its rows."""

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.columns import PromptColumns
from paddle_infer.jobs.inputs.conversations import MESSAGES, is_conversation
from paddle_infer.jobs.inputs.decoding import Text
from paddle_infer.jobs.inputs.json_rows import json_rows, looks_like_json
from paddle_infer.jobs.inputs.row import Row, encoding_error
from paddle_infer.jobs.inputs.table_headers import find_headers, fits_header
from paddle_infer.jobs.inputs.table_rows import table_rows
from paddle_infer.jobs.inputs.template import Template
from paddle_infer.validation import check_choice

FORMATS = ("text", "jsonl", "json", "csv", "tsv")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}


def _to_stderr(note: str) -> None:
    print(note, file=sys.stderr)


class _Blanks:
    """Points out the first blank row, if another row follows it."""

    def __init__(self, name: str, note: Callable[[str], None] | None) -> None:
        self._name, self._note = name, note
        self._line: int | None = None

    def add(self, line: int) -> None:
        self._line = self._line or line

    def note_before_row(self) -> None:
        if self._line and self._note:
            self._note(
                f"{self._name}: line {self._line} is blank. Blank rows are skipped, so the later ones move up in the "
                "output. --table lists the place of each."
            )
            self._note = None


@dataclass(frozen=True)
class PromptFile:
    path: str  # "-" is stdin.
    format: str | None = None
    column: str | None = None
    encoding: str | None = None
    quoting: str | None = None
    template: Template | None = None
    chat: bool = False  # Whether a row may hold a conversation.
    notes_blanks: bool = False  # For an output whose rows are known only by their places.

    def __post_init__(self) -> None:
        if self.format is not None:
            check_choice("--input-format", self.format, FORMATS)
        if self.quoting is not None:
            check_choice("--input-quoting", self.quoting, ("csv", "none"))
        if self.column is not None and not self.column.strip():
            raise RequestError("--prompt-column is empty. Give the name of the column that holds the prompts.")
        if self.column is not None and self.template:
            raise RequestError("--template names its own columns. Leave out --prompt-column.")

    @property
    def name(self) -> str:
        return "stdin" if self.path == "-" else self.path

    def rows(self, note: Callable[[str], None] = _to_stderr) -> Iterator[Row]:
        """A row that is bad carries its error. What makes the whole file unreadable is raised."""
        if self.path == "-" and sys.stdin is None:
            raise RequestError("Cannot read stdin, as it is closed. Give --input a file.")
        try:
            with nullcontext(sys.stdin.buffer) if self.path == "-" else open(self.path, "rb") as stream:
                blanks = _Blanks(self.name, note if self.notes_blanks else None)
                for row in self._checked(self._parse(Text(stream, self.name, self.encoding), note, blanks.add), note):
                    blanks.note_before_row()
                    yield row
        except OSError as error:
            if "://" in self.path:
                raise RequestError(
                    f"{self.path} is a URL, and none is fetched. Download the file, or pipe it into `--input -`."
                ) from None
            raise RequestError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from None
        except UnicodeError:
            raise RequestError(
                f"{self.name} is cut off, damaged, or not in the encoding that it seems to have. Save it again as "
                "UTF-8, or name its encoding with --input-encoding."
            ) from None

    def count(self) -> int | None:
        """Reads a file through, so that its faults show before any work is done. A pipe can be read only once."""
        if self._is_pipe():
            return None
        count, first_error, any_good = 0, None, False
        for row in self.rows(note=lambda _: None):
            count, first_error, any_good = count + 1, first_error or row.error, any_good or not row.error
        if count and not any_good:
            raise RequestError(f"No row of {self.name} can be used. {first_error}")
        return count

    def is_same_file(self, other: Path | IO[Any]) -> bool:
        """Through any link or redirection. A terminal may well be both read and written, so it does not count."""
        with suppress(OSError, ValueError, AttributeError):
            own = os.fstat(sys.stdin.fileno()) if self.path == "-" else os.stat(self.path)
            theirs = os.stat(other) if isinstance(other, Path) else os.fstat(other.fileno())
            return stat.S_ISREG(own.st_mode) and os.path.samestat(own, theirs)
        return False

    def _is_pipe(self) -> bool:
        return self.path == "-" or (os.path.exists(self.path) and not os.path.isfile(self.path))

    def _checked(self, rows: Iterator[Row], note: Callable[[str], None]) -> Iterator[Row]:
        """The first row stands for the others, in what must be said before any work is done."""
        if (first := next(rows, None)) is None:
            return
        # A row that could not be read has just the template's first column, and says nothing about the others.
        if self.template and self._is_pipe() and list(first.fields) != self.template.columns[:1]:
            self.template.check(first.fields, f"The first row of {self.name}")
        if self._columns.may_be_messages and "prompt" in first.fields and is_conversation(first.fields.get(MESSAGES)):
            note(f'{self.name}: "prompt" is used where a row has one. For "messages", give --prompt-column messages.')
        yield first
        yield from rows

    @property
    def _columns(self) -> PromptColumns:
        return PromptColumns(self.column, self.template, self.chat)

    def _parse(self, text: Text, note: Callable[[str], None], on_blank: Callable[[int], None]) -> Iterator[Row]:
        columns = self._columns
        kind = self.format or _SUFFIXES.get(Path(self.path).suffix.lower()) or self._detect(text.head, note)
        if kind in ("csv", "tsv"):
            return table_rows(text, self.name, columns, note, kind == "tsv", self.quoting, on_blank)
        if self.quoting is not None:
            raise RequestError("--input-quoting is for CSV and TSV. Leave it out, or give another --input-format.")
        if kind in ("json", "jsonl"):
            return json_rows(text, self.name, columns, says_lines=kind == "jsonl")
        if self.column is not None:
            raise RequestError("Text has no columns. Leave out --prompt-column, or give another --input-format.")
        if self.template:
            self.template.check(["prompt"], "A file of text")
        return _text_rows(text, columns, on_blank)

    def _detect(self, head: str, note: Callable[[str], None]) -> str:
        """For stdin, the content decides if it is clear. A file of any other name is text, unless a column is named."""
        columns = self._columns
        header = next(find_headers(head, columns.required), None)
        if header is None and columns.may_be_messages and '"role"' in head:
            header = next(find_headers(head, [MESSAGES]), None)
        kind = "json" if looks_like_json(head) else "csv" if header or columns.are_chosen else "text"
        if kind == "text" or columns.are_chosen:
            return kind
        if self.path != "-":
            note(f"{self.name} is read as a prompt on each line. If it is {kind.upper()}, give --input-format {kind}.")
            return "text"
        if kind == "csv" and header and (header.title_lines or not fits_header(head, header, self.quoting)):
            raise RequestError(
                f"Line {header.line} of stdin could be a prompt, or the header of a table. Give --input-format text "
                "or --input-format csv."
            )
        note(f"stdin is read as {'JSON' if kind == 'json' else 'a table'}. If it is not, give --input-format text.")
        return kind


def _text_rows(text: Text, columns: PromptColumns, on_blank: Callable[[int], None]) -> Iterator[Row]:
    for number, line in enumerate(text.lines(), 1):
        if line.strip():
            prompt, place = line.rstrip("\n"), f"Line {number}"
            error = encoding_error(prompt, place)
            yield Row({"prompt": prompt}, prompt, error) if error else columns.text_row(prompt, place)
        else:
            on_blank(number)
