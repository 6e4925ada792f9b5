import json
import struct

import numpy as np
import pytest
from support.vocabularies import BYTE_LETTERS, CHATML, MERGES, awkward_texts, spelled, tokenizer_of

from pyengine.checkpoints import Checkpoint
from pyengine.conversion.hub_tokenizer import tokenizer_json
from pyengine.errors import ModelFileError, UnsupportedModelError
from pyengine.text import ChatTemplate, gguf_metadata, load_tokenizer

TOKENS = [*BYTE_LETTERS, *(pair.replace(" ", "") for pair in MERGES), "<|endoftext|>"]
VOCAB = {token: index for index, token in enumerate(TOKENS)}
BOS, TURN = len(TOKENS), len(TOKENS) + 1


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (folder / name).write_bytes(data)
    return folder


def description(**changes):
    """A tokenizer.json written by the tokenizers package."""
    from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, processors

    made = Tokenizer(models.BPE(VOCAB, [tuple(pair.split()) for pair in MERGES]))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.add_special_tokens(["<s>", AddedToken("<turn>", lstrip=True, rstrip=True)])
    made.add_tokens(["<b>"])
    frame = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    made.post_processor = processors.Sequence([processors.ByteLevel(), frame])
    return json.loads(made.to_str()) | changes


def sentencepiece_model():
    def field(number, data):
        return bytes([number * 8 + 2, len(data)]) + data

    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *((text, 1) for text in ("▁h", "▁hi", *"▁hi"))]
    model = b"".join(
        field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -rank) + bytes([24, kind]))
        for rank, (text, kind) in enumerate(pieces)
    )
    return model + field(2, b"\x18\x02") + field(3, b"\x18\x01\x20\x00")


def test_tokenizer_json_gives_the_ids_of_the_tokenizers_package(tmp_path):
    from tokenizers import Tokenizer

    path = write(tmp_path, {"tokenizer.json": description()}) / "tokenizer.json"
    ours, theirs = load_tokenizer(path), Tokenizer.from_file(str(path))
    for text in [*awkward_texts(), "a \n<turn>\t b<s>"]:
        assert ours.encode(text) == theirs.encode(text).ids


def test_a_unigram_tokenizer_json_gives_the_ids_of_the_tokenizers_package(tmp_path):
    from tokenizers import SentencePieceUnigramTokenizer

    theirs = SentencePieceUnigramTokenizer()
    theirs.train_from_iterator(
        awkward_texts(20)[:-1], 150, False, special_tokens=["<unk>"], unk_token="<unk>"
    )
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(tmp_path)
    for text in awkward_texts():
        assert ours.encode(text) == theirs.encode(text).ids


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, ["<s>", "▁", "▁hi", "</s>", "▁hi", "<unk>"]),
        ({"legacy": True}, ["<s>", "▁hi", "</s>", "▁hi", "<unk>"]),
        ({"add_bos_token": False}, ["▁hi", "</s>", "h", "i", "<unk>"]),
    ],
)
def test_tokenizer_model(tmp_path, config, expected):
    write(tmp_path, {"tokenizer.model": sentencepiece_model()})
    write(tmp_path, {"tokenizer_config.json": config} if config else {})
    tokenizer = load_tokenizer(tmp_path)
    assert spelled(tokenizer, tokenizer.encode(" hi</s>hi??")) == expected


def test_vocab_and_merges_as_windows_saves_them(tmp_path):
    merges = "\r\n".join(["#version: 0.2", *MERGES, ""]).encode("utf-8-sig")
    vocab = json.dumps(VOCAB).encode("utf-8-sig")
    added = {"<new>": BOS}
    write(tmp_path, {"vocab.json": vocab, "merges.txt": merges, "added_tokens.json": added})
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode("one two<new><|endoftext|>")
    assert spelled(tokenizer, ids) == ["one", "Ġtwo", "<new>", "<|endoftext|>"]
    assert tokenizer.decode(ids) == "one two<new>"


@pytest.mark.parametrize(
    ("files", "ends"),
    [
        ({"tokenizer_config.json": {"eos_token": {"content": "<turn>"}}}, {TURN}),
        ({"special_tokens_map.json": {"eos_token": "<turn>"}}, {TURN}),
        ({"generation_config.json": {"eos_token_id": 7}}, {7}),
        ({"generation_config.json": {"eos_token_id": [7, TURN]}}, {7, TURN}),
        ({"config.json": {"text_config": {"eos_token_id": [8, 9]}}}, {8, 9}),
    ],
)
def test_end_tokens_come_from_every_file(tmp_path, files, ends):
    tokenizer = load_tokenizer(write(tmp_path, {"tokenizer.json": description(), **files}))
    assert tokenizer.end_tokens == {VOCAB["<|endoftext|>"], *ends}
    assert not tokenizer.is_control(7) and not tokenizer.is_control(8)


