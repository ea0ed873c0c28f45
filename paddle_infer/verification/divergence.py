"""KL and perplexity, summed a row of logits at a time."""

from collections.abc import Sequence

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.ops.readout.host import log_softmax


class Tally:
    def __init__(self) -> None:
        self._tokens = 0
        self._divergence = self._surprisal = 0.0

    def add(self, logits: Array, reference_logits: Array, next_tokens: Sequence[int]) -> None:
        for row, reference_row, token in zip(logits, reference_logits, next_tokens, strict=True):
            actual, expected = log_softmax(row.astype(np.float64)), log_softmax(reference_row.astype(np.float64))
            self._divergence += float((np.exp(expected) * (expected - actual)).sum())
            self._surprisal -= float(actual[token])
            self._tokens += 1

    @property
    def mean_kl(self) -> float:
        """KL(reference || model), in nats."""
        return self._divergence / self._tokens

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self._surprisal / self._tokens))
