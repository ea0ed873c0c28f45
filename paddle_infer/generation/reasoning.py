"""Follows the reasoning that a model writes before its answer, so that a grammar can start after it."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from paddle_infer.processing.prompt import EncodedPrompt
from paddle_infer.processing.replies import END_THINK, THINK
from paddle_infer.processing.tokenizer import Tokenizer
from paddle_infer.query import TokenMask

_TAG_TOKENS = 12  # Enough to spell a tag letter by letter, with the line breaks after it.
_MOST_BREAK_TOKENS = 2  # Between the closing tag and the answer.
_SPACE_SPELLINGS = " \nĠĊ▁"  # In the pieces of byte-level and SentencePiece vocabularies.


class Prelude(NamedTuple):
    """Where a continuation stands before its answer has begun."""

    closing: str | None = None  # Inside the reasoning: the start of the closing tag that it ends with, often empty.
    breaks_left: int | None = None  # After the reasoning: how many more tokens may be line breaks.


class ThinkTags:
    """How one model's tokens spell <think> and </think>. The closing tag may take several tokens."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Collection[int], vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_ids = [token for token in eos_ids if token < vocab_size]
        opening = tokenizer.added_id(THINK)
        reasons = "think>" in str(tokenizer.chat_template)
        self._opening_ids = [opening] if reasons and opening is not None and opening < vocab_size else []
        self._masks: dict[str, TokenMask] = {}

    def start(self, prompt: EncodedPrompt) -> Prelude | None:
        """None if the answer starts at once."""
        last = [token for token in prompt.lead[-_TAG_TOKENS:] if token >= 0]
        pieces = (self._piece(token).replace("<0x0A>", "\n") for token in last)
        ending = "".join(pieces).rstrip(_SPACE_SPELLINGS)
        if prompt.reply.opens_reasoning if prompt.reply else ending.endswith(THINK):
            prelude = Prelude(closing="")
        elif prompt.opens_turn and self._opening_ids and not ending.endswith(END_THINK):
            prelude = Prelude()
        else:
            return None
        # The vocabulary is read here, on the caller's thread, rather than in a step.
        self._masks = self._masks or self._reasoning_masks()
        return prelude

    def reasoning_mask(self, closing: str) -> TokenMask:
        return self._masks[closing]

    def extra_ids(self, prelude: Prelude) -> list[int]:
        """Outside the reasoning, the tokens that may come in place of the answer's first."""
        if prelude.breaks_left is None:
            return self._opening_ids
        return self._break_ids if prelude.breaks_left else []

    def after(self, prelude: Prelude, token: int) -> Prelude | None:
        """None if the token belongs to the answer."""
        if prelude.closing is not None:
            text = prelude.closing + self._piece(token)
            if END_THINK in text:
                return Prelude(breaks_left=_MOST_BREAK_TOKENS)
            last = text[text.rfind("<") :]
            return Prelude(closing=last if END_THINK.startswith(last) else "")
        if token not in self.extra_ids(prelude):
            return None
        return Prelude(breaks_left=prelude.breaks_left - 1) if prelude.breaks_left else Prelude(closing="")

    def _piece(self, token: int) -> str:
        return self._tokenizer.piece(token) or ""

    @functools.cached_property
    def _break_ids(self) -> list[int]:
        ids = {token for text in ("\n", "\n\n") for token in self._tokenizer.encode_continuation(text)}
        return [token for token in ids if token < self._vocab_size and self._tokenizer.decode([token]).isspace()]

    def _reasoning_masks(self) -> dict[str, TokenMask]:
        """Bars EOS, and the tokens that would close the tag and run on into the answer, unseen by the grammar."""
        pieces = {token: piece for token in range(self._vocab_size) if ">" in (piece := self._piece(token))}
        masks = {}
        for closing in (END_THINK[:length] for length in range(len(END_THINK))):
            rests = {token: (closing + piece).partition(END_THINK)[2] for token, piece in pieces.items()}
            running_on = [token for token, rest in rests.items() if rest.strip(_SPACE_SPELLINGS)]
            masks[closing] = TokenMask.barring([*self._eos_ids, *running_on], self._vocab_size)
        return masks
