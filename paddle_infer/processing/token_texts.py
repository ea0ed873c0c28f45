"""The text of single tokens, to show beside their log-probabilities."""

from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.tokenizer import Tokenizer


class TokenTexts:
    """Each token's own bytes, which may be part of a character."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.tokenizer = tokenizer
        self._known: dict[int, bytes | None] = {}

    def bytes_of(self, token: int) -> bytes | None:
        if token not in self._known:
            self._known[token] = self._look_up(token)
        return self._known[token]

    def name(self, token: int, partial_prefix: str = "") -> str:
        if (spelt := self.bytes_of(token)) is None:
            return f"token_id:{token}"
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return partial_prefix + "".join(f"\\x{byte:02x}" for byte in spelt)

    def _look_up(self, token: int) -> bytes | None:
        if self.tokenizer is None or (piece := self.tokenizer.piece(token)) is None:
            return None
        if (spelt := self.tokenizer.split_bytes(token)) is not None:
            return spelt
        # At the start of a text, a token could lose its leading space.
        text = Detokenizer(self.tokenizer, self.tokenizer.some_word).push([token])
        return (text or piece).encode()
