"""What the tokenizer's files and the template mean for a whole reply."""

import json

import pytest
from support.models import tiny_model
from support.runtime import load, script

import pyengine


@pytest.fixture
def folder(tmp_path):
    return tiny_model("llama", tmp_path)


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("end", ["<|im_end|>", "x", "y"])
def test_an_end_token_from_any_file_ends_the_reply_unprinted(folder, monkeypatch, end):
    tokenizer = pyengine.load_tokenizer(folder)
    update(folder / "generation_config.json", eos_token_id=[*map(tokenizer.token_id, "xy")])
    script(monkeypatch, tokenizer.encode(f"ab{end}c"))
    with load(folder) as model:
        reply = model.chat("Hi")
    assert (reply.text, reply.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        (None, "no chat template"),
        ("{% if %}", "syntax error"),
        ("{{ messages.__class__.__mro__ }}", "__class__"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
)
def test_a_models_bad_template_spoils_only_chat(folder, template, problem):
    update(folder / "tokenizer_config.json", chat_template=template)
    with load(folder) as model:
        with pytest.raises(pyengine.Error, match=f"{problem}.*chat_template"):
            model.chat("Hi")
        assert len(model.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


def test_pieces_join_to_the_unstreamed_reply_wherever_it_is_cut(folder, monkeypatch):
    with load(folder) as model:
        tokens = model.tokenize("a🙂é")
        script(monkeypatch, tokens)
        for most in range(len(tokens) + 1):
            pieces = list(model.generate_stream("x", max_tokens=most, logprobs=1))
            whole = model.generate("x", max_tokens=most)
            assert "".join(pieces) == whole.text == model.detokenize(tokens[:most])


def test_overlapping_stops_in_any_order_and_form(folder, monkeypatch):
    with load(folder) as model:
        script(monkeypatch, model.tokenize("xabcd<|im_end|>"))
        for stop in ["bc", "abcd"], ("abcd", "bc"), "abcd":
            assert model.generate("a", stop=stop).text == "x"
