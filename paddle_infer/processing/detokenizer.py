"""Turns tokens into text as they come."""

from collections.abc import Sequence

from paddle_infer.processing.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_LONGEST_CONTEXT = 8


class Detokenizer:
    """Never gives half a character. Copying it forks it.

    A token's text depends on what precedes it (a leading space is dropped at the start of a text), so new
    tokens are decoded behind the last ones that gave text.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        self._context: tuple[int, ...] = ()
        self._context_length = 0
        self._pending: tuple[int, ...] = ()
        for count in range(1, _LONGEST_CONTEXT + 1):
            tail = tuple(token for token in prompt[-count:] if token >= 0)
            text = self._decode(tail)
            if text and _INCOMPLETE not in text:
                self._context, self._context_length = tail, len(text)
                break

    def push(self, token_ids: Sequence[int], final: bool = False) -> str:
        """The text that these tokens complete. With `final`, all that is left."""
        self._pending += tuple(token_ids)
        text = self._decode(self._context + self._pending)[self._context_length :]
        if not text or (text.endswith(_INCOMPLETE) and not final):
            return ""
        self._context, self._pending = self._pending, ()
        self._context_length = len(self._decode(self._context))
        return text
