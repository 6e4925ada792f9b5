"""Dropping the oldest turns of a chat that has outgrown the context."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile

from pyengine.text import Conversation, Message, Messages, Prompt, Tokenizer

_MESSAGE_FRAME = 5  # about how many tokens a template puts around a message


def trimmed(
    messages: Messages,
    render: Callable[[Messages], Prompt],
    tokenizer: Tokenizer,
    context_length: int,
    max_tokens: int | None,
) -> tuple[Prompt, int]:
    """A prompt that leaves room for a reply if any does, and how many messages it lacks."""
    reply_room = context_length // 4 if max_tokens is None else max_tokens
    budget = context_length - min(reply_room, context_length // 2)
    messages = Conversation.of(messages)
    prompt = render(messages)
    dropped = 0
    if len(prompt.tokens) <= budget:
        return prompt, dropped
    system = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    history = messages[len(system) :]
    sizes = [len(tokenizer.encode(each["content"])) + _MESSAGE_FRAME for each in history]
    for dropped in _cuts(history, sizes, stride=context_length // 3, most_kept=2 * budget):
        prompt = render(Conversation([*system, *history[dropped:]]))
        if len(prompt.tokens) <= budget:
            break
    return prompt, dropped


def _cuts(
    history: Sequence[Message], sizes: list[int], stride: int, most_kept: int
) -> Iterator[int]:
    """Starts of turns that lie `stride` tokens apart, and then that of the last turn.

    They are counted from the start of the chat, so they stay put as it grows: the same prefix
    serves every turn until the next cut is needed.
    """
    turns = [index for index, message in enumerate(history) if message["role"] == "user"]
    starts = set(turns)
    left = sum(sizes)
    since_cut = 0
    for index, size in enumerate(sizes):
        if index in starts and index > 0 and (since_cut >= stride or index == turns[-1]):
            since_cut = 0
            if left <= most_kept or index == turns[-1]:
                yield index
        since_cut += size
        left -= size
