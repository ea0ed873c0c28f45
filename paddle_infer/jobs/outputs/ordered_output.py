"""An output with a record for each row of the input, in order, which a killed run continues."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.jobs import exact_json
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.destinations import check_working_file, open_output, touched_paths
from paddle_infer.jobs.outputs.layout import Layout
from paddle_infer.jobs.outputs.partial_file import open_partial
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.resumable import ResumableOutput
from paddle_infer.jobs.outputs.table import Table

_CHECKSUM = "checksum"
_ANY_ANSWER = (str, int, float, exact_json.Number, list, dict)
# In the partial file, a user's field of such a name has one more underscore, which keeps it apart from ours.
_CLASHING = re.compile(rf"_*({_CHECKSUM}|settings)")


class OrderedOutput:
    """Until the end, records are in NAME.partial, each with the run's settings and a checksum of its input row."""

    def __init__(self, file: ResumableOutput) -> None:
        self._file = file
        self.count = 0
        self.has_result = False  # Whether any row has not failed.

    def skip_done(self, rows: Iterator[Row]) -> Iterator[Record]:
        """Takes the rows that an earlier run wrote off the input, and yields their records."""
        for done, earlier in enumerate(self._file.earlier_rows(), 1):
            if (row := next(rows, None)) is None or not _is_made_from(earlier, row):
                raise RequestError(
                    f"{self._file.path} is from a run on another input: they differ at prompt {done}. Use the same "
                    "input, name another output, or delete that file to start again."
                )
            self.count = done
            self.has_result |= "error" not in earlier
            yield _finished(earlier)
        self._file.note_unchecked_rows()

    def records(self) -> Iterator[Record]:
        """All that are stored, whichever run wrote them."""
        return map(_finished, self._file.earlier_rows())

    def append(self, row: Row, record: Record) -> None:
        kept = {f"_{name}" if _CLASHING.fullmatch(name) else name: value for name, value in record.items()}
        self._file.append({_CHECKSUM: _checksum(exact_json.dumps([row.fields, row.prompt]))} | kept)
        self.count += 1
        self.has_result |= "error" not in record


@contextmanager
def open_ordered(
    output: Path | None, table: Table | None, settings: dict[str, Any], answer: str, layout: Layout
) -> Iterator[OrderedOutput]:
    """The output and the table are replaced only once every row is done, and only if some row has a result."""
    if output and os.path.isdir(output):
        raise RequestError(f"The output {output} is a folder. Name a file.")
    if output:
        check_working_file(touched_paths(output)[2])
    with open_partial([output, table.path if table else None], _CHECKSUM, settings, answer, _ANY_ANSWER) as file:
        yield (ordered := OrderedOutput(file))
        if ordered.has_result and output:
            with open_output(output, touched_paths(output)[2]) as finished:
                layout.write(output, finished, ordered.records, ordered.count)
        if ordered.has_result and table:
            table.write(lambda: layout.for_table(output, ordered.records), answer)


def _finished(record: Record) -> Record:
    del record[_CHECKSUM], record["settings"]
    return {name[1:] if _CLASHING.fullmatch(name) else name: value for name, value in record.items()}


def _is_made_from(earlier: Record, row: Row) -> bool:
    exact = exact_json.dumps([row.fields, row.prompt])
    if earlier[_CHECKSUM] == _checksum(exact):
        return True
    try:  # Rows without checksums of the model were made from numbers as Python rounds them.
        return "checksums" not in earlier["settings"] and earlier[_CHECKSUM] == _checksum(json.dumps(json.loads(exact)))
    except ValueError:
        return False


def _checksum(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
