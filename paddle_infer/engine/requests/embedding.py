"""Requests that read the one row which an embedder or a reranker gives for a text."""

from abc import abstractmethod
from typing import TypeVar

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.engine.embeddings import Embedding, Relevance
from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.errors import NumericalError
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.processing.texts import EncodedText
from paddle_infer.query import Answers, Query

T = TypeVar("T")

_SMALLEST_NORM = 1e-12  # As in torch.nn.functional.normalize.


class TextRequest(Request[T]):
    def __init__(self, text: EncodedText) -> None:
        tokens = len(text.token_ids)
        super().__init__(EncodedPrompt(text.token_ids, text.inputs), first_logit_position=tokens - 1, longest=tokens)
        self._truncated = text.truncated

    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        query.whole_rows.append(rows[0])

    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        if not np.isfinite(row := answers.whole_rows[rows[0]]).all():
            raise NumericalError(
                "The model's output is not finite (NaN or infinity). Check its weights, or load them as float32."
            )
        self.finish(self._read(row), scheduler)

    @abstractmethod
    def _read(self, row: Array) -> T:
        """The next step overwrites the row."""


class EmbeddingRequest(TextRequest[Embedding]):
    def __init__(self, text: EncodedText, dimensions: int | None, normalized: bool) -> None:
        super().__init__(text)
        self._dimensions, self._normalized = dimensions, normalized

    def _read(self, row: Array) -> Embedding:
        vector = row[: self._dimensions].copy()
        if self._normalized and len(vector) < len(row):
            vector /= max(float(np.linalg.norm(vector)), _SMALLEST_NORM)
        return Embedding(vector, self.longest, self._truncated)


class RerankRequest(TextRequest[Relevance]):
    def _read(self, row: Array) -> Relevance:
        return Relevance(row.item(), self.longest, self._truncated)
