"""The server's speed, and its soundness under load. All traffic stays on loopback.

python -m benchmarks.server MODEL.gguf            one stream on each API, and eight clients at once
python -m benchmarks.server MODEL.gguf --soak     32 clients of a chat model, an embedder and a
                                                  reranker, on a budget that cannot hold them all
"""

import argparse
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any, NamedTuple

import pyengine
from benchmarks.chats import ESSAYS
from pyengine.server.shares import SERVER_BYTES

LOOPBACK = "127.0.0.1"
SOAK_CLIENTS = 32
SOAK_CASES = 16  # different requests of each kind
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

Json = dict[str, Any]


class Api(NamedTuple):
    """How an endpoint takes a question, and where the text is in a piece of its stream."""

    body: Callable[[str], Json]
    text: Callable[[Json], str | None]
    templated: bool = True


def user(question: str) -> list[Json]:
    return [{"role": "user", "content": question}]


APIS = {
    "/v1/chat/completions": Api(
        lambda question: {"messages": user(question)},
        lambda piece: piece["choices"][0]["delta"].get("content"),
    ),
    "/v1/completions": Api(
        lambda question: {"prompt": question},
        lambda piece: piece["choices"][0]["text"],
        templated=False,
    ),
    "/v1/responses": Api(lambda question: {"input": question}, lambda piece: piece.get("delta")),
    "/api/chat": Api(
        lambda question: {"messages": user(question)}, lambda piece: piece["message"]["content"]
    ),
    "/api/generate": Api(lambda question: {"prompt": question}, lambda piece: piece["response"]),
}


def question(number: int) -> str:
    return f"{number}. {ESSAYS[number % len(ESSAYS)]}"


