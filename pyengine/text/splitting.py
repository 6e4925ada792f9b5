"""Cutting text into the words within which tokens are joined, and how those words are spelled."""

import codecs
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from typing import Any

from pyengine.errors import UnsupportedModelError

Step = dict[str, Any]  # a normalizer or pre-tokenizer, as tokenizer.json writes it

SPACE = "▁"
_NFC = {"type": "NFC"}
_EACH_DIGIT = {"type": "Digits", "individual_digits": True}
_ADD_SPACE = {"type": "Prepend", "prepend": SPACE}
_RESPELL_SPACES = [
    {"type": "Replace", "pattern": {kind: " "}, "content": SPACE} for kind in ("String", "Regex")
]
# Stretches that end before a word. Most of a text with a few accents is then ASCII, which is quick.
_STRETCH = re.compile(r".{64}[^a-z]*.*?(?:[a-z](?= [a-z])|\Z)|.+", re.DOTALL)

# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the rest from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
LETTER_TO_BYTE = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_TO_LETTER = {byte: letter for letter, byte in LETTER_TO_BYTE.items()}
BYTE_LETTERS = "".join(chr(_BYTE_TO_LETTER.get(byte, byte)) for byte in range(256))


@dataclass(frozen=True)
class Splitting:
    """A normalizer and a pre-tokenizer, as the `tokenizers` package runs them."""

    normalizer: Step | None = None
    pre_tokenizer: Step | None = None

    def words(self, text: str) -> list[str]:
        """The words of `text`, spelled as tokens are."""
        return list(map(self.spelled, self.cut(self.normalized(text))))

    def normalized(self, text: str) -> str:
        if not self.normalizer or (self.normalizer == _NFC and text.isascii()):
            return text
        if self._space_prefix is not None:
            return text and self._space_prefix + text.replace(" ", SPACE)
        return str(self._first[0].normalize_str(text))

    def cut(self, text: str, *, first: bool = True) -> list[str]:
        """The words of normalized text, yet to be `spelled`. `first`: no token precedes it."""
        if not self.pre_tokenizer:
            return [text]
        if self._ascii_patterns and text.isascii():
            return self._cut_ascii(text)
        if not self._cuts_before_words:
            return self._cut_by_package(text, first)
        words: list[str] = []
        for is_ascii, stretches in groupby(_STRETCH.findall(text), str.isascii):
            part = "".join(stretches)
            words += self._cut_ascii(part) if is_ascii else self._cut_by_package(part, first)
        return words

    def _cut_ascii(self, text: str) -> list[str]:
        words = [text]
        for pattern in self._ascii_patterns:
            words = list(filter(None, chain.from_iterable(map(pattern.split, words))))
        return words

    def _cut_by_package(self, text: str, first: bool) -> list[str]:
        _, pre_tokenizer = self._first if first else self._later
        import tokenizers

        # `pre_tokenize_str` would also work out the offsets in characters, which is slow.
        pieces = tokenizers.PreTokenizedString(text)
        pre_tokenizer.pre_tokenize(pieces)
        return [piece[0] for piece in pieces.get_splits("normalized", "byte")]

    def spelled(self, word: str) -> str:
        if self._cutter is self.pre_tokenizer:
            return word
        return codecs.charmap_decode(word.encode(), "strict", BYTE_LETTERS)[0]

    @cached_property
    def byte_level(self) -> bool:
        """Whether tokens spell bytes. Otherwise they spell characters, with ▁ for a space."""
        return "ByteLevel" in self._step_names()

    @cached_property
    def adds_space(self) -> bool:
        """Whether a text is given a leading space, which decoding takes off again."""
        return "".join(self.words("a")).startswith(SPACE)

    @cached_property
    def _space_prefix(self) -> str | None:
        """What the normalizer puts before a text, if all else that it does is to respell spaces."""
        steps = _leaves(self.normalizer)
        if not steps or steps[-1] not in _RESPELL_SPACES or steps[:-1] not in ([], [_ADD_SPACE]):
            return None
        return SPACE if steps[:-1] else ""

    @cached_property
    def _cutter(self) -> Step | None:
        """The pre-tokenizer without a last step that spells bytes.

        That step takes over half of the package's time, and only new words need it.
        """
        whole = self.pre_tokenizer or {}
        steps = whole.get("pretokenizers") if whole.get("type") == "Sequence" else None
        *before, last = steps or [whole]
        if last.get("type") != "ByteLevel" or last.get("add_prefix_space") is not False:
            return self.pre_tokenizer
        own = [_isolating(_GPT2)] if last.get("use_regex", True) else []
        return {"type": "Sequence", "pretokenizers": before + own}

    @cached_property
    def _ascii_patterns(self) -> list[re.Pattern[str]]:
        """The cutter for `re`, which is several times quicker, if all its steps are well known.

        Beyond ASCII, Python and the package may follow different versions of Unicode.
        """
        steps = [_isolating(_DIGIT) if s == _EACH_DIGIT else s for s in _leaves(self._cutter)]
        known = [step for rule in _FAMILIES.values() for step in flattened(rule.splitting._cutter)]
        if not all(step in known for step in steps):
            return []
        return [_for_ascii(step["pattern"]["Regex"]) for step in steps]

    @cached_property
    def _cuts_before_words(self) -> bool:
        """A well-known step that cuts here does so whatever comes before and after."""
        return bool(self._ascii_patterns) and self._cut_ascii("a b") == ["a", " b"]

    @cached_property
    def _first(self) -> tuple[Any, Any]:
        return self._build(json.dumps(self._cutter))

    @cached_property
    def _later(self) -> tuple[Any, Any]:
        scheme = '"prepend_scheme": "{}"'.format
        return self._build(json.dumps(self._cutter).replace(scheme("first"), scheme("never")))

    def _step_names(self) -> list[str]:
        steps = [*flattened(self.normalizer), *flattened(self.pre_tokenizer)]
        return [str(step.get("type")) for step in steps]

    def _build(self, pre_tokenizer: str) -> tuple[Any, Any]:
        import tokenizers

        description = {
            "normalizer": self.normalizer,
            "pre_tokenizer": json.loads(pre_tokenizer),
            "model": {"type": "BPE", "vocab": {}, "merges": []},
        }
        try:
            pipeline = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # the package raises nothing narrower
            raise UnsupportedModelError(
                f"tokenizers {tokenizers.__version__} cannot run the tokenizer's steps "
                f"({', '.join(self._step_names())}): {error}"
            ) from error
        return pipeline.normalizer, pipeline.pre_tokenizer


