"""Reads a request's body as a JSON object, in bounded time and memory."""

import asyncio
import codecs
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from paddle_infer.serving.errors import ApiError
from paddle_infer.serving.settings import ServerSettings

# Parsing holds the GIL, and a value of two bytes becomes an object of sixty.
_MOST_VALUES = 1_000_000


async def read_body(request: Request, settings: ServerSettings) -> bytes:
    declared = request.headers.get("content-length", "")
    if declared.isdecimal():
        _check_size(int(declared), settings)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError("This server reads no compressed body. Send it with no Content-Encoding.", status=415)
    try:
        return await asyncio.wait_for(_read(request, settings), settings.client_timeout)
    except asyncio.TimeoutError:
        raise ApiError(
            f"The body did not arrive within {settings.client_timeout:g} seconds (--client-timeout).",
            status=408,
            headers={"Connection": "close"},
        ) from None


async def _read(request: Request, settings: ServerSettings) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        _check_size(len(body) + len(piece), settings)
        body += piece
    return bytes(body)


def _check_size(size: int, settings: ServerSettings) -> None:
    if size > settings.max_body_bytes:
        raise _too_large(f"The body is over this server's limit of {settings.max_body_bytes} bytes (--max-body-bytes).")


def _too_large(message: str) -> ApiError:
    return ApiError(f"{message} Send less at once.", status=413, code="request_too_large")


def parse_object(body: bytes) -> dict[str, Any]:
    """Refuses NaN, invalid UTF-8, lone surrogates and deep nesting, so that nothing later meets them."""
    if len(body) > _MOST_VALUES and sum(map(body.count, b",[{")) > _MOST_VALUES:
        raise _too_large(f"The body has over {_MOST_VALUES:,} commas and opening brackets.")
    try:
        value = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.", code="invalid_json") from None
    if not isinstance(value, dict):
        raise ApiError('The body must be a JSON object, such as {"model": ...}.', code="invalid_json")
    return value
