"""The one table of request fields: what each means here, in every client's spelling.

A field is honoured if the engine can do what it asks. A hint is accepted, since the answer means
the same without it. Only a value that would change the meaning of the answer is refused.
"""

import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import pyengine
from pyengine.server.errors import ApiError, Json
from pyengine.server.logs import OnceEach

log = logging.getLogger(__name__)
log.addFilter(OnceEach())

MAX_FIELDS = 256

# Clients that differ in any of these never share cached prompts.
_CACHE_LABELS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt", "cache_scope")

_NUMBER = (int, float)
_LARK_ESCAPES = {"/": r"\/", "\n": r"\n"}
_JSON_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True)
class Rule:
    """`meaning` gives the fields that a value stands for, or raises ValueError with a reason.

    Those are generation options, or fields that an endpoint declares. An option that is None turns
    the server's default off. No `kinds` means that a value may be of any JSON type.
    """

    meaning: Callable[[Any], Json]
    kinds: tuple[type, ...] = ()


def hint(*kinds: type) -> Rule:
    return Rule(lambda value: {}, kinds)


def same_as(name: str, *kinds: type) -> Rule:
    return Rule(lambda value: {name: value}, kinds)


def refused(reason: str, *harmless: object) -> Rule:
    """Something that the engine cannot do. The `harmless` values do not ask for it."""

    def meaning(value: object) -> Json:
        if value not in harmless:
            raise ValueError(reason)
        return {}

    return Rule(meaning)


def _no_sampler(*off: object) -> Rule:
    return refused(f"this sampler is not supported; {off[0]} turns it off", *off)


def _max_tokens(count: int) -> Json:
    return {"max_tokens": None if count == -1 else count}


def _stop(stops: str | list[object]) -> Json:
    """Settings forms send an empty string for a box that was left blank."""
    return {"stop": [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop != ""]}


def _logit_bias(biases: Json | list[Any]) -> Json:
    """llama.cpp takes pairs too, and false for a token that is banned."""
    pairs = dict(biases).items()
    return {
        "logit_bias": {token: float("-inf") if bias is False else bias for token, bias in pairs}
    }


def _logprobs(wanted: bool | int) -> Json:
    """A switch in a chat, but the number of alternatives in a completion."""
    if isinstance(wanted, bool):
        return {"logprobs": 0 if wanted else None}
    return {"logprobs": wanted}


def _alternatives(count: int) -> Json:
    return {"logprobs": count} if count else {}


def _include(extras: list[object]) -> Json:
    """The other extras belong to built-in tools, or to reasoning, which is always sent in full."""
    if not all(isinstance(extra, str) for extra in extras):
        raise ValueError("must be a list of strings")
    return {"logprobs": 0} if "message.output_text.logprobs" in extras else {}


def _output_format(form: Json) -> Json:
    """A chat nests its schema. Responses, llama.cpp and llama-cpp-python put it beside the type."""
    kind = form.get("type") or "text"
    nested = form.get("json_schema")
    schema = (nested if isinstance(nested, dict) else form).get("schema")
    if kind == "text" and schema is None:
        return {"schema": None}
    if kind == "json_object":
        return {"schema": schema or {"type": "object"}}
    if kind == "json_schema" and schema is not None:
        return {"schema": schema}
    raise ValueError("the type must be 'text', 'json_object', or 'json_schema' with a schema")


def _ollama_format(form: Json | str) -> Json:
    if form == "json":
        return {"schema": {"type": "object"}}
    if form and isinstance(form, str):
        raise ValueError("must be 'json' or a JSON schema")
    return {"schema": form} if form else {}


def _json_schema(schema: Json | str) -> Json:
    return {"schema": json.loads(schema) if isinstance(schema, str) else schema}


def _regex(pattern: str) -> Json:
    """As a grammar, which takes linear time. Python's `re` could backtrack without end."""
    escaped = re.sub(r"\\.|[/\n]", lambda part: _LARK_ESCAPES.get(part[0], part[0]), pattern)
    return _grammar(f"start: /{escaped}/")


def _grammar(text: str) -> Json:
    return {"schema": pyengine.Grammar(text)} if text else {}


def _think(wanted: bool | str) -> Json:
    return {"enable_thinking" if isinstance(wanted, bool) else "reasoning_effort": wanted}


