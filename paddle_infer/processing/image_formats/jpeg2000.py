"""JPEG 2000: depths other than 8 bits, and palettes."""

import io
import re
from typing import IO

import numpy as np
from PIL import Image

from paddle_infer.errors import RequestError

# A codestream's start, up to the count of components. Three bytes for each follow, of which the first is its depth.
_SIZE_MARKER = re.compile(rb"(?:^|jp2c(?:.{8})?)\xff\x4f\xff\x51.{36}(..)", re.DOTALL)
_RGB_PALETTE = re.compile(rb"pclr(..)\x03\x07\x07\x07", re.DOTALL)


def decode(image: Image.Image, file: IO[bytes], name: str) -> Image.Image:
    """Pillow only shifts samples: white is 128 at 1 bit, and above 8 bits it rounds up to 256, which wraps to black."""
    file.seek(0)
    content = bytearray(file.read())
    marker = _SIZE_MARKER.search(content)
    if marker is None or image.mode == "I;16":
        return image
    depths = slice(marker.end(), marker.end() + 3 * int.from_bytes(marker[1], "big"), 3)
    bits = np.array([(depth & 127) + 1 for depth in content[depths]])
    if (bits == 8).all():
        if image.mode in ("P", "PA") and (box := _RGB_PALETTE.search(content, 0, marker.start())):
            # Pillow drops a colour that comes twice, which shifts the later ones.
            image.putpalette(bytes(content[box.end() : box.end() + 3 * int.from_bytes(box[1], "big")]))
        return image
    if image.mode in ("P", "PA"):
        raise RequestError(f"{name} is a JPEG 2000 with {bits[0]}-bit indices, which is not supported. Save it as PNG.")
    values = np.atleast_3d(np.array(image))
    if bits.max() > 8 and not values.all():
        # Told that there are 8 bits, the decoder clips. That spoils the middle tones, but tells white from black.
        content[depths] = bytes(depth & 128 | min(depth & 127, 7) for depth in content[depths])
        clipped = np.atleast_3d(np.asarray(Image.open(io.BytesIO(content), formats=["JPEG2000"])))
        values[(values == 0) & (clipped > 127)] = 255
    whites = 256 - 2 ** (8 - np.minimum(bits, 8))
    table = np.rint(np.arange(256) * 255 / whites[:, None]).clip(max=255).astype(int)
    return Image.frombytes(image.mode, image.size, values.tobytes()).point(table.ravel().tolist())
