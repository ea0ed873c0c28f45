"""The one job runner: it takes a worklist's rows through a task, in this process or on Ray."""

import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import Record
from paddle_infer.jobs.outputs.run_settings import Settings, run_settings
from paddle_infer.jobs.task import NumberedRow, Task
from paddle_infer.jobs.throughput import Throughput
from paddle_infer.jobs.workers import Workers
from paddle_infer.progress import progress_bar

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine


class Worklist(Protocol):
    """The rows that no earlier run has done, and the place for their records."""

    def remaining_count(self) -> int | None:
        """It is not known for a pipe."""

    def remaining(self) -> Iterator[NumberedRow]: ...

    def add(self, row: Row, record: Record) -> None: ...


@dataclass(frozen=True)
class Job:
    task: Task[Any]
    factory: EngineFactory
    workers: Workers | None = None
    throughput: Throughput = field(default_factory=Throughput, init=False)

    def settings(self) -> Settings:
        """What an earlier run must have had, for this one to continue its output."""
        return run_settings(self.factory, self.task.settings())

    def run(self, worklist: Worklist) -> Generator[tuple[Row, Record], None, None]:
        """Yields each row once its record is stored, in order. Close the generator, as it may have a cluster to stop.

        If no row remains, no model is loaded.
        """
        remaining = worklist.remaining()
        if (first := next(remaining, None)) is None:
            return
        rows = itertools.chain([first], remaining)
        if self.workers:
            outcomes = self.workers.outcomes(self.task, self.factory, rows, self.throughput)
        else:
            outcomes = _local_outcomes(self.task, self.factory.load(), rows, self.throughput)
        with closing(outcomes), progress_bar(self.task.activity, worklist.remaining_count(), at_once=True) as advance:
            for row, outcome in outcomes:
                record = self.task.record(row, outcome)
                worklist.add(row, record)
                self.throughput.add_row(0 if isinstance(outcome, str) else self.task.token_count(outcome))
                yield row, record
                advance(1)


def _local_outcomes(
    task: Task[Any], engine: "Engine", rows: Iterator[NumberedRow], throughput: Throughput
) -> Generator[tuple[Row, Any], None, None]:
    task.prepare(engine)
    throughput.start()
    read_ahead, answered = itertools.tee(rows)
    with closing(task.outcomes(engine, read_ahead)) as outcomes:
        for outcome, (_, row) in zip(outcomes, answered, strict=True):
            yield row, outcome
