import errno
import os
import subprocess
import sys

import pytest
from support.models import tiny_model

import pyengine
from pyengine.checkpoints.writing import replacing

WRITER = """
import pathlib, sys
from pyengine.checkpoints.writing import replacing
with replacing(pathlib.Path(sys.argv[1])) as stream:
    stream.write(b"half")
    stream.flush()
    print("writing", flush=True)
    sys.stdin.read()
"""


def test_a_partial_file_is_swept_once_its_writer_is_killed_and_not_before(tmp_path):
    def names_after_another_write():
        with replacing(tmp_path / "other") as stream:
            stream.write(b"whole")
        return sorted(path.suffix or path.name for path in tmp_path.iterdir())

    command = [sys.executable, "-c", WRITER, tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            assert names_after_another_write() == [".partial", "other"]
        finally:
            writer.kill()
            writer.wait()
    assert names_after_another_write() == ["other"]


def test_a_write_that_does_not_reach_the_disk_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    (tmp_path / "out").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"Input/output.*out"), replacing(tmp_path / "out") as stream:
        stream.write(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_a_source_that_is_cut_during_a_conversion_gives_an_error_and_no_file(tmp_path, quantize):
    source = tiny_model("llama", tmp_path / "source")

    def cut(written, total):
        os.truncate(source / "model.safetensors", 0)

    with pytest.raises(pyengine.ModelFileError, match="truncated or overwritten"):
        pyengine.convert(source, tmp_path / "out/m.gguf", quantize=quantize, progress=cut)
    assert not list((tmp_path / "out").iterdir())
