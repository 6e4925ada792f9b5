"""What a model's files say of their tensors, read from the hub without the tensors' values."""

import contextlib
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import IO

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.choosing import unsplit
from pyengine.checkpoints.containers import read_header
from pyengine.checkpoints.files import IncompleteFileError, MappedFile
from pyengine.checkpoints.gguf_reader import without_split_keys
from pyengine.checkpoints.hub.commits import TIMEOUT_SECONDS, Commit
from pyengine.checkpoints.hub.failures import explaining
from pyengine.checkpoints.layout import by_name

FIRST_BYTES = 2**16
MOST_BYTES = 2**28
MOST_REQUESTS_AT_ONCE = 8


def fetch_headers(commit: Commit, parts: Sequence[str]) -> Checkpoint | None:
    """The header of the first part, with the tensors of all."""
    with ThreadPoolExecutor(MOST_REQUESTS_AT_ONCE, "pyengine-headers") as pool:
        fetched = list(pool.map(partial(_fetch_header, commit), parts))
    headers = list(filter(None, fetched))
    if len(headers) < len(parts):
        return None
    tensors = (tensor for header in headers for tensor in header.tensors.values())
    name = PurePosixPath(unsplit(parts[0])).stem
    metadata = without_split_keys(headers[0].metadata)
    return replace(
        headers[0], name=name, metadata=metadata, tensors=by_name(commit.repository, tensors)
    )


def _fetch_header(commit: Commit, file: str) -> Checkpoint | None:
    """A header does not say how long it is, so each request doubles what has been received."""
    with tempfile.TemporaryFile() as spool:
        length = FIRST_BYTES
        while True:
            _receive(commit, file, spool, length)
            start = MappedFile(f"{file} of {commit.repository}", spool)
            try:
                with contextlib.closing(start):
                    return read_header(start.whole)
            except IncompleteFileError:
                if start.size < length or length >= MOST_BYTES:
                    raise
            length *= 2


def _receive(commit: Commit, file: str, spool: IO[bytes], length: int) -> None:
    """Extend `spool` to the first `length` bytes of the file, or to all of a shorter one."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(commit.repository, file, revision=commit.sha)
    headers = build_hf_headers() | {
        "Range": f"bytes={spool.tell()}-{length - 1}",
        "Accept-Encoding": "identity",
    }
    with (
        explaining(commit.repository, commit.sha),
        get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as response,
    ):
        if response.status_code == 416:  # the file ends where the range starts
            return
        hf_raise_for_status(response)
        if response.status_code != 206:  # a mirror that ignores ranges starts over
            spool.seek(0)
        for chunk in response.iter_bytes():
            spool.write(chunk[: length - spool.tell()])
            if spool.tell() == length:
                break
    spool.flush()
