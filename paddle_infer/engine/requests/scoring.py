"""Requests that read the logits of given tokens."""

from dataclasses import replace

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.generation.logprobs import check_finite, logprobs_of
from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.query import Answers, Logprobs, Query, Scoring


class LogitsRequest(Request[Array]):
    def __init__(self, prompt: EncodedPrompt, vocab_size: int) -> None:
        super().__init__(prompt, first_logit_position=0, longest=len(prompt.token_ids))
        self._logits = np.empty((len(prompt.token_ids), vocab_size), np.float32)

    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        query.whole_rows.extend(rows)

    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        for position, row in enumerate(rows, sequence.next_logit_position - len(rows)):
            self._logits[position] = answers.whole_rows[row]
        check_finite(self._logits[sequence.next_logit_position - len(rows) : sequence.next_logit_position])
        if not sequence.has_work:
            self.finish(self._logits, scheduler)


class ScoreRequest(Request[list[float]]):
    """Keeps one number for each token."""

    def __init__(self, prompt: EncodedPrompt, continuation: list[int]) -> None:
        fed = prompt.followed_by(continuation[:-1])
        super().__init__(fed, first_logit_position=len(prompt.lead) - 1, longest=len(fed.lead))
        self._continuation = continuation
        self._logprobs: list[float] = []

    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        for position, row in enumerate(rows, len(self._logprobs)):
            query.scorings[row] = Scoring((self._continuation[position],))

    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        for row in rows:
            self._logprobs.append(logprobs_of(answers, row).of[self._continuation[len(self._logprobs)]])
        if not sequence.has_work:
            self.finish(self._logprobs, scheduler)


class PromptLogprobsRequest(Request[list[Logprobs]]):
    """The log-probability of each token of a prompt after the first, and of the top tokens in its place."""

    def __init__(self, prompt: EncodedPrompt, top: int) -> None:
        fed = replace(prompt, token_ids=prompt.token_ids[:-1])
        super().__init__(fed, first_logit_position=0, longest=len(fed.token_ids))
        self._following, self._top = prompt.token_ids[1:], top
        self._found: list[Logprobs] = []

    def ask(self, sequence: Sequence, rows: range, query: Query) -> None:
        for position, row in enumerate(rows, len(self._found)):
            query.scorings[row] = Scoring((self._following[position],), self._top)

    def advance(
        self, sequence: Sequence, rows: range, drawn: list[int], answers: Answers, scheduler: Scheduler
    ) -> None:
        self._found += [logprobs_of(answers, row) for row in rows]
        if not sequence.has_work:
            self.finish(self._found, scheduler)
