"""Prefixes that outlive the process: one file for each block of state, in `cache_dir`.

A file is named by a digest of the model, its settings and every token up to the end of its page,
so prompts share the files of their common pages. A tail is the page in which a long prompt is
likely to part from the next: it is named by the tokens before it, and labelled with its own.

A file holds MAGIC, its label if it is a tail, a CRC-32 of its name, label and block, and the block.
"""

from __future__ import annotations

import hashlib
import logging
import os
import re
import tempfile
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from mmap import mmap
from pathlib import Path

import numpy as np

from pyengine.native import PAGE_TOKENS, StateLayout
from pyengine.runtime.prefixes import QUESTION_LENGTHS, needs_snapshots, shared_length
from pyengine.runtime.state import Pool, Prefix, State, Tokens, first_window_page

log = logging.getLogger(__name__)

MAGIC = b"pyengine state 1\n"
BUDGET = 2 << 30
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.(page|tail|window|recurrent)(\.\w+\.part)?")
_LABEL_BYTES = 4 * PAGE_TOKENS


class PrefixStore:
    """A file that is missing, damaged or another's is a miss, and a failed write is a warning."""

    def __init__(self, folder: Path, identity: str, layout: StateLayout) -> None:
        """`identity` stands for all that decides the bits of the state, beside the tokens."""
        if folder.is_file():
            raise NotADirectoryError(f"cache_dir must be a folder, but {folder} is a file")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._identity = MAGIC + f"{identity} {layout}".encode()
        self._layout = layout
        self._room = 0  # what may be written before the folder is measured again
        self._warned = False

    def save(self, state: State, tokens: Sequence[int], snapshot: int | None = None) -> None:
        """Write the full pages, and what else it takes to resume from the length `snapshot`."""
        length = state.length if snapshot is None else snapshot
        keys = self._keys(np.array(tokens[:length], np.int32))
        files = list(self._files(keys, resumable=snapshot is not None))
        if sum(size for _, _, size in files) > BUDGET // 2:
            return
        now = time.time()
        with self._warning_once():
            for order, (path, index, _) in enumerate(files):
                if not path.exists():
                    self._write(path, _block(state, path.suffix, index))
                # Later pages are of no use without earlier ones, so they look older and go first.
                os.utime(path, (now, now - order / 1000))

    def save_tail(self, state: State, prompt: Tokens) -> None:
        """Only state that can be rewound serves a part of a page."""
        index = (len(prompt) - QUESTION_LENGTHS[0]) // PAGE_TOKENS
        if index > 0 and state.layout.page_bytes and not needs_snapshots(state.layout):
            path = self._path(self._keys(prompt)[index - 1], ".tail")
            label = prompt[index * PAGE_TOKENS :][:PAGE_TOKENS].tobytes()
            with self._warning_once():
                self._write(path, state.pages[index], label.ljust(_LABEL_BYTES, b"\xff"))

    def resume(self, state: State, tokens: Tokens, pool: Pool) -> None:
        """Move `state` further into `tokens`, if the files reach further."""
        keys = self._keys(tokens)
        try:
            self._resume_pages(state, tokens, keys, pool)
            if index := state.length // PAGE_TOKENS:
                self._resume_tail(state, tokens, self._path(keys[index - 1], ".tail"), pool)
        except OSError as error:
            log.info("Not using a saved prompt: %s", error)

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                log.warning("Cannot save prompts in %s: %s", self._folder, error)
            self._warned = True

    def _resume_tail(self, state: State, tokens: Tokens, path: Path, pool: Pool) -> None:
        if not path.exists():
            return
        index, block = state.length // PAGE_TOKENS, pool.allocate(self._layout.page_bytes)
        start, label = index * PAGE_TOKENS, _read(path, block, _LABEL_BYTES)
        length = start + shared_length(np.frombuffer(label, np.int32), tokens[start:])
        if length > state.length:
            state.resume(Prefix(tokens[:length], pages=[*state.pages[:index], block]), length)

    def _resume_pages(self, state: State, tokens: Tokens, keys: list[str], pool: Pool) -> None:
        if self._layout.page_bytes:
            missing = (i for i, key in enumerate(keys) if not self._path(key, ".page").exists())
            keys = keys[: next(missing, len(keys))]
        while len(keys) * PAGE_TOKENS > state.length:
            if all(path.exists() for path, _, _ in self._snapshot_files(keys)):
                state.resume(self._load(state, keys, tokens, pool), len(keys) * PAGE_TOKENS)
            keys = keys[:-1]

    def _keys(self, tokens: Tokens) -> list[str]:
        """One for each full page."""
        digest, keys = hashlib.sha256(self._identity), []
        for end in range(PAGE_TOKENS, len(tokens) + 1, PAGE_TOKENS):
            digest.update(tokens[end - PAGE_TOKENS : end].tobytes())
            keys.append(digest.hexdigest())
        return keys

    def _path(self, key: str, kind: str) -> Path:
        return self._folder / (key + kind)

    def _files(self, keys: list[str], *, resumable: bool) -> Iterator[tuple[Path, int, int]]:
        """The path, page index and size of each block."""
        if size := self._layout.page_bytes:
            yield from ((self._path(key, ".page"), index, size) for index, key in enumerate(keys))
        if resumable:
            yield from self._snapshot_files(keys)

    def _snapshot_files(self, keys: list[str]) -> Iterator[tuple[Path, int, int]]:
        if size := self._layout.window_page_bytes:
            for index in range(first_window_page(self._layout, len(keys) * PAGE_TOKENS), len(keys)):
                yield self._path(keys[index], ".window"), index, size
        if size := self._layout.recurrent_bytes:
            yield self._path(keys[-1], ".recurrent"), 0, size

    def _load(self, state: State, keys: list[str], tokens: Tokens, pool: Pool) -> Prefix:
        pages = state.pages[: state.length // PAGE_TOKENS]
        windows: list[mmap | None] = [None] * len(keys) if self._layout.window_page_bytes else []
        recurrent = None
        now = time.time()
        for order, (path, index, size) in enumerate(self._files(keys, resumable=True)):
            with suppress(OSError):  # the folder may be read-only
                os.utime(path, (now, now - order / 1000))
            if path.suffix == ".page" and index < len(pages):
                continue
            _read(path, block := pool.allocate(size))
            if path.suffix == ".window":
                windows[index] = block
            elif path.suffix == ".recurrent":
                recurrent = block
            else:
                pages.append(block)
        length = len(keys) * PAGE_TOKENS
        return Prefix(tokens[:length], length, pages, windows, recurrent)

    def _write(self, path: Path, block: mmap, label: bytes = b"") -> None:
        header = _header(path, label, block)
        size = len(header) + len(block)
        if self._room < size:
            self._make_room(size)
        self._room -= size
        descriptor, draft = tempfile.mkstemp(".part", f"{path.name}.", self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(header)
                file.write(block)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Delete the least recently used files. Other processes may be doing the same."""
        found = []
        for path in self._folder.iterdir():
            if _OUR_NAMES.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    found.append((status.st_mtime, status.st_size, path))
        self._room = max(size, BUDGET // 16)
        excess = sum(size for _, size, _ in found) + self._room - BUDGET
        for _, file_size, path in sorted(found):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= file_size


def _block(state: State, kind: str, index: int) -> mmap:
    blocks = state.pages if kind == ".page" else state.window_pages
    block = state.recurrent if kind == ".recurrent" else blocks[index]
    assert block is not None
    return block


def _header(path: Path, label: bytes, block: mmap) -> bytes:
    return MAGIC + label + zlib.crc32(block, zlib.crc32(path.name.encode() + label)).to_bytes(4)


def _read(path: Path, block: mmap, label_bytes: int = 0) -> bytes:
    """Fill `block`, and return the label."""
    with path.open("rb") as file:
        if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid != os.geteuid():
            raise OSError(f"{path} belongs to another user")
        header = file.read(len(MAGIC) + label_bytes + 4)
        whole = file.readinto(block) == len(block) and not file.read(1)
    label = header[len(MAGIC) : -4]
    if not whole or header != _header(path, label, block):
        path.unlink(missing_ok=True)
        raise OSError(f"{path} was damaged, and will be written anew")
    return label
