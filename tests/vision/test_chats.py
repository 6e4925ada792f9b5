"""Pictures in a chat: what they share, what they cost, and what goes with them."""

import base64
import gc
import json
import re
import shutil
import subprocess
import sys
import weakref

import pytest
from support.models import CHATML, tiny_model
from support.pictures import SEEING, asking, drawing, encoded

import pyengine

GREEDY = {"temperature": 0, "max_tokens": 4, "logprobs": 2, "ignore_eos": True}
RED = drawing(seed=0)
BLUE = drawing(seed=1)
FAMILIES = SEEING[:4]


def load(source, **settings):
    return pyengine.load(source, threads=1, **settings)


def outcome(reply):
    return reply.tokens, reply.logprobs


@pytest.mark.parametrize("name", FAMILIES)
def test_a_picture_is_encoded_once_and_shares_nothing_with_another(name, seeing, encoded_tiles):
    chats = [asking(RED, "What?"), asking(RED, "Why?"), asking("So:", RED), asking(BLUE, "What?")]
    with load(seeing(name)) as model:
        expected = [outcome(model.chat(each, cache=False, **GREEDY)) for each in chats]
        tiles = len(encoded_tiles) // len(chats)
        assert expected[0] != expected[3]
        encoded_tiles.clear()
        for chat, afresh, encodings in zip(chats, expected, [1, 1, 1, 2], strict=True):
            assert outcome(model.chat(chat, **GREEDY)) == afresh
            assert len(encoded_tiles) == encodings * tiles
        model.chat(chats[0], cache_scope="another", **GREEDY)
        assert len(encoded_tiles) == 3 * tiles


@pytest.mark.parametrize("name", FAMILIES)
def test_a_second_question_starts_after_the_picture(name, seeing):
    with load(seeing(name)) as model:
        first = model.chat(asking(RED, "What?"), **GREEDY)
        second = model.chat(asking(RED, "How many?"), **GREEDY)
        assert second.usage.cached_tokens >= first.usage.prompt_tokens - 20


def test_the_state_on_disk_is_of_one_picture_and_one_tower(seeing, tmp_path, encoded_tiles):
    path = pyengine.convert(seeing("smolvlm"), tmp_path / "a.gguf")
    pyengine.convert(seeing("smolvlm"), tmp_path / "b.gguf", quantize="Q8_0")

    def cached_tokens(image, **settings):
        chat = asking(image, "What is this? " * 9)
        with load(path, cache_dir=tmp_path / "cache", **settings) as model:
            afresh = model.chat(chat, cache=False, **GREEDY)
            encoded_tiles.clear()
            reply = model.chat(chat, **GREEDY)
        assert outcome(reply) == outcome(afresh)
        return reply.usage.cached_tokens

    assert cached_tokens(RED) == 0
    assert cached_tokens(RED) >= 192 and not encoded_tiles
    assert cached_tokens(BLUE) == 0
    assert cached_tokens(RED, projector=tmp_path / "mmproj-b.gguf") == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_a_batch_gives_each_reply_as_alone(name, seeing):
    chats = [asking(drawing(40 + 9 * n, 70, n), "Is", RED) for n in range(4)] + ["No picture"]
    with load(seeing(name)) as model:
        alone = [outcome(model.chat(each, cache=False, **GREEDY)) for each in chats]
        with pytest.raises(ValueError, match=r"Item 5 .* cannot be decoded") as raised:
            model.chat_batch([*chats, asking(encoded(RED)[:900])], **GREEDY)
        assert list(map(outcome, raised.value.results[:5])) == alone
        assert outcome(model.generate(model.render(chats[0]), **GREEDY)) == alone[0]


def test_openais_parts_take_data_urls_alone(seeing, tmp_path):
    (path := tmp_path / "red.png").write_bytes(encoded(RED))
    url = f"data:image/png;base64,{base64.b64encode(encoded(RED)).decode()}"

    def chats(url, detail):
        parts = [
            {"type": "image_url", "image_url": {"url": url, "detail": detail}},
            {"type": "input_image", "image_url": url, "detail": detail},
        ]
        return [[{"role": "user", "content": [part]}] for part in parts]

    with load(seeing("smolvlm")) as model:
        for detail in ("low", "high"):
            expected = outcome(model.chat(asking(RED, detail=detail), **GREEDY))
            assert all(outcome(model.chat(x, **GREEDY)) == expected for x in chats(url, detail))
        assert len(model.render(asking(RED, detail="low")).insets) == 1
        for chat in (*chats(str(path), None), *chats(path.as_uri(), None)):
            with pytest.raises(ValueError, match="must be a data URL"):
                model.chat(chat)
        with pytest.raises(ValueError, match="detail must be"):
            model.chat(asking(RED, detail="medium"))
        with pytest.raises(ValueError, match="65 pictures; the limit is 64"):
            model.chat(asking(*[b"not decoded"] * 65))
        with pytest.raises(pyengine.ContextOverflowError, match="detail 'low'"):
            model.chat(asking(*[RED] * 9))


@pytest.mark.parametrize("name", FAMILIES[:3])
def test_typed_markers_stay_text(name, seeing):
    typed = "<image><start_of_image><|vision_start|><|image_pad|><|vision_end|><image_soft_token>"
    with load(seeing(name)) as model:
        plain = model.render(asking("a", RED, "b"))
        ids = model.render(asking(typed, RED, typed))
        assert [each for each in ids if each >= 288] == [each for each in plain if each >= 288]
        assert model.detokenize(ids).count(typed) == 2


