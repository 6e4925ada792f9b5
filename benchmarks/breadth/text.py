"""Tokenizing, detokenizing and rendering."""

from functools import cache
from typing import Any

import pyengine
from benchmarks.breadth import inputs
from benchmarks.breadth.bench import Bench
from benchmarks.breadth.case import TRANSFORMERS, Call, Case, counted, named
from benchmarks.engines import OURS, PEER

TOKENIZE: dict[str, Call] = {
    OURS: lambda bench, text: bench.model.tokenize(text),
    PEER: lambda bench, text: bench.llama.tokenize(text.encode(), special=True),
    TRANSFORMERS: lambda bench, text: bench.hub_tokenizer.encode(text),
}
TEXTS = {
    "a sentence": (inputs.prose, 12),
    "100 kB of prose": (inputs.prose, 15_000),
    "100 kB of code": (inputs.code, 10**5),
    "100 kB of CJK": (inputs.cjk, 10**5),
    "100 kB of numbers": (inputs.numbers, 10**5),
    "a word of 100 kB": (inputs.word, 10**5),
    "1 MB of all kinds": (inputs.mixed, 10**6),
}


@cache
def formatter(template: str) -> Any:
    from llama_cpp.llama_chat_format import Jinja2ChatFormatter

    return Jinja2ChatFormatter(template, eos_token="", bos_token="")


def llama_render(bench: Bench, messages: list[Any]) -> object:
    text = formatter(bench.llama.metadata["tokenizer.chat_template"])(messages=messages).prompt
    return TOKENIZE[PEER](bench, text)


CASES = [
    Case(
        "load_tokenizer, encode",
        named("GGUF"),
        {
            OURS: lambda bench, _: pyengine.load_tokenizer(bench.path).encode("Hi"),
            PEER: lambda bench, _: bench.load_llama(vocab_only=True).tokenize(b"Hi"),
        },
    ),
    Case(
        "load_tokenizer, encode",
        named("a hub folder"),
        {
            OURS: lambda bench, _: pyengine.load_tokenizer(bench.hub).encode("Hi"),
            TRANSFORMERS: lambda bench, _: bench.load_hub_tokenizer().encode("Hi"),
        },
    ),
    Case("tokenize", TEXTS, TOKENIZE, lambda bench, text, random: text[0](text[1], random)),
    Case(
        "detokenize",
        counted("token", 16, 250_000),
        {
            OURS: lambda bench, ids: bench.model.detokenize(ids),
            PEER: lambda bench, ids: bench.llama.detokenize(ids).decode(errors="replace"),
            TRANSFORMERS: lambda bench, ids: bench.hub_tokenizer.decode(ids),
        },
        inputs.tokens,
    ),
    Case(
        "render",
        {"2 messages of 2 words": (2, 2), "2 messages": (2, 20), "2,000 messages": (2000, 20)},
        {
            OURS: lambda bench, messages: bench.model.render(messages),
            PEER: llama_render,
            TRANSFORMERS: lambda bench, messages: bench.hub_tokenizer.apply_chat_template(
                messages, add_generation_prompt=True
            ),
        },
        lambda bench, size, random: inputs.messages(bench, size[0], random, words=size[1]),
    ),
]
