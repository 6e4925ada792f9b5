"""Turning a caller's arguments into requests, on the caller's thread so errors come at once."""

from __future__ import annotations

import math
import operator
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from pyengine.errors import ContextOverflowError
from pyengine.native.graph import Floats
from pyengine.runtime.engine import engine
from pyengine.runtime.feed import THE_INPUT, Feed, FeedRequest, named
from pyengine.runtime.generation import Generation
from pyengine.runtime.info import ModelInfo
from pyengine.runtime.memory import make_room_for_grammars
from pyengine.runtime.reply import Reply
from pyengine.runtime.request import wait_for
from pyengine.runtime.scheduler import Scheduler
from pyengine.runtime.speculation import Drafter, NgramDrafter, Speculator
from pyengine.runtime.stream import CLOSED, Stream
from pyengine.runtime.transcript import Transcript
from pyengine.runtime.trimming import trimmed
from pyengine.sampling import Grammars, Options, Sampler, resolve_options
from pyengine.text import ChatTemplate, Messages, Prompt, Tokenizer
from pyengine.text.messages import checked_messages

if TYPE_CHECKING:
    from pyengine.runtime.draft_model import DraftModel
    from pyengine.text.tools import ToolUse

T = TypeVar("T")
TextOrTokens: TypeAlias = str | Iterable[int]

_COUNTED_EXACTLY = 50_000  # tokens beyond twice the context, which take a moment to count
_SLICE = 16_384  # characters


