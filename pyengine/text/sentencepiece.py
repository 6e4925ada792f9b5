"""Reading SentencePiece's tokenizer.model, a protocol buffer."""

import base64
import struct
from collections.abc import Iterator
from typing import Any

from pyengine.errors import UnsupportedModelError
from pyengine.text.splitting import SPACE, Step, replacing, sentencepiece_splitting
from pyengine.text.vocabulary import Kind, Vocabulary

# Field numbers: of the model, of a piece, of the trainer's settings and of the normalizer's.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BOS, _EOS = 3, 24, 41, 42
_CHARACTER_MAP, _ADD_SPACE, _TRIM_SPACES = 2, 3, 4
_UNIGRAM, _BPE = 1, 2


def sentencepiece_vocabulary(data: bytes) -> Vocabulary:
    tokens, scores, kinds = [], [], bytearray()
    settings: dict[int, dict[int, Any]] = {_TRAINER: {}, _NORMALIZER: {}}
    for number, value in _fields(data):
        if number == _PIECES:
            piece = dict(_fields(value))
            text, kind = piece[_TEXT].decode(), piece.get(_KIND, Kind.NORMAL)
            # User-defined tokens are looked for before spaces are respelled.
            tokens.append(text.replace(SPACE, " ") if kind == Kind.USER_DEFINED else text)
            scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
            kinds.append(kind)
        elif number in settings:
            settings[number] = dict(_fields(value))
    trainer, normalizer = settings.values()
    if not tokens or not normalizer:
        raise ValueError("it is not a whole SentencePiece model")
    algorithm = trainer.get(_ALGORITHM, _UNIGRAM)
    if algorithm not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_AS_SUFFIX):
        raise UnsupportedModelError(
            "of SentencePiece models, only BPE and unigram with spaces before words are supported"
        )
    roles = {"unk": kinds.find(Kind.UNKNOWN), "bos": trainer.get(_BOS, 1)}
    roles["eos"] = trainer.get(_EOS, 2)
    return Vocabulary(
        tokens=tokens,
        kinds=bytes(kinds),
        splitting=sentencepiece_splitting(
            *_clean_up(normalizer), add_space=normalizer.get(_ADD_SPACE, True)
        ),
        scores=scores,
        unigram=algorithm == _UNIGRAM,
        roles={role: token for role, token in roles.items() if 0 <= token < len(tokens)},
        add_bos=True,
    )


def _clean_up(normalizer: dict[int, Any]) -> Iterator[Step]:
    if table := normalizer.get(_CHARACTER_MAP):
        yield {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
    if normalizer.get(_TRIM_SPACES, True):
        yield replacing(r"\A +| +\z|(?<= ) +", "")


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an int if it is a varint, else its bytes."""
    position = 0
    while position < len(message):
        key, position = _varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type in (0, 2):
            value, position = _varint(message, position)
            if wire_type == 0:
                yield number, value
                continue
        elif wire_type in (1, 5):
            value = 8 if wire_type == 1 else 4
        else:
            raise ValueError("it is not a SentencePiece model")
        if position + value > len(message):
            raise ValueError("it is cut short, or is not a SentencePiece model")
        yield number, message[position : position + value]
        position += value


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is cut short, or is not a SentencePiece model")
