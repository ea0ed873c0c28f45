"""Requests that read the logits of given tokens."""

from dataclasses import replace

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.engine.request import Request
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.generation.logprobs import check_finite, log_softmax
from paddle_infer.processing.prompt import EncodedPrompt


class LogitsRequest(Request[Array]):
    def __init__(self, prompt: EncodedPrompt, vocab_size: int) -> None:
        super().__init__(prompt, first_wanted=0, longest=len(prompt.token_ids))
        self._logits = np.empty((len(prompt.token_ids), vocab_size), np.float32)

    def advance(self, sequence: Sequence, logits: Array, drawn: list[int], scheduler: Scheduler) -> None:
        check_finite(logits)
        self._logits[sequence.next_wanted - len(logits) : sequence.next_wanted] = logits
        if not sequence.has_work:
            self.finish(self._logits, scheduler)


class ScoreRequest(Request[list[float]]):
    """Keeps one number for each token, and no more logits than one step has."""

    def __init__(self, prompt: EncodedPrompt, continuation: list[int]) -> None:
        fed = replace(prompt, token_ids=prompt.token_ids + continuation[:-1])
        super().__init__(fed, first_wanted=len(prompt.token_ids) - 1, longest=len(fed.token_ids))
        self._continuation = continuation
        self._logprobs: list[float] = []

    def advance(self, sequence: Sequence, logits: Array, drawn: list[int], scheduler: Scheduler) -> None:
        check_finite(logits)
        for row in logits:
            self._logprobs.append(float(log_softmax(row)[self._continuation[len(self._logprobs)]]))
        if not sequence.has_work:
            self.finish(self._logprobs, scheduler)
