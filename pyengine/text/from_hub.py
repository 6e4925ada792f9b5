"""Reading a vocabulary from the files of a hub folder."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pyengine.checkpoints import Checkpoint
from pyengine.checkpoints.files import parsing
from pyengine.errors import ModelFileError, UnsupportedModelError
from pyengine.text.pre_tokenizers import PRE_TOKENIZERS
from pyengine.text.sentencepiece import sentencepiece_vocabulary
from pyengine.text.splitting import SPACE, Splitting, Step, flattened
from pyengine.text.vocabulary import BYTE_SPELLING, Kind, Vocabulary, padding
from pyengine.text.wordpiece import CONTINUES, bert_splitting, wordpiece_vocabulary

logger = logging.getLogger(__name__)

Json = Mapping[str, Any]

_ROLES = ("bos", "eos", "unk", "pad", "sep", "mask")
_ALGORITHMS = ("BPE", "Unigram", "WordPiece")
_MOST_TOKENS = 2**22
_BRACKETED = re.compile(r"[<\[].+[>\]]")


def hub_vocabulary(checkpoint: Checkpoint) -> Vocabulary:
    config = _read_config(checkpoint)
    vocabulary = _read_tokens(checkpoint, config)
    with parsing(f"The tokenizer's settings in {checkpoint.name}"):
        vocabulary = _with_added(vocabulary, _configured_tokens(checkpoint, config))
        return with_hub_settings(vocabulary, checkpoint)


def with_hub_settings(vocabulary: Vocabulary, checkpoint: Checkpoint) -> Vocabulary:
    """A vocabulary with the roles, end tokens and templates that a folder's configs state."""
    config = _read_config(checkpoint)
    templates = _templates(checkpoint, config)
    return replace(_with_roles(vocabulary, checkpoint, config), templates=templates)


def _read_config(checkpoint: Checkpoint) -> Json:
    config = checkpoint.read_json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # which replaced this file
        config |= checkpoint.read_json("special_tokens_map.json")
    return config


def _read_tokens(checkpoint: Checkpoint, config: Json) -> Vocabulary:
    if description := checkpoint.read_json("tokenizer.json"):
        with parsing(f"tokenizer.json of {checkpoint.name}"):
            return _from_description(description)
    if (model := checkpoint.read_file("tokenizer.model")) is not None:
        with parsing(f"tokenizer.model of {checkpoint.name}"):
            vocabulary = _as_transformers_runs_it(sentencepiece_vocabulary(model), config)
    elif (merges := checkpoint.read_file("merges.txt")) is not None:
        with parsing(f"vocab.json or merges.txt of {checkpoint.name}"):
            vocabulary = _from_merges(checkpoint, merges.decode("utf-8-sig"), config)
    elif (listing := checkpoint.read_file("vocab.txt")) is not None:
        with parsing(f"vocab.txt of {checkpoint.name}"):
            return _from_listing(listing.decode("utf-8-sig"), config)
    else:
        raise ModelFileError(
            f"{checkpoint.name} has no tokenizer.json, tokenizer.model, vocab.txt, or vocab.json "
            "with merges.txt; pass a tokenizer's path or hub id as tokenizer"
        )
    return replace(
        vocabulary,
        add_bos=config.get("add_bos_token", vocabulary.add_bos),
        add_eos=config.get("add_eos_token", False),
    )


def _from_description(description: Json) -> Vocabulary:
    model = description["model"]
    algorithm = _algorithm(model)
    merges = scores = None
    if algorithm == "WordPiece":
        tokens, kinds = _by_id(model["vocab"])
        unknown = model["vocab"][model["unk_token"]]
    elif algorithm == "BPE":
        tokens, kinds = _by_id(model["vocab"])
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        unknown = model["vocab"].get(model.get("unk_token"))
    else:
        tokens, scores = map(list, zip(*model["vocab"], strict=True))
        kinds = bytearray([Kind.NORMAL]) * len(tokens)
        unknown = model.get("unk_id")
    if model.get("byte_fallback"):
        for token, spelling in enumerate(tokens):
            if spelling.startswith("<0x") and BYTE_SPELLING.fullmatch(spelling):
                kinds[token] = Kind.BYTE
    vocabulary = Vocabulary(
        tokens=tokens,
        kinds=bytes(kinds),
        splitting=Splitting(description.get("normalizer"), description.get("pre_tokenizer")),
        merges=merges,
        scores=scores,
        unigram=algorithm == "Unigram",
        wordpiece=algorithm == "WordPiece",
        whole_words=bool(model.get("ignore_merges")),
        fuses_unknown=algorithm == "Unigram" or bool(model.get("fuse_unk")),
        roles={} if unknown is None else {"unk": unknown},
    )
    _check_spaces(vocabulary)  # and steps that cannot be run are refused now
    added = description.get("added_tokens", ())
    normalized = frozenset(entry["id"] for entry in added if entry.get("normalized"))
    vocabulary = replace(_with_added(vocabulary, added), normalized=normalized)
    return _with_frame(vocabulary, description.get("post_processor"))


