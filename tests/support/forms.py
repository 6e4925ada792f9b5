"""One tiny model in each form that pyengine reads, as a start for damaged files."""

import re

import pyengine
from support.containers import read_hub, torch_bytes, write_gpt2_ggml, write_llama_ggml, written
from support.megatron import (
    megatron_model,
    rank_members,
    torch_dist_members,
    write_nemo,
    zarr_members,
)
from support.models import tiny_model

SMALL = {"head_dim": None, "hidden_size": 32, "intermediate_size": 32}
STRUCTURE = re.compile(rb'[\w./"{}:, \[\]-]{6,}')  # names and settings, as opposed to weights


def hub_file(name):
    return lambda folder: (folder, folder / name)


def as_gguf(folder):
    path = pyengine.convert(folder, folder / "m.gguf", quantize="Q8_0")
    return path, path


def as_ggml(folder):
    path = write_llama_ggml(folder / "m.bin", folder, dtype="Q8_0")
    return path, path


def as_gpt2_ggml(folder):
    path = write_gpt2_ggml(folder / "m.bin", tiny_model("gpt2", folder / "gpt2", n_embd=32))
    return path, path


def as_pytorch(old):
    def write(folder):
        path = written(folder / "pytorch_model.bin", torch_bytes(read_hub(folder)[1], old=old))
        (folder / "model.safetensors").unlink()
        return folder, path

    return write


def as_nemo(members):
    def write(folder):
        settings, arrays, tokenizer = megatron_model(folder)
        path = write_nemo(folder / "m.nemo", settings, members(settings, arrays) | tokenizer)
        return path, path

    return write


# Each gives what to load, and the file to change.
FORMS = {
    "gguf": as_gguf,
    "ggml": as_ggml,
    "gpt2 ggml": as_gpt2_ggml,
    "safetensors": hub_file("model.safetensors"),
    "config": hub_file("config.json"),
    "tokenizer": hub_file("tokenizer.json"),
    "tokenizer config": hub_file("tokenizer_config.json"),
    "pytorch": as_pytorch(old=False),
    "old pytorch": as_pytorch(old=True),
    "nemo ranks": as_nemo(lambda settings, arrays: rank_members(settings, arrays, 2, 2)),
    "nemo zarr": as_nemo(lambda settings, arrays: zarr_members(arrays)),
    "nemo torch_dist": as_nemo(lambda settings, arrays: torch_dist_members(arrays)),
}
