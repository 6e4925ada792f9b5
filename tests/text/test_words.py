import itertools
import random

from support.vocabularies import byte_level_metadata, sentencepiece_metadata, spelled, tokenizer_of

from pyengine.text.words import join_pairs


def joined_slowly(word, ranks):
    parts = list(word)
    while found := [(ranks[p], i) for i, p in enumerate(itertools.pairwise(parts)) if p in ranks]:
        _, index = min(found)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return parts


def test_joining_equals_the_textbook_algorithm():
    chance = random.Random(0)
    for _ in range(300):
        symbols, ranks = list("abc"), {}
        for _ in range(14):
            pair = chance.choice(symbols), chance.choice(symbols)
            ranks[pair] = chance.randrange(10)
            symbols.append("".join(pair))
        word = "".join(chance.choices("abc", k=chance.randrange(40)))
        found = join_pairs(word, lambda left, right, ranks=ranks: ranks.get((left, right)))
        assert found == joined_slowly(word, ranks)


def test_a_long_text_is_not_cut_where_a_token_spans_a_space():
    metadata = sentencepiece_metadata(add_space_prefix=False)
    for key, value in ("tokens", "i▁"), ("token_type", 1), ("scores", 1.0):
        metadata[f"tokenizer.ggml.{key}"].append(value)
    tokenizer = tokenizer_of(metadata)
    ids = tokenizer.encode("i s " * 100, add_special=False)
    assert spelled(tokenizer, ids) == ["i▁", "s", "▁"] * 100


def test_merges_never_build_a_control_token():
    tokenizer = tokenizer_of(sentencepiece_metadata(add_space_prefix=False))
    ids = tokenizer.encode("<s>", add_special=False, parse_special=False)
    assert spelled(tokenizer, ids) == ["<s", ">"]


def test_a_byte_that_the_vocabulary_lacks_is_reported(caplog):
    metadata = byte_level_metadata()
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("x")] = "gone"
    tokenizer = tokenizer_of(metadata)
    assert tokenizer.decode(tokenizer.encode("axb")) == "ab"
    assert "lacks a byte" in caplog.text
