"""The routes."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from paddle_infer.engine.engine import Engine
from paddle_infer.serving.endpoints import GenerationExchange, TextExchange
from paddle_infer.serving.errors import ApiError, as_api_error
from paddle_infer.serving.fields import ChatFields, CompletionFields, check_model
from paddle_infer.serving.gate import Gate
from paddle_infer.serving.service import Service
from paddle_infer.serving.settings import ServerSettings
from paddle_infer.serving.texts import EmbeddingFields, RerankFields


def create_app(engine: Engine, settings: ServerSettings) -> FastAPI:
    """An ASGI app for one event loop. The engine's thread starts with the first request, and ends with the lifespan."""
    service = Service(engine, settings)
    model = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "paddle-infer",
        "max_model_len": engine.info.context_length,
    }

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.thread.close)

    # Without a schema there are no docs pages, which would load their scripts from elsewhere.
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.state.service = service
    app.add_middleware(Gate, api_key=settings.api_key, metrics=service.metrics)
    if settings.allow_origins:
        # Added last, so it runs before the gate: a preflight carries no key, and a page must be able to read a 401.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allow_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],  # OpenAI's clients send many of their own.
            expose_headers=["Retry-After"],
        )
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return GenerationExchange(service, CompletionFields)

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return GenerationExchange(service, ChatFields)

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        return TextExchange(service, EmbeddingFields)

    @app.post("/v1/rerank")
    async def rerank() -> Response:
        return TextExchange(service, RerankFields)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [{"id": name, **model} for name in service.model_names]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        check_model(name, service.model_names)
        return JSONResponse({"id": name, **model})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        service.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(service.metrics.registry), headers={"Content-Type": content_type})

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(
            f"{error.detail}: {request.method} {request.scope['path']}. This server has POST /v1/completions, "
            "/v1/chat/completions, /v1/embeddings and /v1/rerank, and GET /v1/models, /health and /metrics.",
            status=error.status_code,
            headers=error.headers,
        )
    return as_api_error(error).response()
