"""One chat template's text, and what it expects of the variables that it is given."""

import re
import time
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pyengine.text.fitting import Fitter
from pyengine.text.messages import LANGUAGE_FIELDS, Conversation, Message, Messages
from pyengine.text.picture_words import PICTURE_WORD, as_parts
from pyengine.text.prompt import Reasoning
from pyengine.text.quoting import Quoting
from pyengine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from jinja2 import Template

_KNOWS_DEVELOPER = re.compile("['\"]developer['\"]")  # as a role, not as a word of its prose
_KNOWS_PICTURES = re.compile("['\"]image['\"]")
_ASKS_FOR_TOOLS = re.compile(r"\b(if|and|or|not|set)[ (]+tools\b")
_REASONING = (
    Reasoning("<think>", "</think>"),
    Reasoning("<|channel>thought", "<channel|>"),
    Reasoning("[THINK]", "[/THINK]"),
)


class TemplateSource:
    """Everything is worked out when first needed, and then kept."""

    def __init__(self, text: str, tokenizer: Tokenizer) -> None:
        self.text = text
        # A template may keep other messages when it has tools than when it has none.
        self.fitters = {has_tools: Fitter() for has_tools in (False, True)}
        self._tokenizer = tokenizer

    @cached_property
    def compiled(self) -> "Template":
        from pyengine.text import sandbox

        return sandbox.compile_template(self.text)

    @cached_property
    def quoting(self) -> Quoting:
        return Quoting(self._tokenizer.controls, self.text)

    @cached_property
    def reasoning(self) -> Reasoning | None:
        for markers in _REASONING:
            known = self._tokenizer.token_id(markers.closer) is not None
            if known or markers.closer in self.text or markers.opener in self.text:
                return markers
        return None

    def chat(self, messages: Messages) -> list[Message]:
        """The conversation, in roles that this template knows."""
        renamed = {} if _KNOWS_DEVELOPER.search(self.text) else {"developer": "system"}
        return [
            {**message, "role": renamed.get(message["role"], message["role"])}
            for message in Conversation.of(messages)
        ]

    def completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A call's variables, and those that transformers or the template's own server adds."""
        vocabulary = self._tokenizer.vocabulary
        roles = {f"{role}_token": vocabulary.tokens[id_] for role, id_ in vocabulary.roles.items()}
        variables = {**roles, "documents": None, **given}
        if variables["tools"] is None and self._always_lists_tools:
            variables["tools"] = []
        if "+ functions" in self.text:  # FireFunction
            variables = {"functions": "", "datetime": time.strftime("%b %d %Y"), **variables}
        if LANGUAGE_FIELDS[0] in self.text:
            variables["messages"] = [_to_translate(each, given) for each in given["messages"]]
        elif self._marks_pictures:
            variables["messages"] = list(map(self._in_parts_if_needed, given["messages"]))
        return variables

    @cached_property
    def _marks_pictures(self) -> bool:
        return _KNOWS_PICTURES.search(self.text) is not None

    def _in_parts_if_needed(self, message: Message) -> Message:
        """SmolVLM's published template writes nothing for content that is a string."""
        needs_parts = "['content'][0]['type']" in self.text and "is string" not in self.text
        shows = message["role"] == "user" and PICTURE_WORD.search(message["content"])
        return as_parts(message) if needs_parts or shows else message

    @cached_property
    def _always_lists_tools(self) -> bool:
        """Hermes's template does not ask whether there are any."""
        return " in tools" in self.text and not _ASKS_FOR_TOOLS.search(self.text)


def _to_translate(message: Message, template_args: Mapping[str, Any]) -> Message:
    """TranslateGemma wants a user's text as one part, which also names the two languages."""
    if message["role"] != "user":
        return message
    languages = {name: message.get(name, template_args.get(name)) for name in LANGUAGE_FIELDS}
    if None in languages.values():
        raise ValueError(
            f"this model translates: give {' and '.join(LANGUAGE_FIELDS)} in template_args, "
            "or in each of the user's messages"
        )
    return {**message, "content": [{"type": "text", "text": message["content"], **languages}]}
