import pytest
from support.real import shared
from support.vocabularies import (
    awkward_texts,
    byte_level_metadata,
    sentencepiece_metadata,
    spelled,
    tokenizer_of,
)

from pyengine.checkpoints import Checkpoint, open_checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError
from pyengine.text import load_tokenizer


def vectors(name):
    stem = shared(f"tokenizer-vectors/ggml-vocab-{name}.gguf")
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    return stem, list(zip(texts[:-1], ([*map(int, line.split())] for line in lines), strict=True))


def check(tokenizer, cases):
    assert len(cases) > 40
    for text, ids in cases:
        assert tokenizer.encode(text, add_special=False) == ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["deepseek-coder", "gpt-2", "llama-spm", "phi-3", "starcoder"])
def test_llama_cpps_vectors(name):
    path, cases = vectors(name)
    check(load_tokenizer(path), cases)


def test_a_legacy_ggml_vocabulary():
    check(load_tokenizer(shared("tokenizer-vectors/ggml-vocab.bin")), vectors("llama-spm")[1])


def test_gpt2_needs_no_merges():
    path, cases = vectors("gpt-2")
    with open_checkpoint(path) as checkpoint:
        metadata = dict(checkpoint.metadata)
    del metadata["tokenizer.ggml.merges"]
    check(tokenizer_of(metadata), cases)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "starcoder"])
def test_the_longest_token_and_runs_of_spaces_round_trip(name):
    tokenizer = load_tokenizer(vectors(name)[0])
    longest = max(range(tokenizer.size), key=lambda token: len(tokenizer.token_bytes(token)))
    assert tokenizer.encode(tokenizer.decode([longest]), add_special=False) == [longest]
    for text in (" " * count + "a" for count in range(1, 201)):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_phi3_swallows_white_space_after_its_tokens():
    tokenizer = load_tokenizer(vectors("phi-3")[0])
    assert spelled(tokenizer, tokenizer.encode("<|user|>\nHi<|end|>\n")) == [
        *("<s>", "<|user|>", "▁Hi", "<|end|>")
    ]


@pytest.mark.parametrize(
    ("architecture", "name", "swallows"),
    [("phi3", "Phi 3.5 Mini Instruct", True), ("phi3", "", True), ("llama", "Delphi3", False)],
)
def test_phi3_is_known_by_its_architecture(architecture, name, swallows):
    general = {"general.architecture": architecture, "general.name": name}
    tokenizer = tokenizer_of(sentencepiece_metadata() | general)
    assert (tokenizer.encode("</s>\nhi") == tokenizer.encode("</s>hi")) == swallows


def test_llama3s_family_takes_words_whole_and_adds_bos():
    for pre, expected in ("llama-bpe", ["<s>", "one"]), ("dbrx", ["o", "n", "e"]):
        tokenizer = tokenizer_of(byte_level_metadata(pre=pre, merges=[]))
        assert spelled(tokenizer, tokenizer.encode("one")) == expected


def test_gemma4_always_adds_bos_and_no_space():
    metadata = sentencepiece_metadata(
        model="gemma4", merges=["▁ h", "▁h i"], bos_token_id=1, add_bos_token=False
    )
    tokenizer = tokenizer_of(metadata)
    assert spelled(tokenizer, tokenizer.encode("hi hi")) == ["<s>", "h", "i", "▁hi"]
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text in awkward_texts(30))


def test_a_missing_pre_tokenizer_is_warned_of(caplog):
    tokenizer_of(byte_level_metadata(pre=None))
    assert "names no pre-tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"pre": "klingon"}, UnsupportedModelError, "'klingon'.*as tokenizer"),
        ({"model": "rwkv"}, UnsupportedModelError, "'rwkv'.*gpt2, llama, gemma4"),
        ({"tokens": None}, ModelFileError, "no tokenizer"),
        ({"tokens": [1] * 274}, ModelFileError, "not text"),
        ({"token_type": [1]}, ModelFileError, "274 tokens but 1 types"),
        ({"token_type": [6] * 274}, ModelFileError, "byte token 0"),
        ({"token_type": 2**40}, ModelFileError, "tokenizer"),
        ({"merges": 7}, ModelFileError, "not text"),
        ({"eot_token_id": 999}, ModelFileError, "999"),
        ({"model": "gemma4", "merges": None}, ModelFileError, "merges"),
    ],
)
def test_a_bad_vocabulary_is_refused_by_name(keys, error, message):
    with pytest.raises(error, match=message):
        load_tokenizer(Checkpoint("model", "GGUF", "gguf", byte_level_metadata(**keys), {}))