def _thinking_budget(tokens: int) -> Json:
    return {"enable_thinking": False} if tokens == 0 else {}


def _truncation(strategy: str) -> Json:
    if strategy not in ("auto", "disabled"):
        raise ValueError("must be 'auto' or 'disabled'")
    return {"overflow": "trim" if strategy == "auto" else "error"}


_NOTHING_IS_STORED = "nothing is stored here; send the whole conversation each time"
_TEXT_ONLY = "this server writes only text"
_OLLAMA_RUNNER = (
    "num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "num_thread", "draft_num_predict",
    "numa", "low_vram", "f16_kv", "use_mmap", "use_mlock", "logits_all", "vocab_only",
    "embedding_only", "shift",
)  # fmt: skip
_NO_BEAMS = "replies are sampled, not searched for; n gives several"

# A field that an endpoint declares, such as `messages` or a completion's `echo`, is read there. A
# generation option that has no row is taken under its own name. Members of objects have dots.
FIELDS: dict[str, Rule] = {
    # Length and sampling
    "max_tokens": Rule(_max_tokens, (int,)),
    "max_completion_tokens": Rule(_max_tokens, (int,)),
    "max_output_tokens": Rule(_max_tokens, (int,)),
    "max_new_tokens": Rule(_max_tokens, (int,)),
    "n_predict": Rule(_max_tokens, (int,)),
    "num_predict": Rule(lambda count: _max_tokens(-1 if count == -2 else count), (int,)),
    "prompt_cache_options.prewarm": Rule(lambda on: {"max_tokens": 0} if on else {}, (bool,)),
    "seed": Rule(lambda seed: {"seed": None if seed == -1 else seed}),
    "top_k": Rule(lambda count: {"top_k": 0 if count == -1 else count}),
    "repetition_penalty": same_as("repeat_penalty"),
    "stop": Rule(_stop, (str, list)),
    "logit_bias": Rule(_logit_bias, (dict, list)),
    "logprobs": Rule(_logprobs),
    "top_logprobs": Rule(_alternatives, (int,)),
    "n_probs": Rule(_alternatives, (int,)),
    "include": Rule(_include, (list,)),
    # The form of the reply
    "response_format": Rule(_output_format, (dict,)),
    "text.format": Rule(_output_format, (dict,)),
    "json_schema": Rule(_json_schema, (dict, str)),
    "format": Rule(_ollama_format, (dict, str)),
    "guided_json": Rule(_json_schema, (dict, str)),
    "structured_outputs.json": Rule(_json_schema, (dict, str)),
    "structured_outputs.json_object": Rule(lambda on: {"schema": {"type": "object"}} if on else {}),
    "guided_regex": Rule(_regex, (str,)),
    "structured_outputs.regex": Rule(_regex, (str,)),
    "guided_choice": same_as("schema", list),
    "structured_outputs.choice": same_as("schema", list),
    "grammar": Rule(_grammar, (str,)),
    "guided_grammar": Rule(_grammar, (str,)),
    "structured_outputs.grammar": Rule(_grammar, (str,)),
    # Thinking, and the prompt
    "reasoning_effort": same_as("reasoning_effort", str),
    "reasoning.effort": same_as("reasoning_effort", str),
    "enable_thinking": same_as("enable_thinking", bool),
    "reasoning.enabled": same_as("enable_thinking", bool),
    "think": Rule(_think, (bool, str)),
    "thinking.type": Rule(lambda kind: {"enable_thinking": kind != "disabled"}, (str,)),
    "thinking_budget_tokens": Rule(_thinking_budget, (int,)),
    "thinking_token_budget": Rule(_thinking_budget, (int,)),
    "reasoning_budget": Rule(_thinking_budget, (int,)),
    "chat_template_kwargs": same_as("template_args"),
    "add_generation_prompt": Rule(
        lambda on: {} if on else {"continue_final_message": True}, (bool,)
    ),
    "truncation": Rule(_truncation, (str,)),
    "cache_prompt": same_as("cache"),
    # Streams
    "stream_options.include_usage": same_as("include_usage", bool),
    "stream_options.continuous_usage_stats": same_as("continuous_usage_stats", bool),
    "stream_options.include_obfuscation": hint(bool),
    # Labels
    **dict.fromkeys(_CACHE_LABELS, hint(str, int, dict)),
    "metadata": hint(dict),
    "client_metadata": hint(dict),
    "request_id": hint(str),
    # Hints on style and reasoning
    "verbosity": hint(str),
    "text.verbosity": hint(str),
    "reasoning.summary": hint(str),
    "reasoning.generate_summary": hint(str),
    "reasoning.context": hint(str),
    "reasoning.mode": hint(str),
    "reasoning.exclude": hint(bool),
    "reasoning.max_tokens": hint(int),
    "thinking.budget_tokens": hint(int),
    "reasoning_format": hint(str),
    "include_reasoning": hint(bool),
    "spaces_between_special_tokens": hint(bool),
    "structured_outputs.disable_any_whitespace": hint(bool),
    # Hints on where, when and how fast the work is done
    "service_tier": hint(str),
    "priority": hint(int),
    "store": hint(bool),
    "storage_routing": hint(dict),
    "access_programs": hint(dict),
    "background_options": hint(dict),
    "prediction": hint(dict),
    "prompt_cache_retention": hint(str),
    "prompt_cache_options.mode": hint(str),
    "prompt_cache_options.ttl": hint(str),
    "guided_decoding_backend": hint(str),
    "keep_alive": hint(str, *_NUMBER),
    **dict.fromkeys(_OLLAMA_RUNNER, hint(int, bool)),
    "id_slot": hint(int),
    "n_keep": hint(int),
    "n_cache_reuse": hint(int),
    "timings_per_token": hint(bool),
    "return_progress": hint(bool),
    # Settings of features that are off, or refused below
    "context_management": hint(list, dict),
    "max_tool_calls": hint(int),  # it counts only the calls of built-in tools
    "image": hint(dict),
    "penalize_newline": hint(bool),  # Ollama still documents it, and has stopped reading it
    "samplers": hint(list, str),
    "min_keep": hint(int),
    "dynatemp_exponent": hint(*_NUMBER),
    "mirostat_tau": hint(*_NUMBER),
    "mirostat_eta": hint(*_NUMBER),
    "xtc_threshold": hint(*_NUMBER),
    "dry_base": hint(*_NUMBER),
    "dry_allowed_length": hint(int),
    "dry_penalty_last_n": hint(int),
    "dry_sequence_breakers": hint(list, str),
    # What the engine cannot do
    "previous_response_id": refused(_NOTHING_IS_STORED, ""),
    "conversation": refused(_NOTHING_IS_STORED),
    "prompt": refused("only /v1/completions takes a prompt, and no prompts are stored here"),
    "background": refused("nothing is stored here; wait for the response, or stream it", False),
    "modalities": refused(_TEXT_ONLY, ["text"], []),
    "audio": refused(_TEXT_ONLY),
    "moderation": refused("this server has no moderation model"),
    "web_search_options": refused("this server cannot search the web; offer a function that does"),
    "documents": refused("put the documents in a message, or in chat_template_kwargs", []),
    "chat_template": refused("start the server with --chat-template", ""),
    "template": refused("start the server with --chat-template, or send a raw prompt", ""),
    "lora": refused("start the server with --lora", []),
    "suffix": refused("put the model's own fill-in-the-middle tokens in the prompt", ""),
    "n": refused("this endpoint gives one answer", 1),
    "stream": refused("this endpoint does not stream", False),
    "echo": refused("only /v1/completions repeats its prompt", False),
    "prompt_logprobs": refused("ask /v1/completions for echo with logprobs"),
    "add_special_tokens": refused("the chat template decides on special tokens", False),
    "skip_special_tokens": refused("control tokens are never part of a reply's text", True),
    "include_stop_str_in_output": refused("a reply always ends before its stop string", False),
    "stop_token_ids": refused("use stop, or start the server with --eos", []),
    "min_tokens": refused("there is no least length; ignore_eos goes on to max_tokens", 0),
    "bad_words": refused("logit_bias can ban tokens", []),
    "logit_bias_type": refused("logit_bias takes token ids", "input_ids"),
    "truncate_prompt_tokens": refused("prompts are never cut; see the option overflow", -1),
    "rank_fields": refused("only the text of a document is read", ["text"], []),
    "normalize": refused("embeddings always have a length of 1", True),
    "do_sample": refused("a temperature of 0 takes the likeliest token", True),
    "best_of": refused(_NO_BEAMS, 1),
    "n_cmpl": refused("use n", 1),
    "use_beam_search": refused(_NO_BEAMS, False),
    "length_penalty": refused(_NO_BEAMS, 1),
    "typical_p": _no_sampler(1),
    "tfs_z": _no_sampler(1),
    "top_a": _no_sampler(0),
    "top_n_sigma": _no_sampler(-1, 0),
    "dynatemp_range": _no_sampler(0),
    "mirostat": _no_sampler(0),
    "mirostat_mode": _no_sampler(0),
    "xtc_probability": _no_sampler(0),
    "dry_multiplier": _no_sampler(0),
}

