"""Text to token ids and back."""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress

from pyengine.arguments import checked_token_id
from pyengine.text.added import AddedTokens
from pyengine.text.splitting import LETTER_TO_BYTE, SPACE
from pyengine.text.vocabulary import SILENT, Kind, Vocabulary
from pyengine.text.word_encoder import WordEncoder
from pyengine.text.wordpiece import CONTINUES

EndTokens = int | str | Iterable[int | str]

# Files often name only the end of the document, so the end of a turn is known by its spelling.
_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>",
    "<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<EOT>",
)  # fmt: skip
# Some files mark the tokens that structure a chat as user-defined.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|｜].+>|<.+[|｜]>|<start_of_turn>")


class Tokenizer:
    """A model's tokenizer. `load_tokenizer` makes one; any number of threads may share it."""

    def __init__(self, vocabulary: Vocabulary, *, eos: EndTokens | None = None) -> None:
        self.vocabulary = vocabulary
        self.size = len(vocabulary.tokens)
        self.bos = vocabulary.roles.get("bos")
        self.eos = vocabulary.roles.get("eos")
        self.templates: Mapping[str, str] = vocabulary.templates
        self._encoder = WordEncoder(vocabulary)

        marked = vocabulary.ids_of(Kind.CONTROL, Kind.UNKNOWN)
        self._marked = {vocabulary.tokens[token]: token for token in marked}
        self.spelled_ends = spelled_ends = self._find_spelled_ends()
        added = set(vocabulary.ids_of(Kind.USER_DEFINED))
        unmarked = {t for t in added if _LOOKS_LIKE_CONTROL.fullmatch(vocabulary.tokens[t])}
        controls = {*marked, *unmarked, *spelled_ends}
        self._encoder.exclude(unmarked | spelled_ends)
        self.controls = AddedTokens(vocabulary, {t: vocabulary.tokens[t] for t in controls})

        def find(ids: Set[int]) -> AddedTokens:
            spellings = {token: vocabulary.spelling(token) for token in ids}
            return AddedTokens(vocabulary, spellings, vocabulary.single_words - controls)

        # Some added tokens are looked for in the text as it is written, the rest once normalized.
        plain = added - controls
        late = vocabulary.normalized & (added | controls)
        self._early = find(plain - late)
        self._early_controls = find(controls - late) if controls & late else self.controls
        self._late = find(plain & late)
        self._late_with_controls = find(late)
        self._respelled = {token: vocabulary.spelling(token) for token in plain & late}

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
        if parse_special:
            tokens = self._encode(self._early_controls.split(text), self._late_with_controls)
        else:
            tokens = self.encode_parts([text])
        if add_special:
            prefix = self.vocabulary.prefix
            suffix = self.vocabulary.suffix
            starts_so = tokens[: len(prefix)] == prefix
            ends_so = tokens[-len(suffix) :] == suffix
            tokens = [*([] if starts_so else prefix), *tokens, *([] if ends_so else suffix)]
        return tokens

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """Encode a mix of ready tokens and of text in which no control token is looked for."""
        return self._encode(parts, self._late)

    def decode(self, ids: Iterable[int], *, special: bool = False, padded_to: int = 0) -> str:
        """The text of `ids`. Control tokens are left out, unless `special` asks for them.

        A model may have more ids than its tokenizer. Those below `padded_to` give no text.
        """
        tokens = [
            checked_token_id(token, self.size)
            for token in ids
            if not self.size <= token < padded_to
        ]
        shown = [token for token in tokens if special or not self.is_control(token)]
        text = b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        spaced = self.vocabulary.wordpiece or self.vocabulary.splitting.adds_space
        return text.removeprefix(" ") if spaced else text

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for, or a control token's spelling."""
        vocabulary = self.vocabulary
        kind = vocabulary.kinds[checked_token_id(token, self.size)]
        spelling = self._respelled.get(token, vocabulary.tokens[token])
        if kind == Kind.BYTE:
            return bytes.fromhex(spelling[3:-1])
        if vocabulary.wordpiece:
            continues = spelling.startswith(CONTINUES)
            return (spelling.removeprefix(CONTINUES) if continues else f" {spelling}").encode()
        if kind not in SILENT and not vocabulary.splitting.byte_level:
            return spelling.replace(SPACE, " ").encode()
        if kind == Kind.NORMAL:
            with suppress(UnicodeEncodeError):  # an added token that its file calls normal
                return spelling.translate(LETTER_TO_BYTE).encode("latin-1")
        return spelling.encode()

    def is_control(self, token: int) -> bool:
        """Whether a token stands for no text: a control token, the unknown one, or padding."""
        return self.vocabulary.kinds[token] in SILENT

    def token_id(self, spelling: str) -> int | None:
        """The token that the vocabulary spells this way, if there is one."""
        return self.controls.ids.get(spelling, self._encoder.ids.get(spelling))

    def _encode(self, parts: Iterable[str | int], late: AddedTokens) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            for piece in [part] if isinstance(part, int) else self._normalized(part, late):
                if isinstance(piece, int):
                    tokens.append(piece)
                else:
                    tokens += self._encoder.encode_text(piece, first=not tokens)
        return tokens

    def _normalized(self, text: str, late: AddedTokens) -> Iterator[str | int]:
        """The added tokens in `text`, and the normalized text between them."""
        _check_is_unicode(text)
        for part in self._early.split(text):
            if isinstance(part, int):
                yield part
            else:
                yield from late.split(self.vocabulary.splitting.normalized(part))

    def _find_spelled_ends(self) -> frozenset[int]:
        found = {end: self._marked.get(end, self._encoder.ids.get(end)) for end in _ENDS}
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
            tokens.add(checked_token_id(found[0], self.size))
        return frozenset(tokens)


def _check_is_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"the text holds the lone surrogate {text[error.start]!r}, which is no character; "
            "decode its source as UTF-8"
        ) from None
