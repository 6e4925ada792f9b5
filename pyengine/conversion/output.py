"""Writing a file of tensors where it replaces nothing that it should not."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

from pyengine.checkpoints import Checkpoint, Source
from pyengine.conversion.encoding import Recoding, encoded_slabs, slabs_of

Progress: TypeAlias = Callable[[int, int], object]
"""Called with the bytes of weights written so far, and their total."""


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


def write_weights(
    stream: BinaryIO, layout: Layout, threads: int, progress: Progress | None
) -> None:
    tensors = [recoding.result for recoding in layout.recodings]
    written = 0
    total = sum(tensor.nbytes for tensor in tensors)
    stream.write(layout.header)
    with closing(encoded_slabs(layout.recodings, threads)) as slabs:
        for tensor in tensors:
            for slab in slabs_of(tensor, slabs):
                written += stream.write(slab.data)
                if progress:
                    progress(written, total)
            stream.write(bytes(-tensor.nbytes % layout.alignment))
