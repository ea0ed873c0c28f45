"""Answers a step's query where the logits are, on the GPU. The tables mirror custom_ops/cuda/readout.h."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import BARRED, Answers, Array, Edits, Logprobs, Query, Scoring
from paddle_infer.ops import transfers

_CHANGE = np.dtype([("token", np.int32), ("repetition", np.float32), ("subtracted", np.float64)])


class _Places(NamedTuple):
    """Where a scoring's answers are among the lookups."""

    own: slice
    top: slice
    candidates: slice
    given: slice  # The given tokens, edited as the candidates are.


class DeviceReadout:
    """Turns a query into `words`, which go up with the step, and what comes back into answers.

    The op numbers its rows: those of log-probabilities, then the edited ones, then the logits. It first picks tokens,
    by drawing and by ranking, and then looks scores up. In a lookup, the token -1 - n stands for pick n.
    """

    def __init__(self, query: Query, vocab_size: int) -> None:
        self._query = query
        self._vocab_size = vocab_size
        self._picks = len(query.draws)
        self._changes: list[Array] = []
        self._edited: list[tuple[int, int, int]] = []  # Source row, first change, end of the changes.
        self._rankings: list[tuple[int, int, int]] = []  # Row, first pick, count.
        self._lookups: list[tuple[int, int]] = []  # Row, token.

        scorings = query.scorings
        first_logits = len(scorings) + len(query.edits) + sum(1 for scoring in scorings.values() if scoring.edits)
        edited = {row: self._edit(first_logits + row, edits) for row, edits in query.edits.items()}
        draws = np.array(query.draws, np.float64)
        if query.draws:
            draws[:, 0] = [edited.get(draw.row, first_logits + draw.row) for draw in query.draws]
        drawn_from: dict[int, list[int]] = defaultdict(list)
        for pick, draw in enumerate(query.draws if scorings else ()):
            drawn_from[draw.row].append(-1 - pick)
        self._places = [self._score(index, scorings[row], drawn_from[row]) for index, row in enumerate(scorings)]

        tables = (scorings, query.whole_rows, *self._edited, *self._rankings, *self._lookups)
        integers = np.array([*chain.from_iterable(tables), 0], np.int32)  # The 0 keeps the tensor from being empty.
        self.words = np.concatenate([table.reshape(-1).view(np.int32) for table in (draws, *self._changes, integers)])

    def answers(self, logits: Tensor, words: Tensor) -> Answers:
        query, picks = self._query, self._picks
        if not (picks or self._lookups or query.whole_rows):
            return Answers([], {}, {})  # The middle of a long prompt, which need not be waited for.
        sizes = [len(query.draws), sum(map(len, self._changes)), len(query.scorings), len(query.whole_rows)]
        sizes += [len(self._edited), len(self._rankings), len(self._lookups), picks]
        results = transfers.download(paddle._C_ops._run_custom_op("paddle_infer_readout", logits, words, sizes)[0])
        picked: list[int] = results[:picks].tolist()
        floats, lookups = results[picks:].view(np.float32), len(self._lookups)
        tokens = [token if token >= 0 else picked[-1 - token] for _, token in self._lookups]
        found = list(zip(tokens, floats[:lookups].tolist(), strict=True))
        logprobs = {
            row: Logprobs(
                dict(found[places.own]),
                list(_best_first(found[places.top])),
                _best_first(found[places.candidates]) | dict(found[places.given]),
            )
            for row, places in zip(query.scorings, self._places, strict=True)
            if not np.isnan(floats[places.own]).any()
        }
        whole_rows = dict(zip(query.whole_rows, floats[lookups:].reshape(-1, self._vocab_size), strict=True))
        return Answers(picked[: len(query.draws)], logprobs, whole_rows)

    def _score(self, row: int, scoring: Scoring, drawn: list[int]) -> _Places:
        edited = self._edit(row, scoring.edits) if scoring.edits else row
        top, candidates = self._rank(row, scoring.top), self._rank(edited, scoring.candidates)
        own = self._look_up(row, (*top, *candidates, *drawn, *scoring.tokens))
        return _Places(
            own,
            slice(own.start, own.start + len(top)),
            self._look_up(edited, candidates),
            self._look_up(edited, scoring.tokens if candidates else ()),
        )

    def _edit(self, source: int, edits: Edits) -> int:
        first = self._edited[-1][2] if self._edited else 0
        self._changes.append(_changes_of(edits))
        self._edited.append((source, first, first + len(self._changes[-1])))
        return len(self._query.scorings) + len(self._edited) - 1

    def _rank(self, row: int, count: int) -> range:
        first, count = self._picks, min(count, self._vocab_size)
        if count:
            self._rankings.append((row, first, count))
            self._picks += count
        return range(-1 - first, -1 - self._picks, -1)

    def _look_up(self, row: int, tokens: Iterable[int]) -> slice:
        first = len(self._lookups)
        self._lookups += [(row, token) for token in tokens]
        return slice(first, len(self._lookups))


def _changes_of(edits: Edits) -> Array:
    """One change for each token, so that no two threads write to one score."""
    generated, barred = np.array(edits.generated, np.intp), np.array(list(edits.barred), np.intp)
    tokens = np.unique(np.concatenate([generated, barred, edits.prompt_ids[: None if edits.repetition != 1 else 0]]))
    changes = np.zeros(len(tokens), _CHANGE)
    changes["token"], changes["repetition"] = tokens, edits.repetition
    if edits.frequency or edits.presence:
        ids, counts = np.unique(generated, return_counts=True)
        changes["subtracted"][np.searchsorted(tokens, ids)] = counts * edits.frequency + edits.presence
    places = np.searchsorted(tokens, barred)
    changes["repetition"][places], changes["subtracted"][places] = 0, -BARRED
    return changes


def _best_first(scores: Sequence[tuple[int, float]]) -> dict[int, float]:
    return dict(sorted(scores, key=lambda entry: (-entry[1], entry[0])))