class Calls:
    """What the calls on one loaded model share. Any number of threads may use it."""

    def __init__(
        self,
        info: ModelInfo,
        scheduler: Scheduler,
        draft: DraftModel | None,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        recommended: Options,
        suppressed: Iterable[int],
    ) -> None:
        self.info = info
        self.scheduler = scheduler
        self.tokenizer = tokenizer
        self.template = template
        self._draft = draft
        self._recommended = recommended
        self._bans = dict.fromkeys(suppressed, -math.inf)
        self._grammars = Grammars(tokenizer, info.vocabulary_size)
        self._room_for_grammars = scheduler.pool.limit == math.inf
        self._closed = threading.Event()

    def options(self, given: Mapping[str, object], *, chat: bool) -> Options:
        options = resolve_options(given, self._recommended, chat=chat)
        options["logit_bias"] = {**options["logit_bias"], **self._bans}
        return options

    def render(self, messages: Messages, given: Options, add_generation_prompt: bool) -> list[int]:
        options = self.options(given, chat=True)
        if options["overflow"] == "trim":
            raise ValueError("render gives the whole conversation: overflow='trim' is for chat")
        render = partial(self._tool_use(options).render, template_args=options["template_args"])
        return render(messages, add_generation_prompt=add_generation_prompt).tokens

    def chat(self, messages: Messages, options: Options) -> Generation:
        called_at, tools = perf_counter(), self._tool_use(options)
        render = partial(tools.render, template_args=options["template_args"])
        checked = checked_messages(messages)
        contents, advice = [message["content"] for message in checked], ""
        if options["overflow"] == "trim":
            self.refuse_hopeless(contents[-1:])
            context_length, most = self.info.context_length, options["max_tokens"]
            prompt, dropped = trimmed(messages, render, self.tokenizer, context_length, most)
        else:
            self.refuse_hopeless(contents)
            prompt, dropped = render(messages), 0
            if any(message["role"] == "assistant" for message in checked):
                advice = ", or let overflow='trim' drop old turns"
        generation = self._generation(prompt.tokens, options, (prompt, tools), advice)
        generation.boundaries, generation.dropped_messages = prompt.boundaries, dropped
        generation.called_at = called_at
        return generation

    def completion(self, prompt: TextOrTokens, options: Options) -> Generation:
        called_at = perf_counter()
        tokens = self._tokens(prompt)
        if not tokens:
            if self.tokenizer.bos is None:
                raise ValueError("The prompt is empty, and this model has no BOS to start from.")
            tokens = [self.tokenizer.bos]
        generation = self._generation(tokens, options, None)
        generation.called_at = called_at
        return generation

    def stream(self, generation: Generation) -> Stream:
        stream = Stream(generation, self._closed)
        self.scheduler.submit([generation])
        return stream

    def replies(self, generations: Sequence[Generation]) -> list[Reply]:
        self.scheduler.submit(generations)
        wait_for(generations)
        return [generation.reply() for generation in generations]

    def run(self, feeds: Sequence[Feed]) -> None:
        """Compute the feeds together, and wait for them all."""
        for feed in feeds:
            self._check(feed.tokens, subject=feed.subject)
        requests = [FeedRequest(feed) for feed in feeds]
        self.scheduler.submit(requests)
        wait_for(requests)

    def logits(self, source: TextOrTokens) -> Floats:
        tokens = self._tokens(source)
        self._check(tokens)
        logits = np.empty((len(tokens), self.info.vocabulary_size), np.float32)

        def receive(position: int, rows: Floats) -> None:
            logits[position : position + len(rows)] = rows

        self.run([Feed(tokens, len(tokens), receive, cache=False)])
        return logits

    def refuse_hopeless(self, parts: Iterable[object], subject: str = THE_INPUT) -> None:
        """Raise for an input whose texts are far too long, without tokenizing them all."""
        texts = [part for part in parts if isinstance(part, str)]
        most, count = 2 * self.info.context_length + _COUNTED_EXACTLY, 0
        for text in texts if sum(map(len, texts)) > most else ():
            for start in range(0, len(text), _SLICE):
                count += len(self.tokenizer.encode(text[start : start + _SLICE], add_special=False))
                if count > most:
                    raise self._overflow(f"{subject} has more than {most} tokens", "")

    def within_reach(self, texts: str | Iterable[T]) -> str | list[T]:
        """One text, or a list of several, none of which is hopelessly long."""
        if isinstance(texts, Mapping):
            raise TypeError("Expected a str or a list of texts, not a dict.")
        checked = texts if isinstance(texts, str) else list(texts)
        for subject, text in named(checked):
            self.refuse_hopeless([text], subject)
        return checked

    def close(self) -> None:
        self._closed.set()
        self.scheduler.runner.interrupt()
        engine.call(partial(self.scheduler.close, ValueError(CLOSED)))

    def _tool_use(self, options: Options) -> ToolUse:
        from pyengine.text.tools import ToolUse

        choice, parallel = options["tool_choice"], options["parallel_tool_calls"]
        return ToolUse(self.template, options["tools"], choice, parallel)

    def _tokens(self, source: TextOrTokens) -> list[int]:
        if isinstance(source, str):
            self.refuse_hopeless([source])
            return self.tokenizer.encode(source)
        try:
            if not isinstance(source, bytes | bytearray):
                return list(map(operator.index, source))
        except TypeError:
            pass
        raise TypeError(
            f"Expected a str or token ids, not {source!r:.60}. "
            "Messages go to chat, and a list of prompts to generate_batch."
        )

    def _check(self, tokens: Sequence[int], advice: str = "", subject: str = THE_INPUT) -> None:
        if len(tokens) > self.info.context_length:
            raise self._overflow(f"{subject} has {len(tokens)} tokens", advice)
        size = self.info.vocabulary_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise ValueError(f"token id {token} is outside the vocabulary (0 to {size - 1})")

    def _generation(
        self,
        tokens: list[int],
        options: Options,
        chat: tuple[Prompt, ToolUse] | None,
        advice: str = "",
    ) -> Generation:
        self._check(tokens, advice)
        room = self.info.context_length - len(tokens)
        if room == 0 and options["max_tokens"] != 0:
            raise self._overflow(f"The input's {len(tokens)} tokens leave none for a reply", advice)
        tools, reasoning = (chat[1], chat[0].reasoning) if chat else (None, None)
        if not self._room_for_grammars and (options["schema"] is not None or options["tools"]):
            engine.call(self._make_room_for_grammars)
        constraint = self._grammars.constraint(options["schema"], tools, reasoning)
        sampler = Sampler(options, tokens, self.info.vocabulary_size)
        speculator = self._speculator(tokens, sampler, options) if options["speculate"] else None
        transcript = Transcript(self.tokenizer, options, chat)
        return Generation(tokens, options, room, sampler, transcript, constraint, speculator)

    def _make_room_for_grammars(self) -> None:
        if not self._room_for_grammars:
            scheduler = self.scheduler
            make_room_for_grammars(
                scheduler.pool, scheduler.runner.layout, self.info.vocabulary_size
            )
            self._room_for_grammars = True

    def _speculator(self, prompt: list[int], sampler: Sampler, options: Options) -> Speculator:
        drafters: list[Drafter] = [NgramDrafter(prompt)]
        if self._draft:
            from pyengine.runtime.draft_model import ModelDrafter

            drafters.append(ModelDrafter(self._draft, sampler, len(prompt), options["cache"]))
        replays = self.scheduler.runner.layout.recurrent_bytes > 0
        return Speculator(drafters, self.scheduler.costs, replays=replays)

    def _overflow(self, problem: str, advice: str) -> ContextOverflowError:
        if self.info.context_length < self.info.max_context_length:
            advice += f", or load with a context_length of up to {self.info.max_context_length}"
        return ContextOverflowError(
            f"{problem}; the context holds {self.info.context_length}. Shorten it{advice}."
        )
