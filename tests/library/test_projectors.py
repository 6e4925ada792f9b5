"""A hub model's vision half is fetched, converted and deleted with it."""

import pytest
from support.pictures import asking, drawing, tiny_seeing_model

import pyengine


@pytest.fixture
def seeing(tmp_path):
    return tiny_seeing_model("smolvlm", tmp_path / "seeing")


def answer(source):
    with pyengine.load(source, threads=1) as model:
        return model.chat(asking(drawing()), temperature=0, max_tokens=2, logprobs=1).logprobs


@pytest.mark.parametrize("pulls", [False, True])
def test_a_projector_comes_with_pull_or_with_the_first_picture(pulls, empty_hub, seeing, tmp_path):
    path = pyengine.convert(seeing, tmp_path / "ggufs" / "tiny-Q8_0.gguf", quantize="Q8_0")
    empty_hub.publish(path.parent)

    def has_fetched_it():
        return any("mmproj" in url for _, url in empty_hub.requests)

    assert pyengine.inspect("owner/model").vision
    with pyengine.load("owner/model", threads=1) as model:
        model.chat("Text alone", max_tokens=1)
    assert not has_fetched_it()
    if pulls:
        pyengine.pull("owner/model")
        empty_hub.refusal = 503
    assert answer("owner/model") == answer(path)
    assert has_fetched_it()


def test_a_converted_copy_sees(empty_hub, seeing, tmp_path):
    empty_hub.publish(seeing)
    assert pyengine.inspect("owner/model:Q8_0").vision
    expected = answer(pyengine.convert(seeing, tmp_path / "own.gguf", quantize="Q8_0"))
    assert answer("owner/model:Q8_0") == expected
    assert [each.type for each in pyengine.list_models()] == ["F32", "Q8_0"]
    pyengine.remove_model("owner/model:Q8_0")
    assert not list((tmp_path / "copies").rglob("*.gguf"))
