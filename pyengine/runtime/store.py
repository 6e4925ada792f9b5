"""Prefixes that outlive the process: one file for each block of state, in `cache_dir`.

A file is named by a digest of the model, its settings and every token up to the end of its page,
so prompts share the files of their common pages. With a cache scope, the name also covers the
scope and the rest of the page's message. A tail is the page in which a long prompt is likely to
part from the next: it is named by the tokens before it, and labelled with its own.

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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from mmap import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pyengine.native import PAGE_TOKENS, StateKind, StateLayout
from pyengine.native.state import FULL_KV, Block
from pyengine.runtime.prefixes import QUESTION_LENGTHS, Saved, shared_length
from pyengine.runtime.sharing import Sharing
from pyengine.runtime.state import CacheKeys, Pool, Prefix, State, memory_of

log = logging.getLogger(__name__)

MAGIC = b"pyengine state 1\n"
BUDGET = 2 << 30
_OUR_NAMES = re.compile(r"[0-9a-f]{64}\.(page|tail|window\d*|recurrent)(\.\w+\.part)?")
_LABEL_BYTES = 8 * PAGE_TOKENS


class _DamagedFileError(OSError):
    pass


class _File(NamedTuple):
    name: str
    kind: StateKind
    block: int  # its index among the blocks of that kind


class PrefixStore:
    """A file that is missing, damaged or another's is a miss, and a failed write is a warning."""

    def __init__(self, folder: Path, identity: str, layout: StateLayout) -> None:
        """`identity` stands for all that decides the bits of the state, beside the tokens."""
        if folder.is_file():
            raise NotADirectoryError(f"cache_dir must be a folder, but {folder} is a file")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder.resolve()  # the program may change its working directory
        self._identity = MAGIC + f"{identity} {layout}".encode()
        self._layout = layout
        self._room = 0  # what may be written before the folder is measured again
        self._warned = False

    def save(
        self,
        state: State,
        keys: CacheKeys,
        sharing: Sharing,
        saved: Saved,
        snapshot: int | None = None,
    ) -> None:
        """Write the full pages, and what else it takes to resume from the length `snapshot`."""
        length = state.length if snapshot is None else snapshot
        digests = self._digests(keys, length, sharing)
        files = self._pages(digests)
        if snapshot is not None and len(digests) * PAGE_TOKENS == snapshot:
            files += self._snapshot_files(digests)
        if sum(self._layout.block_bytes[file.kind] for file in files) > BUDGET // 2:
            return
        with self._warning_once():
            if not self._folder.is_dir():  # caches get cleaned
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                saved.names.clear()
            for order, file in enumerate(files):
                if file.name not in saved.names:
                    path = self._folder / file.name
                    if not path.exists():
                        self._write(path, memory_of(state.blocks[file.kind][file.block]))
                    _mark_used(path, saved.since, order)
                    saved.names.add(file.name)

    def save_tail(self, state: State, prompt: CacheKeys, sharing: Sharing) -> None:
        index = (len(prompt) - QUESTION_LENGTHS[0]) // PAGE_TOKENS
        if index > 0 and self._has_tails(sharing):
            digest = self._digests(prompt, len(prompt), sharing)[index - 1]
            label = prompt[index * PAGE_TOKENS :][:PAGE_TOKENS].tobytes()
            page = memory_of(state.blocks[FULL_KV][index])
            with self._warning_once():
                self._write(
                    self._folder / f"{digest}.tail", page, label.ljust(_LABEL_BYTES, b"\xff")
                )

    def resume(
        self, state: State, keys: CacheKeys, most: int, sharing: Sharing, pool: Pool
    ) -> None:
        """Move `state` further into `keys`, up to the length `most`, if the files reach further."""
        digests = self._digests(keys, most, sharing)
        try:
            self._resume_pages(state, keys, digests, pool)
            index = state.length // PAGE_TOKENS
            if index and self._has_tails(sharing):
                tail = self._folder / f"{digests[index - 1]}.tail"
                self._resume_tail(state, keys[:most], tail, pool)
        except OSError as error:
            log.info("Not using a saved prompt: %s", error)

    def _has_tails(self, sharing: Sharing) -> bool:
        """A tail serves a part of a page, which takes a plain KV cache and no scope."""
        return sharing.scope is None and self._layout.block_bytes.keys() == {FULL_KV}

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                log.warning("Cannot save prompts in %s: %s", self._folder, error)
            self._warned = True

    def _resume_tail(self, state: State, keys: CacheKeys, path: Path, pool: Pool) -> None:
        if not path.exists():
            return
        index = state.length // PAGE_TOKENS
        start = index * PAGE_TOKENS
        page = pool.allocate(self._layout.block_bytes[FULL_KV])
        label = _read(path, memory_of(page), _LABEL_BYTES)
        length = start + shared_length(np.frombuffer(label, np.int64), keys[start:])
        if length > state.length:
            pages = [*state.blocks[FULL_KV][:index], page]
            state.resume(Prefix(keys[:length], length, {FULL_KV: pages}), length)

    def _resume_pages(self, state: State, keys: CacheKeys, digests: list[str], pool: Pool) -> None:
        missing = (file.block for file in self._pages(digests) if not self._exists(file))
        count = next(missing, len(digests))
        while (length := count * PAGE_TOKENS) > state.length:
            if all(map(self._exists, self._snapshot_files(digests[:count]))):
                blocks = self._load(state, digests[:count], pool)
                state.resume(Prefix(keys[:length], length, blocks), length)
            count -= 1

    def _digests(self, keys: CacheKeys, length: int, sharing: Sharing) -> list[str]:
        """One for each full page within `length` that may be shared."""
        digest = hashlib.sha256(self._identity + ascii(sharing.scope).encode())
        digests = []
        covered = 0
        for page_end in range(PAGE_TOKENS, length + 1, PAGE_TOKENS):
            end = sharing.must_match(page_end)
            if end is None:
                break
            digest.update((end - covered).to_bytes(4) + keys[covered:end].tobytes())
            digests.append(digest.hexdigest())
            covered = end
        return digests

    def _exists(self, file: _File) -> bool:
        return (self._folder / file.name).exists()

    def _pages(self, digests: list[str]) -> list[_File]:
        if FULL_KV not in self._layout.block_bytes:
            return []
        return [_File(f"{digest}.page", FULL_KV, index) for index, digest in enumerate(digests)]

    def _snapshot_files(self, digests: list[str]) -> list[_File]:
        """What a resumption after these pages needs, beside the full KV cache."""
        length = len(digests) * PAGE_TOKENS
        files = []
        for kind in self._layout.block_bytes:
            if not kind.paged:
                files.append(_File(f"{digests[-1]}.recurrent", kind, 0))
            elif kind.window:
                for index in kind.blocks_used(length, length):
                    files.append(_File(f"{digests[index]}.window{kind.window}", kind, index))
        return files

    def _load(
        self, state: State, digests: list[str], pool: Pool
    ) -> dict[StateKind, list[Block | None]]:
        blocks: dict[StateKind, list[Block | None]] = {
            kind: [None] * len(kind.blocks_used(0, len(digests) * PAGE_TOKENS))
            for kind in self._layout.block_bytes
        }
        now = time.time()
        files = self._pages(digests) + self._snapshot_files(digests)
        for order, file in enumerate(files):
            path = self._folder / file.name
            with suppress(OSError):  # the folder may be read-only
                _mark_used(path, now, order)
            if file.kind == FULL_KV and file.block < state.length // PAGE_TOKENS:
                block = state.blocks[FULL_KV][file.block]
            else:
                block = pool.allocate(self._layout.block_bytes[file.kind])
                try:
                    _read(path, memory_of(block))
                except _DamagedFileError:
                    # A power cut damages many files, and only missing ones are written anew.
                    for suspect in files[order:]:
                        (self._folder / suspect.name).unlink(missing_ok=True)
                    raise
            blocks[file.kind][file.block] = block
        return blocks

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


def _mark_used(path: Path, when: float, order: int) -> None:
    """Later pages are of no use without earlier ones, so they look older and are deleted first."""
    os.utime(path, (when, when - order / 1000))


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
        raise _DamagedFileError(f"{path} was damaged, and will be written anew")
    return label
