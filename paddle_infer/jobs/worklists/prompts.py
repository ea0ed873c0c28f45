"""Prompts, whose records are written in input order. A later run goes on from the first that has none."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.job import Job
from paddle_infer.jobs.outputs.destinations import is_stream, open_output, touched_paths
from paddle_infer.jobs.outputs.held_failures import WriteRecord, holding_failures
from paddle_infer.jobs.outputs.ordered_output import OrderedOutput, open_ordered
from paddle_infer.jobs.outputs.result_files import Record, is_cut_off, json_line
from paddle_infer.jobs.outputs.table import Table, note_if_named_like_table
from paddle_infer.jobs.task import NumberedRow


class PromptWorklist:
    def __init__(
        self, given: list[Row], file: PromptFile | None, output: Path | None, table: Table | None = None
    ) -> None:
        """Takes the given rows and then the file's, and refuses what it can before a model is loaded."""
        self.output = output
        self.destination = output or (table.path if table else None)  # Without one, the command prints the results.
        self._table = table
        self.total: int | None = len(given)  # It is not known for a pipe.
        self.done = self.failed = self.cut_off = 0  # Earlier runs count too.
        self.first = given[0] if given else None
        self._rows: Iterator[Row] = iter(given)
        self._is_cut_off = is_cut_off
        self._ordered: OrderedOutput | None = None
        self._write_to_stream: WriteRecord | None = None
        if table:
            table.check_apart_from("--output", output)
        if file is None:
            return
        written = [each for path in (output, table and table.path) if path for each in touched_paths(path)]
        if any(map(file.is_same_file, written)) or file.is_same_file(sys.stdout):
            raise RequestError(f"The output would overwrite the input ({file.name}). Name another file.")
        count, rows = file.count(), file.rows()
        if (first := next(rows, None)) is None:
            raise RequestError(f"{file.name} has no prompts. Put one on each line.")
        self.total = None if count is None else len(given) + count
        self.first = self.first or first
        self._rows = itertools.chain(given, [first], rows)

    @contextmanager
    def opened(self, job: Job) -> Iterator[None]:
        """Skips the rows that a killed run did. A file is replaced only if the block ends without an error."""
        note_if_named_like_table(self.output)
        layout, self._is_cut_off = job.task.layout, job.task.is_cut_off
        with ExitStack() as stack:
            output_file = None if self.output and is_stream(self.output) else self.output
            if output_file or self._table:
                self._ordered = stack.enter_context(
                    open_ordered(output_file, self._table, job.settings(), job.task.answer_field, layout)
                )
                for record in self._ordered.skip_done(self._rows):
                    self._count(record)
            if self.output and not output_file:
                stream = stack.enter_context(open_output(self.output))
                self._write_to_stream = stack.enter_context(
                    holding_failures(lambda record: print(json_line(layout.shown(record)), file=stream, flush=True))
                )
                for record in self._ordered.records() if self._ordered else ():  # A stream gets every row.
                    self._write_to_stream(record)
            if self.done:
                failures = f"; {self.failed} failed so far" if self.failed else ""
                print(f"Resuming after prompt {self.done}{failures}.", file=sys.stderr)
            yield

    def remaining_count(self) -> int | None:
        return self.total and self.total - self.done

    def remaining(self) -> Iterator[NumberedRow]:
        return enumerate(self._rows, self.done)

    def add(self, row: Row, record: Record) -> None:
        if self._ordered:
            self._ordered.append(row, record)
        if self._write_to_stream:
            self._write_to_stream(record)
        self._count(record)

    def _count(self, record: Record) -> None:
        self.done += 1
        self.failed += "error" in record
        self.cut_off += self._is_cut_off(record)
