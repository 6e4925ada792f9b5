"""Tells what a file is from its first bytes, and hands it to the reader of that container."""

import re
from importlib import import_module
from pathlib import Path
from types import ModuleType

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import MappedFile, Region
from pyengine.errors import ModelFileError

# Each reader, and how its files start. It has a `read`, and a `read_header` if they have an index.
CONTAINERS = {
    "gguf_reader": rb"GGUF",
    "ggml_reader": rb"lmgg|fmgg|tjgg",
    "nemo.reader": rb"\x1f\x8b\x08[\x00-\x1f].{4}[\x00-\x04]|.{257}ustar *\x00",
    "torch_reader": rb"PK\x03\x04|\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF",
    "safetensors_reader": rb".{5}\x00{3}\{",
}
LFS_POINTER = b"version https://git-lfs"
IMPOSTORS = {
    rb"\Z": "is empty. Download or copy it again",
    rb"\x00+\Z": "starts with nothing but zeros, like a download that never began. Fetch it again",
    LFS_POINTER: "is a Git LFS pointer, not the model. Run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body)": (
        "is an HTML page, not a model. Download the file itself and not the page that shows it"
    ),
    rb"algg": "is a legacy GGML LoRA adapter, which cannot be read. Use a GGUF or PEFT adapter",
    rb"nsgg": "is a saved llama.cpp session, not a model",
    rb".{1,8}\Z": "is incomplete: it has only a few bytes. Download or copy it again",
    rb"": "is not a model: it is no GGUF, GGML, safetensors, PyTorch or NeMo file",
}


def read_container(path: Path) -> Checkpoint:
    file = MappedFile.open(path)
    checkpoint: Checkpoint = reader_of(file.whole).read(path, file)
    return checkpoint


def read_header(start: Region) -> Checkpoint | None:
    """From the start of a file alone, with stand-ins for its tensors. None if it has no index."""
    reader = reader_of(start)
    return reader.read_header(start) if hasattr(reader, "read_header") else None


def reader_of(region: Region) -> ModuleType:
    start = bytes(region.view()[:512])
    for reader, signature in CONTAINERS.items():
        if re.match(signature, start, re.DOTALL):
            return import_module(f"{__package__}.{reader}")
    verdict = next(text for mark, text in IMPOSTORS.items() if re.match(mark, start, re.DOTALL))
    raise ModelFileError(f"{region.name} {verdict}.")
