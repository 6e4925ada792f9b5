"""POST /v1/rerank, in the form that Cohere began, and that llama.cpp and vLLM follow."""

import asyncio
import math

from pydantic import Field

import pyengine
from pyengine.server.bodies import Many, SearchBody, Shape, check_length
from pyengine.server.choices import new_id
from pyengine.server.errors import Json
from pyengine.server.exchange import Exchange


class Document(Shape):
    text: str


class RerankBody(SearchBody):
    kind = "reranker"

    query: str
    documents: Many[str | Document]
    top_n: int = Field(0, ge=0)  # 0 is all
    return_documents: bool = False
    instruction: str | None = None
    raw_scores: bool = False
    max_tokens_per_doc: int | None = Field(None, ge=1)


class CohereBody(RerankBody):
    """On the path that only Cohere's clients use, its default holds."""

    truncate: bool = True


async def answer(exchange: Exchange, body: RerankBody) -> None:
    check_length(body.documents, "documents")
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    await exchange.take_model(body)
    most = body.max_tokens_per_doc
    read = await asyncio.to_thread(_shortened, exchange.model, texts, most) if most else texts
    job = exchange.model.rerank_job(
        body.query, read, instruction=body.instruction, truncate=body.cuts_texts or bool(most)
    )
    logits = (await job).tolist()

    def result(index: int) -> Json:
        score = logits[index] if body.raw_scores else _sigmoid(logits[index])
        document = {"document": {"text": texts[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": score} | document

    best_first = sorted(range(len(texts)), key=lambda index: -logits[index])
    ranking = {
        "id": new_id("rerank-"),
        "object": "list",
        "model": exchange.served.name,
        "usage": {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens},
        "results": list(map(result, best_first[: body.top_n or None])),
    }
    await exchange.send_json(ranking)


def _shortened(model: pyengine.Model, texts: list[str], most: int) -> list[str]:
    def shorten(text: str) -> str:
        tokens = model.tokenize(text, add_special=False, parse_special=False)
        return text if len(tokens) <= most else model.detokenize(tokens[:most])

    # A pair is cut to the context anyway.
    return texts if most >= model.info.context_length else list(map(shorten, texts))


def _sigmoid(logit: float) -> float:
    """In a form that cannot overflow."""
    return math.exp(min(logit, 0)) / (1 + math.exp(-abs(logit)))