@contextmanager
def server(*arguments: object) -> Iterator[tuple[int, int]]:
    """Start `python -m` with these arguments on a free port; gives the port and the process id."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *map(str, (*arguments, "--host", LOOPBACK, "--port", port))]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            await_readiness(process, port)
            yield port, process.pid
        finally:
            process.terminate()


def await_readiness(process: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ConnectionRefusedError), call(port, "/v1/models"):
            return
        time.sleep(0.2)
    raise RuntimeError(f"the server did not start: {process.args!r}")


@contextmanager
def call(port: int, path: str, body: Json | None = None) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection(LOOPBACK, port, timeout=300)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise ConnectionError(f"status {response.status}: {response.read()!r}")
            yield response


def pieces(port: int, path: str, body: Json) -> Iterator[str]:
    """A stream that breaks off raises IncompleteRead."""
    with call(port, path, body | {"stream": True}) as response:
        for line in response:
            if not (data := line.removeprefix(b"data: ")).startswith(b"{"):
                continue
            piece = json.loads(data)
            if "error" in piece:
                raise ConnectionError(piece["error"])
            if text := APIS[path].text(piece):
                yield text


def one_stream(model: pyengine.Model, port: int, path: str, tokens: int) -> None:
    options: Json = {"max_tokens": tokens, "ignore_eos": True, "seed": 0, "cache": False}
    api = APIS[path]
    begin = model.chat_stream if api.templated else model.generate_stream
    api_rates = []
    http_rates = []
    for _ in range(5):  # in turn, so that a change of load falls on both
        start = time.perf_counter()
        direct = "".join(begin(question(0), speculate=False, **options))
        middle = time.perf_counter()
        if "".join(pieces(port, path, api.body(question(0)) | options)) != direct:
            raise RuntimeError(f"the reply of {path} differs from the Python API's")
        api_rates.append(tokens / (middle - start))
        http_rates.append(tokens / (time.perf_counter() - middle))
    over_http = statistics.median(http_rates)
    in_python = statistics.median(api_rates)
    print(
        f"{path:22}{over_http:6.1f} tokens/s, {over_http / in_python:6.1%} of the Python API's "
        f"{in_python:.1f} (target: at least 97%)"
    )


def eight_clients(port: int, tokens: int) -> float:
    """Tokens per second, all told, from the first request to the last reply."""

    def ask(number: int) -> int:
        body = {"messages": user(question(number)), "max_tokens": tokens, "temperature": 0}
        with call(port, "/v1/chat/completions", body) as response:
            return int(json.load(response)["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(ask, range(1, 9))) / (time.perf_counter() - start)


def speed(path: str, threads: int, tokens: int) -> None:
    command = ["pyengine", "serve", "-m", path, "--threads", threads, "--no-speculate"]
    with pyengine.load(path, threads=threads) as model, server(*command) as (port, _):
        for endpoint in APIS:
            one_stream(model, port, endpoint, tokens)
        ours = eight_clients(port, tokens)
    flags = ["--n_threads", threads, "--n_threads_batch", threads, "--verbose", False]
    flags += ["--logits_all", False, "--interrupt_requests", False]  # its quickest settings
    with server("llama_cpp.server", "--model", path, *flags) as (port, _):
        theirs = eight_clients(port, tokens)
    print(f"eight clients: {ours:.1f} tokens/s, {theirs:.1f} from llama-cpp-python's server")
    print(f"  {ours / theirs:.2f}x (target: at least 3x)")


class Case(NamedTuple):
    """A request, and what the Python API gives for it with nothing else under way."""

    path: str
    body: Json
    alone: object

    def ask(self, port: int) -> object:
        if self.path in APIS:
            return "".join(pieces(port, self.path, self.body))
        with call(port, self.path, self.body) as response:
            answer = json.load(response)
        if self.path == "/api/embed":
            return answer["embeddings"]
        if self.path == "/v1/embeddings":
            return [item["embedding"] for item in answer["data"]]
        return {result["index"]: result["relevance_score"] for result in answer["results"]}


def soak_cases(sources: dict[str, str], threads: int) -> Iterator[Case]:
    with (
        pyengine.load(sources["talk"], threads=threads) as talk,
        pyengine.load(sources["find"], threads=threads) as find,
        pyengine.load(sources["rank"], threads=threads) as rank,
    ):
        for number in range(SOAK_CASES):
            path, api = list(APIS.items())[number % len(APIS)]
            options: Json = {"seed": number, "max_tokens": 16 + number, "ignore_eos": True}
            if number % 4 == 3:  # a schema's libraries stay in memory when the model has gone
                options |= {"schema": {"type": "object"}, "ignore_eos": False}
            begin = talk.chat if api.templated else talk.generate
            text = begin(question(number), cache=False, **options).text
            yield Case(path, api.body(question(number)) | options | {"model": "talk"}, text)

            texts = [question(each) for each in range(number, number + 1 + number % 8)]
            path = "/api/embed" if number % 2 else "/v1/embeddings"
            yield Case(path, {"model": "find", "input": texts}, find.embed(texts).tolist())

            body = {"model": "rank", "query": text, "documents": texts, "raw_scores": True}
            yield Case("/v1/rerank", body, dict(enumerate(rank.rerank(text, texts).tolist())))


def soak_client(port: int, client: int, cases: list[Case], deadline: float) -> Counter[str]:
    outcomes = Counter[str]()
    chance = random.Random(client)
    while time.monotonic() < deadline:
        case = chance.choice(cases)
        try:
            if case.path in APIS and chance.random() < 1 / 3:
                with closing(pieces(port, case.path, case.body)) as stream:
                    next(stream)
                outcomes["left"] += 1
            else:
                outcomes[case.body["model"] if case.ask(port) == case.alone else "unequal"] += 1
        except (OSError, HTTPException) as error:
            print(f"{case.path}: {error!r}", file=sys.stderr)
            outcomes["lost"] += 1
    return outcomes


def resident_bytes(pid: int, field: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def soak(sources: dict[str, str], threads: int, seconds: float, budget: int) -> None:
    cases = list(soak_cases(sources, threads))
    flags = [flag for name, source in sources.items() for flag in ("-m", f"{name}={source}")]
    command = ["pyengine", "serve", *flags, "--threads", threads, "--memory-limit", budget]
    with server(*command) as (port, pid), ThreadPoolExecutor(SOAK_CLIENTS) as pool:
        deadline = time.monotonic() + seconds
        clients = [pool.submit(soak_client, port, n, cases, deadline) for n in range(SOAK_CLIENTS)]
        peaks = []
        for _ in range(8):
            wait(clients, timeout=seconds / 8)
            peaks.append(round(resident_bytes(pid, "VmHWM") / 1e6))
        outcomes = sum((client.result() for client in clients), Counter[str]())
        peak = resident_bytes(pid, "VmHWM")
        with call(port, "/metrics") as response:
            loads = int(response.read().partition(b"\npyengine_model_loads_total")[2].split()[0])
    equal = ", ".join(f"{outcomes[name]} of {name}" for name in sources)
    print(f"replies that equal the one given alone: {equal}; {outcomes['left']} clients left")
    print(f"  {outcomes['unequal']} unequal, {outcomes['lost']} lost (target: none)")
    print(f"  {loads} loads (target: more than {len(sources)}, or nothing was unloaded)")
    print(f"  peak resident memory: {peak / 1e6:.0f} MB (target: at most {budget / 1e6:.0f})")
    print(f"  the peak after each eighth of the run: {peaks} MB")
    if outcomes["unequal"] or outcomes["lost"] or loads <= len(sources) or peak > budget:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=128, help="in each timed reply")
    parser.add_argument("--soak", type=float, nargs="?", const=600, metavar="SECONDS")
    parser.add_argument("--embedder", default=EMBEDDER)
    parser.add_argument("--reranker", default=RERANKER)
    parser.add_argument("--budget", type=int, metavar="MB", help="default: the chat model's need")
    args = parser.parse_args()
    info = pyengine.inspect(args.model, context_length=4096)
    threads = args.threads or info.threads
    if args.soak:
        sources = {"talk": args.model, "find": args.embedder, "rank": args.reranker}
        budget = args.budget * 10**6 if args.budget else info.memory.total + SERVER_BYTES
        soak(sources, threads, args.soak, budget)
    else:
        speed(args.model, threads, args.tokens)


if __name__ == "__main__":
    main()
