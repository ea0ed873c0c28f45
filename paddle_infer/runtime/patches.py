"""Packs the patches of several images end to end, as a tower for images of any size takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array, blocks_for, pack_tables
from paddle_infer.card import PatchCard


@dataclass(eq=False)
class TowerPass:
    """Some images on their way through the tower. All of it lies on the backend's device."""

    inputs: dict[str, Tensor]  # Of the next stage.
    lengths: list[int]  # The patches of each image.
    layers_done: int = 0


def pack_patches(images: Sequence[Array], card: PatchCard) -> tuple[dict[str, Array], dict[str, Array]]:
    """The inputs that only the embedding takes, and those that the layers take besides the hidden rows."""
    values, places, weights = [], [], []
    for image in images:
        rows, columns, size = image.shape
        if not image.size or rows % card.merge or columns % card.merge or size != 3 * card.patch_size**2:
            raise ValueError(f"An array of shape {image.shape} is not a grid of this tower's patches.")
        row, column = _in_merging_order(rows, columns, card.merge)
        values.append(image[row, column])
        places.append(np.stack([row, column], 1))
        if side := card.position_side:
            mixed = _interpolation(rows, side)[row, :, None] * _interpolation(columns, side)[column, None, :]
            weights.append(mixed.reshape(-1, side * side))
    embedded = {"patches": np.concatenate(values, dtype=np.float32)}
    if weights:
        embedded["position_weights"] = np.concatenate(weights)
    lengths = list(map(len, values))
    first_blocks = accumulate(map(blocks_for, lengths), initial=0)
    return embedded, {
        "rotary_positions": np.concatenate(places, dtype=np.int32),
        "rows": np.arange(sum(lengths), dtype=np.int32),
        "offsets": np.cumsum([0, *lengths], dtype=np.int32),
        "lengths": np.array(lengths, np.int32),
        "block_tables": pack_tables([range(*span) for span in pairwise(first_blocks)]),
    }


def _in_merging_order(rows: int, columns: int, merge: int) -> tuple[Array, Array]:
    """The row and the column of each patch, square by square. Attention does not depend on the order."""
    raster = np.arange(rows * columns).reshape(rows // merge, merge, columns // merge, merge)
    return np.divmod(raster.swapaxes(1, 2).ravel(), columns)


def _interpolation(count: int, side: int) -> Array:
    """[count, side]: the linear weights that stretch `side` cells over `count`, with their edges aligned."""
    centres = np.clip((np.arange(count) + 0.5) * side / count - 0.5, 0, side - 1)
    weights: Array = np.maximum(1 - np.abs(centres[:, None] - np.arange(side)), 0).astype(np.float32)
    return weights
