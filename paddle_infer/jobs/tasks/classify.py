"""Chooses a label for each row's prompt."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING

from paddle_infer.errors import RequestError
from paddle_infer.generation.labels import Classification
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import Record, input_fields
from paddle_infer.jobs.outputs.run_settings import Settings
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.task import NumberedRow, Task

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import PromptLike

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
        refusals: deque[str | None] = deque()

        def submitted() -> Iterator["PromptLike"]:
            for _, row in rows:
                try:
                    prompt, refusal = self.prompting.prompt(engine, row), None
                except RequestError as error:
                    prompt, refusal = "", str(error)  # An empty prompt keeps a bad row's place, and costs no work.
                refusals.append(refusal)
                yield prompt

        for outcome in engine.classify_iter(submitted(), self.labels):
            yield refusals.popleft() or (outcome if isinstance(outcome, Classification) else str(outcome))

    def record(self, row: Row, outcome: Classification | str) -> Record:
        own = {"error": outcome} if isinstance(outcome, str) else asdict(outcome)
        return input_fields(row.fields, _OWN_FIELDS) | own

    def token_count(self, answer: Classification) -> int:
        return answer.prompt_tokens
