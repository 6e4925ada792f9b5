"""Ollama's lists and descriptions of models. None of them loads a model, or changes the list."""

import hashlib
import time
from datetime import UTC, datetime

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import pyengine
from pyengine.server.bodies import Body
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange
from pyengine.server.registry import tagged
from pyengine.server.served import Served
from pyengine.server.service import Service

# Clients decide by this which fields to send, so it is the release of Ollama whose API we follow.
API_VERSION = "0.13.0"
_FOR_EVER_SECONDS = 100 * 365 * 86400
_NOT_OFFERED = ("pull", "push", "create", "copy", "delete", "blobs/{digest}")


class ShowBody(Body):
    name: str = ""  # the older spelling of `model`
    verbose: bool = False
    system: str = ""


def routes(service: Service) -> list[Route]:
    models = service.registry.models

    async def version(request: Request) -> Response:
        return JSONResponse({"version": API_VERSION, "pyengine": pyengine.__version__})

    async def tags(request: Request) -> Response:
        since = {"modified_at": _date(service.started)}
        return JSONResponse({"models": [_entry(served) | since for served in models]})

    async def running(request: Request) -> Response:
        return JSONResponse({"models": [_running(served) for served in models if served.model]})

    async def not_offered(request: Request) -> Response:
        raise ApiError(
            501,
            f"{request.url.path} is not offered: this server has only the models that it was "
            "started with, as in `pyengine serve -m NAME=MODEL`",
        )

    changes = ["POST", "DELETE", "HEAD"]
    return [
        Route("/api/version", version),
        Route("/api/tags", tags),
        Route("/api/ps", running),
        *(Route(f"/api/{path}", not_offered, methods=changes) for path in _NOT_OFFERED),
    ]


async def show(exchange: Exchange, body: ShowBody) -> None:
    served = exchange.service.registry.find(body.model or body.name)
    info = served.info
    facts = {
        "general.architecture": info.architecture,
        "general.basename": served.name,
        "general.parameter_count": info.parameters,
        f"{info.architecture}.block_count": info.layers,
        f"{info.architecture}.context_length": info.context_length,
        f"{info.architecture}.embedding_length": info.width,
        f"{info.architecture}.vocab_size": info.vocabulary_size,
    }
    description = {
        **dict.fromkeys(["modelfile", "parameters", "template"], ""),
        "details": _details(info),
        "model_info": facts,
        "capabilities": served.capabilities,
        "modified_at": _date(exchange.service.started),
    }
    await exchange.send_json(description)


def _entry(served: Served) -> Json:
    info = served.info
    # Clients tell models apart by the digest. That of the file would take minutes on a small board.
    identity = repr((served.name, info.name, info.parameters, info.tensor_types))
    return {
        "name": tagged(served.name),
        "model": tagged(served.name),
        "size": info.memory.weights,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(info),
        "capabilities": served.capabilities,
    }


def _running(served: Served) -> Json:
    return _entry(served) | {
        "size": served.info.memory.total,
        "size_vram": 0,
        "context_length": served.info.context_length,
        "expires_at": _date(time.time() + min(served.seconds_left, _FOR_EVER_SECONDS)),
    }


def _details(info: pyengine.ModelInfo) -> Json:
    count = info.parameters
    # Norms and biases are F32 in every file, and may outnumber the matrices.
    types = [name for name in info.tensor_types if name != "F32"]
    return {
        "parent_model": "",
        "format": info.container.lower().partition(" ")[0],
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": types[0] if types else "F32",
    }


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
