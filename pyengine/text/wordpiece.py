"""BERT's vocabularies, in which ## marks a piece that continues a word."""

from collections.abc import Mapping, Sequence
from typing import Any

from pyengine.text.splitting import SPACE, Splitting
from pyengine.text.vocabulary import Kind, Vocabulary

CONTINUES = "##"
_SPELLINGS = {"bos": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
_UNMARKED = (Kind.CONTROL, Kind.UNKNOWN)


def bert_splitting(*, lowercase: bool, strip_accents: bool | None, chinese: bool) -> Splitting:
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": chinese,
        "strip_accents": strip_accents,
        "lowercase": lowercase,
    }
    return Splitting(normalizer, {"type": "BertPreTokenizer"})


def wordpiece_vocabulary(
    tokens: Sequence[str], splitting: Splitting, stated: Mapping[str, Any]
) -> Vocabulary:
    """For a file that is little more than a list. `stated` has the other fields that it gives."""
    spelled = {role: tokens.index(each) for role, each in _SPELLINGS.items() if each in tokens}
    roles = stated.get("roles", {}) | spelled
    if missing := [_SPELLINGS[role] for role in ("bos", "sep", "unk") if role not in roles]:
        raise ValueError(f"it has no token {missing[0]}")
    kinds = bytearray(stated.get("kinds", [Kind.NORMAL] * len(tokens)))
    for token in spelled.values():
        kinds[token] = Kind.CONTROL
    own = {
        "tokens": tokens,
        "kinds": bytes(kinds),
        "roles": roles | {"eos": roles["sep"]},
        "add_bos": True,
        "add_eos": True,
    }
    return Vocabulary(**{**stated, **own}, splitting=splitting, wordpiece=True)


def with_spaces(tokens: Sequence[str], kinds: bytes) -> list[str]:
    """As GGUF spells them: ▁ begins a word, and nothing marks the pieces that continue it."""

    def spelled(token: str) -> str:
        return token.removeprefix(CONTINUES) if token.startswith(CONTINUES) else SPACE + token

    pairs = zip(tokens, kinds, strict=True)
    return [token if kind in _UNMARKED else spelled(token) for token, kind in pairs]


def with_marks(tokens: Sequence[str], kinds: bytes) -> list[str]:
    """The reverse."""
    return [
        token.removeprefix(SPACE) if token[:1] == SPACE or kind in _UNMARKED else CONTINUES + token
        for token, kind in zip(tokens, kinds, strict=True)
    ]
