"""Writing a file of tensors so that it is either complete or not there."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from pyengine.checkpoints import Checkpoint, Source
from pyengine.conversion.encoding import Recoding, encoded_slabs, slabs_of

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes of weights written so far, and their total."""

SYNC_BYTES = 2**24
FALLOC_FL_KEEP_SIZE = 1


class Layout(NamedTuple):
    """What to write: a header, then each tensor padded to `alignment`, and files beside it."""

    header: bytes
    recodings: Sequence[Recoding]
    alignment: int
    companions: Mapping[str, bytes]


def destination(out: Source, source: Checkpoint) -> Path:
    """`out` as a path that is safe to replace."""
    path = Path(out).expanduser()
    advice = "Name a file to write, as in model.gguf."
    if not str(out) or str(out).endswith(("/", os.sep)):
        raise ValueError(f"{str(out)!r} has no file name. {advice}")
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is a folder or a device. {advice}")
    if blocking := next(filter(Path.is_file, path.parents), None):
        raise NotADirectoryError(f"{blocking} is a file, not a folder. Write somewhere else.")
    if not path.exists():
        return path
    read = (Path(file.name) for file in source.files)
    if any(file.exists() and file.samefile(path) for file in read):
        raise ValueError(f"{path} holds the weights that are being read. Write to another file.")
    return path


def new_companions(folder: Path, companions: Mapping[str, bytes]) -> dict[Path, bytes]:
    """Those that the folder lacks. The caller did not name them, so none is ever replaced."""
    files = {folder / name: content for name, content in companions.items()}
    present = [path for path in files if path.exists()]
    if foreign := [path.name for path in present if path.read_bytes() != files[path]]:
        raise FileExistsError(
            f"{folder} has a different {', '.join(foreign)} already. Save into a new folder."
        )
    return {path: content for path, content in files.items() if path not in present}


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".pyengine-{os.urandom(6).hex()}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial)):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def syncing(stream: BinaryIO) -> Iterator[Callable[[int], None]]:
    """Told how much is written, this sends it on to the disk, so little is left at the end."""
    sync: Future[None] | None = None
    sent = 0

    def keep_up(written: int) -> None:
        nonlocal sync, sent
        if sync and sync.done():
            sync.result()  # the system reports a failed write only once
            sync = None
        if not sync and written - sent >= SYNC_BYTES:
            sync, sent = pool.submit(os.fsync, stream.fileno()), written

    with ThreadPoolExecutor(1, "pyengine-sync") as pool:
        yield keep_up
    if sync:
        sync.result()


def reserve(stream: BinaryIO, size: int) -> None:
    """A hint that spares each write the search for blocks. Its failure does no harm.

    `os.posix_fallocate` would write the whole file twice on FAT and other simple file systems.
    """
    if sys.platform == "linux":
        span = ctypes.c_long(0), ctypes.c_long(size)
        ctypes.CDLL(None).fallocate(stream.fileno(), FALLOC_FL_KEEP_SIZE, *span)


def write_weights(
    stream: BinaryIO, layout: Layout, threads: int, progress: Progress | None
) -> None:
    tensors = [recoding.result for recoding in layout.recodings]
    written, total = 0, sum(tensor.nbytes for tensor in tensors)
    reserve(stream, len(layout.header) + total)
    stream.write(layout.header)
    with closing(encoded_slabs(layout.recodings, threads)) as slabs, syncing(stream) as keep_up:
        for tensor in tensors:
            for slab in slabs_of(tensor, slabs):
                written += stream.write(slab.data)
                keep_up(written)
                if progress:
                    progress(written, total)
            stream.write(bytes(-tensor.nbytes % layout.alignment))