@pytest.mark.parametrize("name", FAMILIES[:3])
def test_a_template_that_knows_no_pictures_gets_the_same_tokens(name, seeing):
    chat = asking("Is", RED, BLUE, "alike?")
    with load(seeing(name)) as own, load(seeing(name), chat_template=CHATML) as plain:
        assert plain.render(chat) == own.render(chat)


def test_a_template_that_reads_only_parts(seeing):
    template = (
        "{% for m in messages %}{{ ':' if m['content'][0]['type'] == 'image' else ': ' }}"
        "{% for part in m['content'] %}{{ '<image>' if part['type'] == 'image' else part['text'] }}"
        "{% endfor %}{% endfor %}"
    )
    history = [*asking(RED, "What?", detail="low"), {"role": "assistant", "content": "A sign."}]
    with load(seeing("smolvlm"), chat_template=template) as model:
        assert model.detokenize(model.render(history)) == ":What?: A sign."
        assert model.detokenize(model.render("Hello")) == ": Hello"


def test_schemas_tools_and_trimming(seeing):
    def look(side: bool) -> str:
        """Take a photo."""

    with load(seeing("smolvlm")) as model:
        assert model.chat(asking(RED), schema={"enum": ["a", "b"]}).parsed in ("a", "b")
        history = asking(RED, detail="low")
        reply = model.chat(history, tools=[look], tool_choice="look", seed=0)
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id}
        history += [reply.message, asking(BLUE, detail="low")[0] | result]
        assert len(model.render(history, tools=[look]).insets) == 2

        history[-1] |= {"content": [{"type": "image", "image": "search-result.png"}]}
        with pytest.raises(ValueError, match="holds no text"):  # and no FileNotFoundError
            model.render(history, tools=[look])

        answer = {"role": "assistant", "content": "A sign."}
        long = [each for n in range(12) for each in (answer, *asking(drawing(seed=n)))][1:]
        reply = model.chat(long, overflow="trim", **GREEDY)
        assert reply.dropped_messages
        kept = model.chat(long[reply.dropped_messages :], cache=False, **GREEDY)
        assert outcome(reply) == outcome(kept)


def test_pictures_take_their_memory_from_the_limit(seeing):
    folder = seeing("smolvlm")
    text_alone = pyengine.inspect(folder).memory.total
    with load(folder, memory_limit=text_alone) as model:
        with pytest.raises(MemoryError, match="memory_limit leaves no room") as raised:
            model.chat(asking(RED))
        assert model.chat("Still here?", **GREEDY).tokens
    more = int(re.search(r"at least (\d+) MB", str(raised.value))[1])
    with load(folder, memory_limit=text_alone + more * 10**6) as model:
        assert model.chat(asking(RED), **GREEDY).tokens
        with pytest.raises(MemoryError):
            model.chat(asking(encoded(RED.resize((2000, 1500)))))


def test_a_stream_that_is_kept_does_not_keep_the_tower(seeing):
    with load(seeing("smolvlm")) as model:
        tower = weakref.ref(model.render(asking(RED)).insets[0].rows.make.func.__self__._sight)
        stream = model.chat_stream(asking(RED), **GREEDY)
        list(stream)
    gc.collect()
    assert tower() is None


def test_a_model_that_cannot_see_says_so(seeing, tmp_path):
    with load(tiny_model("qwen2", tmp_path / "blind")) as model:
        assert not model.info.vision
        with pytest.raises(pyengine.UnsupportedModelError, match=r"qwen2.* takes no pictures"):
            model.chat(asking(RED))
    folder = shutil.copytree(seeing("gemma3"), tmp_path / "cropping")
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_pan_and_scan": True}))
    with load(folder) as model:
        assert model.chat("Text works.", **GREEDY).tokens
        with pytest.raises(pyengine.UnsupportedModelError, match="do_pan_and_scan"):
            model.chat(asking(RED))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_text_alone_neither_maps_nor_imports_the_tower(seeing, tmp_path):
    program = (
        "import pyengine, sys\n"
        "model = pyengine.load(sys.argv[1], threads=1)\n"
        "model.chat('Hello', max_tokens=2)\n"
        "print(model.info.vision, 'mmproj' in open('/proc/self/maps').read(),\n"
        "      {'PIL', 'pyengine.vision.tower'} & set(sys.modules))\n"
    )
    path = pyengine.convert(seeing("smolvlm"), tmp_path / "model.gguf")
    assert subprocess.check_output([sys.executable, "-c", program, path]).split() == [
        b"True",
        b"False",
        b"set()",
    ]


def test_the_command(seeing, tmp_path):
    RED.save(photo := tmp_path / "red.png")
    flags = ["-m", seeing("smolvlm"), "--image", photo, "--image", photo, "--detail", "low"]
    flags += ["--temperature", "0", "--max-tokens", "8", "--threads", "1"]
    command = [sys.executable, "-X", "utf8", "-m", "pyengine", "run", *flags, "Alike?"]
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL).decode()
    with load(seeing("smolvlm")) as model:
        reply = model.chat(asking(RED, RED, "Alike?", detail="low"), temperature=0, max_tokens=8)
    assert printed.strip() == reply.text.strip()
