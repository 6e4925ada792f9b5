"""Each field of tokenizer.json that we interpret ourselves, against the package that defines it."""

import json
import random
from functools import cache

import pytest
from support.vocabularies import awkward_texts, spelled
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as cutters

from pyengine.text import ChatTemplate, gguf_metadata, load_tokenizer

CORPUS = awkward_texts(60)[:-1]
PIECES = ["<x>", "<s>", "zq", "zq", " ", "\u2003", "\n", "\x1c", "the", "_", "1", "☃☄", "e\u0301"]
CHANCE = random.Random(0)
TEXTS = CORPUS[:30] + ["".join(CHANCE.choices(PIECES, k=1 + n % 6)) for n in range(200)]

SPACES = normalizers.Replace(" ", "▁")
STEPS = {
    "gpt2": (None, cutters.ByteLevel(add_prefix_space=False)),
    "roberta": (normalizers.NFC(), cutters.ByteLevel(add_prefix_space=True)),
    "llama": (normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None),
    "mistral": (None, cutters.Metaspace(prepend_scheme="first", split=False)),
    "gemma": (SPACES, cutters.Split(" ", "merged_with_previous")),
    "t5": (normalizers.NFKC(), cutters.Metaspace()),
    "no spaces": (None, cutters.Whitespace()),
}


@cache
def trained(family):
    made = Tokenizer(models.BPE(unk_token="<unk>"))
    made.normalizer, made.pre_tokenizer = STEPS[family]
    settings = {"special_tokens": ["<unk>"], "initial_alphabet": cutters.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=450, show_progress=False, **settings)
    made.train_from_iterator(CORPUS, trainer)
    return made.to_str()


def reference(family, added=(), **fields):
    description = json.loads(trained(family))
    model = description["model"]
    model |= fields
    if fields.get("byte_fallback"):
        model["vocab"] |= {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    if fields.get("ignore_merges"):
        model["merges"] = model["merges"][::2]
    made = Tokenizer.from_str(json.dumps(description))
    made.add_special_tokens([AddedToken("<s>", normalized=False)])
    made.add_tokens(list(added))
    return made


def loaded(made, folder):
    made.save(str(folder / "tokenizer.json"))
    return load_tokenizer(folder)


def check_ids(ours, theirs):
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("field", ["none", "fuse_unk", "byte_fallback", "ignore_merges"])
@pytest.mark.parametrize("family", STEPS)
def test_the_models_fields(family, field, tmp_path):
    theirs = reference(family, **{field: True})
    check_ids(loaded(theirs, tmp_path), theirs)


@pytest.mark.parametrize("flag", ["lstrip", "rstrip", "single_word"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral"])
def test_the_flags_of_added_tokens(family, flag, tmp_path):
    added = [AddedToken(text, normalized=False, **{flag: True}) for text in ("<x>", "zq")]
    theirs = reference(family, added, byte_fallback=True)
    check_ids(loaded(theirs, tmp_path), theirs)


def test_a_control_token_matches_even_beside_a_word(tmp_path):
    """Or the last letter of a message could undo the end of its turn."""
    made = reference("gpt2")
    made.add_special_tokens([AddedToken("<end>", single_word=True)])
    ours = loaded(made, tmp_path)
    assert spelled(ours, ours.encode("a<end>")) == ["a", "<end>"]


@pytest.mark.parametrize("flag", ["special", "lstrip", "rstrip", "single_word"])
@pytest.mark.parametrize("family", STEPS)
def test_added_tokens_that_are_found_after_the_normalizer(family, flag, tmp_path):
    late = ["<x>", "é☃", "_１", "thez"]
    added = [AddedToken(text, normalized=True, **{flag: True}) for text in late]
    theirs = reference(family, [*added, AddedToken("zq", normalized=False)], byte_fallback=True)
    check_ids(loaded(theirs, tmp_path), theirs)


def test_the_normalizer_cannot_turn_a_message_into_a_control_token(tmp_path):
    ours = loaded(reference("t5", [AddedToken("<x>", normalized=True, special=True)]), tmp_path)
    [control] = ours.encode("＜x＞")
    assert control not in ours.encode("＜x＞", parse_special=False)
    prompt = ChatTemplate(ours, "{{ messages[0].content }}<x>").render("＜x＞ <x>")
    assert prompt.tokens.index(control) == len(prompt.tokens) - 1


def test_gguf_is_said_to_lose_a_normalized_spelling(tmp_path, caplog):
    ours = loaded(reference("llama", [AddedToken("<x>", normalized=True)]), tmp_path)
    gguf_metadata(ours, ours.size)
    assert "['<x>'] are normalized" in caplog.text


def test_digits_are_cut_as_the_package_cuts_them(tmp_path):
    for each in True, False:
        theirs = reference("gpt2")
        theirs.pre_tokenizer = cutters.Sequence([cutters.Digits(each), STEPS["gpt2"][1]])
        check_ids(loaded(theirs, tmp_path), theirs)


def test_settings_for_training_are_passed_over(tmp_path):
    made = reference("gpt2", dropout=0.5)
    made.enable_truncation(3)
    made.enable_padding(length=99)
    check_ids(loaded(made, tmp_path), reference("gpt2"))


@pytest.mark.parametrize("family", ["gpt2", "roberta", "llama", "mistral", "gemma"])
def test_decoding_equals_the_familys_decoder(family, tmp_path, caplog):
    added = [AddedToken("<x>", normalized=False), AddedToken("zq", normalized=True)]
    theirs = reference(family, added, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    steps.append(decoders.Strip(" ", left=int(family != "gemma")))
    byte_level = family in ("gpt2", "roberta")
    theirs.decoder = decoders.ByteLevel() if byte_level else decoders.Sequence(steps)
    ours = loaded(theirs, tmp_path)
    for text in TEXTS:
        ids = theirs.encode(text).ids
        assert ours.decode(ids) == theirs.decode(ids)
    assert not caplog.text


def test_a_tokenizer_that_leaves_spaces_to_its_decoder_is_reported(tmp_path, caplog):
    loaded(reference("no spaces"), tmp_path)
    assert "decoded text lacks spaces" in caplog.text
