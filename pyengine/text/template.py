"""Rendering a conversation into the token ids that a model was trained on."""

import re
from collections.abc import Mapping, Sequence
from itertools import compress, count
from typing import TYPE_CHECKING, Any

from pyengine.errors import ContextOverflowError, Error, ModelFileError, UnsupportedModelError
from pyengine.text.budget import MAX_CHARACTERS, size_of
from pyengine.text.messages import Messages, checked_messages, fitted
from pyengine.text.prompt import Prompt, Reasoning
from pyengine.text.quoting import Quoting
from pyengine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

_ADVICE = "pass a Jinja template as chat_template (--chat-template), or use generate (--raw)"
_RESERVED = ("messages", "tools", "add_generation_prompt")
_LABEL = "7305918264"  # digits, which no escaping or change of case alters
_REASONING = (
    Reasoning("<think>", "</think>"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
)


class ChatTemplate:
    """The model's chat template, or the Jinja `source` given in its place.

    It is compiled when first used, so a model with a broken template can still generate.
    """

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        if source is not None and not (isinstance(source, str) and ("{{" in source)):
            raise ValueError(f"chat_template must be a Jinja template's text, not {source!r:.60}")
        self._tokenizer = tokenizer
        self._sources = tokenizer.templates if source is None else {"default": source}
        self._fault: type[Error | ValueError] = ModelFileError if source is None else ValueError
        spellings, roles = tokenizer.vocabulary.tokens, tokenizer.vocabulary.roles
        self._roles = {f"{role}_token": spellings[token] for role, token in roles.items()}
        self._compiled: dict[str, Template] = {}
        self._last_whole = ("", "")  # the template and labelled chat that last lost no message
        self.source = self._sources.get("default")

    def render(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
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
        chat = [fitted(message, source) for message in checked_messages(messages)]
        given = {"messages": chat, "tools": tools, **(template_args or {})}
        if size_of(given) > MAX_CHARACTERS // 2:
            raise ContextOverflowError(
                f"the conversation is longer than {MAX_CHARACTERS // 2} characters; shorten it"
            )
        quoting = Quoting(tokenizer.controls.ids, source, given)
        variables = {name: quoting.quote(value) for name, value in given.items()}
        variables["add_generation_prompt"] = add_generation_prompt
        # Roles are checked, and some templates build their control tokens from them.
        for quoted, message in zip(variables["messages"], chat, strict=True):
            quoted["role"] = message["role"]
        marked = self._run(source, variables)
        self._check_none_dropped(source, variables)
        for word, spelling in (stand_ins or {}).items():
            marked = marked.replace(word, spelling)
        text = quoting.unquote(marked)

        parts = tokenizer.controls.split(marked)
        tokens = tokenizer.encode_parts(
            quoting.unquote(part) if isinstance(part, str) else part for part in parts
        )
        ends = list(compress(count(1), map(tokenizer.end_tokens.__contains__, tokens)))
        return Prompt(tokens, text, ends, self._reasoning(source, text))

    def sample(self, messages: Messages, tools: Sequence[Mapping[str, Any]] | None = None) -> str:
        """The text for a made-up conversation, to see what the template writes and leaves out."""
        source = self._source_for(tools)
        chat = [fitted(message, source) for message in checked_messages(messages)]
        return self._run(source, {"messages": chat, "tools": tools, "add_generation_prompt": True})

    def _source_for(self, tools: Sequence[Mapping[str, Any]] | None) -> str:
        source = self._sources.get("tool_use", self.source) if tools else self.source
        if source is None:
            raise UnsupportedModelError(f"this model has no chat template; {_ADVICE}")
        return source

    def _check_none_dropped(self, source: str, variables: Mapping[str, Any]) -> None:
        """Some templates pass over a message for its role or its place, and say nothing.

        Others rightly edit its text, so the chat is rendered again with a label for each text.
        The words beside an assistant's calls are exempt: many families have no place for them.
        """
        chat = variables["messages"]
        labels = {
            f"{_LABEL}{index:08}": index
            for index, message in enumerate(chat)
            if (message["content"] or "").strip() and "tool_calls" not in message
        }
        labelled = list(chat)
        for label, index in labels.items():
            labelled[index] = chat[index] | {"content": label}
        variables = {**variables, "messages": labelled}
        if (trial := (source, repr(variables))) == self._last_whole:
            return
        text = self._run(source, variables)
        if missing := labels.keys() - re.findall(rf"{_LABEL}\d{{8}}", text):
            index = labels[min(missing)]
            raise ValueError(
                f"the chat template has no place for messages[{index}], with the role "
                f"{chat[index]['role']!r}; move its text into another message, or {_ADVICE}"
            )
        self._last_whole = trial

    def _run(self, source: str, variables: Mapping[str, Any]) -> str:
        from jinja2 import TemplateSyntaxError

        from pyengine.text import sandbox

        try:
            if source not in self._compiled:
                self._compiled[source] = sandbox.compile_template(source)
            return sandbox.render(
                self._compiled[source], {**self._roles, "documents": None, **variables}
            )
        except sandbox.Refusal as error:
            raise ValueError(
                f"the chat template refuses this conversation: {error!s:.300}"
            ) from None
        except TemplateSyntaxError as error:
            problem = f"has a syntax error on line {error.lineno}: {error.message}"
        except Exception as error:  # a template can provoke any of Python's errors
            problem = f"failed: {error}"
        raise self._fault(f"the chat template {problem:.300}; {_ADVICE}")

    def _reasoning(self, source: str, text: str) -> Reasoning | None:
        for markers in _REASONING:
            if markers.closer in source or markers.opener in source or self._knows(markers.closer):
                return markers._replace(opened=text.rstrip().endswith(markers.opener))
        return None

    def _knows(self, spelling: str) -> bool:
        return self._tokenizer.token_id(spelling) is not None
