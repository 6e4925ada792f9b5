"""A small file that claims much is refused before anything of that size is made."""

import json
import pickle
import zipfile

import numpy as np
import pytest
from support.containers import View, torch_bytes, write_tar, written, zip_bytes
from support.megatron import write_nemo

from pyengine.checkpoints import open_checkpoint, pickles
from pyengine.errors import ModelFileError

ONE = np.ones(1, "f4")


@pytest.fixture
def opened(tmp_path):
    return lambda content: open_checkpoint(written(tmp_path / "m", content))


def test_one_value_broadcast_to_terabytes(opened):
    with pytest.raises(ModelFileError, match=r"Tensor t .*expands"):
        opened(torch_bytes({"t": View(ONE, 0, (2**20, 2**20), (0, 0))}))


def test_terabytes_of_chunks_that_are_left_out(tmp_path):
    array = {"shape": [2**40], "chunks": [2**39], "dtype": "<f4", "order": "C", "fill_value": 0}
    members = {"model_weights/t/.zarray": json.dumps(array).encode()}
    with pytest.raises(ModelFileError, match=r"Tensor t .*expands"):
        open_checkpoint(write_nemo(tmp_path / "m", {"x": 1}, members))


def test_an_empty_tensor_with_axes_that_numpy_cannot_have(opened):
    entry = {"dtype": "F32", "shape": [0, 2**40, 2**40], "data_offsets": [0, 0]}
    header = json.dumps({"t": entry}).encode()
    with pytest.raises(ModelFileError, match="impossible shape"):
        opened(len(header).to_bytes(8, "little") + header).state_dict()


@pytest.mark.parametrize(
    "copying",
    [b"h\0Q", b"ctorch\nSize\nh\0\x85R", b"ccollections\nOrderedDict\nh\0\x85R"],
    ids=["persistent id", "size", "ordered dict"],
)
def test_a_pickle_that_copies_one_list_over_and_over(opened, monkeypatch, copying):
    monkeypatch.setattr(pickles, "MOST_OPERATIONS", 10_000)
    memoized = pickle.dumps([(1, 2)] * 1000, 2).removesuffix(pickle.STOP)
    with pytest.raises(ModelFileError, match="operations"):
        opened(zip_bytes({"m/data.pkl": memoized + copying * 100 + pickle.STOP}))


@pytest.mark.parametrize("form", ["[{0}, {0}]", "{{<<: [{0}, {0}]}}"], ids=["lists", "merges"])
def test_yaml_aliases_that_double_at_each_line(tmp_path, form):
    def with_lines(count):
        lines = [f"a{n + 1}: &a{n + 1} {form.format(f'*a{n}')}" for n in range(count)]
        config = "\n".join(["a0: &a0 {x: 1}", *lines]).encode()
        members = {"model_config.yaml": config, "model_weights.ckpt": torch_bytes({"t": ONE})}
        return open_checkpoint(write_tar(tmp_path / "m", members))

    assert with_lines(1).metadata["a1"] in ([{"x": 1}] * 2, {"x": 1})
    with pytest.raises(ModelFileError, match="aliases"):
        with_lines(20)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_compression_that_torch_cannot_read(opened, method):
    content = bytearray(torch_bytes({"t": np.ones(1000, "f4")}))
    content[content.rindex(b"PK\x01\x02") + 10] = method
    with pytest.raises(ModelFileError, match="compression method"):
        opened(content)
