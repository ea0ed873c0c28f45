"""PaddleNLP's predictor: rows with `src` and `tgt` gain an `output`."""

import itertools
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING

from paddle_infer.engine.factory import EngineFactory
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import Record, needs_json
from paddle_infer.jobs.outputs.run_settings import Settings, answer_settings
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.task import NumberedRow
from paddle_infer.jobs.tasks.generate import GenerateTask

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.chat import Message
    from paddle_infer.processing.prompt import PromptLike


class PredictTask(GenerateTask):
    """Makes a row's prompt as PaddleNLP does, but refuses where that would drop a part of it."""

    answer_field = "output"

    def __init__(
        self, params: SamplingParams, factory: EngineFactory, chat: bool | None, src_length: int, batch_size: int | None
    ) -> None:
        """If `chat` is None, a template is used where the model has one."""
        super().__init__(params, Prompting(bool(chat)))
        self._factory = factory.pinned()
        self._requested_chat = chat
        self._src_length = src_length
        self._batch_size = batch_size

    def settings(self) -> Settings:
        own = {"chat_template": "none" if self._requested_chat is False else None, "src_length": self._src_length}
        return own | answer_settings(self.params)

    def prepare(self, engine: "Engine") -> None:
        from paddle_infer.processing.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(self._factory.source().tokenizer_path)
        self._tokenizer = tokenizer and tokenizer.within(engine.info.context_length)
        if self._requested_chat is None:
            self.prompting = Prompting(bool(self._tokenizer and self._tokenizer.chat_template))
        super().prepare(engine)

    def outcomes(self, engine: "Engine", rows: Iterable[NumberedRow]) -> Generator[Result | str, None, None]:
        remaining = iter(rows)
        for first in remaining:
            others = itertools.islice(remaining, self._batch_size and self._batch_size - 1)
            yield from super().outcomes(engine, itertools.chain([first], others))

    def record(self, row: Row, outcome: Result | str) -> Record:
        record = super().record(row, outcome)
        if not isinstance(outcome, str):
            del record["finish_reason"]  # PaddleNLP's files have neither this nor `token_ids`.
            if not needs_json(self.params) and not isinstance(row.prompt[0], int):
                record.pop("token_ids", None)
        return record

    def prompt(self, engine: "Engine", row: Row) -> "PromptLike":
        turns = [row.prompt] if isinstance(row.prompt, str) else row.prompt
        if not turns or not all(isinstance(turn, str) and turn for turn in turns):
            # Token ids, or something for the engine to refuse.
            return self._within_src_length(row.prompt, len(row.prompt))
        if self.prompting.chat:
            prompt = engine.chat_prompt(_conversation(turns, row.fields.get("tgt")))
            return self._within_src_length(prompt, 0 if prompt.token_ids is None else len(prompt.token_ids))
        if len(turns) > 1:
            raise RequestError(f"src has {len(turns)} turns, which need a chat template. Give one string instead.")
        return self._within_src_length(turns[0], len(self._tokenizer.encode(turns[0])) if self._tokenizer else 0)

    def _within_src_length(self, prompt: "PromptLike", tokens: int) -> "PromptLike":
        if tokens > self._src_length:
            raise RequestError(
                f"The prompt has {tokens} tokens, but --src_length is {self._src_length}. Raise it, or shorten the "
                "prompt; prompts are never cut."
            )
        return prompt


def _conversation(questions: list[str], answers: object) -> list["Message"]:
    """The answer to the last question is the target, which the model must not see."""
    earlier = answers[: len(questions) - 1] if isinstance(answers, list) else []
    if len(earlier) < len(questions) - 1:
        raise RequestError(f"src has {len(questions)} turns, so tgt must be a list with the answers between them.")
    contents = [*itertools.chain.from_iterable(zip(questions, earlier, strict=False)), questions[-1]]
    return [{"role": "assistant" if place % 2 else "user", "content": each} for place, each in enumerate(contents)]
