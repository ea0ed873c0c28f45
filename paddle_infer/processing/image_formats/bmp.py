"""BMP: short grey palettes, and alpha that was never filled in."""

import struct
from typing import IO

from PIL import Image, ImageFile, ImagePalette

_PALETTE_RAW_MODES = {1: "P;1", 4: "P;4", 8: "P"}


def keep_palette(image: ImageFile.ImageFile, file: IO[bytes]) -> None:
    """Pillow drops a grey palette, and then reads 1 bit a pixel for two colours and 8 for more, whatever is stored."""
    if image.mode not in ("1", "L"):
        return
    file.seek(14)
    header = file.read(16)
    [bits] = struct.unpack_from("<H", header, 10 if header[0] == 12 else 14)  # OS/2's header has shorter sizes.
    greys = (0, 255) if image.mode == "1" else range(256)
    [tile] = image.tile
    assert isinstance(tile.args, tuple)
    image.tile = [tile._replace(args=(_PALETTE_RAW_MODES[bits], *tile.args[1:]))]
    image.palette = ImagePalette.raw("RGB", bytes(grey for grey in greys for _ in "RGB"))
    image._mode = "P"


def decode(image: Image.Image) -> Image.Image:
    """Takes alpha that is zero everywhere as unused, since the picture would otherwise be blank."""
    return image.convert("RGB") if image.mode == "RGBA" and image.getbbox() is None else image
