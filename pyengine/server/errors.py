"""Errors, in OpenAI's shape or Ollama's."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

import pyengine

log = logging.getLogger(__name__)

Json = dict[str, Any]

_UNION_MEMBER = re.compile(
    r"str|dict|.*\[.*"
)  # pydantic puts the names of types in an error's path


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def details(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "message": self.message,
            "type": "rate_limit_error" if self.status == 429 else kind,
            "param": self.param,
            "code": self.code,
        }

    def response(self, path: str) -> JSONResponse:
        error = self.message if is_ollamas(path) else self.details()
        return JSONResponse({"error": error}, self.status, self.headers)


def is_ollamas(path: str) -> bool:
    return path.startswith("/api/")


def as_api_error(error: Exception) -> ApiError:
    """Tell the client's faults, which it is told of, from ours, which are logged too."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers or {})
        case ValidationError():
            return _invalid_body(error)
        case pyengine.ContextOverflowError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case pyengine.InvalidReplyError():
            return ApiError(422, str(error), code="invalid_reply")
        case ValueError() | TypeError() | pyengine.UnsupportedModelError():
            return ApiError(400, str(error))
        case MemoryError():
            return ApiError(503, f"out of memory: {error}", headers={"Retry-After": "5"})
    log.error("a request failed: %s", error, exc_info=error)
    return ApiError(500, "the model failed; the server's log says why")


def _invalid_body(error: ValidationError) -> ApiError:
    # A union fails once for each of its members; the one that got furthest was meant.
    problem = max(error.errors(include_url=False), key=lambda problem: _progress(problem["loc"]))
    path = [str(part) for part in problem["loc"]]
    path[1:] = [part for part in path[1:] if not _UNION_MEMBER.fullmatch(part)]
    message = problem["msg"]
    if problem["type"] == "literal_error":
        message += f", not {problem['input']!r:.60}"
    return ApiError(400, f"{'.'.join(path) or 'body'}: {message}", path[0] if path else None)


def _progress(path: tuple[int | str, ...]) -> tuple[int, list[int]]:
    return len(path), [part for part in path if isinstance(part, int)]
