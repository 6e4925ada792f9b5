import os
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest
from support.containers import gguf_bytes, write_gguf, written

from pyengine.checkpoints import open_checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError

RANDOM = np.random.default_rng(0)
ARRAYS = {f"blk.{i}.weight": RANDOM.standard_normal((8, 32), np.float32) for i in range(5)}
TOKENS = ["", "a", "Ġthe", "\0", "😀" * 100]
ONES = np.ones(64, np.float32).tobytes()


def add_every_type(writer):
    for kind in "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64":
        getattr(writer, f"add_{kind}")(kind, 7 if kind[0] == "u" else -7)
    writer.add_float32("float32", 0.1)
    writer.add_float64("float64", 0.1)
    writer.add_bool("bool", True)
    writer.add_string("string", "Ωμέγα")
    writer.add_array("flags", [True, False])
    writer.add_token_scores([0.5, -1.0])
    writer.add_token_list(TOKENS)
    writer.add_custom_alignment(128)


def assert_matches_the_gguf_package(path):
    checkpoint, reference = open_checkpoint(path), gguf.GGUFReader(path)
    keys = {
        key: field.contents()
        for key, field in reference.fields.items()
        if not key.startswith("GGUF.")
    }
    assert checkpoint.metadata == keys
    assert list(checkpoint.tensors) == [tensor.name for tensor in reference.tensors]
    for expected in reference.tensors:
        tensor = checkpoint.tensors[expected.name]
        assert (tensor.dtype, tensor.shape) == (expected.tensor_type.name, (*expected.shape[::-1],))
        assert tensor.data.tobytes() == expected.data.tobytes()


def test_every_type_of_value_and_tensor_reads_as_in_the_gguf_package(tmp_path):
    def fill(writer):
        add_every_type(writer)
        for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
            if kind.name != "Q8_1":  # never stored, and the package has its size wrong
                blocks = RANDOM.integers(1, 256, (3, 2 * block_bytes), np.uint8)
                writer.add_tensor(kind.name, blocks, raw_dtype=kind)

    assert_matches_the_gguf_package(write_gguf(tmp_path / "m.gguf", ARRAYS, fill=fill))


@pytest.mark.oracle
def test_a_real_file_reads_as_in_the_gguf_package():
    from support.real import gguf_file

    assert_matches_the_gguf_package(gguf_file("smollm2-135m", "Q4_K_M"))


def test_strings_behave_as_a_sequence(tmp_path):
    with open_checkpoint(write_gguf(tmp_path / "m.gguf", {}, fill=add_every_type)) as checkpoint:
        tokens = checkpoint.metadata["tokenizer.ggml.tokens"]
    assert (len(tokens), tokens[-1], tokens[1:3], tokens.index("\0")) == (
        5,
        TOKENS[-1],
        TOKENS[1:3],
        3,
    )


@pytest.mark.parametrize("version", [1, 2, 3])
def test_versions_differ_in_the_width_of_their_counts(tmp_path, version):
    size = "I" if version == 1 else "Q"
    words = struct.pack(f"<I{size}{size}2s{size}1s", 8, 2, 2, b"ab", 1, b"c")
    nested = struct.pack(f"<I{size}I{size}2B", 9, 1, 0, 2, 4, 5)
    keys = [("words", 9, words), ("nested", 9, nested)]
    content = gguf_bytes(keys, [("t", (32, 2), 0, 0)], ONES, version=version)
    checkpoint = open_checkpoint(written(tmp_path / "m", content))
    assert checkpoint.metadata == {"words": ["ab", "c"], "nested": [[4, 5]]}
    assert np.array_equal(checkpoint.tensors["t"].numpy(), np.ones((2, 32)))


def test_a_file_cut_anywhere_is_incomplete(tmp_path):
    content = write_gguf(tmp_path / "m.gguf", ARRAYS, fill=add_every_type).read_bytes()
    for size in [*range(4, 1300, 7), len(content) - 1]:
        with pytest.raises(ModelFileError, match=f"incomplete: it has {size:,} bytes.* needs"):
            open_checkpoint(written(tmp_path / "cut.gguf", content[:size]))


def test_an_unfilled_download_is_refused(tmp_path):
    arrays = {"blk.0.weight": np.ones((64, 64), "f4"), "blk.0.bias": np.ones(64, "f4")}
    content = write_gguf(tmp_path / "m.gguf", arrays).read_bytes()
    with pytest.raises(ModelFileError, match=r"only zeros from tensor blk\.0\.weight"):
        open_checkpoint(written(tmp_path / "cut.gguf", content[:-5000] + bytes(5000)))


