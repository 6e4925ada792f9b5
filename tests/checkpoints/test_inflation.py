"""A small file that claims much is refused before anything of that size is made."""

import json
import pickle
import tarfile
import time
import zipfile

import numpy as np
import pytest
from support.containers import View, pickled, torch_bytes, write_tar, written, zip_bytes
from support.megatron import torch_dist_members, write_nemo

from pyengine.checkpoints import open_checkpoint
from pyengine.checkpoints.nemo import shards
from pyengine.errors import ModelFileError

ONE = np.ones(1, "f4")


@pytest.fixture
def opened(tmp_path):
    return lambda content: open_checkpoint(written(tmp_path / "m", content))


def empty_zarr(folder, names, shape, chunks):
    array = {"shape": shape, "chunks": chunks, "dtype": "<f4", "order": "C", "fill_value": 0}
    members = {f"model_weights/{name}/.zarray": json.dumps(array).encode() for name in names}
    return open_checkpoint(write_nemo(folder / "m", {"x": 1}, members))


def test_one_value_broadcast_to_terabytes(opened):
    with pytest.raises(ModelFileError, match="expands"):
        opened(torch_bytes({"t": View(ONE, 0, (2**20, 2**20), (0, 0))}))


def test_broadcasts_that_are_too_large_only_together(opened):
    view = View(ONE, 0, (2**12, 2**12), (0, 0))
    assert opened(torch_bytes([view])).tensors["0"].nbytes == 2**26
    with pytest.raises(ModelFileError, match="expands"):
        opened(torch_bytes([view] * 2))


def test_terabytes_of_chunks_that_are_left_out(tmp_path):
    with pytest.raises(ModelFileError, match=r"Tensor t .*expands"):
        empty_zarr(tmp_path, "t", [2**40], [2**39])


def test_omitted_chunks_count_for_all_tensors_together(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "MOST_OMITTED_CHUNKS", 100)
    assert len(empty_zarr(tmp_path, "t", [2**24], [2**18]).tensors) == 1
    with pytest.raises(ModelFileError, match=r"Tensor u .*expands"):
        empty_zarr(tmp_path, "tu", [2**24], [2**24])
    with pytest.raises(ModelFileError, match="100 chunks are left out"):
        empty_zarr(tmp_path, "tu", [64], [1])


def test_an_empty_zarr_array_with_a_long_axis(tmp_path):
    assert empty_zarr(tmp_path, "t", [0, 2**40], [1, 1]).tensors["t"].numpy().shape == (0, 2**40)


def test_one_stretch_of_a_file_as_many_chunks(tmp_path):
    members = torch_dist_members({name: np.ones(2000, "f4") for name in "abc"})
    with pytest.raises(ModelFileError, match="chunks overlap"):
        open_checkpoint(write_nemo(tmp_path / "m", {"x": 1}, members))


def test_an_empty_tensor_with_axes_that_numpy_cannot_have(opened):
    entry = {"dtype": "F32", "shape": [0, 2**40, 2**40], "data_offsets": [0, 0]}
    header = json.dumps({"t": entry}).encode()
    with pytest.raises(ModelFileError, match="impossible shape"):
        opened(len(header).to_bytes(8, "little") + header).state_dict()


def text(characters):
    return pickle.BINUNICODE + len(characters).to_bytes(4, "little") + characters


def zipped(operations):
    return zip_bytes({"m/data.pkl": operations + pickle.STOP, "m/data/0": ONE.tobytes()})


def with_storage_keys(operations):
    return torch_bytes({"t": ONE}, old=True).replace(pickled(["0"]), operations + pickle.STOP)


# In these pickles, q0 stores the top value, h0 fetches it again, and Ns makes it a key.
LONG_TEXT = text(b"a" * 2**22)
REUSING = {
    "a long tuple as a key": lambda: b"}(" + b"N" * 30_000 + b"tq0Ns" + b"h0Ns" * 30_000,
    "a long twin of a key": lambda: b"}%bNs%bq0Ns" % (LONG_TEXT, LONG_TEXT) + b"h0Ns" * 30_000,
    "keys with one hash": lambda: (
        b"}" + b"".join(pickled(n * (2**61 - 1))[2:-1] + b"Ns" for n in range(30_000))
    ),
    "a long persistent id": lambda: b"(" + b"N" * 30_000 + b"tq0" + b"h0Q" * 30_000 + b"}",
}


