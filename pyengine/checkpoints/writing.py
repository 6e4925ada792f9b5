"""Writing a file so that it is either whole or not there, even if the process is killed."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_NAME = ".pyengine-{}.partial"
SECONDS_TO_LOCK = 60


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep(path.parent)
    partial = path.with_name(PARTIAL_NAME.format(os.urandom(6).hex()))
    try:
        with ExitStack() as until_renamed:
            with partial.open("xb") as stream:
                with suppress(OSError):  # where there are no locks, nothing is swept either
                    until_renamed.enter_context(_locked(partial))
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


def sweep(folder: Path, within: str = "") -> None:
    """Delete the partial files whose writers have died, and so have let go of their locks.

    `within` is a glob for the subfolders to look in.
    """
    for partial in folder.glob(within + PARTIAL_NAME.format("*")):
        with suppress(OSError):
            status = partial.stat()
            # A writer takes its lock after it has made the file, but before it writes to it.
            if status.st_size or time.time() - status.st_mtime > SECONDS_TO_LOCK:
                with _locked(partial):
                    partial.unlink()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Raises OSError if another holds the lock. Windows needs none: it deletes no open file."""
    if sys.platform == "win32":
        yield
    else:
        import fcntl

        with path.open("r+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
