"""Tells what a file is from its first bytes, and hands it to the reader of that container."""

import re
from importlib import import_module
from pathlib import Path

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import MappedFile
from pyengine.errors import ModelFileError

# Each reader, which is imported only when it is needed, and how its files start.
CONTAINERS = {
    "gguf_reader.read_gguf": rb"GGUF",
    "ggml_reader.read_ggml": rb"lmgg|fmgg|tjgg",
    "nemo.reader.read_nemo": rb"\x1f\x8b\x08[\x00-\x1f].{4}[\x00-\x04]|.{257}ustar *\x00",
    "torch_reader.read_torch": rb"PK\x03\x04|\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF",
    "safetensors_reader.read_safetensors": rb".{5}\x00{3}\{",
}
IMPOSTORS = {
    rb"\Z": "is empty. Download or copy it again",
    rb"\x00+\Z": "starts with nothing but zeros, like a download that never began. Fetch it again",
    rb"version https://git-lfs": "is a Git LFS pointer, not the model. Run `git lfs pull`",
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
    start = bytes(file.view()[:512])
    for reader, signature in CONTAINERS.items():
        if re.match(signature, start, re.DOTALL):
            module, _, function = reader.rpartition(".")
            read = getattr(import_module(f"{__package__}.{module}"), function)
            checkpoint: Checkpoint = read(path, file)
            return checkpoint
    verdict = next(text for mark, text in IMPOSTORS.items() if re.match(mark, start, re.DOTALL))
    raise ModelFileError(f"{path} {verdict}.")
