"""The tokenizer.json that is written for a GGUF vocabulary, run by the tokenizers package."""

import pytest
import tokenizers
from support import real
from support.vocabularies import (
    awkward_texts,
    byte_level_metadata,
    sentencepiece_metadata,
    tokenizer_of,
)

from pyengine import load_tokenizer
from pyengine.conversion.hub_tokenizer import tokenizer_json


def assert_exported_alike(tokenizer):
    exported = tokenizers.Tokenizer.from_str(tokenizer_json(tokenizer.vocabulary))
    for text in [*awkward_texts(), "<s> hi<think>a</s> hi<|end|> \n hi"]:
        ids = tokenizer.encode(text, add_special=False)
        assert exported.encode(text, add_special_tokens=False).ids == ids
        assert exported.decode(ids) == tokenizer.decode(ids)
    assert exported.encode("hi").ids == tokenizer.encode("hi")


@pytest.mark.parametrize(
    "metadata",
    [
        byte_level_metadata(),
        byte_level_metadata(pre="llama-bpe", add_eos_token=True, eos_token_id=2),
        sentencepiece_metadata(),
        sentencepiece_metadata(add_space_prefix=False, add_bos_token=False),
    ],
)
def test_small_vocabularies(metadata):
    assert_exported_alike(tokenizer_of(metadata))


def test_whole_word_tokens_and_unfused_unknowns_are_kept(tmp_path):
    original = tokenizers.Tokenizer(tokenizers.models.BPE({"?": 0, "a": 1}, [], unk_token="?"))
    original.add_tokens([tokenizers.AddedToken("zq", single_word=True, normalized=False)])
    original.save(str(tmp_path / "tokenizer.json"))
    description = tokenizer_json(load_tokenizer(tmp_path).vocabulary)
    exported = tokenizers.Tokenizer.from_str(description)
    assert exported.encode("azq").ids == original.encode("azq").ids == [1, 0, 0]


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "starcoder"])
def test_real_vocabularies(name):
    assert_exported_alike(load_tokenizer(real.shared(f"tokenizer-vectors/ggml-vocab-{name}.gguf")))


def test_a_token_that_is_found_after_the_normalizer_stays_so(tmp_path):
    original = tokenizers.Tokenizer(tokenizers.models.BPE({"?": 0, "a": 1}, [], unk_token="?"))
    original.normalizer = tokenizers.normalizers.NFKC()
    original.add_tokens([tokenizers.AddedToken("zq", normalized=True)])
    original.save(str(tmp_path / "tokenizer.json"))
    description = tokenizer_json(load_tokenizer(tmp_path).vocabulary)
    exported = tokenizers.Tokenizer.from_str(description)
    assert exported.encode("aｚq").ids == original.encode("aｚq").ids == [1, 2]
