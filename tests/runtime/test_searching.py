"""A reply whose values are searched for is the same however it is computed.

Random weights mean no valid value, so each value here takes a whole search.
"""

import datetime
from dataclasses import dataclass
from typing import Literal

import pytest
from support.runtime import load, record_steps

import pyengine
from pyengine.sampling import Grammars, Sampler, resolve_options
from pyengine.sampling.chooser import Chooser


@dataclass
class Trip:
    start: datetime.date
    by: Literal["train", "tram", "bus"]
    end: datetime.date


PROMPT = "From 2024-03-03 to 2024-03-09 by train, and so on. " * 2


def chosen_afresh(model, folder, options):
    """With every row of logits computed from the start, so no state is ever taken back."""
    prompt = model.tokenize(PROMPT)
    size = model.info.vocabulary_size
    constraint = Grammars(pyengine.load_tokenizer(folder), size).constraint(Trip)
    chooser = Chooser(Sampler(resolve_options(options), prompt, size), constraint, 200, None)
    while not chooser.finished:
        row = model.logits(prompt + chooser.reply + chooser.held)[-1]
        for token, _ in chooser.forced() or chooser.choose(row):
            chooser.add(token)
    return chooser.reply


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1, "seed": 3}])
def test_going_back_changes_no_bit(each_kind, options):
    with load(each_kind) as model:
        expected = chosen_afresh(model, each_kind, options)
        options = options | {"schema": Trip}
        assert model.generate(PROMPT, **options).tokens == expected
        assert model.generate(PROMPT, speculate=False, cache=False, **options).tokens == expected
        assert model.generate_batch(["Other", PROMPT], **options)[1].tokens == expected


def test_a_stream_sends_only_what_stays(model):
    stream = model.generate_stream(PROMPT, schema=Trip, temperature=0)
    assert "".join(stream) == stream.reply.text == model.detokenize(stream.reply.tokens)
    assert isinstance(stream.reply.parsed, Trip)


def test_logprobs_are_those_of_the_value_that_won(model):
    reply = model.generate(PROMPT, schema=Trip, temperature=0, logprobs=2)
    assert reply.tokens == model.generate(PROMPT, schema=Trip, temperature=0).tokens
    expected = model.score(reply.tokens, context=model.tokenize(PROMPT))
    assert [entry.token for entry in reply.logprobs] == reply.tokens
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected.logprobs)


def test_the_next_turn_resumes_from_the_value_that_won(each_kind):
    with load(each_kind) as model:
        reply = model.generate(PROMPT, schema=Trip, temperature=0)
        longer = model.tokenize(PROMPT) + reply.tokens + model.tokenize(" More")
        resumed = model.generate(longer, max_tokens=8, temperature=0)
        assert resumed.usage.cached_tokens > reply.usage.prompt_tokens
        fresh = model.generate(longer, max_tokens=8, temperature=0, cache=False)
        assert resumed.tokens == fresh.tokens


def test_forced_tokens_are_fed_together(each_kind, monkeypatch):
    keys = {
        # Too many characters to be searched, and none of several bytes, whose ends would be.
        "a long opening key": {"type": "string", "pattern": "^[#-Z^-~]$"},
        "and a long ending": {"const": "here"},
    }
    schema = {"type": "object", "properties": keys, "required": list(keys)}
    with load(each_kind) as model:
        steps = record_steps(monkeypatch)
        reply = model.generate("Is it?", schema=schema, temperature=0)
        assert len(steps) < len(reply.tokens) / 3
        assert (
            reply.tokens
            == model.generate("Is it?", schema=schema, temperature=0, logprobs=0).tokens
        )
