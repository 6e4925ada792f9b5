"""POST /v1/completions"""

from collections.abc import AsyncIterator, Sequence
from itertools import accumulate
from typing import Literal

import pyengine
from pyengine.server import choices
from pyengine.server.bodies import Prompts, each_prompt
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange

DEFAULT_MAX_TOKENS = 16  # as OpenAI's is: a base model would otherwise fill its context


class CompletionBody(choices.ChoicesBody):
    prompt: Prompts
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


async def answer(exchange: Exchange, body: CompletionBody) -> None:
    model = exchange.service.model
    options = body.options({"max_tokens": DEFAULT_MAX_TOKENS} | exchange.service.text_defaults)
    if body.echo and "logprobs" in options:
        raise ApiError(400, "echo is not supported together with logprobs", "echo")
    prompts = each_prompt(body.prompt, "prompt")
    streams = await exchange.start(model.generate_stream, prompts, options, body.n)

    def echo(index: int) -> str:
        prompt = prompts[index // body.n] if body.echo else ""
        return prompt if isinstance(prompt, str) else model.detokenize(prompt)

    def choice(index: int, reply: pyengine.Reply) -> Json:
        return {"text": echo(index) + reply.text, "logprobs": _logprobs(reply.logprobs, 0)}

    async def pieces(index: int, stream: pyengine.Stream) -> AsyncIterator[Json]:
        yield {"text": echo(index)}
        offset = 0
        async for delta in exchange.deltas(stream):
            yield {"text": delta.text, "logprobs": _logprobs(delta.logprobs or None, offset)}
            offset += sum(len(logprob.text) for logprob in delta.logprobs)
        yield {"text": "", "finish_reason": (await stream).finish_reason}

    head = choices.envelope(exchange, "cmpl-", "text_completion")
    if body.stream:
        await choices.send_streamed(exchange, body, head, streams, pieces)
    else:
        await choices.send_whole(exchange, body, head, streams, choice)


def _logprobs(logprobs: Sequence[pyengine.Logprob] | None, offset: int) -> Json | None:
    if logprobs is None:
        return None
    tokens = [logprob.text for logprob in logprobs]
    return {
        "tokens": tokens,
        "token_logprobs": [logprob.logprob for logprob in logprobs],
        # The chosen token is always listed. Parts of characters all read as U+FFFD: of those,
        # the chosen one is kept, or else the likeliest.
        "top_logprobs": [
            {other.text: other.logprob for other in [*reversed(logprob.top), logprob]}
            for logprob in logprobs
        ],
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }
