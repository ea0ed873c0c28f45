"""A tokenizer as llguidance sees it: the bytes that each token adds to an answer."""

import contextlib
import copy
from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from paddle_infer.errors import RequestError
from paddle_infer.processing.tokenizer import Tokenizer

_SPECIAL = b"\xff"  # No UTF-8 text holds this byte, so llguidance marks the names of special tokens with it.


def grammar_tokenizer(tokenizer: Tokenizer, vocab_size: int, eos_token_ids: Sequence[int]) -> LLTokenizer:
    """llguidance needs an EOS token, so a model without one gets the spare id `vocab_size`."""
    ends = [token for token in eos_token_ids if token < vocab_size] or [vocab_size]
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, max(vocab_size, ends[0] + 1), ends)), eos_token=ends)


class _Vocabulary:
    """What `TokenizerWrapper` reads. The bytes come from the decoder that writes the answer, whatever its kind."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: Sequence[int]) -> None:
        self._tokenizer = copy.copy(tokenizer)  # The original is a weak key of the cache that holds this.
        self._lead = tokenizer.decode(tokenizer.some_word)
        names = {token: tokenizer.piece(token) or "<eos>" for token in ends} | tokenizer.specials
        self.eos_token_id = ends[0]
        self.tokens = [_SPECIAL + names[id].encode() if id in names else self._bytes_of(id) for id in range(size)]
        self._single_bytes = {spelt[0]: token for token, spelt in enumerate(self.tokens) if len(spelt) == 1}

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
            if b"".join(self.tokens[token] for token in tokens) == text:
                return tokens
        # The tokenizer normalised the text, or took a part of it for a special token.
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]
