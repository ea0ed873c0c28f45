"""A request's images, on their way from pixels to features."""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from paddle_infer.batch import Array

if TYPE_CHECKING:
    from paddle_infer.processing.patching import PatchImage

# Enough for the images of a conversation, which come again at each turn.
_REMEMBERED_IMAGES = 8


@dataclass
class ImageFeatures:
    """What the tower has given so far, with one entry for each tile."""

    rows: list[Array] = field(default_factory=list)
    mean_tokens: list[Array] = field(default_factory=list)


class PromptImage:
    def __init__(self, values: "Array | PatchImage") -> None:
        """Takes tiles [tiles, 3, size, size], ready-made features [rows, width], or patches, which count as a tile."""
        self._grid: PatchImage | None = None
        if not isinstance(values, np.ndarray):
            self._grid, self._tiles, self.tile_count = values, np.empty(0), 1
            self.features, self.digest = ImageFeatures(), values.digest
            return
        ready_made = values.ndim == 2
        self.tile_count = 0 if ready_made else len(values)
        self.features = ImageFeatures([values] if ready_made else [])
        self._tiles = np.empty(0) if ready_made else np.ascontiguousarray(values, np.float32)
        self.digest = hashlib.sha256(self._tiles.data).digest()

    @property
    def is_encoded(self) -> bool:
        return len(self.features.rows) >= self.tile_count

    @property
    def held_tiles(self) -> int:
        """How many float32 tiles it keeps in memory. Patches wait as a file or in 8 bits, so they count for none."""
        return len(self._tiles)

    def check_pixels(self) -> None:
        """Raises RequestError for patches that cannot be decoded. Tiles have been decoded already."""
        if self._grid:
            self._grid.decode()

    @property
    def grid(self) -> "PatchImage":
        assert self._grid
        return self._grid

    def next_tile(self) -> Array:
        tile: Array = self._tiles[len(self.features.rows)]
        return tile

    def add_tile(self, rows: Array, mean_token: Array) -> None:
        self.features.mean_tokens.append(mean_token)
        self.features.rows.append(rows)

    def drop_tiles(self) -> None:
        self._grid, self._tiles = None, np.empty(0)

    def rows(self) -> Array:
        """For an image of one tile, always the same array, by which a step's sequences share it."""
        rows = self.features.rows
        return rows[0] if len(rows) == 1 else np.concatenate(rows)


class RecentFeatures:
    """Those of the last few images, by their digests."""

    def __init__(self) -> None:
        self._features: dict[bytes, ImageFeatures] = {}

    def __contains__(self, image: PromptImage) -> bool:
        return image.digest in self._features

    def share(self, image: PromptImage) -> None:
        """Equal images share their features, even those that are only partly encoded."""
        image.features = self._features[image.digest] = self._features.pop(image.digest, image.features)
        if len(self._features) > _REMEMBERED_IMAGES:
            del self._features[next(iter(self._features))]

    def recall(self, image: PromptImage) -> None:
        if image in self:
            self.share(image)
