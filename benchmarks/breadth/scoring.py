"""Logits, scores, labels and embeddings."""

from typing import Any

from benchmarks.breadth import inputs
from benchmarks.breadth.bench import Bench
from benchmarks.breadth.case import TRANSFORMERS, Case, counted
from benchmarks.engines import OURS, PEER

LABELS = ["billing", "shipping", "software", "other"]


def llama_logits(bench: Bench, ids: list[int]) -> Any:
    bench.llama_with_logits.reset()
    bench.llama_with_logits.eval(ids)
    return bench.llama_with_logits.scores[: len(ids)]


def torch_forward(bench: Bench, ids: list[int], *, loss: bool = False) -> object:
    batch = bench.torch.tensor([ids])
    return bench.torch_model(batch, labels=batch if loss else None, use_cache=False)


def llama_classify(bench: Bench, texts: list[str]) -> None:
    """No peer has the call. The least that it takes is the first token of an answer."""
    for text in texts:
        question = f"Classify the text as one of: {', '.join(LABELS)}.\n\nText: {text}"
        bench.llama.create_chat_completion([{"role": "user", "content": question}], max_tokens=1)


def torch_embed(bench: Bench, texts: list[str]) -> object:
    batch = bench.hub_tokenizer(texts, padding=True, return_tensors="pt")
    states = bench.torch_model.base_model(**batch, use_cache=False).last_hidden_state
    return (states * batch["attention_mask"][..., None]).sum(1)


CASES = [
    Case(
        "logits",
        counted("token", 4, 256),
        {
            OURS: lambda bench, ids: bench.model.logits(ids),
            PEER: llama_logits,
            TRANSFORMERS: torch_forward,
        },
        inputs.tokens,
    ),
    Case(
        "score",
        counted("token", 4, 256),
        {
            OURS: lambda bench, ids: bench.model.score(ids),
            PEER: lambda bench, ids: bench.llama.logits_to_logprobs(llama_logits(bench, ids)),
            TRANSFORMERS: lambda bench, ids: torch_forward(bench, ids, loss=True),
        },
        inputs.tokens,
    ),
    Case(
        "classify",
        counted("text", 1, 16),
        {OURS: lambda bench, texts: bench.model.classify(texts, LABELS), PEER: llama_classify},
        inputs.sentences,
    ),
    Case(
        "embed",
        counted("text", 1, 32),
        {
            OURS: lambda bench, texts: bench.model.embed(texts),
            PEER: lambda bench, texts: bench.llama_for_embeddings.embed(texts, normalize=True),
            TRANSFORMERS: torch_embed,
        },
        inputs.sentences,
    ),
]
