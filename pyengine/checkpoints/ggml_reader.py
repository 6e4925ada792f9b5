"""GGUF's forerunners: Llama as ggml, ggmf or ggjt 1 to 3, and GPT-2 as ggml."""

from pathlib import Path
from typing import Any

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.dtypes import BY_GGML_ID, byte_size
from pyengine.checkpoints.files import Cursor, MappedFile
from pyengine.checkpoints.ggml_blocks import is_obsolete, obsolete_size, upgraded
from pyengine.checkpoints.layout import by_name, refuse_types, refuse_unfilled
from pyengine.checkpoints.tensor import Tensor
from pyengine.errors import UnsupportedModelError

VERSIONS = {"ggml": (0,), "ggmf": (1,), "ggjt": (1, 2, 3)}
LLAMA_HEADER = ("n_vocab", "n_embd", "n_mult", "n_head", "n_layer", "n_rot", "ftype")
GPT2_HEADER = ("n_vocab", "n_ctx", "n_embd", "n_head", "n_layer", "ftype")
RETIRED_TYPES = {4: "Q4_2", 5: "Q4_3"}
MOST_TOKENS = 2**20
MOST_TENSORS = 2**16
MOST_NAME_BYTES = 256


def read(path: Path, file: MappedFile) -> Checkpoint:
    cursor = Cursor(file.whole)
    magic = bytes(cursor.take(4))[::-1].decode()
    version = 0 if magic == "ggml" else cursor.field("I")
    container = f"GGML ({magic} v{version})" if version else "GGML"
    if version not in VERSIONS[magic]:
        raise UnsupportedModelError(f"{path} is {magic} version {version}, which is unknown.")
    words = cursor.fields("7I")
    # GPT-2's header is a word shorter, and its vocabulary starts with its size again.
    gpt2 = magic == "ggml" and words[6] == words[0]
    metadata: dict[str, Any] = dict(zip(GPT2_HEADER if gpt2 else LLAMA_HEADER, words, strict=False))
    metadata |= read_vocabulary(cursor, metadata["n_vocab"], scored=magic != "ggml")
    block_version = metadata["ftype"] // 1000 + 1 if gpt2 else max(version, 1)
    tensors: list[Tensor] = []
    while cursor.position < file.size:
        if len(tensors) == MOST_TENSORS:
            raise file.whole.damaged(f"it has more than {MOST_TENSORS:,} tensors")
        tensors.append(read_tensor(cursor, block_version, 32 if magic == "ggjt" else 1))
    refuse_unfilled(file.whole, tensors[-1:], lambda last: last.name.endswith(("/b", ".bias")))
    return Checkpoint(path.stem, container, "ggml", metadata, by_name(file.name, tensors), (file,))


def read_vocabulary(cursor: Cursor, size: int, scored: bool) -> dict[str, Any]:
    if size > MOST_TOKENS:
        raise cursor.region.damaged(f"its header claims {size:,} tokens")
    cursor.what = "the vocabulary"
    tokens = []
    scores = []
    for _ in range(size):
        tokens.append(bytes(cursor.take(cursor.field("I"))))
        if scored:
            scores.append(cursor.field("f"))
    return {"tokens": tokens, "scores": scores} if scored else {"tokens": tokens}


def read_tensor(cursor: Cursor, block_version: int, alignment: int) -> Tensor:
    region = cursor.region
    start = cursor.position
    cursor.what = "the next tensor"
    rank, name_bytes, type_id = cursor.fields("3I")
    if not (1 <= rank <= 4 and 0 < name_bytes <= MOST_NAME_BYTES):
        raise region.damaged(
            f"there is no tensor at byte {start:,}. Either it was not downloaded to its end, or "
            "it is neither Llama nor GPT-2, the legacy GGML models that can be read"
        )
    shape = cursor.fields(f"{rank}I")[::-1]
    name = str(cursor.take(name_bytes), "utf-8", "replace")
    if 0 in shape:
        raise region.damaged(f"tensor {name} has a zero dimension in its shape {shape}")
    if type_id not in BY_GGML_ID:
        refuse_types(region.name, {name: RETIRED_TYPES.get(type_id, f"type {type_id}")})
    dtype = BY_GGML_ID[type_id]
    cursor.align(alignment)
    if is_obsolete(dtype, block_version):
        stored = region.part(cursor.position, obsolete_size(dtype, shape), f"tensor {name}")
        cursor.position += stored.size
        return upgraded(name, dtype, shape, stored, block_version)
    tensor = region.tensor(name, dtype, shape, cursor.position)
    cursor.position += byte_size(dtype, shape)
    return tensor
