"""Packs the patches of several images end to end, as a tower for images of any size takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddle_infer.batch import Array, blocks_for, pack_tables
from paddle_infer.card import PatchCard


class PackedPatches(NamedTuple):
    embedded: dict[str, Array]  # The inputs that only the embedding reads.
    layout: dict[str, Array]  # Those that the layers read besides the hidden rows, with each image as a sequence.
    windows: dict[str, Array]  # What a layer with windows takes in place of some of those.
    feature_rows: list[Array]  # For each image, the projector's rows in raster order.


@dataclass(eq=False)
class TowerPass:
    """Some images on their way through the tower. The tensors lie on the backend's device."""

    inputs: dict[str, Tensor]  # Of the next stage.
    windows: dict[str, Tensor]
    feature_rows: list[Array]
    layers_done: int = 0


def pack_patches(images: Sequence[Array], card: PatchCard) -> PackedPatches:
    values, places, weights, windows = [], [], [], []
    feature_rows: list[Array] = []
    for image in images:
        rows, columns, size = image.shape
        if not image.size or rows % card.merge or columns % card.merge or size != 3 * card.patch_size**2:
            raise ValueError(f"An array of shape {image.shape} is not a grid of this tower's patches.")
        row, column, window = _in_packing_order(rows, columns, card)
        values.append(image[row, column])
        places.append(np.stack([row, column], 1))
        windows += np.bincount(window).tolist()
        feature_rows.append(sum(map(len, feature_rows)) + np.argsort((row * columns + column)[:: card.merge**2]))
        if side := card.position_side:
            mixed = _interpolation(rows, side)[row, :, None] * _interpolation(columns, side)[column, None, :]
            weights.append(mixed.reshape(-1, side * side))
    embedded = {"patches": np.concatenate(values, dtype=np.float32)}
    if weights:
        embedded["position_weights"] = np.concatenate(weights)
    layout = {
        "rotary_positions": np.concatenate(places, dtype=np.int32),
        "rows": np.arange(sum(windows), dtype=np.int32),
        **_sequences(list(map(len, values))),
    }
    return PackedPatches(embedded, layout, _sequences(windows) if card.window else {}, feature_rows)


def _in_packing_order(rows: int, columns: int, card: PatchCard) -> tuple[Array, Array, Array]:
    """The row, the column and the window of each patch: window by window, and in each, merged square by square."""
    row, column = np.indices((rows, columns)).reshape(2, -1)
    side = card.window or max(rows, columns)
    window = row // side * -(-columns // side) + column // side
    order = np.lexsort((column // card.merge, row // card.merge, window))
    return row[order], column[order], window[order]


def _sequences(lengths: list[int]) -> dict[str, Array]:
    first_blocks = accumulate(map(blocks_for, lengths), initial=0)
    return {
        "offsets": np.cumsum([0, *lengths], dtype=np.int32),
        "lengths": np.array(lengths, np.int32),
        "block_tables": pack_tables([range(*span) for span in pairwise(first_blocks)]),
    }


def _interpolation(count: int, side: int) -> Array:
    """[count, side]: the linear weights that stretch `side` cells over `count`, with their edges aligned."""
    centres = np.clip((np.arange(count) + 0.5) * side / count - 0.5, 0, side - 1)
    weights: Array = np.maximum(1 - np.abs(centres[:, None] - np.arange(side)), 0).astype(np.float32)
    return weights
