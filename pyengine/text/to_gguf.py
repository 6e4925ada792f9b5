"""Stating a tokenizer and its templates as GGUF metadata."""

import base64
import json
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyengine.errors import UnsupportedModelError
from pyengine.text.from_gguf import (
    END_KEYS,
    EXTRAS_KEY,
    NFC,
    PREFIX,
    ROLE_KEYS,
    TEMPLATE_KEY,
    unigram_splitting,
)
from pyengine.text.pre_tokenizers import GEMMA4, PRE_TOKENIZERS
from pyengine.text.splitting import SPACE, flattened
from pyengine.text.tokenizer import Tokenizer
from pyengine.text.vocabulary import Kind, Vocabulary
from pyengine.text.wordpiece import bert_splitting, with_spaces

logger = logging.getLogger(__name__)

# Every two pre-tokenizers cut this differently. NFC, which GGUF cannot state, leaves it alone.
_PROBE = (
    "He's sure they'LL go:  camelCase HTTPServer 1234567 x2   89 (a/b).\n/c\r\n\n\t d $+~ ...!\n"
    "नमस्ते ภาษาไทยที่ 中文，字 한글 Ünï ½² ﬁ 🙂  "
    "1234 a`b ('sa) x\u200dy .\n\n 中a文 ひらがな漢字 ㄅa ,x    y a'Sup\n z/\n/"
)
# llama.cpp's parsers must see these in Gemma 4's replies.
_SHOWN = re.compile(
    r'<\|(channel|tool_call|tool_response|"\|)>|<(channel|tool_call|tool_response)\|>'
)
_CANNOT_NORMALIZE = "GGUF cannot state how this tokenizer normalizes text"
_CONTROL = re.compile(r"<[|｜].+[|｜]>")


def gguf_metadata(
    tokenizer: Tokenizer, size: int, architecture: str = "", *, encoder: bool = False
) -> dict[str, Any]:
    """The `tokenizer.*` keys for a model whose embedding has `size` rows.

    Values are str, bool, np.uint32, lists of str, or arrays of np.int32 or np.float32.
    """
    vocabulary = tokenizer.vocabulary.resized(size)
    if respelled := vocabulary.respelled():
        logger.warning("GGUF cannot state that the added tokens %s are normalized", respelled[:9])
    keys: dict[str, Any] = {"tokens": list(vocabulary.tokens), "token_type": _kinds(vocabulary)}
    if vocabulary.wordpiece:
        keys |= _wordpiece(vocabulary)
    elif vocabulary.unigram:
        keys |= _unigram(vocabulary)
    elif vocabulary.splitting.byte_level:
        keys |= {
            "model": "gpt2",
            "pre": _pre_tokenizer(vocabulary),
            "merges": ranked_merges(vocabulary),
        }
    elif architecture == "gemma4" or vocabulary.splitting == GEMMA4:
        keys |= _spaces(vocabulary) | {"model": "gemma4", "merges": ranked_merges(vocabulary)}
    else:
        keys |= _spaces(vocabulary) | {"model": "llama", "pre": "default"}
        keys["scores"] = _scores(vocabulary)
    roles = _stated_roles(vocabulary)
    keys |= {ROLE_KEYS[role]: np.uint32(token) for role, token in roles.items()}
    # Two keys are all there is for further end tokens, so those known by spelling take none.
    ends = (vocabulary.end_tokens | tokenizer.end_tokens) - {roles.get("eos")}
    unspelled = sorted(token for token in ends - tokenizer.spelled_ends if token < size)
    if len(unspelled) > len(END_KEYS):
        logger.warning("GGUF has no room for the end tokens %s", unspelled[len(END_KEYS) :])
    keys |= dict(zip(END_KEYS, map(np.uint32, unspelled), strict=False))
    keys |= {"add_bos_token": vocabulary.add_bos, "add_eos_token": vocabulary.add_eos}
    extras = _extras(vocabulary, architecture == "phi3" and keys["model"] == "llama")
    if encoder:
        keys |= _encoder_keys(vocabulary)
        extras |= _pair_extras(vocabulary)
    metadata = {PREFIX + key: value for key, value in keys.items()} | _templates(vocabulary)
    if extras:
        metadata[EXTRAS_KEY] = json.dumps(extras)
    return metadata


def _wordpiece(vocabulary: Vocabulary) -> dict[str, Any]:
    cut = vocabulary.splitting.words
    lowercase = cut("A") == ["a"]
    strip_accents = cut("é") == ["e"]
    stated = bert_splitting(lowercase=lowercase, strip_accents=strip_accents, chinese=True)
    if stated.words(_PROBE) != cut(_PROBE):
        raise UnsupportedModelError(_CANNOT_NORMALIZE)
    return {
        "model": "bert",
        "tokens": with_spaces(vocabulary.tokens, vocabulary.kinds),
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": strip_accents,
    }


def _unigram(vocabulary: Vocabulary) -> dict[str, Any]:
    splitting = vocabulary.splitting
    keys: dict[str, Any] = {
        "model": "t5",
        "pre": "default",
        "scores": _scores(vocabulary),
        "add_space_prefix": splitting.adds_space,
        "remove_extra_whitespaces": splitting.words("a  b") == splitting.words("a b"),
    }
    for step in flattened(splitting.normalizer):
        if table := step.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(table), np.uint8)
    if "".join(unigram_splitting(keys).words(_PROBE)) != "".join(splitting.words(_PROBE)):
        raise UnsupportedModelError(_CANNOT_NORMALIZE)
    return keys


