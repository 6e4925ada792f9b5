"""The terminal chat's /load and /image, and its wrapping at words."""

import io
import json
import os
import re

import pytest
from support.pictures import asking, drawing, tiny_seeing_model

import pyengine
from pyengine.cli import terminal
from pyengine.cli.chat import Chat

OPTIONS = {"max_tokens": 8, "seed": 0}


def saved(chat, path):
    chat.take(f"/save {path}")
    return json.loads(path.read_bytes())


def test_a_loaded_chat_goes_on_as_the_saved_one_would(model, tmp_path):
    first = Chat(model, "Be brief.", OPTIONS, interactive=False)
    first.take("hi")
    first.take(f"/save {tmp_path / 'chat.json'}")
    second = Chat(model, "Be long.", OPTIONS, interactive=False)
    second.take("forgotten")
    second.take(f"/load {tmp_path / 'chat.json'}")
    first.take("more")
    second.take("more")
    assert saved(second, tmp_path / "chat.json") == saved(first, tmp_path / "first.json")


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '"hi"',
        "[1]",
        '[{"role": "narrator", "content": "hi"}]',
        '[{"role": "user", "content": [{"type": "image", "image": "photo.png"}]}]',
    ],
)
def test_a_bad_file_leaves_the_conversation_as_it_was(model, tmp_path, text):
    chat = Chat(model, "Be brief.", OPTIONS, interactive=False)
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=r"bad\.json is not a saved conversation"):
        chat.take(f"/load {tmp_path / 'bad.json'}")
    assert saved(chat, tmp_path / "kept.json") == [{"role": "system", "content": "Be brief."}]


class Screen(io.StringIO):
    def isatty(self):
        return True

    def fileno(self):
        return 1

    def shown(self):
        text = ""
        for piece, back in re.findall(r"([^\x1b]*)(?:\x1b\[(\d+)D\x1b\[K)?", self.getvalue()):
            text += piece
            text = text[: len(text) - int(back or 0)]
        return [line.rstrip() for line in text.split("\n")]


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("The quick brown fox jumps", ["The quick", "brown fox", "jumps"]),
        ("a\n  indented\n\nb", ["a", "  indented", "", "b"]),
        ("abcdefghijklmnop q", ["abcdefghij", "klmnop q"]),
        ("日本語のテキストです", ["日本語のテ", "キストです"]),
        ("a\x1b[2Jb", ["a␛[2Jb"]),
    ],
)
def test_lines_break_between_words_however_the_text_comes(monkeypatch, size, text, lines):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(os, "get_terminal_size", lambda _: os.terminal_size((11, 24)))
    screen = Screen()
    pipe = io.StringIO()
    for output in map(terminal.WordWrap, [screen, pipe]):
        for start in range(0, len(text), size):
            output.write(text[start : start + size])
    assert (screen.shown(), pipe.getvalue()) == (lines, text)


def test_a_picture_goes_with_the_next_message_and_is_saved(tmp_path):
    photo = tmp_path / "my photo.png"
    drawing().save(photo)
    with pyengine.load(tiny_seeing_model("smolvlm", tmp_path / "see"), threads=1) as model:
        chat = Chat(model, None, OPTIONS, interactive=False)
        with pytest.raises(ValueError, match="no picture"):
            chat.take(f"/image {__file__}")
        for line in (f"/image {photo}", "What?", "more"):
            chat.take(line)
        messages = saved(chat, tmp_path / "chat.json")
        assert messages[1] == model.chat(asking(photo, "What?"), **OPTIONS).message
        assert messages[2]["content"] == "more"
        photo.unlink()
        chat.take(f"/load {tmp_path / 'chat.json'}")
