"""The chat page, under a policy that lets only its own script and style run."""

import base64
import hashlib
import re
from importlib.resources import files

from starlette.responses import HTMLResponse


def chat_page() -> HTMLResponse:
    html = files("pyengine.server").joinpath("page.html").read_text("utf-8")
    policy = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return HTMLResponse(html, headers={"Content-Security-Policy": "; ".join(policy)})
