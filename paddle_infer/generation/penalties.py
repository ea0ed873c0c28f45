"""Penalties on tokens that have been seen."""

from collections.abc import Sequence

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.generation.params import SamplingParams


def has_penalties(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0


def penalize(scores: Array, params: SamplingParams, prompt_ids: Array, generated: Sequence[int]) -> None:
    """In place. The repetition penalty counts the prompt too; the other two count only new tokens."""
    new_ids = np.array(generated, np.intp)
    if params.repetition_penalty != 1:
        seen = np.concatenate([prompt_ids, new_ids])
        values = scores[seen]
        scores[seen] = np.where(values < 0, values * params.repetition_penalty, values / params.repetition_penalty)
    if params.frequency_penalty or params.presence_penalty:
        ids, counts = np.unique(new_ids, return_counts=True)
        scores[ids] -= counts * params.frequency_penalty + params.presence_penalty
