"""Holds one continuation to a grammar: which tokens may come next, and where the answer may end."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher

from paddle_infer.errors import RequestError
from paddle_infer.generation.grammars.compiler import failure
from paddle_infer.generation.reasoning import Prelude, ThinkTags
from paddle_infer.generation.resolved import ResolvedParams
from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.replies import END_THINK
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.query import TokenMask


class _Position(NamedTuple):
    """What the grammar says of the next token."""

    mask: TokenMask | None  # None if the answer is complete and nothing can follow.
    may_stop: bool


_END = _Position(None, True)


class Constraint:
    """Each mask is computed as soon as the token before it is known, so that a failure ends only this request."""

    def __init__(
        self,
        matcher: LLMatcher,
        tokenizer: Tokenizer,
        resolved: ResolvedParams,
        tags: ThinkTags,
        prelude: Prelude | None,
        opening: str = "",
    ) -> None:
        """Takes over `matcher`, which is at the grammar's start. `prelude` is None if the answer starts at once.

        `opening` is what the matcher takes before the answer's text.
        """
        self._matcher, self._tokenizer, self._opening = matcher, tokenizer, opening
        self._start = matcher.deep_copy() if resolved.stop_strings else None
        self._resolved, self._tags, self._prelude = resolved, tags, prelude
        self._words = -(-resolved.vocab_size // 32)
        # If the model has no EOS, the id just past its vocabulary stands for one.
        spare_ids = [resolved.vocab_size] if resolved.vocab_size % 32 else []
        self._eos_ids = [*resolved.eos_ids, *spare_ids]
        self._has_reasoned = False
        self._tokens = 0
        self._drafted: Sequence[tuple[int, _Position]] = ()  # Each drafted token, and the position after it.
        self._last_mask: tuple[bytearray, TokenMask] | None = None
        self._position = self._compute_position()

    @property
    def is_finished(self) -> bool:
        return self._position.mask is None

    def fork(self) -> "Constraint":
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def mask(self, drafted: int = 0) -> TokenMask | None:
        """The mask after this many tokens of the draft that `check_draft` last returned."""
        return (self._drafted[drafted - 1][1] if drafted else self._position).mask

    def stops_at(self, token: int) -> bool:
        """Where the answer is not complete, a stop token is an ordinary one."""
        return self._position.may_stop and token in self._resolved.stop_ids

    def advance(self, token: int) -> None:
        """Takes a token that the mask allows, and that does not stop the answer."""
        self._tokens += 1
        if self._prelude is not None:
            self._has_reasoned |= self._prelude.closing is not None
            self._prelude = self._tags.after(self._prelude, token)
        if self._prelude is None and not self._matcher.consume_token(token):
            raise failure(self._matcher)
        if self._drafted and self._drafted[0][0] == token:
            self._position, self._drafted = self._drafted[0][1], self._drafted[1:]
        else:
            self._position, self._drafted = self._compute_position(), ()

    def forced_tokens(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return self._matcher.compute_ff_tokens() if self._prelude is None else []

    def check_draft(self, draft: Sequence[int]) -> list[int]:
        """Cuts a draft before the first token that is barred or that ends the answer, and computes its masks."""
        self._drafted, drafted = (), []
        ahead = None
        for token in draft:
            current = ahead or self
            if not ((mask := current.mask()) and mask.allows(token)) or current.stops_at(token):
                break
            ahead = ahead or self.fork()
            try:
                ahead.advance(token)
            except RequestError:  # The answer may never go there.
                break
            if ahead.is_finished:
                break
            drafted.append((token, ahead._position))
        self._drafted = drafted
        return [token for token, _ in drafted]

    def accepts(self, text: str) -> bool:
        """Whether a start of the continuation's text holds a complete answer."""
        if self._prelude is not None or self._start is None:
            return False
        if self._has_reasoned:
            _, closed, answer = text.partition(END_THINK)
            if not closed:
                return False
            text = answer.lstrip()
        tokenizer, matcher, text = self._tokenizer, self._start.deep_copy(), self._opening + text
        tokens = tokenizer.encode_continuation(text) if text else []
        if Detokenizer(tokenizer, tokenizer.some_word).push(tokens) != text:  # The tokenizer normalised it.
            return False
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def _compute_position(self) -> _Position:
        matcher, resolved, prelude = self._matcher, self._resolved, self._prelude
        if prelude is not None and prelude.closing is not None:
            return _Position(self._tags.reasoning_mask(prelude.closing), False)
        bits = bytearray(matcher.compute_bitmask()[: 4 * self._words])
        if matcher.is_error():
            raise failure(matcher)
        is_complete = matcher.is_accepting()
        for token in (*self._eos_ids, *resolved.stop_ids) if is_complete else self._eos_ids:
            bits[token >> 3] &= ~(1 << (token & 7))
        added = self._tags.extra_ids(prelude) if prelude is not None else []
        if not added and bits == bytes(len(bits)):
            if is_complete and self._tokens:
                return _END
            if not (is_complete and resolved.stop_ids):
                raise RequestError(
                    "The grammar allows no token of this model's vocabulary after the text so far. "
                    "Check that it asks only for characters that the model can write."
                )
            added = list(resolved.stop_ids)  # The only answer is the empty one.
        elif is_complete and self._tokens >= resolved.params.min_new_tokens:
            added = [*added, *resolved.stop_ids]
        for token in added:
            bits[token >> 3] |= 1 << (token & 7)
        # Inside a string the mask stays the same, and a mask is cheaper to apply the second time.
        if not self._last_mask or self._last_mask[0] != bits:
            self._last_mask = bits, TokenMask(np.frombuffer(bits, np.int32), resolved.vocab_size)
        return _Position(self._last_mask[1], is_complete)
