"""Photos as people have them become the RGB picture that a viewer shows."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support.pictures import drawing, encoded

from pyengine.vision.photos import Photo, from_data_url
from pyengine.vision.resizing import resized

UPRIGHT = drawing(64, 48)
GREY = UPRIGHT.convert("L")
ORIENTATION = 0x0112
# How a camera stores an upright scene, for each of EXIF's orientations.
STORED = {
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def assert_shows(source, expected, mean_error=0.0):
    found = Photo(source, "The picture").decoded()
    assert (found.mode, found.size) == ("RGB", expected.size)
    difference = np.asarray(found, int) - np.asarray(expected.convert("RGB"))
    assert np.abs(difference).mean() <= mean_error


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("file_format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation(orientation, file_format):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(UPRIGHT)))
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}
    content = encoded(stored, file_format, exif=exif, **options.get(file_format, {}))
    assert_shows(content, UPRIGHT, 1)
    assert_shows(Image.open(io.BytesIO(content)), UPRIGHT, 1)


def test_a_damaged_exif_does_not_cost_the_photo():
    content = encoded(UPRIGHT, "JPEG", quality=100, subsampling=0, exif=b"Exif\0\0not a directory")
    assert_shows(content, UPRIGHT, 1)
    assert_shows(encoded(UPRIGHT, "WEBP", lossless=True, exif=b"not a directory"), UPRIGHT)


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("P", "PNG"), ("P", "GIF")],
)
def test_black_ink_on_nothing_stays_readable(mode, file_format):
    is_ink = np.asarray(GREY) < 100
    ink = Image.new("RGBA", GREY.size)
    ink.putalpha(Image.fromarray(is_ink))
    if mode == "P":  # the transparent entry is dark too
        ink = Image.fromarray(is_ink.astype(np.uint8)).convert("P")
        ink.putpalette([9, 9, 9, 0, 0, 0])
        ink.info["transparency"] = 0
    content = encoded(ink.convert(mode), file_format, lossless=True)
    assert_shows(content, Image.fromarray(~is_ink))


@pytest.mark.parametrize(
    ("mode", "file_format"),
    [("1", "PNG"), ("L", "PNG"), ("P", "GIF"), ("CMYK", "TIFF"), ("RGB", "BMP")],
)
def test_other_modes(mode, file_format):
    image = UPRIGHT.convert(mode)
    assert_shows(encoded(image, file_format), UPRIGHT if mode == "CMYK" else image)


@pytest.mark.parametrize("profile", [None, b"not a profile"])
def test_a_cmyk_jpeg_is_not_inverted(profile):
    assert_shows(
        encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=100, icc_profile=profile), UPRIGHT, 1
    )


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(file_format):
    deep = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
    assert_shows(encoded(deep, file_format), GREY)


def test_arrays():
    pixels = np.asarray(UPRIGHT)
    for array in (pixels, pixels / 255, pixels * 1.0, pixels.astype(int), pixels * np.uint16(257)):
        assert_shows(array, UPRIGHT)
        assert_shows(array.transpose(2, 0, 1), UPRIGHT)
    assert_shows(np.asarray(GREY), GREY)
    assert_shows(np.asarray(GREY)[..., None], GREY)
    assert_shows(np.zeros((48, 64, 4), np.uint8), Image.new("L", GREY.size, 255))


def test_a_frame_that_the_camera_reuses_is_copied():
    for frame in (np.array(GREY), UPRIGHT.copy()):
        photo = Photo(frame, "The picture")
        before = photo.decoded().tobytes()
        frame.fill(0) if isinstance(frame, np.ndarray) else frame.paste(0, (0, 0, 64, 48))
        assert photo.decoded().tobytes() == before


def test_paths_and_data_urls(tmp_path):
    content = encoded(UPRIGHT)
    (path := tmp_path / "no suffix").write_bytes(content)
    spellings = [base64.encodebytes(content), base64.urlsafe_b64encode(content).rstrip(b"=")]
    for source in (path, str(path), *(f"data:image/jpeg;base64,{x.decode()}" for x in spellings)):
        assert_shows(source, UPRIGHT)
    with pytest.raises(ValueError, match="must be a data URL"):
        from_data_url(str(path), "The picture")


@pytest.mark.parametrize("size", [(1024, 770), (300, 256), (700, 999), (700, 513)])
@pytest.mark.parametrize("resample", [1, 2, 3])
def test_threads_resize_as_pillow_does(size, resample):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (513, 700, 3), np.uint8))
    assert resized(noise, size, resample, 3).tobytes() == noise.resize(size, resample).tobytes()


def png_header(width, height):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    header = struct.pack(">4sIIBBBBB", b"IHDR", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT")


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (png_header(9000, 9000), ValueError, "is 9000x9000 pixels"),
        (png_header(10000, 10000), ValueError, "80,000,000"),
        (png_header(50000, 50000), ValueError, "more than 80,000,000 pixels"),
        (png_header(200_000, 1), ValueError, "100,000 on a side"),
        (b"", ValueError, "no picture of a known format"),
        (encoded(UPRIGHT, "EPS"), ValueError, "no picture of a known format"),
        (encoded(UPRIGHT)[:900], ValueError, "cannot be decoded"),
        (np.zeros((0, 5, 3)), ValueError, "is 5x0 pixels"),
        (np.zeros((2, 9, 9, 3)), ValueError, "an array must be"),
        (np.full((9, 9), -0.5), ValueError, "from 0 to 255"),
        (np.full((9, 9), np.nan), ValueError, "from 0 to 255"),
        (None, TypeError, "must be a path, bytes"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_refused(source, error, message):
    with pytest.raises(error, match=f"The picture .*{message}"):
        Photo(source, "The picture").decoded()
