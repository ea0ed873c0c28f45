"""Answers a step's query where the logits are, on the GPU. The tables mirror custom_ops/cuda/readout.h."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from math import isnan
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.ops import paddle_internals, transfers
from paddle_infer.query import Answers, Edits, Logprobs, Query, Scoring, TokenMask

_EDITED_ROW = np.dtype([("factor", "f4"), ("source", "i4"), ("indices", "i4", 5)])
_NO_MASK = -1


class _EditTables:
    """The edited rows of a query, and the tables that they point into."""

    def __init__(self) -> None:
        self.rows: list[tuple[float, int, tuple[int, ...]]] = []
        self.tokens = array("i")
        self.biases = array("d")
        self.masks: dict[TokenMask, int] = {}  # Each mask's number.

    def add(self, source: int, edits: Edits) -> None:
        tokens, first_scaled, first_bias = self.tokens, len(self.tokens), len(self.biases)
        tokens.extend(edits.scaled_ids)
        first_biased = len(tokens)
        tokens.extend(edits.biased_ids)
        self.biases.extend(edits.biases)
        mask = self.masks.setdefault(edits.mask, len(self.masks)) if edits.mask else _NO_MASK
        self.rows.append((edits.factor, source, (first_scaled, first_biased, len(tokens), first_bias, mask)))

    def words(self) -> list[Array]:
        if not self.rows:
            return []
        tables = self.biases, np.array(self.rows, _EDITED_ROW), self.tokens
        return [*(np.frombuffer(table, np.int32) for table in tables), *(mask.words for mask in self.masks)]

    def sizes(self) -> list[int]:
        return [len(self.biases), len(self.rows), len(self.tokens), sum(len(mask.words) for mask in self.masks)]


class _LookupSlices(NamedTuple):
    """Where a scoring's answers are among the lookups."""

    unedited: slice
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
        self._edits = _EditTables()
        self._rankings: list[tuple[int, int, int]] = []  # Row, first pick, count.
        self._lookups: list[tuple[int, int]] = []  # Row, token.

        scorings = query.scorings
        first_logits = len(scorings) + len(query.edits) + sum(1 for scoring in scorings.values() if scoring.edits)
        edited = {row: self._edit(first_logits + row, edits) for row, edits in query.edits.items()}
        draws = [(edited.get(row, first_logits + row), *settings) for row, *settings in query.draws]
        drawn_from: dict[int, list[int]] = defaultdict(list)
        for pick, draw in enumerate(query.draws if scorings else ()):
            drawn_from[draw.row].append(-1 - pick)
        self._slices = [self._score(index, scorings[row], drawn_from[row]) for index, row in enumerate(scorings)]

        integers = chain(scorings, query.whole_rows, *self._rankings, *self._lookups, [0])  # No tensor may be empty.
        tables = (
            np.fromiter(chain.from_iterable(draws), np.float64).view(np.int32),
            *self._edits.words(),
            np.fromiter(integers, np.int32),
        )
        self.words = np.concatenate(tables, dtype=np.int32)

    def answers(self, logits: Tensor, words: Tensor) -> Answers:
        query, picks = self._query, self._picks
        if not (picks or self._lookups or query.whole_rows):
            return Answers([], {}, {})  # The middle of a long prompt, which need not be waited for.
        sizes = [len(query.draws), *self._edits.sizes(), len(query.scorings)]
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
                dict(found[slices.unedited]),
                list(_best_first(found[slices.top])),
                _best_first(found[slices.candidates]) | dict(found[slices.given]),
            )
            for row, slices in zip(query.scorings, self._slices, strict=True)
            if not any(isnan(score) for _, score in found[slices.unedited])
        }
        whole_rows = dict(zip(query.whole_rows, floats[lookups:].reshape(-1, self._vocab_size), strict=True))
        return Answers(picked[: len(query.draws)], logprobs, whole_rows)

    def _score(self, row: int, scoring: Scoring, drawn: list[int]) -> _LookupSlices:
        edited = self._edit(row, scoring.edits) if scoring.edits else row
        top, candidates = self._rank(row, scoring.top), self._rank(edited, scoring.candidates)
        unedited = self._look_up(row, (*top, *candidates, *drawn, *scoring.tokens))
        return _LookupSlices(
            unedited,
            slice(unedited.start, unedited.start + len(top)),
            self._look_up(edited, candidates),
            self._look_up(edited, scoring.tokens if candidates else ()),
        )

    def _edit(self, source: int, edits: Edits) -> int:
        self._edits.add(source, edits)
        return len(self._query.scorings) + len(self._edits.rows) - 1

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
