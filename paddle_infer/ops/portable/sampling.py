"""Draws tokens: on the host in NumPy, and in stock ops for a traced program."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import Array
from paddle_infer.query import Draw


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


def draw_tokens(logits: Tensor, draws: Tensor) -> Tensor:
    """`draw_token` for each row of `draws`. Only the rows that are sampled are sorted."""
    logits = paddle.gather(logits, draws[:, 0].astype("int64"))
    finite = paddle.isfinite(logits).all(1)
    best = logits.argmax(1)
    sampled = paddle.logical_and(finite, draws[:, 1] > 0)

    def with_samples() -> Tensor:
        rows = paddle.nonzero(sampled).flatten()
        return paddle.scatter(best, rows, _sample(paddle.gather(logits, rows), paddle.gather(draws, rows)))

    tokens = paddle.static.nn.cond(sampled.any(), with_samples, lambda: best)
    return paddle.where(finite, tokens, paddle.full_like(tokens, -1)).astype("int32")


def _sample(logits: Tensor, draws: Tensor) -> Tensor:
    _, temperature, top_k, top_p, min_p, uniform = paddle.split(draws, len(Draw._fields), axis=1)
    largest = logits.max(1, keepdim=True).astype("float64")

    def weigh(values: Tensor, floor: Tensor) -> Tensor:
        return paddle.exp((values.astype("float64") - largest) / temperature) * (values >= floor).astype("float64")

    def lowest_kept() -> Tensor:
        descending = paddle.sort(logits, axis=1, descending=True)

        def at(ranks: Tensor) -> Tensor:
            return paddle.index_sample(descending, ranks)

        everything = paddle.full_like(top_k, logits.shape[1])
        kept = paddle.where(top_k > 0, paddle.minimum(top_k, everything), everything).astype("int64")
        mass = weigh(descending, at(kept - 1)).cumsum(1)
        return at((mass < top_p * mass[:, -1:]).astype("int64").sum(1, keepdim=True))

    filtered = paddle.logical_or(top_k > 0, top_p < 1).any()
    weights = weigh(logits, paddle.static.nn.cond(filtered, lowest_kept, lambda: logits.min(1, keepdim=True)))
    cumulative = (weights * (weights >= min_p).astype("float64")).cumsum(1)
    return (cumulative <= uniform * cumulative[:, -1:]).astype("int64").sum(1)
