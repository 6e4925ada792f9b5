"""Where the server listens, whom it answers, and its limits."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyengine

_NAME_OR_IPV6 = re.compile(r"[\w.-]*|[\da-f]*:[\da-f]*:[\w:.%-]*", re.IGNORECASE)
_ORIGIN = re.compile(r"null|[a-z][a-z\d+.-]*://[^/*\s]*")

LIMITS = {
    "max_queue": "most replies under way or waiting",
    "max_body_bytes": "the largest request (default: 4 MiB, or 32 if a model reads pictures)",
    "max_reply_tokens": "most tokens in a reply, whatever a request asks for (default: no limit)",
    "client_timeout": "seconds in which a client must send its request, or read some of the answer",
    "drain_seconds": "how long replies may go on after SIGTERM",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_anyone_without_key: bool = False
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_queue: int = 64
    max_body_bytes: int | None = None
    max_reply_tokens: int | None = None
    client_timeout: int = 20  # seconds
    drain_seconds: int = 30
    embed_token_ids: bool = False
    defaults: Mapping[str, object] = field(default_factory=dict)  # for options that a request lacks

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValueError(f"the port must be from 0 to 65535, not {self.port}")
        for name in LIMITS:
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
        for host in (self.host, *self.allowed_hosts):
            if not _NAME_OR_IPV6.fullmatch(host):
                raise ValueError(
                    f"a host is one name or address, with no http:// or port: {host!r}"
                )
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise ValueError(
                    "an origin is one site with no path or final slash, "
                    f"such as http://localhost:3000, not {origin!r}"
                )
        if self.api_key is not None and not self.api_key.strip():
            raise ValueError("the API key is empty; give one, or leave the setting out")
        if self.api_key and self.allow_anyone_without_key:
            raise ValueError(
                "--allow-anyone-without-key does nothing with a key "
                "(--api-key or $PYENGINE_API_KEY); leave one out"
            )
        if not (_is_loopback(self.host) or self.api_key or self.allow_anyone_without_key):
            raise ValueError(
                f"listening on {self.host!r} would let other machines use the model; "
                "set --api-key, or pass --allow-anyone-without-key"
            )


def without_chat_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not pyengine.OPTIONS[name].chat_only}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
