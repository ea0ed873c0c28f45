"""An engine's requests and steps, for a server, which cannot give each request a thread to wait on."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from paddle_infer.batch import BLOCK_TOKENS
from paddle_infer.engine.engine import Engine
from paddle_infer.engine.requests.base import Request
from paddle_infer.engine.requests.generation import GenerationRequest
from paddle_infer.engine.scheduler import Scheduler
from paddle_infer.engine.sequence import Sequence
from paddle_infer.generation.logprobs import logprobs_of
from paddle_infer.generation.params import SamplingParams
from paddle_infer.processing.prompt import EncodedPrompt, PromptLike
from paddle_infer.query import Answers, Logprobs, Query, Scoring


class PromptLogprobsRequest(Request[list[Logprobs]]):
    """The log-probability of each token of a prompt after the first, and of its likeliest rivals."""

    def __init__(self, prompt: EncodedPrompt, top: int) -> None:
        fed = replace(prompt, token_ids=prompt.token_ids[:-1])
        super().__init__(fed, first_wanted=0, longest=len(fed.token_ids))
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


class DirectEngine:
    """Any thread may make requests. Nothing runs unless someone calls `step`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.tokenizer = engine._tokenizer
        self.scheduler = engine._stepper.scheduler
        self.card = engine._runner.card
        self.cache_tokens = self.scheduler.blocks.capacity * BLOCK_TOKENS

    def encode(self, prompt: PromptLike) -> EncodedPrompt:
        """Its length is final, but its images have not been through the model yet."""
        return self.engine._encoder.encode(prompt)

    def generation(
        self, prompt: EncodedPrompt, params: SamplingParams, streamed: bool, echoed: bool = False
    ) -> GenerationRequest:
        """`echoed` says that the answer follows the prompt's text, less any character that it leaves unfinished."""
        request = self.engine._request_to_continue(prompt, params, streamed, echoed)
        self.engine._checked(request)
        return request

    def prompt_logprobs(self, prompt: EncodedPrompt, top: int) -> PromptLogprobsRequest:
        request = PromptLogprobsRequest(prompt, min(top, self.card.vocab_size))
        self.engine._checked(request)
        return request

    def submit(self, requests: Iterable[Request[Any]]) -> None:
        for request in requests:
            self.engine._driver.submit(request)

    def cancel(self, requests: Iterable[Request[Any]]) -> None:
        self.engine._driver.cancel(requests)

    def step(self, read_requests: Callable[[], None]) -> None:
        """No request changes while `read_requests` runs, after the step."""
        self.engine._driver.step(read_requests)
