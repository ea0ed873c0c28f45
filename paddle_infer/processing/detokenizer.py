"""Turns tokens into text as they come."""

from collections.abc import Sequence

from paddle_infer.processing.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_LONGEST_CONTEXT = 8


class Detokenizer:
    """Never gives half a character, and gives the same text however the tokens are grouped. Copying it forks it.

    A token's text depends on what precedes it (a leading space is dropped at the start of a text), so new
    tokens are decoded behind the last ones that gave text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._pending: tuple[int, ...] = ()
        self._given = 0  # Characters of the pending tokens' text.
        for count in range(1, _LONGEST_CONTEXT + 1):
            self._set_context(tuple(token for token in prompt[-count:] if token >= 0))
            if self._context_text and _INCOMPLETE not in self._context_text:
                break

    def push(self, token_ids: Sequence[int]) -> str:
        """The text that these tokens complete."""
        pending = self._pending + tuple(token_ids)
        text = self._decode(self._context + pending)
        if len(token_ids) > 1 and _INCOMPLETE in text:
            # With byte fallback, one bad byte spoils all characters in its run of bytes, even those before it.
            return "".join(self.push([token]) for token in token_ids)
        text = text[len(self._context_text) :] if text.startswith(self._context_text) else self._decode(pending)
        piece = text.rstrip(_INCOMPLETE)[self._given :]
        if text.endswith(_INCOMPLETE) or not (text or self._context_text):
            self._pending, self._given = pending, self._given + len(piece)
        elif text:
            self._set_context(pending)
            self._pending, self._given = (), 0
        return piece

    def _set_context(self, token_ids: tuple[int, ...]) -> None:
        self._context, self._context_text = token_ids, self._decode(token_ids)
