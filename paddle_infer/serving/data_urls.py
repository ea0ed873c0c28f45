"""The file in a data URL, as a browser reads it. `urllib` refuses unpadded base64, and skips what is not base64."""

import base64
import re
from urllib.parse import unquote_to_bytes

from paddle_infer.serving.errors import ApiError

_HEADER = re.compile(r"\s*data:([^,]*),", re.IGNORECASE)
# Unquoting takes tens of bytes for each escape, so it goes piece by piece. No piece ends within an escape.
_PIECE = re.compile(r".{1,65536}[^%]*", re.DOTALL)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_WHITESPACE = b" \t\n\f\r"


def read_data_url(url: object, param: str) -> bytes:
    if not isinstance(url, str) or not (header := _HEADER.match(url)):
        raise _not_a_data_url(param)
    text = url[header.end() :].partition("#")[0]
    data = b"".join(map(unquote_to_bytes, _PIECE.findall(text)))
    if header[1].rpartition(";")[2].strip().lower() != "base64":
        if "%" not in text:  # An image's bytes would need escapes, so this is base64 that does not say so.
            raise _not_a_data_url(param)
        return data
    letters = data.translate(_FROM_URL_SAFE, _WHITESPACE).rstrip(b"=")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise ApiError(f"{param} is not valid base64. Encode it again.", param, code="invalid_image") from None


def _not_a_data_url(param: str) -> ApiError:
    return ApiError(
        f"{param} must be a data URL, data:image/png;base64,... This server fetches no URL and opens no file, "
        "so read the image yourself and send its bytes in base64.",
        param,
        code="invalid_image_url",
    )
