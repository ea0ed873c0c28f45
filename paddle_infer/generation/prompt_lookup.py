"""Guesses the next tokens by finding the latest ones earlier in the sequence."""

from collections.abc import Sequence

_MATCH_SIZES = (4, 2)
_FIRST_DRAFT = 3
_LONGEST_DRAFT = 11


class PromptLookup:
    """Drafts grow while they are accepted and shrink when they are not, so wrong guesses cost little."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # A run of tokens -> where it last ended.
        self._indexed = 0
        self._length = _FIRST_DRAFT

    def draft(self, tokens: Sequence[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for size in _MATCH_SIZES:
                if end >= size:
                    self._followers[tuple(tokens[end - size : end])] = end
        self._indexed = len(tokens)
        for size in _MATCH_SIZES:
            if start := self._followers.get(tuple(tokens[-size:])):
                # A match close to the end is a repetition, which the draft continues.
                source = tokens[start : start + _LONGEST_DRAFT]
                draft = [source[index % len(source)] for index in range(min(self._length, most))]
                return draft if min(draft, default=0) >= 0 else []
        return []

    def record(self, drafted: int, accepted: int) -> None:
        if drafted:
            self._length = min(2 * self._length + 1, _LONGEST_DRAFT) if accepted == drafted else accepted + 1
