"""Small vocabularies and awkward texts for the tests of pyengine.text."""

import random

from pyengine.text import Tokenizer
from pyengine.text.from_gguf import gguf_vocabulary

BYTE_LETTERS = [
    chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]
]
MERGES = ["Ġ t", "Ġ Ġ", "h e", "o n", "on e", "Ġt he", "w o", "Ġt wo", "ĠĠ ĠĠ", "ð Ł"]
CONTROLS = ["<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<eos>", "[INST]"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_FRAGMENTS = (  # noqa: SIM905
    " ,  ,   ,\n,\n\n,\r\n,\t,the, the,Hello, World,HTTPServer,camelCase,'s,'LL,don't,"
    "1,42,12345, 7,3.14,½,?!,...,/,(a),$,_,<b>,é,Straße,Ωμέγα,привет,中文,日本語の,한글,"
    "नमस्ते,ภาษาไทย,مرحبا,🙂,👩\u200d🚀,\u00a0,\u3000,def f(x):,http://a.b/c?d=1,aaaaaaa"
).split(",")


def awkward_texts(count=150, more=""):
    fragments = _FRAGMENTS + (more.split(",") if more else [])
    chance = random.Random(0)
    lengths = [chance.randint(1, 12) for _ in range(count)]
    return ["", *("".join(chance.choices(fragments, k=length)) for length in [*lengths, 400])]


def keyed(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}


def byte_level_metadata(controls=CONTROLS, user_defined=("<think>", "</think>"), **keys):
    ordinary = [*BYTE_LETTERS, *(pair.replace(" ", "") for pair in MERGES)]
    defaults = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": [*controls, *user_defined, *ordinary],
        "token_type": [3] * len(controls) + [4] * len(user_defined) + [1] * len(ordinary),
        "merges": MERGES,
        "bos_token_id": 0,
    }
    return keyed(**defaults | keys)


def sentencepiece_metadata(**keys):
    pieces = ["▁h", "▁hi", "▁▁", "<s", *"▁hi<s>"]
    defaults = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "scores": [0.0] * 259 + [-float(rank) for rank in range(len(pieces))],
    }
    return keyed(**defaults | keys)


def tokenizer_of(metadata, **options):
    return Tokenizer(gguf_vocabulary(metadata), **options)


def spelled(tokenizer, ids):
    return [tokenizer.vocabulary.tokens[token] for token in ids]
