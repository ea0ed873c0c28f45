"""Gathers the outcomes of an embedder or a reranker into one array."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TypeVar

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.card import ModelCard
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.generation.embeddings import Embedding, Relevance

T = TypeVar("T", Embedding, Relevance)


def gather(
    outcomes: Generator[T | RequestError | NumericalError, None, None],
    value_of: Callable[[T], Array | float],
    shape: tuple[int, ...],
    noun: str,
    card: ModelCard,
) -> Array:
    """Raises the first error, with its place. Warns the Engine's caller of how many texts were cut."""
    truncated = 0

    def values() -> Iterator[Array | float]:
        nonlocal truncated
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                raise type(outcome)(f"{noun} {index}: {outcome}")
            truncated += outcome.truncated
            yield value_of(outcome)

    with closing(outcomes):
        gathered = np.fromiter(values(), np.dtype((np.float32, shape)))
    if truncated:
        message = f"Truncated {truncated} of {len(gathered)} {noun.lower()}s to {card.context_length} tokens."
        warnings.warn(message, stacklevel=3)
    return gathered
