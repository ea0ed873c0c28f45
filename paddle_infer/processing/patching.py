"""Scales an image to whole patches within a range of pixels, for a tower that takes any size."""

import contextlib
import functools
import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from paddle_infer.batch import Array
from paddle_infer.card import PatchCard
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.errors import CheckpointError, ImageError, RequestError
from paddle_infer.preprocessing import PatchingSpec, PixelSpec
from paddle_infer.processing.images import load_file_content, load_image, upright_size
from paddle_infer.processing.pixel_settings import named_processor, read_levels, read_resample, with_defaults
from paddle_infer.validation import check_integer

Size = tuple[int, int]  # Width and height, as Pillow has them.

MOST_PATCHES = 16_384  # That `max_pixels` may ask for. A tower's work grows with their square.
LARGEST_RATIO = 200  # Of an image's sides.
_LARGEST_WAITING_FILE = 16 << 20  # Bytes. A larger one takes less memory once it is decoded and scaled.


@dataclass(frozen=True, eq=False)
class PatchImage:
    """An image whose grid is known, and whose pixels may not have been read yet."""

    rows: int  # Of patches.
    columns: int
    digest: bytes  # Equal for the same source on the same grid.
    _patcher: "Patcher" = field(repr=False)
    _load: Callable[[], Image.Image] = field(repr=False)
    _size: Size  # Of what `_load` gives.
    label: str = ""  # Starts an error's message.

    @property
    def patches(self) -> int:
        return self.rows * self.columns

    @property
    def merged(self) -> tuple[int, int]:
        """The rows and columns of its tokens."""
        return self.rows // self._patcher.card.merge, self.columns // self._patcher.card.merge

    @property
    def tokens(self) -> int:
        return math.prod(self.merged)

    def decode(self) -> Array:
        """Float32 [rows, columns, 3 * patch_size**2], each patch as (channel, y, x). Any thread may call it."""
        try:
            if (image := self._load()).size != self._size:
                raise RequestError(
                    f"The image has the size {image.size}, but its header says {self._size}. Save it again."
                )
            return self._patcher.cut(image, self.rows, self.columns)
        except RequestError as error:
            raise ImageError(f"{self.label}{error}") from None


