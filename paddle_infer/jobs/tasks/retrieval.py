"""Embeds each row's text, or scores it against a query."""

import re
from abc import abstractmethod
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from paddle_infer.engine.embeddings import Embedding, Relevance
from paddle_infer.errors import RequestError
from paddle_infer.jobs.inputs.row import Row, matching, nearest_name, quoted
from paddle_infer.jobs.outputs.result_files import Record, input_fields
from paddle_infer.jobs.outputs.run_settings import Settings
from paddle_infer.jobs.outputs.vectors import VECTOR_FIELD, VectorLayout, stored_vector
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.refusals import input_or_refusal, outcomes_in_place
from paddle_infer.jobs.task import NumberedRow, Task

if TYPE_CHECKING:
    from paddle_infer.engine.engine import Engine

Answer = TypeVar("Answer", Embedding, Relevance)

_OPTION = re.compile(r"`(truncate|prompt)`")


class _TextTask(Task[Answer]):
    counted_tokens = "input"

    def prepare(self, engine: "Engine") -> None:
        try:
            self._answers(engine, [])
        except RequestError as error:
            raise RequestError(_naming_flags(error)) from None

    def outcomes(self, engine: "Engine", rows: Iterable[NumberedRow]) -> Generator[Answer | str, None, None]:
        inputs = (input_or_refusal(self._input, row) for _, row in rows)
        return outcomes_in_place(inputs, partial(self._answers, engine), _naming_flags)

    def record(self, row: Row, outcome: Answer | str) -> Record:
        fields = input_fields(row.fields, (self.answer_field, "tokens", "truncated"))
        if isinstance(outcome, str):
            return fields | {"error": outcome}
        value = stored_vector(outcome.vector) if isinstance(outcome, Embedding) else _shortest(outcome.score)
        return fields | {self.answer_field: value, "tokens": outcome.tokens, "truncated": outcome.truncated}

    def token_count(self, answer: Answer) -> int:
        return answer.tokens

    def is_cut_off(self, record: Record) -> bool:
        return bool(record.get("truncated"))

    def _input(self, row: Row) -> Any:
        """Raises RequestError to fail the row."""
        return row.prompt

    @abstractmethod
    def _answers(self, engine: "Engine", inputs: Iterable[Any]) -> Iterator[Answer | Exception]: ...


@dataclass(frozen=True)
class EmbedOptions:
    """Those of `Engine.embed`."""

    prompt: str | None = None
    prompt_name: str | None = None
    dimensions: int | None = None
    truncate: bool = False


@dataclass
class EmbedTask(_TextTask[Embedding]):
    options: EmbedOptions
    prompting: Prompting

    activity = "Embedding"
    answer_field = VECTOR_FIELD
    layout = VectorLayout()

    def settings(self) -> Settings:
        return self.prompting.settings() | asdict(self.options) | {"truncate": self.options.truncate or None}

    def _answers(self, engine: "Engine", inputs: Iterable[Any]) -> Iterator[Embedding | Exception]:
        return engine.embed_iter(inputs, **asdict(self.options))


@dataclass
class RerankTask(_TextTask[Relevance]):
    query: str | None
    query_column: str | None  # In place of `query`.
    truncate: bool
    prompting: Prompting

    activity = "Reranking"
    answer_field = "score"

    def settings(self) -> Settings:
        own = {"query": self.query, "query_column": self.query_column, "truncate": self.truncate or None}
        return self.prompting.settings() | own

    def check_query_column(self, row: Row) -> str:
        """Returns its name, as the row spells it."""
        column = self.query_column or ""
        if len(found := matching(column, row.fields)) != 1:
            raise RequestError(
                f"--query-column {column!r} must name one of the row's columns: {quoted(row.fields)}."
                + ("" if found else nearest_name(column, row.fields))
            )
        return found[0]

    def for_worker(self, row: Row) -> Row:
        if self.query_column is None or row.error:
            return super().for_worker(row)
        try:
            return replace(super().for_worker(row), fields={self.query_column: self._query(row)})
        except RequestError as error:
            return Row({}, error=str(error))

    def _input(self, row: Row) -> Any:
        return self._query(row), row.prompt

    def _query(self, row: Row) -> str:
        if self.query is not None:
            return self.query
        if not isinstance(query := row.fields[column := self.check_query_column(row)], str) or not query.strip():
            raise RequestError(f"The row's query, {column!r}, is empty or not a string. Give it some text.")
        return query

    def _answers(self, engine: "Engine", inputs: Iterable[Any]) -> Iterator[Relevance | Exception]:
        return engine.rerank_iter(inputs, truncate=self.truncate)


def _naming_flags(error: Exception) -> str:
    return _OPTION.sub(r"--\1", str(error))


def _shortest(score: float) -> float:
    """With only the digits that its float32 has."""
    return float(str(np.float32(score)))
