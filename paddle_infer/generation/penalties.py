"""Penalties on tokens that have been seen."""

from collections.abc import Collection, Sequence

from paddle_infer.batch import Array
from paddle_infer.generation.params import SamplingParams
from paddle_infer.query import Edits


def has_penalties(params: SamplingParams) -> bool:
    return params.repetition_penalty != 1 or params.frequency_penalty != 0 or params.presence_penalty != 0


def edits_of(
    params: SamplingParams, prompt_ids: Array, generated: Sequence[int], barred: Collection[int] = ()
) -> Edits:
    """The repetition penalty counts the prompt too; the other two count only new tokens."""
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    return Edits(prompt_ids, generated, *penalties, barred)
