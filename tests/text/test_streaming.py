import random

import pytest
from support.vocabularies import (
    CHATML,
    awkward_texts,
    byte_level_metadata,
    sentencepiece_metadata,
    tokenizer_of,
)

from pyengine.text import ChatTemplate, Reasoning, ReasoningSplitter, ReplyText, StopStrings

TOKENIZER = tokenizer_of(byte_level_metadata())


def stream(ids, prompt=None, tokenizer=TOKENIZER, **options):
    reply = ReplyText(tokenizer, prompt, **options)
    return [*map(reply.push, ids), reply.finish()]


def joined(pieces):
    return tuple(map("".join, zip(*pieces, strict=True)))


def cuttings(text):
    """The text whole, letter by letter, and in random pieces."""
    chance = random.Random(0)
    yield from ([text], list(text))
    for _ in range(20):
        cuts = sorted(chance.choices(range(len(text) + 1), k=3))
        yield [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def test_pieces_are_whole_characters():
    for text in awkward_texts(40):
        assert joined(stream(TOKENIZER.encode(text))) == ("", text)


def test_a_reply_cut_inside_a_character_equals_the_unstreamed_one():
    ids = TOKENIZER.encode("a🙂")
    assert [piece.text for piece in stream(ids)] == ["a", "", "", "🙂", ""]
    assert joined(stream(ids[:-1]))[1] == TOKENIZER.decode(ids[:-1]) == "a\ufffd"


def test_control_tokens_and_padding_are_silent_unless_kept():
    ids = [*TOKENIZER.encode("<s>a[INST]"), TOKENIZER.size]
    assert joined(stream(ids))[1] == "a"
    assert joined(stream(ids, keep=["[INST]", "<absent>"]))[1] == "a[INST]"


def test_sentencepieces_space_starts_a_continuation_but_not_a_message():
    tokenizer = tokenizer_of(sentencepiece_metadata())
    ids = tokenizer.encode("hi hi")
    assert joined(stream(ids, None, tokenizer))[1] == " hi hi"
    assert joined(stream(ids, ChatTemplate(tokenizer, CHATML).render("a"), tokenizer))[1] == "hi hi"


@pytest.mark.parametrize("stop", ["[INST]", ["x", "[INST]b"]])
def test_a_stop_string_may_spell_a_control_token(stop):
    assert joined(stream(TOKENIZER.encode("<s>a[INST]b"), stop=stop))[1] == "a"


def test_nothing_of_a_stop_string_is_emitted():
    pieces = stream(TOKENIZER.encode("one two three"), stop=" two th")
    assert [piece.text for piece in pieces if piece.text] == ["one"]


@pytest.mark.parametrize(
    ("text", "stop", "expected", "stopped"),
    [
        ("one two", " two th", "one two", False),
        ("aaab", "aab", "a", True),
        ("xabcd", ["bcd", "abc"], "x", True),
        ("xabcd", ("abc", "bcd"), "x", True),
        ("xabcd", ["abcd", "bc"], "x", True),
        ("xabce", ["abcd", "bc"], "xa", True),
        ("xabc", ["abcd", "bc"], "xa", True),
        ("abc", [], "abc", False),
    ],
)
def test_the_earliest_stop_wins_wherever_tokens_end(text, stop, expected, stopped):
    for pieces in cuttings(text):
        stops = StopStrings(stop)
        assert "".join([*map(stops.push, pieces), stops.finish()]) == expected
        assert stops.stopped == stopped


def test_an_empty_stop_is_refused():
    with pytest.raises(ValueError, match="empty"):
        StopStrings(["a", ""])


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\nso \n far\n</think>\n\nyes \n", False, ("so \n far", "yes \n")),
        ("\n<think></think>yes", False, ("", "yes")),
        ("\nhm\n</think>\nyes</think>", True, ("hm", "yes</think>")),
        ("<think>a < b </thi", False, ("a < b </thi", "")),
        (" <thing> and <think>a</think>", False, ("", " <thing> and <think>a</think>")),
        ("<thi", False, ("", "<thi")),
    ],
)
def test_reasoning_is_split_wherever_tokens_end(text, opened, expected):
    for pieces in cuttings(text):
        splitter = ReasoningSplitter(Reasoning("<think>", "</think>", opened))
        assert joined([*map(splitter.push, pieces), splitter.finish()]) == expected


def test_a_template_may_open_the_reasoning_and_stops_spare_it():
    prompt = ChatTemplate(TOKENIZER, CHATML + "<think>\n\n").render("hi")
    assert ReplyText(TOKENIZER, prompt).thinking
    assert joined(stream(TOKENIZER.encode("a.b</think>c.d"), prompt, stop=".")) == ("a.b", "c")


def test_markers_that_are_control_tokens():
    tokenizer = tokenizer_of(byte_level_metadata(["<s>", "<|channel>", "<channel|>"], []))
    prompt = ChatTemplate(tokenizer, CHATML).render("hi")
    ids = tokenizer.encode("<|channel>thought\nhm<channel|>yes")
    assert joined(stream(ids, prompt, tokenizer)) == ("hm", "yes")


def test_a_model_that_does_not_think_keeps_the_tags():
    tokenizer = tokenizer_of(byte_level_metadata(user_defined=[]))
    prompt = ChatTemplate(tokenizer, CHATML).render("hi")
    assert joined(stream(tokenizer.encode("<think>a"), prompt, tokenizer)) == ("", "<think>a")
