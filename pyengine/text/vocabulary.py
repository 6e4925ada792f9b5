"""What every tokenizer file is read into."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from pyengine.errors import ModelFileError
from pyengine.text.splitting import Splitting

BYTE_SPELLING = re.compile("<0x[0-9A-F]{2}>")


class Kind(IntEnum):
    """A token's role, numbered as in GGUF and SentencePiece."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4  # matched whole wherever it is spelled, and shown
    UNUSED = 5
    BYTE = 6


SILENT = (Kind.CONTROL, Kind.UNKNOWN, Kind.UNUSED)  # the kinds that stand for no text


def padding(token: int) -> str:
    """The spelling of an id that no token has."""
    return f"[PAD{token}]"


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """The tokens of a model, and the rules by which text becomes them."""

    tokens: Sequence[str]
    kinds: bytes  # the Kind of each token
    splitting: Splitting
    # Pairs are joined in the order of the merges ("left right"), else of the joined tokens'
    # scores, else of their ids.
    merges: Sequence[str] | None = None
    scores: Sequence[float] | None = None
    unigram: bool = False  # the scores are a unigram model's, and nothing is joined
    wordpiece: bool = False  # each word is cut into the longest tokens that fit, from its start
    whole_words: bool = False  # a word that is a token is taken without joining
    whole_line_breaks: bool = False  # likewise, but only a run of line breaks
    fuses_unknown: bool = True  # a run of unknown characters is one unknown token
    # Added tokens that swallow the white space before or after them.
    strips_left: frozenset[int] = frozenset()
    strips_right: frozenset[int] = frozenset()
    single_words: frozenset[int] = frozenset()  # added tokens that never match inside a word
    normalized: frozenset[int] = frozenset()  # added tokens that are found after the normalizer
    roles: Mapping[str, int] = field(default_factory=dict)  # "bos", "eos", "unk", "pad"...
    end_tokens: frozenset[int] = frozenset()  # those that the files name beside "eos"
    add_bos: bool = False
    add_eos: bool = False
    # Whether a chat also gets BOS where its template has none. So says llama.cpp, for which GGUF
    # files are made. In transformers, the template alone decides.
    prefixes_chats: bool = False
    # What is added in place of BOS and of EOS, where a tokenizer names other tokens for that.
    prefix_ids: tuple[int, ...] = ()
    suffix_ids: tuple[int, ...] = ()
    # What parts the two texts of a pair, and the second's token type, if that is not the usual.
    separator_ids: tuple[int, ...] = ()
    pair_type: int | None = None
    templates: Mapping[str, str] = field(default_factory=dict)  # "default", "tool_use"...

    def __post_init__(self) -> None:
        size = len(self.tokens)
        for name, column in ("types", self.kinds), ("scores", self.scores):
            if column is not None and len(column) != size:
                raise ModelFileError(f"the tokenizer has {size} tokens but {len(column)} {name}")
        ends = [("end", token) for token in self.end_tokens]
        frame = [("added", each) for each in self.prefix_ids + self.suffix_ids + self.separator_ids]
        for role, token in [*self.roles.items(), *ends, *frame]:
            if not 0 <= token < size:
                raise ModelFileError(f"the {role} token {token} is not among the {size} tokens")
        for token in self.ids_of(Kind.BYTE):
            if not BYTE_SPELLING.fullmatch(self.tokens[token]):
                raise ModelFileError(f"byte token {token} is spelled {self.tokens[token]!r}")

    @property
    def prefix(self) -> list[int]:
        """The tokens that go before a text."""
        return self._added(self.prefix_ids, "bos") if self.add_bos else []

    @property
    def suffix(self) -> list[int]:
        """The tokens that go after a text."""
        return self._added(self.suffix_ids, "eos") if self.add_eos else []

    @property
    def separator(self) -> list[int]:
        """The tokens between two texts. RoBERTa, known by its </s>, doubles the end of a text."""
        doubles = [self.tokens[token] for token in self.suffix] == ["</s>"]
        return list(self.separator_ids) or self.suffix * (2 if doubles else 1)

    @property
    def second_type(self) -> int:
        """The token type of a pair's second text: 1 as in BERT, or 0 as in RoBERTa."""
        return int(len(self.separator) == 1) if self.pair_type is None else self.pair_type

    def _added(self, ids: tuple[int, ...], role: str) -> list[int]:
        return list(ids) or ([self.roles[role]] if role in self.roles else [])

    def resized(self, size: int) -> "Vocabulary":
        """This vocabulary cut to `size`, or padded to it with unused tokens."""
        extra = range(len(self.tokens), size)
        return replace(
            self,
            tokens=[*self.tokens[:size], *map(padding, extra)],
            kinds=self.kinds[:size] + bytes([Kind.UNUSED]) * len(extra),
            scores=None if self.scores is None else [*self.scores[:size], *[-1e4] * len(extra)],
            roles={role: token for role, token in self.roles.items() if token < size},
            end_tokens=frozenset(token for token in self.end_tokens if token < size),
            normalized=frozenset(token for token in self.normalized if token < size),
        )

    def spelling(self, token: int) -> str:
        """The text that an added token is found by."""
        written = self.tokens[token]
        return self.splitting.normalized(written) if token in self.normalized else written

    def respelled(self) -> list[str]:
        """The added tokens that the normalizer changes before they are looked for."""
        return [
            self.tokens[t] for t in sorted(self.normalized) if self.spelling(t) != self.tokens[t]
        ]

    def ids_of(self, *kinds: Kind) -> list[int]:
        """The tokens of the given kinds, found without a Python loop over the vocabulary."""
        found = []
        for kind in kinds:
            index = -1
            while (index := self.kinds.find(kind, index + 1)) >= 0:
                found.append(index)
        return found
