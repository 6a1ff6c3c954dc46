"""The routes, and the server that listens for them."""

import signal
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from keras_llm.serving import limits, page
from keras_llm.serving.apis import chat, completions, models, retrieval
from keras_llm.serving.apis.messages import answer as messages
from keras_llm.serving.apis.responses import answer as responses
from keras_llm.serving.protocol.guard import Access, Guard
from keras_llm.serving.protocol.refusals import Refusal, as_json
from keras_llm.serving.service import Service

_ROUTES = {
    ("GET", "/v1/models"): models.every,
    ("GET", "/v1/models/{name:path}"): models.one,
    ("POST", "/v1/chat/completions"): chat.create,
    ("POST", "/v1/completions"): completions.create,
    ("POST", "/v1/responses"): responses.create,
    ("POST", "/v1/responses/input_tokens"): responses.count,
    ("GET", "/v1/responses/{id}"): responses.retrieve,
    ("DELETE", "/v1/responses/{id}"): responses.delete,
    ("POST", "/v1/messages"): messages.create,
    ("POST", "/v1/messages/count_tokens"): messages.count,
    ("POST", "/v1/embeddings"): retrieval.embed,
    ("POST", "/v1/rerank"): retrieval.rerank,
    ("POST", "/v2/rerank"): retrieval.rerank,
}


def make_app(service: Service, access: Access) -> ASGIApp:
    app = FastAPI(lifespan=lambda _: service.running(), openapi_url=None)
    for (method, path), handler in _ROUTES.items():
        app.add_api_route(path, _endpoint(handler, service), methods=[method])
    app.include_router(page.routes(service))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return as_json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, _error)
    guarded: ASGIApp = Guard(app, access, {"/health", *page.PATHS})
    if access.origins:
        everything: Any = {"allow_methods": ["*"], "allow_headers": ["*"]}
        guarded = CORSMiddleware(guarded, allow_origins=list(access.origins), **everything)
    return service.metrics.counting(guarded)


def _endpoint(handler: Callable[..., Awaitable[Response]], service: Service) -> Any:
    async def endpoint(request: Request) -> Response:
        return await handler(service, request)

    return endpoint


async def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(f"{request.method} {request.url.path}: {error.detail}.", error.status_code)
    elif not isinstance(error, Refusal):
        error = Refusal("The server failed. Its log has the cause.", 500)
    return error.response(request.url.path)


def bind(host: str, port: int) -> socket.socket:
    """It does not listen yet, so a client is turned away until the model is ready."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = found[0]
        bound = socket.socket(family, kind, protocol)
        # On Windows, SO_REUSEADDR would take over a port that another server has.
        reuse = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        bound.setsockopt(socket.SOL_SOCKET, reuse, 1)
        bound.bind(address)
    except OSError as error:
        raise OSError(
            f"Port {port} of {host} cannot be used: {error.strerror}. Give another --port."
        ) from error
    return bound


def make_server(app: ASGIApp) -> uvicorn.Server:
    options: Any = {"log_level": "warning", "ws": "none", "lifespan": "on", "interface": "asgi3"}
    drain = limits.DRAIN_SECONDS
    return uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=drain, **options))


def run(app: ASGIApp, bound: socket.socket) -> None:
    """Until a signal. Requests that have begun are finished first."""
    server = make_server(app)
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again when it is done
            signal.signal(number, server.handle_exit)
    server.run([bound])
