"""How often examples/ask_folder.py finds the right paragraph of the docs, beside BM25.

python benchmarks/retrieval.py

The questions are model-labelled. A passage is right if it holds one of the question's phrases.
"""

import math
import re
import runpy
from collections import Counter
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOP = 3
QUESTIONS = {
    "Can I use one model from several threads at the same time?": ["any number of threads, tasks"],
    "How can I see a model's size without downloading the weights?": [
        "without reading or fetching a weight",
        "without fetching it",
    ],
    "Will the same seed give me the same answer on more cores?": ["a seed gives the same reply"],
    "How do I forbid one particular token?": ["bans a token"],
    "What happens when a conversation gets too long for the model?": [
        "A chat that outgrows the context",
        "outgrows the context",
    ],
    "How much RAM may a model use if I set no limit?": ["80% of the device's memory"],
    "Does an 8-bit KV cache hurt quality?": ["stores keys and values in 8 bits"],
    "How many CPU cores are used by default?": ["physical cores in the affinity mask"],
    "Is it safe to fork a process after loading a model?": ["After `fork`"],
    "Could one user discover another user's prompt through the cache?": ["another user's prompt"],
    "Can the prompt cache survive a restart of my program?": [
        "a later process resumes",
        "prompts outlive the process",
    ],
    "Does a long prompt hold up replies that are already streaming?": ["does not stall them"],
    "Is the traffic between cluster nodes secure?": ["neither authenticated nor encrypted"],
    "Does each board in a cluster need a full copy of the model?": ["needs the whole file on disk"],
    "Do I have to describe my JSON schema in the prompt?": ["does not see the schema"],
    "Does the engine execute my tool functions for me?": ["The engine never runs it"],
    "How do I force the model to call a function?": ['`"required"`'],
    "Is it a bad idea to requantize a file that is already quantized?": ["the errors add up"],
    "Do you use an imatrix when quantizing?": ["importance matrix"],
    "How do I get multithreading when I build on a Mac?": ["brew install libomp"],
    "Can I compile it with Visual Studio on Windows?": ["MSVC cannot compile"],
    "How do I make it use a particular instruction set?": ["forces one"],
    "Which kernels run on a Raspberry Pi 5?": ["Raspberry Pi 5"],
    "How do I save a terminal conversation and continue it later?": ["/save FILE"],
    "How do I delete a downloaded model to free disk space?": [
        "Every cached file of the repository",
        "lists what it will delete",
        "Deletes one of them",
    ],
    "How can I turn off coloured output?": ["NO_COLOR"],
    "How do I measure how much quality a quantization lost?": [
        "what a quantization loses",
        "mean KL divergence of this model",
    ],
    "Which model does the command run if I name none?": ["$PYENGINE_MODEL"],
    "Will I be told if my LoRA was trained for a different base model?": [
        "no checksum of their base"
    ],
    "Are GPTQ and AWQ checkpoints supported?": ["GPTQ, AWQ"],
}


def words(text: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", text.lower())


def bm25(
    entries: list[tuple[str, str]], k1: float = 1.2, b: float = 0.75
) -> Callable[[str], list[str]]:
    """Each entry is a text to match, and the passage that it stands for."""
    texts = [text for text, _ in entries]
    counts = [Counter(words(text)) for text in texts]
    holders = Counter(word for count in counts for word in count)
    mean_length = sum(count.total() for count in counts) / len(texts)

    def score(question: str, count: Counter[str]) -> float:
        damping = k1 * (1 - b + b * count.total() / mean_length)
        total = 0.0
        for word in words(question):
            rarity = math.log(1 + (len(texts) - holders[word] + 0.5) / (holders[word] + 0.5))
            total += rarity * count[word] * (k1 + 1) / (count[word] + damping)
        return total

    def search(question: str) -> list[str]:
        order = sorted(range(len(texts)), key=lambda index: -score(question, counts[index]))
        return list(dict.fromkeys(entries[index][1] for index in order))[:TOP]

    return search


def answers(question: str, texts: list[str]) -> bool:
    return any(each in " ".join(text.split()) for each in QUESTIONS[question] for text in texts)


def main() -> None:
    example = runpy.run_path(str(ROOT / "examples/ask_folder.py"))
    passages = list(example["read_passages"](ROOT / "docs"))
    texts = [each.text for each in passages]
    for question in QUESTIONS:
        if not answers(question, texts):
            print(f"The docs no longer hold the phrases for: {question}")
    index = example["Index"](passages)
    methods = {
        "BM25 on paragraphs": bm25(
            [(f"{each.heading}: {each.text}", each.text) for each in passages]
        ),
        "BM25 on the example's excerpts": bm25([(text, each.text) for text, each in index.entries]),
        "The example": lambda question: [each.text for each in index.search(question, TOP)],
    }
    for name, search in methods.items():
        missed = [question for question in QUESTIONS if not answers(question, search(question))]
        found = len(QUESTIONS) - len(missed)
        print(f"{name}: {found} of {len(QUESTIONS)} in the top {TOP} of {len(texts)} passages")
        print("".join(f"  missed: {question}\n" for question in missed), end="")


if __name__ == "__main__":
    main()
