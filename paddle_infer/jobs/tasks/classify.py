"""Chooses a label for each row's prompt."""

from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import TYPE_CHECKING

from paddle_infer.generation.labels import Classification
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import Record, input_fields
from paddle_infer.jobs.outputs.run_settings import Settings
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.refusals import input_or_refusal, outcomes_in_place
from paddle_infer.jobs.task import NumberedRow, Task

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine

_OWN_FIELDS = [field.name for field in fields(Classification)]


@dataclass
class ClassifyTask(Task[Classification]):
    labels: tuple[str, ...]
    prompting: Prompting

    activity = "Classifying"
    answer_field = "label"
    counted_tokens = "prompt"

    def settings(self) -> Settings:
        return {"labels": list(self.labels)} | self.prompting.settings()

    def prepare(self, engine: "Engine") -> None:
        self.prompting.prepare(engine)
        engine.classify([], self.labels)

    def outcomes(self, engine: "Engine", rows: Iterable[NumberedRow]) -> Generator[Classification | str, None, None]:
        prompts = (input_or_refusal(partial(self.prompting.prompt, engine), row) for _, row in rows)
        return outcomes_in_place(prompts, partial(engine.classify_iter, labels=self.labels))

    def record(self, row: Row, outcome: Classification | str) -> Record:
        own = {"error": outcome} if isinstance(outcome, str) else asdict(outcome)
        return input_fields(row.fields, _OWN_FIELDS) | own

    def token_count(self, answer: Classification) -> int:
        return answer.prompt_tokens
