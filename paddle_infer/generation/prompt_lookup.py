"""Guesses the next tokens by finding the latest ones earlier in the sequence."""

from collections.abc import Sequence

_NGRAM_SIZES = (4, 2)
_FIRST_DRAFT_LENGTH = 3
MAX_DRAFT_LENGTH = 11


class PromptLookup:
    """Drafts grow while they are accepted and shrink when they are not, so wrong guesses cost little."""

    def __init__(self) -> None:
        self._ngram_ends: dict[tuple[int, ...], int] = {}  # An n-gram -> where it last ended.
        self._indexed = 0
        self._length = _FIRST_DRAFT_LENGTH

    def draft(self, tokens: Sequence[int], limit: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for size in _NGRAM_SIZES:
                if end >= size:
                    self._ngram_ends[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in _NGRAM_SIZES:
            if start := self._ngram_ends.get(tuple(tokens[-size:])):
                # A match close to the end is a repetition, which the draft continues.
                source = tokens[start : start + MAX_DRAFT_LENGTH]
                draft = [source[index % len(source)] for index in range(min(self._length, limit))]
                return draft if min(draft, default=0) >= 0 else []
        return []

    def record(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._length = min(2 * self._length + 1, MAX_DRAFT_LENGTH) if accepted == drafted else accepted + 1
