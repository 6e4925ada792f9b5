import numpy as np
import pytest
from support.vocabularies import (
    awkward_texts,
    byte_level_metadata,
    sentencepiece_metadata,
    spelled,
    tokenizer_of,
)

BOTH = pytest.mark.parametrize("metadata", [byte_level_metadata, sentencepiece_metadata])


@BOTH
def test_text_round_trips(metadata):
    tokenizer = tokenizer_of(metadata())
    for text in [*awkward_texts(), *(" " * count + "a" for count in range(1, 201))]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@BOTH
def test_there_is_one_bos(metadata):
    tokenizer = tokenizer_of(metadata(add_bos_token=True))
    assert tokenizer.encode("") == [tokenizer.bos]
    assert tokenizer.encode("<s>hi") == tokenizer.encode("hi")
    assert tokenizer.bos not in tokenizer.encode("hi", add_special=False)


def test_eos_is_added_if_the_file_asks():
    tokenizer = tokenizer_of(sentencepiece_metadata(add_eos_token=True))
    assert spelled(tokenizer, tokenizer.encode("hi")) == ["<s>", "▁hi", "</s>"]


def test_control_tokens_are_parsed_and_shown_on_request():
    tokenizer = tokenizer_of(byte_level_metadata())
    text = "<|im_end|><think>one"
    ids = tokenizer.encode(text)
    assert spelled(tokenizer, ids) == ["<|im_end|>", "<think>", "one"]
    assert (tokenizer.decode(ids), tokenizer.decode(ids, special=True)) == ("<think>one", text)
    plain = tokenizer.encode(text, parse_special=False)
    assert ids[0] not in plain and ids[1] in plain
    assert tokenizer.decode(plain) == text


def test_the_longest_added_token_wins():
    tokenizer = tokenizer_of(byte_level_metadata(user_defined=["\n", "\n\n", "\n\n\n", "é é"]))
    ids = tokenizer.encode("\n\n\n\naé é\n")
    assert spelled(tokenizer, ids) == ["\n\n\n", "\n", "a", "é é", "\n"]
    assert tokenizer.decode(ids) == "\n\n\n\naé é\n"


@pytest.mark.parametrize("token", [-1, 274, 2**40, 2**70])
def test_an_id_outside_the_vocabulary_is_named(token):
    tokenizer = tokenizer_of(byte_level_metadata())
    assert tokenizer.decode(np.array([tokenizer.size - 1])) == "\ufffd"
    with pytest.raises(ValueError, match=f"token id {token} "):
        tokenizer.decode([token])


def test_ids_that_pad_a_models_vocabulary_give_no_text():
    tokenizer = tokenizer_of(byte_level_metadata())
    ids = [tokenizer.size, *tokenizer.encode("one"), 299]
    assert tokenizer.decode(ids, special=True, padded_to=300) == "one"
    with pytest.raises(ValueError, match="token id 299 "):
        tokenizer.decode(ids, padded_to=299)
    with pytest.raises(TypeError, match="float"):
        tokenizer.decode([1.0])


def test_what_is_not_text_is_refused():
    tokenizer = tokenizer_of(byte_level_metadata())
    with pytest.raises(TypeError, match="bytes"):
        tokenizer.encode(b"hi")
    with pytest.raises(ValueError, match="surrogate"):
        tokenizer.encode("a\udc80")


@pytest.mark.parametrize(
    ("controls", "user_defined", "ends"),
    [
        (["<s>", "</s>", "<|end|>"], ["<end_of_turn>"], {"</s>", "<|end|>", "<end_of_turn>"}),
        (["<s>", "<eos>"], ["</s>"], {"<eos>"}),
        (["<s>", "<|end|>", "<|return|>", "<|call|>"], [], {"<|return|>", "<|call|>"}),
    ],
)
def test_end_tokens_are_known_by_spelling(controls, user_defined, ends):
    tokenizer = tokenizer_of(byte_level_metadata(controls, user_defined))
    assert set(spelled(tokenizer, tokenizer.end_tokens)) == ends


def test_the_callers_end_tokens_replace_the_models():
    metadata = byte_level_metadata(eos_token_id=20, eot_token_id=21)
    assert tokenizer_of(metadata).end_tokens == {2, 3, 4, 20, 21}
    assert tokenizer_of(metadata, eos=30).end_tokens == {30}
    assert tokenizer_of(metadata, eos=["<s>", np.int32(30)]).end_tokens == {0, 30}
    with pytest.raises(ValueError, match="'one two' is not one token"):
        tokenizer_of(metadata, eos="one two")
    with pytest.raises(ValueError, match="9999"):
        tokenizer_of(metadata, eos=9999)