_OBJECTS = {name.partition(".")[0] for name in FIELDS if "." in name}
_WRAPPERS = ("options", "extra_body")  # their members count as fields of the body itself
# Both limits hold when the smaller one does, and more alternatives include fewer.
_RECONCILED: dict[str, Callable[[int, int], int]] = {"max_tokens": min, "logprobs": max}
# Clients gain fields all the time. One that is not in the table is a hint, unless it is named so.
_SOUNDS_LIKE_AN_OPTION = re.compile(
    "penalt|temp|top_|_p$|sampl|stop|token|logit|logprob|guided|structur|grammar|schema|format|tool"
)


def translate(given: Json, declared: Collection[str]) -> Json:
    """A body in the server's own words: the `declared` fields and checked generation options."""
    members = list(_members(given))
    if len(members) > MAX_FIELDS:
        raise ApiError(400, f"the body has {len(members)} fields; the limit is {MAX_FIELDS}")
    fields: Json = {}
    sources: dict[str, str] = {}
    for source, value in members:
        param = source.partition(".")[0]
        for name, meant in _checked_meaning(source, value, declared, param).items():
            earlier = fields.get(name)
            if earlier is None:
                fields[name] = meant
                sources[name] = source
            elif meant is not None and name in _RECONCILED:
                fields[name] = _RECONCILED[name](earlier, meant)
            elif meant is not None and meant != earlier:
                raise ApiError(400, f"{source} contradicts {sources[name]}", param)
    return fields


