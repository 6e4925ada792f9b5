"""The time and memory that `open_checkpoint` takes, in a fresh process, for each container.

python -m benchmarks.opening MODEL.gguf

Beside the model, it opens files of `--gigabytes` that it writes one at a time. Needs torch.
"""

import argparse
import json
import struct
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.state_dict_saver import save

Arrays = dict[str, NDArray[np.float16]]

TENSORS = 256
WIDTH = 2048
TOKENS = 32000
MEASURE = """
import re, sys, time
from pyengine import open_checkpoint
started = time.perf_counter()
checkpoint = open_checkpoint(sys.argv[1])
seconds = time.perf_counter() - started
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def write_ggjt(arrays: Arrays, path: Path) -> None:
    with path.open("wb") as file:
        file.write(b"tjgg" + struct.pack("<8I", 3, TOKENS, WIDTH, 256, 32, 32, 64, 1))
        file.write(struct.pack("<I4sf", 4, b"word", 0) * TOKENS)
        for name, array in arrays.items():
            file.write(struct.pack("<5I", 2, len(name), 1, *array.shape[::-1]) + name.encode())
            file.write(bytes(-file.tell() % 32))
            file.write(array.data)


def as_tensors(arrays: Arrays) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def write_torch(arrays: Arrays, path: Path, zipped: bool = True) -> None:
    torch.save(as_tensors(arrays), path, _use_new_zipfile_serialization=zipped)


def write_torch_dist(arrays: Arrays, folder: Path) -> None:
    writer = FileSystemWriter(folder, sync_files=False)
    save(as_tensors(arrays), storage_writer=writer, no_dist=True)


def write_zarr(arrays: Arrays, folder: Path) -> None:
    for name, array in arrays.items():
        (folder / name).mkdir(parents=True)
        description = {"shape": array.shape, "chunks": array.shape, "dtype": "<f2", "order": "C"}
        (folder / name / ".zarray").write_text(json.dumps(description))
        array.tofile(folder / name / "0.0")


def write_nemo(
    write: Callable[[Arrays, Path], None], name: str, arrays: Arrays, path: Path
) -> None:
    config = path.with_name("model_config.yaml")
    weights = path.with_name(name)
    config.write_text("target: none")
    write(arrays, weights)
    with tarfile.open(path, "w") as archive:
        for member in config, weights:
            archive.add(member, member.name)


WRITERS: dict[str, Callable[[Arrays, Path], None]] = {
    "safetensors": safetensors.numpy.save_file,
    "GGML (ggjt v3)": write_ggjt,
    "PyTorch": write_torch,
    "PyTorch, old form": partial(write_torch, zipped=False),
    "NeMo": partial(write_nemo, write_torch, "model_weights.ckpt"),
    "NeMo, zarr": partial(write_nemo, write_zarr, "model_weights"),
    "NeMo, torch_dist": partial(write_nemo, write_torch_dist, "model_weights"),
}


def report(label: str, path: Path) -> None:
    runs = [subprocess.check_output([sys.executable, "-c", MEASURE, path]) for _ in range(3)]
    seconds, kilobytes = np.median([[*map(float, run.split())] for run in runs], axis=0)
    size = path.stat().st_size / 1e9
    print(f"{label:32}{size:5.2f} GB {seconds:7.3f} s {kilobytes * 1024 / 1e6:5.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--gigabytes", type=float, default=2)
    arguments = parser.parse_args()
    matrix = np.ones((int(arguments.gigabytes * 1e9 / TENSORS / WIDTH / 2), WIDTH), np.float16)
    arrays = {f"layers.{index}.weight": matrix for index in range(TENSORS)}
    print("Targets at 2 GB: under 0.2 s, and under 100 MB at the process's peak.")
    report(arguments.model.name, arguments.model)
    for label, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder:
            write(arrays, Path(folder, "model"))
            report(label, Path(folder, "model"))


if __name__ == "__main__":
    main()
