"""The pictures of a chat: out of its messages, and into its prompt."""

from __future__ import annotations

import hashlib
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from pyengine.errors import ModelFileError
from pyengine.native.graph import Floats
from pyengine.runtime.insets import Inset, LateRows
from pyengine.text import Message, Messages, Prompt, Tokenizer
from pyengine.text.picture_words import PICTURE_WORD, PicturePart, with_picture_words
from pyengine.vision.family import Layout, Size, Tile
from pyengine.vision.photos import Photo, from_data_url

if TYPE_CHECKING:
    from PIL.Image import Image

    from pyengine.runtime.loading.eye import Eye

T = TypeVar("T")

MOST_PICTURES = 64
KEPT_ROW_BYTES = 16_000_000
_KEPT_SIZES = 1024
_DETAILS = (None, "auto", "high", "low")
_PIXEL_BYTES = 4  # in Pillow's memory
_DECODING_COPIES = 3  # on the way to upright RGB, and then to another size
_TILE = -1  # stands for a tile's tokens while the text around them is tokenized


class Recent(Generic[T]):
    """The values that were last put in, up to a total weight. Any thread may use it."""

    def __init__(self, most: int, weight: Callable[[T], int] = lambda value: 1) -> None:
        self._most = most
        self._weight = weight
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        return self._values.get(key)

    def take(self, key: Hashable) -> T | None:
        with self._lock:
            return self._values.pop(key, None)

    def put(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values[key] = value
            while sum(map(self._weight, self._values.values())) > self._most:
                self._values.popitem(last=False)


class Sight:
    """Puts pictures into the prompts of one model. Any number of threads may use it."""

    def __init__(self, eye: Eye, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self.eye = eye
        self.tokenizer = tokenizer
        self.family = family = eye.projector.family
        spelled = tokenizer.encode(family.marker, add_special=False)
        if tokenizer.token_id(family.marker[: family.marker.index(">") + 1]) not in spelled:
            raise ModelFileError(
                f"The model's tokenizer lacks {family.marker}, so it is no {family.title}."
            )
        # Gemma 3's placeholder may lie past the model's rows. Any token can stand in for it.
        placeholder = tokenizer.token_id(family.placeholder)
        has_row = placeholder is not None and placeholder < vocabulary_size
        self.placeholder = placeholder if placeholder is not None and has_row else spelled[0]
        self.sizes: Recent[Size] = Recent(_KEPT_SIZES)  # upright, of pictures that were decoded
        self.images: Recent[Image] = Recent(1)  # decoded for their size, and not yet cut
        self.rows: Recent[Floats] = Recent(KEPT_ROW_BYTES, lambda rows: rows.nbytes)
        self.decoding = threading.Lock()  # one at a time, for its memory

    def layout(self, size: Size, *, low: bool) -> Layout:
        return self.family.layout(self.eye.projector.settings, size, low)

    def make_room(self, size: Size, *, low: bool) -> None:
        layout = self.layout(size, low=low)
        tiles = [tile.size for tile in layout.tiles]
        largest = max(map(math.prod, (*layout.resizes, *tiles)))
        pixels = _DECODING_COPIES * math.prod(size) + (1 + len(layout.resizes)) * largest
        tokens = sum(rows * columns for rows, columns in map(self.eye.token_grid, tiles))
        self.eye.make_room(tiles[0], _PIXEL_BYTES * pixels + KEPT_ROW_BYTES, tokens)


class Picture:
    """One picture of one call. It is encoded only if the state of its tokens is not cached."""

    def __init__(self, sight: Sight, part: PicturePart, scope: Hashable) -> None:
        """What is kept for later calls is shared within a `scope`; None keeps nothing."""
        source, detail, is_url, where = part
        if detail not in _DETAILS:
            raise ValueError(f"{where}: detail must be 'auto', 'high' or 'low', not {detail!r:.60}")
        self._sight = sight
        self._scope = scope
        self.photo = Photo(from_data_url(source, where) if is_url else source, where)
        self._key = (scope, self.photo.digest)
        sight.make_room(self.photo.stored_size, low=detail == "low")
        self.layout = sight.layout(self._upright_size(), low=detail == "low")
        self._pixels: dict[int, NDArray[np.uint8]] = {}
        self._latest: tuple[int, Floats] | None = None  # a tile's tokens may span several steps

    def inset(self, index: int, start: int) -> Inset:
        """For a tile, whose tokens begin at `start`."""
        sight = self._sight
        tile = self.layout.tiles[index]
        rows, columns = sight.eye.token_grid(tile.size)
        facts = repr((sight.eye.identity, self.photo.digest, self.layout.resizes, tile))
        digest = hashlib.sha256(facts.encode()).digest()
        offsets = None
        if sight.family.rope:  # the time, row and column of each token
            offsets = np.indices((1, rows, columns), np.int32).reshape(3, -1).T
        late = LateRows(digest, partial(self._rows, index, digest))
        return Inset(start, start + rows * columns, sight.family.bidirectional, late, offsets)

    def _upright_size(self) -> Size:
        """A picture is decoded when it is first seen, so that a damaged one fails its own call."""
        sight = self._sight
        if size := sight.sizes.get(self._key):
            return size
        with sight.decoding:
            image = self.photo.decoded()
            sight.images.put(self._key, image)
        if self._scope is not None:
            sight.sizes.put(self._key, image.size)
        return image.size

    def _rows(self, index: int, digest: bytes) -> Floats:
        sight = self._sight
        if self._latest is None or self._latest[0] != index:
            rows = sight.rows.get((self._scope, digest))
            if rows is None:
                rows = sight.eye.encode(self._take_pixels(index))
                if self._scope is not None:
                    sight.rows.put((self._scope, digest), rows)
            self._latest = (index, rows)
        return self._latest[1]

    def _take_pixels(self, index: int) -> NDArray[np.uint8]:
        if index not in self._pixels:
            image = self._sight.images.take(self._key) or self.photo.decoded()
            tiles = self._sight.eye.cut(image, self.layout)
            self._pixels = dict(enumerate(tiles[index:], index))
        return self._pixels.pop(index)


class Album:
    """The pictures of one call. In `messages`, each has become a word that no user can guess."""

    def __init__(self, sight: Sight, messages: Messages, options: Mapping[str, Any]) -> None:
        self._sight = sight
        self.messages, parts = with_picture_words(messages)
        if len(parts) > MOST_PICTURES:
            raise ValueError(f"messages hold {len(parts)} pictures; the limit is {MOST_PICTURES}")
        scope = (options["cache_scope"],) if options["cache"] else None
        self._pictures = {word: Picture(sight, part, scope) for word, part in parts.items()}
        self.nbytes = sum(picture.photo.nbytes for picture in self._pictures.values())
        self.insets: list[Inset] = []  # of the prompt that was last rendered

    def render(
        self, render: Callable[..., Prompt], messages: Sequence[Message], **how: Any
    ) -> Prompt:
        """What `render` makes of some of the messages, with tokens for their pictures."""
        prompt = render(messages, **how)
        given = {word for each in messages for word in PICTURE_WORD.findall(str(each["content"]))}
        words = [word for word in PICTURE_WORD.findall(prompt.text) if word in self._pictures]
        if given - set(words):
            raise ValueError("the chat template leaves out a picture")
        pictures = [self._pictures[word] for word in words]
        tiles = iter([(each, i) for each in pictures for i in range(len(each.layout.tiles))])

        tokenizer = self._sight.tokenizer
        unexpanded = tokenizer.encode_parts(prompt.parts)
        tokens = prompt.tokens[: len(prompt.tokens) - len(unexpanded)]  # BOS, if that was added
        boundaries = []
        self.insets = []
        for token in tokenizer.encode_parts(self._expanded(prompt.parts)):
            if token == _TILE:
                picture, index = next(tiles)
                self.insets.append(inset := picture.inset(index, len(tokens)))
                tokens += [self._sight.placeholder] * (inset.end - inset.start)
            else:
                tokens.append(token)
                if token in tokenizer.end_tokens:
                    boundaries.append(len(tokens))
        return prompt._replace(tokens=tokens, boundaries=boundaries)

    def _expanded(self, parts: Sequence[str | int]) -> list[str | int]:
        """Each picture's layout, in place of its word and of the template's marker before that."""
        split = self._sight.tokenizer.controls.split
        marker = [each for each in split(self._sight.family.marker) if each != ""]
        result: list[str | int] = []
        for part in parts:
            for piece in PICTURE_WORD.split(part) if isinstance(part, str) else [part]:
                if isinstance(piece, str) and piece in self._pictures:
                    _remove_suffix(result, marker)
                    for each in self._pictures[piece].layout.parts:
                        result += [_TILE] if isinstance(each, Tile) else split(each)
                elif piece != "":
                    result.append(piece)
        joined: list[str | int] = []
        for piece in result:
            if joined and isinstance(joined[-1], str) and isinstance(piece, str):
                joined[-1] += piece
            else:
                joined.append(piece)
        return joined


def _remove_suffix(parts: list[str | int], suffix: list[str | int]) -> None:
    """A marker is text where the vocabulary does not count it among the control tokens."""
    if parts[-len(suffix) :] == suffix:
        del parts[-len(suffix) :]
    elif parts and isinstance(parts[-1], str) and isinstance(suffix[-1], str):
        parts[-1] = parts[-1].removesuffix(suffix[-1])
