"""Answers of a real model, which a tiny one cannot give."""

from typing import Literal

import pytest
from support.real import gguf_file

import pyengine

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def model():
    with pyengine.load(gguf_file("smollm2-360m", "Q8_0"), threads=1) as model:
        yield model


def temperature(room: Literal["kitchen", "cellar", "attic"]):
    """Read the thermometer in a room."""


@pytest.mark.parametrize(
    ("text", "labels", "expected"),
    [
        ("The parcel is late.", ["billing", "shipping"], "shipping"),
        ("The pizza here is amazing.", ["positive", "negative", "neutral"], "positive"),
    ],
)
def test_the_label_that_fits_wins(model, text, labels, expected):
    chances = model.classify(text, labels)
    assert max(chances, key=chances.get) == expected


def test_most_plain_facts_are_neutral(model):
    facts = [
        "The bus leaves at 7:40.",
        "The report is on your desk.",
        "It is a black jacket with two pockets.",
        "The store is next to the bank.",
        "The class has twenty students.",
    ]
    results = model.classify(facts, ["positive", "negative", "neutral"])
    assert [max(chances, key=chances.get) for chances in results].count("neutral") >= 3


def test_a_forced_call_is_followed_by_an_answer_from_its_result(model):
    messages = [{"role": "user", "content": "How warm is the cellar?"}]
    options = {"tools": [temperature], "temperature": 0, "max_tokens": 40}
    asked = model.chat(messages, tool_choice="temperature", **options)
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "12 degrees"}
    answer = model.chat([*messages, asked.message, result], **options)
    assert not answer.tool_calls and "12" in answer.text
