"""PNG: colour keys at every depth, and metadata that Pillow would refuse."""

import io
import struct
from typing import IO

import numpy as np
from PIL import Image, ImageFile

from paddle_infer.batch import Array

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_HEADER_BYTES = 33
_NEEDED_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"eXIf")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_ORIENTATION_KEYWORDS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")
_BITS = {"L;2": 2, "L;4": 4, "RGB;16B": 16}  # By Pillow's raw mode.


def open_header(file: IO[bytes]) -> ImageFile.ImageFile:
    """An image with the file's size, and no pixels."""
    file.seek(0)
    return Image.open(io.BytesIO(file.read(_HEADER_BYTES) + b"\0\0\0\0IDAT"), formats=["PNG"])


def without_pixels(file: IO[bytes]) -> IO[bytes]:
    """The header and the chunks that may turn the picture, even those that follow its pixels."""
    kept, _ = _chunks(file, (b"IHDR", b"eXIf"))
    kept.write(b"\0\0\0\0IDAT")
    return kept


def without_metadata(file: IO[bytes]) -> IO[bytes]:
    """Keeps the chunks that make the picture. Pillow fails on a profile or a text of over 1 MiB, or a damaged one."""
    kept, is_whole = _chunks(file, _NEEDED_CHUNKS)
    kept.write(b"\0\0\0\0IEND\xaeB`\x82" if is_whole else b"")  # A file that is cut off must stay so.
    return kept


def _chunks(file: IO[bytes], kinds: tuple[bytes, ...]) -> tuple[IO[bytes], bool]:
    """A file of these kinds of chunk and of any text that holds an orientation, and whether its last is whole."""
    end = file.seek(0, io.SEEK_END)
    kept, position = io.BytesIO(), len(SIGNATURE)
    kept.write(SIGNATURE)
    while position + 8 <= end:
        file.seek(position)
        start = file.read(32)
        length, kind = struct.unpack_from(">I4s", start)
        if kind == b"IEND":
            break
        if kind in kinds or (kind in _TEXT_CHUNKS and start[8:].startswith(_ORIENTATION_KEYWORDS)):
            file.seek(position)
            kept.write(file.read(min(length + 12, end - position)))
        position += length + 12
    return kept, position <= end


def decode(image: Image.Image) -> Image.Image:
    """Turns a colour key into alpha. Pillow scales the samples to 8 bits, but leaves the key at the file's depth."""
    key = image.info.get("transparency")
    if key is None or image.mode not in ("L", "RGB"):
        return image
    if isinstance(image, ImageFile.ImageFile) and image.tile and not image.tell():
        bits = _BITS.get(str(image.tile[0].args), 8)
        low_bytes = _low_bytes(image) if bits == 16 else None
    else:
        bits, low_bytes = _likely_bits(image, key), None
    if bits == 8:
        return image
    values = np.atleast_3d(np.asarray(image))
    keyed = values == (np.right_shift(key, 8) if bits == 16 else key * (255 // (2**bits - 1)))
    if low_bytes is not None:
        keyed &= low_bytes == np.bitwise_and(key, 255)
    picture = image.copy()
    picture.info = {}
    picture.putalpha(Image.fromarray(~keyed.all(axis=2)))
    return picture


def _low_bytes(image: ImageFile.ImageFile) -> Array:
    """Pillow keeps each sample's high byte. Read in the other byte order, that is the low one."""
    assert image.fp is not None
    position = image.fp.tell()
    again = Image.open(without_metadata(image.fp), formats=["PNG"])
    image.fp.seek(position)
    again.tile = [again.tile[0]._replace(args="RGB;16L")]
    return np.asarray(again)


def _likely_bits(image: Image.Image, key: int | tuple[int, ...]) -> int:
    """An image forgets its depth when it is loaded, but the key and the grey levels in use show it."""
    if image.mode == "RGB":
        return 16 if np.max(key) > 255 else 8
    levels = np.flatnonzero(image.histogram())
    return next((bits for bits in (2, 4) if np.max(key) < 2**bits and not any(levels % (255 // (2**bits - 1)))), 8)
