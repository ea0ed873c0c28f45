"""A prompt's rotary positions on three axes: time, row and column."""

from collections.abc import Iterable, Sequence

import numpy as np

from paddle_infer.batch import Array


def rotary_positions(is_image: Sequence[bool], grids: Iterable[tuple[int, int]]) -> Array:
    """Int32 [tokens, 3]. `grids` has the rows and columns of each image's tokens, which lie together.

    Text counts on all axes alike. An image spreads from where it starts, and text goes on past its longer side.
    """
    positions = np.arange(len(is_image), dtype=np.int32).repeat(3).reshape(-1, 3)
    slots, taken = np.flatnonzero(is_image), 0
    for rows, columns in grids:
        start, count = slots[taken], rows * columns
        positions[start : start + count] = positions[start] + np.indices((1, rows, columns)).reshape(3, -1).T
        positions[start + count :] -= count - max(rows, columns)
        taken += count
    return positions
