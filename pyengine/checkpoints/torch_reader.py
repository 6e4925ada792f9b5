"""What `torch.save` writes: a zip archive, or before PyTorch 1.6 a run of pickles."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pyengine.checkpoints.archives import refuse_expansion, zip_members
from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.dtypes import BY_NUMPY_NAME, DTYPES, byte_size
from pyengine.checkpoints.files import Cursor, MappedFile, Region, naturals, parsing
from pyengine.checkpoints.layout import Entry, by_name, refuse_types, stand_ins
from pyengine.checkpoints.pickles import Call, read_pickle
from pyengine.checkpoints.tensor import Tensor
from pyengine.errors import ModelFileError, UnsupportedModelError

DTYPE_NAME = r"torch\.(bool|(b?float|u?int|complex)\d\w*)"
ALLOWED = re.compile(
    r"collections\.OrderedDict"
    r"|torch\._utils\._rebuild_(tensor(_v[23])?|parameter(_with_state)?)"
    rf"|torch\.(Size|device|(cuda\.|storage\.)?[A-Za-z0-9]+Storage)|{DTYPE_NAME}"
    r"|_io\.BytesIO|_codecs\.encode|(__builtin__|builtins)\.bytes"  # Megatron's `_extra_state`
)
STORAGE_TYPES = {
    "DoubleStorage": "F64",
    "FloatStorage": "F32",
    "HalfStorage": "F16",
    "BFloat16Storage": "BF16",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
}
WRAPPERS = ("state_dict", "model_state_dict", "model")  # where trainers put the weights
# A pickle can refer to one list or tensor any number of times, and each time gives more names.
MOST_NAME_BYTES = 2**24
NAME_BYTES_A_BYTE = 256
MOST_TENSORS = 2**17


def read(path: Path, file: MappedFile) -> Checkpoint:
    metadata, tensors, files = read_saved(file.whole)
    return Checkpoint(
        path.stem, "PyTorch", "hub", metadata, tensors, tuple(dict.fromkeys([file, *files]))
    )


def read_header(start: Region) -> Checkpoint | None:
    """Both forms begin with their pickles. None if another program has packed the zip anew."""
    cursor = Cursor(start)
    with parsing(start.name):
        if start.starts_with(b"PK"):
            compression, name_bytes, extra_bytes = cursor.fields("8xH16xHH")
            if compression or not bytes(cursor.take(name_bytes)).endswith(b"/data.pkl"):
                return None
            cursor.take(extra_bytes)
        else:
            for _ in ("magic number", "version", "system"):
                cursor.position = read_pickle(start, ALLOWED, cursor.position)[1]
        saved, _ = read_pickle(start, ALLOWED, cursor.position)
        entries = [
            Entry(0, name, dtype_of(call), naturals(call.arguments[2]))
            for name, call in tensor_calls(start, leaves(saved, start))
        ]
    return Checkpoint("", "PyTorch", "hub", {}, stand_ins(start.name, entries))


def read_saved(region: Region) -> tuple[dict[str, Any], dict[str, Tensor], list[MappedFile]]:
    """The plain values and the tensors of a saved object by dotted name, and the files in use."""
    with parsing(region.name):
        zipped = region.starts_with(b"PK")
        saved, storages = read_zip(region) if zipped else read_pickles(region)
        values = list(leaves(saved, region))
        calls = tensor_calls(region, values)
        tensors = by_name(region.name, (rebuild(name, call, storages) for name, call in calls))
    copied = sum(tensor.nbytes for tensor in tensors.values() if not tensor.mapped)
    refuse_expansion(region.name, region.size, copied)
    metadata = {
        name: value for name, value in values if isinstance(value, str | int | float | None)
    }
    return metadata, tensors, [storage.file for storage in storages.values()]


def tensor_calls(region: Region, values: Iterable[tuple[str, Any]]) -> list[tuple[str, Call]]:
    calls = [(name, value) for name, value in values if is_tensor(value)]
    if len(calls) > MOST_TENSORS:
        raise ValueError(f"it has more than {MOST_TENSORS:,} tensors")
    dtypes = {name: dtype_of(call) for name, call in calls}
    refuse_types(region.name, {name: kind for name, kind in dtypes.items() if kind not in DTYPES})
    return calls


def read_zip(region: Region) -> tuple[Any, dict[str, Region]]:
    members = {name.partition("/")[2]: content for name, content in zip_members(region).items()}
    if "data.pkl" not in members:
        raise ModelFileError(f"{region.name} is a zip archive but no PyTorch file. Unpack it.")
    if "byteorder" in members:
        require_little_endian(region, members["byteorder"].starts_with(b"little"))
    saved, _ = read_pickle(members["data.pkl"], ALLOWED)
    return saved, {name.removeprefix("data/"): content for name, content in members.items()}


def read_pickles(region: Region) -> tuple[Any, dict[str, Region]]:
    pickles = []
    end = 0
    for _ in range(5):
        value, end = read_pickle(region, ALLOWED, end)
        pickles.append(value)
    _magic, _version, system, saved, keys = pickles
    require_little_endian(region, system["little_endian"])
    # A storage's length is in values, whose size only the tensors that use it can tell.
    users = {
        storage_key(name, call): (name, call)
        for name, call in leaves(saved, region)
        if is_tensor(call)
    }
    cursor = Cursor(region, end)
    storages = {}
    for key in keys:
        name, call = users.pop(key)
        _, kind, _, _, count, view = storage_of(call)
        dtype = STORAGE_TYPES.get(kind.name.rpartition(".")[2])
        if dtype is None or view is not None:
            refuse_types(region.name, {name: kind.name if view is None else "a storage view"})
        cursor.what = f"tensor {name}"
        if cursor.field("q") != count:
            raise region.damaged(f"the data of tensor {name} is not where it should be")
        storages[key] = region.part(cursor.position, byte_size(str(dtype), (count,)), cursor.what)
        cursor.position += storages[key].size
    return saved, storages


def require_little_endian(region: Region, little: bool) -> None:
    if not little:
        raise UnsupportedModelError(f"{region.name} is big-endian. Save it again with torch.")


def leaves(saved: Any, region: Region) -> Iterator[tuple[str, Any]]:
    """What nested dicts and lists hold, in order, each under the keys that lead to it."""
    pending = [("", saved)]
    budget = min(MOST_NAME_BYTES, NAME_BYTES_A_BYTE * region.size)
    if isinstance(saved, dict):
        wrapper = next((key for key in WRAPPERS if isinstance(saved.get(key), dict)), None)
        if wrapper:
            pending = [("", {**saved, wrapper: {}}), ("", saved[wrapper])]
    while pending:
        name, value = pending.pop()
        if isinstance(value, Call) and "._rebuild_parameter" in value.name:
            value = value.arguments[0]
        if not isinstance(value, dict | list):
            yield name or "tensor", value
            continue
        for key, item in reversed(
            list(value.items() if isinstance(value, dict) else enumerate(value))
        ):
            label = key.name if isinstance(key, Call) else key
            pending.append((f"{name}.{label}" if name else str(label), item))
            budget -= len(pending[-1][0]) + 16
            if budget < 0:
                raise ValueError("its pickle holds too much, or holds itself")


def is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and "._rebuild_tensor" in value.name


def storage_of(tensor: Call) -> Any:
    """The word "storage", its class, key, device and length."""
    return tensor.arguments[0].arguments


def storage_key(name: str, tensor: Call) -> str:
    key = storage_of(tensor)[2]
    if not isinstance(key, str):
        raise ValueError(f"it does not name the data of tensor {name}")
    return key


def dtype_of(tensor: Call) -> str:
    named = tensor.arguments[6] if tensor.name.endswith("_v3") else storage_of(tensor)[1]
    name: str = named.name.rpartition(".")[2]
    return STORAGE_TYPES.get(name) or BY_NUMPY_NAME.get(name, name)


def rebuild(name: str, call: Call, storages: dict[str, Region]) -> Tensor:
    dtype = dtype_of(call)
    key = storage_key(name, call)
    if key not in storages:
        raise ValueError(f"it lacks the data of tensor {name}")
    (offset,), shape, strides = map(naturals, (call.arguments[1:2], *call.arguments[2:4]))
    if isinstance(call.arguments[-1], dict) and call.arguments[-1].get("neg"):
        raise UnsupportedModelError(f"Tensor {name} is a negated view. Save a clone of it.")
    width = DTYPES[dtype].block_bytes
    if is_packed(shape, strides):
        return storages[key].tensor(name, dtype, shape, offset * width if all(shape) else 0)
    if is_packed(shape[::-1], strides[::-1]):
        return storages[key].tensor(name, dtype, shape[::-1], offset * width).transposed()
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    stored = storages[key].tensor(name, dtype, (span,), offset * width)
    steps = [stride * width if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return Tensor(
        name,
        dtype,
        shape,
        lambda: np.lib.stride_tricks.as_strided(stored.items(), shape, steps),
        verify=stored.verify,
    )


def is_packed(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    packed = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if size != 1 and stride != packed:
            return 0 in shape
        packed *= size
    return True
