"""What a command computes for each row, apart from where the rows come from and where the engine runs."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from paddle_infer.jobs.inputs.row import Row, shallow
from paddle_infer.jobs.outputs.layout import Layout
from paddle_infer.jobs.outputs.result_files import Record, is_cut_off
from paddle_infer.jobs.outputs.run_settings import Settings

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine

NumberedRow = tuple[int, Row]  # From 0, and counting the rows of earlier runs.
Answer = TypeVar("Answer")


class Task(ABC, Generic[Answer]):
    """`prepare` and `outcomes` run beside the engine. On Ray that is in a worker, on a pickled copy of the task."""

    activity: ClassVar[str]  # The progress bar's label.
    answer_field: ClassVar[str] = "text"  # Every record has either this or `error`.
    batch_rows: ClassVar[int] = 128  # The default of --batch-rows.
    counted_tokens: ClassVar[str] = "generated"  # Which tokens `token_count` counts.
    layout: ClassVar[Layout] = Layout()

    @abstractmethod
    def settings(self) -> Settings:
        """The task's own flags that change its answers, by name. None stands for a default."""

    @abstractmethod
    def prepare(self, engine: "Engine") -> None:
        """Runs once for each engine, so that what would fail every row fails only once."""

    @abstractmethod
    def outcomes(self, engine: "Engine", rows: Iterable[NumberedRow]) -> Generator[Answer | str, None, None]:
        """Yields each row's answer or error message, in order. It may read ahead, by a bounded number of rows."""

    @abstractmethod
    def record(self, row: Row, outcome: Answer | str) -> Record:
        """What the output holds for the row."""

    def token_count(self, answer: Answer) -> int:
        """The row's part in the job's tokens/s."""
        return 0

    def is_cut_off(self, record: Record) -> bool:
        """Whether a token limit shortened the row's input or its answer."""
        return is_cut_off(record)

    def for_worker(self, row: Row) -> Row:
        """The part of a row that `outcomes` needs, in a form for another machine."""
        return Row({}, shallow(row.prompt), row.error, row.cell_spans)  # A deeper prompt is refused in any case.
