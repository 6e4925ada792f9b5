"""Each sampling feature, and batches. No reply ends early, so all engines do the same work."""

import json
import math
from collections.abc import Callable
from random import Random
from typing import Any

from benchmarks.breadth import inputs
from benchmarks.breadth.bench import Bench
from benchmarks.breadth.case import TRANSFORMERS, Case, counted
from benchmarks.constrained import ESSAY
from benchmarks.engines import OURS, PEER, SAMPLING

Options = dict[str, Any]

DEFAULTS: Options = SAMPLING | {"temperature": 0.8, "repeat_penalty": 1.0, "seed": 0}
BATCH_REPLY = 8
FEATURES: dict[str, Options] = {
    "penalties": {"repeat_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    "top_p alone": {"top_k": 0, "temperature": 1.5},
    "min_p alone": {"top_k": 0, "top_p": 1.0, "min_p": 0.05},
    "1,000 biases": {"logit_bias": dict.fromkeys(range(300, 1300), -1.0)},
    "1,000 stops": {"stop": [inputs.word(12, Random(index)) for index in range(1000)]},
    "20 logprobs": {"logprobs": 20},
    "a schema": {"schema": ESSAY | {"minLength": 400}},
}


def our_options(options: Options) -> Options:
    return DEFAULTS | {"ignore_eos": "schema" not in options, "speculate": False} | options


def llama_reply(bench: Bench, method: str, prompt: Any, options: Options) -> Any:
    from llama_cpp.llama_grammar import LlamaGrammar

    llama = bench.llama_with_logits if "logprobs" in options else bench.llama
    options = DEFAULTS | options
    options["logit_bias"] = options.get("logit_bias", {}) | {llama.token_eos(): -math.inf}
    if schema := options.pop("schema", None):
        options["grammar"] = LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
    return getattr(llama, method)(prompt, **options)


def generate_case(feature: str, options: Options) -> Case:
    return Case(
        f"generate, {feature}",
        counted("token", 1, 32),
        {
            OURS: lambda bench, call: bench.model.generate(call[0], **our_options(call[1])),
            PEER: lambda bench, call: llama_reply(bench, "create_completion", *call),
        },
        lambda bench, count, random: (inputs.prose(8, random), options | {"max_tokens": count}),
    )


def chat_case(name: str, ours: Callable[..., object], theirs: Callable[..., object]) -> Case:
    options = FEATURES["penalties"] | FEATURES["1,000 stops"] | {"max_tokens": 8}
    return Case(
        f"{name}, penalties and stops",
        counted("message", 2, 8),
        {
            OURS: lambda bench, chat: ours(bench.model, chat, our_options(options)),
            PEER: lambda bench, chat: theirs(bench, chat, options),
        },
        inputs.messages,
    )


def llama_chat(bench: Bench, chat: list[Any], options: Options) -> Any:
    return llama_reply(bench, "create_chat_completion", chat, options)


def torch_batch(bench: Bench, prompts: list[list[int]]) -> object:
    lengths = {"min_new_tokens": BATCH_REPLY, "max_new_tokens": BATCH_REPLY}
    return bench.torch_model.generate(
        bench.torch.tensor(prompts), do_sample=True, **SAMPLING, **lengths
    )


SHORT: Options = {"max_tokens": BATCH_REPLY}
CASES = [
    *(generate_case(feature, options) for feature, options in FEATURES.items()),
    chat_case("chat", lambda model, chat, options: model.chat(chat, **options), llama_chat),
    chat_case(
        "chat_stream",
        lambda model, chat, options: list(model.chat_stream(chat, **options)),
        lambda bench, chat, options: list(llama_chat(bench, chat, options | {"stream": True})),
    ),
    Case(
        "generate_batch",
        counted("prompt", 2, 16),
        {
            OURS: lambda bench, prompts: bench.model.generate_batch(prompts, **our_options(SHORT)),
            PEER: lambda bench, prompts: [
                llama_reply(bench, "create_completion", prompt, SHORT) for prompt in prompts
            ],
            TRANSFORMERS: torch_batch,
        },
        lambda bench, count, random: [inputs.tokens(bench, 8, random) for _ in range(count)],
    ),
    Case(
        "chat_batch",
        counted("chat", 2, 8),
        {
            OURS: lambda bench, texts: bench.model.chat_batch(texts, **our_options(SHORT)),
            PEER: lambda bench, texts: [
                llama_chat(bench, [{"role": "user", "content": text}], SHORT) for text in texts
            ],
        },
        inputs.sentences,
    ),
]
