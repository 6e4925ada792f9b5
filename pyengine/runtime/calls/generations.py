"""From a prompt and its options to a request, on the caller's thread so errors come at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from pyengine.runtime.calls.inputs import Inputs, TextOrTokens
from pyengine.runtime.engine import engine
from pyengine.runtime.generation import Generation
from pyengine.runtime.loading.memory import make_room_for_grammars
from pyengine.runtime.scheduler import Scheduler
from pyengine.runtime.speculation import Drafter, NgramDrafter, Speculator
from pyengine.runtime.transcript import Transcript
from pyengine.runtime.trimming import trimmed
from pyengine.sampling import Grammars, Options, Sampler, resolve_options
from pyengine.text import ChatTemplate, Conversation, Messages, Prompt

if TYPE_CHECKING:
    from pyengine.runtime.draft_model import DraftModel
    from pyengine.text.tools import ToolUse


class Generations:
    """Makes the generations of one model. Any number of threads may use it."""

    def __init__(
        self,
        inputs: Inputs,
        template: ChatTemplate,
        scheduler: Scheduler,
        draft: DraftModel | None,
        recommended: Options,
        suppressed: Iterable[int],
    ) -> None:
        self._inputs = inputs
        self._info = inputs.info
        self._tokenizer = inputs.tokenizer
        self._template = template
        self._scheduler = scheduler
        self._draft = draft
        self._recommended = recommended
        self._bans = dict.fromkeys(suppressed, -math.inf)
        self._grammars = Grammars(self._tokenizer, self._info.vocabulary_size)
        self._room_for_grammars = scheduler.pool.limit == math.inf

    def chats(self, options: Options) -> Callable[[Messages], Generation]:
        """What makes a generation for each conversation, with these options."""
        return partial(self._chat, options=self._options(options, chat=True))

    def completions(self, options: Options) -> Callable[[TextOrTokens], Generation]:
        """What makes a generation for each prompt, with these options."""
        return partial(self._completion, options=self._options(options, chat=False))

    def _options(self, given: Mapping[str, object], *, chat: bool) -> Options:
        options = resolve_options(given, self._recommended, chat=chat)
        options["logit_bias"] = {**options["logit_bias"], **self._bans}
        return options

    def render(self, messages: Messages, given: Options, add_generation_prompt: bool) -> list[int]:
        options = self._options(given, chat=True)
        if options["overflow"] == "trim":
            raise ValueError("render gives the whole conversation: overflow='trim' is for chat")
        render = _renderer(self._tool_use(options), options)
        return render(messages, add_generation_prompt=add_generation_prompt).tokens

    def _chat(self, messages: Messages, options: Options) -> Generation:
        called_at = perf_counter()
        tools = self._tool_use(options)
        render = _renderer(tools, options)
        conversation = Conversation.of(messages)
        contents = [message["content"] for message in conversation]
        advice = ""
        dropped = 0
        if options["overflow"] == "trim":
            self._inputs.refuse_far_too_long(contents[-1:])
            prompt, dropped = trimmed(
                conversation,
                render,
                self._tokenizer,
                self._info.context_length,
                options["max_tokens"],
            )
        else:
            self._inputs.refuse_far_too_long(contents)
            prompt = render(conversation)
            if any(message["role"] == "assistant" for message in conversation):
                advice = ", or let overflow='trim' drop old turns"
        generation = self._generation(prompt.tokens, options, (prompt, tools), advice)
        generation.boundaries = prompt.boundaries
        generation.dropped_messages = dropped
        generation.called_at = called_at
        return generation

    def _completion(self, prompt: TextOrTokens, options: Options) -> Generation:
        called_at = perf_counter()
        tokens = self._inputs.prompt_tokens(prompt)
        if not tokens:
            if self._tokenizer.bos is None:
                raise ValueError("The prompt is empty, and this model has no BOS to start from.")
            tokens = [self._tokenizer.bos]
        generation = self._generation(tokens, options, None)
        generation.called_at = called_at
        return generation

    def _tool_use(self, options: Options) -> ToolUse:
        from pyengine.text.tools import ToolUse

        choice, parallel = options["tool_choice"], options["parallel_tool_calls"]
        return ToolUse(self._template, options["tools"], choice, parallel)

    def _generation(
        self,
        tokens: list[int],
        options: Options,
        chat: tuple[Prompt, ToolUse] | None,
        advice: str = "",
    ) -> Generation:
        self._inputs.check(tokens, advice=advice)
        room = self._info.context_length - len(tokens)
        if room == 0 and options["max_tokens"] != 0:
            raise self._inputs.overflow(
                f"The input's {len(tokens)} tokens leave none for a reply", advice
            )
        tools, reasoning = (chat[1], chat[0].reasoning) if chat else (None, None)
        if not self._room_for_grammars and (options["schema"] is not None or options["tools"]):
            engine.call(self._make_room_for_grammars)
        constraint = self._grammars.constraint(options["schema"], tools, reasoning)
        sampler = Sampler(options, tokens, self._info.vocabulary_size)
        speculator = self._speculator(tokens, sampler, options) if options["speculate"] else None
        transcript = Transcript(self._tokenizer, options, chat)
        generation = Generation(tokens, options, room, sampler, transcript, constraint, speculator)
        generation.cache_scope = options["cache_scope"]
        return generation

    def _make_room_for_grammars(self) -> None:
        if not self._room_for_grammars:
            scheduler = self._scheduler
            make_room_for_grammars(
                scheduler.pool, scheduler.runner.layout, self._info.vocabulary_size
            )
            self._room_for_grammars = True

    def _speculator(self, prompt: list[int], sampler: Sampler, options: Options) -> Speculator:
        drafters: list[Drafter] = [NgramDrafter(prompt)]
        if self._draft:
            from pyengine.runtime.draft_model import ModelDrafter

            drafters.append(ModelDrafter(self._draft, sampler, len(prompt), options["cache"]))
        replays = self._scheduler.runner.layout.recurrent_bytes > 0
        return Speculator(drafters, self._scheduler.costs, replays=replays)


def _renderer(tools: ToolUse, options: Options) -> Callable[..., Prompt]:
    return partial(
        tools.render,
        template_args=options["template_args"],
        continue_final_message=options["continue_final_message"],
    )
