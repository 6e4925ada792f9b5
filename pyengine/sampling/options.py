"""The options of a generation, defined once for the API, the command and the server."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from types import GenericAlias
from typing import Annotated, Any, Literal, TypedDict, cast, get_origin, get_type_hints

from pyengine.arguments import hint_for


@dataclass(frozen=True)
class Grammar:
    """A context-free grammar for `schema=`, in llguidance's Lark syntax or llama.cpp's GBNF."""

    text: str


Schema = Mapping[str, Any] | type | GenericAlias | re.Pattern[str] | Sequence[str] | Grammar
Tool = Mapping[str, Any] | Callable[..., Any]

# Every step searches a reply for each stop string, while other calls wait.
MOST_STOPS = 64
LONGEST_STOP = 1000  # characters
MOST_ALTERNATIVES = 100  # of logprobs

_CHAT_ONLY = "needs a conversation"
# What other libraries take as options.
_ELSEWHERE = {
    "stream": "call chat_stream or generate_stream",
    "response_format": "use schema",
    "grammar": "use schema=pyengine.Grammar(text)",
    "top_logprobs": "use logprobs=N",
    "functions function_call": "use tools and tool_choice",
    "max_new_tokens max_completion_tokens n_predict": "use max_tokens",
    "repetition_penalty": "use repeat_penalty",
    "chat_template_kwargs": "use template_args",
    "stopping_criteria": "use stop, or close a stream",
    "logits_processor": "use logit_bias or schema",
    "echo": "call score for the prompt's log-probabilities",
    "mirostat_mode mirostat_tau mirostat_eta tfs_z typical_p": "use top_k, top_p or min_p",
}


@dataclass(frozen=True)
class Option:
    """What a front end needs to offer an option, and how its values are checked.

    `kind` is int, float, bool or str for a scalar, list for one or more strings, and object for
    a structure that a front end takes as JSON. `accepts` says in words what `check` lets through.
    """

    help: str
    default: Any
    kind: type
    accepts: str
    check: Callable[[Any], Any]
    choices: tuple[str, ...] = ()
    chat_only: bool = False


def _require(value: Any, *kinds: type) -> Any:
    if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
        raise TypeError
    return value


def _number(help: str, default: Any, kind: type, low: float, high: float = math.inf) -> Option:
    def check(value: Any) -> Any:
        if not low <= _require(value, Integral if kind is int else Real) <= min(high, 1e30):
            raise ValueError
        return kind(value)

    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    noun = "an integer" if kind is int else "a finite number"
    return Option(help, default, kind, f"{noun} {span}", check)


def _switch(help: str, default: bool) -> Option:
    return Option(help, default, bool, "true or false", lambda value: _require(value, bool))


def _choice(help: str, *choices: str) -> Option:
    def check(value: Any) -> Any:
        return choices[choices.index(_require(value, str))]

    return Option(help, choices[0], str, " or ".join(map(repr, choices)), check, choices)


def _check_stops(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(_require(value, Sequence))
    if len(stops) > MOST_STOPS:
        raise ValueError
    if not all(0 < len(_require(stop, str)) <= LONGEST_STOP for stop in stops):
        raise ValueError
    return stops


def _check_biases(value: Any) -> dict[int, float]:
    # JSON has only string keys, so "15" names a token as 15 does.
    biases = {
        int(_require(token, Integral, str)): float(_require(bias, Real))
        for token, bias in _require(value, Mapping).items()
    }
    if not all(abs(bias) <= 1e6 or bias == -math.inf for bias in biases.values()):
        raise ValueError
    return biases


def _check_schema(value: Any) -> Any:
    if get_origin(value):  # such as list[City] or typing.List[City]
        return value
    return _require(value, Mapping, type, re.Pattern, list, tuple, Grammar)


def _check_tools(value: Any) -> tuple[Tool, ...]:
    return tuple(t if callable(t) else _require(t, Mapping) for t in _require(value, list, tuple))


def _check_variables(value: Any) -> dict[str, Any]:
    return {_require(name, str): item for name, item in _require(value, Mapping).items()}


class Options(TypedDict, total=False):
    """The keywords of `chat`, `generate` and their streams and batches. None means unset."""

    max_tokens: Annotated[
        int | None,
        _number("Most tokens to generate; unset, until the turn or context ends", None, int, 0),
    ]
    temperature: Annotated[
        float, _number("Divides the logits; 0 always takes the likeliest token", 0.8, float, 0)
    ]
    top_k: Annotated[int, _number("Keep only the k likeliest tokens; 0 keeps all", 40, int, 0)]
    top_p: Annotated[
        float, _number("Keep the fewest tokens whose probabilities reach p", 0.95, float, 0, 1)
    ]
    min_p: Annotated[
        float, _number("Drop tokens less than p times as likely as the best", 0.0, float, 0, 1)
    ]
    repeat_penalty: Annotated[
        float, _number("Scales down the logits of recent tokens; 1 is off", 1.0, float, 0.01, 100)
    ]
    repeat_last_n: Annotated[
        int, _number("How many tokens are recent, the prompt's included; -1 is all", 64, int, -1)
    ]
    presence_penalty: Annotated[
        float, _number("Taken from the logit of each token already in the reply", 0.0, float, -2, 2)
    ]
    frequency_penalty: Annotated[
        float, _number("Taken from a logit for each time it is in the reply", 0.0, float, -2, 2)
    ]
    logit_bias: Annotated[
        Mapping[int, float],
        Option(
            "Added to the logits of the given tokens; -inf bans one",
            {},
            object,
            "a mapping of token ids to numbers from -1e6 to 1e6, or -inf",
            _check_biases,
        ),
    ]
    seed: Annotated[
        int | None,
        _number("Makes the reply repeatable; unset, a fresh one", None, int, -(2**63), 2**64 - 1),
    ]
    stop: Annotated[
        str | Sequence[str],
        Option(
            "End the reply before any of these strings",
            (),
            list,
            f"a string or a list of up to {MOST_STOPS}, each of 1 to {LONGEST_STOP} characters",
            _check_stops,
        ),
    ]
    ignore_eos: Annotated[bool, _switch("Go on past the model's end tokens", False)]
    logprobs: Annotated[
        int | None,
        _number(
            "Report each token's log-probability, and this many best",
            None,
            int,
            0,
            MOST_ALTERNATIVES,
        ),
    ]
    schema: Annotated[
        Schema | None,
        Option(
            "Constrain the reply to this form, and parse it",
            None,
            object,
            "a JSON Schema as a dict, a pydantic model, a dataclass, a re.compile(pattern), "
            "a list of choices or a pyengine.Grammar(text)",
            _check_schema,
        ),
    ]
    tools: Annotated[
        Sequence[Tool],
        Option(
            "Functions that the model may call",
            (),
            object,
            "a list of OpenAI-style definitions or typed functions",
            _check_tools,
        ),
        _CHAT_ONLY,
    ]
    tool_choice: Annotated[
        str | Mapping[str, Any],
        Option(
            "Whether the model may call a tool, or must, and which",
            "auto",
            str,
            "'auto', 'none', 'required', a tool's name or OpenAI's object that names one",
            lambda value: _require(value, str, Mapping),
        ),
        _CHAT_ONLY,
    ]
    parallel_tool_calls: Annotated[
        bool, _switch("Allow several tool calls in one reply", True), _CHAT_ONLY
    ]
    template_args: Annotated[
        Mapping[str, Any],
        Option(
            "Variables for the chat template, such as enable_thinking",
            {},
            object,
            "a mapping of names to values",
            _check_variables,
        ),
        _CHAT_ONLY,
    ]
    continue_final_message: Annotated[
        bool,
        _switch("Go on with the chat's last message, which the assistant has begun", False),
        _CHAT_ONLY,
    ]
    overflow: Annotated[
        Literal["error", "trim"],
        _choice("When a chat outgrows the context: raise, or drop old turns", "error", "trim"),
        _CHAT_ONLY,
    ]
    cache: Annotated[bool, _switch("Reuse what other calls computed, and keep for them", True)]
    cache_scope: Annotated[
        str | None,
        Option(
            "Share cached prompts only within this scope, and only in whole pages and messages",
            None,
            str,
            "a string",
            lambda value: _require(value, str),
        ),
    ]
    speculate: Annotated[bool, _switch("Check drafts in one step; the reply is the same", True)]


OPTIONS: Mapping[str, Option] = {
    name: replace(hint.__metadata__[0], chat_only=_CHAT_ONLY in hint.__metadata__)
    for name, hint in get_type_hints(Options, include_extras=True).items()
}


def check_option(name: str, value: object) -> Any:
    """The value in its normal form, or a TypeError or ValueError that names the option."""
    if name not in OPTIONS:
        raise TypeError(f"unknown option {name!r}; {hint_for(name, OPTIONS, _ELSEWHERE)}")
    option = OPTIONS[name]
    try:
        return None if value is None else option.check(value)
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name} must be {option.accepts}, not {value!r:.80}") from None


def resolve_options(
    given: Mapping[str, object], recommended: Options | None = None, *, chat: bool = True
) -> Options:
    """Every option, checked: the caller's value, else the model's, else the default."""
    checked = {name: check_option(name, value) for name, value in given.items()}
    options = {name: option.default for name, option in OPTIONS.items()} | dict(recommended or {})
    options |= {name: value for name, value in checked.items() if value is not None}
    for name, option in OPTIONS.items():
        if option.chat_only and not chat and options[name] != option.default:
            raise ValueError(f"{name} {_CHAT_ONLY}: use chat rather than generate")
    if options["ignore_eos"] and (options["schema"] is not None or options["tools"]):
        raise ValueError("ignore_eos cannot go with schema or tools, which decide where to end")
    if options["stop"] and options["schema"] is not None:
        raise ValueError("stop cannot go with schema: a stop string would cut the value short")
    if not options["tools"] and options["tool_choice"] not in ("auto", "none"):
        raise ValueError(f"tool_choice={options['tool_choice']!r} needs tools")
    free = options["schema"] is None and options["tool_choice"] in ("auto", "none")
    if options["continue_final_message"] and not free:
        raise ValueError(
            "continue_final_message cannot go with schema or a required tool call, "
            "which decide how the reply starts"
        )
    return cast(Options, options)
