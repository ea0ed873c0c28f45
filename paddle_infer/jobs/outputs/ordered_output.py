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
from paddle_infer.jobs.outputs.destinations import check_working_file, creation_mode, open_output, partial_path
from paddle_infer.jobs.outputs.result_files import Record, json_line
from paddle_infer.jobs.outputs.resumable import ResumableOutput, open_resumable
from paddle_infer.jobs.outputs.write_errors import write_errors

_CHECKSUM = "checksum"
# In the partial file, a user's field of such a name has one more underscore, which keeps it apart from ours.
_CLASHING = re.compile(rf"_*({_CHECKSUM}|settings)")


class OrderedOutput:
    """Until the end, records are in NAME.partial, each with the run's settings and a checksum of its input row."""

    def __init__(self, partial: Path, file: ResumableOutput) -> None:
        self._partial = partial
        self._file = file
        self.has_result = False  # Whether any row has not failed.

    def skip_done(self, rows: Iterator[Row]) -> tuple[int, int]:
        """Takes the rows that an earlier run wrote off the input. Returns their number, and how many of them failed."""
        done = failed = 0
        for earlier in self._file.earlier_rows():
            done, failed = done + 1, failed + ("error" in earlier)
            if (row := next(rows, None)) is None or not _is_made_from(earlier, row):
                raise RequestError(
                    f"{self._partial} is from a run on another input: they differ at prompt {done}. Use the same "
                    "input, name another output, or delete that file to start again."
                )
        self._file.note_unchecked_rows()
        self.has_result = failed < done
        return done, failed

    def append(self, row: Row, record: Record) -> None:
        kept = {f"_{name}" if _CLASHING.fullmatch(name) else name: value for name, value in record.items()}
        self._file.append({_CHECKSUM: _checksum(exact_json.dumps([row.fields, row.prompt]))} | kept)
        self.has_result |= "error" not in record


@contextmanager
def open_ordered(path: Path, settings: dict[str, Any], answer: str) -> Iterator[OrderedOutput]:
    """What is at the path is replaced only once every row is done, and only if some row has a result."""
    if os.path.isdir(path):
        raise RequestError(f"The output {path} is a folder. Name a file.")
    _, partial, finishing = touched_paths(path)
    check_working_file(partial)
    check_working_file(finishing)
    with write_errors(path):
        mode = creation_mode(path)
    with open_resumable(partial, _CHECKSUM, settings, answer, mode) as file:
        yield (output := OrderedOutput(partial, file))
        if output.has_result:
            with open_output(path, finishing) as finished:
                for record in file.earlier_rows():
                    print(json_line(_finished(record)), file=finished)
    with write_errors(partial):
        partial.unlink(missing_ok=True)


def touched_paths(path: Path) -> tuple[Path, Path, Path]:
    """The output, the file that grows as rows come, and the one that is renamed at the end."""
    partial = partial_path(path)
    return path, partial, partial_path(partial)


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
