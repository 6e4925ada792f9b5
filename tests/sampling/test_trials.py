"""A constraint must not change what the model meant. The model here is a table of texts."""

import datetime
import json
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from support.grammars import TEMPLATES, VOCABULARY_SIZE, tool_tokenizer

from pyengine.sampling import Grammars, Sampler, resolve_options
from pyengine.sampling.chooser import Chooser
from pyengine.sampling.trials import MOST_STEPS
from pyengine.text import ChatTemplate
from pyengine.text.tools import ToolUse


@dataclass
class Payment:
    date: datetime.date


@dataclass
class Count:
    count: int


@dataclass
class Name:
    name: str


def set_timer(minutes: int) -> None:
    """Start a timer."""


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))


class Writer:
    """Gives each of its texts the stated probability, and any other a trace."""

    def __init__(self, tokenizer, texts):
        self.tokenizer = tokenizer
        self.texts = texts
        self.rows = 0

    def logits(self, tokens):
        self.rows += 1
        written = self.tokenizer.decode(tokens, special=True)
        chances = np.full(VOCABULARY_SIZE, 1e-9)
        for text, chance in self.texts.items():
            if text.startswith(written):
                rest = self.tokenizer.encode(text[len(written) :], add_special=False)
                chances[rest[0] if rest else self.tokenizer.eos] += chance
        return np.log(chances).astype(np.float32)

    def reply(self, schema=None, tools=None, most=200, **given):
        options = resolve_options({"temperature": 0} | given)
        constraint = Grammars(self.tokenizer, VOCABULARY_SIZE).constraint(schema, tools)
        chooser = Chooser(Sampler(options, [0], VOCABULARY_SIZE), constraint, most, None)
        while not chooser.finished and len(chooser.reply) < most:
            choices = chooser.forced() or chooser.choose(self.logits(chooser.reply + chooser.held))
            for token, _ in choices:
                if token in self.tokenizer.end_tokens:
                    return self.tokenizer.decode(chooser.reply, special=True)
                chooser.add(token)
        return self.tokenizer.decode(chooser.reply, special=True)


DATES = {
    '{"date": "3 March 2024"}': 0.9,
    '{"date": "2024-03-03"}': 0.06,
    '{"date": "2024-03-04"}': 0.001,
    '{"date": "1999-01-01"}': 0.0001,
}


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_value_is_the_likeliest_as_a_whole(tokenizer, temperature):
    for seed in range(5):
        reply = Writer(tokenizer, DATES).reply(Payment, temperature=temperature, seed=seed)
        assert reply == '{"date": "2024-03-03"}'


def test_a_choice_does_not_win_by_the_start_of_a_sentence(tokenizer):
    writer = Writer(tokenizer, {"The answer is Paris.": 0.8, "Paris.": 0.19, "The Hague": 0.01})
    assert writer.reply(["The Hague", "Paris"]) == "Paris"


def test_a_pattern_takes_the_likeliest_match(tokenizer):
    writer = Writer(tokenizer, {"1. It is 75001": 0.7, "75001": 0.2, "10000": 0.1})
    assert writer.reply(re.compile(r"\d{5}")) == "75001"


def test_values_that_are_about_as_likely_are_all_drawn(tokenizer):
    texts = {"1. Any": 0.9, "22": 0.05, "33": 0.05}
    draws = Counter(
        Writer(tokenizer, texts).reply(re.compile(r"\d\d"), temperature=1, seed=seed)
        for seed in range(40)
    )
    assert draws.keys() == {"22", "33"}
    assert min(draws.values()) >= 10


def test_a_search_honours_a_ban(tokenizer):
    [two] = tokenizer.encode("2", add_special=False)
    reply = Writer(tokenizer, DATES).reply(Payment, logit_bias={two: -np.inf})
    assert reply == '{"date": "1999-01-01"}'


def test_a_number_ends_where_the_model_would_go_on_to_another_key(tokenizer):
    writer = Writer(tokenizer, {'{"count": 12, "unit": "kg"}': 0.99, '{"count": 120}': 0.01})
    assert writer.reply(Count) == '{"count": 12}'


def test_a_string_ends_where_the_model_would_go_on_to_another_key(tokenizer):
    writer = Writer(tokenizer, {'{"name": "Ann", "age": 3}': 0.99, '{"name": "Ann, 3"}': 0.01})
    assert writer.reply(Name) == '{"name": "Ann"}'


