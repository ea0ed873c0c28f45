"""An output with a row for each row of the input, in order, which a killed run continues."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddle_infer.cli.outputs.result_files import json_line, open_output, partial_path, write_errors
from paddle_infer.cli.outputs.resumable import ResumableOutput, open_resumable
from paddle_infer.cli.prompts.row import Row
from paddle_infer.errors import RequestError

_CHECKSUM = "checksum"
# In the partial file, a user's field of such a name has one more underscore, which keeps it apart from ours.
_CLASHING = re.compile(rf"_*({_CHECKSUM}|settings)")


class OrderedOutput:
    """Until the end, rows are in NAME.partial, each with the run's settings and a checksum of its input row."""

    def __init__(self, partial: Path, file: ResumableOutput) -> None:
        self._partial = partial
        self._file = file

    def skip_done(self, rows: Iterator[Row]) -> tuple[int, int]:
        """Takes the rows that an earlier run wrote off the input. Returns their number, and how many of them failed."""
        done = failed = 0
        for earlier in self._file.earlier_rows():
            done, failed = done + 1, failed + ("error" in earlier)
            if (row := next(rows, None)) is None or _checksum(row) != earlier[_CHECKSUM]:
                raise RequestError(
                    f"{self._partial} is from a run on another input: they differ at prompt {done}. Use the same "
                    "input, name another output, or delete that file to start again."
                )
        return done, failed

    def append(self, row: Row, written: dict[str, Any]) -> None:
        kept = {f"_{name}" if _CLASHING.fullmatch(name) else name: value for name, value in written.items()}
        self._file.append({_CHECKSUM: _checksum(row)} | kept)


@contextmanager
def open_ordered(path: Path, settings: dict[str, Any], answer: str) -> Iterator[OrderedOutput]:
    """What is at the path is replaced only once every row is done."""
    if os.path.isdir(path):
        raise RequestError(f"The output {path} is a folder. Name a file.")
    _, partial, finishing = touched_paths(path)
    with open_resumable(partial, _CHECKSUM, settings, answer) as file:
        yield OrderedOutput(partial, file)
        with open_output(path, finishing) as finished:
            for row in file.earlier_rows():
                del row[_CHECKSUM], row["settings"]
                plain = {name[1:] if _CLASHING.fullmatch(name) else name: value for name, value in row.items()}
                print(json_line(plain), file=finished)
            finished.flush()
            os.fsync(finished.fileno())  # Before the only other copy goes.
    with write_errors(partial):
        partial.unlink(missing_ok=True)


def touched_paths(path: Path) -> tuple[Path, Path, Path]:
    """The output, the file that grows as rows come, and the one that is renamed at the end."""
    partial = partial_path(path)
    return path, partial, partial_path(partial)


def _checksum(row: Row) -> str:
    return hashlib.blake2b(json.dumps([row.fields, row.prompt]).encode(), digest_size=8).hexdigest()
