"""Cuts an image into the square, normalised tiles that a vision tower takes."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from paddle_infer.batch import Array
from paddle_infer.checkpoint.settings import Settings, ignored_if

Size = tuple[int, int]  # Width and height, as Pillow has them.

_LONGEST_SIDE = 4096  # Idefics3's processor goes no higher, whatever its settings say.
_LARGEST_FIXED_SIDE = 8192
_LARGEST_LEVEL = 1e6  # Of a scale, a mean or a spread. Within it, the normalised values stay finite.

# The defaults of Transformers' image processors, by the first word of their names.
_CLIP: dict[str, object] = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "resample": Image.Resampling.BICUBIC,
}
_HALVES = _CLIP | {"image_mean": 0.5, "image_std": 0.5}
_RESIZING_PROCESSORS = {
    "Blip": _CLIP,
    "Idefics": _CLIP,
    "CLIP": _CLIP | {"do_center_crop": True},
    "Siglip": _HALVES,
    "ViT": _HALVES | {"resample": Image.Resampling.BILINEAR},
}
_TILING_PROCESSORS = dict.fromkeys(("Idefics3", "SmolVLM"), _HALVES | {"resample": Image.Resampling.LANCZOS})
_TILING_FAMILIES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}
_USUAL_PROCESSORS = {"blip-2": "Blip", "idefics": "Idefics", "paligemma": "Siglip", **_TILING_FAMILIES}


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


def read_tiler(settings: Settings, family: str, size: int, max_tiles: int | None, exported: bool = False) -> Tiler:
    """`size` is the tower's. What the settings omit is the default of the processor that they name."""
    kinds = _TILING_PROCESSORS if family in _TILING_FAMILIES else _RESIZING_PROCESSORS
    defaults = kinds[_USUAL_PROCESSORS[family]]
    with ignored_if(exported):
        defaults = _named_defaults(settings, kinds) or defaults
    with ignored_if(exported):
        settings.forbid("pad_size")
    settings = settings.with_values(
        {}, **{name: value for name, value in defaults.items() if name not in settings.values}
    )
    settings.forbid("do_center_crop")
    levels = _levels(settings)
    resizes = settings.flag("do_resize", True)
    if family not in _TILING_FAMILIES:
        if not resizes:
            settings.refuse("do_resize", "true")
        _check_square(settings, settings.spelling("image_size", "size") if family == "idefics" else "size", size)
        return Tiler(size, _resample(settings), levels)
    if settings.section("max_image_size").size("longest_edge", 364) != size:
        settings.refuse("max_image_size", f"the vision tower's size, {{'longest_edge': {size}}}")
    first = settings.section("size")
    first_size: int | Size = first.size("longest_edge", 4 * 364)
    if first.values and "longest_edge" not in first.values:
        first_size = (first.size("width", None, _LARGEST_FIXED_SIDE), first.size("height", None, _LARGEST_FIXED_SIDE))
    most_tiles = (max_tiles or math.inf) if settings.flag("do_image_splitting", True) else 1
    return Tiler(size, _resample(settings), levels, first_size if resizes else None, most_tiles)


def _named_defaults(settings: Settings, kinds: dict[str, dict[str, object]]) -> dict[str, object] | None:
    """Those of the processor that the settings name, if they name one."""
    key = settings.spelling("image_processor_type", "feature_extractor_type")
    if key not in settings.values:
        return None
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(settings.values[key]))
    if kind not in kinds:
        settings.refuse(key, "one of " + ", ".join(f"{each}ImageProcessor" for each in kinds))
    if kinds[kind].get("do_center_crop") and "do_center_crop" not in settings.values:
        settings.refuse("do_center_crop", f"false, since {kind}ImageProcessor crops by default")
    return kinds[kind]


def _check_square(settings: Settings, key: str, size: int) -> None:
    given = settings.values.get(key, size)
    if isinstance(given, dict):
        given = Settings(given).values
    if given not in (size, [size, size], {"height": size, "width": size}):
        settings.refuse(key, f"the vision tower's size, {size} x {size}")


def _resample(settings: Settings) -> Image.Resampling:
    try:
        return Image.Resampling(settings.values["resample"])
    except ValueError:
        settings.refuse("resample", "the number of one of Pillow's filters")


def _levels(settings: Settings) -> Array:
    scale = (
        settings.number("rescale_factor", 1 / 255, highest=_LARGEST_LEVEL) if settings.flag("do_rescale", True) else 1.0
    )
    levels = np.tile((np.arange(256) * scale).astype(np.float32), (3, 1))
    if not settings.flag("do_normalize", True):
        return levels
    spread = _per_channel(settings, "image_std")
    if np.abs(spread).min() < 1 / _LARGEST_LEVEL:
        settings.refuse("image_std", f"at least {1 / _LARGEST_LEVEL:g}")
    return (levels - _per_channel(settings, "image_mean")) / spread


def _per_channel(settings: Settings, key: str) -> Array:
    value = settings.values[key]
    numbers = value if isinstance(value, list) else [value] * 3
    if len(numbers) != 3 or not all(
        type(number) in (int, float) and abs(number) <= _LARGEST_LEVEL for number in numbers
    ):
        settings.refuse(key, f"a number up to {_LARGEST_LEVEL:g}, or three of them")
    return np.array(numbers, np.float32)[:, None]
