"""Text to token ids and back."""

import operator
import re
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache, partial

from pyengine.text.added import AddedTokens
from pyengine.text.splitting import LETTER_TO_BYTE, SPACE
from pyengine.text.vocabulary import Kind, Vocabulary
from pyengine.text.words import WordEncoder

EndTokens = int | str | Iterable[int | str]

# Files often name only the end of the document, so the end of a turn is known by its spelling.
_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<EOT>",
)  # fmt: skip
# Some files mark the tokens that structure a chat as user-defined.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+>|<.+[|｜]>|<start_of_turn>")
_SILENT = (Kind.CONTROL, Kind.UNKNOWN, Kind.UNUSED)
_SHORT_TEXT = 16  # such as the line breaks and roles that a template puts between control tokens


class Tokenizer:
    """A model's tokenizer. `load_tokenizer` makes one; any number of threads may share it."""

    def __init__(self, vocabulary: Vocabulary, *, eos: EndTokens | None = None) -> None:
        self.vocabulary = vocabulary
        self.size = len(vocabulary.tokens)
        self.bos = vocabulary.roles.get("bos")
        self.eos = vocabulary.roles.get("eos")
        self.templates: Mapping[str, str] = vocabulary.templates
        self._words = WordEncoder(vocabulary)
        self._encode_text = partial(_encode_text, vocabulary, self._words)
        self._encode_short = lru_cache(256)(self._encode_text)
        self._shown = [cache(partial(_shown, vocabulary, special)) for special in (False, True)]

        marked = vocabulary.ids_of(Kind.CONTROL, Kind.UNKNOWN)
        self._marked = {vocabulary.tokens[token]: token for token in marked}
        self.spelled_ends = spelled_ends = self._find_spelled_ends()
        added = set(vocabulary.ids_of(Kind.USER_DEFINED))
        unmarked = {t for t in added if _LOOKS_LIKE_CONTROL.fullmatch(vocabulary.tokens[t])}
        controls = {*marked, *unmarked, *spelled_ends}
        self.controls = AddedTokens(vocabulary, controls)
        self._user_defined = AddedTokens(vocabulary, added - controls, vocabulary.single_words)
        self._words.exclude(unmarked | spelled_ends)

        named_ends = vocabulary.end_tokens | ({self.eos} if self.eos is not None else set())
        self.end_tokens = named_ends | spelled_ends if eos is None else self._chosen_ends(eos)

    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """The token ids of `text`.

        `add_special` adds BOS and EOS if the model wants them and the text lacks them.
        Without `parse_special`, the spelling of a control token is ordinary text.
        """
        if not isinstance(text, str):
            raise TypeError(f"the text to tokenize must be a str, not {type(text).__name__}")
        tokens = self.encode_parts(self.controls.split(text) if parse_special else [text])
        if add_special:
            if self.vocabulary.add_bos and self.bos is not None and tokens[:1] != [self.bos]:
                tokens.insert(0, self.bos)
            if self.vocabulary.add_eos and self.eos is not None and tokens[-1:] != [self.eos]:
                tokens.append(self.eos)
        return tokens

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Encode a mix of ready tokens and of text in which no control token is looked for."""
        tokens: list[int] = []
        for part in parts:
            for piece in [part] if isinstance(part, int) else self._user_defined.split(part):
                if isinstance(piece, int):
                    tokens.append(piece)
                    continue
                encode = self._encode_short if len(piece) <= _SHORT_TEXT else self._encode_text
                tokens += encode(piece, not tokens)
        return tokens

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of `ids`. Control tokens are left out, unless `special` asks for them."""
        data = b"".join(map(self._shown[bool(special)], map(operator.index, ids)))
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.vocabulary.splitting.adds_space else text

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for, or a control token's spelling."""
        return _bytes_of(self.vocabulary, token)

    def is_control(self, token: int) -> bool:
        """Whether a token stands for no text: a control token, the unknown one, or padding."""
        return self.vocabulary.kinds[token] in _SILENT

    def token_id(self, spelling: str) -> int | None:
        """The token that the vocabulary spells this way, if there is one."""
        return self.controls.ids.get(spelling, self._words.ids.get(spelling))

    def _find_spelled_ends(self) -> frozenset[int]:
        found = {end: self._marked.get(end, self._words.ids.get(end)) for end in _ENDS}
        found["</s>"] = self._marked.get("</s>")  # in some vocabularies it is an HTML tag
        if found["<|return|>"] is not None and found["<|call|>"] is not None:
            del found["<|end|>"]  # there it only ends one channel of the reply
        return frozenset(token for token in found.values() if token is not None)

    def _chosen_ends(self, eos: EndTokens) -> frozenset[int]:
        tokens = set()
        for end in eos if isinstance(eos, Iterable) and not isinstance(eos, str) else [eos]:
            found = self.encode_parts(self.controls.split(end)) if isinstance(end, str) else [end]
            if len(found) != 1:
                raise ValueError(f"eos {end!r} is not one token; pass it as `stop` instead")
            tokens.add(_checked(self.vocabulary, operator.index(found[0])))
        return frozenset(tokens)


def _encode_text(vocabulary: Vocabulary, words: WordEncoder, text: str, first: bool) -> list[int]:
    _check_is_unicode(text)
    return words.encode(vocabulary.splitting.cut(text, first=first))


def _checked(vocabulary: Vocabulary, token: int) -> int:
    size = len(vocabulary.tokens)
    if not 0 <= token < size:
        raise ValueError(f"token id {token} is outside the vocabulary (0 to {size - 1})")
    return token


def _shown(vocabulary: Vocabulary, special: bool, token: int) -> bytes:
    silent = vocabulary.kinds[_checked(vocabulary, token)] in _SILENT
    return b"" if silent and not special else _bytes_of(vocabulary, token)


def _bytes_of(vocabulary: Vocabulary, token: int) -> bytes:
    spelling, kind = vocabulary.tokens[token], vocabulary.kinds[token]
    if kind == Kind.BYTE:
        return bytes.fromhex(spelling[3:-1])
    if kind in _SILENT:
        return spelling.encode()
    if not vocabulary.splitting.byte_level:
        return spelling.replace(SPACE, " ").encode()
    if kind == Kind.USER_DEFINED:
        return spelling.encode()
    try:
        return spelling.translate(LETTER_TO_BYTE).encode("latin-1")
    except UnicodeEncodeError:  # an added token that its file calls normal
        return spelling.encode()


def _check_is_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text holds the lone surrogate {text[error.start]!r}, which is no character; "
            "decode its source as UTF-8"
        ) from None