def test_where_the_mask_does_not_bite_no_row_is_read_twice(tokenizer):
    writer = Writer(tokenizer, {'{"date": "2024-03-03"}': 0.6, '{"date": "1999-01-01"}': 0.4})
    assert writer.reply(Payment) == '{"date": "2024-03-03"}'
    assert writer.rows == len("2024-03-03") + 1


def test_a_search_is_bounded(tokenizer):
    writer = Writer(tokenizer, {})  # every token is as likely as any other
    datetime.date.fromisoformat(json.loads(writer.reply(Payment))["date"])
    assert MOST_STEPS < writer.rows <= MOST_STEPS + 3 * len("2024-03-03")


def test_a_trial_stays_within_max_tokens(tokenizer):
    reply = Writer(tokenizer, {"1234567890": 1}).reply(re.compile(r"\d{10}"), most=4)
    assert reply == "1234"


CALLS = {
    "hermes": '<tool_call>\n{"name": "set_timer", "arguments": {"minutes": 10}}\n</tool_call>',
    "ministral": '[TOOL_CALLS]set_timer[ARGS]{"minutes": 10}',
}


@pytest.mark.parametrize(("family", "separator"), [("hermes", "\n"), ("ministral", "")])
@pytest.mark.parametrize(("prose", "count"), [(0.9, 1), (0.1, 2)])
def test_prose_after_a_call_means_that_the_calls_are_over(
    tokenizer, family, separator, prose, count
):
    call = CALLS[family]
    texts = {f"{call}{separator}Done.": prose, f"{call}{separator}{call}": 1 - prose}
    tools = ToolUse(ChatTemplate(tokenizer, TEMPLATES[family]), [set_timer])
    assert Writer(tokenizer, texts).reply(tools=tools).count("set_timer") == count


def test_a_search_does_no_worse_than_the_mask_alone(tokenizer):
    """Many starts that lead nowhere are likelier than the end of the one that the model meant."""
    texts = {f"{number:03} km": 0.0005 for number in range(200, 1000)}
    texts |= {"1969 was the year": 0.6, "1969-07-20": 1e-5}
    assert Writer(tokenizer, texts).reply(re.compile(r"\d{4}-\d\d-\d\d")) == "1969-07-20"


def book(city: str, day: datetime.date) -> None:
    """Book a room."""


def locate(city: str) -> None:
    """Find a city."""


@pytest.mark.parametrize("prose", ["", "For the '90s party: ", 'For the 5" nail: '])
@pytest.mark.parametrize("quote", "'\"")
def test_python_strings_are_values_in_either_quotes(tokenizer, prose, quote):
    def reply(tool, calls):
        frame = prose + "<|tool_call_start|>[{}]<|tool_call_end|>"
        texts = {frame.format(call.replace("`", quote)): calls[call] for call in calls}
        tools = ToolUse(ChatTemplate(tokenizer, TEMPLATES["lfm2"]), [tool])
        parser = tools.parser()
        parser.push(Writer(tokenizer, texts).reply(tools=tools))
        parser.finish()
        return parser.calls[0].arguments

    further = {"locate(city=`St John's`, zoom=3)": 0.99, "locate(city=`St John's (NL)`)": 0.01}
    assert reply(locate, further) == {"city": "St John's"}
    days = {"book(city=`Rome`, day=`3 March`)": 0.9, "book(city=`Rome`, day=`2024-03-03`)": 0.1}
    assert reply(book, days) == {"city": "Rome", "day": "2024-03-03"}


def test_a_penalty_does_not_choose_the_value(tokenizer):
    texts = {"3 March 2020": 0.9, "2020-02-20": 0.09, "1987-06-15": 0.01}
    date = re.compile(r"\d{4}-\d\d-\d\d")
    assert Writer(tokenizer, texts).reply(date, presence_penalty=1.5) == "2020-02-20"


def test_a_model_that_does_not_know_the_required_keys_is_given_them(tokenizer):
    schema = {"properties": {"n": {"const": 1}}, "required": ["n"], "additionalProperties": True}
    reply = Writer(tokenizer, {'{"a": 1, "b": 2}': 1}).reply(schema | {"type": "object"}, most=20)
    assert reply.startswith('{"n": 1')
