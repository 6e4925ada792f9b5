import gguf
import numpy as np
import pytest

from pyengine.checkpoints import Tensor, open_checkpoint
from pyengine.checkpoints.gguf_writer import ALIGNMENT, gguf_header

TENSORS = [
    Tensor.from_array("odd", np.arange(1, 4, dtype=np.float16)),
    Tensor.from_array("cube", np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)),
]


def written(path, metadata):
    padded = [each.data.tobytes() + bytes(-each.nbytes % ALIGNMENT) for each in TENSORS]
    path.write_bytes(gguf_header(metadata, TENSORS) + b"".join(padded))
    return path


@pytest.mark.parametrize(
    ("value", "types"),
    [
        ("naïve 🙂", "STRING"),
        ("", "STRING"),
        (np.str_("a"), "STRING"),
        (True, "BOOL"),
        (2**32 - 1, "UINT32"),
        (-1, "INT32"),
        (2**40, "INT64"),
        (2**63, "UINT64"),
        (0.5, "FLOAT32"),
        (np.int32(7), "INT32"),
        (np.uint16(7), "UINT16"),
        (["a", "", "é"], "ARRAY STRING"),
        ([True, False], "ARRAY BOOL"),
        ([0, 8], "ARRAY INT32"),
        ([1, 0.5], "ARRAY FLOAT32"),
        (np.arange(3, dtype=np.uint8), "ARRAY UINT8"),
    ],
)
def test_the_gguf_package_reads_a_value_with_its_type(tmp_path, value, types):
    field = gguf.GGUFReader(written(tmp_path / "a.gguf", {"key": value})).fields["key"]
    assert [kind.name for kind in field.types] == types.split()
    assert np.array_equal(field.contents(), value)


def test_tensors_are_found_whatever_alignment_the_source_had(tmp_path):
    reader = gguf.GGUFReader(written(tmp_path / "a.gguf", {"general.alignment": 256}))
    for found, tensor in zip(reader.tensors, TENSORS, strict=True):
        assert (found.name, found.tensor_type.name) == (tensor.name, tensor.dtype)
        assert np.array_equal(found.data, tensor.numpy())


def test_empty_and_nested_arrays_survive(tmp_path):
    metadata = {"empty": [], "nested": [[1, 2], [], ["a"]], "last": 1}
    with open_checkpoint(written(tmp_path / "a.gguf", metadata)) as checkpoint:
        assert checkpoint.metadata == metadata
