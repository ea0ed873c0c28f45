"""Gathers the outcomes of an embedder or a reranker into one array."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sized
from contextlib import closing
from typing import TypeVar

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.card import ModelCard
from paddle_infer.engine.embeddings import Embedding, Relevance
from paddle_infer.errors import NumericalError, RequestError
from paddle_infer.progress import batch_progress

T = TypeVar("T", Embedding, Relevance)


def gather(
    outcomes: Generator[T | RequestError | NumericalError, None, None],
    value_of: Callable[[T], Array | float],
    shape: tuple[int, ...],
    noun: str,
    card: ModelCard,
    inputs: object,
    progress: bool | None,
) -> Array:
    """Raises the first error, with its place. Warns the Engine's caller of how many texts were cut."""
    truncated = done = 0

    def values(report: Callable[[], None] | None) -> Iterator[Array | float]:
        nonlocal truncated, done
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Exception):
                raise type(outcome)(f"{noun} {index}: {outcome}")
            truncated += outcome.truncated
            done += 1
            if report:
                report()
            yield value_of(outcome)

    total = len(inputs) if isinstance(inputs, Sized) else None
    with closing(outcomes), batch_progress(progress, total, noun.lower(), lambda: done) as report:
        gathered = np.fromiter(values(report), np.dtype((np.float32, shape)))
    if truncated:
        message = f"Truncated {truncated} of {len(gathered)} {noun.lower()}s to {card.context_length} tokens."
        warnings.warn(message, stacklevel=3)
    return gathered
