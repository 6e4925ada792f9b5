"""Who may talk to the server: the checks of Host, Origin and the API key."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pyengine.server.errors import ApiError
from pyengine.server.settings import Settings

OPEN_PATHS = {"/", "/health"}


class Guard:
    """ASGI middleware that refuses a request before any of its body is read."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._names = {"localhost", *map(str.lower, [settings.host, *settings.allowed_hosts])}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] != "lifespan" else None
        await (refusal.response(scope["path"]) if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        origin = headers.get("origin")
        if not self._is_our_host(host):
            return ApiError(403, f"the Host {host!r} is not allowed; see --allow-host")
        origins = {None, f"http://{host}", f"https://{host}", *self._settings.allowed_origins}
        if origin not in origins:
            return ApiError(403, f"the Origin {origin!r} is not allowed; see --allow-origin")
        if scope["path"] not in OPEN_PATHS and not self._has_key(headers):
            return ApiError(
                401,
                "the API key is missing or wrong; send 'Authorization: Bearer KEY'",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        return None

    def _is_our_host(self, host: str) -> bool:
        """A web page can point its own name at this machine, but cannot do so with an address."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _has_key(self, headers: Headers) -> bool:
        if self._settings.api_key is None:
            return True
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # Digests are all of one length, so the time taken hides the key's length too.
        ours = hashlib.sha256(self._settings.api_key.encode()).digest()
        theirs = hashlib.sha256(given.encode("latin-1")).digest()
        return hmac.compare_digest(ours, theirs) and scheme.lower() == "bearer"
