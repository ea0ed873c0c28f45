"""Captions each row's image, or asks a question about it."""

import itertools
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result
from paddle_infer.jobs.inputs.image_files import for_sending, read_ahead
from paddle_infer.jobs.inputs.pages import DEFAULT_DPI
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import Record, result_record
from paddle_infer.jobs.outputs.run_settings import Settings, answer_settings
from paddle_infer.jobs.task import NumberedRow, Task
from paddle_infer.jobs.tasks.generate import continuations, generated_tokens

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import Prompt


@dataclass
class CaptionTask(Task[Result]):
    """A row's `prompt` is its `Page`."""

    params: SamplingParams
    question: str | None
    model_name: str  # For messages.
    dpi: int = DEFAULT_DPI
    task: str | None = None  # In place of a question: which of the model's own prompts.

    activity = "Captioning"
    batch_rows = 16

    def settings(self) -> Settings:
        dpi = None if self.dpi == DEFAULT_DPI else self.dpi
        return {"prompt": self.question, "task": self.task, "dpi": dpi} | answer_settings(self.params)

    def prepare(self, engine: "Engine") -> None:
        from PIL import Image

        if not engine.info.takes_images:
            raise RequestError(
                f"{self.model_name} is a {engine.info.family} model, which takes no images in paddle-infer. "
                "Name another --model."
            )
        self._prompt(engine, Image.new("RGB", (1, 1)))

    def outcomes(self, engine: "Engine", rows: Iterable[NumberedRow]) -> Generator[Result | str, None, None]:
        to_decode, decoded = itertools.tee(rows)
        with closing(read_ahead((row.prompt for _, row in to_decode), self.dpi)) as images:
            prompts = (
                (number, image if isinstance(image, RequestError) else self._prompt(engine, image))
                for (_, image), (number, _) in zip(images, decoded, strict=True)
            )
            yield from continuations(engine, prompts, self.params)

    def record(self, row: Row, outcome: Result | str) -> Record:
        trimmed = outcome if isinstance(outcome, str) else _trimmed(outcome)
        return result_record(row.prompt.fields(), trimmed) | row.fields  # The file's size and checksum go last.

    def token_count(self, answer: Result) -> int:
        return generated_tokens(answer)

    def for_worker(self, row: Row) -> Row:
        return Row({}, for_sending(row.prompt, self.dpi))

    def _prompt(self, engine: "Engine", image: object) -> "Prompt":
        return engine.caption_prompt(image, self.question, task=self.task)


def _trimmed(result: Result) -> Result:
    """Models start a caption with a space, and BLIP-2 ends it with a newline."""
    return replace(result, text=result.text.strip(), candidates=[_trimmed(each) for each in result.candidates])
