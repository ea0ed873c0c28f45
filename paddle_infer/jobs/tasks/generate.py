"""Continues each row's prompt."""

import hashlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result
from paddle_infer.jobs.inputs.row import Row
from paddle_infer.jobs.outputs.result_files import JobResult, Record, result_record
from paddle_infer.jobs.outputs.run_settings import Settings, answer_settings
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.refusals import input_or_refusal, outcomes_in_place
from paddle_infer.jobs.task import NumberedRow, Task

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine
    from paddle_infer.processing.prompt import PromptLike
    from paddle_infer.processing.token_texts import TokenTexts


@dataclass
class GenerateTask(Task[Result]):
    params: SamplingParams
    prompting: Prompting
    empty_without_chat: int = field(default=0, init=False)  # A chat model's empty answers to plain text, in this run.

    activity = "Generating"

    def settings(self) -> Settings:
        return self.prompting.settings() | answer_settings(self.params)

    def prepare(self, engine: "Engine") -> None:
        self.prompting.prepare(engine)

    def outcomes(self, engine: "Engine", rows: Iterable[NumberedRow]) -> Generator[Result | str, None, None]:
        prompts = ((number, input_or_refusal(partial(self.prompt, engine), row)) for number, row in rows)
        return continuations(engine, prompts, self.params)

    def record(self, row: Row, outcome: Result | str) -> Record:
        if isinstance(outcome, JobResult) and outcome.has_chat_template and not self.prompting.chat:
            self.empty_without_chat += isinstance(row.prompt, str) and not outcome.text.strip()
        return result_record(row.fields, outcome, self.answer_field)

    def token_count(self, answer: Result) -> int:
        return generated_tokens(answer)

    def prompt(self, engine: "Engine", row: Row) -> "PromptLike":
        """Raises RequestError to fail the row."""
        return self.prompting.prompt(engine, row)


def generated_tokens(result: Result) -> int:
    return sum(len(each.token_ids) for each in result.candidates or [result])


def continuations(
    engine: "Engine", prompts: Iterable[tuple[int, "PromptLike | RequestError"]], params: SamplingParams
) -> Generator[Result | str, None, None]:
    """Takes each row's number with its prompt, or the reason it has none. Yields its result or its error, in order."""
    from paddle_infer.engine.engine import core_of  # They import Paddle.
    from paddle_infer.processing.token_texts import TokenTexts

    texts = TokenTexts(core_of(engine).tokenizer)
    latest_number: deque[int] = deque(maxlen=1)

    def numbered() -> Iterator["PromptLike | RequestError"]:
        for number, prompt in prompts:
            latest_number.append(number)
            yield prompt

    def seeded(seed: int) -> Iterator[SamplingParams]:
        while latest_number:  # The engine takes a prompt, and then its params.
            yield replace(params, seed=row_seed(seed, latest_number.pop()))

    generate = partial(engine.generate_iter, params=params if params.seed is None else seeded(params.seed))
    for outcome in outcomes_in_place(numbered(), generate):
        yield _job_result(outcome, texts) if isinstance(outcome, Result) else outcome


def _job_result(result: Result, texts: "TokenTexts") -> JobResult:
    values: dict[str, Any] = vars(result) | {"candidates": [_job_result(each, texts) for each in result.candidates]}
    if texts.tokenizer is None:
        return JobResult(**values)
    if result.top_logprobs is not None:
        values["top_tokens"] = [{token: texts.name(token, "bytes:") for token in top} for top in result.top_logprobs]
    return JobResult(**values, has_chat_template=texts.tokenizer.chat_template is not None)


def row_seed(seed: int, number: int) -> int:
    """Row 0 has the seed itself. The others' are hashed, as a sum would give the next seed's job the same ones."""
    digest = hashlib.blake2b(f"{seed} row {number}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") if number else seed
