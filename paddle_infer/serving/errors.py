"""Errors in OpenAI's shape."""

import json
import logging
from collections.abc import Mapping

from fastapi import Response

from paddle_infer.errors import CheckpointError, ImageError, NumericalError, RequestError

logger = logging.getLogger("paddle_infer.serving")

_LONGEST_MESSAGE = 600  # A message may quote the request, which may be megabytes.
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(_shortened(message))
        self.param = param and _shortened(param)
        self.status, self.code, self.headers = status, code, headers

    def json(self) -> str:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self) -> Response:
        return Response(self.json(), self.status, self.headers, "application/json")


def unsupported(param: str, remedy: str = "Leave it out.") -> ApiError:
    return ApiError(f"This server does not support {param}. {remedy}", param, code="unsupported_parameter")


def engine_failed() -> ApiError:
    return ApiError("The engine has failed. See the server's log, and restart it.", status=503, code="engine_failed")


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down. Send the request again.", status=503, code="shutting_down")


def as_api_error(error: Exception) -> ApiError:
    """The details of the server's own faults go to its log, not to the client."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ImageError):  # Its header was sound, and its pixels were decoded later.
        return ApiError(str(error), "messages", code="invalid_image")
    if isinstance(error, RequestError | CheckpointError):  # The second: a model that cannot take such a prompt.
        return ApiError(str(error))
    if isinstance(error, NumericalError):
        return ApiError(str(error), status=500, code="non_finite_logits")
    logger.error("A request failed.", exc_info=error)
    return ApiError("The server failed on this request. Its log has the cause.", status=500)


def _shortened(text: str) -> str:
    half = _LONGEST_MESSAGE // 2
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"
