"""Image files, whose records are appended to the output. A later run does only the images that have none."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paddle_infer.errors import RequestError, some_of
from paddle_infer.jobs.inputs.image_files import find_images, identity
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.checksums import image_checksum
from paddle_infer.jobs.outputs.destinations import is_stream
from paddle_infer.jobs.outputs.held_failures import WriteRecord, holding_failures
from paddle_infer.jobs.outputs.partial_file import open_partial
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.resumable import ResumableOutput, open_resumable
from paddle_infer.jobs.outputs.table import Table, note_if_named_like_table
from paddle_infer.jobs.task import NumberedRow
from paddle_infer.progress import progress_bar

_FILE_FIELDS = ("file_bytes", "file_checksum")


class ImageWorklist:
    def __init__(self, sources: list[str], output: Path | None, table: Table | None = None) -> None:
        """Searches the folders among the sources, and refuses what it can before a model is loaded."""
        if not any(map(os.path.lexists, sources)):
            raise RequestError(f"There is no file or folder {sources[0]!r}. Check the path.")
        if table:
            table.check_apart_from("--output", output)
        found = find_images(sources)
        if not found.paths:
            raise RequestError(
                f"There are no images in {', '.join(sources)}. Hidden files and other extensions are skipped, "
                "so name such a file itself."
            )
        self.skipped = found.skipped
        self._paths = found.paths
        self.destination = output or (table.path if table else None)  # Without one, the command prints the results.
        self._output = output
        self._table = table
        self._summaries: dict[str, Record] = {}  # By `identity`, of every image that is done.
        self._write: WriteRecord | None = None

    @contextmanager
    def opened(self, job: Job) -> Iterator[None]:
        """Locks the output, and reads what earlier runs wrote. The table is written if the block has no error."""
        if self.destination is None:
            yield
            return
        note_if_named_like_table(self._output)
        settings, answer = job.settings(), job.task.answer_field
        with ExitStack() as stack:
            files = []  # The first is the one to resume from.
            if self._table and (self._output is None or is_stream(self._output)):
                files.append(stack.enter_context(open_partial([self._table.path], "image", settings, answer)))
            if self._output:
                files.append(stack.enter_context(open_resumable(self._output, "image", settings, answer)))
            self._read_earlier(files[0])
            for stream in files[1:]:  # It gets every row.
                for record in files[0].earlier_rows():
                    stream.append(record)

            def write(record: Record) -> None:
                for file in files:
                    file.append(record)

            with holding_failures(write, self._has_result()) as self._write:
                yield
            if self._table and self._has_result():
                self._table.write(self._table_records, answer)

    def remaining_count(self) -> int:
        return len(self._paths) - len(self._summaries)

    def remaining(self) -> Iterator[NumberedRow]:
        for number, (key, path) in enumerate(self._paths.items()):
            if key not in self._summaries:
                # The checksum is taken before the image is read, so that no later change can pass as done.
                yield number, Row(_file_fields(path), path)

    def add(self, row: Row, record: Record) -> None:
        if self._write:
            self._write(record)
        self._summaries[identity(row.prompt)] = self._kept(record)

    def summaries(self) -> list[Record]:
        """Once the job has run: each image's path with its text or its error, whichever run did it."""
        return [self._summaries[key] | {"image": path} for key, path in self._paths.items()]

    def _has_result(self) -> bool:
        return any("error" not in each for each in self._summaries.values())

    def _kept(self, record: Record) -> Record:
        """What stays in memory until the end of the run. A table needs all of the result."""
        return _without(record, "settings") if self._table else _summary(record)

    def _table_records(self) -> Iterator[Record]:
        return ({"image": each["image"]} | _without(each, *_FILE_FIELDS) for each in self.summaries())

    def _read_earlier(self, file: ResumableOutput) -> None:
        paths, earlier, others = self._paths, self._summaries, []
        for record in file.earlier_rows():
            if (key := identity(str(record["image"]))) in paths:
                earlier[key] = self._kept(record)
            else:
                others.append(str(record["image"]))
        file.note_unchecked_rows()
        if earlier:
            print(f"Resuming: the output has rows for {len(earlier)} of {len(paths)}.", file=sys.stderr)
        again = "(delete a row to have it done again)"
        note_paths(f"Failed in an earlier run {again}", [paths[key] for key in earlier if "error" in earlier[key]])
        changed = []
        with progress_bar("Checking earlier images", len(earlier)) as advance:
            for key, record in earlier.items():
                # A record from the first release has only the size.
                if any(record.get(name, now) != now for name, now in _file_fields(paths[key]).items()):
                    changed.append(paths[key])
                advance(1)
        note_paths(f"Changed since an earlier run {again}", changed)
        note_paths("Kept in the output, though not among this run's images", others)


def note_paths(what: str, paths: list[str]) -> None:
    if paths:
        print(f"{what}: {some_of(paths, 1)}.", file=sys.stderr)


def _summary(record: Record) -> Record:
    kept = {name: record[name] for name in ("text", "finish_reason", "error", *_FILE_FIELDS) if name in record}
    return kept | {"candidates": [_summary(each) for each in record.get("candidates", [])]}


def _without(record: Record, *names: str) -> Record:
    return {name: value for name, value in record.items() if name not in names}


def _file_fields(path: str) -> Record:
    """The size and the checksum, by which a later run knows the image."""
    fields: Record = dict.fromkeys(_FILE_FIELDS)
    with suppress(OSError):
        fields["file_bytes"] = os.path.getsize(path)
        if os.path.isfile(path):  # A pipe can be read only once.
            fields["file_checksum"] = image_checksum(path)
    return fields
