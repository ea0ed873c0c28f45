"""What is read from a step's logits: draws, edits and log-probabilities."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from paddle_infer.batch import Array

BARRED = -1e38  # A barred token's score. Finite, so that the check for non-finite logits still means what it says.
MAX_TEMPERATURE = 1e30  # Above it, a barred token could be drawn.


class Draw(NamedTuple):
    """How to pick one token from a row of a step's logits. The filters apply in the order of these fields."""

    row: int
    temperature: float = 0.0  # 0 picks the first of the largest logits.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # The random number, from 0 up to but not including 1.


class Edits(NamedTuple):
    """Changes to a few scores of a row, made in the order of these fields."""

    prompt_ids: Array
    generated: Sequence[int]
    repetition: float = 1.0  # Divides the score of each of those tokens, or multiplies it if it is negative.
    frequency: float = 0.0  # Subtracted for each time that a token was generated,
    presence: float = 0.0  # and this once.
    barred: Collection[int] = ()


class Scoring(NamedTuple):
    """Which log-probabilities of a row are wanted, besides those of the tokens that are drawn from it."""

    tokens: Collection[int] = ()
    top: int = 0  # This many of the likeliest tokens.
    candidates: int = 0  # For beam search: this many of the best tokens,
    edits: Edits | None = None  # after these edits to the log-probabilities.


class Logprobs(NamedTuple):
    """What a Scoring finds. Of tokens that tie, the lowest id ranks first."""

    of: dict[int, float]  # The model's own, of all tokens that were given, drawn or ranked.
    top: list[int]  # Best first.
    candidates: dict[int, float]  # After the edits: the best first, then the other given tokens.


class Query(NamedTuple):
    """All that is to be read from a step's logits. It is known before the step, so they can stay on their device."""

    draws: list[Draw]
    edits: dict[int, Edits]  # By row. Only the draws see them.
    scorings: dict[int, Scoring]  # By row.
    whole_rows: list[int]  # None of which may have edits.


class Answers(NamedTuple):
    drawn: list[int]  # For each draw: -1 if its row is not finite.
    logprobs: dict[int, Logprobs]  # By row, and missing if it is not finite.
    whole_rows: dict[int, Array]  # The next step may overwrite them.
