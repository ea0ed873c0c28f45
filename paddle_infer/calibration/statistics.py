"""What a matrix's inputs say about the cost of its rounding errors.

A row of errors `e` costs `e @ H @ e`, where the Hessian H is `inputs.T @ inputs`, damped.
"""

from typing import NamedTuple

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.calibration.threads import Threads, pieces

_BLOCK = 256
_TOKENS_AT_ONCE = 1024
_LEAST_DAMPING = 0.01
_DAMPING_PER_INPUT = 0.3
_FLOOR = 0.3
_MOST_TOKEN_WEIGHT = 1000


class InputStatistics(NamedTuple):
    importance: Array  # The Hessian's diagonal.
    order: Array  # The inputs, from the least important to the most.
    factor: Array  # In that order: the Hessian's lower Cholesky factor, with each column divided by its diagonal.


def input_statistics(inputs: Array, observations: int, threads: Threads) -> InputStatistics:
    """Takes float32 [tokens, width], of which `observations` differ enough to count.

    Raises FloatingPointError if they are not finite.
    """
    width = inputs.shape[1]
    energies = np.einsum("ti,ti->t", inputs, inputs)
    if not np.isfinite(energies.sum()):
        raise FloatingPointError
    token_weights = _token_weights(energies)
    squares = np.einsum("ti,ti,t->i", inputs, inputs, token_weights)
    # The fewer tokens there are for each input, the more of their correlations are chance. The floor is for inputs
    # that the text never woke.
    damping = _LEAST_DAMPING + _DAMPING_PER_INPUT * width / observations
    importance = (squares * (1 + damping) + _FLOOR * _typical(squares)).astype(np.float32)
    order = np.argsort(importance, kind="stable")

    factor = np.zeros((width, width), np.float32)
    for tokens in pieces(len(inputs), _TOKENS_AT_ONCE):
        ordered = inputs[tokens].take(order, axis=1)
        ordered *= np.sqrt(token_weights[tokens, None])
        _add_lower_gram(factor, ordered, threads)
    np.fill_diagonal(factor, importance[order])
    _cholesky(factor, threads)
    factor /= factor.diagonal().copy()
    return InputStatistics(importance, order, factor)


def _token_weights(energies: Array) -> Array:
    """Caps what one token counts for.

    At a few matrices a first token's inputs are hundreds of times the others'. Its own outputs are as huge, and the
    next norm shrinks their errors, so at full weight it would buy accuracy that it does not need at all others' cost.
    """
    cap = _MOST_TOKEN_WEIGHT * _typical(energies)
    return cap / np.maximum(energies, cap)


def _typical(values: Array) -> float:
    """The median, as a few huge values make up most of the mean."""
    return float(np.median(values[values > 0])) if values.any() else 1.0


def _add_lower_gram(sums: Array, inputs: Array, threads: Threads) -> None:
    def add(rows: slice) -> None:
        sums[rows, : rows.stop] += inputs[:, rows].T @ inputs[:, : rows.stop]

    threads.each(add, pieces(len(sums), _BLOCK)[::-1])  # The longest first.


def _cholesky(matrix: Array, threads: Threads) -> None:
    """In place, from the lower triangle. NumPy's own works on two copies in float64."""
    blocks = pieces(len(matrix), _BLOCK)
    for index, block in enumerate(blocks):
        done = matrix[block, : block.start]
        matrix[block, block] = np.linalg.cholesky(matrix[block, block] - done @ done.T)
        if below := blocks[index + 1 :]:
            _solve_below(matrix, block, below, threads)


def _solve_below(matrix: Array, block: slice, below: list[slice], threads: Threads) -> None:
    done, inverse = matrix[block, : block.start], np.linalg.inv(matrix[block, block])

    def solve(rows: slice) -> None:
        matrix[rows, block] = (matrix[rows, block] - matrix[rows, : block.start] @ done.T) @ inverse.T

    threads.each(solve, below)
