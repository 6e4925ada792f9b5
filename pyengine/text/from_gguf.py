"""Reading a vocabulary from GGUF metadata."""

import base64
import json
import logging
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import index
from typing import Any

from pyengine.errors import ModelFileError, UnsupportedModelError
from pyengine.text.pre_tokenizers import GEMMA4, PRE_TOKENIZERS
from pyengine.text.splitting import SPACE, Splitting, Step, sentencepiece_splitting
from pyengine.text.vocabulary import Kind, Vocabulary
from pyengine.text.wordpiece import bert_splitting, with_marks, wordpiece_vocabulary

logger = logging.getLogger(__name__)

PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
ROLE_KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "unk": "unknown_token_id",
    "pad": "padding_token_id",
    "sep": "seperator_token_id",  # as the format spells it
    "mask": "mask_token_id",
}
# Our own key: JSON of the fields of a `Vocabulary` that the standard keys would get wrong.
EXTRAS_KEY = "tokenizer.pyengine.extras"
EXTRA_FIELDS: dict[str, Callable[[Any], Any]] = {
    "prefix_ids": lambda ids: tuple(map(index, ids)),
    "suffix_ids": lambda ids: tuple(map(index, ids)),
    "separator_ids": lambda ids: tuple(map(index, ids)),
    "pair_type": index,
    "strips_left": lambda ids: frozenset(map(index, ids)),
    "strips_right": lambda ids: frozenset(map(index, ids)),
    "roles": lambda roles: {role: index(roles[role]) for role in ROLE_KEYS if role in roles},
}
NFC = {"type": "NFC"}
END_KEYS = ("eot_token_id", "eom_token_id")
_FILL_IN_END_KEYS = ("fim_pad_token_id", "fim_rep_token_id", "fim_sep_token_id")


def gguf_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    keys = {key.removeprefix(PREFIX): metadata[key] for key in metadata if key.startswith(PREFIX)}
    if "tokens" not in keys:
        raise ModelFileError("the file holds no tokenizer; pass one's path or hub id as tokenizer")
    for name in "tokens", "merges":
        if not _is_text(keys.get(name, [])):
            raise ValueError(f"its {name} are not text")
    model = keys.get("model")
    tokens = list(keys["tokens"])
    if model not in _MODELS:
        raise UnsupportedModelError(
            f"the tokenizer model {model!r} is not supported; supported: {', '.join(_MODELS)}"
        )
    fields = gguf_settings(metadata, len(tokens)) | {
        "tokens": tokens,
        "kinds": bytes(iter(keys.get("token_type", [Kind.NORMAL] * len(tokens)))),
        "add_eos": bool(keys.get("add_eos_token")),
        "prefixes_chats": True,
    }
    vocabulary = _MODELS[model](keys, fields)
    if model == "llama" and _is_phi3(metadata, vocabulary):
        vocabulary = replace(vocabulary, strips_right=_phi3_stripping(vocabulary))
    extras = json.loads(metadata.get(EXTRAS_KEY, "{}"))
    stated = {name: read(extras[name]) for name, read in EXTRA_FIELDS.items() if name in extras}
    return replace(vocabulary, **stated) if stated else vocabulary


