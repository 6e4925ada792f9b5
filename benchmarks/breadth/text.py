"""Loading a tokenizer, and tokenizing long texts."""

import pyengine
from benchmarks.breadth import inputs
from benchmarks.breadth.case import TRANSFORMERS, Call, Case, named
from benchmarks.engines import OURS, PEER

TOKENIZE: dict[str, Call] = {
    OURS: lambda bench, text: bench.model.tokenize(text),
    PEER: lambda bench, text: bench.llama.tokenize(text.encode(), special=True),
    TRANSFORMERS: lambda bench, text: bench.hub_tokenizer.encode(text),
}
TEXTS = {
    "100 kB of prose": (inputs.prose, 15_000),
    "100 kB of code": (inputs.code, 10**5),
    "100 kB of CJK": (inputs.cjk, 10**5),
    "100 kB of numbers": (inputs.numbers, 10**5),
    "a word of 100 kB": (inputs.word, 10**5),
    "1 MB of all kinds": (inputs.mixed, 10**6),
}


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
]