def cache_labels(given: Json) -> list[object]:
    members = dict(_members(given))
    return [members.get(name) for name in _CACHE_LABELS]


def _members(given: Json) -> Iterator[tuple[str, object]]:
    """Each field, and each member of the objects that the table looks into. Null means unset."""
    for name, value in given.items():
        if value is None:
            continue
        if name not in _OBJECTS and name not in _WRAPPERS:
            yield name, value
        elif not isinstance(value, dict):
            raise ApiError(400, f"{name}: must be an object", name)
        elif name in _WRAPPERS:
            yield from _members(value)
        else:
            yield from _members({f"{name}.{member}": item for member, item in value.items()})


def _checked_meaning(source: str, value: object, declared: Collection[str], param: str) -> Json:
    if source in declared:
        return {source: value}
    try:
        meant = _meaning(source, value, declared)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ApiError(400, f"{source:.100}: {error}", param) from None
    for name, option_value in meant.items():
        if name in pyengine.OPTIONS and option_value is not None:
            option = pyengine.OPTIONS[name]
            try:
                option.check(option_value)
            except (TypeError, ValueError, OverflowError):
                raise ApiError(400, f"{source} must be {option.accepts}", param) from None
    return meant


def _meaning(name: str, value: object, declared: Collection[str]) -> Json:
    if rule := FIELDS.get(name):
        if rule.kinds and type(value) not in rule.kinds:
            raise TypeError(f"must be {' or '.join(_JSON_NAMES[kind] for kind in rule.kinds)}")
        return rule.meaning(value)
    if name in pyengine.OPTIONS:
        return {name: value}
    if close := get_close_matches(name[:100], [*pyengine.OPTIONS, *declared], n=1, cutoff=0.85):
        raise ValueError(f"this parameter is not known; did you mean {close[0]}?")
    if value and _SOUNDS_LIKE_AN_OPTION.search(name):
        raise ValueError("this parameter is not supported")
    log.warning("The field %.100r of a request is not known, and has no effect.", name)
    return {}