def gguf_settings(metadata: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The fields of a `Vocabulary` of `size` tokens that say how a model uses it."""
    named = {role: int(metadata.get(PREFIX + key, -1)) for role, key in ROLE_KEYS.items()}
    ends = [PREFIX + key for key in END_KEYS + _FILL_IN_END_KEYS]
    return {
        # Converters write -1, or an id past the end, for a role that no token has.
        "roles": {role: token for role, token in named.items() if 0 <= token < size},
        "end_tokens": frozenset(int(metadata[key]) for key in ends if key in metadata),
        "templates": {
            key.removeprefix(TEMPLATE_KEY)[1:] or "default": str(metadata[key])
            for key in metadata
            if key == TEMPLATE_KEY or key.startswith(f"{TEMPLATE_KEY}.")
        },
    }


def _is_text(array: object) -> bool:
    # An array's items are all of one type.
    return isinstance(array, Sequence) and isinstance(next(iter(array), ""), str)


def _merged(keys: Mapping[str, Any], fields: dict[str, Any]) -> Vocabulary:
    name = keys.get("pre") or "default"
    if name not in PRE_TOKENIZERS:
        raise UnsupportedModelError(
            f"the pre-tokenizer {name!r} is not supported; pass the model's hub id or folder as "
            "tokenizer"
        )
    if name == "default":
        logger.warning(
            "the file names no pre-tokenizer, so text may not be cut as the model expects; "
            "pass the model's hub id or folder as tokenizer"
        )
    rule = PRE_TOKENIZERS[name]
    splitting = rule.splitting
    if keys.get("metaspace.prepend_scheme") == "first":
        splitting = _with_space_first(splitting)
    if keys.get("normalizer.nfc") and not splitting.normalizer:
        splitting = replace(splitting, normalizer=NFC)
    return Vocabulary(
        **fields,
        splitting=splitting,
        merges=keys.get("merges"),
        whole_words=rule.whole_words,
        add_bos=bool(keys.get("add_bos_token", rule.add_bos)),
        whole_line_breaks=rule.whole_line_breaks,
        fuses_unknown=rule.splitting.byte_level,
    )


def _with_space_first(splitting: Splitting) -> Splitting:
    add = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
    steps = {"type": "Sequence", "pretokenizers": [add, splitting.pre_tokenizer]}
    return replace(splitting, pre_tokenizer=steps)


def _sentencepiece(keys: Mapping[str, Any], fields: dict[str, Any]) -> Vocabulary:
    scores = keys.get("scores")
    return Vocabulary(
        **fields | {"roles": {"unk": 0, "bos": 1, "eos": 2} | fields["roles"]},
        splitting=sentencepiece_splitting(add_space=keys.get("add_space_prefix", True)),
        scores=None if scores is None else array("f", scores),
        add_bos=bool(keys.get("add_bos_token", True)),
    )


def _gemma4(keys: Mapping[str, Any], fields: dict[str, Any]) -> Vocabulary:
    # Early files say that BOS is not added, and the model is lost without it.
    return Vocabulary(
        **fields, splitting=GEMMA4, merges=keys["merges"], whole_line_breaks=True, add_bos=True
    )


def _wordpiece(keys: Mapping[str, Any], fields: dict[str, Any]) -> Vocabulary:
    tokens = with_marks(fields["tokens"], fields["kinds"])
    # Older files do not say whether case counts, but only a cased vocabulary has capitals.
    lowercase = bool(keys.get("normalizer.lowercase", "A" not in tokens))
    strip_accents = bool(keys.get("normalizer.strip_accents", lowercase))
    splitting = bert_splitting(lowercase=lowercase, strip_accents=strip_accents, chinese=True)
    return wordpiece_vocabulary(tokens, splitting, fields)


def _unigram(keys: Mapping[str, Any], fields: dict[str, Any]) -> Vocabulary:
    fields["add_eos"] = bool(keys.get("add_eos_token", True))
    return Vocabulary(
        **fields,
        splitting=unigram_splitting(keys),
        scores=array("f", keys["scores"]),
        unigram=True,
        add_bos=bool(keys.get("add_bos_token", "bos" in fields["roles"])),
    )


def unigram_splitting(keys: Mapping[str, Any]) -> Splitting:
    normalizer = None
    if table := bytes(keys.get("precompiled_charsmap", b"")):
        encoded = base64.b64encode(table).decode()
        normalizer = {"type": "Precompiled", "precompiled_charsmap": encoded}
    steps: list[Step] = []
    if keys.get("remove_extra_whitespaces"):
        steps.append({"type": "WhitespaceSplit"})
    scheme = "always" if keys.get("add_space_prefix", True) else "never"
    steps.append({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme})
    return Splitting(normalizer, {"type": "Sequence", "pretokenizers": steps})


def _is_phi3(metadata: Mapping[str, Any], vocabulary: Vocabulary) -> bool:
    """Some exports restate Phi-3 as a Llama. Its spare tokens still give it away."""
    spares = vocabulary.tokens[32002:32003] == ["<|placeholder1|>"]
    return spares or metadata.get("general.architecture") == "phi3"


def _phi3_stripping(vocabulary: Vocabulary) -> frozenset[int]:
    """Phi-3's added tokens swallow the white space after them, which no key records."""
    added = vocabulary.ids_of(Kind.CONTROL, Kind.USER_DEFINED)
    return frozenset(t for t in added if vocabulary.tokens[t] not in ("<s>", "<|endoftext|>"))


_MODELS = {
    "gpt2": _merged,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}
