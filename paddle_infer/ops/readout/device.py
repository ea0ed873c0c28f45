"""Answers a step's query where the logits are, on the GPU. The tables mirror custom_ops/cuda/readout.h."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from math import isnan
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops import paddle_internals, transfers
from paddle_infer.query import Answers, Edits, Logprobs, Query, Scoring

_EDITED_ROW = np.dtype(
    [("frequency", "f8"), ("presence", "f8"), ("repetition", "f4"), ("source", "i4"), ("bounds", "i4", 4)]
)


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
        self._edited: list[tuple[float, float, float, int, list[int]]] = []
        self._edit_tokens: list[Array] = []
        self._edit_token_count = 0
        self._rankings: list[tuple[int, int, int]] = []  # Row, first pick, count.
        self._lookups: list[tuple[int, int]] = []  # Row, token.

        scorings = query.scorings
        first_logits = len(scorings) + len(query.edits) + sum(1 for scoring in scorings.values() if scoring.edits)
        edited = {row: self._edit(first_logits + row, edits) for row, edits in query.edits.items()}
        draws = [(edited.get(row, first_logits + row), *settings) for row, *settings in query.draws]
        drawn_from: dict[int, list[int]] = defaultdict(list)
        for pick, draw in enumerate(query.draws if scorings else ()):
            drawn_from[draw.row].append(-1 - pick)
        self._places = [self._score(index, scorings[row], drawn_from[row]) for index, row in enumerate(scorings)]

        integers = chain(scorings, query.whole_rows, *self._rankings, *self._lookups, [0])  # No tensor may be empty.
        tables = (
            np.fromiter(chain.from_iterable(draws), np.float64).view(np.int32),
            np.array(self._edited, _EDITED_ROW).view(np.int32),
            *self._edit_tokens,
            np.fromiter(integers, np.int32),
        )
        self.words = np.concatenate(tables, dtype=np.int32)

    def answers(self, logits: Tensor, words: Tensor) -> Answers:
        query, picks = self._query, self._picks
        if not (picks or self._lookups or query.whole_rows):
            return Answers([], {}, {})  # The middle of a long prompt, which need not be waited for.
        sizes = [len(query.draws), len(self._edited), self._edit_token_count, len(query.scorings)]
        sizes += [len(query.whole_rows), len(self._rankings), len(self._lookups), picks]
        results = transfers.download(paddle_internals.run_custom_op("paddle_infer_readout", logits, words, sizes)[0])
        picked: list[int] = results[:picks].tolist()
        if len(results) == picks:
            return Answers(picked, {}, {})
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
            if not any(isnan(score) for _, score in found[places.own])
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
        prompt_ids = edits.prompt_ids[: None if edits.repetition != 1 else 0]
        rest = np.array([*edits.generated, *edits.barred], np.int32)
        counts = len(prompt_ids), len(edits.generated), len(edits.barred)
        bounds = list(accumulate(counts, initial=self._edit_token_count))
        self._edited.append((edits.frequency, edits.presence, edits.repetition, source, bounds))
        self._edit_tokens += prompt_ids, rest
        self._edit_token_count = bounds[-1]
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


def _best_first(scores: Sequence[tuple[int, float]]) -> dict[int, float]:
    return dict(sorted(scores, key=lambda entry: (-entry[1], entry[0])))
