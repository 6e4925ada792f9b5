"""Answer a question from a folder of Markdown and text files, and name the sources.

python examples/ask_folder.py MODEL FOLDER QUESTION
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyengine

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2:Q8_0"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2:Q8_0"
CANDIDATES = 50


class Passage(NamedTuple):
    source: str
    heading: str
    text: str


def read_passages(folder: Path) -> Iterator[Passage]:
    """Each paragraph, list or table."""
    for path in sorted([*folder.rglob("*.md"), *folder.rglob("*.txt")]):
        heading = path.stem
        content = path.read_text(encoding="utf-8-sig", errors="replace")
        for paragraph in re.finditer(r"(?m)(?:^.*\S.*\n?)+", content):
            if re.fullmatch(r"#+ .*\n?", paragraph[0]):
                heading = paragraph[0].strip("# \n")
            else:
                line = content.count("\n", 0, paragraph.start()) + 1
                yield Passage(f"{path.relative_to(folder)}:{line}", heading, paragraph[0])


def excerpts(passage: Passage) -> Iterator[str]:
    """The whole, and each sentence or row: among others, the one that answers is easily missed."""
    parts = re.split(r"(?<=\.)\s+(?=[A-Z`\[])|\n(?=[|-] )", passage.text)
    for part in dict.fromkeys([passage.text, *parts]):
        plain = re.sub(r"\]\([^)]*\)|[\[`*#|]|-{3,}", " ", part)  # without Markdown
        yield f"{passage.heading}: {' '.join(plain.split())}"


class Index:
    """The embedder narrows many excerpts to a few, which the slower reranker then reads."""

    def __init__(self, passages: list[Passage]) -> None:
        self.entries = [(text, passage) for passage in passages for text in excerpts(passage)]
        self.embedder = pyengine.load(EMBEDDER)
        self.reranker = pyengine.load(RERANKER)
        self.vectors = self.embedder.embed([text for text, _ in self.entries], truncate=True)

    def search(self, question: str, count: int = 3) -> list[Passage]:
        similarities = self.vectors @ self.embedder.embed(question)
        near = [self.entries[index] for index in (-similarities).argsort()[:CANDIDATES]]
        scores = self.reranker.rerank(question, [text for text, _ in near], truncate=True)
        ranked = (near[index][1] for index in (-scores).argsort())
        return list(dict.fromkeys(ranked))[:count]


def main(source: str, folder: str, question: str) -> None:
    if not (passages := list(read_passages(Path(folder)))):
        sys.exit(f"{folder} has no text in .md or .txt files")
    found = Index(passages).search(question)
    notes = "\n\n".join(each.text for each in found)
    prompt = f"{notes}\n\nAnswer briefly from the text above. {question}"
    with pyengine.load(source) as model:
        print(model.chat(prompt, temperature=0, max_tokens=100))
    print("Sources:", ", ".join(each.source for each in found))


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
