"""A JSON Lines output that a later run continues."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import filelock

from paddle_infer.errors import RequestError
from paddle_infer.jobs import exact_json
from paddle_infer.jobs.outputs.destinations import is_stream, stream_target
from paddle_infer.jobs.outputs.result_files import json_line
from paddle_infer.jobs.outputs.run_settings import difference, lacks_checksums
from paddle_infer.jobs.outputs.write_errors import write_errors

AnswerType = type | tuple[type, ...]


class ResumableOutput:
    """Rows are only ever appended, so a kill can damage no more than the last line.

    Each row starts with the field `key` and ends with the run's `settings`, named as their flags are. As they are
    in the rows rather than beside the file, they survive copying, filtering and joining.
    """

    def __init__(
        self, path: Path, file: FileIO, key: str, settings: dict[str, Any], answer: str, answer_type: AnswerType
    ) -> None:
        self.path = path
        self._file = file
        self._key = key
        self._answer = answer  # The field that holds the result of a row that did not fail.
        self._answer_type = answer_type
        self._settings = json.loads(json.dumps(settings))  # As they are read back: a tuple as a list.
        self._cut_line_start: int | None = None
        self._lacks_newline = False
        self._has_unchecked_rows = False

    def earlier_rows(self) -> Iterator[dict[str, Any]]:
        """The whole rows of earlier runs. Read them all before appending: this refuses what must not be continued."""
        if is_stream(self.path):
            return
        with write_errors(self.path), self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                row = _parse(line)
                if row is None and self._is_cut_row(line, number):
                    self._cut_line_start = file.tell() - len(line)
                    return
                self._lacks_newline = not line.endswith(b"\n")
                if line.strip():
                    yield self._checked(row, number)

    def note_unchecked_rows(self) -> None:
        """Call it once the earlier rows have been read."""
        if self._has_unchecked_rows:
            print(
                f"{self.path} has rows from an earlier release. They record only the model's name, its config and "
                "samples of its weights, so a change in its other files is not noticed.",
                file=sys.stderr,
            )

    def append(self, row: dict[str, Any]) -> None:
        line = ("\n" * self._lacks_newline + json_line(row | {"settings": self._settings}) + "\n").encode()
        self.drop_cut_line()
        with write_errors(self.path):
            while line:
                line = line[self._file.write(line) :]
        self._lacks_newline = False

    def drop_cut_line(self) -> None:
        if self._cut_line_start is not None:
            with write_errors(self.path):
                self._file.truncate(self._cut_line_start)
            self._cut_line_start = None

    def _is_cut_row(self, line: bytes, number: int) -> bool:
        opening = f'{{"{self._key}": '.encode()
        written = line.rstrip(b"\0") if number > 1 else line  # A power cut can leave zeros after the last write.
        return not line.endswith(b"\n") and opening.startswith(written[: len(opening)])

    def _checked(self, row: Any, number: int) -> dict[str, Any]:
        is_ours = (
            isinstance(row, dict)
            and isinstance(row.get(self._key), str | list)
            and (
                isinstance(row["error"], str)
                if "error" in row
                else isinstance(row.get(self._answer), self._answer_type)
            )
            and isinstance(row.get("settings"), dict)
        )
        if not is_ours:
            raise RequestError(
                f"{self.path} cannot be continued: line {number} is not a row that this command wrote. "
                "Name another output, or delete the line or the file."
            )
        if differing := difference(row["settings"], self._settings):
            raise RequestError(
                f"{self.path} was written with {differing}. Use the same settings, name another output, or delete "
                "the file."
            )
        self._has_unchecked_rows |= lacks_checksums(row["settings"], self._settings)
        return row


@contextmanager
def open_resumable(
    path: Path,
    key: str,
    settings: dict[str, Any],
    answer: str = "text",
    mode: int = 0o666,
    answer_type: AnswerType = str,
) -> Iterator[ResumableOutput]:
    """A run that writes no row leaves the file as it was, or absent. `mode` is for a new file."""
    if os.path.isdir(path):
        raise RequestError(f"--output {path} is a folder. Name a file.")
    is_new = not os.path.exists(path)
    with write_errors(path):
        target = stream_target(path) if is_stream(path) else path
        file = FileIO(target, "a", opener=lambda name, flags: os.open(name, flags, mode))
    with file:
        if not is_stream(path):
            _lock(file, path)
        try:
            output = ResumableOutput(path, file, key, settings, answer, answer_type)
            yield output
            output.drop_cut_line()
        finally:
            if is_new and os.fstat(file.fileno()).st_size == 0:
                with suppress(OSError):
                    os.unlink(os.path.realpath(path))


def _lock(file: FileIO, path: Path) -> None:
    """Two runs at once would each add the missing rows.

    The lock is on the open file itself, so it needs no file of its own, and it ends with the process.
    """
    with suppress(OSError):  # Some network file systems have no locks.
        if not filelock.lock_descriptor(file.fileno(), blocking=False):
            raise RequestError(f"Another run is writing {path}. Wait for it, or name another output.")


def _parse(line: bytes) -> Any:
    try:
        return exact_json.loads(line)
    except (ValueError, RecursionError):
        return None
