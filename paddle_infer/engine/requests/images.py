"""A request's images, on their way from tiles to features."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from paddle_infer.batch import Array


@dataclass
class ImageFeatures:
    """What the tower has given so far, with one entry for each tile."""

    rows: list[Array] = field(default_factory=list)
    mean_tokens: list[Array] = field(default_factory=list)


class PromptImage:
    def __init__(self, values: Array) -> None:
        """Takes tiles [tiles, 3, size, size], or ready-made features [rows, width]."""
        ready_made = values.ndim == 2
        self.tile_count = 0 if ready_made else len(values)
        self.features = ImageFeatures([values] if ready_made else [])
        self._tiles = np.empty(0) if ready_made else np.ascontiguousarray(values, np.float32)
        self.digest = hashlib.sha256(self._tiles.data).digest()

    @property
    def is_encoded(self) -> bool:
        return len(self.features.rows) >= self.tile_count

    def next_tile(self) -> Array:
        tile: Array = self._tiles[len(self.features.rows)]
        return tile

    def add_tile(self, rows: Array, mean_token: Array) -> None:
        self.features.mean_tokens.append(mean_token)
        self.features.rows.append(rows)

    def drop_tiles(self) -> None:
        self._tiles = np.empty(0)

    def rows(self) -> Array:
        """For an image of one tile, always the same array, by which a step's sequences share it."""
        rows = self.features.rows
        return rows[0] if len(rows) == 1 else np.concatenate(rows)
