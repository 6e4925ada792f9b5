"""Rendering a conversation into the token ids that a model was trained on."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

from pyengine.errors import ContextOverflowError, Error, ModelFileError, UnsupportedModelError
from pyengine.text.messages import Conversation, Message, Messages, plain_data
from pyengine.text.prompt import Prompt, Reasoning
from pyengine.text.quoting import Quoting, Suspects
from pyengine.text.sizes import MAX_CHARACTERS, size_of
from pyengine.text.tokenizer import Tokenizer

_ADVICE = "pass a Jinja template as chat_template (--chat-template), or use generate (--raw)"
_RESERVED = ("messages", "tools", "add_generation_prompt")
_KNOWS_DEVELOPER = re.compile("['\"]developer['\"]")  # as a role, not as a word of its prose
_CUT = "4918270365501928374"  # follows the text to be continued, to show where the prompt ends
_FIRST_LABEL = 7305918264_00000000  # digits, which no escaping or change of case alters
_LABELS = re.compile(r"7305918264\d{8}")
_REASONING = (
    Reasoning("<think>", "</think>"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
)


class _Source:
    """A template's text, and what is worked out from it once."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.text = text
        self._tokenizer = tokenizer

    def chat(self, messages: Messages) -> list[dict[str, Any]]:
        renamed = {} if _KNOWS_DEVELOPER.search(self.text) else {"developer": "system"}
        return [
            {**message, "role": renamed.get(message["role"], message["role"])}
            for message in Conversation.of(messages)
        ]

    @cached_property
    def render(self) -> Callable[[Mapping[str, Any]], str]:
        from pyengine.text import sandbox

        return partial(sandbox.render, sandbox.compile_template(self.text))

    @cached_property
    def suspects(self) -> Suspects:
        return Suspects(self._tokenizer.controls.ids, self.text)

    @cached_property
    def reasoning(self) -> Reasoning | None:
        for markers in _REASONING:
            known = self._tokenizer.token_id(markers.closer) is not None
            if known or markers.closer in self.text or markers.opener in self.text:
                return markers
        return None


