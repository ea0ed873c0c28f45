"""Turns a request's penalties and `logit_bias` into logit edits."""

import copy
from array import array
from collections.abc import Iterable

from paddle_infer.generation.params import SamplingParams
from paddle_infer.query import Edits, TokenMask


def has_penalties(params: SamplingParams) -> bool:
    adds_biases = params.frequency_penalty != 0 or params.presence_penalty != 0 or bool(params.logit_bias)
    return adds_biases or params.repetition_penalty != 1


class Penalties:
    """The penalties of one continuation. Each new token updates them, so no step has to count the tokens again."""

    def __init__(self, params: SamplingParams, prompt: Iterable[int]) -> None:
        self._params = params
        self._scales = params.repetition_penalty != 1
        self._adds_biases = params.frequency_penalty != 0 or params.presence_penalty != 0
        # Only the repetition penalty counts the prompt. A negative id in it is no token.
        self._scaled_ids = array("i", {token for token in prompt if token >= 0} if self._scales else ())
        self._logit_bias = dict(params.logit_bias or ())
        self._biased_ids = array("i", self._logit_bias)
        self._biases = array("d", self._logit_bias.values())
        # By token: its index among the biases, and how often it was generated.
        self._generated = {token: (index, 0) for index, token in enumerate(self._logit_bias)}

    def fork(self) -> "Penalties":
        fork = copy.copy(self)
        fork._scaled_ids, fork._biased_ids, fork._biases = self._scaled_ids[:], self._biased_ids[:], self._biases[:]
        fork._generated = self._generated.copy()
        return fork

    def add(self, token: int) -> None:
        index, count = self._generated.get(token) or (len(self._generated), 0)
        self._generated[token] = index, count + 1
        if self._scales and not count:
            self._scaled_ids.append(token)
        if self._adds_biases:
            if index == len(self._biases):
                self._biased_ids.append(token)
                self._biases.append(0)
            penalty = (count + 1) * self._params.frequency_penalty + self._params.presence_penalty
            self._biases[index] = self._logit_bias.get(token, 0) - penalty

    def edits(self, mask: TokenMask | None = None) -> Edits:
        """The result shares this object's arrays, so it is valid until the next `add`."""
        return Edits(self._scaled_ids, self._params.repetition_penalty, self._biased_ids, self._biases, mask)
