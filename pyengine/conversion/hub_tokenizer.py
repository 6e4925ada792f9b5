"""A vocabulary as tokenizer.json and tokenizer_config.json."""

import json
from typing import Any

from pyengine.text.splitting import SPACE
from pyengine.text.to_gguf import ranked_merges
from pyengine.text.vocabulary import Kind, Vocabulary

Json = dict[str, Any]


def tokenizer_json(vocabulary: Vocabulary) -> str:
    description = {
        "version": "1.0",
        "added_tokens": added_tokens(vocabulary),
        "normalizer": vocabulary.splitting.normalizer,
        "pre_tokenizer": vocabulary.splitting.pre_tokenizer,
        "post_processor": frame(vocabulary),
        "decoder": decoder(vocabulary),
        "model": model(vocabulary),
    }
    return json.dumps(description, ensure_ascii=False)


def tokenizer_config(vocabulary: Vocabulary) -> Json:
    config: Json = {
        f"{role}_token": vocabulary.tokens[id_] for role, id_ in vocabulary.roles.items()
    }
    # A family's own class would rebuild the tokenizer by its own rules.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if templates := vocabulary.templates:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        config["chat_template"] = templates["default"] if [*templates] == ["default"] else named
    return config


def added_tokens(vocabulary: Vocabulary) -> list[Json]:
    return [
        {
            "id": token,
            "content": vocabulary.tokens[token],
            "special": vocabulary.kinds[token] != Kind.USER_DEFINED,
            "lstrip": token in vocabulary.strips_left,
            "rstrip": token in vocabulary.strips_right,
            "single_word": token in vocabulary.single_words,
            "normalized": token in vocabulary.normalized,
        }
        for token in sorted(vocabulary.ids_of(Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED))
    ]


def model(vocabulary: Vocabulary) -> Json:
    unknown = vocabulary.roles.get("unk")
    byte_fallback = Kind.BYTE in vocabulary.kinds
    if vocabulary.unigram:
        scored = list(zip(vocabulary.tokens, vocabulary.scores or (), strict=True))
        return {
            "type": "Unigram",
            "unk_id": unknown,
            "byte_fallback": byte_fallback,
            "vocab": scored,
        }
    return {
        "type": "BPE",
        "unk_token": None if unknown is None else vocabulary.tokens[unknown],
        "fuse_unk": vocabulary.fuses_unknown,
        "byte_fallback": byte_fallback,
        "ignore_merges": vocabulary.whole_words,
        "merges": list(ranked_merges(vocabulary)),
        "vocab": {spelling: token for token, spelling in enumerate(vocabulary.tokens)},
    }


def frame(vocabulary: Vocabulary) -> Json | None:
    """The post-processor that puts tokens such as BOS and EOS around a text."""
    sides = {"bos": vocabulary.prefix, "eos": vocabulary.suffix}
    special_tokens = {
        side: {"id": side, "ids": ids, "tokens": [vocabulary.tokens[token] for token in ids]}
        for side, ids in sides.items()
        if ids
    }
    if not special_tokens:
        return None

    def framed(text: str) -> list[Json]:
        return [
            {"Sequence" if part == text else "SpecialToken": {"id": part, "type_id": 0}}
            for part in ("bos", text, "eos")
            if part == text or part in special_tokens
        ]

    return {
        "type": "TemplateProcessing",
        "single": framed("A"),
        "pair": framed("A") + framed("B"),
        "special_tokens": special_tokens,
    }


def decoder(vocabulary: Vocabulary) -> Json:
    if vocabulary.splitting.byte_level:
        return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(vocabulary.splitting.adds_space), "stop": 0},
    ]
    return {"type": "Sequence", "decoders": steps}
