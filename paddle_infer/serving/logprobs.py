"""Log-probabilities in the two shapes that OpenAI gives them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from paddle_infer.processing.detokenizer import Detokenizer
from paddle_infer.processing.token_texts import TokenTexts

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class Scored(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token.
    top: dict[int, float]  # Best first.


class Offsets:
    """Where each token starts in a text, in characters. The parts of one character all start where it does."""

    def __init__(
        self,
        token_texts: TokenTexts,
        before: Sequence[int],
        start: int,
        text: str = "",
        echoed: bool = False,
        skip_special_tokens: bool = True,
    ) -> None:
        """`text` is a prompt as it was typed, which may spell out special tokens."""
        self._token_texts, self._offset, self._text = token_texts, start, text
        tokenizer = token_texts.tokenizer
        shown = tokenizer.specials if tokenizer and not skip_special_tokens else ()
        self._detokenizer = tokenizer and Detokenizer(tokenizer, before, echoed, shown)

    def of(self, token: int, ends_text: bool = False) -> int:
        if ends_text:  # A stop token adds nothing to the text.
            return self._offset
        start, name = self._offset, self._token_texts.name(token)
        piece = self._detokenizer.push([token]) if self._detokenizer else ""
        if not piece and self._text.startswith(name, start):
            piece = name
        self._offset += len(piece)
        # Stray bytes before it turn into a character only now.
        return self._offset - len(name) if piece.endswith(name) else start


def chat_logprobs(scored: Iterable[Scored], token_texts: TokenTexts) -> dict[str, Any]:
    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        spelt = token_texts.bytes_of(token)
        return {"token": token_texts.name(token), "logprob": _finite(logprob), "bytes": spelt and list(spelt)}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top.items()]}
        for token, logprob, top in scored
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(scored: Sequence[Scored], offsets: list[int], token_texts: TokenTexts) -> dict[str, Any]:
    def top_tokens(token: int, logprob: float | None, top: dict[int, float]) -> dict[str, float | None] | None:
        """They include the token itself. Of two ids that are spelt alike, the likelier stands."""
        if logprob is None:
            return None
        named: dict[str, float | None] = {}
        for other, value in (*top.items(), (token, logprob)):
            named.setdefault(token_texts.name(other, "bytes:"), _finite(value))
        return named

    return {
        "tokens": [token_texts.name(each.token, "bytes:") for each in scored],
        "token_logprobs": [_finite(each.logprob) for each in scored],
        "top_logprobs": [top_tokens(*each) for each in scored],
        "text_offset": offsets,
    }


def _finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _LOWEST)
