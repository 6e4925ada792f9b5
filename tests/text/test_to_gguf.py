from dataclasses import replace

import pytest
from support.vocabularies import (
    CHATML,
    awkward_texts,
    byte_level_metadata,
    sentencepiece_metadata,
    tokenizer_of,
)

from pyengine.errors import UnsupportedModelError
from pyengine.text import Tokenizer, gguf_metadata
from pyengine.text.pre_tokenizers import PRE_TOKENIZERS
from pyengine.text.splitting import Splitting

TEMPLATES = {"tokenizer.chat_template": CHATML, "tokenizer.chat_template.tool_use": "{{ tools }}"}


def exported(tokenizer, extra_rows=0):
    metadata = gguf_metadata(tokenizer, tokenizer.size + extra_rows)
    return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metadata.items()}


@pytest.mark.parametrize(
    "metadata",
    [
        byte_level_metadata(eos_token_id=20, eot_token_id=21),
        byte_level_metadata(merges=None),
        sentencepiece_metadata(),
        sentencepiece_metadata(add_space_prefix=False, add_bos_token=False, scores=None),
        sentencepiece_metadata(model="gemma4", merges=["▁ h"], bos_token_id=1),
    ],
)
def test_a_tokenizer_survives_being_written(metadata):
    before = tokenizer_of(metadata | TEMPLATES)
    after = tokenizer_of(exported(before, extra_rows=5))
    assert after.size == before.size + 5 and after.is_control(before.size)
    assert (after.end_tokens, after.templates) == (before.end_tokens, before.templates)
    for text in [*awkward_texts(30), "one two the hi hi<s>"]:
        assert after.encode(text) == before.encode(text)


@pytest.mark.parametrize(
    "name", [n for n, rule in PRE_TOKENIZERS.items() if rule.splitting.byte_level]
)
def test_each_pre_tokenizer_is_told_from_the_others(name):
    written = exported(tokenizer_of(byte_level_metadata(pre=name)))["tokenizer.ggml.pre"]
    assert PRE_TOKENIZERS[written][:2] == PRE_TOKENIZERS[name][:2]  # BOS has a key of its own


def test_what_gguf_cannot_state_is_refused():
    for metadata in byte_level_metadata(), sentencepiece_metadata():
        vocabulary = tokenizer_of(metadata).vocabulary
        lowered = Splitting({"type": "Lowercase"}, vocabulary.splitting.pre_tokenizer)
        with pytest.raises(UnsupportedModelError, match="GGUF"):
            exported(Tokenizer(replace(vocabulary, splitting=lowered)))
