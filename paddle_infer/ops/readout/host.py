"""Answers a step's query from logits that are on the host."""

from collections.abc import Callable, Sequence
from math import isfinite

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.query import BARRED_SCORE, Answers, Draw, Edits, Logprobs, Query, Scoring

_SEGMENT = 256


def answer_on_host(query: Query, logits: Array, sample: Callable[[Array, Sequence[Draw]], list[int]]) -> Answers:
    """Edits `logits` in place, and returns views of them."""
    if not (query.edits or query.scorings or query.whole_rows):
        return Answers(sample(logits, query.draws) if query.draws else [], {}, {})
    drawn_rows = {draw.row for draw in query.draws} if query.scorings else ()
    logprobs: dict[int, Logprobs] = {}
    awaiting_draws: dict[int, Array] = {}
    for row, scoring in query.scorings.items():
        if is_finite(logits[row]):
            distribution = log_softmax(logits[row])
            logprobs[row] = read_logprobs(distribution, scoring)
            if row in drawn_rows:
                awaiting_draws[row] = distribution
    for row, edits in query.edits.items():
        apply_edits(logits[row], edits)
    drawn = sample(logits, query.draws) if query.draws else []
    if awaiting_draws:
        for draw, token in zip(query.draws, drawn, strict=True):
            if draw.row in awaiting_draws:
                logprobs[draw.row].of[token] = awaiting_draws[draw.row].item(token)
    return Answers(drawn, logprobs, {row: logits[row] for row in query.whole_rows})


def draw_edited(query: Query, draw: Callable[[], list[int]], view_logits: Callable[[], Array]) -> list[int]:
    """For a query that only draws. `draw` makes all of its draws, from the memory that `view_logits` gives."""
    pending = query.edits
    if not pending:
        return draw()
    only_masks = not any(edits.scaled_ids or edits.biased_ids for edits in pending.values())
    if only_masks and not any(each.temperature for each in query.draws):
        # A mask that allows the likeliest token cannot change a greedy draw, and that is the usual case.
        drawn = draw()
        pending = {
            each.row: edits
            for each, token in zip(query.draws, drawn, strict=True)
            if (edits := pending.get(each.row)) and edits.mask and (token < 0 or not edits.mask.allows(token))
        }
        if not pending:
            return drawn
    logits = view_logits()
    for row, edits in pending.items():
        apply_edits(logits[row], edits)
    return draw()


def read_logprobs(distribution: Array, scoring: Scoring) -> Logprobs:
    top = best_ids(distribution, scoring.top) if scoring.top else []
    candidates = {}
    if scoring.candidates:
        scores = distribution
        if scoring.edits:
            scores = distribution.copy()
            apply_edits(scores, scoring.edits)
        candidates = _look_up(scores, (*best_ids(scores, scoring.candidates), *scoring.tokens))
    return Logprobs(_look_up(distribution, (*scoring.tokens, *top, *candidates)), top, candidates)


def _look_up(scores: Array, tokens: Sequence[int]) -> dict[int, float]:
    return dict(zip(tokens, map(scores.item, tokens), strict=True))


def apply_edits(scores: Array, edits: Edits) -> None:
    if edits.scaled_ids:
        ids = np.array(edits.scaled_ids, np.intp)
        values = scores[ids]
        scores[ids] = np.where(values < 0, values * edits.factor, values / edits.factor)
    if edits.biased_ids:
        scores[np.array(edits.biased_ids, np.intp)] += np.array(edits.biases, np.float64)
    if edits.mask:
        mostly_allowed, others = edits.mask.exceptions
        if mostly_allowed:
            scores[others] = BARRED_SCORE
        else:
            kept = scores[others]
            scores.fill(BARRED_SCORE)
            scores[others] = kept


def is_finite(logits: Array) -> bool:
    return isfinite(logits.min()) and isfinite(logits.max())


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def best_ids(scores: Array, count: int) -> list[int]:
    """The ids of the highest scores, best first; of equal ones, the lowest id first."""
    # The best `count` are all at or above the count-th best of the segments' maxima, which few others are.
    maxima = np.maximum.reduceat(scores, np.arange(0, len(scores), _SEGMENT))
    maxima.sort()
    (ids,) = (scores >= (maxima[-count] if count <= len(maxima) else -np.inf)).nonzero()
    best: list[int] = ids[(-scores[ids]).argsort(kind="stable")[:count]].tolist()
    return best