@dataclass(frozen=True)
class Patcher:
    card: PatchCard
    resample: Image.Resampling
    levels: Array  # [3, 256]: what each level of each channel becomes.
    min_pixels: int
    max_pixels: int

    def within(self, min_pixels: object, max_pixels: object) -> "Patcher":
        """With other limits. One that is given alone moves the other, if they would cross."""
        least, most = _pixel_range(self.card)
        low = None if min_pixels is None else check_integer("min_pixels", min_pixels, 1, most)
        high = None if max_pixels is None else check_integer("max_pixels", max_pixels, least, most)
        if low and high and low > high:
            raise RequestError(f"min_pixels is {low}, which is more than max_pixels, {high}. Lower it.")
        low = low or min(self.min_pixels, high or self.max_pixels)
        return replace(self, min_pixels=low, max_pixels=high or max(self.max_pixels, low))

    def __call__(self, source: object, label: str = "") -> PatchImage:
        """Of a file, it reads only the header. Any other image is scaled now, as its owner may change or close it."""
        path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else None
        if path and (content := _small_file(path)):
            width, height = self._scaled(size := upright_size(content, path))
            load = functools.partial(load_file_content, path, content)
        elif isinstance(source, bytes | bytearray | memoryview):
            content = bytes(source)
            width, height = self._scaled(size := upright_size(content))
            load = functools.partial(load_image, content)
        else:
            image = load_image(source)
            width, height = size = self._scaled(image.size)
            content = image.resize(size, self.resample).tobytes()
            load = functools.partial(Image.frombytes, "RGB", size, content)
        digest = hashlib.sha256(f"{width}x{height}:".encode())
        digest.update(content)
        side = self.card.patch_size
        return PatchImage(height // side, width // side, digest.digest(), self, load, size, label)

    def cut(self, image: Image.Image, rows: int, columns: int) -> Array:
        side = self.card.patch_size
        size = (columns * side, rows * side)
        planes = np.asarray(image.resize(size, self.resample)).reshape(rows, side, columns, side, 3)
        values = np.empty((rows, columns, 3, side, side), np.float32)
        for channel, levels in enumerate(self.levels):
            values[:, :, channel] = levels.take(planes[..., channel].swapaxes(1, 2))
        return values.reshape(rows, columns, -1)

    def _scaled(self, size: Size) -> Size:
        return smart_resize(size, self.card.patch_size * self.card.merge, self.min_pixels, self.max_pixels)


def _small_file(path: str) -> bytes:
    """Empty for any other path, which `load_image` then reads, or says what is wrong with."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_WAITING_FILE:
            return Path(path).read_bytes()
    return b""


def smart_resize(size: Size, unit: int, min_pixels: int, max_pixels: int) -> Size:
    """The nearest size in multiples of `unit`, scaled into the range. It rounds exactly as Transformers does."""
    width, height = size
    if height < unit:
        width, height = round(width * unit / height), unit
    if width < unit:
        width, height = unit, round(height * unit / width)
    if max(width, height) > LARGEST_RATIO * min(width, height):
        raise RequestError(
            f"The image is too thin ({size[0]} x {size[1]}): one side may be at most {LARGEST_RATIO} times the "
            "other. Cut it into pieces, or add a margin."
        )
    units = [round(side / unit) for side in (width, height)]
    area = math.prod(units) * unit**2
    if area > max_pixels:
        shrink = math.sqrt(width * height / max_pixels)
        units = [max(1, math.floor(side / shrink / unit)) for side in (width, height)]
    elif area < min_pixels:
        growth = math.sqrt(min_pixels / (width * height))
        units = [math.ceil(side * growth / unit) for side in (width, height)]
    return units[0] * unit, units[1] * unit


def _pixel_range(card: PatchCard) -> tuple[int, int]:
    """What `max_pixels` may be."""
    return (card.patch_size * card.merge) ** 2, MOST_PATCHES * card.patch_size**2


def read_patcher(
    settings: Settings,
    pixels: PixelSpec,
    spec: PatchingSpec,
    card: PatchCard,
    min_pixels: int | None = None,
    max_pixels: int | None = None,
) -> Patcher:
    """What the settings omit is the default of the family's processor. The limits given here replace theirs."""
    named_processor(settings, [pixels])
    settings = with_defaults(settings, pixels)
    if not settings.flag("do_resize", True):
        settings.refuse("do_resize", "true")
    sizes = {"patch_size": card.patch_size, "merge_size": card.merge, "temporal_patch_size": spec.frames}
    for key, size in sizes.items():
        if settings.size(key, size) != size:
            settings.refuse(key, f"the vision tower's, {size}")
    low = _read_limit(settings, "min_pixels", "shortest_edge", spec.min_pixels)
    high = _read_limit(settings, "max_pixels", "longest_edge", spec.max_pixels)
    patcher = Patcher(card, read_resample(settings), read_levels(settings), low, high)
    if (min_pixels, max_pixels) != (None, None):
        patcher = patcher.within(min_pixels, max_pixels)
    least, most = _pixel_range(card)
    if not max(least, patcher.min_pixels) <= patcher.max_pixels <= most:
        raise CheckpointError(
            f"{settings.label('max_pixels')} is {high} and min_pixels is {low}. The first must be from {least} to "
            f"{most}, and no less than the second. Correct the file, or set the option max_pixels."
        )
    return patcher


def _read_limit(settings: Settings, key: str, edge: str, default: int) -> int:
    """Transformers keeps the limits within `size`, as edges, and lets the published keys replace them."""
    if key in settings.values:
        return settings.size(key, highest=2**31)
    size = settings.section("size")
    return size.size(size.spelling(edge, key), default, highest=2**31)
