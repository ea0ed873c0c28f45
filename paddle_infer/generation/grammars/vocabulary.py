"""A tokenizer as llguidance sees it: the bytes that each token adds to an answer."""

import contextlib
import copy
from collections.abc import Sequence

from paddle_infer.errors import RequestError
from paddle_infer.generation.grammars.trial_worker import ByteVocabulary, Outline
from paddle_infer.processing.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # No UTF-8 text holds this byte, so llguidance marks the names of special tokens with it.


class Vocabulary(ByteVocabulary):
    """The bytes come from the decoder that writes the answer, so every kind of tokenizer works."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> None:
        """llguidance needs an EOS token, so a model without one gets the spare id `vocab_size`."""
        self._tokenizer = copy.copy(tokenizer)  # The original is a weak key of the cache that holds this.
        self._lead = tokenizer.decode(tokenizer.some_word)
        ends = tuple(token for token in eos_token_ids if token < vocab_size) or (vocab_size,)
        names = {token: tokenizer.piece(token) or "<eos>" for token in ends} | tokenizer.specials
        ids = range(max(vocab_size, ends[0] + 1))
        super().__init__([_SPECIAL + names[id].encode() if id in names else self._bytes_of(id) for id in ids], ends)

    def outline(self) -> Outline:
        """As much as compiling a grammar depends on."""
        known = (each for each in enumerate(self.tokens) if len(each[1]) == 1 or each[1].startswith(_SPECIAL))
        return len(self.tokens), self.ends, tuple(known)

    def _bytes_of(self, token: int) -> bytes:
        """Empty for an id that the tokenizer lacks, which is then never allowed."""
        tokenizer = self._tokenizer
        text = tokenizer.decode([*tokenizer.some_word, token])
        if "\ufffd" in text and (spelt := tokenizer.split_bytes(token)) is not None:
            return b"" if _SPECIAL in spelt else spelt
        return (text[len(self._lead) :] if text.startswith(self._lead) else tokenizer.decode([token])).encode()

    def __call__(self, text: bytes) -> list[int]:
        """Splits text that the grammar dictates into the tokens that the model is used to."""
        with contextlib.suppress(RequestError, UnicodeError, IndexError):
            tokens = self._tokenizer.encode_continuation(text.decode())
            spelt = b"".join(self.tokens[token] for token in tokens)
            if spelt in (text, text.rstrip(b" ")):  # T5's tokenizer drops a space at the end.
                return tokens + super().__call__(text[len(spelt) :])
        return super().__call__(text)  # The tokenizer normalised it, or took a part of it for a special token.
