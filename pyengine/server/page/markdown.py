"""POST /markdown: a model's text as HTML that can neither run nor load anything."""

import asyncio
import re
from functools import cache
from typing import TYPE_CHECKING

from pydantic import Field

from pyengine.server.bodies import Body
from pyengine.server.exchange import Exchange

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

MAX_CHARACTERS = 100_000  # the page shows a longer text as it is
_SAFE_LINK = re.compile("https?://|mailto:", re.IGNORECASE)


class MarkdownBody(Body):
    markdown: str = Field(max_length=MAX_CHARACTERS)


async def answer(exchange: Exchange, body: MarkdownBody) -> None:
    exchange.held.enter_context(exchange.service.places(1))
    await exchange.send_json({"html": await asyncio.to_thread(render, body.markdown)})


def render(text: str) -> str:
    parser = _parser()
    tokens = parser.parse(text)
    for block in tokens:
        # The page's policy allows no style attribute, which is how a table's cells are aligned.
        if style := block.attrs.pop("style", None):
            block.attrSet("class", str(style).removeprefix("text-align:"))
        for token in block.children or ():
            if token.type == "link_open":
                token.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
                token.attrSet("title", token.attrs["href"])  # its words may name another site
    return str(parser.renderer.render(tokens, parser.options, {}))


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    class SafeLinks(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            return bool(_SAFE_LINK.match(url))

    options = {"html": False, "breaks": True}
    return SafeLinks("commonmark", options).enable(["table", "strikethrough"]).disable("image")