def _algorithm(model: Json) -> str:
    untyped = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    algorithm: str = model.get("type", untyped)
    usual_prefix = CONTINUES if algorithm == "WordPiece" else ""
    prefix = model.get("continuing_subword_prefix", usual_prefix) or ""
    if prefix != usual_prefix or model.get("end_of_word_suffix"):
        algorithm += " with word markers"
    if algorithm not in _ALGORITHMS:
        raise UnsupportedModelError(
            f"the tokenizer model {algorithm!r} is not supported; "
            f"supported: {', '.join(_ALGORITHMS)}"
        )
    return algorithm


def _check_spaces(vocabulary: Vocabulary) -> None:
    """The file's decoder is not run: text is what the tokens spell, with ▁ for a space."""
    spelled = "".join(vocabulary.splitting.words("a a"))
    implied = vocabulary.wordpiece or vocabulary.splitting.byte_level
    if not implied and " " not in spelled.replace(SPACE, " "):
        logger.warning("the tokenizer spells 'a a' as %r, so decoded text lacks spaces", spelled)


def _by_id(ids: Mapping[str, int]) -> tuple[list[str], bytearray]:
    size = _checked_size(ids.values())
    if list(ids.values()) == list(range(size)) and "" not in ids:  # as nearly every file has them
        return list(ids), bytearray([Kind.NORMAL]) * size
    tokens = [""] * size
    kinds = bytearray([Kind.UNUSED]) * size
    for spelling, token in ids.items():
        tokens[token] = spelling
        kinds[token] = Kind.NORMAL
    return [spelling or padding(token) for token, spelling in enumerate(tokens)], kinds


def _checked_size(ids: Iterable[int]) -> int:
    ids = list(ids)
    if min(ids) < 0 or max(ids) >= _MOST_TOKENS:
        raise ValueError(f"its token ids are not within 0 to {_MOST_TOKENS - 1}")
    return max(ids) + 1


def _pair_fields(post_processor: Step | None) -> dict[str, Any]:
    """What a template puts between two texts. The other post-processors do the usual."""
    for step in flattened(post_processor):
        texts = [at for at, part in enumerate(step.get("pair", ())) if "Sequence" in part]
        if len(texts) == 2:
            *between, second = step["pair"][texts[0] + 1 : texts[1] + 1]
            specials = (step["special_tokens"][part["SpecialToken"]["id"]] for part in between)
            return {
                "separator_ids": tuple(token for each in specials for token in each["ids"]),
                "pair_type": int(second["Sequence"]["type_id"]),
            }
    return {}


def _with_frame(vocabulary: Vocabulary, post_processor: Step | None) -> Vocabulary:
    """What the post-processor puts around a text. It is BOS and EOS, unless others are named."""
    before: list[int] = []
    after: list[int] = []
    for step in flattened(post_processor):
        if step["type"] in ("BertProcessing", "RobertaProcessing"):
            before = [step["cls"][1]]
            after = [step["sep"][1]]
        side = before
        for part in step.get("single", ()):
            if "Sequence" in part:
                side = after
            else:
                side += step["special_tokens"][part["SpecialToken"]["id"]]["ids"]
    frame = {role: side[0] for role, side in (("bos", before), ("eos", after)) if len(side) == 1}
    return replace(
        vocabulary,
        roles={**vocabulary.roles, **frame},
        add_bos=bool(before),
        add_eos=bool(after),
        prefix_ids=tuple(before),
        suffix_ids=tuple(after),
        **_pair_fields(post_processor),
    )


def _as_transformers_runs_it(vocabulary: Vocabulary, config: Json) -> Vocabulary:
    """Unlike SentencePiece, transformers adds no space before one, nor after a control token."""
    if not config or vocabulary.unigram or not vocabulary.splitting.adds_space:
        return vocabulary
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    step = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    return replace(vocabulary, splitting=Splitting(None, step))


def _from_listing(listing: str, config: Json) -> Vocabulary:
    splitting = bert_splitting(
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        chinese=config.get("tokenize_chinese_chars", True),
    )
    return wordpiece_vocabulary(re.split("\r?\n", listing.rstrip("\r\n")), splitting, {})


