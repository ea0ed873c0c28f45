"""Turns tokens into text as they come."""

import codecs
import itertools
import re
from collections.abc import Collection, Sequence

from paddle_infer.processing.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # Bytes.
_BAD_BYTE = re.compile("[\udc80-\udcff]")  # As the error handler `surrogateescape` writes it.


class Detokenizer:
    """Never gives half a character, and gives the same text however the tokens are grouped. Copying it forks it.

    A token's text depends on what precedes it (a leading space is dropped at the start of a text), so each is decoded
    behind the one before. Tokens that split characters are read as bytes. Bytes that can be no character give U+FFFD.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], echoed: bool = False, shown: Collection[int] = ()
    ) -> None:
        """A character that the prompt leaves unfinished is given once it is finished.

        If it never is, it is given, as U+FFFD, only after a prompt that is `echoed` without it.
        Special tokens give no text, except for those in `shown` and those that the tokenizer keeps.
        """
        self.tokenizer, self.shown = tokenizer, {*shown, *tokenizer.kept} if tokenizer.kept else shown
        self._previous: tuple[int, ...] = ()
        self._pending = b""  # The start of a character.
        self._inherited = 0  # How many of these bytes are the prompt's.
        self._each_byte = False  # Byte fallback replaces each bad byte, and byte-level BPE each bad sequence.
        with_text = (token for token in reversed(prompt) if token >= 0 and tokenizer.gives_text(token))
        self.push([*itertools.islice(with_text, _LONGEST_CHARACTER)][::-1])
        self._inherited = 0 if echoed else len(self._pending)

    def push(self, token_ids: Sequence[int]) -> str:
        """The text that these tokens complete."""
        return "".join(
            self._push(token) for token in token_ids if self.tokenizer.gives_text(token) or token in self.shown
        )

    def flush(self) -> str:
        """Gives up on an unfinished character."""
        return self._read(b"", final=True) if self._pending else ""

    def _push(self, token: int) -> str:
        tokenizer, previous = self.tokenizer, self._previous
        if token in tokenizer.specials:
            self._previous = tokenizer.some_word
            return self.flush() + tokenizer.specials[token]
        if (spelt := tokenizer.split_bytes(token)) is not None:
            self._previous, self._each_byte = tokenizer.some_word, tokenizer.is_byte_token(token)
            return self._read(spelt)
        self._previous = (token,)
        before, text = tokenizer.decode(previous) if previous else "", tokenizer.decode([*previous, token])
        return self.flush() + (text[len(before) :] if text.startswith(before) else tokenizer.decode([token]))

    def _read(self, spelt: bytes, final: bool = False) -> str:
        data = self._pending + spelt
        # Python waits for the third byte of a surrogate, though none can make a character of it.
        text, used = codecs.utf_8_decode(data, "surrogateescape", final or b"\xed\xa0" <= data[-2:] <= b"\xed\xbf")
        self._pending = data[used:]
        if text:
            text, self._inherited = text[self._inherited :] if _BAD_BYTE.match(text) else text, 0
        if self._each_byte:
            return _BAD_BYTE.sub("\ufffd", text)
        return text.encode(errors="surrogateescape").decode(errors="replace")
