"""How the records that a job stores become the files that the user named."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from paddle_infer.jobs.outputs.result_files import Record, json_line

Records = Callable[[], Iterator[Record]]  # Each call reads them from the start.


class Layout:
    """By default, they are written as they are, and the output is JSON Lines."""

    def shown(self, record: Record) -> Record:
        """As a line of JSON holds it."""
        return record

    def write(self, output: Path, file: TextIO, records: Records, count: int) -> None:
        for record in records():
            print(json_line(self.shown(record)), file=file)

    def for_table(self, output: Path | None, records: Records) -> Iterator[Record]:
        return map(self.shown, records())
