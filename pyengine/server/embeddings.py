"""POST /v1/embeddings"""

import asyncio
import base64
from typing import Any, Literal

import pyengine
from pyengine.server.bodies import Body, Prompts, each_prompt
from pyengine.server.errors import ApiError
from pyengine.server.exchange import Exchange

MAX_INPUTS = 2048
_BATCH = 16  # a client that leaves is noticed between batches


class EmbeddingBody(Body):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    pooling: Literal["mean", "last"] | None = None


async def answer(exchange: Exchange, body: EmbeddingBody) -> None:
    service, inputs = exchange.service, each_prompt(body.input, "input")
    if len(inputs) > MAX_INPUTS:
        raise ApiError(400, f"there are {len(inputs)} inputs; the limit is {MAX_INPUTS}", "input")
    for index, text in enumerate(inputs):
        if not text:
            raise ApiError(400, f"input.{index} is empty, so there is nothing to embed", "input")
    if body.dimensions not in (None, width := service.model.info.width):
        raise ApiError(400, f"this model's embeddings have {width} dimensions", "dimensions")
    exchange.held.enter_context(service.places(1))
    vectors, tokens = [], 0
    for start in range(0, len(inputs), _BATCH):
        async with service.embedding_turns:
            more, count = await asyncio.to_thread(_embed, service.model, inputs, start, body)
        vectors += more
        tokens += count
    await exchange.send_json(
        {
            "object": "list",
            "model": service.name,
            "data": [
                {"object": "embedding", "index": index, "embedding": vector}
                for index, vector in enumerate(vectors)
            ],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
    )


def _embed(
    model: pyengine.Model, inputs: list[Any], start: int, body: EmbeddingBody
) -> tuple[list[object], int]:
    """One batch's vectors as they are sent, and how many tokens they stand for."""
    batch, context = inputs[start : start + _BATCH], model.info.context_length
    ids = [model.tokenize(x, parse_special=False) if isinstance(x, str) else x for x in batch]
    for index, length in enumerate(map(len, ids), start):
        if length > context:
            raise pyengine.ContextOverflowError(
                f"input.{index} has {length} tokens; the context holds {context}. Shorten it."
            )
    rows, tokens = model.embed(ids, pooling=body.pooling), sum(map(len, ids))
    if body.encoding_format == "base64":
        return [base64.b64encode(row.tobytes()).decode() for row in rows], tokens
    return rows.tolist(), tokens
