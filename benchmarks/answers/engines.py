"""The same three jobs on pyengine and on llama-cpp-python, each through its public API, greedy."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Protocol

from pydantic import TypeAdapter

import pyengine

Message = dict[str, Any]
Call = tuple[str, dict[str, Any]]

GREEDY: dict[str, Any] = {"temperature": 0, "max_tokens": 100}
CONTEXT_LENGTH = 768


class Engine(Protocol):
    def typed(self, prompts: Sequence[str], schema: Any) -> list[str]:
        """The text of each reply, held to a Python type."""

    def choose(self, prompts: Sequence[str], choices: list[str]) -> list[str]:
        """The text of each reply, held to one of the choices."""

    def calls(
        self, chats: Sequence[list[Message]], tools: Sequence[Mapping[str, Any]]
    ) -> list[list[Call]]:
        """The calls in each reply, when the model is free to make none."""

    def classify(
        self, texts: Sequence[str], labels: Sequence[str], instruction: str | None
    ) -> list[str]:
        """The likeliest label of each text."""


class Pyengine:
    def __init__(self, path: str, threads: int | None) -> None:
        self._model = pyengine.load(path, threads=threads, context_length=CONTEXT_LENGTH)

    def typed(self, prompts: Sequence[str], schema: Any) -> list[str]:
        # Streams run together as a batch does, and a value that its type refuses spoils no other.
        streams = [self._model.chat_stream(prompt, schema=schema, **GREEDY) for prompt in prompts]
        return [_text(stream) for stream in streams]

    def choose(self, prompts: Sequence[str], choices: list[str]) -> list[str]:
        return self.typed(prompts, choices)

    def calls(
        self, chats: Sequence[list[Message]], tools: Sequence[Mapping[str, Any]]
    ) -> list[list[Call]]:
        replies = self._model.chat_batch(chats, tools=tools, **GREEDY)
        return [[(call.name, call.arguments) for call in reply.tool_calls] for reply in replies]

    def classify(
        self, texts: Sequence[str], labels: Sequence[str], instruction: str | None
    ) -> list[str]:
        results = self._model.classify(texts, labels, instruction=instruction)
        return [max(chances, key=chances.__getitem__) for chances in results]


def _text(stream: pyengine.Stream) -> str:
    pieces: list[str] = []
    with suppress(ValueError):
        pieces.extend(stream)
    return "".join(pieces)


class LlamaCppPython:
    def __init__(self, path: str, threads: int | None) -> None:
        from llama_cpp import Llama

        self._llama: Any = Llama(
            path, n_ctx=CONTEXT_LENGTH, n_threads=threads, n_threads_batch=threads, verbose=False
        )

    def typed(self, prompts: Sequence[str], schema: Any) -> list[str]:
        json_schema = TypeAdapter(schema).json_schema()
        for field in json_schema.get("properties", {}).values():
            field.pop("pattern", None)  # one with \w crashes the process
        form = {"type": "json_object", "schema": json_schema}
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return [self._reply(chat, response_format=form)["content"] for chat in chats]

    def choose(self, prompts: Sequence[str], choices: list[str]) -> list[str]:
        return list(map(json.loads, self.typed(prompts, Literal[tuple(choices)])))

    def calls(
        self, chats: Sequence[list[Message]], tools: Sequence[Mapping[str, Any]]
    ) -> list[list[Call]]:
        # Its default format shows no tools to a model whose template ignores them.
        default_format = self._llama.chat_format
        self._llama.chat_format = "chatml-function-calling"
        calls = [self._calls(chat, tools) for chat in chats]
        self._llama.chat_format = default_format
        return calls

    def _calls(self, chat: list[Message], tools: Sequence[Mapping[str, Any]]) -> list[Call]:
        try:
            reply = self._reply(chat, tools=tools, tool_choice="auto")
        except ValueError:  # this format ignores max_tokens, and may call until the context is full
            return [("overflow", {})]
        return [_parsed(call) for call in reply.get("tool_calls") or ()]

    def classify(
        self, texts: Sequence[str], labels: Sequence[str], instruction: str | None
    ) -> list[str]:
        """It has no such call, so a grammar holds the reply to the labels."""
        from llama_cpp import LlamaGrammar

        spellings = [spelling for label in labels for spelling in (label, label.capitalize())]
        rule = "root ::= " + " | ".join(map(json.dumps, spellings))
        grammar = LlamaGrammar.from_string(rule, verbose=False)
        opening = f"{instruction or 'Classify the text.'} The labels are: {', '.join(labels)}."
        closing = "Which label fits the text best? Answer with the label only."
        prompts = [f"{opening}\n\nText: {text}\n\n{closing}" for text in texts]
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return [self._reply(chat, grammar=grammar)["content"].lower() for chat in chats]

    def _reply(self, messages: list[Message], **options: Any) -> Message:
        completion = self._llama.create_chat_completion(messages, **GREEDY, **options)
        return completion["choices"][0]["message"]


def _parsed(call: Message) -> Call:
    function = call["function"]
    with suppress(ValueError):  # the arguments may have been cut off
        return function["name"], json.loads(function["arguments"])
    return function["name"], {}


ENGINES = {"pyengine": Pyengine, "llama-cpp-python": LlamaCppPython}
