"""The routes, and running them on uvicorn."""

import logging
import signal
import socket
from functools import partial

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from pyengine.server import chat, completions, embeddings, rerank, responses
from pyengine.server.connections import ACCEPTED_AT_ONCE, Connection, Connections, Server
from pyengine.server.errors import ApiError, as_api_error, is_ollamas
from pyengine.server.exchange import Endpoint
from pyengine.server.guard import Guard
from pyengine.server.logs import OnceEach
from pyengine.server.ollama import catalog, replies, vectors
from pyengine.server.page import markdown
from pyengine.server.page.document import chat_page
from pyengine.server.registry import Registry
from pyengine.server.response_input import ResponseBody
from pyengine.server.service import Service, check_file
from pyengine.server.settings import Settings

# uvicorn warns of every request that is not HTTP, or that offers an upgrade.
logging.getLogger("uvicorn.error").addFilter(OnceEach())


def create_app(registry: Registry, settings: Settings) -> ASGIApp:
    service = Service(registry, settings)
    posts: dict[str, ASGIApp] = {
        "/v1/chat/completions": Endpoint(service, chat.ChatBody, chat.answer),
        "/v1/completions": Endpoint(service, completions.CompletionBody, completions.answer),
        "/v1/responses": Endpoint(service, ResponseBody, responses.answer),
        "/v1/embeddings": Endpoint(service, embeddings.EmbeddingBody, embeddings.answer),
        "/rerank": Endpoint(service, rerank.RerankBody, rerank.answer),
        "/v1/rerank": Endpoint(service, rerank.RerankBody, rerank.answer),
        "/v2/rerank": Endpoint(service, rerank.CohereBody, rerank.answer),
        "/api/chat": Endpoint(service, replies.ChatBody, replies.chat),
        "/api/generate": Endpoint(service, replies.GenerateBody, replies.generate),
        "/api/embed": Endpoint(service, vectors.EmbedBody, vectors.embed),
        "/api/embeddings": Endpoint(service, vectors.OlderBody, vectors.embed_one),
        "/api/show": Endpoint(service, catalog.ShowBody, catalog.show),
        "/markdown": Endpoint(service, markdown.MarkdownBody, markdown.answer),
    }
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    app = Starlette(
        routes=routes + _get_routes(service) + catalog.routes(service),
        exception_handlers={HTTPException: _refuse, ApiError: _refuse},
    )
    # CORS comes first because a browser's preflight request carries no key.
    return CORSMiddleware(
        Guard(app, settings), settings.allowed_origins, ["GET", "POST"], allow_headers=["*"]
    )


def _get_routes(service: Service) -> list[Route]:
    registry = service.registry

    async def page(request: Request) -> Response:
        return chat_page()

    async def health(request: Request) -> Response:
        for served in registry.models:
            check_file(served.model)
        return JSONResponse({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = "".join(service.metrics.lines(service.queue_size, registry.loads))
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")

    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(service.card, registry.models))})

    async def model(request: Request) -> Response:
        return JSONResponse(service.card(registry.find(request.path_params["name"])))

    return [
        Route("/", page),
        Route("/health", health),
        Route("/metrics", metrics),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
    ]


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = as_api_error(error)
    if isinstance(error, HTTPException):
        refusal.message += f": {request.method} {request.url.path}"
        if refusal.status == 404 and not is_ollamas(request.url.path):
            refusal.message += f". A client's base URL is {request.base_url}v1"
    return refusal.response(request.url.path)


def listen(settings: Settings) -> socket.socket:
    """Take the port. Doing so before a model is loaded shows at once if it is in use."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise OSError(f"cannot listen: {error.strerror}; choose another --host or --port") from None
    # asyncio sets this only on sockets that it made. Without it, each token waits for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def create_server(registry: Registry, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(registry, settings),
        http=partial(Connection, Connections(settings)),  # type: ignore[arg-type]
        backlog=ACCEPTED_AT_ONCE,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    return Server(config)


def serve(registry: Registry, settings: Settings, listener: socket.socket) -> None:
    """Answer requests until SIGTERM or Ctrl-C, and then finish those under way."""
    server = create_server(registry, settings)
    # Having drained, uvicorn raises the signal again. Handling it lets the caller close models.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
