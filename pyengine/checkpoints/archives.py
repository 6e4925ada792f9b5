"""The members of zip and tar archives, as regions of a mapped file. Nothing is extracted."""

import contextlib
import gzip
import io
import math
import os
import posixpath
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, cast

from pyengine.checkpoints.files import (
    Cursor,
    IncompleteFileError,
    MappedFile,
    Region,
    parsing,
    require_inside,
)
from pyengine.errors import ModelFileError

# Weights hardly compress. What expands beyond this would only fill the disk or memory.
MOST_EXPANSION = 100
SPARE_BYTES = 2**26
COPIED_AT_ONCE = 2**20
MOST_TAR_PADDING = 2**20
MOST_TAR_HEADER_BYTES = 2**13
MOST_TAR_ATTRIBUTES = 64
LONGEST_LINE = 256
ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, RuntimeError)


class RegionReader(io.RawIOBase):
    """A region as a file object, which never allocates more than the region holds."""

    def __init__(self, region: Region, longest_read: float) -> None:
        self._view = region.view()
        self._position = 0
        self._longest_read = longest_read
        self.ran_out = False

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._view[self._position : None if size < 0 else self._position + size])
        if len(chunk) > self._longest_read:
            raise ValueError(f"it has a header of more than {self._longest_read:,} bytes")
        self._position += len(chunk)
        self.ran_out = len(chunk) < size
        return chunk

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, len(self._view))[whence] + offset)
        return self._position

    def readline(self, size: int | None = -1) -> bytes:
        """The inherited one reads a byte at a time. Only a pickle's names come as lines."""
        ahead = bytes(self._view[self._position : self._position + LONGEST_LINE])
        return self.read(ahead.find(b"\n") + 1 or LONGEST_LINE)

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True


@contextlib.contextmanager
def reading(
    region: Region, *errors: type[Exception], longest_read: float = math.inf
) -> Iterator[IO[bytes]]:
    """`parsing`, for a library that wants a file object. Tells a cut file from a damaged one."""
    stream = RegionReader(region, longest_read)
    with parsing(region.name, *errors):
        try:
            yield cast(IO[bytes], stream)
        except (ValueError, EOFError, tarfile.ReadError) as error:
            if stream.ran_out:
                raise cut_short(region) from error
            raise


def cut_short(region: Region) -> ModelFileError:
    return IncompleteFileError(
        f"{region.name} is incomplete: it breaks off within {region.size:,} bytes. "
        "Download or copy it again."
    )


def zip_members(region: Region) -> dict[str, Region]:
    with reading(region, *ZIP_ERRORS) as stream:
        if not zipfile.is_zipfile(stream):  # which looks for the directory at the end
            raise cut_short(region)
        archive = zipfile.ZipFile(stream)
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        for entry in entries:
            require_inside(region.name, entry.filename)
            # torch reads only these two. zipfile would unpack others with no bound on memory.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise region.damaged(
                    f"{entry.filename} has a compression method other than deflate"
                )
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            # Each level of compression could expand by the most that is allowed.
            if region.size < region.file.size:
                raise region.damaged("it is compressed inside another archive")
            return zip_members(stored_copy(region, archive))
    return dict(
        member(region, entry.filename, data_offset(region, entry), entry.file_size)
        for entry in entries
    )


def data_offset(region: Region, entry: zipfile.ZipInfo) -> int:
    """Only the local header tells of the padding that aligns a member."""
    header = Cursor(region.part(entry.header_offset, 30, entry.filename))
    signature, name_bytes, extra_bytes = header.fields("4s22xHH")
    if signature != b"PK\x03\x04":
        raise region.damaged(f"{entry.filename} is not where its directory says")
    return int(entry.header_offset + header.position + name_bytes + extra_bytes)


def tar_members(region: Region) -> dict[str, Region]:
    if region.starts_with(b"\x1f\x8b"):
        region = gunzipped(region)
    members = {}
    # tarfile reads only headers. It takes quadratic time over a long one, follows a negative size
    # round in circles, and copies the archive's attributes into each member.
    with (
        reading(region, tarfile.TarError, longest_read=MOST_TAR_HEADER_BYTES) as stream,
        tarfile.TarFile(fileobj=stream) as archive,
    ):
        for entry in archive:
            if archive.offset < entry.offset_data or len(archive.pax_headers) > MOST_TAR_ATTRIBUTES:
                raise region.damaged(f"the header of {entry.name} is impossible")
            require_inside(region.name, entry.name)
            if entry.isfile() and not entry.issparse():
                name, content = member(region, entry.name, entry.offset_data, entry.size)
                members[name] = content
        # tarfile takes a broken header or a sudden end for the end of the archive.
        padding = region.part(archive.offset, tarfile.BLOCKSIZE, "the rest of the archive")
        if padding.array().any() or region.size - archive.offset > MOST_TAR_PADDING:
            raise region.damaged(f"its members break off at byte {archive.offset:,}")
    return members


def member(archive: Region, name: str, offset: int, size: int) -> tuple[str, Region]:
    name = posixpath.normpath(name)  # drops a leading "./"
    start = archive.part(offset, size, name).start
    return name, Region(archive.file, f"{name} in {archive.name}", start, size)


def gunzipped(region: Region) -> Region:
    with reading(region, gzip.BadGzipFile) as stream, tempfile.TemporaryFile() as spool:
        copy(gzip.GzipFile(fileobj=stream), spool, region, spool)
        return mapped_spool(spool, region)


def stored_copy(region: Region, archive: zipfile.ZipFile) -> Region:
    with tempfile.TemporaryFile() as spool:
        with zipfile.ZipFile(spool, "w") as stored:
            for name in dict.fromkeys(archive.namelist()):
                with (
                    archive.open(name) as source,
                    stored.open(name, "w", force_zip64=True) as target,
                ):
                    copy(source, target, region, spool)
        return mapped_spool(spool, region)


def copy(
    source: IO[bytes] | gzip.GzipFile, target: IO[bytes], packed: Region, spool: IO[bytes]
) -> None:
    while chunk := source.read(COPIED_AT_ONCE):
        target.write(chunk)
        refuse_expansion(packed.name, packed.size, spool.tell())


def refuse_expansion(what: str, stored_bytes: int, full_bytes: int) -> None:
    if full_bytes > MOST_EXPANSION * stored_bytes + SPARE_BYTES:
        raise ModelFileError(
            f"{what} expands more than {MOST_EXPANSION} times, as no weights do. "
            "If you trust it, store it in full, without compression."
        )


def mapped_spool(spool: IO[bytes], packed: Region) -> Region:
    """Map a nameless temporary file. It takes its source's date, so cached prompts stay valid."""
    spool.flush()
    unpacked = MappedFile(packed.name, spool)
    unpacked.modified = packed.file.modified
    return unpacked.whole