@pytest.mark.skipif(os.name == "nt", reason="files are not sparse there")
def test_the_probe_for_an_unfilled_download_reads_only_the_end(tmp_path):
    header = gguf_bytes([], [("blk.0.weight", (2**17, 2**17), 0, 0)])
    os.truncate(path := written(tmp_path / "sparse.gguf", header), len(header) + 2**36)
    start = time.process_time()
    with pytest.raises(ModelFileError, match="only zeros"):
        open_checkpoint(path)
    assert time.process_time() - start < 1  # for 64 GiB
    path.unlink()


def test_zero_biases_and_padding_rows_are_not_taken_for_an_unfilled_download(tmp_path):
    table = np.pad(np.ones((200, 64), "f4"), [(0, 56), (0, 0)])
    arrays = {"token_embd.weight": table, "output.bias": np.zeros(64, "f4")}
    np.testing.assert_equal(
        open_checkpoint(write_gguf(tmp_path / "m", arrays)).state_dict(), arrays
    )


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (gguf_bytes([("general.alignment", 4, bytes(4))]), "alignment, 0,"),
        (gguf_bytes([("general.alignment", 4, struct.pack("<I", 24))]), "alignment, 24,"),
        (gguf_bytes(counts=(2**60, 0)), "claims 1,152,921,504,606,846,976 tensors"),
        (gguf_bytes(counts=(0, 2**60)), "claims .* keys"),
        (gguf_bytes([("k", 9, struct.pack("<IQ", 8, 2**60))]), "'k' claims .* items"),
        (gguf_bytes([("k", 9, struct.pack("<IQQ", 8, 2, 2**64 - 1))]), "incomplete"),
        (gguf_bytes([("k", 8, struct.pack("<Q", 2**60))]), "claims .* bytes of text"),
        (gguf_bytes([("k", 9, struct.pack("<IQ", 9, 1) * 2000)]), "nests"),
        (gguf_bytes([("k", 13, b"")]), "unknown type 13"),
        (gguf_bytes([("k", 0, b"1")] * 2), "'k' occurs twice"),
        (gguf_bytes([], [("t", (8, 0), 0, 0)]), "t has a zero dimension"),
        (gguf_bytes([], [("t", (2**40, 2**40), 0, 0)], ONES), "tensor t needs"),
        (gguf_bytes([], [("t", (8,), 0, 2**63)], ONES), "tensor t needs"),
        (gguf_bytes([], [("t", (16, 2), 2, 0)], ONES), "blocks of 32"),
        (gguf_bytes([], [("t", (16,), 0, 0), ("u", (8,), 0, 32)], ONES), "t and u overlap"),
        (gguf_bytes([], [("t", (8,), 0, 0), ("t", (8,), 0, 32)], ONES), "two tensors named t"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_headers_are_refused_in_little_memory(tmp_path, content, problem):
    tracemalloc.start()
    try:
        with pytest.raises(ModelFileError, match=problem):
            open_checkpoint(written(tmp_path / "m.gguf", content))
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (gguf_bytes(version=4), "version 4"),
        (gguf_bytes(version=3 << 24), "big-endian"),
        (gguf_bytes([], [("t", (8,), 4, 0), ("u", (8,), 99, 0)]), r"type 4 \(t\); type 99 \(u\)"),
    ],
    ids=["version", "endian", "types"],
)
def test_what_is_unsupported_is_named(tmp_path, content, problem):
    with pytest.raises(UnsupportedModelError, match=problem):
        open_checkpoint(written(tmp_path / "m.gguf", content))


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "m.gguf", ARRAYS, fill=lambda w: w.add_name("x"), split_max_tensors=2)
    return sorted(tmp_path.iterdir())


def test_a_split_opens_from_any_part_or_its_folder_or_a_link(parts, tmp_path_factory):
    link = tmp_path_factory.mktemp("elsewhere") / "latest"
    link.symlink_to(parts[0])
    for source in *parts, parts[0].parent, link:
        checkpoint = open_checkpoint(source)
        assert checkpoint.metadata == {"general.architecture": "llama", "general.name": "x"}
        np.testing.assert_equal(checkpoint.state_dict(), ARRAYS)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_missing_part_is_named(parts, lost):
    parts[lost].unlink()
    for source in parts[2], parts[2].parent:
        with pytest.raises(ModelFileError, match=f"incomplete.*lacks {parts[lost].name}"):
            open_checkpoint(source)


def test_parts_that_are_renamed_or_mixed_up_are_refused(parts):
    with pytest.raises(ModelFileError, match="one of 3 parts"):
        open_checkpoint(written(parts[0].with_name("m.gguf"), parts[0].read_bytes()))
    second, third = parts[1].read_bytes(), parts[2].read_bytes()
    parts[1].write_bytes(third)
    parts[2].write_bytes(second)
    with pytest.raises(ModelFileError, match="is not part 2"):
        open_checkpoint(parts[0])
