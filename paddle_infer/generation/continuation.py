"""One growing continuation of a prompt: its tokens, its text, and when it stops."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paddle_infer.card import ModelCard
from paddle_infer.errors import RequestError
from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import FinishReason, Result
from paddle_infer.generation.stop_strings import StopSearch
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.query import Logprobs


class Goal:
    """What all continuations of one request share: its parameters, resolved against the model and the prompt."""

    def __init__(self, params: SamplingParams, card: ModelCard, prompt: Sequence[int], streamed: bool) -> None:
        self.params = params
        self.vocab_size = card.vocab_size
        self.prompt_length = len(prompt)
        self.prompt_ids = np.array([token for token in prompt if token >= 0], np.intp)
        self.stop_strings: Sequence[str] = params.stop or ()
        self.stop_ids = frozenset((*(params.stop_token_ids or ()), *(() if params.ignore_eos else card.eos_token_ids)))
        # The last new token is never fed back, so it needs no position.
        self.most_tokens = min(params.max_new_tokens, card.context_length - len(prompt) + 1)
        self.needs_text_early = streamed or bool(self.stop_strings)
        self.needs_logprobs = params.logprobs or params.top_logprobs > 0 or params.samples > params.n
        self._check(card.vocab_size, card.context_length)

    def _check(self, vocab_size: int, context_length: int) -> None:
        params = self.params
        if max(self.stop_ids, default=0) >= vocab_size:
            raise RequestError(f"stop_token_ids has {max(self.stop_ids)}, but the ids run from 0 to {vocab_size - 1}.")
        if params.top_logprobs > vocab_size:
            raise RequestError(f"top_logprobs must not exceed the vocabulary's {vocab_size} tokens.")
        if params.min_new_tokens and len(self.stop_ids) == vocab_size:
            raise RequestError("stop_token_ids leaves no token with which to reach min_new_tokens.")
        if params.min_new_tokens > self.most_tokens:
            raise RequestError(
                f"min_new_tokens is {params.min_new_tokens}, but a context of {context_length} leaves room for "
                f"{self.most_tokens} after this prompt. Lower it, or shorten the prompt."
            )


class Progress(NamedTuple):
    """A continuation at one moment, which another thread may read. The lists grow on: only `tokens` of each count."""

    text: str  # Settled.
    tokens: int
    finish_reason: FinishReason | None
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    top_logprobs: Sequence[dict[int, float]]


class Continuation:
    def __init__(self, goal: Goal, detokenizer: Detokenizer | None) -> None:
        self._goal = goal
        self._detokenizer = detokenizer
        self._decoded = 0
        self._text = ""
        specials = detokenizer.tokenizer.specials.values() if detokenizer else ()
        spelling = [stop for stop in goal.stop_strings if any(special in stop for special in specials)]
        self._in_text = StopSearch(goal.stop_strings) if goal.stop_strings else None
        # Special tokens give no text, so they are searched apart, and only for a stop string that spells a whole one.
        self._with_specials = StopSearch(spelling) if spelling else None
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self.token_ids: list[int] = []
        self.total_logprob = 0.0
        self.finish_reason: FinishReason | None = None

    def fork(self) -> "Continuation":
        twin = copy.copy(self)
        twin._detokenizer = copy.copy(self._detokenizer)
        twin._in_text, twin._with_specials = copy.copy(self._in_text), copy.copy(self._with_specials)
        twin._logprobs, twin._top_logprobs = self._logprobs[:], self._top_logprobs[:]
        twin.token_ids = self.token_ids[:]
        return twin

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        """`logprobs` may be None if the goal does not need them."""
        goal = self._goal
        self.token_ids.append(token)
        if logprobs is not None:
            self._logprobs.append(logprobs.of[token])
            self.total_logprob += self._logprobs[-1]
            if goal.params.top_logprobs:
                self._top_logprobs.append({best: logprobs.of[best] for best in logprobs.top})
        if token in goal.stop_ids:
            self.finish_reason = "stop"
        elif len(self.token_ids) >= goal.most_tokens:
            self.finish_reason = "length"
        if self._detokenizer and (goal.needs_text_early or self.finish_reason):
            end = len(self.token_ids) - (token in goal.stop_ids)
            self._extend_text(self._detokenizer.push(self.token_ids[self._decoded : end]))
            self._decoded = end
            if self._with_specials and (special := self._detokenizer.tokenizer.specials.get(token)):
                self._stop_at([self._with_specials.add(special, len(self._text), hidden=True)])

    def _searches(self) -> list[StopSearch]:
        return [search for search in (self._in_text, self._with_specials) if search]

    def _extend_text(self, piece: str) -> None:
        known = len(self._text)
        self._text += piece
        if self._in_text:
            self._stop_at([search.add(piece, known) for search in self._searches()])

    def _stop_at(self, found: list[int | None]) -> None:
        starts = [start for start in found if start is not None]
        if starts and len(self.token_ids) >= self._goal.params.min_new_tokens:
            self._text = self._text[: min(starts)]
            self.finish_reason = "stop"

    def settled_text(self) -> str:
        """The text, less any ending that may yet turn out to be the start of a stop string."""
        if self.finish_reason or not self._in_text:
            return self._text
        starts = [start for search in self._searches() if (start := search.unsettled()) is not None]
        return self._text[: min(starts, default=None)]

    def progress(self) -> Progress:
        ids = self.token_ids
        return Progress(self.settled_text(), len(ids), self.finish_reason, ids, self._logprobs, self._top_logprobs)

    def result(self) -> Result:
        assert self.finish_reason
        params = self._goal.params
        return Result(
            self._text,
            self.token_ids,
            self.finish_reason,
            self._goal.prompt_length,
            self._logprobs if params.logprobs or params.top_logprobs else None,
            self._top_logprobs if params.top_logprobs else None,
        )
