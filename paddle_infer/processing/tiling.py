"""Cuts an image into the square, normalised tiles that a vision tower takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from paddle_infer.batch import Array
from paddle_infer.checkpoint.settings import Settings, ignored_if
from paddle_infer.preprocessing import CLIP_MEAN, CLIP_STD, PixelSpec, Preprocessing
from paddle_infer.processing.pixel_settings import named_processor, read_levels, read_resample, with_defaults

Size = tuple[int, int]  # Width and height, as Pillow has them.

_LONGEST_SIDE = 4096  # Idefics3's processor goes no higher, whatever its settings say.
_LARGEST_FIXED_SIDE = 8192

# A checkpoint's settings may name any of these in place of its family's processor, unless the family tiles images.
_RESIZING_PROCESSORS = (
    PixelSpec(("Blip", "Idefics", "CLIP"), CLIP_MEAN, CLIP_STD),
    PixelSpec(("Siglip",)),
    PixelSpec(("ViT",), resample="bilinear"),
)


class Tiles(NamedTuple):
    values: Array  # [tiles, 3, size, size]: the grid row by row, and then the whole image.
    rows: int = 0  # Both are 0 if the image is not split.
    columns: int = 0


@dataclass(frozen=True)
class Tiler:
    """Each resize rounds to 8 bits, so none of the processor's can be merged or left out."""

    size: int
    resample: Image.Resampling
    levels: Array  # [3, 256]: what each level of each channel becomes.
    first_size: int | Size | None = None  # Of a resize before all else; one number is the longer side.
    most_tiles: float = 1

    def __call__(self, image: Image.Image) -> Tiles:
        side = self.size
        first, (columns, rows) = self._plan(image.size)
        image = image.resize(first, self.resample)
        if rows * columns == 1:
            return Tiles(self._normalised([image.resize((side, side), self.resample)]))
        image = image.resize((columns * side, rows * side), self.resample)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        grid = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return Tiles(self._normalised([*grid, image.resize((side, side), self.resample)]), rows, columns)

    def _plan(self, size: Size) -> tuple[Size, Size]:
        """The first resize and the grid. Too large a grid gives way to that of a longer side of fewer tiles."""
        first = _with_longer_side(size, self.first_size) if isinstance(self.first_size, int) else self.first_size
        first = first or size
        smaller = [_with_longer_side(size, n * self.size) for n in range(max(_grid(first, self.size)) - 1, 1, -1)]
        for candidate in [first, *smaller]:
            grid = _grid(candidate, self.size)
            if math.prod(grid) + 1 <= self.most_tiles:
                return candidate, grid
        return first, (1, 1)

    def _normalised(self, tiles: list[Image.Image]) -> Array:
        values = np.empty((len(tiles), 3, self.size, self.size), np.float32)
        for tile, planes in zip(tiles, values, strict=True):
            for levels, channel, plane in zip(self.levels, tile.split(), planes, strict=True):
                levels.take(np.asarray(channel), out=plane, mode="clip")  # The default mode fills a copy first.
        return values


def _scaled(size: Size, longer: int) -> Size:
    """Through the ratio as a float, to round down exactly where the processor does."""
    ratio = size[0] / size[1]
    return (longer, int(longer / ratio)) if size[0] >= size[1] else (int(longer * ratio), longer)


def _with_longer_side(size: Size, longer: int) -> Size:
    width, height = _scaled(size, longer)
    size = (width, max(height + height % 2, 1)) if size[0] >= size[1] else (max(width + width % 2, 1), height)
    width, height = _scaled(size, _LONGEST_SIDE) if max(size) > _LONGEST_SIDE else size
    return max(width, 1), max(height, 1)


def _grid(size: Size, side: int) -> Size:
    width, height = _scaled(size, math.ceil(max(size) / side) * side)
    return max(math.ceil(width / side), 1), max(math.ceil(height / side), 1)


def read_tiler(
    settings: Settings, preprocessing: Preprocessing, size: int, max_tiles: int | None, exported: bool = False
) -> Tiler:
    """`size` is the tower's. What the settings omit is the default of the processor that they name."""
    pixels, tiling = preprocessing.pixels, preprocessing.tiling
    with ignored_if(exported):
        pixels = named_processor(settings, [pixels] if tiling else [*_RESIZING_PROCESSORS, pixels]) or pixels
    with ignored_if(exported):
        settings.forbid("pad_size")
    settings = with_defaults(settings, pixels)
    levels = read_levels(settings)
    resizes = settings.flag("do_resize", True)
    if tiling is None:
        if not resizes:
            settings.refuse("do_resize", "true")
        _check_square(settings, settings.spelling(*preprocessing.pixels.size_keys), size)
        return Tiler(size, read_resample(settings), levels)
    if settings.section("max_image_size").size("longest_edge", tiling.tile_size) != size:
        settings.refuse("max_image_size", f"the vision tower's size, {{'longest_edge': {size}}}")
    first = settings.section("size")
    first_size: int | Size = first.size("longest_edge", tiling.longest_edge)
    if first.values and "longest_edge" not in first.values:
        first_size = (first.size("width", None, _LARGEST_FIXED_SIDE), first.size("height", None, _LARGEST_FIXED_SIDE))
    most_tiles = (max_tiles or math.inf) if settings.flag("do_image_splitting", True) else 1
    return Tiler(size, read_resample(settings), levels, first_size if resizes else None, most_tiles)


def _check_square(settings: Settings, key: str, size: int) -> None:
    given = settings.values.get(key, size)
    if isinstance(given, dict):
        given = Settings(given).values
    if given not in (size, [size, size], {"height": size, "width": size}):
        settings.refuse(key, f"the vision tower's size, {size} x {size}")
