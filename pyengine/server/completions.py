"""POST /v1/completions"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate

import pyengine
from pyengine.server import choices
from pyengine.server.bodies import Prompts, each_prompt
from pyengine.server.errors import Json
from pyengine.server.exchange import Exchange

DEFAULT_MAX_TOKENS = 16  # as OpenAI's is: a base model would otherwise fill its context

Prompt = str | list[int]


class CompletionBody(choices.ChoicesBody):
    prompt: Prompts
    echo: bool = False
    add_special_tokens: bool = True


async def answer(exchange: Exchange, body: CompletionBody) -> None:
    options = body.options({"max_tokens": DEFAULT_MAX_TOKENS} | exchange.service.text_defaults)
    alternatives = options.get("logprobs") if body.echo else None
    if alternatives is not None and options["max_tokens"] == 1 and options.get("schema") is None:
        # lm-eval drops the last logprob as the generated token's, so an end token must have one.
        options["ignore_eos"] = True
    prompts = each_prompt(body.prompt, "prompt")
    await exchange.take_model(body)
    form = _TextForm(exchange, body, prompts, alternatives)
    await choices.answer(exchange, body, form, prompts, options)


class _TextForm(choices.Form):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        exchange: Exchange,
        body: CompletionBody,
        prompts: list[Prompt],
        alternatives: int | None,
    ) -> None:
        """`alternatives` is how many to list for each token of a prompt that is to be scored."""
        self.begin = self._begin
        self._exchange = exchange
        self._model = exchange.model
        self._body = body
        self._prompts = prompts
        self._alternatives = alternatives

    async def whole(self, index: int, reply: pyengine.Reply) -> Json:
        echo, echoed_logprobs = await self._echo(index)
        logprobs = _logprobs(reply.logprobs, len(echo))
        if echoed_logprobs and logprobs:
            logprobs = {name: echoed_logprobs[name] + logprobs[name] for name in logprobs}
        text = echo + reply.text
        return {"text": text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    async def pieces(self, index: int, stream: pyengine.Stream) -> AsyncIterator[Json]:
        echo, echoed_logprobs = await self._echo(index)
        yield {"text": echo, "logprobs": echoed_logprobs}
        offset = len(echo)
        async for delta in self._exchange.deltas(stream):
            yield {"text": delta.text, "logprobs": _logprobs(delta.logprobs or None, offset)}
            offset += sum(len(logprob.text) for logprob in delta.logprobs)
        yield {"text": "", "finish_reason": (await stream).finish_reason}

    def _begin(self, prompt: Prompt, **options: object) -> pyengine.Stream:
        source = prompt if self._body.add_special_tokens else self._tokens(prompt)
        return self._model.generate_stream(source, **options)  # type: ignore[arg-type]

    def _tokens(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._model.tokenize(prompt, add_special=self._body.add_special_tokens)
        return prompt

    async def _echo(self, index: int) -> tuple[str, Json | None]:
        """The text that goes before a choice's reply, and its logprobs."""
        if not self._body.echo:
            return "", None
        prompt = self._prompts[index // self._body.n]
        text = prompt if isinstance(prompt, str) else self._model.detokenize(prompt)
        if self._alternatives is None:
            return text, None
        tokens = await asyncio.to_thread(self._tokens, prompt)
        if not tokens:
            return text, None
        entries: Sequence[pyengine.Logprob] = ()
        if len(tokens) > 1:
            score = await self._model.score_job(tokens, alternatives=self._alternatives)
            entries = score.entries or ()
        # Nothing comes before the first token, so it has no probability.
        first = self._model.detokenize(tokens[:1])
        unscored = {"tokens": first, "token_logprobs": None, "top_logprobs": None, "text_offset": 0}
        scored = _columns(entries, len(first))
        return text, {name: [unscored[name], *scored[name]] for name in scored}


def _logprobs(logprobs: Sequence[pyengine.Logprob] | None, offset: int) -> Json | None:
    return None if logprobs is None else _columns(logprobs, offset)


def _columns(logprobs: Sequence[pyengine.Logprob], offset: int) -> Json:
    tokens = [logprob.text for logprob in logprobs]
    return {
        "tokens": tokens,
        "token_logprobs": [logprob.logprob for logprob in logprobs],
        "top_logprobs": list(map(_alternatives, logprobs)),
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }


def _alternatives(chosen: pyengine.Logprob) -> dict[str, float]:
    """The chosen token is always listed. Another that reads the same is listed by its id.

    That happens to parts of characters, which all read as U+FFFD, and to control tokens.
    """
    listed: dict[str, float] = {}
    for other in chosen.top:
        clashes = other.token != chosen.token and other.text in (chosen.text, *listed)
        listed[f"token_id:{other.token}" if clashes else other.text] = other.logprob
    return listed | {chosen.text: chosen.logprob}
