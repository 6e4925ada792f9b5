"""What a generation gives back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from pyengine.sampling import Logprob
    from pyengine.text.tools import ToolCall

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls", "cancelled"]


class Delta(NamedTuple):
    """What has been added to a reply. Any of it may be empty."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt's, how many did not have to be computed
    completion_tokens: int
    reasoning_tokens: int  # of the completion's


@dataclass(frozen=True)
class Timings:
    first_token_seconds: float  # from the call, so with rendering, queueing and reading caches
    prefill_seconds: float
    decode_seconds: float  # from the first token to the last
    prefill_tokens_per_second: float  # of the tokens that were not cached
    decode_tokens_per_second: float
    drafted_tokens: int
    accepted_tokens: int  # of the drafted ones


@dataclass(frozen=True)
class Reply:
    """A finished generation. It prints as its text."""

    text: str
    tokens: list[int]  # all that were generated, but for the end token
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    reasoning: str | None
    tool_calls: list[ToolCall]
    logprobs: list[Logprob] | None  # one for each token, if they were asked for
    parsed: Any  # the value, if there was a schema and the reply was not cut off
    dropped_messages: int  # by overflow="trim"

    def __str__(self) -> str:
        return self.text

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        return message


def merged(deltas: list[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        tuple(call for delta in deltas for call in delta.tool_calls),
        tuple(logprob for delta in deltas for logprob in delta.logprobs),
    )
