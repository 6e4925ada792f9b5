"""Pictures on each API. Expected replies come from the Python API."""

import base64
import select
import socket

import pytest
from support.frontends import fetch, server_process, serving
from support.pictures import asking, drawing, encoded, tiny_seeing_model

import pyengine

PICTURE = encoded(drawing())
OPTIONS = {"seed": 0, "max_tokens": 12, "stream": False}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def chat(part, role="user"):
    return {"messages": [{"role": role, "content": [part, {"type": "text", "text": "What?"}]}]}


def bodies(url):
    """The same question on each API."""
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    images = {"images": [url.removeprefix("data:image/png;base64,")]}
    return {
        "/v1/chat/completions": chat({"type": "image_url", "image_url": {"url": url}}),
        "/v1/responses": {"input": [{"role": "user", "content": parts}]},
        "/api/chat": {"messages": [{"role": "user", "content": "What?"} | images]},
        "/api/generate": {"prompt": "What?"} | images,
    }


def reply(url, path, body):
    status, answer = fetch(url, path, body | OPTIONS)
    assert status == 200, answer
    match answer:
        case (
            {"choices": [{"message": {"content": text}}]}
            | {"output": [{"content": [{"text": text}]}]}
            | {"message": {"content": text}}
            | {"response": text}
        ):
            return text


def expected(model, messages):
    return model.chat(messages, seed=0, max_tokens=12).text


@pytest.fixture(scope="module")
def seeing_folder(tmp_path_factory):
    return tiny_seeing_model("smolvlm", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def seeing(seeing_folder):
    with pyengine.load(seeing_folder, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def seeing_url(seeing):
    with serving(seeing) as url:
        yield url


@pytest.mark.parametrize("path", bodies(""))
def test_a_picture_of_a_phones_size_reaches_the_model(seeing_url, seeing, url, path):
    text = expected(seeing, asking(PICTURE, "What?"))
    assert text != expected(seeing, "What?")
    padded = PICTURE + bytes(12_000_000)
    assert reply(seeing_url, path, bodies(data_url(padded))[path]) == text
    assert fetch(url, path, bodies(data_url(PICTURE))[path])[0] == 400  # that model does not see


def test_a_tools_picture_reaches_a_model_that_sees(seeing_url, seeing):
    part = {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
    called = [{"role": "user", "content": "Look"}, {"role": "assistant", "tool_calls": [CALL]}]
    messages = [*called, {"role": "tool", "tool_call_id": "1", "content": [part]}]
    text = reply(seeing_url, "/v1/chat/completions", {"messages": messages})
    assert text == expected(seeing, messages)


def test_no_path_or_url_is_opened(seeing_url, seeing, tmp_path):
    photo = tmp_path / "photo.png"
    photo.write_bytes(PICTURE)
    with socket.create_server(("127.0.0.1", 0)) as site:
        for source in (str(photo), photo.as_uri(), f"http://127.0.0.1:{site.getsockname()[1]}/"):
            for path, body in bodies(source).items():
                assert fetch(seeing_url, path, body)[0] == 400
        assert select.select([site], [], [], 0)[0] == []
    part = {"type": "image", "image": str(photo)}
    for role in ("system", "user", "assistant", "function", "ipython"):
        for body in (chat(part, role), {"messages": [{"role": role, "content": part}]}):
            status, answer = fetch(seeing_url, "/v1/chat/completions", body)
            assert status == 400 and "opens no paths" in answer["error"]["message"]


@pytest.mark.parametrize("listed", [True, False])
def test_a_path_in_a_tools_result_is_not_opened(seeing_url, tmp_path, listed):
    part = {"type": "image", "image": str(tmp_path / "missing.png")}
    result = {"role": "tool", "tool_call_id": "1", "content": [part] if listed else part}
    messages = [{"role": "user", "content": "Look"}, {"role": "assistant", "tool_calls": [CALL]}]
    assert reply(seeing_url, "/v1/chat/completions", {"messages": [*messages, result]})


def test_one_of_several_models_is_given_its_projector(seeing_folder, folder, tmp_path):
    path = pyengine.convert(seeing_folder, tmp_path / "see.gguf")
    (tmp_path / "elsewhere").mkdir()
    projector = next(tmp_path.glob("mmproj*")).rename(tmp_path / "elsewhere/eyes.gguf")
    with pyengine.load(path, projector=projector, threads=1) as model:
        text = expected(model, asking(PICTURE, "What?"))
    flags = ["-m", folder, "-m", f"see={path}", "--for", "see", f"projector={projector}"]
    with server_process(tmp_path, *flags) as (_, url):
        cards = fetch(url, "/v1/models")[1]["data"]
        assert ["vision" in card["capabilities"] for card in cards] == [False, True]
        body = bodies(data_url(PICTURE))["/api/chat"] | {"model": "see"}
        assert reply(url, "/api/chat", body) == text
