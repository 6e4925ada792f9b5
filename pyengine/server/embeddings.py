"""POST /v1/embeddings"""

import base64
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from pydantic import Field

from pyengine.server.bodies import Prompts, SearchBody, check_length, each_prompt
from pyengine.server.encoding import SpooledList
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange

_NO_TOKEN_IDS = (
    "input holds token ids, which stand for other words here if they were made for OpenAI's "
    "models. Send text: in LangChain, OpenAIEmbeddings(check_embedding_ctx_length=False). "
    "If the ids are this model's, start the server with --embed-token-ids"
)


class EmbeddingBody(SearchBody):
    kind = "embedder"

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    pooling: Literal["mean", "last", "cls"] | None = None
    prompt_name: str | None = None
    add_special_tokens: Literal[True] = True


async def answer(exchange: Exchange, body: EmbeddingBody) -> None:
    inputs = each_prompt(body.input, "input")
    check_length(inputs, "input")
    if not isinstance(inputs[0], str) and not exchange.service.settings.embed_token_ids:
        raise ApiError(400, _NO_TOKEN_IDS, "input")
    for index, text in enumerate(inputs):
        if not text:
            raise ApiError(400, f"input.{index} is empty, so there is nothing to embed", "input")
    await exchange.take_model(body)
    job = exchange.model.embed_job(
        inputs,
        pooling=body.pooling,
        dimensions=body.dimensions,
        prompt_name=body.prompt_name,
        truncate=body.cuts_texts,
    )
    vectors = await job
    data = exchange.held.enter_context(SpooledList())
    await data.extend(_items(vectors, body.encoding_format))
    usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
    head = {"object": "list", "model": exchange.served.name, "usage": usage}
    await exchange.send_list(head, "data", data)


def _items(vectors: Iterable[Any], encoding: str) -> Iterator[Json]:
    for index, vector in enumerate(vectors):
        if encoding == "base64":
            embedding = base64.b64encode(vector.tobytes()).decode()
        else:
            embedding = vector.tolist()
        yield {"object": "embedding", "index": index, "embedding": embedding}
