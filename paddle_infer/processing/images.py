"""Images as people have them, made upright 8-bit RGB."""

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from paddle_infer.batch import Array
from paddle_infer.errors import RequestError
from paddle_infer.forking import fork_safe_lock
from paddle_infer.processing.image_formats import bmp, heic, jpeg2000, png, tiff
from paddle_infer.processing.image_formats.levels import to_8_bits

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
    "JPEG2000": ".jp2 .j2k .j2c .jpc .jpf .jpx",
    "AVIF": ".avif .avifs",
}
IMAGE_SUFFIXES = frozenset(" ".join(_FORMATS.values()).split())

_PDF_SIGNATURE = b"%PDF-"
_LIMITS = f"The limit is {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side. Scale it down."
_GLOBAL_SETTINGS = fork_safe_lock()


def load_image(source: object) -> Image.Image:
    """From a path, a file's bytes, a PIL image or an array. Of an animated file, the first frame."""
    if isinstance(source, str | os.PathLike):
        return _from_path(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return _from_file(io.BytesIO(source), "The image")
    if isinstance(source, Image.Image):
        with _decoding("The image"):
            return _from_pil(source, "The image")
    if hasattr(source, "__array__"):
        return _from_array(as_array(source))
    raise RequestError(f"An image must be a path, bytes, a PIL image or an array, not {type(source).__name__}.")


def image_size(file: bytes) -> tuple[int, int]:
    """Width and height, from the header alone."""
    with _decoding("The image"):
        return _open(io.BytesIO(file), "The image").size


def upright_size(content: bytes, path: str | None = None) -> tuple[int, int]:
    """The size that loading this file would give, without decoding its pixels. Errors name any `path`."""
    file, name = io.BytesIO(content), "The image" if path is None else _file_name(path)
    with _decoding(name):
        image = _open(file, name)
        width, height = image.size
        _check_size(width, height, name)
        if image.format == "PNG":
            with _without_warnings():
                image = Image.open(png.without_pixels(file), formats=["PNG"])
        elif isinstance(image, TiffImageFile):  # Its size is upright already, unless only its XMP turns it.
            width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        tags = Image.Image()  # Asked for its EXIF, a PNG would decode itself.
        tags.info = image.info
        is_turned = _orientation(tags if image.format == "PNG" else image) in (5, 6, 7, 8)
        return (height, width) if is_turned else (width, height)


def as_array(source: object) -> Array:
    try:
        return np.asarray(source)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"The image cannot be read as an array ({error}). Give a NumPy array.") from None


def load_file_content(path: str, content: bytes) -> Image.Image:
    """Of a file that was read elsewhere. Errors name its path."""
    return _from_file(io.BytesIO(content), _file_name(path))


def is_pdf(path: str) -> bool:
    """By its content, or else by its name unless it is an image. A pipe is none, as looking would use it up."""
    with contextlib.suppress(OSError, ValueError):
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            if file.read(len(_PDF_SIGNATURE)) == _PDF_SIGNATURE:
                return True
            if path.lower().endswith(".pdf"):
                with contextlib.suppress(RequestError), _decoding(path):
                    _open(file, path)
                    return False
                return True
    return False


def tiff_page_indices(path: str, most: int | None = None) -> list[int]:
    """For `load_tiff_page`. Empty for any other file, and for one that `load_image` will refuse as a whole."""
    with contextlib.suppress(RequestError), _decoding(path):
        if os.path.isfile(path):
            with open(path, "rb") as file, _without_warnings():
                if file.read(4) in tiff.SIGNATURES:
                    return list(islice(tiff.page_indices(file, path), most))
    return []


def load_tiff_page(path: str, number: int, index: int) -> Image.Image:
    """`number` is only for messages."""
    return _from_path(path, f"Page {number} of {path[:300]!r}", index)


def _file_name(path: str) -> str:
    return f"The image {path[:300]!r}"


def _from_path(path: str, name: str = "", page: int = 0) -> Image.Image:
    name = name or _file_name(path)
    if path.startswith(("http://", "https://", "data:")):
        raise RequestError(f"{name} is a URL, and none is fetched. Give the file's path or its bytes.")
    try:
        with open(path, "rb") as file:
            return _from_file(file if file.seekable() else io.BytesIO(file.read()), name, page)
    except RequestError:
        raise
    except (OSError, ValueError) as error:
        raise RequestError(f"{name} cannot be read: {getattr(error, 'strerror', error)}. Check the path.") from None