def test_a_separate_tokenizer_is_completed_by_its_model(tmp_path):
    write(tmp_path, {"tokenizer.json": description()})
    header = {"tokenizer.ggml.eos_token_id": TURN, "tokenizer.chat_template": "{{ eos_token }}"}
    files = {
        "tokenizer_config.json": b'{"eos_token": "<turn>", "chat_template": "{{ eos_token }}"}'
    }
    for model in (
        Checkpoint("model", "GGUF", "gguf", header, {}),
        Checkpoint("model", "safetensors", "hub", {}, {}, read_file=files.get),
    ):
        tokenizer = load_tokenizer(tmp_path, model=model)
        assert TURN in tokenizer.end_tokens
        assert ChatTemplate(tokenizer).render("").tokens == [TURN]


def test_a_folders_chat_has_no_bos_that_its_template_lacks(tmp_path):
    write(tmp_path, {"tokenizer.json": description()})
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("hi")[0] == BOS
    prompt = ChatTemplate(tokenizer, "{{ messages[0].content }}").render("hi")
    assert prompt.tokens == tokenizer.encode("hi", add_special=False)


def test_template_files_beat_the_config(tmp_path):
    named = [
        {"name": "default", "template": "{{ 1 }}"},
        {"name": "tool_use", "template": "{{ 2 }}"},
    ]
    files = {"tokenizer.json": description(), "tokenizer_config.json": {"chat_template": named}}
    template = ChatTemplate(load_tokenizer(write(tmp_path, files)))
    assert (template.render("").text, template.render("", tools=[{}]).text) == ("1", "2")

    write(tmp_path, {"chat_template.jinja": CHATML.replace("\n", "\r\n").encode("utf-8-sig")})
    prompt = ChatTemplate(load_tokenizer(tmp_path)).render("hi")
    assert prompt.text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("tokenizer.json", b"<html>", ModelFileError, "tokenizer.json"),
        ("tokenizer.json", {"version": "1.0"}, ModelFileError, "tokenizer.json.*model"),
        ("tokenizer.json", {"model": {"type": "WordLevel"}}, UnsupportedModelError, "WordLevel"),
        ("tokenizer.json", {"model": {"vocab": {"a": 2**60}, "merges": []}}, ModelFileError, "ids"),
        ("tokenizer.model", sentencepiece_model()[:50], ModelFileError, "tokenizer.model"),
        ("tokenizer.model", b"version https://git-lfs", ModelFileError, "tokenizer.model"),
        ("vocab.json", VOCAB, ModelFileError, "merges.txt"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, error, message):
    with pytest.raises(error, match=message):
        load_tokenizer(write(tmp_path, {name: content}))


def test_an_unknown_pre_tokenizer_is_refused_at_load(tmp_path):
    write(tmp_path, {"tokenizer.json": description(pre_tokenizer={"type": "Klingon"})})
    with pytest.raises(UnsupportedModelError, match="Klingon"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    "frame", ["$A <|endoftext|>", "<b> $A", "<s> <b> $A <turn> <|endoftext|>", "<s> $A <s>", "$A"]
)
def test_the_tokens_around_a_text_are_the_post_processors_in_every_container(frame, tmp_path):
    """Qwen3-Embedding names one token as EOS, and appends another."""
    from tokenizers import Tokenizer, processors

    theirs = Tokenizer.from_str(json.dumps(description()))
    named = [(word, theirs.token_to_id(word)) for word in frame.split() if word != "$A"]
    theirs.post_processor = processors.TemplateProcessing(single=frame, special_tokens=named)
    config = {"bos_token": "<s>", "eos_token": "<turn>"}
    files = {"tokenizer.json": theirs.to_str().encode(), "tokenizer_config.json": config}
    ours = load_tokenizer(write(tmp_path, files))

    metadata = gguf_metadata(ours, ours.size)
    from_gguf = tokenizer_of({key: np.asarray(value).tolist() for key, value in metadata.items()})
    written = Tokenizer.from_str(tokenizer_json(from_gguf.vocabulary))
    for text in "", "one <turn> two":
        ids = theirs.encode(text).ids
        assert ours.encode(text) == from_gguf.encode(text) == written.encode(text).ids == ids
    assert (from_gguf.bos, from_gguf.eos) == (BOS, TURN)
    if metadata["tokenizer.ggml.add_eos_token"]:  # llama.cpp appends what this key names
        assert metadata["tokenizer.ggml.eos_token_id"] == ids[-1]
