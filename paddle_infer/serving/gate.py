"""What every request passes: the check of its key, and the count."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paddle_infer.serving.errors import ApiError
from paddle_infer.serving.metrics import Metrics

OUTCOME = "paddle_infer.outcome"  # In the scope: the status to count, where the one that was sent does not tell it.
CLIENT_LEFT = 499

_ENDPOINTS = frozenset(
    ("/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/rerank", "/v1/models", "/health", "/metrics")
)


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._key_digest = None if api_key is None else _digest(api_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, status = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            app = self._app if path == "/health" or self._has_key(scope) else _refusal().response()
            await app(scope, receive, send_and_note)
        finally:
            self._metrics.requests.labels(path if path in _ENDPOINTS else "other", scope.get(OUTCOME, status)).inc()

    def _has_key(self, scope: Scope) -> bool:
        if self._key_digest is None:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests, so that the time taken does not tell the key's length either.
        return hmac.compare_digest(_digest(key.strip()), self._key_digest) and scheme.lower() == "bearer"


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _refusal() -> ApiError:
    return ApiError(
        "The API key is missing or wrong. Send it in the header 'Authorization: Bearer KEY'.",
        status=401,
        code="invalid_api_key",
        headers={"WWW-Authenticate": "Bearer"},
    )
