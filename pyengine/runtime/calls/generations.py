"""From a prompt and its options to a request, on the caller's thread so errors come at once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, Any

from pyengine.errors import InvalidReplyError
from pyengine.runtime.calls import shutdown
from pyengine.runtime.calls.blocking import Work
from pyengine.runtime.calls.budget import LOGPROB_BYTES, ChargedRequest, matcher_bytes
from pyengine.runtime.calls.gateway import Gateway
from pyengine.runtime.calls.inputs import Inputs, Rendered, TextOrTokens, insets_of
from pyengine.runtime.generation import Generation
from pyengine.runtime.reply import Reply, merged
from pyengine.runtime.speculation import Drafter, NgramDrafter, Speculator
from pyengine.runtime.transcript import Transcript
from pyengine.runtime.trimming import trimmed
from pyengine.sampling import Grammars, Options, Sampler, resolve_options
from pyengine.text import ChatTemplate, Conversation, Messages, Prompt
from pyengine.text.picture_words import has_pictures

if TYPE_CHECKING:
    from pyengine.runtime.calls.pictures import Album, Sight
    from pyengine.text.tools import ToolUse


class ChargedGeneration(ChargedRequest, Generation):
    """Keeps the ledger up to date as it grows, and shows its text when it fails a check."""

    decode: Callable[[list[int]], str]

    def receive(self, *outputs: Any) -> None:
        super().receive(*outputs)
        self.recount()

    def end(self, error: BaseException | None = None) -> None:
        self.insets = ()  # they hold pictures, and the weights that encode them
        if isinstance(error, InvalidReplyError):  # of a tool call, which the transcript lacks
            error.text = self.decode(self._reply)
        super().end(error)

    def reply(self) -> Reply:
        try:
            return super().reply()
        except ValueError as error:  # InvalidReplyError, or that of the user's own validator
            vars(error)["text"] = merged(self.transcript.deltas).text
            raise

    def as_work(self) -> Work[Reply]:
        return [self], self.reply


class Generations:
    """Makes the generations of one model. Any number of threads may use it."""

    def __init__(
        self,
        inputs: Inputs,
        template: ChatTemplate,
        gateway: Gateway,
        recommended: Options,
        suppressed: Iterable[int],
        sight: Callable[[], Sight],
    ) -> None:
        self._sight = sight
        self._inputs = inputs
        self._info = inputs.info
        self._tokenizer = inputs.tokenizer
        self._template = template
        self._gateway = gateway
        self._budget = gateway.budget
        self._recommended = recommended
        self._bans = dict.fromkeys(suppressed, -math.inf)
        self._grammars = Grammars(self._tokenizer, self._info.vocabulary_size)

    def chat_factory(self, options: Options) -> Callable[[Messages], ChargedGeneration]:
        """What makes a generation for each conversation, with these options."""
        return partial(self._chat, options=self._prepared(options, chat=True))

    def completion_factory(self, options: Options) -> Callable[[TextOrTokens], ChargedGeneration]:
        """What makes a generation for each prompt, with these options."""
        return partial(self._completion, options=self._prepared(options, chat=False))

    def _prepared(self, given: Options, *, chat: bool) -> Options:
        options = self._options(given, chat=chat)
        if options["schema"] is not None or options["tools"]:
            self._budget.make_room_for_grammar()  # first, since it decides how much to trim
        return options

    def _options(self, given: Mapping[str, object], *, chat: bool) -> Options:
        options = resolve_options(given, self._recommended, chat=chat)
        options["logit_bias"] = {**options["logit_bias"], **self._bans}
        return options

    def render(self, messages: Messages, given: Options, add_generation_prompt: bool) -> list[int]:
        options = self._options(given, chat=True)
        if options["overflow"] == "trim":
            raise ValueError("render gives the whole conversation: overflow='trim' is for chat")
        album = self._album(messages, options)
        render = _renderer(self._tool_use(options), options, album)
        conversation = Conversation.of(album.messages if album else messages)
        tokens = render(conversation, add_generation_prompt=add_generation_prompt).tokens
        return Rendered(tokens, album.insets) if album else tokens

    def _chat(self, messages: Messages, options: Options) -> ChargedGeneration:
        called_at = perf_counter()
        tools = self._tool_use(options)
        album = self._album(messages, options)
        render = _renderer(tools, options, album)
        conversation = Conversation.of(album.messages if album else messages)
        contents = [message["content"] for message in conversation]
        advice = ""
        dropped = 0
        if options["overflow"] == "trim":
            self._inputs.refuse_far_too_long(contents[-1:])
            prompt, dropped = trimmed(
                conversation,
                render,
                self._tokenizer,
                self._budget.longest(),
                options["max_tokens"],
            )
        else:
            self._inputs.refuse_far_too_long(contents)
            prompt = render(conversation)
            if any(message["role"] == "assistant" for message in conversation):
                advice = ", or let overflow='trim' drop old turns"
        if album:
            advice += ", or give pictures the detail 'low'"
        held = album.nbytes if album else 0
        generation = self._generation(prompt.tokens, options, (prompt, tools), advice, held)
        generation.insets = album.insets if album else ()
        generation.boundaries = prompt.boundaries
        generation.dropped_messages = dropped
        generation.called_at = called_at
        return generation

    def _completion(self, prompt: TextOrTokens, options: Options) -> ChargedGeneration:
        called_at = perf_counter()
        tokens = self._inputs.prompt_tokens(prompt)
        if not tokens:
            if self._tokenizer.bos is None:
                raise ValueError("The prompt is empty, and this model has no BOS to start from.")
            tokens = [self._tokenizer.bos]
        generation = self._generation(tokens, options, None)
        generation.insets = insets_of(prompt)
        generation.called_at = called_at
        return generation

    def _album(self, messages: Messages, options: Options) -> Album | None:
        if not has_pictures(messages):
            return None
        sight = self._sight()

        from pyengine.runtime.calls.pictures import Album

        return Album(sight, messages, options)

    def _tool_use(self, options: Options) -> ToolUse:
        from pyengine.text.tools import ToolUse

        return ToolUse(
            self._template, options["tools"], options["tool_choice"], options["parallel_tool_calls"]
        )

    def _generation(
        self,
        tokens: list[int],
        options: Options,
        chat: tuple[Prompt, ToolUse] | None,
        advice: str = "",
        picture_bytes: int = 0,
    ) -> ChargedGeneration:
        self._inputs.check(tokens, advice=advice)
        if len(tokens) == self._info.context_length and options["max_tokens"] != 0:
            problem = f"The input's {len(tokens)} tokens leave none for a reply"
            raise self._inputs.overflow(problem, advice)
        prompt, tools = chat or (None, None)
        reasoning = prompt.reasoning if prompt else None
        with shutdown.awaited_at_exit():
            constraint = self._grammars.constraint(options["schema"], tools, reasoning)
        working_bytes = picture_bytes + (
            matcher_bytes(constraint.grammar.text) if constraint else 0
        )
        logprobs = options["logprobs"]
        reply_token_bytes = 0 if logprobs is None else LOGPROB_BYTES * (1 + logprobs)
        longest = self._budget.longest(len(tokens), working_bytes, reply_token_bytes)
        room = max(0, longest - len(tokens))
        if room == 0 and options["max_tokens"] != 0:
            raise MemoryError(
                f"No memory for the state of {len(tokens)} tokens and a reply: there is room for "
                f"{longest}. Use a shorter prompt or kv_type='Q8_0', or allow more memory{advice}."
            )
        sampler = Sampler(options, tokens, self._info.vocabulary_size)
        speculator = self._speculator(tokens, sampler, options) if options["speculate"] else None
        transcript = Transcript(self._tokenizer, options, chat)
        generation = ChargedGeneration(
            tokens, options, room, sampler, transcript, constraint, speculator
        )
        generation.decode = partial(
            self._tokenizer.decode, special=True, padded_to=self._info.vocabulary_size
        )
        generation.charge(self._budget.ledger, working_bytes, reply_token_bytes)
        return generation

    def _speculator(self, prompt: list[int], sampler: Sampler, options: Options) -> Speculator:
        drafters: list[Drafter] = [NgramDrafter(prompt)]
        if draft := self._gateway.draft:
            from pyengine.runtime.draft_model import ModelDrafter

            drafters.append(ModelDrafter(draft, sampler, len(prompt), options))
        scheduler = self._gateway.scheduler
        replays = scheduler.runner.layout.recurrent_bytes > 0
        return Speculator(drafters, scheduler.costs, replays=replays)


def _renderer(tools: ToolUse, options: Options, album: Album | None) -> Callable[..., Prompt]:
    render = partial(
        tools.render,
        template_args=options["template_args"],
        continue_final_message=options["continue_final_message"],
    )
    return partial(album.render, render) if album else render
