"""Log-probabilities of a row of logits."""

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.errors import NumericalError

_SEGMENT = 256


def non_finite_logits() -> NumericalError:
    return NumericalError(
        "The model computed non-finite logits (NaN or infinity). If it overflows 16 bits, load it with float32 "
        "weights; otherwise check the checkpoint and any embeddings given."
    )


def check_finite(logits: Array) -> None:
    if not (np.isfinite(logits.min()) and np.isfinite(logits.max())):
        raise non_finite_logits()


def log_softmax(logits: Array) -> Array:
    shifted: Array = logits - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def best_ids(scores: Array, count: int) -> list[int]:
    """The ids of the highest scores, best first; of equal ones, the lowest id first."""
    # The best `count` are all at or above the count-th best of the segments' maxima, which few others are.
    maxima = np.maximum.reduceat(scores, np.arange(0, len(scores), _SEGMENT))
    floor = np.sort(maxima)[-count] if count <= len(maxima) else -np.inf
    ids = np.flatnonzero(scores >= floor)
    best: list[int] = ids[np.argsort(-scores[ids], kind="stable")[:count]].tolist()
    return best
