"""Images as people have them, made upright 8-bit RGB."""

import contextlib
import io
import os
import threading
import warnings
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from paddle_infer.batch import Array
from paddle_infer.errors import RequestError

MAX_PIXELS = 80_000_000
MAX_SIDE = 250_000  # Resizing takes memory in proportion to a side, however thin the image is.

# Pillow knows more formats, but hands some of them (EPS) to other programs.
_FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png .apng",
    "GIF": ".gif",
    "BMP": ".bmp",
    "PPM": ".pbm .pgm .ppm .pnm",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "JPEG2000": ".jp2 .j2k",
    "AVIF": ".avif",
}
IMAGE_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIMITS = f"The limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side. Scale it down."
_WARNING_FILTERS = threading.Lock()


def load_image(source: object) -> Image.Image:
    """From a path, a file's bytes, a PIL image or an array. Of an animated file, the first frame."""
    if isinstance(source, str | os.PathLike):
        return _from_path(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_file(io.BytesIO(source), "The image")
    if isinstance(source, Image.Image):
        with _decoding("The image"):
            return _upright_rgb(source, "The image")
    if hasattr(source, "__array__"):
        return _from_array(as_array(source))
    raise RequestError(f"An image must be a path, bytes, a PIL image or an array, not {type(source).__name__}.")


def image_size(file: bytes) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _decoding("The image"), _without_warnings():
        return Image.open(io.BytesIO(file), formats=list(_FORMATS)).size


def as_array(source: object) -> Array:
    try:
        return np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"The image cannot be read as an array ({error}). Give a NumPy array.") from None


def load_file_content(path: str, content: bytes) -> Image.Image:
    """Of a file that was read elsewhere. Errors name its path."""
    return _from_file(io.BytesIO(content), _file_name(path))


def _file_name(path: str) -> str:
    return f"The image {path[:300]!r}"


def _from_path(path: str) -> Image.Image:
    name = _file_name(path)
    if path.startswith(("http://", "https://", "data:")):
        raise RequestError(f"{name} is a URL, and none is fetched. Give the file's path or its bytes.")
    try:
        with open(path, "rb") as file:
            return _from_file(file, name)
    except RequestError:
        raise
    except (OSError, ValueError) as error:
        raise RequestError(f"{name} cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from None


def _from_file(file: IO[bytes], name: str) -> Image.Image:
    with _decoding(name):
        with _without_warnings():
            image = Image.open(file, formats=list(_FORMATS))
        return _upright_rgb(image, name)


@contextlib.contextmanager
def _decoding(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"{name} is too large. {_LIMITS}") from None
    except UnidentifiedImageError:
        raise RequestError(
            f"{name} is damaged or not in a supported format. Convert it to one of {', '.join(_FORMATS)}."
        ) from None
    except Exception as error:  # Pillow's decoders share no base class of errors.
        raise RequestError(f"{name} is cut off or damaged ({error}). Copy or save it again.") from None


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Pillow warns of sizes that are refused here anyway, and of bad metadata. Warning filters are global."""
    with _WARNING_FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _check_size(width: int, height: int, name: str) -> None:
    if not width or not height:
        raise RequestError(f"{name} is empty ({width} x {height}). Give one with at least one pixel.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise RequestError(f"{name} is too large ({width} x {height}). {_LIMITS}")


def _upright_rgb(image: Image.Image, name: str) -> Image.Image:
    _check_size(*image.size, name)  # Only the header has been read so far.
    image.load()
    turn = _turn(image)
    if image.mode.startswith(("I", "F")):
        image = _from_deep_grey(image, name)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # Or loading the result would turn it again.
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    with _without_warnings(), contextlib.suppress(Exception):  # Viewers show a photo whose EXIF is damaged as it is.
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _from_deep_grey(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    if image.mode == "I" and image.format in ("PNG", "PPM"):  # Pillow widens their 16 bits to 32.
        values = values.astype(np.uint16)
    grey = Image.fromarray(_to_8_bits(values, name))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _from_array(values: Array) -> Image.Image:
    if values.ndim == 3 and values.shape[2] > 4 and values.shape[0] in (1, 3, 4):
        values = values.transpose(1, 2, 0)
    if values.dtype.kind not in "buif" or not (values.ndim == 2 or (values.ndim == 3 and 1 <= values.shape[2] <= 4)):
        raise RequestError(
            "An image array must hold numbers, as [height, width] or [height, width, 1 to 4 channels], "
            f"not {values.dtype} {list(values.shape)}."
        )
    _check_size(values.shape[1], values.shape[0], "The image")
    values = _to_8_bits(values[..., 0] if values.shape[2:] == (1,) else values, "The image")
    return _upright_rgb(Image.fromarray(values), "The image")


def _to_8_bits(values: Array, name: str) -> Array:
    if values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float32)
    scaled *= 255 / _white(values, name)
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _white(values: Array, name: str) -> int:
    """The type says it, or else it is the lowest usual level that holds all values."""
    if values.dtype.kind == "u" and values.itemsize == 2:
        return 65535
    lowest, highest = float(values.min()), float(values.max())
    for white in (1, 255, 65535) if values.dtype.kind in "bf" else (255, 65535):
        if -0.001 <= lowest <= highest <= white * 1.001:  # Arithmetic on an image leaves it a little outside.
            return white
    raise RequestError(f"{name} has values from {lowest:g} to {highest:g}. Scale them to 0 to 255, or 0.0 to 1.0.")
