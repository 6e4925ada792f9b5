"""POST /api/embed, and the older /api/embeddings"""

from pydantic import Field

from pyengine.server.bodies import Many, check_length
from pyengine.server.encoding import SpooledList
from pyengine.server.exchange import Exchange
from pyengine.server.ollama.bodies import OllamaBody, Visit


class EmbedBody(OllamaBody):
    kind = "embedder"

    input: str | Many[str] = ""
    truncate: bool = True
    dimensions: int = Field(0, ge=0)


class OlderBody(OllamaBody):
    kind = "embedder"

    prompt: str = ""


async def embed(exchange: Exchange, body: EmbedBody) -> None:
    visit = Visit(exchange, body)
    if not body.input:
        await visit.load_or_unload()
        await exchange.send_json({"model": visit.name, "embeddings": []})
        return
    texts = [body.input] if isinstance(body.input, str) else body.input
    check_length(texts, "input")
    await visit.take_model()
    job = exchange.model.embed_job(
        texts, dimensions=body.dimensions or None, truncate=body.truncate
    )
    vectors = await job
    rows = exchange.held.enter_context(SpooledList())
    await rows.extend(vector.tolist() for vector in vectors)
    head = {"model": visit.name, **visit.durations(), "prompt_eval_count": job.prompt_tokens}
    await exchange.send_list(head, "embeddings", rows)


async def embed_one(exchange: Exchange, body: OlderBody) -> None:
    visit = Visit(exchange, body)
    if not body.prompt:
        await visit.load_or_unload()
        await exchange.send_json({"embedding": []})
        return
    await visit.take_model()
    vector = await exchange.model.embed_job(body.prompt, truncate=True)
    await exchange.send_json({"embedding": vector.tolist()})
