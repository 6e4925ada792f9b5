"""The page as one document, under a policy that lets only its own script and style run."""

import base64
import hashlib
from importlib.resources import files

from starlette.responses import HTMLResponse

_POLICY = [
    "default-src 'none'",
    "connect-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
]


def chat_page() -> HTMLResponse:
    folder = files("pyengine.server.page")
    html = folder.joinpath("index.html").read_text("utf-8")
    policy = list(_POLICY)
    for tag, name in [("style", "style.css"), ("script", "script.js")]:
        source = folder.joinpath(name).read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    headers = {
        "Content-Security-Policy": "; ".join(policy),
        "X-DNS-Prefetch-Control": "off",  # or a link's name could carry the chat's words away
    }
    return HTMLResponse(html, headers=headers)
