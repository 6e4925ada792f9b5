"""Pictures as callers have them, checked and decoded to upright RGB."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray

from pyengine.errors import UnsupportedModelError

try:
    from PIL import ExifTags, Image, UnidentifiedImageError
except ImportError:
    raise UnsupportedModelError(
        "Pictures need Pillow: install pyengine with its `vision` extra, or `pip install pillow`."
    ) from None

MOST_PIXELS = 80_000_000
LONGEST_SIDE = 100_000  # resizing takes memory for each pixel of a side
# Pillow knows many more, and hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

_DATA_URL = re.compile(r"data:[^,]*?(;base64)?,", re.IGNORECASE)
_URL = re.compile(r"\w\w+://")
_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")  # Pillow would clip these to white
_SIXTEEN_TO_EIGHT_BITS = 257
# What undoes each of EXIF's orientations. Pillow's helper also rewrites the EXIF, which can fail.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Photo:
    """A private copy of a picture. A file's bytes are decoded only when they are needed."""

    def __init__(self, source: object, where: str) -> None:
        """`source` is a path, a data URL, bytes, a Pillow image or an array."""
        self._where = where
        self._content = content = self._copy_of(source)
        if isinstance(content, bytes):
            with self._decoding():
                self.stored_size = _opened(content).size  # before any rotation
            self._check_size(*self.stored_size)
            self.nbytes = len(content)
            self.digest = hashlib.sha256(b"file" + content).digest()
        else:
            self.stored_size = content.size
            self.nbytes = 4 * content.width * content.height
            self.digest = hashlib.sha256(repr(content.size).encode() + content.tobytes()).digest()

    def decoded(self) -> Image.Image:
        if not isinstance(self._content, bytes):
            return self._content
        with self._decoding():
            return _as_rgb(_upright(_opened(self._content)))

    def _copy_of(self, source: Any) -> bytes | Image.Image:
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, str) and (source[:5].lower() == "data:" or _URL.match(source)):
            return from_data_url(source, self._where)
        if isinstance(source, str | os.PathLike):
            return Path(source).expanduser().read_bytes()
        if isinstance(source, Image.Image):
            self._check_size(*source.size)
            with self._decoding():
                return _as_rgb(_upright(source)).copy()
        if not hasattr(source, "__array__"):
            raise TypeError(
                f"{self._where} must be a path, bytes, a Pillow image or an array, "
                f"not {source!r:.60}"
            )
        with self._decoding():
            array = _channels_last(np.asarray(source))
        self._check_size(array.shape[1], array.shape[0])
        with self._decoding():
            return _as_rgb(Image.fromarray(_eight_bits(array).copy()))

    def _check_size(self, width: int, height: int) -> None:
        if not 0 < width * height <= MOST_PIXELS or max(width, height) > LONGEST_SIDE:
            raise ValueError(
                f"{self._where} is {width}x{height} pixels. A picture has 1 to {MOST_PIXELS:,}, "
                f"and at most {LONGEST_SIDE:,} on a side."
            )

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except UnidentifiedImageError:
            raise ValueError(
                f"{self._where} is no picture of a known format: {', '.join(FORMATS)}."
            ) from None
        except Image.DecompressionBombError:
            raise ValueError(f"{self._where} has more than {MOST_PIXELS:,} pixels.") from None
        except Exception as error:  # a damaged file can provoke any of Python's errors
            raise ValueError(f"{self._where} cannot be decoded: {error}") from None


def from_data_url(url: object, where: str) -> bytes:
    if not (isinstance(url, str) and (header := _DATA_URL.match(url))):
        raise ValueError(
            f"{where} must be a data URL, as in data:image/png;base64,... "
            f"Nothing is fetched or opened for {url!r:.60}."
        )
    payload = unquote_to_bytes(url[header.end() :])
    try:
        return base64.urlsafe_b64decode(payload + b"==") if header[1] else payload
    except ValueError as error:
        raise ValueError(f"{where} is not valid base64: {error}") from None


def _opened(content: bytes) -> Image.Image:
    """Only the header is read."""
    Image.init()
    return Image.open(io.BytesIO(content), formats=[each for each in FORMATS if each in Image.OPEN])


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    with suppress(SyntaxError, ValueError, struct.error):  # viewers pass over a damaged EXIF too
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if orientation in _TURNS:
            return image.transpose(_TURNS[orientation])
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white, as on a page."""
    if image.mode in _DEEP_MODES:
        values = np.asarray(image)
        if image.mode == "I":  # which is how Pillow holds some files of 16 bits
            values = values.clip(0, 2**16 - 1).astype(np.uint16)
        image = Image.fromarray(_eight_bits(values))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        with suppress(ImageCms.PyCMSError):  # a damaged profile leaves the plain formula
            profiles = (io.BytesIO(profile), ImageCms.createProfile("sRGB"))
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.has_transparency_data:
        ink = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", ink.size, "white")
        image.paste(ink, mask=ink)
    return image if image.mode == "RGB" else image.convert("RGB")


def _channels_last(array: NDArray[Any]) -> NDArray[Any]:
    if array.ndim == 3 and array.shape[2] > 4:
        array = np.moveaxis(array, 0, -1)
    if array.ndim != 2 and not (array.ndim == 3 and 1 <= array.shape[2] <= 4):
        raise ValueError("an array must be [height, width], with or without up to 4 channels")
    return array[..., 0] if array.shape[2:] == (1,) else array


def _eight_bits(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.dtype.kind == "u" and array.itemsize == 2:
        array = np.rint(array / np.float32(_SIXTEEN_TO_EIGHT_BITS))
    elif array.dtype.kind in "bf":
        array = np.rint(array * np.float32(255 if array.max() <= 1 else 1))
    if not 0 <= array.min() <= array.max() <= 255:
        raise ValueError("its values must lie from 0 to 255, or be uint16, or floats from 0 to 1")
    return array.astype(np.uint8, copy=False)
