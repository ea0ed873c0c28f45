"""HEIC, which Pillow does not read by itself."""

from typing import IO

from PIL import ImageFile

from paddle_infer.errors import RequestError

SUFFIXES = (".heic", ".heif", ".hif")

_HEVC_BRANDS = {b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"}
_AV1_BRANDS = {b"avif", b"avis"}


def is_heic(start: bytes) -> bool:
    """AVIF has the same container, and a file's first brand may name only that, so all its brands count."""
    box = start[: int.from_bytes(start[:4], "big")]
    brands = {box[place : place + 4] for place in range(8, len(box), 4)}
    return box[4:8] == b"ftyp" and bool(brands & _HEVC_BRANDS) and not brands & _AV1_BRANDS


def open_primary(file: IO[bytes], name: str) -> ImageFile.ImageFile:
    """libheif turns the image upright, and resets its EXIF to match. Pillow's list of formats is left as it is."""
    try:
        from pi_heif import HeifImageFile
    except ImportError:
        raise RequestError(
            f'{name} is HEIC, which needs pi-heif. Run `pip install "paddle-infer[documents]"`, or save it as JPEG.'
        ) from None
    file.seek(0)
    return HeifImageFile(file)
