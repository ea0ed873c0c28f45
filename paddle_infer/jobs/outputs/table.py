"""Writes a job's records as a CSV or TSV file for Excel and pandas."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.jobs.outputs.destinations import check_working_file, is_stream, open_output, touched_paths
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.schema_fields import top_level_fields
from paddle_infer.jobs.outputs.table_cells import CellWriter
from paddle_infer.jobs.outputs.table_columns import TableColumns
from paddle_infer.jobs.outputs.write_errors import write_errors

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
_WORKBOOKS = (".xlsx", ".xls", ".ods")
_EXCEL_LIMITS = {"rows": 1_048_576, "columns": 16_384, "characters in a cell": 32_767}


class Table:
    """The file that `--table` names. It is written at the end of a job, as only then are all its columns known."""

    def __init__(self, path: Path, json_schema: Any = None) -> None:
        """Refuses a path that cannot be written now, rather than after hours of work."""
        self.path = path
        self._schema_fields = top_level_fields(json_schema)
        if os.path.isdir(path):
            raise RequestError(f"--table {path} is a folder. Name a file.")
        if is_stream(path):
            return
        if path.suffix.lower() not in _DELIMITERS:
            raise RequestError(
                f"--table {path} must end in .csv or .tsv, both of which Excel opens. For JSON Lines, give --output."
            )
        _, partial, finishing = touched_paths(path)
        check_working_file(finishing)
        with write_errors(path):
            tempfile.TemporaryFile(dir=partial.parent).close()

    def check_apart_from(self, flag: str, other: Path | None) -> None:
        """Refuses another output of the run that shares a file with this one."""
        if other and _real_paths(other) & _real_paths(self.path):
            raise RequestError(f"--table {self.path} and {flag} {other} would overwrite each other. Name two files.")

    def write(self, records: Callable[[], Iterable[Record]], answer_field: str) -> None:
        """Calls `records` twice, for the columns and then for the rows, so that it holds only one row at a time."""
        columns = TableColumns(records(), answer_field, self._schema_fields)
        header, rows = columns.header(), 1
        with open_output(self.path, touched_paths(self.path)[2]) as file:
            writer = CellWriter(file, _DELIMITERS.get(self.path.suffix.lower(), ","))
            writer.write(header)
            for record in records():
                writer.write(columns.values(record))
                rows += 1
        for (what, limit), size in zip(_EXCEL_LIMITS.items(), (rows, len(header), writer.longest_cell), strict=True):
            if size > limit:
                print(
                    f"{self.path} has {size:,} {what}, and Excel takes only {limit:,}. The file is whole; read it with "
                    "another program, such as pandas.",
                    file=sys.stderr,
                )


def note_if_named_like_table(output: Path | None) -> None:
    """Such a name is not refused, since scripts may rely on it."""
    if output and (suffix := output.suffix.lower()) in (*_DELIMITERS, *_WORKBOOKS):
        table = output.with_suffix(".csv") if suffix in _WORKBOOKS else output
        print(
            f"--output writes JSON Lines, even to a file named {output}. For a table, give --table {table} instead.",
            file=sys.stderr,
        )


def _real_paths(path: Path) -> set[str]:
    return {os.path.realpath(each) for each in touched_paths(path)}
