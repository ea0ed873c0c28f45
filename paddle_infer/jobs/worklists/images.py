"""Images and pages, whose records are appended to the output. A later run does only those that have none."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paddle_infer.errors import RequestError, some_of
from paddle_infer.jobs.inputs.image_files import find_images, identity
from paddle_infer.jobs.inputs.pages import Page, PageLister, PageRanges, page_label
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
_WHOLE_FILE = 0  # In place of a page's number, for a document that fails as a whole.

_Key = tuple[str, int]  # A file's `identity`, and a page's number. A plain image is its own first page.


class ImageWorklist:
    def __init__(
        self, sources: list[str], output: Path | None, table: Table | None = None, ranges: PageRanges | None = None
    ) -> None:
        """Searches the folders among the sources, and refuses what it can before a model is loaded."""
        if not any(map(os.path.lexists, sources)):
            if sources[0].lower().startswith(("http://", "https://", "data:")):
                raise RequestError(
                    f"{sources[0][:200]!r} is a URL, and none is fetched. Download the image, as with `curl -O`, and "
                    "give the file's path."
                )
            raise RequestError(f"There is no file or folder {sources[0]!r}. Check the path.")
        if table:
            table.check_apart_from("--output", output)
        found = find_images(sources, with_pdfs=ranges is not None)
        if not found.paths:  # There are no photos whose results the PDFs could get mixed up with.
            found = find_images(sources, with_pdfs=True)
        if not found.paths:
            raise RequestError(
                f"There are no images in {', '.join(sources)}. Hidden files and other extensions are skipped, "
                "so name such a file itself."
            )
        self.skipped = [path for path in found.skipped if not _is_left_out_pdf(path)]
        self._places = {file: place for place, file in enumerate(found.paths)}
        self._pages: dict[_Key, Page] = {}
        lister = PageLister(ranges)
        with progress_bar("Counting pages", len(found.paths)) as advance:
            for file, path in found.paths.items():
                self._pages |= {_key(file, page): page for page in lister.pages(path)}
                advance(1)
        note_paths("Skipped, as PDFs beside images need --pages all", list(filter(_is_left_out_pdf, found.skipped)))
        note_paths("Only the first page is taken, as a TIFF's others need --pages all", lister.with_more_pages)
        note_paths("Shorter than --pages", lister.with_fewer_pages)
        self.destination = output or (table.path if table else None)  # Without one, the command prints the results.
        self._output = output
        self._table = table
        self._summaries: dict[_Key, Record] = {}  # Of every page that is done.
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
        return len(self._pages) - len(self._summaries)

    def remaining(self) -> Iterator[NumberedRow]:
        file_fields = functools.lru_cache(maxsize=1)(_file_fields)  # A document's pages follow one another.
        for (file, number), page in self._pages.items():
            if (file, number) not in self._summaries:
                # Seeds follow from this, so neither --pages nor another file's length may change it.
                row_number = self._places[file] + (max(number - 1, 0) << 32)
                # The checksum is taken before the image is read, so that no later change can pass as done.
                yield row_number, Row(file_fields(page.path), page)

    def add(self, row: Row, record: Record) -> None:
        if self._write:
            self._write(record)
        self._summaries[_key(identity(row.prompt.path), row.prompt)] = self._kept(record)

    def pages(self) -> list[Page]:
        return list(self._pages.values())

    def summaries(self) -> list[Record]:
        """Once the job has run: each page's path and number with its text or its error, whichever run did it."""
        return [page.fields() | self._summaries[key] for key, page in self._pages.items()]

    def _has_result(self) -> bool:
        return any("error" not in each for each in self._summaries.values())

    def _kept(self, record: Record) -> Record:
        """What stays in memory until the end of the run. A table needs all of the result."""
        return _without(record, "image", "page", "settings") if self._table else _summary(record)

    def _table_records(self) -> Iterator[Record]:
        return (_without(each, *_FILE_FIELDS) for each in self.summaries())

    def _read_earlier(self, file: ResumableOutput) -> None:
        pages, earlier, others = self._pages, self._summaries, []
        for record in file.earlier_rows():
            if (key := self._earlier_key(record)) is not None:
                earlier[key] = self._kept(record)
            else:
                others.append(page_label(record))
        file.note_unchecked_rows()
        if earlier:
            print(f"Resuming: the output has rows for {len(earlier)} of {len(pages)}.", file=sys.stderr)
        again = "(delete a row to have it done again)"
        failed = [page_label(pages[key].fields()) for key in earlier if "error" in earlier[key]]
        note_paths(f"Failed in an earlier run {again}", failed)
        changed, file_fields = [], functools.cache(_file_fields)
        with progress_bar("Checking earlier images", len(earlier)) as advance:
            for key, record in earlier.items():
                # A record from the first release has only the size.
                if any(record.get(name, now) != now for name, now in file_fields(pages[key].path).items()):
                    changed.append(page_label(pages[key].fields()))
                advance(1)
        note_paths(f"Changed since an earlier run {again}", changed)
        note_paths("Kept in the output, though not among this run's images", others)

    def _earlier_key(self, record: Record) -> _Key | None:
        """A row without a number is an image's, a TIFF's first page, or the error of a whole document."""
        file, number = identity(str(record["image"])), record.get("page")
        if number is not None:
            return (file, number) if isinstance(number, int) and (file, number) in self._pages else None
        if "error" in record and (file, _WHOLE_FILE) in self._pages:
            return file, _WHOLE_FILE
        first = self._pages.get((file, 1))
        return (file, 1) if first and not first.is_pdf else None


def _key(file: str, page: Page) -> _Key:
    return file, page.number or (_WHOLE_FILE if page.error else 1)


def _is_left_out_pdf(path: str) -> bool:
    return path.lower().endswith(".pdf") and not os.path.basename(path).startswith(".") and os.path.isfile(path)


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
