"""Reading SentencePiece's tokenizer.model, a protocol buffer."""

import base64
import struct
from collections.abc import Iterator
from typing import Any

from pyengine.checkpoints.protobuf import fields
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
    for number, value in fields(data):
        if number == _PIECES:
            piece = dict(fields(value))
            text, kind = piece[_TEXT].decode(), piece.get(_KIND, Kind.NORMAL)
            # User-defined tokens are looked for before spaces are respelled.
            tokens.append(text.replace(SPACE, " ") if kind == Kind.USER_DEFINED else text)
            scores.append(struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0])
            kinds.append(kind)
        elif number in settings:
            settings[number] = dict(fields(value))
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