def _from_merges(checkpoint: Checkpoint, merges: str, config: Json) -> Vocabulary:
    """These two files do not say how words are cut; the tokenizer's class does."""
    ids = checkpoint.read_json("vocab.json")
    if not ids:
        raise ModelFileError(f"{checkpoint.name} has merges.txt but no vocab.json")
    family = config.get("tokenizer_class") or checkpoint.metadata.get("model_type", "")
    family = family.lower().removesuffix("fast").removesuffix("tokenizer")
    if family.startswith("qwen"):
        pre_tokenizer = PRE_TOKENIZERS["qwen35" if family.startswith("qwen3_5") else "qwen2"]
        splitting = replace(pre_tokenizer.splitting, normalizer={"type": "NFC"})
    else:
        step = {"type": "ByteLevel", "trim_offsets": False, "use_regex": True}
        splitting = Splitting(
            None, step | {"add_prefix_space": bool(config.get("add_prefix_space"))}
        )
    tokens, kinds = _by_id(ids)
    pairs = [line for line in merges.splitlines() if line and not line.startswith("#version")]
    roles = {"eos": ids["<|endoftext|>"]} if "<|endoftext|>" in ids else {}
    return Vocabulary(
        tokens=tokens, kinds=bytes(kinds), splitting=splitting, merges=pairs, roles=roles
    )


def _configured_tokens(checkpoint: Checkpoint, config: Json) -> Iterator[Json]:
    if "added_tokens_decoder" in config:
        for token, added in config["added_tokens_decoder"].items():
            yield {**added, "id": int(token)}
    else:
        for content, token in checkpoint.read_json("added_tokens.json").items():
            yield {"content": content, "id": token, "special": content in _listed_special(config)}


def _listed_special(config: Json) -> list[str]:
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or ()
    return list(map(_spelling, listed.values() if isinstance(listed, dict) else listed))


def _spelling(named: Any) -> Any:
    return named["content"] if isinstance(named, Mapping) else named


def _with_added(vocabulary: Vocabulary, added_tokens: Iterable[Json]) -> Vocabulary:
    added = {entry["id"]: entry for entry in added_tokens}
    if not added:
        return vocabulary
    vocabulary = vocabulary.resized(max(len(vocabulary.tokens), _checked_size(added)))
    tokens = list(vocabulary.tokens)
    kinds = bytearray(vocabulary.kinds)
    for token, entry in added.items():
        if not isinstance(entry["content"], str):
            raise ValueError(f"added token {token} is not text")
        if kinds[token] in (Kind.NORMAL, Kind.UNUSED) or entry.get("special"):
            tokens[token] = entry["content"]
            kinds[token] = Kind.CONTROL if entry.get("special") else Kind.USER_DEFINED
    return replace(
        vocabulary,
        tokens=tokens,
        kinds=bytes(kinds),
        strips_left=vocabulary.strips_left | {t for t in added if added[t].get("lstrip")},
        strips_right=vocabulary.strips_right | {t for t in added if added[t].get("rstrip")},
        single_words=vocabulary.single_words | {t for t in added if added[t].get("single_word")},
    )


def _with_roles(vocabulary: Vocabulary, checkpoint: Checkpoint, config: Json) -> Vocabulary:
    """Find BOS, EOS and the like, which are control tokens even if they were not added as such."""
    tokens = vocabulary.tokens
    kinds = bytearray(vocabulary.kinds)
    model = {**checkpoint.metadata, **(checkpoint.metadata.get("text_config") or {})}
    roles = dict(vocabulary.roles)
    for role in _ROLES:
        if f"{role}_token" in config:
            found = _find(tokens, _spelling(config[f"{role}_token"]))
        else:  # an id in config.json may be a class's default, and so any token at all
            found = _within(tokens, roles.get(role, model.get(f"{role}_token_id")))
            found = [token for token in found if _BRACKETED.fullmatch(tokens[token])]
        for token in found[:1]:
            roles[role] = token
            kinds[token] = Kind.UNKNOWN if kinds[token] == Kind.UNKNOWN else Kind.CONTROL
    for spelling in _listed_special(config):
        for token in _find(tokens, spelling):
            kinds[token] = Kind.CONTROL if kinds[token] == Kind.NORMAL else kinds[token]
    ends = (model | checkpoint.read_json("generation_config.json")).get("eos_token_id")
    return replace(
        vocabulary, kinds=bytes(kinds), roles=roles, end_tokens=frozenset(_within(tokens, ends))
    )


def _find(tokens: Sequence[str], spelling: str | None) -> list[int]:
    try:
        return [tokens.index(spelling)] if spelling else []
    except ValueError:
        return []


def _within(tokens: Sequence[str], ids: int | list[int] | None) -> list[int]:
    listed = [ids] if isinstance(ids, int) else ids or []
    return [token for token in listed if 0 <= token < len(tokens)]


def _templates(checkpoint: Checkpoint, config: Json) -> dict[str, str]:
    files = {"default": "chat_template", "tool_use": "additional_chat_templates/tool_use"}
    found = {name: checkpoint.read_file(f"{stem}.jinja") for name, stem in files.items()}
    if any(found.values()):
        return {name: text.decode("utf-8-sig") for name, text in found.items() if text}
    named = config.get("chat_template") or checkpoint.read_json("chat_template.json").get(
        "chat_template", []
    )
    if isinstance(named, str):
        return {"default": named}
    return {entry["name"]: entry["template"] for entry in named}
