"""Showing a reply as it comes, and how fast it came."""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TextIO

import pyengine
from pyengine.cli import terminal, values

Message = dict[str, Any]
Writer = Callable[[str], None]

_ENDINGS = {"length": "; cut off", "cancelled": "; stopped"}


def system_message(text: str) -> str:
    if values.names_a_file(text):
        terminal.note(f'{text} is taken as words. For its text, use --system "$(cat FILE)".')
    return text


def conversation(system: str | None, turns: list[Message]) -> list[Message]:
    return [{"role": "system", "content": system}, *turns] if system else turns


def show(stream: pyengine.Stream, wrap: bool = False) -> pyengine.Reply:
    """The answer and tool calls go to stdout; reasoning and log-probabilities go to stderr."""
    with stream:
        _show_deltas(stream, wrap)
        reply = stream.reply
    for call in reply.tool_calls:
        terminal.say(json.dumps(call.as_dict(), ensure_ascii=False))
    for entry in reply.logprobs or ():
        best = "".join(f"  {other.text!r} {other.logprob:.3f}" for other in entry.top)
        terminal.note(f"{entry.logprob:8.3f} {entry.text!r:16}{best}")
    return reply


def _show_deltas(stream: pyengine.Stream, wrap: bool) -> None:
    thoughts = _writer(sys.stderr, terminal.DIM, wrap)
    answer = _writer(sys.stdout, "", wrap)
    unfinished: Writer | None = None  # the output whose last line is still open
    try:
        for delta in stream.deltas:
            for write, text in [(thoughts, delta.reasoning), (answer, delta.text)]:
                if not text:
                    continue
                if unfinished and unfinished is not write:
                    unfinished("\n")
                unfinished = None if text.endswith("\n") else write
                write(text)
    finally:
        if unfinished:
            unfinished("\n")


def _writer(output: TextIO, style: str, wrap: bool) -> Writer:
    if wrap:
        return terminal.WordWrap(output, style).write
    return partial(terminal.write, output, style=style)


def show_statistics(reply: pyengine.Reply) -> None:
    usage = reply.usage
    timings = reply.timings
    cached = f" ({usage.cached_tokens} cached)" if usage.cached_tokens else ""
    prompt = f"{_tokens(usage.prompt_tokens)}{cached}{_speed(timings.prefill_tokens_per_second)}"
    answer = f"{_tokens(usage.completion_tokens)}{_speed(timings.decode_tokens_per_second)}"
    terminal.note(f"prompt: {prompt}; reply: {answer}{_ENDINGS.get(reply.finish_reason, '')}")


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"


def _speed(tokens_per_second: float) -> str:
    """A reply that came in one step has no speed."""
    return f", {tokens_per_second:.1f} tokens/s" if tokens_per_second else ""