def _from_file(file: IO[bytes], name: str, page: int = 0) -> Image.Image:
    with _decoding(name):
        image = _open(file, name, page)
        _check_size(*image.size, name)  # Only the header has been read so far.
        if image.format == "PNG":
            essentials = png.without_metadata(file)
            with _without_warnings():
                image = Image.open(essentials, formats=["PNG"])
        elif image.format == "JPEG2000":
            return _upright_rgb(jpeg2000.decode(image, file, name), name)
        elif image.format == "BMP":
            bmp.keep_palette(image, file)
        return _upright_rgb(image, name)


def _from_pil(image: Image.Image, name: str) -> Image.Image:
    """Reads the image's file anew, if it is still at hand and Pillow alone might misread it."""
    _check_size(*image.size, name)
    if isinstance(image, ImageFile.ImageFile) and image.tile:
        if image.fp is None and image.format not in ("WEBP", "AVIF"):  # These two hold their file in memory.
            raise RequestError(f"{name} was closed before its pixels were read. Keep it open, or give its path.")
        if image.fp is not None and image.format in ("TIFF", "BMP", "JPEG2000"):
            position = image.fp.tell()
            try:
                return _from_file(image.fp, name, image.tell())
            finally:
                image.fp.seek(position)
    elif isinstance(image, TiffImageFile) and hasattr(image, "tag_v2"):  # Pickling drops the tags.
        if file := tiff.mapped_file(image):
            return _from_file(file, name, image.tell())
        tiff.check_loaded(image, name)
    return _upright_rgb(image, name)


def _open(file: IO[bytes], name: str, page: int = 0) -> ImageFile.ImageFile:
    """Reads only the header."""
    file.seek(0)
    start = file.read(256)
    if start.startswith(_PDF_SIGNATURE):
        raise RequestError(
            f"{name} is a PDF, not an image. Give a page of it as an image, or name the file to `paddle-infer caption`."
        )
    with _without_warnings():
        if start.startswith(png.SIGNATURE):
            return png.open_header(file)
        if start.startswith(tiff.SIGNATURES):
            return tiff.open_page(file, name, page)
        if heic.is_heic(start):
            return heic.open_primary(file, name)
        try:
            return Image.open(file, formats=list(_FORMATS))
        except UnidentifiedImageError:
            if start.startswith(b"\xff\xd8\xff"):  # `Image.open` hides the reason, such as 12 bits a sample.
                file.seek(0)
                JpegImageFile(file)
            raise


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
        if str(error).startswith(("Unsupported", "cannot handle")):
            raise RequestError(f"{name} has a layout that is not supported ({error}). Save it as PNG.") from None
        if "MAX_TEXT" in str(error):
            raise RequestError(f"{name} has more metadata than Pillow reads. Save it without its metadata.") from None
        raise RequestError(f"{name} is cut off or damaged ({error}). Copy or save it again.") from None


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Pillow warns of sizes that are refused here anyway, and of bad metadata. Warning filters are global."""
    with _GLOBAL_SETTINGS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def _check_size(width: int, height: int, name: str) -> None:
    if not width or not height:
        raise RequestError(f"{name} is empty ({width} x {height}). Give one with at least one pixel.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise RequestError(f"{name} is too large ({width} x {height}). {_LIMITS}")


def _upright_rgb(source: Image.Image, name: str) -> Image.Image:
    image = _decode(source, name)
    image.load()
    if image.mode.startswith(("I", "F")):
        image = _from_deep_grey(image, name)
    if image.mode == "La":  # Pillow undoes premultiplied grey only by this step.
        image = image.convert("LA")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    # Only the orientation is carried over: `exif_transpose` writes the other tags again, and fails on odd ones.
    image.info = {}
    image.getexif()[ExifTags.Base.Orientation] = _orientation(source)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _decode(image: Image.Image, name: str) -> Image.Image:
    if isinstance(image, TiffImageFile) and hasattr(image, "tag_v2"):
        return tiff.decode(image, name)
    if image.format == "PNG":
        return png.decode(image)
    return bmp.decode(image) if image.format == "BMP" else image


def _orientation(image: Image.Image) -> int:
    with _without_warnings(), contextlib.suppress(Exception):  # Viewers show a photo whose EXIF is damaged as it is.
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _from_deep_grey(image: Image.Image, name: str) -> Image.Image:
    values = np.asarray(image)
    if image.mode == "I" and image.format in ("PNG", "PPM"):  # Pillow widens their 16 bits to 32.
        values = values.astype(np.uint16)
    grey = Image.fromarray(to_8_bits(values, name))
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
    values = to_8_bits(values[..., 0] if values.shape[2:] == (1,) else values, "The image")
    return _upright_rgb(Image.fromarray(values), "The image")
