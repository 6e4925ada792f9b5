"""Whole processes. The peer is the shortest llama-cpp-python program that does the same."""

import subprocess
import sys
from collections.abc import Mapping

from benchmarks.breadth import inputs
from benchmarks.breadth.bench import CONTEXT, Bench
from benchmarks.breadth.case import Case, counted, named
from benchmarks.engines import OURS, PEER

OPENING = f"""
import sys
from llama_cpp import Llama
def load(**settings):
    threads = dict.fromkeys(["n_threads", "n_threads_batch"], int(sys.argv[2]))
    return Llama(sys.argv[1], n_ctx={CONTEXT}, verbose=False, **threads, **settings)
"""
RUN = 'load().create_chat_completion([{"role": "user", "content": input()}], max_tokens=1)'
CHAT = """
llama, chat = load(), []
for line in sys.stdin:
    chat.append({"role": "user", "content": line.strip()})
    chat.append(llama.create_chat_completion(chat, max_tokens=1)["choices"][0]["message"])
"""
PERPLEXITY = """
llama = load(logits_all=True)
llama.eval(ids := llama.tokenize(input().encode()))
llama.logits_to_logprobs(llama.scores[: len(ids)])
"""


def python(*arguments: object, text: str = "") -> None:
    command = [sys.executable, "-P", *map(str, arguments)]
    subprocess.run(command, input=text.encode(), capture_output=True, check=True)


def command_case(command: str, sizes: Mapping[str, tuple[int, int]], program: str) -> Case:
    """A size is the lines of the piped input, and the words in each."""

    def ours(bench: Bench, text: str) -> None:
        (file := bench.folder / "input.txt").write_text(text, "utf-8")
        name, *flags = command.format(model=bench.path, file=file).split("|")
        python("-m", "pyengine", name, *flags, "--threads", bench.threads, text=text)

    def theirs(bench: Bench, text: str) -> None:
        python("-c", OPENING + program, bench.path, bench.threads, text=text)

    return Case(
        f"pyengine {command.split('|')[0]}",
        sizes,
        {OURS: ours, PEER: theirs},
        lambda bench, size, random: "\n".join(
            inputs.prose(size[1], random) for _ in range(size[0])
        ),
    )


WORDS = {label: (1, count) for label, count in counted("word", 8, 200).items()}
TURNS = {label: (count, 8) for label, count in counted("turn", 1, 8).items()}
CASES = [
    command_case("run|-m|{model}|--max-tokens=1", WORDS, RUN),
    command_case("chat|-m|{model}|--max-tokens=1", TURNS, CHAT),
    command_case("perplexity|-m|{model}|{file}", WORDS, PERPLEXITY),
    command_case("info|{model}", {"GGUF": (0, 0)}, "print(load(vocab_only=True).metadata)"),
    Case(
        "pyengine --help",
        {"alone": [], "of serve": ["serve"]},
        {
            OURS: lambda bench, command: python("-m", "pyengine", *command, "--help"),
            PEER: lambda bench, command: python("-m", "llama_cpp.server", "--help"),
        },
    ),
    Case(
        "import",
        named("the package"),
        {
            OURS: lambda bench, _: python("-c", "from pyengine import load"),
            PEER: lambda bench, _: python("-c", "from llama_cpp import Llama"),
        },
    ),
]
