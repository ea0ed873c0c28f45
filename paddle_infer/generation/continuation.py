"""One growing continuation of a prompt: its tokens, its text, and when it stops."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from paddle_infer.generation.constraint import Constraint
from paddle_infer.generation.penalties import Penalties, has_penalties
from paddle_infer.generation.resolved import ResolvedParams
from paddle_infer.generation.results import FinishReason, Result
from paddle_infer.generation.stop_strings import StopSearch
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.query import Edits, Logprobs


class Progress(NamedTuple):
    """A continuation at one moment, which another thread may read. The lists may grow past `tokens` entries."""

    text: str  # Without an ending that may yet become a stop string.
    tokens: int
    finish_reason: FinishReason | None
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    top_logprobs: Sequence[dict[int, float]]
    ends_in_stop_token: bool = False  # Then the last token is no part of the text.


class Continuation:
    def __init__(
        self, resolved: ResolvedParams, detokenizer: Detokenizer | None, constraint: Constraint | None = None
    ) -> None:
        self._resolved = resolved
        self.constraint = constraint  # Dropped at the end, as a grammar's state can be large.
        self._detokenizer = detokenizer
        self._decoded_tokens = 0
        self._ends_in_stop_token = False
        self._text = ""
        specials = (
            detokenizer.tokenizer.specials.values() if detokenizer and resolved.params.skip_special_tokens else ()
        )
        with_specials = [stop for stop in resolved.stop_strings if any(special in stop for special in specials)]
        self._text_search = StopSearch(resolved.stop_strings) if resolved.stop_strings else None
        # Special tokens give no text, so they are searched apart, and only for a stop string that spells a whole one.
        self._special_search = StopSearch(with_specials) if with_specials else None
        self._penalties = Penalties(resolved.params, resolved.lead) if has_penalties(resolved.params) else None
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self.token_ids: list[int] = []
        self.total_logprob = 0.0
        self.finish_reason: FinishReason | None = None

    def fork(self) -> "Continuation":
        fork = copy.copy(self)
        fork._detokenizer = copy.copy(self._detokenizer)
        fork._text_search, fork._special_search = copy.copy(self._text_search), copy.copy(self._special_search)
        fork._logprobs, fork._top_logprobs = self._logprobs[:], self._top_logprobs[:]
        fork._penalties = self._penalties.fork() if self._penalties else None
        fork.constraint = self.constraint.fork() if self.constraint else None
        fork.token_ids = self.token_ids[:]
        return fork

    def edits(self, draft: Sequence[int] = ()) -> Edits:
        """The edits for the token that follows this continuation and `draft`. They are valid until `append`."""
        resolved, penalties = self._resolved, self._penalties
        if self.constraint:
            mask = self.constraint.mask(len(draft))
        else:
            mask = resolved.stop_mask if len(self.token_ids) + len(draft) < resolved.params.min_new_tokens else None
        if not penalties:
            return Edits(mask=mask)
        if draft:
            penalties = penalties.fork()
            for token in draft:
                penalties.add(token)
        return penalties.edits(mask)

    def stops_at(self, token: int) -> bool:
        """Whether this token, coming next, would end the continuation without being part of its text."""
        return self.constraint.stops_at(token) if self.constraint else token in self._resolved.stop_ids

    def append(self, token: int, logprobs: Logprobs | None) -> None:
        """`logprobs` may be None if the request does not need them."""
        resolved = self._resolved
        self.token_ids.append(token)
        if self._penalties:
            self._penalties.add(token)
        if logprobs is not None:
            self._logprobs.append(logprobs.of[token])
            self.total_logprob += self._logprobs[-1]
            if resolved.params.top_logprobs:
                self._top_logprobs.append({best: logprobs.of[best] for best in logprobs.top})
        self._ends_in_stop_token = is_stop_token = self.stops_at(token)
        if self.constraint and not is_stop_token:
            self.constraint.advance(token)
        if is_stop_token or (self.constraint and self.constraint.is_finished):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= resolved.token_limit:
            self.finish_reason = "length"
        if self._detokenizer and (resolved.needs_text_early or self.finish_reason):
            self._decode(self._detokenizer, len(self.token_ids) - is_stop_token)
        if self.finish_reason:
            self.constraint = None

    def _decode(self, detokenizer: Detokenizer, end: int) -> None:
        self._extend_text(detokenizer.push(self.token_ids[self._decoded_tokens : end]))
        self._decoded_tokens, token = end, self.token_ids[-1]
        if self._special_search and token not in detokenizer.shown and token in detokenizer.tokenizer.specials:
            special = detokenizer.tokenizer.specials[token]
            self._stop_at([self._special_search.add(special, len(self._text), hidden=True)])

    def _searches(self) -> list[StopSearch]:
        return [search for search in (self._text_search, self._special_search) if search]

    def _extend_text(self, piece: str) -> None:
        known = len(self._text)
        self._text += piece
        if self._text_search:
            self._stop_at([search.add(piece, known) for search in self._searches()])

    def _stop_at(self, found: list[int | None]) -> None:
        starts = [start for start in found if start is not None]
        if self.constraint:
            starts = [start for start in starts if self.constraint.accepts(self._text[:start])]
        if starts and len(self.token_ids) >= self._resolved.params.min_new_tokens:
            self._text = self._text[: min(starts)]
            self.finish_reason = "stop"

    def settled_text(self) -> str:
        """The text, less any ending that may yet turn out to be the start of a stop string."""
        if self.finish_reason or not self._text_search:
            return self._text
        starts = [start for search in self._searches() if (start := search.unsettled()) is not None]
        return self._text[: min(starts, default=None)]

    def progress(self) -> Progress:
        ids, scores = self.token_ids, (self._logprobs, self._top_logprobs)
        return Progress(self.settled_text(), len(ids), self.finish_reason, ids, *scores, self._ends_in_stop_token)

    def result(self) -> Result:
        assert self.finish_reason
        params = self._resolved.params
        return Result(
            self._text,
            self.token_ids,
            self.finish_reason,
            self._resolved.prompt_tokens,
            self._logprobs if params.logprobs or params.top_logprobs else None,
            self._top_logprobs if params.top_logprobs else None,
        )
