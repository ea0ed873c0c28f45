"""What is read from a step's logits: draws, edits and log-probabilities."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from paddle_infer.batch import Array

BARRED_SCORE = -1e38  # Finite, so that a masked row passes the check for non-finite logits.
MAX_TEMPERATURE = 1e30  # Above it, a barred token could be drawn.


class Draw(NamedTuple):
    """How to pick one token from a row of a step's logits. The filters apply in the order of these fields."""

    row: int
    temperature: float = 0.0  # 0 picks the first of the largest logits.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # The random number, from 0 up to but not including 1.


class TokenMask:
    """The tokens that a row allows. Give rows with equal masks one object: a step uploads each object once."""

    def __init__(self, words: Array, vocab_size: int) -> None:
        self.words = words  # int32. Bit `token % 32` of word `token // 32` is set if the token is allowed.
        self.vocab_size = vocab_size

    @classmethod
    def barring(cls, token_ids: Collection[int], vocab_size: int) -> "TokenMask":
        allowed = np.ones(-(-vocab_size // 32) * 32, bool)
        allowed[list(token_ids)] = False
        return cls(np.packbits(allowed, bitorder="little").view(np.int32), vocab_size)

    @cached_property
    def exceptions(self) -> tuple[bool, Array]:
        """Whether most tokens are allowed, and the ids of the others, which are usually few."""
        allowed = np.unpackbits(self.words.view(np.uint8), count=self.vocab_size, bitorder="little").view(bool)
        mostly_allowed = bool(2 * np.count_nonzero(allowed) > self.vocab_size)
        return mostly_allowed, (~allowed if mostly_allowed else allowed).nonzero()[0]

    def allows(self, token: int) -> bool:
        return bool(self.words.item(token >> 5) >> (token & 31) & 1)


class Edits(NamedTuple):
    """Changes to a row's scores: a factor, then biases, then a mask.

    The sequences are lists, or the faster `array("i")` for ids and `array("d")` for biases.
    """

    scaled_ids: Sequence[int] = ()  # An id that repeats is scaled once.
    factor: float = 1.0  # Divides the score of each of those tokens, or multiplies it if it is negative.
    biased_ids: Sequence[int] = ()  # No id may repeat.
    biases: Sequence[float] = ()  # One for each of those tokens, added to its score in float64.
    mask: TokenMask | None = None  # A token that it does not allow gets BARRED_SCORE.


class Scoring(NamedTuple):
    """Which log-probabilities to read from a row, besides those of the tokens that are drawn from it."""

    tokens: Collection[int] = ()
    top: int = 0  # How many of the likeliest tokens.
    candidates: int = 0  # For beam search: how many of the best tokens after `edits`.
    edits: Edits | None = None  # They apply to the log-probabilities, and only the candidates see them.


class Logprobs(NamedTuple):
    """The answer to a Scoring. Of tokens that tie, the lowest id ranks first."""

    of: dict[int, float]  # By token, without edits: of all tokens that were given, drawn or ranked.
    top: list[int]  # The likeliest tokens, best first.
    candidates: dict[int, float]  # After the edits: the best first, then the other given tokens.


class Query(NamedTuple):
    """All that is to be read from a step's logits. It is known before the step, so they can stay on their device."""

    draws: list[Draw]
    edits: dict[int, Edits]  # By row. Only the draws see them.
    scorings: dict[int, Scoring]  # By row.
    whole_rows: list[int]  # Rows to return as they are. They must not have edits.


class Answers(NamedTuple):
    drawn: list[int]  # For each draw: -1 if its row is not finite.
    logprobs: dict[int, Logprobs]  # By row, and missing if it is not finite.
    whole_rows: dict[int, Array]  # The next step may overwrite them.
