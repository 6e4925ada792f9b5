import itertools
import random

from support.vocabularies import byte_level_metadata, sentencepiece_metadata, spelled, tokenizer_of

from pyengine.text.merging import Index, Merger


def joined_slowly(word, ranks):
    parts = list(word)
    while found := [(ranks[p], i) for i, p in enumerate(itertools.pairwise(parts)) if p in ranks]:
        _, index = min(found)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return parts


def joined(word, symbols, merges=None, scores=None):
    merger = Merger(Index(symbols), merges, scores, [None] * 256, None)
    return [symbols[token] for token in merger.tokens(word)]


def test_an_index_agrees_with_a_dictionary():
    chance = random.Random(0)
    for size in range(60):
        strings = ["".join(chance.choices("aé😀", k=chance.randrange(4))) for _ in range(size)]
        wanted = bytes(chance.choices([0, 1, 1], k=size))
        kept = list(itertools.compress(zip(strings, itertools.count()), wanted))
        for keep_first, expected in (False, dict(kept)), (True, dict(reversed(kept))):
            index = Index(strings, wanted, keep_first=keep_first)
            for string in ["absent", *strings[::5]]:
                index.discard(string)
                expected.pop(string, None)
            for string in ["absent", *strings]:
                assert index.get(string) == expected.get(string)
                assert (string in index) == (string in expected)


def test_strings_that_share_a_hash_are_told_apart():
    class Colliding(str):
        def __hash__(self):
            return 7

    index = Index([*map(Colliding, "abc")])
    index.discard(Colliding("b"))
    assert [index.get(Colliding(letter)) for letter in "abcd"] == [0, None, 2, None]


def test_joining_equals_the_textbook_algorithm():
    chance = random.Random(0)
    for _ in range(300):
        symbols, ranks, merges = list("aé😀"), {}, []
        for rank in range(14):
            pair = chance.choice(symbols), chance.choice(symbols)
            ranks.setdefault(pair, rank)
            merges.append(" ".join(pair))
            symbols.append("".join(pair))
        word = "".join(chance.choices("aé😀", k=chance.randrange(40)))
        ids = dict(zip(symbols, itertools.count()))
        assert joined(word, symbols, merges) == joined_slowly(word, ranks)

        scores = [chance.randrange(4) for _ in symbols]
        pairs = [pair for pair in itertools.product(ids, ids) if "".join(pair) in ids]
        for given, order in (scores, [-score for score in scores]), (None, range(len(symbols))):
            ranks = {pair: order[ids["".join(pair)]] for pair in pairs}
            assert joined(word, symbols, scores=given) == joined_slowly(word, ranks)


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


def test_a_merge_that_gives_no_token_is_passed_over():
    assert joined("abc", ["a", "b", "c", "bc"], ["a b", "b c"]) == ["a", "bc"]


def test_a_byte_that_the_vocabulary_lacks_is_reported(caplog):
    metadata = byte_level_metadata()
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("x")] = "gone"
    tokenizer = tokenizer_of(metadata)
    assert tokenizer.decode(tokenizer.encode("axb")) == "ab"
    assert "lacks a byte" in caplog.text
