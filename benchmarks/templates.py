"""Rendering chats with any templates, beside transformers. The two must give the same text.

python -m benchmarks.templates HUB_MODEL TEMPLATE.jinja ...

The model lends its tokenizer, which gains the control tokens that the templates spell.
"""

import argparse
import gc
import re
import statistics
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

from transformers import AutoTokenizer

import pyengine
from benchmarks.breadth.inputs import prose
from pyengine.text import ChatTemplate

ROUNDS = 3
CONTROL = re.compile(r"<[|｜][^<>\s'{]+>|<\w+\|>|\[/?[A-Z_]+\]|<\w+_of_turn>")
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "unit": {"type": "string", "description": "Of temperature", "enum": ["C", "F"]},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": PARAMETERS}}
    for name in ("weather", "forecast", "record", "average")
]
# The turns of each chat, the words in a message, and the tools.
WORK = {
    "One short message": ([1] * 100, 2, None),
    "A growing chat of 2-word messages": ([*range(1, 21, 2)] * 6, 2, None),
    "A growing chat of 20-word messages": ([*range(1, 21, 2)] * 4, 20, None),
    "A short chat with four tools": ([1, 3, 5] * 10, 5, TOOLS),
    "400 messages of 2 words": ([*range(395, 407, 2)], 2, None),
}


def speed_up(ours: ChatTemplate, theirs: Any, work: str) -> float:
    lengths, words, tools = WORK[work]
    random, seconds = Random(0), []
    for length in [1, *lengths]:  # the first compiles the template
        roles = (["user", "assistant"] * length)[:length]
        chat = [{"role": role, "content": prose(words, random)} for role in roles]
        options = {"tools": tools, "chat_template": ours.source, "add_generation_prompt": True}
        started = time.process_time()
        theirs.apply_chat_template(chat, **options)
        between = time.process_time()
        prompt = ours.render(chat, tools=tools)
        seconds.append((between - started, time.process_time() - between))
        if prompt.text != theirs.apply_chat_template(chat, tokenize=False, **options):
            raise SystemExit(f"the texts differ for {chat}")
    their_seconds, our_seconds = map(sum, zip(*seconds[1:], strict=True))
    return float(their_seconds / our_seconds)


def accepts(theirs: Any, source: str, work: str) -> bool:
    chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
    try:
        theirs.apply_chat_template(chat, tools=WORK[work][2], chat_template=source)
    except Exception:  # some templates need tools, or variables of their own
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("templates", nargs="+", type=Path)
    arguments = parser.parse_args()
    sources = {path.stem: path.read_text("utf-8") for path in arguments.templates}

    theirs = AutoTokenizer.from_pretrained(arguments.model, model_max_length=2**31)
    theirs.add_tokens(sorted({*CONTROL.findall("".join(sources.values()))}), special_tokens=True)
    with tempfile.TemporaryDirectory() as folder:
        theirs.save_pretrained(folder)
        tokenizer = pyengine.load_tokenizer(folder)

    gc.freeze()  # or searching all that transformers has imported would count against one chat
    print("| Chats | Templates | Mean | Least |\n|---|---|---|---|")
    for work in WORK:
        ratios = {
            name: statistics.median(
                speed_up(ChatTemplate(tokenizer, source), theirs, work) for _ in range(ROUNDS)
            )
            for name, source in sources.items()
            if accepts(theirs, source, work)
        }
        mean, worst = (
            statistics.geometric_mean(ratios.values()),
            min(ratios, key=ratios.__getitem__),
        )
        print(f"| {work} | {len(ratios)} | {mean:.2f}x | {ratios[worst]:.2f}x ({worst}) |")


if __name__ == "__main__":
    main()