@pytest.mark.parametrize("operations", REUSING.values(), ids=REUSING)
def test_a_value_that_is_used_over_and_over_is_not_gone_through_each_time(opened, operations):
    """Going through it would take a billion steps or more."""
    content, start = zipped(operations()), time.process_time()
    assert not opened(content).tensors
    assert time.process_time() - start < 3


DOUBLED = b"q0h0\x86"  # a tuple that holds the top value twice
REFUSED = {
    "LONG4": zipped(pickled(2**3000)[:-1]),
    "no part of": zipped(text(b"torch") + text(b"a" * 300 + b"Storage") + pickle.STACK_GLOBAL),
    "operations": zipped(
        pickled([(1, 2)] * 200)[:-1] + b"q0" + b"ccollections\nOrderedDict\nh0\x85R" * 100 + b"}"
    ),
    "holds too much": zipped(pickled(ONE, {})[:-1] + DOUBLED * 14),
    "unhashable": with_storage_keys(b"])" + DOUBLED * 20 + pickle.APPEND),
    "lacks '0'": with_storage_keys(pickled(["0", "0"])[:-1]),
}


@pytest.mark.parametrize("problem", REFUSED)
def test_a_pickle_that_would_take_work_out_of_all_proportion(opened, problem):
    with pytest.raises(ModelFileError, match=problem):
        opened(REFUSED[problem])


def test_a_storage_key_too_deep_for_the_stack(opened):
    with pytest.raises(ModelFileError, match="unhashable"):
        opened(with_storage_keys(b"])" + pickle.TUPLE1 * 150_000 + pickle.APPEND))


def test_keys_that_give_one_name_lose_no_tensor(opened):
    for keys in (1, "1"), ((1, 2), (3, 4)):
        with pytest.raises(ModelFileError, match="two tensors named"):
            opened(torch_bytes(dict.fromkeys(keys, ONE)))


def test_one_shard_under_many_spellings_is_read_once(tmp_path):
    written(tmp_path / "shard", torch_bytes(dict.fromkeys("abc", ONE)))
    index = json.dumps({"weight_map": {"a": "shard", "b": "./shard", "c": ".//./shard"}})
    assert len(open_checkpoint(written(tmp_path / "m.index.json", index.encode())).files) == 1


def tar_header(kind, size):
    entry = tarfile.TarInfo("odd")
    entry.type, entry.size = kind, size
    return entry.tobuf(tarfile.GNU_FORMAT)


@pytest.mark.parametrize(
    "header",
    [
        tar_header(b"Z", -512),
        tar_header(tarfile.XHDTYPE, 2**14) + b"1" * 2**14,
        tarfile.TarInfo.create_pax_global_header({f"key{n}": "" for n in range(65)}),
    ],
    ids=["back to itself", "long", "attributes for all"],
)
def test_a_tar_header_that_tarfile_would_dwell_on(opened, header):
    member = tarfile.TarInfo("empty").tobuf()
    # Newer Pythons themselves stop at a negative size.
    with pytest.raises(ModelFileError, match=r"damaged.*(header|offset|break off at byte 512)"):
        opened(member + header + member + bytes(1024))


def test_a_compressed_file_inside_an_archive(tmp_path):
    weights = torch_bytes({"t": ONE}, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(ModelFileError, match="compressed inside another"):
        open_checkpoint(write_nemo(tmp_path / "m", {"x": 1}, {"model_weights.ckpt": weights}))


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (b"[" + b"1," * 2_000_000, "holds too much"),
        (b"[" * 4_000_000, "nest"),
        (b"- " * 2_000_000, "nest"),
        (b"a: &a [*a]", "aliases"),
        (b"%TAG !a! b\n" * 300_000, "%TAG"),
    ],
    ids=["long", "deep", "deep blocks", "holds itself", "directives"],
)
def test_yaml_past_a_limit_is_refused_before_anything_is_built(tmp_path, config, problem):
    path, start = write_tar(tmp_path / "m", {"model_config.yaml": config}), time.process_time()
    with pytest.raises(ModelFileError, match=problem):
        open_checkpoint(path)
    assert time.process_time() - start < 1.5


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
