"""Image files, whose records are appended to the output. A later run does only the images that have none."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paddle_infer.errors import RequestError, some_of
from paddle_infer.jobs.inputs.image_files import find_images, identity
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.checksums import image_checksum
from paddle_infer.jobs.outputs.held_failures import WriteRecord, holding_failures
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.resumable import ResumableOutput, open_resumable
from paddle_infer.jobs.task import NumberedRow
from paddle_infer.progress import progress_bar

_FILE_FIELDS = ("file_bytes", "file_checksum")


class ImageWorklist:
    def __init__(self, sources: list[str], output: Path | None) -> None:
        """Searches the folders among the sources, and refuses what it can before a model is loaded."""
        if not any(map(os.path.lexists, sources)):
            raise RequestError(f"There is no file or folder {sources[0]!r}. Check the path.")
        found = find_images(sources)
        if not found.paths:
            raise RequestError(
                f"There are no images in {', '.join(sources)}. Hidden files and other extensions are skipped, "
                "so name such a file itself."
            )
        self.skipped = found.skipped
        self._paths = found.paths
        self._output = output
        self._summaries: dict[str, Record] = {}  # By `identity`, of every image that is done.
        self._write: WriteRecord | None = None

    @contextmanager
    def opened(self, job: Job) -> Iterator[None]:
        """Locks the output, and reads what earlier runs wrote to it."""
        if self._output is None:
            yield
            return
        with open_resumable(self._output, "image", job.settings(), job.task.answer_field) as file:
            self._read_earlier(file)
            has_result = any("error" not in each for each in self._summaries.values())
            with holding_failures(file.append, has_result) as self._write:
                yield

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
        self._summaries[identity(row.prompt)] = _summary(record)

    def summaries(self) -> list[Record]:
        """Once the job has run: each image's path with its text or its error, whichever run did it."""
        return [self._summaries[key] | {"image": path} for key, path in self._paths.items()]

    def _read_earlier(self, file: ResumableOutput) -> None:
        paths, earlier, others = self._paths, self._summaries, []
        for record in file.earlier_rows():
            if (key := identity(str(record["image"]))) in paths:
                earlier[key] = _summary(record)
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
    """What is kept of every record until the end of the run."""
    kept = {name: record[name] for name in ("text", "finish_reason", "error", *_FILE_FIELDS) if name in record}
    return kept | {"candidates": [_summary(each) for each in record.get("candidates", [])]}


def _file_fields(path: str) -> Record:
    """The size and the checksum, by which a later run knows the image."""
    fields: Record = dict.fromkeys(_FILE_FIELDS)
    with suppress(OSError):
        fields["file_bytes"] = os.path.getsize(path)
        if os.path.isfile(path):  # A pipe can be read only once.
            fields["file_checksum"] = image_checksum(path)
    return fields
