"""Log-probabilities in the two shapes that OpenAI gives them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.tokenizer import Tokenizer

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token.
    top: dict[int, float]  # Best first.


class Vocabulary:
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


class Offsets:
    """Where each token starts in a text, in characters. The parts of one character all start where it does."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        before: Sequence[int],
        start: int,
        text: str = "",
        echoed: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        """`text` is a prompt as it was typed, which may spell out special tokens."""
        self._vocabulary, self._offset, self._text = vocabulary, start, text
        tokenizer = vocabulary.tokenizer
        shown = tokenizer.specials if tokenizer and not skip_special_tokens else ()
        self._detokenizer = tokenizer and Detokenizer(tokenizer, before, echoed, shown)

    def of(self, token: int, ends_text: bool = False) -> int:
        if ends_text:  # A stop token adds nothing to the text.
            return self._offset
        start, name = self._offset, self._vocabulary.name(token)
        piece = self._detokenizer.push([token]) if self._detokenizer else ""
        if not piece and self._text.startswith(name, start):
            piece = name
        self._offset += len(piece)
        # Stray bytes before it turn into a character only now.
        return self._offset - len(name) if piece.endswith(name) else start


def chat_logprobs(scored: Iterable[Scored], vocabulary: Vocabulary) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        spelt = vocabulary.bytes_of(token)
        return {"token": vocabulary.name(token), "logprob": _finite(logprob), "bytes": spelt and list(spelt)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in scored
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(scored: Sequence[Scored], offsets: list[int], vocabulary: Vocabulary) -> dict[str, Any]:
    def top_tokens(token: int, logprob: float | None, top: dict[int, float]) -> dict[str, float | None] | None:
        """They include the token itself. Of two ids that are spelt alike, the likelier stands."""
        if logprob is None:
            return None
        named: dict[str, float | None] = {}
        for other, value in (*top.items(), (token, logprob)):
            named.setdefault(vocabulary.name(other, "bytes:"), _finite(value))
        return named

    return {
        "tokens": [vocabulary.name(each.token, "bytes:") for each in scored],
        "token_logprobs": [_finite(each.logprob) for each in scored],
        "top_logprobs": [top_tokens(*each) for each in scored],
        "text_offset": offsets,
    }


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST)