class ChatTemplate:
    """The model's chat template, or the Jinja `source` given in its place.

    It is compiled when first used, so a model with a broken template can still generate.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        if source is not None and not (isinstance(source, str) and ("{{" in source)):
            raise ValueError(f"chat_template must be a Jinja template's text, not {source!r:.60}")
        self._tokenizer = tokenizer
        texts = tokenizer.templates if source is None else {"default": source}
        self._sources = {name: _Source(text, tokenizer) for name, text in texts.items()}
        self._fault: type[Error | ValueError] = ModelFileError if source is None else ValueError
        spellings, roles = tokenizer.vocabulary.tokens, tokenizer.vocabulary.roles
        self._complete_shapes: set[object] = set()
        self._roles = {f"{role}_token": spellings[token] for role, token in roles.items()}
        self.source = texts.get("default")

    def render(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        stand_ins: Mapping[str, str] | None = None,
    ) -> Prompt:
        """The prompt for a conversation. Only the template itself can write control tokens.

        `stand_ins` lets pyengine add some: it maps unguessable words in the messages to the
        control tokens that they stand for.
        """
        source = self._source_for(tools)
        if reserved := [name for name in _RESERVED if name in (template_args or {})]:
            raise ValueError(f"template_args cannot set {reserved[0]!r}")
        tokenizer = self._tokenizer
        chat = source.chat(messages)
        started = ""
        if continue_final_message:
            started = _started_text(chat[-1])
            chat[-1] = {**chat[-1], "content": f"{started}{_CUT} "}
            add_generation_prompt = False
        variables = plain_data({"messages": chat, "tools": tools, **(template_args or {})})
        _check_size(variables)
        variables["add_generation_prompt"] = add_generation_prompt

        def write(variables: Mapping[str, Any]) -> str:
            text = self._run(source, variables)
            for word, spelling in (stand_ins or {}).items():
                text = text.replace(word, spelling)
            return _before_cut(text) if continue_final_message else text

        text, parts = self._split_safely(write, Quoting(source.suspects, variables), variables)
        self._check_none_dropped(source, variables, text)
        tokens = tokenizer.encode_parts(parts)
        ends = [count for count, token in enumerate(tokens, 1) if token in tokenizer.end_tokens]
        reasoning = source.reasoning and _reasoning_after(text, started, source.reasoning)
        return Prompt(tokens, text, ends, reasoning, started)

    def sample(self, messages: Messages, tools: Sequence[Mapping[str, Any]] | None = None) -> str:
        """The text for a made-up conversation, to see what the template writes and leaves out."""
        source = self._source_for(tools)
        chat = source.chat(messages)
        return self._run(source, {"messages": chat, "tools": tools, "add_generation_prompt": True})

    def _source_for(self, tools: Sequence[Mapping[str, Any]] | None) -> _Source:
        default = self._sources.get("default")
        source = self._sources.get("tool_use", default) if tools else default
        if source is None:
            raise UnsupportedModelError(f"this model has no chat template; {_ADVICE}")
        return source

    def _split_safely(
        self,
        write: Callable[[Mapping[str, Any]], str],
        quoting: Quoting,
        variables: Mapping[str, Any],
    ) -> tuple[str, list[str | int]]:
        """The text, and the same cut at the control tokens that the template itself wrote."""
        split = self._tokenizer.controls.split
        if quoting.hidden:
            quoted = write(quoting.quoted)
            text = quoting.unquote(quoted)
            parts = [quoting.unquote(p) if isinstance(p, str) else p for p in split(quoted)]
            if parts != split(text):  # the caller's text would make a control token
                return text, parts
        text = write(variables)
        return text, split(text)

    def _check_none_dropped(self, source: _Source, variables: Mapping[str, Any], text: str) -> None:
        """Some templates pass over a message for its role or its place, and say nothing.

        Others rightly edit its text, so the chat is rendered again with a label for each text.
        The words beside an assistant's calls are exempt: many families have no place for them.
        """
        chat = variables["messages"]
        shape = frozenset(pairwise(["", *(message["role"] for message in chat), ""]))
        if shape in self._complete_shapes and all(each["content"] in text for each in chat):
            return
        unseen = {
            str(_FIRST_LABEL + index): index
            for index, message in enumerate(chat)
            if message["content"].strip() and "tool_calls" not in message
        }
        # A template may insist on certain words, so it gets a second chance with them kept.
        for keep_words in False, True:
            labelled = list(chat)
            for label, index in unseen.items():
                words = chat[index]["content"] if keep_words else ""
                labelled[index] = chat[index] | {"content": words + label}
            with suppress(ValueError, ModelFileError):
                seen = _LABELS.findall(self._run(source, {**variables, "messages": labelled}))
                unseen = {label: unseen[label] for label in unseen.keys() - seen}
            if not unseen:
                self._complete_shapes.add(shape)
                return
        index = min(unseen.values())
        raise ValueError(
            f"the chat template has no place for messages[{index}], with the role "
            f"{chat[index]['role']!r}; move its text into another message, or {_ADVICE}"
        )

    def _run(self, source: _Source, variables: Mapping[str, Any]) -> str:
        try:
            return source.render({**self._roles, "documents": None, **variables})
        except Exception as error:  # a template can provoke any of Python's errors
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> Exception:
        from jinja2 import TemplateSyntaxError

        from pyengine.text.sandbox import Refusal

        if isinstance(error, Refusal):
            return ValueError(f"the chat template refuses this conversation: {error!s:.300}")
        problem = f"failed: {error}"
        if isinstance(error, TemplateSyntaxError):
            problem = f"has a syntax error on line {error.lineno}: {error.message}"
        return self._fault(f"the chat template {problem:.300}; {_ADVICE}")


def _started_text(message: Message) -> str:
    if message["role"] != "assistant" or "tool_calls" in message:
        raise ValueError(
            "continue_final_message needs a last message from the assistant, without tool_calls"
        )
    return str(message["content"])


def _before_cut(text: str) -> str:
    """A template that trims a message also trims the one to be continued, as in transformers."""
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise ValueError("the chat template leaves out the message that is to be continued")
    return before if after.startswith(" ") else before.rstrip()


def _reasoning_after(text: str, started: str, markers: Reasoning) -> Reasoning | None:
    """Whether the reply starts inside a block of reasoning, may open one, or is past it."""
    started = started.strip()
    if markers.closer in started:
        return None
    before = text.rstrip().removesuffix(started).rstrip()
    if started.startswith(markers.opener) or before.endswith(markers.opener):
        return markers._replace(opened=True)
    return None if started else markers


def _check_size(given: Mapping[str, Any]) -> None:
    size = size_of(given)
    if size == math.inf:
        raise ValueError("messages, tools or template_args hold a huge number; give it as a string")
    if size > MAX_CHARACTERS // 2:
        raise ContextOverflowError(
            f"the conversation is longer than {MAX_CHARACTERS // 2} characters; shorten it"
        )
