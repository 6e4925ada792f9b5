"""Rendering a conversation into the token ids that a model was trained on."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pyengine.errors import ContextOverflowError, Error, ModelFileError, UnsupportedModelError
from pyengine.text.budget import MAX_CHARACTERS, Budget, size_of
from pyengine.text.messages import Message, Messages, plain_data
from pyengine.text.prompt import Prompt, Reasoning
from pyengine.text.quoting import Part
from pyengine.text.rewriting import History
from pyengine.text.template_source import TemplateSource
from pyengine.text.tokenizer import Tokenizer

_ADVICE = "pass a Jinja template as chat_template (--chat-template), or use generate (--raw)"
_RESERVED = ("messages", "tools", "add_generation_prompt")
_CUT = "4918270365501928374"  # follows the text to be continued, to show where the prompt ends


class ChatTemplate:
    """The model's chat template, or the Jinja `source` given in its place.

    It is compiled when first used, so a model with a broken template can still generate.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        if source is not None and not (isinstance(source, str) and ("{{" in source)):
            raise ValueError(f"chat_template must be a Jinja template's text, not {source!r:.60}")
        self._tokenizer = tokenizer
        texts = tokenizer.templates if source is None else {"default": source}
        self._sources = {name: TemplateSource(text, tokenizer) for name, text in texts.items()}
        self._fault: type[Error | ValueError] = ModelFileError if source is None else ValueError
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
            def write_history(history: History) -> str:
                return self._run(source, {**variables, "messages": history}, budget)

            text = source.fitters[bool(tools)].written(variables["messages"], write_history)
            for word, spelling in (stand_ins or {}).items():
                text = text.replace(word, spelling)
            return _before_cut(text) if continue_final_message else text

        budget = Budget(len(chat))
        text, parts = source.quoting.split_safely(write, variables)
        tokens = self._encode(parts)
        end_tokens = self._tokenizer.end_tokens
        ends = [count for count, token in enumerate(tokens, 1) if token in end_tokens]
        reasoning = source.reasoning and _reasoning_after(text, started, source.reasoning)
        return Prompt(tokens, text, ends, reasoning, started, parts)

    def sample(self, messages: Messages, tools: Sequence[Mapping[str, Any]] | None = None) -> str:
        """The text for a made-up conversation, to see what the template writes and leaves out."""
        source = self._source_for(tools)
        chat = source.chat(messages)
        variables = {"messages": chat, "tools": tools, "add_generation_prompt": True}
        return self._run(source, variables, Budget(len(chat)))

    def _source_for(self, tools: Sequence[Mapping[str, Any]] | None) -> TemplateSource:
        default = self._sources.get("default")
        source = self._sources.get("tool_use", default) if tools else default
        if source is None:
            raise UnsupportedModelError(f"this model has no chat template; {_ADVICE}")
        return source

    def _encode(self, parts: list[Part]) -> list[int]:
        """A GGUF is often exported with BOS taken out of the template, for engines to add."""
        tokenizer = self._tokenizer
        tokens = tokenizer.encode_parts(parts)
        first = next((part for part in parts if isinstance(part, int) or part.strip()), None)
        prefix = tokenizer.vocabulary.prefix if tokenizer.vocabulary.prefixes_chats else []
        if isinstance(first, int) and first in (tokenizer.bos, *prefix[:1]):
            return tokens
        return prefix + tokens

    def _run(self, source: TemplateSource, variables: Mapping[str, Any], budget: Budget) -> str:
        variables = source.completed(variables)
        try:
            template = source.compiled
            with budget.charged():
                return template.render(variables)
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
