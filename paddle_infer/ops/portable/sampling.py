"""Draws a token on the host, in NumPy."""

import numpy as np

from paddle_infer.batch import Array, Draw


def draw_token(logits: Array, draw: Draw) -> int:
    best = int(logits.argmax())
    if not (np.isfinite(logits[best]) and np.isfinite(logits.min())):
        return -1
    if draw.temperature == 0:
        return best
    cumulative = np.cumsum(filtered_weights(logits, draw))
    return int(np.searchsorted(cumulative, draw.uniform * cumulative[-1], side="right"))


def filtered_weights(logits: Array, draw: Draw) -> Array:
    """Probabilities relative to the likeliest token's, and 0 for the tokens that a filter drops."""
    weights: Array = np.exp((logits.astype(np.float64) - logits.max()) / max(draw.temperature, 1e-30))
    if 0 < draw.top_k < len(logits):
        weights[logits < np.partition(logits, -draw.top_k)[-draw.top_k]] = 0
    if draw.top_p < 1:
        descending = np.sort(weights)[::-1]
        mass = np.cumsum(descending)
        weights[weights < descending[np.searchsorted(mass, draw.top_p * mass[-1])]] = 0
    weights[weights < draw.min_p] = 0
    return weights