def flattened(step: Step | None) -> Iterator[Step]:
    """A step, and those within it if it is a sequence."""
    if step:
        yield step
        for key in "normalizers", "pretokenizers", "processors":
            for inner in step.get(key, ()):
                yield from flattened(inner)


def _leaves(step: Step | None) -> list[Step]:
    return [each for each in flattened(step) if each.get("type") != "Sequence"]


def replacing(pattern: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _isolating(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _for_ascii(pattern: str) -> re.Pattern[str]:
    """One of this module's patterns as a group, each Unicode category cut down to ASCII."""

    def members(category: re.Match[str]) -> str:
        found = (c for c in map(chr, range(128)) if unicodedata.category(c).startswith(category[1]))
        return re.escape("".join(found))

    # A class holds members, so a category that stands alone first gets a class of its own.
    pattern = re.sub(r"(\[.*?\])|\\p\{\w+\}", lambda part: part[1] or f"[{part[0]}]", pattern)
    pattern = re.sub(r"\\p\{(\w+)\}", members, pattern)
    return re.compile(f"({pattern})", re.ASCII)


def sentencepiece_splitting(*before: Step, add_space: bool) -> Splitting:
    """SentencePiece's own way: a space is added even to text that starts with one."""
    prefix = [_ADD_SPACE] if add_space else []
    steps = [*before, *prefix, replacing(" ", SPACE)]
    return Splitting({"type": "Sequence", "normalizers": steps})


def _byte_level(*patterns: str) -> Splitting:
    spell = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
    steps = [*map(_isolating, patterns), {"type": "ByteLevel", **spell}]
    return Splitting(None, {"type": "Sequence", "pretokenizers": steps})


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_GPT2 = _CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(number: str, letters: str = r"\p{L}") -> Splitting:
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return _byte_level(f"(?i:{_CONTRACTION})|{_LEAD}[{letters}]+|{number}|{symbols}|{_BLANKS}")


def _by_case(number: str, ending: str = "") -> Splitting:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return _byte_level(rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}")


@dataclass(frozen=True)
class PreTokenizer:
    """What a name in GGUF's `tokenizer.ggml.pre` stands for."""

    splitting: Splitting
    whole_words: bool = False  # these also add BOS unless the file says otherwise


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo": PreTokenizer(_byte_level(_GPT2)),
    "smollm starcoder refact command-r": PreTokenizer(_byte_level(_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(_by_letters(_THREE_DIGITS), True),
    "dbrx smaug-bpe glm4": PreTokenizer(_by_letters(_THREE_DIGITS)),
    "qwen2 deepseek-r1-qwen stablelm2": PreTokenizer(_by_letters(_DIGIT)),
    "qwen35": PreTokenizer(_by_letters(_DIGIT, r"\p{L}\p{M}")),
    "tekken": PreTokenizer(_by_case(_DIGIT), True),
    "gpt-4o llama4": PreTokenizer(_by_case(_THREE_DIGITS, f"(?i:{_CONTRACTION})?")),
    "deepseek-coder": PreTokenizer(
        _byte_level(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
    "default": PreTokenizer(_byte_level(r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
}
PRE_TOKENIZERS = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}

# Gemma 4 keeps each run of line breaks apart from the text around it.
GEMMA4 = Splitting(replacing(" ", SPACE), _isolating(r"\n+"))