def _encoder_keys(vocabulary: Vocabulary) -> dict[str, Any]:
    keys: dict[str, Any] = {"add_sep_token": len(vocabulary.separator) > 1}
    if vocabulary.separator:
        keys[ROLE_KEYS["sep"]] = np.uint32(vocabulary.separator[-1])
    if vocabulary.splitting.normalizer == NFC:
        keys["normalizer.nfc"] = True
    return keys


def _pair_extras(vocabulary: Vocabulary) -> dict[str, Any]:
    usual = replace(vocabulary, separator_ids=(), pair_type=None)
    if (usual.separator, usual.second_type) == (vocabulary.separator, vocabulary.second_type):
        return {}
    return {"separator_ids": vocabulary.separator, "pair_type": vocabulary.second_type}


def _stated_roles(vocabulary: Vocabulary) -> dict[str, int]:
    """Other readers can put only BOS and EOS around a text, so its frame takes those roles."""
    roles = dict(vocabulary.roles)
    if vocabulary.prefix:
        roles["bos"] = vocabulary.prefix[0]
    if vocabulary.suffix:
        roles["eos"] = vocabulary.suffix[-1]
    return roles


def _extras(vocabulary: Vocabulary, strips_by_default: bool) -> dict[str, Any]:
    """What the standard keys cannot state."""
    extras: dict[str, Any] = {}
    has_long_frame = len(vocabulary.prefix) > 1 or len(vocabulary.suffix) > 1
    if has_long_frame:
        logger.warning("other readers of this GGUF will add only one token at each end of a text")
    if has_long_frame or _stated_roles(vocabulary) != vocabulary.roles:
        extras["roles"] = dict(vocabulary.roles)
        extras["prefix_ids"] = vocabulary.prefix
        extras["suffix_ids"] = vocabulary.suffix
    if vocabulary.strips_left or vocabulary.strips_right or strips_by_default:
        extras["strips_left"] = sorted(vocabulary.strips_left)
        extras["strips_right"] = sorted(vocabulary.strips_right)
    return extras


def _kinds(vocabulary: Vocabulary) -> np.ndarray:
    kinds = np.frombuffer(vocabulary.kinds, np.uint8).astype(np.int32)
    for token in vocabulary.ids_of(Kind.CONTROL, Kind.USER_DEFINED):
        if _SHOWN.fullmatch(vocabulary.tokens[token]):
            kinds[token] = Kind.USER_DEFINED
        elif _CONTROL.fullmatch(vocabulary.tokens[token]):
            kinds[token] = Kind.CONTROL
    return kinds


def _pre_tokenizer(vocabulary: Vocabulary) -> str:
    """One rule can be written in many ways, so it is recognised by what it does."""
    words = vocabulary.splitting.words(_PROBE)
    for name, rule in PRE_TOKENIZERS.items():
        if rule.whole_words == vocabulary.whole_words and rule.splitting.words(_PROBE) == words:
            return name
    raise UnsupportedModelError("GGUF has no name for the way this tokenizer cuts text into words")


def _spaces(vocabulary: Vocabulary) -> dict[str, Any]:
    splitting = vocabulary.splitting
    if "".join(splitting.words(_PROBE)).removeprefix(SPACE) != _PROBE.replace(" ", SPACE):
        raise UnsupportedModelError(_CANNOT_NORMALIZE)
    tokens = list(vocabulary.tokens)
    for token in vocabulary.ids_of(Kind.USER_DEFINED):
        tokens[token] = tokens[token].replace(SPACE, " ")
    return {"tokens": tokens, "add_space_prefix": splitting.adds_space}


def ranked_merges(vocabulary: Vocabulary) -> Sequence[str]:
    """The stored merges, or else every way to make a token from two others, best token first."""
    if vocabulary.merges is not None:
        return list(vocabulary.merges)
    ids = vocabulary.ids_of(Kind.NORMAL)
    if vocabulary.scores is not None:
        ids.sort(key=vocabulary.scores.__getitem__, reverse=True)
    known = dict.fromkeys(vocabulary.tokens[token] for token in ids)
    return [
        f"{token[:cut]} {token[cut:]}"
        for token in known
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def _scores(vocabulary: Vocabulary) -> np.ndarray:
    """The stored scores, or else ones that rank each token as its first merge does."""
    if vocabulary.scores is not None:
        return np.array(vocabulary.scores, np.float32)
    ranks: dict[str, int] = {}
    for pair in ranked_merges(vocabulary):
        ranks.setdefault(pair.replace(" ", ""), len(ranks))
    return -np.array([ranks.get(token, len(ranks)) for token in vocabulary.tokens], np.float32)


def _templates(vocabulary: Vocabulary) -> dict[str, Any]:
    named = {name: text for name, text in vocabulary.templates.items() if name != "default"}
    keys: dict[str, Any] = {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    if "default" in vocabulary.templates:
        keys[TEMPLATE_KEY] = vocabulary.templates["default"]
    return keys
