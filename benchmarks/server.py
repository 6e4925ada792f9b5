"""The server's speed, and its soundness under load. All traffic stays on loopback.

python -m benchmarks.server MODEL.gguf           one stream, and eight clients at once
python -m benchmarks.server MODEL.gguf --soak    32 clients for two minutes, a third leaving
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from typing import Any

import pyengine
from benchmarks.chats import ESSAYS

LOOPBACK = "127.0.0.1"
SOAK_CLIENTS = 32
SOAK_REQUESTS_EACH = 2000

Json = dict[str, Any]


def conversation(number: int) -> list[Json]:
    return [{"role": "user", "content": f"{number}. {ESSAYS[number % len(ESSAYS)]}"}]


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
        with suppress(ConnectionRefusedError), post(port, 0, max_tokens=1):
            return
        time.sleep(0.2)
    raise RuntimeError(f"the server did not start: {process.args!r}")


@contextmanager
def post(port: int, number: int, **options: object) -> Iterator[HTTPResponse]:
    body = json.dumps({"messages": conversation(number), **options})
    with closing(HTTPConnection(LOOPBACK, port, timeout=120)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", body, headers)
        with connection.getresponse() as response:
            if response.status != 200:
                raise ConnectionError(f"status {response.status}: {response.read()!r}")
            yield response


def pieces(response: HTTPResponse) -> Iterator[str]:
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line == b"event: error\n":
            break
        if not line.strip():
            continue
        [choice] = json.loads(line.removeprefix(b"data: "))["choices"]
        if content := choice["delta"].get("content"):
            yield content
    raise ConnectionError("the stream broke off")


def one_stream(model: pyengine.Model, port: int, tokens: int) -> None:
    options: Json = {"max_tokens": tokens, "ignore_eos": True, "seed": 0, "cache": False}
    api_rates = []
    http_rates = []
    for _ in range(5):  # in turn, so that a change of load falls on both
        start = time.perf_counter()
        direct = "".join(model.chat_stream(conversation(0), speculate=False, **options))
        middle = time.perf_counter()
        with post(port, 0, stream=True, **options) as response:
            if "".join(pieces(response)) != direct:
                raise RuntimeError("the server's reply differs from the API's")
        api_rates.append(tokens / (middle - start))
        http_rates.append(tokens / (time.perf_counter() - middle))
    over_http = statistics.median(http_rates)
    in_python = statistics.median(api_rates)
    print(f"one stream: {over_http:.1f} tokens/s over HTTP, {in_python:.1f} from the Python API")
    print(f"  {over_http / in_python:.1%} (target: at least 95%)")


def eight_clients(port: int, tokens: int) -> float:
    """Tokens per second, all told, from the first request to the last reply."""

    def ask(number: int) -> int:
        with post(port, number, max_tokens=tokens, temperature=0) as response:
            return int(json.load(response)["usage"]["completion_tokens"])

    start = time.perf_counter()
    with ThreadPoolExecutor(8) as pool:
        return sum(pool.map(ask, range(1, 9))) / (time.perf_counter() - start)


def speed(path: str, threads: int, tokens: int) -> None:
    command = ["pyengine", "serve", "-m", path, "--threads", threads, "--no-speculate"]
    with pyengine.load(path, threads=threads) as model, server(*command) as (port, _):
        one_stream(model, port, tokens)
        ours = eight_clients(port, tokens)
    flags = ["--n_threads", threads, "--n_threads_batch", threads, "--verbose", False]
    flags += ["--logits_all", False, "--interrupt_requests", False]  # its quickest settings
    with server("llama_cpp.server", "--model", path, *flags) as (port, _):
        theirs = eight_clients(port, tokens)
    print(f"eight clients: {ours:.1f} tokens/s, {theirs:.1f} from llama-cpp-python's server")
    print(f"  {ours / theirs:.2f}x (target: at least 3x)")


def soak_client(port: int, client: int, alone: list[str], deadline: float) -> Counter[str]:
    outcomes = Counter[str]()
    for turn in range(client, client + SOAK_REQUESTS_EACH):
        if time.monotonic() > deadline:
            break
        number = turn % len(alone)
        try:
            with post(port, number, **soak_options(number)) as response:
                if turn % 3 == 0:
                    next(pieces(response))
                    outcomes["left"] += 1
                elif "".join(pieces(response)) == alone[number]:
                    outcomes["equal"] += 1
                else:
                    outcomes["unequal"] += 1
        except OSError:
            outcomes["dropped"] += 1
    return outcomes


def soak_options(number: int) -> Json:
    return {"stream": True, "seed": number, "max_tokens": 16 + number % 16, "ignore_eos": True}


def private_megabytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return round(int(status.partition("RssAnon:")[2].split()[0]) * 1024 / 1e6)


def soak(path: str, threads: int, seconds: float) -> None:
    with server("pyengine", "serve", "-m", path, "--threads", threads) as (port, pid):
        alone = []
        memory = []
        for number in range(SOAK_CLIENTS):
            with post(port, number, cache=False, **soak_options(number)) as response:
                alone.append("".join(pieces(response)))
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(SOAK_CLIENTS) as pool:
            clients = [
                pool.submit(soak_client, port, n, alone, deadline) for n in range(SOAK_CLIENTS)
            ]
            for _ in range(8):
                wait(clients, timeout=seconds / 8)
                memory.append(private_megabytes(pid))
    outcomes = sum((client.result() for client in clients), Counter[str]())
    print(f"{outcomes['equal']} replies equal the one given alone; {outcomes['left']} clients left")
    print(f"  {outcomes['unequal']} unequal, {outcomes['dropped']} dropped (target: none)")
    print(f"  private memory at each eighth of the run: {memory} MB (target: level)")
    if outcomes["unequal"] or outcomes["dropped"]:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=128, help="in each timed reply")
    parser.add_argument("--soak", type=float, nargs="?", const=120, metavar="SECONDS")
    args = parser.parse_args()
    threads = args.threads or pyengine.inspect(args.model).threads
    if args.soak:
        soak(args.model, threads, args.soak)
    else:
        speed(args.model, threads, args.tokens)


if __name__ == "__main__":
    main()
